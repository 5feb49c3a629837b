"""Writing an export, whole or not at all, and never over a user's files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from latpred.core import paths
from latpred.core.version import PREDICTED_MARK, VERSION
from latpred.errors import DataError

_TIME_FORMAT = "%.6g"


def check_free(out: str | os.PathLike[str]) -> Path:
    """The folder's absolute path, if it is new or empty and can be written."""
    folder = Path(os.path.realpath(paths.expanded(out)))
    paths.check_writable(folder)
    if folder.is_dir() and any(folder.iterdir()):
        raise DataError(f"{folder} is not empty, and an export overwrites nothing. Change --out.")
    if folder == Path.cwd():
        raise DataError("An export cannot replace the working folder. Name a new one with --out.")
    return folder


def write(folder: Path, tables: Mapping[str, pd.DataFrame], texts: Mapping[str, str]) -> None:
    """Each table gets the mark in every row, so that any part of it is known for a prediction."""
    with paths.atomic_write(folder) as scratch:
        for name in (*tables, *texts):
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            _write_table(table.assign(**{PREDICTED_MARK: VERSION}), scratch / name)
        for name, text in texts.items():
            (scratch / name).write_text(text, encoding="utf-8")


def _write_table(table: pd.DataFrame, path: Path) -> None:
    with path.open("wb") as file:
        if path.suffix == ".parquet":
            table.to_parquet(file, index=False)
        else:
            table.to_csv(file, index=False, float_format=_TIME_FORMAT)
