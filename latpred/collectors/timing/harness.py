"""One query from inputs to timing: build, check, warm up, sample."""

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
from latpred.collectors.timing.timers import TimedCall, Timer
from latpred.collectors.timing.trace import NoKernels
from latpred.ops.query import Query

_TUNING_SAMPLES = 5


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
            # By name, because torch alone is enough for every other backend.
            if type(error).__name__ != "OutOfResources":
                raise
        else:
            fitting.append(variant)
    if not fitting:
        raise Unsupported("no tile fits this GPU's shared memory")
    return fitting


def timed(
    time_ms: float, detail: dict[str, Any], timer: str, config: dict[str, Any], shared: bool
) -> Result:
    """The result of a checked variant with that `config`, from what sampling says of it."""
    detail |= {"config": config, "checked": True}
    if shared:
        detail["flags"].append("shared")
    kernel = " + ".join(kernel["name"] for kernel in detail["kernels"])
    return Result(time_ms, detail, timer, kernel or None)


class Harness:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.companions = 0  # our own other processes on the device, which wait while this times
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("highest")  # TF32 off

    @functools.cached_property
    def _flush_buffer(self) -> torch.Tensor:
        return torch.rand(self.target.flush_bytes // 4, device=self.target.torch_device)

    def flush_cache(self, activations: Sequence[torch.Tensor]) -> None:
        """Leave the cache as a model would: no weights in it, and the activations just written."""
        # By reading: a written buffer would leave dirty lines for the timed kernel to write back.
        self._flush_buffer.sum()
        for tensor in activations:
            flat(tensor).view(torch.uint8).bitwise_or_(0)

    def build(self, query: Query) -> Benchmark:
        return build(query, self.target.torch_device, self.target.device.compute_capability)

    def preparation(self, query: Query, benchmark: Benchmark) -> Callable[[], None]:
        """What comes before each sample, of a lone shape and in a batch alike."""
        cold = query.cache == "cold"
        return functools.partial(self.flush_cache, benchmark.activations) if cold else lambda: None

    def measure(self, query: Query, needed_bytes: float = 0) -> Result:
        # A host would promise memory that it lacks, and then kill some process.
        if needed_bytes > (free := self.target.free_bytes()):
            raise MemoryError(f"it needs {needed_bytes / 1e9:,.1f} GB of {free / 1e9:,.1f} GB")
        benchmark = self.build(query)
        prepare = self.preparation(query, benchmark)
        with benchmark.context():
            variants = checked_variants(benchmark)
            calls = [TimedCall(prepare, variant.run, self.target.clock) for variant in variants]
            for name, timer in self.target.timers.items():
                try:
                    best, time_ms, detail = self._time(functools.partial(_retried, timer), calls)
                except NoKernels:
                    continue
                return timed(time_ms, detail, name, variants[best].config, self.is_shared())
        raise Unsupported("no timer saw any work on the device")

    def is_shared(self) -> bool:
        return self.target.other_processes() > self.companions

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

    def _time(self, timer: Timer, calls: list[TimedCall]) -> tuple[int, float, dict[str, Any]]:
        """The position of the fastest call, then its own fresh samples."""
        best = 0
        if len(calls) > 1:
            self.warm_up(calls[0])
            trials = [statistics.median(timer(call, _TUNING_SAMPLES).times_ms) for call in calls]
            best = trials.index(min(trials))
        count = sampling.batch_size(self.warm_up(calls[best]))
        return best, *sampling.sample(lambda: timer(calls[best], count))


def _retried(timer: Timer, call: TimedCall, count: int) -> sampling.Samples:
    """One empty trace is no reason to give up on the profiler."""
    try:
        return timer(call, count)
    except NoKernels:
        return timer(call, count)
