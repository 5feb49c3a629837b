"""Run a formula's graph, node by node. `fast.CompiledEvaluator` does the same in machine code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from latpred.core.hardware import Value
from latpred.predicting.model.forest import Array, Forest
from latpred.predicting.model.graph import FLOATS, FormulaGraph


class Evaluator:
    """A graph with its trees and its parameters, as a function of its remaining inputs.

    `arguments` names the inputs that each call gives. `parameter` gives any other by its name.
    """

    def __init__(
        self,
        graph: FormulaGraph,
        arguments: Sequence[str],
        parameter: Callable[[str], float],
        forest: Forest,
    ) -> None:
        self.graph, self.arguments, self.forest = graph, tuple(arguments), forest
        inputs = graph.input_names()
        self.parameters = {name: float(parameter(name)) for name in inputs if name not in arguments}

    def one(self, *arguments: float) -> tuple[float, ...]:
        """The graph's outputs in order, worked out on Python's floats."""
        inputs = self.parameters | dict(zip(self.arguments, map(float, arguments), strict=True))

        def trees(features: list[Value]) -> float:
            return float(self.forest.predict(np.array([features], float))[0])

        return tuple(self.graph.run(FLOATS, inputs.__getitem__, trees).values())

    def many(self, rows: Array) -> Sequence[Array]:
        """A column for each output, worked out in numpy. `rows` has a column for each argument."""
        inputs = self.parameters | dict(zip(self.arguments, rows.T, strict=True))

        def trees(features: list[Value]) -> Array:
            return self.forest.predict(np.column_stack(np.broadcast_arrays(*features)))

        return np.broadcast_arrays(*self.graph.run(np, inputs.__getitem__, trees).values())
