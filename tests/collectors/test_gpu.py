"""What only a GPU can show. Run with `pytest -m gpu`, on an idle card."""

import json

import pytest

import latpred
from collect_fakes import in_workers, relu_sweep, write_sweep
from latpred.collectors.workers import identity
from latpred.measurements.schema import row_queries
from latpred.measurements.store import store
from latpred.ops.query import Query, check_shape

torch = pytest.importorskip("torch")

from latpred.collectors.timing import devices, harness, peaks, timers  # noqa: E402
from latpred.ops import OPS  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

HEADS = {"bs": 2, "n_heads": 8, "kv_heads": 2, "head_dim": 64}


@pytest.fixture
def bench():
    yield harness.Harness(devices.Cuda(0))
    torch.set_grad_enabled(True)


def query(op, backend="torch", cache="cold", dtype="fp16", **shape):
    return Query(op, "this GPU", dtype, check_shape(OPS[op], shape, dtype), backend, cache)


def test_the_smoke_sweep_records_kernels_and_conditions(cli):
    code, out, err = cli("collect", "--gpu", "--sweep", "smoke")
    assert code == 0 and "; 0 failed" in out, out + err
    rows = store.load()
    assert set(rows["timer"]) == {"profiler"}
    assert set(rows["backend"]) == {"torch", "inductor", "triton"}
    for detail in map(json.loads, rows["detail"]):
        kernels = [k for k in detail["kernels"] if not k["name"].startswith(("Memset", "Memcpy"))]
        assert kernels and all(k["name"] and k["grid"] and k["registers"] for k in kernels)
        assert detail["versions"]["driver"] and min(detail["sm_clocks_mhz"]) > 0


@pytest.mark.parametrize("M", [1, 4096])
def test_our_timer_agrees_with_do_bench(bench, M):
    # Long enough that do_bench's events, and its cold activations, add little.
    asked = query("gemm", M=M, N=16384, K=8192)
    ours = bench.measure(asked)
    run = harness.build(asked, bench.target.torch_device).variants[0].run
    theirs_ms = pytest.importorskip("triton.testing").do_bench(run, return_mode="median")
    assert ours.timer == "profiler"
    assert ours.gpu_time_ms == pytest.approx(theirs_ms, rel=0.25, abs=0.01)


def test_events_agree_with_the_profiler(bench):
    asked = query("gemm", M=2048, N=4096, K=4096)
    by_profiler_ms = bench.measure(asked).gpu_time_ms
    bench.target.timers = (timers.EventTimer,)
    assert bench.measure(asked).gpu_time_ms == pytest.approx(by_profiler_ms, rel=0.2, abs=0.01)


def test_weights_that_fit_l2_are_slower_cold_than_warm(bench):
    shape = {"M": 1, "N": int(bench.target.device.cache_mb * 2**20 / 3) // 2048 // 8 * 8, "K": 1024}
    cold, warm = (bench.measure(query("gemm", cache=state, **shape)) for state in ("cold", "warm"))
    assert cold.gpu_time_ms > warm.gpu_time_ms


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("gemm", {"M": 333, "N": 1001, "K": 2050, "bias": True}),
        ("layer_norm", {"rows": 77, "hidden": 5000}),
        ("attention", {**HEADS, "seq": 300}),
        ("attention", {**HEADS, "seq": 70, "kv_len": 999}),
        ("attention", {**HEADS, "seq": 1, "kv_len": 999, "window": 128}),
    ],
)
def test_kernels_pass_their_check_on_the_device(bench, op, shape, dtype, backend):
    if dtype == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    assert bench.measure(query(op, backend, dtype=dtype, **shape)).gpu_time_ms > 0


def test_measured_peaks_are_near_the_datasheet(bench):
    spec = identity.known_spec(bench.target.device)
    if spec is None:
        pytest.skip("this GPU is not listed")
    measured = peaks.measure_peaks(bench)
    assert 0.6 < measured["mem_bw_gbs"] / spec.mem_bw_gbs < 1.1
    assert 0.3 < measured["fp16_tflops"] / spec.peak_tflops("fp16") < 1.25


def test_a_ruined_context_and_a_full_memory_cost_one_shape_each(cli, monkeypatch, tmp_path):
    in_workers(monkeypatch, tmp_path, f"plant_faults({str(tmp_path)!r})")
    sweep = relu_sweep(tmp_path, [10, 20, 906, 907])
    assert cli("collect", "--gpu", "--sweep", sweep)[0] == 0
    rows = store.load(usable_only=False)
    kinds = dict(
        zip(rows["numel"], (json.loads(d).get("failure") for d in rows["detail"]), strict=True)
    )
    assert kinds == {10: None, 20: None, 906: "device_error", 907: "out_of_memory"}


def test_a_miss_is_measured_on_this_gpu(cli, tmp_path):
    cli("collect", "--gpu", "--sweep", relu_sweep(tmp_path, [8]))  # describes an unlisted card
    [gpu] = store.load()["gpu"]
    answer = latpred.predict("gemm", gpu=gpu, M=7, N=1001, K=77, on_miss="measure", tolerance=1e-6)
    assert answer.source == "measured"


def skip_before_ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16, tf32, flash or cuDNN attention")


