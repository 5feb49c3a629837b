"""`batch_norm` in either mode and pass. Its parameters and statistics are fp32, as in autocast."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base, gradients
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact
from latpred.ops.query import Query

_EPSILON = 1e-5
_CHECKED_CHANNELS = 2  # each in full, since its statistics need all of it


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    sizes = (shape[name] for name in ("bs", "channels", "height", "width"))
    x = inputs.image(*sizes, channels_last=shape["channels_last"])
    weight, bias, mean, variance = (inputs.near_one(shape["channels"]) for _ in range(4))
    at = base.spread(shape["channels"], _CHECKED_CHANNELS)

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, mean, variance, weight, bias, shape["training"], eps=_EPSILON)

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        centred = x - (x.mean((0, 1, 2)) if shape["training"] else exact(mean[at]))
        spread = centred.square().mean((0, 1, 2)) if shape["training"] else exact(variance[at])
        return (centred / (spread + _EPSILON).sqrt() * weight + bias).movedim(-1, 1)

    def sampled() -> list[Tensor]:
        return [x[:, at], weight[at], bias[at]]

    if not shape["backward"]:

        def check(output: Tensor) -> None:
            base.compare(output, output[:, at], formula(*map(exact, sampled())))

        variant = Variant(lambda: kernel(x, weight, bias), {})
        return Benchmark([variant], [x], check)

    backward = gradients.Backward(inputs, kernel, [x, weight, bias])

    def check_gradients(found: gradients.Gradients) -> None:
        expected = gradients.reference(formula, sampled(), backward.incoming[:, at])
        base.compare(found[0], found[0][:, at], expected[0], slack=gradients.SLACK, typical=1)
        typical = (x.numel() / shape["channels"]) ** 0.5  # of a sum over a channel
        for got, wanted in zip(found[1:], expected[1:], strict=True):
            base.compare(
                got, got[at], wanted, dtype=query.dtype, slack=gradients.SLACK, typical=typical
            )

    return backward.benchmark(check_gradients)
