"""Calibrations on disk, one JSON file for each GPU, and applying them to a plan.

A file holds the measurements alone. They are fitted and checked against whichever model answers.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from latpred.core import paths
from latpred.core.catalog import listed_gpus
from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import SETTING_UP, cached_property
from latpred.errors import DataError, LatpredError
from latpred.measurements.store.lookup import Watched
from latpred.ops import OPS
from latpred.ops.base import Op
from latpred.ops.query import Context, as_numbers, as_values, check_cache, check_dtype, check_shape
from latpred.predicting.calibration import migrations
from latpred.predicting.calibration.apply import CalibratedEngine
from latpred.predicting.calibration.correction import Neighbour, pools_variants
from latpred.predicting.calibration.fit import (
    CalibrationRows,
    CorrectionFit,
    EstimatorOf,
    Point,
    fit,
    unchanged,
)
from latpred.predicting.estimator import Estimator
from latpred.predicting.model.evaluator import Array
from latpred.predicting.model.kernel_model import kernels_of
from latpred.predicting.notes import ASSUMED_FIGURE, PARTLY_CALIBRATED, Note, has_code

FORMAT_VERSION = 4

_FOLDER = "calibrations"
_MAX_FILE_BYTES = 32 << 20


class DamagedError(DataError):
    """A calibration file that no release can read."""


class Key(NamedTuple):
    gpu: str
    op: str
    kernels: str  # as in a head's name, with any use of the op and a warm cache


def key_of(context: Context) -> Key:
    """Uses that grow into each other share a key, under the name of the first."""
    op, variant = context.op, context.variant
    words = [kernels_of(op, context.dtype, context.backend, variant)]
    if len(op.variants) > 1 and not pools_variants(op):
        first = next((uses[0] for uses in op.grows_into.values() if variant in uses), variant)
        words.append(op.variants[first])
    if context.cache == "warm":
        words.append("warm")
    return Key(context.spec.id, op.name, ", ".join(words))


def _neighbour_key(context: Context) -> Key | None:
    """That of the use which this one grows into, or grew from."""
    for shortest, longer in context.op.grows_into.items():
        if context.variant == shortest or context.variant in longer:
            other = longer[0] if context.variant == shortest else shortest
            return key_of(context._replace(variant=other))
    return None


@dataclasses.dataclass(eq=False)
class Correction:
    """The measurements of one GPU, op and set of kernels."""

    points: list[Point]
    forced: bool = False  # applied whole, although cross-validation did not show it to help
    # By the plan of the first point, which stands for the model.
    _fits: weakref.WeakKeyDictionary[Estimator, CorrectionFit] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, repr=False
    )

    def fit(self, estimator_of: EstimatorOf) -> CorrectionFit:
        estimator = estimator_of(self.points[0].context)
        if estimator not in self._fits:
            self._fits[estimator] = fit(
                CalibrationRows.of(self.points, estimator_of), whole=self.forced
            )
        return self._fits[estimator]

    def applies(self, estimator_of: EstimatorOf, context: Context) -> bool:
        # A what-if copy of the spec is another card.
        same_card = context.spec == self.points[0].context.spec
        return same_card and (self.forced or self.fit(estimator_of).helps)


class _Plans(NamedTuple):
    """What answers a shape, by how much of the correction it takes."""

    engine: CalibratedEngine
    by_nearness: tuple[Estimator, Estimator, Estimator]  # far, at the fringe, and near

    def choose(self, shape: Sequence[float]) -> Estimator:
        return self.by_nearness[self.engine.nearness(shape)]

    def split(self, shapes: Array) -> Iterator[tuple[Estimator, npt.NDArray[np.intp]]]:
        nearnesses = self.engine.nearnesses(shapes)
        for nearness, estimator in enumerate(self.by_nearness):
            if len(at := np.flatnonzero(nearnesses == nearness)):
                yield estimator, at


def _make_plans(
    estimator_of: EstimatorOf,
    estimator: Estimator,
    own: Correction | None,
    other: Correction | None,
) -> _Plans | None:
    """`other` is the correction of the use that the plan's own grows into, or grew from."""
    if not (main := own or other):
        return None
    context, main_fit = estimator.context, main.fit(estimator_of)
    neutral, neighbour = unchanged(main_fit.curve), None
    if _neighbour_key(context):
        curve = other.fit(estimator_of).curve if other else neutral
        neighbour = Neighbour(curve, is_longer=context.variant in context.op.grows_into)
    warnings = []
    if main.forced:
        warnings.append("The calibration was forced: it was not shown to help on other shapes.")
    kernels = {
        (estimator_of(c).kernel_model.name, c.variant)
        for c in {point.context for point in main.points}
    }
    checked = (estimator.kernel_model.name, context.variant) in kernels
    log_bounds = main_fit.log_bounds if checked else None
    curve = main_fit.curve if own else neutral
    engine = CalibratedEngine(context.op, estimator.engine, curve, neighbour, log_bounds)

    count = f"{len(main.points):,} of your measurements"
    assumed = [note for note in estimator.notes if has_code(note, ASSUMED_FIGURE)]
    near = (f"Calibrated on {count}.", *warnings, *assumed)
    fringe = f"This shape is at the edge of the calibration on {count}, and takes part of it."
    far = [f"This shape is too far from the {count} for their calibration to apply."] if own else []
    at_fringe = (*estimator.notes, Note(fringe, PARTLY_CALIBRATED), *warnings)
    by_nearness = (
        dataclasses.replace(estimator, notes=(*estimator.notes, *far)),
        dataclasses.replace(estimator, engine=engine, notes=at_fringe),
        dataclasses.replace(estimator, engine=engine, support="calibrated", notes=near),
    )
    return _Plans(engine, by_nearness)


