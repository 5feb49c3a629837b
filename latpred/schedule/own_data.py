"""How much of a total rests on the user's stored measurements and calibrations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from latpred.predicting.notes import PARTLY_CALIBRATED, has_code
from latpred.predicting.prediction import Prediction


class OwnShares(NamedTuple):
    """Of a time. Results have a field of each name."""

    measured_share: float = 0.0
    calibrated_share: float = 0.0

    @classmethod
    def of_answer(cls, source: str, support: str, notes: Iterable[str]) -> OwnShares:
        if source == "measured":
            return _MEASURED
        partly = notes and any(has_code(note, PARTLY_CALIBRATED) for note in notes)
        return _CALIBRATED if partly or support == "calibrated" else _NONE

    @classmethod
    def of_answers(cls, answers: Sequence[Prediction]) -> OwnShares:
        """Of the sum of their times."""
        kinds = [cls.of_answer(each.source, each.support, each.notes) for each in answers]
        times_ms = [each.gpu_time_ms for each in answers]
        return cls(*np.average(kinds, axis=0, weights=times_ms).tolist())

    def notes(self, whole: str = "the time") -> list[str]:
        """However small a share is, it is named: one wrong row can be most of a total."""
        kinds = (
            "your stored measurements, which `latpred data summary` lists",
            "your calibration, which `latpred calibrate` made",
        )
        return [
            f"{percent(share).capitalize()} of {whole} rests on {kind}."
            for share, kind in zip(self, kinds, strict=True)
            if share
        ]


_NONE, _MEASURED, _CALIBRATED = OwnShares(), OwnShares(1.0, 0.0), OwnShares(0.0, 1.0)


def percent(share: float) -> str:
    """Never 0% for a share above nothing."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"
