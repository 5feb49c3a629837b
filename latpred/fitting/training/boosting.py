"""Fit one LightGBM forest to log residuals, and cut its text down to what prediction needs."""

from __future__ import annotations

from collections.abc import Sequence

import lightgbm

from latpred.fitting.training.settings import ForestSettings
from latpred.measurements.features import Array
from latpred.predicting.model.forest import sections

_SMALL_LEARNING_RATE = 0.2


def _slim_tree(tree: dict[str, str], digits: int) -> dict[str, str]:
    """Numbered breadth first and rounded, trees compress to two thirds of the size."""
    features, thresholds, values = (
        tree[key].split() for key in ("split_feature", "threshold", "leaf_value")
    )
    left, right = ([int(x) for x in tree[key].split()] for key in ("left_child", "right_child"))
    # A split is its index, and a leaf the complement of its own.
    queue = [0 if left else ~0]
    for node in queue:
        queue += [left[node], right[node]] if node >= 0 else []
    splits, leaves = [n for n in queue if n >= 0], [n for n in queue if n < 0]
    new = {old: at for at, old in enumerate(splits)} | {old: ~at for at, old in enumerate(leaves)}
    bounds = [float(thresholds[n]) for n in splits]
    columns: dict[str, list[object]] = {
        "split_feature": [features[n] for n in splits],
        # Large thresholds lie between whole sizes, such as 4096 and 4097.
        "threshold": [f"{x:.4g}" if x < 1000 else f"{x:.6g}" for x in bounds],
        "left_child": [new[left[n]] for n in splits],
        "right_child": [new[right[n]] for n in splits],
        "leaf_value": [f"{round(float(values[~n]), digits) + 0:g}" for n in leaves],
    }
    same = {key: tree[key] for key in ("num_leaves", "num_cat", "decision_type")}
    return same | {key: " ".join(map(str, column)) for key, column in columns.items()}


def slim(text: str, digits: int = 3) -> str:
    """The same model without its training statistics and spare digits. LightGBM still reads it."""
    header, trees = sections(text)
    lines = [line for line in header.splitlines() if line and not line.startswith("tree_sizes")]
    for number, tree in enumerate(_slim_tree(tree, digits) for tree in trees):
        lines += ["", f"Tree={number}", *(f"{key}={value}" for key, value in tree.items())]
    return "\n".join([*lines, "", "", "end of trees", ""])


def fit_forest(
    inputs: Array, residual: Array, names: Sequence[str], forest: ForestSettings, seed: int
) -> str:
    """The forest as LightGBM's text. With very few rows it is one leaf, their mean."""
    settings = {
        "objective": "huber",
        "alpha": forest.huber_log_error,
        "boost_from_average": True,
        "learning_rate": forest.learning_rate,
        "num_leaves": forest.leaves,
        "max_depth": forest.depth,
        "min_data_in_leaf": forest.min_leaf_rows,
        "extra_trees": forest.random_thresholds,
        "feature_fraction": 0.7,
        "path_smooth": forest.smoothing_rows,
        "lambda_l2": forest.smoothing_rows,
        "max_bin": 95,
        "min_data_in_bin": 1,
        "bin_construct_sample_cnt": 30_000,
        "use_missing": False,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,  # kernel models and folds run side by side instead
        "seed": seed,
        "verbosity": -1,
    }
    rows = lightgbm.Dataset(inputs, residual, feature_name=list(names))
    text = lightgbm.train(settings, rows, max(forest.trees, 1)).model_to_string()
    # Small steps need another digit, or their rounding would add up.
    return slim(text, digits=3 if forest.learning_rate > _SMALL_LEARNING_RATE else 4)
