"""The optimizers' kernels and memory, which follow from the parameters alone.

They are torch.optim's with their defaults, and bitsandbytes' `AdamW8bit`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

from latpred.errors import QueryError, suggest
from latpred.ops.aten.general import priced_dtype
from latpred.ops.aten.optimizers import optimizer_step
from latpred.ops.aten.tensors import Tensor
from latpred.schedule.kernel import as_op
from latpred.workloads.torch.graph import OPTIMIZER, Graph, Invocation, Node
from latpred.workloads.torch.launches import (
    OPTIMIZER_CALL_COST,
    PARAMETER_COST,
    Launches,
    launches_of,
)
from latpred.workloads.torch.lowering import from_match, kernels_of

_READ_BACK = "aten::_local_scalar_dense"

Tables = Collection[tuple[int, ...]]


def _call(name: str, result: Tensor, *args: Any) -> Invocation:
    return Invocation(f"aten::{name}", args, (result,))


def _norm(x: Tensor, dim: int | None = None) -> Invocation:
    sizes = () if dim is None else _with_one(x.sizes, dim)
    return _call("linalg_vector_norm", Tensor(sizes, x.dtype), x, 2, dim and (dim,))


def _with_one(sizes: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return tuple(1 if at == len(sizes) + dim else size for at, size in enumerate(sizes))


def _transposed(x: Tensor) -> Tensor:
    (*batch, rows, columns), (*outer, row_step, column_step) = x.sizes, x.steps
    return Tensor((*batch, columns, rows), x.dtype, (*outer, column_step, row_step))


def _product(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Invocation:
    result, batched = Tensor((*a.sizes[:-1], b.sizes[-1]), a.dtype), len(a.sizes) > 2
    a, b = (x._replace(strides=x.steps) for x in (a, b))
    if addend is None:
        return _call("bmm" if batched else "mm", result, a, b)
    return _call("baddbmm" if batched else "addmm", result, addend, a, b)


class Optimizer:
    """By default it loops over the parameters, and makes its `calls` for each."""

    fused_twin: str | None = None  # what fused=True would make of it

    def calls(self, parameter: Tensor) -> Iterator[Invocation]:
        raise NotImplementedError

    def state_bytes(self, parameters: list[Tensor]) -> int:
        raise NotImplementedError

    def scratch_bytes(self, parameters: list[Tensor]) -> int:
        """What a step allocates for a moment."""
        return 0

    def launches(self, parameters: list[Tensor]) -> Launches:
        of_each = {parameter: self._launches_of(parameter) for parameter in set(parameters)}
        return [launch for parameter in parameters for launch in of_each[parameter]]

    def _launches_of(self, parameter: Tensor) -> Launches:
        calls, launches = list(self.calls(parameter)), []
        for call in calls:
            node = Node(OPTIMIZER, OPTIMIZER, call, waits=call.operator == _READ_BACK)
            cost = OPTIMIZER_CALL_COST + PARAMETER_COST / len(calls)
            launches += launches_of(node, kernels_of(call, None), cost)
        return launches


class _MultiTensor(Optimizer):
    """torch's fused or foreach kernels, which take many parameters at a time."""

    _STATES: ClassVar = {"adamw": 2, "sgd": 1}  # tensors that it keeps for each parameter

    def __init__(self, algorithm: str, *, fused: bool) -> None:
        self._algorithm, self._fused, self.fused_twin = algorithm, fused, f"{algorithm}_fused"

    def state_bytes(self, parameters: list[Tensor]) -> int:
        return self._STATES[self._algorithm] * sum(x.bytes for x in parameters)

    def scratch_bytes(self, parameters: list[Tensor]) -> int:
        keeps_denominators = self._algorithm == "adamw" and not self._fused
        return sum(x.bytes for x in parameters) if keeps_denominators else 0

    def launches(self, parameters: list[Tensor]) -> Launches:
        by_dtype = defaultdict(list)
        for parameter in parameters:
            by_dtype[parameter.dtype].append(parameter)
        name = self._algorithm + "_fused" * self._fused
        node, launches = Node(OPTIMIZER, OPTIMIZER, Invocation(name, (), ())), []
        for group in by_dtype.values():
            kernel = from_match(optimizer_step(group, self._algorithm, fused=self._fused))
            launches += launches_of(node, (kernel,), PARAMETER_COST * len(group))
        return launches


