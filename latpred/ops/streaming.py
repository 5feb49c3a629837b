"""The cost of kernels that stream through memory: latency, instruction issue and traffic."""

from __future__ import annotations

from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts
from latpred.ops.base import Constant, Constants, Cost

CONSTANTS = {
    "floor_us": Constant(1.3, 0.6, 30.0, "Time of the smallest kernel", sd=0.5),
    "overlap": Constant(3.0, 1.0, 12.0, "Sharpness of max(latency, issue, memory)", sd=0.5),
    "hbm_efficiency": Constant(0.9, 0.3, 1.0, "Share of HBM's peak rate reached", sd=0.12),
    **{
        name: formula_parts.MEMORY_CONSTANTS[name]
        for name in ("gddr_efficiency", "ecc_efficiency", "split_l2_usable")
    },
    "l2_bytes_per_clock": Constant(12.0, 0.3, 128.0, "L2's rate for each SM, on top of DRAM's"),
    "l2_usable": Constant(1.0, 0.2, 2.0, "Share of L2 at which half of reads hit", sd=0.5),
    "l2_cliff": Constant(2.5, 1.0, 16.0, "How sharply hits fall as L2 fills", sd=0.5),
}


class StreamingKernel(NamedTuple):
    """One launch, or several in a row that the same resource limits."""

    blocks: Value
    latency_clocks: Value  # of one block that has an SM to itself
    issue_clocks: Value  # that one block takes of a full SM
    warm_bytes: Value  # just written by the kernel before, or written by this one
    cold_bytes: Value = 0.0  # from DRAM whatever their size, such as saved activations
    floors: Value = 1.0  # its least time, in units of `floor_us`


def evicted(xp: Any, footprint_bytes: Value, hw: Hardware, k: Constants) -> Value:
    """The share of a second pass over `footprint_bytes` that L2 no longer holds."""
    return 1 - formula_parts.l2_share(xp, footprint_bytes, hw, k)


def cost(
    xp: Any,
    kernels: list[StreamingKernel],
    hw: Hardware,
    k: Constants,
    width: Value,
    **features: Value,
) -> Cost:
    """The kernels one after another. The first one's blocks each handle `width` values."""
    clocks_per_us = hw.clock_ghz * 1e3
    floor_us = latency_us = issue_us = memory_us = moved = busy_us = 0.0
    for kernel in kernels:
        own_bytes = kernel.warm_bytes + kernel.cold_bytes
        cached = kernel.warm_bytes * formula_parts.l2_share(xp, own_bytes, hw, k)
        memory = formula_parts.memory_us(xp, own_bytes, cached, hw, k)
        issue = kernel.blocks / hw.sms * kernel.issue_clocks / clocks_per_us
        latency = kernel.latency_clocks / clocks_per_us
        overlapped = formula_parts.blend(
            xp, formula_parts.blend(xp, issue, memory, k.overlap), latency, k.overlap
        )
        busy_us = busy_us + overlapped
        floor_us = floor_us + kernel.floors * k.floor_us * formula_parts.slowness(hw)
        latency_us, issue_us = latency_us + latency, issue_us + issue
        memory_us, moved = memory_us + memory, moved + own_bytes
    time_us = floor_us + busy_us
    waves = kernels[0].blocks / hw.sms
    features |= {
        "floor_share": floor_us / time_us,
        "latency_share": latency_us / time_us,
        "issue_share": issue_us / time_us,
        "memory_share": memory_us / time_us,
        "bytes_over_l2": moved / hw.l2_bytes,
        "tile_bytes": width * hw.element_bytes,
        "tile_waves": waves,
        "width_alignment": formula_parts.power_of_two_part(xp, width, 64),
    }
    return Cost(time_us, 1.0, width, waves, features)
