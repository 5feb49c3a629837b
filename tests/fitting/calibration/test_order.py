"""Whatever its rows, a calibration adds no dip to the model's times and deepens none."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.fitting.calibration import fit_corrections
from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.predicting import query_table
from latpred.predicting.fast import jit
from latpred.predicting.predictor import selector_of
from latpred.predicting.user_data import UserData
from random_queries import random_queries

INPUTS = Path(__file__).parent / "inputs"
# Sizes that can grow together and leave a valid shape.
GROWTH = {
    "gemm": ["M", "N", "K", "N K", "M N K"],
    "grouped_gemm": ["groups", "M", "K"],
    "attention": ["bs", "kv_len", "seq", "seq kv_len", "n_heads", "n_heads kv_heads", "head_dim"],
    "mla": ["bs", "kv_len", "seq", "n_heads"],
    "linear_attention": ["bs", "seq"],
    "moe": ["tokens", "hidden", "inter", "experts"],
    "conv2d": ["bs", "c_in", "c_out", "height width"],
    "rms_norm": ["rows", "hidden"],
    "add": ["numel"],
    "all_reduce": ["numel", "gpus"],
}


def grown(op, queries, rng):
    """Each query with some of its sizes larger, by a little or by a lot."""
    larger = queries.copy()
    choice = rng.integers(len(GROWTH[op]), size=len(queries))
    factors = rng.choice([2, 2, 3, 8], len(queries))
    for at, names in enumerate(GROWTH[op]):
        for name in names.split():
            larger[name] *= np.where(choice == at, factors, 1)
    if "kv_len" in larger:
        larger["kv_len"] = larger[["seq", "kv_len"]].max(axis=1)
    if op in ("gemm", "add"):
        first = GROWTH[op][0]
        larger[first] = np.where(factors == 3, queries[first] + 8, larger[first])
    return larger


def random_rows(selector, queries, rng):
    """From a tight cluster to a scatter, too fast or too slow, by a factor or by a fixed cost."""
    model_ms = query_table.predict_table(selector, queries)["gpu_time_ms"].to_numpy()
    nearby = np.argsort(np.abs(np.log(model_ms / rng.choice(model_ms))))
    chosen = rng.choice(nearby[: rng.choice([40, len(queries)])], rng.choice([1, 4, 12, 40]), False)
    rows, model_ms = queries.iloc[chosen], model_ms[chosen]
    sizes = np.log(rows.select_dtypes("number").to_numpy(float))
    tilt = (sizes - sizes.mean(axis=0)) @ rng.normal(0, 0.2, sizes.shape[1])
    factors = np.exp(rng.uniform(-1.5, 2.5) + tilt + rng.normal(0, 0.2, len(rows)))
    times_ms = model_ms * factors + rng.choice([0, 0.02])
    return schema.check_measurements(rows.assign(gpu_time_ms=np.minimum(times_ms, 1e6)))


@pytest.mark.parametrize("op", GROWTH)
def test_no_rows_make_a_larger_shape_faster(selector, op):
    rng = np.random.default_rng(0)
    small = random_queries(op, 400, 0, ["H100"])
    both = pd.concat([small, grown(op, small, rng)], ignore_index=True)

    def times(corrections):
        answers = query_table.predict_table(
            selector, both, user_data=UserData(corrections=corrections)
        )
        assert answers["gpu_time_ms"].between(answers["low_ms"], answers["high_ms"]).all()
        return answers["gpu_time_ms"].to_numpy().reshape(2, -1)

    before, moved = times(None), 0
    for _ in range(6):
        rows = random_rows(selector, both.drop_duplicates(), rng)
        after = times(fit_corrections.kept(fit_corrections.fit(selector, rows, force=True)))
        least = np.minimum(before[1] / before[0], 1)
        assert (after[1] / after[0] >= least * (1 - 1e-12)).all()
        moved += (np.abs(np.log(after / before)) > 0.2).sum()
    assert moved > 200


def test_tiny_slow_gemms_leave_no_dip_behind_them(cli):
    sides = np.arange(512, 8193, 256)

    def times():
        asked = ({"M": 8, "N": n, "K": n} for n in sides if n != 1024)
        return np.array([latpred.predict("gemm", gpu="H100", **s).gpu_time_ms for s in asked])

    before = times()
    assert cli("import", INPUTS / "cal-small-gemms.csv")[0] == 0
    assert cli("calibrate", "--gpu", "H100")[0] == 0
    after = times()
    assert (np.diff(after) >= np.minimum(np.diff(before), 0)).all()
    assert after[0] == pytest.approx(0.018, rel=0.15) and after[-1] == before[-1]


@pytest.mark.parametrize(("measured", "factor"), [("decode", 3), ("prefill", 0.4)])
def test_a_second_query_token_does_not_make_attention_faster(cli, measured, factor):
    heads = {"op": "attention", "gpu": "A10", "bs": 4, "n_heads": 32, "kv_heads": 8}
    decode = pd.DataFrame(heads | {"head_dim": 128, "seq": 1, "kv_len": 2 ** np.arange(4, 15)})
    draft = decode.assign(seq=2)
    before = [latpred.predict_many(table)["gpu_time_ms"] for table in (decode, draft)]
    rows = (decode if measured == "decode" else draft).eval("kv_len = kv_len + 1")
    store.append(rows.assign(gpu_time_ms=factor * latpred.predict_many(rows)["gpu_time_ms"]))
    assert cli("calibrate", "--gpu", "A10", "--force")[0] == 0
    after = [latpred.predict_many(table)["gpu_time_ms"] for table in (decode, draft)]
    assert (after[1] / after[0] >= np.minimum(before[1] / before[0], 1) * (1 - 1e-12)).all()
    if measured == "decode":
        assert (after[0] / before[0]).median() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("op", "compiled"), [("gemm", True), ("gemm", False), ("attention", True)])
def test_one_call_gives_what_a_table_does(monkeypatch, op, compiled):
    monkeypatch.setattr(jit, "is_available", lambda: compiled)
    selector = selector_of(latpred.load(use_measurements=False))
    rows = random_queries(op, 23, 1, ["A10"])
    factors = np.exp(np.random.default_rng(0).normal(0.5, 0.2, len(rows)))
    rows = rows.assign(
        gpu_time_ms=query_table.predict_table(selector, rows)["gpu_time_ms"] * factors
    )
    known = fit_corrections.kept(
        fit_corrections.fit(selector, schema.check_measurements(rows), force=True)
    )
    supports, asked = set(), schema.check_queries(random_queries(op, 40, 2, ["A10"]))
    for estimator, _, shapes in query_table.by_estimator(selector, asked):
        calibration = known.calibration(estimator, selector.estimator)
        alone = [calibration.apply(shape, estimator.one(shape)) for shape in shapes]
        for chosen, at, answers in calibration.apply_many(shapes, estimator.many(shapes)):
            supports.add(chosen.support)
            for row, *expected in zip(at, *answers, strict=True):
                assert alone[row] == (chosen, pytest.approx(tuple(expected), rel=1e-12))
    assert "calibrated" in supports
