"""Fit corrections to one GPU's measurements, and keep those that help on rows they did not fit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from latpred.calibration import choose
from latpred.measurements import schema
from latpred.measurements.features import Array
from latpred.predicting import batch
from latpred.predicting.calibrations import MAX_POINTS, Correction, Key, key_of
from latpred.predicting.correction import Evidence, Fit, LogBounds, PlanOf, Point, by_context
from latpred.predicting.features import coordinates
from latpred.predicting.planner import Planner
from latpred.predicting.reach import share_of_correction
from latpred.training import scoring

_FEWEST_SHAPES = 4  # to cross-validate a correction on
_FOLDS = 8  # of that cross-validation
_LEAST_GAIN = 0.03  # of the error, so that noise does not pass for help
_BEYOND_NOISE_MAPE = 4.0  # a smaller error may be the timings' own
_NARROWEST = 0.02  # each end of an interval, in log time
_LAPLACE_95TH = math.log(10)  # that distribution's 95th percentile, over its mean absolute value
_ROWS_WITH_TAILS = 40  # with fewer errors, their 5th and 95th percentiles say little
_SMALL_SAMPLE_ROWS = 2  # the spread of so few errors is doubled, and that of more widened less


class Outcome(NamedTuple):
    key: Key
    rows: int
    before_mape: float | None  # None where there are too few shapes to check a correction
    after_mape: float | None
    correction: Correction | None  # None unless it helps or is forced


def points_of(planner: Planner, rows: pd.DataFrame) -> dict[Key, dict[int, Point]]:
    """Checked measurements of ops that the model knows, by key and then by their position."""
    times_us = rows["gpu_time_ms"].to_numpy() * 1e3
    found: dict[Key, dict[int, Point]] = {}
    for plan, at, shapes in batch.plans(
        planner, schema.check_queries(scoring.as_asked(planner, rows))
    ):
        own = found.setdefault(key_of(plan.context), {})
        for row, shape in zip(at.tolist(), shapes.tolist(), strict=True):
            own[row] = Point(plan.context, shape, float(times_us[row]))
    return found


def _mape(errors: Array) -> float:
    return round(100 * float(np.abs(np.exp(-errors) - 1).mean()), 2)


def _bounds(errors: Array) -> LogBounds:
    """The errors' 90% interval.

    A few rows have no tails to read, and one spike would be taken for one. Their mean absolute
    error stands in, as the scale of a Laplace distribution.
    """
    if len(errors) < _ROWS_WITH_TAILS:
        high = _LAPLACE_95TH * np.abs(errors).mean() * (1 + _SMALL_SAMPLE_ROWS / len(errors))
        low = -high
    else:
        low, high = np.quantile(errors, [0.05, 0.95], method="weibull")
    return round(min(float(low), -_NARROWEST), 4), round(max(float(high), _NARROWEST), 4)


def _thinned(points: list[Point], plan_of: PlanOf) -> list[Point]:
    """One median timing of each query, and at most MAX_POINTS of them, spread over all sizes."""
    repeats: dict[object, list[Point]] = {}
    for point in points:
        repeats.setdefault((point.context, *point.shape), []).append(point)
    points = [
        same[0]._replace(time_us=float(np.median([point.time_us for point in same])))
        for same in repeats.values()
    ]
    if len(points) <= MAX_POINTS:
        return points
    order, where = [], []
    for context, at, shapes in by_context(points):
        engine = plan_of(context).engine
        order += at
        where.append(coordinates(context.op, shapes, engine.many(shapes)))
    return [points[order[at]] for at in choose.representatives(np.concatenate(where), MAX_POINTS)]


def _groups(points: Sequence[Point]) -> Array:
    """What must not straddle a fold: a shape family, or a shape where the families are few."""
    op = points[0].context.op
    shapes = np.array([point.shape for point in points])
    family = shapes[:, [op.field_names.index(name) for name in op.family_fields]]
    chosen = family if len(np.unique(family, axis=0)) >= _FEWEST_SHAPES else shapes
    groups: Array = np.unique(chosen, axis=0, return_inverse=True)[1].ravel().astype(float)
    return groups


def _cross_validated(evidence: Evidence, groups: Array) -> tuple[Array, Array]:
    """Each point's log error under a correction fitted without it, and the posterior's spread."""
    errors, spreads = np.empty((2, len(groups)))
    for fitted, scored in GroupKFold(min(_FOLDS, len(set(groups)))).split(groups, groups=groups):
        fit = Fit.of(evidence.take(fitted))
        shift, spreads[scored], distance = fit.process.many(evidence.features.take(scored))
        share = share_of_correction(np, distance, fit.reach)
        errors[scored] = evidence.log_errors[scored] - share * shift
    return errors, spreads


def _main_head(points: Sequence[Point], plan_of: PlanOf) -> str:
    """The fingerprint of the head that answers for the most points."""
    counts: Counter[str] = Counter()
    for context, at, _ in by_context(points):
        counts[plan_of(context).head.fingerprint] += len(at)
    return counts.most_common(1)[0][0]


def _helps(before_mape: float, after_mape: float, shapes: int, *, unseen: bool) -> bool:
    """On an unseen GPU that the model misses by more than noise, a correction nearly always helps.

    A few far-apart shapes predict each other worse than they predict the rest, so there it must
    seem to harm by more than a mean of so few errors is uncertain: 1 / sqrt(shapes) of itself.
    """
    if unseen and before_mape > _BEYOND_NOISE_MAPE:
        return after_mape < (1 + 1 / math.sqrt(shapes)) * before_mape
    return after_mape < (1 - _LEAST_GAIN) * before_mape


def fit_points(key: Key, measured: list[Point], plan_of: PlanOf, *, force: bool = False) -> Outcome:
    points = _thinned(measured, plan_of)
    outcome, helps, log_bounds = Outcome(key, len(measured), None, None, None), False, None
    if len(set(groups := _groups(points))) >= _FEWEST_SHAPES:
        evidence = Evidence.of(points, plan_of)
        errors, spreads = _cross_validated(evidence, groups)
        before, after = _mape(evidence.log_errors), _mape(errors)
        outcome = outcome._replace(before_mape=before, after_mape=after)
        unseen = all(plan_of(context).support == "unseen" for context, _, _ in by_context(points))
        helps = _helps(before, after, len(points), unseen=unseen)
        log_bounds = _bounds(errors / spreads)
    if not (helps or force):
        return outcome
    correction = Correction(points, _main_head(points, plan_of), log_bounds, forced=not helps)
    return outcome._replace(correction=correction)


def fit(planner: Planner, rows: pd.DataFrame, *, force: bool = False) -> list[Outcome]:
    """An outcome for each op and set of kernels among one GPU's measurements.

    `force` keeps a correction that cross-validation does not show to help.
    """
    outcomes = []
    for key, points in sorted(points_of(planner, rows).items()):
        outcomes.append(fit_points(key, list(points.values()), planner.plan, force=force))
        if (correction := outcomes[-1].correction) and "batch" in rows:
            correction.batches = sorted(rows["batch"].iloc[list(points)].unique())
    return outcomes
