"""Answer from a learned op: from its own timings where it has them, and else from its model."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latpred.core import paths
from latpred.core.catalog import CPU, is_cpu, resolve_gpu
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import LatpredError, MissError, QueryError
from latpred.measurements.store.lookup import Measured, is_unmodified_spec
from latpred.ops.base import Work
from latpred.ops.query import as_numbers, as_values, check_cache, check_dtype, check_shape
from latpred.predicting.learned import storage
from latpred.predicting.learned.own_op import OwnOp
from latpred.predicting.learned.storage import Key, LearnedOp, MeasuredMiss
from latpred.predicting.miss_policy import IMAGINED, MissPolicy
from latpred.predicting.model.forest import Array
from latpred.predicting.model.formula import Answer
from latpred.predicting.prediction import Prediction
from latpred.predicting.user_data import measured_prediction

Measure = Callable[..., Callable[[], Any]]

_MOST_NOTED_ROWS = 4
_FAILED = "This configuration failed in your table, at this shape or the nearest. It may not run."

# The functions that `learn` was given in this process, by the home and the op's name.
_measures: dict[tuple[object, str], Measure | None] = {}


def set_measure(name: str, measure: Measure | None) -> None:
    _measures[paths.home(), name] = measure


class Asked(NamedTuple):
    """All of a query to a learned op but its fields."""

    learned: LearnedOp
    spec: GpuSpec | None  # None for a cpu
    dtype: str
    use_measurements: bool

    @classmethod
    def of(cls, learned: LearnedOp, gpu: object, dtype: object, use_measurements: bool) -> Asked:
        spec = None if is_cpu(gpu) else resolve_gpu(gpu)
        named = check_dtype(spec, learned.op.dtype if dtype is None else dtype)
        return cls(learned, spec, named, use_measurements)

    @property
    def gpu(self) -> str:
        return self.spec.id if self.spec else CPU

    def keys(self, shapes: Array) -> list[Key]:
        # A what-if copy of a spec keeps its id, but it is not the card that was timed.
        gpu = self.gpu if is_unmodified_spec(self.spec) else None
        return [(gpu, self.dtype, *shape) for shape in shapes.tolist()]

    def timings(self, keys: list[Key]) -> list[Measured | None]:
        """For each shape, what was measured of exactly that."""
        if not self.use_measurements:
            return [None] * len(keys)
        in_table, since = self.learned.times_ms, self.learned.measured()

        def find(key: Key) -> Measured | None:
            if times_ms := in_table.get(key):
                return Measured(statistics.median(times_ms), min(times_ms), max(times_ms), ())
            miss = since.get(key)
            return miss and Measured(miss.time_ms, miss.low_ms, miss.high_ms, ())

        return list(map(find, keys))

    def verdicts(self, keys: list[Key]) -> list[bool | None]:
        """Whether each is expected to run; None for a configuration that was never tried."""
        since = self.learned.measured()
        return [key in since or self.learned.ran_nearby(key) for key in keys]

    def describe(self, shape: list[float]) -> str:
        fields = as_values(self.learned.op, shape, self.dtype)
        sizes = " ".join(f"{name}={value}" for name, value in fields.items())
        return f"{self.learned.op.name} {sizes} in {self.dtype} on {self.gpu}"


def _measured(asked: Asked, shape: list[float]) -> Prediction | None:
    [found], op = asked.timings(asked.keys(np.array([shape]))), asked.learned.op
    if found is None:
        return None
    work = op.work(np, op.named(shape), DTYPES[asked.dtype].element_bytes)._asdict()
    known = (float(x) if name in op.work_graph.outputs else math.nan for name, x in work.items())
    return measured_prediction(found, op, asked.spec, asked.dtype, Work(*known))


def _arguments(measure: Measure, op: OwnOp, shape: list[float], dtype: str) -> dict[str, Any]:
    """What to call `measure` with. It must be able to take whatever makes this query differ."""
    values = as_values(op, shape, dtype)
    usual = {f.name: values.get(f.same_as, dtype) if f.same_as else f.default for f in op.fields}
    differing = {name for name, value in values.items() if value != usual[name]}
    differing |= {"dtype"} if dtype != (op.dtype or dtype) else set()
    offered = {name: op.as_written(name, value) for name, value in values.items()}
    offered["dtype"] = dtype
    parameters = inspect.signature(measure).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        taken = {*parameters, *op.given, *differing}
    elif missing := sorted(differing - parameters.keys()):
        raise LatpredError(f"the function given as measure has no parameter {missing[0]}")
    else:
        taken = set(parameters)
    return {name: value for name, value in offered.items() if name in taken}


def _time(asked: Asked, shape: list[float]) -> str | None:
    """Time the query here, and store that. Returns a sentence if it could not."""
    op = asked.learned.op
    if (measure := _measures.get((paths.home(), op.name))) is None:
        return f"Not measured: pass measure= to learn in this process, to say how {op.name} runs."
    if not is_unmodified_spec(asked.spec):
        return IMAGINED.format(gpu=asked.gpu)
    from latpred.collectors import own_kernels

    try:
        arguments = _arguments(measure, op, shape, asked.dtype)
        result = own_kernels.time_here(lambda: measure(**arguments), asked.gpu, op.cache)
    except LatpredError as error:
        return f"Not measured: {str(error).rstrip('.')}."
    except Exception as error:  # the user's kernel may raise anything
        return f"Measuring it failed. {type(error).__name__}: {error}"
    time_ms, low_ms, high_ms = (result.detail[name] for name in ("median_ms", "p10_ms", "p90_ms"))
    fields = as_values(op, shape, asked.dtype)
    timed = MeasuredMiss(
        asked.gpu, asked.dtype, fields, time_ms, low_ms, high_ms, str(result.timer)
    )
    storage.add_measured(op.name, timed)
    return None


def no_model(asked: Asked, why_not_measured: str | None) -> MissError:
    name, where = asked.learned.op.name, "a processor" if asked.spec else "GPUs"
    fix = why_not_measured or "Pass on_miss='measure' to time it."
    return MissError(f"{name} was learned on {where}, which says nothing of {asked.gpu}. {fix}")


def answer_one(asked: Asked, shape: list[float], policy: MissPolicy) -> Prediction:
    if measured := _measured(asked, shape):
        return measured
    modelled = None
    if estimator := asked.learned.estimator(asked.spec, asked.dtype):
        modelled = estimator.prediction(shape, estimator.one(shape))
        if asked.verdicts(asked.keys(np.array([shape]))) == [False]:
            modelled.in_range = False
            modelled.notes.append(_FAILED)

    def measure() -> Prediction | str | None:
        why_not = _time(asked, shape)
        return _measured(asked._replace(use_measurements=True), shape) or why_not

    return policy.apply(lambda: asked.describe(shape), modelled, measure, partial(no_model, asked))


class ManyAnswers(NamedTuple):
    columns: dict[str, Any]  # those of `predict_many`; the times are NaN where there is no answer
    verdicts: list[bool | None]
    notes_of: Callable[[int], list[str]]  # by the row's position

    def distinct_notes(self) -> list[str]:
        """Those of one modelled row in range, and of a few that are not."""
        modelled, in_range = self.columns["source"] == "model", self.columns["in_range"]
        ran = np.array([verdict is not False for verdict in self.verdicts])
        rows = [*np.flatnonzero(modelled & in_range)[:1]]
        rows += [*np.flatnonzero(modelled & ran & ~in_range)[:_MOST_NOTED_ROWS]]
        return list(dict.fromkeys(note for at in rows for note in self.notes_of(at)))


def answer_many(asked: Asked, shapes: Array) -> ManyAnswers:
    """As `answer_one` for each row, but that no miss is measured or raised."""
    keys = asked.keys(shapes)
    timings, verdicts = asked.timings(keys), asked.verdicts(keys)
    measured = np.array([found is not None for found in timings])
    times_ms, in_range = np.full((3, len(shapes)), np.nan), measured
    if estimator := asked.learned.estimator(asked.spec, asked.dtype):
        answer = estimator.many(shapes)
        times_ms = np.array([answer.time_us, answer.low_us, answer.high_us]) / 1e3
        in_range = measured | (answer.in_range & np.array([ran is not False for ran in verdicts]))
    times_ms[:, measured] = np.reshape([found[:3] for found in timings if found], (-1, 3)).T

    def notes_of(at: int) -> list[str]:
        if measured[at] or not estimator:
            return []
        notes = estimator.notes_of(shapes[at].tolist(), Answer(*(column[at] for column in answer)))
        return notes + [_FAILED] * (verdicts[at] is False)

    columns = dict(zip(("gpu_time_ms", "low_ms", "high_ms"), times_ms, strict=True))
    columns["source"] = np.where(measured, "measured", "model")
    columns["support"] = np.where(measured, "seen", estimator.support if estimator else "unseen")
    columns["in_range"] = in_range
    return ManyAnswers(columns, verdicts, notes_of)


def check_labels(op: OwnOp, backend: object, cache: object) -> list[str]:
    """Notes on the arguments that choose among latpred's own kernels."""
    if backend is not None and "backend" not in op.field_names:
        raise QueryError(f"{op.name} is one kernel of your own, and has no backends.")
    notes = []
    if (state := check_cache(cache)) != op.cache:
        notes += [f"This is the time with a {op.cache} cache, as in its table, not a {state} one."]
    for field in op.fields if backend is None else ():
        if field.name == "backend" and len(field.choices) > 1:
            notes += [f"No backend was named, so this is {field.default}, which has the most rows."]
    return notes


def predict(
    asked: Asked, backend: object, cache: object, fields: Mapping[str, Any], policy: MissPolicy
) -> Prediction:
    op = asked.learned.op
    notes = check_labels(op, backend, cache)
    given = fields if backend is None else {**fields, "backend": backend}
    prediction = answer_one(asked, as_numbers(op, check_shape(op, given, asked.dtype)), policy)
    prediction.notes += notes
    return prediction
