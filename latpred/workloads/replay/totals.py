"""The kernels of a PyTorch profiler trace, on another GPU."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from latpred.core import paths
from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError
from latpred.ops import OPS
from latpred.ops.aten.registry import Match
from latpred.schedule.own_data import OwnShares
from latpred.schedule.priced_ops import PredictorLike, as_predictor
from latpred.workloads.replay.ratios import (
    Carried,
    Ratios,
    keeps_attention,
    runs_as,
    torch_would_pick,
)
from latpred.workloads.replay.recording import Recording, Shaped, record
from latpred.workloads.replay.rules import COMMUNICATION, Rules
from latpred.workloads.torch.doubts import NOTED_SHARE, share_and_ops

# How a kernel gets its time on the target.
BY_MODEL, BY_STORE, BY_RULE = "model", "measured", "rule"
METHODS = (BY_MODEL, BY_STORE, BY_RULE, COMMUNICATION)

# A call is slow if it took this many times its prediction, and lies above its interval.
SLOW_FACTOR = 1.5
_SLOW_COLUMNS = (
    *("operator", "op", "shape", "dtype", "kernel", "calls", "slow_calls"),
    *("per_call_ms", "predicted_ms", "slowdown", "excess_ms", "support"),
)

GpuLike = str | GpuSpec | os.PathLike[str]
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Replay:
    """A trace's kernels on one GPU. Each total covers every kernel, communication included."""

    trace: str
    gpu: str
    recorded_on: str
    kernels: int
    gpu_time_ms: float  # using what the trace measured
    low_ms: float  # the sums of the calls' 90% bounds, as if all their errors went the same way
    high_ms: float
    measured_ms: float  # the trace's own sum
    model_only_ms: float  # with every call of known shape priced by the model alone
    communication_ms: float  # the part of gpu_time_ms that is collectives
    copies_ms: float  # memcpys and memsets, which are no kernels and are in no total
    shares: dict[str, float]  # of gpu_time_ms, by how it was scaled
    measured_share: float  # of gpu_time_ms, which the user's stored rows gave
    calibrated_share: float  # and which the user's calibration moved
    ops: pd.DataFrame = dataclasses.field(repr=False)  # a row for each group of like calls
    slow: pd.DataFrame = dataclasses.field(repr=False)  # on the trace's own GPU
    notes: list[str]
    _source: tuple[Recording, Ratios] = dataclasses.field(repr=False)

    def __float__(self) -> float:
        return self.gpu_time_ms

    def on(self, gpu: GpuLike) -> Replay:
        """The same trace on another GPU, without reading its file again."""
        return _replay(*self._source, resolve_gpu(gpu))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each row of `ops` and of `slow`."""
        fields = {name: value for name, value in vars(self).items() if name != "_source"}
        return fields | {name: fields[name].to_dict("records") for name in ("ops", "slow")}


def _shape_text(match: Match) -> str:
    """As `latpred predict` takes it, without the fields that have their default."""
    fields = {field.name: field for field in OPS[match.op].fields}
    return " ".join(
        f"{name}={value}"
        for name, value in match.shape.items()
        if value != match.shape.get(fields[name].same_as or "", fields[name].default)
    )


def _described(group: Shaped) -> Row:
    matches = group.matches
    return {
        "operator": group.operator,
        "op": " + ".join(match.op for match in matches),
        "shape": " + ".join(map(_shape_text, matches)),
        "dtype": matches[0].dtype,
        "kernel": " + ".join(dict.fromkeys(group.kernels)),
    }


def _shaped_row(about: Row, times_ms: list[float], carried: Carried, remark: str) -> Row:
    calls, (time_ms, low_ms, high_ms) = len(times_ms), carried.span
    return about | {
        "dtype": carried.dtype,
        "calls": calls,
        "method": BY_STORE if carried.stored else BY_MODEL,
        "measured_ms": sum(times_ms),
        "gpu_time_ms": calls * time_ms,
        "low_ms": calls * low_ms,
        "high_ms": calls * high_ms,
        "model_only_ms": calls * carried.model_only_ms,
        "flops": calls * carried.flops,
        "bytes": calls * carried.bytes,
        "support": carried.support,
        "rule": "",
        "remark": remark,
        "notes": tuple(dict.fromkeys(carried.notes)),
    }


def _slow_row(about: Row, times_ms: list[float], carried: Carried) -> Iterator[Row]:
    """The group, if any of its calls was slow on the trace's own GPU."""
    predicted = carried.predicted_at_source
    limit_ms = max(SLOW_FACTOR * predicted.time_ms, predicted.high_ms)
    if slow_ms := [time_ms for time_ms in times_ms if time_ms > limit_ms]:
        per_call_ms = sum(slow_ms) / len(slow_ms)
        yield about | {
            "calls": len(times_ms),
            "slow_calls": len(slow_ms),
            "per_call_ms": per_call_ms,
            "predicted_ms": predicted.time_ms,
            "slowdown": per_call_ms / predicted.time_ms,
            "excess_ms": len(slow_ms) * (per_call_ms - predicted.time_ms),
            "support": carried.support_at_source,
        }


