"""Reading a table of queries or measurements, with latpred's own column names."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from latpred.measurements import schema
from latpred.measurements.tables import files, numbers
from latpred.measurements.tables.table import Table, first_words, load_table
from latpred.ops import FIELDS, OPS

# Any one of these sets of columns marks the header of a table of measurements.
MEASUREMENT_HEADERS = (("op", "gpu"), ("op", "gpu_time_ms"), ("gpu", "gpu_time_ms"))
# A table of queries may have little more than a shape.
_HEADERS = (
    *MEASUREMENT_HEADERS,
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


def plain_cells(table: Table, own_columns: Sequence[str] = ()) -> pd.DataFrame:
    """The cells with the measurement table's names and numbers. The schema checks the rest."""
    table = table.named((*schema.known_columns(), *_TIMES, "source", *own_columns))
    whole = list(dict.fromkeys([*_WHOLE, *own_columns]))
    cells = table.with_numbers(whole, _REAL, strict=False).cells
    for name in cells.columns.intersection(_KEYWORDS):
        if cells[name].dtype == object:
            empty = [isinstance(cell, str) and numbers.is_nothing(cell) for cell in cells[name]]
            cells[name] = cells[name].mask(np.array(empty, bool), None)
    for name in cells.columns.intersection(whole):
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


def read_table(
    path: Path,
    note: Callable[[str], object] | None = None,
    *,
    headers: Sequence[Sequence[str]] = (),
    own_columns: Sequence[str] = (),
) -> pd.DataFrame:
    """A table of queries or measurements in CSV, TSV, JSON Lines or Parquet, gzipped or not.

    Known columns get their usual names and numbers, and so do `own_columns`; others are kept as
    they are. The index is the file's line number (the row number for Parquet). `note` is told of
    any text that is left out. `headers` are further sets of columns that mark the header.
    """
    path = Path(path)
    files.check_size(path)
    table = load_table(path, [*_HEADERS, *headers])
    if table is None:
        line, words = first_words(path)
        wanted = (
            f"a column such as {headers[0][0]}" if headers else "the columns op, gpu and the shape"
        )
        raise files.fault(path, line, f"no header with {wanted}. The file starts {words!r}.")
    for sentence in table.notes:
        if note:
            note(f"{path}: {sentence}")
    return plain_cells(table, own_columns)
