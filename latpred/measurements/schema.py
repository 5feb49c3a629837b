"""The measurement table: one schema for public rows, collected rows, imports and queries.

A table that has passed `check_queries` or `check_measurements` is called checked. It has
`op`, `gpu` and `dtype` as categories, and the shape fields of its ops with their defaults filled
in. Numbers and flags are floats, empty where an op lacks the field.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from latpred.core.backends import backend_name
from latpred.core.catalog import CPU, is_cpu, listed_gpus, resolve_gpu
from latpred.core.dtypes import resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError, LatpredError, QueryError, suggest
from latpred.ops import FIELDS, OPS, resolve_op
from latpred.ops.base import Field, Op
from latpred.ops.query import (
    CACHE_STATES,
    Query,
    check_cache,
    check_dtype,
    check_shape,
    check_value,
)

# Optional columns of a measurement. Empty means that the source did not say.
LABELS = (
    "backend",
    "model",  # the network that the shape came from
    "origin",  # the source, file or collector
    "kernel",  # the dispatch path or the kernels' names
    "timer",  # one of TIMERS
    "cache",  # one of CACHES
)
TIMERS = ("profiler", "ncu", "graph", "events", "host")
CACHES = ("cold", "warm", "rotating")  # rotating: `weight_copies` sets of weights take turns
EXTRAS = (
    "weight_copies",
    "held_out",  # true keeps the row out of training
    "status",  # "ok"; any other word ("quarantined", "failed") keeps the row from being used
    "reason",  # a sentence on why it is not ok
    "detail",  # a JSON object: samples, clocks, counters, versions
)

_MAX_NAMED_ROWS = 5
MAX_TIME_MS = 3.6e6

Mask = npt.NDArray[np.bool_]


def known_columns() -> tuple[str, ...]:
    """Every column that a measurement may have, in order. Each new op may add fields."""
    return ("op", "gpu", "dtype", *FIELDS, "gpu_time_ms", *LABELS, *EXTRAS)


class _BadRows:
    """The bad rows of a table, gathered so that one error can name them all."""

    def __init__(self, frame: pd.DataFrame, row_word: str) -> None:
        self.index = frame.index
        self.row_word = row_word
        self.bad = np.zeros(len(frame), bool)
        self.messages: dict[int, str] = {}

    def add(self, rows: npt.NDArray[np.intp], explain: Callable[[int], str]) -> None:
        rows = rows[~self.bad[rows]]
        self.bad[rows] = True
        self.messages |= {int(row): explain(int(row)) for row in rows[:_MAX_NAMED_ROWS]}

    def raise_any(self, error: type[LatpredError]) -> None:
        if count := int(self.bad.sum()):
            named = sorted(self.messages.items())[:_MAX_NAMED_ROWS]
            lines = [f"{self.row_word} {self.index[row]}: {text}" for row, text in named]
            if count > len(named):
                lines.append(f"and {count - len(named):,} more")
            raise error(f"{count:,} bad row{'s' * (count > 1)}. " + "\n".join(lines))


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _labels(
    frame: pd.DataFrame, name: str, convert: Callable[[Any], Any], bad_rows: _BadRows
) -> pd.Categorical:
    """A column as categories, with `convert` called once for each distinct value."""
    if name not in frame:
        return pd.Categorical.from_codes(np.full(len(frame), -1), pd.Index([], dtype=object))
    try:
        codes, values = pd.factorize(frame[name])
    except TypeError as error:
        raise QueryError(f"Column {name} must hold single values: {error}.") from error
    categories: dict[Any, int] = {}
    new_codes = np.full(len(values) + 1, -1)
    for code, value in enumerate(values):
        if _is_blank(value):
            continue
        try:
            new_codes[code] = categories.setdefault(convert(value), len(categories))
        except LatpredError as error:
            bad_rows.add(np.flatnonzero(codes == code), _always(str(error)))
    return pd.Categorical.from_codes(new_codes[codes], pd.Index(list(categories), dtype=object))


def _always(message: str) -> Callable[[int], str]:
    return lambda _: message


def _numbers(frame: pd.DataFrame, field: Field, bad_rows: _BadRows) -> npt.NDArray[np.float64]:
    """A numeric or flag column as floats, with NaN for an empty cell."""
    if field.name not in frame:
        return np.full(len(frame), np.nan)
    column = frame[field.name]
    if column.dtype.kind in ("iufb" if field.kind == "flag" else "iuf"):
        return np.array(column.to_numpy(float, na_value=np.nan))
    # Text and mixed columns are rare and short on distinct values. Ranges are checked later, by op.
    loose = field._replace(kind="flag" if field.kind == "flag" else "real", maximum=np.inf)

    def convert(value: Any) -> float:
        try:
            return float(check_value(loose, value))
        except QueryError:
            return float(check_value(field, value))

    return np.asarray(_labels(frame, field.name, convert, bad_rows), float)


def _out_of_bounds(field: Field, values: npt.NDArray[np.float64]) -> Mask:
    highest = 1 if field.kind == "flag" else field.maximum
    bad = ~((values >= (field.kind == "size")) & (values <= highest))
    return bad if field.kind == "real" else bad | (values != np.floor(values))


def _fill_shapes(op: Op, rows: Any, columns: dict[str, Any], bad_rows: _BadRows) -> None:
    """Fill in the defaults of one op's rows, and record those that break its rules."""
    shape: dict[str, Any] = {}
    bad = np.zeros(len(rows), bool)
    for field in op.fields:
        if not field.is_text:
            values = columns[field.name][rows]
            if not field.required:
                default = shape[field.same_as] if field.same_as else field.default
                values = np.where(np.isnan(values), default, values)
            shape[field.name] = values
            bad |= _out_of_bounds(field, values)
    with np.errstate(all="ignore"):
        for broken, _ in op.violations(SimpleNamespace(**shape)):
            bad |= broken

    def explain(row: int) -> str:
        cells = {name: float(columns[name][row]) for name in shape}
        given = {
            name: int(v) if v.is_integer() else v for name, v in cells.items() if not np.isnan(v)
        }
        words = {f.name: f.choices[0] for f in op.fields if f.choices}  # checked by their columns
        try:
            check_shape(op, given | words, "bf16")
        except QueryError as error:
            return str(error)
        raise AssertionError("the column checks and the single checks disagree")

    bad_rows.add(rows[bad], explain)
    for name, values in shape.items():
        columns[name][rows] = values


