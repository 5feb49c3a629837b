"""Fit a correction to measurements, as far as it helps on those that it did not see.

A calibration is stored as its measurements and fitted when it is first used, so this is on the
prediction path and needs numpy alone.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latpred.core.hardware import Hardware
from latpred.ops.base import Op, changed
from latpred.ops.query import Context, Query, as_values
from latpred.predicting.calibration import correction
from latpred.predicting.calibration.correction import (
    RAMPS,
    WORK_SCALES,
    Basis,
    Curve,
    ShapeScales,
    TimeBounds,
)
from latpred.predicting.estimator import Estimator
from latpred.predicting.model.forest import Array, Positions

EstimatorOf = Callable[[Context], Estimator]
LogInterval = tuple[float, float]  # of log(measured / predicted)

# The prior's standard deviations, in log time. Neighbouring ramps' slopes are correlated.
_OFFSET_SD, _INDICATOR_SD = 0.3, 0.15
_TIME_SLOPE_SD, _SIZE_SLOPE_SD = 0.05, 0.03
_DAMPING_SD = 0.2  # of falling with the model's time and rising with the work alike
_CORNERS_SD = 0.15  # of all the corners together
_NEIGHBOURS_CORRELATION = 0.5
# Those suit errors with this spread. All but the offset's scale with the rows' own spread, by up to
# this factor either way.
_USUAL_SPREAD, _MOST_SPREAD = 0.1, 3.0
_STEEPEST_FALL = 0.9  # below 1, so that the model's order of shapes survives rounding

_REWEIGHTINGS = 3  # rounds of iteratively reweighted least squares, for a Huber loss
_HUBER = 0.5  # where the loss turns linear, as a share of the mean absolute residual
_LEAST_NOISE = 0.01  # the least that this mean is taken to be
_MOST_PIVOTS = 30

_FEWEST_SHAPES = 4  # to cross-validate a correction on
_FOLDS = 8
# Trust depends on the mean gain on held-out rows, in standard errors, less this over the row count.
_DOUBT = 6.0
_WHOLE_AFTER = 2.5  # from that score up, the whole correction applies
# On a card that the model has not seen, a lower score is enough once there are more rows than this.
_ROWS_OF_UNSEEN_CARD = 16
# On a card that it has seen, a gain is more often chance, so nothing applies below this score.
_DOUBT_OF_SEEN_CARD = 1.0
_PLAIN_ERROR = math.log(2.5)  # rows that are all this far off one way ran some other kernel
# A few rows can agree by chance. So their spread counts so many more rows, each this far off.
_CHANCE_GAIN, _CHANCE_ROWS = 0.2, 2
# A correction that raises times is held back, the more for uneven rows, unless there are so many.
_RISE_CAUTION, _ROWS_WITHOUT_CAUTION = 9.0, 64

# How far beyond the rows' own times the bounds lie, in log units.
_SHORTEST_MARGIN, _CLUSTER_MARGIN, _LONGEST_MARGIN = 0.06, 0.9, 2.7
_OVERHEAD_US = 8.0  # the error of a shorter kernel may be all in its fixed cost
_USUAL_SLOWEST = 4.0  # see `Curve.slowest`

_NARROWEST = 0.02  # each end of an interval, in log time
_LAPLACE_95TH = math.log(10)  # that distribution's 95th percentile, over its mean absolute value
_ROWS_WITH_TAILS = 40  # with fewer errors, their 5th and 95th percentiles say little
_SMALL_SAMPLE_ROWS = 2  # the spread of so few errors is doubled, and that of more widened less


class Point(NamedTuple):
    """One measurement, with its conditions."""

    context: Context
    shape: Sequence[float]
    time_us: float

    @property
    def query(self) -> Query:
        c = self.context
        values = tuple(as_values(c.op, self.shape, c.dtype).values())
        return Query(c.op.name, c.spec.id, c.dtype, values, c.backend, c.cache)


def _by_context(points: Sequence[Point]) -> Iterator[tuple[Context, list[int], Array]]:
    """Each context among the points, with the positions and the shapes of its own."""
    positions: dict[Context, list[int]] = defaultdict(list)
    for at, point in enumerate(points):
        positions[point.context].append(at)
    for context, own in positions.items():
        yield context, own, np.array([points[at].shape for at in own], float)


class CalibrationRows(NamedTuple):
    """Measurements of one op beside a model's answers for them. The last axis is the rows'."""

    op: Op
    shapes: Array
    place: ShapeScales
    model_us: Array
    measured_us: Array
    unseen: bool  # whether the model has no rows of this card and op

    @classmethod
    def of(cls, points: Sequence[Point], estimator_of: EstimatorOf) -> CalibrationRows:
        # In one order, so that the fit does not depend on how the rows were stored.
        points = sorted(points, key=lambda point: (*point.shape, point.time_us))
        model_us, unseen = np.empty(len(points)), True
        # Each row has its own, since one correction can span dtypes of different widths.
        hw = np.empty((len(points), len(Hardware._fields)))
        for context, at, shapes in _by_context(points):
            estimator = estimator_of(context)
            model_us[at], hw[at] = (
                estimator.many(shapes).time_us,
                estimator.parameters.hw,
            )
            unseen &= estimator.support == "unseen"
        op, shapes = points[0].context.op, np.array([point.shape for point in points], float).T
        place = correction.scales_of(np, op, op.named(shapes), Hardware(*hw.T))
        measured_us = np.array([point.time_us for point in points])
        return cls(op, shapes, place, model_us, measured_us, unseen)


def _adds_work(rows: CalibrationRows, size: str) -> bool:
    """Whether more of this size is more work. A larger stride, or more ranks, is less."""
    s = rows.op.named(rows.shapes)
    doubled = changed(s, **{size: 2 * getattr(s, size)})
    now, then = (np.array(np.broadcast_arrays(*rows.op.work(np, x, 2.0))) for x in (s, doubled))
    return bool((then >= now).all())


def _basis(rows: CalibrationRows) -> Basis:
    scales = np.array(rows.place.scales)
    along = np.vstack([np.log(rows.model_us), scales])
    knots = np.linspace(along.min(axis=1), along.max(axis=1), RAMPS + 1, axis=1)
    corners = correction.corners(rows.op)
    at = np.random.default_rng(0).integers(len(rows.model_us), size=len(corners))
    bends = [[scales[a, row], scales[b, row]] for (a, b, _), row in zip(corners, at, strict=True)]
    return Basis(knots.tolist(), bends)


@functools.cache
def _precision(op: Op) -> Array:
    """The inverse of the prior covariance, of the offset and then of each term's weight."""
    slopes = np.diag(np.full(1 + WORK_SCALES + len(correction.size_names(op)), _SIZE_SLOPE_SD**2))
    slopes[:2, :2] = _TIME_SLOPE_SD**2 * np.eye(2) + _DAMPING_SD**2
    apart = np.abs(np.subtract.outer(range(RAMPS), range(RAMPS)))
    ramps = np.kron(slopes, _NEIGHBOURS_CORRELATION**apart)
    corners, indicators = len(correction.corners(op)), len(correction.indicators(op))
    rest = [_CORNERS_SD**2 / corners] * corners + [_INDICATOR_SD**2] * indicators
    prior = np.diag([_OFFSET_SD**2, *ramps.diagonal(), *rest])
    prior[1 : 1 + len(ramps), 1 : 1 + len(ramps)] = ramps
    return np.linalg.inv(prior).astype(np.float64)


