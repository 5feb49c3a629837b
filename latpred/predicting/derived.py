"""Record a function of floats and compile it, as the stored formulas are."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from ctypes import addressof, c_double, c_void_p

from latpred.core.hardware import Hardware, Value
from latpred.core.locks import cached_property
from latpred.models import jit
from latpred.models.codegen import Code
from latpred.models.engine import Program
from latpred.models.formula import Answer, Formula
from latpred.models.graph import INPUT, Graph, Tracer

MOST_OUTPUTS = len(Answer._fields)  # of a program

OnFloats = Callable[..., tuple[float, ...]]


class Recording(Tracer):
    """A tracer whose inputs are the arguments of a call, the GPU's figures, and named constants."""

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__()
        self._names = tuple(arguments)
        self.arguments = [self.input(f"shape.{name}") for name in arguments]
        self.hw = Hardware(*(self.input(f"hw.{name}") for name in Hardware._fields))

    def constant(self, name: str) -> Value:
        return self.input(f"k.{name}")

    def program(self, outputs: Sequence[Value]) -> Program:
        """For an engine, which also runs tables. Its `Answer` is a tuple that starts with these."""
        filled = Answer._make([*outputs, *[0.0] * (MOST_OUTPUTS - len(outputs))])
        graph = self.graph(filled._asdict())
        formula = Formula(graph, self._names, extents=[], tree_inputs=[], constants={})
        return Program(formula.to_json(), self._names, tree_inputs=())

    def function(self, outputs: Sequence[Value]) -> Function:
        graph = self.graph({str(at): output for at, output in enumerate(outputs)})
        return Function(graph, [f"shape.{name}" for name in self._names])


class Function:
    """A recorded graph that walks no trees, for one query at a time."""

    def __init__(self, graph: Graph, arguments: Sequence[str]) -> None:
        inputs = (node[1] for node in graph.nodes if node[0] == INPUT)
        self._parameters = [name for name in inputs if name not in arguments]
        self._code = Code(graph, arguments, self._parameters)

    @cached_property
    def _module(self) -> jit.Module:
        module = jit.cached(self, self._code.single_source)
        assert module, "the caller checks that code can be compiled"
        return module

    def bound_to(self, read: Callable[[str], Value]) -> OnFloats:
        """`read` gives the GPU's figures and the constants, as `Parameters.read` does."""
        parameters = (c_double * len(self._parameters))(*map(read, self._parameters))
        prepared = (c_double * len(self._code.prepared))()
        self._module.function("prepare", c_void_p, c_void_p)(parameters, prepared)
        no_walk = 0
        context = struct.pack("2Q", no_walk, addressof(prepared))
        return self._module.builtin("figures", (context, prepared))