def _require_columns(frame: pd.DataFrame) -> None:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise QueryError(f"The table has two columns named {twice!r}. Keep one.")
    for name in ("op", "gpu"):
        if name not in frame:
            raise QueryError(f"The table has no {name!r} column. It needs op, gpu and the shape.")


def _refuse_misspelt(frame: pd.DataFrame, ops: list[Op]) -> None:
    """A column such as `kv_head` would otherwise leave its field silently at the default."""
    optional = [field.name for op in ops for field in op.fields if not field.required]
    absent = [name for name in (*optional, "dtype", "backend", "cache") if name not in frame]
    known = (*known_columns(), *(name for op in ops for name in op.field_names))
    for column in frame.columns:
        if column not in known and (near := _misspelt_name(str(column), absent)):
            raise QueryError(f"Unknown column {column!r}. Did you mean {near}? If not, rename it.")


# What configs and kernel libraries call the fields that have a default.
_OTHER_NAMES = {
    alias: name
    for name, aliases in {
        "kv_heads": "num_kv_heads n_kv_heads num_key_value_heads n_kv_head",
        "kv_len": "kv_length kv_seq_len seq_kv seqlen_k context_len",
        "window": "sliding_window window_size",
        "causal": "is_causal",
        "kv_dtype": "kv_cache_dtype",
        "dtype": "torch_dtype data_type",
        "tp": "tp_size",
        "ep": "ep_size",
    }.items()
    for alias in aliases.split()
}


