"""Calibrations on disk, one JSON file for each GPU.

A file holds the measurements alone. They are fitted and checked against whichever model answers.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from latpred.core import paths
from latpred.core.catalog import listed_gpus
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError, LatpredError
from latpred.measurements.store.lookup import Watched
from latpred.ops import OPS
from latpred.ops.base import Op
from latpred.ops.query import Context, as_numbers, as_values, check_cache, check_dtype, check_shape
from latpred.predicting.calibration import migrations
from latpred.predicting.calibration.apply import Correction, Corrections
from latpred.predicting.calibration.fit import Point

FORMAT_VERSION = 4

_FOLDER = "calibrations"
_MAX_FILE_BYTES = 32 << 20


class DamagedError(DataError):
    """A calibration file that no release can read."""


def path_of(gpu: str) -> Path:
    # An id is the user's text, and need not be a possible file name.
    return paths.home() / _FOLDER / f"{hashlib.sha256(gpu.encode()).hexdigest()[:16]}.json"


def _described_point(point: Point) -> dict[str, Any]:
    c = point.context
    return {
        "dtype": c.dtype,
        "backend": c.backend,
        "cache": c.cache,
        "weight_copies": c.copies,
        "shape": as_values(c.op, point.shape, c.dtype),
        "time_us": point.time_us,
    }


def _described(correction: Correction) -> dict[str, Any]:
    return {
        "op": correction.points[0].context.op.name,
        "forced": correction.forced,
        "points": list(map(_described_point, correction.points)),
    }


def _positive(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)


def _point(op: Op, spec: GpuSpec, stored: Any) -> Point:
    point = migrations.named(op, stored) if isinstance(stored, list) else stored
    dtype = check_dtype(spec, point["dtype"])
    shape = as_numbers(op, check_shape(op, point["shape"], dtype))
    context = Context(
        op=op,
        spec=spec,
        dtype=dtype,
        backend=point["backend"] and str(point["backend"]),
        cache=check_cache(point["cache"]),
        variant=int(op.variant(op.named(shape))),
        copies=float(point["weight_copies"]),
    )
    return Point(context, shape, _positive(point["time_us"]))


def _correction(spec: GpuSpec, described: dict[str, Any]) -> Correction:
    points = [_point(OPS[described["op"]], spec, stored) for stored in described["points"]]
    if not points:
        raise ValueError("it has no measurements of an op")
    return Correction(points, bool(described.get("forced")))


def read(path: Path) -> Corrections:
    version, found = _parse(path)
    return Corrections.of(found if version == FORMAT_VERSION else _migrated(found))


def _migrated(found: list[Correction]) -> list[Correction]:
    return [Correction(migrations.as_timed(c.points), c.forced) for c in found]


def migrate_older_files() -> None:
    """Rewrite each older file now. Migrating reads the store's rows, which an undo removes."""
    for path in _files():
        version, found = _parse(path)
        if version < FORMAT_VERSION:
            migrated = _migrated(found)
            if [c.points for c in migrated] != [c.points for c in found]:
                write(found[0].points[0].context.spec, Corrections.of(migrated).values())


def _parse(path: Path) -> tuple[int, list[Correction]]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("it is over 32 MB")
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        if version in range(1, FORMAT_VERSION + 1):
            # A listed GPU is known by its id, so that a correction to its figures loses nothing.
            spec = listed_gpus().get(document["gpu"]["id"]) or GpuSpec.from_dict(document["gpu"])
            return version, [_correction(spec, described) for described in document["corrections"]]
    except FileNotFoundError:
        return FORMAT_VERSION, []
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        LatpredError,
    ) as error:
        raise DamagedError(
            f"The calibration {path} is damaged ({error}). Delete it and calibrate again."
        ) from error
    raise DataError(f"{path} has format version {version}. Upgrade latpred to read it.")


def write(spec: GpuSpec, kept: Iterable[Correction]) -> None:
    """Replace the GPU's calibration; with no corrections, remove it."""
    described = list(map(_described, kept))
    if not described:
        path_of(spec.id).unlink(missing_ok=True)
        return
    document = {"format_version": FORMAT_VERSION, "gpu": spec.to_dict(), "corrections": described}
    with paths.atomic_write(path_of(spec.id)) as scratch:
        scratch.write_text(json.dumps(document), encoding="utf-8")


def _files() -> list[Path]:
    return sorted((paths.home() / _FOLDER).glob("*.json"))


def read_all() -> Corrections:
    return Corrections(item for path in _files() for item in read(path).items())


corrections = Watched(_FOLDER, read_all)
