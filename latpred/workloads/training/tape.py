"""Records one GPU's part in one block of a model, such as a layer, as autograd would.

Each operation adds its forward launches, its backward ones, and the bytes that it saves for those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from latpred.errors import QueryError
from latpred.ops.query import ShapeValue
from latpred.schedule.kernel import Kernel, as_op
from latpred.schedule.launches import (
    COMMUNICATION,
    COMPUTE,
    After,
    Item,
    Launch,
    Schedule,
    Stream,
    map_kernels,
)
from latpred.schedule.network import spanned
from latpred.workloads.torch.graph import BACKWARD, FORWARD
from latpred.workloads.torch.launches import GAP_MS
from latpred.workloads.training.layout import TrainingLayout
from latpred.workloads.training.recipe import Recipe

HALF_BYTES, FULL_BYTES = 2, 4  # of a 16-bit value and of an fp32 one
_COLLECTIVE_SM_SHARE = 0.2  # NCCL runs 16 to 32 channels, each on an SM of its own
Ranks = range | tuple[int, ...]
Launches = list[Item[Kernel]]


class Weight(NamedTuple):
    """One GPU's part of a parameter."""

    sizes: tuple[int, ...]
    trained: bool
    element_bytes: float = HALF_BYTES
    of_experts: bool = False
    in_fp8: bool = False  # it is cast to fp8 for its GEMMs
    is_table: bool = False  # an embedding or lm_head

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> float:
        return self.numel * self.element_bytes


class Move(NamedTuple):
    """A kernel that only streams memory, by the bytes that it reads and writes for each value."""

    bytes_in: float
    bytes_out: float
    pattern: str = "contiguous"


COPY, ADD = Move(2, 2), Move(4, 2)
WIDEN, NARROW = Move(2, 4, "cast"), Move(4, 2, "cast")


def launch(
    kernel: Kernel, after: After = (COMMUNICATION,), host_cost: float = 1.0
) -> Launch[Kernel]:
    """By default a kernel waits for the collectives before it."""
    return Launch(kernel, COMPUTE, after, host_cost, GAP_MS)


def moving(name: str, dtype: str, numel: float, *moves: Move) -> list[Launch[Kernel]]:
    launches = []
    for bytes_in, bytes_out, pattern in moves:
        shape: dict[str, ShapeValue] = {
            "numel": math.ceil(numel),
            "bytes_in": math.ceil(numel * bytes_in),
            "bytes_out": max(math.ceil(numel * bytes_out), 1),
            "pattern": pattern,
        }
        launches.append(launch(as_op(name, "elementwise", dtype, shape)))
    return launches


def communicate(kernel: Kernel, ranks: Ranks, stream: Stream = COMMUNICATION) -> Launch[Kernel]:
    """It starts once the kernels before it have ended."""
    kernel = kernel._replace(ranks=ranks, backend="nccl")
    return Launch(kernel, stream, (COMPUTE._replace(rank=stream.rank),), 1.0, GAP_MS)


def collective(
    name: str, op: str, dtype: str, whole_bytes: float, ranks: Ranks, stream: Stream = COMMUNICATION
) -> list[Launch[Kernel]]:
    """Nothing among one GPU. Only the bytes matter, so they are counted as 16-bit values."""
    if len(ranks) < 2 or not whole_bytes:
        return []
    shape = {"numel": math.ceil(whole_bytes / HALF_BYTES), "gpus": len(ranks)}
    launched = communicate(as_op(name, op, dtype, shape), ranks, stream)
    return [launched._replace(sm_share=_COLLECTIVE_SM_SHARE)]


def beside(launches: Sequence[Launch[Kernel]]) -> list[Launch[Kernel]]:
    """These kernels run while the last collective does."""
    return [each._replace(after=()) for each in launches]


def in_phase(schedule: Schedule[Kernel], phase: str) -> Schedule[Kernel]:
    return map_kernels(schedule, lambda kernel: kernel._replace(phase=phase))


