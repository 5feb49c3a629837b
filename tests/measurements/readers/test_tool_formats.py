"""TunableOp, cutlass_profiler, ncu's summary, nsys and NVBench. Every time here is made up."""

import json
from pathlib import Path

import pytest

import latpred
from import_samples import REDUCE, TILE_64, ncu_wide, nvtx, save
from latpred import LatpredError
from tool_samples import cells, cutlass, nsys, nvbench, summary

FAULTS = Path(__file__).parent / "faults"
SQUARE = "gemm M=1 N=8192 K=8192"


@pytest.fixture
def read(tmp_path):
    return lambda text, **options: latpred.read(save(tmp_path, text), **options)


def test_tunableop_keys_run_n_m_k():
    reading = latpred.read(FAULTS / "tunableop.csv", gpu="MI300X")
    assert cells(reading, "M", "N", "K", "layout", "dtype", "gpu_time_ms", "line") == [
        [32, 6144, 4096, "nt", "fp16", 0.0215, 3],
        [2048, 6144, 4096, "nt", "bf16", 0.195, 4],
    ]
    assert (reading.format, reading.skipped) == ("tunableop", {"no time was recorded": 1})


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("GemmTunableOp_float_NT,nt_512_256_64", {"layout": "tn", "M": 256, "dtype": "fp32"}),
        ("GemmTunableOp_tf32_NN,nn_512_256_64", {"layout": "nn", "dtype": "tf32"}),
        ("GemmAndBiasTunableOp_Half_TN,tn_512_256_64_ld_64_64_512", {"bias": 1}),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_8_16_64_B_12_ld_64_64_8", {"op": "bmm", "bs": 12}),
        (
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_BFloat16_TN,"
            "tn_512_256_64_ld_64_64_512_rw_1_bias_None",
            {"dtype": "fp8", "quantize_input": 0, "bias": 0},
        ),
    ],
)
def test_each_tunable_operator(read, entry, expected):
    text = f"{entry},Default,0.02,BLAS_PARAMS: {{ function: matmul, M: 512 }}\n"
    (row,) = read(text, gpu="MI300X").usable.to_dict("records")
    assert {name: row[name] for name in expected} == expected


def test_tunableop_as_a_spreadsheet_saves_it(read):
    text = (FAULTS / "tunableop.csv").read_text().replace(",", ";").replace("0.", "0,")
    assert cells(read("Tuned\r\n" + text, gpu="MI300X"), "gpu_time_ms") == [[0.0215], [0.195]]


def test_what_a_tunableop_file_cannot_give(read):
    with pytest.raises(LatpredError, match="names no GPU"):
        latpred.read(FAULTS / "tunableop.csv")
    with pytest.raises(LatpredError, match=r"line 2: it was tuned on gfx942, but MI210"):
        latpred.read(FAULTS / "tunableop.csv", gpu="MI210")
    with pytest.raises(LatpredError, match="line 1: it must start with an operator and a key"):
        read("GemmTunableOp_Half_TN,tn_6144_32,Default,0.1\n", gpu="MI300X")
    untuned = "GemmTunableOp_Half_TN,tn_8_8_8\nGemmTunableOp_double_TN,tn_8_8_8,Default,1\n"
    assert read(untuned).skipped == {"no time was recorded": 1, "dtype double": 1}


def test_cutlass_profiler():
    reading = latpred.read(FAULTS / "cutlass-profiler.csv", gpu="A100")
    expected = [4096, 4096, 4096, "fp32", 8.0, "cutlass"]
    assert cells(reading, "M", "N", "K", "dtype", "gpu_time_ms", "backend") == [expected]
    assert "split_k_slices" in reading.notes[0]