class Corrections(dict[Key, Correction]):
    """A set of corrections, which is not changed once it has answered."""

    @classmethod
    def of(cls, found: Iterable[Correction]) -> Corrections:
        """Each point goes under today's key, whichever correction held it."""
        known = cls()
        for correction in found:
            for point in correction.points:
                own = known.setdefault(key_of(point.context), Correction([]))
                own.points.append(point)
                own.forced |= correction.forced
        return known

    @cached_property
    def _estimators(self) -> weakref.WeakKeyDictionary[Estimator, _Plans | None]:
        return weakref.WeakKeyDictionary()

    def estimators(self, estimator_of: EstimatorOf, estimator: Estimator) -> _Plans | None:
        """None where no correction applies to `plan`."""
        # Measurements cannot correct for a field that the model beneath them does not read.
        if (context := estimator.context).ignored_fields:
            return None
        if estimator not in self._estimators:
            with SETTING_UP:
                found = (
                    key and self.get(key) for key in (key_of(context), _neighbour_key(context))
                )
                own, other = (c if c and c.applies(estimator_of, context) else None for c in found)
                self._estimators.setdefault(
                    estimator, _make_plans(estimator_of, estimator, own, other)
                )
        return self._estimators[estimator]


def split(
    known: Corrections | None, estimator_of: EstimatorOf, estimator: Estimator, shapes: Array
) -> Iterable[tuple[Estimator, npt.NDArray[np.intp] | slice]]:
    """Each plan that answers in `plan`'s place, with the positions of its own among the shapes."""
    estimators = known.estimators(estimator_of, estimator) if known else None
    return estimators.split(shapes) if estimators else [(estimator, slice(None))]


def chooser(
    known: Corrections | None, estimator_of: EstimatorOf, estimator: Estimator
) -> Callable[[Sequence[float]], Estimator] | None:
    """As `split`, for one shape at a time. None where `plan` itself answers them all."""
    estimators = known.estimators(estimator_of, estimator) if known else None
    return estimators.choose if estimators else None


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
    return Corrections.of(found if version == FORMAT_VERSION else _sorted_out(found))


def _sorted_out(found: list[Correction]) -> list[Correction]:
    return [Correction(migrations.sorted_out(c.points), c.forced) for c in found]


def settle_older_files() -> None:
    """Store what the rows say of each older file, which cannot be told once they are gone."""
    for path in _files():
        version, found = _parse(path)
        if version < FORMAT_VERSION:
            sorted_out = _sorted_out(found)
            if [c.points for c in sorted_out] != [c.points for c in found]:
                write(found[0].points[0].context.spec, Corrections.of(sorted_out).values())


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
