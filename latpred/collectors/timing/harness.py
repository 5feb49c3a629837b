"""From a query to its timing: build the call, check its output, warm up, and sample it.

A shape is timed alone or in a batch. Its inputs, check, cache state and timer are the same either
way, and only the number of samples differs. Alone, it is sampled until the median is stable, which
means stopping the profiler to read each round. A batch saves that time by taking a fixed few
samples of every shape under one profiler.
"""

from __future__ import annotations

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from latpred.collectors.benchmarks import REGISTRY
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Unsupported, Variant, flat
from latpred.collectors.messages import Result
from latpred.collectors.timing import sampling
from latpred.collectors.timing.devices import Target
from latpred.collectors.timing.sampling import Clock, Samples
from latpred.collectors.timing.timers import TimedCall, Timer
from latpred.ops.query import Query

_TUNING_SAMPLES = 5  # of each variant, to choose the fastest
# The memory that a shape in a batch may take over its operands: workspaces, and the check's copies.
_MEMORY_FACTOR = 2
_SHAPES_PER_CLOCK_READING = 8  # in a batch; asking NVML can take longer than timing a small shape


class _NoSamples(Exception):
    """The timer saw no work on the device, so the next one must try."""


def build(query: Query, device: torch.device, architecture: str = "") -> Benchmark:
    module = importlib.import_module(REGISTRY[query.op].module)
    benchmark: Benchmark = module.build(query, RandomInputs(device, query.dtype, architecture))
    return benchmark


def checked_variants(benchmark: Benchmark) -> list[Variant]:
    """The variants that fit this device. A wrong output from any of them is an error."""
    fitting = []
    for variant in benchmark.variants:
        try:
            benchmark.check(variant.run())
        except Exception as error:
            # Triton's error, known by its name so that other backends need no Triton.
            if type(error).__name__ != "OutOfResources":
                raise
        else:
            fitting.append(variant)
    if not fitting:
        raise Unsupported("no tile fits this GPU's shared memory")
    return fitting


def _one_round(timer_type: type[Timer], call: TimedCall, count: int) -> Samples:
    for _ in range(2):  # one empty trace is no reason to give up on the profiler
        timer = timer_type()
        try:
            timer.sample(call, count)
        finally:  # or a refusal would leave the profiler running
            found = timer.finish()
        if found[0]:
            return found[0]
    raise _NoSamples


def _result(detail: dict[str, Any], timer: str, config: dict[str, Any], shared: bool) -> Result:
    """The result of a checked variant with that `config`, from what `sampling` says of it."""
    detail |= {"config": config, "checked": True}
    if shared:
        detail["flags"].append("shared")
    kernel = " + ".join(kernel["name"] for kernel in detail["kernels"])
    return Result(detail["median_ms"], detail, timer, kernel or None)


