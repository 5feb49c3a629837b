"""Layers that pair two inputs, which torch makes of several products."""

from __future__ import annotations

import math

from latpred.ops.aten.copies import result
from latpred.ops.aten.general import mapping, reducing
from latpred.ops.aten.registry import AtenCall, Match, Unusable, rule


def _product(call: AtenCall, bs: int, M: int, N: int, K: int) -> Match:
    dtype = call.dtype("a", "b")
    shape = {"bs": bs, "M": M, "N": N, "K": K}
    return Match("bmm", "tf32" if dtype == "fp32" and call.tf32 else dtype, {**shape})


@rule("aten::_euclidean_dist(a, b)", wrapper=True)
def distances(call: AtenCall) -> list[Match]:
    """Each side gets its squared lengths as further columns, and one product does the rest."""
    a, b, output = call.tensor("a"), call.tensor("b"), result(call)
    *batch, M, N = output.sizes
    ops = [_product(call, math.prod(batch), M, N, a.sizes[-1] + 2)]
    for x in (a, b):
        ops += [mapping(call, [x], x.packed()), reducing(call, x, [-1])]
        ops.append(mapping(call, [x], x.packed(), "concat"))
    return [*ops, *[mapping(call, [output], output)] * 2]


@rule("aten::_trilinear(a, b, c)", wrapper=True)
def bilinear(call: AtenCall) -> list[Match]:
    """`nn.Bilinear` and each of its gradients take two products for every output feature."""
    tensors = [call.tensor(name) for name in "abc"] + [result(call)]
    weight, first, *_ = sorted(tensors, key=lambda x: -len(x.sizes))
    if len(weight.sizes) != 3 or len(first.sizes) != 2:
        raise Unusable("inputs of an unexpected rank")
    (features, left, right), rows = weight.sizes, first.sizes[0]
    return [_product(call, 1, rows, right, left), _product(call, rows, 1, 1, right)] * features
