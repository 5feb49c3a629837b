"""Timings that physics rules out.

The limits are generous on purpose: a row is set aside only if no clock or cache explains it.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from latpred import features
from latpred.catalog import CPU

FASTER_THAN_COMPUTE = "faster than the GPU's arithmetic allows"
FASTER_THAN_MEMORY = "faster than the GPU's memory allows"
FASTER_THAN_LAUNCH = "faster than any kernel runs"

# Retail cards boost up to 16% past their datasheet, and fp16 accumulation doubles a GeForce's rate.
_COMPUTE_MARGIN = 1.25
_GEFORCE_ACCUMULATE_GAIN = 2.0
_DRAM_MARGIN = 1.1
_L2_BYTES_PER_CLOCK = 128.0  # for each SM; twice what any has shown
_SHORTEST_KERNEL_US = 0.5


def limits_ms(rows: pd.DataFrame) -> pd.DataFrame:
    """For each checked GPU row, the least time that each resource permits."""
    flops, moved = features.work(rows, least=True)
    hw = features.hardware_columns(rows)
    half_rate = (hw.flops_per_us / hw.vector_flops_per_us * hw.element_bytes <= 4.5) | (
        rows["gpu"] == "RTX2080Ti"
    ).to_numpy()
    gain = np.where(half_rate & rows["dtype"].isin(["fp16", "fp8"]), _GEFORCE_ACCUMULATE_GAIN, 1.0)
    # However it was timed, as much as L2 holds may have been there already, or not yet written.
    dram_us = np.maximum(moved - hw.l2_bytes, 0) / (hw.dram_bytes_per_us * _DRAM_MARGIN)
    l2_us = moved / (hw.sms * hw.clock_ghz * 1e3 * _L2_BYTES_PER_CLOCK)
    limits_us = {
        FASTER_THAN_COMPUTE: flops / (hw.flops_per_us * _COMPUTE_MARGIN * gain),
        FASTER_THAN_MEMORY: np.maximum(dram_us, l2_us),
        FASTER_THAN_LAUNCH: np.full(len(rows), _SHORTEST_KERNEL_US),
    }
    return pd.DataFrame(limits_us, rows.index) / 1e3


def impossible(rows: pd.DataFrame) -> pd.Series:
    """Why each checked row cannot be true; empty where it can. cpu rows always pass."""
    codes = np.full(len(rows), -1)
    on_gpu = (rows["gpu"] != CPU).to_numpy()
    timed = rows if on_gpu.all() else rows[on_gpu]
    limits = limits_ms(timed)
    too_fast = timed["gpu_time_ms"].to_numpy() < limits.to_numpy().max(axis=1, initial=0)
    codes[on_gpu] = np.where(too_fast, limits.to_numpy().argmax(axis=1), -1)
    return pd.Series(pd.Categorical.from_codes(codes, list(limits)), rows.index)
