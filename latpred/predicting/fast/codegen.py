"""LLVM code for a formula's graph.

Much of a graph reads only the parameters: the GPU's figures and the fitted constants. `@prepare`
works that part out once. `@one` does the rest for one shape. For a table, `@before` and `@after` do
what precedes and follows the trees, on several rows in each instruction, and round as `@one` does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from latpred.core.locks import cached_property
from latpred.predicting.fast.llvm_text import constants, each, exactly, load, loop, splat, store
from latpred.predicting.fast.packed import INPUT_GROUP
from latpred.predicting.model.graph import CONSTANT, INPUT, TREES, Node

_ROWS_AT_A_TIME = 8  # of a table: the doubles of an AVX-512 register

# The C library's functions, with their numbers of arguments.
_INTRINSICS = {"ceil": 1, "floor": 1, "sqrt": 1, "log": 1, "exp": 1, "pow": 2}
# The instructions of each operation. {out} is its result, and {0}, {1} and {2} its operands.
_INSTRUCTIONS = {
    "add": "{out} = fadd {real} {0}, {1}",
    "subtract": "{out} = fsub {real} {0}, {1}",
    "multiply": "{out} = fmul {real} {0}, {1}",
    "divide": "{out} = fdiv {real} {0}, {1}",
    "negative": "{out} = fneg {real} {0}",
    "less": "{out} = fcmp olt {real} {0}, {1}",
    "less_equal": "{out} = fcmp ole {real} {0}, {1}",
    "equal": "{out} = fcmp oeq {real} {0}, {1}",
    "not_equal": "{out} = fcmp une {real} {0}, {1}",
    "logical_and": "{out} = and {flag} {0}, {1}",
    "logical_or": "{out} = or {flag} {0}, {1}",
    "where": "{out} = select {flag} {0}, {real} {1}, {real} {2}",
    "minimum": "{out}.first = fcmp olt {real} {0}, {1}\n"
    "{out} = select {flag} {out}.first, {real} {0}, {real} {1}",
    "maximum": "{out}.first = fcmp ogt {real} {0}, {1}\n"
    "{out} = select {flag} {out}.first, {real} {0}, {real} {1}",
    "power": "{out} = call {real} @llvm.pow.{suffix}({real} {0}, {real} {1})",
    **{
        name: f"{{out}} = call {{real}} @llvm.{name}.{{suffix}}({{real}} {{0}})"
        for name in ("ceil", "floor", "sqrt", "log", "exp")
    },
}
_GIVE_FLAGS = {"less", "less_equal", "equal", "not_equal", "logical_and", "logical_or"}


class _Lanes:
    """The types and constants of code that works on `count` rows at once."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.real, self.flag = (
            kind if count == 1 else f"<{count} x {kind}>" for kind in ("double", "i1")
        )
        self.suffix = "f64" if count == 1 else f"v{count}f64"

    def declarations(self) -> str:
        return "\n".join(
            f"declare {self.real} @llvm.{name}.{self.suffix}({', '.join([self.real] * count)})"
            for name, count in _INTRINSICS.items()
        )

    def constant(self, number: float) -> str:
        bits = exactly(number)
        return bits if self.count == 1 else constants("double", self.count, bits)

    def load_for_all(self, name: str, array: str, slot: int) -> str:
        """One number, the same in every row."""
        if self.count == 1:
            return load(name, "double", array, slot)
        one = load(f"{name}.one", "double", array, slot)
        return f"{one}\n{splat(name, 'double', self.count, f'%{name}.one')}"


def _for_python(fields: int, outputs: int) -> str:
    """`@one`, from numbers to a tuple. Its owner is a tuple that starts with the context."""
    places = "".join(f", ptr %field{at}" for at in range(fields))
    results = "".join(f", double %output{at}" for at in range(outputs))
    return f"""
declare i32 @PyArg_ParseTuple(ptr, ptr, ...)
declare ptr @Py_BuildValue(ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
@takes = private constant [{fields + 1} x i8] c"{"d" * fields}\\00"
@gives = private constant [{outputs + 3} x i8] c"({"d" * outputs})\\00"
define ptr @one_for_python(ptr %owner, ptr %arguments) {{
  %shape = alloca [{fields} x double]
  %answer = alloca [{outputs} x double]
  {each("%field# = getelementptr double, ptr %shape, i64 #", fields)}
  %parsed = call i32 (ptr, ptr, ...) @PyArg_ParseTuple(ptr %arguments, ptr @takes{places})
  %failed = icmp eq i32 %parsed, 0
  br i1 %failed, label %raise, label %run
raise:
  ret ptr null
run:
  %bytes = call ptr @PyTuple_GetItem(ptr %owner, i64 0)
  %context = call ptr @PyBytes_AsString(ptr %bytes)
  call void @one(ptr %shape, ptr %context, ptr %answer)
  {each(load("output#", "double", "%answer", "#"), outputs)}
  %tuple = call ptr (ptr, ...) @Py_BuildValue(ptr @gives{results})
  ret ptr %tuple
}}"""


