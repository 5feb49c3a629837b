"""Timings that physics rules out, by the limits of `latpred.ops.limits`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from latpred.core.catalog import CPU
from latpred.core.hardware import Hardware
from latpred.measurements import features
from latpred.ops.limits import DRAM_MARGIN, LeastTimes, limits

FASTER_THAN_COMPUTE = "faster than the GPU's arithmetic allows"
FASTER_THAN_MEMORY = "faster than the GPU's memory allows"
FASTER_THAN_LAUNCH = "faster than any kernel runs"


def limits_ms(rows: pd.DataFrame) -> pd.DataFrame:
    """For each checked GPU row, the least time that each resource permits."""
    limits_us = np.empty((len(LeastTimes._fields), len(rows)))
    every_hw = features.hardware_columns(rows)
    for op, at in features.by_op(rows):
        shape = features.shape_columns(op, rows[list(op.field_names)].iloc[at])
        hw = Hardware(*(column[at] for column in every_hw))
        limits_us[:, at] = np.broadcast_arrays(*limits(np, op, shape, hw))
    reasons = [FASTER_THAN_COMPUTE, FASTER_THAN_MEMORY, FASTER_THAN_LAUNCH]
    return pd.DataFrame(limits_us.T / 1e3, rows.index, reasons)


def impossible(rows: pd.DataFrame) -> pd.Series:
    """Why each checked row cannot be true; empty where it can. cpu rows always pass."""
    codes = np.full(len(rows), -1)
    on_gpu = (rows["gpu"] != CPU).to_numpy()
    timed = rows if on_gpu.all() else rows[on_gpu]
    least = limits_ms(timed)
    too_fast = timed["gpu_time_ms"].to_numpy() < least.to_numpy().max(axis=1, initial=0)
    codes[on_gpu] = np.where(too_fast, least.to_numpy().argmax(axis=1), -1)
    return pd.Series(pd.Categorical.from_codes(codes, list(least)), rows.index)


def outran_dram(size_bytes: Any, time_ms: Any, dram_bytes_per_ms: Any) -> Any:
    """Whether a call ended before DRAM could have sent that much, so that L2 must have held it."""
    return size_bytes > time_ms * dram_bytes_per_ms * DRAM_MARGIN
