"""The answer about a step."""

from __future__ import annotations

import dataclasses
from typing import Any

import pandas as pd

from latpred.errors import QueryError, suggest
from latpred.schedule.interval import TORCH_FACTOR, Interval
from latpred.schedule.ops_table import parts_of_table
from latpred.workloads.result import ModelPrediction

# What a step can be summed by, and the column of `ops` that holds it.
GROUPINGS = {"phase": "phase", "module": "name", "op": "op", "operator": "operator"}


def check_groupings(names: list[str]) -> None:
    for name in names:
        if name not in GROUPINGS:
            raise QueryError(f"Cannot sum a step by {name!r}. {suggest(name, GROUPINGS)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advice:
    """A change, and what it alone would save. The savings of two changes do not add up."""

    # For speed: bf16 (or fp16), pad_vocabulary, channels_last, tf32, fused_optimizer, compile or
    # cuda_graphs. For a step that does not fit: fit, or else cannot_fit.
    code: str
    text: str
    saves_ms: float  # of gpu_time_ms
    saves_wall_ms: float
    # These two only for a step that does not fit. The keys are flags of `latpred step`.
    changes: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    peak_memory_gb: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StepPrediction(ModelPrediction):
    """One step of a torch module on one GPU. `gpu_time_ms` is the sum of its kernels' times."""

    wall_ms: float  # with the host's launches and the gaps between kernels
    host_ms: float  # the host's own work, most of which overlaps the GPU's
    host_bound: bool  # whether the GPU waits for the host for over a tenth of wall_ms
    launches: int
    peak_memory_gb: float  # as torch.cuda.max_memory_allocated, in 10^9 bytes
    optimizer_gb: float  # the optimizer's state, which is part of the peak
    advice: list[Advice]  # what makes it fit, and then the greatest saving first
    train: bool
    autocast: str | None
    optimizer: str | None
    compiled: bool
    # With weights_gb, optimizer_gb and kv_cache_gb, these two add up to the peak.
    gradients_gb: float = 0.0
    activations_gb: float = 0.0  # with the inputs and every temporary
    parameters: int = 0
    mfu: float | None = None  # the model's FLOPs in wall_ms, over the GPU's peak rate

    @property
    def memory(self) -> dict[str, float]:
        """What the peak is made of, in 10^9 bytes."""
        parts = ("weights", "gradients", "optimizer", "kv_cache", "activations")
        return {part: getattr(self, f"{part}_gb") for part in parts}

    @property
    def title(self) -> str:
        """What was asked, but for the GPU."""
        kind = "training step" if self.train else "forward pass"
        kind = "decode step" if self.phase == "decode" else kind
        words = [
            f"bs={self.bs} seq={self.seq}" if self.bs else None,
            self.dtype + (f" under {self.autocast} autocast" if self.autocast else ""),
            self.optimizer,
            "compiled" if self.compiled else None,
        ]
        return f"{self.model}: one {kind}, {', '.join(filter(None, words))}"

    def table(self, *by: str) -> pd.DataFrame:
        """The calls, time, interval and share of each group, the slowest first.

        Args:
            *by: Any of "phase", "module", "op" (latpred's) and "operator" (torch's). By default,
                the phase.
        """
        names = list(dict.fromkeys(by or ["phase"]))
        check_groupings(names)
        ops = self.ops.rename(columns={column: name for name, column in GROUPINGS.items()})
        groups = ops.groupby(names)
        sums = groups[["count", "gpu_time_ms", "share"]].sum()
        totals = [Interval.total(parts_of_table(rows), TORCH_FACTOR) for _, rows in groups]
        sums.insert(2, "low_ms", [total.low_ms for total in totals])
        sums.insert(3, "high_ms", [total.high_ms for total in totals])
        return sums.sort_values("gpu_time_ms", ascending=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each op and each piece of advice."""
        return super().to_dict() | {"advice": list(map(dataclasses.asdict, self.advice))}
