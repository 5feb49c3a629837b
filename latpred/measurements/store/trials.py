"""Every configuration that the collector tried, as rows of their own."""

from __future__ import annotations

import json
from typing import Any

import pandas as pd

from latpred.measurements import schema
from latpred.ops import FIELDS


def _trials(detail: str) -> list[dict[str, Any]]:
    try:
        return [
            trial["config"] | {"gpu_time_ms": trial["median_ms"]}
            for trial in json.loads(detail)["trials"]
        ]
    except (ValueError, LookupError, TypeError, RecursionError):  # a user's table may have any text
        return []


def as_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """A table for `learn`, from stored rows. One that could not launch has the status "failed"."""
    tried = rows["detail"].astype(object).map(_trials, na_action="ignore").explode().dropna()
    names = ["op", "gpu", "dtype", *(name for name in FIELDS if name in rows), "cache"]
    queries = schema.plain(rows.loc[tried.index, names]).reset_index(drop=True)
    table = queries.dropna(axis=1, how="all").join(pd.DataFrame(tried.tolist()).convert_dtypes())
    if table.empty:
        return table
    times_ms = table.pop("gpu_time_ms").astype(float)
    return table.assign(
        gpu_time_ms=times_ms, status=times_ms.notna().map({True: "ok", False: "failed"})
    )
