"""A calibration stays near its rows and within physics, and goes when they go."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.fitting.calibration import fit_corrections
from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.predicting import query_table
from latpred.predicting.calibration import storage
from latpred.predicting.user_data import UserData
from random_queries import random_queries

INPUTS = Path(__file__).parent / "inputs"  # their times are made up
TIMES = ["gpu_time_ms", "low_ms", "high_ms"]


def gemm(m, n, k, **options):
    return latpred.predict("gemm", gpu="H100", M=m, N=n, K=k, **options)


def times(prediction):
    return [getattr(prediction, name) for name in TIMES]


def slowed(selector, queries, factors):
    modelled_ms = query_table.predict_table(selector, queries)["gpu_time_ms"]
    return schema.check_measurements(queries.assign(gpu_time_ms=modelled_ms * factors))


def forced_answers(selector, rows, queries):
    corrections = fit_corrections.kept(fit_corrections.fit(selector, rows, force=True))
    return query_table.predict_table(selector, queries, user_data=UserData(corrections=corrections))


def test_four_tiny_gemms_correct_their_neighbours_and_no_large_one(run):
    large = [(8192, 8192, 8192), (2048, 2048, 2048), (1, 28672, 8192), (16, 8192, 8192)]
    before = [gemm(*shape) for shape in large]
    run("import", INPUTS / "cal-small-gemms.csv")
    run("calibrate", "--gpu", "H100")
    near = gemm(3, 800, 800)
    assert near.support == "calibrated" and near.gpu_time_ms == pytest.approx(0.019, rel=0.15)
    for shape, old in zip(large, before, strict=True):
        new = gemm(*shape)
        assert (times(new), new.support) == (times(old), old.support)
        assert "too far from the 4 of your measurements" in new.notes[-1]


def test_a_correction_fades_gradually_and_the_interval_holds_both_sides(run):
    sides = np.unique(np.geomspace(1024, 16384, 60) // 64 * 64).astype(int)
    queries = pd.DataFrame({"op": "gemm", "gpu": "H100", "M": 6, "N": sides, "K": sides})
    before = latpred.predict_many(queries)
    run("import", INPUTS / "cal-small-gemms.csv")
    run("calibrate", "--gpu", "H100")
    after = latpred.predict_many(queries, notes=True)
    moved = np.log(after["gpu_time_ms"] / before["gpu_time_ms"]).to_numpy()
    assert moved[0] > 1 and moved[-1] == 0 and np.abs(np.diff(moved)).max() < 0.25
    fringe = after[(after["support"] != "calibrated") & (moved > 0)]
    assert len(fringe) and all("takes part of it" in notes[-1] for notes in fringe["notes"])
    assert (fringe["low_ms"] < before["gpu_time_ms"][fringe.index]).all()
    for row in after.iloc[::6].itertuples():
        alone = gemm(row.M, row.N, row.K)
        assert (alone.support, tuple(alone.notes)) == (row.support, row.notes)
        assert times(alone) == pytest.approx([row.gpu_time_ms, row.low_ms, row.high_ms])


@pytest.mark.parametrize("op", ["gemm", "attention", "rms_norm", "add"])
def test_no_small_set_of_rows_moves_a_distant_answer(selector, op):
    """Distant is a factor of 100 in roofline time from every row."""
    rng, checked = np.random.default_rng(0), 0
    queries = random_queries(op, 300, 0, ["H100"])
    before = query_table.predict_table(selector, queries)
    work = query_table.feature_table(selector, queries)
    log_us = np.log(np.maximum(work["flops"] / 989e6, work["bytes"] / 3352e3) + 3).to_numpy()
    for _ in range(10):
        # From a tight cluster to a scatter over all sizes, and from too fast to 30 times too slow.
        nearby = np.argsort(np.abs(log_us - rng.choice(log_us)))[: rng.choice([12, 40, 300])]
        chosen = rng.choice(nearby, rng.integers(1, 9), replace=False)
        factors = np.exp(rng.uniform(-1.5, 3.4) + rng.normal(0, 0.3, len(chosen)))
        rows = slowed(selector, queries.iloc[chosen], factors)
        after = forced_answers(selector, rows, queries)
        distant = np.abs(log_us[:, None] - log_us[chosen]).min(axis=1) > np.log(100)
        # A larger shape must still rise to the time of a very slow small one.
        larger = log_us > log_us[chosen].max()
        raised = larger & (after["gpu_time_ms"] <= 1.5 * rows["gpu_time_ms"].max())
        assert (
            (after["gpu_time_ms"] / before["gpu_time_ms"])[distant & ~raised]
            .between(1 / 1.2, 1.2)
            .all()
        )
        assert "calibrated" not in set(after["support"][distant])
        checked += distant.sum()
    assert checked > 20


def test_fast_rows_do_not_push_their_neighbours_past_the_datasheet(selector):
    def squares(sides):
        return pd.DataFrame({"op": "gemm", "gpu": "H100", "M": sides, "N": sides, "K": sides})

    def peak_ms(table):
        return 2 * table["M"].astype(float) ** 3 / 989.4e9

    # Small GEMMs at the full rate are twice as fast as the model says, and larger ones cannot be.
    rows = squares([896, 1024, 1152, 1280])
    rows = schema.check_measurements(rows.assign(gpu_time_ms=peak_ms(rows)))
    after = forced_answers(selector, rows, squares(np.arange(1024, 8192, 128)))
    assert (after["gpu_time_ms"] >= peak_ms(after) * (1 - 1e-9)).all()
    held_back = after["M"][after["gpu_time_ms"] <= peak_ms(after) * 1.001]
    assert held_back.max() > rows["M"].max()
    assert (after["low_ms"] >= peak_ms(after) / 1.25 * (1 - 1e-9)).all()


def test_force_keeps_what_is_not_shown_to_help_and_says_so(run):
    before = gemm(64, 4096, 4160)
    row = {"op": "gemm", "gpu": "H100", "M": 64, "N": 4096, "K": 4096}
    store.append(pd.DataFrame([row | {"gpu_time_ms": 2 * gemm(64, 4096, 4096).gpu_time_ms}]))
    run("calibrate", "--gpu", "H100")
    assert gemm(64, 4096, 4160) == before
    (line,) = json.loads(run("calibrate", "--gpu", "H100", "--force", "--json"))["corrections"]
    assert (line["kept"], line["forced"], line["after_mape"]) == (True, True, None)
    after = gemm(64, 4096, 4160)
    assert after.gpu_time_ms == pytest.approx(2 * before.gpu_time_ms, rel=0.1)
    assert after.high_ms / after.low_ms == pytest.approx(before.high_ms / before.low_ms)
    assert after.support == "calibrated" and "forced" in after.notes[-1]


@pytest.mark.parametrize(
    ("factor", "unit"), [(1, "microseconds"), (1e3, "nanoseconds"), (1e-6, "like seconds")]
)
def test_rows_in_another_unit_are_refused_even_by_force(cli, run, tmp_path, factor, unit):
    rows = pd.read_csv(INPUTS / "cal-microseconds.csv")
    rows.assign(gpu_time_ms=rows["gpu_time_ms"] * factor).to_csv(tmp_path / "mine.csv", index=False)
    before = gemm(1024, 3840, 8192)
    assert unit in run("import", tmp_path / "mine.csv")
    for force in ([], ["--force"]):
        code, _, err = cli("calibrate", "--gpu", "H100", *force)
        assert code == 1 and unit in err and "mine.csv" in err and "--undo import-" in err
    assert gemm(1024, 3840, 8192) == before


def test_a_file_in_microseconds_is_named_and_takes_no_part(run, selector):
    store.append(slowed(selector, random_queries("gemm", 30, 1, ["H100"]), 1.5))
    before = gemm(1024, 3840, 8192).gpu_time_ms
    run("import", INPUTS / "cal-microseconds.csv")
    report = json.loads(run("calibrate", "--gpu", "H100", "--json"))
    assert report["corrections"][0]["rows"] == 30 and "microseconds" in report["notes"][0]
    assert gemm(1024, 3840, 8192).gpu_time_ms == pytest.approx(1.5 * before, rel=0.05)


def test_a_stray_row_in_microseconds_is_left_out(run, selector):
    store.append(slowed(selector, random_queries("gelu", 9, 1, ["H100"]), [1500] + [1.5] * 8))
    report = json.loads(run("calibrate", "--gpu", "H100", "--json"))
    assert report["corrections"][0]["rows"] == 8 and "microseconds" in report["notes"][0]


def test_undoing_an_import_removes_the_corrections_that_it_made_and_no_others(
    run, selector, tmp_path
):
    before = gemm(3, 800, 800)
    store.append(slowed(selector, random_queries("gelu", 8, 1, ["H100"]), 2))
    run("import", INPUTS / "cal-small-gemms.csv")
    run("calibrate", "--gpu", "H100")
    (tmp_path / "later.csv").write_text("op,gpu,M,N,K,gpu_time_ms\ngemm,H100,1,512,512,0.017\n")
    run("import", tmp_path / "later.csv")
    assert json.loads(run("import", "--undo", "--json"))["calibrations"] == []
    assert "Would remove the calibration of gemm on H100" in run("import", "--undo", "--dry-run")
    assert gemm(3, 800, 800).support == "calibrated"

    assert "Removed the calibration of gemm on H100" in run("import", "--undo")

    assert gemm(3, 800, 800) == before
    assert [key.op for key in storage.read_all()] == ["gelu"]


def test_a_calibration_that_has_lost_its_rows_names_reset(cli, run):
    run("import", INPUTS / "cal-small-gemms.csv")
    run("calibrate", "--gpu", "H100")
    store.remove(*store.batches())
    assert "--reset" in cli("calibrate", "--gpu", "H100")[2]


def test_each_row_is_judged_by_the_bytes_of_its_own_dtype(selector):
    rows = pd.DataFrame({"op": "add", "gpu": "H100", "numel": 2 ** np.arange(26, 32)})
    rows["dtype"], element_bytes = ["fp32", "bf16"] * 3, np.array([4, 2] * 3)
    # Nine tenths of the datasheet's 3,350 GB/s, so none has shown a speed beyond it.
    rows["gpu_time_ms"] = 3 * rows["numel"] * element_bytes / 3350e6 / 0.9
    (outcome,) = fit_corrections.fit(selector, schema.check_measurements(rows), force=True)
    assert outcome.correction.fit(selector.estimator).curve.bounds.best_speed == 1


def test_rows_of_the_plain_gemm_help_its_other_layouts(selector):
    queries = random_queries("gemm", 40, 1, ["H100"])
    rows, other = slowed(selector, queries, 1.5), queries.assign(layout="tn")
    before, after = (
        query_table.predict_table(selector, other),
        forced_answers(selector, rows, other),
    )
    assert set(after["support"]) == {"calibrated"}
    assert (after["gpu_time_ms"] / before["gpu_time_ms"]).median() == pytest.approx(1.5, rel=0.1)

    # With rows of its own, a layout keeps its own error.
    both = schema.concat([rows, slowed(selector, other.iloc[:12], 1.0)]).reset_index(drop=True)
    after = forced_answers(selector, both, other)
    assert (after["gpu_time_ms"] / before["gpu_time_ms"]).median() == pytest.approx(1, rel=0.1)


def test_rows_of_one_access_pattern_leave_the_others_alone(selector):
    numel = 2 ** np.arange(16, 28)
    sizes = {"numel": numel, "bytes_in": 2 * numel, "bytes_out": 4 * numel}
    casts = pd.DataFrame({"op": "elementwise", "gpu": "H100", **sizes, "pattern": "cast"})
    rows, others = slowed(selector, casts, 3), casts.assign(pattern="concat")
    assert set(forced_answers(selector, rows, casts)["support"]) == {"calibrated"}
    assert forced_answers(selector, rows, others).equals(
        query_table.predict_table(selector, others)
    )
