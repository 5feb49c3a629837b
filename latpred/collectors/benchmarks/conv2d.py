"""`conv2d` and each of its two gradients, without a bias and without `cudnn.benchmark`."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact, spread
from latpred.ops.query import Query

_CHECKED_IMAGES = 2
_CHECKED_CHANNELS = 4
_CHECKED_POSITIONS = 4  # along each side
_SLACK = 2.0  # the Winograd and FFT algorithms round more often than a plain sum


class _Convolution(NamedTuple):
    """The operands, and how the filter moves. Each reference sums the definition's terms."""

    x: Tensor
    weight: Tensor
    stride: int
    padding: int
    groups: int
    dtype: str

    def compare(self, output: Tensor, part: Tensor, expected: Tensor, terms: int) -> None:
        """`part` against sums of that many products of two normal values."""
        base.compare(output, part, expected, dtype=self.dtype, slack=_SLACK, typical=terms**0.5)


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    bs, c_in, c_out, size = (shape[name] for name in ("bs", "c_in", "c_out", "kernel_size"))
    stride, padding, groups = shape["stride"], shape["padding"], shape["groups"]
    image = functools.partial(inputs.image, channels_last=shape["channels_last"])
    x = image(bs, c_in, shape["height"], shape["width"])
    weight = image(c_out, c_in // groups, size, size)
    conv = _Convolution(x, weight, stride, padding, groups, query.dtype)
    # No bias, then the stride, padding, dilation, whether transposed, output padding and groups.
    settings = (None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups)

    if shape["grad"] == "none":
        warm, check = x, functools.partial(_check_output, conv)

        def run() -> Tensor:
            return torch.convolution(x, weight, *settings)

    else:
        sides = ((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
        warm = dy = image(bs, c_out, *sides)
        wanted = [shape["grad"] == name for name in ("input", "weight", "bias")]
        checker = _check_input_gradient if shape["grad"] == "input" else _check_weight_gradient
        check = functools.partial(checker, conv, dy)

        def run() -> Tensor:
            gradients = torch.ops.aten.convolution_backward(dy, x, weight, *settings, wanted)
            gradient: Tensor = gradients[wanted.index(True)]
            return gradient

    precision = functools.partial(base.precision, query.dtype)
    return Benchmark([Variant(run, {})], [warm], check, precision)


def _sampled(output: Tensor) -> tuple[list[int], ...]:
    """The images, channels, rows and columns to check."""
    counts = (_CHECKED_IMAGES, _CHECKED_CHANNELS, _CHECKED_POSITIONS, _CHECKED_POSITIONS)
    return tuple(map(spread, output.shape, counts))


def _pixels(tensor: Tensor, first: list[int], rows: Tensor, columns: Tensor) -> Tensor:
    """`tensor[first][:, :, rows][..., columns]` in float64, and zero for a place outside it.

    `rows` and `columns` are position x tap, so the result is first x channel x those four.
    """
    _, channels, height, width = tensor.shape
    inside = ((rows >= 0) & (rows < height))[:, :, None, None] & (columns >= 0) & (columns < width)
    places = (rows.clamp(0, height - 1).flatten(), columns.clamp(0, width - 1).flatten())
    values = exact(base.grid(tensor, first, range(channels), *(p.tolist() for p in places)))
    return values.reshape(len(first), channels, *inside.shape) * inside


def _check_output(conv: _Convolution, output: Tensor) -> None:
    images, channels, rows, columns = at = _sampled(output)
    c_out, group_in, size, _ = conv.weight.shape
    read = (
        torch.tensor(places)[:, None] * conv.stride - conv.padding + torch.arange(size)
        for places in (rows, columns)
    )
    windows = _pixels(conv.x, images, *read).chunk(conv.groups, dim=1)
    expected = [
        torch.einsum("ncatbu,ctu->nab", windows[channel * conv.groups // c_out], weight)
        for channel, weight in zip(channels, exact(conv.weight[channels]), strict=True)
    ]
    conv.compare(output, base.grid(output, *at), torch.stack(expected, dim=1), terms=group_in)


def _check_input_gradient(conv: _Convolution, dy: Tensor, output: Tensor) -> None:
    images, channels, rows, columns = at = _sampled(output)
    c_out, group_in, size, _ = conv.weight.shape
    group_out = c_out // conv.groups
    # An input pixel meets every stride-th tap of the filter, each for one output pixel.
    padded = [torch.tensor(places)[:, None] + conv.padding for places in (rows, columns)]
    taps = [place % conv.stride + torch.arange(0, size, conv.stride) for place in padded]
    written = ((place - tap) // conv.stride for place, tap in zip(padded, taps, strict=True))
    windows = _pixels(dy, images, *written).chunk(conv.groups, dim=1)
    expected = []
    for group, within in (divmod(channel, group_in) for channel in channels):
        filters = conv.weight.chunk(conv.groups)[group].transpose(0, 1)
        [weight] = _pixels(filters, [within], *taps)
        expected.append(torch.einsum("ncatbu,catbu->nab", windows[group], weight))
    conv.compare(output, base.grid(output, *at), torch.stack(expected, dim=1), terms=group_out)


def _check_weight_gradient(conv: _Convolution, dy: Tensor, output: Tensor) -> None:
    """One tap's gradient sums over every pixel, so only the first and last filter are checked."""
    c_out, group_in, size, _ = conv.weight.shape
    taps = spread(size, 3)
    for channel, within in ((0, 0), (c_out - 1, group_in - 1)):
        plane = exact(conv.x[:, channel * conv.groups // c_out * group_in + within])
        plane, incoming = F.pad(plane, [conv.padding] * 4), exact(dy[:, channel])
        _, height, width = incoming.shape
        met = (plane[:, t :: conv.stride, u :: conv.stride] for t in taps for u in taps)
        expected = torch.stack([(pixels[:, :height, :width] * incoming).sum() for pixels in met])
        part = base.grid(output[channel, within], taps, taps).flatten()
        conv.compare(output, part, expected, terms=incoming.numel())
