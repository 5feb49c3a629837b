"""A calibration answers for the kernels that its rows ran, and lasts as long as those rows."""

import json
import threading
from pathlib import Path

import pandas as pd
import pytest

import latpred
from latpred.cli import importing
from latpred.core.catalog import resolve_gpu
from latpred.fitting.calibration import command, fit_corrections
from latpred.measurements.importing import ledger
from latpred.measurements.store import store
from latpred.predicting.calibration import storage
from latpred.predicting.predictor import selector_of
from random_queries import random_queries

INPUTS = Path(__file__).parent / "inputs"  # their times are made up
ASKED = {"op": "gemm", "gpu": "A100", "dtype": "fp16", "M": 5120, "N": 5120, "K": 5120}


def slowed(factor, op="gemm", count=24, seed=1, **columns):
    rows = random_queries(op, count, seed, ["A100"]).assign(dtype="fp16", **columns)
    model_ms = latpred.load(use_measurements=False).predict_many(rows)["gpu_time_ms"]
    return rows.assign(gpu_time_ms=factor * model_ms)


@pytest.fixture
def imported(run, tmp_path):
    def add(rows, *options):
        path = tmp_path / f"{len(ledger.records())}.csv"
        rows.to_csv(path, index=False)
        run("import", path, *options)
        return max(ledger.records(), key=lambda record: record.time_ns).id

    return add


def typical_answers():
    return [latpred.predict(**ASKED, backend=backend) for backend in (None, "vllm", "torch")]


def test_cutlass_rows_calibrate_only_cutlass(run):
    before = typical_answers()
    run("import", INPUTS / "cutlass-simt.csv", "--gpu", "A100")
    run("calibrate", "--gpu", "A100")
    assert typical_answers() == before
    # The file's kernel does 45 TFLOP/s at every size.
    named = latpred.predict(**ASKED, backend="cutlass")
    assert named.support == "calibrated"
    assert named.gpu_time_ms == pytest.approx(2 * 5120**3 / 45e9, rel=0.15)


def test_each_own_backend_has_a_correction_of_its_own(run, imported):
    before = typical_answers()
    imported(slowed(4), "--backend", "my_mm")
    imported(slowed(2, seed=2), "--backend", "other_mm")
    run("calibrate", "--gpu", "A100")
    assert typical_answers() == before
    for backend, factor in (("my_mm", 4), ("other_mm", 2)):
        time_ms = latpred.predict(**ASKED, backend=backend).gpu_time_ms
        assert time_ms == pytest.approx(factor * before[0].gpu_time_ms, rel=0.1)


def test_a_few_uneven_rows_of_a_very_slow_kernel_are_not_shrunk_towards_the_model(run):
    rows = slowed([25, 60, 45, 30, 55, 36], count=6).assign(backend="draft")
    store.append(rows)
    run("calibrate", "--gpu", "A100")
    asked = rows.drop(columns="gpu_time_ms").eval("M = M + 1")
    times_ms = latpred.predict_many(asked)["gpu_time_ms"]
    assert (times_ms / rows["gpu_time_ms"]).median() == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize(("measured", "other"), [("warm", "cold"), ("cold", "warm")])
def test_rows_correct_only_their_own_cache_state(run, measured, other):
    before = latpred.predict(**ASKED, cache=other)
    store.append(slowed(2, cache=measured))
    run("calibrate", "--gpu", "A100")
    assert latpred.predict(**ASKED, cache=other) == before
    assert latpred.predict(**ASKED, cache=measured).support == "calibrated"


def store_as_version_3(rows):
    """That version wrote no backend for a name of the user's own."""
    points = [
        {"dtype": "fp16", "backend": None, "cache": row.get("cache", "cold"), "weight_copies": 0}
        | {"shape": {name: row[name] for name in "MNK"}, "time_us": 1e3 * row["gpu_time_ms"]}
        for row in rows.to_dict("records")
    ]
    fitted = {"op": "gemm", "scales": None, "fitted_to": "0", "log_bounds": [-0.1, 0.1]}
    spec = resolve_gpu("A100")
    document = {"gpu": spec.to_dict(), "corrections": [fitted | {"points": points}]}
    storage.path_of(spec.id).parent.mkdir(parents=True)
    storage.path_of(spec.id).write_text(json.dumps(document | {"format_version": 3}))


