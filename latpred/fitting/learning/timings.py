"""What `learn` is given, as one table with a measured value in each row."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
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
from latpred.ops.query import as_word

MAX_ROWS = 500_000
PROVIDER = "provider"  # the column that says which line of a perf_report a row is from
# Added to the user's columns, under names that no header can have.
VALUE, UNIT, WHERE = " value", " unit", " where"

_LABELS = ("op", "gpu", "dtype", "backend", "cache", "status", "held_out", "source")
_SPREAD = re.compile(r"(?i)(?<![a-z])(min|max|low|high|std\w*|p\d\d|analytic)(?![a-z])")
_BARE_TIME = re.compile(r"(?i)(gpu|kernel|run)?[ _]?time|latency|duration|elapsed|median|mean")
_OTHER_TIME = re.compile(r"(?i)compil|warm_?up|build|tun(e|ing)|setup|stamp")
_SOME_UNITS = "ms, us, s, TFLOPS or GB/s"


class Wanted(NamedTuple):
    """What the caller has said of the table."""

    sizes: Sequence[str]  # that it must have
    others: Sequence[str]  # the configuration, and the optional fields of the op that it is like
    key: Sequence[str]  # the names of the values in an autotuner's key
    unit: str | None
    fixed: Mapping[str, Any]  # fields that every row has and the table lacks


class Timings(NamedTuple):
    cells: pd.DataFrame
    config: list[str]  # the columns that the format itself shows to be a configuration
    notes: list[str]
    from_tensors: bool  # whether its dtypes are those of tensors, which say nothing of TF32


def words(cells: pd.DataFrame, name: str) -> pd.Series:
    """A column in lower case, with "" for an empty cell or an absent column."""
    column = cells[name].astype(object) if name in cells else pd.Series(None, cells.index, object)
    return column.map(as_word).astype(object).where(column.notna(), "")


def _files(given: object, op_name: str) -> list[Path]:
    """A folder stands for the autotuner's caches under it, and a pattern for what it matches."""
    named = [given] if isinstance(given, str | os.PathLike) else given
    listed: list[Any] = list(named) if isinstance(named, Iterable) else [None]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise QueryError("table must be a DataFrame, a file's path, or a list of paths.")
    found = []
    for path in map(paths.expanded, listed):
        matches = [] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
        under = (
            sorted(path.rglob(f"*{autotune_cache.SUFFIX}")) if path.is_dir() else matches or [path]
        )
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
    sizes = [name for name in wanted.sizes if name not in wanted.fixed]
    if table := reports[0].table if reports else load_table(path, [sizes]):
        return table
    line, words = first_words(path)
    cause = f"no header has the columns {', '.join(sizes)}. The file starts {words!r}."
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
    times = [name for name in free if units[name] in MS_PER_UNIT or _BARE_TIME.fullmatch(name)]
    rates = [name for name in free if units[name] and name not in times]
    chosen = [name for name in times or rates if not _OTHER_TIME.search(name)]
    if "gpu_time_ms" in table.cells:
        found = {"gpu_time_ms": ("ms", "")}
    elif len(lines) > 1 and len({units[name] for name in lines}) == 1:
        found = {name: (str(units[name]), line) for name, line in lines.items()}
    elif len(chosen) > 1:
        cause = f"any of {', '.join(chosen)} could be the time. Rename one to gpu_time_ms."
        raise table.fault(None, cause)
    elif chosen and (unit := units[chosen[0]] or stated):
        found = {chosen[0]: (unit, "")}
    elif stated and (plain := [name for name in free if not _OTHER_TIME.search(name)]):
        names = {name: perf_tables.line_of(name) or name for name in plain}
        return {name: (stated, line if len(plain) > 1 else "") for name, line in names.items()}
    else:
        raise table.fault(
            None,
            "no column of times states its unit. Call it gpu_time_ms, or give the unit (--unit): "
            f"{_SOME_UNITS}.",
        )
    for name, (unit, _) in found.items():
        if stated and stated != unit:
            raise table.fault(None, f"the column {name} is in {unit}, and not in {wanted.unit}.")
    return found


def _one_value_a_row(table: Table, wanted: Wanted) -> tuple[pd.DataFrame, list[str]]:
    """The cells with numbers for text, and the columns that the values came from."""
    table = table.named([*_LABELS, "gpu_time_ms", *wanted.sizes, *wanted.others, *wanted.fixed])
    if twice := [name for name in wanted.fixed if name in table.cells]:
        raise table.fault(None, f"it has a column {twice[0]}, so that cannot be fixed too.")
    table = dataclasses.replace(table, cells=table.cells.assign(**wanted.fixed))
    if missing := [name for name in wanted.sizes if name not in table.cells]:
        has = ", ".join(table.cells.columns[:30])
        fix = "If that is the same in every row, give it with fixed= (--fixed)."
        raise table.fault(None, f"it has no column {missing[0]}, only {has}. {fix}")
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
    return pd.concat(parts), list(values)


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
        tables.append(autotune_cache.joined(caches))
        config += [name for name in tables[-1].cells if name not in ("dtype", "gpu_time_ms")]
        notes.append(f"Each cache's key was read as {', '.join(wanted.key)}, in that order.")
    parts, values = zip(*(_one_value_a_row(table, wanted) for table in tables), strict=True)
    cells = pd.concat(parts, ignore_index=True)
    if others := dict.fromkeys(name for each in values for name in each if name != "gpu_time_ms"):
        notes.append(f"The times are from {', '.join(others)}.")
    if any(len(each) > 1 for each in values):
        config.append(PROVIDER)
    _check_count(len(cells))
    return Timings(cells, config, notes, from_tensors=bool(caches))
