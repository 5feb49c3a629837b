"""The answer to one query."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from latpred.ops.formula_parts import BASELINE_FLOOR_US

if TYPE_CHECKING:
    from latpred.predicting.estimator import Estimator
    from latpred.predicting.explanation import Explanation

Bound = Literal["compute", "memory", "launch"]

# A kernel is bound by its launch if it lasts under so many usual floors, and its work at the card's
# peak is under this share of its time. A slow card's floor, or that of an op with several kernels,
# is some times the usual one; so a longer kernel counts too, if it does next to nothing.
_SHORT_FLOORS, _SMALL_SHARE = 2.0, 1 / 4
_MOST_FLOORS, _NEGLIGIBLE_SHARE = 6.0, 1 / 50


def bound_of(time_us: float, compute_us: float, memory_us: float, usual_floor_us: float) -> Bound:
    """From the work's times at the card's peaks, and the op's usual floor, or 0 if it has none.

    It uses no fitted floor, so that a measurement and a model of the same time agree.
    """
    floors = time_us / (usual_floor_us or BASELINE_FLOOR_US)
    if floors < _MOST_FLOORS:
        little_us = time_us * (_SMALL_SHARE if floors < _SHORT_FLOORS else _NEGLIGIBLE_SHARE)
        if compute_us < little_us and memory_us < little_us:
            return "launch"
    return "compute" if compute_us > memory_us else "memory"


class _Explainable:
    """Not a field of the dataclass, so that comparing, printing and `asdict` leave it out."""

    __slots__ = ("_basis",)
    # The estimator that answered and the shape; or in a pickled copy, the arguments of `predict`.
    _basis: tuple[Estimator, Sequence[float]] | dict[str, Any] | None


@dataclasses.dataclass(slots=True)
class Prediction(_Explainable):
    """How long an op takes on the device, and how far to trust that."""

    gpu_time_ms: float
    low_ms: float  # the 90% interval
    high_ms: float
    op: str
    gpu: str  # the exact variant
    dtype: str
    source: Literal["model", "measured"]
    support: Literal["seen", "calibrated", "unseen"]  # data for this GPU, op and dtype
    in_range: bool  # whether training covers such a shape
    notes: list[str]  # what to distrust
    flops: float
    bytes: float
    intensity: float  # FLOPs for each byte
    bound: Bound | None  # the side of the roofline, or the floor of any kernel; None on a cpu
    # The analytic model's choice, which the library's need not match; None for a measurement.
    tile: tuple[int, int] | None

    def __float__(self) -> float:
        return self.gpu_time_ms

    def explain(self) -> Explanation:
        """Why it takes this long, as text. The figures are in the result's `parts`."""
        from latpred.predicting.explanation import explain

        return explain(self, getattr(self, "_basis", None))

    def __reduce__(self) -> tuple[Any, ...]:
        # An estimator holds machine code, which means nothing in another process.
        basis = getattr(self, "_basis", None)
        asked = basis[0].arguments(basis[1]) if isinstance(basis, tuple) else basis
        values = tuple(getattr(self, field.name) for field in dataclasses.fields(self))
        return Prediction, values, (None, {"_basis": asked})

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"notes": [str(note) for note in self.notes]}
