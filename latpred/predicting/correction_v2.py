"""The correction of a calibration that was stored in format version 1 or 2.

Those keep their answers, so nothing here is to be tuned. They rescale the analytic constants, and
put a Gaussian process on what that leaves, with the covariance

    k(a, b) = offset^2 + signal^2 * matern_3/2(|a - b|) + linear(a) . linear(b).

Its linear terms run a whole model of each measured family, which makes it slow.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from latpred.models.engine import Array, Engine
from latpred.models.formula import Answer
from latpred.ops.limits import least_us
from latpred.predicting import correction
from latpred.predicting.correction import LogBounds, PlanOf, Point, by_context, roofline_us
from latpred.predicting.features import coordinates, pools_variants
from latpred.predicting.gaussian_process import nearest_distances, squared_distances
from latpred.predicting.plan import Plan
from latpred.predicting.reach import matern, reach_of, share_of_correction

# Standard deviations in log time: of a GPU-wide offset, of smooth structure, and of a lone timing.
_OFFSET, _SIGNAL, _NOISE = 0.3, 0.1, 0.07
# The standard deviation of the weight of a peer ratio.
_PEER_WEIGHT_SD = 0.5
# And of the offset between the op's plain use and another that shares its correction.
_VARIANT_OFFSET = 0.15
_OUTLIER_NOISES = 1.3  # the residual beyond which a timing counts for less, as in Huber's loss
_REWEIGHTINGS = 3  # rounds of iteratively reweighted least squares
_CHUNK_ROWS = 2048  # queries at a time, so that their distances to the measurements stay small


class Scales(NamedTuple):
    """Factors on the analytic constants of one head."""

    factors: Mapping[str, float]
    fingerprint: str  # of that head

    def engine_of(self, plan: Plan) -> Engine:
        """The plan's engine; if it has that head, with its constants rescaled within bounds."""
        engine = plan.engine
        if not self.factors or plan.head.fingerprint != self.fingerprint:
            return engine
        constants = {
            name: min(max(engine.parameters.k[name] * self.factors.get(name, 1.0), c.low), c.high)
            for name, c in engine.program.formula.constants.items()
        }
        return engine.with_constants(constants)


def _peer_columns(plans: Sequence[Plan]) -> dict[str, slice]:
    """Where each head's peer ratios lie among the linear terms. Two heads have different peers."""
    columns, start = {}, 0
    for head, peers in {plan.head.name: len(plan.peers) for plan in plans}.items():
        columns[head] = slice(start, start + 1 + peers)
        start = columns[head].stop
    return columns


def _linear_terms(plan: Plan, shapes: Array, answer: Answer, columns: Mapping[str, slice]) -> Array:
    """The log time with each family's kernels over this one's, and a mark for each variant."""
    op = plan.context.op
    peer_ratios = np.zeros((len(shapes), max(own.stop for own in columns.values())))
    if own := columns.get(plan.head.name):
        slower = np.log([peer.many(shapes).time_us / answer.time_us for peer in plan.peers])
        common = slower.mean(axis=0)
        apart = (slower - common) / np.sqrt(len(slower))
        peer_ratios[:, own] = _PEER_WEIGHT_SD * np.column_stack([common, *apart])
    marks = np.zeros((len(shapes), len(op.variants)))
    if plan.context.variant and pools_variants(op):
        marks[:, plan.context.variant] = _VARIANT_OFFSET
    return np.column_stack([peer_ratios, marks])


class _Features(NamedTuple):
    coordinates: Array
    linear: Array

    def covariance(self, other: _Features, rows: slice = slice(None)) -> Array:
        distance = np.sqrt(squared_distances(self.coordinates[rows], other.coordinates))
        smooth = _OFFSET**2 + _SIGNAL**2 * matern(np, distance)
        pairs: Array = smooth + self.linear[rows] @ other.linear.T
        return pairs


def _weights(features: _Features, log_errors: Array) -> Array:
    covariance, noise = features.covariance(features), np.full(len(log_errors), _NOISE**2)
    for _ in range(_REWEIGHTINGS):
        weights = np.linalg.solve(covariance + np.diag(noise), log_errors).astype(np.float64)
        noise = _NOISE**2 * np.maximum(np.abs(noise * weights) / (_OUTLIER_NOISES * _NOISE), 1)
    return weights


