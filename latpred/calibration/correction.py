"""A calibrated answer: rescaled constants, then a Gaussian process on what they leave.

This is on the prediction path, so it needs numpy alone.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from latpred.models.engine import Array, Engine
from latpred.models.formula import Answer
from latpred.models.plan import Context, Plan

Planner = Callable[[Context], Plan]

# Standard deviations in log time: of a GPU-wide offset, of smooth structure, and of a lone timing.
_OFFSET, _SIGNAL, _NOISE = 0.3, 0.15, 0.07
# Errors are alike over about this many log units of each coordinate.
_SIZE_REACH, _TIME_REACH, _INTENSITY_REACH = 11.0, 3.0, 4.0
_OUTLIER_NOISES = 2.0
_REWEIGHTINGS = 3
# From the first likeness to the nearest measurement down to the second, the interval reverts.
_NEAR, _FAR = 0.7, 0.2
_CHUNK_ROWS = 2048


class Point(NamedTuple):
    """One measurement, with its conditions."""

    context: Context
    shape: Sequence[float]
    time_us: float


def rescaled(engine: Engine, scales: Mapping[str, float]) -> Engine:
    """`engine` with its constants multiplied by `scales`, within their bounds."""
    constants = {
        name: min(max(getattr(engine.parameters.k, name) * scales.get(name, 1.0), c.low), c.high)
        for name, c in engine.op.constants.items()
    }
    parameters = engine.parameters._replace(k=SimpleNamespace(**constants))
    return Engine(engine.op, parameters, engine.forest, engine.input_names)


def coordinates(engine: Engine, shapes: Array, answer: Answer) -> Array:
    """Where each shape lies in a space in which near shapes have like errors."""
    sized = [at for at, field in enumerate(engine.op.fields) if field.kind == "size"]
    return np.column_stack(
        [
            np.log(shapes[:, sized]) / _SIZE_REACH,
            np.log(answer.analytic_us) / _TIME_REACH,
            np.log(answer.flops / answer.bytes) / _INTENSITY_REACH,
        ]
    )


def _likeness(a: Array, b: Array) -> Array:
    """The Matern 3/2 kernel."""
    squared = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    distance = np.sqrt(3 * np.maximum(squared, 0.0))
    likeness: Array = (1 + distance) * np.exp(-distance)
    return likeness


def by_context(points: Sequence[Point]) -> Iterator[tuple[Context, list[int], Array]]:
    """Each context among the points, with the positions and the shapes of its own."""
    positions: dict[Context, list[int]] = defaultdict(list)
    for at, point in enumerate(points):
        positions[point.context].append(at)
    for context, own in positions.items():
        yield context, own, np.array([points[at].shape for at in own], float)


@dataclasses.dataclass(frozen=True)
class Process:
    """A Gaussian process on log(measured / predicted)."""

    places: Array
    weights: Array

    @classmethod
    def through(
        cls, points: Sequence[Point], planner: Planner, scales: Mapping[str, float]
    ) -> Process:
        parts, errors = [], []
        for context, at, shapes in by_context(points):
            engine = rescaled(planner(context).engine, scales)
            answer = engine.many(shapes)
            parts.append(coordinates(engine, shapes, answer))
            errors.append(np.log([points[i].time_us for i in at] / answer.time_us))
        places, error = np.concatenate(parts), np.concatenate(errors)
        covariance = _OFFSET**2 + _SIGNAL**2 * _likeness(places, places)
        noise = np.full(len(error), _NOISE**2)
        for _ in range(_REWEIGHTINGS):
            weights = np.linalg.solve(covariance + np.diag(noise), error)
            # A timing that its neighbours contradict is a spike, and counts for less.
            noise = _NOISE**2 * np.maximum(np.abs(noise * weights) / (_OUTLIER_NOISES * _NOISE), 1)
        return cls(places, weights)

    def at(self, places: Array) -> tuple[Array, Array]:
        """The log correction, and how near the nearest measurement is, from 0 to 1."""
        shift, near = np.empty(len(places)), np.empty(len(places))
        for start in range(0, len(places), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            likeness = _likeness(places[chunk], self.places)
            shift[chunk] = (_OFFSET**2 + _SIGNAL**2 * likeness) @ self.weights
            near[chunk] = likeness.max(axis=1)
        return shift, np.clip((near - _FAR) / (_NEAR - _FAR), 0.0, 1.0)


class CalibratedEngine(Engine):
    """`log_bounds` is the interval near the measurements; far from them, it is the model's."""

    def __init__(self, base: Engine, process: Process, log_bounds: Sequence[float]) -> None:
        super().__init__(base.op, base.parameters, base.forest, base.input_names)
        self._parts = base, process, log_bounds

    def __reduce__(self) -> tuple[object, ...]:
        return CalibratedEngine, self._parts

    def one(self, shape: Sequence[float]) -> Answer:
        return Answer(*(float(column[0]) for column in self.many(np.array([shape], float))))

    def many(self, shapes: Array) -> Answer:
        base, process, (low, high) = self._parts
        answer = base.many(shapes)
        shift, near = process.at(coordinates(base, shapes, answer))
        time_us = np.maximum(answer.time_us * np.exp(shift), 1.0)
        # No measurement vouches for the slow path of an unaligned shape nearby.
        high = high + answer.unaligned
        far_low = np.minimum(np.log(answer.low_us / answer.time_us), low)
        far_high = np.maximum(np.log(answer.high_us / answer.time_us), high)
        return answer._replace(
            time_us=time_us,
            low_us=time_us * np.exp(far_low + near * (low - far_low)),
            high_us=time_us * np.exp(far_high + near * (high - far_high)),
        )
