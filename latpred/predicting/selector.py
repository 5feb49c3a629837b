"""Choose the estimator that answers a query, and keep it for the next."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from latpred.core import backends
from latpred.core.dtypes import DTYPES
from latpred.core.locks import SETTING_UP
from latpred.errors import LatpredError, ModelError, QueryError, suggest
from latpred.ops.query import Context
from latpred.predicting.estimator import Estimator, make_estimator
from latpred.predicting.model import model_folder
from latpred.predicting.model.forest import Array, Positions
from latpred.predicting.model.kernel_model import KernelModel, kernels_of, tagged
from latpred.predicting.model.model_folder import Model
from latpred.predicting.user_data import UserData

_MOST_ESTIMATORS = 256  # that are kept


def _candidate_names(c: Context) -> Iterator[str]:
    """The kernel models that could answer, the best first.

    1. The model of the backend that the call is dispatched to, and then of the one that was named.
       Today's torch follows the old one.
    2. The typical one of the dtype, and then those of the dtypes that it borrows from.
    3. As a last resort, those of the backends that have models of their own, such as triton.
    4. The same again without the cost model's tag, as models of format version 1 name them.

    At each step the op's own comes first, and then those of the ops that it borrows from.
    """
    groups = [c.op.dtype_group(c.dtype, None)]
    groups += [] if c.op.pools_dtypes else DTYPES[c.dtype].borrows_from
    others = [f"{group}+{backend}" for group in groups for backend in (*backends.APART, "torch")]
    named = "torch" if c.backend == backends.OLD_TORCH else c.backend
    dispatched = [c.op.dispatch(each, c.variant, c.dtype, c.spec) for each in (c.backend, named)]
    for backend in dict.fromkeys([*dispatched, named]):
        tag = c.op.cost_model(backend, c.variant).tag
        own = kernels_of(c.op, c.dtype, backend, c.variant)
        same_backend = [f"{group}+{backend}" for group in groups if backend in backends.SDPA]
        options = [tagged(kernels, tag) for kernels in (own, *same_backend)]
        if backend == named:
            options += [
                tagged(kernels, t) for t in (tag, "") for kernels in (own, *groups, *others)
            ]
        yield from (
            f"{op}.{kernels}" for kernels in options for op in (c.op.name, *c.op.neighbours)
        )


def best_kernel_model(model: Model, context: Context) -> KernelModel | None:
    trained = filter(None, map(model.kernel_model, _candidate_names(context)))
    usable = (each for each in trained if context.op.name in each.formulas)
    best = next(usable, None)
    if best and best.scales_another_vendors(context.spec) and "+" not in best.kernels:
        # The card's own rows of a format as wide say more than another vendor's of this one.
        width_bytes = DTYPES[context.dtype].element_bytes
        quantised = (each for each in DTYPES.values() if each.quantised)
        as_wide = {each.group for each in quantised if each.element_bytes == width_bytes}
        alike = (each for each in usable if each.op == best.op and each.kernels in as_wide)
        return next((each for each in alike if each.has_family_of(context.spec)), best)
    return best


@functools.cache
def bundled_selector() -> ModelSelector:
    return ModelSelector(model_folder.load(model_folder.bundled_folder()))


class ModelSelector:
    """One model, and the estimators made from it so far. Each `Predictor` has one."""

    def __init__(self, model: Model, use_measurements: bool = False) -> None:
        self.model = model
        self.use_measurements = use_measurements
        self._estimators: dict[Context, Estimator] = {}

    def __reduce__(self) -> tuple[object, ...]:
        # Without the estimators, whose machine code means nothing in another process.
        return ModelSelector, (self.model, self.use_measurements)

    def user_data(self) -> UserData:
        return UserData.current() if self.use_measurements else UserData()

    def knows(self, op: str) -> bool:
        """Whether the model has data for the op, or for one that it can borrow from."""
        return any(op in each.formulas for each in self.model.kernel_models.values())

    def backends(self) -> list[str]:
        trained = (name for each in self.model.kernel_models.values() for name in each.backends)
        return list(dict.fromkeys([*backends.KNOWN, *trained]))

    def check_backend(self, backend: object) -> str | None:
        """Its name, if latpred, the model or the user's measurements know it."""
        if backend is None:
            return None
        if (name := backends.backend_name(backend)) in backends.KNOWN:
            return name
        known = self.backends()
        if name not in known and (stored := self.user_data().measurements):
            known += stored.backends
        if name not in known:
            raise QueryError(f"Unknown backend {backend!r}. {suggest(backend, known)}")
        return name

    def select(self, context: Context, shape: Sequence[float]) -> Estimator:
        """The estimator for one shape. The shape decides the variant, such as decode."""
        variant = int(context.op.variant(context.op.named(shape)))
        usual = self.estimator(context._replace(variant=variant))
        return self.special_case(usual, shape) if usual.has_special_cases else usual

    def special_case(self, usual: Estimator, shape: Sequence[float]) -> Estimator:
        """`usual`, unless the shape is one of its special cases."""
        cases = usual.special_cases(shape)
        return self.estimator(usual.special_context(cases)) if any(cases) else usual

    def select_many(self, context: Context, shapes: Array) -> Iterator[tuple[Estimator, Positions]]:
        """Each estimator that the shapes need, with the positions of its own among them."""
        op = context.op
        variants = np.broadcast_to(op.variant(op.named(shapes.T)), len(shapes))
        for variant in np.unique(variants).tolist():
            at = np.flatnonzero(variants == variant)
            usual = self.estimator(context._replace(variant=int(variant)))
            columns = usual.special_cases(list(shapes[at].T)) if usual.has_special_cases else []
            # Most tables have none, and need not pay for the sort below.
            if not any(map(np.any, columns)):
                yield usual, at
                continue
            cases = np.column_stack(np.broadcast_arrays(*columns))
            for pattern in np.unique(cases, axis=0):
                own = at[(cases == pattern).all(axis=1)]
                yield self.estimator(usual.special_context(pattern)), own

    def estimator(self, context: Context) -> Estimator:
        if estimator := self._estimators.get(context):
            return estimator
        with SETTING_UP:
            # Another thread may have made it while this one waited.
            if context not in self._estimators:
                if len(self._estimators) >= _MOST_ESTIMATORS:
                    self._estimators.clear()
                self._estimators[context] = self._make_estimator(context)
            return self._estimators[context]

    def _make_estimator(self, context: Context) -> Estimator:
        if DTYPES[context.dtype].weights_only and context.op.kind not in ("matmul", "moe"):
            raise QueryError(
                f"{context.dtype} is a format for weights, and {context.op.name} runs on 16-bit "
                "activations. Ask in bf16 or fp16; a cache's format is kv_dtype."
            )
        kernel_model = best_kernel_model(self.model, context)
        if kernel_model is None:
            return self._from_bundled_model(context)
        try:
            return make_estimator(kernel_model, context)
        except LatpredError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise ModelError(
                f"The kernel model {kernel_model.name} is damaged ({error}). Train it again."
            ) from error

    def _from_bundled_model(self, context: Context) -> Estimator:
        """For an op that is newer than the model, or that it knows only in other kernels."""
        op = context.op
        trained = {each.op for each in self.model.kernel_models.values()}
        may_use_bundled = op.name not in self.model.ops or trained & {op.name, *op.neighbours}
        kernel_model = may_use_bundled and best_kernel_model(bundled_selector().model, context)
        if not kernel_model:
            raise ModelError(
                f"This model has no data for {op.name}; it knows {', '.join(sorted(trained))}. "
                "Train with rows of that op, or use the bundled model."
            )
        estimator = make_estimator(kernel_model, context)
        what = f"this backend's {context.dtype} {op.name}" if op.name in trained else op.name
        note = f"Your model has no data for {what}; this is the bundled model's answer."
        return dataclasses.replace(estimator, notes=(note, *estimator.notes))
