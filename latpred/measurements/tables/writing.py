"""Writing a table as CSV, TSV, JSON or Parquet, so that it reads back as the same rows."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from latpred.core import paths
from latpred.errors import DataError
from latpred.measurements.tables import numbers
from latpred.measurements.tables.table import FORMULA

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_SEPARATORS, ".jsonl", ".ndjson", ".json", ".parquet")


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
    return cell is None or cell is pd.NA or (isinstance(cell, float) and not math.isfinite(cell))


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
    """Parquet needs one type for a column, so a mixed one becomes text."""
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
