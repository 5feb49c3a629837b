"""A formula's graph and a forest as machine code, for one set of parameters."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import addressof, c_double, c_int64, c_void_p

import numpy as np
import numpy.typing as npt

from latpred.predicting.fast import jit, packed, walk_many, walk_one
from latpred.predicting.fast.codegen import Code
from latpred.predicting.fast.walk_many import BLOCK_ROWS
from latpred.predicting.model.forest import Forest
from latpred.predicting.model.formula import Answer
from latpred.predicting.model.graph import FormulaGraph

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


class CompiledGraph:
    """Shared by all the GPUs that a formula answers for. It needs `jit.is_available`."""

    def __init__(
        self, graph: FormulaGraph, shape: Sequence[str], parameters: Sequence[str]
    ) -> None:
        self.code = code = Code(graph, shape, parameters)
        width = max(code.width + -code.width % walk_one.FEATURE_STEP, walk_one.FEATURE_STEP)
        walk_source = functools.partial(walk_one.source, width, jit.has_avx512())
        walker = jit.cached(walk_source.args, walk_source)
        single = jit.cached((self, "single"), code.single_source)
        assert walker and single
        self.walk_address = walker.address("walk")
        self.figures_for = functools.partial(single.builtin, "figures")
        self.prepare = single.function("prepare", c_void_p, c_void_p)
        self.each = single.function("each", c_int64, *[c_void_p] * 3)

    def passes(self) -> list[Callable[..., None]]:
        """For a table: what comes before the trees, and what comes after them."""
        module = jit.cached((self, "table"), functools.partial(self.code.table_source, _STRIDE))
        assert module
        return [module.function(name, c_int64, c_void_p, c_void_p) for name in ("before", "after")]


class Compiled:
    def __init__(self, graph: CompiledGraph, parameters: Array, forest: Forest) -> None:
        self._graph, self._forest = graph, forest
        self._prepared = (c_double * len(graph.code.prepared))()
        graph.prepare(parameters.tobytes(), self._prepared)
        # From an argument for each field to a tuple of outputs; None if the forest does not fit.
        self.figures: Callable[..., tuple[float, ...]] | None = None
        if layout := forest.packed.by_tree:
            addresses = struct.pack("2Q", graph.walk_address, addressof(self._prepared))
            self._context = addresses + packed.header(layout)
            # The arrays behind the context must last as long as the function does.
            self.figures = graph.figures_for((self._context, self._prepared, layout))

    def many(self, shapes: Array) -> Answer | None:
        """None where only numpy can run this forest or graph."""
        fits_table = self._graph.code.has_two_passes and self._forest.packed.by_row
        if self.figures is None or (fits_table and len(shapes) >= _TABLE_ROWS):
            return self._table(shapes) if fits_table else None
        shapes = np.ascontiguousarray(shapes, float)
        answers = np.empty((len(shapes), len(Answer._fields)))
        self._graph.each(len(shapes), shapes.ctypes.data, self._context, answers.ctypes.data)
        return Answer(*answers.T)

    def _table(self, shapes: Array) -> Answer:
        code = self._graph.code
        before, after = self._graph.passes()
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
                _walk_columns(self._forest, inputs, rows, address[node])
            after(rows, work.ctypes.data, self._prepared)
            for column, node in zip(answers, code.outputs, strict=True):
                column[start : start + rows] = work[code.columns[node], :rows]
        return Answer(*answers)