def test_an_old_calibration_that_pooled_backends_is_divided(imported):
    before = latpred.predict(**ASKED).gpu_time_ms
    typical, own = slowed(1.5), slowed(6, seed=2)
    imported(typical)
    imported(own, "--backend", "my_mm")
    store_as_version_3(pd.concat([typical, own]))
    assert latpred.predict(**ASKED).gpu_time_ms == pytest.approx(1.5 * before, rel=0.05)
    own_ms = latpred.predict(**ASKED, backend="my_mm").gpu_time_ms
    assert own_ms == pytest.approx(6 * before, rel=0.05)


@pytest.mark.parametrize("spoiling", [{"factor": 1000}, {"factor": 2, "cache": "warm"}])
def test_an_old_calibration_in_microseconds_or_on_warm_rows_leaves_the_default_alone(spoiling):
    before = typical_answers()
    store_as_version_3(slowed(**spoiling))
    assert typical_answers() == before


def test_an_old_calibration_of_launch_overhead_stops_and_an_undo_does_not_revive_it(run, imported):
    small = pd.DataFrame(ASKED | {"M": [1, 2, 4, 8, 16, 32], "N": 512, "K": 512})
    asked, rows = small.eval("M = M + 32"), small.assign(gpu_time_ms=0.03, timer="host")
    before = latpred.predict_many(asked)
    store_as_version_3(rows)
    assert latpred.predict_many(asked)["gpu_time_ms"][0] == pytest.approx(0.03, rel=0.1)
    name = imported(rows)
    assert not storage.read_all()
    run("import", "--undo", name)
    assert latpred.predict_many(asked).equals(before)


def test_rows_of_launch_overhead_do_not_calibrate(cli):
    small = pd.DataFrame(ASKED | {"M": [1, 2, 4, 8, 16, 32], "N": 512, "K": 512})
    store.append(small.assign(gpu_time_ms=0.049, timer="host"))
    code, _, err = cli("calibrate", "--gpu", "A100", "--force")
    assert code and "launch overhead" in err and not storage.read_all()


def test_a_calibration_stays_while_another_import_has_its_rows(run, imported):
    rows = slowed(2)
    first = imported(rows)
    run("calibrate", "--gpu", "A100")
    second = imported(pd.concat([rows, slowed(2, seed=2)]))
    assert json.loads(run("import", "--undo", first, "--json"))["calibrations"] == []
    assert latpred.predict(**ASKED).support == "calibrated"
    assert json.loads(run("import", "--undo", second, "--json"))["calibrations"]
    assert not storage.read_all()


def test_it_goes_with_one_of_two_timings_of_its_shapes(run, imported):
    imported(slowed(2))
    slower = imported(slowed(3))
    run("calibrate", "--gpu", "A100")
    run("import", "--undo", slower)
    assert not storage.read_all()


def calibrate(*ops):
    selector = selector_of(latpred.load(use_measurements=False))
    command.calibrate(selector, resolve_gpu("A100"), ops)


def meanwhile(monkeypatch, owner, name, action):
    """Start `action` in the first call of that function, and give it time to finish if it can."""
    thread, original = threading.Thread(target=action), getattr(owner, name)

    def interrupted(*args, **options):
        result = original(*args, **options)
        if thread.ident is None:
            thread.start()
            thread.join(0.5)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    return thread


def test_an_undo_while_calibrate_fits_leaves_no_calibration(monkeypatch, imported):
    name = imported(slowed(2))
    undoing = meanwhile(
        monkeypatch, fit_corrections, "fit", lambda: importing._undo([name], True, False)
    )
    calibrate()
    undoing.join()
    assert store.load().empty and not storage.read_all()


def test_two_calibrates_at_once_keep_both_ops(monkeypatch, imported):
    imported(pd.concat([slowed(2), slowed(2, op="gelu")]))
    other = meanwhile(monkeypatch, storage, "read", lambda: calibrate("gelu"))
    calibrate("gemm")
    other.join()
    assert {key.op for key in storage.read_all()} == {"gemm", "gelu"}
