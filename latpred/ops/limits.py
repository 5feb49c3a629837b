"""The least time that physics allows a kernel.

The limits are generous on purpose: no clock or cache state beats them. The audit sets aside rows
that do, and no prediction's interval reaches below them. `Op.transfer_us` is a stricter floor for
the model's own answers.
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
    # However it was timed, as much as L2 holds may have been there already, or not yet written.
    dram_us = xp.maximum(moved - hw.l2_bytes, 0.0) / (hw.dram_bytes_per_us * DRAM_MARGIN)
    l2_us = moved / (hw.sms * hw.clock_ghz * 1e3 * _L2_BYTES_PER_CLOCK)
    compute_us = flops / (hw.flops_per_us * hw.half_accumulate_gain * _COMPUTE_MARGIN)
    return LeastTimes(compute_us, xp.maximum(dram_us, l2_us), _SHORTEST_KERNEL_US)


def least_us(xp: Any, op: Op, s: Shape, hw: Hardware) -> Value:
    compute_us, memory_us, launch_us = limits(xp, op, s, hw)
    return xp.maximum(xp.maximum(compute_us, memory_us), launch_us)
