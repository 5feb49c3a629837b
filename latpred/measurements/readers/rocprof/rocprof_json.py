"""rocprofv3's `--output-format json`. It is one long value, so it is read a record at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.rocprof import dispatches
from latpred.measurements.readers.rocprof.dispatches import Dispatch, HostEvent, ProfiledProcess
from latpred.measurements.tables import files
from latpred.measurements.tables.json_text import JsonStream
from latpred.measurements.tables.numbers import number

_ROOT = "rocprofiler-sdk-tool"
_START = re.compile(rf'\{{\s*"{_ROOT}"\s*:')
_NAMES = ("formatted_kernel_name", "demangled_kernel_name", "kernel_name")  # the best first


def start(head: str) -> int | None:
    """Where the JSON starts, if this is the head of such a file."""
    found = _START.search(head)
    return found.start() if found else None


def _at(record: Any, *keys: str) -> float:
    """The number under these keys, or NaN. An id is a number, or an object with its `handle`."""
    for name in keys:
        record = record.get(name) if isinstance(record, dict) else None
    return number(record.get("handle") if isinstance(record, dict) else record)


def _records(stream: JsonStream) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, record in stream.numbered_items():
        if not isinstance(record, dict):
            raise files.fault(stream.path, line, "a record must be a JSON object.")
        yield line, record


def _span(record: dict[str, Any]) -> HostEvent:
    times = (_at(record, name) for name in ("start_timestamp", "end_timestamp"))
    correlation = _at(record, "correlation_id", "internal")
    return HostEvent(correlation, _at(record, "thread_id"), next(times), next(times))


def _dispatch(line: int, record: dict[str, Any]) -> Dispatch:
    span, info = _span(record), record.get("dispatch_info")
    return Dispatch(
        line=line,
        kernel=_at(info, "kernel_id"),
        agent=_at(info, "agent_id"),
        thread=span.thread,
        correlation=span.correlation,
        start_ns=span.start_ns,
        end_ns=span.end_ns,
        workgroup=[_at(info, "workgroup_size", axis) for axis in "xyz"],
        work_items=[_at(info, "grid_size", axis) for axis in "xyz"],
    )


def _lists(stream: JsonStream) -> Iterator[str]:
    """Stop before each of a process's values, with its path; the caller reads it."""
    for name in stream.keys():  # noqa: SIM118
        if name in ("strings", "buffer_records") and stream.peek() == "{":
            yield from (f"{name}.{inner}" for inner in stream.keys())  # noqa: SIM118
        else:
            yield str(name)


def _process(stream: JsonStream) -> ProfiledProcess:
    process, markers, messages, registers = ProfiledProcess(), [], {}, {}
    for name in _lists(stream):
        if name == "agents":
            process.agents = {_at(a, "id"): dispatches.agent(a) for _, a in _records(stream)}
        elif name == "kernel_symbols":
            for _, symbol in _records(stream):
                names = (dispatches.text(symbol.get(spelling)) for spelling in _NAMES)
                process.kernels[_at(symbol, "kernel_id")] = next(filter(None, names), "")
                registers[_at(symbol, "kernel_id")] = _at(symbol, "arch_vgpr_count")
        elif name == "strings.marker_api":
            messages = {_at(r, "key"): dispatches.text(r.get("value")) for _, r in _records(stream)}
        elif name == "buffer_records.kernel_dispatch":
            for line, record in _records(stream):
                process.dispatches.append(_dispatch(line, record))
                if len(process.dispatches) > files.MAX_ROWS:
                    raise files.too_many_rows(stream.path)
        elif name == "buffer_records.marker_api":
            markers = [_span(record) for _, record in _records(stream)]
        elif name == "buffer_records.hip_api":
            # Most calls launch nothing. rocprofv3 writes the dispatches before them.
            wanted = {dispatch.correlation for dispatch in process.dispatches}
            calls = (_span(record) for _, record in _records(stream))
            process.spans += [call for call in calls if not wanted or call.correlation in wanted]
        else:
            stream.pass_over()
    process.spans += [m._replace(text=messages.get(m.correlation, "")) for m in markers]
    process.dispatches = [
        dispatch._replace(registers=number(registers.get(number(dispatch.kernel))))
        for dispatch in process.dispatches
    ]
    return process


def read(path: Path, start: int, options: Options) -> Found:
    processes = []
    with files.open_text(path) as text:
        stream = JsonStream(path, text)
        stream.skip(start)
        for name in stream.keys():  # noqa: SIM118
            if name != _ROOT:
                stream.pass_over()
            elif stream.peek() == "[":
                processes += [_process(stream) for _ in stream.items()]
            else:
                processes.append(_process(stream))
        if stream.peek() == "{":
            raise stream.fault("a second profile follows the first. Give each a file of its own.")
    return dispatches.read(path, processes, "line", options)
