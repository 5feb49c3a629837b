"""The user's measurements: immutable Parquet files that several processes can add to.

A batch is one file, written by atomic rename, so it is there whole or not at all. Look-ups go
through an index of the batches, which this module keeps in step with them.
"""

from __future__ import annotations

import contextlib
import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from latpred.core import catalog, paths
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError, LatpredError
from latpred.measurements import schema
from latpred.measurements.store import (
    batch_files,
    index,
    indexing,
    keys,
    migrations,
    overlap,
)
from latpred.measurements.store.batch_files import Stamp, path_of
from latpred.measurements.store.index import Index
from latpred.measurements.store.keys import Keys

_VERSION_KEY = b"latpred.schema_version"
# Batches are read and checked together, for speed, until they make this many rows.
_ROWS_AT_A_TIME = 100_000
# Saving the index rewrites it. Past this size, a collector leaves that to the next reader.
_SMALL_INDEX_BYTES = 16 << 20
_WAIT_S = 3600  # for another process's import


class _BatchTable(NamedTuple):
    name: str
    version: int
    table: pa.Table


def folder() -> Path:
    return batch_files.folder()


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Hold the lock that imports, undos and calibrations take turns with.

    It is SQLite's, which works on every platform and is released if the process dies.
    """
    path = paths.home() / "import.lock"
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(contextlib.closing(sqlite3.connect(path, _WAIT_S)))
            lock.execute("BEGIN EXCLUSIVE")
        except (OSError, sqlite3.Error) as error:
            raise DataError(f"Cannot write {path}: {error}.") from error
        yield


def write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """Write a table with the schema version in its metadata."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    table = table.replace_schema_metadata({_VERSION_KEY: str(batch_files.SCHEMA_VERSION).encode()})
    with paths.atomic_write(path) as scratch:
        pq.write_table(table, scratch, compression="zstd", write_page_checksum=True)


def _read_table(path: Path) -> tuple[int, pa.Table]:
    """The schema version and the rows, refusing a version that this release does not know."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
        version = int((table.schema.metadata or {})[_VERSION_KEY])
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        raise DataError(
            f"{path} is damaged or is not latpred's ({error}). Move it out of that folder."
        ) from error
    if version > batch_files.SCHEMA_VERSION:
        raise DataError(f"{path} has schema version {version}. Upgrade latpred to read it.")
    return version, table


def _check_gpus(rows: pd.DataFrame) -> None:
    """Rows keep only a GPU's id, so that must lead back to the same card."""
    try:
        for gpu in rows["gpu"].unique():
            if not catalog.is_cpu(gpu):
                spec = catalog.resolve_gpu(gpu)
                catalog.resolve_gpu(spec.id)
                catalog.check_id_is_free(spec)
    except LatpredError as error:
        raise DataError(f"Cannot store these rows: {error}") from error


def _try_to_index(batch: str, edit: Callable[[Index], None]) -> None:
    """Update the index now. A failure loses nothing, since the next reader would do it again."""
    with contextlib.suppress(OSError, UnicodeError, sqlite3.Error):
        large = index.path().exists() and index.path().stat().st_size > _SMALL_INDEX_BYTES
        if batch_files.is_import(batch) or not large:
            Index().change(edit)


def append(rows: pd.DataFrame, batch: str | None = None, copies: Keys | None = None) -> str:
    """Check `rows` and store them as one batch. Returns the batch's name.

    `copies` marks the rows that another batch has too, as `overlap` describes.
    """
    name = batch or paths.unique_name()
    checked = schema.check_measurements(rows).assign(copies=0 if copies is None else copies)
    _check_gpus(rows)
    write_parquet(schema.plain(checked), path_of(name))
    stamps = {name: Stamp.of(path_of(name))}
    _try_to_index(name, lambda db: indexing.add(db, stamps, checked, name))
    return name


def remove(batch: str) -> None:
    path_of(batch).unlink()
    _try_to_index(batch, lambda db: db.drop([batch]))


def batches() -> list[str]:
    return list(batch_files.stamps())


