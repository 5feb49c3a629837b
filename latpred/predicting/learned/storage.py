"""The learned ops in LATPRED_HOME/ops. Each has a folder of its name:

fit/model/    a model folder with its one kernel model; the manifest has the op and its errors
fit/rows.npz  the rows that it was learned from
measured/     a small JSON file for each miss that was timed
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latpred.core import paths
from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import SETTING_UP, cached_property
from latpred.errors import DataError, ModelError, QueryError, suggest
from latpred.measurements.store.lookup import Watched
from latpred.ops import OPS, find_op, spelling_of
from latpred.ops.base import Op
from latpred.ops.query import ShapeValue, as_numbers, check_shape
from latpred.predicting.learned.estimator import Coverage, LearnedEstimator
from latpred.predicting.learned.own_op import PROCESSOR, OwnOp
from latpred.predicting.model import model_folder
from latpred.predicting.model.forest import Array
from latpred.predicting.model.kernel_model import KernelModel

FORMAT_VERSION = 1
_FOLDER = "ops"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_MOST_ESTIMATORS = 64  # that are kept for each op

Key = tuple[Any, ...]  # a GPU's id, a dtype, and the fields as formulas take them


class Rows(NamedTuple):
    """Timings of one op. A row that failed to run has no time."""

    gpu: Any
    dtype: Any
    shapes: Array
    time_ms: Array
    from_table: Any  # false for a miss that had been measured by then

    def at(self, chosen: Any) -> Rows:
        return Rows(*(column[chosen] for column in self))

    def by_device(self) -> dict[tuple[str, str], Any]:
        """The positions of each GPU's rows in each dtype."""
        pairs = sorted(set(zip(self.gpu.tolist(), self.dtype.tolist(), strict=True)))
        return {(g, d): np.flatnonzero((self.gpu == g) & (self.dtype == d)) for g, d in pairs}

    def keys(self) -> list[Key]:
        columns = self.gpu.tolist(), self.dtype.tolist(), *self.shapes.T.tolist()
        return list(zip(*columns, strict=True))


class MeasuredMiss(NamedTuple):
    """A miss that was measured. These are the keys of its file."""

    gpu: str
    dtype: str
    fields: dict[str, ShapeValue]
    time_ms: float
    low_ms: float
    high_ms: float
    timer: str


@dataclasses.dataclass(eq=False)
class LearnedOp:
    op: OwnOp
    kernel_model: KernelModel
    rows: Rows
    report: dict[str, Any]  # its held-out errors
    _estimators: dict[tuple[GpuSpec, str], LearnedEstimator] = dataclasses.field(
        default_factory=dict
    )

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.op, self.rows.shapes[~np.isnan(self.rows.time_ms)])

    def varies_in(self, field: str) -> bool:
        return bool(np.ptp(self.rows.shapes[:, self.op.field_names.index(field)]))

    def estimator(self, spec: GpuSpec | None, dtype: str) -> LearnedEstimator | None:
        """None for a cpu where the table was of GPUs, and the other way round."""
        if (spec is None) != (CPU in self.rows.gpu[:1]):
            return None
        key = spec or PROCESSOR, dtype
        if (estimator := self._estimators.get(key)) is None:
            with SETTING_UP:
                if len(self._estimators) >= _MOST_ESTIMATORS:
                    self._estimators.clear()
                estimator = LearnedEstimator.of(self.op, self.kernel_model, self.coverage, *key)
                self._estimators[key] = estimator
        return estimator

    @cached_property
    def times_ms(self) -> dict[Key, list[float]]:
        """The table's timings of each query. The list is empty where all of them failed."""
        times_ms: dict[Key, list[float]] = {}
        table = self.rows.at(self.rows.from_table)
        for key, time_ms in zip(table.keys(), table.time_ms.tolist(), strict=True):
            times_ms.setdefault(key, []).extend([time_ms] * (time_ms > 0))
        return times_ms

    @cached_property
    def _outcomes(self) -> dict[Key, tuple[Array, list[bool]]]:
        """For each GPU, dtype and configuration: the log sizes tried, and whether each ran."""
        end, tried = 2 + len(self.op.sizes), collections.defaultdict(list)
        for key, times_ms in self.times_ms.items():
            tried[key[:2] + key[end:]].append((key[2:end], bool(times_ms)))
        outcomes = {}
        for config, each in tried.items():
            sizes, ran = zip(*each, strict=True)
            outcomes[config] = np.log1p(sizes), list(ran if len(set(ran)) > 1 else ran[:1])
        return outcomes

    def ran_nearby(self, key: Key) -> bool | None:
        """Whether its configuration ran at the nearest shape that it was tried at, if any."""
        end = 2 + len(self.op.sizes)
        if (found := self._outcomes.get(key[:2] + key[end:])) is None:
            return None
        log_sizes, ran = found
        if len(ran) == 1:  # it was the same everywhere
            return ran[0]
        return ran[int(np.square(log_sizes - np.log1p(key[2:end])).sum(axis=1).argmin())]

    @cached_property
    def _measured(self) -> Watched[dict[Key, MeasuredMiss]]:
        return Watched(f"{_FOLDER}/{self.op.name}/measured", self._read_measured)

    def _read_measured(self) -> dict[Key, MeasuredMiss]:
        found = {}
        for timed in read_measured(self.op.name):
            values = check_shape(self.op, timed.fields, timed.dtype)
            found[timed.gpu, timed.dtype, *as_numbers(self.op, values)] = timed
        return found

    def measured(self) -> dict[Key, MeasuredMiss]:
        """The misses that were timed."""
        return self._measured.get(os.environ.get("LATPRED_HOME")) or {}


