"""A forest in whole numbers, laid out for `walk_one` and `walk_many`.

A threshold is replaced by its rank among the thresholds of its feature, and an input by the number
of those thresholds that it exceeds. Comparing the two ranks gives exactly what comparing the two
numbers would. Leaves hold fixed-point values, whose sum is the same in any order.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from latpred.core.locks import cached_property
from latpred.predicting.model.forest import Forest

INPUT_GROUP = 8  # inputs that are ranked together, so that their memory reads overlap
TREE_GROUP = 32  # trees that `walk_one` takes together
ROUND_SLOTS = 8  # how many splits of each tree it chooses among at a time
MOST_FEATURES = 128  # that `walk_one` has room to rank
MOST_LEAVES = 256  # of one tree, so that a byte numbers them

_LEAST_FEATURE_BITS = 5  # AVX-512 reads this many to look a feature up
_LINE_BYTES = 64  # of a cache line

Integers = npt.NDArray[Any]


def header(layout: tuple[Any, ...]) -> bytes:
    """What compiled code reads a layout through: a word for each field, an array's its address."""
    words = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in layout)
    return b"".join(struct.pack("d" if isinstance(x, float) else "q", x) for x in words)


class ByTree(NamedTuple):
    """For `walk_one`. A node is a word of, from the top, its rank, right, left and feature.

    A child is the slot of a split, or the group's count of slots plus the number of a leaf.
    """

    thresholds: Any  # a row for each feature: its own in order, then infinities
    nodes: Any  # by group, slot and tree
    rounds: Any  # for each group, its slots over ROUND_SLOTS
    values: Any  # by tree and leaf
    features: int
    row_length: int  # of `thresholds`: a power of two
    groups: int
    leaves: int
    feature_bits: int
    child_bits: int
    unit: float  # of `values`


class ByRow(NamedTuple):
    """For `walk_many`. A tree's places are its leaves, and then its splits."""

    thresholds: Any
    counts: Any  # of each feature's ranks
    firsts: Any  # where each feature's ranks start among those of all features
    splits: Any  # by tree and split: its test among those ranks, and its children's places
    sizes: Any  # each tree's count of splits
    values: Any
    features: int
    row_length: int
    trees: int
    leaves: int  # a power of two
    unit: float


