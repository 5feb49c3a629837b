"""One question to latpred, checked and with its defaults filled in."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from latpred.core.backends import KNOWN, backend_name
from latpred.core.catalog import CPU, is_cpu, resolve_gpu
from latpred.core.dtypes import DTYPES, dtype_of_width, resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.core.text import name_key
from latpred.errors import QueryError, suggest
from latpred.ops import OPS, resolve_op, triton_matmul
from latpred.ops.base import Field, Op, Shape, Work

ShapeValue = int | float | bool | str

CACHE_STATES = ("cold", "warm")
_PLAIN_TYPES = {"size": int, "count": int, "real": float}  # of values that need no conversion
_FLAG_WORDS = {"true": True, "yes": True, "1": True, "1.0": True}
_FLAG_WORDS |= {"false": False, "no": False, "0": False, "0.0": False}


class Query(NamedTuple):
    """Hashable, picklable and canonical: two spellings of one question are equal."""

    op: str
    gpu: str  # an id, or "cpu"
    dtype: str
    values: tuple[ShapeValue, ...]  # in the order of the op's fields
    backend: str | None = None
    cache: str = "cold"

    @property
    def shape(self) -> dict[str, Any]:
        return dict(zip(OPS[self.op].field_names, self.values, strict=True))

    def to_row(self) -> dict[str, Any]:
        """The query as a row of the measurement table; `make_query(**row)` reads it back."""
        named = {"op": self.op, "gpu": self.gpu, "dtype": self.dtype}
        return {**named, **self.shape, "backend": self.backend, "cache": self.cache}

    @property
    def brief(self) -> str:
        """The op, the fields that are not at their defaults, and the dtype."""
        fields = zip(OPS[self.op].fields, self.values, strict=True)
        sizes = " ".join(f"{f.name}={value}" for f, value in fields if value != f.default)
        return f"{self.op} {sizes} {self.dtype}"

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={value}" for name, value in self.shape.items())
        return f"{self.op} {sizes} in {self.dtype} on {self.gpu}"


class Context(NamedTuple):
    """All of a query but its sizes. Queries with one context are answered by one model."""

    op: Op
    spec: GpuSpec
    dtype: str
    backend: str | None
    cache: str
    variant: int = 0
    copies: float = 0.0  # how many copies of the weights a measured row cycled through; 0 if unsaid
    ignored_fields: tuple[str, ...] = ()  # those that the query sets and the model predates
    other_link: bool = False  # whether a collective names a kind of link that the card lacks


def query_work(query: Query) -> Work:
    op = OPS[query.op]
    flops, moved = op.work(
        np, op.named(as_numbers(op, query.values)), DTYPES[query.dtype].element_bytes
    )
    return Work(float(flops), float(moved))


def variant_of(query: Query) -> int:
    op = OPS[query.op]
    return int(op.variant(op.named(as_numbers(op, query.values))))


def changed_fields(query: Query) -> dict[str, ShapeValue]:
    """The query's optional fields that are not at their defaults."""
    shape = query.shape
    changed = {}
    for field in OPS[query.op].fields:
        default = shape.get(field.same_as, query.dtype) if field.same_as else field.default
        if not field.required and shape[field.name] != default:
            changed[field.name] = shape[field.name]
    return changed


def is_typical(query: Query, backend: object) -> bool:
    """Whether a timing on that backend may answer the query if it names none."""
    if query.gpu == CPU and backend in KNOWN:  # a processor has only torch's kernels
        return True
    return not OPS[query.op].is_apart(backend, variant_of(query))


def as_word(value: object) -> str:
    """A choice's spelling. A table may have made 4.0 of a 4 that stands among words."""
    is_whole = isinstance(value, float) and value.is_integer()
    return str(value).strip().lower().removesuffix(".0" * is_whole)


