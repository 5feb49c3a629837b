"""Bring rows that an earlier release stored up to today's schema."""

from __future__ import annotations

import pandas as pd


def upgrade(rows: pd.DataFrame, version: int) -> pd.DataFrame:
    """A new field's default is what the op meant without it, save for the cases here."""
    if version > 1:
        return rows
    # Version 1's collector and trace reader timed `torch._scaled_mm` on inputs that were already
    # fp8. A trace's rows are the only ones with torch's kernels named by the profiler.
    text = rows.reindex(columns=["op", "dtype", "origin", "timer", "backend", "kernel"]).astype(
        object
    )
    traced = (text["timer"] == "profiler") & (text["backend"] == "torch") & text["kernel"].notna()
    bare = (
        (text["op"] == "gemm") & (text["dtype"] == "fp8") & (traced | (text["origin"] == "collect"))
    )
    return rows.assign(quantize_input=~bare) if bare.any() else rows
