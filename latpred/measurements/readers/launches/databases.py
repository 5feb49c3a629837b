"""A profiler's SQLite database, opened so that nothing in it is changed or run."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from latpred.measurements.tables import files


class Database:
    """A profiler may create a table only when it has rows, and its columns vary by release."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._path, self._connection = path, connection
        # Only stored tables are read: a view could run any query.
        listed = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables: list[str] = [name for (name,) in listed]

    def rows(self, table: str, columns: str) -> list[tuple[Any, ...]]:
        """The table's rows, with None for a column that it lacks."""
        if table not in self.tables:
            return []
        execute, quoted = self._connection.execute, '"{}"'.format(table.replace('"', '""'))
        if execute(f"SELECT COUNT(*) FROM {quoted}").fetchone()[0] > files.MAX_ROWS:
            raise files.too_many_rows(self._path)
        present = {row[1] for row in execute(f"PRAGMA table_info({quoted})")}
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns.split())
        return execute(f"SELECT {chosen} FROM {quoted}").fetchall()


@contextmanager
def opened(path: Path) -> Iterator[Database]:
    """A cell of the wrong type, met while it is open, is reported as damage."""
    try:
        address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(address, uri=True)) as connection:
            yield Database(path, connection)
    except (sqlite3.Error, TypeError) as error:
        raise files.fault(path, None, f"its database is damaged or cut off ({error}).") from error
