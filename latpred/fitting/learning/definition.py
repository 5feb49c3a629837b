"""Decide which of a table's columns are the op's fields, and check its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.core.text import name_key
from latpred.errors import DataError, QueryError, suggest
from latpred.fitting.learning import work
from latpred.fitting.learning.timings import UNIT, VALUE, WHERE, Timings
from latpred.fitting.learning.work import WorkFormula
from latpred.measurements import columns, features, schema
from latpred.measurements.readers.kernel_benchmarks.perf_tables import BYTES_PER_MS, FLOPS_PER_MS
from latpred.measurements.readers.launches.launch import MS_PER_UNIT
from latpred.ops import OPS, find_op, triton_matmul
from latpred.ops.base import Field, Op
from latpred.ops.query import as_word, check_value
from latpred.predicting.learned.own_op import OwnOp
from latpred.predicting.learned.storage import Rows

_MOST_FIELDS, _MOST_WORDS = 40, 256
_LARGEST = 2.0**53  # whole number that a float holds
_NO_WORD = "none"
_DISAGREEING = 1.25  # the slowest over the fastest, among timings of one query
_LONGEST_MS = 3.6e6  # tuners write a huge time for a failure
# The arguments of `predict` and `rank`, and what they and the formulas add.
_RESERVED = (
    *("op", "gpu", "dtype", "cache", "on_miss", "tolerance", "configs", "self", "device"),
    *("gpu_time_ms", "low_ms", "high_ms", "source", "support", "in_range", "notes", "fits"),
    *("flops", "bytes", "element_bytes", "floor_share", "weight_copies"),
)
_READ_LABELS = ("op", "gpu", "dtype", "cache", "status", "held_out", "source", VALUE, UNIT, WHERE)


class Request(NamedTuple):
    """The arguments of `learn` that say what the op is."""

    name: str
    like: Op | None
    sizes: Sequence[str]
    config: Sequence[str]
    formulas: Mapping[str, WorkFormula | None]
    gpu: object
    dtype: object


class Defined(NamedTuple):
    op: OwnOp
    rows: Rows
    specs: dict[str, GpuSpec]  # by id; none for a cpu
    notes: list[str]


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names))


def _count(rows: Any) -> str:
    return f"{(count := int(np.sum(rows))):,} row{'s' * (count != 1)}"


def _words(cells: pd.DataFrame, name: str) -> pd.Series:
    """A column in lower case, with "" for an empty cell or an absent column."""
    column = cells[name].astype(object) if name in cells else pd.Series(None, cells.index, object)
    return column.map(as_word).astype(object).where(column.notna(), "")


def _own_rows(cells: pd.DataFrame, like: Op | None, notes: list[str]) -> pd.DataFrame:
    """Without the rows of other ops, and those that are marked as held out."""
    sources = _words(cells, "source")
    has_ends = cells.reindex(columns=["low_ms", "high_ms"]).notna().all(axis=1)
    if (predicted := (sources == "model") | (has_ends & (sources == ""))).any():
        where = cells[WHERE][predicted].iloc[0]
        raise DataError(f"{where}: it is a prediction, and cannot pass as a measurement.")
    ops = _words(cells, "op")
    if len(named := sorted(set(ops) - {""})) > 1:
        own = ops.isin([name for name in named if like and find_op(name) is like] + [""])
        if not (own & (ops != "")).any():
            raise DataError(f"The table has several ops: {_listed(named[:10])}. Keep one's rows.")
        notes.append(f"{_count(~own)} of other ops were left out.")
        cells = cells[own]
    if (held := _words(cells, "held_out").isin(["true", "yes", "1"])).any():
        notes.append(f"{_count(held)} marked held_out were left out.")
    cells = cells[~held]
    if not (is_timed := cells[VALUE].notna()).any():
        raise DataError(f"None of the table's {len(is_timed):,} rows has a time to learn from.")
    # A table of several ops has empty columns for the others' fields.
    return cells.dropna(axis=1, how="all")


def _config_names(request: Request, found: Timings, sizes: Sequence[str]) -> Iterator[str]:
    """Those that the caller names, and those that are plainly a configuration."""
    cells = found.cells
    for name in request.config:
        if name not in cells:
            others = (column for column in cells if column not in (VALUE, UNIT, WHERE))
            raise DataError(f"The table has no values of {name}. {suggest(name, others)}")
        yield name
    tuning = [] if request.config else columns.tuning(cells)
    plain = dict.fromkeys([*found.config, *tuning, "backend"])
    added = [name for name in plain if name in cells and name not in (*sizes, *request.config)]
    if varying := [name for name in added if cells[name].astype(str).nunique() > 1]:
        found.notes.append(f"{_listed(varying)}: taken as part of the configuration.")
    yield from added


def _field(cells: pd.DataFrame, name: str, is_size: bool) -> tuple[Field, dict[str, Any]]:
    """The kind of field that a column's values make, and for words, how each was written."""
    column, words = cells[name].astype(object), _words(cells, name)
    is_blank = words == ""
    numbers = pd.to_numeric(words, errors="coerce").astype(float)
    is_number = numbers.between(0, _LARGEST)
    field = Field(name, maximum=_LARGEST)
    spellings: dict[str, Any] = {}
    if words[~is_blank].isin(["true", "false"]).all():
        field = field._replace(kind="flag", default=False if is_blank.any() else None)
    elif is_size and not is_number.all():
        cell, where = column[~is_number].iloc[0], cells[WHERE][~is_number].iloc[0]
        shown = "empty" if pd.isna(cell) else repr(cell)[:60]
        hint = "" if is_number.any() else " A column of words belongs in config."
        raise DataError(f"{where}: {name} is {shown}, and a size is a number from 0 up.{hint}")
    elif (is_number | is_blank).all():
        if (numbers % 1 > 0).any():
            field = field._replace(kind="real")
        elif not (numbers >= 1).all():
            field = field._replace(kind="count")
        field = field._replace(default=0 if is_blank.any() else None)
    else:
        for word, cell in zip(words.replace("", _NO_WORD), column, strict=True):
            spellings.setdefault(word, _as_data(cell))
        if len(spellings) > _MOST_WORDS:
            raise DataError(
                f"{name} has {len(spellings):,} different words, and the limit is {_MOST_WORDS}. "
                "Give each of its parameters a column."
            )
        usual = words.mode()[0] if name == "backend" else None
        default = _NO_WORD if is_blank.any() else usual
        field = field._replace(kind="choice", choices=tuple(sorted(spellings)), default=default)
    return field, spellings


