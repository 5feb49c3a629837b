"""Which of a sweep's queries to run, in what order, and how long they should take."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from latpred.collectors.benchmarks.entries.base import ALL_TILES
from latpred.collectors.sweeps import Expansion, fingerprint
from latpred.collectors.timing import sampling
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements import features
from latpred.ops import OPS
from latpred.ops.query import Query, as_numbers, query_work

# Choosing each next shape costs a pass over all of them; past this many, the gaps are small anyway.
_MAX_CHOSEN = 512
_BUDGET_SHARE = 0.05  # a shape that would take more of the budget than this goes last

# What a shape costs beside its kernel: inputs, the check, profiler sessions and compiling.
# These are guesses for the estimate of a sweep's duration, and enter no measurement.
_EAGER_SETUP_S = 0.25
_SETUP_S = {"triton": 1.5, ALL_TILES: 1.5, "inductor": 2.5}
_TYPICAL_ROUNDS = 3
_BATCHED_CALLS = sampling.BATCHED_SAMPLES + 2  # one is checked, and one warms up
_FLUSH_S = 1e-4  # emptying the cache before a sample
_CPU_FLOPS_PER_S = 5e10
_CPU_BYTES_PER_S = 5e9
_CPU_SAMPLING_S = 0.25

_UNITS_S = {"h": 3600, "m": 60, "min": 60, "s": 1, "": 1}
_DURATION_PART = r"(\d{1,9}(?:\.\d{1,9})?) ?(h|min|m|s|$)"


class Shard(NamedTuple):
    number: int = 0
    of: int = 1

    def holds(self, query: Query) -> bool:
        """By the query alone, so that shards agree whatever each has measured already."""
        return fingerprint.shard_key(query) % self.of == self.number % self.of


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text.strip())
    if not match or int(match[1]) > int(match[2]):
        raise QueryError(
            f"--shard {text!r} must be I/N, such as 2/8, with I from 0 to N-1 or from 1 to N."
        )
    return Shard(int(match[1]), int(match[2]))


def parse_duration_s(text: str, option: str) -> float:
    cleaned = text.strip().lower()
    sound = len(cleaned) < 64 and re.fullmatch(f"(?:{_DURATION_PART} ?)+", cleaned)
    parts = re.findall(_DURATION_PART, cleaned) if sound else []
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in parts)
    if not 0 < seconds <= 365 * 24 * 3600:
        raise QueryError(f"{option} {text!r} must be a time above zero, such as 90s, 5m or 1h30m.")
    return seconds


def _farthest_first(queries: list[Query]) -> list[Query]:
    """From a middling shape, always on to the one least like any so far."""
    queries = sorted(queries, key=fingerprint.shard_key)
    points = np.log2(1 + np.array([as_numbers(OPS[query.op], query.values) for query in queries]))
    gaps = np.full(len(points), np.inf)
    chosen = [int(np.square(points - points.mean(axis=0)).sum(axis=1).argmin())]
    while len(chosen) < min(len(points), _MAX_CHOSEN):
        gaps = np.minimum(gaps, np.square(points - points[chosen[-1]]).sum(axis=1))
        gaps[chosen[-1]] = -1
        chosen.append(int(gaps.argmax()))
    return [queries[at] for at in dict.fromkeys([*chosen, *range(len(queries))])]


def _interleave(
    queries: Iterable[Query],
    key: Callable[[Query], Hashable],
    order: Callable[[list[Query]], list[Query]],
) -> list[Query]:
    """One of each group first, and from then on each group in proportion to its size."""
    groups: dict[Hashable, list[Query]] = {}
    for query in queries:
        groups.setdefault(key(query), []).append(query)
    progress = {
        query: at / len(group) for group in groups.values() for at, query in enumerate(order(group))
    }
    return sorted(progress, key=progress.__getitem__)


def covering_order(queries: Iterable[Query]) -> list[Query]:
    """An order in which every prefix is spread over the ops, dtypes, backends and sizes."""

    def within_op(group: list[Query]) -> list[Query]:
        return _interleave(group, lambda query: (query.dtype, query.backend), _farthest_first)

    return _interleave(queries, lambda query: query.op, within_op)


def kernel_ms(query: Query, spec: GpuSpec | None) -> float:
    """A rough analytic time, which needs no trained model."""
    if spec:
        return features.unfitted_time_ms(query, spec)
    flops, moved = query_work(query)
    return float(flops / _CPU_FLOPS_PER_S + moved / _CPU_BYTES_PER_S) * 1e3


def measuring_s(query: Query, spec: GpuSpec | None) -> float:
    """Roughly how long the harness spends on the query."""
    sample_s = kernel_ms(query, spec) / 1e3 + _FLUSH_S
    calls = 2 + _TYPICAL_ROUNDS * sampling.round_size(sample_s)
    setup_s = _SETUP_S.get(str(query.backend), _EAGER_SETUP_S) + (0 if spec else _CPU_SAMPLING_S)
    return setup_s + sampling.WARM_UP_S + calls * sample_s


def batched_kernel_s(query: Query, spec: GpuSpec | None) -> float:
    """The least time that the query's kernels take in a batch. It is quick to ask of thousands."""
    if spec is None:
        return _BATCHED_CALLS * kernel_ms(query, spec) / 1e3
    flops, moved = query_work(query)
    roofline_s = max(flops / spec.peak_tflops(query.dtype) / 1e12, moved / spec.mem_bw_gbs / 1e9)
    return _BATCHED_CALLS * float(roofline_s)