def _misspelt_name(column: str, names: list[str]) -> str | None:
    """The one of `names` that `column` is a misspelling of, if any."""
    import difflib

    lower = column.strip().lower()
    if _OTHER_NAMES.get(lower) in names:
        return _OTHER_NAMES[lower]
    near = difflib.get_close_matches(lower, names, n=1, cutoff=0.85)
    swapped = [name for name in names if len(name) > 3 and sorted(name) == sorted(lower)]
    return next(iter(near + swapped), None)


def _devices(frame: pd.DataFrame, bad_rows: _BadRows) -> tuple[pd.Categorical, pd.Categorical]:
    """Each row's spec (or "cpu"), and its dtype with the device's default filled in."""
    devices = _labels(frame, "gpu", lambda gpu: CPU if is_cpu(gpu) else resolve_gpu(gpu), bad_rows)
    bad_rows.add(np.flatnonzero(devices.codes < 0), _always("gpu is empty. Name a GPU."))
    stated = _labels(frame, "dtype", resolve_dtype, bad_rows)
    # One number for each pair of a GPU and a dtype, so that each pair is checked only once.
    width = len(stated.categories) + 1
    pairs = pd.DataFrame({"pair": devices.codes.astype(int) * width + stated.codes + 1})

    def dtype_of(pair: int) -> str:
        device, code = divmod(pair, width)
        spec = devices.categories[device] if device >= 0 else None
        dtype = stated.categories[code - 1] if code else None
        return check_dtype(spec if isinstance(spec, GpuSpec) else None, dtype)

    return devices, _labels(pairs, "pair", dtype_of, bad_rows)


def _field_column(
    frame: pd.DataFrame,
    by_op: dict[int, Field],
    op_codes: Any,
    dtypes: pd.Categorical,
    bad_rows: _BadRows,
) -> Any:
    """One field, empty for the ops that lack it. Text gets its defaults here, and numbers later."""
    field = next(iter(by_op.values()))
    uses = np.isin(op_codes, list(by_op))
    # In the rows of other ops, a column of that name is the user's own.
    cells = frame.loc[:, frame.columns == field.name]
    cells = cells if uses.all() else cells.where(np.broadcast_to(uses[:, None], cells.shape))
    if not field.is_text:
        return _numbers(cells, field, bad_rows)
    stated = _labels(cells, field.name, lambda value: check_value(field, value), bad_rows)
    names = pd.Index(
        field.choices or sorted({*stated.categories, *dtypes.categories}), dtype=object
    )
    codes = np.array(dtypes.set_categories(names).codes)
    for code, own in by_op.items():
        if own.choices and own.required:
            empty = np.flatnonzero((op_codes == code) & stated.isna())
            bad_rows.add(empty, _always(f"{own.name} is empty. {suggest('', own.choices)}"))
        elif own.choices:
            codes[op_codes == code] = own.choices.index(str(own.default))
    codes = np.where(stated.isna(), codes, stated.set_categories(names).codes)
    return pd.Categorical.from_codes(np.where(uses, codes, -1), names)


def _check_shapes(
    frame: pd.DataFrame, bad_rows: _BadRows, own_op: Op | None = None
) -> tuple[dict[str, Any], pd.Categorical]:
    _require_columns(frame)
    ops = _labels(frame, "op", lambda name: (own_op or resolve_op(name)).name, bad_rows)
    bad_rows.add(np.flatnonzero(ops.codes < 0), _always("op is empty. Name an op."))
    devices, dtypes = _devices(frame, bad_rows)
    ids = [getattr(device, "id", device) for device in devices.categories]
    gpus = _labels(pd.DataFrame({"at": devices.codes}), "at", [*ids, ""].__getitem__, bad_rows)
    columns: dict[str, Any] = {"op": ops, "gpu": gpus, "dtype": dtypes}

    present = [own_op or OPS[name] for name in ops.categories]
    _refuse_misspelt(frame, present)
    for name in own_op.field_names if own_op else FIELDS:
        own = {
            i: field for i, op in enumerate(present) for field in op.fields if field.name == name
        }
        if own:
            columns[name] = _field_column(frame, own, ops.codes, dtypes, bad_rows)
    for code, op in enumerate(present):
        _fill_shapes(op, np.flatnonzero(ops.codes == code), columns, bad_rows)
    if "backend" not in columns:  # which a learned op may have as a field
        columns["backend"] = _labels(frame, "backend", backend_name, bad_rows)
    return columns, devices


