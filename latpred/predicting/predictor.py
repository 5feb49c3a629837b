"""The public functions, and the steps that one prediction takes."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from latpred.core import paths
from latpred.core.catalog import CPU, is_cpu, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import SETTING_UP
from latpred.errors import ModelError, QueryError
from latpred.measurements.store import lookup
from latpred.ops import OPS, find_op
from latpred.ops.query import Context, Query, as_numbers, check_cache, check_dtype, check_shape
from latpred.predicting import fast, miss_policy
from latpred.predicting.miss_policy import ALWAYS_PREDICT, MissPolicy, OnMiss
from latpred.predicting.model import model_folder
from latpred.predicting.prediction import Prediction
from latpred.predicting.selector import ModelSelector
from latpred.predicting.user_data import UserData

if TYPE_CHECKING:
    import pandas as pd


def predict_plainly(
    selector: ModelSelector,
    op: object,
    gpu: object,
    dtype: object,
    backend: object,
    cache: object,
    shape: dict[str, Any],
    policy: MissPolicy = ALWAYS_PREDICT,
) -> Prediction:
    """One prediction, step by step. `fast.Shortcuts` gives the same answers sooner."""
    # Check the query, and fill in its defaults.
    if op is None or gpu is None:
        raise QueryError("A query needs an op and a gpu, such as op='gemm', gpu='H100'.")
    if (definition := find_op(op)) is None:
        return _predict_learned(selector, op, gpu, dtype, backend, cache, shape, policy)
    spec = None if is_cpu(gpu) else resolve_gpu(gpu)
    dtype = check_dtype(spec, dtype)
    backend, cache = selector.check_backend(backend), check_cache(cache)
    values = check_shape(definition, shape, dtype)
    query = Query(definition.name, spec.id if spec else CPU, dtype, values, backend, cache)

    # A stored measurement of exactly this query is better than any model.
    user_data = selector.user_data()
    if measured := user_data.measured(query, spec):
        return measured

    # There is no model of a cpu, so there every other query is a miss.
    modelled = _ask_the_model(selector, user_data, query, spec) if spec else None
    measure, no_model = partial(_measure, query, spec), partial(miss_policy.cpu_miss, query)
    return policy.apply(query.__str__, modelled, measure, no_model)


def _predict_learned(
    selector: ModelSelector,
    op: object,
    gpu: object,
    dtype: object,
    backend: object,
    cache: object,
    shape: dict[str, Any],
    policy: MissPolicy,
) -> Prediction:
    # Imported here, so that only those who have learned an op pay for it.
    from latpred.predicting.learned import answering, storage

    asked = answering.Asked.of(storage.require(op), gpu, dtype, selector.use_measurements)
    return answering.predict(asked, backend, cache, shape, policy)


def _ask_the_model(
    selector: ModelSelector, user_data: UserData, query: Query, spec: GpuSpec
) -> Prediction:
    op = OPS[query.op]
    shape = as_numbers(op, query.values)
    # Choose the kernel model, with the constants, trees and interval that suit this GPU.
    estimator = selector.select(Context(op, spec, query.dtype, query.backend, query.cache), shape)
    # Evaluate its formula: the analytic time, the trees' factor on that, and the interval. This
    # runs a graph that training traced from `model.formula.answer` and the op's `cost` (for a GEMM,
    # in ops/matmul.py), so edits to those take effect only after retraining.
    answer = estimator.one(shape)
    # Correct that from the user's measurements of like shapes, which changes the notes too.
    if calibration := user_data.calibration(estimator, selector.estimator):
        estimator, answer = calibration.apply(shape, answer)
    return estimator.prediction(shape, answer)


def _measure(query: Query, spec: GpuSpec | None) -> Prediction | str | None:
    why_not = miss_policy.measure({query: spec}).get(query)
    return UserData(lookup.current()).measured(query, spec) or why_not


class Predictor:
    """A trained model. Get one from `latpred.load`; it is safe to share between threads."""

    def __init__(self, model: model_folder.Model, *, use_measurements: bool = True) -> None:
        if not isinstance(model, model_folder.Model):
            raise ModelError("To get a Predictor, call latpred.load(folder).")
        self._selector = ModelSelector(model, use_measurements)
        self._shortcuts = fast.Shortcuts(self._selector, predict_plainly)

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
        if on_miss == "predict" and tolerance is None:
            return self._shortcuts.predict(op, gpu, dtype, backend, cache, shape)
        policy = MissPolicy(on_miss, tolerance)
        return predict_plainly(self._selector, op, gpu, dtype, backend, cache, shape, policy)

    def predict_many(
        self,
        frame: pd.DataFrame,
        *,
        on_miss: OnMiss = "predict",
        tolerance: float | None = None,
        notes: bool = False,
    ) -> pd.DataFrame:
        """As `latpred.predict_many`, which explains the arguments, with this model."""
        from latpred.predicting import query_table  # it imports pandas, which is slow

        policy = MissPolicy(on_miss, tolerance)
        answers = query_table.predict_table(self._selector, frame, policy, notes)
        return query_table.with_column_notes(frame, answers, notes)


def selector_of(predictor: Predictor) -> ModelSelector:
    """A function, not an attribute, so that it stays out of the public class."""
    return predictor._selector


def predict_on_gpu(predictor: Predictor, gpu: GpuSpec) -> Callable[..., Prediction]:
    """`predict` on one GPU, from an op, a dtype, a backend and a shape.

    Use it for one step or plan: it does not see measurements that are stored after it was made.
    """
    return predictor._shortcuts.predict_on_gpu(gpu)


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


_defaults: dict[object, Predictor] = {}  # by the value of LATPRED_MODEL
_MAX_DEFAULTS = 4  # models that stay loaded while LATPRED_MODEL changes


def default_predictor() -> Predictor:
    model = fast.encoded_setting("LATPRED_MODEL")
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
        op: The kind of kernel, such as "gemm" or "attention", or a name given to `learn`.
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
    predictor = default_predictor()
    # This repeats `Predictor.predict`, since passing the keywords on would slow every call.
    if on_miss == "predict" and tolerance is None:
        return predictor._shortcuts.predict(op, gpu, dtype, backend, cache, shape)
    policy = MissPolicy(on_miss, tolerance)
    return predict_plainly(predictor._selector, op, gpu, dtype, backend, cache, shape, policy)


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
