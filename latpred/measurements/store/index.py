"""The store's rows by their query, in SQLite, so that an answer reads only the rows that it needs.

The batches are the record and this is derived from them, so deleting it loses nothing. SQLite does
not notice a flipped bit or a lost end, so the file ends in a checksum and never changes in place:
a process brings a copy of its own up to date, and then replaces the file. It imports no pandas.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from latpred.core import paths
from latpred.errors import DataError
from latpred.measurements.store import batch_files, overlap
from latpred.measurements.store.batch_files import SCHEMA_VERSION, Stamp
from latpred.measurements.store.keys import Keys

_CACHE_KIB = 64 << 10
_KEYS_AT_A_TIME = 50_000
_BLOCK_BYTES = 1 << 18
_INTACT_CRC = 0x2144DF1C  # the CRC-32 of any bytes that are followed by their own CRC-32
_TABLES = (
    """CREATE TABLE batches (
        id INTEGER PRIMARY KEY, name BLOB UNIQUE, size_bytes INTEGER, modified_ns INTEGER)""",
    # What each batch has rows of, so that most queries need no search.
    """CREATE TABLE contents (
        batch INTEGER, usable INTEGER, op TEXT, gpu TEXT, dtype TEXT, backend TEXT)""",
    """CREATE TABLE timings (
        key INTEGER, batch INTEGER, position INTEGER, usable INTEGER,
        identity INTEGER, copies INTEGER,
        backend TEXT, cache TEXT, timer TEXT, time_ms REAL, low_ms REAL, high_ms REAL,
        PRIMARY KEY (key, batch, position)) WITHOUT ROWID""",
)
_AMONG = "IN (SELECT value FROM json_each(?))"


class Timing(NamedTuple):
    """One stored row, as far as a look-up cares."""

    backend: str | None
    cache: str | None
    timer: str | None
    time_ms: float
    low_ms: float  # the spread of its samples, where it records one
    high_ms: float


class Content(NamedTuple):
    """A kind of row that the store has."""

    usable: bool
    op: str
    gpu: str
    dtype: str
    backend: str | None


TIMING_COLUMNS = ("key", "batch", "position", "usable", "identity", "copies", *Timing._fields)
_TIMINGS_OF_KEY = (
    f"SELECT identity, copies, {', '.join(Timing._fields)} FROM timings WHERE key = ? AND usable"
)


def path(version: int = SCHEMA_VERSION) -> Path:
    # A migration can change the rows' keys, so each version of the schema has its own file.
    # It is not in the store's own folder, whose time stamp tells readers that rows have changed.
    return paths.home() / "index" / f"measurements-v{version}.sqlite"


def _encoded(batch: str) -> bytes:
    """A file's name need not be valid text."""
    return batch.encode(errors="surrogateescape")


def _crc(file: BinaryIO) -> int:
    crc = 0
    while block := file.read(_BLOCK_BYTES):
        crc = zlib.crc32(block, crc)
    return crc


def _connect(uri: str) -> sqlite3.Connection:
    db = sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)
    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    return db


