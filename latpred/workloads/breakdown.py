"""An op list with its prices, and their sum."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops import FIELDS, OPS
from latpred.predicting.notes import INTERCONNECT, has_code
from latpred.predicting.prediction import Prediction
from latpred.predicting.predictor import Predictor, asker, default_predictor, load
from latpred.workloads.kernel import TYPICAL, Kernel

SCOPE = "This is the sum of kernel times, without scheduler or host overhead."

# The same roofline that stands as the baseline beside every accuracy figure.
_ROOFLINE_EFFICIENCY = 0.8
_ROOFLINE_FLOOR_MS = 3e-3
_ROOFLINE_SPREAD = 2.0  # a rule of thumb: nothing measures the ops that we do not model
_NOTED_SHARE = 0.05  # of the time, above which an op's note becomes the step's
_TIGHT_SHARE = 0.9  # of the GPU's memory, above which activations may not fit
_TIMES = ("gpu_time_ms", "low_ms", "high_ms")
# Columns of these kinds of field keep their type although some cells are empty.
_COLUMN_TYPES = {
    "size": (pd.arrays.IntegerArray, np.int64),
    "count": (pd.arrays.IntegerArray, np.int64),
    "flag": (pd.arrays.BooleanArray, np.bool_),
}

PredictorLike = Predictor | str | os.PathLike[str] | None
Counts = Mapping[Kernel, int] | Iterable[tuple[Kernel, int]]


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
    gpu_memory_gb: float | None
    fits: bool | None  # None where the GPU's spec has no mem_gb
    support: str  # that of the ops which take most of the time
    bandwidth_share: float  # of the time, in ops that only have a bandwidth estimate
    notes: list[str]
    phase: str | None = None
    bs: int | None = None
    seq: int | None = None
    tp: int = 1
    kv_dtype: str | None = None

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


def as_predictor(predictor: PredictorLike) -> Predictor:
    if isinstance(predictor, Predictor):
        return predictor
    return default_predictor() if predictor is None else load(predictor)


class _Columns(NamedTuple):
    """What a sum and its notes need of an op list."""

    name: Sequence[str]
    op: Sequence[str]
    pricing: Sequence[str]
    support: Sequence[str]
    notes: Sequence[Sequence[str]]
    share: Sequence[float]

    @classmethod
    def of(cls, ops: pd.DataFrame) -> _Columns:
        return cls(*(ops[name].tolist() for name in cls._fields))


class PricedOps:
    """Kernels with their counts, and the answer for one call of each."""

    def __init__(
        self, kernels: Counts, gpu: GpuSpec, backend: str | None, predictor: PredictorLike
    ) -> None:
        self._counts = list(kernels.items() if isinstance(kernels, Mapping) else kernels)
        answer = KernelPricer(gpu, backend, predictor).answer
        self._answers = [answer(kernel) for kernel, _ in self._counts]

    def summary(self) -> tuple[list[float], _Columns]:
        """The summed time and the ends of its interval, and the columns that notes come from."""
        time_ms = low_ms = high_ms = 0.0
        rows = []
        for (kernel, count), one in zip(self._counts, self._answers, strict=True):
            own_ms = count * one.gpu_time_ms
            time_ms += own_ms
            low_ms += count * one.low_ms
            high_ms += count * one.high_ms
            rows.append((kernel.name, kernel.op, kernel.pricing, one.support, one.notes, own_ms))
        *labels, times_ms = zip(*rows, strict=True)
        shares = [own_ms / time_ms for own_ms in times_ms]
        return [time_ms, low_ms, high_ms], _Columns._make([*labels, shares])

    def table(self) -> pd.DataFrame:
        """A row for each kernel. Times, FLOPs and bytes are those of all its calls together."""
        if not self._counts:
            names = "name op shape dtype count per_call_ms gpu_time_ms low_ms high_ms share"
            names += " pricing source support in_range bound flops bytes remark notes"
            return pd.DataFrame(columns=names.split())
        priced = zip(self._counts, self._answers, strict=True)
        rows = [_row(kernel, count, one) for (kernel, count), one in priced]
        in_order = dict.fromkeys(name for row in rows for name in row)
        columns = {name: _column(name, rows) for name in in_order}
        return pd.DataFrame(columns | {"share": self.summary()[1].share}, copy=False)


def _row(kernel: Kernel, count: int, one: Prediction) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "op": kernel.op,
        "shape": _describe(kernel),
        "dtype": kernel.dtype,
        "count": count,
        "per_call_ms": one.gpu_time_ms,
        **{key: count * getattr(one, key) for key in _TIMES},
        "share": 0.0,
        "pricing": kernel.pricing,
        **{key: getattr(one, key) for key in ("source", "support", "in_range", "bound")},
        **{key: count * getattr(one, key) for key in ("flops", "bytes")},
        "remark": "" if isinstance(one, _OwnMeasurement) else kernel.remark,
        "notes": tuple(one.notes),
        **{key: value for key, value in kernel.shape if key in FIELDS},
    }


def _column(name: str, rows: list[dict[str, Any]]) -> Any:
    kind = name in FIELDS and _COLUMN_TYPES.get(FIELDS[name].kind)
    if not kind:
        return [row.get(name, math.nan) for row in rows]
    array, numbers = kind
    values: Any = np.array([row.get(name, 0) for row in rows], numbers)
    return array(values, mask=np.array([name not in row for row in rows]))


def price(
    kernels: Counts, gpu: GpuSpec, backend: str | None, predictor: PredictorLike
) -> pd.DataFrame:
    return PricedOps(kernels, gpu, backend, predictor).table()


def price_one(
    kernel: Kernel, gpu: GpuSpec, backend: str | None, predictor: Predictor
) -> dict[str, Any]:
    """One call's time and what else `predict` says of it."""
    one = KernelPricer(gpu, backend, predictor).answer(kernel)
    return {field.name: getattr(one, field.name) for field in dataclasses.fields(one)}


