"""NVBench's `--json` output: for each benchmark, a state for each combination of its axes."""

from __future__ import annotations

from typing import Any, NamedTuple

import pandas as pd

from latpred.core.backends import own_backend_name
from latpred.errors import QueryError
from latpred.measurements.readers.found import Found, Options, unused_note
from latpred.measurements.readers.gpu_names import on_gpus, run_gpu
from latpred.measurements.readers.kernel_benchmarks import named_benchmarks
from latpred.measurements.readers.kernel_benchmarks.named_benchmarks import as_text, axis_value
from latpred.measurements.runs import Run, is_time
from latpred.measurements.tables.numbers import number
from latpred.measurements.tables.table import Table

FORMAT = "nvbench"
HEADER = ("devices", "benchmarks")

# The summaries that time a state, in seconds, the best first. NVBench flushes L2 before each cold
# sample, and launches a batch back to back.
_CACHE_BY_TAG = {"nv/cold/time/gpu/mean": "cold", "nv/batch/time/gpu/mean": "warm"}


class _State(NamedTuple):
    gpu: str
    axes: dict[str, Any]
    time_ms: float
    tag: str


def _objects(table: Table, value: Any, name: str) -> list[dict[str, Any]]:
    """NVBench writes null for a list that is empty."""
    if value is None or (isinstance(value, list) and all(isinstance(x, dict) for x in value)):
        return value or []
    raise table.fault(None, f"its {name!r} must be a list of objects, as NVBench writes from 2022.")


def _state(table: Table, raw: dict[str, Any], gpus: dict[str, str]) -> _State | str:
    if as_text(raw.get("is_skipped")).lower() == "true":
        return "a state that NVBench skipped"
    axes = {
        as_text(axis.get("name")): axis_value(axis.get("value"))
        for axis in _objects(table, raw.get("axis_values"), "axis_values")
    }
    seconds = {
        as_text(summary.get("tag")): number(datum.get("value"))
        for summary in _objects(table, raw.get("summaries"), "summaries")
        for datum in _objects(table, summary.get("data"), "data")
        if datum.get("name") == "value"
    }
    for tag in _CACHE_BY_TAG:
        if is_time(seconds.get(tag, 0)):
            gpu = gpus.get(str(axis_value(raw.get("device"))), "")
            return _State(gpu, axes, seconds[tag] * 1e3, tag)
    return "no GPU time was recorded"


def _rows(name: str, states: list[_State], options: Options) -> list[dict[str, Any]]:
    """A row for each state. Raises QueryError if they are not plainly one of our ops."""
    label = named_benchmarks.label_of(name, options)
    # NVBench is for timing one's own kernels, so the benchmark is a backend unless it names one.
    points = [state.axes for state in states]
    library = None if label.unexplained or named_benchmarks.tuning_axes(points) else label.backend
    backend = options.backend or library or own_backend_name(name)
    rows = []
    shapes = named_benchmarks.shapes_of(label, points, options)
    for state, (shape, dtype) in zip(states, shapes, strict=True):
        timing = {"gpu": state.gpu, "gpu_time_ms": state.time_ms, "cache": _CACHE_BY_TAG[state.tag]}
        labels = {"op": label.op, "dtype": dtype, "backend": backend or "nvbench", "kernel": name}
        rows.append(labels | shape | timing)
    return rows


def read(table: Table, options: Options) -> Found:
    """Rows for a benchmark whose axes are an op's fields, and runs for any other."""
    found = Found()
    rows: list[dict[str, Any]] = []
    for document in table.named(HEADER).cells.to_dict("records"):
        devices = _objects(table, document["devices"], "devices")
        gpus = {str(axis_value(d.get("id"))): as_text(d.get("name")) for d in devices}
        for benchmark in _objects(table, document["benchmarks"], "benchmarks"):
            name, raw = as_text(benchmark.get("name")), benchmark.get("states")
            states = [_state(table, state, gpus) for state in _objects(table, raw, "states")]
            found.skipped.update(state for state in states if isinstance(state, str))
            timed = [state for state in states if isinstance(state, _State)]
            try:
                rows += _rows(name, timed, options)
                tuning = named_benchmarks.tuning_axes([state.axes for state in timed])
                found.notes += unused_note(f"axes of {name}", tuning)
            except QueryError as error:
                found.notes.append(f"{name} is kept as runs. {error}")
                for state in timed:
                    gpu = run_gpu(state.gpu, options, found.notes)
                    found.runs.append(Run(FORMAT, name, gpu, state.axes, [state.time_ms]))
    # The whole document is one record, so no row has a line of its own.
    frame = pd.DataFrame(rows, [0] * len(rows))
    found.rows = on_gpus(table.path, frame, options, found).assign(timer="events")
    return found
