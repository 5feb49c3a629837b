"""The tables of kernels that `nsys stats` prints or saves, in any of its formats and time units.

One output may hold several reports. They describe the same launches, so only one kind is read.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from latpred.core.text import name_key
from latpred.measurements.readers import shape_labels
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.launches import launch_rows
from latpred.measurements.readers.launches.launch import (
    MS_PER_UNIT,
    ProfiledLaunch,
    as_summary,
    check_count,
    device_name,
    extent,
    split_name,
)
from latpred.measurements.tables import delimited, files, json_text, numbers
from latpred.measurements.tables.table import Table

FORMAT = "nsys_stats"

# Our name for each column, by its key without the unit.
_COLUMNS = {
    spelling: name
    for name, spellings in {
        "kernel": "name kernelname",
        "calls": "instances kerninst count",
        "total": "totaltime",
        "mean": "avg average kavg",
        "shortest": "min minimum kmin",
        "longest": "max maximum kmax",
        "duration": "duration kerneldur",
        "range": "nvtxrange",
        "openings": "nvtxinst",
        "device": "device devid",
    }.items()
    for spelling in spellings.split()
}
_TIMES = ("total", "mean", "shortest", "longest", "duration")
_SIZES = ("grdx", "grdy", "grdz", "blkx", "blky", "blkz")
# The keys that mark each report of kernels, the one that tells most first.
_REPORTS = {
    "nvtx_kern_sum": {"nvtxrange", "kerninst", "totaltime", "kernelname"},
    "cuda_gpu_trace": {"duration", "grdx", "name"},
    "cuda_kern_exec_trace": {"kerneldur", "kernelname"},
    "cuda_gpu_kern_gb_sum": {"instances", "totaltime", "gridxyz", "name"},
    "cuda_gpu_kern_sum": {"instances", "totaltime", "name"},
    "cuda_gpu_sum": {"instances", "totaltime", "category", "operation"},
    "cuda_kern_exec_sum": {"kavg", "count", "kernelname"},
}
# Those of its other reports, which are known only to say which report to ask for.
_OTHER_REPORTS = [{"totaltime", name} for name in ("numcalls", "instances", "count", "operations")]
_OTHER_REPORTS.append({"totalprojtime", "rangeinstances"})
_MARK = re.compile(r"total[ _]?(proj )?time|grd[ _]?x|kernel[ _]?dur|kavg", re.IGNORECASE)
_MOST_MARKS = 100  # that are tried as a part of a header
_HEADER_CHARS = 500  # on either side of a mark
_UNIT = re.compile(r"\s*\((.*?)\)")
_RULE = re.compile(r"\s*(-{2,}\s+)+-{2,}\s*")
_ROW_OF_FIGURES = re.compile(r"[\s|]*(\d[\d.,]*[\s;|]+){5}")
_WITH_UNIT = re.compile(
    r"(\d[\d.,]*) ?([nuµμm]?s)"
)  # as a table that is copied from the window has
_SEPARATORS = ",\t;|"
_BETWEEN_NAMES = rf"[{_SEPARATORS}\n]|\s\s"
_FEWEST_COLUMNS = 4  # of any report


@dataclasses.dataclass
class _Section:
    names: list[str]
    separator: str = ""
    rows: dict[int, list[Any]] = dataclasses.field(default_factory=dict)  # by line

    @property
    def report(self) -> str | None:
        keys = {name_key(_UNIT.sub("", name)) for name in self.names}
        return next((name for name, marks in _REPORTS.items() if marks <= keys), None)


class _Splitter(NamedTuple):
    section: _Section
    split: Callable[[str], list[str]]


def _syntax(head: str) -> str | None:
    """Whether the first of nsys's headers is in "json" or in "text", if there is one."""
    for mark in itertools.islice(_MARK.finditer(head), _MOST_MARKS):
        near = head[max(mark.start() - _HEADER_CHARS, 0) : mark.end() + _HEADER_CHARS]
        cells = {"json": re.findall(r'"([^"]*)"\s*:', near), "text": re.split(_BETWEEN_NAMES, near)}
        for syntax, names in cells.items():
            keys = {name_key(_UNIT.sub("", name)) for name in names}
            if any(marks <= keys for marks in (*_REPORTS.values(), *_OTHER_REPORTS)):
                return syntax
    return None


def is_this_format(head: str) -> bool:
    return _syntax(head) is not None


def _under_rule(header: str, rule: str) -> _Splitter:
    """The column format: dashes span each column, and cells may hold spaces or nothing."""
    starts = [0, *(dashes.start() for dashes in list(re.finditer("-+", rule))[1:])]

    def split(line: str) -> list[str]:
        return [line[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True)]

    return _Splitter(_Section(split(header)), split)


