"""The calls that stand for `elementwise` and `reduction`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base
from latpred.collectors.benchmarks.base import DROPOUT, Benchmark, RandomInputs, Variant, exact
from latpred.collectors.benchmarks.entries.vector import cast_dtype, elementwise_call
from latpred.ops.query import Query

_CHECKED_ELEMENTS = 1024
_CHECKED_SUMS = 8


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    if query.op == "reduction":
        return _reduction(inputs, **query.shape)
    name, numel = str(elementwise_call(query)), query.shape["numel"]
    x, at = inputs.normal(numel), base.spread(numel, _CHECKED_ELEMENTS)
    operands = [x]
    if name == "add":
        operands.append(inputs.normal(numel))
    if name == "masked_scale":
        operands.append(inputs.near_one(numel) > 0.5 + DROPOUT)
    kernel, formula = _calls(base.TORCH_DTYPES[cast_dtype(query.dtype)])[name]

    def check(output: Tensor) -> None:
        expected = formula(*(exact(operand[at]) for operand in operands))
        if name == "dropout":
            kept = exact(output[at]) != 0
            base.require_dropout_rate(kept)
            expected *= kept
        base.compare(output, output[at], expected)

    variant = Variant(functools.partial(kernel, *operands), {"call": name})
    return Benchmark([variant], operands, check)


def _calls(other: torch.dtype) -> dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]]:
    """Each call and its reference, where a cast is to `other`."""
    scale = 1 / (1 - DROPOUT)
    return {
        "fill": (torch.ones_like, lambda x: 0 * x + 1),
        "scale": (lambda x: x * 0.5, lambda x: x / 2),
        "add": (torch.add, lambda x, y: x + y),
        # Dropout's backward pass.
        "masked_scale": (
            lambda x, mask: torch.ops.aten.native_dropout_backward(x, mask, scale),
            lambda x, mask: x * mask * scale,
        ),
        "copy": (torch.clone, lambda x: x),
        "cast": (lambda x: x.to(other), lambda x: x),
        "dropout": (lambda x: F.dropout(x, DROPOUT), lambda x: x * scale),
    }


def _reduction(inputs: RandomInputs, rows: int, hidden: int, over: str) -> Benchmark:
    x, dim = inputs.normal(rows, hidden), 0 if over == "rows" else -1

    def check(output: Tensor) -> None:
        at = base.spread(len(output), _CHECKED_SUMS)
        terms = exact(x.movedim(dim, -1)[at])
        base.compare(output, output[at], terms.sum(-1), typical=x.shape[dim] ** 0.5 / 2)

    return Benchmark([Variant(lambda: x.sum(dim), {})], [x], check)