def _limits(rows: CalibrationRows) -> Array:
    """The least and the greatest of the offset and of each weight. These keep shapes in order."""
    op, free = rows.op, (-np.inf, np.inf)
    rises = [True] * WORK_SCALES + [_adds_work(rows, size) for size in correction.size_names(op)]
    terms = [
        *np.repeat(rises, RAMPS),
        *(rises[a] and rises[b] for a, b, _ in correction.corners(op)),
    ]
    rising = [(0.0, np.inf if allowed else 0.0) for allowed in terms]
    falling = [(0.0, _STEEPEST_FALL)] * RAMPS
    return np.array([free, *falling, *rising, *[free] * len(correction.indicators(op))]).T


class _Prior(NamedTuple):
    """What is known of the offset and the weights before any time is seen."""

    precision: Array
    limits: Array


def _least_within(quadratic: Array, linear: Array, limits: Array, start: Array) -> Array:
    """The x within `limits` that minimises x'Qx / 2 - l'x, by primal-dual active sets.

    scipy has this too, but takes longer to import than a command takes to answer.
    """
    (lowest, highest), x, held = limits, start, None
    for _ in range(_MOST_PIVOTS):
        aim = x + (linear - quadratic @ x) / quadratic.diagonal()
        sides = np.where(aim <= lowest, -1, aim >= highest)
        if np.array_equal(sides, held):  # type: ignore[arg-type]
            break
        held, free = sides, sides == 0
        x = np.where(free, 0.0, np.clip(aim, lowest, highest))
        x[free] = np.linalg.solve(quadratic[free][:, free], (linear - quadratic @ x)[free])
    within: Array = np.clip(x, lowest, highest)
    return within


