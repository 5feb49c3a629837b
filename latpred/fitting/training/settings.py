"""How much data and how many trees each forest of a kernel model gets."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple


class ForestSettings(NamedTuple):
    rows: int
    trees: int
    leaves: int
    depth: int
    learning_rate: float
    min_leaf_rows: int
    # Past this log error a row pulls no harder: spikes must not carve leaves of their own.
    huber_log_error: float = 0.02
    smoothing_rows: float = 50.0  # a leaf with few rows beside this stays near its parent
    # Thresholds drawn at random make the sum of trees slope between far-apart shapes.
    random_thresholds: bool = False


# Fewer rows than this get the settings `sparse`, whatever their level.
SPARSE_ROWS = 5_000


@dataclasses.dataclass(frozen=True)
class Settings:
    """A level's settings hold for each backend, and for all of them together."""

    seed: int = 0
    shared: ForestSettings = ForestSettings(
        rows=80_000, trees=192, leaves=63, depth=9, learning_rate=0.8, min_leaf_rows=40
    )
    family: ForestSettings = ForestSettings(
        rows=80_000, trees=128, leaves=63, depth=9, learning_rate=0.8, min_leaf_rows=15
    )
    gpu: ForestSettings = ForestSettings(
        rows=50_000, trees=128, leaves=63, depth=10, learning_rate=0.6, min_leaf_rows=10
    )
    # For an unseen GPU, where one library serves them all. More trees learn single cards' quirks.
    library_transfer: ForestSettings = ForestSettings(
        rows=20_000, trees=64, leaves=31, depth=7, learning_rate=0.8, min_leaf_rows=40
    )
    in_model: ForestSettings = ForestSettings(
        rows=20_000, trees=32, leaves=15, depth=5, learning_rate=0.6, min_leaf_rows=100
    )
    sparse: ForestSettings = ForestSettings(
        rows=SPARSE_ROWS,
        trees=128,
        leaves=31,
        depth=8,
        learning_rate=0.15,
        min_leaf_rows=2,
        huber_log_error=0.08,
        smoothing_rows=3.0,
        random_thresholds=True,
    )
    tile_features: bool = True  # off only to measure what they add
    intervals: bool = True  # off only where nothing but the point error is wanted
    own_levels: bool = True  # off only where no query will be of a family that was trained on
    # Where it is known what will be asked: each (GPU, backend), with "" for no backend. The levels
    # that none of them reads are then left out, which changes no answer and saves most of the time.
    asked: tuple[tuple[str, str], ...] = ()

    def forests(self) -> dict[str, ForestSettings]:
        return {
            name: forest
            for name, forest in vars(self).items()
            if isinstance(forest, ForestSettings)
        }

    def scaled(self, rows: float, trees: float) -> Settings:
        forests = {
            name: forest._replace(rows=int(forest.rows * rows), trees=int(forest.trees * trees))
            for name, forest in self.forests().items()
            if name != "sparse"
        }
        return dataclasses.replace(self, **forests)  # type: ignore[arg-type]
