"""Many queries in one timing session: a worker process's side of the stages in `turns`."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from latpred.collectors.messages import CUDA, Result, TimingJob
from latpred.collectors.timing import harness, sampling
from latpred.collectors.timing.harness import Harness
from latpred.collectors.timing.sampling import Clock
from latpred.collectors.timing.timers import TimedCall

# The memory that a shape may take over its operands: workspaces, and what the check copies.
_MEMORY_FACTOR = 2
_SHAPES_TO_A_CLOCK = 8  # asking NVML can take longer than timing a small shape


class BatchHarness:
    """Holds one batch at a time. Its shapes are known by their place in the list of jobs.

    No tensor is kept between the stages: inputs are seeded, so building a shape again gives the
    call that was checked, and the library has its plan by then.
    """

    def __init__(self, single: Harness) -> None:
        self.harness = single
        self._target = single.target

    def load(self, jobs: Sequence[TimingJob]) -> list[int]:
        """Begin a batch. Returns the places of the jobs that fit this process's share of memory."""
        if self._target.device.kind == CUDA:
            torch.set_num_threads(1)  # for the references: every process computes its own at once
        self._queries = [job.query for job in jobs]
        self._checked: list[int] = []
        self._configs: dict[int, dict[str, Any]] = {}  # of the timed shapes, in order
        share_bytes = self._target.free_bytes() / (self.harness.companions + 1)
        return [
            at for at, job in enumerate(jobs) if _MEMORY_FACTOR * job.needed_bytes <= share_bytes
        ]

    def check(self, at: int) -> None:
        try:
            benchmark = self.harness.build(self._queries[at])
            if len(benchmark.variants) == 1:  # choosing among several needs times, so is done alone
                with benchmark.context():
                    harness.checked_variants(benchmark)
                self._checked.append(at)
        finally:
            # A library may report a fault as a refusal. The next shape must not get the blame.
            self._target.synchronize()

    def start(self) -> list[int]:
        """Bring the clocks up and open the session. Returns the places of the jobs to time."""
        flush = functools.partial(self.harness.flush_cache, ())
        self.harness.warm_up(TimedCall(flush, lambda: None, self._target.clock))
        self._shared = self.harness.is_shared()
        self._session = self._target.session()
        return self._checked

    def _clock(self) -> Clock | None:
        if len(self._configs) % _SHAPES_TO_A_CLOCK == 0:
            self._last_clock = self._target.clock()
        return self._last_clock

    def time(self, at: int) -> None:
        query = self._queries[at]
        benchmark = self.harness.build(query)
        [variant] = benchmark.variants
        prepare = self.harness.preparation(query, benchmark)
        with benchmark.context():
            variant.run()
            self._session.sample(
                TimedCall(prepare, variant.run, self._clock), sampling.BATCHED_SAMPLES
            )
        self._configs[at] = variant.config

    def finish(self) -> dict[int, Result]:
        """The result of each job whose samples can be trusted."""
        results = {}
        for (at, config), batch in zip(self._configs.items(), self._session.finish(), strict=True):
            if batch is not None:
                detail = sampling.describe([batch]) | {"batched": True}
                time_ms, timer = statistics.median(batch.times_ms), self._session.timer
                results[at] = harness.timed(time_ms, detail, timer, config, self._shared)
        self._target.release_memory()  # for a shape that must run alone
        return results
