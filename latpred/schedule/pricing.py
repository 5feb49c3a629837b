"""The time of each distinct kernel of a schedule, and their sum."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from latpred.core.backends import SDPA
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import cached_property
from latpred.errors import QueryError
from latpred.ops.formula_parts import baseline_us
from latpred.ops.sdpa import torch_choice
from latpred.predicting.prediction import Bound, Prediction, bound_of
from latpred.predicting.predictor import Predictor, default_predictor, load, predict_on_gpu
from latpred.schedule.host_link import host_copy
from latpred.schedule.interval import Interval, Part, parts_of
from latpred.schedule.kernel import TYPICAL, UPCAST_LIKE, Kernel
from latpred.schedule.launches import Schedule, count_kernels
from latpred.schedule.network import Network
from latpred.schedule.own_data import OwnShares

# Rules of thumb, as nothing measures the ops that we do not model.
_ROOFLINE_SPREAD = 2.0
_UNKNOWN_SLOWDOWN = 12.0  # of a kernel that sorts, scatters or computes, over what its bytes take
_POOR_PEAK_SHARE = 0.3  # that a handwritten product may reach

PredictorLike = Predictor | str | os.PathLike[str] | None


def as_predictor(predictor: PredictorLike) -> Predictor:
    if isinstance(predictor, Predictor):
        return predictor
    return default_predictor() if predictor is None else load(predictor)


def as_part(pricing: str, part: Part) -> Part:
    """Estimates from bytes alone leave out the same thing, so they err together as one kernel."""
    return (pricing, None, *part[2:]) if pricing == "bandwidth" else part


class PricedKernel(NamedTuple):
    kernel: Kernel
    calls: int
    answer: Prediction  # for one call

    @property
    def time_ms(self) -> float:
        """The time of all its calls."""
        return self.calls * self.answer.gpu_time_ms


class Prices:
    """Distinct kernels with their times, in the order of their first launch."""

    def __init__(self, calls: dict[Kernel, int], answers: list[Prediction]) -> None:
        self._calls, self.answers = calls, answers
        time_ms = bandwidth_ms = 0.0
        by_support: dict[str, float] = {}
        timed = []
        for (kernel, count), answer in zip(calls.items(), answers, strict=True):
            own_ms = count * answer.gpu_time_ms
            time_ms += own_ms
            if kernel.pricing == "bandwidth":
                bandwidth_ms += own_ms
            by_support[answer.support] = by_support.get(answer.support, 0.0) + own_ms
            timed.append((answer, own_ms))
        self.total_ms = time_ms  # of the kernels, whether they overlap or not
        # The level of support that covers the most time.
        self.support = max(sorted(by_support), key=by_support.__getitem__, default="unseen")
        self.own_shares = OwnShares.of(timed)
        self.bandwidth_share = bandwidth_ms / time_ms if bandwidth_ms else 0.0

    @cached_property
    def rows(self) -> list[PricedKernel]:
        return list(map(PricedKernel, self._calls, self._calls.values(), self.answers))

    @property
    def parts(self) -> list[Part]:
        """What `Interval.total` takes, to give `total_ms` its interval."""
        parts = parts_of(self.answers, self._calls.values())
        if not self.bandwidth_share:
            return parts
        return [as_part(k.pricing, part) for k, part in zip(self._calls, parts, strict=True)]

    @cached_property
    def _per_call_ms(self) -> dict[Kernel, float]:
        return {row.kernel: row.answer.gpu_time_ms for row in self.rows}

    def time_ms(self, kernel: Kernel) -> float:
        """The estimate for one call, as `simulate` asks for it."""
        return self._per_call_ms[kernel]

    def share(self, rows: Iterable[PricedKernel]) -> float:
        """The fraction of the total that these rows take."""
        return sum(row.time_ms for row in rows) / self.total_ms


class Pricer:
    """Prices kernels on one GPU. Those that differ only in where they stand are asked for once.

    Use it for one step or plan: it does not see measurements that are stored after it was made.
    """

    def __init__(
        self,
        gpu: GpuSpec,
        backend: str | None,
        predictor: PredictorLike,
        network: Network | None = None,
    ) -> None:
        self.gpu, self._backend = gpu, backend
        self.network = network or Network.of(gpu)
        self._predictor = as_predictor(predictor)
        self._predict = predict_on_gpu(self._predictor, gpu)
        self._known: dict[tuple[object, ...], Prediction] = {}

    def price(self, schedule: Schedule[Kernel]) -> Prices:
        calls = count_kernels(schedule)
        return Prices(calls, list(map(self.answer, calls)))

    def answer(self, kernel: Kernel) -> Prediction:
        """The prediction for one call of the kernel."""
        if kernel.pricing in ("bandwidth", "flops"):
            return _unmodelled(kernel, self.gpu, *_roofline(kernel, self.gpu))
        if kernel.pricing == "link":
            return _unmodelled(kernel, self.gpu, *host_copy(kernel, self.gpu))
        if kernel.ranks:
            return self.network.price(kernel, self.answer)
        if kernel.upcast:
            return self._upcast(kernel)
        if kernel.configs:
            tuned = (kernel._replace(shape=kernel.shape + x, configs=()) for x in kernel.configs)
            return min(map(self.answer, tuned), key=float)
        try:
            answer = self._ask(kernel, self._backend_of(kernel))
            # The user's own measurement is right for the backend, whatever its tables hold.
            if kernel.price_as and answer.source != "measured":
                return self._ask(kernel, kernel.price_as)
        except QueryError as error:
            culprit = f"The stand-in for {kernel.operator}" * (kernel.pricing == "stand-in")
            raise QueryError(f"{culprit or kernel.name or kernel.op}: {error}") from error
        return answer

    def _backend_of(self, kernel: Kernel) -> str | None:
        """Torch's usual attention is asked for as torch's, like the user's timings of it."""
        if kernel.backend in SDPA and self._backend == "torch" and kernel.pricing == "modelled":
            shape = dict(kernel.shape)
            usual = torch_choice(self.gpu, kernel.dtype, mask=bool(shape.get("mask")))
            reads_cache = shape.get("causal") and 1 < int(shape["seq"]) != shape.get("kv_len")
            if kernel.backend == usual and not (shape.get("window") or reads_cache):
                return self._backend
        return kernel.backend or self._backend

    def _ask(self, kernel: Kernel, backend: str | None) -> Prediction:
        op, dtype, backend = kernel.op, kernel.dtype, None if backend == TYPICAL else backend
        query = op, dtype, backend, kernel.shape, kernel.cache
        if (answer := self._known.get(query)) is None:
            shape: dict[str, Any] = dict(kernel.shape)
            if kernel.pricing == "stand-in":  # it may be a learned op, or name a cache
                answer = self._predictor.predict(
                    op, gpu=self.gpu, dtype=dtype, backend=backend, cache=kernel.cache, **shape
                )
            else:
                answer = self._predict(op, dtype, backend, shape)
            self._known[query] = answer
        return answer

    def _upcast(self, kernel: Kernel) -> Prediction:
        *narrow, wide = (
            self.answer(kernel._replace(dtype=dtype, upcast=False))
            for dtype in (*UPCAST_LIKE, self.gpu.default_dtype)
        )
        time_ms = operator.attrgetter("gpu_time_ms")
        # Cap it at the 16-bit time: without int8 tensor cores, the int8 estimate is too slow.
        one = min(max(narrow, key=time_ms), wide, key=time_ms)
        return dataclasses.replace(one, support="unseen") if one.support == "seen" else one


