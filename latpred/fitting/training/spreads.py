"""Log errors on held-out rows, and the interval that spans nine in ten of them."""

from __future__ import annotations

import math

import numpy as np

from latpred.fitting.training.levels import input_matrix
from latpred.fitting.training.sample import Sample
from latpred.measurements.features import Array
from latpred.predicting.fast import sum_trees
from latpred.predicting.model.formula import KNOTS_US
from latpred.predicting.model.kernel_model import KernelModel, Spread

_TAIL = 0.05  # of the errors, beyond each end of the interval
FEWEST_ROWS = 40  # to size an interval from
SCORED_ROWS = 6_000  # for each GPU and backend
_FEWEST_ROWS_AT_KNOT = 150  # for a knot to have a width of its own
_NARROWEST = 0.01  # each way, in log time
# Two or three families can agree by chance, or all err to one side.
SPREAD_OF_FEW_FAMILIES = Spread.of_factor(1.5)
# Over PCIe, the host's topology decides more than the card, and each card has rows of one host.
OTHER_HOST = Spread([-math.log(1.4)] * len(KNOTS_US), [math.log(2.5)] * len(KNOTS_US))

# Log predicted times, and their log errors.
LogErrors = tuple[Array, Array]


def _quantiles(errors: Array, weights: Array) -> Array:
    order = np.argsort(errors)
    reached = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return np.interp([_TAIL, 1 - _TAIL], reached, errors[order])


def spread_of(parts: list[LogErrors], fewest_rows: int = FEWEST_ROWS) -> Spread | None:
    """The errors' tails by time, each part weighing the same."""
    if sum(len(errors) for _, errors in parts) < fewest_rows:
        return None
    log_us, errors = (np.concatenate(column) for column in zip(*parts, strict=True))
    weights = np.concatenate([np.ones(len(part)) / max(len(part), 1) for _, part in parts])
    bounds = []
    for knot in np.eye(len(KNOTS_US)):
        near = np.interp(log_us, np.log(KNOTS_US), knot)
        enough = near.sum() >= _FEWEST_ROWS_AT_KNOT
        bounds.append(_quantiles(errors, weights * near if enough else weights))
    low, high = np.round(bounds, 4).T
    return Spread(np.minimum(low, -_NARROWEST).tolist(), np.maximum(high, _NARROWEST).tolist())


def corrections(
    model: KernelModel, sample: Sample, constants: dict[str, float], forests: list[str]
) -> tuple[Array, Array, Array]:
    """The log of the analytic time, the trees' correction to it, and the true one."""
    _, inputs, residual = input_matrix(sample, constants)
    learned = sum(sum_trees(model.forest(key), inputs) for key in forests if key in model.texts)
    return sample.log_us - residual, learned + np.zeros(len(sample)), residual


def log_errors(analytic: Array, learned: Array, residual: Array, weight: float = 1.0) -> LogErrors:
    return analytic + weight * learned, residual - weight * learned
