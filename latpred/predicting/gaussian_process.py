"""Gaussian process regression on log(measured / predicted), in numpy alone.

The correction is the posterior mean k(x, X) (K + diag(noise))^-1 y: Rasmussen and Williams,
Gaussian Processes for Machine Learning, equation 2.25. The covariance has three terms,

    k(a, b) = offset^2 + signal^2 * exp(-distance(a, b)) + slope^2 * traits(a) . traits(b),

where the distance is over a shape's coordinates and its traits. The exponential kernel suits errors
that jump where a library changes kernel. The noise of each timing is reweighted as under a Huber
loss, as the aim is the least absolute error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from latpred.core.hardware import Value
from latpred.models.engine import Array

# Standard deviations in log time: of a GPU-wide offset, of local structure, and of a lone timing.
_OFFSET, _SIGNAL, NOISE = 0.3, 0.11, 0.03
_SLOPE = 0.1  # and of the weight of a trait
_COORDINATE_LENGTH_SCALE = 2.0  # that of a trait is 1
_REWEIGHTINGS = 4
# Where errors spread wider than this median deviation, a spike must stand out further too.
_USUAL_DEVIATION = 0.1
_ROUNDING = 1e-9  # added to a squared distance, which rounding could take below zero
_CHUNK_PAIRS = 1 << 15  # of a query and a measurement, so that their distances stay in cache


class Features(NamedTuple):
    """Queries as the process sees them, one in each row. See `latpred.predicting.features`."""

    coordinates: Array
    traits: Array

    def take(self, at: Any) -> Features:
        return Features(self.coordinates[at], self.traits[at])


class Posterior(NamedTuple):
    shift: Value  # the log correction
    spread: Value  # of its error, as a share of that far from every measurement
    distance: Value  # to the nearest measurement, in coordinates


def squared_distances(a: Array, b: Array) -> Array:
    """From each row of `a` to each row of `b`."""
    squared: Array = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    return np.maximum(squared, 0.0)


def nearest_distances(queries: Array, measured: Array) -> Array:
    """From each row of `queries` to the nearest row of `measured`."""
    squared, rows = np.empty(len(queries)), _CHUNK_PAIRS // len(measured)
    for start in range(0, len(queries), rows):
        chunk = slice(start, start + rows)
        squared[chunk] = squared_distances(measured, queries[chunk]).min(axis=0)
    return np.sqrt(squared)


def covariance(features: Features) -> Array:
    """Of each pair's errors, without the noise."""
    both = np.hstack([features.coordinates / _COORDINATE_LENGTH_SCALE, features.traits])
    local = np.exp(-np.sqrt(squared_distances(both, both) + _ROUNDING))
    pairs: Array = _OFFSET**2 + _SIGNAL**2 * local + _SLOPE**2 * features.traits @ features.traits.T
    return pairs


def _robust_weights(features: Features, log_errors: Array) -> Array:
    """(K + diag(noise))^-1 y. A timing that its neighbours contradict counts for less."""
    prior, noise = covariance(features), np.full(len(log_errors), NOISE**2)
    deviation = np.median(np.abs(log_errors - np.median(log_errors)))
    spike = NOISE * max(deviation / _USUAL_DEVIATION, 1.0)
    for _ in range(_REWEIGHTINGS):
        weights = np.linalg.solve(prior + np.diag(noise), log_errors).astype(np.float64)
        noise = NOISE**2 * np.maximum(np.abs(noise * weights) / spike, 1) ** 1.5
    return weights


def _spread(correlation: Value) -> Value:
    """The posterior's standard deviation given the most correlated measurement alone.

    That given all of them would cost the square of their number for each query.
    """
    return (1 - correlation**2 * _SIGNAL**2 / (_SIGNAL**2 + NOISE**2)) ** 0.5


class GaussianProcess:
    """A squared distance is |x|^2 - 2 x.X + |X|^2, which is linear in a query's `terms`.

    Those are its coordinates, its traits, the squared length of each, and 1. So one product with
    them gives all the distances, and the linear part of the mean.
    """

    def __init__(self, features: Features, log_errors: Array) -> None:
        weights = _robust_weights(features, log_errors)
        self._weights = _SIGNAL**2 * weights
        self._count = count = len(weights)

        coordinates, traits = features
        ones, zeros = np.ones(count), np.zeros(count)
        in_coordinates = np.vstack(
            [-2 * coordinates.T, 0 * traits.T, ones, zeros, (coordinates**2).sum(1) + _ROUNDING]
        )
        in_traits = np.vstack(
            [0 * coordinates.T, -2 * traits.T, zeros, ones, (traits**2).sum(1) + _ROUNDING]
        )
        slopes, offset = _SLOPE**2 * weights @ traits, _OFFSET**2 * weights.sum()
        linear = np.concatenate([0 * coordinates[0], slopes, [0.0, 0.0, offset]])
        in_both = in_coordinates / _COORDINATE_LENGTH_SCALE**2 + in_traits
        self._from_terms = np.vstack([in_both.T, in_coordinates.T, linear])

    def one(self, coordinates: Sequence[float], traits: Sequence[float]) -> Posterior:
        """As `many`, in as few numpy calls as can be: each takes about a microsecond."""
        lengths = math.hypot(*coordinates) ** 2, math.hypot(*traits) ** 2
        products = self._from_terms.dot(np.array([*coordinates, *traits, *lengths, 1.0]))
        distances = np.sqrt(products[:-1])
        local, apart = np.exp(-distances[: self._count]), distances[self._count :]
        return Posterior(
            float(local.dot(self._weights)) + products.item(-1),
            _spread(local.item(local.argmax())),
            apart.item(apart.argmin()),
        )

    def many(self, features: Features) -> Posterior:
        lengths = [(part * part).sum(axis=1) for part in features]
        terms = np.vstack([*(part.T for part in features), *lengths, np.ones_like(lengths[0])])
        shift, correlation, squared = np.empty((3, terms.shape[1]))
        rows = _CHUNK_PAIRS // self._count
        for start in range(0, len(shift), rows):
            chunk = slice(start, start + rows)
            products = self._from_terms @ terms[:, chunk]
            local = np.exp(-np.sqrt(products[: self._count]))
            shift[chunk] = self._weights @ local + products[-1]
            correlation[chunk] = local.max(axis=0)
            squared[chunk] = products[self._count : -1].min(axis=0)
        return Posterior(shift, _spread(correlation), np.sqrt(squared))
