"""`optimizer`: one step of AdamW, or of SGD with momentum, over tensors of equal size."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from latpred.collectors.benchmarks import base
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact
from latpred.ops.query import Query

_LEARNING_RATE = 1e-4
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.01
_EPSILON = 1e-8
_CHECKED_TENSORS = 3
_CHECKED_ELEMENTS = 256  # of each


def _adamw(parameter: Tensor, gradient: Tensor, steps: int) -> Tensor:
    """With the same gradient at every step, the corrected moments are it and its square."""
    for _ in range(steps):
        update = gradient / (gradient.abs() + _EPSILON) + _WEIGHT_DECAY * parameter
        parameter = parameter - _LEARNING_RATE * update
    return parameter


def _sgd(parameter: Tensor, gradient: Tensor, steps: int) -> Tensor:
    velocities = itertools.accumulate(_MOMENTUM**step for step in range(steps))
    return parameter - _LEARNING_RATE * sum(velocities) * gradient


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    size, larger = divmod(shape["numel"], shape["tensors"])
    # As small as one step, which would otherwise be lost in a 16-bit parameter's rounding.
    parameters = [
        inputs.normal(size + (at < larger), std=_LEARNING_RATE) for at in range(shape["tensors"])
    ]
    gradients = [inputs.normal_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    tensors, at = (
        base.spread(len(parameters), _CHECKED_TENSORS),
        base.spread(size, _CHECKED_ELEMENTS),
    )
    before = {tensor: parameters[tensor][at] for tensor in tensors}
    optimizer = _optimizer(parameters, shape["algorithm"], shape["fused"])
    steps = 0

    def run() -> list[Tensor]:
        nonlocal steps
        optimizer.step()
        steps += 1
        return parameters

    def check(output: list[Tensor]) -> None:
        formula = _adamw if shape["algorithm"] == "adamw" else _sgd
        for tensor, start in before.items():
            expected = formula(exact(start), exact(gradients[tensor][at]), steps)
            base.compare(output[tensor], output[tensor][at], expected, typical=_LEARNING_RATE)

    run()  # the first step makes the state
    return Benchmark([Variant(run, {})], [], check)


def _optimizer(parameters: list[Tensor], algorithm: str, fused: bool) -> torch.optim.Optimizer:
    if algorithm == "sgd":
        return torch.optim.SGD(
            parameters, _LEARNING_RATE, momentum=_MOMENTUM, fused=fused, foreach=not fused
        )
    return torch.optim.AdamW(
        parameters,
        _LEARNING_RATE,
        eps=_EPSILON,
        weight_decay=_WEIGHT_DECAY,
        fused=fused,
        foreach=not fused,
    )
