"""From queries to the plans that answer them, for one model."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from latpred.core import backends
from latpred.core.dtypes import DTYPES
from latpred.core.locks import SETTING_UP
from latpred.errors import LatpredError, ModelError, QueryError, suggest
from latpred.measurements.store import lookup
from latpred.ops.query import Context
from latpred.predicting import calibrations
from latpred.predicting.model import bundle
from latpred.predicting.model.bundle import Model
from latpred.predicting.model.engine import Array
from latpred.predicting.plan import Plan, choose_head, make_plan

MAX_CACHED_PLANS = 256


class OwnData(NamedTuple):
    """What the user has stored."""

    measurements: lookup.Stored | None = None
    corrections: calibrations.Corrections | None = None


@functools.cache
def _bundled() -> Model:
    return bundle.load(bundle.bundled_folder())


class Planner:
    """The part of a `Predictor` that the rest of latpred uses."""

    def __init__(self, model: Model, *, use_measurements: bool = False) -> None:
        self.model = model
        self._use_measurements = use_measurements
        self._plans: dict[Context, Plan] = {}

    def own_data(self) -> OwnData:
        if not self._use_measurements:
            return OwnData()
        home = os.environ.get("LATPRED_HOME")
        return OwnData(lookup.measurements.get(home), calibrations.corrections.get(home))

    def knows(self, op: str) -> bool:
        """Whether the model has data for the op, or for a neighbour to borrow from."""
        return any(op in head.formulas for head in self.model.heads.values())

    def backends(self) -> list[str]:
        trained = (name for head in self.model.heads.values() for name in head.backends)
        return list(dict.fromkeys([*backends.KNOWN, *trained]))

    def check_backend(self, backend: object) -> str | None:
        if backend is None:
            return None
        known = self.backends()
        if (name := backends.backend_name(backend)) not in known:
            stored = self.own_data().measurements
            known += stored.backends if stored else []
        if name not in known:
            raise QueryError(f"Unknown backend {backend!r}. {suggest(backend, known)}")
        return name

    def plan(self, context: Context) -> Plan:
        if (plan := self._plans.get(context)) is None:
            with SETTING_UP:
                if len(self._plans) >= MAX_CACHED_PLANS:
                    self._plans.clear()
                plan = self._plans[context] = self._plans.get(context) or self._make_plan(context)
        return plan

    def _make_plan(self, context: Context) -> Plan:
        if DTYPES[context.dtype].weights_only and context.op.kind not in ("matmul", "moe"):
            raise QueryError(
                f"{context.dtype} is a format for weights, and {context.op.name} runs on 16-bit "
                "activations. Ask in bf16 or fp16; a cache's format is kv_dtype."
            )
        head = choose_head(self.model, context)
        if head is None:
            return self._bundled_plan(context)
        try:
            return make_plan(head, context)
        except LatpredError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise ModelError(
                f"The model's head {head.name} is damaged ({error}). Train it again."
            ) from error

    def _bundled_plan(self, context: Context) -> Plan:
        """For an op that is newer than the model, or whose heads and neighbours' cannot answer."""
        op, trained = context.op, {head.op for head in self.model.heads.values()}
        excused = op.name not in self.model.ops or trained & {op.name, *op.neighbours}
        if not (excused and (head := choose_head(_bundled(), context))):
            raise ModelError(
                f"This model has no data for {op.name}; it knows {', '.join(sorted(trained))}. "
                "Train with rows of that op, or use the bundled model."
            )
        plan = make_plan(head, context)
        what = f"this backend's {context.dtype} {op.name}" if op.name in trained else op.name
        note = f"Your model has no data for {what}; this is the bundled model's answer."
        return dataclasses.replace(plan, notes=(note, *plan.notes))

    def plan_for(self, plan: Plan, shape: Sequence[float]) -> Plan:
        """`plan`, unless the shape is one of its exceptions."""
        exceptions = plan.exceptions(shape)
        return self.plan(plan.excepted(exceptions)) if any(exceptions) else plan

    def plans(self, context: Context, shapes: Array) -> Iterator[tuple[Plan, npt.NDArray[np.intp]]]:
        """Each plan that the shapes need, with the positions of its own among them."""
        op = context.op
        variants = np.broadcast_to(op.variant(op.named(shapes.T)), len(shapes))
        for variant in np.unique(variants).tolist():
            at = np.flatnonzero(variants == variant)
            plan = self.plan(context._replace(variant=int(variant)))
            columns = plan.exceptions(list(shapes[at].T)) if plan.has_exceptions else []
            # Most tables have none, and need not pay for the sort below.
            if not any(map(np.any, columns)):
                yield plan, at
                continue
            exceptions = np.column_stack(np.broadcast_arrays(*columns))
            for pattern in np.unique(exceptions, axis=0):
                yield self.plan(plan.excepted(pattern)), at[(exceptions == pattern).all(axis=1)]
