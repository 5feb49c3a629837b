"""aiter's tuned block-scaled fp8 GEMMs on AMD cards: profiler times in microseconds."""

from __future__ import annotations

from collections import Counter

import pandas as pd

from latpred.measurements.sources.base import Rows, finish, leave_out, require

ORIGIN = "aiter"

# The files name an architecture and its compute units, which an MI325X and an MI350X have too.
_GPUS = {"gfx942/304": "MI300X", "gfx950/256": "MI355X"}


def read(table: pd.DataFrame) -> Rows:
    """One `a8w8_blockscale_tuned_gemm` table. Its inputs are already fp8, and rotate out of L2."""
    require(table, ["gfx", "cu_num", "M", "N", "K", "us"], "aiter")
    skipped: Counter[str] = Counter()
    t = table.assign(gpu=(table["gfx"] + "/" + table["cu_num"].astype(str)).map(_GPUS))
    t = leave_out(t, t["gpu"].isna(), "a GPU that is not listed", skipped)
    rows = t[["gpu", "M", "N", "K"]].assign(gpu_time_ms=t["us"] / 1e3, quantize_input=False)
    labels = {"op": "gemm", "dtype": "fp8_block", "origin": ORIGIN, "timer": "profiler"}
    return finish(rows.assign(backend=ORIGIN, cache="cold", **labels), skipped)
