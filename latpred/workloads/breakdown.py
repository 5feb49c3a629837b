"""The sum of a priced op list, and its notes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.core.memory import device_gb, torch_fit
from latpred.predicting.notes import INTERCONNECT, has_code
from latpred.schedule.own_data import OwnShares
from latpred.schedule.priced_ops import TIMES, Columns, PricedOps
from latpred.workloads.serving.memory import Memory

SCOPE = "This is the sum of kernel times, without scheduler or host overhead."

_NOTED_SHARE = 0.05  # of the time, above which an op's note becomes the step's
_MOST_OP_NOTES = 3


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelPrediction:
    """One forward pass on one rank: the sum of kernel times, without scheduler or host overhead."""

    model: str
    gpu: str
    dtype: str
    gpu_time_ms: float
    low_ms: float  # the sums of the ops' 90% bounds, as if all their errors went the same way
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
    kv_dtype: str | None = None
    kv_cache_room_gb: float | None = None  # what an engine has left for its cache, on one GPU
    kv_cache_tokens: int | None = None  # that the replica's cache holds, in requests of this length
    measured_share: float = 0.0  # of the time, which the user's stored rows gave
    calibrated_share: float = 0.0  # and which the user's calibration moved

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

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each op."""
        ops = [
            {key: value for key, value in row.items() if not pd.isna(value)}
            for row in self.ops.to_dict("records")
        ]
        return {**vars(self), "ops": ops}


class _BuiltOnFirstUse:
    """`ModelPrediction.ops`. A DataFrame takes many times longer to build than a step to price."""

    def __get__(self, result: ModelPrediction | None, owner: type | None = None) -> Any:
        if result is None:
            return self
        if isinstance(ops := vars(result)["ops"], PricedOps):
            ops = vars(result)["ops"] = ops.table()
        return ops

    def __set__(self, result: ModelPrediction, ops: pd.DataFrame | PricedOps) -> None:
        vars(result)["ops"] = ops


ModelPrediction.ops = _BuiltOnFirstUse()


def total(
    ops: pd.DataFrame | PricedOps,
    gpu: GpuSpec,
    *,
    tokens: float | None,
    notes: list[str],
    weight_bytes: float = 0.0,
    kv_bytes: float = 0.0,
    memory: Memory | None = None,
    **labels: Any,
) -> ModelPrediction:
    """Sum a priced op list. `labels` are the fields of the result that say what was asked.

    A served model gives its `memory`. A torch program gives the bytes that it holds instead.
    """
    if isinstance(ops, PricedOps):
        (time_ms, low_ms, high_ms), columns = ops.summary()
    else:
        time_ms, low_ms, high_ms = (float(ops[k].sum()) for k in TIMES)
        columns = Columns.of(ops)
    if memory is None:
        fit = torch_fit(gpu, weight_bytes + kv_bytes)
        sizes_gb = weight_bytes / 1e9, kv_bytes / 1e9
        memory = Memory(*sizes_gb, fit.fits, None, None, fit.notes("its weights"))
    own = _own_shares(columns)
    rough = _rough_shares(columns)
    all_notes = [*memory.notes, *own.notes(), SCOPE, *notes, *_op_notes(columns)]
    return ModelPrediction(
        gpu=gpu.id,
        gpu_time_ms=time_ms,
        low_ms=low_ms,
        high_ms=high_ms,
        tokens_per_s=tokens / time_ms * 1e3 if tokens and time_ms else None,
        ops=ops,
        gpu_memory_gb=device_gb(gpu),
        support=next(iter(_shares(zip(columns.support, columns.share, strict=True))), "unseen"),
        bandwidth_share=math.fsum(rough.values()),
        **memory._replace(notes=all_notes)._asdict(),
        **own._asdict(),
        **labels,
    )


def _shares(labelled: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Each label's share, the largest first."""
    sums: dict[str, float] = {}
    for label, share in labelled:
        sums[label] = sums.get(label, 0.0) + share
    return dict(sorted(sums.items(), key=lambda pair: (-pair[1], pair[0])))


def _rough_shares(ops: Columns) -> dict[str, float]:
    """Those of the ops that only have a bandwidth estimate."""
    if "bandwidth" not in ops.pricing:
        return {}
    rows = zip(ops.op, ops.share, ops.pricing, strict=True)
    return _shares((op, share) for op, share, pricing in rows if pricing == "bandwidth")


def _own_shares(ops: Columns) -> OwnShares:
    measured = calibrated = 0.0
    rows = zip(map(OwnShares.of_answer, ops.source, ops.support, ops.notes), ops.share, strict=True)
    for own, share in rows:
        measured += share * own.measured_share
        calibrated += share * own.calibrated_share
    return OwnShares(measured, calibrated)


def op_notes(ops: pd.DataFrame) -> list[str]:
    """The ops' notes that touch the most time. The rest stay in the `notes` column."""
    return _op_notes(Columns.of(ops))


def _op_notes(ops: Columns) -> list[str]:
    by_note: dict[str, list[int]] = {}
    for row, notes in enumerate(ops.notes):
        for note in notes:
            if not has_code(note, INTERCONNECT):  # the step itself names the link
                by_note.setdefault(note, []).append(row)
    by_rows: dict[tuple[int, ...], list[str]] = {}
    for note, rows in by_note.items():
        by_rows.setdefault(tuple(rows), []).append(note)
    shares = {rows: sum([ops.share[row] for row in rows]) for rows in by_rows}
    result = []
    for noted in sorted(shares, key=lambda rows: -shares[rows])[:_MOST_OP_NOTES]:
        if shares[noted] >= _NOTED_SHARE:
            labels = [
                (ops.op if ops.pricing[row] == "modelled" else ops.name)[row] for row in noted
            ]
            names = ", ".join(dict.fromkeys(labels))
            result.append(f"{names} ({shares[noted]:.0%} of the time): {' '.join(by_rows[noted])}")
    if rough := _rough_shares(ops):
        result.append(
            f"{sum(rough.values()):.1%} of the time is a bandwidth estimate, for ops that latpred "
            f"does not model: {', '.join(rough)}."
        )
    return result
