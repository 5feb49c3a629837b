"""Answer a whole table: rows are grouped by all but their sizes, and each group runs at once."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.errors import LatpredError, MissError, QueryError
from latpred.measurements import columns as own_columns
from latpred.measurements import features, schema
from latpred.measurements.features import Array
from latpred.measurements.store import keys, lookup
from latpred.ops import OPS
from latpred.ops.query import Context, Query
from latpred.predicting import miss_policy
from latpred.predicting.estimator import Estimator
from latpred.predicting.learned import tables as learned_tables
from latpred.predicting.learned.storage import LearnedOp
from latpred.predicting.miss_policy import ALWAYS_PREDICT, MissPolicy
from latpred.predicting.model.formula import Answer
from latpred.predicting.prediction import bound_of
from latpred.predicting.selector import ModelSelector
from latpred.predicting.user_data import UserData

_SUPPORT = ("seen", "calibrated", "unseen")
_CHUNK_ROWS = 1 << 16


def by_estimator(
    selector: ModelSelector, rows: pd.DataFrame, row_word: str = "row"
) -> Iterator[tuple[Estimator, Any, Array]]:
    """Each estimator that checked queries need, with the positions and the shapes of its rows."""
    names = ("op", "device", "dtype", "backend", "cache", "weight_copies")
    labels = [rows[name].array for name in names]
    # One number for each combination of the labels. This is quicker than grouping by them all.
    combined = np.zeros(len(rows), np.int64)
    for label in labels:
        combined = pd.factorize(combined * (len(label.categories) + 1) + label.codes + 1)[0]
    columns: dict[str, Array] = {}
    for at in pd.Series(combined).groupby(combined).indices.values():
        name, spec, dtype, backend, cache, copies = (
            label[at[0]] if label.codes[at[0]] >= 0 else None for label in labels
        )
        op = OPS[str(name)]
        if not columns.keys() >= set(op.field_names):
            columns |= vars(features.shape_columns(op, rows))
        try:
            backend = selector.check_backend(backend)
            if not isinstance(spec, GpuSpec):
                continue
            context = Context(op, spec, str(dtype), backend, cache or "cold", copies=copies or 0)
            for start in range(0, len(at), _CHUNK_ROWS):
                chunk = at[start : start + _CHUNK_ROWS]
                shapes = np.column_stack([columns[field][chunk] for field in op.field_names])
                for estimator, own in selector.select_many(context, shapes):
                    yield estimator, chunk[own], shapes[own]
        except LatpredError as error:
            more = f" (and {len(at) - 1:,} more)" if len(at) > 1 else ""
            raise type(error)(f"{row_word} {rows.index[at[0]]}{more}: {error}") from error


class _Answers:
    """The columns that `predict_many` adds, as they fill."""

    def __init__(self, rows: pd.DataFrame, with_notes: bool) -> None:
        self.rows = rows
        self.times_ms = np.full((3, len(rows)), np.nan)
        self.measured = np.zeros(len(rows), bool)
        self.in_range = np.ones(len(rows), bool)
        self.support = np.full(len(rows), _SUPPORT.index("unseen"), np.int8)
        self.notes: list[tuple[str, ...]] | None = [()] * len(rows) if with_notes else None

    def add_modelled(self, estimator: Estimator, at: Any, shapes: Array, answer: Answer) -> None:
        self.times_ms[:, at] = np.array([answer.time_us, answer.low_us, answer.high_us]) / 1e3
        self.in_range[at] = answer.in_range
        self.support[at] = _SUPPORT.index(estimator.support)
        if self.notes is not None:
            for row, shape, one in zip(
                at, shapes.tolist(), np.array(answer).T.tolist(), strict=True
            ):
                self.notes[row] = tuple(estimator.notes_of(shape, Answer(*one)))

    def distinct(self, chosen: Any) -> Iterator[tuple[Query, GpuSpec | None, Any]]:
        """Each different query among the chosen rows, with its GPU and its positions."""
        at = np.flatnonzero(chosen)
        part = self.rows.iloc[at]
        codes = part.apply(lambda column: pd.factorize(column)[0]) if len(at) else part
        groups = list(codes.groupby(list(codes), observed=True).indices.values())
        records = part.iloc[[group[0] for group in groups]].to_dict("records")
        for row, group in zip(records, groups, strict=True):
            spec = row["device"] if isinstance(row["device"], GpuSpec) else None
            yield schema.row_query(row), spec, at[group]

    def add_measured(self, stored: lookup.Stored | None) -> None:
        if not stored:
            return
        # Filter on whole columns first, so that a million rows do not each become a Query.
        maybe = ~self.measured
        for at, name in enumerate(("op", "gpu", "dtype")):
            maybe &= self.rows[name].isin({kind[at] for kind in stored.kinds}).to_numpy()
        asked = keys.of_rows(self.rows[maybe])
        maybe[np.flatnonzero(maybe)] = np.isin(asked, stored.index.measured(asked))
        is_unmodified_spec = cache(lookup.is_unmodified_spec)
        for query, spec, at in self.distinct(maybe):
            if is_unmodified_spec(spec) and (
                found := lookup.summarise(query, stored.timings(query))
            ):
                self.times_ms[:, at] = [[found.time_ms], [found.low_ms], [found.high_ms]]
                self.measured[at] = self.in_range[at] = True
                self.support[at] = _SUPPORT.index("seen")
                self.note(at, found.notes, replace=True)

    def note(self, at: Any, notes: tuple[str, ...], *, replace: bool = False) -> None:
        if self.notes is not None:
            for row in at:
                self.notes[row] = notes if replace else self.notes[row] + notes

    def columns(self) -> dict[str, Any]:
        columns = dict(zip(("gpu_time_ms", "low_ms", "high_ms"), self.times_ms, strict=True))
        text = pd.Series(["model", "measured", *_SUPPORT]).array
        columns["source"] = text.take(self.measured.astype(np.intp))
        columns["support"] = text.take(self.support.astype(np.intp) + 2)
        columns["in_range"] = self.in_range
        if self.notes is not None:
            columns["notes"] = pd.Series(self.notes, dtype=object).to_numpy()
        return columns


def _handle_misses(answers: _Answers, policy: MissPolicy, row_word: str) -> None:
    why_not: dict[Query, str] = {}
    missed = np.zeros(len(answers.rows), bool)
    if policy.on_miss != "predict":
        reasons = policy.reasons(answers.columns()).values()
        missed = np.any([np.asarray(holds, bool) for holds in reasons], axis=0) & ~answers.measured
    if policy.on_miss == "raise" and missed.any():
        labels = answers.rows.index[missed]
        raise MissError(
            f"{len(labels):,} missed, first at {row_word} {', '.join(map(str, labels[:5]))}: "
            f"out of range, on an unseen GPU or wider than the tolerance. {miss_policy.ADVICE}"
        )
    if missed.any():
        wanted = list(answers.distinct(missed))
        why_not = miss_policy.measure({query: spec for query, spec, _ in wanted})
        for query, _, at in wanted:
            answers.note(at, (why_not[query],) if query in why_not else ())
        answers.add_measured(lookup.current())
    unanswered = np.isnan(answers.times_ms[0])
    if unanswered.any():
        query = next(answers.distinct(unanswered))[0]
        label = answers.rows.index[unanswered][0]
        raise MissError(f"{row_word} {label}: {miss_policy.cpu_miss(query, why_not.get(query))}")


def _keep_measured(frame: pd.DataFrame) -> pd.DataFrame:
    """A time that came in becomes `measured_ms`, unless an earlier call predicted it."""
    if "gpu_time_ms" not in frame:
        return frame
    times = frame["gpu_time_ms"]
    if "source" in frame and (predicted := frame["source"].isin(["model"]).to_numpy()).any():
        times = times.mask(predicted)
    rest = frame.drop(columns="gpu_time_ms")
    if "measured_ms" in frame:
        return rest.assign(
            measured_ms=frame["measured_ms"].where(frame["measured_ms"].notna(), times)
        )
    return rest.assign(measured_ms=times)


def _keep_own_columns(frame: pd.DataFrame, added: Iterable[str]) -> pd.DataFrame:
    """An earlier call's columns are replaced, but the user's own must not be lost under ours."""
    if "source" in frame and frame["source"].isin(["model", "measured"]).any():
        return frame
    clashing = set(frame.columns.tolist()).intersection(added) - {"gpu_time_ms"}
    renamed = {name: f"input_{name}" for name in clashing if f"input_{name}" not in frame}
    return frame.rename(columns=renamed) if renamed else frame


def _has_earlier_notes(frame: pd.DataFrame) -> bool:
    has_notes = isinstance(frame, pd.DataFrame) and "notes" in frame and len(frame) > 0
    return has_notes and isinstance(frame["notes"].iloc[0], tuple)


def with_answers(frame: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    """`frame` with the columns added, and with nothing of the user's lost under their names."""
    return _keep_measured(_keep_own_columns(frame, columns)).assign(**columns)


