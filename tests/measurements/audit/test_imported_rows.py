import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import latpred
from import_samples import REDUCE, TILE_256, benchmark, labelled, save

NO_GEMM = {"M": "", "N": "", "K": ""}
FLASH = "void flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4, cutlass::bfloat16_t>>"
ATTENTION = NO_GEMM | {"kernel_family": "flash_attn", "kernel_name": FLASH, "seq": 1024}
ATTENTION |= {"n_heads": 32, "kv_heads": 8, "head_dim": 128}
ATTENTION |= {"launch_grid_size": 256, "dram_bytes_sum": 15e6}
ADD = NO_GEMM | {"kernel_family": "elementwise", "op_type": "residual", "numel": 2**22}
ADD |= {"kernel_name": "vectorized_elementwise_kernel<8, CUDAFunctor_add<c10::BFloat16>>"}
ADD |= {"launch_grid_size": 4096, "dram_bytes_sum": 17e6, "gpu_time_duration_ms": 0.02}
BIG = {"M": 8192, "kernel_name": TILE_256, "launch_grid_size": 2048, "gpu_time_duration_ms": 4.8}
SMALL = {"N": 2048, "K": 2048, "launch_grid_size": 32, "gpu_time_duration_ms": 0.004}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: latpred.read(save(tmp_path, labelled(*rows)), **options)


@pytest.mark.parametrize(
    ("row", "cache"),
    [
        ({}, "cold"),
        ({"launch_grid_size": 384}, "cold"),  # split-K
        ({"launch_grid_size": "", "dram_bytes_sum": ""}, "cold"),
        ({"kernel_name": "nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "launch_grid_size": 108}, "cold"),
        (BIG | {"dram_bytes_sum": 4e9}, "cold"),  # ten times what it holds
        (SMALL | {"dram_bytes_sum": 0}, "warm"),  # in L2, and faster than DRAM
        (ATTENTION, "cold"),
        (ADD, "cold"),
    ],
)
def test_good_rows_pass(read, row, cache):
    assert read(row).rows[["status", "cache"]].to_numpy().tolist() == [["ok", cache]]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"gpu_time_duration_ms": 0.02}, "Faster than the GPU's memory allows: it needs at least"),
        (BIG | {"gpu_time_duration_ms": 1}, "Faster than the GPU's arithmetic"),
        ({"dram_bytes_sum": 400e6}, "it holds 134 MB, but the kernel moved 400 MB"),
        ({"dram_bytes_sum": 30e6}, "it holds 134 MB, but the kernel moved 30 MB"),
        (BIG | {"dram_bytes_sum": 12e9}, "the GPU or a unit is wrong"),
        ({"launch_grid_size": 64}, "it makes 128 tiles of 64x64, but the grid has 64 blocks"),
        ({"launch_grid_size": 200}, "A grid that cannot belong"),
        (ATTENTION | {"launch_grid_size": 32}, "it makes 256 blocks"),
        (ADD | {"numel": 2**21}, "too few elements"),
    ],
)
def test_wrong_rows_are_kept_and_explained(read, row, words):
    (reason,) = read(row).quarantined["reason"]
    assert words in reason


def test_a_shape_of_the_same_file_is_suggested_only_if_the_grid_agrees_too(read):
    rows = read({}, {"N": 1024}, {"N": 1024, "launch_grid_size": 48}).rows
    assert rows["status"].tolist() == ["ok", "quarantined", "quarantined"]
    assert "counters fit M=1, N=8192, K=8192" in rows["reason"][1]
    assert "counters fit" not in rows["reason"][2]


@given(st.tuples(*[st.integers(1, 30_000)] * 3), st.integers(1, 4), st.floats(0, 1))
def test_no_possible_gemm_is_flagged(tmp_path_factory, sizes, slices, reread):
    m, n, k = sizes
    down, across = math.ceil(m / 128), math.ceil(n / 256)
    least, most = 2 * (m * k + n * k + m * n), 2 * (m * k * across + n * k * down + m * n)
    dram = least + reread * (most - least)
    row = {"M": m, "N": n, "K": k, "kernel_name": TILE_256, "dram_bytes_sum": round(dram)}
    row["launch_grid_size"] = down * across * (slices if k > 256 else 1)
    row["gpu_time_duration_ms"] = 0.002 + max(2 * m * n * k / 312e9, dram / 1555e6)
    assert latpred.read(save(tmp_path_factory.getbasetemp(), labelled(row))).quarantined.empty


@pytest.mark.parametrize("verdict", [{"ok": False}, {"corr": {"ok": False}}])
def test_a_failed_correctness_check_is_quarantined(tmp_path, verdict):
    rows = latpred.read(save(tmp_path, benchmark() + benchmark(**verdict))).rows
    assert rows["status"].tolist() == ["ok", "quarantined"]
    assert "correctness" in rows["reason"][1]


def test_every_family_is_mapped_or_counted(read):
    scalar = ADD | {"kernel_name": "vectorized_elementwise_kernel<4, CUDAFunctorOnSelf_add<float>>"}
    others = [scalar, ADD | {"kernel_family": "cast"}, NO_GEMM, {"gpu_time_duration_ms": 0}]
    reading = read({"held_out": "true"}, ATTENTION, ADD, *others)
    assert reading.usable["op"].tolist() == ["gemm", "attention", "add"]
    assert reading.usable["held_out"].tolist() == [True, False, False]
    assert set(reading.usable["model"]) == {"Net-7B"}
    assert len(reading.skipped) == 4


def test_split_k_reductions_join_their_gemms_in_order(read):
    reduce = {"kernel_family": "splitk_reduce", "kernel_name": REDUCE}
    times = [{**reduce, "gpu_time_duration_ms": time_ms} for time_ms in (0.004, 0.006)]
    assert read({}, {}, *times).rows["gpu_time_ms"].tolist() == pytest.approx([0.109, 0.111])


def test_the_kernels_name_corrects_a_dtype_that_the_gpu_lacks(read):
    turing = {"gpu": "RTX2080Ti", "gpu_time_duration_ms": 0.3}
    reading = read(turing | {"kernel_name": "turing_fp16_s1688gemm_fp16_64x64_ldg8_tn"}, turing)
    assert reading.usable["dtype"].tolist() == ["fp16"]
    assert reading.skipped == {"RTX2080Ti has no bf16 units": 1}


def test_the_option_picks_the_variant_of_a_short_name(read):
    assert read({}).rows["gpu"][0] == "A100-SXM4-40GB"
    assert read({}, gpu="A100-80GB").rows["gpu"][0] == "A100-SXM4-80GB"


def test_the_real_mislabelled_table(shared):
    rows = latpred.read(shared / "files/kernels_labeled/a100_sweep.csv").rows
    assert rows["status"].tolist() == ["quarantined"] * 100
    for blocks, shape in ((160, "N=10240, K=8192"), (1344, "N=28672, K=8192")):
        assert all(shape in reason for reason in rows["reason"][rows["blocks"] == blocks])