CONV = {"bs": 8, "c_in": 64, "c_out": 96, "height": 28, "width": 30, "kernel_size": 3, "padding": 1}
IMAGES = {"bs": 8, "channels": 64, "height": 28, "width": 30}


@pytest.mark.parametrize(
    ("op", "dtype", "shape"),
    [
        *(
            ("gemm", "bf16", {"M": 333, "N": 1001, "K": 2050, "layout": each})
            for each in ("nn", "tn")
        ),
        *(
            ("bmm", "tf32", {"bs": 5, "M": 197, "N": 197, "K": 64, "layout": each})
            for each in ("nt", "tn")
        ),
        ("grouped_gemm", "bf16", {"groups": 8, "M": 333, "N": 512, "K": 256}),
        *(
            ("conv2d", dtype, dict(CONV, grad=grad, channels_last=last, groups=groups))
            for dtype, last, groups in (("bf16", True, 1), ("tf32", False, 1), ("fp32", False, 32))
            for grad in ("none", "input", "weight")
        ),
        *(("batch_norm", "bf16", dict(IMAGES, training=True, backward=b)) for b in (False, True)),
        *(
            (op, "bf16", {"rows": 777, "hidden": 5000, "backward": True})
            for op in ("layer_norm", "rms_norm", "softmax", "log_softmax")
        ),
        *((op, "fp16", {"numel": 100001, "backward": True}) for op in ("gelu", "relu", "silu")),
        (
            "elementwise",
            "fp16",
            {"numel": 4096, "bytes_in": 8192, "bytes_out": 8192, "pattern": "memcpy"},
        ),
        (
            "elementwise",
            "fp16",
            {"numel": 4096, "bytes_in": 8192, "bytes_out": 12288, "pattern": "dropout"},
        ),
        ("reduction", "bf16", {"rows": 777, "hidden": 5000, "over": "rows"}),
        *(
            (
                "optimizer",
                "bf16",
                {"numel": 100000, "tensors": 7, "algorithm": name, "fused": fused},
            )
            for name in ("adamw", "sgd")
            for fused in (True, False)
        ),
    ],
)
def test_a_training_steps_kernels_pass_their_check_on_the_device(bench, op, dtype, shape):
    skip_before_ampere()
    result = bench.measure(query(op, dtype=dtype, **shape))
    assert result.timer == "profiler" and result.gpu_time_ms > 0


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize(
    ("backend", "mask", "kernel"),
    [("flash", False, "flash"), ("cudnn", True, "cudnn"), ("efficient", True, "fmha_cutlass")],
)
def test_attention_runs_on_the_backend_that_is_named(
    bench, backend, mask, kernel, dropout, backward
):
    skip_before_ampere()
    shape = {**HEADS, "kv_heads": 8, "seq": 320, "causal": not mask, "mask": mask}
    asked = query("attention", backend, dropout=dropout, backward=backward, **shape)
    assert kernel in bench.measure(asked).kernel


def test_tf32_is_faster_than_fp32_and_does_not_outlast_its_shape(bench):
    skip_before_ampere()
    tf32, fp32 = (query("gemm", dtype=name, M=4096, N=4096, K=4096) for name in ("tf32", "fp32"))
    assert bench.measure(tf32).gpu_time_ms < bench.measure(fp32).gpu_time_ms


def test_quantize_input_is_one_more_kernel(bench):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    shape = {"dtype": "fp8", "M": 512, "N": 4096, "K": 4096}
    whole, bare = (bench.measure(query("gemm", quantize_input=q, **shape)) for q in (True, False))
    assert len(whole.detail["kernels"]) == len(bare.detail["kernels"]) + 1


def test_random_shapes_run_in_batches_and_agree_with_single_ones(cli, tmp_path):
    sweep = write_sweep(tmp_path, "version = 2\n[[grid]]\nrandom = 300\nmax_gb = 1")
    facts = json.loads(cli("collect", "--gpu", "--batch", "--sweep", sweep, "--json")[1])
    assert [each for each in facts["failures"] if "Unsupported" not in each["reason"]] == []
    assert facts["batched"] > 280 and facts["shared"] == 0
    rows = store.load()
    for detail in map(json.loads, rows["detail"]):
        assert detail["kernels"][0]["name"] and min(detail["sm_clocks_mhz"]) > 0

    with torch.no_grad():
        alone = harness.Harness(devices.Cuda(0))
        some = rows[rows["gpu_time_ms"] > 0.02].head(30)
        ratios = some["gpu_time_ms"] / [alone.measure(q).gpu_time_ms for q in row_queries(some)]
    assert ratios.median() == pytest.approx(1, abs=0.08)


def test_in_a_batch_a_ruined_context_and_a_full_memory_cost_one_shape_each(
    cli, monkeypatch, tmp_path
):
    in_workers(monkeypatch, tmp_path, f"plant_faults({str(tmp_path)!r})")
    sweep = relu_sweep(tmp_path, [*range(1, 21), 906, 907])
    assert cli("collect", "--gpu", "--batch", "--processes", 2, "--sweep", sweep)[0] == 0
    rows = store.load(usable_only=False)
    kinds = [json.loads(text).get("failure") for text in rows.sort_values("numel")["detail"]]
    assert kinds == [*[None] * 20, "device_error", "out_of_memory"]
