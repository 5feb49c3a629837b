"""Optimizers' fused kernels, and the operators that apply one function to a list of tensors."""

from __future__ import annotations

import math
import re

from latpred.core.dtypes import DTYPES
from latpred.ops.aten.general import moving, no_named_op, priced_dtype
from latpred.ops.aten.registry import AtenCall, Match, Tensor, is_list, rule
from latpred.ops.optimizer import (
    CHUNK_VALUES,
    CHUNKS_PER_LAUNCH,
    FOREACH_PASSES,
    TENSORS_PER_LAUNCH,
)

_FOREACH = """abs add addcdiv addcmul clamp_max clamp_min div exp lerp maximum minimum mul neg pow
    reciprocal sign sqrt sub"""
# A trace records no dtype for a list of tensors, but these kernels are named for it.
_KERNEL_DTYPES = {"bf16": re.compile("BFloat16"), "fp16": re.compile("Half")}


def _listed(call: AtenCall, name: str) -> list[Tensor]:
    tensors = call.tensors(name)
    if tensors[0].dtype in DTYPES or not call.kernels:
        return tensors
    named = (dtype for dtype, word in _KERNEL_DTYPES.items() if word.search(call.kernels[0]))
    dtype = next(named, "fp32")
    return [tensor._replace(dtype=dtype) for tensor in tensors]


def _launches(tensors: list[Tensor]) -> int:
    chunks = sum(math.ceil(tensor.numel / CHUNK_VALUES) for tensor in tensors)
    return math.ceil(max(chunks / CHUNKS_PER_LAUNCH, len(tensors) / TENSORS_PER_LAUNCH))


def optimizer_step(parameters: list[Tensor], algorithm: str, *, fused: bool) -> Match:
    """One whole step over parameters of one dtype."""
    shape = {"numel": sum(tensor.numel for tensor in parameters), "tensors": len(parameters)}
    return Match(
        "optimizer",
        priced_dtype(parameters[0]),
        {**shape, "algorithm": algorithm, "fused": fused},
        launches=_launches(parameters) * (1 if fused else FOREACH_PASSES[algorithm]),
    )


@rule("aten::_fused_adamw(parameters)", "aten::_fused_adam(parameters)")
@rule("aten::_fused_sgd(parameters)")
def fused_optimizer(call: AtenCall) -> Match:
    algorithm = "sgd" if call.name.endswith("sgd") else "adamw"
    step = optimizer_step(_listed(call, "parameters"), algorithm, fused=True)
    return step._replace(general=no_named_op(call))


@rule(*(f"aten::_foreach_{name}(a, b, c)" for name in _FOREACH.split()))
def foreach(call: AtenCall) -> Match:
    tensors = _listed(call, "a")
    lists = [value for value in call.args.values() if is_list(value) and value]
    operands = sum(isinstance(value[0], Tensor) for value in lists)
    numel, each = sum(x.numel for x in tensors), sum(x.bytes for x in tensors)
    found = moving(
        call, "contiguous", tensors[0], numel=numel, bytes_in=operands * each, bytes_out=each
    )
    return found._replace(launches=_launches(tensors))
