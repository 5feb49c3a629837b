"""Wall time: the GPU runs each kernel once the host has queued it and the last one is done."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from latpred.schedule.kernel import Kernel
from latpred.workloads.torch.launches import HostCall

# With an H100 on a 16-core virtual machine, a launch took 17 to 27 us and a gap 1.2 to 2.
LAUNCH_US = 22.0  # the host's time for one eager operator, with the Python and views around it
_GAP_US = 1.5  # the GPU's idle time between two kernels that are both queued
_GRAPH_GAP_US = 1.0  # the same within a CUDA graph; a rule of thumb
_HOST_BOUND_SHARE = 0.1  # of the wall time, that the GPU must wait for the host to be bound by it


class Timeline(NamedTuple):
    wall_ms: float
    host_ms: float  # the host's own work
    host_bound: bool
    launches: int


def play(
    calls: Iterable[HostCall],
    time_ms: Callable[[Kernel], float],
    *,
    launch_us: float,
    cuda_graphs: bool,
) -> Timeline:
    """A CUDA graph is one launch for the host, whatever it holds."""
    gap_ms = (_GRAPH_GAP_US if cuda_graphs else _GAP_US) / 1e3
    host_at = host_ms = launch_us / 1e3 if cuda_graphs else 0.0
    gpu_at = busy_ms = 0.0
    launches = 0
    for call in calls:
        own_ms = 0.0 if cuda_graphs else call.host_cost * launch_us / 1e3
        host_at, host_ms = host_at + own_ms, host_ms + own_ms
        count = sum(each.launches for each in call.kernels)
        took_ms = sum(time_ms(each.kernel) for each in call.kernels) + count * gap_ms
        gpu_at = max(gpu_at, host_at) + took_ms
        busy_ms, launches = busy_ms + took_ms, launches + count
        if call.waits:
            host_at = gpu_at
    return Timeline(gpu_at, host_ms, gpu_at - busy_ms > _HOST_BOUND_SHARE * gpu_at, launches)
