"""The three timers, and the sessions that time a batch's shapes with two of them.

The timers measure different things, so a row never mixes them.
"""

from __future__ import annotations

import json
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latpred.collectors.timing import trace
from latpred.collectors.timing.sampling import Clock, Samples

LABEL = "latpred.sample"

# About half a millisecond: long enough for the host to queue a whole call behind it.
_STALL_CYCLES = 1_000_000


class TimedCall(NamedTuple):
    prepare: Callable[[], Any]  # sets the cache's state; never timed
    run: Callable[[], Any]
    clock: Callable[[], Clock | None]


Timer = Callable[[TimedCall, int], Samples]


def profiler(call: TimedCall, count: int) -> Samples:
    """The summed durations of the call's kernels, memsets and copies, without the gaps."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as session:
        for _ in range(count):
            call.prepare()
            with torch.profiler.record_function(LABEL):
                call.run()
        clock = call.clock()  # before the queue drains and the GPU idles
        torch.cuda.synchronize()
    batch = trace.read_batch(_exported(session), LABEL)
    return batch._replace(clock=clock)


def _exported(session: torch.profiler.profile) -> list[trace.Event]:
    # Only the exported trace has grid, block and registers in every release of torch.
    with tempfile.TemporaryDirectory(prefix="latpred-") as folder:
        path = Path(folder) / "trace.json"
        session.export_chrome_trace(str(path))
        try:
            return list(json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"])
        except (OSError, ValueError, KeyError) as error:
            raise trace.NoKernels from error


def events(call: TimedCall, count: int) -> Samples:
    """From before the first kernel to after the last, gaps and the events' own cost included."""
    cuda: Any = torch.cuda
    pairs = [(cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(count)]
    for start, end in pairs:
        cuda._sleep(_STALL_CYCLES)  # or the GPU would wait for the launch between the events
        call.prepare()
        start.record()
        call.run()
        end.record()
    clock = call.clock()
    cuda.synchronize()
    return Samples([start.elapsed_time(end) for start, end in pairs], clock)


def host(call: TimedCall, count: int) -> Samples:
    """Wall time, for CPU kernels, which are finished when the call returns."""
    times_ms = []
    for _ in range(count):
        call.prepare()
        started_ns = time.perf_counter_ns()
        call.run()
        times_ms.append((time.perf_counter_ns() - started_ns) / 1e6)
    return Samples(times_ms)


class Session(ABC):
    """Samples one call after another, and gives all their times at the end."""

    timer: str  # the one whose times these are

    @abstractmethod
    def sample(self, call: TimedCall, count: int) -> None:
        """Run the call `count` times, and wait for it, so that a fault is raised here.

        A call that raises is left out of the results, and costs the others nothing.
        """

    @abstractmethod
    def finish(self) -> list[Samples | None]:
        """The samples of each call in order, or None where they cannot be trusted."""


class MarkedSession(Session):
    """One profiler session for many calls, with a marker kernel on each side of every sample.

    It records the device alone: tracing torch's operators too would slow every launch.
    """

    timer = "profiler"

    def __init__(self) -> None:
        self._counts: list[int] = []
        self._clocks: dict[int, Clock | None] = {}  # of the calls that ended well, by place
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def sample(self, call: TimedCall, count: int) -> None:
        cuda: Any = torch.cuda
        self._counts.append(0)
        for _ in range(count):
            call.prepare()
            cuda._sleep(1)  # launches trace.MARKER
            try:
                call.run()
            finally:  # a lone marker would spoil the whole session
                cuda._sleep(1)
                self._counts[-1] += 1
        clock = call.clock()  # before the queue drains and the GPU idles
        cuda.synchronize()
        self._clocks[len(self._counts) - 1] = clock

    def finish(self) -> list[Samples | None]:
        self._profile.stop()
        try:
            batches = trace.read_marked(_exported(self._profile), self._counts)
        except trace.NoKernels:
            return [None] * len(self._clocks)
        clocked = ((batches[at], clock) for at, clock in self._clocks.items())
        return [batch and batch._replace(clock=clock) for batch, clock in clocked]


class HostSession(Session):
    timer = "host"

    def __init__(self) -> None:
        self._batches: list[Samples | None] = []

    def sample(self, call: TimedCall, count: int) -> None:
        self._batches.append(host(call, count))

    def finish(self) -> list[Samples | None]:
        return self._batches
