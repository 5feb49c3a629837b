"""Activations, binary ops, and `elementwise`, which prices any other kernel by its bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, fused, layer_constants, streaming
from latpred.ops.base import (
    BACKWARD,
    MAX_NUMEL,
    Constant,
    Constants,
    Cost,
    CostModel,
    Field,
    FitHints,
    Op,
    Shape,
    Work,
)
from latpred.ops.streaming import StreamingKernel

BLOCK_VALUES = 1024
_NUMEL = Field("numel", maximum=MAX_NUMEL)
_MAX_BYTES = 64 * MAX_NUMEL

_VECTORISED = streaming.CONSTANTS | {
    "block_clocks": Constant.near(150.0, "Issue cost of a block"),
    "math_clocks": Constant.near(100.0, "Its further cost with a transcendental function"),
    "block_latency": Constant.near(300.0, "Clocks of a lone block"),
    "math_latency": Constant.near(700.0, "Its further clocks with a transcendental function"),
    "cold_latency": Constant.near(900.0, "Its further clocks with an operand in DRAM"),
}


def _vectorised(
    xp: Any, numel: Value, moved: Value, cold: Value, math: Value, hw: Hardware, k: Constants
) -> Cost:
    """Torch's kernel for contiguous operands. `cold` of its `moved` bytes are not in L2."""
    latency = k.block_latency + math * k.math_latency + xp.where(cold > 0, k.cold_latency, 0.0)
    blocks = xp.ceil(numel / BLOCK_VALUES)
    kernel = StreamingKernel(
        blocks, latency, k.block_clocks + math * k.math_clocks, moved - cold, cold
    )
    features = {"bytes_per_value": moved / numel, "cold_share": cold / moved, "math": math}
    return streaming.cost(xp, [kernel], hw, k, float(BLOCK_VALUES), **features)


class _Pointwise(Op):
    kind = "elementwise"
    family_fields = ("numel",)
    pools_dtypes = True
    constants = _VECTORISED


