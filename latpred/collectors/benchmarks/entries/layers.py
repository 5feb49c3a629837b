"""The entries of `conv`, `pool`, two norms, `embedding_bag` and `recurrent`."""

from __future__ import annotations

import math

from latpred.collectors.benchmarks.entries import base
from latpred.collectors.benchmarks.entries.base import (
    MAX_FLOPS,
    MAX_TENSOR_VALUES,
    Collector,
    Drawn,
    SizeRandom,
)
from latpred.ops import OPS, windows
from latpred.ops.query import Query
from latpred.ops.recurrent import GATES
from latpred.ops.windows import Axis

_MODULE = f"{base.BENCHMARKS}.layers"
_WITH_TF32 = {"torch": (*base.FLOATS, "tf32")}
_LONGEST_SIDES = {1: 2**17, 2: 512, 3: 96}  # by the number of axes
_MOST_CHECKED_FLOPS = 2e10  # of one image, which the reference works out on the CPU


def _draw_space(rng: SizeRandom) -> list[int]:
    dims = rng.choice([1, 2, 3])
    return [rng.log_uniform(16, _LONGEST_SIDES[dims], rng.choice([1, 8])) for _ in range(dims)]


def _draw_conv(rng: SizeRandom) -> Drawn:
    dtype, bs, transposed = (
        rng.one_of(bf16=35, fp16=15, tf32=45, fp32=5),
        rng.count(128),
        rng.chance(0.4),
    )
    usual, stride, dilation = rng.choice([3, 3, 4, 5]), rng.choice([1, 1, 2]), rng.choice([1, 1, 2])
    space = _draw_space(rng)
    kernel = [usual if rng.chance(0.7) else rng.choice([1, 3, 5, 7]) for _ in space]
    sides = [Axis(n, k, stride, k // 2, dilation) for n, k in zip(space, kernel, strict=True)]
    c_in, c_out = (3 if rng.chance(0.1) else rng.log_uniform(8, 512, 8) for _ in "io")
    groups = math.gcd(c_in, c_out, 4) if rng.chance(0.1) else 1
    if rng.chance(0.1):
        c_out = groups = c_in
    pixels = math.prod(space) * (stride ** len(space) if transposed else 1)
    flops = 2 * pixels * c_in * c_out // groups * math.prod(kernel)
    if flops > _MOST_CHECKED_FLOPS or bs * flops > MAX_FLOPS[dtype] / 10:
        return None
    if bs * pixels * (c_in + c_out) > MAX_TENSOR_VALUES:
        return None
    return (
        {"dtype": dtype, "bs": bs, "c_in": c_in, "c_out": c_out, **windows.shape_of(sides)}
        | {"transposed": transposed, "groups": groups}
        | {"channels_last": len(space) > 1 and rng.chance(0.3)}
        | {"grad": rng.one_of(none=50, input=25, weight=25)}
    )


def _pool_limit(query: Query) -> str | None:
    for axis in windows.axes(OPS["pool"].named(query.values)):
        if 2 * axis.padding > axis.kernel:
            return "torch pads a pool by at most half of its window"
        if axis.dilation > 1 and query.shape["pooling"] == "mean":
            return "torch dilates only a maximum's window"
    return None


def _draw_pool(rng: SizeRandom) -> Drawn:
    space, kernel = _draw_space(rng), rng.choice([2, 2, 3, 3, 4, 5, 8])
    stride, padding = rng.choice([1, 2, kernel]), rng.choice([0, kernel // 2])
    bs, channels = rng.count(256), rng.log_uniform(8, 512, 8)
    if bs * channels * math.prod(space) > MAX_TENSOR_VALUES / 2:
        return None
    return (
        {"dtype": rng.one_of(bf16=35, fp16=15, fp32=50), "bs": bs, "channels": channels}
        | windows.shape_of([Axis(size, kernel, stride, padding) for size in space])
        | {"pooling": rng.one_of(max=1, mean=1), "backward": rng.chance(0.4)}
    )


def _instance_norm_limit(query: Query) -> str | None:
    is_one_value = query.shape["height"] * query.shape["width"] == 1
    return "torch takes no statistics of one value to a plane" if is_one_value else None


def _draw_instance_norm(rng: SizeRandom) -> Drawn:
    bs, channels, side = rng.count(128), rng.log_uniform(32, 1280, 32), rng.log_uniform(8, 512)
    if bs * channels * side**2 > MAX_TENSOR_VALUES:
        return None
    shape = {"dtype": rng.one_of(bf16=35, fp16=20, fp32=45), "bs": bs, "channels": channels}
    return shape | {"height": side, "width": side, "backward": rng.chance(0.4)}


def _draw_group_norm(rng: SizeRandom) -> Drawn:
    shape = _draw_instance_norm(rng)
    return shape and shape | {"groups": rng.choice([1, 8, 32, 32])}


def _draw_embedding_bag(rng: SizeRandom) -> Drawn:
    bs, seq = rng.log_uniform(32, 65536), rng.log_uniform(1, 200)
    rows, hidden = rng.log_uniform(1e3, 1e7), rng.choice([16, 32, 64, 128, 256])
    # What is looked up is summed at once and takes no memory, so it may be many times the table.
    if max(rows, bs, bs * seq / 10) * hidden > MAX_TENSOR_VALUES:
        return None
    shape = {"bs": bs, "seq": seq, "rows": rows, "hidden": hidden}
    return {"dtype": rng.one_of(bf16=25, fp16=15, fp32=60), **shape}


def _draw_recurrent(rng: SizeRandom) -> Drawn:
    shape = {"bs": rng.count(256), "seq": rng.log_uniform(1, 1024)}
    hidden, cell = rng.log_uniform(64, 2048, 64), rng.one_of(lstm=50, gru=35, rnn=15)
    dtype = rng.one_of(bf16=30, fp16=25, tf32=35, fp32=10)
    if 2 * math.prod(shape.values()) * GATES[cell] * hidden**2 > MAX_FLOPS[dtype] / 10:
        return None
    return {"dtype": dtype, **shape, "hidden": hidden, "cell": cell, "backward": rng.chance(0.4)}


COLLECTORS = {
    "conv": Collector(_MODULE, _WITH_TF32, draw=_draw_conv, share=25),
    "pool": Collector(_MODULE, base.EAGER, _pool_limit, draw=_draw_pool, share=6),
    "instance_norm": Collector(
        _MODULE, base.EAGER, _instance_norm_limit, draw=_draw_instance_norm, share=2
    ),
    "group_norm": Collector(_MODULE, base.EAGER, draw=_draw_group_norm, share=4),
    "embedding_bag": Collector(_MODULE, base.EAGER, draw=_draw_embedding_bag, share=3),
    "recurrent": Collector(_MODULE, _WITH_TF32, draw=_draw_recurrent, share=4),
}