def _unshaped_rows(recording: Recording, rules: Rules) -> Iterator[Row]:
    for group, times_ms in recording.unshaped.items():
        ruled = rules.carry(group, times_ms)
        yield {
            **{"operator": group.operator, "op": "", "shape": "", "dtype": ""},
            "kernel": group.kernel,
            "calls": len(times_ms),
            "method": COMMUNICATION if ruled.rule == COMMUNICATION else BY_RULE,
            "measured_ms": sum(times_ms),
            "gpu_time_ms": ruled.time_ms,
            "low_ms": ruled.low_ms,
            "high_ms": ruled.high_ms,
            "model_only_ms": ruled.time_ms,
            "support": "unseen",
            "rule": ruled.rule,
            "remark": group.reason,
            "notes": (),
        }


def _unknown_shapes_note(recording: Recording, ops: pd.DataFrame) -> Iterator[str]:
    ruled = ops[ops["method"] == BY_RULE]
    if not recording.has_shapes:
        yield "The trace has no shapes, which widens the interval. Profile with record_shapes=True."
    elif (share := ruled["measured_ms"].sum() / recording.measured_ms) >= NOTED_SHARE:
        reason = ruled.groupby("remark")["measured_ms"].sum().idxmax()
        yield f"{share:.0%} of the trace has no known shape, which widens the interval: {reason}."


def _attention_note(recording: Recording, target: GpuSpec) -> Iterator[str]:
    """Where the trace's own GPU would gain or lose from another torch, the speed-up has that in."""
    for group, times_ms in recording.shaped.items():
        match = group.matches[0]
        if not match.sdpa or sum(times_ms) < NOTED_SHARE * recording.measured_ms:
            continue
        if keeps_attention(group.gpu, target, str(match.dtype)):
            continue
        if (picked := torch_would_pick(match, group.gpu)) != match.sdpa:
            yield (
                f"Attention ran on {match.sdpa}, where torch 2.11 picks {picked}. Other GPUs get "
                "that release's choice, so part of the change comes from upgrading torch."
            )
            return


def _scaling_notes(recording: Recording, ops: pd.DataFrame, target: GpuSpec) -> Iterator[str]:
    """What to distrust about the step from the trace's GPU to another."""
    yield from _dtype_notes(recording, target)
    unseen = ops[(ops["method"] == BY_MODEL) & (ops["support"] == "unseen")]
    share, names = share_and_ops(unseen.assign(op=[op.partition(" + ")[0] for op in unseen["op"]]))
    if any(source.vendor != target.vendor for source in recording.gpus):
        yield "The GPUs run different vendors' libraries, whose kernels can differ by 2x or more."
    elif share >= NOTED_SHARE:
        yield f"{share:.0%} of the time has no data on {target.id} ({names})."
    if ops.loc[ops["method"] == COMMUNICATION, "share"].sum() >= NOTED_SHARE:
        yield "Communication is scaled by the GPUs' links. Time spent waiting would not scale so."
    yield from _attention_note(recording, target)


