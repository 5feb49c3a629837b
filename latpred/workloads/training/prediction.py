"""The answer about a training job."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import pandas as pd

from latpred.schedule.kernel import Kernel
from latpred.schedule.timeline import NO_TIMELINE, Timeline, write_timeline
from latpred.workloads.result import BuiltOnFirstUse, records_of
from latpred.workloads.training.layout import TrainingLayout

HOURS_PER_DAY = 24


def time_unit(hours: float) -> tuple[str, float]:
    """The one to show such a time in, and its length in hours."""
    if hours > 2 * HOURS_PER_DAY:
        return "days", HOURS_PER_DAY
    return ("hours", 1.0) if hours >= 1 else ("minutes", 1 / 60)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainingPrediction:
    """One optimizer step of a job, and with `tokens` the whole job."""

    model: str
    recipe: str  # in words: the sequence's length, the precision, the optimizer and the framework
    gpu: str
    gpus: int
    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    virtual_stages: int
    zero: int
    sequence_parallel: bool
    micro_batch: int
    grad_accum: int
    checkpointing: str
    batch_tokens: int  # in one step, on all the GPUs
    step_ms: float
    low_ms: float  # the 90% interval
    high_ms: float
    tokens_per_s: float  # on all the GPUs
    mfu: float  # the model's FLOPs, over what the GPUs' peak rate does in the step
    power_slowdown: float  # the products' time at the power limit, over that in a short benchmark
    hours: float | None  # these three with `tokens`
    hours_low: float | None
    hours_high: float | None
    cost: float | None  # these three with `tokens` and `price`
    cost_low: float | None
    cost_high: float | None
    peak_memory_gb: float  # on the fullest GPU, as torch.cuda.max_memory_allocated, in 10^9 bytes
    usable_memory_gb: float | None  # what such a GPU has for tensors
    fits: bool | None  # None where the size of the GPU's memory is unknown
    memory: dict[str, float]  # weights, gradients, optimizer, activations and buffers
    time: dict[str, float]  # compute, communication, bubble, host and optimizer, in ms
    layers_per_stage: tuple[int, ...]
    measured_share: float  # of the kernels' time, which the user's stored rows gave
    calibrated_share: float  # and which the user's calibration moved
    notes: list[str]
    ops: pd.DataFrame = dataclasses.field(repr=False)  # of the busiest stage, in short bursts
    # Not a field, so that `dataclasses.asdict` and a DataFrame of results leave it out.
    timeline: dataclasses.InitVar[Timeline[Kernel]] = NO_TIMELINE

    def __post_init__(self, timeline: Timeline[Kernel]) -> None:
        vars(self)["timeline"] = timeline

    def __float__(self) -> float:
        return self.step_ms

    @property
    def days(self) -> float | None:
        return self.hours and self.hours / HOURS_PER_DAY

    @property
    def layout(self) -> TrainingLayout:
        return TrainingLayout.of(vars(self))

    @property
    def title(self) -> str:
        """What was asked, but for the GPUs and the layout."""
        return f"{self.model}: {self.recipe}"

    def write_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write when each kernel runs as a Chrome trace, for Perfetto. A .gz file is compressed."""
        write_timeline(path, [vars(self)["timeline"]])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each op."""
        values = {name: x for name, x in vars(self).items() if name != "timeline"}
        return values | {"days": self.days, "ops": records_of(self.ops)}


TrainingPrediction.ops = BuiltOnFirstUse()