def _as_data(cell: Any) -> Any:
    """A cell as JSON can hold it."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, float):
        return None if np.isnan(cell) else int(cell) if cell.is_integer() else cell
    return (
        cell
        if isinstance(cell, int | str)
        else None
        if cell is None or cell is pd.NA
        else str(cell)
    )


def _tile_columns(like: Op | None, config: Sequence[Field]) -> dict[str, str]:
    """Empty unless the configuration is that of Triton's usual matmul."""
    whole = (field.name for field in config if field.kind == "size")
    found = {triton_matmul.SPELLINGS.get(name_key(name), ""): name for name in whole}
    needed = {field.name for field in triton_matmul.CONFIG_FIELDS if field.required}
    if not (like and triton_matmul.of(like) and needed <= found.keys()):
        return {}
    return {ours: theirs for ours, theirs in found.items() if ours}


def _cache(cells: pd.DataFrame) -> str:
    states = set(_words(cells, "cache").replace("rotating", "cold")) - {""}
    if states - {"cold", "warm"} or len(states) > 1:
        raise DataError(
            f"The column cache has {_listed(sorted(states))}. It must be cold or warm throughout: "
            "learn each as an op of its own."
        )
    return states.pop() if states else "cold"


def _op(request: Request, found: Timings) -> OwnOp:
    cells, like = found.cells, request.like
    sizes = list(like.field_names if like else request.sizes)
    sizes += [name for name in request.sizes if name not in sizes]
    config = list(_config_names(request, found, sizes))
    if empty := [name for name in request.sizes if name not in cells]:
        raise DataError(f"The column {empty[0]} is empty.")
    for name in (*sizes, *config):
        if name in _RESERVED or [*sizes, *config].count(name) > 1:
            why = (
                "latpred uses that name: rename the column" if name in _RESERVED else "it is a size"
            )
            raise QueryError(f"{name} cannot be a field, or be named twice: {why}.")
    if len(sizes) + len(config) > _MOST_FIELDS:
        raise QueryError(f"An op may have {_MOST_FIELDS} sizes and configuration columns in all.")
    borrowed = list(like.fields) if like else []
    own = {name: _field(cells, name, name in sizes) for name in [*sizes, *config][len(borrowed) :]}
    fields = (*borrowed, *(field for field, _ in own.values()))
    if tile_columns := _tile_columns(like, fields[len(sizes) :]):
        # tl.dot takes both operands as they are.
        fields = tuple(
            f._replace(default=False) if f.name == "quantize_input" else f for f in fields
        )
    return OwnOp(
        name=request.name,
        fields=fields,
        config=tuple(config),
        like=like.name if like else None,
        work_graph=work.trace(fields, request.sizes or sizes, like, request.formulas),
        dtype=None,
        cache=_cache(cells),
        spellings={name: spellings for name, (_, spellings) in own.items() if spellings},
        given=tuple(name for name in (*sizes, *config) if name in cells),
        tile_columns=tile_columns,
    )


