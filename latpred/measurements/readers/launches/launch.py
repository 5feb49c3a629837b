"""A kernel's launch as any profiler records it, and the named ranges that were open around it."""

from __future__ import annotations

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from latpred.measurements.profiler import kernel_names
from latpred.measurements.readers import shape_labels
from latpred.measurements.tables import numbers
from latpred.measurements.tables.table import Table

MS_PER_UNIT = {
    prefix + second: ms
    for prefix, ms in (("n", 1e-6), ("u", 1e-3), ("\u03bc", 1e-3), ("m", 1.0), ("", 1e3))
    for second in ("s", "sec", "second", "seconds")
}

_MOST_CALLS = 10**12
_OTHER_PROBLEM = 2.0  # the factor between two launches' times that shows them to differ in shape

Extent = tuple[int, ...] | None


class ProfiledLaunch(NamedTuple):
    """One launch of a kernel. In a summary, it is the average of `calls` launches."""

    line: int
    id: str
    kernel: str
    gpu_time_ms: float
    grid: Extent = None
    block: Extent = None
    blocks: float = math.nan
    threads: float = math.nan
    registers: float = math.nan
    dram_bytes: float = math.nan
    gpu: str = ""
    capability: str = ""
    device: str = ""  # tells two cards of one name apart
    ranges: str = ""  # the NVTX or roctx ranges that were open
    # A range in a loop is opened many times. This numbers the opening, if the file tells it.
    opening: int | None = None
    memset_ms: float = 0.0  # the longest memset since the device's last launch
    calls: int = 1
    summarised: bool = False
    openings: int | None = None  # how often its range was opened, if a summary says
    doubt: str = ""  # why its call is kept as a run, and not as a row

    def with_grid(self, grid: Extent, block: Extent) -> ProfiledLaunch:
        blocks, threads = (math.prod(sizes) if sizes else math.nan for sizes in (grid, block))
        return self._replace(grid=grid, block=block, blocks=blocks, threads=threads)


def extent(text: str) -> Extent:
    """The three sizes of a grid or a block, however they are written."""
    sizes = re.findall(r"\d{1,12}", text, re.ASCII)
    return tuple(map(int, sizes)) if len(sizes) == 3 else None


def device_name(text: str) -> str:
    """The card in `NVIDIA L4 (0)`. A bare number names none."""
    return "" if numbers.parse(text) is not None else re.sub(r"\s*\(\d+\)$", "", text)


def check_count(table: Table, line: int, column: str, count: float) -> int:
    if not (1 <= count < _MOST_CALLS and count % 1 == 0):
        raise table.fault(line, f"{column} must be a whole number from 1 to {_MOST_CALLS:,}.")
    return int(count)


def are_different_shapes(short_ms: float, long_ms: float) -> bool:
    """Whether two launches of one kernel on one grid are too far apart to be one problem."""
    return long_ms > _OTHER_PROBLEM * short_ms > 0


def as_summary(
    means: list[ProfiledLaunch], shortest_ms: Iterable[float], longest_ms: Iterable[float]
) -> list[ProfiledLaunch]:
    """A summary's kernels, numbered as if the launches of each came in a row."""
    # Inside a range that has a shape, a reduction is known to finish that range's kernel.
    splits = any(
        kernel_names.kind(mean.kernel) == "reduction" and not range_label(mean) for mean in means
    )
    result, first_id = [], 0
    for mean, short_ms, long_ms in zip(means, shortest_ms, longest_ms, strict=True):
        doubt = mean.doubt
        can_split = kernel_names.kind(mean.kernel) in kernel_names.LIBRARY_KINDS
        if mean.calls > 1 and not (short_ms > 0 and long_ms > 0):
            doubt = "an average with no shortest and longest launch"
        elif are_different_shapes(short_ms, long_ms):
            doubt = "an average of launches that differ widely"
        elif splits and can_split and not range_label(mean):
            doubt = "a summary does not say whose split-K it holds"
        result.append(mean._replace(id=str(first_id), summarised=True, doubt=doubt))
        first_id += mean.calls
    return result


def range_label(launch: ProfiledLaunch) -> shape_labels.Label | str | None:
    return shape_labels.of_ranges(launch.ranges)


def split_name(name: str) -> tuple[str, str]:
    """The ranges and the kernel in `range/kernel`, as ncu and nsys can rename a kernel."""
    ranges, _, kernel = name.rpartition("/")
    is_range = "<" not in ranges or shape_labels.of_ranges(ranges)
    return (ranges, kernel) if is_range and kernel else ("", name)


class Range(NamedTuple):
    """One opening of an NVTX or roctx range."""

    start_ns: float
    end_ns: float
    text: str
    number: int
    outer: Range | None


class Ranges:
    """Each thread's ranges that name an op. They are given as (start, end, thread, text)."""

    def __init__(self, events: Iterable[tuple[float, float, object, str]]) -> None:
        self._by_thread: dict[object, list[Range]] = defaultdict(list)
        labelled = (event for event in events if shape_labels.of_ranges(event[3]))
        for number, (start, end, thread, text) in enumerate(
            sorted(labelled, key=lambda event: (event[0], -event[1]))
        ):
            span = Range(start, end, text, number, self.open_at(thread, start))
            self._by_thread[thread].append(span)

    def __bool__(self) -> bool:
        return bool(self._by_thread)

    def open_at(self, thread: object, time_ns: float) -> Range | None:
        """The innermost range that was open on the thread at that time."""
        ranges = self._by_thread.get(thread, [])
        before = bisect.bisect_right(ranges, time_ns, key=lambda span: span.start_ns)
        span = ranges[before - 1] if before else None
        while span and span.end_ns < time_ns:
            span = span.outer
        return span