def check_value(field: Field, value: Any) -> ShapeValue:
    """`value` as the field's own type. Numbers may come as text, and whole floats are integers."""
    lowest = 1 if field.kind == "size" else 0
    is_plain = type(value) is _PLAIN_TYPES.get(field.kind)
    if is_plain and lowest <= value <= field.maximum:
        return cast(ShapeValue, value)
    if field.kind == "dtype":
        return resolve_dtype(value)
    if field.kind == "choice":
        if (word := as_word(value)) not in field.choices:
            raise QueryError(f"{field.name}={value!r} must be one of: {', '.join(field.choices)}.")
        return word
    if field.kind == "flag":
        flag = _FLAG_WORDS.get(str(value).strip().lower())
        if flag is None:
            raise QueryError(f"{field.name}={value!r} must be true or false.")
        return flag
    wanted = "a number" if field.kind == "real" else "a whole number"
    try:
        number = float("nan") if type(value).__name__.startswith("bool") else float(value)
    except OverflowError:
        number = value = float("inf")
    except (TypeError, ValueError):
        number = float("nan")
    if not lowest <= number <= field.maximum or (field.kind != "real" and number % 1):
        shown = repr(value) if isinstance(value, str) else value
        raise QueryError(
            f"{field.name}={shown} must be {wanted} from {lowest} to {field.maximum:,.0f}."
        )
    return number if field.kind == "real" else int(number)


def check_shape(op: Op, given: Mapping[str, Any], dtype: str) -> tuple[ShapeValue, ...]:
    """The op's field values in order. None stands for a field's default."""
    shape: dict[str, Any] = {}
    used = 0
    for field in op.fields:
        name = field.name
        value = given.get(name)
        if value is not None:
            used += 1
            plain = type(value) is int and field.kind == "size" and 0 < value <= field.maximum
            shape[name] = value if plain else check_value(field, value)
        elif field.same_as:
            shape[name] = shape.get(field.same_as, dtype)
        elif field.default is not None:
            shape[name] = field.default
        else:
            _refuse_unknown_fields(op, given)
            needed = ", ".join(other.name for other in op.fields if other.required)
            raise QueryError(f"{op.name} needs {name}. Give all of: {needed}.")
    if used != len(given):
        _refuse_unknown_fields(op, given)
    for broken, message in op.violations(SimpleNamespace(**shape)):
        if broken:
            raise QueryError(message.format(**shape))
    return tuple(shape.values())


def _refuse_unknown_fields(op: Op, given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in op.field_names:
            hint = suggest(name, op.field_names)
            if name_key(name) in triton_matmul.SPELLINGS and triton_matmul.with_tiles(op):
                hint = "It is the library's kernel. `rank` prices Triton's in a configuration."
            raise QueryError(f"{op.name} has no field {name!r}. {hint}")


@functools.cache
def _text_fields(op: Op) -> list[tuple[int, Field]]:
    return [(at, field) for at, field in enumerate(op.fields) if field.is_text]


def as_numbers(op: Op, values: tuple[ShapeValue, ...]) -> list[float]:
    """Field values as formulas take them."""
    numbers: list[Any] = list(values)
    for at, field in _text_fields(op):
        numbers[at] = field.number(numbers[at])
    return list(map(float, numbers))


def as_values(op: Op, numbers: Sequence[float], dtype: str) -> dict[str, ShapeValue]:
    """The reverse of `as_numbers`, by the fields' names."""

    def value(field: Field, number: float) -> ShapeValue:
        if field.kind == "dtype":
            return dtype_of_width(number, dtype)
        return field.choices[int(number)] if field.choices else check_value(field, number)

    return {f.name: value(f, number) for f, number in zip(op.fields, numbers, strict=True)}


def default_number(field: Field, s: Shape, dtype: str) -> Any:
    """An optional field's default as formulas take it, given the rest of the shape."""
    if field.same_as in vars(s):
        return getattr(s, str(field.same_as))
    return field.number(dtype if field.same_as else field.default)


def check_dtype(spec: GpuSpec | None, dtype: object) -> str:
    """The dtype's name, or the device's default for None. A GPU must have units for it."""
    if dtype is None:
        return spec.default_dtype if spec else "bf16"
    name = resolve_dtype(dtype)
    if spec:
        spec.peak_tflops(name)
    return name


def check_cache(cache: object) -> str:
    state = "cold" if cache is None else str(cache).strip().lower()
    if state not in CACHE_STATES:
        raise QueryError(f"cache={cache!r} must be 'cold' (as inside a model) or 'warm' (in L2).")
    return state


def make_query(
    op: object,
    gpu: object,
    dtype: object = None,
    backend: object = None,
    cache: object = None,
    **shape: Any,
) -> Query:
    """Check a question and fill in its defaults."""
    definition = resolve_op(op)
    spec = None if is_cpu(gpu) else resolve_gpu(gpu)
    dtype_name = check_dtype(spec, dtype)
    return Query(
        definition.name,
        spec.id if spec else CPU,
        dtype_name,
        check_shape(definition, shape, dtype_name),
        None if backend is None else backend_name(backend),
        check_cache(cache),
    )