class Binary(_Pointwise):
    fields = (_NUMEL,)

    def __init__(self, name: str, neighbours: tuple[str, ...]) -> None:
        self.name = name
        self.neighbours = neighbours

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        return Work(s.numel, 3 * s.numel * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        return _vectorised(
            xp, s.numel, self.work(xp, s, hw.element_bytes).bytes, cold=0.0, math=0.0, hw=hw, k=k
        )


class Activation(_Pointwise):
    """Going backward, it reads the gradient and what the forward pass saved."""

    fields = (_NUMEL, BACKWARD)
    variants = ("the op", "the backward pass")

    def __init__(self, name: str, flops: int, neighbours: tuple[str, ...]) -> None:
        """`flops` for each value, where a transcendental function counts as one."""
        self.name = name
        self.flops = flops
        self.neighbours = neighbours

    def variant(self, s: Shape) -> Value:
        return 1 * (s.backward > 0)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        flops = self.flops * (1 + s.backward) * s.numel
        return Work(flops, (2 + s.backward) * s.numel * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        moved = self.work(xp, s, hw.element_bytes).bytes
        saved = s.backward * s.numel * hw.element_bytes
        return _vectorised(xp, s.numel, moved, saved, float(self.flops > 1), hw, k)


class SiluMul(_Pointwise):
    """An activation, and its product with a second input."""

    name = "silu_mul"
    fields = (_NUMEL,)
    neighbours = ("gelu", "mul", "add", "relu")
    constants = fused.CONSTANTS

    def is_apart(self, backend: object, variant: int) -> bool:
        """Eager torch runs it as two kernels, where every tuned stack has one."""
        return backend == "torch" or super().is_apart(backend, variant)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        return Work(5 * s.numel, 3 * s.numel * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        moved, blocks = self.work(xp, s, hw.element_bytes).bytes, xp.ceil(s.numel / BLOCK_VALUES)
        return fused.cost(xp, moved, blocks, float(BLOCK_VALUES), hw, k)


class _Pattern(NamedTuple):
    """Where the fitted constants of one way of indexing memory start."""

    floors: float
    value_clocks: float  # issue cost
    passes: float  # over the least traffic


_PATTERNS = {
    "memcpy": _Pattern(floors=0.8, value_clocks=0.05, passes=1.0),
    "cast": _Pattern(floors=2.0, value_clocks=0.6, passes=1.0),
    "strided": _Pattern(floors=1.5, value_clocks=0.7, passes=1.0),
    "transposed": _Pattern(floors=1.3, value_clocks=1.7, passes=1.9),
    "concat": _Pattern(floors=1.3, value_clocks=0.3, passes=1.0),
    "dropout": _Pattern(floors=1.6, value_clocks=0.4, passes=1.0),
    "gather": _Pattern(floors=1.3, value_clocks=0.3, passes=1.0),
    "scatter": _Pattern(floors=5.0, value_clocks=0.1, passes=1.0),
    "pool": _Pattern(floors=3.3, value_clocks=1.2, passes=1.0),
    "pool_backward": _Pattern(floors=3.0, value_clocks=3.5, passes=1.0),
    "group_norm": _Pattern(floors=5.0, value_clocks=1.5, passes=1.5),
    "group_norm_backward": _Pattern(floors=7.0, value_clocks=1.8, passes=1.7),
}
PATTERNS = ("contiguous", *_PATTERNS)
# No query names these two: `Indexed.cost` picks them for a cast or a scatter by its sizes.
_CASES = _PATTERNS | {
    "narrowing_cast": _Pattern(floors=1.1, value_clocks=0.1, passes=1.0),
    "sorted_scatter": _Pattern(floors=45.0, value_clocks=0.1, passes=1.3),
}
_SORTS_FROM_BYTES = 1.2e6  # torch sorts over 3,072 indices, which at usual widths is about this


class Indexed(CostModel):
    """Kernels that compute an address for each value, and so are often limited by issue."""

    tag = "indexed"
    constants: Mapping[str, Constant] = {
        **streaming.CONSTANTS,
        **formula_parts.constants_by_case(_CASES),
        **layer_constants.INDEXED,
    }

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        narrows = (s.pattern == PATTERNS.index("cast")) & (s.bytes_out < s.bytes_in)
        sorts = (s.pattern == PATTERNS.index("scatter")) & (s.bytes_in > _SORTS_FROM_BYTES)
        case = xp.where(narrows, len(_PATTERNS), xp.where(sorts, len(_PATTERNS) + 1, s.pattern - 1))
        own = formula_parts.of_case(xp, _CASES, case, k)
        moved = s.bytes_in + s.bytes_out
        kernel = StreamingKernel(
            blocks=s.numel / BLOCK_VALUES,
            latency_clocks=1.0,
            issue_clocks=own.value_clocks * BLOCK_VALUES,
            warm_bytes=own.passes * moved,
            floors=own.floors,
        )
        return indexed_cost(xp, kernel, s, hw, k)


def indexed_cost(xp: Any, kernel: StreamingKernel, s: Shape, hw: Hardware, k: Constants) -> Cost:
    """`s` is the kernel as an `elementwise` one, whose trees other ops may borrow."""
    moved = s.bytes_in + s.bytes_out
    features = {"bytes_per_value": moved / s.numel, "read_share": s.bytes_in / moved}
    features |= {"numel": s.numel, "pattern": s.pattern}
    return streaming.cost(xp, [kernel], hw, k, float(BLOCK_VALUES), **features)


class Elementwise(_Pointwise):
    """A kernel over `numel` values that reads and writes so many bytes, in a `pattern`."""

    name = "elementwise"
    fields = (
        _NUMEL,
        Field("bytes_in", "count", maximum=_MAX_BYTES),
        Field("bytes_out", maximum=_MAX_BYTES),
        Field("pattern", "choice", "contiguous", choices=PATTERNS),
    )
    variants = ("the op", "a pattern other than contiguous")
    neighbours = ("add", "mul", "relu", "gelu", "silu")
    fit_hints = FitHints(hidden_from_trees=("bytes_in", "bytes_out"))

    def variant(self, s: Shape) -> Value:
        return 1 * (s.pattern > 0)

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        return Indexed() if variant else self

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        return Work(s.numel, s.bytes_in + s.bytes_out)

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        # A gather may read the same few rows again and again.
        gather = s.pattern == PATTERNS.index("gather")
        return Work(s.numel, xp.where(gather, 0.0, s.bytes_in) + s.bytes_out)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        # Its arithmetic is unknown, unless it has no input to do any on.
        math = xp.where(s.bytes_in > 0, 0.5, 0.0)
        return _vectorised(xp, s.numel, s.bytes_in + s.bytes_out, 0.0, math, hw, k)


ELEMENTWISE_OPS = (
    Binary("add", neighbours=("mul", "silu_mul", "gelu", "relu", "silu", "elementwise")),
    Binary("mul", neighbours=("add", "silu_mul", "gelu", "relu", "silu", "elementwise")),
    Activation("gelu", 5, neighbours=("relu", "silu_mul", "add", "mul", "silu", "elementwise")),
    Activation("relu", 1, neighbours=("add", "gelu", "mul", "silu_mul", "silu", "elementwise")),
    Activation("silu", 4, neighbours=("gelu", "relu", "add", "mul", "elementwise")),
    SiluMul(),
    Elementwise(),
)