class KernelPricer:
    """Prices calls on one GPU. Those that differ only in their names are priced once."""

    def __init__(self, gpu: GpuSpec, backend: str | None, predictor: PredictorLike) -> None:
        self._gpu, self._backend = gpu, backend
        self._predict = asker(as_predictor(predictor), gpu)
        self._known: dict[tuple[object, ...], Prediction] = {}

    def answer(self, kernel: Kernel) -> Prediction:
        name, op, dtype, shape, pricing, _, _, _, like = kernel
        if pricing == "bandwidth":
            return _roofline(kernel, self._gpu)
        key = op, dtype, shape, like
        if one := self._known.get(key):
            return one
        try:
            one = self._predict(op, dtype, self._backend, dict(shape))
        except QueryError as error:
            raise QueryError(f"{name or op}: {error}") from error
        if like and one.source == "measured":
            one = _OwnMeasurement(*dataclasses.astuple(one))
        elif like:
            one = self._predict(op, dtype, None if like == TYPICAL else like, dict(shape))
        self._known[key] = one
        return one


class _OwnMeasurement(Prediction):
    """That of a kernel which would otherwise be priced as another backend's."""


def _describe(kernel: Kernel) -> str:
    """The shape as `latpred predict` takes it, without the fields that have their default."""
    known = {"dtype": kernel.dtype, **dict(kernel.shape)}
    fields = {field.name: field for field in OPS[kernel.op].fields} if kernel.op in OPS else {}
    words = []
    for name, value in kernel.shape:
        field = fields.get(name)
        if not field or value != known.get(field.same_as or "", field.default):
            words.append(f"{name}={value}")
    return " ".join(words)


def _roofline(kernel: Kernel, gpu: GpuSpec) -> Prediction:
    memory_ms = kernel.bytes / gpu.mem_bw_gbs / 1e6
    dtype = DTYPES.get(kernel.dtype)
    fast = dtype and dtype.tensor_cores and not dtype.quantised and gpu.supports(kernel.dtype)
    compute_ms = kernel.flops / gpu.peak_tflops(kernel.dtype if fast else "fp32") / 1e9
    time_ms = max(memory_ms, compute_ms) / _ROOFLINE_EFFICIENCY + _ROOFLINE_FLOOR_MS
    return Prediction(
        gpu_time_ms=time_ms,
        low_ms=time_ms / _ROOFLINE_SPREAD,
        high_ms=time_ms * _ROOFLINE_SPREAD,
        op=kernel.op,
        gpu=gpu.id,
        dtype=kernel.dtype,
        source="model",
        support="unseen",
        in_range=False,
        notes=[],
        flops=kernel.flops,
        bytes=kernel.bytes,
        intensity=kernel.flops / kernel.bytes if kernel.bytes else 0.0,
        bound="compute" if compute_ms > memory_ms else "memory",
        tile=None,
    )


