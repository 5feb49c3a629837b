"""The layouts that are worth trying on so many GPUs of one kind."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from latpred.core.memory import Fit
from latpred.errors import QueryError
from latpred.workloads.planning import powers_of_two
from latpred.workloads.training.layout import MOST_MICRO_BATCHES, TrainingLayout
from latpred.workloads.training.memory import Held, fullest
from latpred.workloads.training.pipeline import StepSchedule
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.stages import Stages
from latpred.workloads.training.timing import Cluster, PlayedJob, PricedJob, hoped_tokens_per_s

_BATCH_TOLERANCE = 0.1  # by which a step may miss the batch that was asked for, to divide evenly
_LEAST_CP_TOKENS = 4096  # of a sequence on each GPU; with fewer, the ring's sends show
_MOST_VIRTUAL_STAGES = 8
_NEGLIGIBLE_BUBBLE = 0.02  # of a step, which is not worth interleaving for
_PIPELINE_DEPTHS = 2  # that fit without checkpointing, beyond which a deeper one only idles more
_UNBOUNDED_TOKENS = 1 << 15  # of a micro-batch, on a card whose memory is unknown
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
        self._recipe, self._cluster = recipe, cluster
        self._given, self._sequences = given, sequences
        self._by_count: dict[int, list[Tried]] = {}
        self._try = functools.cache(self._check)
        # Why there may be no result: the first rule that was broken, and the least memory.
        self._refusal: str | None = None
        self._smallest: tuple[float, TrainingLayout, Fit] | None = None

    def _choices(self, name: str, usual: list[Any]) -> list[Any]:
        return [self._given[name]] if name in self._given else usual

    @property
    def found(self) -> list[Tried]:
        """At every count so far."""
        return [each for found in self._by_count.values() for each in found]

    def on(self, gpus: int) -> list[Tried]:
        """The better layouts that fit. Tight fits count only where there is no other."""
        if gpus not in self._by_count:
            self._by_count[gpus] = self._play(gpus)
            self._try.cache_clear()
        return self._by_count[gpus]

    def _play(self, gpus: int) -> list[Tried]:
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
        return found

    def why_none(self) -> str:
        gpu = self._cluster.gpu.id
        if self._smallest is None:
            return f"On {gpu}, no layout can exist: {self._refusal}"
        _, layout, fit = self._smallest
        recipe = self._recipe
        more = "" if recipe.quant else "quant, " if recipe.lora_rank else "LoRA, "
        return (
            f"It does not fit on {layout.gpus:,} x {gpu}: the least is "
            f"{fit.needed_bytes / 1e9:,.1f} GB on each ({layout.in_full}), of "
            f"{(fit.usable_bytes or 0) / 1e9:,.1f}. Try {more}more GPUs or a shorter seq."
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
        most_tp = self._cluster.network.node_gpus if splits else 1
        most_cp = recipe.seq // _LEAST_CP_TOKENS if splits and recipe.attention != "eager" else 1
        for tp, cp in itertools.product(
            self._choices("tp", _divisors(gpus, most_tp)),
            self._choices("cp", _divisors(gpus, max(most_cp, 1))),
        ):
            [splits_sequence] = self._choices(
                "sequence_parallel", [tp > 1 and recipe.seq // cp % tp == 0]
            )
            yield TrainingLayout(gpus, tp=tp, cp=cp, sequence_parallel=splits_sequence)

    def _depths(self, split: TrainingLayout) -> Iterator[list[TrainingLayout]]:
        """Ever deeper pipelines, each with its ways to spread the experts."""
        layers, framework = self._recipe.model.layers, self._recipe.framework
        groups = max(split.gpus // (split.tp * split.cp), 1)
        # A pipeline's many micro-batches would each pay for sharded gradients.
        has_pipelines = (
            framework.splits_layers and min(self._choices("zero", [*framework.zero_stages])) < 2
        )
        depths = _divisors(groups, len(layers) if has_pipelines else 1)
        if self._given.get("virtual_stages", 1) > 1:
            depths = _divisors(groups, len(layers))[1:] or depths
        experts = math.gcd(*(layer.experts.count for layer in layers if layer.experts))
        for pp in self._choices("pp", depths):
            layout = split._replace(pp=pp)
            spread = (
                math.gcd(max(layout.dp, 1), experts) if framework.splits_layers and experts else 1
            )
            yield [
                layout._replace(ep=ep)
                for ep in self._choices("ep", self._expert_degrees(spread, split.tp))
            ]

    def _expert_degrees(self, spread: int, tp: int) -> list[int]:
        """None; the two most that stay in a node, and the next; and the two most of all."""
        degrees = _divisors(spread, spread)
        local = len(_divisors(spread, max(self._cluster.network.node_gpus // tp, 1)))
        return sorted({1, *degrees[max(local - 2, 0) : local + 1], *degrees[-2:]})

    def _micro_batches(self, layout: TrainingLayout) -> Iterator[_Fitting]:
        """Ever larger ones, for as long as they fit and can gain."""
        for micro_batch in self._micro_batch_sizes(max(layout.dp, 1)):
            if not (sized := self._interleavings(layout._replace(micro_batch=micro_batch))):
                continue
            zero, checkpointing = self._zeros(layout)[-1], self._checkpointings[-1]
            if not self._try(sized[0]._replace(zero=zero, checkpointing=checkpointing)):
                return
            yield from (each for interleaved in sized for each in self._savings(interleaved))
            if all(2 * (each.pp - 1) > each.grad_accum * each.virtual_stages for each in sized):
                return  # a larger one would leave the pipeline more idle than busy

    def _micro_batch_sizes(self, dp: int) -> list[int]:
        most = MOST_MICRO_BATCHES
        if self._cluster.gpu.mem_gb is None:
            most = max(_UNBOUNDED_TOKENS // self._recipe.seq, 1)
        if self._sequences is None:
            return self._choices("micro_batch", powers_of_two(most))
        own = max(round(self._sequences / dp), 1)  # sequences of one replica
        if "grad_accum" in self._given:
            return self._choices("micro_batch", [max(round(own / self._given["grad_accum"]), 1)])
        # Where powers of two do not divide them, so many parts of them do.
        sizes = {*powers_of_two(own), *(-(-own // parts) for parts in powers_of_two(own))}
        sizes |= {own // 3} if own % 3 == 0 else set()
        return self._choices("micro_batch", sorted(x for x in sizes if x <= most))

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
        if abs(count / exact - 1) <= _BATCH_TOLERANCE and count <= MOST_MICRO_BATCHES:
            return int(count)
        self._refuse(
            f"dp * grad_accum * micro_batch = {layout.dp:,} * {count:,} * {layout.micro_batch:,}, "
            f"but the sequences of a step are {self._sequences:,}. Change batch_tokens."
        )
        return None

    @property
    def _checkpointings(self) -> list[str]:
        """Running flash attention again saves next to nothing."""
        middle = ["selective"] if self._recipe.attention == "eager" else []
        return self._choices("checkpointing", ["none", *middle, "full"])

    def _zeros(self, layout: TrainingLayout) -> list[int]:
        """LoRA's few weights gain nothing from sharding, but the frozen ones do."""
        stages = self._recipe.framework.zero_stages
        if layout.dp * layout.cp == 1:
            stages = (0,)
        elif self._recipe.lora_rank:
            stages = (0, *(x for x in stages if x == 3))
        return self._choices("zero", [*stages[: 1 if layout.pp > 1 else None]])

    def _savings(self, layout: TrainingLayout) -> Iterator[_Fitting]:
        """The least sharding that fits at each checkpointing, until it needs no more of either."""
        zeros = self._zeros(layout)
        for checkpointing in self._checkpointings:
            for zero in zeros:
                found = self._try(layout._replace(zero=zero, checkpointing=checkpointing))
                yield from filter(None, [found])
                if found and not found.is_tight:
                    if zero == zeros[0]:
                        return
                    break

    def _check(self, layout: TrainingLayout) -> _Fitting | None:
        try:
            step = StepSchedule(Stages(self._recipe, layout))
        except QueryError as error:
            self._refuse(str(error))
            return None
        held = fullest(step)
        if (fit := held.fit(self._cluster.gpu, layout.gpus)).fits is False:
            if not self._smallest or sum(held) < self._smallest[0]:
                self._smallest = sum(held), layout, fit
            return None
        return _Fitting(step, held, fit.is_tight)

    def _refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason


def _divisors(number: int, most: int) -> list[int]:
    return [x for x in range(1, min(number, most) + 1) if number % x == 0]
