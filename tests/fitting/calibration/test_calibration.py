"""Calibration, on made-up cards whose true times follow a known law."""

import dataclasses
import json
import pickle

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.collectors import misses
from latpred.collectors.benchmarks import why_not
from latpred.core.catalog import resolve_gpu
from latpred.errors import DataError
from latpred.fitting.calibration import choose_shapes, fit_corrections
from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.predicting import query_table
from latpred.predicting.calibration import storage
from latpred.predicting.calibration.fit import interval_of, trust_in
from latpred.predicting.predictor import selector_of
from latpred.predicting.user_data import UserData
from made_up import law_ms
from random_queries import random_queries

ASKED = {"op": "gemm", "M": 700, "N": 6144, "K": 3072, "gpu": "A10"}


def lawful(count, seed, gpu="A10"):
    rows = random_queries("gemm", count, seed, [gpu])
    times = [law_ms(gpu, *shape) for shape in rows[["M", "N", "K"]].to_numpy()]
    return rows.assign(gpu_time_ms=times)


def mape(answers):
    return 100 * (answers["gpu_time_ms"] / answers["measured_ms"] - 1).abs().mean()


@pytest.fixture
def calibrate(cli):
    def run(*args, gpu="A10"):
        code, out, err = cli("calibrate", "--gpu", gpu, "--json", *args)
        assert code == 0, err
        return json.loads(out)

    return run


def test_64_rows_carry_over_to_other_shapes(calibrate):
    others = lawful(300, seed=2)
    before = latpred.predict_many(others)
    store.append(lawful(64, seed=1))
    (line,) = calibrate()["corrections"]
    after = latpred.predict_many(others)
    assert mape(before) > 30 and mape(after) < 8
    assert set(after["support"]) == {"calibrated"} and set(after["source"]) == {"model"}
    assert after["measured_ms"].between(after["low_ms"], after["high_ms"]).mean() > 0.8
    # What it reports is the error on rows that it did not fit, so it holds on new ones too.
    assert (line["op"], line["rows"], line["kept"]) == ("gemm", 64, True)
    assert line["before_mape"] == pytest.approx(mape(before), abs=5)
    assert line["after_mape"] == pytest.approx(mape(after), abs=3)

    single = latpred.predict(**others.drop(columns="gpu_time_ms").iloc[0])
    assert single.gpu_time_ms == pytest.approx(after["gpu_time_ms"][0])
    assert single.notes == ["Calibrated on 64 of your measurements."]
    copy = pickle.loads(pickle.dumps(latpred.predicting.predictor.default_predictor()))
    assert copy.predict(**ASKED) == latpred.predict(**ASKED)


def test_it_changes_nothing_else(calibrate):
    what_if = dataclasses.replace(resolve_gpu("A10"), mem_bw_gbs=900)
    others = [ASKED | change for change in ({"gpu": "A10G"}, {"gpu": what_if}, {"dtype": "fp32"})]
    others.append({"op": "gelu", "numel": 10**6, "gpu": "A10"})
    before = [latpred.predict(**query) for query in (*others, ASKED)]
    store.append(lawful(20, seed=1))
    calibrate()
    assert [latpred.predict(**query) for query in others] == before[:-1]
    assert latpred.load(use_measurements=False).predict(**ASKED) == before[-1]
    assert latpred.predict(**ASKED, on_miss="raise").support == "calibrated"
    calibrate("--reset")
    assert latpred.predict(**ASKED) == before[-1] and len(store.load()) == 20


def test_decode_rows_leave_prefill_alone(calibrate):
    rows = random_queries("attention", 60, 1, ["A10"]).query("seq == 1")
    store.append(rows.assign(gpu_time_ms=2 * latpred.predict_many(rows)["gpu_time_ms"]))
    calibrate()
    shape = {"bs": 4, "kv_len": 900, "n_heads": 8, "head_dim": 128, "gpu": "A10"}
    assert latpred.predict("attention", seq=1, **shape).support == "calibrated"
    assert latpred.predict("attention", seq=900, **shape).support == "unseen"


def test_a_correction_that_does_not_help_is_not_kept(calibrate):
    rows = random_queries("gemm", 40, 1, ["A10"])
    noise = np.exp(np.random.default_rng(0).normal(0, 0.02, len(rows)))
    before = latpred.predict(**ASKED)
    store.append(rows.assign(gpu_time_ms=latpred.predict_many(rows)["gpu_time_ms"] * noise))
    assert not calibrate()["corrections"][0]["kept"]
    assert latpred.predict(**ASKED) == before