def test_a_problem_is_its_fastest_correct_kernel(read):
    wrong = {"Runtime": 0.1, "Disposition": "incorrect"}
    others = ({"Runtime": 0, "Status": "error_not_supported"}, {"beta": 1})
    reading = read(cutlass({}, {"Runtime": 0.25}, wrong, {"Runtime": 0.75}, *others), gpu="A100")
    assert cells(reading, "gpu_time_ms", "line") == [[0.25, 3]]
    assert reading.quarantined["gpu_time_ms"].tolist() == [0.1]
    assert sorted(reading.skipped.values()) == [1, 1, 2]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ["gemm", "fp16", 512, 1024, "nt"]),
        ({"A": "f16:column", "B": "f16:row"}, ["gemm", "fp16", 512, 1024, "tn"]),
        ({"A": "bf16:column", "B": "bf16:column"}, ["gemm", "bf16", 1024, 512, "nn"]),
        ({"batch_count": 4}, ["bmm", "fp16", 512, 1024, "nt"]),
        (
            {"A": "f32:row", "B": "f32:row", "Operation": "cutlass_tensorop_s1688tf32gemm"},
            ["gemm", "tf32", 512, 1024, "nn"],
        ),
    ],
)
def test_cutlass_layouts_and_types(read, change, expected):
    assert cells(read(cutlass(change), gpu="A100"), "op", "dtype", "M", "N", "layout") == [expected]


def test_cutlass_convolutions(read):
    sizes = {"n": 8, "h": 56, "w": 28, "c": 64, "k": 128, "r": 3, "s": 3, "pad_h": 1, "pad_w": 1}
    sizes |= {"stride_h": 2, "stride_w": 2, "dilation_h": 1, "dilation_w": 1}
    types = {"Activation": "f16:nhwc", "Filter": "f16:nhwc", "conv_kind": "wgrad"}
    text = cutlass({}, {"s": 1}, OperationKind="conv2d", **sizes, **types)
    reading = read(text, gpu="A100")
    names = ("bs", "c_in", "c_out", "height", "width", "stride", "grad", "channels_last")
    assert cells(reading, *names) == [[8, 64, 128, 56, 28, 2, "weight", 1]]
    assert reading.skipped.total() == 1


def test_ncus_summary_lists_its_launches(cli):
    launches = latpred.read(FAULTS / "ncu-summary.csv").launches
    assert launches["kernel"].tolist() == ["my_add"] * 50
    assert launches["gpu_time_ms"].tolist() == [pytest.approx(0.0802505)] * 50
    flags = ["--gpu", "A100", "--dtype", "bf16", "--shape", "add numel=16777216", "--json"]
    report = json.loads(cli("import", FAULTS / "ncu-summary.csv", *flags)[1])
    assert (report["format"], report["imported"], report["stored_rows"]) == ("ncu_summary", 50, 1)


def test_the_kernels_of_a_summarised_range_are_summed(read):
    label = nvtx("layer_norm rows=64 hidden=64 dtype=fp16")
    reading = read(summary(("mean", label, 3, 2, 3, 2.5), ("apply", label, 3, 4, 4, 4)), gpu="L4")
    assert cells(reading, "gpu_time_ms", "calls") == [[pytest.approx(0.0065), 3]]


@pytest.mark.parametrize(
    ("kernels", "reason"),
    [
        ([(TILE_64, "", 4, 100, 400, 250)], "differ widely"),
        ([(TILE_64, "", 4, 100, 101, 100), (REDUCE, "", 2, 5, 5, 5)], "split-K"),
    ],
)
def test_an_average_that_may_mix_problems_is_no_row(read, kernels, reason):
    reading = read(summary(*kernels), gpu="A100", shape=SQUARE)
    assert reading.rows.empty
    assert reason in next(iter(reading.skipped))


def test_a_librarys_name_is_not_its_kernels_kind():
    reading = latpred.read(FAULTS / "ncu-flashinfer.csv", gpu="H100")
    assert cells(reading, "op", "gpu_time_ms") == [["rms_norm", 0.0305], ["silu_mul", 0.0455]]


def test_ncu_rows_in_tf32_and_without_their_main_kernel(read):
    tf32 = "sm80_xmma_gemm_f32f32_tf32f32_f32_tn_n"
    text = ncu_wide((tf32, 64, "300", nvtx(f"{SQUARE} fp32")), (REDUCE, 8, "90", nvtx(SQUARE)))
    reading = read(text, gpu="A100")
    assert cells(reading, "dtype") == [["tf32"]]
    assert "main kernel" in next(iter(reading.skipped))


