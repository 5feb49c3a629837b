"""A learned op's kernel model for one GPU, with a wider interval where its table says little."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latpred.core.catalog import CPU
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Value
from latpred.ops.base import Field
from latpred.ops.query import Context
from latpred.predicting.estimator import Estimator, make_estimator
from latpred.predicting.learned.own_op import PROCESSOR, OwnOp
from latpred.predicting.model.forest import Array
from latpred.predicting.model.formula import Answer
from latpred.predicting.model.kernel_model import KernelModel
from latpred.predicting.prediction import Prediction

# With fewer shapes than this, configurations are held out instead, and other shapes are unchecked.
FEWEST_SHAPES = 5
_UNCHECKED_SHAPE_WIDENING = math.log(1.5)
_NEW_VALUE_WIDENING = math.log(2)  # for a flag or a word that no row has
# How fast the interval grows, in log time for each log unit past a field's range. With no formula,
# a size that never varied could have any power from 0 to 2, and is taken to have the first.
_RATE_WITH_FORMULA, _RATE_WITHOUT, _RATE_OF_FIXED_SIZE, _RATE_OF_CONFIG = 0.1, 0.25, 1.0, 0.5
_RATE_OF_TIED_SIZES = 0.2  # with a borrowed formula; with none, they are as a size that is fixed
_THIN_LOG_SD = 0.2  # a mix of log sizes that varies less than this has not been swept
_ONE_SIZE_ALONE = 0.98  # a direction with this much of one size is covered by that size's range


class Doubt(NamedTuple):
    widening: Value  # in log time, each way; 0 for the shapes that it does not concern
    note: str


class Coverage:
    """The values that the timed rows have."""

    def __init__(self, op: OwnOp, shapes: Array) -> None:
        self._op = op
        self._values = [np.unique(column) for column in shapes.T]
        distinct = np.unique(shapes[:, op.shape_columns], axis=0)
        self._few_shapes = distinct if len(distinct) < FEWEST_SHAPES else None
        # Sizes may vary only together, as bs and seq do in a sweep with a fixed number of tokens.
        self._varying = [
            at
            for at in op.shape_columns
            if op.fields[at].kind == "size" and len(self._values[at]) > 1
        ]
        logs = np.unique(np.log(shapes[:, self._varying]), axis=0)
        centred = logs - logs.mean(axis=0)
        variances, directions = np.linalg.eigh(centred.T @ centred / len(logs))
        is_mix = np.abs(directions).max(axis=0, initial=0) < _ONE_SIZE_ALONE
        thin = directions[:, (variances < _THIN_LOG_SD**2) & is_mix]
        # Scaled so that a step along one is the most that a product of the sizes could be off.
        self._thin = thin * np.abs(thin).sum(axis=0)
        self._thin_range = [end(logs @ self._thin, axis=0) for end in (np.min, np.max)]

    def _apart(self, shapes: Array) -> Doubt:
        along, (low, high) = np.log(shapes[:, self._varying]) @ self._thin, self._thin_range
        excess = np.maximum(np.maximum(low - along, along - high) - _THIN_LOG_SD, 0).sum(axis=1)
        rate = _RATE_OF_TIED_SIZES if self._op.like else _RATE_OF_FIXED_SIZE
        note = f"In the table, {', '.join(self.tied_sizes)} vary only together, and not as here."
        return Doubt(rate * excess, note)

    @property
    def tied_sizes(self) -> list[str]:
        weights = np.abs(self._thin).max(axis=1, initial=0)
        pairs = zip(self._varying, weights, strict=True)
        return [self._op.field_names[at] for at, weight in pairs if weight > _THIN_LOG_SD]

    def _rate(self, field: Field, values: Array) -> float:
        if field.name in self._op.config:
            return _RATE_OF_CONFIG
        if self._op.like or self._op.work_graph.outputs:
            return _RATE_WITH_FORMULA
        return _RATE_WITHOUT if len(values) > 1 else _RATE_OF_FIXED_SIZE

    def doubts(self, shapes: Array) -> Iterator[Doubt]:
        for field, values, asked in zip(self._op.fields, self._values, shapes.T, strict=True):
            if field.is_text or field.kind == "flag":
                widening = _NEW_VALUE_WIDENING * ~np.isin(asked, values)
                yield Doubt(widening, f"No timed row has this {field.name}.")
                continue
            low, high = values[[0, -1]]
            if low <= asked.min() and asked.max() <= high:
                continue
            # A count or a fraction may be 0.
            shift = 0.0 if field.kind == "size" else max(high, 1.0)
            excess = np.abs(np.log((asked + shift) / (np.clip(asked, low, high) + shift)))
            span = f"only {low:,.10g}" if low == high else f"from {low:,.10g} to {high:,.10g}"
            note = f"The table has {field.name} {span}; this extrapolates."
            yield Doubt(self._rate(field, values) * excess, note)
        if self._thin.size:
            yield self._apart(shapes)
        if (few := self._few_shapes) is not None:
            is_known = (shapes[:, None, self._op.shape_columns] == few).all(axis=2).any(axis=1)
            note = "The table has too few shapes to say how well it carries to this one."
            yield Doubt(_UNCHECKED_SHAPE_WIDENING * ~is_known, note)


def _unknown_bound_widening(model: KernelModel, spec: GpuSpec, dtype: str) -> float:
    """With no work stated, the time may follow either the arithmetic's rate or the memory's."""

    def log_balance(card: GpuSpec, dtype: str) -> float:
        return math.log(card.peak_tflops(dtype) * DTYPES[dtype].element_bytes / card.mem_bw_gbs)

    timed = ((model.specs[gpu], each) for gpu, seen in model.gpus.items() for each in seen.dtypes)
    return min(abs(log_balance(*each) - log_balance(spec, dtype)) for each in timed) / 2


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LearnedEstimator(Estimator):
    op: OwnOp
    coverage: Coverage
    usual_widening: float  # in log time, for every shape

    @classmethod
    def of(
        cls, op: OwnOp, model: KernelModel, coverage: Coverage, spec: GpuSpec, dtype: str
    ) -> LearnedEstimator:
        usual = make_estimator(model, Context(op, spec, dtype, None, op.cache))
        origin = "the errors on the parts of your table that were held out in turn"
        widening = 0.0
        if usual.support == "unseen":
            origin += ", widened for a GPU or a dtype that it lacks"
            widening = 0.0 if op.has_work else _unknown_bound_widening(model, spec, dtype)
        parts: dict[str, Any] = vars(usual) | {"interval_origin": origin}
        return cls(**parts, op=op, coverage=coverage, usual_widening=widening)

    def _widened(self, shapes: Array, answer: Answer) -> Answer:
        widening = sum((d.widening for d in self.coverage.doubts(shapes)), np.zeros(len(shapes)))
        factor, known = np.exp(widening + self.usual_widening), self.op.work_graph.outputs
        return answer._replace(
            low_us=answer.low_us / factor,
            high_us=answer.high_us * factor,
            beyond=answer.beyond + widening,
            flops=answer.flops * (1.0 if "flops" in known else math.nan),
            bytes=answer.bytes * (1.0 if "bytes" in known else math.nan),
        )

    def one(self, shape: Sequence[float]) -> Answer:
        widened = self._widened(np.array([shape]), super().one(shape))
        return Answer(*(np.asarray(value).item() for value in widened))

    def many(self, shapes: Array) -> Answer:
        return self._widened(shapes, super().many(shapes))

    def notes_of(self, shape: list[float], answer: Answer) -> list[str]:
        own = [d.note for d in self.coverage.doubts(np.array([shape])) if d.widening.any()]
        # The usual note on the range is needed only where these do not name the cause.
        return [*super().notes_of(shape, answer._replace(beyond=0.0) if own else answer), *own]

    def prediction(self, shape: list[float], answer: Answer) -> Prediction:
        prediction = super().prediction(shape, answer)
        on_cpu = self.context.spec == PROCESSOR
        prediction.gpu = CPU if on_cpu else prediction.gpu
        prediction.bound = prediction.bound if self.op.has_work and not on_cpu else None
        # A borrowed formula's tile is the library's, which says nothing of the user's kernel.
        prediction.tile = prediction.tile if self.op.tile_columns else None
        return prediction

    def arguments(self, shape: Sequence[float]) -> dict[str, Any]:
        arguments = super().arguments(shape)
        return arguments | {"gpu": CPU} if self.context.spec == PROCESSOR else arguments