def _weights(prior: _Prior, errors: Array, terms: Array) -> Array:
    """The offset and then each term's weight. `terms` starts with a row of ones."""
    centres = terms.mean(axis=1)
    centres[0] = 0.0
    centred = terms - centres[:, None]
    weights, residuals = np.zeros(len(terms)), errors - np.median(errors)
    # Where the errors hardly differ, there is little for the terms to explain.
    spread = np.clip(np.abs(residuals).mean() / _USUAL_SPREAD, 1 / _MOST_SPREAD, _MOST_SPREAD)
    precision = prior.precision / spread**2
    # A user's own kernel can be any number of times slower, and that is not to be shrunk away.
    precision[0, 0] = max(_OFFSET_SD, abs(np.median(errors))) ** -2
    for _ in range(_REWEIGHTINGS):
        noise = max(np.abs(residuals).mean(), _LEAST_NOISE)
        # In per cent, a time that is too long is further off than one as many times too short.
        cost = np.exp(-np.clip(residuals, -1, 1))
        pulled = centred * cost / (noise * np.maximum(np.abs(residuals), _HUBER * noise))
        quadratic = pulled @ centred.T + precision
        weights = _least_within(quadratic, pulled @ errors, prior.limits, weights)
        residuals = errors - weights @ centred
    weights[0] -= weights @ centres
    return weights


def _margin(rows: CalibrationRows) -> float:
    """How far beyond the rows, in log time, their correction holds.

    Rows of one size, above all tiny ones, have not shown that their error holds elsewhere.
    """
    shortest_us, longest_us = rows.model_us.min(), rows.model_us.max()
    cluster = _CLUSTER_MARGIN * (1 - _OVERHEAD_US / longest_us)
    spread = math.log(max(longest_us / max(shortest_us, _OVERHEAD_US), 1.0)) / 2
    return float(np.clip(max(cluster, spread), _SHORTEST_MARGIN, _LONGEST_MARGIN))


def _time_bounds(rows: CalibrationRows, shifts: Array) -> TimeBounds:
    """From the fitted times, which one wild timing does not move as it would the measured ones."""
    multiples = np.log(rows.model_us) + shifts - np.array(rows.place.costs)
    margins = _margin(rows) * np.array([1, 1, 1, correction.FADING_POWER - 1])
    op = rows.op
    choices = {
        field.name for field in op.fields if field.choices and not correction.pools_variants(op)
    }
    return TimeBounds(
        ceilings=(multiples.max(axis=1) + margins).tolist(),
        floors=(multiples.min(axis=1) - margins).tolist(),
        best_speed=max(1.0, float((rows.place.roofline_us / rows.measured_us).max())),
        barred=[
            float(name in choices and not indicator.any())
            for (name, _), indicator in zip(
                correction.indicators(op), rows.place.indicators, strict=True
            )
        ],
    )


def _curve(rows: CalibrationRows, basis: Basis, weights: Array, shifts: Array) -> Curve:
    """`shifts` is what those weights make of each row, in log time."""
    slowness = rows.model_us * np.exp(shifts) / rows.place.traffic_us
    return Curve(
        basis=basis,
        offset=float(weights[0]),
        weights=weights[1:].tolist(),
        bounds=_time_bounds(rows, shifts),
        margin=_margin(rows),
        slowest=max(_USUAL_SLOWEST, float(slowness.max())),
    )


def _groups(rows: CalibrationRows) -> Positions:
    """What must not straddle a fold: a shape family, or a shape where the families are few."""
    family = rows.shapes[[rows.op.field_names.index(name) for name in rows.op.family_fields]]
    chosen = family if np.unique(family, axis=1).shape[1] >= _FEWEST_SHAPES else rows.shapes
    return np.unique(chosen, axis=1, return_inverse=True)[1].ravel()


def _held_out_shifts(prior: _Prior, errors: Array, terms: Array, folds: Positions) -> Array:
    """Each row's log correction, from a fit without its fold."""
    shifts = np.empty(len(errors))
    for fold in np.unique(folds):
        held = folds == fold
        shifts[held] = _weights(prior, errors[~held], terms[:, ~held]) @ terms[:, held]
    return shifts


def _relative(log_errors: Array) -> Array:
    """How far each prediction is from its measurement, as a share of the measurement."""
    shares: Array = np.abs(np.exp(-log_errors) - 1)
    return shares


