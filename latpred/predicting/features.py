"""What a calibration knows of a shape: its coordinates, and its traits.

The coordinates say where it lies among the op's sizes. The traits say how the model treats it:

- for each measured family, the log of the analytic time with that family's constants over that with
  this GPU's. Shapes that those treat alike have like errors, however far apart they lie;
- the log of what the trees make of the analytic time;
- a mark for each variant of the op that shares its correction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from latpred.core.hardware import Value
from latpred.models.engine import Array
from latpred.models.formula import Answer
from latpred.ops.base import Op
from latpred.ops.query import Context
from latpred.predicting.gaussian_process import Features
from latpred.predicting.peers import Peers
from latpred.predicting.plan import Plan

# Errors are alike over about this many log units of each coordinate.
_SIZE_LENGTH_SCALE, _TIME_LENGTH_SCALE, _INTENSITY_LENGTH_SCALE = 6.0, 3.0, 4.0
# Each value of a choice, such as a pattern of access, is another kernel, and lies this far away.
_CHOICE_DISTANCE = 2.0
# The same for the traits: the root mean square of the families' log ratios, and the trees' one.
_PEER_LENGTH_SCALE, _TREES_LENGTH_SCALE = 0.24, 0.48
_VARIANT_DISTANCE = 1.0  # from the op's plain use to each variant that shares its correction


def pools_variants(op: Op) -> bool:
    """Whether one correction serves all of the op's variants.

    A matmul's layouts do the same work on the same units, whereas decode says little about prefill.
    """
    return op.kind == "matmul"


@functools.cache
def _coordinate_fields(op: Op) -> tuple[list[tuple[int, int]], list[int]]:
    """The position of each choice, with each of its values but the first; and that of each size."""
    choices = [(at, n) for at, field in enumerate(op.fields) for n in range(1, len(field.choices))]
    sizes = [at for at, field in enumerate(op.fields) if field.kind == "size"]
    return [] if pools_variants(op) else choices, sizes


def coordinates_of(xp: Any, op: Op, shape: Sequence[Value], answer: Answer) -> list[Value]:
    choices, sizes = _coordinate_fields(op)
    return [
        *[xp.where(shape[at] == number, _CHOICE_DISTANCE, 0.0) for at, number in choices],
        *[xp.log(shape[at]) / _SIZE_LENGTH_SCALE for at in sizes],
        xp.log(answer.analytic_us) / _TIME_LENGTH_SCALE,
        xp.log(xp.maximum(answer.flops, 1.0) / answer.bytes) / _INTENSITY_LENGTH_SCALE,
    ]


def coordinates(op: Op, shapes: Array, answer: Answer) -> Array:
    """Where each shape lies in a space in which near shapes have like errors."""
    return np.column_stack(coordinates_of(np, op, list(shapes.T), answer))


def marks_of(context: Context) -> list[float]:
    pooled = range(1, len(context.op.variants) if pools_variants(context.op) else 0)
    return [_VARIANT_DISTANCE * (context.variant == variant) for variant in pooled]


def traits_of(
    xp: Any, answer: Answer, peer_ratios: Sequence[Value], marks: Sequence[Value]
) -> list[Value]:
    unit = _PEER_LENGTH_SCALE * math.sqrt(len(peer_ratios))
    trees = xp.log(answer.time_us / answer.analytic_us) / _TREES_LENGTH_SCALE
    return [*(ratio / unit for ratio in peer_ratios), trees, *marks]


class Describer:
    """The features of one plan's shapes. Each comes with the shape's physical floor, in us."""

    def __init__(self, plan: Plan, families: Sequence[str]) -> None:
        self._op = plan.context.op
        self.peers = Peers(plan, families)
        self._marks = marks_of(plan.context)

    def many(self, shapes: Array, answer: Answer) -> tuple[Features, Array]:
        floor_us, *ratios = self.peers.many(shapes)
        traits = np.column_stack(np.broadcast_arrays(*traits_of(np, answer, ratios, self._marks)))
        return Features(coordinates(self._op, shapes, answer), traits), floor_us