class SweepOptions(NamedTuple):
    """The options that narrow a sweep, and the mode that it runs in."""

    shard: Shard = Shard()
    budget_s: float = math.inf
    again: bool = False
    retry_failed: bool = False
    batched: bool = False


class SweepPlan(NamedTuple):
    """The work for one kind of device."""

    spec: GpuSpec | None  # None for the CPU
    workers: int
    queries: dict[Query, str | None]  # in order, each with its model's name
    seconds: dict[Query, float]  # if `batched`, of the kernels alone, and so no duration
    skipped: Counter[str]
    measured_before: int
    failed_before: int
    batched: bool = False

    @property
    def duration_s(self) -> float:
        return sum(self.seconds.values()) / self.workers

    def within(self, budget_s: float) -> list[Query]:
        """The queries that should have started before the budget ends."""
        starts_s = itertools.accumulate((self.seconds[query] for query in self.queries), initial=0)
        timeline = zip(self.queries, starts_s, strict=False)
        return [query for query, start_s in timeline if start_s < budget_s * self.workers]


def plan(
    expansion: Expansion,
    spec: GpuSpec | None,
    workers: int,
    stored: Mapping[Query, bool],
    options: SweepOptions,
) -> SweepPlan:
    # Ordered before what is stored is left out, so that a resumed sweep carries on the same path.
    ordered = covering_order(filter(options.shard.holds, expansion.queries))
    done = {
        query: stored[query]
        for query in ordered
        if query in stored and not options.again and (stored[query] or not options.retry_failed)
    }
    cost_s = batched_kernel_s if options.batched else measuring_s
    seconds = {query: cost_s(query, spec) for query in ordered if query not in done}
    typical_s = statistics.median(seconds.values()) if seconds else 0.0
    long_s = max(options.budget_s * _BUDGET_SHARE, 2 * typical_s)
    todo = sorted(seconds, key=lambda query: seconds[query] > long_s)
    return SweepPlan(
        spec=spec,
        workers=workers,
        queries={query: expansion.queries[query] for query in todo},
        seconds=seconds,
        skipped=expansion.skipped,
        measured_before=sum(done.values()),
        failed_before=len(done) - sum(done.values()),
        batched=options.batched,
    )
