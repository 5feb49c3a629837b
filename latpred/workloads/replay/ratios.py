"""Carrying a measured call to another GPU, by the model's ratio between the two."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.ops.aten.registry import Match
from latpred.ops.query import make_query, variant_of
from latpred.ops.sdpa import torch_choice
from latpred.predicting.prediction import Prediction
from latpred.predicting.predictor import Predictor, selector_of
from latpred.schedule.interval import Interval, parts_of
from latpred.schedule.kernel import Kernel
from latpred.schedule.pricing import Pricer

# In log units: how far a call may be from the op that only stands in for it, on any GPU alike.
_STAND_IN_WIDTH = math.log(1.25)
# The model sizes an unseen GPU's interval mostly on other GPUs of one vendor. Between vendors it
# spans at least this factor each way.
_LEAST_ACROSS_VENDORS = 2.0


def _total(answers: Sequence[Prediction]) -> Interval:
    return Interval.total(parts_of(answers, [1] * len(answers)))


def across_vendors(interval: Interval) -> Interval:
    return interval.including(*Interval.around(interval.ms, _LEAST_ACROSS_VENDORS))


class Carried(NamedTuple):
    """One call on the target."""

    time: Interval
    stored: bool  # taken from the user's own measurement of it there
    answers: list[Prediction]  # for its ops there, with the user's rows and calibrations
    model_only_ms: float
    predicted_at_source: Interval
    support_at_source: str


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


def _kernels(matches: Sequence[Match], source: GpuSpec, target: GpuSpec) -> list[Kernel]:
    """What a call that ran on `source` runs on `target`."""
    kernels = []
    for match in matches:
        dtype = dtype_on(match.op, str(match.dtype), source, target)
        backend = _backend_on(match, source, target)
        kernels.append(Kernel("", match.op, dtype, tuple(match.shape.items()), backend=backend))
    return kernels


def _carried_share(at_source: Interval, at_target: Interval, stand_in: bool) -> float:
    """How much of the gap between measurement and model on one vendor's GPU holds on another's.

    Their libraries differ, so the two errors share at most the variance of the smaller. That over
    the source's variance is the slope of the target's error on the source's.
    """
    shared = _STAND_IN_WIDTH**2 * stand_in
    here, there = (statistics.fmean(x.log_reaches) ** 2 + shared for x in (at_source, at_target))
    return min(there / here, 1.0) if here else 1.0


class Ratios:
    """The model with and without the user's own measurements and calibrations."""

    def __init__(self, predictor: Predictor) -> None:
        selector = selector_of(predictor)
        has_own_data = any(selector.user_data())
        bare = Predictor(selector.model, use_measurements=False) if has_own_data else predictor
        # Each gives a pricer for a GPU.
        self.bare = functools.cache(lambda gpu: Pricer(gpu, None, bare))
        self._own = functools.cache(lambda gpu: Pricer(gpu, None, predictor))

    def carry(
        self, matches: Sequence[Match], measured_ms: float, source: GpuSpec, target: GpuSpec
    ) -> Carried:
        """One call that ran these ops in `measured_ms` on `source`."""
        here, there = _kernels(matches, source, source), _kernels(matches, source, target)
        bare_here = list(map(self.bare(source).answer, here))
        bare_there = list(map(self.bare(target).answer, there))
        answers = bare_there if source == target else list(map(self._own(target).answer, there))
        stored = all(answer.source == "measured" for answer in answers)
        if source == target:
            time = Interval.exactly(measured_ms)
        elif stored:
            time = _total(answers)
        else:
            alike = self._calibrated_alike(answers, here, source) or bare_here
            if source.vendor == target.vendor:
                time = _scaled(measured_ms, _total(alike), _total(answers), share=1.0)
            else:
                at_source, at_target = map(_total_across_vendors, (alike, answers))
                stand_in = any(match.general or match.stands_for for match in matches)
                share = _carried_share(at_source, at_target, stand_in)
                time = _scaled(measured_ms, at_source, at_target, share)
        return Carried(
            time=time,
            stored=stored,
            answers=answers,
            model_only_ms=_total(bare_there).ms,
            predicted_at_source=_total(bare_here),
            support_at_source=bare_here[0].support,
        )

    def _calibrated_alike(
        self, at_target: list[Prediction], here: list[Kernel], source: GpuSpec
    ) -> list[Prediction]:
        """The source's calibrated answers, if the target's are calibrated too; otherwise none.

        What the user's software adds on every GPU would otherwise count twice. A stored row of the
        source is no use: it may be this very call, which would then cancel out.
        """
        if not any(answer.support == "calibrated" for answer in at_target):
            return []
        own = list(map(self._own(source).answer, here))
        return own if all(answer.source == "model" for answer in own) else []


def _total_across_vendors(answers: Sequence[Prediction]) -> Interval:
    unseen = any(answer.support == "unseen" for answer in answers)
    return across_vendors(_total(answers)) if unseen else _total(answers)


def torch_would_pick(match: Match, gpu: GpuSpec) -> str | None:
    """The backend of today's torch for this call."""
    query = make_query(match.op, gpu, runs_as(str(match.dtype), gpu), **match.shape)
    return OPS[match.op].dispatch("torch", variant_of(query), query.dtype, gpu)


def _scaled(measured_ms: float, at_source: Interval, at_target: Interval, share: float) -> Interval:
    """A ratio is too low where the model is too low on the target, or too high on the source."""
    carried = at_target.times((measured_ms / at_source.ms) ** share)
    down, up = at_source.log_reaches
    return carried.with_error(share * up, share * down)
