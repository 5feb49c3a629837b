"""Runs: timings of a whole model, of many kernels, or of a kernel that is not fully described.

They are kept and summarised, but they answer no query and are never trained on.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

# An outlier is far from the median both by the usual robust score and in plain proportion, so
# that the smallest wobble in a very steady run is not one.
_OUTLIER_SCORE = 3.5
_OUTLIER_SHARE = 0.10
_MAD_TO_SIGMA = 1.4826
_FEWEST_TO_JUDGE = 3


def is_time(value: float) -> bool:
    """Harnesses write zero or NaN for a run that failed."""
    return 0 < value < math.inf


def _split_outliers(samples: Sequence[float]) -> tuple[list[float], list[float]]:
    """The samples that belong together, and those that do not."""
    if len(samples) < _FEWEST_TO_JUDGE:
        return list(samples), []
    middle = statistics.median(samples)
    sigma = _MAD_TO_SIGMA * statistics.median(abs(sample - middle) for sample in samples)
    furthest = max(_OUTLIER_SCORE * sigma, _OUTLIER_SHARE * middle)
    kept = [sample for sample in samples if abs(sample - middle) <= furthest]
    return kept, [sample for sample in samples if abs(sample - middle) > furthest]


@dataclasses.dataclass
class Run:
    """One workload with all its repeats."""

    format: str
    name: str
    gpu: str | None
    settings: dict[str, Any]
    samples_ms: list[float] = dataclasses.field(default_factory=list)
    warmup_ms: list[float] = dataclasses.field(default_factory=list)
    eager_samples_ms: list[float] = dataclasses.field(default_factory=list)  # if this is compiled
    failures: int = 0

    def add(self, time_ms: float, eager_ms: float = math.nan) -> None:
        if not is_time(time_ms):
            self.failures += 1
            return
        self.samples_ms.append(time_ms)
        if is_time(eager_ms):
            self.eager_samples_ms.append(eager_ms)

    @property
    def failed(self) -> bool:
        return not (self.samples_ms or self.warmup_ms)

    @property
    def median_ms(self) -> float | None:
        """The median of all repeats but the warm-up. An outlier is only one more large sample."""
        return statistics.median(self.samples_ms) if self.samples_ms else None

    @property
    def eager_ms(self) -> float | None:
        return statistics.median(self.eager_samples_ms) if self.eager_samples_ms else None

    def summary(self) -> dict[str, Any]:
        """What the run's owner wants to know. The spread leaves out the outliers."""
        kept, outliers = _split_outliers(self.samples_ms)
        median_ms, eager_ms, tokens = self.median_ms, self.eager_ms, self.settings.get("tokens")
        tokens = tokens if isinstance(tokens, int | float) else None  # an axis may hold any text
        return {
            "format": self.format,
            "name": self.name,
            "gpu": self.gpu,
            "settings": self.settings,
            "status": "failed" if self.failed else "ok" if kept else "warm-up only",
            "repeats": len(self.samples_ms),
            "failures": self.failures,
            "median_ms": median_ms,
            "min_ms": min(kept, default=None),
            "max_ms": max(kept, default=None),
            "stdev_ms": statistics.stdev(kept) if len(kept) > 1 else None,
            "outliers_ms": outliers,
            "warmup_ms": self.warmup_ms,
            "eager_ms": eager_ms,
            "speedup": eager_ms / median_ms if eager_ms and median_ms else None,
            "ms_per_token": median_ms / tokens if median_ms and tokens else None,
        }
