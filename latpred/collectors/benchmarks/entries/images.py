"""The entries of `conv2d` and `batch_norm`."""

from __future__ import annotations

from typing import NamedTuple

from latpred.collectors.benchmarks.entries import base
from latpred.collectors.benchmarks.entries.base import (
    MAX_FLOPS,
    MAX_TENSOR_VALUES,
    Collector,
    Drawn,
    SizeRandom,
)
from latpred.ops.query import Query

_SIDES = (7, 8, 14, 16, 28, 32, 56, 64, 112, 128)  # of the feature maps of common networks


class _Layer(NamedTuple):
    c_in: int
    c_out: int
    side: int
    kernel_size: int
    stride: int
    padding: int
    groups: int = 1


def _draw_first_layer(rng: SizeRandom) -> _Layer:
    """One that reads an RGB image: a ConvNet's stem, or a vision transformer's patches."""
    if rng.chance(5 / 8):
        c_out, kernel = rng.choice([16, 24, 32, 48, 64, 96]), rng.choice([3, 7])
        side = rng.choice([128, 160, 224, 256, 384, 512])
        return _Layer(3, c_out, side, kernel, stride=2, padding=kernel // 2)
    c_out, patch = rng.choice([96, 128, 384, 768, 1024]), rng.choice([4, 14, 16, 32])
    return _Layer(3, c_out, rng.choice([224, 448]), patch, stride=patch, padding=0)


def _draw_inner_layer(rng: SizeRandom) -> _Layer:
    kind = rng.one_of(pointwise=33, dense=37, depthwise=17, grouped=5)
    side = rng.choice([*_SIDES, 14, 28, 56, 224, 256, rng.log_uniform(5, 300)])
    c_in, other = (rng.log_uniform(16, 2048, rng.choice([8, 32, 64])) for _ in "io")
    c_out, groups = c_in if rng.chance(0.35) else other, 1
    kernel = 1 if kind == "pointwise" else 5 if rng.chance(1 / 6) else 3
    if kind == "depthwise":
        c_out, groups, kernel = c_in, c_in, rng.choice([3, 3, 5, 7])
    if kind == "grouped":
        groups = rng.choice([2, 4, 8, 16, 32])
        c_in = c_out = groups * rng.choice([4, 8, 16, 24, 32, 64])
    stride = 2 if rng.chance(0.2) else 1
    return _Layer(c_in, c_out, side, kernel, stride, padding=kernel // 2, groups=groups)


def _draw_conv2d(rng: SizeRandom) -> Drawn:
    dtype, bs = rng.one_of(bf16=55, fp16=15, tf32=24, fp32=6), rng.count(512)
    first = rng.chance(0.08)
    layer = _draw_first_layer(rng) if first else _draw_inner_layer(rng)
    outputs = bs * layer.c_out * (layer.side // layer.stride) ** 2
    flops = 2 * outputs * layer.c_in // layer.groups * layer.kernel_size**2
    # Grouped kernels reach a small part of the peak.
    if flops > MAX_FLOPS[dtype] / (3 if layer.groups == 1 else 60):
        return None
    if bs * layer.c_in * layer.side**2 + outputs > MAX_TENSOR_VALUES:
        return None
    shape = layer._asdict() | {"dtype": dtype, "bs": bs, "channels_last": rng.chance(0.5)}
    shape["height"] = shape["width"] = shape.pop("side")
    return shape | {"grad": rng.one_of(none=44, input=0 if first else 28, weight=28)}


def _batch_norm_limit(query: Query) -> str | None:
    shape = query.shape
    if shape["training"] and shape["bs"] * shape["height"] * shape["width"] == 1:
        return "torch takes no statistics of one value to a channel"
    return None


def _draw_batch_norm(rng: SizeRandom) -> Drawn:
    side = rng.choice([*_SIDES, rng.log_uniform(5, 256)])
    bs, channels, backward = rng.count(512), rng.log_uniform(16, 2048, 8), rng.chance(0.4)
    if bs * channels * side**2 > MAX_TENSOR_VALUES:
        return None
    return (
        {"dtype": rng.one_of(bf16=45, fp16=20, fp32=35), "bs": bs, "channels": channels}
        | {"height": side, "width": side, "channels_last": rng.chance(0.5)}
        | {"training": backward or rng.chance(0.55), "backward": backward}
    )


COLLECTORS = {
    "conv2d": Collector(
        f"{base.BENCHMARKS}.conv2d",
        {"torch": (*base.FLOATS, "tf32")},
        honours=("stride", "padding", "groups", "channels_last", "grad"),
        draw=_draw_conv2d,
        share=50,
    ),
    "batch_norm": Collector(
        f"{base.BENCHMARKS}.batch_norm",
        base.EAGER,
        _batch_norm_limit,
        honours=("channels_last", "training", "backward"),
        draw=_draw_batch_norm,
        share=10,
    ),
}
