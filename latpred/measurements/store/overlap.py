"""Counting once what several imports have in common.

Each import keeps all the rows of its files, so that undoing another takes none of them away. A row
that the store had already is marked with `copies`: how often its import has that same measurement,
since a file may hold equal repeats. Every other row has 0. Runs are counted in the same way.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from latpred.measurements.store.keys import Keys

Mask = npt.NDArray[np.bool_]


def _how_often(wanted: Keys, among: Keys) -> Keys:
    among = np.sort(among)
    return np.searchsorted(among, wanted, "right") - np.searchsorted(among, wanted)


def _earlier_copies(identities: Keys) -> Keys:
    """For each one, how many before it are equal to it."""
    order = np.argsort(identities, kind="stable")
    earlier = np.empty(len(identities), np.int64)
    earlier[order] = np.arange(len(order)) - np.searchsorted(identities[order], identities[order])
    return earlier


def fresh(identities: Keys, stored: Keys) -> Mask:
    """Which rows `stored` lacks."""
    return _earlier_copies(identities) >= _how_often(identities, stored)


def marks(identities: Keys, stored: Keys) -> Keys:
    """The `copies` of an import's rows, where `stored` is what the store counts so far."""
    return np.where(fresh(identities, stored), 0, _how_often(identities, identities))


def counted(identities: Keys, copies: Keys) -> Mask:
    """Every unmarked row, and as many marked ones as the import with the most copies lacks."""
    kept: Mask = copies == 0
    marked = np.flatnonzero(~kept)
    if len(marked):
        distinct, which = np.unique(identities[marked], return_inverse=True)
        most = np.zeros(len(distinct), np.int64)
        np.maximum.at(most, which, copies[marked])
        lacking = most - _how_often(distinct, identities[kept])
        kept[marked] = _earlier_copies(identities[marked]) < lacking[which]
    return kept
