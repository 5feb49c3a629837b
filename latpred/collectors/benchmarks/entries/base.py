"""What a collector entry declares, and the distributions that its random shapes are made from."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from latpred.core.dtypes import DTYPES, find_dtype
from latpred.ops.query import Query

BENCHMARKS = "latpred.collectors.benchmarks"  # the package of latpred's own benchmark modules

# The dtypes that torch computes in as they are. tf32 is not one: its tensors are fp32.
FLOATS = tuple(
    name
    for name, dtype in DTYPES.items()
    if not dtype.quantised and find_dtype(dtype.torch_name) == name
)
EAGER = {"torch": FLOATS}
COMPILED = EAGER | {"inductor": FLOATS}
TRITON = {"triton": FLOATS}
ALL_TILES = "triton_tiles"  # the Triton matmul in every usual configuration, and not in a few
TRITON_BACKENDS = ("triton", ALL_TILES)

# The most that a random shape may hold, which keeps it to a few milliseconds on an H100 and to
# about 2 GB. A draw states its own limits as multiples of these.
MAX_FLOPS = {"bf16": 2.5e12, "fp16": 2.5e12, "fp8": 4e12, "tf32": 1e12, "fp32": 1.5e11}
MAX_VALUES = 3e8  # in all of a matrix product's operands
MAX_TENSOR_VALUES = 2.1e8  # in the input of an op that is bound by memory

# Hidden sizes, feed-forward sizes and vocabularies of well-known models.
_WIDTHS = (128, 256, 384, 512, 768, 896, 1024, 1152, 1280, 1536, 2048, 2304, 2560, 3072, 3584, 4096,
           5120, 6144, 7168, 8192, 2816, 4864, 8960, 10240, 11008, 12288, 13824, 14336, 16384,
           18944, 22016, 25600, 28672, 29568, 57344)  # fmt: skip
VOCABULARIES = (30522, 32000, 32128, 50257, 50265, 50304, 51865, 128256, 151936, 152064, 256000)

# A query's dtype, backend and fields, by name; None for a shape that came out too large.
Drawn = dict[str, Any] | None


class SizeRandom(random.Random):
    """Sizes as models have them: spread over many octaves, and often round, but not always."""

    def log_uniform(self, low: float, high: float, multiple: int = 1) -> int:
        size = math.exp(self.uniform(math.log(low), math.log(high)))
        return max(1, round(size / multiple)) * multiple

    def one_of(self, **weights: float) -> str:
        return self.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def count(self, high: int) -> int:
        """A batch or token count: a power of two, a multiple of 64, or anything."""
        size, kind = self.log_uniform(1, high), self.one_of(power=3, round=3, anything=4)
        if kind == "power":
            return 1 << round(math.log2(size))
        return size // 64 * 64 if kind == "round" and size >= 64 else size

    def width(self, high: int) -> int:
        """A layer's width: a real model's, or any, which is most often aligned."""
        if self.chance(0.35):
            return self.choice([width for width in _WIDTHS if width <= high])
        return self.log_uniform(48, high, self.choices([128, 64, 8, 1], [25, 15, 18, 7])[0])


class Collector(NamedTuple):
    """How one op is benchmarked.

    `module` is a full import path, and has a function `build(query, inputs) -> Benchmark`. A worker
    process imports it by that name, so for an op outside latpred it must import what registers it.
    """

    module: str
    dtypes: Mapping[str, tuple[str, ...]]  # for each backend that it runs on
    limit: Callable[[Query], str | None] = lambda query: None  # why a shape cannot run, if so
    # The optional fields that the benchmark reads; None for all. Any other must have its default,
    # so that a field which the op gains later is refused, and not timed as if it were not there.
    honours: tuple[str, ...] | None = None
    draw: Callable[[SizeRandom], Drawn] | None = None  # one random shape
    share: float = 1.0  # of a random sweep, against the other ops'
    # The oldest NVIDIA compute capability, for each backend that does not run on every GPU.
    first_capability: Mapping[str, float] = {}
