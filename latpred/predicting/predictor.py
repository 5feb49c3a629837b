"""Answer queries from the user's measurements, or failing that from a trained model."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from latpred.core import paths
from latpred.core.catalog import CPU, is_cpu, listed_gpus, resolve_gpu
from latpred.core.environment import fingerprints
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.core.locks import SETTING_UP
from latpred.errors import MissError, ModelError, QueryError
from latpred.measurements.store import lookup
from latpred.ops import resolve_op
from latpred.ops.base import Op
from latpred.ops.query import (
    Context,
    Query,
    ShapeValue,
    as_numbers,
    check_cache,
    check_dtype,
    check_shape,
    query_work,
)
from latpred.predicting import miss_policy
from latpred.predicting.calibration import storage
from latpred.predicting.estimator import Estimator
from latpred.predicting.fast import shape_reader
from latpred.predicting.fast.shortcuts import Route, branching, route_of
from latpred.predicting.freshness import Look, forget, look
from latpred.predicting.miss_policy import MissPolicy, OnMiss
from latpred.predicting.model import model_folder
from latpred.predicting.prediction import Prediction, bound_of
from latpred.predicting.selector import MAX_CACHED_PLANS, ModelSelector

if TYPE_CHECKING:
    import pandas as pd


_NO_ROUTE = (None, None)  # in place of an entry of `_Target.routes`
_HOME_IN_KEY = 5  # a key is a plain tuple, as a named one would slow every call


@dataclasses.dataclass(slots=True)
class _Target:
    """The checked arguments of a query, but for the values in its shape."""

    op: Op
    spec: GpuSpec | None  # None for a cpu
    gpu: str
    dtype: str
    backend: str | None
    cache: str
    read: shape_reader.Reader  # for the fields that were given
    estimators: dict[int, Estimator] = dataclasses.field(default_factory=dict)  # by variant
    # By variant, with the calibrations that each was made under.
    routes: dict[int, tuple[object, Route]] = dataclasses.field(default_factory=dict)

    def query(self, values: tuple[ShapeValue, ...]) -> Query:
        return Query(self.op.name, self.gpu, self.dtype, values, self.backend, self.cache)

    def checked(self, shape: dict[str, Any]) -> shape_reader.Reading:
        """As `read`, for any spelling of the shape, and with an error for a bad one."""
        op = self.op
        values = check_shape(op, shape, self.dtype)
        numbers = as_numbers(op, values)
        return values, numbers, op.variant(op.named(numbers)) if len(op.variants) > 1 else 0


class _Token:
    """Stands for a spec, and is hashed by its own identity."""

    def __init__(self, spec: GpuSpec) -> None:
        self.spec = spec


_token_of = functools.lru_cache(MAX_CACHED_PLANS)(_Token)


class Predictor:
    """A trained model. Get one from `latpred.load`; it is safe to share between threads."""

    def __init__(self, model: model_folder.Model, *, use_measurements: bool = True) -> None:
        if not isinstance(model, model_folder.Model):
            raise ModelError("To get a Predictor, call latpred.load(folder).")
        self._selector = ModelSelector(model, use_measurements=use_measurements)
        self._targets: dict[tuple[Any, ...], _Target] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A target's functions are made at run time, so they cannot be pickled.
        return vars(self) | {"_targets": {}}

    def predict(
        self,
        op: str | None = None,
        *,
        gpu: str | GpuSpec | os.PathLike[str] | None = None,
        dtype: object = None,
        backend: str | None = None,
        cache: str = "cold",
        on_miss: OnMiss = "predict",
        tolerance: float | None = None,
        **shape: Any,
    ) -> Prediction:
        """As `latpred.predict`, which explains the arguments, with this model."""
        home, _ = fingerprints()
        key = (op, gpu, dtype, backend, cache, home, *shape)
        return self._answer(key, shape, on_miss, tolerance)

    def _answer(
        self,
        key: tuple[Any, ...],
        shape: dict[str, Any],
        on_miss: OnMiss,
        tolerance: float | None,
        own: Look | None = None,
    ) -> Prediction:
        """`key` is the op, GPU, dtype, backend, cache, home's fingerprint and fields' names.

        The home counts because in another one a name may mean a stored spec.
        """
        policy = None
        if tolerance is not None or on_miss != "predict":
            policy = MissPolicy(on_miss, tolerance)
        try:
            target = self._targets[key]
        except (KeyError, TypeError):
            target = self._target(key)
        values, numbers, variant = target.read(*shape.values()) or target.checked(shape)
        own = own or look(self._selector, key[_HOME_IN_KEY])
        stored, spec = own.measurements, target.spec
        may_have = stored and stored.may_have(target.op, target.gpu, target.dtype, values)
        if may_have and (found := _measured(stored, target.query(values), spec)):
            return found
        if spec is None:
            return _apply(policy or MissPolicy(), target.query(values), spec, None)
        corrections, route = target.routes.get(variant, _NO_ROUTE)
        if route is None or corrections is not own.corrections:
            route = self._route(target, spec, numbers, variant, own.corrections)
        if policy is None:
            return route(numbers)
        return _apply(policy, target.query(values), spec, route(numbers))

    def predict_many(
        self,
        frame: pd.DataFrame,
        *,
        on_miss: OnMiss = "predict",
        tolerance: float | None = None,
        notes: bool = False,
    ) -> pd.DataFrame:
        """As `latpred.predict_many`, which explains the arguments, with this model."""
        from latpred.predicting import query_table

        answers = query_table.predict_table(
            self._selector, frame, MissPolicy(on_miss, tolerance), notes
        )
        return query_table.with_column_notes(frame, answers, notes)

    def _target(self, key: tuple[Any, ...]) -> _Target:
        op, gpu, dtype, backend, cache, _, *fields = key
        gpu = gpu.spec if isinstance(gpu, _Token) else gpu
        if op is None or gpu is None:
            raise QueryError("A query needs an op and a gpu, such as op='gemm', gpu='H100'.")
        definition = resolve_op(op)
        spec = None if is_cpu(gpu) else resolve_gpu(gpu)
        dtype = check_dtype(spec, dtype)
        target = _Target(
            op=definition,
            spec=spec,
            gpu=spec.id if spec else CPU,
            dtype=dtype,
            backend=self._selector.check_backend(backend),
            cache=check_cache(cache),
            read=shape_reader.reader(definition, tuple(fields), dtype),
        )
        # A file or a stored spec may change; a listed name or a GpuSpec cannot.
        if spec is None or spec is gpu or spec is listed_gpus().get(spec.id):
            if len(self._targets) >= MAX_CACHED_PLANS:
                self._targets.clear()
            self._targets[key] = target
        return target

    def _route(
        self,
        target: _Target,
        spec: GpuSpec,
        shape: Sequence[float],
        variant: int,
        corrections: storage.Corrections | None,
    ) -> Route:
        op = target.op
        if (estimator := target.estimators.get(variant)) is None:
            context = Context(op, spec, target.dtype, target.backend, target.cache, variant)
            estimator = target.estimators[variant] = self._selector.estimator(context)

        def corrected(estimator: Estimator) -> Route:
            choose = storage.chooser(corrections, self._selector.estimator, estimator)
            return branching(choose, route_of) if choose else route_of(estimator)

        if estimator.has_exceptions:
            choose = functools.partial(self._selector.plan_for, estimator)
            route, estimator = branching(choose, corrected), choose(shape)
        else:
            route = corrected(estimator)
        # Not kept while a compiled route is soon to come.
        if estimator.engine.is_warm:
            target.routes[variant] = corrections, route
        return route


def selector_of(predictor: Predictor) -> ModelSelector:
    """A function, not an attribute, so that it stays out of the public class."""
    return predictor._selector


def asker(predictor: Predictor, gpu: GpuSpec) -> Callable[..., Prediction]:
    """`predict` on one GPU, from an op, a dtype, a backend and a shape.

    It serves one piece of work, and answers from the home as it is now.
    """
    home, _ = fingerprints()
    own = look(predictor._selector, home)
    # Hashing a spec reads all of its figures, so the calls name it by a token.
    token = _token_of(gpu)

    def ask(op: str, dtype: str, backend: str | None, shape: dict[str, Any]) -> Prediction:
        key = (op, token, dtype, backend, "cold", home, *shape)
        return predictor._answer(key, shape, "predict", None, own)

    return ask


def _measured(
    stored: lookup.Stored | None, query: Query, spec: GpuSpec | None
) -> Prediction | None:
    found = lookup.find(stored, query, spec)
    if found is None:
        return None
    flops, moved = query_work(query)
    hw = hardware(spec, query.dtype, COLD_COPIES) if spec else None
    return Prediction(
        gpu_time_ms=found.time_ms,
        low_ms=found.low_ms,
        high_ms=found.high_ms,
        op=query.op,
        gpu=query.gpu,
        dtype=query.dtype,
        source="measured",
        support="seen",
        in_range=True,
        notes=list(found.notes),
        flops=flops,
        bytes=moved,
        intensity=flops / moved,
        bound=bound_of(flops / moved, hw.dram_bytes_per_us, hw.flops_per_us) if hw else None,
        tile=None,
    )


def _apply(
    policy: MissPolicy, query: Query, spec: GpuSpec | None, modelled: Prediction | None
) -> Prediction:
    """The answer to a query with no stored measurement. A cpu has no `modelled` one."""
    if modelled:
        reasons = [reason for reason, holds in policy.reasons(modelled.to_dict()).items() if holds]
        if reasons and policy.on_miss == "raise":
            raise MissError(
                f"{query} ({modelled.low_ms:.4g} to {modelled.high_ms:.4g} ms) is a miss: "
                f"{' and '.join(reasons)}. {miss_policy.ADVICE}"
            )
        if not reasons:
            return modelled
    why_not = None
    if policy.on_miss == "measure":
        why_not = miss_policy.measure({query: spec}).get(query)
        forget()
        if found := _measured(lookup.current(), query, spec):
            return found
    if modelled is None:
        raise miss_policy.cpu_miss(query, why_not)
    modelled.notes += [why_not] if why_not else []
    return modelled


def load(
    folder: str | os.PathLike[str] | None = None, *, use_measurements: bool = True
) -> Predictor:
    """A predictor for a trained model.

    Args:
        folder: What `latpred train` wrote. By default LATPRED_MODEL's, or else the bundled model.
        use_measurements: False ignores your stored measurements and calibrations.
    """
    if not isinstance(folder, str | os.PathLike | None):
        raise ModelError(f"Expected the path of a model's folder, not {type(folder).__name__}.")
    chosen = folder or os.environ.get("LATPRED_MODEL")
    path = paths.expanded(chosen) if chosen else model_folder.bundled_folder()
    return Predictor(model_folder.load(path), use_measurements=use_measurements)


_defaults: dict[object, Predictor] = {}  # by the fingerprint of LATPRED_MODEL
_MAX_DEFAULTS = 4  # models that stay loaded while LATPRED_MODEL changes


def default_predictor() -> Predictor:
    _, model = fingerprints()
    if (predictor := _defaults.get(model)) is None:
        with SETTING_UP:
            if len(_defaults) >= _MAX_DEFAULTS:
                _defaults.clear()
            predictor = _defaults[model] = _defaults.get(model) or load()
    return predictor


def predict(
    op: str | None = None,
    *,
    gpu: str | GpuSpec | os.PathLike[str] | None = None,
    dtype: object = None,
    backend: str | None = None,
    cache: str = "cold",
    on_miss: OnMiss = "predict",
    tolerance: float | None = None,
    **shape: Any,
) -> Prediction:
    """The device time of one op, in ms, with a 90% interval.

    Args:
        op: The kind of kernel, such as "gemm" or "attention".
        gpu: A name such as "H100", a `GpuSpec`, or the path of a spec's TOML or JSON file.
        dtype: A name such as "fp8", or a torch or numpy dtype. By default bf16, or on a card
            without it fp16, or else fp32.
        backend: The library whose kernel runs, such as "torch" or "vllm". By default, the typical
            tuned kernel of today.
        cache: "cold" if weights and the KV cache come from DRAM, as inside a model, or "warm" if
            they are in L2 as far as they fit, as in a benchmark's loop.
        on_miss: Whether to "predict", "measure" or "raise" on a miss: a query with no stored
            measurement that is out of range, `unseen`, or less certain than `tolerance`.
        tolerance: How far either end of the interval may lie from the time, as a fraction of it.
        **shape: The op's fields, such as M, N and K.

    >>> predict(op="gemm", M=1, N=28672, K=8192, gpu="A100").gpu
    'A100-SXM4-40GB'
    """
    home, model = fingerprints()
    predictor = _defaults.get(model) or default_predictor()
    key = (op, gpu, dtype, backend, cache, home, *shape)
    return predictor._answer(key, shape, on_miss, tolerance)


def predict_many(
    frame: pd.DataFrame,
    *,
    on_miss: OnMiss = "predict",
    tolerance: float | None = None,
    notes: bool = False,
) -> pd.DataFrame:
    """`frame`, with the same rows in the same order, and the answers in added columns.

    They are `gpu_time_ms`, `low_ms`, `high_ms`, `source`, `support` and `in_range`. A `gpu_time_ms`
    that came in is kept as `measured_ms`.

    Args:
        frame: A query in each row, with columns named as the arguments of `predict`.
        on_miss: As in `predict`. With "raise", one miss fails the whole table.
        tolerance: As in `predict`.
        notes: Whether to add a column of each answer's notes, which is slower.
    """
    return default_predictor().predict_many(
        frame, on_miss=on_miss, tolerance=tolerance, notes=notes
    )


def featurize(frame: pd.DataFrame) -> pd.DataFrame:
    """`frame` with each row's FLOPs, bytes, intensity, bound, tile, waves and analytic time.

    Args:
        frame: A table of queries, as `predict_many` takes.
    """
    from latpred.predicting import query_table

    return query_table.feature_table(selector_of(default_predictor()), frame)
