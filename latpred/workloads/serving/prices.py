"""The times of many steps on one GPU, with each distinct kernel priced once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latpred.core.gpu_spec import GpuSpec
from latpred.schedule.kernel import Kernel
from latpred.schedule.own_data import OwnShares
from latpred.schedule.priced_ops import KernelPricer, PredictorLike
from latpred.workloads.serving.step import Stage, Step

Times = NDArray[np.float64]  # in ms: the estimate, and the ends of its interval


class StageTime(NamedTuple):
    times: Times  # without the kernels that an engine hides behind others
    unseen_ms: float  # in kernels that have no measurements on this GPU
    own_ms: Times  # in kernels that rest on the user's data, in the order of `OwnShares`
    launches: int


class Prices:
    def __init__(self, gpu: GpuSpec, backend: str | None, predictor: PredictorLike) -> None:
        self.gpu = gpu
        self._pricer = KernelPricer(gpu, backend, predictor)

    def of(self, step: Step) -> list[StageTime]:
        return [self._sum(stage) for stage in step.stages]

    def _sum(self, stage: Stage) -> StageTime:
        waited = [count - stage.overlapped[kernel] for kernel, count in stage.kernels.items()]
        sums = np.dot(waited, [self._one(kernel) for kernel in stage.kernels])
        return StageTime(
            times=sums[:3],
            unseen_ms=float(sums[3]),
            own_ms=sums[4:],
            launches=stage.kernels.total(),
        )

    def _one(self, kernel: Kernel) -> list[float]:
        one = self._pricer.answer(kernel)
        unseen_ms = one.gpu_time_ms if one.support == "unseen" else 0.0
        own = OwnShares.of_answer(one.source, one.support, one.notes)
        own_ms = [share * one.gpu_time_ms for share in own]
        return [one.gpu_time_ms, one.low_ms, one.high_ms, unseen_ms, *own_ms]
