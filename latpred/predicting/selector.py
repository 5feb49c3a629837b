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
from latpred.predicting.calibration import storage
from latpred.predicting.estimator import Estimator, choose_kernel_model, make_estimator
from latpred.predicting.model import model_folder
from latpred.predicting.model.evaluator import Array
from latpred.predicting.model.model_folder import Model

MAX_CACHED_PLANS = 256


class OwnData(NamedTuple):
    """What the user has stored."""

    measurements: lookup.Stored | None = None
    corrections: storage.Corrections | None = None


@functools.cache
def _bundled() -> Model:
    return model_folder.load(model_folder.bundled_folder())


class ModelSelector:
    """The part of a `Predictor` that the rest of latpred uses."""

    def __init__(self, model: Model, *, use_measurements: bool = False) -> None:
        self.model = model
        self._use_measurements = use_measurements
        self._estimators: dict[Context, Estimator] = {}

    def own_data(self) -> OwnData:
        if not self._use_measurements:
            return OwnData()
        home = os.environ.get("LATPRED_HOME")
        return OwnData(lookup.measurements.get(home), storage.corrections.get(home))

    def knows(self, op: str) -> bool:
        """Whether the model has data for the op, or for a neighbour to borrow from."""
        return any(
            op in kernel_model.formulas for kernel_model in self.model.kernel_models.values()
        )

    def backends(self) -> list[str]:
        trained = (
            name
            for kernel_model in self.model.kernel_models.values()
            for name in kernel_model.backends
        )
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

    def estimator(self, context: Context) -> Estimator:
        if (estimator := self._estimators.get(context)) is None:
            with SETTING_UP:
                if len(self._estimators) >= MAX_CACHED_PLANS:
                    self._estimators.clear()
                estimator = self._estimators[context] = self._estimators.get(
                    context
                ) or self._make_estimator(context)
        return estimator

    def _make_estimator(self, context: Context) -> Estimator:
        if DTYPES[context.dtype].weights_only and context.op.kind not in ("matmul", "moe"):
            raise QueryError(
                f"{context.dtype} is a format for weights, and {context.op.name} runs on 16-bit "
                "activations. Ask in bf16 or fp16; a cache's format is kv_dtype."
            )
        kernel_model = choose_kernel_model(self.model, context)
        if kernel_model is None:
            return self._bundled_plan(context)
        try:
            return make_estimator(kernel_model, context)
        except LatpredError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise ModelError(
                f"The model's head {kernel_model.name} is damaged ({error}). Train it again."
            ) from error

    def _bundled_plan(self, context: Context) -> Estimator:
        """For an op that is newer than the model, or whose heads and neighbours' cannot answer."""
        op, trained = (
            context.op,
            {kernel_model.op for kernel_model in self.model.kernel_models.values()},
        )
        excused = op.name not in self.model.ops or trained & {op.name, *op.neighbours}
        if not (excused and (kernel_model := choose_kernel_model(_bundled(), context))):
            raise ModelError(
                f"This model has no data for {op.name}; it knows {', '.join(sorted(trained))}. "
                "Train with rows of that op, or use the bundled model."
            )
        estimator = make_estimator(kernel_model, context)
        what = f"this backend's {context.dtype} {op.name}" if op.name in trained else op.name
        note = f"Your model has no data for {what}; this is the bundled model's answer."
        return dataclasses.replace(estimator, notes=(note, *estimator.notes))

    def plan_for(self, estimator: Estimator, shape: Sequence[float]) -> Estimator:
        """`plan`, unless the shape is one of its exceptions."""
        exceptions = estimator.exceptions(shape)
        return self.estimator(estimator.excepted(exceptions)) if any(exceptions) else estimator

    def estimators(
        self, context: Context, shapes: Array
    ) -> Iterator[tuple[Estimator, npt.NDArray[np.intp]]]:
        """Each plan that the shapes need, with the positions of its own among them."""
        op = context.op
        variants = np.broadcast_to(op.variant(op.named(shapes.T)), len(shapes))
        for variant in np.unique(variants).tolist():
            at = np.flatnonzero(variants == variant)
            estimator = self.estimator(context._replace(variant=int(variant)))
            columns = estimator.exceptions(list(shapes[at].T)) if estimator.has_exceptions else []
            # Most tables have none, and need not pay for the sort below.
            if not any(map(np.any, columns)):
                yield estimator, at
                continue
            exceptions = np.column_stack(np.broadcast_arrays(*columns))
            for pattern in np.unique(exceptions, axis=0):
                yield (
                    self.estimator(estimator.excepted(pattern)),
                    at[(exceptions == pattern).all(axis=1)],
                )
