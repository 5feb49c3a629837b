"""The splits must not leak, and the report must say what was scored."""

import json

import numpy as np
import pandas as pd
import pytest

from latpred.core.catalog import resolve_gpu
from latpred.errors import LatpredError
from latpred.fitting import scoring
from latpred.fitting.evaluation import command as evaluation
from latpred.fitting.evaluation import report, splits
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.measurements.sources import corpus
from latpred.measurements.sources.base import Rows
from made_up import gemms

GPUS = (*splits.FOUR_GPUS, "H200-SXM", "B300", "RTX4090")


@pytest.fixture(scope="module")
def rows():
    tables = [gemms(GPUS, origin="aiconfigurator", backend=name) for name in ("sglang", "vllm")]
    return corpus.gather([Rows(schema.check_measurements(pd.concat(tables)), {})]).rows["gemm"]


def pairs(table):
    return set(zip(table["N"], table["K"], strict=True))


@pytest.mark.parametrize(("seed", "plain"), [(0, False), (1, False), (0, True)])
def test_a_held_out_shape_is_gone_from_every_gpu_and_backend(rows, seed, plain):
    (fold,) = splits.unseen_shapes(plain=plain)("gemm", rows, seed)
    assert len(pairs(fold.test)) == 2 and len(pairs(fold.train)) == 8
    assert not pairs(fold.test) & pairs(fold.train)
    assert set(fold.test["gpu"]) == set(splits.FOUR_GPUS) and len(fold.test) == 4 * 2 * 5
    assert fold.train["backend"].isna().all() == plain


def test_a_held_out_family_takes_its_siblings(rows):
    gone = [set(GPUS) - set(fold.train["gpu"]) for fold in splits.unseen_family()("gemm", rows, 0)]
    assert gone == [
        {"A100-SXM4-80GB"},
        {"H100-SXM", "H200-SXM"},
        {"L40S", "RTX4090"},
        {"B200", "B300"},
    ]


def test_a_held_out_vendor_takes_all_of_its_cards():
    table = schema.check_measurements(gemms(("A40", "MI210", "MI300X"), origin="collect"))
    (fold,) = splits.other_vendor("gemm", table, 0)
    assert set(fold.train["gpu"]) == {"A40"} and set(fold.test["gpu"]) == {"MI210", "MI300X"}


def test_beyond_the_range_trains_on_nothing_as_large(rows):
    (fold,) = splits.beyond_the_range()("gemm", rows, 0)
    assert fold.train["M"].max() < 8192 == fold.test["M"].min()


def test_errors_by_hand():
    scored = pd.DataFrame({"measured_ms": [1.0, 2.0], "gpu_time_ms": [1.1, 1.0]})
    scored = scored.assign(low_ms=[0.99, 0.8], high_ms=[1.21, 1.2], baseline_ms=[2.0, 2.0])
    expected = {"rows": 2, "mape": 30, "median": 30, "p90": 46, "coverage": 50, "width": 30}
    assert scoring.errors(scored) == expected | {"high_over_low": 1.36, "baseline_mape": 50}


def test_the_baseline_by_hand(rows):
    row = rows.query("gpu == 'H100-SXM' and M == 8192 and N == 1280 and K == 1536")[:1]
    compute_ms = 2 * 8192 * 1280 * 1536 / (resolve_gpu("H100").fp16_tflops * 1e9)
    assert scoring.features.baseline_ms(row) == pytest.approx(compute_ms / 0.8 + 0.003)


def test_a_report_of_a_split_and_a_curve(rows, tmp_path):
    (fold,) = splits.beyond_the_range()("gemm", rows, 0)
    curve = next(splits.calibration("gemm", rows, 0))
    curve.reveal = (8, 16)
    named = (("beyond", fold), ("calibration", curve))
    scored = pd.concat(
        [evaluation.score_fold(name, f, Settings(intervals=False)) for name, f in named]
    )
    report.write(scored, ["A note."], 0, tmp_path)
    means = json.loads((tmp_path / "evaluation.json").read_text())["means"]
    counts = [(line["split"], line["rows"]) for line in means]
    assert counts == [("beyond", 40), ("calibration-8", 42), ("calibration-16", 34)]
    assert np.all([line["mape"] < line["baseline_mape"] for line in means])
    text = (tmp_path / "evaluation.md").read_text()
    assert "A note." in text and "## calibration-16" in text and "| gemm | L40S | 10 |" in text


def test_an_unknown_split_is_refused():
    with pytest.raises(LatpredError, match="Did you mean shapes"):
        evaluation.select(["shape"])


def test_an_op_selects_the_splits_that_score_it():
    assert evaluation.select([], ["moe"]) == ["moe", "vendors-unseen", "vendors-shapes"]
    assert evaluation.select(["shapes"], ["attention"]) == ["shapes"]
    with pytest.raises(LatpredError, match="scores only gemm"):
        evaluation.select(["beyond"], ["attention"])
    with pytest.raises(LatpredError, match="No split scores all_reduce"):
        evaluation.select([], ["all_reduce"])
