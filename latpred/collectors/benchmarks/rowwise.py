"""The norms and the softmaxes: eager, compiled or on Triton, and their eager backward."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base, gradients
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact
from latpred.ops.query import Query

_EPSILON = 1e-5
_CHECKED_ROWS = 12


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, _EPSILON)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, list(weight.shape), weight, _EPSILON)


def _add_rms_norm(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def _log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


def _softmax_formula(x: Tensor) -> Tensor:
    return x.exp() / x.exp().sum(-1, keepdim=True)


def _log_softmax_formula(x: Tensor) -> Tensor:
    return x - x.exp().sum(-1, keepdim=True).log()


def _norm_formula(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A layer norm, or without `bias` an RMS norm."""
    if bias is not None:
        return _norm_formula(x - x.mean(-1, keepdim=True), weight) + bias
    return x / (x.square().mean(-1, keepdim=True) + _EPSILON).sqrt() * weight


_SOFTMAXES = {
    "softmax": (_softmax, _softmax_formula),
    "log_softmax": (_log_softmax, _log_softmax_formula),
}


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    x = inputs.normal(query.shape["rows"], query.shape["hidden"])
    return (_softmax_benchmark if query.op in _SOFTMAXES else _norm)(query, inputs, x)


def _softmax_benchmark(query: Query, inputs: RandomInputs, x: Tensor) -> Benchmark:
    kernel, formula = _SOFTMAXES[query.op]
    if query.shape["backward"]:
        # A softmax's values, and so their gradients, shrink with the row's length.
        typical = 1 / x.shape[1] if query.op == "softmax" else 1.0
        return _backward(inputs, kernel, formula, [x], typical)
    rows = base.spread(len(x), _CHECKED_ROWS)

    def check(output: Tensor) -> None:
        base.compare(output, output[rows], formula(exact(x[rows])))

    return Benchmark([base.torch_variant(query.backend, kernel, x)], [x], check)


def _norm(query: Query, inputs: RandomInputs, x: Tensor) -> Benchmark:
    # With a mean of zero, the check could not tell a layer norm from an RMS norm.
    x += 0.5
    weight = inputs.normal(x.shape[1])
    bias = inputs.normal(x.shape[1]) if query.op == "layer_norm" else None
    parameters = [weight] if bias is None else [weight, bias]
    if query.shape["backward"]:
        kernel = _rms_norm if bias is None else _layer_norm
        return _backward(inputs, kernel, _norm_formula, [x, *parameters], typical=1.0)
    residual = inputs.normal(*x.shape) if query.shape.get("residual") else None
    rows = base.spread(len(x), _CHECKED_ROWS)

    def check(result: Tensor | tuple[Tensor, Tensor]) -> None:
        values = exact(x[rows])
        if residual is not None:
            values += exact(residual[rows])
            base.compare(result[1], result[1][rows], values)
        output = result[0] if isinstance(result, tuple) else result
        base.compare(output, output[rows], _norm_formula(values, *map(exact, parameters)))

    activations = [x] if residual is None else [x, residual]
    return Benchmark(_norm_variants(query.backend, x, weight, bias, residual), activations, check)


def _backward(
    inputs: RandomInputs,
    kernel: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    operands: list[Tensor],
    typical: float,
) -> Benchmark:
    """The gradients of the rows and of the parameters after them, whose size is about `typical`."""
    x, *parameters = operands
    backward = gradients.Backward(inputs, kernel, operands)
    rows = base.spread(len(x), _CHECKED_ROWS)

    def check(found: gradients.Gradients) -> None:
        expected = gradients.reference(formula, [x[rows], *parameters], backward.incoming[rows])
        parts = [found[0][rows], *(backward.run_on_part(rows)[1:] if parameters else ())]
        for output, part, wanted in zip(found, parts, expected, strict=True):
            base.compare(output, part, wanted, slack=gradients.SLACK, typical=typical)

    return backward.benchmark(check)


def _norm_variants(
    backend: str | None, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> list[Variant]:
    if backend == "triton":
        from latpred.collectors.benchmarks.triton_kernels import norm

        configs = norm.configs(x.shape[1])
        return base.triton_variants(norm.launch, configs, x, weight, bias, residual, _EPSILON)
    if bias is not None:
        return [base.torch_variant(backend, _layer_norm, x, weight, bias)]
    if residual is not None:
        return [base.torch_variant(backend, _add_rms_norm, x, weight, residual)]
    return [base.torch_variant(backend, _rms_norm, x, weight)]
