"""Streaming a PyTorch profiler trace from its file."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latpred.core.version import PREDICTED_MARK
from latpred.errors import DataError
from latpred.measurements.profiler.trace import Trace
from latpred.measurements.tables import files, json_text

_MARK = re.compile(r'"traceEvents"\s*:|\A\[\s*\{(?:[^{}]|\{[^{}]*\}){0,2000}?"ph"\s*:')
# torch writes the names of Python frames and of `record_function` ranges without escaping them.
_UNESCAPED_NAME = re.compile(r'\{[^{}]{0,200}?"name":\s*"((?:(?!"ph":).)*?)",\s*"pid":', re.DOTALL)


def start_of_trace(head: str) -> int | None:
    """Where the JSON starts, if this is the head of a trace."""
    start = json_text.START.search(head)
    return start.end() if start and _MARK.search(head[start.end() :]) else None


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Millions of new objects, none in a cycle, would have the collector walk them all in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_events(stream: json_text.JsonStream, trace: Trace) -> None:
    try:
        for line, event in stream.numbered_items(unescaped=_UNESCAPED_NAME):
            if not isinstance(event, dict):
                raise files.fault(stream.path, line, "a trace event must be a JSON object.")
            if event.get("cat") == PREDICTED_MARK:
                cause = "latpred wrote this timeline: its times are predictions, not measurements."
                raise files.fault(stream.path, None, cause)
            trace.add(event, line)
    except json_text.BadJson as error:
        fix = "If that is in a Python frame, profile without with_stack."
        raise DataError(f"{error} {fix}") from error


def parse(path: Path, start: int) -> Trace:
    """The trace whose JSON starts at character `start`. It has at least one kernel."""
    trace = Trace()
    with files.open_text(path) as text:
        stream = json_text.JsonStream(path, text)
        stream.skip(start)
        if stream.peek() == "[":
            _read_events(stream, trace)
        else:
            for key in stream.keys():  # noqa: SIM118
                if key == "traceEvents":
                    _read_events(stream, trace)
                    continue
                value = stream.value()
                if key in ("deviceProperties", "computeProperties") and isinstance(value, list):
                    for device in value:
                        if isinstance(device, dict):
                            trace.add_device(device)
        if stream.peek() in ("{", "["):
            raise stream.fault("a second trace follows the first. Give each a file of its own.")
    if not trace.kernels:
        fix = "Profile with ProfilerActivity.CUDA and record_shapes=True."
        raise files.fault(path, None, f"the trace holds no GPU kernels. {fix}")
    trace.finish()
    return trace


def load(path: Path) -> Trace:
    """As `parse`, for a file whose format is not yet known."""
    files.check_size(path)
    start = start_of_trace(files.head(path))
    if start is None:
        fix = "Write one with torch.profiler's export_chrome_trace."
        raise files.fault(path, None, f"it is not a PyTorch profiler trace. {fix}")
    return parse(path, start)
