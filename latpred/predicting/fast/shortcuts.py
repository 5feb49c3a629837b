"""Single calls that repeat an earlier one in all but the sizes.

The first such call takes the plain path. It leaves a shortcut: a function of the shape alone, for
which the op, GPU, dtype and backend are already checked and the estimator is already chosen.
Shortcuts are dropped when LATPRED_HOME, or what is stored there, changes.
"""

from __future__ import annotations

import dataclasses
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from latpred.core.catalog import listed_gpus, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS, resolve_op
from latpred.ops.query import Context, Query, check_cache, check_dtype
from latpred.predicting import notes
from latpred.predicting.fast import shape_reader
from latpred.predicting.fast.environment import encoded_setting
from latpred.predicting.model.formula import Answer
from latpred.predicting.prediction import Prediction, bound_of

if TYPE_CHECKING:
    from latpred.predicting.estimator import Estimator
    from latpred.predicting.selector import ModelSelector
    from latpred.predicting.user_data import UserData

# Checking for new measurements and calibrations takes two system calls, as long as the rest of a
# prediction. So a tight loop checks only this often, which is less time than latpred itself takes
# between changing a home and its next prediction. Any other call checks.
_CHECK_EVERY_S = 500e-6
# A loop is tight once this many checks in a row have each come within that time of being due.
_CHECKS_IN_A_TIGHT_LOOP = 16
_MOST_KEPT = 256  # GPUs, and shortcuts for each

Key = tuple[Any, ...]  # the op, dtype, backend, cache and the fields' names, as they were given
Shortcut = Callable[[dict[str, Any]], Prediction]  # from a shape as the caller wrote it
FromNumbers = Callable[..., Prediction]  # from a checked shape, as formulas take it


@dataclasses.dataclass(eq=False)
class _HomeState:
    """One LATPRED_HOME with what it held, and the shortcuts that were made for that."""

    home: object
    user_data: UserData
    # By the GPU as the caller named it.
    by_gpu: dict[object, dict[Key, Shortcut]]
    next_check_s: float = 0.0
    checks_in_a_row: int = 0

    def shortcuts_for(self, gpu: object) -> dict[Key, Shortcut]:
        if len(self.by_gpu) >= _MOST_KEPT:
            self.by_gpu.clear()
        return self.by_gpu.setdefault(gpu, {})


_states: weakref.WeakSet[_HomeState] = weakref.WeakSet()


def _check_at_next_call() -> None:
    for state in _states:
        state.next_check_s = 0.0


if hasattr(os, "register_at_fork"):
    # Stored measurements hold a connection to SQLite, which a child must not use.
    os.register_at_fork(after_in_child=_check_at_next_call)


class Shortcuts:
    """Gives what `predict_plainly(selector, op, gpu, dtype, backend, cache, shape)` would."""

    def __init__(self, selector: ModelSelector, predict_plainly: Callable[..., Prediction]) -> None:
        self._selector, self._predict_plainly = selector, predict_plainly
        self._state: _HomeState | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # A shortcut is a closure, which cannot be pickled.
        return Shortcuts, (self._selector, self._predict_plainly)

    def predict(
        self, op: Any, gpu: Any, dtype: Any, backend: Any, cache: Any, shape: dict[str, Any]
    ) -> Prediction:
        state, key = self._current_state(), (op, dtype, backend, cache, *shape)
        try:
            shortcut = state.by_gpu[gpu][key]
        except (KeyError, TypeError):  # the plain path explains an argument that has no hash
            pass
        else:
            return shortcut(shape)

        first = self._predict_plainly(self._selector, op, gpu, dtype, backend, cache, shape)
        # A spec's file or a stored spec may change; a GpuSpec or a listed GPU cannot. A learned op
        # may be learned again or removed.
        spec = gpu if isinstance(gpu, GpuSpec) else listed_gpus().get(first.gpu)
        if spec and resolve_gpu(gpu) is spec and first.op in OPS:
            self._add(state, state.shortcuts_for(gpu), spec, key)
        return first

    def predict_on_gpu(self, gpu: GpuSpec) -> Callable[..., Prediction]:
        """`predict` for one step or plan, whose answers all come from the home as it is now."""
        state = self._current_state()
        shortcuts = state.shortcuts_for(gpu)

        def ask(op: str, dtype: str, backend: str | None, shape: dict[str, Any]) -> Prediction:
            key = (op, dtype, backend, "cold", *shape)
            return (shortcuts.get(key) or self._add(state, shortcuts, gpu, key))(shape)

        return ask

    def _add(
        self, state: _HomeState, shortcuts: dict[Key, Shortcut], spec: GpuSpec, key: Key
    ) -> Shortcut:
        op, dtype, backend, cache, *fields = key
        backend, cache = self._selector.check_backend(backend), check_cache(cache)
        context = Context(resolve_op(op), spec, check_dtype(spec, dtype), backend, cache)
        if len(shortcuts) >= _MOST_KEPT:
            shortcuts.clear()
        shortcut = shortcuts[key] = _shortcut(
            self._selector, state.user_data, context, tuple(fields)
        )
        return shortcut

    def _current_state(self) -> _HomeState:
        state, home, now_s = self._state, encoded_setting("LATPRED_HOME"), perf_counter()
        if state and now_s < state.next_check_s and home == state.home:
            return state
        user_data = self._selector.user_data()
        # Another home has other stored specs, so a GPU's name may mean another card there.
        if not (
            state and home == state.home and all(map(operator.is_, user_data, state.user_data))
        ):
            state = self._state = _HomeState(home, user_data, {})
            _states.add(state)
        is_prompt = now_s - state.next_check_s < _CHECK_EVERY_S
        state.checks_in_a_row = state.checks_in_a_row + 1 if is_prompt else 0
        is_tight = state.checks_in_a_row >= _CHECKS_IN_A_TIGHT_LOOP
        state.next_check_s = now_s + _CHECK_EVERY_S if is_tight else now_s
        return state


