"""Imports and the store as plain data, for the commands to print as JSON or as tables."""

from __future__ import annotations

import datetime
from collections import Counter
from typing import Any

import pandas as pd

from latpred.measurements import schema
from latpred.measurements.audit import imported_rows
from latpred.measurements.importing import ledger
from latpred.measurements.importing.ledger import Addition, Record
from latpred.measurements.readers import formats
from latpred.measurements.store import store

ALREADY_STORED = "already in the store"

_MOST_LINES = 20  # line numbers listed for one quarantined shape
_NAME_CHARS = 200  # shown of a kernel's name

Json = dict[str, Any]


def quarantine(rows: pd.DataFrame) -> list[Json]:
    """The rows that are not usable, with those of one shape and one reason together."""
    groups: dict[object, Json] = {}
    for row in rows[rows["status"] != "ok"].to_dict("records"):
        reason = row["reason"] if isinstance(row["reason"], str) else f"Marked {row['status']}."
        origin = row["origin"] if isinstance(row["origin"], str) else None
        shape = schema.row_query(row).brief
        new = {"shape": shape, "gpu": row["gpu"], "origin": origin, "reason": reason}
        group = groups.setdefault(tuple(new.values()), {**new, "count": 0, "lines": []})
        group["count"] += row.get("calls", 1)
        if len(group["lines"]) < _MOST_LINES and pd.notna(row.get("line")):
            group["lines"].append(int(row["line"]))
    return list(groups.values())


def _by_rule(groups: list[Json]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for group in groups:
        counts[imported_rows.rule_of(group["reason"])] += group["count"]
    return dict(counts.most_common())


def _unshaped(launches: pd.DataFrame) -> list[Json]:
    left = launches[launches["skipped"].notna()].rename(columns={"skipped": "reason"})
    names = [name[:_NAME_CHARS] for name in left["kernel"]]
    listed: list[Json] = left.assign(kernel=names).to_dict("records")
    return listed


def _unattributed(launches: pd.DataFrame) -> list[Json]:
    times = launches["gpu_time_ms"].astype(float)
    shares = times.groupby(launches["skipped"]).sum() / (times.sum() or 1)
    return [{"reason": k, "share": v} for k, v in shares.sort_values(ascending=False).items()]


def of_file(addition: Addition, import_id: str | None, dry_run: bool) -> Json:
    """What importing one file did, or would do."""
    reading = addition.reading
    skipped = reading.skipped + Counter({ALREADY_STORED: addition.already_stored})
    held = quarantine(addition.rows)
    report: Json = {
        "file": str(reading.path),
        "format": reading.format,
        **addition.counts,
        "skipped": skipped.total(),
        "reasons": {"quarantined": _by_rule(held), "skipped": dict(skipped.most_common())},
        "stored_rows": len(addition.rows),
        "failed_runs": sum(run.failed for run in addition.runs),
        "gpus": sorted({*addition.rows["gpu"], *(run.gpu for run in addition.runs if run.gpu)}),
        "quarantine": held,
        "notes": reading.notes,
        "id": None if dry_run else import_id,
        "dry_run": dry_run,
    }
    if reading.kernels is not None:
        report["unattributed_share"] = reading.unattributed_share
        if reading.format == formats.TRACE:
            report["unattributed"] = _unattributed(reading.kernels)
        else:
            report["launches"] = _unshaped(reading.kernels)
    return report


def of_record(record: Record) -> Json:
    when = datetime.datetime.fromtimestamp(record.time_ns / 1e9, datetime.UTC)
    return {"id": record.id, "time": when.isoformat(timespec="seconds"), "files": record.files}


def coverage(rows: pd.DataFrame) -> list[Json]:
    """The number of rows for each op, GPU and dtype."""
    counts = rows.groupby(["op", "gpu", "dtype"], observed=True).size()
    return [
        {"op": op, "gpu": gpu, "dtype": dtype, "rows": int(count)}
        for (op, gpu, dtype), count in sorted(counts.items())
    ]


def _runs(records: list[Record]) -> list[Json]:
    runs = [run.summary() for run in ledger.runs_of(records)]

    # Generation times a compiled model and an eager one in separate files.
    def pair_key(run: Json) -> object:
        return run["gpu"], *sorted((k, v) for k, v in run["settings"].items() if k != "compile")

    eager = {
        pair_key(run): run["median_ms"] for run in runs if run["settings"].get("compile") == "no"
    }
    for run in runs:
        compiled = run["settings"].get("compile", "no") != "no" and run["median_ms"]
        if compiled and (eager_ms := eager.get(pair_key(run))):
            run.update(eager_ms=eager_ms, speedup=eager_ms / run["median_ms"])
    return runs


def of_store() -> Json:
    """The user's kernel rows, the rows that are set aside, the runs and the imports."""
    rows, records = store.load(usable_only=False), ledger.records()
    usable, held = rows[rows["status"] == "ok"], quarantine(rows)
    return {
        "rows": len(usable),
        "held_out": int(usable["held_out"].sum()),
        "coverage": coverage(usable),
        "quarantined": len(rows) - len(usable),
        "reasons": _by_rule(held),
        "quarantine": [{k: v for k, v in group.items() if k != "lines"} for group in held],
        "runs": _runs(records),
        "imports": [of_record(record) for record in records],
    }
