"""Score a model on measured rows, beside the baseline."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from latpred.measurements import features
from latpred.ops import FIELDS
from latpred.predicting import query_table
from latpred.predicting.model.model_folder import Model
from latpred.predicting.selector import ModelSelector

_KEPT = ["op", "gpu", "origin", "measured_ms", "gpu_time_ms", "low_ms", "high_ms", "baseline_ms"]


def _bare(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["op", "gpu", "dtype", *(name for name in FIELDS if name in rows)]]


def as_asked(selector: ModelSelector, rows: pd.DataFrame) -> pd.DataFrame:
    """Measurements as queries in their own conditions. An unknown backend counts as typical."""
    backend = rows["backend"].where(rows["backend"].isin(selector.backends()))
    return _bare(rows).assign(backend=backend, **rows[["cache", "weight_copies"]])


def predict_rows(model: Model, rows: pd.DataFrame, *, as_measured: bool) -> pd.DataFrame:
    """Each row's measured, predicted and baseline time.

    `as_measured` asks with the row's own backend and cache state; otherwise it is the default call.
    The user's stored measurements and calibrations take no part.
    """
    selector = ModelSelector(model)
    answers = query_table.predict_table(
        selector, as_asked(selector, rows) if as_measured else _bare(rows)
    )
    return beside_measurements(answers, rows)


def beside_measurements(answers: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    measured = {"measured_ms": rows["gpu_time_ms"], "baseline_ms": features.baseline_ms(rows)}
    return answers.assign(origin=rows["origin"], **measured)[_KEPT]


def errors(scored: pd.DataFrame) -> dict[str, Any]:
    """Percentage errors, the interval's coverage, and its median width in two ways."""
    measured = scored["measured_ms"].to_numpy()
    ours = 100 * np.abs(scored["gpu_time_ms"].to_numpy() / measured - 1)
    inside = (scored["low_ms"] <= measured) & (measured <= scored["high_ms"])
    width = (scored["high_ms"] - scored["low_ms"]) / scored["gpu_time_ms"]
    figures = {
        "mape": ours.mean(),
        "median": np.median(ours),
        "p90": np.quantile(ours, 0.9),
        "coverage": 100 * inside.mean(),
        "width": 100 * width.median(),
        "high_over_low": (scored["high_ms"] / scored["low_ms"]).median(),
        "baseline_mape": 100 * np.abs(scored["baseline_ms"] / measured - 1).mean(),
    }
    return {"rows": len(scored), **{name: round(float(x), 2) for name, x in figures.items()}}


def errors_by(scored: pd.DataFrame, keys: list[str]) -> list[dict[str, Any]]:
    groups = scored.astype(dict.fromkeys(keys, object)).fillna(dict.fromkeys(keys, "-"))
    return [dict(zip(keys, key, strict=True)) | errors(part) for key, part in groups.groupby(keys)]


FIGURE_HEADERS = ("rows", "MAPE", "median", "p90", "coverage", "high/low", "baseline")


def figure_cells(figures: dict[str, Any]) -> list[str]:
    shares = (f"{figures[name]:.1f}%" for name in ("mape", "median", "p90", "coverage"))
    width, baseline = f"{figures['high_over_low']:.2f}", f"{figures['baseline_mape']:.1f}%"
    return [f"{figures['rows']:,}", *shares, width, baseline]
