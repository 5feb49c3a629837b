"""Fit one LightGBM forest to log residuals."""

from __future__ import annotations

from collections.abc import Sequence

import lightgbm

from latpred.fitting.training.settings import ForestSettings
from latpred.measurements.features import Array
from latpred.predicting.model.forest import slim

_SMALL_LEARNING_RATE = 0.2


def fit_forest(
    inputs: Array, residual: Array, names: Sequence[str], stage: ForestSettings, seed: int
) -> str:
    """The forest as LightGBM's text. With very few rows it is one leaf, their mean."""
    settings = {
        "objective": "huber",
        "alpha": stage.huber_log_error,
        "boost_from_average": True,
        "learning_rate": stage.learning_rate,
        "num_leaves": stage.leaves,
        "max_depth": stage.depth,
        "min_data_in_leaf": stage.min_leaf_rows,
        "extra_trees": stage.random_thresholds,
        "feature_fraction": 0.7,
        "path_smooth": stage.smoothing_rows,
        "lambda_l2": stage.smoothing_rows,
        "max_bin": 95,
        "min_data_in_bin": 1,
        "bin_construct_sample_cnt": 30_000,
        "use_missing": False,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,  # heads and folds run side by side instead
        "seed": seed,
        "verbosity": -1,
    }
    rows = lightgbm.Dataset(inputs, residual, feature_name=list(names))
    text = lightgbm.train(settings, rows, max(stage.trees, 1)).model_to_string()
    # Small steps need another digit, or their rounding would add up.
    return slim(text, digits=3 if stage.learning_rate > _SMALL_LEARNING_RATE else 4)
