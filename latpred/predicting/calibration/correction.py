"""The form of a correction, which keeps a larger shape from coming out faster.

    calibrated = model * exp(offset + falling(log model) + rising(log sizes, FLOPs, bytes))

`rising` is a sum of ramps with no negative weight, and `falling` has a slope between -1 and 0. So
the calibrated time grows with the model's time and with each size, and never faster than the
model's time does. Where the model says that a larger shape is no faster, so does this, and where
the model's trees dip, this dips no further. A correction that should shrink with a size does so
by falling with the time and rising with the other sizes.

The greater or the lesser of two such functions is another, and so is any that only rises with the
shape. That is how a correction is confined: it is clipped between a floor and a ceiling that only
rise, and that the model's own time passes a little beyond the rows.

Each function takes `xp`: numpy for fitting, and a tracer for the code that answers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops.base import Op, Shape, changed
from latpred.ops.limits import least_us

RAMPS = 4  # of equal width, along the model's time and along each scale
_FEWEST_CORNERS = 60
_CORNER_WIDTH = 1.0  # a corner rises over this many log units each side of its row
WORK_SCALES = 3  # the scales that come before the sizes
# Below these times, less work does not make a kernel shorter, or another kind of kernel.
_FLOOR_US, _NEGLIGIBLE_US = 3.0, 0.3
# Past the rows' work, the bounds close in on the model's time as this power of the work.
FADING_POWER = 3.0
_SHORTEST_KERNEL_US = 1.0  # no correction goes below this, unless the model does
_ROUNDING = 1 + 1e-9  # keeps a time at the physical floor above it in any unit
_SLIGHT = 0.05  # a change in log time that is not worth telling from none
_CALIBRATED_SHARE = 0.5  # an answer counts as calibrated if this much of the correction applies
# This far outside the rows' range in any scale, in log units, the interval is the model's again.
_INTERVAL_MARGIN = 2.0

NOT_APPLIED, PARTLY_APPLIED, APPLIED = range(3)  # how much of a correction an answer takes


def pools_variants(op: Op) -> bool:
    """Whether one correction serves all of the op's variants.

    A matmul's layouts do the same work on the same units, whereas decode says little about prefill.
    """
    return op.kind == "matmul"


@functools.cache
def size_names(op: Op) -> list[str]:
    return [field.name for field in op.fields if field.kind == "size"]


@functools.cache
def indicators(op: Op) -> list[tuple[str, int]]:
    """Each flag, and each value of a choice. Shapes that have one get an offset of their own."""
    flags = [(field.name, 1) for field in op.fields if field.kind == "flag"]
    return flags + [(field.name, at) for field in op.fields for at in range(len(field.choices))]


@functools.cache
def corners(op: Op) -> list[tuple[int, int, bool]]:
    """Each corner's two scales, and whether it rises once both are large, or once either is.

    Ramps follow one scale each. A corner lets an error depend on two, such as a large N and K.
    """
    pairs = itertools.combinations(range(WORK_SCALES + len(size_names(op))), 2)
    kinds = [(a, b, both) for a, b in pairs for both in (True, False)]
    return kinds * math.ceil(_FEWEST_CORNERS / len(kinds))


class ShapeScales(NamedTuple):
    """Where a shape lies. Nothing in `scales` or `costs` falls as the shape grows."""

    scales: Sequence[Value]  # the logs of its work, its arithmetic, its traffic and each size
    costs: Sequence[Value]  # the logs of what the bounds are multiples of
    indicators: Sequence[Value]
    traffic_us: Value  # what a kernel that only moved its bytes would take
    roofline_us: Value  # at the datasheet's rates, if L2 was full of operands
    least_us: Value  # the audit's limit


def scales_of(xp: Any, op: Op, s: Shape, hw: Hardware) -> ShapeScales:
    flops, moved = op.work(xp, s, hw.element_bytes)
    math_us, memory_us = flops / hw.flops_per_us, moved / hw.dram_bytes_per_us
    floor_us = max(op.fit_hints.usual_floor_us, _FLOOR_US)
    log_math, log_memory = xp.log(math_us + floor_us), xp.log(memory_us + floor_us)
    # The longer of the two is the roofline's time, which stands for the amount of work.
    log_work = xp.maximum(log_math, log_memory)
    sizes = [getattr(s, name) for name in size_names(op)]
    return ShapeScales(
        scales=[
            log_work,
            *map(xp.log, [math_us + _NEGLIGIBLE_US, memory_us + _NEGLIGIBLE_US, *sizes]),
        ],
        costs=[0 * log_work, log_math, log_memory, FADING_POWER * log_work],
        indicators=[
            xp.where(getattr(s, name) == value, 1.0, 0.0) for name, value in indicators(op)
        ],
        traffic_us=memory_us + floor_us,
        roofline_us=xp.maximum(math_us, (moved - hw.l2_bytes) / hw.dram_bytes_per_us),
        least_us=least_us(xp, op, s, hw),
    )


class Basis(NamedTuple):
    """Where the terms of a correction bend. It depends on the rows' shapes, and not their times."""

    knots: Sequence[Sequence[Value]]  # `RAMPS + 1` for the model's log time, then for each scale
    corners: Sequence[Sequence[Value]]  # the two scales of a measured shape, for each corner


