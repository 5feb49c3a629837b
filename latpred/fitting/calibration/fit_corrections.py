"""Turn one GPU's measurements into corrections, and keep those that help on other rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from latpred.fitting import scoring
from latpred.fitting.calibration import choose_shapes
from latpred.measurements import schema
from latpred.predicting import query_table
from latpred.predicting.calibration.apply import Correction, CorrectionKey, Corrections
from latpred.predicting.calibration.fit import EstimatorOf, Point
from latpred.predicting.selector import ModelSelector

MAX_POINTS = 768  # each process that predicts reads and fits them


class CalibrationResult(NamedTuple):
    key: CorrectionKey
    rows: int
    before_mape: float | None  # None where there are too few shapes to check a correction
    after_mape: float | None
    correction: Correction | None  # None unless it helps or is forced


def points_of(selector: ModelSelector, rows: pd.DataFrame) -> list[Point]:
    """Checked measurements of ops that the model knows, in order, each on its own backend."""
    times_us = rows["gpu_time_ms"].to_numpy() * 1e3
    backends = [name if isinstance(name, str) else None for name in rows["backend"]]
    found = {}
    asked = schema.check_queries(scoring.as_asked(selector, rows))
    for estimator, at, shapes in query_table.by_estimator(selector, asked):
        for row, shape in zip(at.tolist(), shapes.tolist(), strict=True):
            context = estimator.context._replace(backend=backends[row])
            found[row] = Point(context, shape, float(times_us[row]))
    return [found[row] for row in sorted(found)]


def _thinned(points: list[Point], estimator_of: EstimatorOf) -> list[Point]:
    """One median timing of each query, and at most MAX_POINTS of them, spread over all sizes."""
    repeats: dict[object, list[Point]] = {}
    for point in points:
        repeats.setdefault((point.context, *point.shape), []).append(point)
    points = [
        same[0]._replace(time_us=float(np.median([point.time_us for point in same])))
        for same in repeats.values()
    ]
    if len(points) <= MAX_POINTS:
        return points
    estimator, shapes = estimator_of(points[0].context), np.array([point.shape for point in points])
    return [
        points[at]
        for at in choose_shapes.representatives(
            choose_shapes.coordinates(estimator, shapes), MAX_POINTS
        )
    ]


def _outcome(
    key: CorrectionKey, measured: list[Point], estimator_of: EstimatorOf, force: bool
) -> CalibrationResult:
    correction = Correction(_thinned(measured, estimator_of))
    checked = correction.fit(estimator_of)
    kept = correction if checked.helps else Correction(correction.points, True) if force else None
    return CalibrationResult(key, len(measured), checked.before_mape, checked.after_mape, kept)


def fit_points(
    estimator_of: EstimatorOf, points: list[Point], *, force: bool = False
) -> list[CalibrationResult]:
    """An outcome for each op and set of kernels among one GPU's measurements.

    `force` keeps a correction that cross-validation does not show to help.
    """
    by_key = Corrections.of([Correction(points)])
    return [_outcome(key, by_key[key].points, estimator_of, force) for key in sorted(by_key)]


def fit(
    selector: ModelSelector, rows: pd.DataFrame, *, force: bool = False
) -> list[CalibrationResult]:
    return fit_points(selector.estimator, points_of(selector, rows), force=force)


def kept(outcomes: list[CalibrationResult]) -> Corrections:
    return Corrections((each.key, each.correction) for each in outcomes if each.correction)
