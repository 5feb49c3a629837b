"""The layouts that are worth trying on so many GPUs of one kind."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from latpred.errors import QueryError
from latpred.schedule.network import NODE_GPUS
from latpred.workloads.planning import powers_of_two
from latpred.workloads.training.layout import MOST_MICRO_BATCHES, TrainingLayout
from latpred.workloads.training.memory import Held, fullest
from latpred.workloads.training.pipeline import StepSchedule
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.stages import Stages
from latpred.workloads.training.timing import Cluster, PlayedJob, PricedJob, hoped_tokens_per_s

BATCH_TOLERANCE = 0.1  # by which a step may miss the batch that was asked for, to divide evenly
_LEAST_CP_TOKENS = 4096  # of a sequence on each GPU; with fewer, the ring's sends show
_MOST_VIRTUAL_STAGES = 8
_NEGLIGIBLE_BUBBLE = 0.02  # of a step, which is not worth interleaving for
_PIPELINE_DEPTHS = 2  # that fit without checkpointing, beyond which a deeper one only idles more
_EXPERT_DEGREES = 4  # the largest so many
# For each count it plays layouts, the most promising first, until it has made so much effort. Each
# costs 1, and a pipeline more. After that it plays only those that could still win.
_EFFORT, _PASSES_PER_EFFORT = 100, 16


class _Fitting(NamedTuple):
    step: StepSchedule
    held: Held
    is_tight: bool


class Tried(NamedTuple):
    played: PlayedJob
    held: Held


class LayoutSearch:
    """`given` has the fields of a layout that the user set. `sequences` make a step, unless it is
    None and `given` has grad_accum."""

    def __init__(
        self, recipe: Recipe, cluster: Cluster, given: Mapping[str, Any], sequences: int | None
    ) -> None:
        self._recipe, self._cluster, self._given, self._sequences = (
            recipe,
            cluster,
            given,
            sequences,
        )
        self.found: list[Tried] = []  # at every count so far
        # Why there may be no result: the first rule that was broken, and the least memory.
        self._refusal: str | None = None
        self._smallest: tuple[float, TrainingLayout] | None = None

    def _choices(self, name: str, usual: list[Any]) -> list[Any]:
        return [self._given[name]] if name in self._given else usual

    def on(self, gpus: int) -> list[Tried]:
        """The better layouts that fit. Tight fits count only where there is no other."""
        fitting = [each for split in self._splits(gpus) for each in self._pipelines(split)]
        fitting = [each for each in fitting if not each.is_tight] or fitting
        hoped = {each.step: hoped_tokens_per_s(each.step, self._cluster) for each in fitting}
        found: list[Tried] = []
        effort = 0.0
        for step, held, _ in sorted(fitting, key=lambda each: -hoped[each.step]):
            if effort >= _EFFORT:
                best = max((each.played for each in found), key=lambda x: x.tokens_per_s)
                if hoped[step] < best.tokens_per_s * best.slowdown:
                    break
            found.append(Tried(PlayedJob(PricedJob(step, self._cluster)), held))
            effort += 1 + step.layout.pp * step.layout.chunks / _PASSES_PER_EFFORT
        self.found += found
        return found

    def why_none(self) -> str:
        gpu = self._cluster.gpu.id
        if self._smallest is None:
            return f"On {gpu}, no layout can exist: {self._refusal}"
        needed_bytes, layout = self._smallest
        return (
            f"It does not fit on {layout.gpus:,} x {gpu}: the least is {needed_bytes / 1e9:,.1f} "
            f"GB on each ({layout.in_full}). Try more GPUs, a shorter seq, LoRA, or quant with it."
        )

    def _pipelines(self, split: TrainingLayout) -> Iterator[_Fitting]:
        roomy_depths = 0
        for layouts in self._depths(split):
            found = [each for layout in layouts for each in self._micro_batches(layout)]
            yield from found
            checkpointings = {x.step.layout.checkpointing for x in found if not x.is_tight}
            roomy_depths += self._checkpointings[0] in checkpointings
            if roomy_depths == _PIPELINE_DEPTHS:
                return

    def _splits(self, gpus: int) -> Iterator[TrainingLayout]:
        """The ways to split each layer and each sequence."""
        recipe, splits = self._recipe, self._recipe.framework.splits_layers
        most_tp = min(gpus, self._cluster.network.node_gpus, NODE_GPUS) if splits else 1
        most_cp = recipe.seq // _LEAST_CP_TOKENS if splits and recipe.attention != "eager" else 1
        for tp, cp in itertools.product(
            self._choices("tp", powers_of_two(most_tp)),
            self._choices("cp", powers_of_two(max(min(most_cp, gpus), 1))),
        ):
            [splits_sequence] = self._choices(
                "sequence_parallel", [tp > 1 and recipe.seq // cp % tp == 0]
            )
            yield TrainingLayout(gpus, tp=tp, cp=cp, sequence_parallel=splits_sequence)

    def _depths(self, split: TrainingLayout) -> Iterator[list[TrainingLayout]]:
        """Ever deeper pipelines, each with its ways to spread the experts."""
        model, groups = self._recipe.model, max(split.gpus // (split.tp * split.cp), 1)
        most_pp = len(model.layers) if self._recipe.framework.splits_layers else 1
        for pp in self._choices("pp", [x for x in _divisors(groups) if x <= most_pp]):
            layout = split._replace(pp=pp)
            experts = math.gcd(*(layer.experts.count for layer in model.layers if layer.experts))
            spreads = self._recipe.framework.splits_layers and experts
            degrees = _divisors(math.gcd(max(layout.dp, 1), experts)) if spreads else [1]
            yield [layout._replace(ep=ep) for ep in self._choices("ep", degrees[-_EXPERT_DEGREES:])]

    def _micro_batches(self, layout: TrainingLayout) -> Iterator[_Fitting]:
        """Doubling ones, for as long as they fit."""
        for micro_batch in self._micro_batch_sizes(max(layout.dp, 1)):
            sized = self._interleavings(layout._replace(micro_batch=micro_batch))
            found = [each for interleaved in sized for each in self._savings(interleaved)]
            if sized and not found:
                return
            yield from found

    def _micro_batch_sizes(self, dp: int) -> list[int]:
        if self._sequences is None:
            return self._choices("micro_batch", powers_of_two(MOST_MICRO_BATCHES))
        own = max(round(self._sequences / dp), 1)  # sequences of one replica
        if "grad_accum" in self._given:
            return self._choices("micro_batch", [max(round(own / self._given["grad_accum"]), 1)])
        return self._choices("micro_batch", powers_of_two(min(own, MOST_MICRO_BATCHES)))

    def _interleavings(self, layout: TrainingLayout) -> list[TrainingLayout]:
        """Plain 1F1B, and where its bubble matters the fewest and the most virtual stages."""
        layers, pp, found = len(self._recipe.model.layers), layout.pp, []
        possible = [x for x in range(2, _MOST_VIRTUAL_STAGES + 1) if 1 < pp * x <= layers + 2]
        even = [x for x in possible if layers % (pp * x) == 0 or (layers + 2) % (pp * x) == 0]
        more = (even or possible) if pp > 1 else []
        for virtual_stages in self._choices("virtual_stages", sorted({1, *more[:1], *more[-1:]})):
            grad_accum = self._grad_accum(layout, pp if virtual_stages > 1 else 1)
            if grad_accum:
                found.append(layout._replace(virtual_stages=virtual_stages, grad_accum=grad_accum))
                if pp - 1 < _NEGLIGIBLE_BUBBLE * grad_accum * virtual_stages:
                    break
        return found

    def _grad_accum(self, layout: TrainingLayout, multiple: int) -> int | None:
        """The micro-batches that come nearest to the batch, if near enough."""
        if self._sequences is None:
            return int(self._given["grad_accum"])
        exact = self._sequences / (max(layout.dp, 1) * layout.micro_batch)
        [count] = self._choices("grad_accum", [max(round(exact / multiple), 1) * multiple])
        if abs(count / exact - 1) <= BATCH_TOLERANCE and count <= MOST_MICRO_BATCHES:
            return int(count)
        self._refuse(
            f"{self._sequences:,} sequences a step do not divide into {layout.dp:,} replicas' "
            f"micro-batches of {layout.micro_batch}: change batch_tokens."
        )
        return None

    @property
    def _checkpointings(self) -> list[str]:
        """Running flash attention again saves next to nothing."""
        middle = ["selective"] if self._recipe.attention == "eager" else []
        return self._choices("checkpointing", ["none", *middle, "full"])

    def _savings(self, layout: TrainingLayout) -> Iterator[_Fitting]:
        """The least sharding that fits at each checkpointing, until it needs no more of either."""
        least = 1 if layout.dp * layout.cp > 1 and not self._recipe.lora_rank else 0
        more = [] if layout.pp > 1 or layout.dp * layout.cp == 1 else [2, 3] if least else [3]
        zeros = self._choices("zero", [least, *more])
        for checkpointing in self._checkpointings:
            for zero in zeros:
                found = self._try(layout._replace(zero=zero, checkpointing=checkpointing))
                yield from filter(None, [found])
                if found and not found.is_tight:
                    if zero == zeros[0]:
                        return
                    break

    def _try(self, layout: TrainingLayout) -> _Fitting | None:
        try:
            step = StepSchedule(Stages(self._recipe, layout))
        except QueryError as error:
            self._refuse(str(error))
            return None
        held = fullest(step)
        if (fit := held.fit(self._cluster.gpu, layout.gpus)).fits is False:
            self._smallest = min(self._smallest or (math.inf, layout), (sum(held), layout))
            return None
        return _Fitting(step, held, fit.is_tight)

    def _refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason


def _divisors(number: int) -> list[int]:
    small = [x for x in range(1, math.isqrt(number) + 1) if number % x == 0]
    return sorted({*small, *(number // x for x in small)})
