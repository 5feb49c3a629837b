"""The process and the choice of shapes against textbook formulas, and one call against a table."""

import numpy as np
import pytest

import latpred
from latpred.calibration import choose, fit
from latpred.measurements import schema
from latpred.models import jit
from latpred.predicting import batch, calibrations
from latpred.predicting.gaussian_process import Features, GaussianProcess
from latpred.predicting.predictor import planner_of
from random_queries import random_queries


def random_features(count, seed):
    rng = np.random.default_rng(seed)
    return Features(rng.uniform(0, 2, (count, 3)), rng.normal(0, 0.5, (count, 2)))


def textbook_covariance(a, b):
    gaps = np.hstack([a.coordinates / 2, a.traits])[:, None] - np.hstack(
        [b.coordinates / 2, b.traits]
    )
    return 0.3**2 + 0.11**2 * np.exp(-np.linalg.norm(gaps, axis=2)) + 0.1**2 * a.traits @ b.traits.T


def test_without_spikes_the_mean_is_the_textbook_one():
    measured, asked = random_features(30, 0), random_features(2000, 1)
    errors = 0.2 + 0.05 * np.sin(measured.coordinates.sum(axis=1))
    weights = np.linalg.solve(
        textbook_covariance(measured, measured) + 0.04**2 * np.eye(30), errors
    )
    shift, _, distance = GaussianProcess(measured, errors).many(asked)
    assert shift == pytest.approx(textbook_covariance(asked, measured) @ weights, abs=1e-5)
    gaps = asked.coordinates[:, None] - measured.coordinates
    assert distance == pytest.approx(np.linalg.norm(gaps, axis=2).min(axis=1), abs=1e-5)


def test_each_chosen_shape_leaves_the_others_the_least_variance():
    features = random_features(40, 2)
    chosen = choose.most_informative(choose.Candidates(features, np.zeros(40, int)), 8)
    left = textbook_covariance(features, features)
    for step, best in enumerate(chosen):
        after = [left - np.outer(left[i], left[i]) / (left[i, i] + 0.06**2) for i in range(40)]
        gains = np.array([np.delete(np.diag(left - after[i]), i).sum() for i in range(40)])
        gains[chosen[:step]] = 0
        assert gains[best] == pytest.approx(gains.max(), rel=1e-3)
        left = after[best]


def test_a_larger_choice_starts_with_a_smaller_one_and_serves_each_correction():
    candidates = choose.Candidates(random_features(300, 3), np.arange(300) % 2)
    few, many = (choose.most_informative(candidates, count) for count in (16, 999))
    assert list(many[:16]) == list(few) and sorted(many) == list(range(300))
    assert 4 <= (few % 2).sum() <= 12


@pytest.mark.parametrize(("op", "count"), [("gemm", 1), ("gemm", 23), ("rms_norm", 10)])
@pytest.mark.parametrize("compiled", [True, False])
def test_one_call_gives_what_a_table_does(monkeypatch, op, count, compiled):
    planner = planner_of(latpred.load(use_measurements=False))
    rows = random_queries(op, count, 1, ["A10"])
    factors = np.exp(np.random.default_rng(0).normal(0.5, 0.2, count))
    rows = rows.assign(gpu_time_ms=batch.predict_table(planner, rows)["gpu_time_ms"] * factors)
    outcomes = fit.fit(planner, schema.check_measurements(rows), force=True)
    known = {outcome.key: outcome.correction for outcome in outcomes}
    monkeypatch.setattr(jit, "is_available", lambda: compiled)
    supports = set()
    for plan, _, shapes in batch.plans(
        planner, schema.check_queries(random_queries(op, 60, 2, ["A10"]))
    ):
        choose = calibrations.chooser(known, planner.plan, plan)
        for chosen, at in calibrations.split(known, planner.plan, plan, shapes):
            supports.add(chosen.support)
            for shape, *expected in zip(shapes[at], *chosen.engine.many(shapes[at]), strict=True):
                assert (choose(shape) if choose else plan) is chosen
                assert chosen.engine.one(shape) == pytest.approx(tuple(expected), rel=1e-8)
    assert "calibrated" in supports
