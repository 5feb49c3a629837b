"""The three timers. They measure different things, so a row never mixes them."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latpred.collectors import trace
from latpred.collectors.sampling import Batch, Clock

LABEL = "latpred.sample"

# About half a millisecond: long enough for the host to queue a whole call behind it.
_STALL_CYCLES = 1_000_000


class Call(NamedTuple):
    prepare: Callable[[], Any]  # sets the cache's state; never timed
    run: Callable[[], Any]
    clock: Callable[[], Clock | None]


Timer = Callable[[Call, int], Batch]


def profiler(call: Call, count: int) -> Batch:
    """The summed durations of the call's kernels, without the gaps between them."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as session:
        for _ in range(count):
            call.prepare()
            with torch.profiler.record_function(LABEL):
                call.run()
        clock = call.clock()  # before the queue drains and the GPU idles
        torch.cuda.synchronize()
    # Only the exported trace has grid, block and registers in every release of torch.
    with tempfile.TemporaryDirectory(prefix="latpred-") as folder:
        path = Path(folder) / "trace.json"
        session.export_chrome_trace(str(path))
        try:
            events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
        except (OSError, ValueError, KeyError) as error:
            raise trace.NoKernels from error
    return trace.read_batch(events, LABEL)._replace(clock=clock)


def events(call: Call, count: int) -> Batch:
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
    return Batch([start.elapsed_time(end) for start, end in pairs], clock)


def host(call: Call, count: int) -> Batch:
    """Wall time, for CPU kernels, which are finished when the call returns."""
    times_ms = []
    for _ in range(count):
        call.prepare()
        started_ns = time.perf_counter_ns()
        call.run()
        times_ms.append((time.perf_counter_ns() - started_ns) / 1e6)
    return Batch(times_ms)