class Sampler:
    """Times calls on one device. It changes none of torch's settings."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.companions = 0  # our own other processes on the device, which wait while this times

    def time_fastest(self, variants: Sequence[Variant], prepare: Callable[[], None]) -> Result:
        """Time the fastest variant with the first timer that works, and keep the others' trials."""
        calls = [TimedCall(prepare, variant.run, self.target.clock) for variant in variants]
        for timer in self.target.timers:
            try:
                trials_ms = self._trials_ms(timer, calls)
                best = trials_ms.index(min(trials_ms)) if trials_ms else 0
                count = sampling.round_size(self.warm_up(calls[best]))
                take_round = functools.partial(_one_round, timer, calls[best], count)
                detail = sampling.sample_until_stable(take_round)
            except _NoSamples:
                continue
            if trials_ms:
                timed = zip(variants, trials_ms, strict=True)
                detail["trials"] = [{"config": each.config, "median_ms": ms} for each, ms in timed]
            return _result(detail, timer.name, variants[best].config, self.is_shared())
        raise Unsupported("no timer saw any work on the device")

    def _trials_ms(self, timer_type: type[Timer], calls: list[TimedCall]) -> list[float]:
        """Each call's median over a few samples; none for a lone call. One timer takes them all."""
        if len(calls) == 1:
            return []
        self.warm_up(calls[0])
        timer = timer_type()
        try:
            for call in calls:
                timer.sample(call, _TUNING_SAMPLES)
        finally:
            found = timer.finish()
        trials = (
            samples or _one_round(timer_type, call, _TUNING_SAMPLES)
            for call, samples in zip(calls, found, strict=True)
        )
        return [statistics.median(trial.times_ms) for trial in trials]

    @functools.cached_property
    def _flush_buffer(self) -> torch.Tensor:
        return torch.rand(self.target.flush_bytes // 4, device=self.target.torch_device)

    def flush_cache(self, activations: Sequence[torch.Tensor] = ()) -> None:
        """Leave the cache as a model would: no weights in it, and the activations just written."""
        # By reading: a written buffer would leave dirty lines for the timed kernel to write back.
        self._flush_buffer.sum()
        for tensor in activations:
            flat(tensor).view(torch.uint8).bitwise_or_(0)

    def warm_up(self, call: TimedCall) -> float:
        """Run until the clocks are up. Returns the seconds that one sample takes."""
        started = time.perf_counter()
        while True:
            before = time.perf_counter()
            call.prepare()
            call.run()
            self.target.synchronize()
            if (now := time.perf_counter()) - started >= sampling.WARM_UP_S:
                return now - before

    def is_shared(self) -> bool:
        """Whether a process that is not ours is on the device."""
        return self.target.other_processes() > self.companions


class Harness(Sampler):
    """Builds, checks and times latpred's own benchmarks, in a worker's process."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("highest")  # TF32 off

    def measure(self, query: Query, needed_bytes: float = 0) -> Result:
        """Check and time one shape alone."""
        # A host would promise memory that it lacks, and then kill some process.
        if needed_bytes > (free := self.target.free_bytes()):
            raise MemoryError(f"it needs {needed_bytes / 1e9:,.1f} GB of {free / 1e9:,.1f} GB")
        benchmark = self.build(query)
        with benchmark.context():
            fitting = checked_variants(benchmark)
            result = self.time_fastest(fitting, self.preparation(query, benchmark))
        if "trials" in result.detail:
            unfit = (each for each in benchmark.variants if each not in fitting)
            result.detail["trials"] += [
                {"config": each.config, "median_ms": None} for each in unfit
            ]
        return result

    def most_bytes_in_batch(self) -> float:
        """The largest operands that fit this process's share of the device's memory."""
        return self.target.free_bytes() / (self.companions + 1) / _MEMORY_FACTOR

    def check_for_batch(self, query: Query) -> bool:
        """Check the shape's output. False where it has variants, which are compared alone."""
        try:
            benchmark = self.build(query)
            if len(benchmark.variants) != 1:
                return False
            with benchmark.context():
                checked_variants(benchmark)
            return True
        finally:
            # A library may report a fault as a refusal. The next shape must not get the blame.
            self.target.synchronize()

    def build(self, query: Query) -> Benchmark:
        return build(query, self.target.torch_device, self.target.device.compute_capability)

    def preparation(self, query: Query, benchmark: Benchmark) -> Callable[[], None]:
        """What comes before each sample."""
        cold = query.cache == "cold"
        return functools.partial(self.flush_cache, benchmark.activations) if cold else lambda: None


class TimedBatch:
    """Shapes that have passed `Harness.check_for_batch`, sampled in turn under one timer.

    No tensor is kept from the check. Inputs are seeded, so building a shape again gives the call
    that was checked, and by then the library has planned its kernel.
    """

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._configs: dict[Query, dict[str, Any]] = {}  # of the sampled shapes, in order
        harness.warm_up(TimedCall(harness.flush_cache, lambda: None, harness.target.clock))
        self._shared = harness.is_shared()
        self._timer = harness.target.timers[0]()

    def sample(self, query: Query) -> None:
        benchmark = self._harness.build(query)
        [variant] = benchmark.variants
        call = TimedCall(self._harness.preparation(query, benchmark), variant.run, self._clock)
        with benchmark.context():
            variant.run()  # to warm up
            self._timer.sample(call, sampling.BATCHED_SAMPLES)
        self._configs[query] = variant.config

    def _clock(self) -> Clock | None:
        if len(self._configs) % _SHAPES_PER_CLOCK_READING == 0:
            self._last_clock = self._harness.target.clock()
        return self._last_clock

    def finish(self) -> dict[Query, Result]:
        """The result of each shape whose samples can be trusted."""
        results = {}
        for query, samples in zip(self._configs, self._timer.finish(), strict=True):
            if samples:
                detail = sampling.describe([samples]) | {"batched": True}
                config = self._configs[query]
                results[query] = _result(detail, self._timer.name, config, self._shared)
        self._harness.target.release_memory()  # for a shape that must run alone
        return results
