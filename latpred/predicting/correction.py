"""A calibrated answer: the model's, moved by a Gaussian process on its errors.

The correction fades into the model's own answer away from the measurements, and stops at the card's
limits. This is on the prediction path, so it needs numpy alone. A function that takes `xp` serves
a table, on columns, and the code for one query, on a tracer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latpred.core.hardware import Hardware, Value
from latpred.models.engine import Array
from latpred.models.formula import Answer
from latpred.ops.query import Context
from latpred.predicting.features import Describer
from latpred.predicting.gaussian_process import Features, GaussianProcess, Posterior
from latpred.predicting.peers import families_of
from latpred.predicting.plan import Plan
from latpred.predicting.reach import reach_of, share_of_correction, share_of_interval

PlanOf = Callable[[Context], Plan]
LogBounds = tuple[float, float]  # of log(measured / predicted)

_SHORTEST_KERNEL_US = 1.0  # no correction goes below this, unless the model does
_ROUNDING = 1 + 1e-9  # keeps a time at the physical floor above it in any unit


class Point(NamedTuple):
    """One measurement, with its conditions."""

    context: Context
    shape: Sequence[float]
    time_us: float


def by_context(points: Sequence[Point]) -> Iterator[tuple[Context, list[int], Array]]:
    """Each context among the points, with the positions and the shapes of its own."""
    positions: dict[Context, list[int]] = defaultdict(list)
    for at, point in enumerate(points):
        positions[point.context].append(at)
    for context, own in positions.items():
        yield context, own, np.array([points[at].shape for at in own], float)


def roofline_us(xp: Any, hw: Hardware, answer: Answer) -> Value:
    """The time at the datasheet's rates, if L2 was full of operands."""
    dram_us = (answer.bytes - hw.l2_bytes) / hw.dram_bytes_per_us
    return xp.maximum(answer.flops / hw.flops_per_us, dram_us)


def log_interval(
    xp: Any, answer: Answer, near_bounds: tuple[Value, Value] | None, distance: Value
) -> tuple[Value, Value]:
    """`near_bounds` by the measurements, and at least the answer's own away from them."""
    low, high = xp.log(answer.low_us / answer.time_us), xp.log(answer.high_us / answer.time_us)
    if near_bounds is None:
        return low, high
    near_low, near_high = near_bounds
    # No measurement vouches for the slow path of an unaligned shape nearby.
    near_high = near_high + answer.unaligned
    near = share_of_interval(xp, distance)
    return (
        near * near_low + (1 - near) * xp.minimum(low, near_low),
        near * near_high + (1 - near) * xp.maximum(high, near_high),
    )


def believed_us(xp: Any, corrected_us: Value, modelled: Answer, best_us: Value) -> Value:
    """Speed that neither the datasheet, a measurement nor the model has shown is not believed."""
    fastest_us = xp.minimum(xp.maximum(best_us, _SHORTEST_KERNEL_US), modelled.time_us)
    return xp.maximum(corrected_us, fastest_us)


def faded(
    xp: Any,
    modelled: Answer,
    corrected_us: Value,
    log_ends: tuple[Value, Value],
    share: Value,
    floor_us: Value,
) -> tuple[Value, Value, Value]:
    """The time and its interval, `share` of the way to the corrected ones in log time."""
    moved = xp.log(corrected_us / modelled.time_us)
    # Halfway, either may be right, so the interval stretches to hold both.
    stretch = 2 * share * (1 - share) * xp.maximum(moved, -moved)

    def between(modelled_us: Value, log_end: Value, beyond: Value) -> Value:
        way = xp.log(corrected_us / modelled_us) + log_end
        return xp.maximum(modelled_us * xp.exp(share * way + beyond), floor_us * _ROUNDING)

    return (
        between(modelled.time_us, 0.0, 0.0),
        between(modelled.low_us, log_ends[0], -stretch),
        between(modelled.high_us, log_ends[1], stretch),
    )


class Evidence(NamedTuple):
    """Measurements beside one model's answers for them, one in each row."""

    families: Sequence[str]  # whose constants the traits are of
    features: Features
    log_errors: Array  # log(measured / modelled)
    speeds: Array  # over the datasheet's rates

    @classmethod
    def of(cls, points: Sequence[Point], plan_of: PlanOf) -> Evidence:
        groups = [(plan_of(context), at, shapes) for context, at, shapes in by_context(points)]
        families = families_of(plan for plan, _, _ in groups)
        parts = []
        for plan, at, shapes in groups:
            times_us = np.array([points[i].time_us for i in at])
            answer = plan.engine.many(shapes)
            features, _ = Describer(plan, families).many(shapes, answer)
            speeds = roofline_us(np, plan.engine.parameters.hw, answer) / times_us
            parts.append((*features, np.log(times_us / answer.time_us), speeds))
        order = np.argsort([i for _, at, _ in groups for i in at])
        where, traits, errors, speeds = (np.concatenate(p)[order] for p in zip(*parts, strict=True))
        return cls(families, Features(where, traits), errors, speeds)

    def take(self, at: Any) -> Evidence:
        return Evidence(self.families, self.features.take(at), self.log_errors[at], self.speeds[at])


class Fit(NamedTuple):
    """What a set of measurements says about one model."""

    families: Sequence[str]
    process: GaussianProcess
    reach: float
    # Over the datasheet's rates, and at least 1: retail cards do boost past them.
    best_speed: float

    @classmethod
    def of(cls, evidence: Evidence) -> Fit:
        return cls(
            families=evidence.families,
            process=GaussianProcess(evidence.features, evidence.log_errors),
            reach=reach_of(evidence.features.coordinates),
            best_speed=max(1.0, float(evidence.speeds.max())),
        )


class Terms(NamedTuple):
    """What an answer takes from a calibration, besides the posterior."""

    reach: Value
    best_speed: Value
    # At a spread of 1. With none, the interval is the model's.
    log_bounds: tuple[Value, Value] | None


def corrected(
    xp: Any, hw: Hardware, modelled: Answer, floor_us: Value, posterior: Posterior, terms: Terms
) -> tuple[Value, Value, Value, Value]:
    """The time, the ends of its interval, and the share of the correction that they took."""
    shift, spread, distance = posterior
    best_us = roofline_us(xp, hw, modelled) / terms.best_speed
    corrected_us = believed_us(xp, modelled.time_us * xp.exp(shift), modelled, best_us)
    bounds = terms.log_bounds and (terms.log_bounds[0] * spread, terms.log_bounds[1] * spread)
    log_ends = log_interval(xp, modelled, bounds, distance)
    share = share_of_correction(xp, distance, terms.reach)
    return *faded(xp, modelled, corrected_us, log_ends, share, floor_us), share