def _labelled(cells: pd.DataFrame, request: Request, notes: list[str]) -> pd.DataFrame:
    """The caller's GPU fills the empty cells. The caller's dtype is that of every row."""
    gpus = cells["gpu"].astype(object) if "gpu" in cells else pd.Series(None, cells.index, object)
    if gpus.isna().any() and request.gpu is None:
        raise DataError(f"{cells[WHERE][gpus.isna()].iloc[0]} names no GPU. Pass gpu= (--gpu).")
    if request.gpu is not None and gpus.notna().any():
        notes.append(f"The table names the GPU of {_count(gpus.notna())}, which keep theirs.")
    labels = {"op": request.name, "gpu": gpus.where(gpus.notna(), request.gpu)}
    if request.dtype is not None:
        if len(stated := set(_words(cells, "dtype")) - {""}) > 1:
            raise DataError(
                f"The table has the dtypes {_listed(sorted(stated))}. Leave out dtype=."
            )
        labels["dtype"] = [request.dtype] * len(cells)
    return cells.assign(**labels)


def _times_ms(op: OwnOp, cells: pd.DataFrame, checked: pd.DataFrame, notes: list[str]) -> Any:
    """NaN for a row that failed."""
    is_text = cells[VALUE].map(lambda cell: isinstance(cell, str)).to_numpy(bool)
    if len(typos := cells[is_text & _words(cells, VALUE).str.match(r"[\d.,]").to_numpy(bool)]):
        where, cell = typos[WHERE].iloc[0], typos[VALUE].iloc[0]
        raise DataError(f"{where}: its time is {cell[:60]!r}, which is not a number.")
    values = pd.to_numeric(cells[VALUE].mask(is_text), errors="coerce").to_numpy(
        float, na_value=np.nan
    )
    values = np.where(np.isfinite(values) & (values > 0), values, np.nan)
    done = op.work(
        np, features.shape_columns(op, checked), features.element_bytes(checked["dtype"])
    )
    times_ms = values.copy()
    for unit, at in cells.groupby(UNIT).indices.items():
        if unit in MS_PER_UNIT:
            times_ms[at] *= MS_PER_UNIT[unit]
            continue
        name, per_ms = ("flops", FLOPS_PER_MS) if unit in FLOPS_PER_MS else ("bytes", BYTES_PER_MS)
        if name not in op.work_graph.outputs:
            raise DataError(
                f"A rate in {unit} gives no time without its work. Pass {name}= or like=."
            )
        amounts = np.broadcast_to(getattr(done, name), len(cells))
        times_ms[at] = amounts[at] / (values[at] * per_ms[unit])
        notes.append(
            f"Rates in {unit} became times by the op's {name}, which must be the benchmark's."
        )
    if not all(np.isfinite(amount).all() for amount in done):
        raise QueryError("flops and bytes must be finite for every row.")
    ran = (times_ms <= _LONGEST_MS) & _words(cells, "status").isin(["", "ok"]).to_numpy()
    if not ran.all():
        notes.append(
            f"{_count(~ran)} failed: they have no time, or a status that is not ok. They are not "
            "fitted to, and `rank` puts their configurations last."
        )
    return np.where(ran, times_ms, np.nan)


