"""The benchmarks of a training step's kernels: the call of each, and what its check catches."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latpred.collectors.benchmarks import why_not
from latpred.ops.query import make_query

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from latpred.collectors.benchmarks import base, gradients, sdpa  # noqa: E402
from latpred.collectors.timing import harness  # noqa: E402

FLOATS = ["fp32", "fp16", "bf16"]
HEADS = {"bs": 2, "n_heads": 4, "kv_heads": 2, "head_dim": 32}
IMAGES = {"bs": 3, "channels": 5, "height": 6, "width": 4}
BACKWARD_SHAPES = [
    *((op, {"rows": 21, "hidden": 100}) for op in ("layer_norm", "rms_norm")),
    *((op, {"rows": 21, "hidden": 100}) for op in ("softmax", "log_softmax")),
    *((op, {"numel": 3001}) for op in ("gelu", "relu", "silu")),
    ("batch_norm", IMAGES),
    ("batch_norm", {**IMAGES, "training": True, "channels_last": True}),
    ("attention", {**HEADS, "seq": 50}),
    ("attention", {**HEADS, "seq": 19, "kv_len": 30, "causal": False, "mask": True}),
]


@pytest.fixture(autouse=True)
def as_in_a_worker():
    with torch.no_grad():
        yield


@pytest.fixture
def cpu_dropout(monkeypatch):
    """Only the math backend has dropout on a CPU, so it stands in for a fused one."""
    monkeypatch.setitem(sdpa.FUSED, "efficient", SDPBackend.MATH)


def build(op, dtype="fp32", backend="torch", **shape):
    query = make_query(op, "H100", dtype, backend, **shape)
    assert why_not(query) is None
    return harness.build(query, torch.device("cpu"))


def checked(benchmark):
    with benchmark.context():
        output = benchmark.variants[0].run()
        benchmark.check(output)
    return output


def aten_calls(benchmark):
    """The name and arguments of each aten op, other than a view, that one run calls."""
    found = []

    class RowWriter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                found.append((func.overloadpacket.__name__, args))
            return func(*args, **kwargs or {})

    with benchmark.context(), RowWriter():
        benchmark.variants[0].run()
    return found


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("op", "shape"), BACKWARD_SHAPES)
def test_each_gradient_is_checked(monkeypatch, op, shape, dtype):
    benchmark = build(op, dtype, backward=True, **shape)
    count, real = len(checked(benchmark)), torch.autograd.grad
    for wrong in range(count):

        def grad(output, *args, wrong=wrong, **kwargs):
            found = real(output, *args, **kwargs)
            spoiled = output.dtype != torch.float64
            return [
                each * 1.5 if spoiled and at == wrong else each for at, each in enumerate(found)
            ]

        monkeypatch.setattr(torch.autograd, "grad", grad)
        with pytest.raises(base.WrongOutput, match="off the reference"):
            checked(benchmark)


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [
        ("layer_norm", {"rows": 4, "hidden": 8}, "native_layer_norm_backward"),
        ("softmax", {"rows": 4, "hidden": 8}, "_softmax_backward_data"),
        ("log_softmax", {"rows": 4, "hidden": 8}, "_log_softmax_backward_data"),
        ("gelu", {"numel": 8}, "gelu_backward"),
        ("relu", {"numel": 8}, "threshold_backward"),
        ("silu", {"numel": 8}, "silu_backward"),
        ("batch_norm", {**IMAGES, "training": True}, "native_batch_norm_backward"),
        ("attention", {**HEADS, "seq": 8}, "_scaled_dot_product_flash_attention_for_cpu_backward"),
    ],
)
def test_a_backward_pass_is_timed_alone_with_its_incoming_gradient_warm(op, shape, expected):
    benchmark = build(op, backward=True, **shape)
    [(name, args)] = aten_calls(benchmark)
    assert name == expected
    assert [each.data_ptr() for each in benchmark.activations] == [args[0].data_ptr()]


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("nt", [(5, 1), (1, 5)]), ("nn", [(5, 1), (3, 1)]), ("tn", [(1, 2), (3, 1)])],
)
def test_a_layout_is_the_strides_of_one_product(layout, strides):
    for op, name, batch in (("gemm", "mm", {}), ("bmm", "bmm", {"bs": 4})):
        [(called, operands)] = aten_calls(build(op, M=2, N=3, K=5, layout=layout, **batch))
        assert (called, [operand.stride()[-2:] for operand in operands]) == (name, strides)


@pytest.mark.parametrize(
    ("quantise", "names", "warm"),
    [(True, ["_to_copy", "_scaled_mm"], "bfloat16"), (False, ["_scaled_mm"], "float8_e4m3fn")],
)
def test_quantize_input_times_the_conversion_too(quantise, names, warm):
    benchmark = build("gemm", "fp8", M=5, N=32, K=64, quantize_input=quantise)
    checked(benchmark)
    assert [name for name, _ in aten_calls(benchmark)] == names
    assert benchmark.activations[0].dtype == getattr(torch, warm)


def test_tf32_is_on_for_its_own_shapes_alone():
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    conv = {"bs": 1, "c_in": 4, "c_out": 4, "height": 5, "width": 5, "kernel_size": 3}
    before = flags()
    for op, shape in (("gemm", {}), ("bmm", {"bs": 2})):
        with build(op, "tf32", M=2, N=3, K=5, **shape).context():
            assert flags() == (True, True)
    for dtype in ("tf32", "fp32"):
        with build("conv2d", dtype, **conv).context():
            assert flags() == (dtype == "tf32",) * 2
    assert flags() == before


def test_tf32s_rounding_passes_as_tf32_and_not_as_fp32():
    for dtype, outcome in (
        ("tf32", contextlib.nullcontext()),
        ("fp32", pytest.raises(base.WrongOutput)),
    ):
        benchmark = build("gemm", dtype, M=20, N=30, K=50, layout="nn")
        [(_, (left, right))] = aten_calls(benchmark)
        with outcome:  # fp16 has TF32's ten bits
            benchmark.check(left.half().float() @ right.half().float())


@settings(max_examples=60)
@given(
    st.tuples(*[st.integers(1, 3)] * 4),
    st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(0, 3)),
    st.tuples(st.integers(0, 7), st.integers(0, 7)),
    st.sampled_from(["none", "input", "weight"]),
    st.booleans(),
)
def test_convolutions_reference_agrees_with_torch_at_any_geometry(counts, moves, extra, grad, last):
    (bs, groups, group_in, group_out), (size, stride, padding) = counts, moves
    height, width = (max(size - 2 * padding, 1) + more for more in extra)
    shape = {"bs": bs, "c_in": groups * group_in, "c_out": groups * group_out, "groups": groups}
    shape |= {"height": height, "width": width, "kernel_size": size, "stride": stride}
    benchmark = build("conv2d", padding=padding, grad=grad, channels_last=last, **shape)
    checked(benchmark)
    [(name, args)] = aten_calls(benchmark)
    layout = torch.channels_last if last else torch.contiguous_format
    assert all(operand.is_contiguous(memory_format=layout) for operand in args[:2])
    if grad == "none":
        assert (name, args[2]) == ("convolution", None)
    else:
        assert (name, args[-1]) == ("convolution_backward", [grad == "input", grad == "weight", 0])


def test_a_named_backend_is_pinned_with_a_models_layout_and_no_other_is_tried():
    benchmark = build("attention", "bf16", "flash", **HEADS, seq=8)
    checked(benchmark)
    assert benchmark.variants[0].config == {"sdpa_backend": "flash_attention"}
    assert benchmark.variants[0].run.args[0].stride() == (1024, 32, 128, 1)
    cached = build("attention", "bf16", "flash", **HEADS, seq=1, kv_len=40, window=16)
    checked(cached)
    assert cached.variants[0].run.args[1].stride() == (1024, 512, 32, 1)
    assert (len(benchmark.activations), len(cached.activations)) == (3, 1)
    with pytest.raises(base.Unsupported, match="cudnn does not take"):
        build("attention", "bf16", "cudnn", **HEADS, seq=8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backward", [False, True])
def test_queries_that_read_a_cache_see_all_of_it(backward):
    checked(build("attention", "bf16", "flash", **HEADS, seq=5, kv_len=40, backward=backward))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_attentions_dropout_is_checked(cpu_dropout, monkeypatch, backward, rate):
    shape = {**HEADS, "seq": 400, "dropout": True, "backward": backward}
    checked(build("attention", "bf16", "efficient", **shape))
    real = sdpa._options
    monkeypatch.setattr(sdpa, "_options", lambda operands: real(operands) | {"dropout_p": rate})
    with pytest.raises(base.WrongOutput, match="dropout"):
        checked(build("attention", "bf16", "efficient", **shape))


@pytest.mark.parametrize("backward", [False, True])
def test_dropouts_luck_fails_no_small_shape(cpu_dropout, backward):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for seq in [1, 2, 3, 9] * 10:
            shape = {"bs": 1, "n_heads": 1, "head_dim": 4, "seq": seq, "backward": backward}
            checked(build("attention", "fp16", "efficient", dropout=True, **shape))


@pytest.mark.parametrize(
    ("dtype", "pattern", "read", "written", "expected"),
    [
        ("bf16", "contiguous", 0, 2, "ones_like"),
        ("bf16", "contiguous", 2, 2, "mul"),
        ("fp32", "contiguous", 8, 4, "add"),
        ("fp16", "contiguous", 3, 2, "native_dropout_backward"),
        ("fp32", "memcpy", 4, 4, "clone"),
        ("fp32", "cast", 4, 2, "_to_copy"),
        ("fp16", "cast", 2, 4, "_to_copy"),
        ("bf16", "dropout", 2, 3, "mul"),  # on a GPU, one native_dropout
    ],
)
def test_elementwise_runs_the_call_that_moves_its_bytes(dtype, pattern, read, written, expected):
    moved = {"bytes_in": 3001 * read, "bytes_out": 3001 * written}
    benchmark = build("elementwise", dtype, numel=3001, pattern=pattern, **moved)
    output = checked(benchmark)
    assert aten_calls(benchmark)[-1][0] == expected
    assert output.nbytes == moved["bytes_out"] - 3001 * (pattern == "dropout")
    assert not read or sum(each.nbytes for each in benchmark.activations) == moved["bytes_in"]
    with pytest.raises(base.WrongOutput):
        benchmark.check(output * 1.3)


# Not fused SGD in bf16: on a CPU, torch 2.13's leaves the parameters as they were.
@pytest.mark.parametrize(
    ("dtype", "algorithm", "fused"),
    [
        *(("fp32", name, fused) for name in ("adamw", "sgd") for fused in (True, False)),
        *(("bf16", "adamw", fused) for fused in (True, False)),
        ("bf16", "sgd", False),
    ],
)
def test_an_optimizers_step_is_checked(dtype, algorithm, fused):
    benchmark = build("optimizer", dtype, numel=1001, tensors=3, algorithm=algorithm, fused=fused)
    parameters = checked(benchmark)
    assert [len(each) for each in parameters] == [334, 334, 333]
    before = [each.clone() for each in parameters]
    names = [name for name, _ in aten_calls(benchmark)]
    assert (f"_fused_{algorithm}_" in names) == fused
    with pytest.raises(base.WrongOutput):
        benchmark.check(before)  # as if the last step had done nothing


def test_a_reference_gradient_is_in_float64():
    x = torch.tensor([3.0], dtype=torch.bfloat16)
    [found] = gradients.reference(lambda x: 1 / x, [x], torch.ones(1))
    assert found.item() == pytest.approx(-1 / 9, rel=1e-15)
