"""The activations and the binary ops, eager or compiled, and the activations' backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base, gradients
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs
from latpred.ops.query import Query

_CHECKED_ELEMENTS = 1024


class _Formula(NamedTuple):
    operands: int
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]


_FORMULAS = {
    "add": _Formula(2, lambda a, b: torch.add(a, b), lambda a, b: a + b),
    "mul": _Formula(2, lambda a, b: torch.mul(a, b), lambda a, b: a * b),
    "gelu": _Formula(1, lambda x: F.gelu(x), lambda x: x * (1 + (x / 2**0.5).erf()) / 2),
    "relu": _Formula(1, lambda x: F.relu(x), lambda x: x * (x > 0)),
    "silu": _Formula(1, lambda x: F.silu(x), lambda x: x / (1 + (-x).exp())),
    "silu_mul": _Formula(2, lambda a, b: F.silu(a) * b, lambda a, b: a * b / (1 + (-a).exp())),
}


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    formula, numel = _FORMULAS[query.op], query.shape["numel"]
    operands = [inputs.normal(numel) for _ in range(formula.operands)]
    at = base.spread(numel, _CHECKED_ELEMENTS)
    if query.shape.get("backward"):
        return _backward(inputs, formula, operands[0], at)

    def check(output: Tensor) -> None:
        expected = formula.reference(*(base.exact(operand[at]) for operand in operands))
        base.compare(output, output[at], expected)

    variant = base.torch_variant(query.backend, formula.kernel, *operands)
    return Benchmark([variant], operands, check)


def _backward(inputs: RandomInputs, formula: _Formula, x: Tensor, at: list[int]) -> Benchmark:
    backward = gradients.Backward(inputs, formula.kernel, [x])

    def check(found: gradients.Gradients) -> None:
        [expected] = gradients.reference(formula.reference, [x[at]], backward.incoming[at])
        base.compare(found[0], found[0][at], expected, slack=gradients.SLACK, typical=0.5)

    return backward.benchmark(check)
