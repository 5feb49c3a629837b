"""A formula's graph and its trees as machine code.

There is one rule for what is not compiled, in `_can_compile`. Such a graph runs as a plain
`Evaluator`, whose answers differ at most in their rounding.
"""

from __future__ import annotations

import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import addressof, c_double, c_int64, c_void_p

import numpy as np

from latpred.core.locks import SETTING_UP, cached_property
from latpred.predicting.fast import jit, packed, walk_many, walk_one
from latpred.predicting.fast.codegen import GraphCode
from latpred.predicting.fast.packed import MOST_LEAVES, PackedForest
from latpred.predicting.fast.walk_many import BLOCK_ROWS
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.model.forest import Array, Forest
from latpred.predicting.model.graph import Node

# Compiling takes as long as some hundred answers in plain Python, which are the same to the last
# bit. So a process that asks only a few questions never compiles.
_ANSWERS_BEFORE_COMPILING = 16
# Fewer rows than this go one by one: the code for tables takes 0.1 s or more to compile.
_TABLE_ROWS = 2048
_CHUNK_ROWS = 2048  # of a table at a time, so that its columns stay in the cache
_STRIDE = _CHUNK_ROWS + 8  # a power of two would put all the columns in one set of the cache

_packed_forests: weakref.WeakKeyDictionary[Forest, PackedForest] = weakref.WeakKeyDictionary()
_walk_one_source = functools.cache(walk_one.source)
_walk_many_source = functools.cache(walk_many.source)


def _packed(forest: Forest) -> PackedForest:
    return _packed_forests.get(forest) or _packed_forests.setdefault(forest, PackedForest(forest))


def _can_compile(forest: Forest) -> bool:
    """llvmlite must be able to run, and no tree may have over 256 leaves. Training makes 63."""
    return jit.is_available() and _packed(forest).leaves <= MOST_LEAVES


def _walk_columns(forest: Forest, columns: Sequence[int], rows: int, sums: int) -> None:
    """Columns and sums are addresses, with room for a whole number of blocks."""
    layout = _packed(forest).by_row
    scratch = packed.aligned(walk_many.scratch_bytes(layout), np.uint8)
    addresses = np.array(columns, np.uintp)
    walk = jit.compiled(_walk_many_source()).function("walk", c_int64, *[c_void_p] * 4)
    blocks = -(-rows // BLOCK_ROWS)
    walk(blocks, addresses.ctypes.data, packed.header(layout), scratch.ctypes.data, sums)


def _addresses(columns: Array) -> range:
    first, stride = columns.ctypes.data, columns.strides[0]
    return range(first, first + stride * len(columns), stride)


def sum_trees(forest: Forest, features: Array) -> Array:
    """The forest's output for each row of `features`."""
    rows = len(features)
    if not (rows and _can_compile(forest)):
        return forest.predict(features)
    columns = np.zeros((forest.width + 1, rows + -rows % BLOCK_ROWS))
    columns[:-1, :rows] = features[:, range(forest.width)].T
    *inputs, sums = _addresses(columns)
    _walk_columns(forest, inputs, rows, sums)
    return columns[-1, :rows].copy()


@functools.cache
def _code(
    nodes: tuple[Node, ...],
    outputs: tuple[int, ...],
    arguments: tuple[str, ...],
    parameters: tuple[str, ...],
) -> GraphCode:
    """Parameters are not part of the code, so all the GPUs that a formula answers for share it."""
    return GraphCode(nodes, outputs, arguments, parameters, _STRIDE)


class _MachineCode:
    """An evaluator's graph, bound to its parameters and its trees."""

    def __init__(self, evaluator: Evaluator) -> None:
        graph, parameters = evaluator.graph, evaluator.parameters
        outputs = tuple(graph.outputs.values())
        self._forest = evaluator.forest
        self._code = _code(tuple(graph.nodes), outputs, evaluator.arguments, tuple(parameters))
        module = jit.compiled(self._code.single_source)
        self._each = module.function("each", c_int64, *[c_void_p] * 3)
        self._prepared = (c_double * len(self._code.prepared))()
        prepare = module.function("prepare", c_void_p, c_void_p)
        prepare(np.array([*parameters.values()], float).tobytes(), self._prepared)

        self._context: bytes | None = None
        self.one: Callable[..., tuple[float, ...]] = self._one_as_table
        if layout := _packed(self._forest).by_tree:
            source = _walk_one_source(self._code.width, jit.has_avx512())
            addresses = jit.compiled(source).address("walk"), addressof(self._prepared)
            self._context = struct.pack("2Q", *addresses) + packed.header(layout)
            # The arrays behind the context must last as long as the function does.
            self.one = module.builtin("one_for_python", (self._context, self._prepared, layout))

    def _one_as_table(self, *arguments: float) -> tuple[float, ...]:
        """For a forest whose nodes are too wide for `walk_one`."""
        return tuple(self._table(np.array([arguments], float))[:, 0].tolist())

    def many(self, rows: Array) -> Array:
        if self._context is None or len(rows) >= _TABLE_ROWS:
            return self._table(rows)
        rows = np.ascontiguousarray(rows, float)
        outputs = np.empty((len(rows), len(self._code.outputs)))
        self._each(len(rows), rows.ctypes.data, self._context, outputs.ctypes.data)
        return outputs.T

    def _table(self, rows: Array) -> Array:
        """Chunk by chunk: the nodes before the trees, the trees, and the nodes after them."""
        code, module = self._code, jit.compiled(self._code.table_source)
        before = module.function("before", c_int64, c_void_p, c_void_p)
        after = module.function("after", c_int64, c_void_p, c_void_p)
        work = packed.aligned(len(code.columns) * _STRIDE, np.float64).reshape(-1, _STRIDE)
        address = dict(zip(code.columns, _addresses(work), strict=True))
        outputs = np.empty((len(code.outputs), len(rows)))
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            count = len(chunk)
            for node, field in code.fields.items():
                work[code.columns[node], :count] = chunk[:, field]
            before(count, work.ctypes.data, self._prepared)
            for node in code.trees:
                inputs = [address[operand] for operand in code.operands(node)]
                _walk_columns(self._forest, inputs, count, address[node])
            after(count, work.ctypes.data, self._prepared)
            for column, node in zip(outputs, code.outputs, strict=True):
                column[start : start + count] = work[code.columns[node], :count]
        return outputs


class CompiledEvaluator(Evaluator):
    """It compiles for its first table, or once it has given a few single answers."""

    _answers = 0

    @cached_property
    def _machine_code(self) -> _MachineCode | None:
        with SETTING_UP:
            return _MachineCode(self) if _can_compile(self.forest) else None

    def one(self, *arguments: float) -> tuple[float, ...]:
        self._answers += 1
        if self._answers <= _ANSWERS_BEFORE_COMPILING or not (code := self._machine_code):
            return super().one(*arguments)
        # From now on, `one` is the machine code itself, with no Python in between.
        vars(self)["one"] = code.one
        return code.one(*arguments)

    def many(self, rows: Array) -> Sequence[Array]:
        code = self._machine_code
        if code is None:
            return super().many(rows)
        self._answers = _ANSWERS_BEFORE_COMPILING  # nothing is left to save by waiting
        return list(code.many(rows))
