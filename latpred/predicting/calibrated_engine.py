"""The engine of a calibrated plan. For one query, every step is compiled code."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from latpred.core.locks import cached_property
from latpred.models import jit
from latpred.models.engine import Array, Engine
from latpred.models.formula import Answer
from latpred.ops.base import Op
from latpred.predicting import features
from latpred.predicting.correction import Fit, LogBounds, Terms, corrected
from latpred.predicting.derived import MOST_OUTPUTS, Function, Recording
from latpred.predicting.gaussian_process import Sums, nearest_distances, posterior
from latpred.predicting.plan import Plan
from latpred.predicting.process_code import compiled_sums
from latpred.predicting.reach import share_of_correction

_Shape = tuple[float, ...]
_Worked = tuple[_Shape, Answer, float]  # a shape, its answer, and the correction's share in that


@functools.cache
def _describing(op: Op, families: int, marks: int) -> Function:
    """From a shape, its answer and its peers' outputs, to its features and linear part."""
    xp = Recording([str(at) for at in range(len(op.fields) + len(Answer._fields) + MOST_OUTPUTS)])
    shape, rest = xp.arguments[: len(op.fields)], xp.arguments[len(op.fields) :]
    modelled, (_, *ratios) = Answer._make(rest[:-MOST_OUTPUTS]), rest[-MOST_OUTPUTS:]
    own_marks = [xp.constant(f"mark.{at}") for at in range(marks)]
    traits = features.traits_of(xp, modelled, ratios[:families], own_marks)
    linear = sum(trait * xp.constant(f"slope.{at}") for at, trait in enumerate(traits))
    where = features.coordinates_of(xp, op, shape, modelled)
    return xp.function([*where, *traits, xp.constant("offset") + linear])


@functools.cache
def _correcting(has_bounds: bool) -> Function:
    """From the floor, the linear part, the `Sums` and the model's answer, to `corrected`'s."""
    xp = Recording(["floor_us", "linear", *Sums._fields, *Answer._fields])
    floor_us, linear, *rest = xp.arguments
    sums, modelled = Sums._make(rest[: len(Sums._fields)]), Answer._make(rest[len(Sums._fields) :])
    terms = Terms(
        reach=xp.constant("reach"),
        best_speed=xp.constant("best_speed"),
        log_bounds=(xp.constant("bound.0"), xp.constant("bound.1")) if has_bounds else None,
    )
    return xp.function(corrected(xp, xp.hw, modelled, floor_us, posterior(xp, sums, linear), terms))


class CalibratedEngine(Engine):
    """`log_bounds` is the interval at a posterior spread of 1. Without any, it is the model's."""

    def __init__(self, plan: Plan, fit: Fit, log_bounds: LogBounds | None) -> None:
        super().__init__(plan.engine.program, plan.engine.parameters, plan.engine.forest)
        # A copy, or the cache of calibrated plans would keep its own keys alive.
        self._plan = dataclasses.replace(plan)
        self._fit = fit
        self._terms = Terms(fit.reach, fit.best_speed, log_bounds)
        self._describer = features.Describer(plan, fit.families)
        # A call asks for a shape's share and then for its answer, which come of the same work.
        # One tuple is replaced whole, so threads at worst repeat that work.
        self._latest: _Worked | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return CalibratedEngine, (self._plan, self._fit, self._terms.log_bounds)

    def share(self, shape: Sequence[float]) -> float:
        """How much of the correction applies, from 0 to 1."""
        latest = self._latest = self._work_out(tuple(shape))
        return latest[2]

    def one(self, shape: Sequence[float]) -> Answer:
        latest, shape = self._latest, tuple(shape)
        return latest[1] if latest and latest[0] == shape else self._work_out(shape)[1]

    @cached_property
    def _work_out(self) -> Callable[[_Shape], _Worked]:
        return self._compiled() if jit.is_available() else self._as_table

    def _as_table(self, shape: _Shape) -> _Worked:
        row = np.array([shape], float)
        return shape, Answer(*(float(x[0]) for x in self.many(row))), float(self.shares(row)[0])

    def _compiled(self) -> Callable[[_Shape], _Worked]:
        fit, terms, marks = self._fit, self._terms, features.marks_of(self._plan.context)
        slopes, bounds = fit.process.slopes.tolist(), list(terms.log_bounds or ())
        constants = {"offset": fit.process.offset, "reach": fit.reach, "best_speed": fit.best_speed}
        for name, values in (("mark", marks), ("slope", slopes), ("bound", bounds)):
            constants |= {f"{name}.{at}": value for at, value in enumerate(values)}
        read = self.parameters._replace(k=constants).read

        model, peers = self._plan.engine.figures, self._describer.peers.engine.figures
        describe = _describing(self._plan.context.op, len(fit.families), len(marks)).bound_to(read)
        sums = compiled_sums(fit.process)
        correct = _correcting(terms.log_bounds is not None).bound_to(read)

        def work_out(shape: _Shape) -> _Worked:
            modelled, by_peers = model(*shape), peers(*shape)
            described = describe(*(shape + modelled + by_peers))
            floor_us, linear, own_features = by_peers[0], described[-1], described[:-1]
            outputs = correct(floor_us, linear, *sums(*own_features), *modelled)
            # The first three fields of an answer are its time and the ends of its interval.
            return shape, tuple.__new__(Answer, outputs[:3] + modelled[3:]), outputs[3]

        return work_out

    def shares(self, shapes: Array) -> Array:
        where = features.coordinates(self._plan.context.op, shapes, self._plan.engine.many(shapes))
        distance = nearest_distances(where, self._fit.process.features.coordinates)
        shares: Array = share_of_correction(np, distance, self._fit.reach)
        return shares

    def many(self, shapes: Array) -> Answer:
        modelled = self._plan.engine.many(shapes)
        described, floor_us = self._describer.many(shapes, modelled)
        errors, hw = self._fit.process.many(described), self.parameters.hw
        time_us, low_us, high_us, _ = corrected(np, hw, modelled, floor_us, errors, self._terms)
        return modelled._replace(time_us=time_us, low_us=low_us, high_us=high_us)