def _check_repeats(cells: pd.DataFrame, rows: Rows, unread: list[str], notes: list[str]) -> None:
    """Rows of one query that disagree are of different kernels, if a column tells them apart."""
    query = pd.Series(pd.factorize(pd.Series(rows.keys()))[0])
    times_ms = pd.Series(rows.time_ms).groupby(query)
    repeated = times_ms.transform("count") > 1
    disagree = times_ms.transform("max") > _DISAGREEING * times_ms.transform("min")
    if disagree.sum() <= 0.1 * repeated.sum():
        return
    for name in unread:
        words = _words(cells, name).reset_index(drop=True)
        varies = words[disagree].groupby(query).transform("nunique") > 1
        if varies.mean() > 0.5 and (columns.is_tuning(name) or not columns.is_bookkeeping(name)):
            raise DataError(
                f"Rows of one shape and configuration differ in {name} and in time. Add {name} to "
                "config (--config), or delete the column if they are repeats."
            )
    notes.append(f"{_count(disagree)} are repeats that disagree by over a quarter.")


def _with_constant_defaults(op: OwnOp, checked: pd.DataFrame) -> tuple[Field, ...]:
    """No query has to repeat a value that every row has, unless it is a size of a known op."""
    borrowed = OPS[op.like].field_names if op.like else ()
    return tuple(
        field._replace(default=check_value(field, checked[field.name].iloc[0]))
        if checked[field.name].nunique() == 1
        and not (field.same_as or (field.required and field.name in borrowed))
        else field
        for field in op.fields
    )


def _constant_notes(op: OwnOp, rows: Rows) -> Iterator[str]:
    timed = rows.shapes[~np.isnan(rows.time_ms)]
    fixed = [f.name for f, column in zip(op.fields, timed.T, strict=True) if len(set(column)) == 1]
    if names := [name for name in fixed if name in op.given and name != "backend"]:
        guessed = not (op.like or op.work_graph.outputs) and set(names) & set(op.sizes)
        yield (
            f"{_listed(names)}: constant in the table, so any other value is out of range"
            + (", and the time is taken to grow in proportion to such a size." if guessed else ".")
        )


def define(request: Request, found: Timings) -> Defined:
    notes = found.notes
    cells = _own_rows(found.cells, request.like, notes)
    op = _op(request, found._replace(cells=cells))
    cells = _labelled(cells, request, notes)
    read = cells[cells.columns.intersection(["op", "gpu", "dtype", *op.field_names])]
    try:
        checked = schema.check_queries(read.set_axis(cells[WHERE]), "At", op)
    except QueryError as error:
        raise DataError(str(error)) from error
    specs = {x.id: x for x in checked["device"].cat.categories if isinstance(x, GpuSpec)}
    if specs and (checked["gpu"] == CPU).any():
        raise DataError(
            "The table has both a cpu's rows and a GPU's. Learn each under its own name."
        )
    if len(specs) < len(set(checked["device"]) - {CPU}):
        raise DataError("Two GPUs in the table have one id. Give each its own.")
    op.fields = _with_constant_defaults(op, checked)
    if "dtype" in cells:
        op.dtype = checked["dtype"].mode()[0]
    elif specs:
        notes.append(
            f"The table states no dtype, so its rows count as {_listed(set(checked['dtype']))}."
        )

    shapes = np.column_stack(list(vars(features.shape_columns(op, checked)).values()))
    gpus, dtypes = (np.array(checked[name].tolist(), str) for name in ("gpu", "dtype"))
    times_ms = _times_ms(op, cells, checked, notes)
    rows = Rows(gpus, dtypes, shapes, times_ms, np.ones(len(cells), bool))
    unread = [name for name in cells if name not in (*_READ_LABELS, *op.field_names)]
    _check_repeats(cells, rows, unread, notes)
    notes += _constant_notes(op, rows)
    if unread:
        notes.append(f"These columns were not used: {_listed(unread)}.")
    return Defined(op, rows, specs, notes)
