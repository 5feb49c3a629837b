"""From checked rows to the index's entries."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from latpred.measurements import features
from latpred.measurements.store import keys
from latpred.measurements.store.batch_files import Stamp
from latpred.measurements.store.index import TIMING_COLUMNS, Content, Index

_ROWS_AT_A_TIME = 50_000  # that become Python objects


def _recorded_range(detail: str) -> tuple[float, float]:
    """The 10th and 90th percentiles of a row's samples, if its detail has them."""
    try:
        figures = json.loads(detail) if "p10_ms" in detail else {}
        return float(figures["p10_ms"]), float(figures["p90_ms"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return np.nan, np.nan


def _tuples(table: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Its rows as Python's own values. SQLite stores NaN, which an empty cell is, as NULL."""
    for start in range(0, len(table), _ROWS_AT_A_TIME):
        part = table.iloc[start : start + _ROWS_AT_A_TIME]
        yield from zip(*(part[name].to_numpy(object).tolist() for name in part), strict=True)


def add(
    index: Index, stamps: Mapping[str, Stamp], rows: pd.DataFrame, batches: str | pd.Series
) -> None:
    """Enter the batches of `stamps`, or replace them.

    `batches` is the name of the batch of all the rows, or a column with each row's.
    """
    index.drop(stamps)
    ids = {batch: index.add_batch(batch, stamp) for batch, stamp in stamps.items()}
    details, times_ms = rows["detail"].array, rows["gpu_time_ms"].to_numpy()
    ranges = np.array([*map(_recorded_range, details.categories), (np.nan, np.nan)])[details.codes]
    entries = rows[["op", "gpu", "dtype", "backend", "cache", "timer", "copies"]].assign(
        key=keys.of_rows(rows),
        batch=ids[batches] if isinstance(batches, str) else batches.map(ids).to_numpy(int),
        position=np.arange(len(rows)),
        identity=keys.identities(rows),
        usable=(rows["status"] == "ok").to_numpy(),
        # One set of weights that takes turns with no other stays in L2.
        cache=rows["cache"].astype(object).mask(features.weight_copies(rows) == 1, "warm"),
        time_ms=times_ms,
        low_ms=np.fmin(ranges[:, 0], times_ms),
        high_ms=np.fmax(ranges[:, 1], times_ms),
    )
    index.add_contents(_tuples(entries[["batch", *Content._fields]].drop_duplicates()))
    # In the order of their keys, they touch each page of the table once.
    index.add_timings(_tuples(entries[list(TIMING_COLUMNS)].sort_values("key")))
