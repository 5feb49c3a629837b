"""How much of a total rests on the user's stored measurements and calibrations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from latpred.predicting.notes import PARTLY_CALIBRATED, has_code
from latpred.predicting.prediction import Prediction


class OwnShares(NamedTuple):
    """The fractions of a total that come from the user's measurements and calibration."""

    measured_share: float = 0.0
    calibrated_share: float = 0.0

    @classmethod
    def of(cls, answers: Iterable[tuple[Prediction | None, float]]) -> OwnShares:
        """From answers, each with the time that it accounts for. None stands for other time."""
        total_ms = measured_ms = calibrated_ms = 0.0
        for answer, time_ms in answers:
            total_ms += time_ms
            if answer and answer.source == "measured":
                measured_ms += time_ms
            elif answer and (answer.support == "calibrated" or (answer.notes and _partly(answer))):
                calibrated_ms += time_ms
        return cls(measured_ms / total_ms, calibrated_ms / total_ms) if total_ms else cls()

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


def _partly(answer: Prediction) -> bool:
    return any(has_code(note, PARTLY_CALIBRATED) for note in answer.notes)


def percent(share: float) -> str:
    """Never 0% for a share above nothing."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"
