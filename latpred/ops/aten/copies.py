"""Copies, casts, fills and concatenations."""

from __future__ import annotations

import re

from latpred.ops.aten.general import copying, filling, mapping, moving
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, rule

# A trace records no dtype for a list of tensors, but cat's kernel is named for the width.
_CAT_WIDTH = re.compile(r"OpaqueType<(\d+)u?>")
_DTYPE_OF_WIDTH = {"1": "bool", "2": "bf16", "4": "fp32", "8": "int64"}
# cat's general kernel works out two offsets for each value, where a strided copy shares the work.
_STRIDED_CAT_COST = 1.5
_HOST_COPY = re.compile(r"HtoD|DtoH|HostToDevice|DeviceToHost")

_MAKERS = """arange eye full full_like linspace new_full new_ones new_zeros ones
    ones_like rand rand_like randint randint_like randn randn_like scalar_tensor zeros zeros_like"""
_CONVERSIONS = """dequantize_4bit dequantize_blockwise int8_mm_dequant int8_vectorwise_dequant
    int8_vectorwise_quant quantize_4bit quantize_blockwise"""


def result(call: AtenCall) -> Tensor:
    if not call.outputs:
        raise Unusable(f"{call.operator}, whose result is not recorded")
    return call.outputs[0]


@rule("aten::copy(target, source)")
def copy(call: AtenCall) -> Match:
    if any(map(_HOST_COPY.search, call.kernels)):
        raise Unusable("a copy between the host and the GPU")
    return copying(call, call.tensor("source"), call.tensor("target"))


@rule("aten::clone(x)", "aten::_to_copy(x)", wrapper=True)
def clone(call: AtenCall) -> Match:
    return copying(call, call.tensor("x"), result(call))


@rule("aten::_local_scalar_dense(x)")
def item(call: AtenCall) -> Match:
    return copying(call, call.tensor("x"), call.tensor("x"))


@rule("aten::repeat(x)", "aten::flip(x)", "aten::roll(x)", wrapper=True)
def rearrange(call: AtenCall) -> Match:
    return mapping(call, [call.tensor("x")], result(call), "strided")


@rule("aten::fill(x)", "aten::normal(x)", "aten::uniform(x)", "aten::bernoulli(x)")
@rule("aten::zero(x)", "aten::random(x)", "aten::exponential(x)")
def fill(call: AtenCall) -> Match:
    return filling(call, call.outputs[0] if call.outputs else call.tensor("x"))


@rule(*(f"aten::{name}(_)" for name in _MAKERS.split()), wrapper=True)
def make(call: AtenCall) -> Match:
    return filling(call, result(call))


@rule("aten::constant_pad_nd(x)", "aten::slice_backward(x)", wrapper=True)
@rule("aten::select_backward(x)", "aten::diagonal_backward(x)", wrapper=True)
@rule("aten::diag_embed(x)", wrapper=True)
def pad(call: AtenCall) -> list[Match]:
    """Fills the result, and then copies the input into a part of it."""
    x, padded = call.tensor("x"), result(call)
    part = Tensor(x.sizes, x.dtype, padded.steps if len(x.sizes) == len(padded.sizes) else None)
    return [filling(call, padded), copying(call, x, part)]


@rule("aten::split_with_sizes_copy(x)", wrapper=True)
def split(call: AtenCall) -> Match:
    x = call.tensor("x")
    return moving(call, "concat", x, numel=x.numel, bytes_in=x.bytes, bytes_out=x.bytes)


@rule(*(f"bitsandbytes::{name}(x, scales)" for name in _CONVERSIONS.split()))
def convert(call: AtenCall) -> Match:
    """Quantising and its inverse are one vectorised pass."""
    sides = [call.tensor("x"), result(call)]
    read = sum(call.tensor(name).bytes for name in ("x", "scales") if call.has(name))
    wide = max(sides, key=lambda tensor: tensor.bytes)
    written = sum(tensor.bytes for tensor in call.outputs)
    return moving(call, "contiguous", wide, numel=wide.numel, bytes_in=read, bytes_out=written)


@rule("aten::cat(parts)")
@rule("aten::stack(parts)", "aten::_chunk_cat(parts)", wrapper=True)
def cat(call: AtenCall) -> Match:
    parts = call.tensors("parts")
    if width := _CAT_WIDTH.search(" ".join(call.kernels)):
        parts = [x._replace(dtype=_DTYPE_OF_WIDTH.get(width[1], x.dtype)) for x in parts]
    widest = max(parts, key=lambda part: part.element_bytes)
    numel = sum(part.numel for part in parts)
    read, written = sum(part.bytes for part in parts), numel * widest.element_bytes
    if all(x.is_contiguous for x in parts) or all(x.is_dense and x.is_channels_last for x in parts):
        return moving(call, "concat", widest, numel=numel, bytes_in=read, bytes_out=written)
    # Each part gets half of the GPU's threads at most, so a lopsided pair leaves the rest idle.
    covered = round(_STRIDED_CAT_COST * max(numel, 2 * max(part.numel for part in parts)))
    found = moving(call, "strided", widest, numel=covered, bytes_in=read, bytes_out=written)
    return found._replace(stands_for="a concatenation of tensors that are not contiguous")
