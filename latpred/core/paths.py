"""Where latpred keeps things, and how it writes them so that no reader sees half a file."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from latpred.errors import DataError, LatpredError


def home() -> Path:
    """The folder of the user's measurements, calibrations and models. It may not exist yet."""
    if chosen := os.environ.get("LATPRED_HOME"):
        return expanded(chosen)
    import platformdirs

    return platformdirs.user_data_path("latpred")


def downloads() -> Path:
    """The folder of the public sources, all of which can be fetched again."""
    if os.environ.get("LATPRED_HOME"):
        return home() / "downloads"
    import platformdirs

    return platformdirs.user_cache_path("latpred")


def packaged(package: str) -> Path:
    """The folder of a private resource package: `_data`, `_sweeps` or `_trained`."""
    return Path(str(resources.files(f"latpred.{package}")))


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be made or written to, before long work that would go there."""
    folder = folder.absolute()
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir():
            raise DataError(f"Cannot write to {folder}: {nearest} is a file. Change --out.")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise DataError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def unique_name() -> str:
    """For a file that other processes write beside. Such names sort by when they were made."""
    return f"{time.time_ns():020d}-{os.urandom(4).hex()}"


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path with ~ filled in. Path's own method raises for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def atomic_write(
    path: Path, *, overwrite_folder: bool = False, error_type: type[LatpredError] = DataError
) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` if the block finishes.

    A folder takes the place only of an empty one, unless `overwrite_folder` is set.
    """
    staging = path.with_name(f".{os.urandom(8).hex()}.partial")
    new, old = staging / "new", staging / "old"
    try:
        staging.mkdir(parents=True)
        try:
            yield new
            if new.is_file():
                with new.open("rb+") as written:
                    os.fsync(written.fileno())
                new.replace(path)
                return
            if path.exists() and overwrite_folder:
                path.rename(old)
            elif path.exists():
                path.rmdir()  # fails, and so loses nothing, if the folder holds a file
            new.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise error_type(f"Cannot write {path}: {error.strerror or error}.") from error
