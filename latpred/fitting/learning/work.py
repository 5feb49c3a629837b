"""Trace the user's formulas for FLOPs and bytes, so that they can be stored as data."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from latpred.core.hardware import Value
from latpred.errors import QueryError, suggest
from latpred.ops.base import Field, Op
from latpred.predicting.model.graph import FormulaGraph, Symbol, Tracer

# A function of the fields, an expression such as "2 * M * N * K", or a number.
WorkFormula = Callable[..., Any] | str | float

_MOST_BRANCHES = 256
_MOST_CHARACTERS = 2000
_ALLOWED = "arithmetic, comparisons, if, min, max, math.ceil, math.floor and numpy's sqrt and log2"
_EXPRESSION_FUNCTIONS = {"min": min, "max": max, "ceil": np.ceil, "floor": np.floor}
_EXPRESSION_FUNCTIONS |= {"sqrt": np.sqrt, "log2": np.log2}
_EXPRESSION_NODES = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Compare, ast.Call, ast.Name, ast.Load),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.USub, ast.cmpop),
)


class _BranchingTracer(Tracer):
    """Lets a function ask whether a symbol is true, by running it once for each answer."""

    def __init__(self) -> None:
        super().__init__()
        self._answers: list[bool] = []
        self._asked: list[Symbol] = []
        self._runs = 0

    def truth_of(self, symbol: Symbol) -> bool:
        self._asked.append(symbol)
        if len(self._asked) > _MOST_BRANCHES:
            raise TypeError("it branches too often")
        at = len(self._asked) - 1
        return self._answers[at] if at < len(self._answers) else True

    def every_branch(self, function: Callable[[], Value], answers: Sequence[bool] = ()) -> Value:
        if (runs := self._runs + 1) > _MOST_BRANCHES:
            raise TypeError("it branches too often")
        self._answers, self._asked, self._runs = list(answers), [], runs
        value = function()
        if len(self._asked) <= len(answers):
            return value
        return self.where(
            self._asked[len(answers)],
            self.every_branch(function, [*answers, True]),
            self.every_branch(function, [*answers, False]),
        )


class _Word:
    """A field of words. All that a formula can do with one is to compare it."""

    def __init__(self, position: Symbol, field: Field) -> None:
        self._position, self._choices = position, field.choices

    def __eq__(self, other: object) -> Any:
        word = str(other).lower()
        return self._position == self._choices.index(word) if word in self._choices else False

    def __ne__(self, other: object) -> Any:
        return not self == other

    def __bool__(self) -> bool:
        return all(self != word for word in ("none", "false", "0"))


class _Fields(dict[str, Any]):
    """For a function of one row, which may write `row.M` or `row["M"]`."""

    __getattr__ = dict.__getitem__


def _call(function: Callable[..., Any], known: Mapping[str, Any], sizes: Sequence[str]) -> Any:
    """By the parameters' names; failing that, with the sizes in order, or with one row."""
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: known[each.name] for each in parameters if each.name in known}
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return function(**{name: known[name] for name in sizes} | named)
    needed = [each.name for each in parameters if each.default is each.empty]
    by_lower_case = {name.lower(): value for name, value in known.items()}
    if all(name in known or name.lower() in by_lower_case for name in needed):
        return function(**{name: by_lower_case.get(name.lower()) for name in needed} | named)
    if len(needed) == 1 < len(sizes):
        return function(_Fields(known))
    if not named and len(needed) == len(sizes):
        return function(*(known[name] for name in sizes))
    unknown = next(name for name in needed if name not in known)
    raise TypeError(f"it takes {unknown}, which is no field. {suggest(unknown, known)}")


def _evaluate(expression: str, known: Mapping[str, Any]) -> Any:
    """Nothing but arithmetic on the fields and on numbers is let through."""
    if len(expression) > _MOST_CHARACTERS:
        raise TypeError(f"it has over {_MOST_CHARACTERS:,} characters")
    text = re.sub(r"\b(np|numpy|math)\.", "", expression.strip()).replace("^", "**")
    tree, names = ast.parse(text, mode="eval"), {**_EXPRESSION_FUNCTIONS, **known}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            node.value = float(node.value)  # 9**9**9 in whole numbers would never end
        elif not isinstance(node, _EXPRESSION_NODES):
            raise TypeError(f"{type(node).__name__} is not arithmetic")
        elif isinstance(node, ast.Name) and node.id not in names:
            raise TypeError(f"{node.id} is no field. {suggest(node.id, known)}")
    return eval(compile(tree, "<formula>", "eval"), {"__builtins__": {}}, names)


def trace(
    fields: Sequence[Field],
    sizes: Sequence[str],
    like: Op | None,
    formulas: Mapping[str, WorkFormula | None],
) -> FormulaGraph:
    """A graph with the outputs `flops` and `bytes`, as far as `like` or `formulas` gives them."""
    tracer = _BranchingTracer()
    shape = {field.name: tracer.input(f"shape.{field.name}") for field in fields}
    element_bytes = tracer.input("element_bytes")
    outputs = {}
    if like:
        named = like.named(shape[name] for name in like.field_names)
        outputs = like.work(tracer, named, element_bytes)._asdict()
    known = shape | {f.name: _Word(shape[f.name], f) for f in fields if f.choices}
    known["element_bytes"] = element_bytes

    def value_of(formula: WorkFormula) -> Value:
        if isinstance(formula, str):
            return _evaluate(formula, known) * 1.0
        return (_call(formula, known, sizes) if callable(formula) else formula) * 1.0

    for name, formula in formulas.items():
        if formula is None:
            continue
        try:
            outputs[name] = tracer.every_branch(lambda: value_of(formula))  # noqa: B023
            tracer.graph(outputs)
        except Exception as error:  # the user's function may raise anything
            cause = f"Cannot store {name} as a formula: {str(error).rstrip('.')}."
            raise QueryError(f"{cause} It may use {_ALLOWED}.") from error
    return tracer.graph(outputs)
