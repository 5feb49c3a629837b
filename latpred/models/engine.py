"""Run a stored formula for one op, GPU and dtype: compiled where possible, else on numpy."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import addressof, c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from latpred.core.hardware import Value
from latpred.models import jit, packed, walk_many, walk_one
from latpred.models.codegen import Code
from latpred.models.forest import Forest
from latpred.models.formula import Answer, Formula, Parameters
from latpred.models.graph import INPUT, TREES, Graph, Tracer
from latpred.models.walk_many import BLOCK_ROWS

Array = npt.NDArray[np.float64]

# Fewer rows than this go one by one: the code for tables takes 0.1 s or more to compile.
_TABLE_ROWS = 2048
_CHUNK_ROWS = 2048  # of a table at a time, so that its columns stay in the cache
_STRIDE = _CHUNK_ROWS + 8  # a power of two would put all the columns in one set of the cache


def _walk_columns(forest: Forest, columns: Sequence[int], rows: int, sums: int) -> None:
    """Columns and sums are addresses, with room for a whole number of blocks."""
    layout, module = forest.packed.by_row, jit.cached("walk_many", walk_many.source)
    assert layout and module
    scratch = packed.aligned(walk_many.scratch_bytes(layout), np.uint8)
    addresses = np.array(columns, np.uintp)
    run = module.function("walk", c_int64, *[c_void_p] * 4)
    blocks = -(-rows // BLOCK_ROWS)
    run(blocks, addresses.ctypes.data, packed.header(layout), scratch.ctypes.data, sums)


def _addresses(columns: Array) -> range:
    first, stride = columns.ctypes.data, columns.strides[0]
    return range(first, first + stride * len(columns), stride)


def walk(forest: Forest, inputs: Array) -> Array:
    """The forest's output for each row of `inputs`."""
    if not (len(inputs) and jit.is_available() and forest.packed.by_row):
        return forest.predict(inputs)
    rows = len(inputs)
    columns = np.zeros((forest.width + 1, rows + -rows % BLOCK_ROWS))
    columns[:-1, :rows] = inputs[:, range(forest.width)].T
    *features, sums = _addresses(columns)
    _walk_columns(forest, features, rows, sums)
    return columns[-1, :rows].copy()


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
    """The graph to run. Each part of it is compiled when it is first needed."""

    def __init__(self, graph: Graph, fields: Sequence[str]) -> None:
        self.graph = graph
        self.shape_names = [f"shape.{name}" for name in fields]
        inputs = (node[1] for node in graph.nodes if node[0] == INPUT)
        self.parameter_names = [name for name in inputs if name not in self.shape_names]
        self.code = code = Code(graph, self.shape_names, self.parameter_names)
        width = max(code.width + -code.width % walk_one.FEATURE_STEP, walk_one.FEATURE_STEP)
        walk_source = functools.partial(walk_one.source, width, jit.has_avx512())
        self.walker = jit.cached(walk_source.args, walk_source)
        if single := jit.cached((self, "single"), code.single_source):
            self.figures_for = functools.partial(single.builtin, "figures")
            self.prepare = single.function("prepare", c_void_p, c_void_p)
            self.each = single.function("each", c_int64, *[c_void_p] * 3)

    def passes(self) -> list[Callable[..., None]]:
        """What comes before the trees, and what comes after them."""
        module = jit.cached((self, "table"), functools.partial(self.code.table_source, _STRIDE))
        assert module
        return [module.function(name, c_int64, c_void_p, c_void_p) for name in ("before", "after")]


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
        flat = np.array([parameters.read(name) for name in linked.parameter_names], float)
        # What the code for one shape reads everything else through; None where it cannot run.
        self._context: bytes | None = None
        if linked.walker:
            self._prepared = (c_double * len(linked.code.prepared))()
            linked.prepare(flat.tobytes(), self._prepared)
            if layout := forest.packed.by_tree:
                addresses = linked.walker.address("walk"), addressof(self._prepared)
                self._context = struct.pack("2Q", *addresses) + packed.header(layout)
                # The arrays behind the context must last as long as the function does.
                self._figures = linked.figures_for((self._context, self._prepared, layout))

    def __reduce__(self) -> tuple[object, ...]:
        # Addresses mean nothing in another process, so a copy builds its own.
        return Engine, (self.program, self.parameters, self.forest)

    def with_constants(self, constants: dict[str, float], forest: Forest | None = None) -> Engine:
        return Engine(self.program, self.parameters._replace(k=constants), forest or self.forest)

    @property
    def figures(self) -> Callable[..., tuple[float, ...]]:
        """`one` at its quickest: from an argument for each field to a plain tuple."""
        return self._figures if self._context else self._figures_by_table

    def _figures_by_table(self, *shape: float) -> tuple[float, ...]:
        return tuple(float(column[0]) for column in self._table(np.array([shape], float)))

    def one(self, shape: Sequence[float]) -> Answer:
        return tuple.__new__(Answer, self.figures(*shape))

    def many(self, shapes: Array) -> Answer:
        """`shapes` has a row for each query and a column for each field."""
        if self._context is None or len(shapes) >= _TABLE_ROWS:
            return self._table(shapes)
        shapes = np.ascontiguousarray(shapes, float)
        answers = np.empty((len(shapes), len(Answer._fields)))
        self._linked.each(len(shapes), shapes.ctypes.data, self._context, answers.ctypes.data)
        return Answer(*answers.T)

    def _table(self, shapes: Array) -> Answer:
        code = self._linked.code
        if not (self._linked.walker and code.has_two_passes and self.forest.packed.by_row):
            return self.many_in_numpy(shapes)
        before, after = self._linked.passes()
        work = packed.aligned(len(code.columns) * _STRIDE, np.float64).reshape(-1, _STRIDE)
        address = dict(zip(code.columns, _addresses(work), strict=True))
        answers = np.empty((len(code.outputs), len(shapes)))
        for start in range(0, len(shapes), _CHUNK_ROWS):
            chunk = shapes[start : start + _CHUNK_ROWS]
            rows = len(chunk)
            for node, field in code.fields.items():
                work[code.columns[node], :rows] = chunk[:, field]
            before(rows, work.ctypes.data, self._prepared)
            for node in code.trees:
                inputs = [address[operand] for operand in code.operands(node)]
                _walk_columns(self.forest, inputs, rows, address[node])
            after(rows, work.ctypes.data, self._prepared)
            for column, node in zip(answers, code.outputs, strict=True):
                column[start : start + rows] = work[code.columns[node], :rows]
        return Answer(*answers)

    def many_in_numpy(self, shapes: Array) -> Answer:
        columns = dict(zip(self._linked.shape_names, shapes.T, strict=True))

        def read(name: str) -> Any:
            return columns[name] if name in columns else self.parameters.read(name)

        def trees(operands: list[Value]) -> Array:
            return self.forest.predict(np.column_stack(np.broadcast_arrays(*operands)))

        return Answer(*np.broadcast_arrays(*self._linked.graph.run(np, read, trees).values()))
