"""A step as the calls that the host makes, in order, each with the kernels that it launches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from latpred.workloads.torch.graph import Node
from latpred.workloads.torch.lowering import Lowered, kernels_of


class HostCall(NamedTuple):
    phase: str
    place: str
    operator: str
    kernels: tuple[Lowered, ...]
    # Its cost to the host, where that of an eager operator with one kernel is 1.
    host_cost: float
    waits: bool = False


# A further kernel of the same operator skips Python, the dispatcher and autograd.
_FURTHER_LAUNCH_COST = 0.75


def host_cost(kernels: Iterable[Lowered], first: float = 1.0) -> float:
    return first + _FURTHER_LAUNCH_COST * (sum(each.launches for each in kernels) - 1)


def eager_calls(nodes: Iterable[Node], tf32: bool | None) -> list[HostCall]:
    calls = []
    for node in nodes:
        kernels = kernels_of(node.call, tf32)
        cost = host_cost(kernels)
        calls.append(
            HostCall(node.phase, node.place, node.call.operator, kernels, cost, node.waits)
        )
    return calls