class Fit(NamedTuple):
    """What a set of measurements says about one model."""

    scales: Scales
    peer_columns: Mapping[str, slice]
    features: _Features
    weights: Array
    places: Array  # the coordinates without the scales, which the reach is measured in
    best_speed: float

    @classmethod
    def of(cls, points: Sequence[Point], plan_of: PlanOf, scales: Scales) -> Fit:
        groups = [(plan_of(context), at, shapes) for context, at, shapes in by_context(points)]
        columns = _peer_columns([plan for plan, _, _ in groups])
        where, linear, errors, places, best_speed = [], [], [], [], 1.0
        for plan, at, shapes in groups:
            op, hw = plan.context.op, plan.engine.parameters.hw
            times_us = np.array([points[i].time_us for i in at])
            modelled, rescaled = plan.engine.many(shapes), scales.engine_of(plan).many(shapes)
            where.append(coordinates(op, shapes, rescaled))
            linear.append(_linear_terms(plan, shapes, rescaled, columns))
            errors.append(np.log(times_us / rescaled.time_us))
            places.append(coordinates(op, shapes, modelled))
            best_speed = max(best_speed, (roofline_us(np, hw, modelled) / times_us).max())
        features = _Features(np.concatenate(where), np.concatenate(linear))
        weights = _weights(features, np.concatenate(errors))
        return cls(scales, columns, features, weights, np.concatenate(places), best_speed)

    def shifts(self, features: _Features) -> Array:
        shifts = np.empty(len(features.linear))
        for start in range(0, len(shifts), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            shifts[rows] = features.covariance(self.features, rows) @ self.weights
        return shifts


class CalibratedEngine(Engine):
    """`log_bounds` is the interval near the measurements. Without any, it is the model's."""

    def __init__(self, plan: Plan, fit: Fit, log_bounds: LogBounds | None) -> None:
        self._rescaled = rescaled = fit.scales.engine_of(plan)
        super().__init__(rescaled.program, rescaled.parameters, rescaled.forest)
        # A copy, or the cache of calibrated plans would keep its own keys alive.
        self._plan = dataclasses.replace(plan)
        self._fit = fit
        self._reach = reach_of(fit.places)
        self._log_bounds = log_bounds

    def __reduce__(self) -> tuple[object, ...]:
        return CalibratedEngine, (self._plan, self._fit, self._log_bounds)

    def share(self, shape: Sequence[float]) -> float:
        """How much of the correction applies, from 0 to 1."""
        return float(self.shares(np.array([shape], float))[0])

    def shares(self, shapes: Array) -> Array:
        return self._shares(shapes, self._plan.engine.many(shapes))

    def _shares(self, shapes: Array, modelled: Answer) -> Array:
        where = coordinates(self._plan.context.op, shapes, modelled)
        distance = nearest_distances(where, self._fit.places)
        shares: Array = share_of_correction(np, distance, self._reach)
        return shares

    def one(self, shape: Sequence[float]) -> Answer:
        return Answer(*(float(column[0]) for column in self.many(np.array([shape], float))))

    def many(self, shapes: Array) -> Answer:
        plan, fit, op, hw = self._plan, self._fit, self._plan.context.op, self.parameters.hw
        modelled, rescaled = plan.engine.many(shapes), self._rescaled.many(shapes)
        where = coordinates(op, shapes, rescaled)
        features = _Features(where, _linear_terms(plan, shapes, rescaled, fit.peer_columns))
        shifted_us = rescaled.time_us * np.exp(fit.shifts(features))
        best_us = roofline_us(np, hw, modelled) / fit.best_speed
        distance = nearest_distances(where, fit.features.coordinates)
        time_us, low_us, high_us = correction.faded(
            np,
            modelled,
            corrected_us=correction.believed_us(np, shifted_us, modelled, best_us),
            log_ends=correction.log_interval(np, rescaled, self._log_bounds, distance),
            share=self._shares(shapes, modelled),
            floor_us=least_us(np, op, op.named(shapes.T), hw),
        )
        return rescaled._replace(time_us=time_us, low_us=low_us, high_us=high_us)
