"""The plain measurement table, as `latpred data export` writes it or a person types it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.core.text import name_key
from latpred.errors import DataError
from latpred.measurements import columns, schema
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import as_column, choose_gpus
from latpred.measurements.readers.plain_tables import other_columns
from latpred.measurements.tables.reading import plain_cells
from latpred.measurements.tables.table import Table

FORMAT = "measurements"
HEADER = ("op", "gpu_time_ms")


def is_dropped(header: Sequence[str], name: str) -> bool:
    """Whether the table is a plain one, and the store has no such column."""
    is_plain = set(map(name_key, HEADER)) <= set(map(name_key, header))
    return is_plain and name_key(name) not in map(name_key, schema.known_columns())


def spec_files(cells: pd.DataFrame) -> list[str]:
    """The cells of the gpu column that are paths. A checked row keeps only its spec's id."""
    names = map(str, cells["gpu"].unique() if "gpu" in cells else ())
    return [name for name in names if name.lower().endswith((".toml", ".json"))]


def from_cells(cells: pd.DataFrame, row_word: str, options: Options) -> Found:
    """The checked rows, and as runs those that other columns show to be something else."""
    rows = schema.check_measurements(cells, row_word)
    if options.backend:
        rows["backend"] = rows["backend"].astype(object).fillna(options.backend).astype("category")
    spec = options.gpu if isinstance(options.gpu, GpuSpec) else None
    found = other_columns.split_rows_and_runs(FORMAT, cells, rows, spec)
    if unread := other_columns.unstored(cells):
        found.notes.append(f"These columns are not stored: {', '.join(unread)}.")
    found.notes += columns.stray_field_notes(cells)
    return found


def read(table: Table, options: Options) -> Found:
    notes: list[str] = []
    cells = plain_cells(table)
    if options.gpu or "gpu" not in cells:
        names = dataclasses.replace(table, cells=cells).text("gpu")
        cells["gpu"] = as_column(names, choose_gpus(table.path, names.unique(), options, notes))
    elif named := spec_files(cells):
        raise table.fault(None, f"its gpu is the spec file {named[0]}. Pass that as --gpu too.")
    if options.dtype:
        stated = dataclasses.replace(table, cells=cells).text("dtype")
        cells["dtype"] = stated.where(stated != "", options.dtype)
    # Checked here, so that a column of the user's own cannot pass for a profiler's counter.
    try:
        found = from_cells(cells, table.row_word, options)
    except DataError as error:
        if not re.search("Unknown GPU|gpu is empty", str(error)):
            raise
        raise DataError(f"{error}\n--gpu stands in for a missing or unlisted GPU.") from error
    found.notes += notes
    return found