def _clip(xp: Any, value: Value, lowest: Value, highest: Value) -> Value:
    return xp.minimum(xp.maximum(value, lowest), highest)


def terms(xp: Any, op: Op, basis: Basis, place: ShapeScales, model_us: Value) -> list[Value]:
    """The falling ramps, the rising ones, the corners and the indicators."""
    ramps = [
        _clip(xp, along, knots[at], knots[at + 1])
        for along, knots in zip([xp.log(model_us), *place.scales], basis.knots, strict=True)
        for at in range(RAMPS)
    ]
    bends = []
    for (a, b, both), (at_a, at_b) in zip(corners(op), basis.corners, strict=True):
        past = (xp.minimum if both else xp.maximum)(place.scales[a] - at_a, place.scales[b] - at_b)
        bends.append(_clip(xp, past, -_CORNER_WIDTH, _CORNER_WIDTH))
    return [*(-ramp for ramp in ramps[:RAMPS]), *ramps[RAMPS:], *bends, *place.indicators]


class TimeBounds(NamedTuple):
    """How far a correction may move a time. See `bounded`."""

    ceilings: Sequence[Value]  # the log of a multiple of each of `ShapeScales.costs`
    floors: Sequence[Value]
    best_speed: Value  # over the datasheet's rates, and at least 1: retail cards boost past them
    barred: Sequence[Value]  # for each indicator, 1 where it is a choice that no row made

    def bars(self, place: ShapeScales) -> Value:
        """Above 0 where the shape makes such a choice, and so is left uncorrected."""
        return sum(
            indicator * bar for indicator, bar in zip(place.indicators, self.barred, strict=True)
        )


def bounded(
    xp: Any, bounds: TimeBounds, place: ShapeScales, model_us: Value, wanted_us: Value
) -> Value:
    """A correction makes no shape much slower, or faster, than its rows were.

    That is in time, in time for each FLOP and for each byte, and in a measure that falls steeply
    with the work. So slow tiny kernels raise no large one, and fast large ones lower no tiny one.
    Nor is a speed believed that neither the datasheet, a row nor the model has shown.
    """
    ceilings = (cost + log for cost, log in zip(place.costs, bounds.ceilings, strict=True))
    floors = (cost + log for cost, log in zip(place.costs, bounds.floors, strict=True))
    best_us = xp.maximum(place.roofline_us / bounds.best_speed, place.least_us * _ROUNDING)
    floor_us = xp.maximum(xp.exp(functools.reduce(xp.maximum, floors)), best_us)
    lowest_us = xp.minimum(model_us, xp.maximum(floor_us, _SHORTEST_KERNEL_US))
    highest_us = xp.maximum(model_us, xp.exp(functools.reduce(xp.minimum, ceilings)))
    return xp.where(bounds.bars(place) > 0, model_us, _clip(xp, wanted_us, lowest_us, highest_us))


class Curve(NamedTuple):
    """A fitted correction."""

    basis: Basis
    offset: Value
    weights: Sequence[Value]  # of `terms`
    bounds: TimeBounds
    margin: Value  # in log work beyond the rows', to which an answer counts as calibrated
    slowest: Value  # a time over `ShapeScales.traffic_us` that none of its rows exceeds


def _moved(
    xp: Any, op: Op, curve: Curve, place: ShapeScales, model_us: Value
) -> tuple[Value, Value]:
    """The time that the terms ask for, and what the bounds leave of it."""
    own = terms(xp, op, curve.basis, place, model_us)
    shift = sum(term * weight for term, weight in zip(own, curve.weights, strict=True))
    wanted_us = model_us * xp.exp(curve.offset + shift)
    return wanted_us, bounded(xp, curve.bounds, place, model_us, wanted_us)


