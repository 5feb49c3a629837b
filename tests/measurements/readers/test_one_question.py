"""A row answers only the question that it measured. Every time here is made up."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import latpred
from import_samples import REDUCE, TILE_64, as_csv, benchmark, labelled, ncu_wide, nvtx, save
from latpred import LatpredError
from latpred.measurements.profiler import kernel_names
from tool_samples import cells, cutlass, nsys, nvbench, summary

FAULTS = Path(__file__).parent / "faults"
LARGE, SMALL = "gemm M=1 N=8192 K=8192", "gemm M=1 N=2048 K=2048"  # 134 MB and 8 MB, in 40 MB of L2
FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<int>>()"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>()"
MUL = "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float>>()"
ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>()"
SOFTMAX = "void at::native::cunn_SoftMaxForward<8, c10::Half>()"
SOFTMAX_BACKWARD = "void at::native::cunn_SoftMaxBackward<8, c10::Half>()"
ROWS = "rows=16384 hidden=4096 dtype=fp16"


@pytest.fixture
def read(tmp_path):
    return lambda text, **options: latpred.read(save(tmp_path, text), **options)


@pytest.fixture
def profile(tmp_path):
    """Reads steps of (range or None, (kernel, us), ...), each range opened once, on an A100."""

    def written(steps):
        ranges = [(100 * at, 100 * at + 99, s[0]) for at, s in enumerate(steps) if s[0]]
        launches = [
            (7, 100 * at + 1, kernel, int(us * 1000))
            for at, (_, *kernels) in enumerate(steps)
            for kernel, us in kernels
        ]
        return nsys(tmp_path / f"{len(list(tmp_path.iterdir()))}.sqlite", ranges, launches)

    return lambda *steps, **options: latpred.read(written(steps), **options)


def test_cutlass_gives_the_kernel_that_accumulates_in_fp32():
    reading = latpred.read(FAULTS / "cutlass-accumulators.csv", gpu="RTX4090")
    assert cells(reading, "gpu_time_ms", "backend") == [[6.8, "cutlass"], [0.052, "cutlass"]]


@pytest.mark.parametrize(
    "faster",
    [
        {"accum": "f16"},
        {"accum": "f16", "op_class": "simt"},
        {"accum": "", "Operation": "cutlass_tensorop_h16816gemm_256x128"},
        {"C": "f32:column"},
        {"D": "fe4m3:column"},
        {"Operation": "cutlass3x_sm90_tensorop_spgemm_f16"},
        {"A": "cf16:row", "B": "cf16:column"},
        {"OperationKind": "grouped_gemm"},
        {"OperationKind": "block_scaled_gemm"},
    ],
)
def test_a_faster_kernel_of_another_problem_displaces_none(read, faster):
    sizes = {"m": 512, "n": 1024, "k": 64, "A": "f16:row", "B": "f16:column"}
    text = cutlass({}, faster | {"Runtime": 0.1}, **sizes, C="f16:column", D="", accum="f32")
    assert cells(read(text, gpu="A100"), "gpu_time_ms") == [[0.5]]


def test_nvbench_names_give_the_direction_the_fusion_and_the_batch():
    softmax, norm, product = latpred.read(FAULTS / "nvbench-names.json").usable.to_dict("records")
    assert (softmax["op"], softmax["backward"]) == ("softmax", 1)
    assert (norm["op"], norm["residual"], norm["backward"]) == ("rms_norm", 1, 0)
    assert (product["op"], product["bs"], product["backend"]) == ("bmm", 64, "batched_gemm")


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("gemm", {"Batch": 64}),
        ("gemm", {"Sparsity": 0.5}),
        ("gemm_relu", {}),
        ("gemm_bwd", {}),
        ("sparseGemm", {}),
        ("dgemm", {}),
        ("batched_gemm", {}),
    ],
)
def test_an_nvbench_word_or_axis_with_no_meaning_makes_runs(read, name, axes):
    reading = read(nvbench(name, {"T": "F16", "M": 64, "N": 64, "K": 64} | axes))
    assert (len(reading.rows), [run.name for run in reading.runs]) == (0, [name])


def test_op_names_a_benchmark_but_does_not_undo_its_direction(read):
    sizes = {"T": "F16", "rows": 16384, "hidden": 4096}
    mine = read(nvbench("my_softmax_bwd", dict(sizes)), shape="softmax")
    assert cells(mine, "backward", "backend") == [[1, "my_softmax_bwd"]]
    assert read(nvbench("batched", {"T": "F16", "M": 8, "N": 8, "K": 8}), shape="gemm").rows.empty
    assert cells(read(nvbench("torch_softmax", sizes)), "backend") == [["torch"]]


def test_an_optimizers_four_launches_are_one_call():
    reading = latpred.read(FAULTS / "nsys-four-launches.sqlite")
    assert cells(reading, "gpu_time_ms", "kernels") == [[pytest.approx(0.12), 4]]


def test_launches_too_quick_to_be_the_op_are_its_parts(profile):
    parts = profile((LARGE, *[(TILE_64, 26)] * 4))
    assert cells(parts, "gpu_time_ms") == [[pytest.approx(0.104)]]
    assert cells(profile((LARGE, *[(TILE_64, 104)] * 4)), "gpu_time_ms") == [[0.104]] * 4
    mislabelled_loop = profile((LARGE, *[(TILE_64, 26)] * 50))
    assert (len(mislabelled_loop.usable), len(mislabelled_loop.quarantined)) == (0, 50)


def test_a_range_that_may_be_one_call_or_a_loop_is_a_run(profile, read):
    optimizer = "optimizer numel=50000000 tensors=144 dtype=fp32"
    for reading in (
        profile((f"{LARGE} bf16", *[("my_gemm", 104)] * 4)),
        profile((optimizer, *[(ADD, 5), (ADAM, 500), (ADAM, 500)] * 3)),
        profile((optimizer, *[(ADAM, 500)] * 12)),  # one step has 4 to 9 launches
        profile(("grouped_gemm groups=4 M=512 N=512 K=512 bf16", *[(TILE_64, 9)] * 8)),
        read(ncu_wide(*[(ADAM, 8, "500", nvtx(optimizer))] * 4), gpu="A100"),
        read(ncu_wide(*[(ADAM, 8, "500", "")] * 4), gpu="A100", shape=optimizer),
        read(summary((ADAM, nvtx(optimizer), 4, 500, 500, 500)), gpu="A100"),
    ):
        assert (len(reading.rows), len(reading.runs)) == (0, 1)


def test_a_call_that_the_profile_cut_short_is_no_row(read):
    call = [(TILE_64, 256, "100", nvtx(LARGE)), (REDUCE, 16, "5", nvtx(LARGE))]
    reading = read(ncu_wide(*call, *call, call[0]), gpu="A100")
    assert cells(reading, "gpu_time_ms") == [[pytest.approx(0.105)]] * 2


def test_a_loop_in_l2_answers_only_a_warm_query(cli):
    assert cli("import", FAULTS / "nsys-warm-loop.sqlite")[0] == 0
    query = {"gpu": "A100", "dtype": "bf16", "M": 1, "N": 4096, "K": 4096}
    assert latpred.predict("gemm", **query).source != "measured"
    assert latpred.predict("gemm", cache="warm", **query).gpu_time_ms == pytest.approx(0.011)


def test_what_ran_before_a_call_gives_its_cache_state(profile):
    call = (SMALL, (TILE_64, 9))

    def states(*between, **options):
        reading = profile(*[*between, call] * 3, **options)
        rows = reading.usable
        return list(rows.loc[rows["N"] == 2048, "cache"]) if len(rows) else [], len(reading.runs)

    assert states() == (["warm"] * 3, 0)
    assert states((None, (FILL, 170))) == (["cold"] * 3, 0)
    assert states((LARGE, (TILE_64, 100))) == (["cold"] * 3, 0)
    assert states((None, (FILL, 2))) == (["warm"] * 3, 0)
    assert states((None, ("something_else", 50))) == ([], 1)
    assert states((None, ("something_else", 50)), cache="cold") == (["cold"] * 3, 0)
    assert cells(profile((None, (TILE_64, 9)), call), "cache") == [["warm"]]
    assert cells(profile(*[(f"{SMALL} cache=cold", (TILE_64, 9))] * 2), "cache") == [["cold"]] * 2


def test_a_memset_flushes_as_a_fill_does(tmp_path):
    ranges, launches = [(0, 9, SMALL), (10, 19, SMALL)], [(7, at, TILE_64, 9000) for at in (1, 11)]
    path = nsys(tmp_path / "report.sqlite", ranges, launches)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "CREATE TABLE CUPTI_ACTIVITY_KIND_MEMSET (start, end, deviceId, globalPid)"
        )
        database.execute(
            f"INSERT INTO CUPTI_ACTIVITY_KIND_MEMSET VALUES (1.5e6, 1.7e6, 0, {7 << 24})"
        )
    assert cells(latpred.read(path), "cache") == [["cold"]] * 2


def test_an_ncu_launch_quicker_than_dram_was_not_flushed(read):
    text = ncu_wide((TILE_64, 32, "4", nvtx(SMALL)), (TILE_64, 32, "9", nvtx(SMALL)))
    assert cells(read(text, gpu="A100"), "cache") == [["warm"], ["cold"]]


@pytest.mark.parametrize(
    ("ranges", "kernel", "backward"),
    [
        ([f"softmax {ROWS}"], SOFTMAX, 0),
        ([f"layer3 fwd softmax {ROWS}"], SOFTMAX, 0),
        ([f"bwd softmax {ROWS}"], SOFTMAX_BACKWARD, 1),
        ([f"softmax backward {ROWS}"], SOFTMAX_BACKWARD, 1),
        ([f"softmax({ROWS}) bwd"], SOFTMAX_BACKWARD, 1),
        (["backward", f"softmax {ROWS}"], SOFTMAX_BACKWARD, 1),
        ([f"softmax {ROWS}"], SOFTMAX_BACKWARD, None),
        ([f"softmax {ROWS} backward=true"], SOFTMAX, None),
        ([f"masked softmax {ROWS}"], SOFTMAX, None),
        ([f"softmax {ROWS} + dropout"], SOFTMAX, None),
        ([f"rms_norm {ROWS}"], "void vllm::fused_add_rms_norm_kernel<c10::Half, 8>()", None),
    ],
)
def test_every_word_of_a_range_and_its_kernel_count(read, ranges, kernel, backward):
    reading = read(ncu_wide((kernel, 16384, "400", nvtx(*ranges))), gpu="A100")
    if backward is None:
        assert (len(reading.usable), len(reading.runs) + len(reading.quarantined)) == (0, 1)
    else:
        assert cells(reading, "backward") == [[backward]]


@pytest.mark.parametrize(
    "kernels",
    [["ampere_h16816gemm_64x64_ldg8_tn"], [TILE_64, "at::elementwise_kernel<GeluCUDAKernelImpl>"]],
)
def test_a_product_with_other_arithmetic_is_a_run(read, kernels):
    reading = read(ncu_wide(*((k, 128, "105", nvtx(LARGE)) for k in kernels)), gpu="A100")
    assert (len(reading.rows), len(reading.runs)) == (0, 1)


@pytest.mark.parametrize(
    ("op", "kernels", "backend"),
    [
        ("gemm", [TILE_64, REDUCE], None),
        ("gemm", ["void cutlass::Kernel2<cutlass_80_tensorop_s16816gemm_bf16_64x64>(T1)"], None),
        ("gemm", ["std::enable_if<!T7, void>::type internal::gemvx::kernel<int, int>(T)"], None),
        ("gemm", ["Cijk_Alik_Bljk_BBS_BH_MT256x256x64"], None),
        ("gemm", ["void cutlass::Kernel<cutlass::gemm::kernel::Gemm<A, B>>(T1)"], "cutlass"),
        ("gemm", ["matmul_kernel"], "matmul_kernel"),
        ("gemm", ["void sgemm_naive<c10::Half>(at::PackedTensorAccessor<float>)"], "sgemm_naive"),
        ("gemm", [TILE_64, "my_epilogue(float *)"], "my_epilogue"),
        ("gemm", ["_Z7my_gemmPfS_"], "my_gemm"),
        ("add", [ADD], "torch"),
        ("add", ["torch"], "torch_kernel"),
        ("rms_norm", [MUL, ADD], "unfused"),
        ("attention", ["void pytorch_flash::flash_fwd_kernel<Traits>(Params)"], None),
        ("attention", ["_attn_fwd"], "_attn_fwd"),
    ],
)
def test_whose_kernel_it_is(op, kernels, backend):
    assert kernel_names.backend(op, tuple(kernels)).name == backend


def test_a_users_own_kernel_leaves_the_default_answer_alone(tmp_path, cli):
    query = {"gpu": "A100", "dtype": "bf16", "M": 1, "N": 8192, "K": 8192}
    before = latpred.predict("gemm", **query).gpu_time_ms
    mine = save(tmp_path, ncu_wide(("my_gemv", 128, "900", nvtx(f"{LARGE} bf16"))), "mine.csv")
    assert "my_gemv answer only when" in cli("import", mine, "--gpu", "A100")[1]
    assert latpred.predict("gemm", **query).gpu_time_ms == before
    assert latpred.predict("gemm", backend="my_gemv", **query).gpu_time_ms == pytest.approx(0.9)
    cli("import", save(tmp_path, ncu_wide((TILE_64, 128, "105", nvtx(LARGE)))), "--gpu", "A100")
    assert latpred.predict("gemm", **query).gpu_time_ms == pytest.approx(0.105)


def test_a_summary_is_counted_and_not_expanded(cli):
    path, shape = FAULTS / "ncu-summary-200k.csv", "add numel=16777216 bf16"
    reading = latpred.read(path, gpu="A100", shape=shape)
    assert (len(reading.kernels), cells(reading, "calls")) == (1, [[200_000]])
    first, again = (
        json.loads(cli("import", path, "--gpu", "A100", "--shape", shape, "--json")[1])
        for _ in range(2)
    )
    assert (first["imported"], first["stored_rows"], again["skipped"]) == (200_000, 1, 200_000)


def test_a_summary_gives_the_times_of_the_launches_that_it_stands_for(read):
    draw = random.Random(0)
    for _ in range(5):
        count, main, rest = draw.randint(1, 9), draw.randint(100, 150), draw.randint(2, 9)
        kernels = [(TILE_64, main), (REDUCE, rest)]
        listed = ncu_wide(*[(k, 128, us, nvtx(LARGE)) for k, us in kernels] * count)
        summed = summary(*((k, nvtx(LARGE), count, us, us, us) for k, us in kernels))
        time_ms = pytest.approx((main + rest) / 1e3)
        assert cells(read(listed, gpu="A100"), "gpu_time_ms") == [[time_ms]] * count
        assert cells(read(summed, gpu="A100"), "gpu_time_ms", "calls") == [[time_ms, count]]


def test_kernels_benchmarks_name_what_they_ran(read):
    heads = {"batch": 8, "seq_len": 4096, "heads": 16, "head_dim": 64, "dtype": "float16"}
    attention = {"wl": heads, "corr": {"ref": "sdpa"}, "lat_ms": {"p50": 20}}
    text = benchmark() + benchmark(impl="torch_naive_layer_norm") + benchmark(impl="my_compiled")
    text += benchmark(impl="torch_mem_eff", **attention)
    text += benchmark(impl="torch_layer_norm_bwd")
    text += benchmark(impl="torch_sdpa", **attention | {"wl": heads | {"kv_heads": 2}})
    reading = read(text)
    backends = ["torch", "torch_naive_layer_norm", "my_compiled", "efficient"]
    assert list(reading.usable["backend"]) == backends
    assert [run.name for run in reading.runs] == ["torch_layer_norm_bwd", "torch_sdpa"]
    assert reading.usable["cache"][0] == "warm"  # 34 MB, in an L4's 48 MB


def test_a_call_that_is_mostly_its_launch_is_a_run(read):
    lines = [["add", ms, "Tesla T4", rows, 1024] for ms, rows in ((0.04, 8), (1.0, 16384))]
    reading = read(as_csv([["OPName", "Latency", "Device", "B", "H"], *lines]))
    assert (cells(reading, "gpu_time_ms"), [run.median_ms for run in reading.runs]) == (
        [[1]],
        [0.04],
    )


def test_agentperfbench_kernels_that_are_not_torchs_forward_ones(read):
    gelu = {"kernel_family": "elementwise", "op_type": "gelu", "numel": 4096}
    backward = gelu | {
        "kernel_name": "at::vectorized_elementwise_kernel<4, GeluBackwardCUDAKernel>"
    }
    reading = read(labelled({}, {"kernel_name": "my_gemm"}, backward))
    assert list(reading.rows["backend"]) == ["torch", "my_gemm"]
    assert reading.skipped == {"a kernel of a backward pass": 1}


def test_pipeweaves_16_bit_table_is_not_read_as_fp8(tmp_path):
    text = "M,N,K,avg_duration,hardware\n96,1024,2048,11.5,NVIDIA H100\n"
    path = save(tmp_path, text, "gemm_train.csv")
    with pytest.raises(LatpredError, match="--dtype"):
        latpred.read(path)
    assert cells(latpred.read(path, dtype="bf16"), "dtype") == [["bf16"]]


def test_a_tuned_gemm_that_writes_fp8_is_another_problem(read):
    operator = "ScaledGemmTunableOp" + "_Float8_e4m3fnuz" * 3
    assert read(f"{operator}_TN,tn_512_256_64,Default,0.02\n", gpu="MI300X").rows.empty
