"""The times in an export's tables, with a tally of how far they can be trusted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from latpred.measurements.features import Array
from latpred.predicting.prediction import Prediction
from latpred.schedule.kernel import Kernel, with_shape
from latpred.schedule.own_data import OwnShares
from latpred.schedule.pricing import Pricer


class Tally:
    """Keeps every answer that goes into a table. A kernel costs what it does in a model's step."""

    def __init__(self, pricer: Pricer) -> None:
        self._pricer = pricer
        self._answers: dict[str, list[Prediction]] = defaultdict(list)

    def times_ms(self, kernels: Iterable[Kernel]) -> Array:
        """The time of one call of each kernel."""
        answers = list(map(self._pricer.answer, kernels))
        for answer in answers:
            self._answers[answer.op].append(answer)
        return np.array([answer.gpu_time_ms for answer in answers], float)

    def sweep_ms(self, kernel: Kernel, **columns: Any) -> Array:
        """The times of a kernel, with some of its fields replaced by columns of values."""
        rows: list[Any] = pd.DataFrame(columns).to_dict("records")
        return self.times_ms(with_shape(kernel, **row) for row in rows)

    def own_shares(self) -> OwnShares:
        """The user's shares of the sum of all the times that were asked for."""
        return _own_shares(one for each in self._answers.values() for one in each)

    def summary(self) -> list[dict[str, Any]]:
        """For each op, the means over its predictions. The ratios are the 90% interval's ends."""
        return [_summary(op, answers) for op, answers in sorted(self._answers.items())]


def _own_shares(answers: Iterable[Prediction]) -> OwnShares:
    return OwnShares.of((answer, answer.gpu_time_ms) for answer in answers)


def _summary(op: str, answers: list[Prediction]) -> dict[str, Any]:
    columns: dict[str, list[float]] = {
        "unseen_share": [each.support == "unseen" for each in answers],
        "out_of_range_share": [not each.in_range for each in answers],
        "low_ratio": [each.low_ms / each.gpu_time_ms for each in answers],
        "high_ratio": [each.high_ms / each.gpu_time_ms for each in answers],
    }
    means = {name: round(float(np.mean(values)), 3) for name, values in columns.items()}
    own = _own_shares(answers)
    return {"op": op, **means, "predictions": len(answers), **own._asdict()}