class Index:
    """The saved index if its checksum holds, and else an empty one. Threads may share it.

    `update` enters the batches that an index lacks. An index that has it can rebuild itself, if
    its file is damaged while it is open.
    """

    def __init__(self, update: Callable[[Index], None] | None = None) -> None:
        self._update = update
        self._lock = threading.RLock()
        self._file: BinaryIO | None = None  # the saved one, while that is what is being read
        self._open()

    def _open(self) -> None:
        self._close()
        with contextlib.suppress(OSError, sqlite3.Error):
            self._file = path().open("rb")
            self._verified_stamp = self._stamp(self._file)
            if _crc(self._file) == _INTACT_CRC:
                self._db = _connect(f"{path().absolute().as_uri()}?immutable=1")
                return
        self._close()
        self._db = _connect("")
        for table in _TABLES:
            self._db.execute(table)

    @staticmethod
    def _stamp(file: BinaryIO) -> Stamp:
        status = os.fstat(file.fileno())
        return Stamp(status.st_size, status.st_mtime_ns)

    def _close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
        if hasattr(self, "_db"):
            self._db.close()

    __del__ = _close

    def change(self, edit: Callable[[Index], None]) -> None:
        """Edit a copy that is this process's own, and save it if the home can be written to."""
        if self._file:
            self._db.backup(own := _connect(""))
            self._close()
            self._db = own
        self._db.execute("BEGIN")
        with self._db:
            edit(self)
        with contextlib.suppress(DataError, OSError, sqlite3.Error):
            self._save()

    def _save(self) -> None:
        with paths.atomic_write(path()) as scratch:
            with contextlib.closing(sqlite3.connect(scratch)) as saved:
                self._db.backup(saved)
            with scratch.open("rb+") as file:
                file.write(_crc(file).to_bytes(4, "little"))
        for version in range(SCHEMA_VERSION):
            path(version).unlink(missing_ok=True)

    def catch_up(self) -> None:
        """Update the index if batches have been added, changed or removed."""
        if self._update and self.stamps() != batch_files.stamps():
            self.change(self._update)

    def stamps(self) -> dict[str, Stamp]:
        """The stamp that each indexed batch's file had when it was read."""
        rows = self._db.execute("SELECT name, size_bytes, modified_ns FROM batches")
        return {name.decode(errors="surrogateescape"): Stamp(*stamp) for name, *stamp in rows}

    def drop(self, batches: Iterable[str]) -> None:
        query = "SELECT id FROM batches WHERE name = ?"
        ids = [row[0] for name in batches for row in self._db.execute(query, [_encoded(name)])]
        # Each of these scans its table, so a batch that was never here must not start one.
        if ids:
            for table, column in (("timings", "batch"), ("contents", "batch"), ("batches", "id")):
                self._db.execute(f"DELETE FROM {table} WHERE {column} {_AMONG}", [json.dumps(ids)])

    def add_batch(self, batch: str, stamp: Stamp) -> int:
        """Returns its id, for its contents and timings."""
        query = "INSERT INTO batches VALUES (NULL, ?, ?, ?)"
        return int(self._db.execute(query, [_encoded(batch), *stamp]).lastrowid or 0)

    def add_contents(self, rows: Iterable[Sequence[Any]]) -> None:
        """Each row is a batch's id and then a `Content`."""
        self._db.executemany("INSERT INTO contents VALUES (?, ?, ?, ?, ?, ?)", rows)

    def add_timings(self, rows: Iterable[Sequence[Any]]) -> None:
        """Each row has the `TIMING_COLUMNS`."""
        marks = ", ".join("?" * len(TIMING_COLUMNS))
        self._db.executemany(f"INSERT INTO timings VALUES ({marks})", rows)

    def _select(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            if self._file and self._stamp(self._file) != self._verified_stamp:
                self._open()
                self.catch_up()
            try:
                return self._db.execute(query, values).fetchall()
            except sqlite3.Error as error:
                raise DataError(f"Cannot read the index {path()} ({error}).") from error

    def _select_among(self, query: str, keys: Keys) -> Keys:
        """The cells of the selected rows, one row after another."""
        keys = np.unique(keys)
        parts = [np.empty(0, np.int64)]
        for start in range(0, len(keys), _KEYS_AT_A_TIME):
            rows = self._select(query, json.dumps(keys[start : start + _KEYS_AT_A_TIME].tolist()))
            parts.append(np.array(rows, np.int64).ravel())
        return np.concatenate(parts)

    def contents(self) -> list[Content]:
        rows = self._select(f"SELECT DISTINCT {', '.join(Content._fields)} FROM contents")
        return list(map(Content._make, rows))

    def timings(self, key: int) -> list[Timing]:
        """The usable rows of one query."""
        rows = self._select(_TIMINGS_OF_KEY, key)
        if any(copies for _, copies, *_ in rows):
            identities, copies = np.array([row[:2] for row in rows], np.int64).T
            rows = list(itertools.compress(rows, overlap.count_once(identities, copies)))
        return [Timing._make(row[2:]) for row in rows]

    def usable_keys(self, most: int) -> list[int]:
        """The first `most` keys that have usable rows."""
        rows = self._select("SELECT DISTINCT key FROM timings WHERE usable LIMIT ?", most)
        return [key for (key,) in rows]

    def measured(self, keys: Keys) -> Keys:
        """The keys, among these, that have usable rows."""
        return self._select_among(
            f"SELECT DISTINCT key FROM timings WHERE usable AND key {_AMONG}", keys
        )

    def identities(self, keys: Keys) -> Keys:
        """The identity of every row, usable or not, that has one of the keys."""
        query = f"SELECT identity, copies FROM timings WHERE key {_AMONG}"
        identities, copies = self._select_among(query, keys).reshape(-1, 2).T
        counted: Keys = identities[overlap.count_once(identities, copies)]
        return counted


def current(update: Callable[[Index], None]) -> Index:
    """The index of the batches that are there now. `update` is called if it is out of date."""
    index = Index(update)
    index.catch_up()
    return index