def _roofline(kernel: Kernel, gpu: GpuSpec) -> tuple[Interval, Bound]:
    memory_ms = kernel.bytes / gpu.mem_bw_gbs / 1e6
    dtype = DTYPES.get(kernel.dtype)
    fast = dtype and dtype.tensor_cores and not dtype.quantised and gpu.supports(kernel.dtype)
    narrow = dtype and dtype.quantised and kernel.flops and gpu.supports(kernel.dtype)
    flops_per_ms = gpu.peak_tflops(kernel.dtype if fast or narrow else "fp32") * 1e9
    compute_ms = kernel.flops / flops_per_ms
    time_ms = baseline_us(1e3 * max(memory_ms, compute_ms)) / 1e3
    slowest_ms = max(kernel.flops, kernel.most_flops) / flops_per_ms / _POOR_PEAK_SHARE
    if kernel.pricing == "bandwidth":
        slowest_ms = max(slowest_ms, _UNKNOWN_SLOWDOWN * time_ms)
    bound = bound_of(1e3 * time_ms, 1e3 * compute_ms, 1e3 * memory_ms, usual_floor_us=0.0)
    return Interval.around(time_ms, _ROOFLINE_SPREAD).including(slowest_ms), bound


def _unmodelled(kernel: Kernel, gpu: GpuSpec, interval: Interval, bound: Bound) -> Prediction:
    return Prediction(
        *interval,
        op=kernel.op,
        gpu=gpu.id,
        dtype=kernel.dtype,
        source="model",
        support="unseen",
        in_range=kernel.pricing == "link",  # whose rule holds at any size
        notes=[],
        flops=kernel.flops,
        bytes=kernel.bytes,
        intensity=kernel.flops / kernel.bytes if kernel.bytes else 0.0,
        bound=bound,
        tile=None,
    )
