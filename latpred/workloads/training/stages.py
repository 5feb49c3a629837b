"""Which pieces of a model each stage of a pipeline holds."""

from __future__ import annotations

import itertools
from collections import Counter

from latpred.core.locks import cached_property
from latpred.workloads.training.blocks import pieces_of
from latpred.workloads.training.layout import TrainingLayout
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.tape import Piece, Weight

Chunk = tuple[Piece, ...]  # that a pass goes through, in the forward order


class Stages:
    """Chunk `c` of a model lies on stage `c % pp`."""

    def __init__(self, recipe: Recipe, layout: TrainingLayout) -> None:
        layout.check(recipe)
        self.recipe, self.layout = recipe, layout
        self.pieces = pieces = pieces_of(recipe, layout)
        balances = recipe.framework.balances_head and layout.virtual_stages == 1
        self.layer_counts = (
            _counts_by_work(pieces, layout.pp)
            if balances
            else _even_counts(len(pieces) - 2, layout.chunks)
        )
        ends = [0, *(1 + end for end in itertools.accumulate(self.layer_counts[:-1])), len(pieces)]
        self.chunks = [pieces[start:end] for start, end in itertools.pairwise(ends)]

    def chunks_of(self, stage: int) -> list[Chunk]:
        return self.chunks[stage :: self.layout.pp]

    @cached_property
    def piece_counts(self) -> list[Counter[Piece]]:
        return [Counter(itertools.chain(*self.chunks_of(x))) for x in range(self.layout.pp)]

    def weights_of(self, stage: int) -> Counter[Weight]:
        weights: Counter[Weight] = Counter()
        for piece, count in self.piece_counts[stage].items():
            for weight in piece.weights:
                weights[weight] += count
        return weights

    @property
    def flops(self) -> float:
        """That the model needs in a step. Work that GPUs repeat counts once."""
        layout = self.layout
        sequences = layout.dp * layout.grad_accum * layout.micro_batch
        return sequences * sum(piece.flops for piece in pieces_of(self.recipe, TrainingLayout()))


def _even_counts(layers: int, chunks: int) -> list[int]:
    """The ends have the embedding and the head, so spare layers go to the middle first."""
    each, spare = divmod(layers, chunks)
    favoured = {*range(1, chunks - 1)[:spare], *([0] if spare > max(chunks - 2, 0) else [])}
    return [each + (chunk in favoured) for chunk in range(chunks)]


def _counts_by_work(pieces: Chunk, stages: int) -> list[int]:
    """As nanotron does: a stage takes layers until the stages so far have passed their share."""
    work = [sum(x.numel for x in piece.weights) for piece in pieces[1:-1]]
    total = sum(work) + pieces[0].weights[0].numel  # lm_head is as large as the embedding
    counts, stage = [0] * stages, 0
    for done in itertools.accumulate(work):
        counts[stage] += 1
        stage += done > total * (stage + 1) / stages
    return counts
