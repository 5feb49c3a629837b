"""The kernels of a PyTorch profiler trace, on another GPU."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Iterator
from typing import Any

import pandas as pd

from latpred.core import paths
from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError
from latpred.ops.aten.registry import Match
from latpred.predicting.prediction import Prediction
from latpred.predicting.predictor import Predictor
from latpred.schedule.interval import OTHER_VENDOR_FACTOR, TORCH_FACTOR, Interval, Part
from latpred.schedule.kernel import Kernel, describe_shape
from latpred.schedule.own_data import OwnShares
from latpred.schedule.pricing import PredictorLike, as_predictor
from latpred.schedule.timeline import Timeline, write_timeline
from latpred.workloads.replay.lowering import RecordedKernel
from latpred.workloads.replay.notes import replay_notes
from latpred.workloads.replay.ratios import (
    Carried,
    Ratios,
)
from latpred.workloads.replay.recording import (
    DEVICE_COPY,
    HOST_COPY,
    Recording,
    Shaped,
    Unshaped,
    record,
)
from latpred.workloads.replay.rules import (
    BY_MODEL,
    BY_RULE,
    BY_STORE,
    COMMUNICATION,
    METHODS,
    Rules,
)
from latpred.workloads.replay.wall_time import play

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
    """A trace's kernels on one GPU. Each sum covers every kernel, communication included."""

    trace: str
    gpu: str
    recorded_on: str
    kernels: int
    gpu_time_ms: float  # using what the trace measured
    low_ms: float  # the 90% interval
    high_ms: float
    measured_ms: float  # the trace's own sum
    wall_ms: float  # with the trace's streams, gaps and host
    wall_low_ms: float  # from that interval, and what the trace leaves open
    wall_high_ms: float
    measured_wall_ms: float  # the trace's own
    host_bound: bool  # whether the host adds over a tenth of wall_ms
    steps: pd.DataFrame = dataclasses.field(repr=False)  # a row for each of the profiler's steps
    model_only_ms: float  # with every call of known shape priced by the model alone
    communication_ms: float  # the part of gpu_time_ms that is collectives
    copies_ms: float  # memcpys and memsets, which are no kernels, and count only in wall_ms
    shares: dict[str, float]  # of gpu_time_ms, by how it was scaled
    measured_share: float  # of gpu_time_ms, which the user's stored rows gave
    calibrated_share: float  # and which the user's calibration moved
    ops: pd.DataFrame = dataclasses.field(repr=False)  # a row for each group of like calls
    slow: pd.DataFrame = dataclasses.field(repr=False)  # on the trace's own GPU
    notes: list[str]
    _source: tuple[Recording, Predictor] = dataclasses.field(repr=False)
    timeline: Timeline[RecordedKernel] = dataclasses.field(repr=False)

    def __float__(self) -> float:
        return self.gpu_time_ms

    def on(self, gpu: GpuLike) -> Replay:
        """The same trace on another GPU, without reading its file again."""
        return _replay(*self._source, resolve_gpu(gpu))

    def write_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write when each kernel runs as a Chrome trace, for Perfetto. A .gz file is compressed."""
        write_timeline(path, [self.timeline])

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each row of `ops`, `slow` and `steps`."""
        fields = {
            name: value for name, value in vars(self).items() if name not in ("_source", "timeline")
        }
        return fields | {name: fields[name].to_dict("records") for name in ("ops", "slow", "steps")}


def _shape_text(match: Match) -> str:
    return describe_shape(Kernel("", match.op, str(match.dtype), tuple(match.shape.items())))


def _described(group: Shaped) -> Row:
    matches = group.matches
    return {
        "operator": group.operator,
        "op": " + ".join(match.op for match in matches),
        "shape": " + ".join(map(_shape_text, matches)),
        "dtype": matches[0].dtype,
        "kernel": " + ".join(dict.fromkeys(group.kernels)),
    }


def _times(measured_ms: float, time: Interval) -> Row:
    names = ("gpu_time_ms", "low_ms", "high_ms")
    return {"measured_ms": measured_ms, **dict(zip(names, time, strict=True))}


def _shaped_row(group: Shaped, times_ms: list[float], carried: Carried) -> Row:
    calls, answers = len(times_ms), carried.answers
    return _described(group) | {
        "dtype": answers[0].dtype,
        "calls": calls,
        "method": BY_STORE if carried.stored else BY_MODEL,
        **_times(sum(times_ms), carried.time.times(calls)),
        "model_only_ms": calls * carried.model_only_ms,
        "flops": calls * sum(answer.flops for answer in answers),
        "bytes": calls * sum(answer.bytes for answer in answers),
        "support": answers[0].support,
        "rule": "",
        "remark": next((match.stands_for for match in group.matches if match.stands_for), ""),
        "notes": tuple(dict.fromkeys(str(note) for answer in answers for note in answer.notes)),
    }


def _slow_row(group: Shaped, times_ms: list[float], carried: Carried) -> Iterator[Row]:
    """The group, if any of its calls was slow on the trace's own GPU."""
    predicted = carried.predicted_at_source
    limit_ms = max(SLOW_FACTOR * predicted.ms, predicted.high_ms)
    if slow_ms := [time_ms for time_ms in times_ms if time_ms > limit_ms]:
        per_call_ms = sum(slow_ms) / len(slow_ms)
        yield _described(group) | {
            "calls": len(times_ms),
            "slow_calls": len(slow_ms),
            "per_call_ms": per_call_ms,
            "predicted_ms": predicted.ms,
            "slowdown": per_call_ms / predicted.ms,
            "excess_ms": len(slow_ms) * (per_call_ms - predicted.ms),
            "support": carried.support_at_source,
        }


