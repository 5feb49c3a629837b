"""Saying why a prediction is what it is."""

import copy
import dataclasses
import json
import pickle

import pandas as pd
import pytest

import latpred
from latpred.measurements.store import store
from latpred.ops import OPS

DECODE = {"op": "gemm", "M": 1, "N": 28672, "K": 8192, "gpu": "A100"}
FACTORS = ("analytic_ms", "trees_factor", "limit_factor", "calibration_factor")


def product(parts):
    return float(pd.Series([parts[name] for name in FACTORS]).prod())


def test_the_times_at_the_peaks_are_the_datasheets():
    explanation = latpred.predict(**DECODE).explain()
    parts = explanation.parts
    assert parts["compute_ms"] == pytest.approx(2 * 28672 * 8192 / 312e9)
    assert parts["memory_ms"] == pytest.approx(2 * (28672 * 8192 + 28672 + 8192) / 1555e6)
    assert parts["waves"] == pytest.approx(28672 / parts["tile"][1] / 108)
    assert 0.001 < parts["floor_ms"] < 0.005
    assert parts["limit_factor"] == pytest.approx(1) == parts["calibration_factor"]
    for word in ("floor", "compute", "memory", "waves", "trees", "A100-SXM4-80GB"):
        assert word in explanation


@pytest.mark.parametrize("gpu", ["H100", "RTX5090", "MI300X"])
@pytest.mark.parametrize("op", OPS)
def test_every_op_is_explained_by_its_formula_and_its_trees(op, gpu):
    usual = {"gpus": 4, "top_k": 2, "kernel_size": 3, "bs": 4}
    shape = {f.name: usual.get(f.name, 128) for f in OPS[op].fields if f.required}
    prediction = latpred.predict(op, gpu=gpu, **shape)
    parts = prediction.explain().parts
    assert product(parts) == pytest.approx(prediction.gpu_time_ms)
    # A limit only ever raises a real card's time, so wrong trees could not hide in it.
    assert parts["limit_factor"] > 1 - 1e-9 and parts["floor_ms"] <= parts["analytic_ms"]


def test_a_collective_has_its_links_time_and_no_tile():
    parts = latpred.predict("all_reduce", gpu="H100", numel=10**8, gpus=8).explain().parts
    assert parts["link_ms"] == pytest.approx(7 / 8 * 2e8 / 450e6) and parts["tile"] is None


def test_the_quick_path_explains_as_the_plain_one_does():
    explanations = {latpred.predict(**DECODE).explain() for _ in range(40)}
    assert len(explanations) == 1


def test_the_interval_says_what_widened_it():
    seen = latpred.predict("gemm", gpu="H100", M=512, N=4096, K=4096).explain().parts["interval"]
    assert seen == "the errors on shapes of H100-SXM that were held out of training"
    far = latpred.predict("gemm", gpu="H100", M=2**26, N=4097, K=4096).explain().parts["interval"]
    assert "unaligned" in far and "out of range" in far


def test_a_measurement_and_a_calibration_are_named(cli):
    shapes = [{"M": 2**m, "N": 2**n, "K": 4096} for m in range(12) for n in range(11, 16)]
    rows = pd.DataFrame(shapes).assign(op="gemm", gpu="L4", dtype="bf16")
    store.append(rows.assign(gpu_time_ms=1.5 * latpred.predict_many(rows)["gpu_time_ms"]))
    assert cli("calibrate", "--gpu", "L4")[0] == 0
    assert "no model was used" in latpred.predict("gemm", gpu="L4", **shapes[7]).explain()
    explanation = latpred.predict("gemm", gpu="L4", M=96, N=6144, K=4096).explain()
    assert explanation.parts["calibration_factor"] == pytest.approx(1.5, rel=0.05)
    assert "calibration" in explanation.parts["interval"]


def test_a_prediction_is_still_plain_data():
    prediction = latpred.predict(**DECODE)
    assert dataclasses.asdict(prediction) == prediction.to_dict()
    assert len(pickle.dumps(prediction)) < 3000
    for clone in (pickle.loads(pickle.dumps(prediction)), copy.deepcopy(prediction)):
        assert clone == prediction and clone.explain() == prediction.explain()
    with pytest.raises(latpred.LatpredError, match="a copy of a prediction"):
        dataclasses.replace(prediction, gpu_time_ms=1.0).explain()


def test_the_command(cli):
    words = ("predict", "gemm", "M=1", "N=28672", "K=8192", "--gpu", "A100", "--explain")
    assert latpred.predict(**DECODE).explain() in cli(*words)[1]
    answer = json.loads(cli(*words, "--json")[1])
    assert product(answer["explanation"]) == pytest.approx(answer["gpu_time_ms"])
    assert "one query" in cli("predict", "--file", "queries.csv", "--explain")[2]
