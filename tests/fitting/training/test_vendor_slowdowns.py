"""A vendor's measured gap, on made-up cards that are slower than a law by known factors."""

import dataclasses
from collections import Counter

import pandas as pd
import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.fitting.training import command as training
from latpred.fitting.training import vendor_slowdowns
from latpred.fitting.training.holdouts import HoldOut
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.measurements.sources import corpus
from latpred.measurements.sources.base import Rows
from latpred.predicting.model import model_folder
from made_up import gemms

SHAPE = {"M": 32768, "N": 5376, "K": 4608}
SIZES = range(64, 2049, 128)
AMD_FAMILIES = ("MI300X", "MI355X")


def checked(*tables):
    return schema.check_measurements(pd.concat(tables, ignore_index=True))


@pytest.fixture(scope="module")
def nvidia():
    rows = gemms(["H100"], sizes=SIZES)
    return pd.concat([rows, rows.assign(dtype="fp8_block")])


def train(*tables):
    gathered = corpus.gather([Rows(checked(*tables), Counter())])
    return training.train(gathered, HoldOut(), Settings(intervals=False)).model


@pytest.fixture(scope="module")
def before(nvidia):
    return latpred.Predictor(train(nvidia), use_measurements=False)


def slower(before, gpu, factor, sizes=SIZES):
    rows = gemms([gpu], sizes=sizes).assign(dtype="fp8_block").drop(columns="gpu_time_ms")
    times_ms = factor * before.predict_many(rows)["gpu_time_ms"]
    return rows.assign(gpu_time_ms=times_ms, backend="aiter")


@pytest.fixture(scope="module")
def model(nvidia, before):
    return train(nvidia, slower(before, "MI300X", 1.4), slower(before, "MI355X", 3.0))


NEXT_AMD = dataclasses.replace(resolve_gpu("MI355X"), id="next", compute_capability="gfx1250")


@pytest.mark.parametrize(
    ("gpu", "factor"),
    [
        ("MI300X", 1.4),
        ("MI325X", 1.4),  # of the same family
        ("MI355X", 2.2),  # capped at the median of the two
        (NEXT_AMD, (1.4 * 2.2) ** 0.5),
        ("B200", 1),
        (dataclasses.replace(NEXT_AMD, vendor="other"), 1),
    ],
)
def test_a_gap_in_one_dtype_carries_to_another(model, before, tmp_path, gpu, factor):
    model_folder.save(model, tmp_path / "model")
    after = latpred.load(tmp_path / "model")
    old, new = (p.predict("gemm", gpu=gpu, dtype="fp16", **SHAPE) for p in (before, after))
    assert new.gpu_time_ms / old.gpu_time_ms == pytest.approx(factor, rel=5e-3)
    assert any(f"scaled by {factor:.2f}" in note for note in new.notes) == (factor != 1)
    assert new.support == "unseen"
    table = pd.DataFrame([SHAPE] * 3).assign(op="gemm", dtype="fp16", gpu=[gpu] * 3)
    assert list(after.predict_many(table)["gpu_time_ms"]) == [new.gpu_time_ms] * 3


def test_the_vendors_own_head_is_not_scaled_again(model, before):
    old, new = (
        p.predict("gemm", gpu="MI300X", dtype="fp8_block", **SHAPE | {"M": 1024})
        for p in (before, latpred.Predictor(model))
    )
    assert new.gpu_time_ms / old.gpu_time_ms == pytest.approx(1.4, rel=0.05)


def test_a_few_rows_of_one_family_leave_the_vendors_others_scaled(nvidia, before):
    few = slower(before, "MI300X", 1.4, sizes=[64, 128]).assign(dtype="fp16", backend=None)
    after = latpred.Predictor(train(nvidia, slower(before, "MI355X", 3.0), few))
    measured, other = (after.predict("gemm", gpu=g, dtype="fp16", **SHAPE) for g in AMD_FAMILIES)
    assert not any("another vendor" in note for note in measured.notes)
    assert any("scaled by 3.00" in note for note in other.notes)


def test_a_few_rows_show_no_gap(model, before):
    few = checked(slower(before, "MI300X", 1.4, sizes=[64, 128]))
    assert vendor_slowdowns.measure(model, {"gemm": few}) == {}


@pytest.mark.parametrize(
    ("op", "shape", "scaled"),
    [
        ("gemm", SHAPE, True),
        ("attention", {"bs": 4, "seq": 2048, "n_heads": 32, "head_dim": 128}, True),
        ("rms_norm", {"rows": 8192, "hidden": 4096}, False),
        ("gemm", SHAPE | {"dtype": "fp8_block"}, False),
    ],
)
def test_the_bundled_model_scales_only_amds_unmeasured_library_kernels(op, shape, scaled):
    notes = latpred.predict(op, gpu="MI300X", **shape).notes
    assert any("is scaled by" in note for note in notes) == scaled
