"""The three timers. They measure different things, so a row never mixes them."""

from __future__ import annotations

import itertools
import json
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from latpred.collectors.timing import trace
from latpred.collectors.timing.sampling import Clock, Samples

# About half a millisecond: long enough for the host to queue a whole call behind it.
_STALL_CYCLES = 1_000_000


class TimedCall(NamedTuple):
    prepare: Callable[[], Any]  # sets the cache's state; never timed
    run: Callable[[], Any]
    clock: Callable[[], Clock | None]


class Timer(ABC):
    """Samples one call or several in turn, and gives all their times at the end."""

    name: ClassVar[str]  # stored with the row

    def __init__(self) -> None:
        self._taken: list[Samples | None] = []

    @abstractmethod
    def sample(self, call: TimedCall, count: int) -> None:
        """Run the call `count` times, and wait for it, so that a fault is raised here.

        A call that raises is left out of the results, and costs the others nothing.
        """

    def finish(self) -> list[Samples | None]:
        """The samples of each call in order, or None where they cannot be trusted."""
        return self._taken


class ProfilerTimer(Timer):
    """The summed durations of the call's kernels, memsets and copies, without the gaps."""

    name = "profiler"

    def __init__(self) -> None:
        self._labels = (f"latpred.sample.{number}" for number in itertools.count())
        self._clocks: dict[str, Clock | None] = {}  # of the calls that ended well, by label
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        torch.cuda.synchronize()
        self._profile = torch.profiler.profile(activities=activities)
        self._profile.start()

    def sample(self, call: TimedCall, count: int) -> None:
        label = next(self._labels)
        for _ in range(count):
            call.prepare()
            with torch.profiler.record_function(label):
                call.run()
        clock = call.clock()  # before the queue drains and the GPU idles
        torch.cuda.synchronize()
        self._clocks[label] = clock

    def finish(self) -> list[Samples | None]:
        self._profile.stop()
        found = trace.read_samples(self._events(), list(self._clocks))
        return [
            samples._replace(clock=clock) if samples else None
            for samples, clock in zip(found, self._clocks.values(), strict=True)
        ]

    def _events(self) -> list[trace.Event]:
        # Only the exported trace has grid, block and registers in every release of torch.
        with tempfile.TemporaryDirectory(prefix="latpred-") as folder:
            path = Path(folder) / "trace.json"
            self._profile.export_chrome_trace(str(path))
            try:
                text = path.read_text(errors="replace")
                return list(json.loads(text, strict=False)["traceEvents"])
            except (OSError, ValueError, KeyError):
                return []


class EventTimer(Timer):
    """From before the first kernel to after the last, gaps and the events' own cost included."""

    name = "events"

    def sample(self, call: TimedCall, count: int) -> None:
        cuda: Any = torch.cuda
        pairs = [
            (cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(count)
        ]
        for start, end in pairs:
            cuda._sleep(_STALL_CYCLES)  # or the GPU would wait for the launch between the events
            call.prepare()
            start.record()
            call.run()
            end.record()
        clock = call.clock()
        cuda.synchronize()
        self._taken.append(Samples([start.elapsed_time(end) for start, end in pairs], clock))


class HostTimer(Timer):
    """Wall time, for CPU kernels, which are finished when the call returns."""

    name = "host"

    def sample(self, call: TimedCall, count: int) -> None:
        times_ms = []
        for _ in range(count):
            call.prepare()
            started_ns = time.perf_counter_ns()
            call.run()
            times_ms.append((time.perf_counter_ns() - started_ns) / 1e6)
        self._taken.append(Samples(times_ms))
