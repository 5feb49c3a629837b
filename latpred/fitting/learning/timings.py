"""What `learn` is given, as one table with a measured value in each row."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core import paths
from latpred.errors import DataError, QueryError
from latpred.measurements import columns, schema
from latpred.measurements.readers.kernel_benchmarks import autotune_cache, perf_tables
from latpred.measurements.readers.launches.launch import MS_PER_UNIT
from latpred.measurements.tables import files
from latpred.measurements.tables.table import Table, first_words, load_table

MAX_ROWS = 500_000
PROVIDER = "provider"  # the column that says which line of a perf_report a row is from
# Added to the user's columns, under names that no header can have.
VALUE, UNIT, WHERE = " value", " unit", " where"

_LABELS = ("op", "gpu", "dtype", "backend", "cache", "status", "held_out", "source")
_SPREAD = re.compile(r"(?i)(?<![a-z])(min|max|low|high|std\w*|p\d\d|analytic)(?![a-z])")
_SOME_UNITS = "ms, us, s, TFLOPS or GB/s"


class Wanted(NamedTuple):
    """What the caller has said of the table."""

    sizes: Sequence[str]  # that it must have
    others: Sequence[str]  # the configuration, and the optional fields of the op that it is like
    key: Sequence[str]  # the names of the values in an autotuner's key
    unit: str | None


class Timings(NamedTuple):
    cells: pd.DataFrame
    config: list[str]  # the columns that the format itself shows to be a configuration
    notes: list[str]


def _files(given: object, op_name: str) -> list[Path]:
    """A folder stands for the autotuner's caches under it."""
    named = [given] if isinstance(given, str | os.PathLike) else given
    listed: list[Any] = list(named) if isinstance(named, Iterable) else [None]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise QueryError("table must be a DataFrame, a file's path, or a list of paths.")
    found = []
    for path in map(paths.expanded, listed):
        under = sorted(path.rglob(f"*{autotune_cache.SUFFIX}")) if path.is_dir() else [path]
        if not under:
            raise files.fault(path, None, f"the folder has no *{autotune_cache.SUFFIX} file.")
        own = [each for each in under if autotune_cache.kernel_of(each) == op_name]
        found += own or under
    if len(kernels := sorted(set(filter(None, map(autotune_cache.kernel_of, found))))) > 1:
        raise DataError(
            f"These caches are of several kernels: {', '.join(kernels[:10])}. Name the files of "
            "one, or give their folder and call the op what the kernel is called."
        )
    return list(dict.fromkeys(found))


def _read(path: Path, wanted: Wanted) -> Table:
    if table := load_table(path, [("gpu_time_ms",)]):
        return table
    if len(reports := perf_tables.find(path)) > 1:
        names = ", ".join(report.name or "one with no name" for report in reports[:10])
        raise files.fault(path, None, f"it has several tables ({names}). Keep one kernel's.")
    if table := reports[0].table if reports else load_table(path, [wanted.sizes]):
        return table
    line, words = first_words(path)
    cause = f"no header has the columns {', '.join(wanted.sizes)}. The file starts {words!r}."
    raise files.fault(path, line, cause)


