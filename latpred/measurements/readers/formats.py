"""Telling a file's format from its contents, whatever it is called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.kernel_benchmarks import (
    cutlass_profiler,
    kernels_benchmarks,
    nvbench,
    perf_report,
    perf_tables,
    source_profiles,
    tunableop,
)
from latpred.measurements.readers.launches import databases
from latpred.measurements.readers.model_benchmarks import generation, inductor, switchback
from latpred.measurements.readers.nsight import agentperfbench, ncu, nsys, nsys_stats
from latpred.measurements.readers.plain_tables import plain
from latpred.measurements.readers.rocprof import dispatches, rocpd, rocprof_csv, rocprof_json
from latpred.measurements.readers.torch_traces import trace_file, trace_rows
from latpred.measurements.tables import delimited, files
from latpred.measurements.tables.reading import MEASUREMENT_HEADERS
from latpred.measurements.tables.table import Table, first_words, load_table

TRACE = "torch_trace"
# These files hold no shapes, and so take --shape.
SHAPELESS = (
    *("ncu_long", "ncu_wide", "ncu_summary", nsys.FORMAT, nsys_stats.FORMAT, dispatches.FORMAT),
    *(nvbench.FORMAT, perf_report.FORMAT),
)
PLAIN = plain.FORMAT


# A table is of the first format whose columns it has.
_FORMATS: tuple[tuple[tuple[str, ...], str, Callable[[Table, Options], Found]], ...] = (
    (plain.HEADER, PLAIN, plain.read),
    (agentperfbench.HEADER, "kernels_labeled", agentperfbench.read),
    (kernels_benchmarks.HEADER, kernels_benchmarks.FORMAT, kernels_benchmarks.read),
    (inductor.HEADER, inductor.FORMAT, inductor.read),
    (ncu.LONG, "ncu_long", ncu.read),
    (ncu.WIDE, "ncu_wide", ncu.read),
    (ncu.SUMMARY, "ncu_summary", ncu.read),
    (rocprof_csv.TRACE, dispatches.FORMAT, rocprof_csv.read_trace),
    (rocprof_csv.STATS, dispatches.FORMAT, rocprof_csv.read_stats),
    *((header, dispatches.FORMAT, rocprof_csv.read_companion) for header in rocprof_csv.COMPANIONS),
    (cutlass_profiler.HEADER, cutlass_profiler.FORMAT, cutlass_profiler.read),
    (nvbench.HEADER, nvbench.FORMAT, nvbench.read),
    (source_profiles.AICONFIGURATOR, "aiconfigurator", source_profiles.read_aiconfigurator),
    (source_profiles.VIDUR, "vidur", source_profiles.read_vidur),
    *(
        (h, "llmservingsim", source_profiles.read_llmservingsim)
        for h in source_profiles.LLMSERVINGSIM
    ),
    (source_profiles.NEUSIGHT, "neusight", source_profiles.read_neusight),
    (source_profiles.PIPEWEAVE, "pipeweave", source_profiles.read_pipeweave),
    *((header, switchback.FORMAT, switchback.read) for header in switchback.HEADERS),
)
_KNOWN = (
    "It reads PyTorch profiler traces, Nsight Compute CSV, tables with op, gpu, the shape and "
    "gpu_time_ms, and the formats that `latpred import --help` lists."
)


class Detected(NamedTuple):
    format: str
    row_word: str  # what an error counts in: "line", "row" or "kernel"
    read: Callable[[Options], Found]


def _reader(table: Table) -> tuple[str, Callable[[Table, Options], Found]]:
    for header, name, read in _FORMATS:
        if table.has(header):
            return name, read
    if generation.is_this_format(table):
        return generation.FORMAT, generation.read
    if table.has(["op"]):
        raise table.fault(None, "the table has no gpu_time_ms column, so it holds no measurements.")
    if table.has(["gpu_time_ms"]):
        raise table.fault(None, "the table has no op column. It needs op, gpu and the shape.")
    fields = ", ".join(table.cells.columns[:8])[:200] or "none"
    line = table.cells.index[0] if len(table.cells) and table.row_word == "line" else None
    raise table.fault(line, f"no format that latpred knows has its fields ({fields}). {_KNOWN}")


def detect(path: Path) -> Detected:
    """The file's format. Binary files and JSON documents are tried first, and then tables."""
    files.check_size(path)
    headers = [header for header, _, _ in _FORMATS]
    magic = files.first_bytes(path)
    if magic.startswith(files.SQLITE_MAGIC):
        with databases.opened(path) as database:
            if rocpd.is_this_format(database):
                return Detected(dispatches.FORMAT, "kernel", functools.partial(rocpd.read, path))
        return Detected(nsys.FORMAT, "kernel", functools.partial(nsys.read, path))
    if not magic.startswith(files.PARQUET_MAGIC):
        head = files.head(path)
        if (start := trace_file.start_of_trace(head)) is not None:
            return Detected(TRACE, "line", functools.partial(trace_rows.read, path, start))
        if (start := rocprof_json.start(head)) is not None:
            return Detected(
                dispatches.FORMAT, "line", functools.partial(rocprof_json.read, path, start)
            )
        if nsys_stats.is_this_format(head) and not delimited.find_header(head, headers):
            return Detected(nsys_stats.FORMAT, "line", functools.partial(nsys_stats.read, path))
        if separator := tunableop.separator(head):
            return Detected(
                tunableop.FORMAT, "line", functools.partial(tunableop.read, path, separator)
            )
    table = load_table(path, [*headers, *MEASUREMENT_HEADERS], plain.is_dropped)
    if table is None and (reports := perf_tables.find(path)):
        return Detected(perf_report.FORMAT, "line", functools.partial(perf_report.read, reports))
    if table is None:
        line, words = first_words(path)
        cause = f"it is in no format that latpred knows: it starts {words!r}."
        raise files.fault(path, line, f"{cause} {_KNOWN}")
    name, read = _reader(table)
    # An export of an empty store is a header alone, and must read back.
    if table.cells.empty and name != PLAIN:
        raise table.fault(None, "it has a header and no rows.")

    def read_table(options: Options) -> Found:
        found = read(table, options)
        found.notes += table.notes
        return found

    return Detected(name, table.row_word, read_table)
