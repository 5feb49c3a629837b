"""The one place that decodes files as people save them, and writes tables back."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from latpred.core import paths
from latpred.errors import DataError
from latpred.measurements import schema
from latpred.measurements.tables import files, numbers
from latpred.measurements.tables.table import FORMULA, Table, first_words, load_table
from latpred.ops import FIELDS, OPS

__all__ = [
    "HEADERS",
    "check_suffix",
    "plain_cells",
    "read_table",
    "write_table",
]

# Any one of these sets of columns marks the header of a table of queries or measurements.
HEADERS = (
    ("op", "gpu"),
    ("op", "gpu_time_ms"),
    ("gpu", "gpu_time_ms"),
    *dict.fromkeys(("op", op.fields[0].name) for op in OPS.values()),
    *dict.fromkeys(tuple(f.name for f in op.fields if f.required) for op in OPS.values()),
)

_TIMES = ("gpu_time_ms", "measured_ms", "low_ms", "high_ms")
_WHOLE = ("weight_copies", *(n for n, f in FIELDS.items() if f.kind in ("size", "count")))
_REAL = (*_TIMES, *(name for name, field in FIELDS.items() if field.kind == "real"))
_KEYWORDS = (
    *("dtype", "backend", "timer", "cache", "held_out", "status"),
    *(name for name, field in FIELDS.items() if field.kind in ("flag", "dtype")),
)
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_SEPARATORS, ".jsonl", ".ndjson", ".json", ".parquet")


def plain_cells(table: Table) -> pd.DataFrame:
    """The cells with the measurement table's names and numbers. The schema checks the rest."""
    table = table.named((*schema.known_columns(), *_TIMES, "source"))
    cells = table.with_numbers(_WHOLE, _REAL, strict=False).cells
    for name in cells.columns.intersection(_KEYWORDS):
        if cells[name].dtype == object:
            empty = [isinstance(cell, str) and numbers.is_nothing(cell) for cell in cells[name]]
            cells[name] = cells[name].mask(np.array(empty, bool), None)
    for name in cells.columns.intersection(_WHOLE):
        column = cells[name]
        if (
            column.dtype.kind == "f"
            and ((column % 1 == 0) & (column.abs() < 2**53)).eq(column.notna()).all()
        ):
            cells[name] = column.astype("Int64")
    if "detail" in cells and cells["detail"].dtype == object:
        cells["detail"] = [
            json.dumps(cell, default=str) if isinstance(cell, dict) else cell
            for cell in cells["detail"]
        ]
    return cells


def read_table(path: Path, note: Callable[[str], object] | None = None) -> pd.DataFrame:
    """A table of queries or measurements in CSV, TSV, JSON Lines or Parquet, gzipped or not.

    Known columns get their usual names and numbers; others are kept as they are. The index is the
    file's line number (the row number for Parquet). `note` is told of any text that is left out.
    """
    path = Path(path)
    files.check_size(path)
    table = load_table(path, HEADERS)
    if table is None:
        line, words = first_words(path)
        cause = f"no header with the columns op, gpu and the shape. The file starts {words!r}."
        raise files.fault(path, line, cause)
    for sentence in table.notes:
        if note:
            note(f"{path}: {sentence}")
    return plain_cells(table)


def check_suffix(path: Path) -> str:
    """The suffix that chooses the format to write."""
    if path.suffix.lower() not in _SUFFIXES:
        raise DataError(f"Cannot tell what to write to {path}. End it in .csv, .jsonl or .parquet.")
    return path.suffix.lower()


def _as_text(cell: Any) -> Any:
    """The cell with an apostrophe before it, if a spreadsheet would run it as a formula."""
    risky = isinstance(cell, str) and FORMULA.match(cell) and numbers.parse(cell) is None
    return f"'{cell}" if risky else cell


def _is_missing(cell: Any) -> bool:
    return cell is None or cell is pd.NA or (isinstance(cell, float) and cell - cell != 0)


def _write_json(frame: pd.DataFrame, path: Path, *, as_list: bool) -> None:
    # pandas rounds floats to 15 digits, so its JSON would not read back as the same rows.
    records = (
        json.dumps({k: None if _is_missing(v) else v for k, v in row.items()}, default=str)
        for row in frame.to_dict("records")
    )
    with path.open("w", encoding="utf-8") as file:
        if as_list:
            file.write("[\n" + ",\n".join(records) + "\n]\n")
        else:
            file.writelines(f"{record}\n" for record in records)


def _one_type(column: pd.Series) -> pd.Series:
    try:
        pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return column.map(str, na_action="ignore")
    return column


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write a table whole or not at all, in the format that the path's suffix names."""
    path = Path(path)
    suffix = check_suffix(path)
    frame = frame.reset_index(drop=True)
    with paths.atomic_write(path) as scratch:
        if suffix == ".parquet":
            typed = pd.DataFrame({str(name): _one_type(frame[name]) for name in frame})
            with scratch.open("wb") as file:
                typed.to_parquet(file, index=False)
        elif suffix in _SEPARATORS:
            for name in frame:
                if frame[name].dtype.kind not in "iufb":
                    frame[name] = frame[name].astype(object).map(_as_text)
            frame.rename(columns=_as_text).to_csv(scratch, sep=_SEPARATORS[suffix], index=False)
        else:
            _write_json(frame, scratch, as_list=suffix == ".json")
