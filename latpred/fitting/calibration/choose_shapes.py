"""Pick the few shapes whose measurements say most about all the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from latpred.collectors import sweeps
from latpred.collectors.benchmarks import with_backend
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements import schema
from latpred.measurements.features import Array
from latpred.ops.query import Query
from latpred.predicting import query_table
from latpred.predicting.calibration import correction
from latpred.predicting.calibration.apply import CorrectionKey, key_of
from latpred.predicting.estimator import Estimator
from latpred.predicting.model.forest import Positions
from latpred.predicting.selector import ModelSelector

_MAX_CLUSTERED = 20_000  # shapes that k-means sees; of more, a seeded sample
_MAX_COMPARED = 2_000  # each choice costs the square of this
_LENGTH_SCALE = 4.0  # errors are alike over about this many log units
_INDICATOR_DISTANCE = 6.0  # between shapes that differ in a flag or a choice


def coordinates(estimator: Estimator, shapes: Array) -> Array:
    """Where each shape lies in a space in which near shapes have like errors."""
    op = estimator.context.op
    place = correction.scales_of(np, op, op.named(shapes.T), estimator.parameters.hw)
    indicators = [_INDICATOR_DISTANCE * indicator for indicator in place.indicators]
    where: Array = np.column_stack([*place.scales, *indicators]) / _LENGTH_SCALE
    return where


class CandidateShapes(NamedTuple):
    """One op's queries, one in each row."""

    coordinates: Array
    corrections: Positions  # a number for the correction that each would be fitted in

    @classmethod
    def of(cls, selector: ModelSelector, rows: pd.DataFrame) -> CandidateShapes:
        groups = list(query_table.by_estimator(selector, schema.check_queries(rows)))
        numbers: dict[CorrectionKey, int] = {}
        parts = []
        for estimator, at, shapes in groups:
            number = numbers.setdefault(key_of(estimator.context), len(numbers))
            parts.append((coordinates(estimator, shapes), np.full(len(at), number)))
        order = np.argsort(np.concatenate([at for _, at, _ in groups]))
        return cls(*(np.concatenate(part)[order] for part in zip(*parts, strict=True)))


def most_informative(candidates: CandidateShapes, count: int, seed: int = 0) -> Positions:
    """The positions of `count` distinct shapes, the best first. A larger count adds to them.

    This is kernel herding (Chen, Welling and Smola): each in turn is the one that is most like all
    the shapes and least like those chosen. So any first few are a fair sample, whose mean error is
    that of the rest, and not the odd shapes at the edges.
    """
    _, distinct = np.unique(candidates.coordinates, axis=0, return_index=True)
    pool = np.random.default_rng(seed).permutation(distinct)[:_MAX_COMPARED]
    where, numbers = candidates.coordinates[pool], candidates.corrections[pool]
    alike = np.exp(-cdist(where, where)) * (numbers[:, None] == numbers)
    typical, covered = alike.mean(axis=0), np.zeros(len(pool))
    chosen: list[int] = []
    for step in range(min(count, len(pool))):
        chosen.append(best := int((typical - covered / (step + 1)).argmax()))
        covered += alike[best]
        covered[best] = np.inf
    return pool[chosen]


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
    selector: ModelSelector, spec: GpuSpec, ops: Sequence[str], dtype: str, count: int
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
    for op in ops or [op for op in candidates if selector.knows(op)]:
        queries = list(candidates[op])
        rows = pd.DataFrame([query.to_row() for query in queries]).assign(gpu=spec)
        chosen += [
            queries[at] for at in most_informative(CandidateShapes.of(selector, rows), count)
        ]
    return chosen