def _answer_columns(
    selector: ModelSelector,
    frame: pd.DataFrame,
    policy: MissPolicy,
    with_notes: bool,
    row_word: str,
    user_data: UserData,
) -> dict[str, Any]:
    rows = schema.check_queries(frame, row_word)
    answers = _Answers(rows, with_notes)
    for estimator, at, shapes in by_estimator(selector, rows, row_word):
        modelled = estimator.many(shapes)
        if calibration := user_data.calibration(estimator, selector.estimator):
            for calibrated, own, answer in calibration.apply_many(shapes, modelled):
                answers.add_modelled(calibrated, at[own], shapes[own], answer)
        else:
            answers.add_modelled(estimator, at, shapes, modelled)
    answers.add_measured(user_data.measurements)
    _handle_misses(answers, policy, row_word)
    return answers.columns()


def predict_table(
    selector: ModelSelector,
    frame: pd.DataFrame,
    policy: MissPolicy = ALWAYS_PREDICT,
    with_notes: bool = False,
    row_word: str = "row",
    user_data: UserData | None = None,
) -> pd.DataFrame:
    """`user_data` stands in for the user's stored measurements and calibrations."""
    with_notes = with_notes or _has_earlier_notes(frame)
    options = {"policy": policy, "with_notes": with_notes, "row_word": row_word}
    of_usual = partial(_answer_columns, selector, user_data=user_data or selector.user_data())
    of_learned = partial(learned_tables.answer_columns, use_measurements=selector.use_measurements)
    columns = learned_tables.by_op(
        frame, partial(of_usual, **options), partial(of_learned, **options)
    )
    return with_answers(frame, columns)


