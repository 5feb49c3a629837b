"""Measuring on a miss, with real CPU kernels, and the queue for GPUs that are elsewhere."""

import json

import pandas as pd
import pytest

import latpred
from latpred.collectors import misses
from latpred.errors import DataError
from latpred.measurements.store import store
from latpred.ops.query import make_query

SHAPE = {"M": 3, "N": 40, "K": 24}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(misses, "_local_gpus", tuple)


def test_a_miss_is_measured_once_and_then_always_wins():
    with pytest.raises(latpred.LatpredError):
        latpred.predict("gemm", gpu="cpu", on_miss="raise", **SHAPE)
    first = latpred.predict("gemm", gpu="cpu", on_miss="measure", **SHAPE)
    [stored_ms] = store.load()["gpu_time_ms"]
    assert (first.source, first.gpu, first.gpu_time_ms) == ("measured", "cpu", stored_ms)
    assert first.low_ms <= stored_ms <= first.high_ms
    for on_miss in ("predict", "measure", "raise"):
        assert latpred.predict("gemm", gpu="cpu", on_miss=on_miss, **SHAPE).gpu_time_ms == stored_ms
    assert len(store.load()) == 1
    assert latpred.predict("gemm", gpu="H100", **SHAPE).source == "model"


def test_a_table_measures_each_distinct_miss_once():
    row = {"op": "gemm", "gpu": "cpu", **SHAPE}
    table = pd.DataFrame([row, row | {"cache": "warm"}, row | {"dtype": "bfloat16"}, row])
    answers = latpred.predict_many(table, on_miss="measure")
    assert set(answers["source"]) == {"measured"}
    assert answers["gpu_time_ms"][[0, 2, 3]].nunique() == 1
    assert sorted(store.load()["cache"]) == ["cold", "warm"]


def test_a_miss_on_an_absent_gpu_is_predicted_noted_and_queued_once():
    for _ in range(2):
        answer = latpred.predict("gemm", gpu="h100", on_miss="measure", tolerance=1e-6, **SHAPE)
    assert answer.source == "model"
    assert any("latpred collect --gpu --misses" in note for note in answer.notes)
    assert list(misses.queued().values()) == [make_query("gemm", "H100", **SHAPE)]


def test_nothing_is_queued_unasked_or_that_no_machine_could_measure():
    gemm, ring = make_query("gemm", "L4", **SHAPE), make_query("all_reduce", "L4", numel=8, gpus=2)
    assert "queued" not in misses.measure([gemm], queue=False)[gemm]
    assert "cannot be measured" in misses.measure([ring])[ring]
    assert misses.queued() == {}


def test_a_failed_measurement_is_explained():
    vast = make_query("add", "cpu", numel=2**40)
    assert "Out of memory" in misses.measure([vast])[vast]
    assert list(store.load(usable_only=False)["status"]) == ["failed"]


def test_collect_works_off_its_own_devices_part_of_the_queue(cli):
    here, elsewhere = (make_query("gemm", gpu, **SHAPE) for gpu in ("cpu", "L4"))
    misses.enqueue([here, elsewhere])
    assert cli("collect", "--device", "cpu", "--misses")[0] == 0
    assert list(misses.queued().values()) == [elsewhere]
    assert latpred.predict("gemm", gpu="cpu", **SHAPE).source == "measured"


@pytest.mark.parametrize("damage", ["{", "[]", {"version": 2}, {"M": -1}, {"op": "x"}])
def test_a_damaged_entry_is_named(damage):
    misses.enqueue([make_query("gemm", "L4", **SHAPE)])
    [path] = misses.queued()
    entry = json.loads(path.read_text())
    path.write_text(damage if isinstance(damage, str) else json.dumps(entry | damage))
    with pytest.raises(DataError, match=path.name):
        misses.queued()
