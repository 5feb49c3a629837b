"""A pass through a chunk of layers, with the weights and gradients that replicas exchange."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import Block, Launch, Repeat, Stream, Wait
from latpred.workloads.torch.graph import BACKWARD
from latpred.workloads.training.layout import TrainingLayout
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.stages import Chunk
from latpred.workloads.training.tape import (
    ADD,
    FULL_BYTES,
    Launches,
    Move,
    Piece,
    Weight,
    collective,
    in_phase,
    moving,
)

DATA = Stream("data parallel")
_GATHERED = "gathered"


class Exchanges(NamedTuple):
    """What a pass does for each piece, besides running it."""

    gathers: bool = False  # its weights, while the piece before it runs
    reduces: bool = False  # its gradients, while the next one runs
    is_first: bool = False  # a backward pass that finds no gradients to add to


def gradient_bytes(recipe: Recipe, weight: Weight) -> float:
    if not weight.trained:
        return 0.0
    return weight.numel * (FULL_BYTES if recipe.framework.master_weights else weight.element_bytes)


class Replicas:
    """The GPUs that hold the same weights, or under ZeRO each a shard of them."""

    def __init__(self, recipe: Recipe, layout: TrainingLayout) -> None:
        self.recipe, self.layout = recipe, layout
        framework, zero = recipe.framework, layout.zero
        self.are_several = len(layout.replica_ranks(of_experts=False)) > 1
        self.overlaps = zero > 1 or (
            framework.overlaps_gradients and (zero == 0 or framework.overlaps_zero_1)
        )
        # A stage does not wait for its first micro-batch to ask for the updated weights.
        self.gathers_ahead = self.overlaps and zero in (1, 2) and layout.pp > 1
        self._backwards: dict[tuple[Piece, bool], Launches] = {}

    def count(self, weight: Weight) -> int:
        return len(self.layout.replica_ranks(of_experts=weight.of_experts))

    def exchanges(self, *, backward: bool, is_first: bool, is_last: bool) -> Exchanges:
        """For the pass of a step's first micro-batch, of its last, or of one between."""
        zero, now = self.layout.zero, self.are_several and self.overlaps
        if not backward:
            return Exchanges(now and (zero == 3 or (zero > 0 and is_first and self.layout.pp == 1)))
        is_first = is_first and not self.recipe.framework.keeps_gradients
        return Exchanges(now and zero == 3, now and (zero > 1 or is_last), is_first)

    def gather(self, weights: Iterable[tuple[Weight, int]], rank: int = 0) -> list[Launch[Kernel]]:
        """So many of each. Below ZeRO-3 only those that were updated travel."""
        everything = self.layout.zero == 3
        sizes = [(x, count * x.bytes) for x, count in weights if x.trained or everything]
        return self._among("weight_gather", "all_gather", sizes, rank)

    def reduce(self, weights: Iterable[tuple[Weight, int]], rank: int = 0) -> list[Launch[Kernel]]:
        sizes = [(x, count * gradient_bytes(self.recipe, x)) for x, count in weights]
        op = "reduce_scatter" if self.layout.zero else "all_reduce"
        return self._among("gradient_reduce", op, sizes, rank)

    def _among(
        self, name: str, op: str, sizes: list[tuple[Weight, float]], rank: int
    ) -> list[Launch[Kernel]]:
        launches = []
        for of_experts in (False, True):
            whole_bytes = sum(size for weight, size in sizes if weight.of_experts == of_experts)
            ranks = self.layout.replica_ranks(of_experts=of_experts)
            stream = DATA._replace(rank=rank)
            launches += collective(name, op, self.recipe.dtype, whole_bytes, ranks, stream)
        return launches

    def forward_pass(self, chunk: Chunk, exchanges: Exchanges) -> Launches:
        return self._pass(chunk, exchanges, backward=False, rank=0)

    def backward_pass(self, chunk: Chunk, exchanges: Exchanges, rank: int = 0) -> Launches:
        return self._pass(chunk[::-1], exchanges, backward=True, rank=rank)

    def _pass(self, pieces: Chunk, exchanges: Exchanges, *, backward: bool, rank: int) -> Launches:
        def gather(piece: Piece | None) -> Launches:
            if not (piece and exchanges.gathers):
                return []
            launches = self.gather(((x, 1) for x in piece.weights), rank)
            return [each._replace(event=_GATHERED) for each in launches]

        items: Launches = [Wait(host_cost=self.recipe.framework.pass_host_cost, rank=rank)]
        items += gather(pieces[0] if pieces else None)
        following = (*pieces[1:], None) if exchanges.gathers else (None,) * len(pieces)
        for (piece, after_it), alike in itertools.groupby(zip(pieces, following, strict=False)):
            each: Launches = [Block((), rank, (_GATHERED,))] if exchanges.gathers else []
            each += gather(after_it)
            body = self._backward(piece, exchanges.is_first) if backward else piece.forward
            each.append(Block(body, rank))
            if exchanges.reduces:
                each += self.reduce(((x, 1) for x in piece.weights), rank)
            items.append(Repeat(len(list(alike)), each))
        return items

    def _backward(self, piece: Piece, is_first: bool) -> Launches:
        if (piece, is_first) not in self._backwards:
            added = in_phase(self._accumulate(piece, is_first), BACKWARD)
            self._backwards[piece, is_first] = [*piece.backward, *added]
        return self._backwards[piece, is_first]

    def _accumulate(self, piece: Piece, is_first: bool) -> list[Launch[Kernel]]:
        """Adding a piece's 16-bit gradients to the earlier micro-batches', a tensor at a time."""
        framework, numel = self.recipe.framework, piece.trained_values
        if (
            framework.accumulates_in_gemm
            or not numel
            or (is_first and not framework.master_weights)
        ):
            return []
        move = ADD
        if framework.master_weights:
            # Where the sums are sharded, it only widens them here.
            move = Move(2, 4) if is_first or self.layout.zero > 1 else Move(6, 4)
        [kernel] = moving("gradient_add", self.recipe.dtype, numel, move)
        return [kernel._replace(host_cost=sum(x.trained for x in piece.weights) / 2)]