def _delimited(header: str) -> _Splitter | None:
    """The layout that starts here, if the line is any report's header in csv, tsv or table."""
    for separator in _SEPARATORS:
        names = delimited.split(header.lstrip("\ufeff#"), separator)
        words = [name for name in names if name]
        if len(words) >= _FEWEST_COLUMNS and all(numbers.parse(word) is None for word in words):
            split = functools.partial(delimited.split, separator=separator)
            return _Splitter(_Section(names, separator), split)
    return None


def _text_sections(path: Path) -> Iterator[_Section]:
    layout: _Splitter | None = None
    above = ""
    files.check_lines(path)
    with files.open_text(path) as text:
        for number, line in enumerate(text, 1):
            cells = layout.split(line.rstrip("\n")) if layout else []
            figures = (c for c in cells if numbers.parse(c) is not None or _WITH_UNIT.fullmatch(c))
            if layout and next(figures, None) and next(figures, None):
                section, width = layout.section, len(layout.section.names)
                if section.report and (len(cells) < width - 1 or any(cells[width:])):
                    cause = f"it has {len(cells)} cells where the header has {width}."
                    raise files.fault(path, number, f"{cause} The file may be cut off.")
                section.rows[number] = [*cells, ""][:width] if section.report else []
            elif new := _under_rule(above, line) if _RULE.fullmatch(line) else _delimited(line):
                layout = new
                yield layout.section
            elif layout and layout.section.report and _ROW_OF_FIGURES.match(line):
                raise files.fault(path, number, "its cells are not parted as the header's are.")
            above = line if line.strip() else above


def _json_sections(path: Path) -> Iterator[_Section]:
    """A list of records for each report, with nsys's messages between them."""
    with files.open_text(path) as text:
        stream = json_text.JsonStream(path, text)
        count = 0
        while stream.peek():
            if not stream.starts_with(json_text.LIST_OF_OBJECTS):
                stream.rest_of_line()
                continue
            records = [record for _, record in stream.numbered_items() if isinstance(record, dict)]
            names = list(dict.fromkeys(name for record in records for name in record))
            rows = [[record.get(name) for name in names] for record in records]
            yield _Section(names, rows=dict(enumerate(rows, count + 1)))
            count += len(rows)


def _table(path: Path, section: _Section, row_word: str) -> Table:
    """The section under our names, with its times in milliseconds."""
    units: dict[str, str] = {}
    names: dict[str, int] = {}
    for at, written in enumerate(section.names):
        plain, bracketed = name_key(_UNIT.sub("", written)), _UNIT.search(written)
        names.setdefault(name := _COLUMNS.get(plain, plain), at)
        units[name] = name_key(bracketed[1]) if bracketed else ""
    for line, row in section.rows.items():
        files.check_decoded(path, line, "".join(cell for cell in row if isinstance(cell, str)))
    columns = {
        name: [None if row[at] == "" else row[at] for row in section.rows.values()]
        for name, at in names.items()
    }
    scales = {}  # where each cell has its own unit
    for name in set(_TIMES) & set(columns):
        found = [_WITH_UNIT.fullmatch(str(cell)) for cell in columns[name]]
        if matches := all(found) and list(filter(None, found)):
            columns[name], units[name] = [match[1] for match in matches], "ms"
            scales[name] = [MS_PER_UNIT[re.sub("[µμ]", "u", match[2])] for match in matches]
    cells = pd.DataFrame(columns, list(section.rows), dtype=object)
    table = Table(path, cells, row_word, section.separator)
    # Old releases give the unit of the total alone, or none, and write only nanoseconds.
    usual = units.get("total") or ("ns" if "average" in map(name_key, section.names) else "")
    times = {name: units[name] or usual for name in _TIMES if name in cells}
    for name, unit in times.items():
        if unit not in MS_PER_UNIT:
            cause = f"its column {section.names[names[name]]!r} is not in ns, us, ms or s."
            raise table.fault(None, f"{cause} Keep the units that nsys writes.")
    counted = [name for name, unit in times.items() if unit.startswith("n") and name != "mean"]
    whole = ["calls", "openings", "regtrd", *_SIZES, *counted]
    table = table.with_numbers(whole, [name for name in times if name not in counted])
    in_ms = {
        name: table.cells[name] * scales.get(name, MS_PER_UNIT[unit])
        for name, unit in times.items()
    }
    return dataclasses.replace(table, cells=table.cells.assign(**in_ms))


