"""A traced step on one GPU, under any of the choices that need no new trace."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.predicting.predictor import Predictor
from latpred.schedule.kernel import Kernel
from latpred.schedule.priced_ops import price, price_one
from latpred.workloads.torch import optimizers
from latpred.workloads.torch.launches import HostCall
from latpred.workloads.torch.lowering import tf32_choice
from latpred.workloads.torch.passes import Passes
from latpred.workloads.torch.timeline import Timeline, play

BACKEND = "torch"
# cuBLAS takes this from torch's allocator for each thread that multiplies: one, or two to train.
_WORKSPACE_BYTES = 32 << 20


class Choices(NamedTuple):
    tf32: bool
    optimizer: str | None
    compiled: bool
    cuda_graphs: bool
    launch_us: float


class Pricer:
    def __init__(self, passes: Passes, gpu: GpuSpec, predictor: Predictor) -> None:
        self.graph, self.gpu = passes.graph, gpu
        self._passes, self._predictor = passes, predictor
        self._times_ms: dict[Kernel, float] = {}

    def calls(self, choices: Choices) -> list[HostCall]:
        tf32 = tf32_choice(self.gpu, asked=choices.tf32)
        calls = self._passes.calls(compiled=choices.compiled, tf32=tf32)
        if choices.optimizer:
            calls += optimizers.optimizer_calls(choices.optimizer, self.graph.trained)
        return calls

    def _time_ms(self, kernel: Kernel) -> float:
        if (time_ms := self._times_ms.get(kernel)) is None:
            one = price_one(kernel, self.gpu, BACKEND, self._predictor)
            time_ms = self._times_ms[kernel] = float(one["gpu_time_ms"])
        return time_ms

    def gpu_time_ms(self, calls: list[HostCall]) -> float:
        return sum(self._time_ms(each.kernel) for call in calls for each in call.kernels)

    def timeline(self, calls: list[HostCall], choices: Choices) -> Timeline:
        return play(
            calls, self._time_ms, launch_us=choices.launch_us, cuda_graphs=choices.cuda_graphs
        )

    def ops(self, calls: list[HostCall]) -> pd.DataFrame:
        """A row for each distinct kernel of each phase, module and operator."""
        counts = Counter(
            (call.phase, call.operator, each.kernel._replace(name=call.place))
            for call in calls
            for each in call.kernels
        )
        rows = [(kernel, count) for (_, _, kernel), count in counts.items()]
        ops = price(rows, self.gpu, BACKEND, self._predictor)
        ops.insert(0, "phase", [phase for phase, _, _ in counts])
        ops.insert(2, "operator", [operator for _, operator, _ in counts])
        return ops

    def state_bytes(self, choices: Choices) -> int:
        name = choices.optimizer
        return optimizers.state_bytes(name, self.graph.trained) if name else 0

    def peak_bytes(self, choices: Choices) -> int:
        graph, name = self.graph, choices.optimizer
        peak = self._passes.peak_bytes(compiled=choices.compiled)
        stepping = graph.final_bytes + (
            optimizers.scratch_bytes(name, graph.trained) if name else 0
        )
        workspaces = _WORKSPACE_BYTES * (2 if graph.trained else 1)
        return max(peak, stepping) + self.state_bytes(choices) + workspaces