class _MadeOnDemand(dict[Any, FromNumbers]):
    """A dict that makes a missing value from its key."""

    def __init__(self, make: Callable[[Any], FromNumbers]) -> None:
        self._make = make

    def __missing__(self, key: Any) -> FromNumbers:
        return self.setdefault(key, self._make(key))


def _shortcut(
    selector: ModelSelector, user_data: UserData, context: Context, fields: tuple[str, ...]
) -> Shortcut:
    op, spec, dtype, stored = context.op, context.spec, context.dtype, user_data.measurements
    read = shape_reader.reader(op, fields, dtype)

    def calibrated(estimator: Estimator) -> FromNumbers:
        calibration = user_data.calibration(estimator, selector.estimator)
        if calibration is None:
            return _predicting(estimator)
        by_estimator = _MadeOnDemand(_predicting)

        def predict(numbers: Sequence[float]) -> Prediction:
            chosen, answer = calibration.apply(numbers, estimator.one(numbers))
            return by_estimator[chosen](numbers, answer)

        return predict

    def of_variant(variant: int) -> FromNumbers:
        usual = selector.estimator(context._replace(variant=int(variant)))
        if not usual.has_special_cases:
            return calibrated(usual)
        by_estimator = _MadeOnDemand(calibrated)
        return lambda numbers: by_estimator[selector.special_case(usual, numbers)](numbers)

    by_variant = _MadeOnDemand(of_variant)

    def shortcut(shape: dict[str, Any]) -> Prediction:
        values, numbers, variant = read(*shape.values()) or shape_reader.checked(op, shape, dtype)
        if stored and stored.may_have(op, spec.id, dtype, values):
            query = Query(op.name, spec.id, dtype, values, context.backend, context.cache)
            if measured := user_data.measured(query, spec):
                return measured
        return by_variant[variant](numbers)

    return shortcut


def _predicting(estimator: Estimator) -> FromNumbers:
    """A function that evaluates a shape, unless it is given the answer, and makes a Prediction."""
    context, evaluator, hw = estimator.context, estimator.evaluator, estimator.parameters.hw
    op, gpu, dtype = context.op.name, context.spec.id, context.dtype
    support, usual_notes = estimator.support, estimator.notes
    bytes_per_us, flops_per_us = hw.dram_bytes_per_us, hw.flops_per_us
    floor_us = context.op.fit_hints.usual_floor_us
    most_bytes = notes.most_bytes_without_a_note(estimator)

    def predict(numbers: Sequence[float], answer: Sequence[float] = ()) -> Prediction:
        answer = answer or evaluator.one(*numbers)
        # The fields of an `Answer`, since building one would add 4% to the whole call.
        time_us, low_us, high_us, beyond, unaligned, flops, moved, _, tile_m, tile_n, _, slow = (
            answer
        )
        in_range = not (beyond or unaligned)
        if in_range and not slow and moved <= most_bytes:
            all_notes = [*usual_notes]
        else:
            all_notes = estimator.notes_of(list(map(float, numbers)), Answer(*answer))
        # Keywords would add a tenth to the time of the whole call.
        prediction = Prediction(
            time_us / 1e3,
            low_us / 1e3,
            high_us / 1e3,
            op,
            gpu,
            dtype,
            "model",
            support,
            in_range,
            all_notes,
            flops,
            moved,
            flops / moved,
            bound_of(time_us, flops / flops_per_us, moved / bytes_per_us, floor_us),
            (int(tile_m), int(tile_n)),
        )
        prediction._basis = estimator, numbers  # type: ignore[misc]
        return prediction

    return predict
