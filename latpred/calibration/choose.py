"""Pick the few shapes whose measurements say most about all the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

from latpred.collectors import sweeps
from latpred.collectors.benchmarks import with_backend
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.fitting.sample import Positions
from latpred.measurements import schema
from latpred.measurements.features import Array
from latpred.ops.query import Query
from latpred.predicting import batch
from latpred.predicting.calibrations import Key, key_of
from latpred.predicting.features import Describer
from latpred.predicting.gaussian_process import NOISE, Features, covariance
from latpred.predicting.peers import families_of
from latpred.predicting.planner import Planner

_MAX_CLUSTERED = 20_000  # shapes that k-means sees; of more, a seeded sample
_MAX_COMPARED = 2_000  # each choice costs the square of this
# Spikes make a timing say less than the process's own noise, which is that of the usual one.
_PLANNING_NOISE = 1.5 * NOISE


class Candidates(NamedTuple):
    """One op's queries, one in each row."""

    features: Features
    corrections: Positions  # a number for the correction that each would be fitted in

    @classmethod
    def of(cls, planner: Planner, rows: pd.DataFrame) -> Candidates:
        groups = list(batch.plans(planner, schema.check_queries(rows)))
        families = families_of(plan for plan, _, _ in groups)
        numbers: dict[Key, int] = {}
        parts = []
        for plan, at, shapes in groups:
            features, _ = Describer(plan, families).many(shapes, plan.engine.many(shapes))
            number = numbers.setdefault(key_of(plan.context), len(numbers))
            parts.append((*features, np.full(len(at), number)))
        order = np.argsort(np.concatenate([at for _, at, _ in groups]))
        where, traits, numbered = (np.concatenate(p)[order] for p in zip(*parts, strict=True))
        return cls(Features(where, traits), numbered)


def _greedy(prior: Array, count: int) -> list[int]:
    """Each in turn is the one whose timing takes most from the others' summed posterior variance.

    This is Cohn's active learning. The posterior covariance is `prior - factor.T @ factor`, which
    is never formed: a step updates its diagonal and the squared length of its columns.
    """
    factor = np.zeros((count, len(prior)))
    variance, squares = prior.diagonal().copy(), (prior * prior).sum(axis=0)
    chosen: list[int] = []
    for step in range(count):
        gain = (squares - variance**2) / (variance + _PLANNING_NOISE**2)
        gain[chosen] = -np.inf
        chosen.append(best := int(gain.argmax()))
        done = factor[:step]
        row = (prior[best] - done[:, best] @ done) / np.sqrt(variance[best] + _PLANNING_NOISE**2)
        squares += row * (row * (row @ row) - 2 * (prior @ row - done @ row @ done))
        variance -= row**2
        factor[step] = row
    return chosen


def most_informative(candidates: Candidates, count: int, seed: int = 0) -> Positions:
    """The positions of `count` distinct shapes, the best first. A larger count adds to them."""
    _, distinct = np.unique(candidates.features.coordinates, axis=0, return_index=True)
    pool = np.random.default_rng(seed).permutation(distinct)[:_MAX_COMPARED]
    numbers = candidates.corrections[pool]
    prior = covariance(candidates.features.take(pool)) * (numbers[:, None] == numbers)
    return pool[_greedy(prior, min(count, len(pool)))]


def representatives(where: Array, count: int, seed: int = 0) -> Positions:
    """The positions nearest to the centres of `count` k-means clusters."""
    _, distinct = np.unique(where, axis=0, return_index=True)
    if len(distinct) <= count:
        return np.sort(distinct)
    pool = np.random.default_rng(seed).permutation(distinct)[:_MAX_CLUSTERED]
    distances = KMeans(count, n_init=1, random_state=seed).fit_transform(where[pool])
    nearest: list[int] = []
    for centre in distances.T:
        centre[nearest] = np.inf
        nearest.append(int(centre.argmin()))
    return np.sort(pool[nearest])


def shapes_to_measure(
    planner: Planner, spec: GpuSpec, ops: Sequence[str], dtype: str, count: int
) -> list[Query]:
    """For each op, `count` of the full sweep's shapes, on the typical backend. No `ops` is all."""
    candidates: dict[str, dict[Query, None]] = {}
    for query in sweeps.expand(sweeps.load("full"), spec).queries:
        typical = with_backend(query._replace(backend=None))
        if query.dtype == dtype and query.backend == typical.backend:
            candidates.setdefault(query.op, {})[query] = None
    for op in ops:
        if op not in candidates:
            raise QueryError(f"{op} cannot be measured in {dtype}. Import rows of it instead.")
    if not candidates:
        raise QueryError(f"Nothing can be measured in {dtype}. Import rows of it instead.")
    chosen = []
    for op in ops or [op for op in candidates if planner.knows(op)]:
        queries = list(candidates[op])
        rows = pd.DataFrame([query.to_row() for query in queries]).assign(gpu=spec)
        chosen += [queries[at] for at in most_informative(Candidates.of(planner, rows), count)]
    return chosen
