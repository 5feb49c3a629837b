"""What a card loses at its power limit.

Kernels are timed in short bursts, at the boost clock. Training keeps the tensor cores busy for
hours, and the card then lowers its clock to stay within its watts. The more arithmetic a step asks
of each watt, the more its products slow down. Its other kernels wait for memory, and do not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.schedule.kernel import Kernel
from latpred.schedule.pricing import Prices

_PRODUCTS = frozenset(
    name for name, op in OPS.items() if op.kind in ("matmul", "attention", "convolution")
)


class PowerLimit(NamedTuple):
    """`benchmarks/training.py --update` fits these two to whole training runs."""

    free_tflops_per_w: float = 0.50  # up to which a card keeps its clock
    exponent: float = 0.33

    def slowdown(self, tflops_per_w: float) -> float:
        return float(max(tflops_per_w / self.free_tflops_per_w, 1.0) ** self.exponent)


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


def sustained(time_ms: Callable[[Kernel], float], slowdown: float) -> Callable[[Kernel], float]:
    """Each kernel's time at the lower clock, as `simulate` asks for it."""
    return lambda kernel: time_ms(kernel) * (slowdown if kernel.op in _PRODUCTS else 1.0)
