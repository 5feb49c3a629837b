"""Turn one GPU's measurements into corrections, and keep those that help on other rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from latpred.fitting import scoring
from latpred.fitting.calibration import choose
from latpred.measurements import schema
from latpred.predicting import batch
from latpred.predicting.calibrations import Correction, Corrections, Key
from latpred.predicting.correction_fit import PlanOf, Point
from latpred.predicting.planner import Planner

MAX_POINTS = 768  # each process that predicts reads and fits them


class Outcome(NamedTuple):
    key: Key
    rows: int
    before_mape: float | None  # None where there are too few shapes to check a correction
    after_mape: float | None
    correction: Correction | None  # None unless it helps or is forced


def points_of(planner: Planner, rows: pd.DataFrame) -> list[Point]:
    """Checked measurements of ops that the model knows, in order, each on its own backend."""
    times_us = rows["gpu_time_ms"].to_numpy() * 1e3
    backends = [name if isinstance(name, str) else None for name in rows["backend"]]
    found = {}
    asked = schema.check_queries(scoring.as_asked(planner, rows))
    for plan, at, shapes in batch.plans(planner, asked):
        for row, shape in zip(at.tolist(), shapes.tolist(), strict=True):
            context = plan.context._replace(backend=backends[row])
            found[row] = Point(context, shape, float(times_us[row]))
    return [found[row] for row in sorted(found)]


def _thinned(points: list[Point], plan_of: PlanOf) -> list[Point]:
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
    plan, shapes = plan_of(points[0].context), np.array([point.shape for point in points])
    return [
        points[at] for at in choose.representatives(choose.coordinates(plan, shapes), MAX_POINTS)
    ]


def _outcome(key: Key, measured: list[Point], plan_of: PlanOf, force: bool) -> Outcome:
    correction = Correction(_thinned(measured, plan_of))
    checked = correction.fit(plan_of)
    kept = correction if checked.helps else Correction(correction.points, True) if force else None
    return Outcome(key, len(measured), checked.before_mape, checked.after_mape, kept)


def fit_points(plan_of: PlanOf, points: list[Point], *, force: bool = False) -> list[Outcome]:
    """An outcome for each op and set of kernels among one GPU's measurements.

    `force` keeps a correction that cross-validation does not show to help.
    """
    by_key = Corrections.of([Correction(points)])
    return [_outcome(key, by_key[key].points, plan_of, force) for key in sorted(by_key)]


def fit(planner: Planner, rows: pd.DataFrame, *, force: bool = False) -> list[Outcome]:
    return fit_points(planner.plan, points_of(planner, rows), force=force)


def kept(outcomes: list[Outcome]) -> Corrections:
    return Corrections((each.key, each.correction) for each in outcomes if each.correction)
