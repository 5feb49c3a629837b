"""Carrying a measured call to another GPU, by the model's ratio between the two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.ops.aten.registry import Match
from latpred.ops.query import make_query, variant_of
from latpred.ops.sdpa import torch_choice
from latpred.predicting.prediction import Prediction
from latpred.predicting.predictor import Predictor, selector_of
from latpred.schedule.own_data import OwnShares

# In log units: how far a call may be from the op that only stands in for it, on any GPU alike.
_STAND_IN_WIDTH = math.log(1.25)
# The model sizes an unseen GPU's interval mostly on other GPUs of one vendor. Between vendors it
# spans at least this factor each way.
OTHER_VENDOR_FACTOR = 2.0


class Span(NamedTuple):
    """A time with its 90% interval."""

    time_ms: float
    low_ms: float
    high_ms: float

    @classmethod
    def total(cls, parts: Sequence[Prediction]) -> Span:
        return cls(*(sum(getattr(part, name) for part in parts) for name in _PREDICTED))

    def across_vendors(self, answers: Sequence[Prediction]) -> Span:
        if all(answer.support != "unseen" for answer in answers):
            return self
        low_ms, high_ms = self.time_ms / OTHER_VENDOR_FACTOR, self.time_ms * OTHER_VENDOR_FACTOR
        return Span(self.time_ms, min(self.low_ms, low_ms), max(self.high_ms, high_ms))

    @property
    def down(self) -> float:
        """In log units, as `up` is."""
        return math.log(self.time_ms / self.low_ms)

    @property
    def up(self) -> float:
        return math.log(self.high_ms / self.time_ms)

    @property
    def width(self) -> float:
        return (self.down + self.up) / 2


_PREDICTED = ("gpu_time_ms", "low_ms", "high_ms")


class Carried(NamedTuple):
    """One call on the target."""

    span: Span
    stored: bool  # taken from the user's own measurement of it there
    own: OwnShares  # of its time, which the user's rows and calibrations gave
    model_only_ms: float
    predicted_at_source: Span
    support_at_source: str
    flops: float
    bytes: float
    dtype: str
    support: str
    notes: list[str]


def runs_as(dtype: str, gpu: GpuSpec) -> str:
    """The dtype, or what a program would use on a card that lacks it."""
    if gpu.supports(dtype):
        return dtype
    return "fp32" if DTYPES[dtype].torch_name == "float32" else gpu.default_dtype


def dtype_on(op: str, dtype: str, source: GpuSpec, target: GpuSpec) -> str:
    """What an op that ran in `dtype` on `source` runs in on `target`."""

    def has_tf32_convolutions(gpu: GpuSpec) -> bool:
        return gpu.vendor == "nvidia" and gpu.supports("tf32")

    # torch lets cuDNN use TF32 unless told not to, so only a card that had the choice shows it.
    if OPS[op].kind == "convolution" and DTYPES[dtype].torch_name == "float32":
        if not has_tf32_convolutions(target):
            return "fp32"
        return dtype if has_tf32_convolutions(source) else "tf32"
    return runs_as(dtype, target)


def keeps_attention(source: GpuSpec, target: GpuSpec, dtype: str) -> bool:
    """Whether torch has the same kernels, and would choose among them alike, on the two GPUs.

    Then whatever made the program run another than torch's choice holds on the target too.
    """
    here, there = (torch_choice(gpu, runs_as(dtype, gpu)) for gpu in (source, target))
    return source.vendor == target.vendor and here == there


def _backend_on(match: Match, source: GpuSpec, target: GpuSpec) -> str:
    """An attention ran the kernel that the trace names. Another kind of GPU chooses again."""
    kept = match.sdpa and keeps_attention(source, target, str(match.dtype))
    return match.backend or (match.sdpa if kept else None) or "torch"


def _queries(matches: Sequence[Match], source: GpuSpec, target: GpuSpec) -> list[dict[str, Any]]:
    return [
        {
            "op": match.op,
            "gpu": target,
            "dtype": dtype_on(match.op, str(match.dtype), source, target),
            "backend": _backend_on(match, source, target),
            **match.shape,
        }
        for match in matches
    ]


def _carried_share(at_source: Span, at_target: Span, stand_in: bool) -> float:
    """How much of the gap between measurement and model on one vendor's GPU holds on another's.

    Their libraries differ, so the two errors share at most the variance of the smaller. That over
    the source's variance is the slope of the target's error on the source's.
    """
    shared = _STAND_IN_WIDTH**2 * stand_in
    variance = at_source.width**2 + shared
    return min((at_target.width**2 + shared) / variance, 1.0) if variance else 1.0


class Ratios:
    """The model with and without the user's own measurements and calibrations."""

    def __init__(self, predictor: Predictor) -> None:
        self._own = predictor
        selector = selector_of(predictor)
        has_own_data = any(selector.user_data())
        self.bare = Predictor(selector.model, use_measurements=False) if has_own_data else predictor

    def carry(
        self, matches: Sequence[Match], measured_ms: float, source: GpuSpec, target: GpuSpec
    ) -> Carried:
        """One call that ran these ops in `measured_ms` on `source`."""
        here, there = _queries(matches, source, source), _queries(matches, source, target)
        bare_here, bare_there = _answers(self.bare, here), _answers(self.bare, there)
        moved = source != target
        answers = _answers(self._own, there) if moved and self._own is not self.bare else bare_there
        stored = all(answer.source == "measured" for answer in answers)
        if not moved:
            span = Span(measured_ms, measured_ms, measured_ms)
        elif stored:
            span = Span.total(answers)
        else:
            alike = self._calibrated_alike(answers, here) or bare_here
            at_source, at_target, share = Span.total(alike), Span.total(answers), 1.0
            if source.vendor != target.vendor:
                at_source = at_source.across_vendors(alike)
                at_target = at_target.across_vendors(answers)
                stand_in = any(match.general or match.stands_for for match in matches)
                share = _carried_share(at_source, at_target, stand_in)
            span = _scaled(measured_ms, at_source, at_target, share)
        return Carried(
            span=span,
            stored=stored,
            own=OwnShares.of_answers(answers),
            model_only_ms=Span.total(bare_there).time_ms,
            predicted_at_source=Span.total(bare_here),
            support_at_source=bare_here[0].support,
            flops=sum(answer.flops for answer in answers),
            bytes=sum(answer.bytes for answer in answers),
            dtype=answers[0].dtype,
            support=answers[0].support,
            notes=[str(note) for answer in answers for note in answer.notes],
        )

    def _calibrated_alike(
        self, at_target: list[Prediction], here: list[dict[str, Any]]
    ) -> list[Prediction]:
        """The source's calibrated answers, if the target's are calibrated too; otherwise none.

        What the user's software adds on every GPU would otherwise count twice. A stored row of the
        source is no use: it may be this very call, which would then cancel out.
        """
        if not any(answer.support == "calibrated" for answer in at_target):
            return []
        own = _answers(self._own, here)
        return own if all(answer.source == "model" for answer in own) else []


def torch_would_pick(match: Match, gpu: GpuSpec) -> str | None:
    """The backend of today's torch for this call."""
    query = make_query(match.op, gpu, runs_as(str(match.dtype), gpu), **match.shape)
    return OPS[match.op].dispatch("torch", variant_of(query), query.dtype, gpu)


def _answers(predictor: Predictor, queries: list[dict[str, Any]]) -> list[Prediction]:
    return [predictor.predict(**query) for query in queries]


def _scaled(measured_ms: float, at_source: Span, at_target: Span, share: float) -> Span:
    """A ratio is too low where the model is too low on the target, or too high on the source."""
    time_ms = at_target.time_ms * (measured_ms / at_source.time_ms) ** share
    down = math.hypot(at_target.down, share * at_source.up)
    up = math.hypot(at_target.up, share * at_source.down)
    return Span(time_ms, time_ms / math.exp(down), time_ms * math.exp(up))