class Piece:
    """A finished tape: a layer, the embedding or the head, for one micro-batch."""

    def __init__(self, tape: Tape) -> None:
        self.forward = in_phase(tape.forward, FORWARD)
        self.backward = in_phase(tape.backward, BACKWARD)
        self.saved_bytes, self.peak_bytes = tape.saved_bytes, tape.peak_bytes
        self.flops, self.weights = tape.flops, tuple(tape.weights)
        self.trained_values = sum(weight.numel for weight in self.weights if weight.trained)


class Tape:
    def __init__(self, recipe: Recipe, layout: TrainingLayout) -> None:
        self.recipe, self.layout = recipe, layout
        self.model, self.style, self.framework = recipe.model, recipe.model.style, recipe.framework
        self.seq = recipe.seq // layout.cp
        self.tokens = layout.micro_batch * self.seq
        # The tokens that it has between the GEMMs, and their values.
        self.rows = self.tokens // layout.tp if layout.splits_sequence else self.tokens
        self.numel = self.rows * self.model.hidden
        self.tensor_ranks = self._slowest(layout.tp, 1)
        self.context_ranks = self._slowest(layout.cp, layout.tp)
        self.expert_ranks = self._slowest(layout.ep, layout.tp)
        self.forward: Launches = []
        self.backward: Launches = []
        self.weights: list[Weight] = []
        self.saved_bytes = 0.0
        self.peak_bytes = 0.0  # at any moment of either pass, with what it has saved by then
        self.flops = 0.0  # that the model needs, in both passes
        self.recomputed = 0  # how many of the forward launches it takes to make all that is saved

    def _slowest(self, size: int, stride: int) -> range:
        """Of the groups of so many ranks, the one that spans the most nodes. All wait for it."""
        span, node_gpus = size * stride, self.recipe.node_gpus
        starts = range(0, max(min(self.layout.gpus, math.lcm(span, node_gpus)) - span, 0) + 1, span)
        groups = (range(start, start + span, stride) for start in starts)
        return max(groups, key=lambda ranks: spanned(ranks, node_gpus))

    def record(
        self,
        forward: Schedule[Kernel] = (),
        backward: Schedule[Kernel] = (),
        *,
        saved_bytes: float = 0.0,
        scratch_bytes: float = 0.0,
    ) -> None:
        """One operation. Its backward launches go before those of every earlier one."""
        self.forward += forward
        self.backward[:0] = backward
        self.saved_bytes += saved_bytes
        self.peak_bytes = max(self.peak_bytes, self.saved_bytes + scratch_bytes)
        if saved_bytes:
            self.recomputed = len(self.forward)

    def op(
        self, name: str, op: str, *, dtype: str = "", stands_for: str = "", **shape: ShapeValue
    ) -> Launch[Kernel]:
        return launch(as_op(name, op, dtype or self.recipe.dtype, shape, stands_for))

    def moving(self, name: str, numel: float, *moves: Move) -> list[Launch[Kernel]]:
        return moving(name, self.recipe.dtype, numel, *moves)

    def collective(
        self, name: str, op: str, numel: float, ranks: range | None = None
    ) -> list[Launch[Kernel]]:
        """Of 16-bit values, among the tensor-parallel GPUs unless `ranks` are given."""
        ranks = ranks or self.tensor_ranks
        return collective(name, op, self.recipe.dtype, HALF_BYTES * numel, ranks)

    def add_weight(self, *sizes: int, is_table: bool = False) -> None:
        """One that LoRA freezes, and that is never quantised."""
        self.weights.append(Weight(sizes, trained=not self.recipe.lora_rank, is_table=is_table))

    def split(self, width: int, what: str) -> int:
        if width % self.layout.tp:
            raise QueryError(f"tp={self.layout.tp} must divide the model's {what}, {width}.")
        return width // self.layout.tp
