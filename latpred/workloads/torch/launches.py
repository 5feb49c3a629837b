"""The launches of a torch call, with what they cost the host."""

from __future__ import annotations

from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import COMPUTE, Launch, Schedule, Wait, map_launches
from latpred.workloads.torch.graph import Node
from latpred.workloads.torch.lowering import Kernels

# With an H100 on a 16-core virtual machine, a launch took 17 to 27 us and a gap 1.2 to 2.
LAUNCH_US = 22.0  # the host's time for one eager operator, with the Python and views around it
_GAP_MS = 1.5e-3  # the GPU's idle time between two kernels that are both queued
_GRAPH_GAP_MS = 1e-3  # the same within a CUDA graph; a rule of thumb
# A further kernel of the same operator skips Python, the dispatcher and autograd.
_FURTHER_LAUNCH_COST = 0.75

Launches = list[Launch[Kernel] | Wait]


def launches_of(node: Node, kernels: Kernels, host_cost: float = 1.0) -> Launches:
    """One call by the host. `host_cost` is for its first kernel; an eager operator's is 1."""
    host_cost += _FURTHER_LAUNCH_COST * (sum(kernel.launches for kernel in kernels) - 1)
    launches: Launches = []
    for kernel in kernels:
        placed = kernel._replace(name=node.place, phase=node.phase, operator=node.call.operator)
        launches.append(Launch(placed, host_cost=host_cost, gap_ms=kernel.launches * _GAP_MS))
        host_cost = 0.0  # the host has queued them all by then
    return [*launches, Wait(after=(COMPUTE,))] if node.waits else launches


def as_cuda_graph(schedule: Schedule[Kernel]) -> Schedule[Kernel]:
    """A CUDA graph is one launch for the host, whatever it holds."""

    def captured(launch: Launch[Kernel]) -> Launch[Kernel]:
        return launch._replace(host_cost=0.0, gap_ms=launch.kernel.launches * _GRAPH_GAP_MS)

    return [Wait(host_cost=1.0), *map_launches(schedule, captured)]