def _asked_cache(word: Any) -> str:
    """Rotating weights stand in for cold ones, so that measurements can be asked as they are."""
    return "cold" if str(word).strip().lower() == "rotating" else check_cache(word)


def check_queries(
    frame: pd.DataFrame, row_word: str = "row", own_op: Op | None = None
) -> pd.DataFrame:
    """A table of queries, checked. Its `device` column holds each row's GpuSpec, or "cpu".

    `own_op` is the op of every row, where that is a learned one.
    """
    if not isinstance(frame, pd.DataFrame):
        raise QueryError(f"Expected a pandas DataFrame, not {type(frame).__name__}.")
    bad_rows = _BadRows(frame, row_word)
    columns, devices = _check_shapes(frame, bad_rows, own_op)
    cache = _labels(frame, "cache", _asked_cache, bad_rows)
    copies = _labels(frame[["op"]], "weight_copies", float, bad_rows)
    if "weight_copies" in frame:
        stated = pd.DataFrame({"copies": _numbers(frame, Field("weight_copies"), bad_rows)})
        # As in training, a stated cold or warm cache outranks a count of copies.
        said = _labels(frame, "cache", lambda word: str(word).strip().lower(), bad_rows)
        stated.loc[said.isin(CACHE_STATES), "copies"] = np.nan
        copies = _labels(
            stated, "copies", lambda n: check_value(Field("weight_copies"), n), bad_rows
        )
    bad_rows.raise_any(QueryError)
    added = {"cache": cache, "weight_copies": copies, "device": devices}
    return pd.DataFrame(columns | added, frame.index, copy=False)


def _one_of(name: str, choices: tuple[str, ...]) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise DataError(f"Unknown {name} {value!r}. {suggest(value, choices)}")
        return word

    return convert


def _refuse_prediction(source: Any) -> str:
    if str(source).strip().lower() == "model":
        raise DataError("source is 'model': it is a prediction, and cannot pass as a measurement.")
    return str(source)


def check_measurements(frame: pd.DataFrame, row_word: str = "row") -> pd.DataFrame:
    """A table of timings, checked. Errors name rows by their index. Other columns are left out."""
    bad_rows = _BadRows(frame, row_word)
    columns, devices = _check_shapes(frame, bad_rows)
    if "gpu_time_ms" not in frame:
        raise DataError("The table has no gpu_time_ms column, so it holds no measurements.")
    for spec in devices.categories:
        if isinstance(spec, GpuSpec) and listed_gpus().get(spec.id, spec) != spec:
            raise DataError(f"The spec differs from the listed {spec.id}. Give it its own id.")
    source = _labels(frame, "source", _refuse_prediction, bad_rows)
    if {"low_ms", "high_ms"} <= set(frame):
        sourceless = frame["low_ms"].notna().to_numpy() & source.isna()
        cause = "it has low_ms and high_ms and no source, so its times are predictions."
        bad_rows.add(np.flatnonzero(sourceless), _always(cause))
    columns["timer"] = _labels(frame, "timer", _one_of("timer", TIMERS), bad_rows)
    columns["cache"] = _labels(frame, "cache", _one_of("cache", CACHES), bad_rows)
    for name in ("model", "origin", "kernel", "reason", "detail"):
        columns[name] = _labels(frame, name, str, bad_rows)
    status = _labels(frame, "status", lambda word: str(word).strip().lower(), bad_rows)
    columns["status"] = status.set_categories(sorted({*status.categories, "ok"})).fillna("ok")
    held_out = _numbers(frame, Field("held_out", "flag"), bad_rows)
    odd = ~np.isnan(held_out) & ~np.isin(held_out, (0, 1))
    bad_rows.add(
        np.flatnonzero(odd), lambda row: f"held_out={held_out[row]:g} must be true or false."
    )
    columns["held_out"] = held_out == 1
    columns["weight_copies"] = copies = _numbers(frame, Field("weight_copies"), bad_rows)
    bad_rows.add(np.flatnonzero(copies < 1), _always("weight_copies must be at least 1."))
    times = _numbers(frame, Field("gpu_time_ms", "real", maximum=MAX_TIME_MS), bad_rows)
    bad_rows.add(
        np.flatnonzero(~((times > 0) & (times <= MAX_TIME_MS)) & (columns["status"] == "ok")),
        lambda row: f"gpu_time_ms={times[row]} must be above 0 and at most an hour.",
    )
    bad_rows.raise_any(DataError)
    columns["gpu_time_ms"] = times
    return pd.DataFrame(
        {c: columns[c] for c in known_columns() if c in columns}, frame.index, copy=False
    )