def _read_batches(names: Iterable[str]) -> Iterator[list[_BatchTable]]:
    """The batches in order, a few at a time."""
    group: list[_BatchTable] = []
    rows = 0
    for name in names:
        try:
            group.append(_BatchTable(name, *_read_table(path_of(name))))
        except DataError as error:
            # Another process may undo an import between the listing and the read.
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            continue
        if (rows := rows + len(group[-1].table)) >= _ROWS_AT_A_TIME:
            yield group
            group, rows = [], 0
    if group:
        yield group


def _as_one_table(group: list[_BatchTable]) -> pd.DataFrame:
    parts = []
    for version, run in itertools.groupby(group, lambda batch: batch.version):
        same = list(run)
        table = pa.concat_tables([batch.table for batch in same], promote_options="permissive")
        if not len(table):
            continue
        filled = [name for name in table.column_names if table[name].null_count < len(table)]
        stored = table.select(filled).to_pandas(use_threads=False, strings_to_categorical=True)
        stored = migrations.fill_new_fields(stored, version)
        timed = stored if "gpu_time_ms" in stored else stored.assign(gpu_time_ms=np.nan)
        names = pd.Index([batch.name for batch in same], dtype=object)
        codes = np.repeat(np.arange(len(same)), [len(batch.table) for batch in same])
        rows = schema.check_measurements(timed).assign(
            batch=pd.Categorical.from_codes(codes, names),
            copies=stored["copies"].fillna(0).astype(np.int64) if "copies" in stored else 0,
        )
        parts.append(migrations.audit_old_imports(rows, version))
    rows = schema.concat(parts)
    return rows if parts else rows.assign(batch=pd.Categorical([]), copies=0)


def _checked(group: list[_BatchTable]) -> pd.DataFrame:
    """The batches' rows, checked, with the name of each one's `batch`."""
    try:
        return _as_one_table(group)
    except (LatpredError, pa.ArrowException) as error:
        if len(group) > 1:
            # Halving finds the file at fault, and reads files whose columns' types differ.
            middle = len(group) // 2
            return schema.concat([_checked(group[:middle]), _checked(group[middle:])])
        first = str(error).splitlines()[0]
        fix = f"Move it out of that folder, or put a lost GPU's spec in {paths.home() / 'gpus'}"
        raise DataError(f"Cannot use {path_of(group[0].name)}: {first}\n{fix}.") from error


def load(
    *, usable_only: bool = True, only: Iterable[str] | None = None, gpu: str | None = None
) -> pd.DataFrame:
    """Every stored row, checked, with the name of its `batch`. Usable rows have status "ok".

    `only` names the batches to read, in place of all, and `gpu` is the id of the one to keep. A row
    that several of the batches have is there once.
    """
    parts = []
    for rows in map(_checked, _read_batches(batches() if only is None else only)):
        kept = (rows["status"] == "ok") | (not usable_only)
        parts.append(rows[kept & (rows["gpu"] == gpu) if gpu else kept])
    rows = schema.concat(parts)
    if rows.empty:
        return rows.assign(batch="")
    if (copies := rows.pop("copies").to_numpy()).any():
        rows = rows[overlap.count_once(keys.identities(rows), copies)].reset_index(drop=True)
    return rows.assign(batch=rows["batch"].astype(object))


def update_index(stale: Index) -> None:
    """Enter the batches that are new or changed, and drop those that are gone."""
    known, present = stale.stamps(), batch_files.stamps()
    stale.drop(known.keys() - present.keys())
    for group in _read_batches(name for name in present if known.get(name) != present[name]):
        rows = _checked(group)
        indexing.add(stale, {name: present[name] for name, _, _ in group}, rows, rows["batch"])


def current_index() -> Index:
    """The index of every batch."""
    return index.current(update_index)


def save_gpu(spec: GpuSpec, *, dry_run: bool = False) -> None:
    """As `catalog.save_gpu`. A stored spec that has no rows may be replaced."""
    stored = catalog.user_gpus().get(spec.id)
    unused = stored is not None and spec.id not in {c.gpu for c in current_index().contents()}
    if not unused:
        catalog.check_id_is_free(spec)
    if not dry_run:
        catalog.save_gpu(spec, replace=unused)
