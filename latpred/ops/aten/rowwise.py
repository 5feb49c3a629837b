"""Norms and softmax, which reduce over each row."""

from __future__ import annotations

import math
import re

from latpred.ops.aten.general import copying, mapping, reducing
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, is_list, rule

# torch has other kernels for the other axes.
_LAST_AXIS_KERNEL = re.compile("softmax_warp_|cunn_SoftMax(Forward|Backward)|elementwise_kernel")


def _rows(call: AtenCall, op: str, hidden: int) -> Match:
    x = call.tensor("x")
    return Match(op, x.dtype, {"rows": x.numel // hidden, "hidden": hidden})


def _with_copies(call: AtenCall, found: Match) -> list[Match]:
    """These kernels take only contiguous tensors, so torch copies any other first."""
    operands = [call.tensor(name) for name in ("x", "grad") if call.has(name)]
    strided = [tensor for tensor in operands if not tensor.is_contiguous]
    return [found, *(copying(call, x, Tensor(x.sizes, x.dtype)) for x in strided)]


def _backward(found: Match, launches: int) -> Match:
    return found._replace(shape=found.shape | {"backward": True}, launches=launches)


@rule("aten::layer_norm(x, normalized_shape, weight)", wrapper=True)
@rule(
    "aten::native_layer_norm(x, normalized_shape, weight)",
    "aten::native_layer_norm_backward(grad, x, normalized_shape, _, _, weight)",
    "aten::rms_norm(x, normalized_shape, weight)",
    "aten::_fused_rms_norm(x, normalized_shape, weight)",
    "aten::_fused_rms_norm_backward(grad, x, normalized_shape, _, weight)",
)
def norm(call: AtenCall) -> list[Match]:
    sizes, normalized = call.tensor("x").sizes, call.args.get("normalized_shape")
    if not is_list(normalized):
        normalized = call.tensor("weight").sizes if call.has("weight") else ()
    if not 0 < len(normalized) <= len(sizes):
        raise Unusable("a norm whose axes are not recorded")
    op = "rms_norm" if "rms" in call.name else "layer_norm"
    found = _rows(call, op, math.prod(sizes[-len(normalized) :]))
    return _with_copies(call, _backward(found, launches=2) if call.has("grad") else found)


@rule("_C::rms_norm(x)", "_C::fused_add_rms_norm(x)")
@rule("sgl_kernel::rmsnorm(x)", "sgl_kernel::fused_add_rmsnorm(x)")
def engine_rms_norm(call: AtenCall) -> Match:
    norm = _rows(call, "rms_norm", hidden=math.prod(call.tensor("x").sizes[-1:]))
    norm.shape["residual"] = "fused_add" in call.operator
    return norm._replace(backend=call.engine)


def _softmax(call: AtenCall) -> Match:
    sizes, dim = call.tensor("x").sizes or (1,), call.args.get("dim")
    if call.args.get("cast_to") is not None:
        raise Unusable("inputs of mixed dtypes")
    if dim is None and all(map(_LAST_AXIS_KERNEL.search, call.kernels)):
        dim = -1
    if not isinstance(dim, int) or not -len(sizes) <= dim < len(sizes):
        raise Unusable("a softmax that is not known to be over the last axis")
    rows = _rows(call, "log_softmax" if "log" in call.name else "softmax", hidden=sizes[dim])
    is_last = dim in (-1, len(sizes) - 1)
    return rows._replace(
        dtype=None if call.args.get("half_to_float") else rows.dtype,
        stands_for="" if is_last else "a softmax that is not over the last axis",
    )


@rule("aten::softmax(x, dim, cast_to)", wrapper=True)
@rule("aten::_softmax(x, dim, half_to_float)", "aten::_log_softmax(x, dim, half_to_float)")
def softmax(call: AtenCall) -> list[Match]:
    return _with_copies(call, _softmax(call))


@rule(
    "aten::_softmax_backward_data(grad, x, dim)", "aten::_log_softmax_backward_data(grad, x, dim)"
)
def softmax_backward(call: AtenCall) -> list[Match]:
    """A plain softmax first multiplies the gradient by its output, in a kernel of its own."""
    return _with_copies(call, _backward(_softmax(call), launches=1 if "log" in call.name else 2))


@rule("aten::_safe_softmax(x, dim)", wrapper=True)
def safe_softmax(call: AtenCall) -> list[Match]:
    """After the softmax it finds the rows that are wholly masked, and clears them."""
    x = Tensor(call.tensor("x").sizes or (1,), call.tensor("x").dtype)
    masked, rows = Tensor(x.sizes, "bool"), Tensor((*x.sizes[:-1], 1), "bool")
    clearing = [mapping(call, [x], masked), reducing(call, masked, [-1])]
    return [*softmax(call), *clearing, mapping(call, [rows, x], x)]