def _launch(table: Table, line: int, row: dict[str, Any], name: str) -> ProfiledLaunch:
    if not name:
        raise table.fault(line, "it names no kernel. The file may be cut off.")
    ranges, kernel = split_name(name)
    sizes = [row.get(size, math.nan) for size in _SIZES]
    grid, block = (extent(str(row.get(column))) for column in ("gridxyz", "blockxyz"))
    if all(0 < size < math.inf for size in sizes):
        grid, block = tuple(map(int, sizes[:3])), tuple(map(int, sizes[3:]))
    device = "" if row.get("device") is None else str(row["device"])
    launch = ProfiledLaunch(line, "", kernel, math.nan, registers=row.get("regtrd", math.nan))
    return launch._replace(gpu=device_name(device), device=device, ranges=ranges).with_grid(
        grid, block
    )


def _records(table: Table) -> Iterator[tuple[int, dict[str, Any], str]]:
    names = table.text("kernel" if "kernel" in table.cells else "operation")
    return zip(table.cells.index, table.cells.to_dict("records"), names, strict=True)


def _traced(tables: list[Table], found: Found) -> list[ProfiledLaunch]:
    launches: list[ProfiledLaunch] = []
    memset_ms: dict[str, float] = defaultdict(float)
    for table in tables:
        for line, row, name in _records(table):
            launch = _launch(table, line, row, name)._replace(gpu_time_ms=row["duration"])
            if not launch.kernel.startswith("[CUDA "):
                cleared = memset_ms.pop(launch.device, 0.0)
                launches.append(launch._replace(id=str(len(launches)), memset_ms=cleared))
                continue
            found.skipped["a copy or a memset"] += 1
            if "memset" in launch.kernel:
                memset_ms[launch.device] = max(memset_ms[launch.device], launch.gpu_time_ms)
    return launches


def _summed(tables: list[Table], found: Found) -> list[ProfiledLaunch]:
    means, shortest, longest = [], [], []
    threads: dict[object, int] = {}
    for table in tables:
        for line, row, name in _records(table):
            calls = check_count(table, line, "The number of launches", row["calls"])
            if row.get("category", "CUDA_KERNEL") != "CUDA_KERNEL":
                found.skipped["a copy, a memset or a call on the host"] += calls
                continue
            # The total keeps more digits than the average does in a coarse unit.
            mean_ms = row["total"] / calls if "total" in row else row["mean"]
            mean = _launch(table, line, row, name)._replace(gpu_time_ms=mean_ms, calls=calls)
            if row.get("range") and row.get("openings", 0) >= 1:
                thread = (str(row["range"]), str(row.get("pid")), str(row.get("tid")))
                mean = mean._replace(
                    ranges=str(row["range"]),
                    opening=threads.setdefault(thread, len(threads)),
                    openings=check_count(table, line, "NVTX Inst", row["openings"]),
                )
            means.append(mean)
            shortest.append(row.get("shortest", math.nan))
            longest.append(row.get("longest", math.nan))
    return as_summary(means, shortest, longest)


def _names_an_op(section: _Section) -> bool:
    cells = {cell for row in section.rows.values() for cell in row if isinstance(cell, str)}
    return any(shape_labels.of_ranges(cell) for cell in cells if numbers.parse(cell) is None)


def read(path: Path, options: Options) -> Found:
    is_json = _syntax(files.head(path)) == "json"
    sections = list(_json_sections(path) if is_json else _text_sections(path))
    sections = [section for section in sections if section.rows]
    kinds = {section.report for section in sections}
    present = [report for report in _REPORTS if report in kinds]
    if not present:
        cause = "it resembles the output of `nsys stats`, but has no table of kernels."
        raise files.fault(path, None, f"{cause} Pass nsys --report cuda_gpu_kern_sum.")
    labelled = {s.report for s in sections if len(present) > 1 and s.report and _names_an_op(s)}
    # nvtx_kern_sum lists a kernel under every range round it, so it is read only for its shapes.
    report = min(present, key=lambda name: (name not in labelled, name == "nvtx_kern_sum"))
    row_word = "record" if is_json else "line"
    tables = [_table(path, s, row_word) for s in sections if s.report == report]
    left = Found()
    launches = (_traced if "duration" in tables[0].cells else _summed)(tables, left)
    if not launches:
        raise files.fault(path, None, f"its {report} lists no kernels.")
    found = launch_rows.read(tables[0], FORMAT, launches, options)
    found.skipped.update(left.skipped)
    if len(kinds) > 1:
        found.notes.append(f"Of its reports, {report} was read.")
    if report == "nvtx_kern_sum":
        found.notes.append("nvtx_kern_sum counts a launch once for each range round it.")
    return found
