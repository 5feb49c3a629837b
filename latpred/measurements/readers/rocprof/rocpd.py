"""rocprofv3's SQLite database. Each process has its own tables, whose names end in its UUID."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.launches import databases
from latpred.measurements.readers.launches.databases import Database
from latpred.measurements.readers.rocprof import dispatches
from latpred.measurements.readers.rocprof.dispatches import Dispatch, HostEvent, ProfiledProcess
from latpred.measurements.tables.numbers import number

_DISPATCHES = "rocpd_kernel_dispatch"
_EVENT = "event_id tid agent_id track_id start end start_id end_id"
_SIZES = " ".join(f"{of}_size_{axis}" for of in ("workgroup", "grid") for axis in "xyz")


def is_this_format(database: Database) -> bool:
    return any(table.startswith(_DISPATCHES) for table in database.tables)


def _extra(text: object) -> dict[str, Any]:
    try:
        value = json.loads(text) if isinstance(text, str | bytes) else None
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _process(database: Database, uuid: str) -> ProfiledProcess:
    def by_id(table: str, columns: str) -> dict[object, list[Any]]:
        return {
            ident: rest for ident, *rest in database.rows(f"rocpd_{table}{uuid}", f"id {columns}")
        }

    events, strings = by_id("event", "stack_id extdata"), by_id("string", "string")
    tracks, stamps = by_id("track", "tid agent_id"), by_id("timestamp", "value")

    def timed(row: tuple[Any, ...]) -> tuple[HostEvent, object]:
        """Version 4 of the schema keeps an event's thread, agent and times in other tables."""
        event, thread, agent, track, start, end, start_id, end_id = row[:8]
        if start is None:
            thread, agent = tracks.get(track, (None, None))
            (start,), (end,) = stamps.get(start_id, [None]), stamps.get(end_id, [None])
        correlation, extra = events.get(event, (None, None))
        text = dispatches.text(_extra(extra).get("message")) if extra != "{}" else ""
        return HostEvent(number(correlation), thread, number(start), number(end), text), agent

    process = ProfiledProcess()
    for ident, (product, name, extra) in by_id("info_agent", "product_name name extdata").items():
        process.agents[ident] = dispatches.agent(
            _extra(extra) | {"product_name": product, "name": name}
        )
    symbols = by_id("info_kernel_symbol", "display_name kernel_name arch_vgpr_count")
    process.kernels = {ident: dispatches.text(s[0] or s[1]) for ident, s in symbols.items()}
    for row in database.rows(f"rocpd_region{uuid}", f"{_EVENT} name_id"):
        span, (name,) = timed(row)[0], strings.get(row[-1], [""])
        process.spans.append(span._replace(text=span.text or dispatches.text(name)))
    for at, row in enumerate(database.rows(_DISPATCHES + uuid, f"{_EVENT} kernel_id {_SIZES}"), 1):
        (span, agent), kernel, sizes = timed(row), row[8], list(map(number, row[9:]))
        registers = number(symbols[kernel][2] if kernel in symbols else None)
        when = span.correlation, span.start_ns, span.end_ns
        process.dispatches.append(
            Dispatch(at, kernel, agent, span.thread, *when, sizes[:3], sizes[3:], registers)
        )
    return process


def read(path: Path, options: Options) -> Found:
    with databases.opened(path) as database:
        tables = [table for table in database.tables if table.startswith(_DISPATCHES)]
        processes = [_process(database, table.removeprefix(_DISPATCHES)) for table in tables]
    return dispatches.read(path, processes, "kernel", options)
