"""Check a plainly spelt shape in a microsecond or two.

`check_shape` loops over an op's fields, and the op's rules build namespaces. For one op and one
list of given fields, this writes the same steps out as a straight Python function. The rules are
the op's own: they run once on stand-ins that record what is done to them. The function accepts
only values that need no conversion, and leaves all others, and every error, to `checked`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from latpred.core.dtypes import DTYPES
from latpred.ops.base import Field, Op
from latpred.ops.query import ShapeValue, as_numbers, check_shape

# A shape's checked values, the same as formulas take them, and its variant.
Reading = tuple[tuple[ShapeValue, ...], Sequence[float], int]
Reader = Callable[..., Reading | None]


def _operator(template: str) -> Callable[..., Any]:
    def record(self: _Variable, *other: object) -> _Variable:
        return self.script.assign(template.format(*map(repr, (self, *other))))

    return record


class _Variable:
    """A name in a `_Script`. Arithmetic on it adds a line to the script."""

    def __init__(self, script: _Script, name: str) -> None:
        self.script, self._name = script, name

    def __repr__(self) -> str:
        return self._name

    def __bool__(self) -> bool:
        raise TypeError("a rule that branches cannot be written out")

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __and__ = __rand__ = _operator("{} & {}")
    __or__ = __ror__ = _operator("{} | {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    __mod__, __rmod__ = _operator("{} % {}"), _operator("{1} % {0}")
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{1} / {0}")
    __floordiv__, __rfloordiv__ = _operator("{} // {}"), _operator("{1} // {0}")
    __lt__, __le__ = _operator("{} < {}"), _operator("{} <= {}")
    __gt__, __ge__ = _operator("{} > {}"), _operator("{} >= {}")
    __eq__: Any = _operator("{} == {}")
    __ne__: Any = _operator("{} != {}")


class _Script:
    """The body of a function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tables: dict[str, Any] = {}  # its globals

    def assign(self, expression: str) -> _Variable:
        name = f"step{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return _Variable(self, name)

    def decline_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def take(self, field: Field, name: str) -> tuple[_Variable, _Variable]:
        """The value and the number of a given field, if `check_value` would leave it as it is."""
        value = _Variable(self, name)
        if field.is_text:
            table = f"numbers_of_{name}"
            self.tables[table] = {word: field.number(word) for word in field.choices or DTYPES}
            self.decline_if(f"type({name}) is not str or {name} not in {table}")
            return value, self.assign(f"{table}[{name}]")
        if field.kind == "flag":
            self.decline_if(f"type({name}) is not bool")
            return value, value
        self.tables[f"most_{name}"] = field.maximum
        kinds = "not in (int, float)" if field.kind == "real" else "is not int"
        lowest = int(field.kind == "size")
        self.decline_if(f"type({name}) {kinds} or not {lowest} <= {name} <= most_{name}")
        value = self.assign(f"float({name})") if field.kind == "real" else value
        return value, value


def _write(op: Op, given: tuple[str, ...], dtype: str) -> Reader:
    script = _Script()
    values: dict[str, Any] = {}
    numbers: dict[str, Any] = {}
    for field in op.fields:
        name, model = field.name, field.same_as
        if name in given:
            values[name], numbers[name] = script.take(field, f"given{given.index(name)}")
        elif model in values:
            values[name], numbers[name] = values[model], numbers[model]
        else:
            values[name] = dtype if model else field.default
            numbers[name] = field.number(values[name])
    for broken, _ in op.violations(op.named(values.values())):
        script.decline_if(repr(broken))
    variant = op.variant(op.named(numbers.values())) if len(op.variants) > 1 else 0
    script.lines.append(f"return {(*values.values(),)}, {(*numbers.values(),)}, {variant!r}")
    arguments = ", ".join(f"given{at}" for at in range(len(given)))
    exec("\n    ".join([f"def read({arguments}):", *script.lines]), script.tables)
    read: Reader = script.tables["read"]
    return read


def _decline(*_: object) -> None:
    return None


@functools.lru_cache(maxsize=1024)
def reader(op: Op, given: tuple[str, ...], dtype: str) -> Reader:
    """A function of the `given` fields' values, which returns None for any that it declines."""
    required = {field.name for field in op.fields if field.required}
    if not required <= set(given) <= set(op.field_names):
        return _decline
    try:
        return _write(op, given, dtype)
    except (TypeError, AttributeError):  # a rule uses more than arithmetic
        return _decline


def checked(op: Op, shape: dict[str, Any], dtype: str) -> Reading:
    """What a reader gives, for any spelling of the shape, and with an error for a bad one."""
    values = check_shape(op, shape, dtype)
    numbers = as_numbers(op, values)
    return values, numbers, op.variant(op.named(numbers))