@pytest.mark.parametrize("count", [4, 8, 16, 32, 64])
def test_rows_that_only_scatter_about_the_model_seldom_move_it(count):
    selector, rng = selector_of(latpred.load(use_measurements=False)), np.random.default_rng(0)
    queries = random_queries("gemm", 400, 0, ["A10"])
    model_ms = latpred.predict_many(queries)["gpu_time_ms"]
    true_ms = model_ms * np.exp(rng.laplace(0, 0.1, len(queries)))
    rows, added = schema.check_measurements(queries.assign(gpu_time_ms=true_ms)), []
    for _ in range(8):
        shown = rng.permutation(len(rows)) < count
        own = UserData(corrections=fit_corrections.kept(fit_corrections.fit(selector, rows[shown])))
        times_ms = query_table.predict_table(selector, queries, user_data=own)["gpu_time_ms"]
        added.append((abs(times_ms / true_ms - 1) - abs(model_ms / true_ms - 1))[~shown].mean())
    assert np.mean(added) < 0.001


def test_a_few_rows_that_agree_on_a_large_error_are_believed(calibrate):
    rows = pd.DataFrame(ASKED | {"M": [4, 64, 512, 4096]})
    before = latpred.predict(**ASKED).gpu_time_ms
    store.append(rows.assign(gpu_time_ms=1.5 * latpred.predict_many(rows)["gpu_time_ms"]))
    calibrate()
    assert latpred.predict(**ASKED).gpu_time_ms == pytest.approx(1.5 * before, rel=0.02)


@pytest.mark.parametrize(("unseen", "enough"), [(True, 12), (False, 24)])
def test_a_small_error_is_believed_as_more_rows_show_it(unseen, enough):
    errors, counts = np.tile([0.02, 0.08], 32), (4, enough, 64)
    trusts = [trust_in(errors[:count], np.full(count, 0.05), unseen=unseen) for count in counts]
    assert 0 == trusts[0] < trusts[1] < trusts[2] == 1
    assert trust_in(errors, np.full(64, -0.05), unseen=unseen) == 0


def test_a_slight_gain_moves_only_a_card_that_the_model_has_not_seen():
    # The mean gain is about 0.8 standard errors.
    errors, shifts = np.tile([-0.1, -0.1, -0.1, 0.1, 0.1], 12), np.full(60, -0.01)
    assert trust_in(errors, shifts) == 0 < trust_in(errors, shifts, unseen=True)


def test_a_few_uneven_rows_raise_a_card_less_than_they_lower_it():
    errors, shifts = np.tile([0.35, 0.65], 4), np.full(8, 0.5)
    assert trust_in(shifts, shifts) == trust_in(-errors, -shifts) == 1
    assert 0.5 < trust_in(errors, shifts) < 0.8


@pytest.mark.parametrize("gpu", ["H100", "A10"])
@pytest.mark.parametrize(("count", "most_error"), [(8, 0.1), (16, 0.06), (64, 0.05)])
def test_a_card_that_is_slower_all_over_is_mended(selector, gpu, count, most_error):
    # The model starts 23% off, and the noise alone is 4%.
    queries, rng = random_queries("gemm", 300, 3, [gpu]), np.random.default_rng(1)
    model_ms = query_table.predict_table(selector, queries)["gpu_time_ms"]
    true_ms = 1.3 * model_ms * np.exp(rng.normal(0, 0.05, len(queries)))
    rows = schema.check_measurements(queries.assign(gpu_time_ms=true_ms)[:count])
    own = UserData(corrections=fit_corrections.kept(fit_corrections.fit(selector, rows)))
    after, true_ms = (
        query_table.predict_table(selector, queries[count:], user_data=own),
        true_ms[count:],
    )
    assert abs(after["gpu_time_ms"] / true_ms - 1).mean() < most_error
    assert true_ms.between(after["low_ms"], after["high_ms"]).mean() > 0.85


