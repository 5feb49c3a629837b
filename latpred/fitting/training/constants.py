"""Fit an op's analytic constants to measurements, robustly and close to a prior."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Protocol

import numpy as np
from scipy.optimize import least_squares

from latpred.core.hardware import UNSTATED_COPIES
from latpred.fitting.training.sample import Sample
from latpred.measurements.features import Array
from latpred.ops.base import Constant

# Errors beyond this many log units count linearly, so that odd kernels do not steer the fit.
_TYPICAL_LOG_ERROR = 0.08
_STEPS = 14
# Where even the shortest kernels take this many floors, the rows say nothing about the floor.
_FAR_ABOVE_FLOOR = 8.0
# Fewer rows cannot say which constant is to blame for a common factor. The trees learn it.
_FEW_ROWS = 200
_COPIES_TO_TRY = (3.0, 1.0, 2.0, 4.0, 6.0, 10.0, 30.0, 900.0)


class Fittable(Protocol):
    """Measured rows with a formula for them: a `Sample`, or the rows of a user's own op."""

    log_us: Array

    @property
    def limits(self) -> Mapping[str, Constant]: ...

    def log_analytic_us(self, constants: Mapping[str, float], /) -> Array: ...

    def gradient(self, constants: Mapping[str, float], /) -> dict[str, Array]: ...


def refine(
    sample: Fittable, prior: dict[str, float], stiffness: float, steps: int = _STEPS
) -> dict[str, float]:
    """The constants that bring the sample's analytic times closest to its measured ones.

    `stiffness` is the mean log error worth accepting to keep a constant within a factor of e.
    """
    log_us, limits = sample.log_us, sample.limits
    hides_floor = np.quantile(log_us, 0.01) > np.log(_FAR_ABOVE_FLOOR * prior["floor_us"])
    free = [name for name in limits if name != "floor_us" or not hides_floor]
    low, high = np.log([[limits[name].low, limits[name].high] for name in free]).T
    start = np.clip(np.log([prior[name] for name in free]), low + 1e-3, high - 1e-3)
    # A few rows must not outvote the prior as easily as thousands do.
    pull = np.sqrt(stiffness * (len(log_us) + 1000)) / [limits[name].sd for name in free]

    def constants(logs: Array) -> dict[str, float]:
        return prior | dict(zip(free, np.exp(logs).tolist(), strict=True))

    def centred(columns: Array) -> Array:
        return columns - columns.mean(axis=0) if len(log_us) < _FEW_ROWS else columns

    @functools.lru_cache(maxsize=1)
    def log_errors(logs: tuple[float, ...]) -> Array:
        return centred(sample.log_analytic_us(constants(np.array(logs))) - log_us)

    def errors(logs: Array) -> Array:
        error = log_errors(tuple(logs))
        softened = error / np.sqrt(np.hypot(error, _TYPICAL_LOG_ERROR))
        return np.concatenate([softened, pull * (logs - start)])

    def jacobian(step: Array) -> Array:
        error = log_errors(tuple(start + step))
        by_name = sample.gradient(constants(start + step))
        size = np.hypot(error, _TYPICAL_LOG_ERROR)
        softening = (1 - 0.5 * (error / size) ** 2) / np.sqrt(size)
        slopes = centred(np.column_stack([by_name[name] for name in free]))
        return np.concatenate([softening[:, None] * slopes, np.diag(pull)])

    # From zero, least_squares starts with a trust radius of one: a factor of e in a constant.
    fit = least_squares(
        lambda step: errors(start + step),
        np.zeros(len(free)),
        jacobian,
        bounds=(low - start, high - start),
        max_nfev=steps,
        ftol=1e-3,
    )
    return {name: float(f"{value:.5g}") for name, value in constants(start + fit.x).items()}


def fit_from_scratch(sample: Sample, stiffness: float) -> dict[str, float]:
    """As `refine`, with the op's own starting values as the prior."""
    start = {name: constant.start for name, constant in sample.limits.items()}
    fitted = refine(sample, start, stiffness)
    if "unstated_copies" not in start or (sample.hw.copies != UNSTATED_COPIES).all():
        return fitted
    # Weights either fit in L2 or do not, so the error has steps that a descent cannot cross.
    options = [{"unstated_copies": copies} for copies in _COPIES_TO_TRY]
    errors = [np.abs(sample.log_analytic_us(fitted | o) - sample.log_us).mean() for o in options]
    best = options[np.argmin(errors)]
    return refine(sample, start | best, stiffness)
