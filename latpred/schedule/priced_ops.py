"""The price of each kernel in an op list, and the table that shows them."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops import FIELDS, OPS
from latpred.predicting.prediction import Prediction
from latpred.predicting.predictor import Predictor, asker, default_predictor, load
from latpred.schedule.kernel import TYPICAL, WIDENED_LIKE, Kernel

# The same roofline that stands as the baseline beside every accuracy figure.
_ROOFLINE_EFFICIENCY = 0.8
_ROOFLINE_FLOOR_MS = 3e-3
_ROOFLINE_SPREAD = 2.0  # a rule of thumb: nothing measures the ops that we do not model
TIMES = ("gpu_time_ms", "low_ms", "high_ms")
# Columns of these kinds of field keep their type although some cells are empty.
_COLUMN_TYPES = {
    "size": (pd.arrays.IntegerArray, np.int64),
    "count": (pd.arrays.IntegerArray, np.int64),
    "flag": (pd.arrays.BooleanArray, np.bool_),
}

PredictorLike = Predictor | str | os.PathLike[str] | None
Counts = Mapping[Kernel, int] | Iterable[tuple[Kernel, int]]


def as_predictor(predictor: PredictorLike) -> Predictor:
    if isinstance(predictor, Predictor):
        return predictor
    return default_predictor() if predictor is None else load(predictor)


class Columns(NamedTuple):
    """What a sum and its notes need of an op list."""

    name: Sequence[str]
    op: Sequence[str]
    pricing: Sequence[str]
    source: Sequence[str]
    support: Sequence[str]
    notes: Sequence[Sequence[str]]
    share: Sequence[float]

    @classmethod
    def of(cls, ops: pd.DataFrame) -> Columns:
        return cls(*(ops[name].tolist() for name in cls._fields))


class PricedOps:
    """Kernels with their counts, and the answer for one call of each."""

    def __init__(
        self, kernels: Counts, gpu: GpuSpec, backend: str | None, predictor: PredictorLike
    ) -> None:
        self._counts = list(kernels.items() if isinstance(kernels, Mapping) else kernels)
        answer = KernelPricer(gpu, backend, predictor).answer
        self._answers = [answer(kernel) for kernel, _ in self._counts]

    def summary(self) -> tuple[list[float], Columns]:
        """The summed time and the ends of its interval, and the columns that notes come from."""
        time_ms = low_ms = high_ms = 0.0
        rows = []
        for (kernel, count), one in zip(self._counts, self._answers, strict=True):
            own_ms = count * one.gpu_time_ms
            time_ms += own_ms
            low_ms += count * one.low_ms
            high_ms += count * one.high_ms
            labels = kernel.name, kernel.op, kernel.pricing, one.source, one.support, one.notes
            rows.append((*labels, own_ms))
        *columns, times_ms = zip(*rows, strict=True)
        shares = [own_ms / time_ms for own_ms in times_ms]
        return [time_ms, low_ms, high_ms], Columns._make([*columns, shares])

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
        **{key: count * getattr(one, key) for key in TIMES},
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
        name, op, dtype, shape, pricing, _, _, _, like, widened = kernel
        if pricing == "bandwidth":
            return _roofline(kernel, self._gpu)
        if widened:
            return self._widened(kernel)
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

    def _widened(self, kernel: Kernel) -> Prediction:
        *narrow, wide = (
            self.answer(kernel._replace(dtype=dtype, widened=False))
            for dtype in (*WIDENED_LIKE, self._gpu.default_dtype)
        )
        time_ms = operator.attrgetter("gpu_time_ms")
        # Without int8 tensor cores, int8's arithmetic is slower than the 16-bit one that runs.
        one = min(max(narrow, key=time_ms), wide, key=time_ms)
        return dataclasses.replace(one, support="unseen") if one.support == "seen" else one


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