class GraphCode:
    """The functions for a graph, whose inputs lie in two arrays in the order of the given names.

    Nodes go by their positions in the graph. A truth value is stored as 0.0 or 1.0. A table's
    columns lie `stride` numbers apart.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        shape: Sequence[str],
        parameters: Sequence[str],
        stride: int,
    ) -> None:
        self._nodes, self.outputs, self._stride = nodes, outputs, stride
        self._parameters, self._field_count = parameters, len(shape)
        needed = set(self.outputs)
        for at in reversed(range(len(nodes))):
            needed.update(self.operands(at) if at in needed else ())
        inputs = {node[1]: at for at, node in enumerate(nodes) if node[0] == INPUT}
        # The field that each of the shape's nodes reads.
        self.fields = {inputs[name]: at for at, name in enumerate(shape) if name in inputs}
        self.trees = [at for at in sorted(needed) if nodes[at][0] == TREES]
        self.width = max((len(self.operands(at)) for at in self.trees), default=0)
        self._varying = self._downstream([*self.fields, *self.trees], needed)
        self._fixed = sorted(needed.difference(self._varying))
        self.prepared = [at for at in self._read_by(self._varying) if not self._is_constant(at)]

        after_trees = self._downstream(self.trees, needed)
        self._after = [at for at in after_trees if at not in self.trees]
        self._before = sorted(set(self._varying).difference(after_trees, self.fields))
        handed_on = [at for at in self._read_by(after_trees) if at in self._varying]
        tree_inputs = [node for at in self.trees for node in self.operands(at)]
        if set(tree_inputs).intersection(after_trees):
            raise ValueError("a tree reads another's result, which takes more than two passes")
        kept = dict.fromkeys([*self.fields, *tree_inputs, *handed_on, *self.trees, *self.outputs])
        self.columns = {at: column for column, at in enumerate(kept)}  # of a table's work space

    def operands(self, at: int) -> Sequence[int]:
        node = self._nodes[at]
        return () if node[0] in (INPUT, CONSTANT) else node[1:]

    def _is_constant(self, at: int) -> bool:
        return bool(self._nodes[at][0] == CONSTANT)

    def _downstream(self, sources: Iterable[int], needed: set[int]) -> list[int]:
        reached = needed.intersection(sources)
        for at in sorted(needed):
            if not reached.isdisjoint(self.operands(at)):
                reached.add(at)
        return sorted(reached)

    def _read_by(self, nodes: Sequence[int]) -> list[int]:
        """The other nodes that these need, or that are outputs."""
        read = {*self.outputs, *(node for at in nodes for node in self.operands(at))}
        return sorted(read.difference(nodes))

    def _name(self, at: int, lanes: _Lanes) -> str:
        return lanes.constant(self._nodes[at][1]) if self._is_constant(at) else f"%v{at}"

    def _instruction(self, at: int, lanes: _Lanes) -> str:
        operation, out = self._nodes[at][0], f"%v{at}"
        operands = [self._name(node, lanes) for node in self.operands(at)]
        if operation != TREES:
            return _INSTRUCTIONS[operation].format(*operands, out=out, **vars(lanes))
        lines = [store(x, "double", "%inputs", i, f"v{at}.{i}") for i, x in enumerate(operands)]
        return "\n".join([*lines, f"{out} = call double %walk(ptr %inputs, ptr %forest)"])

    def _stored(self, at: int, lanes: _Lanes, array: str, slot: int) -> str:
        value, label, lines = self._name(at, lanes), f"{array[1:]}.{slot}.out", []
        if self._nodes[at][0] in _GIVE_FLAGS:
            lines.append(f"%{label}.real = uitofp {lanes.flag} {value} to {lanes.real}")
            value = f"%{label}.real"
        return "\n".join([*lines, store(value, lanes.real, array, slot, label)])

    def _steps(
        self,
        nodes: Sequence[int],
        lanes: _Lanes,
        given: tuple[str, Mapping[int, int]],
        results: tuple[str, Iterable[tuple[int, int]]],
    ) -> Iterator[str]:
        """Work out `nodes`. `given` and `results` are arrays, and the slots of nodes in them."""
        known: set[int] = set()
        prepared = {at: slot for slot, at in enumerate(self.prepared)}

        def fetch(at: int) -> Iterator[str]:
            # Just before its first use, so that it does not take up a register until then.
            if at in known or self._is_constant(at):
                return
            known.add(at)
            is_flag = self._nodes[at][0] in _GIVE_FLAGS
            name = f"v{at}.real" if is_flag else f"v{at}"
            if at in given[1]:
                yield load(name, lanes.real, given[0], given[1][at])
            else:
                yield lanes.load_for_all(name, "%prepared", prepared[at])
            if is_flag:
                yield f"%v{at} = fcmp one {lanes.real} %{name}, zeroinitializer"

        for at in nodes:
            for operand in self.operands(at):
                yield from fetch(operand)
            yield self._instruction(at, lanes)
            known.add(at)
        for at, slot in results[1]:
            yield from fetch(at)
            yield self._stored(at, lanes, results[0], slot)

    def _prepare(self) -> str:
        inputs = [at for at in self._fixed if self._nodes[at][0] == INPUT]
        given = {at: self._parameters.index(self._nodes[at][1]) for at in inputs}
        nodes = [at for at in self._fixed if self.operands(at)]
        results = ((at, slot) for slot, at in enumerate(self.prepared))
        steps = self._steps(nodes, _Lanes(1), ("%parameters", given), ("%prepared", results))
        return "\n".join(steps)

    @cached_property
    def single_source(self) -> str:
        """`@prepare(parameters, prepared)`, `@one(shape, context, answer)` and `@each(rows, ...)`.

        The context holds the addresses of `walk_one`'s function and of the prepared numbers, and
        then the forest's header. `@each` is `@one` for each row of an array.
        """
        lanes, nodes = _Lanes(1), [at for at in self._varying if at not in self.fields]
        results = ((at, slot) for slot, at in enumerate(self.outputs))
        body = "\n".join(self._steps(nodes, lanes, ("%shape", self.fields), ("%answer", results)))
        row = f"""
  %shape = getelementptr [{self._field_count} x double], ptr %shapes, i64 %row
  %answer = getelementptr [{len(self.outputs)} x double], ptr %answers, i64 %row
  call void @one(ptr %shape, ptr %context, ptr %answer)"""
        return f"""{lanes.declarations()}
