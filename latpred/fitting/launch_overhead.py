"""Some timers count a kernel's launch too, which no model or calibration may learn."""

from __future__ import annotations

import pandas as pd

from latpred.measurements import features

# These timers start before the host has launched the kernel.
_HOST_TIMERS = ("events", "host")
_KERNEL_FLOOR_MS = 0.003  # of the least time of a table, what is the kernel's own
_HOST_FLOOR_RANGE_MS = (0.01, 0.1)  # a least time outside this is not the host's
_TIMES_THE_FLOOR = 2.5  # a shorter row is mostly the host's, and is left out
_MOST_WORK_AT_FLOOR = 0.4  # the share of the least time that the roofline may explain


def without_host_time(rows: pd.DataFrame) -> pd.DataFrame:
    """Take the launch overhead out of rows that include it, and drop those that it dominates.

    The overhead is the least time that a source shows for the op on that GPU, if those rows do
    next to no work. A table with only long kernels shows none, and takes the other GPUs' median.
    """
    hosted = rows[rows["timer"].isin(_HOST_TIMERS) & (rows["cache"] != "cold")]
    if hosted.empty:
        return rows
    tables = hosted.groupby(["op", "gpu", "origin"], observed=True, dropna=False)
    least_ms = tables["gpu_time_ms"]
    floor_ms = least_ms.transform("quantile", 0.02).where(least_ms.transform("size") >= 200)
    work_ms = pd.Series(features.baseline_ms(hosted) - _KERNEL_FLOOR_MS, hosted.index)
    work_ms = work_ms.where(hosted["gpu_time_ms"] <= floor_ms).groupby(tables.ngroup())
    floor_ms = floor_ms.where(work_ms.transform("median") <= _MOST_WORK_AT_FLOOR * floor_ms)
    floor_ms = floor_ms.mask(floor_ms < _HOST_FLOOR_RANGE_MS[0], _KERNEL_FLOOR_MS)
    floor_ms = floor_ms.where(floor_ms <= _HOST_FLOOR_RANGE_MS[1])
    sources = [hosted["op"], hosted["origin"]]
    usual_ms = floor_ms.groupby(sources, observed=True, dropna=False).transform("median")
    host_ms = (floor_ms.fillna(usual_ms) - _KERNEL_FLOOR_MS).reindex(rows.index).fillna(0)
    clear = rows["gpu_time_ms"] >= _TIMES_THE_FLOOR * host_ms
    return rows.assign(gpu_time_ms=rows["gpu_time_ms"] - host_ms)[clear]
