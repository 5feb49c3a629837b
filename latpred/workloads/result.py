"""The answer about one pass of a model, served or in torch."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.core.memory import device_gb
from latpred.schedule.interval import Interval
from latpred.schedule.kernel import Kernel
from latpred.schedule.ops_table import ops_table
from latpred.schedule.pricing import Prices
from latpred.schedule.timeline import NO_TIMELINE, Timeline, write_timeline

# The settings of a served step that are named only where they are in use.
_USUAL_SETTINGS = {"ep": 1, "dp": 1, "pp": 1, "prefill_tokens": 0, "prefix": 0, "draft_tokens": 0}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelPrediction:
    """One step of a model: the sum of its kernel times, on one GPU of each pipeline stage."""

    model: str
    gpu: str
    dtype: str
    gpu_time_ms: float
    low_ms: float  # the 90% interval
    high_ms: float
    tokens_per_s: float | None  # over the whole batch; None for a module that takes no token ids
    ops: pd.DataFrame = dataclasses.field(repr=False)
    weights_gb: float  # on each GPU, in 10^9 bytes
    kv_cache_gb: float
    gpu_memory_gb: float | None  # as CUDA reports it
    fits: bool | None  # None where the size of the GPU's memory or of the weights is unknown
    support: str  # that of the ops which take most of the time
    bandwidth_share: float  # of the time, in ops that only have a bandwidth estimate
    notes: list[str]
    phase: str | None = None
    bs: int | None = None
    seq: int | None = None
    tp: int = 1
    ep: int = 1
    dp: int = 1
    pp: int = 1
    prefill_tokens: int = 0
    prefix: int = 0
    draft_tokens: int = 0
    kv_dtype: str | None = None
    kv_cache_room_gb: float | None = None  # what an engine has left for its cache, on one GPU
    kv_cache_tokens: int | None = None  # that the replica's cache holds, in requests of this length
    measured_share: float = 0.0  # of the time, which the user's stored rows gave
    calibrated_share: float = 0.0  # and which the user's calibration moved
    # Not a field, so that `dataclasses.asdict` and a DataFrame of results leave it out.
    timeline: dataclasses.InitVar[Timeline[Kernel]] = NO_TIMELINE

    def __post_init__(self, timeline: Timeline[Kernel]) -> None:
        vars(self)["timeline"] = timeline

    def __float__(self) -> float:
        return self.gpu_time_ms

    @property
    def title(self) -> str:
        """What was asked, but for the GPU."""
        if self.phase is None:
            return f"{self.model}: one forward pass, {self.dtype}"
        cache = "" if self.kv_dtype == self.dtype else f", KV cache in {self.kv_dtype}"
        run = f"bs={self.bs} seq={self.seq} tp={self.tp}"
        return f"{self.model}: one {self.phase} step, {run}, {self.dtype}{cache}"

    @property
    def further_settings(self) -> list[str]:
        """Such words as `pp=2`, for what the title leaves out."""
        return describe_settings(vars(self))

    def write_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write when each kernel runs as a Chrome trace, for Perfetto. A .gz file is compressed."""
        write_timeline(path, [vars(self)["timeline"]])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each op."""
        ops = records_of(self.ops)
        return {name: x for name, x in vars(self).items() if name != "timeline"} | {"ops": ops}


def records_of(ops: pd.DataFrame) -> list[dict[str, Any]]:
    """Without the fields that an op lacks."""
    rows = ops.to_dict("records")
    return [{key: value for key, value in row.items() if not pd.isna(value)} for row in rows]


class BuiltOnFirstUse:
    """A result's `ops`. A DataFrame takes many times longer to build than a step to price."""

    def __get__(self, result: object, owner: type | None = None) -> Any:
        if result is None:
            return self
        if isinstance(ops := vars(result)["ops"], Prices):
            ops = vars(result)["ops"] = ops_table(ops)
        return ops

    def __set__(self, result: object, ops: pd.DataFrame | Prices) -> None:
        vars(result)["ops"] = ops


ModelPrediction.ops = BuiltOnFirstUse()


def describe_settings(settings: dict[str, Any]) -> list[str]:
    usual = _USUAL_SETTINGS.items()
    return [f"{name}={settings[name]}" for name, value in usual if settings[name] != value]


def fields_of(
    prices: Prices, gpu: GpuSpec, tokens: float | None, own_factor: float
) -> dict[str, Any]:
    """The fields of a `ModelPrediction` that follow from its kernels, for a pass over `tokens`.

    `own_factor` is the workload's own error, as `Interval.total` takes it.
    """
    time_ms, low_ms, high_ms = Interval.total(prices.parts, own_factor)
    return {
        "gpu": gpu.id,
        "gpu_time_ms": time_ms,
        "low_ms": low_ms,
        "high_ms": high_ms,
        "tokens_per_s": tokens / time_ms * 1e3 if tokens and time_ms else None,
        "gpu_memory_gb": device_gb(gpu),
        "support": prices.support,
        "bandwidth_share": prices.bandwidth_share,
        "measured_share": prices.own_shares.measured_share,
        "calibrated_share": prices.own_shares.calibrated_share,
    }
