"""The configurations and the shape that a caller gives, as checked columns of an op's fields."""

from __future__ import annotations

import difflib
import functools
import itertools
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from latpred.core.text import name_key
from latpred.errors import QueryError, suggest
from latpred.ops import triton_matmul
from latpred.ops.base import Field, Op
from latpred.ops.query import check_value, default_number
from latpred.predicting.model.forest import Array

MAX_CONFIGS = 1_000_000

Columns = dict[Any, list[Any]]  # a cell for each configuration; None where it says nothing


def records_of(configs: Iterable[Any]) -> list[Mapping[Any, Any]]:
    """From dicts or `triton.Config`s."""
    records = []
    for at, config in enumerate(itertools.islice(configs, MAX_CONFIGS + 1)):
        record = config.all_kwargs() if hasattr(config, "all_kwargs") else config
        if not isinstance(record, Mapping):
            kind = type(config).__name__
            raise QueryError(f"Configuration {at} must be a dict or a triton.Config, not {kind}.")
        records.append(record)
    return records


def columns_of(records: list[Mapping[Any, Any]]) -> Columns:
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return {name: [record.get(name) for record in records] for name in names}


def as_array(cells: list[Any]) -> Any:
    """Plain numbers keep their type. Anything else stays as it was given."""
    kinds = set(map(type, cells))
    is_plain = kinds in ({int}, {float}, {int, float}, {bool})
    return np.array(cells) if is_plain else np.fromiter(cells, object, len(cells))


@functools.lru_cache(maxsize=1024)
def field_of(op: Op, name: object) -> str | None:
    """The op's field that a kernel means by a name, such as BLOCK_M by BLOCK_SIZE_M."""
    if name in op.field_names:
        return str(name)

    def meaning(text: object) -> str:
        return triton_matmul.SPELLINGS.get(key := name_key(text), key)

    meant = meaning(name)
    alike = [field for field in op.field_names if meaning(field) == meant]
    return alike[0] if len(alike) == 1 else None


def by_field(op: Op, named: Mapping[Any, Any]) -> dict[str, Any]:
    """Those entries that are fields of the op, under its names for them."""
    found: dict[str, Any] = {}
    for name in named:
        if (field := field_of(op, name)) is None:
            continue
        if field in found and field not in named:
            raise QueryError(f"{found[field]} and {name} both mean {field}. Keep one.")
        found[field] = field if field in named else name
    return {field: named[name] for field, name in found.items()}


@functools.lru_cache(maxsize=1024)
def _misspelt(name: object, absent: tuple[str, ...]) -> str | None:
    """A name such as num_stage would otherwise leave its field silently at the default."""
    return next(iter(difflib.get_close_matches(str(name), absent, n=1, cutoff=0.9)), None)


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell)


def _column(op: Op, field: Field, cells: list[Any], otherwise: Any) -> Array:
    """Each distinct cell is checked once. `otherwise` is for the empty ones, and may be None."""
    numbers = {}
    try:
        distinct = dict.fromkeys(cells)
    except TypeError as error:
        raise QueryError(f"{field.name} must be a single value in each configuration.") from error
    for cell in distinct:
        try:
            numbers[cell] = np.nan if _is_empty(cell) else field.number(check_value(field, cell))
        except QueryError as error:
            raise QueryError(f"Configuration {cells.index(cell)}: {error}") from error
    column = np.array([numbers[cell] for cell in cells])
    if not (empty := np.isnan(column)).any():
        return column
    if otherwise is None:
        raise QueryError(
            f"Configuration {empty.argmax()} has no {field.name}, which {op.name} needs."
        )
    return np.where(empty, otherwise, column)


def checked_shape(
    op: Op, columns: Columns, shape: Mapping[str, Any], dtype: str
) -> SimpleNamespace:
    """A number for each field that `shape` gives, and a column for each that `columns` does."""
    for name in shape:
        if field_of(op, name) is None:
            raise QueryError(f"{op.name} has no field {name!r}. {suggest(name, op.field_names)}")
    varying, fixed = by_field(op, columns), by_field(op, shape)
    absent = tuple(name for name in op.field_names if name not in varying and name not in fixed)
    for name in columns:
        if field_of(op, name) is None and (near := _misspelt(name, absent)):
            raise QueryError(f"Unknown parameter {name!r}. Did you mean {near}? If not, rename it.")
    s: dict[str, Any] = {}
    for field in op.fields:
        name = field.name
        value: Any
        if fixed.get(name) is not None:
            value = field.number(check_value(field, fixed[name]))
        else:
            value = None if field.required else default_number(field, SimpleNamespace(**s), dtype)
        if name in varying:
            s[name] = _column(op, field, varying[name], value)
            if fixed.get(name) is not None and np.any(s[name] != value):
                raise QueryError(
                    f"{name}={fixed[name]} differs from the configurations' {name}. Drop either."
                )
        elif value is None:
            needed = ", ".join(other.name for other in op.fields if other.required)
            raise QueryError(
                f"{op.name} needs {name}. The shape or the configurations must give: {needed}."
            )
        else:
            s[name] = value
    checked = SimpleNamespace(**s)
    for broken, message in op.violations(checked):
        if np.any(broken):
            at = int(np.argmax(broken))
            first = {name: float(np.ravel(x)[at if np.ndim(x) else 0]) for name, x in s.items()}
            shown = {name: int(x) if x.is_integer() else x for name, x in first.items()}
            raise QueryError(message.format(**shown))
    return checked
