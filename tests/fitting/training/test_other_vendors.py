"""A vendor's measured gap, on made-up cards whose arithmetic alone is slower than a law's."""

import dataclasses
from collections import Counter

import pandas as pd
import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.fitting.training import command as training
from latpred.fitting.training.holdouts import HoldOut
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.measurements.sources import corpus
from latpred.measurements.sources.base import Rows
from latpred.predicting.model import model_folder
from made_up import WEIGHTS

SIZES = [round(1.5**power) for power in range(1, 26)]
ARITHMETIC = {"M": 16384, "N": 9984, "K": 4608, "dtype": "fp16"}
READ = {"M": 1, "N": 57344, "K": 8192, "dtype": "fp16"}
NEXT_AMD = dataclasses.replace(resolve_gpu("MI355X"), id="next", compute_capability="gfx1250")


def gemms(gpu, dtype, of_peak=0.8, sizes=SIZES, **labels):
    """4 us, and the longer of the arithmetic at that share of the peak and the bytes at 85%."""
    spec, weight_bytes = resolve_gpu(gpu), 2 if dtype == "fp16" else 1
    rows = pd.DataFrame([(m, n, k) for n, k in WEIGHTS for m in sizes], columns=list("MNK"))
    compute_ms = 2 * rows.prod(axis=1) / spec.peak_tflops(dtype) / 1e9 / of_peak
    moved = weight_bytes * (rows["M"] + rows["N"]) * rows["K"] + 2 * rows["M"] * rows["N"]
    time_ms = 0.004 + compute_ms.clip(lower=moved / spec.mem_bw_gbs / 1e6 / 0.85)
    same = {"op": "gemm", "gpu": gpu, "dtype": dtype, "cache": "cold", "quantize_input": False}
    return rows.assign(gpu_time_ms=time_ms, **same, **labels)


NVIDIA = [gemms(gpu, dtype) for gpu in ("H100", "H200", "L40S") for dtype in ("fp16", "fp8_block")]


def train(*tables):
    rows = schema.check_measurements(pd.concat([*NVIDIA, *tables], ignore_index=True))
    gathered = corpus.gather([Rows(rows, Counter())])
    return training.train(gathered, HoldOut(), Settings(intervals=False)).model


@pytest.fixture(scope="module")
def before():
    return latpred.Predictor(train(), use_measurements=False)


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    shares = {"MI300X": 0.4, "MI355X": 0.2}
    model = train(*(gemms(gpu, "fp8_block", x, backend="aiter") for gpu, x in shares.items()))
    model_folder.save(model, folder := tmp_path_factory.mktemp("amd") / "model")
    return latpred.load(folder, use_measurements=False)


def slowed(before, after, **query):
    old, new = (predictor.predict("gemm", **query) for predictor in (before, after))
    return new.gpu_time_ms / old.gpu_time_ms


@pytest.mark.parametrize(
    ("gpu", "factor"),
    [("MI300X", 2), ("MI325X", 2), ("MI355X", 4), (NEXT_AMD, 8**0.5)],
    ids=["measured", "of its family", "another family", "no family"],
)
def test_a_gap_in_arithmetic_carries_to_another_dtype_and_not_to_a_long_read(
    before, after, gpu, factor
):
    assert slowed(before, after, gpu=gpu, **ARITHMETIC) == pytest.approx(factor, rel=0.2)
    assert slowed(before, after, gpu=gpu, **READ) == pytest.approx(1, abs=0.15)
    p = after.predict("gemm", gpu=gpu, **ARITHMETIC)
    assert p.support == "unseen" and any("this vendor's measured" in note for note in p.notes)
    table = pd.DataFrame([ARITHMETIC] * 3).assign(op="gemm", gpu=[gpu] * 3)
    assert list(after.predict_many(table)["gpu_time_ms"]) == [p.gpu_time_ms] * 3


@pytest.mark.parametrize(
    "gpu", ["B200", dataclasses.replace(resolve_gpu("B200"), id="third", vendor="other")]
)
@pytest.mark.parametrize("dtype", ["fp16", "fp8_block"])
def test_one_vendors_rows_move_no_other_vendors_answer(before, after, gpu, dtype):
    assert slowed(before, after, gpu=gpu, **ARITHMETIC | {"dtype": dtype}) == pytest.approx(1)


def test_a_card_with_rows_of_its_own_is_not_slowed_again(after):
    [row] = gemms("MI300X", "fp8_block", 0.4, [4096]).query("N == 9984 and K == 4608").itertuples()
    shape = {"M": row.M, "N": row.N, "K": row.K, "quantize_input": False}
    p = after.predict("gemm", gpu="MI300X", dtype="fp8_block", **shape)
    assert p.support == "seen" and p.gpu_time_ms == pytest.approx(row.gpu_time_ms, rel=0.08)


def test_a_few_rows_show_no_gap(before):
    few = latpred.Predictor(train(gemms("MI300X", "fp8_block", 0.4, [64, 4096], backend="aiter")))
    assert slowed(before, few, gpu="MI300X", **ARITHMETIC) == pytest.approx(1)


@pytest.mark.parametrize("gpu", ["MI210", "MI300X", "MI325X", "MI355X"])
@pytest.mark.parametrize(
    "query",
    [
        {"op": "gemm", **READ},
        {"op": "gemm", **READ, "dtype": "int8"},
        {"op": "attention", "bs": 64, "seq": 1, "kv_len": 8192, "n_heads": 64, "kv_heads": 8}
        | {"head_dim": 128},
        {"op": "moe", "tokens": 64, "hidden": 4096, "inter": 14336, "experts": 8, "top_k": 2},
    ],
    ids=["weights", "8-bit weights", "cache", "experts"],
)
def test_a_long_read_is_bound_by_bandwidth_on_amds_cards(gpu, query):
    p = latpred.predict(gpu=gpu, **query)
    assert 0.55 < p.bytes / p.gpu_time_ms / 1e6 / resolve_gpu(gpu).mem_bw_gbs < 1
