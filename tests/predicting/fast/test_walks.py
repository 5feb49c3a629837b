"""Both compiled walks against LightGBM, on varied forests, and tables against single calls."""

import subprocess
import sys

import lightgbm
import numpy as np
import pytest

import latpred
from latpred.measurements import schema
from latpred.ops import OPS
from latpred.predicting import query_table
from latpred.predicting.fast import CompiledEvaluator, jit, sum_trees
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.model.forest import Forest
from latpred.predicting.model.graph import FormulaGraph, Tracer
from latpred.predicting.predictor import default_predictor, selector_of
from random_queries import random_queries


def trained(leaves, features, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(-40, 40, (1500, features)).astype(float)
    settings = {"num_leaves": leaves, "min_data_in_leaf": 2, "verbosity": -1, "num_threads": 1}
    targets = np.sin(rows / 9).sum(axis=1)
    return lightgbm.train(settings, lightgbm.Dataset(rows, targets), 5), rows


def trees_alone(forest, features):
    """An evaluator whose one output is the forest's, for its arguments as the features."""
    names = [f"x{at}" for at in range(features)]
    nodes = [*(("input", name) for name in names), ("trees", *range(features))]
    return CompiledEvaluator(FormulaGraph(nodes, {"sum": features}), names, None, forest)


@pytest.fixture(params=["as this processor does", "without AVX-512"])
def instruction_set(request, monkeypatch):
    if request.param == "without AVX-512":
        monkeypatch.setattr(jit, "has_avx512", lambda: False)


# The last two overflow one layout, and then both.
@pytest.mark.parametrize(("leaves", "features"), [(2, 1), (31, 5), (63, 70), (256, 70), (400, 5)])
def test_both_walks_answer_as_lightgbm_does(leaves, features, instruction_set):
    booster, rows = trained(leaves, features, seed=leaves)
    forest = Forest.parse(booster.model_to_string())
    # Thresholds lie halfway between the training rows, so these fall right on them.
    rows = np.concatenate([rows[:300], rows[:300] + 0.5, rows[:5] * 1e300])
    expected = booster.predict(rows)
    np.testing.assert_allclose(sum_trees(forest, rows), expected, atol=1e-12)
    evaluator = trees_alone(forest, features)
    np.testing.assert_allclose(evaluator.many(rows)[0], expected, atol=1e-12)
    singles = [evaluator.one(*row)[0] for row in rows[::20].tolist()]
    np.testing.assert_allclose(singles, expected[::20], atol=1e-12)


def test_weighted_forests_add_up_with_stumps_and_with_none():
    (a, rows), (b, _) = trained(7, 5, seed=0), trained(40, 5, seed=1)
    stump = Forest.parse("tree\nTree=0\nleaf_value=0.25\nend of trees")
    first, second = (Forest.parse(each.model_to_string()) for each in (a, b))
    for parts, expected in [
        ([(first, 0.3), (stump, 2.0), (second, -9.0)], 0.3 * a.predict(rows) - 9 * b.predict(rows)),
        ([(stump, 2.0)], np.zeros(len(rows))),
        ([], np.full(len(rows), -0.5)),
    ]:
        forest = Forest.weighted_sum(parts)
        np.testing.assert_allclose(sum_trees(forest, rows), expected + 0.5, atol=1e-12)
        assert (trees_alone(forest, 5).many(rows)[0] == sum_trees(forest, rows)).all()


@pytest.mark.parametrize("op", ["gemm", "attention", "rms_norm"])
def test_a_long_table_equals_its_single_calls_to_the_last_bit(op):
    rows = schema.check_queries(random_queries(op, 4700, seed=3, gpus=["H100"]))
    for estimator, _, shapes in query_table.by_estimator(selector_of(latpred.load()), rows):
        table = np.array(estimator.many(shapes)).T
        np.testing.assert_array_equal(table, [estimator.one(shape) for shape in shapes.tolist()])


@pytest.mark.parametrize("op", OPS)
def test_the_first_answers_in_python_equal_the_compiled_ones_to_the_last_bit(op):
    rows = schema.check_queries(random_queries(op, 30, seed=4, gpus=["H100", "A10"]))
    for estimator, _, shapes in query_table.by_estimator(selector_of(default_predictor()), rows):
        evaluator = estimator.evaluator
        evaluator.many(shapes)  # from here on, single calls are compiled too
        for shape in shapes.tolist():
            assert Evaluator.one(evaluator, *shape) == evaluator.one(*shape)


def test_python_gives_the_infinities_that_machine_code_does():
    xp = Tracer()
    x = xp.input("x")
    outputs = [1 / x, xp.log(x), xp.exp(1e3 + x), xp.sqrt(x - 1), xp.ceil(1 / x), xp.power(x, -1)]
    graph = xp.graph({str(at): output for at, output in enumerate(outputs)})
    evaluator = CompiledEvaluator(graph, ["x"], None, Forest.weighted_sum([]))
    expected = [np.inf, -np.inf, np.inf, np.nan, np.inf, np.inf]
    np.testing.assert_array_equal(Evaluator.one(evaluator, 0.0), expected)
    np.testing.assert_array_equal(np.ravel(evaluator.many(np.zeros((1, 1)))), expected)


def test_a_process_with_one_question_compiles_nothing():
    code = (
        "import sys, latpred; latpred.predict('gemm', M=77, N=5000, K=3000, gpu='H100');"
        "print('llvmlite' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_threshold_may_be_infinite_but_must_be_a_number():
    tree = "tree\nTree=0\nsplit_feature=0 0\nthreshold=inf {}\nleft_child=1 -1\nright_child=-3 -2\n"
    tree += "leaf_value=1 2 4\nend of trees"
    rows = np.array([[0.0], [7.0], [np.inf]])
    assert sum_trees(Forest.parse(tree.format(5)), rows).tolist() == [1, 2, 2]
    with pytest.raises(ValueError, match="threshold that is not a number"):
        Forest.parse(tree.format("nan"))
