"""The names, sizes and times of the store's files. Each file is one batch of rows."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from latpred.core import paths

# Of the rows in a batch. Raise it when stored rows need a migration: that also gives a new index.
SCHEMA_VERSION = 3

IMPORT_PREFIX = "import-"  # of the name of a batch that an import wrote
_SUFFIX = ".parquet"


class Stamp(NamedTuple):
    """What tells whether a file has changed since it was read."""

    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | os.DirEntry[str]) -> Stamp:
        status = file.stat()
        return cls(status.st_size, status.st_mtime_ns)


def folder() -> Path:
    return paths.home() / "measurements"


def path_of(batch: str) -> Path:
    return folder() / f"{batch}{_SUFFIX}"


def is_import(batch: str) -> bool:
    return batch.startswith(IMPORT_PREFIX)


def stamps() -> dict[str, Stamp]:
    """Each batch by its name, in order. A hidden file is not one."""
    found = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as files:
        for file in files:
            if file.name.endswith(_SUFFIX) and not file.name.startswith("."):
                # Another process may undo an import during the listing.
                with contextlib.suppress(FileNotFoundError):
                    found[file.name.removesuffix(_SUFFIX)] = Stamp.of(file)
    return dict(sorted(found.items()))