class _AdamWLoop(Optimizer):
    fused_twin = "adamw_fused"
    # With the number of tensors that each call reads.
    _CALLS = (
        *(("mul_", 1), ("lerp_", 2), ("mul_", 1), ("addcmul_", 2)),
        *(("sqrt", 1), ("div", 1), ("add_", 1), ("addcdiv_", 3)),
    )

    def calls(self, parameter: Tensor) -> Iterator[Invocation]:
        return (_call(name, parameter, *[parameter] * reads) for name, reads in self._CALLS)

    def state_bytes(self, parameters: list[Tensor]) -> int:
        return 2 * sum(x.bytes for x in parameters)

    def scratch_bytes(self, parameters: list[Tensor]) -> int:
        return 2 * max((x.bytes for x in parameters), default=0)


class _AdamW8bit(Optimizer):
    """One kernel for each parameter, after which bitsandbytes waits for the GPU."""

    _LEAST_QUANTISED = 4096  # a smaller tensor keeps its state in fp32
    _BLOCK_VALUES = 256  # that share an fp32 scale
    _HOST_COST = 2.0  # of gathering 20 arguments for a call through ctypes; a rule of thumb

    def state_bytes(self, parameters: list[Tensor]) -> int:
        return 2 * sum(
            4 * x.numel
            if x.numel < self._LEAST_QUANTISED
            else x.numel + 4 * math.ceil(x.numel / self._BLOCK_VALUES)
            for x in parameters
        )

    def _launches_of(self, parameter: Tensor) -> Launches:
        updated = parameter.bytes + self.state_bytes([parameter])
        moved = {"bytes_in": updated + parameter.bytes, "bytes_out": updated}
        # Searching a table for each value's code costs issue slots, as a strided loop does.
        shape: dict[str, Any] = {"numel": parameter.numel, **moved, "pattern": "strided"}
        kernel = as_op("", "elementwise", priced_dtype(parameter), shape, "8-bit AdamW's update")
        node = Node(OPTIMIZER, OPTIMIZER, Invocation("adamw_8bit", (), ()), waits=True)
        return launches_of(node, (kernel,), self._HOST_COST)


class _Adafactor(Optimizer):
    """It keeps the mean squares of a matrix's rows and columns, and reads two norms back."""

    def calls(self, parameter: Tensor) -> Iterator[Invocation]:
        whole, scalar = Tensor(parameter.sizes, parameter.dtype), Tensor((), parameter.dtype)
        read_back = _call("_local_scalar_dense", scalar, scalar)
        yield from (_norm(whole), read_back)
        if len(whole.sizes) > 1:
            rows, columns = self._factors(whole)
            for dim, x in ((-1, rows), (-2, columns)):
                yield _norm(whole, dim)
                yield from (_call("pow_", x, x), _call("div_", x, x), _call("lerp_", x, x, x))
            batch = (math.prod(whole.sizes[:-2]),) if len(whole.sizes) > 2 else ()
            yield _product(*(Tensor((*batch, *x.sizes[-2:]), x.dtype) for x in (rows, columns)))
            mean = Tensor(_with_one(rows.sizes, -2), whole.dtype)
            yield from (_call("mean", mean, rows, (-2,)), _call("clamp_", mean, mean))
            yield _call("div_", whole, whole, mean)
        else:
            yield from (_call(name, whole, whole, whole) for name in ("mul", "lerp_"))
            yield _call("clone", whole, whole)
        yield from (_call(name, whole, whole) for name in ("clamp_", "rsqrt_"))
        yield from (_call("mul_", whole, whole, whole), _norm(whole), read_back)
        yield _call("add_", whole, whole, whole)

    @staticmethod
    def _factors(x: Tensor) -> list[Tensor]:
        if len(x.sizes) < 2:
            return [x]
        return [Tensor(_with_one(x.sizes, dim), x.dtype) for dim in (-1, -2)]

    def state_bytes(self, parameters: list[Tensor]) -> int:
        return sum(factor.bytes for x in parameters for factor in self._factors(x))

    def scratch_bytes(self, parameters: list[Tensor]) -> int:
        """One parameter's update is still held while the next one's is made."""
        sizes = [x.bytes for x in parameters]
        return max(map(sum, zip(sizes, [*sizes[1:], 0], strict=False)), default=0)


