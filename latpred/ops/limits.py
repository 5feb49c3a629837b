"""The least time that physics allows a kernel.

The limits are generous on purpose: no clock or cache state beats them. The audit sets aside rows
that do, and no prediction's interval reaches below them. `datasheet_us` is a stricter floor for the
model's own answers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops.base import Op, Shape

_COMPUTE_MARGIN = 1.25  # retail cards boost up to 16% past their datasheet
DRAM_MARGIN = 1.1
_L2_BYTES_PER_CLOCK = 128.0  # for each SM; twice what any has shown
_SHORTEST_KERNEL_US = 0.5


class LeastTimes(NamedTuple):
    compute_us: Value
    memory_us: Value
    launch_us: Value


def limits(xp: Any, op: Op, s: Shape, hw: Hardware) -> LeastTimes:
    """The least time by each of the three bounds."""
    flops, moved = op.least_work(xp, s, hw.element_bytes)
    # However it was timed, as much as the caches hold may have been there, or not yet written.
    cached = hw.l2_bytes + hw.last_cache_bytes
    dram_us = xp.maximum(moved - cached, 0.0) / (hw.dram_bytes_per_us * DRAM_MARGIN)
    l2_us = moved / (hw.sms * hw.clock_ghz * 1e3 * _L2_BYTES_PER_CLOCK)
    compute_us = flops / (hw.flops_per_us * hw.half_accumulate_gain * _COMPUTE_MARGIN)
    return LeastTimes(compute_us, xp.maximum(dram_us, l2_us), _SHORTEST_KERNEL_US)


def least_us(xp: Any, op: Op, s: Shape, hw: Hardware) -> Value:
    compute_us, memory_us, launch_us = limits(xp, op, s, hw)
    return xp.maximum(xp.maximum(compute_us, memory_us), launch_us)


def datasheet_us(xp: Any, op: Op, s: Shape, hw: Hardware) -> Value:
    """The time at the listed rates. An answer counts on no overclocked memory or warm weights."""
    # Winograd's transform and the emulation of fp32 save FLOPs only off the tensor cores' path.
    flops, least_flops = (f(xp, s, hw.element_bytes).flops for f in (op.work, op.least_work))
    compute_us = xp.where(hw.tensor_cores > 0, flops, least_flops) / hw.flops_per_us
    return xp.maximum(xp.where(hw.overclocked > 0, 0.0, compute_us), op.transfer_us(xp, s, hw))