class PackedForest:
    """Each array of splits has a row for each tree, in which a split comes before its children."""

    def __init__(self, forest: Forest) -> None:
        self.width, left = forest.width, forest.nodes["left"]
        is_leaf = left == np.arange(len(left))
        # Level by level, every node of every tree; then tree by tree.
        levels = [(forest.roots, np.arange(len(forest.roots)))]
        while len(levels[-1][0]):
            nodes, trees = (each[~is_leaf[levels[-1][0]]] for each in levels[-1])
            levels.append(((left[nodes, None] + (0, 1)).ravel(), trees.repeat(2)))
        nodes, trees = map(np.concatenate, zip(*levels, strict=True))
        order = np.argsort(trees.astype(np.min_scalar_type(len(forest.roots))), kind="stable")
        nodes, trees = nodes[order], trees[order]

        # The last group is filled up with trees that add nothing.
        count = len(forest.roots) + -len(forest.roots) % TREE_GROUP
        splits, split_trees = nodes[~is_leaf[nodes]], trees[~is_leaf[nodes]]
        leaves, leaf_trees = nodes[is_leaf[nodes]], trees[is_leaf[nodes]]
        self.sizes = np.bincount(split_trees, minlength=count)
        self.leaves = 1 << max(int(self.sizes.max(initial=0)).bit_length(), 1)
        places = np.zeros(len(left), np.int32)
        places[splits] = self.leaves + _within(split_trees)
        places[leaves] = _within(leaf_trees)

        def by_tree(figures: Integers) -> Integers:
            table = np.zeros((count, self.leaves - 1), np.int32)
            table[split_trees, places[splits] - self.leaves] = figures
            return table

        features = forest.nodes["feature"][splits]
        ranks, self.thresholds = _ranked(features, forest.nodes["threshold"][splits], forest.width)
        self.features, self.ranks = by_tree(features), by_tree(ranks)
        self.left, self.right = (by_tree(places[left[splits] + side]) for side in (0, 1))
        values = np.zeros((count, self.leaves))
        values[leaf_trees, places[leaves]] = forest.values[leaves]
        self.unit = forest.unit
        self.values = np.rint(values / self.unit).astype(np.int64)

    @cached_property
    def by_row(self) -> ByRow:
        # An input exceeds from none to all of the thresholds. One more rank serves an infinite one.
        counts = (self.thresholds < np.inf).sum(axis=1) + 2
        firsts = np.cumsum(counts) - counts
        tests = np.append(firsts, 0)[self.features] + self.ranks + 1
        return ByRow(
            thresholds=self.thresholds,
            counts=counts.astype(np.int64),
            firsts=firsts.astype(np.int64),
            splits=np.stack([tests, self.left, self.right], axis=2).astype(np.uint32),
            sizes=self.sizes.astype(np.int64),
            values=self.values,
            features=self.width,
            row_length=self.thresholds.shape[1],
            trees=len(self.sizes),
            leaves=self.leaves,
            unit=self.unit,
        )

    @cached_property
    def by_tree(self) -> ByTree | None:
        """None where a node would not fit in 32 bits."""
        slots = self._slots()
        needed = slots.max(axis=1) // ROUND_SLOTS + 1
        order = np.argsort(needed, kind="stable")  # trees of a like size go together
        rounds = needed[order].reshape(-1, TREE_GROUP).max(axis=1)
        positions = np.argsort(order)
        ends = rounds[positions // TREE_GROUP, None] * ROUND_SLOTS

        def children(places: Integers) -> Integers:
            splits = np.take_along_axis(slots, np.maximum(places - self.leaves, 0), axis=1)
            return np.where(places < self.leaves, ends + places, splits)

        features, row_length = self.thresholds.shape
        feature_bits = max((features - 1).bit_length(), _LEAST_FEATURE_BITS)
        child_bits = int((ends[:, 0] + self.sizes).max(initial=ROUND_SLOTS)).bit_length()
        bits = row_length.bit_length() - 1 + 2 * child_bits + feature_bits
        if bits > 32 or features > MOST_FEATURES:
            return None
        words = self.ranks.astype(np.int64) << child_bits | children(self.right)
        words = (words << child_bits | children(self.left)) << feature_bits | self.features

        # An unused slot leads to the first leaf, which is all that a tree with no split has.
        first_leaf = (rounds * ROUND_SLOTS).repeat(rounds * ROUND_SLOTS)
        unused = (first_leaf << child_bits | first_leaf) << feature_bits
        nodes = aligned(len(unused) * TREE_GROUP, np.uint32).reshape(-1, TREE_GROUP)
        nodes[:] = unused[:, None]
        group, lane = np.divmod(positions[:, None], TREE_GROUP)
        first_slots = (np.cumsum(rounds) - rounds) * ROUND_SLOTS
        nodes[first_slots[group] + slots, lane] = words  # what no split has goes to slot 0
        return ByTree(
            thresholds=self.thresholds,
            nodes=nodes,
            rounds=rounds.astype(np.int64),
            values=self.values[order],
            features=features,
            row_length=row_length,
            groups=len(rounds),
            leaves=self.leaves,
            feature_bits=feature_bits,
            child_bits=child_bits,
            unit=self.unit,
        )

    def _slots(self) -> Integers:
        """Each split's slot, in a later round than its parent's.

        The rounds are slot 1, slots 2-3 and slots 4-7, and then ROUND_SLOTS at a time.
        """
        trees = np.arange(len(self.sizes))
        slots = np.zeros(self.left.shape, np.int64)
        earliest = np.ones((len(trees), 2 * self.leaves), np.int64)  # by place
        last = np.zeros(len(trees), np.int64)
        for split in range(self.sizes.max(initial=0)):
            last = np.maximum(last + 1, earliest[:, self.leaves + split])
            slots[:, split] = last * (split < self.sizes)
            next_round = (last // ROUND_SLOTS + 1) * ROUND_SLOTS
            next_round = np.where(last < 2, 2, np.where(last < 4, 4, next_round))
            for side in (self.left, self.right):
                earliest[trees, side[:, split]] = next_round
        return slots


def _within(trees: Integers) -> Integers:
    """Each item's number within its tree, given the trees in order."""
    counts = np.bincount(trees)
    numbers: Integers = np.arange(len(trees)) - (np.cumsum(counts) - counts)[trees]
    return numbers


def aligned(count: int, dtype: type[Any]) -> npt.NDArray[Any]:
    """Zeros that start on a cache line, so that no vector of them lies across two."""
    room = np.zeros(count + _LINE_BYTES, dtype)
    return room[-room.ctypes.data % _LINE_BYTES // room.itemsize :][:count]


def _ranked(features: Integers, thresholds: Any, width: int) -> tuple[Integers, Any]:
    """Each split's rank, and the table of thresholds."""
    ranks, rows = np.empty(len(features), np.int32), []
    for feature in range(width):
        own = np.flatnonzero(features == feature)
        distinct, ranks[own] = np.unique(thresholds[own], return_inverse=True)
        rows.append(distinct)
    longest = max(map(len, rows), default=0)
    table = np.full((width + -width % INPUT_GROUP, 1 << max(longest.bit_length(), 1)), np.inf)
    for feature, row in enumerate(rows):
        table[feature, : len(row)] = row
    return ranks, table
