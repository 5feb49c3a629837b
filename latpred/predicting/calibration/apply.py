"""The engine of a calibrated plan: the model's, and then the correction as a formula of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from latpred.core.hardware import Hardware, Value
from latpred.core.locks import cached_property
from latpred.ops.base import Op
from latpred.predicting.calibration import correction
from latpred.predicting.calibration.correction import Curve, Neighbour
from latpred.predicting.calibration.fit import LogBounds
from latpred.predicting.model.evaluator import Array, Engine, Program
from latpred.predicting.model.formula import Answer, Formula
from latpred.predicting.model.graph import Tracer

# What the correction reads of the model's answer. These follow the shape among its arguments.
_MODELLED = ("time_us", "low_us", "high_us", "unaligned")
_CHUNK_ROWS = 8192  # of a table at a time, so that its terms stay in the cache

_Figures = tuple[Curve, Neighbour | None, LogBounds | None]


def _answer(xp: Any, op: Op, hw: Hardware, arguments: Any, figures: _Figures) -> Sequence[Value]:
    shape, modelled = op.named(arguments[: len(op.fields)]), arguments[len(op.fields) :]
    own, other, log_bounds = figures
    return correction.answer(xp, op, shape, hw, modelled, (own, other), log_bounds)


def _numbers(figures: Any, name: str) -> Iterator[tuple[str, float]]:
    """Each number among nested sequences, named by its positions."""
    if isinstance(figures, Sequence):
        for at, part in enumerate(figures):
            yield from _numbers(part, f"{name}.{at}")
    elif figures is not None:
        yield name, figures


def _inputs(tracer: Tracer, figures: Any, name: str) -> Any:
    """`figures` with the constant that `_numbers` names in place of each float."""
    if isinstance(figures, float):
        return tracer.input(f"k.{name}")
    if not isinstance(figures, Sequence):
        return figures
    parts = [_inputs(tracer, part, f"{name}.{at}") for at, part in enumerate(figures)]
    return getattr(type(figures), "_make", tuple)(parts)


def _program(op: Op, figures: _Figures) -> Program:
    """The fitted numbers are its constants, so all of an op's corrections share compiled code."""
    xp, fields = Tracer(), (*op.field_names, *_MODELLED)
    arguments = [xp.input(f"shape.{name}") for name in fields]
    hw = Hardware(*(xp.input(f"hw.{name}") for name in Hardware._fields))
    outputs = _answer(xp, op, hw, arguments, _inputs(xp, figures, "fit"))
    # An engine gives as many figures as an answer has.
    filled = Answer._make([*outputs, *[0.0] * (len(Answer._fields) - len(outputs))])
    formula = Formula(xp.graph(filled._asdict()), fields, extents=[], tree_inputs=[], constants={})
    return Program(formula.to_json(), fields, tree_inputs=())


class CalibratedEngine(Engine):
    """`log_bounds` is the interval among the rows. Without any, it is as wide as the model's."""

    def __init__(
        self,
        op: Op,
        model: Engine,
        own: Curve,
        other: Neighbour | None,
        log_bounds: LogBounds | None,
    ) -> None:
        super().__init__(model.program, model.parameters, model.forest)
        self._op, self._model, self._figures = op, model, (own, other, log_bounds)
        # A call asks how near a shape is and then for its answer, which come of the same work.
        # One tuple is replaced whole, so threads at worst repeat that work.
        self._latest: tuple[tuple[float, ...], Answer] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return CalibratedEngine, (self._op, self._model, *self._figures)

    @cached_property
    def _correct(self) -> Engine:
        """For one query at a time. Its formula walks no trees."""
        constants = dict(_numbers(self._figures, "fit"))
        parameters = self.parameters._replace(k=constants, trees_hw=self.parameters.hw)
        return Engine(_program(self._op, self._figures), parameters, self.forest)

    def _work_out(self, shape: Sequence[float]) -> tuple[Answer, int]:
        m = self._model.one(shape)
        outputs = self._correct.one((*shape, m.time_us, m.low_us, m.high_us, m.unaligned))
        # The first three fields of an answer are its time and the ends of its interval.
        return Answer._make(outputs[:3] + m[3:]), int(outputs[3])

    def nearness(self, shape: Sequence[float]) -> int:
        """`correction.NEAR`, `FRINGE` or `FAR`."""
        answer, nearness = self._work_out(shape)
        self._latest = tuple(shape), answer
        return nearness

    def one(self, shape: Sequence[float]) -> Answer:
        latest = self._latest
        return latest[1] if latest and latest[0] == tuple(shape) else self._work_out(shape)[0]

    def _work_out_many(self, shapes: Array) -> tuple[Answer, Array]:
        """In numpy, which is as quick on columns as compiled code, and has nothing to compile."""
        modelled, hw = self._model.many(shapes), self.parameters.hw
        columns = np.vstack([shapes.T, *(getattr(modelled, name) for name in _MODELLED)])
        outputs = np.empty((4, len(shapes)))
        for start in range(0, len(shapes), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            outputs[:, chunk] = _answer(np, self._op, hw, columns[:, chunk], self._figures)
        time_us, low_us, high_us, nearness = outputs
        return modelled._replace(time_us=time_us, low_us=low_us, high_us=high_us), nearness

    def nearnesses(self, shapes: Array) -> Array:
        return self._work_out_many(shapes)[1]

    def many(self, shapes: Array) -> Answer:
        return self._work_out_many(shapes)[0]
