"""The layouts and batches that are worth trying on one kind of GPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from latpred.errors import QueryError
from latpred.schedule.network import NODE_GPUS
from latpred.schedule.pricing import Pricer
from latpred.workloads.planning import powers_of_two
from latpred.workloads.serving.deployment import Deployment, Layout
from latpred.workloads.serving.memory import Footprint
from latpred.workloads.serving.traffic import Load, ServingPrediction, Traffic

_BATCH_RESOLUTION = 32  # a batch is found to within one part in so many
_PIPELINE_DEPTHS = 2  # of each layout: the shallowest that fits, and twice that for its cache

Meets = Callable[[ServingPrediction], bool]


class Candidates:
    """The steps of a model in one precision, which are the same on every GPU, and so are kept."""

    def __init__(self, base: Deployment, traffic: Traffic) -> None:
        self.base, self.traffic = base, traffic
        self.footprint = functools.cache(self._footprint)
        self.load = functools.cache(self._load)

    def stage_layouts(self, max_gpus: int) -> Iterator[Layout]:
        """Within a node: experts split, or spread, or spread together with the sequences."""
        for tp in powers_of_two(min(max_gpus, NODE_GPUS)):
            yield Layout(tp=tp)
            if tp > 1 and self.base.model.has_experts:
                yield Layout(tp=tp, ep=tp)
                yield Layout(tp=tp, ep=tp, dp=tp)

    def _footprint(self, layout: Layout) -> Footprint | None:
        """None where the layout does not divide the model."""
        try:
            return self.traffic.footprint(replace(self.base, layout=layout))
        except QueryError:
            if layout.gpus == 1:  # then the fault is not the layout's
                raise
            return None

    def _load(self, layout: Layout, bs: int) -> Load:
        footprint = self.footprint(layout)
        assert footprint is not None
        return Load(footprint, self.traffic, bs)


class Search:
    """Tries one kind of GPU, and keeps every result."""

    def __init__(self, candidates: Candidates, pricer: Pricer) -> None:
        self._candidates, self._pricer = candidates, pricer
        self._tried: dict[Layout, dict[int, ServingPrediction]] = {}

    @property
    def results(self) -> list[ServingPrediction]:
        return [each for by_batch in self._tried.values() for each in by_batch.values()]

    def sweep(self, max_gpus: int, max_bs: int) -> None:
        """Each layout that holds the model, at doubling batches up to the largest that fits."""
        for stage in self._candidates.stage_layouts(max_gpus):
            fitting = self._pipelines(stage, max_gpus, max_bs)
            for layout, largest in itertools.islice(fitting, _PIPELINE_DEPTHS):
                # A smaller batch would leave a stage or a data-parallel group idle.
                least = min(layout.dp * layout.pp, largest)
                for bs in {least, largest, *(bs for bs in powers_of_two(largest) if bs > least)}:
                    self._try(layout, bs)

    def _pipelines(self, stage: Layout, max_gpus: int, max_bs: int) -> Iterator[tuple[Layout, int]]:
        """Ever deeper pipelines of such stages that hold a request, and the most that they hold."""
        deepest = min(max_gpus // stage.tp, len(self._candidates.base.model.layers))
        for pp in powers_of_two(deepest):
            footprint = self._candidates.footprint(layout := stage._replace(pp=pp))
            if footprint and (largest := footprint.largest_batch(self._pricer.gpu, max_bs)):
                yield layout, largest

    def _try(self, layout: Layout, bs: int) -> ServingPrediction:
        result = self._candidates.load(layout, bs).predict(self._pricer)
        self._tried.setdefault(layout, {})[bs] = result
        return result

    def refine(self, meets: Meets) -> None:
        """Bisect between the last batch that meets the limits and the next, where that could
        give more tokens for each GPU than the best so far."""
        gaps = {layout: gap for layout in self._tried if (gap := self._gap(layout, meets))}
        for layout in sorted(gaps, key=lambda layout: -tokens_per_gpu(gaps[layout][1])):
            within, beyond = gaps[layout]
            best = max(map(tokens_per_gpu, filter(meets, self.results)))
            while tokens_per_gpu(beyond) > best and not _are_close(within.bs, beyond.bs):
                middle = self._try(layout, (within.bs + beyond.bs) // 2)
                within, beyond = (middle, beyond) if meets(middle) else (within, middle)

    def _gap(
        self, layout: Layout, meets: Meets
    ) -> tuple[ServingPrediction, ServingPrediction] | None:
        tried = [self._tried[layout][bs] for bs in sorted(self._tried[layout])]
        pairs = [pair for pair in itertools.pairwise(tried) if meets(pair[0]) > meets(pair[1])]
        return pairs[-1] if pairs else None


def _are_close(smaller: int, larger: int) -> bool:
    return larger - smaller <= max(smaller // _BATCH_RESOLUTION, 1)


def tokens_per_gpu(result: ServingPrediction) -> float:
    return result.tokens_per_s / result.gpus