def _unshaped_row(group: Unshaped, times_ms: list[float], rule: str, time: Interval) -> Row:
    return {
        **{"operator": group.operator, "op": "", "shape": "", "dtype": ""},
        "kernel": group.kernel,
        "calls": len(times_ms),
        "method": COMMUNICATION if rule == COMMUNICATION else BY_RULE,
        **_times(sum(times_ms), time),
        "model_only_ms": time.ms,
        "support": "unseen",
        "rule": rule,
        "remark": group.reason,
        "notes": (),
    }


def _at_ends_of(
    total: Interval, parts: list[Part], factors: dict[Hashable, Interval]
) -> dict[Hashable, Interval]:
    """The groups' factors, with ends at which their times add up to the total's ends.

    Each group goes the same share of the way to its own end, so that a doubtful kernel stays the
    doubtful one on its stream. The workload's own error then moves them all alike.
    """
    of_kernels = Interval.total(parts)
    added = Interval._make(map(sum, zip(*(part[2:] for part in parts), strict=True)))

    def at(end: int, factor: Interval) -> float:
        way_ms = added[end] - added.ms
        share = (of_kernels[end] - of_kernels.ms) / way_ms if way_ms else 0.0
        return (factor.ms + share * (factor[end] - factor.ms)) * total[end] / of_kernels[end]

    return {group: Interval(each.ms, at(1, each), at(2, each)) for group, each in factors.items()}


def _replay(recording: Recording, predictor: Predictor, target: GpuSpec) -> Replay:
    ratios = Ratios(predictor)
    rules = Rules(ratios.bare, target)
    rows: list[Row] = []
    slow: list[Row] = []
    factors: dict[Hashable, Interval] = {}
    parts: list[Part] = []
    answered: list[tuple[Prediction | None, float]] = []
    for shaped, times_ms in recording.shaped.items():
        mean_ms = sum(times_ms) / len(times_ms)
        carried = ratios.carry(shaped.matches, mean_ms, shaped.gpu, target)
        rows.append(_shaped_row(shaped, times_ms, carried))
        slow += _slow_row(shaped, times_ms, carried)
        factors[shaped] = carried.time.times(1 / mean_ms)
        row = rows[-1]
        kernel = (row["dtype"], row["shape"])
        parts.append((row["op"], kernel, *carried.time.times(len(times_ms))))
        scale = row["gpu_time_ms"] / sum(answer.gpu_time_ms for answer in carried.answers)
        answered += [(answer, scale * answer.gpu_time_ms) for answer in carried.answers]
    for unshaped, times_ms in recording.unshaped.items():
        rule, time = rules.carry(unshaped, times_ms)
        rows.append(_unshaped_row(unshaped, times_ms, rule, time))
        factors[unshaped] = time.times(1 / sum(times_ms))
        parts.append((rule, None, *time))  # all that one rule scales rests on one guess
        answered.append((None, time.ms))
    if recording.gpus == [target]:  # to the last digit, whatever the order of the sum
        total = Interval.exactly(recording.measured_ms)
    else:
        one_vendor = all(gpu.vendor == target.vendor for gpu in recording.gpus)
        total = Interval.total(parts, TORCH_FACTOR if one_vendor else OTHER_VENDOR_FACTOR)
        factors = _at_ends_of(total, parts, factors)
    factors[HOST_COPY] = Interval.exactly(1.0)
    copies = rules.copies(recording.gpus[0], recording.device_copies_ms)
    factors[DEVICE_COPY] = copies.times(1 / (sum(recording.device_copies_ms) or 1))

    ops = pd.DataFrame(rows)
    ops["share"] = ops["gpu_time_ms"] / total.ms
    ops = ops.sort_values("gpu_time_ms", ascending=False, ignore_index=True)
    by_method = ops.groupby("method")["gpu_time_ms"].sum().reindex(METHODS, fill_value=0.0)
    slow.sort(key=lambda row: -row["excess_ms"])
    doubts = [] if recording.gpus == [target] else recording.lowered.doubts
    own, played = OwnShares.of(answered), play(recording.lowered, factors, target, doubts)
    return Replay(
        trace=str(recording.path),
        gpu=target.id,
        recorded_on=" + ".join(gpu.id for gpu in recording.gpus),
        kernels=recording.kernels,
        **_times(recording.measured_ms, total),
        **played,
        model_only_ms=float(ops["model_only_ms"].sum()),
        communication_ms=float(by_method[COMMUNICATION]),
        copies_ms=copies.ms + recording.host_copies_ms,
        shares=(by_method / total.ms).to_dict(),
        **own._asdict(),
        ops=ops,
        slow=pd.DataFrame(slow, columns=_SLOW_COLUMNS),
        notes=[*own.notes(), *replay_notes(recording, ops, target, played["host_bound"])],
        _source=(recording, predictor),
    )


def replay(
    trace: str | os.PathLike[str],
    gpu: GpuLike,
    *,
    recorded_on: GpuLike | None = None,
    predictor: PredictorLike = None,
) -> Replay:
    """How long a PyTorch profiler trace's kernels, and its steps, would take on another GPU.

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
    predictor = as_predictor(predictor)  # a mistake should not wait for the trace
    return _replay(record(paths.expanded(trace), source), predictor, target)
