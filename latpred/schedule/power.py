"""What a card loses at its power limit.

Kernels are timed in short bursts, at the boost clock. Training keeps the tensor cores busy for
hours, and the card then lowers its clock to stay within its watts. The more arithmetic a step asks
of each watt, the more its products slow down. Its other kernels wait for memory, and do not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.schedule.kernel import Kernel
from latpred.schedule.pricing import Prices
from latpred.schedule.timeline import Timeline

_PRODUCTS = frozenset(
    name for name, op in OPS.items() if op.kind in ("matmul", "attention", "convolution")
)
_MOST_TFLOPS_PER_W = 1.35  # of any run that the rule was fitted to

# Products take `1 + POWER_LOSS * load**2` times as long, at a load in TFLOP/s for each watt.
# `benchmarks/training.py --update` fits it to whole training runs, and writes it here.
POWER_LOSS = 0.339


def slowdown(load_tflops_per_w: float, loss: float = POWER_LOSS) -> float:
    return 1 + loss * min(load_tflops_per_w, _MOST_TFLOPS_PER_W) ** 2


def tflops_per_w(gpu: GpuSpec, prices: Prices, wall_ms: float) -> float:
    """The mean load of a step that takes `wall_ms` in a burst. 8-bit products count half."""
    if not gpu.tdp_w or not wall_ms:
        return 0.0
    flops = sum(
        calls * answer.flops / (2 if _is_narrow(kernel.dtype) else 1)
        for kernel, calls, answer in prices.rows
        if kernel.op in _PRODUCTS
    )
    return flops / wall_ms / 1e9 / gpu.tdp_w


def _is_narrow(dtype: str) -> bool:
    return DTYPES[dtype].quantised and not DTYPES[dtype].weights_only


def sustained(time_ms: Callable[[Kernel], float], factor: float) -> Callable[[Kernel], float]:
    """Each kernel's time at the lower clock, as `simulate` asks for it."""
    return functools.partial(_sustained_ms, time_ms, factor)


def at_limit(burst: Timeline[Kernel], gpu: GpuSpec, prices: Prices) -> Timeline[Kernel]:
    """The same step, as one of many in a row."""
    factor = slowdown(tflops_per_w(gpu, prices, burst.wall_ms))
    return burst._replace(time_ms=sustained(burst.time_ms, factor))


def _sustained_ms(time_ms: Callable[[Kernel], float], factor: float, kernel: Kernel) -> float:
    return time_ms(kernel) * factor if kernel.op in _PRODUCTS else time_ms(kernel)