def _folder(name: str = "") -> Path:
    return paths.home() / _FOLDER / name


def check_name(name: object) -> str:
    """A name for a new op, which is also a folder's."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise QueryError(
            f"name={name!r} must start with a letter, and have up to 64 letters, digits, _ or -."
        )
    if op := find_op(name):
        raise QueryError(
            f"The name {name} is taken by latpred's own op {op.name}. Choose another, such as "
            f"my_{op.name}, and pass like={op.name!r} to borrow its formula."
        )
    return name


def names() -> list[str]:
    return sorted(fit.parent.name for fit in _folder().glob("[A-Za-z]*/fit"))


def stored_name(name: object) -> str | None:
    """As with other ops, case and underscores do not matter."""
    if isinstance(name, str) and _NAME.fullmatch(name) and (_folder(name) / "fit").is_dir():
        return name
    return next((each for each in names() if spelling_of(each) == spelling_of(name)), None)


def _unreadable(name: str, cause: object) -> ModelError:
    fix = f"Learn it again with replace=True, or run `latpred ops --remove {name}`."
    return ModelError(f"The learned op {name} is damaged ({cause}). {fix}")


def _read(name: str) -> LearnedOp:
    fit = _folder(name) / "fit"
    try:
        model = model_folder.load(fit / "model")
        if (version := model.training["version"]) <= FORMAT_VERSION:
            [kernel_model] = model.kernel_models.values()
            with np.load(fit / "rows.npz") as stored:
                rows = Rows(**stored)
            op = OwnOp.from_description(model.training["op"])
    except ModelError as error:
        raise _unreadable(name, str(error).partition(". Train it again")[0]) from error
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise _unreadable(name, error) from error
    if version > FORMAT_VERSION:
        raise ModelError(f"The learned op {name} has format version {version}. Upgrade latpred.")
    if op.name != name:
        raise ModelError(f"{_folder(name)} holds the op {op.name}. Give the folder that name.")
    return LearnedOp(op, kernel_model, rows, model.training["report"])


@functools.cache
def _watched(name: str) -> Watched[LearnedOp]:
    return Watched(f"{_FOLDER}/{name}/fit", functools.partial(_read, name))


def find(name: object) -> LearnedOp | None:
    """The learned op of that name, as it is now."""
    stored = stored_name(name)
    return _watched(stored).get(os.environ.get("LATPRED_HOME")) if stored else None


def require(name: object) -> LearnedOp:
    """For a name that none of latpred's own ops has."""
    if (learned := find(name)) is None:
        raise QueryError(f"Unknown op {name!r}. {suggest(name, [*OPS, *names()])}")
    return learned


def definition(name: object) -> Op:
    """One of latpred's own ops, or else a learned one."""
    return find_op(name) or require(name).op


def save(op: OwnOp, kernel_model: KernelModel, rows: Rows, report: dict[str, Any]) -> None:
    about = {"version": FORMAT_VERSION, "op": op.describe(), "report": report}
    model = model_folder.Model({kernel_model.name: kernel_model}, about, ops=[op.name])
    with paths.atomic_write(_folder(op.name) / "fit", overwrite_folder=True) as scratch:
        model_folder.save(model, scratch / "model")
        np.savez_compressed(scratch / "rows.npz", **rows._asdict())


def forget_measured(name: str) -> None:
    if (measured := _folder(name) / "measured").exists():
        shutil.rmtree(measured)


def remove(asked: Iterable[object]) -> list[str]:
    """All of these, or none if one is unknown. Returns the names as they were stored."""
    found = []
    for name in asked:
        if (stored := stored_name(name)) is None:
            known = suggest(name, names()) if names() else "None has been learned."
            raise QueryError(f"There is no learned op {name!r}. {known}")
        found.append(stored)
    for stored in (found := list(dict.fromkeys(found))):
        shutil.rmtree(_folder(stored))
    return found


def add_measured(name: str, timed: MeasuredMiss) -> None:
    file_name = f"{paths.unique_name()}.json"
    with paths.atomic_write(_folder(name) / "measured" / file_name) as scratch:
        scratch.write_text(json.dumps(timed._asdict()), encoding="utf-8")


def read_measured(name: str) -> Iterable[MeasuredMiss]:
    for path in sorted((_folder(name) / "measured").glob("*.json")):
        try:
            yield MeasuredMiss(**json.loads(path.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise DataError(f"Cannot read the timing {path} ({error}). Delete it.") from error
