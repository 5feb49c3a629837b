"""The store's rows by their query, in SQLite, so that an answer reads only the rows that it needs.

The batches are the record and this is derived from them. Deleting it loses nothing, and a process
that is killed while it writes leaves whole batches either in or out. It imports no pandas.
"""

from __future__ import annotations

import contextlib
import json
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latpred.core import paths
from latpred.errors import DataError
from latpred.measurements import batch_files
from latpred.measurements.batch_files import Stamp
from latpred.measurements.keys import Keys

# The schema that the rows were read under. A migration can change their keys, so each has a file.
SCHEMA_VERSION = 2

_WAIT_S = 3600  # for another process's write, which may be that of a whole store
_CACHE_KIB = 64 << 10
_KEYS_AT_A_TIME = 50_000
_TABLES = (
    """CREATE TABLE IF NOT EXISTS batches (
        id INTEGER PRIMARY KEY, name BLOB UNIQUE, size_bytes INTEGER, modified_ns INTEGER)""",
    # What each batch has rows of, so that most queries need no search.
    """CREATE TABLE IF NOT EXISTS contents (
        batch INTEGER, usable INTEGER, op TEXT, gpu TEXT, dtype TEXT, backend TEXT)""",
    """CREATE TABLE IF NOT EXISTS timings (
        key INTEGER, batch INTEGER, position INTEGER, identity INTEGER, usable INTEGER,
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
    usable: bool
    op: str
    gpu: str
    dtype: str
    backend: str | None


_TIMINGS_OF_KEY = f"SELECT {', '.join(Timing._fields)} FROM timings WHERE key = ? AND usable"
TIMING_COLUMNS = ("key", "batch", "position", "identity", "usable", *Timing._fields)


def path() -> Path:
    # Not in the store's own folder, whose time stamp tells readers that the rows have changed.
    return paths.home() / "index" / f"measurements-v{SCHEMA_VERSION}.sqlite"


def _encoded(batch: str) -> bytes:
    """A file's name need not be valid text."""
    return batch.encode(errors="surrogateescape")


class Index:
    """A connection that threads may share. With no `file`, it lasts only as long as it is open."""

    def __init__(self, file: Path | None) -> None:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        self._file = file
        self._lock = threading.Lock()
        self._db = sqlite3.connect(
            file or "", _WAIT_S, isolation_level=None, check_same_thread=False
        )
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        for table in _TABLES:
            self._db.execute(table)

    def __del__(self) -> None:
        if hasattr(self, "_db"):
            self._db.close()

    def stamps(self) -> dict[str, Stamp]:
        """Those that the indexed batches had when they were read."""
        rows = self._db.execute("SELECT name, size_bytes, modified_ns FROM batches")
        return {name.decode(errors="surrogateescape"): Stamp(*stamp) for name, *stamp in rows}

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction, in which no other process writes."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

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
        try:
            with self._lock:
                return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise DataError(
                f"Cannot read the index {self._file} ({error}). Delete it, and it is built again."
            ) from error

    def _select_among(self, query: str, keys: Keys) -> Keys:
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
        return list(map(Timing._make, self._select(_TIMINGS_OF_KEY, key)))

    def usable_keys(self, most: int) -> list[int]:
        """The first `most` keys that have usable rows."""
        rows = self._select("SELECT DISTINCT key FROM timings WHERE usable LIMIT ?", most)
        return [key for (key,) in rows]

    def measured(self, keys: Keys) -> Keys:
        """Those of the keys that have usable rows."""
        return self._select_among(
            f"SELECT DISTINCT key FROM timings WHERE usable AND key {_AMONG}", keys
        )

    def identities(self, keys: Keys) -> Keys:
        """The identity of every row, usable or not, that has one of the keys."""
        return self._select_among(f"SELECT identity FROM timings WHERE key {_AMONG}", keys)


def current(update: Callable[[Index], None]) -> Index:
    """The index of the batches that are there now. `update` is called if it lacks or has others."""

    def opened(file: Path | None) -> Index:
        index = Index(file)
        if index.stamps() != batch_files.stamps():
            update(index)
        return index

    try:
        try:
            return opened(path())
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            path().unlink(missing_ok=True)
            return opened(path())
    except (OSError, sqlite3.OperationalError):
        # A home that is read-only or full still answers, from an index of this process's own.
        return opened(None)
