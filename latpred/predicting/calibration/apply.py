"""Which of a GPU's measurements correct which answers, and applying that correction."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latpred.core.hardware import Hardware, Value
from latpred.core.locks import SETTING_UP, cached_property
from latpred.ops.query import Context
from latpred.predicting import fast
from latpred.predicting.calibration import correction
from latpred.predicting.calibration.correction import NOT_APPLIED, Neighbour, pools_variants
from latpred.predicting.calibration.fit import CorrectionFit, EstimatorOf, Point, fit, unchanged
from latpred.predicting.estimator import Estimator
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.model.forest import Array, Forest, Positions
from latpred.predicting.model.formula import Answer
from latpred.predicting.model.graph import Tracer
from latpred.predicting.model.kernel_model import kernels_of
from latpred.predicting.notes import ASSUMED_FIGURE, PARTLY_CALIBRATED, Note, has_code

_CHUNK_ROWS = 8192  # of a table at a time, so that its terms stay in the cache


class CorrectionKey(NamedTuple):
    """Measurements with the same key are fitted together, and correct the queries that have it."""

    gpu: str
    op: str
    kernels: str  # as in a kernel model's name, and then any variant of the op and a warm cache


def key_of(context: Context) -> CorrectionKey:
    op, variant = context.op, context.variant
    words = [kernels_of(op, context.dtype, context.backend, variant)]
    if len(op.variants) > 1 and not pools_variants(op):
        # All that a decode grows into, such as prefill and draft tokens, goes under the first.
        first = next((uses[0] for uses in op.grows_into.values() if variant in uses), variant)
        words.append(op.variants[first])
    if context.cache == "warm":
        words.append("warm")
    return CorrectionKey(context.spec.id, op.name, ", ".join(words))


def _neighbour_key(context: Context) -> CorrectionKey | None:
    """For a decode, the key of the prefill that it grows into; and the other way round."""
    for shortest, longer in context.op.grows_into.items():
        if context.variant == shortest or context.variant in longer:
            other = longer[0] if context.variant == shortest else shortest
            return key_of(context._replace(variant=other))
    return None


@dataclasses.dataclass(eq=False)
class Correction:
    """The measurements of one key. They are fitted once for each model that answers."""

    points: list[Point]
    forced: bool = False  # applied whole, although cross-validation did not show it to help
    # By the estimator of the first point, which stands for the model.
    _fits: weakref.WeakKeyDictionary[Estimator, CorrectionFit] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, repr=False
    )

    def fit(self, estimator_of: EstimatorOf) -> CorrectionFit:
        estimator = estimator_of(self.points[0].context)
        if estimator not in self._fits:
            self._fits[estimator] = fit(self.points, estimator_of, whole=self.forced)
        return self._fits[estimator]

    def applies(self, context: Context, estimator_of: EstimatorOf) -> bool:
        # A what-if copy of the spec is another card.
        same_card = context.spec == self.points[0].context.spec
        return same_card and (self.forced or self.fit(estimator_of).helps)


class Calibration:
    """Corrects one estimator's answers, from its `own` correction, its `neighbour`'s, or both."""

    def __init__(
        self,
        estimator: Estimator,
        own: Correction | None,
        neighbour: Correction | None,
        estimator_of: EstimatorOf,
    ) -> None:
        main = own or neighbour
        assert main
        context, main_fit = estimator.context, main.fit(estimator_of)
        self._op, self._parameters = context.op, estimator.parameters
        neutral = unchanged(main_fit.curve)
        self._curve = main_fit.curve if own else neutral
        self._neighbour = None
        if _neighbour_key(context):
            curve = neighbour.fit(estimator_of).curve if neighbour else neutral
            self._neighbour = Neighbour(curve, is_longer=context.variant in context.op.grows_into)
        # The measurements' own errors size the interval only for the kernels that they ran.
        contexts = {point.context for point in main.points}
        measured = {(estimator_of(c).kernel_model.name, c.variant) for c in contexts}
        is_measured = (estimator.kernel_model.name, context.variant) in measured
        self._log_interval = main_fit.log_interval if is_measured else None
        self._estimators = self._described(estimator, main, is_own=own is not None)

    def _described(self, estimator: Estimator, main: Correction, is_own: bool) -> list[Estimator]:
        """Copies with the support and notes of `NOT_APPLIED`, `PARTLY_APPLIED` and `APPLIED`."""
        count = f"{len(main.points):,} of your measurements"
        warning = "The calibration was forced: it was not shown to help on other shapes."
        forced = [warning] if main.forced else []
        too_far = f"This shape is too far from the {count} for their calibration to apply."
        at_edge = f"This shape is at the edge of the calibration on {count}, and takes part of it."
        assumed = [note for note in estimator.notes if has_code(note, ASSUMED_FIGURE)]
        not_applied = (*estimator.notes, too_far) if is_own else estimator.notes
        partly = (*estimator.notes, Note(at_edge, PARTLY_CALIBRATED), *forced)
        applied = (f"Calibrated on {count}.", *forced, *assumed)
        return [
            dataclasses.replace(estimator, notes=not_applied),
            dataclasses.replace(estimator, calibration=self, notes=partly),
            dataclasses.replace(estimator, calibration=self, notes=applied, support="calibrated"),
        ]

    def _formula(self, xp: Any, hw: Hardware, arguments: Any) -> Sequence[Value]:
        """`arguments` are a shape's fields, and then what `_read_by_formula` gives."""
        op, fields = self._op, len(self._op.fields)
        shape, modelled = op.named(arguments[:fields]), arguments[fields:]
        return correction.answer(
            xp, op, shape, hw, modelled, self._curve, self._neighbour, self._log_interval
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        """The formula, traced so that single calls can run it as they run the model's."""
        tracer = Tracer()
        fields = (*self._op.field_names, "time_us", "low_us", "high_us", "unaligned")
        hw = Hardware(*(tracer.input(f"hw.{name}") for name in Hardware._fields))
        outputs = self._formula(tracer, hw, [tracer.input(name) for name in fields])
        graph = tracer.graph({str(at): output for at, output in enumerate(outputs)})
        no_trees = Forest.weighted_sum([])
        return fast.CompiledEvaluator(graph, fields, self._parameters.read, no_trees)

    def apply(self, shape: Sequence[float], modelled: Answer) -> tuple[Estimator, Answer]:
        """The corrected answer, and an estimator with the support and the notes that go with it."""
        time_us, low_us, high_us, applied = self._evaluator.one(*shape, *_read_by_formula(modelled))
        corrected = _with_times(modelled, time_us, low_us, high_us)
        return self._estimators[int(applied)], modelled if applied == NOT_APPLIED else corrected

    def apply_many(
        self, shapes: Array, modelled: Answer
    ) -> Iterator[tuple[Estimator, Positions, Answer]]:
        """As `apply`, for each group of rows. numpy is as quick on columns as machine code."""
        columns = np.vstack([shapes.T, *_read_by_formula(modelled)])
        outputs = np.empty((4, len(shapes)))
        for start in range(0, len(shapes), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            outputs[:, chunk] = self._formula(np, self._parameters.hw, columns[:, chunk])
        time_us, low_us, high_us, applied = outputs
        corrected = _with_times(modelled, time_us, low_us, high_us)
        for how_much, estimator in enumerate(self._estimators):
            if len(at := np.flatnonzero(applied == how_much)):
                answer = modelled if how_much == NOT_APPLIED else corrected
                yield estimator, at, Answer(*(column[at] for column in answer))


def _read_by_formula(modelled: Answer) -> tuple[Value, ...]:
    return modelled.time_us, modelled.low_us, modelled.high_us, modelled.unaligned


def _with_times(modelled: Answer, time_us: Value, low_us: Value, high_us: Value) -> Answer:
    """These are an answer's first three fields. `_replace` would slow a single call by a tenth."""
    return Answer(time_us, low_us, high_us, *modelled[3:])


class Corrections(dict[CorrectionKey, Correction]):
    """A set of corrections, which is not changed once it has answered."""

    @classmethod
    def of(cls, found: Iterable[Correction]) -> Corrections:
        """Each point goes under today's key, whichever correction held it."""
        known = cls()
        for each in found:
            for point in each.points:
                own = known.setdefault(key_of(point.context), Correction([]))
                own.points.append(point)
                own.forced |= each.forced
        return known

    @cached_property
    def _calibrations(self) -> weakref.WeakKeyDictionary[Estimator, Calibration | None]:
        return weakref.WeakKeyDictionary()

    def calibration(self, estimator: Estimator, estimator_of: EstimatorOf) -> Calibration | None:
        """None where no correction applies to the estimator's queries."""
        if estimator not in self._calibrations:
            with SETTING_UP:
                self._calibrations.setdefault(estimator, self._make(estimator, estimator_of))
        return self._calibrations[estimator]

    def _make(self, estimator: Estimator, estimator_of: EstimatorOf) -> Calibration | None:
        context = estimator.context
        # Measurements cannot correct for a field that the model beneath them does not read.
        if context.ignored_fields:
            return None

        def applying(key: CorrectionKey | None) -> Correction | None:
            found = self.get(key) if key else None
            return found if found and found.applies(context, estimator_of) else None

        own, neighbour = applying(key_of(context)), applying(_neighbour_key(context))
        return Calibration(estimator, own, neighbour, estimator_of) if own or neighbour else None
