"""Predicts whole columns of kernels, and keeps count of how well they are supported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.measurements.features import Array
from latpred.predicting.prediction import Prediction
from latpred.predicting.predictor import Predictor
from latpred.schedule.kernel import Kernel, with_shape
from latpred.schedule.own_data import OwnShares
from latpred.schedule.priced_ops import KernelPricer


class Prices:
    """Each kernel gets the price that it has in a model's step."""

    def __init__(self, predictor: Predictor, gpu: GpuSpec, backend: str | None) -> None:
        self._engine = KernelPricer(gpu, backend, predictor)
        self._nccl = KernelPricer(gpu, "nccl", predictor)
        self._answers: dict[str, list[Prediction]] = defaultdict(list)

    def of_kernels(self, kernels: Iterable[Kernel], *, nccl: bool = False) -> Array:
        """The time of one call of each, in ms. `nccl` asks for NCCL's collectives."""
        pricer = self._nccl if nccl else self._engine
        answers = list(map(pricer.answer, kernels))
        for answer in answers:
            self._answers[answer.op].append(answer)
        return np.array([answer.gpu_time_ms for answer in answers], float)

    def of_sizes(self, kernel: Kernel, *, nccl: bool = False, **columns: Any) -> Array:
        """The times in ms of a kernel, with some of its fields replaced by columns of values."""
        rows: list[Any] = pd.DataFrame(columns).to_dict("records")
        return self.of_kernels((with_shape(kernel, **row) for row in rows), nccl=nccl)

    def own_shares(self) -> OwnShares:
        """Of the sum of all the times that were asked for."""
        return OwnShares.of_answers([one for each in self._answers.values() for one in each])

    def summary(self) -> list[dict[str, Any]]:
        """For each op, the means over its predictions. The ratios are the 90% interval's ends."""
        return [_summary(op, answers) for op, answers in sorted(self._answers.items())]


def _summary(op: str, answers: list[Prediction]) -> dict[str, Any]:
    columns: dict[str, list[float]] = {
        "unseen_share": [each.support == "unseen" for each in answers],
        "out_of_range_share": [not each.in_range for each in answers],
        "low_ratio": [each.low_ms / each.gpu_time_ms for each in answers],
        "high_ratio": [each.high_ms / each.gpu_time_ms for each in answers],
    }
    means = {name: round(float(np.mean(values)), 3) for name, values in columns.items()}
    own = OwnShares.of_answers(answers)
    return {"op": op, **means, "predictions": len(answers), **own._asdict()}
