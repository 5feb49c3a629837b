"""A step's forward and backward calls, which no GPU changes, and so are worked out once."""

from __future__ import annotations

from latpred.core.locks import cached_property
from latpred.workloads.torch import fusion
from latpred.workloads.torch.compiled import compiled_calls
from latpred.workloads.torch.graph import Graph
from latpred.workloads.torch.launches import HostCall, eager_calls


class Passes:
    def __init__(self, graph: Graph, micro_batches: int) -> None:
        self.graph, self.micro_batches = graph, micro_batches
        # The first micro-batch, and a later one if there is any.
        self._nodes = [graph.nodes, graph.later_nodes][: min(2, micro_batches)]
        self._calls: dict[tuple[bool, bool | None], list[list[HostCall]]] = {}

    @cached_property
    def _plans(self) -> list[fusion.Plan]:
        return [fusion.plan(self.graph, nodes) for nodes in self._nodes]

    def calls(self, *, compiled: bool, tf32: bool | None) -> list[HostCall]:
        if (compiled, tf32) not in self._calls:
            self._calls[compiled, tf32] = (
                [compiled_calls(plan, tf32) for plan in self._plans]
                if compiled
                else [eager_calls(nodes, tf32) for nodes in self._nodes]
            )
        passes = self._calls[compiled, tf32]
        return passes[0] + passes[-1] * (self.micro_batches - 1)

    def peak_bytes(self, *, compiled: bool) -> int:
        return max(plan.peak_bytes for plan in self._plans) if compiled else self.graph.peak_bytes
