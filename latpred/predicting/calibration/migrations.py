"""The measurements in a calibration of format version 1, 2 or 3, as today's format has them."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from latpred.core.backends import KNOWN
from latpred.core.dtypes import dtype_of_width
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.measurements.store import keys, lookup
from latpred.ops.base import Op
from latpred.predicting.calibration import correction
from latpred.predicting.calibration.fit import Point

if TYPE_CHECKING:
    from latpred.measurements.store.index import Index, Timing

# Version 1 stored a point, and the fields of its shape, by position.
_VERSION_1_POINT = ("dtype", "backend", "cache", "variant", "weight_copies", "shape", "time_us")
_VERSION_1_FIELDS = {
    "gemm": "M N K bias",
    "bmm": "bs M N K",
    "attention": "bs seq kv_len n_heads kv_heads head_dim causal window kv_dtype",
    "rms_norm": "rows hidden residual",
    **dict.fromkeys(["layer_norm", "softmax"], "rows hidden"),
    **dict.fromkeys(["add", "mul", "gelu", "relu", "silu_mul"], "numel"),
    "moe": "tokens hidden inter experts top_k tp ep skew",
    "all_reduce": "numel gpus link_gbs",
}
# A time that is this many times its work's, at the datasheet's rates, is not in milliseconds.
_WRONG_UNIT_FACTOR = 200


def named(op: Op, stored: list[Any]) -> dict[str, Any]:
    """A point of version 1, with names."""
    point = dict(zip(_VERSION_1_POINT, stored, strict=True))
    shape = dict(zip(_VERSION_1_FIELDS[op.name].split(), point["shape"], strict=True))
    if "kv_dtype" in shape:
        shape["kv_dtype"] = dtype_of_width(shape["kv_dtype"], point["dtype"])
    return point | {"shape": shape}


def _is_in_another_unit(point: Point) -> bool:
    c = point.context
    hw = hardware(c.spec, c.dtype, COLD_COPIES)
    log_work_us = correction.scales_of(np, c.op, c.op.named(point.shape), hw).scales[0]
    return bool(point.time_us > _WRONG_UNIT_FACTOR * np.exp(log_work_us))


def _medians(point: Point, timings: Iterable[Timing]) -> Iterator[Point]:
    """The point's shape, under each backend and cache state that it was timed in."""
    times_us = defaultdict(list)
    for timing in timings:
        cache = "warm" if timing.cache == "warm" else "cold"
        context = point.context._replace(backend=timing.backend, cache=cache)
        times_us[context].append(timing.time_ms * 1e3)
    return (Point(c, point.shape, statistics.median(own)) for c, own in times_us.items())


def _could_be_in(point: Point, timing: Timing) -> bool:
    """Whether the point may come from this timing. A user's own backend was stored as none."""
    c = point.context
    pooled = c.backend is None and timing.backend not in KNOWN
    same_cache = (timing.cache == "warm") == (c.cache == "warm")
    return same_cache and (pooled or timing.backend == c.backend)


def _as_stored(point: Point, index: Index | None) -> Iterable[Point]:
    """The point, unless the store now judges a row of its shape otherwise than that release did."""
    query = point.query
    key = keys.of_query(query)
    if not (index and (row_count := len(index.identities(np.array([key]))))):
        return [] if _is_in_another_unit(point) else [point]
    usable = [
        timing
        for timing in index.timings(key)
        if not lookup.is_mostly_overhead(query.gpu, timing.timer, timing.time_ms)
    ]
    own = [timing for timing in usable if _could_be_in(point, timing)]
    if len(usable) == row_count and {timing.backend for timing in own} == {query.backend}:
        return [point]
    return _medians(point, own or usable)


def as_timed(points: list[Point]) -> list[Point]:
    """Each under the backend and cache state of its stored rows, unless those are unusable."""
    index = stored.index if (stored := lookup.current()) else None
    found = (each for point in points for each in _as_stored(point, index))
    return list({(each.context, *each.shape): each for each in found}.values())