class Neighbour(NamedTuple):
    """For a decode, the correction of prefill, which `is_longer`; for a prefill, decode's."""

    curve: Curve
    is_longer: bool


def corrected(
    xp: Any, op: Op, s: Shape, hw: Hardware, model_us: Value, own: Curve, other: Neighbour | None
) -> tuple[Value, Value, ShapeScales]:
    """The calibrated time, what the correction would make of it unbounded, and the shape's place.

    Decode and prefill are corrected apart, yet a decode must not pass the prefill that it grows
    into. Below the longest that its decode may take, a prefill is raised to decode's correction.
    Above that, a decode is lowered to prefill's.
    """
    place = scales_of(xp, op, s, hw)
    wanted_us, time_us = _moved(xp, op, own, place, model_us)
    if other and other.is_longer:
        _, longer_us = _moved(xp, op, other.curve, place, model_us)
        time_us = xp.minimum(time_us, xp.maximum(longer_us, own.slowest * place.traffic_us))
    elif other:
        decode = scales_of(xp, op, changed(s, seq=0 * s.seq + 1), hw)
        _, decode_us = _moved(xp, op, other.curve, decode, model_us)
        longest_us = other.curve.slowest * decode.traffic_us
        time_us = xp.maximum(time_us, xp.minimum(decode_us, longest_us))
    return time_us, wanted_us, place


def _abs(xp: Any, value: Value) -> Value:
    return xp.maximum(value, -value)


def answer(
    xp: Any,
    op: Op,
    s: Shape,
    hw: Hardware,
    modelled: Sequence[Value],
    own: Curve,
    other: Neighbour | None,
    log_interval: tuple[Value, Value] | None,
) -> tuple[Value, Value, Value, Value]:
    """The time, the ends of its interval, and `NOT_APPLIED`, `PARTLY_APPLIED` or `APPLIED`.

    `modelled` is the model's time, the ends of its interval, and its slack for an unaligned shape.
    `log_interval` is the interval among the rows. Without any, it is as wide as the model's.
    """
    model_us, low_us, high_us, unaligned = modelled
    time_us, wanted_us, place = corrected(xp, op, s, hw, model_us, own, other)
    # In log time: how far the correction moved the answer, and how much the bounds held back.
    moved = _abs(xp, xp.log(time_us / model_us))
    withheld = _abs(xp, xp.log(time_us / wanted_us))
    share = (moved + _SLIGHT) / (moved + withheld + _SLIGHT)
    outside = [
        xp.maximum(knots[0] - scale, scale - knots[-1])
        for scale, knots in zip(place.scales, own.basis.knots[1:], strict=True)
    ]
    margin = xp.where(own.bounds.bars(place) > 0, -math.inf, own.margin)
    near = (share >= _CALIBRATED_SHARE) & (outside[0] <= margin)

    # Among the rows, the interval is that of their errors. Beyond, it fades into the model's.
    low, high = xp.log(low_us / model_us), xp.log(high_us / model_us)
    if log_interval:
        # No measurement vouches for the slow path of an unaligned shape nearby.
        near_low, near_high = log_interval[0], log_interval[1] + unaligned
        furthest = functools.reduce(xp.maximum, outside)
        sure = xp.where(near, share * _clip(xp, 1 - furthest / _INTERVAL_MARGIN, 0.0, 1.0), 0.0)
        low = sure * near_low + (1 - sure) * xp.minimum(low, near_low)
        high = sure * near_high + (1 - sure) * xp.maximum(high, near_high)
    # At the edge of the rows, or where the bounds hold much back, the model may be right.
    # So may more of the correction.
    back = xp.where(near, xp.minimum(moved, 2 * withheld), moved)
    onward, raised = xp.minimum(moved, withheld) / 2, time_us > model_us
    low, high = low - xp.where(raised, back, onward), high + xp.where(raised, onward, back)
    return (
        time_us,
        xp.maximum(time_us * xp.exp(low), xp.minimum(place.least_us * _ROUNDING, time_us)),
        time_us * xp.exp(high),
        xp.where(near, APPLIED, xp.where(time_us == model_us, NOT_APPLIED, PARTLY_APPLIED)),
    )
