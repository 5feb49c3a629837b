"""Counting a row once when several imports have it.

Each import keeps all the rows of its files, so that undoing one takes nothing from another. A file
may also hold equal repeats, all of which count. So rows cannot simply be deduplicated. In the
column `copies`, a row that was new to the store has 0, and one that the store had already has the
number of times that its own import holds that measurement. Runs are counted in the same way.

The functions take identities: numbers that are equal for rows of the same measurement.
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


def is_new(identities: Keys, stored: Keys) -> Mask:
    """Which rows `stored` lacks. Of three equal rows, one is new if it has two."""
    return _earlier_copies(identities) >= _how_often(identities, stored)


def copies_column(identities: Keys, stored: Keys) -> Keys:
    """The `copies` of an import's rows, where `stored` is what the store counts so far."""
    return np.where(is_new(identities, stored), 0, _how_often(identities, identities))


def count_once(identities: Keys, copies: Keys) -> Mask:
    """The rows to use, so that a measurement is there as often as in the import with the most."""
    kept: Mask = copies == 0
    marked = np.flatnonzero(~kept)
    if len(marked):
        distinct, which = np.unique(identities[marked], return_inverse=True)
        most = np.zeros(len(distinct), np.int64)
        np.maximum.at(most, which, copies[marked])
        lacking = most - _how_often(distinct, identities[kept])
        kept[marked] = _earlier_copies(identities[marked]) < lacking[which]
    return kept
