"""The answer to one query."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

Bound = Literal["compute", "memory"]


def bound_of(intensity: float, bytes_per_us: float, flops_per_us: float) -> Bound:
    return "compute" if intensity * bytes_per_us > flops_per_us else "memory"


@dataclasses.dataclass(slots=True)
class Prediction:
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
    bound: Bound | None  # the side of the roofline; None on a cpu
    # The analytic model's choice, which the library's need not match; None for a measurement.
    tile: tuple[int, int] | None

    def __float__(self) -> float:
        return self.gpu_time_ms

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"notes": [str(note) for note in self.notes]}
