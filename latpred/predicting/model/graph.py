"""A formula as data: a list of arithmetic nodes, with named inputs and outputs.

Running a branch-free function on a `Tracer`'s symbols records its graph. The graph can be stored
as JSON, run on numpy columns, or compiled.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from latpred.core.hardware import Value

# ("input", name), ("constant", number), or an operation and the positions of its operands.
Node = tuple[Any, ...]
INPUT, CONSTANT = "input", "constant"
TREES = "trees"  # the sum of the trees; its operands are their inputs


def _never_raising(function: Callable[..., float], in_numpy: np.ufunc) -> Callable[..., float]:
    """Python raises where machine code gives an infinity or NaN, which `where` may then discard."""

    def apply(*operands: float) -> float:
        try:
            return float(function(*operands))
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(in_numpy(*operands))

    return apply


# The operations on Python's own floats. They round exactly as the compiled ones do, which numpy's
# need not.
FLOATS = SimpleNamespace(
    add=operator.add,
    subtract=operator.sub,
    multiply=operator.mul,
    divide=_never_raising(operator.truediv, np.divide),
    negative=operator.neg,
    power=_never_raising(math.pow, np.power),
    less=operator.lt,
    less_equal=operator.le,
    equal=operator.eq,
    not_equal=operator.ne,
    logical_and=operator.and_,
    logical_or=operator.or_,
    where=lambda condition, a, b: a if condition else b,
    minimum=lambda a, b: a if a < b else b,
    maximum=lambda a, b: a if a > b else b,
    ceil=_never_raising(math.ceil, np.ceil),
    floor=_never_raising(math.floor, np.floor),
    sqrt=_never_raising(math.sqrt, np.sqrt),
    log=_never_raising(math.log, np.log),
    exp=_never_raising(math.exp, np.exp),
)
# Every other node is one of these, which go by their names in numpy.
OPERATIONS = frozenset(vars(FLOATS))
_TRUTH_VALUED = ("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or")
_TRUTH_OPERANDS = {"logical_and": 2, "logical_or": 2, "where": 1}  # how many, from the first


def _operator(operation: str, *, swap: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        return self.tracer.apply(operation, *((other, self) if swap else (self, other)))

    return apply


class Symbol:
    """A number or a truth value that records whatever is done to it."""

    def __init__(self, tracer: Tracer, position: int, is_truth: bool) -> None:
        self.tracer = tracer
        self.position = position
        self.is_truth = is_truth

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")

    def __neg__(self) -> Symbol:
        return self.tracer.apply("negative", self)

    def __mod__(self, other: Any) -> Any:
        return self - self.tracer.floor(self / other) * other

    def __bool__(self) -> bool:
        return self.tracer.truth_of(self)

    # The rest is for users' own formulas, which know nothing of `xp`.

    def __floor__(self) -> Symbol:
        return self.tracer.floor(self)

    def __ceil__(self) -> Symbol:
        return self.tracer.ceil(self)

    def __floordiv__(self, other: Any) -> Symbol:
        return self.tracer.floor(self / other)

    def __rfloordiv__(self, other: Any) -> Symbol:
        return self.tracer.floor(other / self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Value) -> Symbol:
        if ufunc is np.log2:
            return self.tracer.log(*operands) / math.log(2)
        if ufunc in (np.greater, np.greater_equal):
            return self.tracer.apply(ufunc.__name__.replace("greater", "less"), *operands[::-1])
        return getattr(self.tracer, ufunc.__name__)(*operands)  # type: ignore[no-any-return]


class Tracer:
    """The `xp` of a formula that is being recorded. Equal subexpressions become one node."""

    def __init__(self) -> None:
        self._positions: dict[Node, int] = {}

    def _record(self, *node: Any) -> Symbol:
        position = self._positions.setdefault(node, len(self._positions))
        return Symbol(self, position, is_truth=node[0] in _TRUTH_VALUED)

    def _position(self, value: Value) -> int:
        symbol = value if isinstance(value, Symbol) else self._record(CONSTANT, float(value))
        return symbol.position

    def input(self, name: str) -> Symbol:
        return self._record(INPUT, name)

    def apply(self, operation: str, *operands: Value) -> Symbol:
        """Python mixes numbers and truth values freely, but compiled code cannot."""
        truths = _TRUTH_OPERANDS.get(operation, 0)
        typed = [self._as(at < truths, operand) for at, operand in enumerate(operands)]
        return self._record(operation, *map(self._position, typed))

    def _as(self, truth: bool, value: Value) -> Value:
        if truth == (isinstance(value, Symbol) and value.is_truth):
            return value
        return (
            self.apply("not_equal", value, 0.0) if truth else self.apply("where", value, 1.0, 0.0)
        )

    def truth_of(self, symbol: Symbol) -> bool:
        raise TypeError("a formula cannot branch on its inputs; use xp.where")

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        if isinstance(condition, Symbol):
            return self.apply("where", condition, a, b)
        return a if condition else b

    def __getattr__(self, operation: str) -> Callable[..., Symbol]:
        if operation not in OPERATIONS:
            raise AttributeError(f"a formula cannot use xp.{operation}")
        return functools.partial(self.apply, operation)

    def graph(self, outputs: Mapping[str, Value]) -> FormulaGraph:
        positions = {name: self._position(value) for name, value in outputs.items()}
        return FormulaGraph(list(self._positions), positions)


class FormulaGraph(NamedTuple):
    nodes: Sequence[Node]  # each after its operands
    outputs: Mapping[str, int]  # positions among the nodes

    def input_names(self) -> list[str]:
        return [node[1] for node in self.nodes if node[0] == INPUT]

    def run(
        self, xp: Any, read: Callable[[str], Value], trees: Callable[[list[Value]], Value]
    ) -> dict[str, Value]:
        """The outputs, on numpy or on another tracer. `read` gives each input by its name."""
        values = self.values(xp, read, trees)
        return {name: values[at] for name, at in self.outputs.items()}

    def values(
        self, xp: Any, read: Callable[[str], Value], trees: Callable[[list[Value]], Value]
    ) -> list[Value]:
        """As `run`, for every node."""
        values: list[Value] = []
        for operation, *operands in self.nodes:
            if operation in OPERATIONS:
                values.append(getattr(xp, operation)(*[values[at] for at in operands]))
            elif operation == TREES:
                values.append(trees([values[at] for at in operands]))
            elif operation == INPUT:
                values.append(read(operands[0]))
            elif operation == CONSTANT:
                values.append((float if xp is FLOATS else np.float64)(operands[0]))
            else:
                raise ValueError(f"its formula uses {operation!r}, which this latpred lacks")
        return values
