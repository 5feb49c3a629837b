"""Optimizers' fused kernels, and the operators that apply one function to a list of tensors."""

from __future__ import annotations

import math
import re

from latpred.core.dtypes import DTYPES
from latpred.ops.aten.general import filling, moving, no_named_op, priced_dtype
from latpred.ops.aten.registry import AtenCall, Match, Tensor, is_list, rule
from latpred.ops.optimizer import (
    CHUNK_VALUES,
    CHUNKS_PER_LAUNCH,
    FOREACH_PASSES,
    TENSORS_PER_LAUNCH,
)

_FOREACH = """abs add addcdiv addcmul clamp_max clamp_min div exp lerp maximum minimum mul neg pow
    reciprocal sign sqrt sub rsqrt zero"""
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


@rule("aten::_amp_foreach_non_finite_check_and_unscale(a)")
@rule(*(f"aten::_foreach_{name}(a, b, c)" for name in _FOREACH.split()))
def foreach(call: AtenCall) -> Match:
    tensors = _listed(call, "a")
    lists = [value for value in call.args.values() if is_list(value) and value]
    operands = sum(isinstance(value[0], Tensor) for value in lists)
    numel, each = sum(x.numel for x in tensors), sum(x.bytes for x in tensors)
    read = 0 if call.name == "_foreach_zero" else operands * each
    found = moving(call, "contiguous", tensors[0], numel=numel, bytes_in=read, bytes_out=each)
    return found._replace(launches=_launches(tensors))


@rule("aten::_foreach_copy(a, b)")
def foreach_copy(call: AtenCall) -> Match:
    targets, sources = _listed(call, "a"), _listed(call, "b")
    read, written = (sum(x.bytes for x in each) for each in (sources, targets))
    numel = sum(x.numel for x in targets)
    found = moving(call, "contiguous", targets[0], numel=numel, bytes_in=read, bytes_out=written)
    return found._replace(launches=_launches(targets))


@rule("aten::_foreach_norm(a)", "aten::_foreach_max(a)")
def foreach_reduction(call: AtenCall) -> Match:
    """Each block reduces a chunk, into a cleared buffer that one more kernel sums."""
    tensors = _listed(call, "a")
    numel, read = sum(x.numel for x in tensors), sum(x.bytes for x in tensors)
    written = len(tensors) * tensors[0].element_bytes
    found = moving(call, "contiguous", tensors[0], numel=numel, bytes_in=read, bytes_out=written)
    return found._replace(launches=_launches(tensors) + 2)


@rule("aten::_amp_update_scale(scale)")
def update_scale(call: AtenCall) -> Match:
    return filling(call, call.tensor("scale"))


@rule("bitsandbytes::optimizer_update_32bit(_, gradient, parameter, first, second)")
@rule("bitsandbytes::optimizer_update_8bit_blockwise(_, gradient, parameter, first, second)")
def bitsandbytes_update(call: AtenCall) -> Match:
    parameter = call.tensor("parameter")
    written = sum(call.tensor(x).bytes for x in ("parameter", "first", "second") if call.has(x))
    read = written + call.tensor("gradient").bytes
    return moving(call, "cast", parameter, numel=parameter.numel, bytes_in=read, bytes_out=written)