def _value_columns(table: Table, wanted: Wanted) -> dict[str, tuple[str, str]]:
    """The columns of measured values, each with its unit and its line's name. Most have one."""
    stated = perf_tables.unit_in(wanted.unit or "")
    if wanted.unit and not stated:
        raise QueryError(f"unit={wanted.unit!r} must be one such as {_SOME_UNITS}.")
    taken = {*wanted.sizes, *wanted.others, *schema.known_columns(), *columns.tuning(table.cells)}
    free = [n for n in table.cells if n not in taken and not _SPREAD.search(n)]
    free = [n for n in free if not re.fullmatch(r"column_\d+|Unnamed: \d+", n)]
    units = {name: perf_tables.unit_in(name.replace("_", " ")) for name in free}
    lines = {name: line for name in free if units[name] and (line := perf_tables.line_of(name))}
    times = [name for name in free if units[name] in MS_PER_UNIT]
    rates = [name for name in free if units[name] and name not in times]
    if "gpu_time_ms" in table.cells:
        found = {"gpu_time_ms": ("ms", "")}
    elif len(lines) > 1 and len({units[name] for name in lines}) == 1:
        found = {name: (str(units[name]), line) for name, line in lines.items()}
    elif len(chosen := times or rates) == 1:
        found = {chosen[0]: (str(units[chosen[0]]), "")}
    elif chosen:
        cause = f"any of {', '.join(chosen)} could be the time. Rename one to gpu_time_ms."
        raise table.fault(None, cause)
    elif free and stated:
        return {name: (stated, name if len(free) > 1 else "") for name in free}
    else:
        raise table.fault(
            None,
            "no column is named gpu_time_ms, or has a unit in its name. Rename the time's, or for "
            f"a perf_report give its values' unit (--unit): {_SOME_UNITS}.",
        )
    for name, (unit, _) in found.items():
        if stated and stated != unit:
            raise table.fault(None, f"the column {name} is in {unit}, and not in {wanted.unit}.")
    return found


def _one_value_a_row(table: Table, wanted: Wanted) -> tuple[pd.DataFrame, bool]:
    """The cells with numbers for text, and whether they were several lines of a perf_report."""
    named = dict.fromkeys([*_LABELS, "gpu_time_ms", *wanted.sizes, *wanted.others])
    table = table.named(named)
    if missing := [name for name in wanted.sizes if name not in table.cells]:
        has = ", ".join(table.cells.columns[:30])
        raise table.fault(None, f"it has no column {missing[0]}. Its columns are: {has}.")
    values = _value_columns(table, wanted)
    fields = [*wanted.sizes, *wanted.others, *columns.tuning(table.cells)]
    cells = table.with_numbers(fields, values, strict=False).cells
    where = f"{table.path}, {table.row_word} " + cells.index.astype(str)
    parts = [
        cells.drop(columns=list(values)).assign(
            **{VALUE: cells[name], UNIT: unit, WHERE: np.asarray(where, object)},
            **({PROVIDER: line} if line else {}),
        )
        for name, (unit, line) in values.items()
    ]
    return pd.concat(parts), len(values) > 1


def _check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise DataError(f"The table has over {MAX_ROWS:,} rows. Learn from a sample of its shapes.")


def read(given: object, op_name: str, wanted: Wanted) -> Timings:
    tables, caches = [], []
    if isinstance(given, pd.DataFrame):
        if (cells := given.rename(columns=str)).columns.has_duplicates:
            raise DataError("The table has two columns of one name. Keep one.")
        tables.append(Table(Path("The table"), cells, "row"))
    for path in [] if tables else _files(given, op_name):
        files.check_size(path)
        if autotune_cache.is_this_format(path):
            caches.append(autotune_cache.read(path, wanted.key))
        else:
            tables.append(_read(path, wanted))
    _check_count(sum(len(table.cells) for table in tables + caches))

    config, notes = [], [note for table in tables for note in table.notes]
    if caches:
        # Thousands of small files are checked as one.
        joined = pd.concat([c.cells.set_axis([f"{c.path}"] * len(c.cells)) for c in caches])
        tables.append(
            dataclasses.replace(caches[0], cells=joined, path=Path("The cache"), row_word="in")
        )
        config += [name for name in joined if name not in ("dtype", "gpu_time_ms")]
        notes.append(f"Each cache's key was read as {', '.join(wanted.key)}, in that order.")
    parts, have_lines = zip(*(_one_value_a_row(table, wanted) for table in tables), strict=True)
    cells = pd.concat(parts, ignore_index=True)
    _check_count(len(cells))
    return Timings(cells, [*config, *[PROVIDER] * any(have_lines)], notes)