def total(
    ops: pd.DataFrame | PricedOps,
    gpu: GpuSpec,
    *,
    tokens: float | None,
    weight_bytes: float,
    kv_bytes: float,
    notes: list[str],
    **labels: Any,
) -> ModelPrediction:
    """Sum a priced op list. `labels` are the fields of the result that say what was asked."""
    if isinstance(ops, PricedOps):
        (time_ms, low_ms, high_ms), columns = ops.summary()
    else:
        time_ms, low_ms, high_ms = (float(ops[k].sum()) for k in _TIMES)
        columns = _Columns.of(ops)
    needed_gb = (weight_bytes + kv_bytes) / 1e9
    # A datasheet's "80 GB" are GiB: an H100 holds 85e9 bytes.
    capacity_gb = gpu.mem_gb and round(gpu.mem_gb * 2**30 / 1e9, 1)
    rough = _rough_shares(columns)
    return ModelPrediction(
        gpu=gpu.id,
        gpu_time_ms=time_ms,
        low_ms=low_ms,
        high_ms=high_ms,
        tokens_per_s=tokens / time_ms * 1e3 if tokens and time_ms else None,
        ops=ops,
        weights_gb=weight_bytes / 1e9,
        kv_cache_gb=kv_bytes / 1e9,
        gpu_memory_gb=capacity_gb,
        fits=None if capacity_gb is None else needed_gb <= capacity_gb,
        support=next(iter(_shares(zip(columns.support, columns.share, strict=True))), "unseen"),
        bandwidth_share=math.fsum(rough.values()),
        notes=[SCOPE, *notes, *_memory_notes(needed_gb, capacity_gb, gpu), *_op_notes(columns)],
        **labels,
    )


def _shares(labelled: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Each label's share, the largest first."""
    sums: dict[str, float] = {}
    for label, share in labelled:
        sums[label] = sums.get(label, 0.0) + share
    return dict(sorted(sums.items(), key=lambda pair: (-pair[1], pair[0])))


def _rough_shares(ops: _Columns) -> dict[str, float]:
    """Those of the ops that only have a bandwidth estimate."""
    if "bandwidth" not in ops.pricing:
        return {}
    rows = zip(ops.op, ops.share, ops.pricing, strict=True)
    return _shares((op, share) for op, share, pricing in rows if pricing == "bandwidth")


def _memory_notes(needed_gb: float, capacity_gb: float | None, gpu: GpuSpec) -> list[str]:
    if capacity_gb is None:
        return [f"The spec of {gpu.id} has no mem_gb, so whether the model fits is unknown."]
    capacity = f"{capacity_gb:g} GB ({gpu.mem_gb:g} GiB) of {gpu.id}"
    used = f"weights and KV cache take {needed_gb:,.1f} GB of the {capacity}"
    if needed_gb > capacity_gb:
        notes = [f"It does not fit: {used}. The time is as if it did."]
        if len(sizes := sorted(set(re.findall(r"-(\d+)GB", " ".join(gpu.device_names))))) > 1:
            notes.append(f"{gpu.id} comes with {' or '.join(sizes)} GiB; this takes the least.")
        return notes
    if needed_gb > _TIGHT_SHARE * capacity_gb:
        return [f"It is a tight fit: {used}, and activations need room too."]
    return []


def op_notes(ops: pd.DataFrame) -> list[str]:
    """The ops' notes that touch a real part of the time. The rest stay in the `notes` column."""
    return _op_notes(_Columns.of(ops))


def _op_notes(ops: _Columns) -> list[str]:
    by_note: dict[str, list[int]] = {}
    for row, notes in enumerate(ops.notes):
        for note in notes:
            if not has_code(note, INTERCONNECT):  # the step itself names the link
                by_note.setdefault(note, []).append(row)
    result = []
    for note, rows in by_note.items():
        if (share := sum([ops.share[row] for row in rows])) >= _NOTED_SHARE:
            labels = [(ops.op if ops.pricing[row] == "modelled" else ops.name)[row] for row in rows]
            result.append(f"{', '.join(dict.fromkeys(labels))} ({share:.0%} of the time): {note}")
    if rough := _rough_shares(ops):
        result.append(
            f"{sum(rough.values()):.1%} of the time is a bandwidth estimate, for ops that latpred "
            f"does not model: {', '.join(rough)}."
        )
    return result
