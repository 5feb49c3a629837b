"""Every benchmark computes its op, and its check notices when it does not."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latpred.collectors.benchmarks import REGISTRY, UNREGISTERED, why_not, with_backend
from latpred.ops import OPS
from latpred.ops.query import make_query

torch = pytest.importorskip("torch")

from latpred.collectors.benchmarks import attention, base  # noqa: E402
from latpred.collectors.timing import devices, harness, timers  # noqa: E402

HEADS = {"bs": 2, "n_heads": 4, "kv_heads": 2, "head_dim": 32}
IMAGES = {"bs": 3, "channels": 5, "height": 6, "width": 4}
CONV = {"bs": 3, "c_in": 8, "c_out": 12, "height": 9, "width": 12, "kernel_size": 3}
CONV |= {"stride": 2, "padding": 1, "groups": 2}
VOLUME = CONV | {"dims": 3, "depth": 5, "kernel_depth": 2, "stride_height": 1}
SHAPES = [
    ("gemm", {"M": 37, "N": 130, "K": 75, "bias": True}),
    ("bmm", {"bs": 5, "M": 9, "N": 33, "K": 40}),
    ("attention", {**HEADS, "seq": 19}),
    ("attention", {**HEADS, "seq": 5, "kv_len": 40}),
    ("attention", {**HEADS, "seq": 1, "kv_len": 40, "window": 16}),
    ("layer_norm", {"rows": 21, "hidden": 100}),
    ("rms_norm", {"rows": 21, "hidden": 100}),
    ("rms_norm", {"rows": 21, "hidden": 100, "residual": True}),
    ("softmax", {"rows": 21, "hidden": 100}),
    *((op, {"numel": 3001}) for op in ("add", "mul", "gelu", "relu", "silu_mul", "silu")),
    ("log_softmax", {"rows": 21, "hidden": 100}),
    *(("gemm", {"M": 37, "N": 130, "K": 75, "layout": layout}) for layout in ("nn", "tn")),
    ("gemm", {"M": 37, "N": 130, "K": 75, "layout": "nn", "bias": True}),
    *(("bmm", {"bs": 5, "M": 9, "N": 33, "K": 40, "layout": layout}) for layout in ("nt", "tn")),
    ("grouped_gemm", {"groups": 5, "M": 23, "N": 48, "K": 40}),
    ("grouped_gemm", {"groups": 8, "M": 3, "N": 48, "K": 40}),
    ("attention", {**HEADS, "seq": 19, "kv_len": 30, "causal": False, "mask": True}),
    ("attention", {**HEADS, "seq": 1, "kv_len": 30, "mask": True}),
    *(("conv2d", {**CONV, "grad": grad}) for grad in ("none", "input", "weight")),
    *(("conv", {**VOLUME, "grad": grad}) for grad in ("none", "input", "weight")),
    ("conv", {**VOLUME, "transposed": True, "channels_last": True, "grad": "weight"}),
    ("conv", {**CONV, "dims": 1, "height": 1, "dilation": 2, "transposed": True}),
    ("pool", {**IMAGES, "kernel_size": 3, "kernel_height": 2, "padding": 1, "dilation": 2}),
    ("pool", {**IMAGES, "kernel_size": 2, "stride": 2, "pooling": "mean", "backward": True}),
    *(("instance_norm", {**IMAGES, "backward": backward}) for backward in (False, True)),
    ("group_norm", {**IMAGES, "groups": 5}),
    ("embedding_bag", {"bs": 9, "seq": 3, "rows": 50, "hidden": 24}),
    *(("recurrent", {"bs": 3, "seq": 5, "hidden": 16, "cell": x}) for x in ("lstm", "gru", "rnn")),
    ("recurrent", {"bs": 3, "seq": 5, "hidden": 16, "backward": True}),
    ("batch_norm", IMAGES),
    ("batch_norm", {**IMAGES, "training": True, "channels_last": True}),
    *(("reduction", {"rows": 21, "hidden": 100, "over": over}) for over in ("rows", "hidden")),
]


@pytest.fixture(autouse=True)
def restore_autograd():
    yield
    torch.set_grad_enabled(True)


def build(op, dtype="fp32", backend="torch", **shape):
    return harness.build(make_query(op, "cpu", dtype, backend, **shape), torch.device("cpu"))


def output_of(benchmark):
    with benchmark.context():
        return benchmark.variants[0].run()


def test_every_op_has_a_benchmark_or_a_reason():
    assert {*REGISTRY, *UNREGISTERED} == set(OPS)
    # The fields of these two depend on the dtype, so test_training_kernels.py has their shapes.
    assert {op for op, _ in SHAPES} | {"elementwise", "optimizer"} == set(REGISTRY)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(("op", "shape"), SHAPES)
def test_the_check_passes_the_kernel_and_fails_a_wrong_one(op, shape, dtype):
    benchmark = build(op, dtype, **shape)
    result = output_of(benchmark)
    benchmark.check(result)
    output = result[0] if isinstance(result, tuple) else result
    assert output.dtype == base.TORCH_DTYPES[dtype] and output.std() > 0
    output *= 1.3
    with pytest.raises(base.WrongOutput, match="off the reference"):
        benchmark.check(result)
    output /= 1.3
    output[tuple(min(1, size - 1) for size in output.shape)] = torch.nan
    with pytest.raises(base.WrongOutput, match="NaN"):
        benchmark.check(result)


def test_fp8_runs_scaled_mm_with_a_column_major_weight(monkeypatch):
    seen, real = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: seen.extend(a) or real(*a, **k))
    benchmark = build("gemm", "fp8", M=5, N=32, K=64, bias=True)
    benchmark.check(output_of(benchmark))
    x, weight, scale = seen[:3]
    assert (x.dtype, scale.dtype) == (torch.float8_e4m3fn, torch.float32)
    assert (x.stride(), weight.stride()) == ((64, 1), (1, 64))


@settings(max_examples=25)
@given(st.integers(1, 20), st.integers(0, 20), st.integers(0, 25), st.sampled_from([1, 2, 4]))
def test_attention_masks_as_the_op_is_defined(seq, cached, window, kv_heads):
    shape = {**HEADS, "kv_heads": kv_heads, "seq": seq, "kv_len": seq + cached, "window": window}
    benchmark = build("attention", **shape)
    run = benchmark.variants[0].run
    q, k, v = run.args
    output = output_of(benchmark)
    benchmark.check(output)
    for position in range(seq):
        last = k.shape[2] - seq + position
        seen = min(cached + position + 1, window or 99)
        keys, values = (kv[1, -1, last + 1 - seen : last + 1] for kv in (k, v))
        expected = (keys @ q[1, -1, position] / 32**0.5).softmax(0) @ values
        torch.testing.assert_close(output[1, -1, position], expected)


def test_the_gpus_lower_right_mask_is_one_that_sdpa_takes():
    benchmark = build("attention", **HEADS, seq=5, kv_len=40)
    q, k, v = benchmark.variants[0].run.args
    mask = attention._mask_arguments(q.to("meta"), 40, True, 40)
    assert type(mask["attn_mask"]).__name__ == "CausalBias"
    with warnings.catch_warnings(action="ignore"):
        benchmark.check(attention._pin(q, k, v, mask)[1].run())


def test_sdpa_is_pinned_and_its_backend_recorded():
    benchmark = build("attention", **HEADS, seq=8)
    assert benchmark.variants[0].config == {"sdpa_backend": "flash_attention", "heads": "native"}
    with benchmark.context():
        assert torch.backends.cuda.flash_sdp_enabled()
        assert not torch.backends.cuda.math_sdp_enabled()


def test_a_backend_without_grouped_heads_gets_them_broadcast(monkeypatch):
    real = attention.F.scaled_dot_product_attention

    def sdpa(*args, enable_gqa=False, **kwargs):
        if enable_gqa:
            raise RuntimeError("No available kernel. Aborting execution.")
        return real(*args, **kwargs)

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", sdpa)
    benchmark = build("attention", **HEADS, seq=8)
    assert benchmark.variants[0].config["heads"] == "broadcast"
    benchmark.check(output_of(benchmark))


@pytest.mark.parametrize(
    ("message", "expected"),
    [("No available kernel.", base.Unsupported), ("CUDA error: launch failure", RuntimeError)],
)
def test_a_refusal_is_told_from_a_fault(monkeypatch, message, expected):
    def sdpa(*args, **kwargs):
        raise RuntimeError(message)

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", sdpa)
    with pytest.raises(expected):
        build("attention", **HEADS, seq=8)


def test_weights_and_the_kv_cache_are_cold_and_activations_are_not():
    def warm(op, **shape):
        return [tuple(tensor.shape) for tensor in build(op, **shape).activations]

    assert warm("gemm", M=2, N=3, K=5) == [(2, 5)]
    assert warm("attention", **HEADS, seq=1, kv_len=9) == [(2, 4, 1, 32)]
    assert warm("attention", **HEADS, seq=9) == [(2, 4, 9, 32), (2, 2, 9, 32), (2, 2, 9, 32)]


def test_only_cold_samples_are_flushed_and_the_flush_changes_no_input(monkeypatch):
    bench = harness.Harness(devices.Cpu(0))
    x = torch.randn(3, 5).bfloat16()
    before = x.clone()
    bench.flush_cache([x])
    assert torch.equal(x, before)

    flushes = []
    monkeypatch.setattr(bench, "flush_cache", flushes.append)
    query = make_query("gemm", "cpu", "fp32", "torch", M=2, N=3, K=5)
    bench.measure(query._replace(cache="warm"))
    assert flushes == []
    assert len(bench.measure(query).detail["samples_ms"]) < len(flushes)


def test_the_fastest_variant_that_fits_is_timed_and_recorded(monkeypatch):
    out_of_resources = pytest.importorskip("triton").OutOfResources

    def too_large():
        raise out_of_resources(2, 1, "shared memory")

    variants = [base.Variant(lambda size=size: size, {"tile": size}) for size in (3.0, 1.0, 2.0)]
    variants.insert(0, base.Variant(too_large, {"tile": 0}))
    monkeypatch.setattr(harness, "build", lambda *_: base.Benchmark(variants, [], lambda _: None))

    class TimeIsOutput(timers.HostTimer):
        def sample(self, call, count):
            self._taken.append(harness.Samples([call.run()] * count))

    target = devices.Cpu(0)
    target.timers = (TimeIsOutput,)
    result = harness.Harness(target).measure(make_query("relu", "cpu", cache="warm", numel=1))
    assert (result.gpu_time_ms, result.detail["config"]) == (1.0, {"tile": 1.0})


def test_inductor_really_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    benchmark = build("rms_norm", backend="inductor", rows=4, hidden=64, residual=True)
    benchmark.check(output_of(benchmark))
    with torch.profiler.profile() as session:
        output_of(benchmark)
    names = {event.name for event in session.events()}
    assert "aten::rms_norm" not in names and any("Compiled" in name for name in names)


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"op": "gemm", "dtype": "fp8", "M": 1, "N": 17, "K": 16}, "multiples of 16"),
        ({"op": "gemm", "dtype": "fp8_block", "M": 1, "N": 16, "K": 16}, "no fp8_block kernel"),
        ({"op": "gemm", "backend": "vllm", "M": 1, "N": 16, "K": 16}, "not on vllm"),
        (dict(op="attention", **HEADS, seq=64, window=8), "sliding-window"),
        (dict(op="attention", **HEADS, seq=1, kv_dtype="fp8"), "KV cache"),
        (
            {"op": "gemm", "dtype": "fp8", "M": 1, "N": 16, "K": 16, "layout": "nn"},
            "only the layout nt",
        ),
        (
            {"op": "gemm", "backend": "triton", "M": 1, "N": 16, "K": 16, "layout": "tn"},
            "only the layout nt",
        ),
        (
            {"op": "gemm", "backend": "triton", "dtype": "tf32", "M": 1, "N": 16, "K": 16},
            "no tf32 kernel",
        ),
        ({"op": "grouped_gemm", "groups": 2, "M": 4, "N": 16, "K": 12}, "multiples of 8"),
        (dict(op="attention", **HEADS, seq=8, backend="triton", backward=True), "no mask, dropout"),
        (dict(op="attention", **HEADS, seq=8, mask=True), "causal=false"),
        (dict(op="attention", **HEADS, seq=1, backend="flash", mask=True), "no mask tensor"),
        (dict(op="attention", **HEADS, seq=8, backend="flash", dtype="fp32"), "no fp32 kernel"),
        (dict(op="attention", **HEADS, seq=8, backend="flash", window=4), "sliding-window"),
        (dict(op="attention", **HEADS, seq=8, kv_len=9, backend="cudnn"), "lower right"),
        (dict(op="attention", **HEADS, seq=1, kv_len=9, window=4, dropout=True), "sliding window"),
        (
            {"op": "gelu", "numel": 8, "backend": "inductor", "backward": True},
            "on torch, not on inductor",
        ),
        (
            {"op": "layer_norm", "rows": 2, "hidden": 8, "backend": "triton", "backward": True},
            "not on triton",
        ),
        (
            {"op": "batch_norm", "bs": 1, "channels": 4, "height": 1, "width": 1, "training": True},
            "one value",
        ),
        ({"op": "elementwise", "numel": 8, "bytes_in": 17, "bytes_out": 16}, "exactly those bytes"),
        (
            {"op": "elementwise", "numel": 8, "bytes_in": 16, "bytes_out": 16, "pattern": "pool"},
            "depends on",
        ),
        ({"op": "optimizer", "numel": 8, "tensors": 2, "dtype": "fp16"}, "no fp16 kernel"),
        ({"op": "all_reduce", "numel": 8, "gpus": 2}, "several GPUs"),
    ],
)
def test_what_cannot_be_collected_says_why(query, words):
    assert words in why_not(make_query(gpu="H100", **query))


def test_a_field_that_a_collector_does_not_know_is_refused(monkeypatch):
    monkeypatch.setitem(REGISTRY, "gemm", REGISTRY["gemm"]._replace(honours=("bias",)))
    plain = {"op": "gemm", "gpu": "H100", "M": 1, "N": 8, "K": 8, "bias": True}
    assert why_not(make_query(**plain)) is None
    assert why_not(make_query(**plain, layout="tn")) == "no collector of gemm takes layout=tn"


def test_a_fused_op_is_measured_fused_unless_a_backend_is_named():
    assert with_backend(make_query("silu_mul", "H100", numel=8)).backend == "inductor"
    assert with_backend(make_query("silu_mul", "H100", None, "eager", numel=8)).backend == "torch"
    assert with_backend(make_query("gelu", "H100", numel=8)).backend == "torch"


@pytest.mark.parametrize(("check", "interpret"), [("interpret", "1"), ("compile", "0")])
def test_triton_kernels_match_torch_and_compile_for_sm_80_and_sm_90(monkeypatch, check, interpret):
    # Triton reads the variable as it is imported, so each needs a process of its own.
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    script = Path(__file__).parents[1] / "support" / "triton_checks.py"
    done = subprocess.run([sys.executable, script, check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout.split()[-1]) >= 16
