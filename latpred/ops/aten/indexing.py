"""Embeddings, indexing, and the loss that picks one value from each row."""

from __future__ import annotations

import math

from latpred.ops.aten.general import (
    INDEX_BYTES,
    copying,
    filling,
    moving,
    one_integer,
    priced_dtype,
    reducing,
)
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, is_list, rule
from latpred.ops.aten.tensors import broadcast

# Up to this many ids, an embedding's backward pass is one kernel after its fill. Above, it sorts.
_UNSORTED_IDS = 3072
_SORTED_EMBEDDING_LAUNCHES = 30
_SORTED_PUT_LAUNCHES = 9  # index_put with accumulate=True sorts its indices too


def _gather(call: AtenCall, source: Tensor, numel: int, indices: int) -> Match:
    moved = numel * source.element_bytes
    read = moved + indices * INDEX_BYTES
    return moving(call, "gather", source, numel=numel, bytes_in=read, bytes_out=moved)


@rule("aten::embedding(table, ids)")
def embedding(call: AtenCall) -> Match:
    table, ids = call.tensor("table", 2), call.tensor("ids")
    return _gather(call, table, ids.numel * table.sizes[1], ids.numel)


@rule("aten::embedding_dense_backward(grad, ids, rows)")
def embedding_backward(call: AtenCall) -> Match:
    grad, ids, rows = call.tensor("grad"), call.tensor("ids"), one_integer(call, "rows")
    table = rows * (grad.numel // ids.numel)
    read, written = (numel * grad.element_bytes for numel in (grad.numel, table))
    numel = max(grad.numel, table)
    scatter = moving(call, "scatter", grad, numel=numel, bytes_in=read, bytes_out=written)
    sorts = ids.numel > _UNSORTED_IDS
    return scatter._replace(launches=_SORTED_EMBEDDING_LAUNCHES if sorts else 2)


@rule("aten::_embedding_bag(table, ids, offsets, _, _, _, _, ends_too)")
@rule("aten::_embedding_bag_forward_only(table, ids, offsets, _, _, _, _, ends_too)")
def embedding_bag(call: AtenCall) -> Match:
    """The bags are taken to be equally long."""
    table, ids, bags = call.tensor("table", 2), call.tensor("ids"), call.tensor("offsets").numel
    bags = max(bags - (call.args.get("ends_too") is True), 1)
    shape = {"bs": bags, "seq": math.ceil(ids.numel / bags)}
    shape |= {"rows": table.sizes[0], "hidden": table.sizes[1]}
    return Match("embedding_bag", priced_dtype(table), {**shape})


@rule("aten::_embedding_bag_backward(grad, ids, _, _, _, _, rows, _, _, sparse)", wrapper=True)
@rule("aten::_embedding_bag_dense_backward(grad, ids, _, _, _, rows)")
def embedding_bag_backward(call: AtenCall) -> list[Match]:
    """Each id reads its bag's gradient. A dense gradient then sums them as an embedding's does."""
    grad, ids = call.tensor("grad", 2), call.tensor("ids")
    each = Tensor((ids.numel, grad.sizes[1]), grad.dtype)
    if call.args.get("sparse"):
        return [_gather(call, grad, each.numel, ids.numel)]
    return [embedding_backward(call._replace(args={**call.args, "grad": each}))]


@rule("aten::gather(x, _, index)")
def gather(call: AtenCall) -> Match:
    index = call.tensor("index")
    return _gather(call, call.tensor("x"), index.numel, index.stored_numel)


@rule("aten::index_select(x, dim, index)")
def index_select(call: AtenCall) -> Match:
    x, index, dim = call.tensor("x"), call.tensor("index"), one_integer(call, "dim")
    if not -len(x.sizes) <= dim < len(x.sizes):
        raise Unusable("inputs of an unexpected rank")
    return _gather(call, x, x.numel // x.sizes[dim] * index.numel, index.numel)


def _indexed_numel(call: AtenCall) -> int:
    """How many values `x[indices]` holds, with a mask taken to select them all."""
    x, indices = call.tensor("x"), call.tensors("indices")
    if any(index.dtype == "bool" for index in indices):
        return x.numel
    listed = call.args["indices"]
    taken = {dim for dim, index in enumerate(listed) if is_list(listed) and index is not None}
    whole = math.prod(size for dim, size in enumerate(x.sizes) if dim not in taken)
    return whole * math.prod(broadcast(indices))


@rule("aten::index(x, indices)", "aten::_unsafe_index(x, indices)")
def index(call: AtenCall) -> Match:
    numel = call.outputs[0].numel if call.outputs else _indexed_numel(call)
    return _gather(call, call.tensor("x"), numel, sum(x.numel for x in call.tensors("indices")))


def _write_at(call: AtenCall, numel: int, *, accumulates: bool, in_place: bool) -> list[Match]:
    """Writes `numel` values at indexed places of `x`, or of a clone of it."""
    x = call.tensor("x")
    moved = numel * x.element_bytes
    read = moved * (2 if accumulates else 1)
    write = moving(call, "strided", x, numel=numel, bytes_in=read, bytes_out=moved)
    return [write] if in_place else [copying(call, x, x.packed()), write]


@rule("aten::index_put(x, indices, values, accumulate)", wrapper=True)
@rule("aten::_index_put_impl(x, indices, values, accumulate)")
def index_put(call: AtenCall) -> list[Match]:
    values = call.tensor("values")
    try:
        numel = _indexed_numel(call)
    except Unusable:  # a trace does not record the indices
        numel = values.numel
    if not call.args.get("accumulate"):
        return _write_at(call, numel, accumulates=False, in_place=call.in_place)
    # The kernel is an embedding's backward pass. Only autograd accumulates into a new tensor, and
    # it does so in place, except when it is being traced.
    moved = numel * values.element_bytes
    scatter = moving(call, "scatter", values, numel=numel, bytes_in=moved, bytes_out=moved)
    return [scatter._replace(launches=_SORTED_PUT_LAUNCHES)]


@rule("aten::scatter(x, _, part)", "aten::scatter_add(x, _, part)")
@rule("aten::scatter_reduce(x, _, part)")
@rule("aten::index_copy(x, _, _, part)", "aten::index_add(x, _, _, part)")
def scatter(call: AtenCall) -> list[Match]:
    accumulates = call.name.endswith(("add", "reduce"))
    numel = call.tensor("part").numel
    return _write_at(call, numel, accumulates=accumulates, in_place=call.in_place)


@rule("aten::nll_loss_forward(x, target)", "aten::nll_loss2d_forward(x, target)")
def nll_loss(call: AtenCall) -> Match:
    picked = Tensor((call.tensor("target").numel,), call.tensor("x").dtype)
    return reducing(call, picked, [-1])


@rule("aten::nll_loss_backward(_, x, target)", "aten::nll_loss2d_backward(_, x, target)")
def nll_loss_backward(call: AtenCall) -> list[Match]:
    x, targets = call.tensor("x"), call.tensor("target").numel
    return [filling(call, x.packed()), _gather(call, x, targets, targets)]