def test_any_first_few_of_the_chosen_shapes_are_a_fair_sample():
    # Three in four lie in one cluster, and the rest in another that is fitted apart.
    rng, apart = np.random.default_rng(0), np.arange(300) % 4 == 0
    candidates = choose_shapes.CandidateShapes(rng.normal(0, 0.5, (300, 3)), apart.astype(int))
    few, many = (choose_shapes.most_informative(candidates, count) for count in (16, 999))
    assert list(many[:16]) == list(few) and sorted(many) == list(range(300))
    assert 3 <= apart[few].sum() <= 5
    assert np.abs(candidates.coordinates[few].mean(axis=0)).max() < 0.1


@pytest.mark.parametrize("count", [8, 16, 32, 200])
def test_the_interval_of_so_many_errors_holds_nine_in_ten_new_ones(count):
    rng = np.random.default_rng(0)
    bounds = np.array([interval_of(rng.laplace(0, 0.1, count)) for _ in range(300)])
    new = rng.laplace(0, 0.1, (200, len(bounds)))
    assert ((bounds[:, 0] <= new) & (new <= bounds[:, 1])).mean() == pytest.approx(0.91, abs=0.02)


def test_one_spike_among_a_few_rows_does_not_become_the_end_of_the_interval():
    assert np.abs(interval_of(np.array([*[0.05, -0.05] * 10, 1.5]))).max() < 0.35


def test_repeats_of_three_shapes_are_too_few(cli):
    store.append(pd.concat([lawful(3, seed=1)] * 10))
    code, out, _ = cli("calibrate", "--gpu", "A10")
    assert code == 0 and "too few shapes" in out
    assert latpred.predict(**ASKED).support == "unseen"


def test_one_wild_timing_does_not_spoil_it(calibrate):
    rows = lawful(64, seed=1)
    rows.loc[5, "gpu_time_ms"] *= 30
    store.append(rows)
    calibrate()
    assert mape(latpred.predict_many(lawful(300, seed=2))) < 12


def test_thousands_of_rows_are_thinned(calibrate):
    store.append(lawful(1000, seed=1))
    assert calibrate()["corrections"][0]["rows"] == 1000
    p = latpred.predict(**ASKED)
    assert p.gpu_time_ms == pytest.approx(law_ms("A10", 700, 6144, 3072), rel=0.08)
    assert f"{fit_corrections.MAX_POINTS} of your" in p.notes[0]


def test_rows_that_are_left_out_are_counted(calibrate):
    rows = lawful(24, seed=1).assign(held_out=[True] * 3 + [False] * 21, backend="my-engine")
    rows.loc[23, "gpu_time_ms"] = 1e-5
    store.append(rows)
    report = calibrate()
    assert report["corrections"][0]["rows"] == 20
    assert [note.split()[0] for note in report["notes"][:2]] == ["3", "1"]


def test_one_op_can_be_refitted_or_reset_alone(calibrate):
    gelus = random_queries("gelu", 12, 1, ["A10"])
    store.append(gelus.assign(gpu_time_ms=2 * latpred.predict_many(gelus)["gpu_time_ms"]))
    store.append(lawful(12, seed=1))
    calibrate("--op", "gelu")
    assert latpred.predict(**ASKED).support == "unseen"
    calibrate("--op", "gemm")
    calibrate("--reset", "--op", "gemm")
    assert latpred.predict(**ASKED).support == "unseen"
    assert latpred.predict("gelu", numel=5000, gpu="A10").support == "calibrated"


def test_it_still_serves_under_another_model(calibrate, cli, tmp_path):
    lawful(60, seed=3, gpu="A40").to_csv(tmp_path / "a40.csv", index=False)
    cli("train", "--no-public", "--data", tmp_path / "a40.csv", "--out", tmp_path / "model")
    store.append(lawful(40, seed=1))
    calibrate()
    p = latpred.load(tmp_path / "model").predict(**ASKED)
    assert p.gpu_time_ms == pytest.approx(law_ms("A10", 700, 6144, 3072), rel=0.15)
    assert p.support == "calibrated"


def test_measure_times_the_chosen_shapes_once(calibrate, monkeypatch):
    asked = []

    def measure(queries, report):
        asked.append(queries)
        for query in queries:
            time_ms = law_ms("A10", *query.values[:3])
            store.append(pd.DataFrame([query.to_row() | {"gpu_time_ms": time_ms}]))
        return {}

    monkeypatch.setattr(misses, "measure", measure)
    for _ in range(2):
        assert calibrate("--measure", "--op", "gemm", "--shapes", 24)["corrections"][0]["kept"]
    assert [len(set(queries)) for queries in asked] == [24, 0]
    assert mape(latpred.predict_many(lawful(300, seed=2))) < 12


