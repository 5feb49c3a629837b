"""Finding the tables of Triton's `perf_report`: the CSV that it saves, and those that it prints.

No column marks them. Each has its axes, and then a column for each line of the plot.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from latpred.core.backends import KNOWN, backend_name
from latpred.core.text import name_key
from latpred.measurements.readers.kernel_benchmarks.named_benchmarks import AXIS_NAMES
from latpred.measurements.readers.launches.launch import MS_PER_UNIT
from latpred.measurements.tables import delimited, files, numbers
from latpred.measurements.tables.table import Table, load_table

FLOPS_PER_MS = {"tflops": 1e9, "gflops": 1e6}
BYTES_PER_MS = {"gbs": 1e6, "gbps": 1e6, "tbs": 1e9, "tbps": 1e9, "gibs": 2**30 / 1e3}

_UNITS = {*MS_PER_UNIT, *FLOPS_PER_MS, *BYTES_PER_MS}
_UNIT_WORDS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns", "tflopss": "tflops"}
# Recent releases follow a line's name with the plot's y label, which may have brackets of its own.
_LABELLED = re.compile(r"(.*?)\s*\(((?:[^()]|\([^()]*\))*)\)")
_PRINTED_ROW = re.compile(r"\s*\d+(\s+\S+){2,}\s*")
_ELISION = re.compile(r"\s*\.{2,3}(\s+\.{3})+\s*")
_MOST_TITLE_LINES = 200  # above a saved table
_MOST_HEADER_CHARS = 5000


class PerfTable(NamedTuple):
    name: str  # of the plot
    table: Table


class PlotLine(NamedTuple):
    column: str
    name: str
    unit: str | None


def unit_in(text: str) -> str | None:
    """The unit in a label such as "Time (ms)" or "TFLOP/s"."""
    words = map(name_key, re.split(r"[\s()\[\],]+", text))
    units = {_UNIT_WORDS.get(word, word) for word in words} & _UNITS
    return units.pop() if len(units) == 1 else None


def line_of(column: str) -> str | None:
    """The line's name in a column such as "Triton (TFLOPS)"."""
    labelled = _LABELLED.fullmatch(column)
    return labelled[1] if labelled else None


def _printed_names(header: str, row: str) -> list[str] | None:
    """pandas ends each name above the end of its column, and a name may hold spaces."""
    ends = [cell.end() for cell in re.finditer(r"\S+", row)]
    names = re.split(r"\s+(?![\s(\[])", header.strip())
    if len(names) != len(ends) - 1:
        aligned = len(header.rstrip()) == ends[-1] and not header[: ends[0]].strip()
        if not aligned or any(header[end : end + 1].strip() for end in ends):
            return None
        names = [header[start:end].strip() for start, end in itertools.pairwise(ends)]
    return names if all(name and numbers.parse(name) is None for name in names) else None


def _printed(path: Path, lines: Iterable[str]) -> Iterator[PerfTable]:
    """Each table with numbered rows that has a title with a colon, or a usual first axis."""
    title = header = ""
    names: list[str] | None = None
    rows: dict[int, list[str]] = {}
    notes: tuple[str, ...] = ()
    for number, line in enumerate(itertools.chain(lines, ["the end"]), 1):
        cells = line.split()
        if not cells:
            continue
        if not names and 0 < len(header) < _MOST_HEADER_CHARS and _PRINTED_ROW.fullmatch(line):
            usual = title.endswith(":") or name_key(header.split()[0]) in AXIS_NAMES
            if usual and (" ... " in header or "\\" in (header[-1], cells[-1])):
                cause = "pandas left out or wrapped its columns. Import the CSV of save_path."
                raise files.fault(path, number, cause)
            names = _printed_names(header, line) if usual else None
        plot_name = title[:-1] if title.endswith(":") else ""
        if names and cells[0].isdigit():
            files.check_decoded(path, number, plot_name + header + line)
            rows[number] = cells[1:]
            if len(cells) - 1 != len(names):
                cause = f"it has {len(cells) - 1} cells where the header has {len(names)}."
                raise files.fault(path, number, f"{cause} The file may be cut off.")
        elif names and _ELISION.fullmatch(line):
            notes = ("pandas left out some rows. The CSV of save_path has them all.",)
        else:
            if names:
                frame = pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)
                yield PerfTable(plot_name, Table(path, frame, notes=notes))
                names, rows, notes, header = None, {}, (), ""
            title, header = header.strip(), line.rstrip()


def _saved_header(head: str) -> list[str] | None:
    """The names above a row of figures, if one is a usual axis or the last has a unit."""
    lines = head.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES]
    lines = [line[:_MOST_HEADER_CHARS] for line in lines if re.search(r"\w", line)]
    for (header, row), separator in itertools.product(itertools.pairwise(lines), ",;\t|"):
        names, cells = (list(filter(None, delimited.split(x, separator))) for x in (header, row))
        figures = [cell for cell in cells if numbers.parse(cell) is not None]
        if min(len(names), len(figures)) < 2 or any(numbers.parse(n) is not None for n in names):
            continue
        labelled = _LABELLED.fullmatch(names[-1])
        # Triton writes even its sizes with decimals.
        usual = not AXIS_NAMES.isdisjoint(map(name_key, names)) or re.fullmatch(
            r"\d+\.0{6}", cells[0]
        )
        if usual or (labelled and unit_in(labelled[2])):
            return names
    return None


def find(path: Path) -> list[PerfTable]:
    """The file's tables; none if it is not of this format."""
    head = files.head(path)
    whole_lines = head.split("\n")[: -1 if len(head) == files.HEAD_CHARS else None]
    if next(_printed(path, whole_lines), None):
        files.check_lines(path)
        with files.open_text(path) as text:
            return list(_printed(path, text))
    names = _saved_header(head)
    table = load_table(path, [names]) if names else None
    if table is None or table.cells.empty:
        return []
    # A table that is copied from a page starts with its rows' numbers. The CSV has the plot's name.
    cells = table.cells.drop(columns="column_1", errors="ignore")
    title = re.search(r"(?m)^\W*([\w=.-]+):\s*\Z", table.title)
    name = title[1] if title else path.name.partition(".")[0]
    return [PerfTable(name, Table(path, cells, "line", table.separator, notes=table.notes))]


def _is_axis(table: Table, name: str) -> bool:
    """Whether the column holds only words or whole numbers. Under a usual name, so is 4.096."""
    if backend_name(name) in KNOWN:  # a line's values can all be whole too
        return False
    marks = ".," if name_key(name) in AXIS_NAMES else "."
    texts = list(filter(None, table.text(name)))
    return bool(texts) and all(
        any((numbers.parse(text, mark) or 0) % 1 == 0 for mark in marks) for text in texts
    )


def columns(table: Table) -> tuple[list[str], list[PlotLine]]:
    """The axes and the lines."""
    names = sorted(
        table.cells, key=lambda n: not (name_key(n) in AXIS_NAMES and _is_axis(table, n))
    )
    labelled = {name: match for name in names[1:] if (match := _LABELLED.fullmatch(name))}
    with_unit = {n: m for n, m in labelled.items() if unit_in(m[2]) or not m[2]}
    if with_unit:
        axes = list(itertools.takewhile(lambda name: name not in with_unit, names))
    else:
        axes = [names[0], *itertools.takewhile(lambda name: _is_axis(table, name), names[1:-1])]
    lines = [
        PlotLine(name, m[1], unit_in(m[2]))
        if (m := with_unit.get(name))
        else PlotLine(name, name, None)
        for name in names[len(axes) :]
    ]
    return axes, lines
