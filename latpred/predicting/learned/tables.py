"""The rows of learned ops in a table of queries, which may have other ops' rows too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latpred.errors import DataError, LatpredError
from latpred.measurements import features, schema, tables
from latpred.ops import find_op
from latpred.ops.query import as_word
from latpred.predicting.learned import answering, storage
from latpred.predicting.learned.answering import Asked
from latpred.predicting.learned.own_op import OwnOp
from latpred.predicting.learned.storage import Key, LearnedOp
from latpred.predicting.miss_policy import MissPolicy
from latpred.predicting.model.forest import Array

Columns = dict[str, Any]


def _learned_rows(frame: pd.DataFrame) -> dict[LearnedOp, Any]:
    """A mask for each learned op. What is wrong with the table is left for the schema to say."""
    is_table = isinstance(frame, pd.DataFrame) and list(frame.columns).count("op") == 1
    masks: dict[LearnedOp, Any] = {}
    if is_table and storage.names():
        codes, names = pd.factorize(frame["op"].astype(str))
        for code, name in enumerate(names):
            if not find_op(name) and (learned := storage.find(name)):
                masks[learned] = masks.get(learned, False) | (codes == code)
    return masks


def read_queries(path: Path, note: Callable[[str], object]) -> pd.DataFrame:
    """As `read_table`, with the fields of the learned ops that the file names read as numbers."""
    table = tables.read_table(path, note, headers=[("op",)] if storage.names() else [])
    if not (fields := [name for each in _learned_rows(table) for name in each.op.field_names]):
        return table
    return tables.read_table(path, headers=[("op",)], own_columns=fields)


def by_op(
    frame: pd.DataFrame,
    of_usual: Callable[[pd.DataFrame], Columns],
    of_learned: Callable[[LearnedOp, pd.DataFrame], Columns],
) -> Columns:
    """The columns that the two functions give for their own rows, in the table's order."""
    if not (masks := _learned_rows(frame)):
        return of_usual(frame)
    parts = []
    if (usual := ~np.any(list(masks.values()), axis=0)).any():
        columns = of_usual(_without_fields(frame, masks)[usual])
        parts.append(pd.DataFrame(columns, np.flatnonzero(usual)))
    for learned, mask in masks.items():
        parts.append(pd.DataFrame(of_learned(learned, frame[mask]), np.flatnonzero(mask)))
    return {name: column.array for name, column in pd.concat(parts).sort_index().items()}


def without_learned_fields(frame: pd.DataFrame) -> pd.DataFrame:
    """The table without the cells that learned ops read, to see what is left unread."""
    return _without_fields(frame, _learned_rows(frame))


def _without_fields(frame: pd.DataFrame, masks: dict[LearnedOp, Any]) -> pd.DataFrame:
    for learned, mask in masks.items():
        for name in frame.columns.intersection(list(learned.op.field_names)):
            left = frame[name].mask(mask)
            frame = frame.assign(**{name: left}) if left.notna().any() else frame.drop(columns=name)
    return frame


def checked(op: OwnOp, frame: pd.DataFrame, row_word: str) -> pd.DataFrame:
    """As `schema.check_queries`, for the rows of one learned op."""
    if op.dtype:
        stated = frame["dtype"].astype(object) if "dtype" in frame else None
        frame = frame.assign(dtype=op.dtype if stated is None else stated.fillna(op.dtype))
    rows = schema.check_queries(frame, row_word, op)
    if "backend" not in op.field_names and rows["backend"].notna().any():
        answering.check_labels(op, rows["backend"].dropna().iloc[0], op.cache)
    return rows


def groups(
    learned: LearnedOp, frame: pd.DataFrame, row_word: str, use_measurements: bool
) -> Iterator[tuple[Asked, Any, Array]]:
    """Each GPU and dtype among one op's rows, with the positions and the shapes of its own."""
    op, rows = learned.op, checked(learned.op, frame, row_word)
    shapes = features.shape_matrix(op, rows)
    codes = rows[["device", "dtype"]].apply(lambda column: column.cat.codes)
    for at in codes.groupby(["device", "dtype"]).indices.values():
        gpu, dtype = rows["device"].iloc[at[0]], rows["dtype"].iloc[at[0]]
        yield Asked.of(learned, gpu, dtype, use_measurements), at, shapes[at]


def timings(learned: LearnedOp, table: pd.DataFrame) -> list[tuple[Key, float]]:
    """Each row of a table of the op's measurements, with its time."""
    if not {"gpu", "gpu_time_ms"} <= set(table):
        raise DataError("A table of measurements needs the columns gpu and gpu_time_ms.")
    times_ms = pd.to_numeric(table["gpu_time_ms"], errors="coerce").to_numpy(float)
    return [
        ((asked.gpu, asked.dtype, *shape), time_ms)
        for asked, at, shapes in groups(learned, table.assign(op=learned.op.name), "row", False)
        for shape, time_ms in zip(shapes.tolist(), times_ms[at].tolist(), strict=True)
        if 0 < time_ms < np.inf
    ]


def _label_notes(op: OwnOp, backend: Any, cache: Any) -> tuple[str, ...]:
    state = "warm" if as_word(cache) == "warm" else "cold"  # as the schema reads it
    return tuple(answering.check_labels(op, backend or None, state))


def answer_columns(
    learned: LearnedOp,
    frame: pd.DataFrame,
    *,
    policy: MissPolicy,
    with_notes: bool,
    row_word: str,
    use_measurements: bool,
) -> Columns:
    parts = []
    for asked, at, shapes in groups(learned, frame, row_word, use_measurements):
        columns, _, notes_of = answering.answer_many(asked, shapes)
        part = pd.DataFrame(columns, at)
        notes = [tuple(notes_of(row)) if with_notes else () for row in range(len(at))]
        missed = part["gpu_time_ms"].isna()
        if policy.on_miss != "predict":
            missed |= np.any(list(policy.reasons(columns).values()), axis=0)
        # Each is measured or raised as a single query is. A repeat of one finds it stored.
        for row in np.flatnonzero(missed & (part["source"] == "model")):
            try:
                one = answering.answer_one(asked, shapes[row].tolist(), policy)
            except LatpredError as error:
                raise type(error)(f"{row_word} {frame.index[at[row]]}: {error}") from error
            part.loc[at[row]], notes[row] = [getattr(one, name) for name in part], tuple(one.notes)
        parts.append(part.assign(notes=pd.Series(notes, at, object)) if with_notes else part)
    answers = pd.concat(parts).sort_index()
    if with_notes:
        labels = frame.reindex(columns=["backend", "cache"]).to_numpy(object, na_value=None)
        answers["notes"] += pd.Series([_label_notes(learned.op, *pair) for pair in labels])
    return {name: column.array for name, column in answers.items()}
