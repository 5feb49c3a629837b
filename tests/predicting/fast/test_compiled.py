"""The compiled path against LightGBM's own answer and numpy's, in threads and after a fork."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.fitting.training.boosting import slim
from latpred.measurements import schema
from latpred.ops import OPS
from latpred.predicting import query_table
from latpred.predicting.fast import jit, sum_trees
from latpred.predicting.model import model_folder
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.model.forest import Forest
from latpred.predicting.model.formula import Answer
from latpred.predicting.predictor import selector_of
from random_queries import random_queries


@pytest.fixture(scope="module")
def kernel_models():
    return model_folder.load(model_folder.bundled_folder()).kernel_models


def inputs_near_thresholds(forest, width, rng):
    """Rows that lie on, just above and just below the thresholds, where a slip would show."""
    rows = np.zeros((200, width))
    splits = forest.nodes[np.isfinite(forest.nodes["threshold"])]
    for feature in np.unique(splits["feature"]):
        thresholds = splits["threshold"][splits["feature"] == feature]
        rows[:, feature] = rng.choice(thresholds, 200) * rng.choice([0.999, 1, 1.001], 200)
    return rows


def test_the_bundled_trees_answer_as_lightgbm_does(kernel_models):
    rng = np.random.default_rng(0)
    for model in kernel_models.values():
        for key in rng.permutation(sorted(model.texts))[:3]:
            forest = model.forest(key)
            rows = inputs_near_thresholds(forest, len(model.inputs), rng)
            expected = lightgbm.Booster(model_str=model.texts[key]()).predict(rows)
            np.testing.assert_allclose(sum_trees(forest, rows), expected, atol=1e-9)
            np.testing.assert_allclose(forest.predict(rows), expected, atol=1e-9)


@pytest.mark.parametrize("leaves", [2, 7, 63])
def test_slimming_changes_a_forest_by_its_rounding_alone(leaves):
    rng = np.random.default_rng(leaves)
    rows = rng.integers(1, 60, (2000, 4)).astype(float)
    settings = {"num_leaves": leaves, "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, np.sin(rows).sum(axis=1)), 11)
    slimmed = Forest.parse(slim(booster.model_to_string()))
    np.testing.assert_allclose(sum_trees(slimmed, rows), booster.predict(rows), atol=11 * 0.0005)


@pytest.mark.parametrize("op", OPS)
def test_the_compiled_formula_equals_numpys(op):
    assert jit.is_available()
    what_if = latpred.GpuSpec(
        id="next", sms=200, mem_bw_gbs=9000, l2_mb=150, fp32_tflops=120, bf16_tflops=3000
    )
    rows = pd.concat([random_queries(op, 150, seed=1, gpus=[gpu]) for gpu in ("H100", what_if)])
    for estimator, _, shapes in query_table.by_estimator(
        selector_of(latpred.load()), schema.check_queries(rows)
    ):
        fast, portable = (
            np.array(estimator.many(shapes)),
            Answer(*Evaluator.many(estimator.evaluator, shapes)),
        )
        # A last digit that differs can cross a threshold or a tie between tiles.
        same = np.isclose(fast, np.array(portable), rtol=1e-9).all(axis=0)
        assert same.sum() >= 0.98 * len(shapes) - 1
        np.testing.assert_allclose(fast[0], portable.time_us, rtol=0.03)


def ask(m):
    ops = [{"op": "gemm", "M": m, "N": 4096, "K": 4096}, {"op": "gelu", "numel": 4096 * m}]
    return [latpred.predict(gpu=("L4", "B200")[m % 2], **op).gpu_time_ms for op in ops]


def test_threads_that_start_together_agree_with_one_alone():
    predictor = latpred.load()
    rows = pd.concat([random_queries(op, 40, seed=2, gpus=["A30", "H200"]) for op in OPS])
    with ThreadPoolExecutor(6) as pool:
        tables = list(pool.map(lambda _: predictor.predict_many(rows), range(6)))
        singles = list(pool.map(ask, range(1, 200)))
    assert singles == list(map(ask, range(1, 200)))
    for table in tables:
        pd.testing.assert_frame_equal(table, latpred.predict_many(rows))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_agrees_with_its_parent():
    ask(1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        theirs = pool.map_async(ask, range(1, 20)).get(timeout=60)
    assert theirs == list(map(ask, range(1, 20)))


def test_a_used_predictor_can_be_sent_to_another_process(tmp_path):
    predictor = latpred.load()
    expected = predictor.predict("gemm", M=9, N=512, K=512, gpu="T4").gpu_time_ms
    (tmp_path / "sent").write_bytes(pickle.dumps(predictor))
    code = (
        "import pickle, sys; p = pickle.load(open(sys.argv[1], 'rb'));"
        "print(p.predict('gemm', M=9, N=512, K=512, gpu='T4').gpu_time_ms)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "sent"])
    assert float(printed) == expected


def test_without_llvmlite_numpy_gives_the_same_answer():
    code = (
        "import sys; sys.modules['llvmlite'] = None; import latpred;"
        "ask = lambda: latpred.predict('gemm', M=77, N=5000, K=3000, gpu='H100').gpu_time_ms;"
        "print([ask() for _ in range(20)][-1])"
    )
    expected = latpred.predict("gemm", M=77, N=5000, K=3000, gpu="H100").gpu_time_ms
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(expected)
