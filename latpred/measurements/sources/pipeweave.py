"""PipeWeave's block-scaled fp8 GEMMs: profiler times in microseconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

import pandas as pd

from latpred.measurements.sources.base import Rows, SourceFile, ending_in, finish, require

ORIGIN = "pipeweave"
DTYPE = "fp8_block"


def read(table: pd.DataFrame, gpu: str | None = None, dtype: str = DTYPE) -> Rows:
    """One table. `gpu` stands in for its `hardware` column."""
    t = table.assign(hardware=gpu) if gpu else table
    require(t, ["M", "N", "K", "hardware", "avg_duration"], "PipeWeave")
    rows = t[["M", "N", "K"]].assign(gpu=t["hardware"], gpu_time_ms=t["avg_duration"] / 1e3)
    labels = {"op": "gemm", "dtype": dtype, "origin": ORIGIN, "timer": "profiler"}
    return finish(rows.assign(**labels), Counter())


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in ending_in(".csv", files):
        yield read(pd.read_csv(file.local))
