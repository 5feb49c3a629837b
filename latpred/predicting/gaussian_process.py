"""Gaussian process regression on log(measured / predicted), in numpy alone.

The correction is the posterior mean k(x, X) (K + diag(noise))^-1 y: Rasmussen and Williams,
Gaussian Processes for Machine Learning, equation 2.25. The covariance has three terms,

    k(a, b) = offset^2 + signal^2 * exp(-distance(a, b)) + slope^2 * traits(a) . traits(b),

where the distance is over a shape's coordinates and its traits. The exponential kernel suits errors
that jump where a library changes kernel. The noise of each timing is reweighted by its residual, so
that spikes count for less.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from latpred.core.hardware import Value
from latpred.models.engine import Array

# Standard deviations in log time: of a GPU-wide offset, of local structure, and of a lone timing.
_OFFSET, _SIGNAL, NOISE = 0.3, 0.11, 0.04
_SLOPE = 0.1  # and of the weight of a trait
COORDINATE_LENGTH_SCALE = 2.0  # that of a trait is 1
_REWEIGHTINGS = 4  # rounds of iteratively reweighted least squares
# A timing's variance grows as this power of its residual. 1 is Huber's loss, and 2 is Cauchy's.
_SPIKE_EXPONENT = 1.5
ROUNDING = 1e-9  # added to a squared distance, which rounding could take below zero
_CHUNK_PAIRS = 1 << 15  # of a query and a measurement, so that their distances stay in cache


class Features(NamedTuple):
    """Queries as the process sees them, one in each row. See `latpred.predicting.features`."""

    coordinates: Array
    traits: Array

    def take(self, at: Any) -> Features:
        return Features(self.coordinates[at], self.traits[at])


class Sums(NamedTuple):
    """What a query's posterior needs from a pass over the measurements."""

    local: Value  # the weighted sum of its correlations with them
    correlation: Value  # the greatest of those
    squared_distance: Value  # to the nearest, in coordinates


class Posterior(NamedTuple):
    shift: Value  # the log correction
    spread: Value  # of its error, as a share of that far from every measurement
    distance: Value  # to the nearest measurement, in coordinates


def squared_distances(a: Array, b: Array) -> Array:
    """From each row of `a` to each row of `b`: |a|^2 - 2 a.b + |b|^2, as one product."""
    left = np.column_stack([-2 * a, (a * a).sum(axis=1) + ROUNDING, np.ones(len(a))])
    return left @ np.column_stack([b, np.ones(len(b)), (b * b).sum(axis=1)]).T


def nearest_distances(queries: Array, measured: Array) -> Array:
    """From each row of `queries` to the nearest row of `measured`."""
    squared, rows = np.empty(len(queries)), _CHUNK_PAIRS // len(measured)
    for start in range(0, len(queries), rows):
        chunk = slice(start, start + rows)
        squared[chunk] = squared_distances(measured, queries[chunk]).min(axis=0)
    return np.sqrt(squared)


def _correlation(apart: Array, unlike: Array) -> Array:
    """From the squared distances in coordinates and in traits."""
    return np.exp(-np.sqrt(apart * COORDINATE_LENGTH_SCALE**-2 + unlike))


def covariance(features: Features) -> Array:
    """Of each pair's errors, without the noise."""
    local = _correlation(*map(squared_distances, features, features))
    pairs: Array = _OFFSET**2 + _SIGNAL**2 * local + _SLOPE**2 * features.traits @ features.traits.T
    return pairs


def _robust_weights(features: Features, log_errors: Array) -> Array:
    """(K + diag(noise))^-1 y. A timing that its neighbours contradict counts for less."""
    prior, noise = covariance(features), np.full(len(log_errors), NOISE**2)
    for _ in range(_REWEIGHTINGS):
        weights = np.linalg.solve(prior + np.diag(noise), log_errors).astype(np.float64)
        noise = NOISE**2 * np.maximum(np.abs(noise * weights) / NOISE, 1) ** _SPIKE_EXPONENT
    return weights


def posterior(xp: Any, sums: Sums, linear: Value) -> Posterior:
    """`linear` is the part of the mean that the offset and the traits give.

    The spread is that given the most correlated measurement alone. Given all of them, it would cost
    the square of their number for each query.
    """
    explained = sums.correlation * sums.correlation * _SIGNAL**2 / (_SIGNAL**2 + NOISE**2)
    return Posterior(sums.local + linear, xp.sqrt(1 - explained), xp.sqrt(sums.squared_distance))


class GaussianProcess:
    def __init__(self, features: Features, log_errors: Array) -> None:
        weights = _robust_weights(features, log_errors)
        self.features = features
        self.weights = _SIGNAL**2 * weights  # of the correlation with each measurement
        self.slopes = _SLOPE**2 * weights @ features.traits  # of each trait
        self.offset = float(_OFFSET**2 * weights.sum())

    def many(self, features: Features) -> Posterior:
        sums = np.empty((len(Sums._fields), len(features.traits)))
        rows = _CHUNK_PAIRS // len(self.weights)
        for start in range(0, sums.shape[1], rows):
            chunk = slice(start, start + rows)
            apart, unlike = map(squared_distances, self.features, features.take(chunk))
            local = _correlation(apart, unlike)
            sums[:, chunk] = self.weights @ local, local.max(axis=0), apart.min(axis=0)
        return posterior(np, Sums(*sums), self.offset + features.traits @ self.slopes)
