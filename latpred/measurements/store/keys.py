"""A 64-bit number that stands for a query, the same from a `Query` and from a row of a table.

It is the sum of a hash of each name with its value, and leaves out fields at their defaults. So
neither the order of an op's fields nor a new field changes the key of a stored row. Each such hash
is called a term. A row's identity is the same sum, with terms for its time and its conditions too.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from latpred.ops import OPS
from latpred.ops.base import Field, Op
from latpred.ops.query import Query, ShapeValue

if TYPE_CHECKING:
    import pandas as pd

Keys = npt.NDArray[np.int64]  # signed, as SQLite's integers are

_MASK = 2**64 - 1
_MOST_TERMS = 1 << 14  # that are remembered for one field
_DOUBLE = struct.Struct("<d")
# Besides the query, what makes two rows the same measurement. Their file does not.
_CONDITIONS = ("gpu", "backend", "timer", "cache", "model", "kernel", "status")
_FIGURES = ("weight_copies", "held_out")


@functools.lru_cache(maxsize=4096)
def _text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])


def _splitmix64(bits: Any) -> Any:
    """The finaliser of SplitMix64, on an integer or on an array of unsigned ones."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


def _term(name: str, value: Any) -> int:
    if isinstance(value, str):
        return _text_hash(f"{name}={value}")
    # Adding zero turns -0.0 into 0.0.
    bits = int.from_bytes(_DOUBLE.pack(value + 0.0), "little")
    return int(_splitmix64(bits ^ _text_hash(name)))


class _CachedTerms(dict[ShapeValue, int]):
    """A field's term for each of its values. Different shapes share most of their sizes."""

    def __init__(self, name: str, default: object) -> None:
        self._name, self._default = name, default

    def __missing__(self, value: ShapeValue) -> int:
        if len(self) >= _MOST_TERMS:
            self.clear()
        term = self[value] = 0 if value == self._default else _term(self._name, value)
        return term


@functools.lru_cache(maxsize=256)
def function_of(op: Op, gpu: str, dtype: str) -> Callable[[Sequence[ShapeValue]], int]:
    """A function that gives the key of a shape's values, for one op, GPU and dtype."""
    start = _term("op", op.name) + _term("gpu", gpu) + _term("dtype", dtype)
    names = op.field_names
    terms = [_CachedTerms(f.name, dtype if f.same_as == "dtype" else f.default) for f in op.fields]
    # The positions of each field whose default is another's value, and of that other.
    pairs = [(at, names.index(f.same_as)) for at, f in enumerate(op.fields) if f.same_as in names]

    def key_of(values: Sequence[ShapeValue]) -> int:
        total: int = sum(map(operator.getitem, terms, values), start)
        for at, other in pairs:
            if values[at] == values[other]:
                total -= terms[at][values[at]]
        return (total + 2**63 & _MASK) - 2**63  # wrapped to a signed 64-bit integer

    return key_of


def of_query(query: Query) -> int:
    """The key of its op, GPU, dtype and shape."""
    return function_of(OPS[query.op], query.gpu, query.dtype)(query.values)


def _text_terms(name: str, column: pd.Series) -> npt.NDArray[np.uint64]:
    """An empty cell counts for nothing."""
    labels = column.astype("category").array
    terms = np.array([*(_term(name, str(text)) for text in labels.categories), 0], np.uint64)
    result: npt.NDArray[np.uint64] = terms[labels.codes]
    return result


def _number_terms(name: str, numbers: Any) -> npt.NDArray[np.uint64]:
    numbers = np.asarray(numbers, np.float64) + 0.0
    terms = _splitmix64(numbers.view(np.uint64) ^ np.uint64(_text_hash(name)))
    return np.where(np.isnan(numbers), np.uint64(0), terms)


def _field_terms(field: Field, rows: pd.DataFrame, at: Any) -> npt.NDArray[np.uint64]:
    column = rows[field.name].iloc[at]
    terms = (_text_terms if field.is_text else _number_terms)(field.name, column)
    default = rows[field.same_as].iloc[at].to_numpy() if field.same_as else field.default
    return terms if field.required else np.where(column.to_numpy() == default, np.uint64(0), terms)


def _sums(rows: pd.DataFrame, labels: Iterable[str]) -> npt.NDArray[np.uint64]:
    """The sum of the terms of each row's op, dtype, shape and `labels`."""
    sums = np.zeros(len(rows), np.uint64)
    for name in ("op", "dtype", *labels):
        sums += _text_terms(name, rows[name])
    for op, at in rows.groupby("op", observed=True).indices.items():
        for field in OPS[op].fields:
            sums[at] += _field_terms(field, rows, at)
    return sums


def of_rows(rows: pd.DataFrame) -> Keys:
    """`of_query` for each row of a checked table of queries or measurements."""
    return _sums(rows, ["gpu"]).view(np.int64)


def identities(rows: pd.DataFrame, without: Iterable[str] = ()) -> Keys:
    """Numbers that are equal for rows of the same measurement. The labels `without` are ignored."""
    sums = _sums(rows, set(_CONDITIONS) - set(without))
    # A time that went through a spreadsheet keeps fewer digits than a double has.
    sums += _number_terms("gpu_time_ms", rows["gpu_time_ms"].to_numpy(np.float32))
    for name in _FIGURES:
        sums += _number_terms(name, rows[name])
    return sums.view(np.int64)