define void @prepare(ptr %parameters, ptr %prepared) noinline optnone {{
  {self._prepare()}
  ret void
}}
define void @one(ptr %shape, ptr %context, ptr %answer) {{
  %inputs = alloca [{self.width + INPUT_GROUP} x double]
  {load("walk", "ptr", "%context", 0)}
  {load("prepared", "ptr", "%context", 1)}
  %forest = getelementptr ptr, ptr %context, i64 2
  {body}
  ret void
}}
define void @each(i64 %rows, ptr %shapes, ptr %context, ptr %answers) {{
  {loop("row", "%rows", row)}
  ret void
}}{_for_python(self._field_count, len(self.outputs))}"""

    def _pass(self, name: str, nodes: Sequence[int], kept: Iterable[int]) -> str:
        lanes = _Lanes(_ROWS_AT_A_TIME)
        slots = {at: column * self._stride // lanes.count for at, column in self.columns.items()}
        given = {at: slots[at] for at in self._varying if at in slots}
        results = [(at, slots[at]) for at in kept]
        lines = ["%cells = getelementptr double, ptr %columns, i64 %row"]
        lines += self._steps(nodes, lanes, ("%cells", given), ("%cells", results))
        rows = loop("row", "%rows", "\n".join(lines), step=lanes.count)
        return f"define void @{name}(i64 %rows, ptr %columns, ptr %prepared) {{{rows}\nret void\n}}"

    @cached_property
    def table_source(self) -> str:
        """`@before` and `@after(rows, columns, prepared)`."""
        late = [at for at in self.columns if at in self._after]
        early = [at for at in self.columns if at not in (*late, *self.trees, *self.fields)]
        return "\n".join(
            [
                _Lanes(_ROWS_AT_A_TIME).declarations(),
                self._pass("before", self._before, early),
                self._pass("after", self._after, late),
            ]
        )