def test_a_convolutions_layout_changes_belong_to_its_call(read):
    label = nvtx("conv2d bs=8 c_in=64 c_out=64 height=56 width=56 kernel_size=3 dtype=fp16")
    call = [(name, 8, "20", label) for name in ("nchwToNhwcKernel",) * 2 + ("sm80_xmma_fprop",)]
    assert cells(read(ncu_wide(*call, *call), gpu="A100"), "kernels") == [[3], [3]]


def test_nsys_kernels_belong_to_the_range_that_launched_them(tmp_path):
    ranges = [(0, 900, "step"), (10, 20, SQUARE), (30, 40, SQUARE), (35, None, "a mark")]
    launches = [(7, 11, TILE_64, 100_000), (8, 11, TILE_64, 900_000), (7, 12, REDUCE, 5_000)]
    launches += [(7, 31, TILE_64, 110_000), (7, 50, TILE_64, 300_000)]
    reading = latpred.read(nsys(tmp_path / "my report?.sqlite", ranges, launches))
    assert cells(reading, "gpu", "dtype", "gpu_time_ms", "timer") == [
        ["A100-SXM4-40GB", "bf16", pytest.approx(0.105), "profiler"],
        ["A100-SXM4-40GB", "bf16", pytest.approx(0.110), "profiler"],
    ]
    assert reading.launches["skipped"].notna().tolist() == [False, True, False, False, True]


def test_nsys_without_ranges_takes_a_shape(tmp_path):
    path = nsys(tmp_path / "report.sqlite", [], [(7, 1, TILE_64, 100_000)] * 2)
    assert latpred.read(path).rows.empty
    assert cells(latpred.read(path, shape=SQUARE), "gpu_time_ms") == [[0.1], [0.1]]


def test_a_database_that_is_foreign_or_cut_off(tmp_path, read):
    path = nsys(tmp_path / "report.sqlite", [], [])
    with pytest.raises(LatpredError, match="no CUDA kernels"):
        latpred.read(path)
    with pytest.raises(LatpredError, match="damaged or cut off"):
        read(path.read_bytes()[:5000])
    with pytest.raises(LatpredError, match="nsys export --type sqlite"):
        read(b"NVIDIA Tegra Profiler Report 2025\n\x0b\x00")


def test_nvbench_axes_that_are_an_ops_fields(read):
    axes = {"T{ct}": "__nv_bfloat16", "m": 512, "n": 1024, "k": 64, "Stages": 3}
    states = (dict(axes), axes | {"m": 8, "s": 2.5e-5}, axes | {"skipped": True})
    reading = read(nvbench("cublas_gemm", *states))
    assert cells(reading, "gpu", "dtype", "M", "gpu_time_ms", "cache") == [
        ["A100-SXM4-40GB", "bf16", 512, 1.0, "cold"],
        ["A100-SXM4-40GB", "bf16", 8, 0.025, "cold"],
    ]
    assert reading.skipped.total() == 1
    assert any("not used: Stages" in note for note in reading.notes)


def test_nvbench_needs_telling_what_elements_are(read):
    text = nvbench("atomic_add", {"T": "F32", "Elements": 2**20})
    (run,) = read(text).runs
    assert (run.name, run.median_ms, run.settings["Elements"]) == ("atomic_add", 1.0, 2**20)
    assert cells(read(text, shape="relu"), "op", "numel", "dtype") == [["relu", 2**20, "fp32"]]


def test_an_nvbench_axis_that_varies_and_is_no_field_makes_runs(read):
    axes = {"T": "F16", "M": 64, "N": 64, "K": 64}
    reading = read(nvbench("gemm", axes | {"Batch": 1}, axes | {"Batch": 8}))
    assert (len(reading.rows), len(reading.runs)) == (0, 2)
    assert any("Batch varies" in note for note in reading.notes)


def test_no_flag_or_column_is_ignored_without_a_note(read):
    tuned = latpred.read(FAULTS / "tunableop.csv", gpu="MI300X", dtype="fp16")
    assert tuned.notes == ["--dtype fp16 was not used for 1 of the rows, which name one."]
    assert "--backend" in read(nvbench("sleep", {}), backend="vllm").notes[-1]
    plain = read("op,gpu,bs,M,N,K,gpu_time_ms\ngemm,H100,64,512,512,512,0.01\n")
    assert plain.notes == ["The column bs was not used in 1 row: gemm lacks it."]
