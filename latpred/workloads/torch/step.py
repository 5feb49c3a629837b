"""A traced step's schedule and memory, under any of the choices that need no new trace."""

from __future__ import annotations

from typing import NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import cached_property
from latpred.core.memory import Live
from latpred.schedule import power
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import Repeat, Schedule
from latpred.schedule.pricing import Prices
from latpred.schedule.timeline import Timeline
from latpred.workloads.torch import fusion, optimizers
from latpred.workloads.torch.compiled import compiled_launches
from latpred.workloads.torch.graph import OPTIMIZER, Graph
from latpred.workloads.torch.launches import LAUNCH_US, Launches, as_cuda_graph, eager_launches
from latpred.workloads.torch.lowering import bytes_of, tf32_choice

# cuBLAS takes this from torch's allocator for each thread that multiplies: one, or two to train.
_WORKSPACE_BYTES = 32 << 20


class Choices(NamedTuple):
    """`predict_step` explains them."""

    tf32: bool = False
    optimizer: str | None = None
    compiled: bool = False
    cuda_graphs: bool = False
    launch_us: float = LAUNCH_US


class TorchStep:
    """It keeps the forward and backward launches, which are the same on most GPUs."""

    def __init__(self, graph: Graph, micro_batches: int = 1) -> None:
        self.graph, self.micro_batches = graph, micro_batches
        # The first micro-batch, and a later one if there is any.
        self._passes = [graph.nodes, graph.later_nodes][: min(2, micro_batches)]
        self._launches: dict[tuple[bool, bool | None], list[Launches]] = {}
        self._plans: dict[bool, list[fusion.Plan]] = {}

    def _fusions(self, compiled: bool) -> list[fusion.Plan]:
        """With `compiled`, of the whole step. Else of any parts that the program compiles."""
        if compiled not in self._plans:
            passes = self._passes
            if compiled:
                passes = [[node._replace(compiled=True) for node in nodes] for nodes in passes]
            elif not any(node.compiled for node in self.graph.nodes):
                passes = []
            self._plans[compiled] = [fusion.plan(self.graph, nodes) for nodes in passes]
        return self._plans[compiled]

    @cached_property
    def _is_mostly_compiled(self) -> bool:
        """By the program itself."""
        inside = sum(node.compiled for node in self.graph.nodes)
        eager = sum(not node.compiled and node.phase != OPTIMIZER for node in self.graph.nodes)
        return inside > eager

    def _compiled_peak(self, compiled: bool) -> fusion.Plan | None:
        """A plan frees each value after its last use, which eager code may not."""
        if compiled or self._is_mostly_compiled:
            return max(self._fusions(compiled), key=lambda plan: plan.peak_bytes)
        return None

    @cached_property
    def _tables(self) -> optimizers.Tables:
        return optimizers.tables_of(self.graph)

    def schedule(self, gpu: GpuSpec, choices: Choices) -> Schedule[Kernel]:
        key = choices.compiled, tf32_choice(gpu, asked=choices.tf32)
        if key not in self._launches:
            self._launches[key] = self._lower(*key)
        first, later = self._launches[key][0], self._launches[key][-1]
        name = choices.optimizer
        update = (
            optimizers.optimizer_launches(name, self.graph.updated, self._tables) if name else []
        )
        schedule: Schedule[Kernel] = [*first, Repeat(self.micro_batches - 1, later), *update]
        return as_cuda_graph(schedule) if choices.cuda_graphs else schedule

    def timeline(
        self, gpu: GpuSpec, choices: Choices, schedule: Schedule[Kernel], prices: Prices
    ) -> Timeline[Kernel]:
        """A training step is one of many in a row, and so meets the card's power limit."""
        burst = Timeline(gpu.id, schedule, prices.time_ms, choices.launch_us / 1e3)
        return power.at_limit(burst, gpu, prices) if self.graph.train else burst

    def _lower(self, compiled: bool, tf32: bool | None) -> list[Launches]:
        if plans := self._fusions(compiled):
            return [compiled_launches(plan, tf32) for plan in plans]
        return [
            [each for node in nodes for each in eager_launches(node, tf32)]
            for nodes in self._passes
        ]

    def gradient_bytes(self, choices: Choices) -> float:
        """The part of the peak that is the parameters' gradients."""
        graph, whole_bytes = self.graph, sum(map(bytes_of, self.graph.updated))
        if self._updating_bytes(choices) >= self._passing_bytes(choices):
            return min(whole_bytes, graph.final_gradient_bytes)
        if self.micro_batches == 1 and (plan := self._compiled_peak(choices.compiled)):
            return min(whole_bytes, plan.peak_gradient_bytes)
        return graph.peak_gradient_bytes

    def _passing_bytes(self, choices: Choices) -> int:
        return (self._compiled_peak(choices.compiled) or self.graph).peak_bytes

    def _updating_bytes(self, choices: Choices) -> int:
        graph, name = self.graph, choices.optimizer
        return graph.final_bytes + (
            optimizers.scratch_bytes(name, graph.updated, self._tables) if name else 0
        )

    def peak(self, choices: Choices) -> Live:
        """It comes during the passes, or while the optimizer runs."""
        graph, name = self.graph, choices.optimizer
        peak_bytes = max(self._passing_bytes(choices), self._updating_bytes(choices))
        added_bytes = optimizers.state_bytes(name, graph.trained, self._tables) if name else 0
        traced_bytes = sum(map(bytes_of, graph.weights.values()))
        workspace_bytes = _WORKSPACE_BYTES * (2 if graph.trained else 1)
        return Live(
            weight_bytes=traced_bytes if graph.stored_bytes is None else graph.stored_bytes,
            activation_bytes=max(peak_bytes - traced_bytes - graph.own_state_bytes, 0)
            + workspace_bytes,
            optimizer_bytes=graph.own_state_bytes + added_bytes,
        )
