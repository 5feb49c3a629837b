"""Size a head's intervals from the errors of the matching kind of hold-out."""

from __future__ import annotations

import numpy as np
import pandas as pd

from latpred.features import Array
from latpred.models.engine import walk
from latpred.models.fit_head import HeadFit, input_matrix
from latpred.models.formula import KNOTS_US
from latpred.models.head import SHARED, Head, Spread, gpu_key
from latpred.models.plan import own_forests
from latpred.models.sample import Sample, subsample, without_host_time
from latpred.models.settings import Settings
from latpred.ops.base import Op
from latpred.splits import held_out_shapes

_TAIL = 0.05
_FEWEST_ROWS = 40
_FEWEST_ROWS_AT_KNOT = 150
_FEWEST_FAMILIES = 3
_HELD_OUT_SHARE = 0.15
_SCORED_ROWS = 6_000
_NARROWEST = 0.01


def _quantiles(errors: Array, weights: Array) -> Array:
    order = np.argsort(errors)
    reached = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return np.interp([_TAIL, 1 - _TAIL], reached, errors[order])


def _spread(parts: list[tuple[Array, Array]]) -> Spread | None:
    """From (log predicted time, log error) pairs, each part weighing the same."""
    if sum(len(errors) for _, errors in parts) < _FEWEST_ROWS:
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


def _errors(head: Head, sample: Sample, level: str, forests: list[str]) -> tuple[Array, Array]:
    _, inputs, error = input_matrix(sample, head.constants[level])
    for key in forests:
        if key in head.texts:
            error = error - walk(head.forest(key), inputs)
    return sample.log_us - error, error


def _unseen_spread(fit: HeadFit) -> Spread | None:
    families = np.unique(fit.sample.family)
    if len(families) < _FEWEST_FAMILIES:
        return None
    parts = []
    for family in families:
        at = fit.rng.permutation(np.flatnonzero(fit.sample.family == family))[:_SCORED_ROWS]
        parts.append(_errors(fit.without_family(family), fit.sample[at], SHARED, [SHARED]))
    return _spread(parts)


def _size_seen_spreads(head: Head, op: Op, rows: pd.DataFrame, settings: Settings) -> None:
    held = held_out_shapes(op, rows, _HELD_OUT_SHARE, settings.seed + 1)
    if not held.any():
        return
    fit = HeadFit(op, head.lane, rows[~held], settings.scaled(0.5, 0.75))
    trial = fit.fit_forests()
    scored = Sample.of(op, subsample(rows[held], _SCORED_ROWS, fit.rng), trial.backends)
    named, unnamed = {}, {}
    for gpu in sorted(trial.gpus.keys() & set(scored.gpu)):
        sample = scored[scored.gpu == gpu]
        forests = own_forests(trial, gpu)
        named[gpu] = unnamed[gpu] = _errors(trial, sample, gpu_key(gpu), forests)
        if trial.hides_backends:
            sample.backend_code[:] = 0
            unnamed[gpu] = _errors(trial, sample, gpu_key(gpu), forests)
    pooled_named, pooled = _spread(list(named.values())), _spread(list(unnamed.values()))
    for gpu, seen in head.gpus.items():
        seen.named_spread = (_spread([named[gpu]]) if gpu in named else None) or pooled_named
        seen.spread = (_spread([unnamed[gpu]]) if gpu in unnamed else None) or pooled
        # One source agrees with itself better than with whatever the user will run.
        if seen.spread and pooled and len(seen.backends) < 2 and len(head.backends) > 1:
            seen.spread = seen.spread.widest(pooled)


def train_head(op: Op, lane: str, rows: pd.DataFrame, settings: Settings) -> Head | None:
    """A fitted head with its intervals, or None if launch overhead dominates every row."""
    rows = without_host_time(rows)
    if rows.empty:
        return None
    fit = HeadFit(op, lane, rows, settings)
    unseen_spread = _unseen_spread(fit) if settings.intervals else None
    head = fit.fit_forests()
    del fit
    head.unseen_spread = unseen_spread
    if settings.intervals and settings.own_levels:
        _size_seen_spreads(head, op, rows, settings)
    head.parsed.clear()
    return head
