"""The launches of a torch call, with what they cost the host."""

from __future__ import annotations

from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import After, Launch, Schedule, Stream, Wait, map_launches
from latpred.workloads.torch.graph import OPTIMIZER, Node
from latpred.workloads.torch.lowering import Kernels, kernels_of_node

# With an H100 on a 16-core virtual machine, a launch took 17 to 27 us and a gap 1.2 to 2.
LAUNCH_US = 22.0  # the host's time for one eager operator, with the Python and views around it
GAP_MS = 1.5e-3  # the GPU's idle time between two kernels that are both queued
_GRAPH_GAP_MS = 1e-3  # the same within a CUDA graph; a rule of thumb
# A further kernel of the same operator skips Python, the dispatcher and autograd.
_FURTHER_LAUNCH_COST = 0.75
# An optimizer runs outside any module and with autograd off, so its operators are cheaper. It also
# sorts each parameter and its state into lists.
OPTIMIZER_CALL_COST, PARAMETER_COST = 0.6, 0.5

Launches = list[Launch[Kernel] | Wait]


def launches_of(node: Node, kernels: Kernels, host_cost: float = 1.0) -> Launches:
    """One call by the host. `host_cost` is for its first kernel; an eager operator's is 1."""
    # cuDNN queues a recurrent layer's later steps while its first ones run.
    queued = sum(1 if kernel.op == "recurrent" else kernel.launches for kernel in kernels)
    host_cost += _FURTHER_LAUNCH_COST * (queued - 1)
    stream = Stream(node.stream)
    launches: Launches = []
    for at, kernel in enumerate(kernels, start=1):
        placed = kernel._replace(name=node.place, phase=node.phase, operator=node.call.operator)
        event = node.event if at == len(kernels) else None
        gap_ms = kernel.launches * GAP_MS
        launches.append(Launch(placed, stream, node.after, host_cost, gap_ms, event))
        host_cost = 0.0  # the host has queued them all by then
    awaited: After = (stream, *node.then_awaits) if node.waits else node.then_awaits
    return [*launches, Wait(after=awaited)] if awaited else launches


def eager_launches(node: Node, tf32: bool | None) -> Launches:
    host_cost = OPTIMIZER_CALL_COST if node.phase == OPTIMIZER else 1.0
    return launches_of(
        node, kernels_of_node(node, tf32), host_cost + PARAMETER_COST * node.parameters
    )


def as_cuda_graph(schedule: Schedule[Kernel]) -> Schedule[Kernel]:
    """A CUDA graph is one launch for the host, whatever it holds."""

    def captured(launch: Launch[Kernel]) -> Launch[Kernel]:
        return launch._replace(host_cost=0.0, gap_ms=launch.kernel.launches * _GRAPH_GAP_MS)

    return [Wait(host_cost=1.0), *map_launches(schedule, captured)]
