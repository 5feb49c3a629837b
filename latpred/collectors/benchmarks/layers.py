"""Layers whose images, bags or sequences are independent of each other.

The reference is the same call in float64 on the CPU, which shares no kernel with the GPU's. It runs
on the first and the last of the batch, with `cudnn.benchmark` off and no bias.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base, gradients
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact
from latpred.ops import OPS, windows
from latpred.ops.query import Query

_CHECKED_OF_BATCH = 2
_SLACK = 2.0  # the Winograd and FFT algorithms round more often than a plain sum
_RECURRENT_SLACK = 4.0  # each step's rounding feeds the next
# The op leaves out the input's projection, which is next to nothing at this width.
_RECURRENT_INPUTS = 8

# From a batch, and the weights in its dtype and on its device.
Layer = Callable[..., Tensor]


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    built = _BUILDERS[query.op](query, inputs)
    return built._replace(context=functools.partial(base.precision, query.dtype))


def _of_batch(
    query: Query,
    inputs: RandomInputs,
    layer: Layer,
    x: Tensor,
    *weights: Tensor,
    backward: bool,
    slack: float = _SLACK,
) -> Benchmark:
    """The forward pass, or the gradient of `x`."""
    at = base.spread(len(x), _CHECKED_OF_BATCH)

    def reference(part: Tensor) -> Tensor:
        return layer(part, *map(exact, weights))

    def compare(output: Tensor, expected: Tensor) -> None:
        base.compare(output, output[at], expected, dtype=query.dtype, slack=slack)

    if not backward:
        forward = Variant(lambda: layer(x, *weights), {})
        return Benchmark([forward], [x], lambda output: compare(output, reference(exact(x[at]))))
    run = gradients.Backward(inputs, lambda x: layer(x, *weights), [x])

    def check(found: gradients.Gradients) -> None:
        compare(found[0], gradients.reference(reference, [x[at]], run.incoming[at])[0])

    return run.benchmark(check)


def _window(query: Query) -> list[list[int]]:
    """The sizes, kernel, stride, padding and dilation, each in torch's order of axes."""
    sides = windows.axes(OPS[query.op].named(query.values))[: query.shape["dims"]]
    return [list(each) for each in zip(*reversed(sides), strict=True)]


def _conv(query: Query, inputs: RandomInputs) -> Benchmark:
    shape, (space, kernel, stride, padding, dilation) = query.shape, _window(query)
    c_in, c_out, groups, transposed = (shape[x] for x in ("c_in", "c_out", "groups", "transposed"))
    channels = (c_in, c_out // groups) if transposed else (c_out, c_in // groups)

    def operand(*size: int) -> Tensor:
        first, second, *rest = size
        if shape["channels_last"]:
            return inputs.normal(first, *rest, second).movedim(-1, 1)
        return inputs.normal(*size)

    def layer(x: Tensor, weight: Tensor, groups: int = groups) -> Tensor:
        return torch.convolution(
            x, weight, None, stride, padding, dilation, transposed, [0] * len(space), groups
        )

    x, weight = operand(shape["bs"], c_in, *space), operand(*channels, *kernel)
    if shape["grad"] != "weight":
        return _of_batch(query, inputs, layer, x, weight, backward=shape["grad"] == "input")
    run = gradients.Backward(inputs, functools.partial(layer, x), [weight])

    def check(found: gradients.Gradients) -> None:
        # Each tap sums over the whole batch, so only the first and last filter are checked.
        for at in (0, -1):
            one = functools.partial(layer, exact(x[:, [at]]), groups=1)
            [expected] = gradients.reference(
                one, [weight[at, at][None, None]], run.incoming[:, [at]]
            )
            part, typical = (
                found[0][at, at],
                min(x[:, at].numel(), run.incoming[:, at].numel()) ** 0.5,
            )
            base.compare(
                found[0], part, expected[0, 0], dtype=query.dtype, slack=_SLACK, typical=typical
            )

    return run.benchmark(check)


def _pool(query: Query, inputs: RandomInputs) -> Benchmark:
    shape, (space, *window, dilation) = query.shape, _window(query)
    is_max = shape["pooling"] == "max"
    pool = getattr(F, f"{'max' if is_max else 'avg'}_pool{len(space)}d")
    settings = (*window, dilation) if is_max else window
    x = inputs.normal(shape["bs"], shape["channels"], *space)
    return _of_batch(query, inputs, lambda x: pool(x, *settings), x, backward=shape["backward"])


def _norm(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    x = inputs.normal(*(shape[name] for name in ("bs", "channels", "height", "width")))
    weight, bias = (inputs.near_one(shape["channels"]).to(x.dtype) for _ in "wb")

    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if query.op == "group_norm":
            return F.group_norm(x, shape["groups"], weight, bias)
        return F.instance_norm(x, weight=weight, bias=bias)

    return _of_batch(query, inputs, layer, x, weight, bias, backward=shape["backward"])


def _embedding_bag(query: Query, inputs: RandomInputs) -> Benchmark:
    bs, seq, rows, hidden = (query.shape[name] for name in ("bs", "seq", "rows", "hidden"))
    table, at = inputs.normal(rows, hidden), base.spread(bs, _CHECKED_OF_BATCH)
    ids = torch.randint(rows, (bs, seq), generator=torch.Generator().manual_seed(0))
    ids = ids.to(inputs.device)

    def check(output: Tensor) -> None:
        base.compare(output, output[at], exact(table[ids[at]]).sum(1), typical=seq**0.5)

    return Benchmark([Variant(lambda: F.embedding_bag(ids, table, mode="sum"), {})], [], check)


def _recurrent(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    make = getattr(torch.nn, shape["cell"].upper())
    module = make(_RECURRENT_INPUTS, shape["hidden"], bias=False, batch_first=True)
    for weight in module.requires_grad_(False).parameters():
        # Small enough that a state forgets its rounding errors.
        weight.copy_(inputs.normal(*weight.shape, std=0.5 * weight.shape[1] ** -0.5))
    module = module.to(inputs.device, inputs.dtype).train(shape["backward"])
    on_cpu = copy.deepcopy(module).to("cpu", torch.float64)

    def layer(x: Tensor) -> Any:
        return (on_cpu if x.dtype == torch.float64 else module)(x)[0]

    x = inputs.normal(shape["bs"], shape["seq"], _RECURRENT_INPUTS)
    return _of_batch(query, inputs, layer, x, backward=shape["backward"], slack=_RECURRENT_SLACK)


_BUILDERS = {
    "conv": _conv,
    "pool": _pool,
    "instance_norm": _norm,
    "group_norm": _norm,
    "embedding_bag": _embedding_bag,
    "recurrent": _recurrent,
}
