"""The user's measurements: immutable Parquet files that several processes can add to.

A batch is one file, written by atomic rename, so it is there whole or not at all.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from latpred import paths, schema
from latpred.errors import DataError

_VERSION_KEY = b"latpred.schema_version"


def folder() -> Path:
    return paths.home() / "measurements"


def write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """Write a table with the schema version in its metadata."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    table = table.replace_schema_metadata({_VERSION_KEY: str(schema.SCHEMA_VERSION).encode()})
    with paths.atomic_write(path) as scratch:
        pq.write_table(table, scratch, compression="zstd")


def read_parquet(path: Path) -> pd.DataFrame:
    """Read what `write_parquet` wrote, refusing a version that this release does not know."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
        version = int((table.schema.metadata or {})[_VERSION_KEY])
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        raise DataError(
            f"{path} is damaged or is not latpred's ({error}). Move it out of that folder."
        ) from error
    if version > schema.SCHEMA_VERSION:
        raise DataError(f"{path} has schema version {version}. Upgrade latpred to read it.")
    return table.to_pandas(use_threads=False)


def append(rows: pd.DataFrame, batch: str | None = None) -> str:
    """Check `rows` and store them as one batch. Returns the batch's name."""
    batch = batch or f"{time.time_ns():020d}-{os.urandom(4).hex()}"
    write_parquet(schema.plain(schema.check_measurements(rows)), folder() / f"{batch}.parquet")
    return batch


def batches() -> list[str]:
    return sorted(path.stem for path in folder().glob("*.parquet"))


def remove(batch: str) -> None:
    (folder() / f"{batch}.parquet").unlink()


def load(*, usable_only: bool = True) -> pd.DataFrame:
    """Every stored row, checked, with the name of its `batch`. Usable rows have status "ok"."""
    parts = [read_parquet(folder() / f"{name}.parquet").assign(batch=name) for name in batches()]
    if not parts:
        return schema.concat([]).assign(batch="")
    stored = pd.concat([part.dropna(axis=1, how="all") for part in parts], ignore_index=True)
    if stored.empty:
        return schema.concat([]).assign(batch="")
    rows = schema.check_measurements(stored.reindex(columns=stored.columns.union(["gpu_time_ms"])))
    rows["batch"] = stored["batch"]
    return rows[rows["status"] == "ok"].reset_index(drop=True) if usable_only else rows
