"""What the readers of the public sources' formats share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from latpred.errors import DataError
from latpred.measurements import schema


class SourceFile(NamedTuple):
    source: str
    repo: str
    path: str  # inside the repository, or the wheel's name
    local: Path

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def folders(self) -> tuple[str, ...]:
        return PurePosixPath(self.path).parts[:-1]


class Rows(NamedTuple):
    """Checked measurements, and how many of the file's rows were left out for each reason."""

    frame: pd.DataFrame
    skipped: Counter[str]


def ending_in(suffix: str, files: Iterable[SourceFile]) -> list[SourceFile]:
    return [file for file in files if file.path.endswith(suffix)]


def as_torch_2023(rows: Rows) -> Rows:
    """A public table from 2023, whose torch must not pass for today's. A user's own may be new."""
    backend = rows.frame["backend"].cat.rename_categories({"torch": "torch2023"})
    return rows._replace(frame=rows.frame.assign(backend=backend))


def require(table: pd.DataFrame, columns: Iterable[str], what: str) -> None:
    """Refuse a table that lacks any of `columns`."""
    if missing := [name for name in columns if name not in table]:
        raise DataError(f"This is not a whole {what} table: it lacks {', '.join(missing)}.")


def leave_out(table: pd.DataFrame, rows: Any, reason: str, skipped: Counter[str]) -> pd.DataFrame:
    """`table` without the masked rows, which are counted under `reason`."""
    if count := int(rows.sum()):
        skipped[reason] += count
        return table[~rows]
    return table


def finish(rows: pd.DataFrame, skipped: Counter[str]) -> Rows:
    """Check the converted rows, leaving out those that have no time."""
    untimed = rows["gpu_time_ms"].isna() | (rows["gpu_time_ms"] == 0)
    rows = leave_out(rows, untimed, "no time was recorded", skipped)
    return Rows(schema.check_measurements(rows).reset_index(drop=True), skipped)
