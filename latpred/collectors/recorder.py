"""Results on their way into the store, and what is there already."""

from __future__ import annotations

import json
import time
from typing import Any

import pandas as pd

from latpred.collectors.messages import Result
from latpred.core import paths, privacy
from latpred.measurements import schema
from latpred.measurements.audit import physics
from latpred.measurements.store import store
from latpred.ops.query import Query

ORIGIN = "collect"
DETAIL_VERSION = 1

# The most work that a SIGKILL can lose. Any less would fill the store with tiny files.
_FLUSH_S = 2.0


def stored() -> dict[Query, bool]:
    """Every query that has been collected, and whether it ever gave a usable row."""
    rows = store.load(usable_only=False)
    rows = rows[rows["origin"] == ORIGIN]
    usable: dict[Query, bool] = {}
    for query, status in zip(schema.row_queries(rows), rows["status"], strict=True):
        usable[query] = usable.get(query, False) or status == "ok"
    return usable


class RowWriter:
    """Stores rows every few seconds. `rows` holds each stored one, by its query."""

    def __init__(self) -> None:
        self.rows: dict[Query, dict[str, Any]] = {}
        self._start_batch()

    def _start_batch(self) -> None:
        # Named in advance, so that a write that Ctrl-C cuts short is repeated, not duplicated.
        self._batch = paths.unique_name()
        self._pending: dict[Query, dict[str, Any]] = {}
        self._flushed_at = time.monotonic()

    def add(self, query: Query, result: Result, model: str | None = None) -> None:
        detail = {"version": DETAIL_VERSION, "unix_time": round(time.time()), **result.detail}
        host = detail.get("device", {}).get("host", "")
        self._pending[query] = query.to_row() | {
            "gpu_time_ms": result.gpu_time_ms,
            "model": model,
            "origin": ORIGIN,
            "kernel": result.kernel,
            "timer": result.timer,
            "status": "failed" if result.reason else "ok",
            "reason": result.reason and privacy.anonymous(result.reason, [host]),
            "detail": json.dumps(detail),
        }

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flushed_at >= _FLUSH_S:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        if timed := [row for row in self._pending.values() if row["status"] == "ok"]:
            verdicts = physics.impossible(schema.check_measurements(pd.DataFrame(timed)))
            for row, verdict in zip(timed, verdicts, strict=True):
                if isinstance(verdict, str):
                    row.update(status="quarantined", reason=f"Its time is {verdict}.")
        store.append(pd.DataFrame(list(self._pending.values())), self._batch)
        self.rows |= self._pending
        self._start_batch()