def test_the_chosen_shapes_span_each_op_and_can_be_timed():
    chosen = choose_shapes.shapes_to_measure(
        selector_of(latpred.load()), resolve_gpu("L4"), [], "bf16", 64
    )
    assert not any(map(why_not, chosen)) and len(set(chosen)) == len(chosen)
    rows = latpred.featurize(pd.DataFrame([query.to_row() for query in chosen]))
    assert rows["op"].nunique() == 25 and (rows["op"] == "gemm").sum() == 64
    spans = rows.groupby("op")["analytic_ms"].agg(lambda ms: ms.max() / ms.min())
    assert (spans > 100).all()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--gpu", "A10"], "no measurements of any op on A10"),
        (["--gpu", "cpu"], "no model of a cpu"),
        (["--gpu", "A11"], "Unknown GPU"),
        (["--gpu", "A10", "--op", "gem"], "Did you mean gemm"),
        (["--gpu", "A10", "--shapes", "9"], "Add --measure"),
        (["--gpu", "A10", "--measure", "--reset"], "contradict"),
        (["--gpu", "A10", "--measure", "--op", "moe"], "moe cannot be measured"),
        (["--gpu", "P4", "--measure", "--op", "add"], "this machine has no usable P4"),
    ],
)
def test_bad_input(cli, args, cause):
    code, _, err = cli("calibrate", *args)
    assert code == 1 and cause in err


def test_a_damaged_or_newer_file_is_named(calibrate):
    store.append(lawful(12, seed=1))
    calibrate()
    path = storage.path_of("A10")
    good = json.loads(path.read_text())
    point = good["corrections"][0]["points"][0]
    changes = [{"points": []}, {"points": [point | {"time_us": -1}]}, {"op": "x"}]
    changes += [{"points": [point | {"dtype": "int3"}]}, {"points": [point | {"shape": {"M": 0}}]}]
    texts = [json.dumps(good | {"corrections": [good["corrections"][0] | c]}) for c in changes]
    for text in ["", "[]", json.dumps(good)[:200], *texts]:
        path.unlink()
        path.write_text(text)
        with pytest.raises(DataError, match=f"{path.name} is damaged"):
            latpred.predict(**ASKED)
    calibrate()
    assert latpred.predict(**ASKED).support == "calibrated"
    path.unlink()
    path.write_text(json.dumps(good | {"format_version": storage.FORMAT_VERSION + 1}))
    with pytest.raises(DataError, match="Upgrade latpred"):
        latpred.predict(**ASKED)


def test_slow_decode_rows_leave_prefill_alone(calibrate):
    heads = {"op": "attention", "gpu": "A10", "n_heads": 32, "kv_heads": 8, "head_dim": 128}
    decode = [heads | {"bs": 4, "seq": 1, "kv_len": 512 * n} for n in range(1, 20)]
    rows = pd.DataFrame([*decode, heads | {"bs": 1, "seq": 512}])
    prefill = heads | {"bs": 1, "seq": 4096}
    before = latpred.predict(**prefill)
    store.append(rows.assign(gpu_time_ms=2 * latpred.predict_many(rows)["gpu_time_ms"]))
    kept = {line["kernels"]: line["kept"] for line in calibrate()["corrections"]}
    assert kept == {"16bit, decode": True, "16bit, prefill": False}
    assert latpred.predict(**prefill) == before


def test_a_model_that_lacks_an_op_keeps_its_calibration(cli, calibrate, tmp_path):
    adds = pd.DataFrame({"op": "add", "gpu": "A10", "numel": [2**n for n in range(20, 28)]})
    adds = adds.assign(gpu_time_ms=adds["numel"] * 5e-8)
    adds.to_csv(tmp_path / "adds.csv")
    cli("train", "--no-public", "--data", tmp_path / "adds.csv", "--out", tmp_path / "adds")
    store.append(adds)
    store.append(lawful(16, seed=1))
    calibrate()
    calibrate("--model", tmp_path / "adds")
    assert latpred.predict(**ASKED).support == "calibrated"
