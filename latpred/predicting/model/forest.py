"""Trees read from LightGBM's text format into arrays, so that predicting needs no LightGBM."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]
Positions = npt.NDArray[np.intp]

# A node's right child follows its left one. A leaf leads to itself.
NODE = np.dtype([("threshold", "f8"), ("feature", "i4"), ("left", "i4")])

_CHUNK_ROWS = 2048
_SUM_BITS = 62  # of a signed 64-bit sum, with a bit to spare for rounding


def sections(text: str) -> tuple[str, list[dict[str, str]]]:
    """LightGBM's text as its header, and each tree's lines by their keys."""
    header, *trees = text[: text.index("end of trees")].split("\nTree=")
    pairs = ([line.split("=", 1) for line in tree.splitlines() if "=" in line] for tree in trees)
    return header, [{key: value for key, value in lines} for lines in pairs]  # noqa: C416


@dataclasses.dataclass(frozen=True, eq=False)
class Forest:
    """A sum of trees."""

    nodes: npt.NDArray[np.void]
    values: Array
    roots: npt.NDArray[np.int32]
    depths: npt.NDArray[np.int32]  # of each tree
    width: int  # how many features the trees read

    @classmethod
    def parse(cls, text: str) -> Forest:
        _, trees = sections(text)

        def column(key: str, kind: type = float) -> npt.NDArray[Any]:
            words = " ".join(tree.get(key, "") for tree in trees).strip()
            return np.loadtxt([words], kind, ndmin=1) if words else np.zeros(0, kind)

        leaves = np.array([tree["leaf_value"].count(" ") + 1 for tree in trees], int)
        splits, first_leaf = leaves - 1, np.cumsum(leaves) - leaves
        first_split = np.cumsum(splits) - splits
        tree_of = np.repeat(np.arange(len(trees)), splits)
        # Roots come first; then split number i puts its two children at slots 2i and 2i + 1.
        child = np.stack([column("left_child", int), column("right_child", int)], 1).ravel()
        owner = tree_of.repeat(2)
        is_leaf = np.concatenate([splits == 0, child < 0])
        leaf = np.concatenate([first_leaf, first_leaf[owner] + ~child])[is_leaf]
        split = np.concatenate([first_split, first_split[owner] + child])[~is_leaf]

        nodes = np.zeros(len(is_leaf), NODE)
        nodes["threshold"], nodes["left"] = np.inf, np.arange(len(nodes))
        nodes["threshold"][~is_leaf] = column("threshold")[split]
        nodes["feature"][~is_leaf] = column("split_feature", int)[split]
        nodes["left"][~is_leaf] = len(trees) + 2 * split
        values = np.zeros(len(nodes))
        values[is_leaf] = column("leaf_value")[leaf]
        if nodes["feature"].min(initial=0) < 0:
            raise ValueError("a tree reads a feature that does not exist")

        # The compiled walks rank the thresholds, and would read past the last rank.
        if np.isnan(nodes["threshold"]).any():
            raise ValueError("a tree has a threshold that is not a number")
        if not np.isfinite(values).all():
            raise ValueError("a tree has a leaf that is not a number")
        if np.bincount(split).max(initial=0) > 1:
            raise ValueError("a tree has a cycle, or a split with two parents")

        depths = np.zeros(len(trees), np.int32)
        tree_at = np.concatenate([np.arange(len(trees)), owner])
        level = np.flatnonzero(splits > 0)
        while len(level):
            depths[tree_at[level]] += 1
            if depths.max() > splits.max():
                raise ValueError("a tree has a cycle")
            below = np.zeros(len(nodes), bool)
            below[nodes["left"][level]] = below[nodes["left"][level] + 1] = True
            level = np.flatnonzero(below & ~is_leaf)
        width = int(nodes["feature"].max(initial=-1)) + 1
        return cls(nodes, values, np.arange(len(trees), dtype=np.int32), depths, width)

    @classmethod
    def of_one_leaf(cls, value: float) -> Forest:
        nodes = np.array([(np.inf, 0, 0)], NODE)
        return cls(nodes, np.array([value]), np.zeros(1, np.int32), np.zeros(1, np.int32), width=0)

    @classmethod
    def weighted_sum(cls, parts: Sequence[tuple[Forest, float]]) -> Forest:
        nodes, values = [np.zeros(0, NODE)], [np.zeros(0)]
        roots, depths = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
        offset = 0
        for forest, weight in parts:
            moved = forest.nodes.copy()
            moved["left"] += offset
            nodes.append(moved)
            values.append(forest.values * weight)
            roots.append(forest.roots + np.int32(offset))
            depths.append(forest.depths)
            offset += len(moved)
        width = max((forest.width for forest, _ in parts), default=0)
        join = np.concatenate
        return cls(join(nodes), join(values), join(roots), join(depths), width)

    @property
    def unit(self) -> float:
        """Leaves are added as whole numbers of this, so that their order makes no difference."""
        largest_sum = float(np.abs(self.values).max(initial=0.0)) * len(self.roots)
        return float(2.0 ** (math.frexp(largest_sum)[1] - _SUM_BITS))

    def predict(self, features: Array) -> Array:
        """The sum of the trees for each row. `fast.sum_trees` gives the same sooner."""
        total, unit = np.empty(len(features)), self.unit
        threshold, feature, left = (self.nodes[name] for name in NODE.names or ())
        for start in range(0, len(features), _CHUNK_ROWS):
            chunk = features[start : start + _CHUNK_ROWS]
            at = np.tile(self.roots, (len(chunk), 1))
            for _ in range(self.depths.max(initial=0)):
                at = left[at] + (np.take_along_axis(chunk, feature[at], 1) > threshold[at])
            units = np.rint(self.values[at] / unit).astype(np.int64)
            total[start : start + _CHUNK_ROWS] = units.sum(axis=1) * unit
        return total
