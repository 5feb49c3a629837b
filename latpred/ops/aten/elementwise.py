"""Activations, arithmetic and dropout, and the bytes that an operator with no rule moves."""

from __future__ import annotations

import re
from collections.abc import Sequence

from latpred.core.dtypes import DTYPES
from latpred.ops.aten.general import MASK_BYTES, access_pattern, copying, mapping, moving
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, rule
from latpred.ops.aten.tensors import broadcast

_STRIDED_KERNEL = re.compile(r"\b(unrolled_)?elementwise_kernel<")

_UNARY = """abs acos asin atan bitwise_not ceil celu cos cosh elu erf erfc erfinv exp exp2 expm1
    floor frac hardsigmoid hardswish hardtanh leaky_relu log log10 log1p log2 logit mish nan_to_num
    neg reciprocal round rsqrt sgn sigmoid sign sin sinh softplus sqrt tan tanh threshold trunc
    log_sigmoid_forward rrelu_with_noise"""
_BINARY = """atan2 bitwise_and bitwise_or bitwise_xor clamp_max clamp_min copysign div floor_divide
    fmod hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward maximum
    minimum mish_backward pow remainder rsub sigmoid_backward softplus_backward sub tanh_backward
    xlogy _prelu_kernel _prelu_kernel_backward hardshrink_backward softshrink_backward
    log_sigmoid_backward rrelu_with_noise_backward"""
_LOSSES = """binary_cross_entropy_backward huber_loss_backward mse_loss_backward
    smooth_l1_loss_backward soft_margin_loss_backward"""
_TERNARY = "addcdiv addcmul clamp lerp where"
_TESTS = "isinf isnan isneginf isposinf logical_not"
_COMPARISONS = "eq ge gt le logical_and logical_or logical_xor lt ne"

# Operators that touch only part of their first input, or do not read it at all.
_GATHERS = {"take", "masked_select"}
_SCATTERS = {"put", "masked_scatter", "index_fill"}


def _signatures(names: str, arguments: str) -> list[str]:
    return [f"aten::{name}({arguments})" for name in names.split()]


def _operands(call: AtenCall) -> list[Tensor]:
    """The tensors that the kernel reads. One without dimensions is passed to it by value."""
    tensors = [call.tensor(name) for name in call.args if name != "_" and call.has(name)]
    if not tensors:
        raise Unusable("no shapes were recorded: profile with record_shapes=True")
    return [tensor for tensor in tensors if tensor.sizes] or tensors[:1]


def _result(call: AtenCall, operands: Sequence[Tensor], dtype: str | None = None) -> Tensor:
    """The output as torch promotes and lays it out, where the call does not come with it."""
    if call.outputs or call.in_place:
        return (call.outputs or operands)[0]
    widest = max(operands, key=lambda tensor: (tensor.dtype in DTYPES, tensor.element_bytes))
    sizes = broadcast(operands)
    like = next((x for x in operands if x.sizes == sizes), Tensor(sizes, widest.dtype))
    return like.packed(dtype or widest.dtype)


@rule(*_signatures(_UNARY, "a"), *_signatures(_BINARY, "a, b"), *_signatures(_TERNARY, "a, b, c"))
@rule("aten::native_dropout_backward(a, b)", "aten::elu_backward(a, _, _, _, _, b)")
@rule(*_signatures(_LOSSES, "_, a, b"), "aten::tril(a)", "aten::triu(a)")
def pointwise(call: AtenCall, dtype: str | None = None) -> Match:
    operands = _operands(call)
    output = _result(call, operands, dtype)
    pattern = access_pattern(operands, output)
    unrecorded = any(tensor.strides is None for tensor in operands)
    if pattern == "contiguous" and unrecorded and any(map(_STRIDED_KERNEL.search, call.kernels)):
        pattern = "strided"
    return mapping(call, operands, output, pattern)


@rule(*_signatures(_TESTS, "a"), *_signatures(_COMPARISONS, "a, b"))
def comparison(call: AtenCall) -> Match:
    return pointwise(call, "bool")


def _named(call: AtenCall, op: str, *, operands: int) -> Match:
    """`op` if the call is its vectorised kernel on that many whole tensors; else a general one."""
    general, tensors = pointwise(call), _operands(call)
    if len(tensors) < operands or any(x.stored_numel != general.shape["numel"] for x in tensors):
        return general._replace(general=f"{op} with a scalar or a broadcast")
    if len({tensor.dtype for tensor in tensors}) > 1:
        return general._replace(general="inputs of mixed dtypes")
    if general.shape["pattern"] != "contiguous" or any(map(_STRIDED_KERNEL.search, call.kernels)):
        return general._replace(general=f"{op} of tensors that are not contiguous")
    if general.dtype != tensors[0].dtype:
        return general._replace(general=f"dtype {tensors[0].dtype}")
    return Match(op, general.dtype, {"numel": general.shape["numel"]})


@rule("aten::add(a, b)", "aten::mul(a, b)")
def binary(call: AtenCall) -> Match:
    return _named(call, call.name, operands=2)


@rule("aten::gelu(a)", "aten::relu(a)", "aten::silu(a)")
def activation(call: AtenCall) -> Match:
    return _named(call, call.name, operands=1)


@rule("aten::gelu_backward(a, b)", "aten::silu_backward(a, b)", "aten::threshold_backward(a, b)")
def activation_backward(call: AtenCall) -> Match:
    op = call.name.removesuffix("_backward").replace("threshold", "relu")
    found = _named(call, op, operands=2)
    return found if found.general else found._replace(shape=found.shape | {"backward": True})


@rule("_C::silu_and_mul(x)", "sgl_kernel::silu_and_mul(x)")
def silu_and_mul(call: AtenCall) -> Match:
    """The first argument is the output."""
    shape = {"numel": call.tensor("x").numel}
    return Match("silu_mul", call.dtype("x"), {**shape}, backend=call.engine)


@rule("aten::masked_fill(x, mask)")
def masked_fill(call: AtenCall) -> list[Match]:
    x, mask = call.tensor("x"), call.tensor("mask")
    if call.in_place:
        return [mapping(call, [x, mask], x)]
    clone = Tensor(broadcast([x, mask]), x.dtype)
    return [copying(call, x, clone), mapping(call, [clone, mask], clone)]


@rule("aten::native_dropout(x)")
def dropout(call: AtenCall) -> Match:
    x = call.tensor("x")
    written = x.numel * (x.element_bytes + MASK_BYTES)
    return moving(call, "dropout", x, numel=x.numel, bytes_in=x.bytes, bytes_out=written)


def moved_bytes(name: str, inputs: Sequence[int], written: int, *, in_place: bool) -> int:
    """The traffic of an operator with no rule, from the bytes of each input and of its results."""
    if name in _GATHERS:
        return 2 * written + sum(inputs[1:])
    if name in _SCATTERS and in_place:
        return sum(inputs[1:]) + inputs[-1]
    return sum(inputs) + written