def _dtype_notes(recording: Recording, target: GpuSpec) -> Iterator[str]:
    for dtype in sorted(recording.dtypes):
        if not target.supports(dtype):
            yield f"{target.id} has no {dtype} units, so those run in {runs_as(dtype, target)}."


def _replay(recording: Recording, ratios: Ratios, target: GpuSpec) -> Replay:
    rules = Rules(ratios.bare, target)
    rows: list[Row] = []
    slow: list[Row] = []
    own_ms = np.zeros(len(OwnShares._fields))
    for group, times_ms in recording.shaped.items():
        about, matches = _described(group), group.matches
        carried = ratios.carry(matches, sum(times_ms) / len(times_ms), group.gpu, target)
        remark = next((match.stands_for for match in matches if match.stands_for), "")
        rows.append(_shaped_row(about, times_ms, carried, remark))
        own_ms += np.multiply(carried.own, rows[-1]["gpu_time_ms"])
        slow += _slow_row(about, times_ms, carried)
    ops = pd.DataFrame([*rows, *_unshaped_rows(recording, rules)])
    totals = {name: float(ops[name].sum()) for name in ("gpu_time_ms", "low_ms", "high_ms")}
    if recording.gpus == [target]:  # to the last digit, whatever the order of the sum
        totals = dict.fromkeys(totals, recording.measured_ms)
    ops["share"] = ops["gpu_time_ms"] / totals["gpu_time_ms"]
    ops = ops.sort_values("gpu_time_ms", ascending=False, ignore_index=True)
    by_method = ops.groupby("method")["gpu_time_ms"].sum().reindex(METHODS, fill_value=0.0)
    device_copies_ms = rules.copies_ms(recording.gpus[0], recording.device_copies_ms)
    slow.sort(key=lambda row: -row["excess_ms"])
    own = OwnShares(*(own_ms / totals["gpu_time_ms"]).tolist())
    notes = [*own.notes(), *recording.notes, *_unknown_shapes_note(recording, ops)]
    if recording.gpus != [target]:
        notes += _scaling_notes(recording, ops, target)
    return Replay(
        trace=str(recording.path),
        gpu=target.id,
        recorded_on=" + ".join(gpu.id for gpu in recording.gpus),
        kernels=recording.kernels,
        gpu_time_ms=totals["gpu_time_ms"],
        low_ms=totals["low_ms"],
        high_ms=totals["high_ms"],
        measured_ms=recording.measured_ms,
        model_only_ms=float(ops["model_only_ms"].sum()),
        communication_ms=float(by_method[COMMUNICATION]),
        copies_ms=device_copies_ms + recording.host_copies_ms,
        shares=(by_method / totals["gpu_time_ms"]).to_dict(),
        **own._asdict(),
        ops=ops,
        slow=pd.DataFrame(slow, columns=_SLOW_COLUMNS),
        notes=notes,
        _source=(recording, ratios),
    )


def replay(
    trace: str | os.PathLike[str],
    gpu: GpuLike,
    *,
    recorded_on: GpuLike | None = None,
    predictor: PredictorLike = None,
) -> Replay:
    """How long the kernels of a PyTorch profiler trace would take on another GPU.

    A call of known shape is its measured time, times the model's ratio between the two GPUs. Any
    other kernel is scaled by a rule for its kind. The trace's own GPU gets the trace's own time.

    Args:
        trace: The file that `export_chrome_trace` wrote, gzipped or not.
        gpu: The GPU to ask about: a name such as "B200", a `GpuSpec` or a spec's file.
        recorded_on: The trace's GPU, if it names none or one that the catalog lacks.
        predictor: From `latpred.load`, or a model's folder. By default, the bundled model with
            your stored measurements and calibrations.
    """
    if not isinstance(trace, str | os.PathLike):
        raise DataError(f"Expected the path of a trace, not {type(trace).__name__}.")
    target = resolve_gpu(gpu)
    source = None if recorded_on is None else resolve_gpu(recorded_on)
    ratios = Ratios(as_predictor(predictor))
    return _replay(record(paths.expanded(trace), source), ratios, target)
