"""A played schedule as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

import gzip
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from latpred.core import paths
from latpred.core.version import PREDICTED_MARK, VERSION
from latpred.errors import QueryError
from latpred.schedule.launches import Schedule, counted
from latpred.schedule.simulate import Span, simulate

MAX_LAUNCHES = 2_000_000  # in a file, which is then about as large as a browser can load
_OPENING = f'{{"{PREDICTED_MARK}": '


class Shown(Protocol):
    """What a timeline needs of a kernel."""

    @property
    def label(self) -> str: ...

    @property
    def details(self) -> dict[str, Any]: ...


S = TypeVar("S", bound=Shown)


class Timeline(NamedTuple, Generic[S]):
    """All that it takes to play a result's schedule again."""

    gpu: str
    schedule: Schedule[S]
    time_ms: Callable[[S], float]
    launch_ms: float = 0.0

    @property
    def wall_ms(self) -> float:
        return simulate(self.schedule, self.time_ms, self.launch_ms).wall_ms


# For a result that was made by hand. It has no kernels, so its `time_ms` is never called.
NO_TIMELINE: Timeline[Any] = Timeline("", (), float)


def check_target(path: str | os.PathLike[str]) -> Path:
    """Real traces and configs have such names too, so only another timeline is ever replaced."""
    target = paths.expanded(path).resolve()
    if target.is_dir():
        raise QueryError(f"{target} is a folder. Give the timeline a file's name, such as a.json.")
    if target.exists() and not (target.is_file() and _is_empty_or_timeline(target)):
        raise QueryError(f"{target} exists, and is not a latpred timeline. Give another name.")
    return target


def write_timeline(path: str | os.PathLike[str], timelines: Sequence[Timeline[Any]]) -> None:
    """One file, in which each rank of each timeline is a process and each stream a thread."""
    target = check_target(path)
    launches = sum(times for each in timelines for _, times in counted(each.schedule))
    if launches > MAX_LAUNCHES:
        raise QueryError(f"That is {launches:,} launches; a timeline holds up to {MAX_LAUNCHES:,}.")
    ids = itertools.count(1)
    with paths.atomic_write(target) as scratch, _open(scratch, "wt", named=target) as file:
        file.write(f'{_OPENING}"{VERSION}", "traceEvents": [')
        writer = _EventWriter(file)
        for timeline in timelines:
            _write_events(timeline, ids, writer.write)
        file.write("\n]}\n")


def _open(path: Path, mode: Literal["rt", "wt"], *, named: Path) -> IO[str]:
    """A file that is `named` .gz is compressed."""
    return gzip.open(path, mode) if named.suffix.lower() == ".gz" else path.open(mode)


def _is_empty_or_timeline(path: Path) -> bool:
    try:
        with _open(path, "rt", named=path) as file:
            return file.read(len(_OPENING)) in ("", _OPENING)
    except (OSError, EOFError, ValueError, zlib.error):
        return False


class _EventWriter:
    """The items of a JSON list, one at a time, as there may be millions."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._separator = file, "\n"

    def write(self, event: dict[str, Any]) -> None:
        self._file.write(self._separator + json.dumps({"cat": PREDICTED_MARK, **event}))
        self._separator = ",\n"


def _write_events(
    timeline: Timeline[Any], ids: Iterator[int], write: Callable[[dict[str, Any]], None]
) -> None:
    streams = dict.fromkeys(launch.stream for launch, _ in counted(timeline.schedule))
    processes = {rank: next(ids) for rank in sorted({stream.rank for stream in streams})}
    for rank, process in processes.items():
        stage = f", stage {rank}" if len(processes) > 1 else ""
        name = f"{timeline.gpu}{stage} (predicted)"
        write({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}})
    # A thread whose id is a process's is taken for its main one, so these ids are new too.
    tracks = {s: {"pid": processes[s.rank], "tid": next(ids)} for s in streams}
    for stream, track in tracks.items():
        write({"ph": "M", "name": "thread_name", **track, "args": {"name": stream.name}})

    def write_span(span: Span[Any]) -> None:
        kernel, track = span.launch.kernel, tracks[span.launch.stream]
        # Perfetto counts whole nanoseconds, and drops a slice that overlaps its neighbour by one.
        start_ns, end_ns = round(span.start_ms * 1e6), round(span.end_ms * 1e6)
        when = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        queued = {"queued_us": round(span.queued_ms * 1e3, 3)} if timeline.launch_ms else {}
        write({"ph": "X", "name": kernel.label, **track, **when, "args": kernel.details | queued})

    simulate(timeline.schedule, timeline.time_ms, timeline.launch_ms, watch=write_span)