class _Muon(Optimizer):
    """It orthogonalises each matrix's momentum in bf16. Stacked experts are a batch of matrices."""

    _NEWTON_SCHULZ_STEPS = 5

    @staticmethod
    def _matrix(x: Tensor) -> Tensor:
        """In bf16, and no taller than it is wide. A filter has a row for each output channel."""
        sizes = x.sizes if len(x.sizes) < 4 else (x.sizes[0], math.prod(x.sizes[1:]))
        matrix = Tensor(sizes, "bf16")
        return _transposed(matrix) if sizes[-2] > sizes[-1] else matrix

    def calls(self, parameter: Tensor) -> Iterator[Invocation]:
        whole, x = Tensor(parameter.sizes, parameter.dtype), self._matrix(parameter)
        half, scalar = whole._replace(dtype="bf16"), Tensor((), "bf16")
        yield from (_call(name, whole, whole, whole) for name in ("lerp_", "lerp"))
        if whole != half:
            yield _call("_to_copy", half, whole)
        yield from (_norm(half), _call("clamp", scalar, scalar), _call("div_", half, half, scalar))
        for _ in range(self._NEWTON_SCHULZ_STEPS):
            yield (square := _product(x, _transposed(x)))
            (gram,) = square.outputs
            yield _product(gram, gram, gram)
            yield (step := _product(gram, x, x))
            (x,) = step.outputs
        yield from (_call("mul_", whole, whole), _call("add_", whole, whole, half))

    def state_bytes(self, parameters: list[Tensor]) -> int:
        return sum(x.bytes for x in parameters)

    def scratch_bytes(self, parameters: list[Tensor]) -> int:
        """The update, two of its bf16 iterates and three Gram matrices."""

        def held(parameter: Tensor) -> int:
            x = self._matrix(parameter)
            return parameter.bytes + 2 * x.bytes + 3 * x.bytes // x.sizes[-1] * x.sizes[-2]

        return max(map(held, parameters), default=0)


OPTIMIZERS: dict[str, Optimizer] = {
    "adamw_fused": _MultiTensor("adamw", fused=True),
    "adamw": _MultiTensor("adamw", fused=False),
    "adamw_loop": _AdamWLoop(),
    "adamw_8bit": _AdamW8bit(),
    "adafactor": _Adafactor(),
    "muon": _Muon(),
    "sgd_fused": _MultiTensor("sgd", fused=True),
    "sgd": _MultiTensor("sgd", fused=False),
}


def check_optimizer(name: object) -> None:
    if name is not None and (not isinstance(name, str) or name not in OPTIMIZERS):
        raise QueryError(f"Unknown optimizer {name!r}. {suggest(name, OPTIMIZERS)}")


def tables_of(graph: Graph) -> Tables:
    """The sizes of its embeddings, which a head over the same vocabulary has too."""
    lookups = (node.call for node in graph.nodes if node.call.operator == "aten::embedding")
    return {call.args[0].sizes for call in lookups}


def _groups(
    name: str, parameters: list[Tensor], tables: Tables
) -> list[tuple[Optimizer, list[Tensor]]]:
    """Muon is for hidden matrices, and its users give the other parameters to AdamW."""
    optimizer, parameters = OPTIMIZERS[name], [x for x in parameters if x.numel]
    if not isinstance(optimizer, _Muon):
        return [(optimizer, parameters)]
    hidden = {x for x in parameters if len(x.sizes) > 1 and x.sizes not in tables}
    return [
        (optimizer, [x for x in parameters if x in hidden]),
        (OPTIMIZERS["adamw_fused"], [x for x in parameters if x not in hidden]),
    ]


def optimizer_launches(name: str, parameters: list[Tensor], tables: Tables = ()) -> Launches:
    groups = _groups(name, parameters, tables)
    return [launch for optimizer, group in groups for launch in optimizer.launches(group)]


def state_bytes(name: str, parameters: list[Tensor], tables: Tables = ()) -> int:
    groups = _groups(name, parameters, tables)
    return sum(optimizer.state_bytes(group) for optimizer, group in groups)


def scratch_bytes(name: str, parameters: list[Tensor], tables: Tables = ()) -> int:
    groups = _groups(name, parameters, tables)
    return max(optimizer.scratch_bytes(group) for optimizer, group in groups)
