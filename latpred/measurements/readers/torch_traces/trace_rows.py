"""PyTorch profiler traces: a row for each call of an op that latpred models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.measurements.profiler import kernel_names
from latpred.measurements.profiler.events import KernelEvent, whole
from latpred.measurements.profiler.trace import Inputs, Operator, Trace
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import choose_gpus, on_gpus
from latpred.measurements.readers.torch_traces import (
    recorded_calls,
    trace_calls,
    trace_file,
    trace_gpus,
)
from latpred.measurements.readers.torch_traces.trace_calls import RecordedCall

ZERO_DURATION = "an event of zero duration"

_LAUNCH_COLUMNS = ("id", "operator", "kernel", "gpu_time_ms", "grid", "block", "registers")

Row = dict[str, Any]
# Each op of a call, with the part of the call's kernels that ran it; or why it is no measurement.
Parts = list[tuple[Row, slice]] | str


def _parts(operator: str, inputs: Inputs, kernels: tuple[str, ...]) -> Parts:
    rows = recorded_calls.to_rows(operator, inputs, kernels)
    if isinstance(rows, str):
        return rows
    if other := next(filter(None, map(kernel_names.other_product, kernels)), None):
        return other
    if len(rows) == 1:
        return [(rows[0], slice(None))]
    both_gradients = [row.get("grad") for row in rows] == ["input", "weight"]
    if both_gradients and (start := kernel_names.start_of_weight_gradient(kernels)):
        return [(rows[0], slice(start)), (rows[1], slice(start, None))]
    return f"{operator} runs several ops, whose kernels cannot be told apart"


def _user_call(operator: Operator) -> Operator:
    """People know an attention by the call that they wrote, not by the backend that it chose."""
    while operator.parent and "_attention" in operator.parent.name:
        operator = operator.parent
    return operator


def _timing(kernels: list[KernelEvent]) -> Row:
    main = max(kernels, key=lambda kernel: kernel.duration_us)
    return {
        "gpu": str(main.device),
        "gpu_time_ms": sum(kernel.duration_us for kernel in kernels) / 1e3,
        "kernel": kernel_names.joined([kernel.name for kernel in kernels]),
        "kernels": len(kernels),
        "grid": main.grid,
        "block": main.block,
        "registers": main.registers,
    }


def _judge(call: RecordedCall, parts_of: Callable[..., Parts]) -> Parts:
    if call.operator is None:
        return call.incomplete
    names = tuple(kernel.name for kernel in call.kernels)
    parts = parts_of(call.operator.name, call.operator.inputs, names)
    return parts if isinstance(parts, str) else call.incomplete or parts


def _walk(trace: Trace, found: Found, backend: str | None) -> Iterator[tuple[int, Row]]:
    launches = []
    parts_of = functools.cache(_parts)
    for call in trace_calls.calls(trace):
        operator, parts = call.operator, _judge(call, parts_of)
        ident = _user_call(operator).id if operator else None
        for k in call.kernels:
            reason = parts if isinstance(parts, str) else None
            if skipped := reason if k.duration_us else ZERO_DURATION:
                found.skipped[skipped] += 1
            timing = (k.name, k.duration_us / 1e3, k.grid, k.block, k.registers)
            launches.append((ident, operator and operator.name, *timing, skipped))
        if operator and not isinstance(parts, str):
            for row, own in parts:
                labels = {"id": ident, "backend": row["backend"] or backend or "torch"}
                yield operator.line, row | labels | _timing(call.kernels[own])
    found.launches = pd.DataFrame(launches, columns=[*_LAUNCH_COLUMNS, "skipped"], dtype=object)


def _on_gpus(
    path: Path, trace: Trace, rows: pd.DataFrame, options: Options, found: Found
) -> pd.DataFrame:
    """Rows whose `gpu` is their device's number as text, with that resolved."""
    if rows.empty:
        return rows
    devices = {label: whole(label) for label in rows["gpu"].unique()}
    known = trace_gpus.settled(path, trace, devices.values(), options.gpu, "--gpu", found.notes)
    names = {at: trace.device(at).name for at in devices.values() if at not in known}
    by_name = choose_gpus(path, names.values(), options, found.notes)
    gpus = {label: known.get(at) or by_name[names[at]] for label, at in devices.items()}
    return on_gpus(path, rows, options, found, gpus)


@trace_file.without_cycle_collection()
def read(path: Path, start: int, options: Options) -> Found:
    """A row's time is the sum of its call's kernels."""
    trace = trace_file.parse(path, start)
    found = Found()
    calls = list(_walk(trace, found, options.backend))
    if untimed := sum(not copy.duration_us for copy in trace.copies):
        found.skipped[ZERO_DURATION] += untimed
    rows = pd.DataFrame([row for _, row in calls], [line for line, _ in calls])
    rows = _on_gpus(path, trace, rows, options, found)
    found.rows = rows.assign(timer="profiler", cache=options.cache or "cold")
    found.notes += trace_gpus.capability_notes(trace, options.gpu, "--gpu")
    return found
