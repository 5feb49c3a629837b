"""The store's files, as far as they can be known without reading them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from latpred.core import paths

FOLDER = "measurements"
IMPORT_PREFIX = "import-"  # of the name of a batch that an import wrote
_SUFFIX = ".parquet"


class Stamp(NamedTuple):
    """It changes when the file does."""

    size_bytes: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | os.DirEntry[str]) -> Stamp:
        status = file.stat()
        return cls(status.st_size, status.st_mtime_ns)


def folder() -> Path:
    return paths.home() / FOLDER


def path_of(batch: str) -> Path:
    return folder() / f"{batch}{_SUFFIX}"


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
