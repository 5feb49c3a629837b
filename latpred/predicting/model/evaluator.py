"""Run a stored formula for one op, GPU and dtype: compiled where that pays and is possible."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from latpred.core.hardware import Value
from latpred.core.locks import SETTING_UP
from latpred.predicting.fast import jit
from latpred.predicting.fast.compiled import Array as Array
from latpred.predicting.fast.compiled import Compiled, CompiledGraph
from latpred.predicting.fast.compiled import walk as walk
from latpred.predicting.model.forest import Forest
from latpred.predicting.model.formula import Answer, Formula, Parameters
from latpred.predicting.model.graph import FLOATS, INPUT, TREES, FormulaGraph, Tracer

# Compiling takes as long as some hundred answers in plain Python, which are the same to the last
# bit. So a process that asks only a few questions never compiles.
_PLAIN_ANSWERS = 16


class Program(NamedTuple):
    """A stored formula, and what it is to run between."""

    formula_json: str
    fields: tuple[str, ...]  # the columns of a shape, as the op has them today
    tree_inputs: tuple[str, ...]  # in the order in which the trees number them

    @property
    def formula(self) -> Formula:
        return _parsed(self.formula_json)


_parsed = functools.cache(Formula.from_json)


class _Linked:
    """The graph to run, and the names of its inputs."""

    def __init__(self, graph: FormulaGraph, fields: Sequence[str]) -> None:
        self.graph = graph
        self.shape_names = [f"shape.{name}" for name in fields]
        inputs = (node[1] for node in graph.nodes if node[0] == INPUT)
        self.parameter_names = [name for name in inputs if name not in self.shape_names]
        self.compiled: CompiledGraph | None = None


@functools.cache
def _linked(program: Program, two_cards: bool) -> _Linked:
    formula, tracer = program.formula, Tracer()
    if missing := set(program.tree_inputs) - set(formula.tree_inputs):
        raise ValueError(f"its formula lacks the tree input {', '.join(sorted(missing))}")
    order = [formula.tree_inputs.index(name) for name in program.tree_inputs]

    def read(name: str) -> Value:
        # Where the trees are asked about the card itself, half of the graph repeats the other.
        return tracer.input(name if two_cards else name.replace("trees_hw.", "hw."))

    def trees(operands: list[Value]) -> Value:
        return tracer.apply(TREES, *(operands[at] for at in order))

    outputs = formula.graph.run(tracer, read, trees)
    return _Linked(tracer.graph(Answer(**outputs)._asdict()), program.fields)


class Engine:
    def __init__(self, program: Program, parameters: Parameters, forest: Forest) -> None:
        self.program = program
        self.parameters = parameters
        self.forest = forest
        self._linked = linked = _linked(program, parameters.trees_hw != parameters.hw)
        self._flat = np.array([parameters.read(name) for name in linked.parameter_names], float)
        self._machine_code: Compiled | None = None
        self._plain_answers_left = _PLAIN_ANSWERS

    def __reduce__(self) -> tuple[object, ...]:
        # Addresses mean nothing in another process, so a copy builds its own.
        return Engine, (self.program, self.parameters, self.forest)

    def _compile(self) -> Compiled | None:
        self._plain_answers_left = 0
        if self._machine_code is None and jit.is_available():
            with SETTING_UP:
                linked = self._linked
                names = linked.shape_names, linked.parameter_names
                graph = linked.compiled = linked.compiled or CompiledGraph(linked.graph, *names)
                self._machine_code = self._machine_code or Compiled(graph, self._flat, self.forest)
        return self._machine_code

    @property
    def is_warm(self) -> bool:
        """Whether it has been asked enough for `figures` to be worth compiling."""
        return self._plain_answers_left <= 0

    @property
    def figures(self) -> Callable[..., tuple[float, ...]]:
        """`one` at its quickest: from an argument for each field to a plain tuple."""
        compiled = self._machine_code or self._compile()
        return (compiled and compiled.figures) or self._figures_by_table

    def _figures_by_table(self, *shape: float) -> tuple[float, ...]:
        return tuple(float(column[0]) for column in Engine.many(self, np.array([shape], float)))

    def one(self, shape: Sequence[float]) -> Answer:
        if not self.is_warm:
            self._plain_answers_left -= 1
            with contextlib.suppress(ArithmeticError, ValueError):  # an infinity along the way
                return self.one_in_python(shape)
        return tuple.__new__(Answer, self.figures(*shape))

    def many(self, shapes: Array) -> Answer:
        """`shapes` has a row for each query and a column for each field."""
        compiled = self._machine_code or self._compile()
        return (compiled and compiled.many(shapes)) or self.many_in_numpy(shapes)

    def one_in_python(self, shape: Sequence[float]) -> Answer:
        linked = self._linked
        inputs = dict(zip(linked.shape_names, map(float, shape), strict=True))
        inputs.update(zip(linked.parameter_names, self._flat.tolist(), strict=True))

        def trees(operands: list[Value]) -> float:
            return float(self.forest.predict(np.array([operands], float))[0])

        return Answer(**linked.graph.run(FLOATS, inputs.__getitem__, trees))

    def many_in_numpy(self, shapes: Array) -> Answer:
        columns = dict(zip(self._linked.shape_names, shapes.T, strict=True))

        def read(name: str) -> Any:
            return columns[name] if name in columns else self.parameters.read(name)

        def trees(operands: list[Value]) -> Array:
            return self.forest.predict(np.column_stack(np.broadcast_arrays(*operands)))

        return Answer(*np.broadcast_arrays(*self._linked.graph.run(np, read, trees).values()))