def concat(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Checked tables as one, with their categories united so that millions of rows stay small."""
    frames = [frame for frame in frames if len(frame)]
    if not frames:
        return check_measurements(pd.DataFrame(columns=["op", "gpu", "gpu_time_ms"]))
    names = dict.fromkeys(name for frame in frames for name in frame)
    columns: dict[str, Any] = {}
    for name in [
        *(c for c in known_columns() if c in names),
        *(c for c in names if c not in known_columns()),
    ]:
        parts = [f[name] if name in f else pd.Series(np.nan, f.index) for f in frames]
        if any(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
            parts = [pd.Categorical(part) for part in parts]
            kinds = pd.Index(list(dict.fromkeys(c for p in parts for c in p.categories)), object)
            codes = [np.append(kinds.get_indexer(p.categories), -1)[p.codes] for p in parts]
            columns[name] = pd.Categorical.from_codes(np.concatenate(codes), kinds)
        else:
            columns[name] = pd.concat(parts, ignore_index=True)
    return pd.DataFrame(columns, copy=False)


def with_cells(rows: pd.DataFrame, name: str, cells: Mapping[Any, str]) -> pd.DataFrame:
    """Checked rows with some cells of a column of text replaced, by their index."""
    if not cells:
        return rows
    column = rows[name].astype(object)
    column.loc[list(cells)] = list(cells.values())
    return rows.assign(**{name: column.astype("category")})


def quarantine(rows: pd.DataFrame, reasons: Mapping[Any, str]) -> pd.DataFrame:
    """Checked rows with those of these indices set aside, each with its sentence."""
    explained = with_cells(rows, "reason", reasons)
    return with_cells(explained, "status", dict.fromkeys(reasons, "quarantined"))


def row_query(row: Mapping[str, Any]) -> Query:
    """The query that one row of a checked table asks or answers."""
    values = tuple(check_value(field, row[field.name]) for field in OPS[row["op"]].fields)
    backend = row["backend"] if isinstance(row["backend"], str) else None
    cache = "warm" if row["cache"] == "warm" else "cold"
    return Query(row["op"], row["gpu"], row["dtype"], values, backend, cache)


def row_queries(frame: pd.DataFrame) -> Iterator[Query]:
    return map(row_query, frame.to_dict("records"))


def plain(frame: pd.DataFrame) -> pd.DataFrame:
    """A checked table as people expect to see it: integers, booleans and text, with empty cells."""
    out = {}
    for name in frame:
        kind = FIELDS[name].kind if name in FIELDS else "size" if name == "weight_copies" else None
        if isinstance(frame[name].dtype, pd.CategoricalDtype):
            out[name] = frame[name].astype("string")
        elif kind in ("size", "count", "flag"):
            out[name] = frame[name].astype("boolean" if kind == "flag" else "Int64")
        else:
            out[name] = frame[name]
    return pd.DataFrame(out, frame.index)