def _most_of_a_rise(errors: Array, shifts: Array) -> float:
    """A few uneven rows that pass for a slow card are often its slowest shapes.

    Their rise would overshoot the other shapes, which in per cent costs more than falling short.
    """
    unevenness = np.abs(errors - shifts).mean() / np.abs(shifts).mean()
    caution = _RISE_CAUTION * (1 / len(errors) - 1 / _ROWS_WITHOUT_CAUTION)
    return float(np.clip(1 - caution * unevenness, 0, 1))


def trust_in(errors: Array, shifts: Array, *, unseen: bool = False) -> float:
    """The share of a correction to apply, from log errors and its `shifts` on those held-out rows.

    It is none until the mean gain stands clear of its own standard error. So a few rows move the
    model only if they agree on a large error, and many rows can mend a small one.
    """
    if errors.min() > _PLAIN_ERROR or errors.max() < -_PLAIN_ERROR:
        return 1.0
    gains, rows = np.clip(_relative(errors) - _relative(errors - shifts), -1, 1), len(errors)
    squares = ((gains - gains.mean()) ** 2).sum() + _CHANCE_ROWS * _CHANCE_GAIN**2
    z = gains.mean() / math.sqrt(squares / (rows - 1 + _CHANCE_ROWS) / rows)
    if unseen:
        none_until, whole_after = 0.0, _WHOLE_AFTER * min(_ROWS_OF_UNSEEN_CARD / rows, 1.0)
    else:
        none_until, whole_after = _DOUBT_OF_SEEN_CARD, _WHOLE_AFTER
    trust = float(np.interp(z - _DOUBT / rows, [none_until, whole_after], [0, 1]))
    return min(trust, _most_of_a_rise(errors, shifts)) if shifts.mean() > 0 else trust


def interval_of(errors: Array) -> LogInterval:
    """The errors' 90% interval.

    A few rows have no tails to read, and one spike would be taken for one. Their mean absolute
    error stands in, as the scale of a Laplace distribution.
    """
    if len(errors) < _ROWS_WITH_TAILS:
        high = _LAPLACE_95TH * np.abs(errors).mean() * (1 + _SMALL_SAMPLE_ROWS / len(errors))
        low = -high
    else:
        low, high = np.quantile(errors, [0.05, 0.95], method="weibull")
    return min(float(low), -_NARROWEST), max(float(high), _NARROWEST)


def _mape(errors: Array) -> float:
    return round(100 * float(_relative(errors).mean()), 2)


class CorrectionFit(NamedTuple):
    """What a set of measurements says about one model. With too few to check, only a `curve`."""

    curve: Curve
    helps: bool = False
    before_mape: float | None = None
    after_mape: float | None = None  # on rows that each fit left out
    log_interval: LogInterval | None = None  # the 90% interval of those errors


def fit(
    points: Sequence[Point], estimator_of: EstimatorOf, *, whole: bool = False
) -> CorrectionFit:
    """If the correction helps, the curve is as much of it as is shown to, or with `whole` all."""
    rows = CalibrationRows.of(points, estimator_of)
    op, basis, groups = rows.op, _basis(rows), _groups(rows)
    errors = np.log(rows.measured_us / rows.model_us)
    own = correction.terms(np, op, basis, rows.place, rows.model_us)
    # The rows say nothing of a term that is the same for them all.
    used = np.array([True, *(np.ptp(own, axis=1) > 0)])
    terms = np.array([np.ones(len(errors)), *own])[used]
    prior = _Prior(_precision(op)[used][:, used], _limits(rows)[:, used])

    def curve(share: float) -> Curve:
        weights = np.zeros(len(used))
        weights[used] = share * _weights(prior, errors, terms)
        return _curve(rows, basis, weights, weights[used] @ terms)

    if groups.max() + 1 < _FEWEST_SHAPES:
        return CorrectionFit(curve(1.0))
    shifts = _held_out_shifts(prior, errors, terms, groups % _FOLDS)
    trust = trust_in(errors, shifts, unseen=rows.unseen)
    share = trust if trust and not whole else 1.0
    left = errors - share * shifts
    return CorrectionFit(curve(share), trust > 0, _mape(errors), _mape(left), interval_of(left))


def unchanged(like: Curve) -> Curve:
    """A curve of the same op that leaves every time as it is, and is near no shape."""
    weights = [0.0] * len(like.weights)
    return like._replace(offset=0.0, weights=weights, margin=-math.inf, slowest=_USUAL_SLOWEST)
