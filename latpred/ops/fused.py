"""The cost of serving engines' own fused norms and activations, which read each value once."""

from __future__ import annotations

from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts
from latpred.ops.base import Constant, Constants, Cost

_RESIDENT_BLOCKS = 8  # on each SM

CONSTANTS = {
    "floor_us": Constant(1.8, 1.0, 30.0, "Time of the smallest kernel"),
    # Few measured rows are wide enough to pin this down, and no SM streams slower.
    "row_bytes_per_clock": Constant(24.0, 8.0, 400.0, "Rate of one block on one row"),
    "block_clocks": Constant(120.0, 1.0, 3000.0, "Fixed cost of a block"),
    "element_clocks": Constant(0.03, 0.002, 2.0, "Issue cost of an element"),
    "overlap": Constant(3.0, 1.0, 12.0, "Sharpness of max(compute, memory)"),
    "reread_share": Constant(0.05, 0.001, 2.0, "Share of repeated reads that reach DRAM"),
    **formula_parts.MEMORY_CONSTANTS,
}


def cost(xp: Any, moved: Value, blocks: Value, width: Value, hw: Hardware, k: Constants) -> Cost:
    """`blocks` thread blocks, each of which handles `width` values, move `moved` bytes in all."""
    clocks_per_us = hw.clock_ghz * 1e3
    waves = blocks / hw.sms
    # Activations come from the kernel before, so they are in L2 whenever they fit.
    cached = moved * formula_parts.l2_share(xp, moved, hw, k)
    # A kernel that passes over a row twice finds it gone if the rows in flight overflow L2.
    in_flight = moved / xp.maximum(waves / _RESIDENT_BLOCKS, 1.0)
    reread = k.reread_share * moved * (1 - formula_parts.l2_share(xp, in_flight, hw, k))
    memory_us = formula_parts.memory_us(xp, moved + reread, cached, hw, k)
    issue_us = waves * (k.block_clocks + width * k.element_clocks) / clocks_per_us
    row_us = moved / blocks / (k.row_bytes_per_clock * clocks_per_us)
    # The floor is waits for memory, and the measured cards' show no gain from a faster clock.
    time_us = k.floor_us + row_us + formula_parts.blend(xp, issue_us, memory_us, k.overlap)
    features = {
        "floor_share": k.floor_us / time_us,
        "compute_over_memory": issue_us / memory_us,
        "bytes_over_l2": moved / hw.l2_bytes,
        "tile_bytes": width * hw.element_bytes,
        "tile_waves": waves,
        "width_alignment": formula_parts.power_of_two_part(xp, width, 8),
    }
    return Cost(time_us, 1.0, width, waves, features)
