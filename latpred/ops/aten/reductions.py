"""Sums, means, norms and extremes."""

from __future__ import annotations

import math

from latpred.ops.aten.copies import result
from latpred.ops.aten.general import filling, mapping, moving, one_integer, reducing
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, rule
from latpred.ops.base import MAX_NUMEL

_SORTED_IN_ONE_BLOCK = 4096
_SCANS = "cumsum cumprod cummax cummin logcumsumexp _logcumsumexp _cummax_helper _cummin_helper"
_SCAN_COST = 2  # of a value, over a strided copy's: up a tree and down again; a rule of thumb
_OVER_DIMS = """all amax amin aminmax any argmax argmin count_nonzero max mean min nansum prod std
    std_mean sum var var_mean"""


@rule(*(f"aten::{name}(x, dim)" for name in _OVER_DIMS.split()))
@rule("aten::linalg_vector_norm(x, _, dim)", "aten::norm(x, _, dim)")
@rule("aten::_is_all_true(x)", "aten::_is_any_true(x)", wrapper=True)
def reduction(call: AtenCall) -> Match:
    x = call.tensor("x")
    if call.has("dim"):  # max and min of two tensors
        return mapping(call, [x, call.tensor("dim")], x.packed())
    rank = len(x.sizes)
    # A trace leaves the value out both where there is none and where it records no values.
    # Where the whole is reduced, a dtype may stand in its place.
    dims = () if isinstance(call.args.get("dim"), str | None) or not rank else call.integers("dim")
    if not all(-rank <= dim < rank for dim in dims):
        raise Unusable("inputs of an unexpected rank")
    return reducing(call, x, [dim % rank - rank for dim in dims or range(rank)])


@rule("aten::logsumexp(x, dim)", wrapper=True)
def logsumexp(call: AtenCall) -> list[Match]:
    """The maximum, the exponential of what is left, its sum, and five small kernels around them."""
    x, total = call.tensor("x"), result(call)
    whole = [mapping(call, [x, total], x.packed(), "strided"), mapping(call, [x], x.packed())]
    return [reduction(call), *whole, reduction(call), *[mapping(call, [total], total)] * 5]


@rule(*(f"aten::{name}(x)" for name in _SCANS.split()))
def scan(call: AtenCall) -> Match:
    x = call.tensor("x")
    written = sum(each.bytes for each in call.outputs or [x])
    # A vector gets one pass of CUB's, and anything else a kernel that takes each row in turn.
    is_vector = len(x.axes) < 2
    numel = x.numel if is_vector else min(x.numel * _SCAN_COST, MAX_NUMEL)
    found = moving(
        call,
        "contiguous" if is_vector else "strided",
        x,
        numel=numel,
        bytes_in=x.bytes,
        bytes_out=written,
    )
    return found._replace(stands_for="a scan")


@rule("aten::histc(x)", wrapper=True)
def histogram(call: AtenCall) -> list[Match]:
    """The bins are zeroed, and one pass over the values adds to them."""
    x, bins = call.tensor("x"), result(call)
    counting = moving(call, "strided", x, numel=x.numel, bytes_in=x.bytes, bytes_out=bins.bytes)
    return [filling(call, bins), counting._replace(stands_for="a histogram")]


@rule("aten::sort(x)")
def sort(call: AtenCall) -> list[Match]:
    """A radix sort passes over the keys and indices in two launches for each byte of a key."""
    x = call.tensor("x").packed()
    indices = x._replace(dtype="int64")
    moved = x.bytes + indices.bytes
    one_pass = moving(call, "strided", x, numel=x.numel, bytes_in=moved, bytes_out=moved)
    one_pass = one_pass._replace(stands_for="a pass of a sort")
    # One block sorts a short row in shared memory, between three copies.
    is_short = x.sizes[-1:] <= (_SORTED_IN_ONE_BLOCK,)
    passes = [one_pass] * 4 if is_short else [one_pass] * 2 * x.element_bytes
    return [filling(call, indices), *passes]


@rule("aten::topk(x)")
def topk(call: AtenCall) -> list[Match]:
    """It selects by radix as well, without moving the keys."""
    x = call.tensor("x")
    one_pass = reducing(call, x, [-1] if x.sizes else [])._replace(stands_for="a pass of a top-k")
    return [one_pass] * x.element_bytes


@rule("aten::multinomial(x, count)", wrapper=True)
def multinomial(call: AtenCall) -> list[Match]:
    """For one sample torch checks the weights, divides them by noise and takes the largest."""
    if one_integer(call, "count") != 1:
        raise Unusable("a draw of several samples")
    x = call.tensor("x").packed()
    whole, each_row = reducing(call, x, range(-len(x.sizes), 0)), reducing(call, x, [-1])
    return [whole, whole, each_row, filling(call, x), mapping(call, [x, x], x), each_row]


@rule("aten::isin(x, candidates)", wrapper=True)
def isin(call: AtenCall) -> list[Match]:
    """With few candidates, such as stop tokens, torch compares every pair. Else it sorts."""
    x, candidates = call.tensor("x"), call.tensor("candidates")
    if candidates.numel >= int(10 * x.numel**0.145):  # torch's own limit
        raise Unusable("a search among many values")
    pairs = Tensor((x.numel, candidates.numel), "bool")
    return [mapping(call, [x, candidates], pairs, "strided"), reducing(call, pairs, [-1])]


@rule("aten::dot(a, b)", "aten::mse_loss(a, b)", "aten::smooth_l1_loss(a, b)")
@rule("aten::huber_loss(a, b)", "aten::binary_cross_entropy(a, b)", "aten::soft_margin_loss(a, b)")
def reduced_pair(call: AtenCall) -> list[Match]:
    a, b = call.tensor("a"), call.tensor("b")
    each = Tensor((a.numel,), a.dtype)
    return [mapping(call, [a, b], a.packed()), reducing(call, each, [-1])]


@rule("aten::binary_cross_entropy_with_logits(a, b)", wrapper=True)
def loss_of_logits(call: AtenCall) -> list[Match]:
    """A log-sigmoid and three kernels of arithmetic, before the mean."""
    a = call.tensor("a")
    return [*[mapping(call, [a], a.packed())] * 2, reduced_pair(call)[0], *reduced_pair(call)]


@rule("aten::_weight_norm_interface(x)", "aten::_weight_norm_interface_backward(x, v)")
def weight_norm(call: AtenCall) -> Match:
    """A block scales each filter by its length, as a norm does each row."""
    x = call.tensor("x")
    rows = math.prod(x.sizes[:1])
    shape = {"rows": rows, "hidden": x.numel // rows, "backward": call.has("v")}
    return Match("rms_norm", x.dtype, {**shape}, stands_for="a weight norm")
