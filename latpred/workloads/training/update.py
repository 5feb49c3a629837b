"""What ends a step: clipping the gradients, the optimizer, and making the weights ready again."""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

from latpred.ops.aten.tensors import Tensor
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import Schedule
from latpred.workloads.torch import optimizers
from latpred.workloads.torch.graph import OPTIMIZER
from latpred.workloads.training.data_parallel import Replicas, gradient_bytes
from latpred.workloads.training.linear import TO_FP8
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.tape import (
    FULL_BYTES,
    NARROW,
    Launches,
    Move,
    Weight,
    in_phase,
    moving,
)


class Update(NamedTuple):
    """One stage's."""

    launches: Schedule[Kernel]
    state_bytes: float  # without any fp32 copy of the weights
    scratch_bytes: float
    updated_values: int  # on one GPU


class _Held(NamedTuple):
    weight: Weight
    copies: int  # in the stage
    shards: int  # of its optimizer's state
    gradient_shards: int


def update_of(replicas: Replicas, weights: Counter[Weight]) -> Update:
    zero, held = replicas.layout.zero, []
    for weight, copies in weights.items():
        count = replicas.count(weight)
        held.append(_Held(weight, copies, count if zero else 1, count if zero > 1 else 1))
    return _update(replicas.recipe, tuple(held))


@functools.lru_cache(maxsize=1024)
def _update(recipe: Recipe, held: tuple[_Held, ...]) -> Update:
    framework, name, dtype = recipe.framework, recipe.optimizer, recipe.dtype
    trained = [each for each in held if each.weight.trained]
    shards = {each: _shards(recipe, each) for each in trained}
    parameters = [x for each in trained for x in shards[each]]
    tables = {x.sizes for each in trained if each.weight.is_table for x in shards[each]}
    values = sum(x.numel for x in parameters)
    if not values:
        return Update((), 0.0, 0.0, 0)
    launches: Launches = []
    if framework.clips_gradients:
        launches += moving("gradient_clip", dtype, values, Move(4, 0), Move(4, 4))
    launches += optimizers.optimizer_launches(name, parameters, tables)
    if framework.master_weights:
        launches += moving("weight_cast", dtype, values, NARROW)
    if in_fp8 := sum(x.copies * x.weight.numel for x in trained if x.weight.in_fp8):
        launches += moving("weight_cast", dtype, in_fp8, TO_FP8)
    if framework.keeps_gradients:
        kept = sum(x.copies * gradient_bytes(recipe, x.weight) / x.gradient_shards for x in trained)
        launches += moving("gradient_zero", dtype, kept / FULL_BYTES, Move(0, FULL_BYTES))
    return Update(
        in_phase(launches, OPTIMIZER),
        optimizers.state_bytes(name, parameters, tables),
        optimizers.scratch_bytes(name, parameters, tables),
        values,
    )


def _shards(recipe: Recipe, held: _Held) -> list[Tensor]:
    """The tensors that one GPU updates: whole ones as far as they go round, and then some rows."""
    weight = held.weight
    is_fp32 = recipe.framework.master_weights or weight.element_bytes == FULL_BYTES
    whole = Tensor(weight.sizes, "fp32" if is_fp32 else recipe.dtype)
    count, left = divmod(held.copies, held.shards)
    *outer, rows = weight.sizes[:-1] or weight.sizes
    part = (*outer, -(-rows * left // held.shards), *weight.sizes[len(outer) + 1 :])
    return [whole] * count + [whole._replace(sizes=part)] * bool(left)
