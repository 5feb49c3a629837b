"""Ranking Triton's matmul with no measurements."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latpred
from latpred.core.catalog import listed_gpus, resolve_gpu
from latpred.errors import QueryError

NAMES = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
LARGE = {"M": 4096, "N": 4096, "K": 4096}


def config(*values, **more):
    return dict(zip(NAMES, values, strict=True)) | more


def one(values, gpu="H100", **shape):
    return latpred.rank("gemm", [config(*values)], gpu=gpu, **LARGE | shape).iloc[0]


@pytest.mark.parametrize("gpu", ["A100", "H100", "L40S", "B200"])
def test_a_large_product_wants_large_tiles_and_a_decode_thin_ones(gpu):
    large = latpred.rank("gemm", gpu=gpu, **LARGE).iloc[0]
    thin = latpred.rank("gemm", gpu=gpu, M=1, N=4096, K=4096).iloc[0]
    assert large["BLOCK_M"] * large["BLOCK_N"] >= 64 * 128
    assert thin["BLOCK_M"] <= 64 and thin["BLOCK_N"] <= 64 and thin["BLOCK_K"] >= 64


def test_the_result_keeps_positions_and_puts_what_cannot_launch_last():
    configs = [config(256, 256, 128, 8, 4), config(32, 32, 32, 4, 2), config(128, 128, 64, 4, 3)]
    ranked = latpred.rank("gemm", configs, gpu="H100", **LARGE)
    assert ranked.index.tolist() == [2, 1, 0] and ranked["fits"].tolist() == [True, True, False]
    assert ranked.loc[0, "gpu_time_ms"] == np.inf and "shared memory" in ranked.loc[0, "why_not"]
    assert set(ranked["support"]) == {"unseen"} and "not been checked" in ranked.attrs["notes"][0]


# What Triton 3.9 compiles an fp16 matmul to: its shared memory, and by its registers, the blocks
# that an SM holds.
@pytest.mark.parametrize(
    ("gpu", "values", "K", "shared_bytes", "blocks"),
    [
        ("A100", (128, 256, 64, 8, 3), 4096, 98304, 1),
        ("A100", (128, 128, 32, 4, 3), 4096, 32768, 2),
        ("A100", (64, 128, 64, 4, 3), 4096, 49152, 3),
        ("H100", (128, 256, 64, 8, 3), 4096, 147456, 1),
        ("H100", (128, 128, 32, 4, 3), 4096, 49152, 3),
        ("H100", (16, 128, 128, 8, 3), 4096, 73728, 3),
        ("H100", (64, 64, 256, 8, 3), 4097, 65536, 1),
        ("MI300X", (128, 64, 32, 8, 5), 4096, 49152, 1),
    ],
)
def test_resources_are_the_compilers(gpu, values, K, shared_bytes, blocks):
    ranked = one(values, gpu, K=K)
    assert (ranked["shared_kb"] * 1024, ranked["blocks_per_sm"]) == (shared_bytes, blocks)


@pytest.mark.parametrize(
    ("gpu", "values", "words"),
    [
        ("A100", (128, 256, 64, 8, 5), "163 KB of shared memory"),
        ("RTX4090", (128, 256, 64, 8, 4), "99 KB of shared memory"),
        ("MI300X", (128, 256, 64, 8, 3), "64 KB of shared memory"),
        ("H100", (256, 256, 32, 4, 2), "registers"),
        ("H100", (64, 64, 32, 64, 2), "threads"),
        ("H100", (96, 64, 32, 4, 2), "powers of two"),
        ("H100", (64, 64, 8, 4, 2), "BLOCK_K must be at least 16"),
    ],
)
def test_what_cannot_run_says_why(gpu, values, words):
    ranked = one(values, gpu)
    assert not ranked["fits"] and words in ranked["why_not"]


def test_wider_dtypes_need_more_shared_memory():
    assert one((128, 256, 64, 8, 3), dtype="fp16")["fits"]
    assert not one((128, 256, 64, 8, 3), dtype="tf32")["fits"]


def test_one_tile_past_a_full_wave_costs_most_of_another():
    full, over = (one((128, 256, 64, 8, 3), M=128 * rows, N=256) for rows in (132, 133))
    assert (full["waves"], over["waves"]) == (1, 133 / 132)
    assert over["gpu_time_ms"] > 1.35 * full["gpu_time_ms"]


def test_stages_hide_latency_where_one_block_has_an_sm_to_itself():
    times_ms = [one((64, 64, 32, 4, stages), M=512, N=512)["gpu_time_ms"] for stages in (1, 2, 4)]
    assert times_ms[0] > times_ms[1] > 1.5 * times_ms[2]


def test_splitting_k_helps_only_a_product_with_few_tiles():
    configs = [config(64, 64, 64, 4, 4, SPLIT_K=split) for split in (1, 8)]
    assert latpred.rank("gemm", configs, gpu="A100", M=64, N=256, K=32768).index[0] == 1
    assert latpred.rank("gemm", configs, gpu="A100", **LARGE).index[0] == 0


def test_an_odd_row_is_slower_and_noted():
    odd = latpred.rank("gemm", gpu="A100", **LARGE | {"K": 4095})
    assert odd["gpu_time_ms"].min() > 2 * one((128, 128, 64, 4, 3), "A100")["gpu_time_ms"]
    assert any("multiple of 16" in note for note in odd.attrs["notes"])


@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize("side", ["N", "K"])
def test_the_interval_holds_for_a_size_whose_alignment_the_compiler_may_not_know(gpu, side):
    # Passed at run time, 4104 compiles to the same kernel as 4103 does.
    even, odd = (latpred.rank("gemm", gpu=gpu, **LARGE | {side: size}) for size in (4104, 4103))
    assert (even["high_ms"].sort_index() >= 1.9 * odd["gpu_time_ms"].sort_index()).all()


def test_a_batch_is_priced_as_its_tiles():
    values = config(128, 128, 64, 4, 3)
    batched = latpred.rank("bmm", [values], gpu="H100", bs=32, M=1024, N=1024, K=512).iloc[0]
    assert batched["waves"] == 32 * 8 * 8 / (132 * 2)


sizes = st.integers(1, 2**15)


@given(st.sampled_from(sorted(listed_gpus())), sizes, sizes, sizes)
def test_on_any_card_the_order_holds_and_nothing_beats_the_peak(gpu, M, N, K):
    ranked, spec = latpred.rank("gemm", gpu=gpu, M=M, N=N, K=K), resolve_gpu(gpu)
    fitting = ranked[ranked["fits"]]
    assert len(fitting) and ranked["gpu_time_ms"].is_monotonic_increasing
    assert (fitting["low_ms"] <= fitting["gpu_time_ms"]).all()
    assert (fitting["gpu_time_ms"] < fitting["high_ms"]).all()
    # Retail cards boost past their datasheets.
    peak_ms = 2 * M * N * K / spec.peak_tflops(spec.default_dtype) / 1e9
    assert fitting["gpu_time_ms"].min() > peak_ms / 1.2


@given(sizes, sizes, st.integers(1, 512), st.sampled_from("MNK"))
def test_four_times_the_size_is_never_faster(M, N, steps, grown):
    shape = {"M": M, "N": 64 * -(-N // 64), "K": 64 * steps}
    before, after = (
        latpred.rank("gemm", gpu="H100", **shape | {grown: shape[grown] * factor}).sort_index()
        for factor in (1, 4)
    )
    assert (after["gpu_time_ms"] >= 0.99 * before["gpu_time_ms"]).all()


def test_every_form_of_configurations_gives_the_same_times():
    triton = pytest.importorskip("triton")
    plain = [config(64, 64, 32, 4, 3), config(128, 128, 64, 8, 4)]
    tutorial = [
        triton.Config(
            {f"BLOCK_SIZE_{side}": each[f"BLOCK_{side}"] for side in "MNK"} | {"GROUP_SIZE_M": 8},
            num_warps=each["num_warps"],
            num_stages=each["num_stages"],
        )
        for each in plain
    ]
    defaults = [
        {"BM": 64, "BN": 64, "BK": 32},
        {"BM": 128, "BN": 128, "BK": 64} | config(*[None] * 3, 8, 4),
    ]
    defaults[1] = {key: value for key, value in defaults[1].items() if value}
    expected = latpred.rank("gemm", plain, gpu="H100", **LARGE)["gpu_time_ms"].tolist()
    for configs in (tutorial, iter(tutorial), defaults, pd.DataFrame(plain).astype(float)):
        assert (
            latpred.rank("gemm", configs, gpu="H100", **LARGE)["gpu_time_ms"].tolist() == expected
        )


def test_a_frame_keeps_its_index_its_columns_and_its_measured_times():
    frame = pd.DataFrame([config(32, 32, 32, 4, 2), config(128, 128, 64, 4, 3)], ["slow", "quick"])
    frame = frame.assign(**LARGE, gpu_time_ms=[2.0, 0.3], registers=[11, 22])
    before = frame.copy()
    ranked = latpred.rank("gemm", frame, gpu="H100", M=4096)
    assert ranked.index.tolist() == ["quick", "slow"] and frame.equals(before)
    assert ranked["measured_ms"].tolist() == [0.3, 2.0]
    assert ranked["input_registers"].tolist() == [22, 11]
    again = latpred.rank("gemm", ranked, gpu="A100")
    assert again["measured_ms"].tolist() == [0.3, 2.0] and list(again) == list(ranked)


def test_an_earlier_rankings_columns_are_not_called_unused():
    first = latpred.rank("gemm", gpu="H100", **LARGE)
    assert latpred.rank("gemm", first, gpu="H100", **LARGE).attrs == first.attrs


def test_the_shape_may_narrow_the_usual_configurations():
    assert set(latpred.rank("gemm", gpu="H100", BLOCK_K=32, **LARGE)["BLOCK_K"]) == {32}


def test_a_parameter_that_the_formula_lacks_is_not_dropped_silently():
    configs = [config(64, 64, 32, 4, 3, num_ctas=ctas) for ctas in (1, 2)]
    with pytest.warns(UserWarning, match="num_ctas was not used"):
        latpred.rank("gemm", configs, gpu="H100", **LARGE)


@pytest.mark.parametrize(
    ("op", "configs", "shape", "words"),
    [
        ("gemm", [], LARGE, "from 1 to"),
        ("gemm", "configs.csv", LARGE, "must be a DataFrame"),
        ("gemm", [(64, 64, 32)], LARGE, "Configuration 0 must be a dict"),
        ("gemm", [{"BLOCK_M": 64, "BLOCK_N": 64}], LARGE, "needs BLOCK_K"),
        ("gemm", [config(64, 64, 32, 4, 3), {"BLOCK_M": 64}], LARGE, "1 has no BLOCK_N"),
        ("gemm", [config(64, 64, 32, 4, 3), config(64, "x", 32, 4, 3)], LARGE, "1: BLOCK_N='x'"),
        ("gemm", [config(64, 64, 32, 4, 3, M=5)], LARGE, "M=4096 differs"),
        ("gemm", [{"BM": 64, "BN": 64, "BK": 32, "num_stage": 8}], LARGE, "mean num_stages"),
        ("gemm", None, LARGE | {"BLOCK_K": 512}, "No usual configuration has BLOCK_K=512"),
        ("gemm", None, {"M": 1, "N": 1}, "needs K"),
        ("gemm", None, LARGE | {"seq": 1}, "no field 'seq'"),
        ("softmax", None, {"rows": 1, "hidden": 1}, "like='softmax'"),
        ("gemn", None, LARGE, "Did you mean gemm"),
    ],
)
def test_bad_input_is_named(op, configs, shape, words):
    with pytest.raises(QueryError, match=words):
        latpred.rank(op, configs, gpu="H100", **shape)


def test_predict_points_a_tile_to_rank():
    with pytest.raises(QueryError, match="`rank` prices"):
        latpred.predict("gemm", gpu="H100", **LARGE, BLOCK_M=64)