def with_column_notes(frame: pd.DataFrame, answers: pd.DataFrame, with_notes: bool) -> pd.DataFrame:
    """Say which of the caller's columns were not used, and warn of a kernel's configuration."""
    frame = learned_tables.without_learned_fields(frame)
    for name in own_columns.tuning(frame):
        warnings.warn(own_columns.unused_note(frame, name), stacklevel=3)
    if not (with_notes and (unused := tuple(own_columns.unused_notes(frame)))):
        return answers
    return answers.assign(notes=answers["notes"].map(lambda own: own + unused))


def _features(count: int, groups: Iterable[tuple[Estimator, Any, Array]]) -> dict[str, Any]:
    names = ("flops", "bytes", "tile_m", "tile_n", "waves", "analytic_us")
    values = np.full((len(names) + 4, count), np.nan)
    for estimator, at, shapes in groups:
        answer, hw = estimator.many(shapes), estimator.parameters.hw
        peaks_us = answer.flops / hw.flops_per_us, answer.bytes / hw.dram_bytes_per_us
        values[:-1, at] = [*(getattr(answer, name) for name in names), answer.time_us, *peaks_us]
        values[-1, at] = estimator.context.op.fit_hints.usual_floor_us
    for_bound = ("time_us", "compute_us", "memory_us", "floor_us")
    return dict(zip((*names, *for_bound), values, strict=True))


def feature_table(selector: ModelSelector, frame: pd.DataFrame) -> pd.DataFrame:
    def of_usual(part: pd.DataFrame) -> dict[str, Any]:
        return _features(len(part), by_estimator(selector, schema.check_queries(part)))

    def of_learned(learned: LearnedOp, part: pd.DataFrame) -> dict[str, Any]:
        groups = learned_tables.groups(learned, part, "row", use_measurements=False)
        on_gpus = (
            (estimator, at, shapes)
            for asked, at, shapes in groups
            if asked.spec and (estimator := learned.estimator(asked.spec, asked.dtype))
        )
        return _features(len(part), on_gpus)

    values = learned_tables.by_op(frame, of_usual, of_learned).values()
    flops, moved, tile_m, tile_n, waves, analytic_us, *for_bound = values
    if np.isnan(analytic_us).any():
        raise QueryError("A cpu has no features. Leave its rows out, or name a GPU.")
    sides = pd.Series(np.array(list(map(bound_of, *(each.tolist() for each in for_bound))), str))
    return frame.assign(
        flops=flops,
        bytes=moved,
        intensity=flops / moved,
        bound=sides.mask(np.isnan(flops / moved)).array,  # a learned op's work may be unknown
        tile_m=tile_m.astype(int),
        tile_n=tile_n.astype(int),
        waves=waves,
        analytic_ms=analytic_us / 1e3,
    )
