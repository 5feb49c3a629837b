"""torch.nn's layers, against torch's own counts and what cuDNN is known to take."""

import random

import pytest

import latpred
from latpred.core.catalog import resolve_gpu

torch = pytest.importorskip("torch")
nn = torch.nn

IMAGES, VOLUMES, SEQUENCES = (32, 64, 56, 56), (8, 16, 16, 32, 32), (50, 32, 512)


def step(make, sizes, gpu="H100", dtype=torch.float32, **options):
    with torch.device("meta"):
        x = torch.empty(sizes, dtype=dtype, requires_grad=options.get("train", False))
        layer = make().to(dtype)
    return latpred.predict_step(layer, x, gpu=gpu, optimizer=None, **options)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    ("op", "make", "sizes"),
    [
        ("conv", lambda: nn.Conv1d(32, 64, 3), SEQUENCES),
        ("conv", lambda: nn.Conv2d(64, 64, (1, 7)), IMAGES),
        ("conv", lambda: nn.Conv2d(64, 64, 3, dilation=2), IMAGES),
        ("conv", lambda: nn.Conv3d(16, 16, 3, groups=16), VOLUMES),
        ("conv", lambda: nn.ConvTranspose3d(16, 32, 3, 2, 1, 1), VOLUMES),
        ("conv2d", lambda: nn.ConvTranspose2d(64, 32, 4, 2, 1), IMAGES),
        ("pool", lambda: nn.MaxPool1d(4), SEQUENCES),
        ("pool", lambda: nn.MaxPool2d(3, 2, ceil_mode=True), IMAGES),
        ("pool", lambda: nn.AvgPool3d(2), VOLUMES),
        ("pool", lambda: nn.AdaptiveMaxPool2d(7), IMAGES),
        ("instance_norm", lambda: nn.InstanceNorm3d(16), VOLUMES),
        ("group_norm", lambda: nn.GroupNorm(8, 64), IMAGES),
        ("recurrent", lambda: nn.GRU(512, 256, 2, batch_first=True), SEQUENCES),
        ("recurrent", lambda: nn.RNN(512, 256), SEQUENCES),
        ("gemm", lambda: nn.LSTMCell(512, 256), SEQUENCES[1:]),
        ("gemm", lambda: nn.GRUCell(512, 256), SEQUENCES[1:]),
    ],
)
def test_a_layer_has_a_formula_of_its_own(op, make, sizes, train):
    ops = step(make, sizes, train=train).ops
    assert set(ops["pricing"]) == {"modelled"}
    phases = set(ops.loc[ops["op"] == op, "phase"])
    assert phases == ({"forward", "backward"} if train else {"forward"})


@pytest.mark.parametrize("seed", range(20))
def test_a_windows_outputs_are_as_many_as_torchs(seed):
    rng = random.Random(seed)
    dims = rng.randint(1, 3)
    kernel, stride, dilation = ([rng.randint(1, 3) for _ in range(dims)] for _ in range(3))
    sizes = (2, 8, *(rng.randint(7, 20) for _ in range(dims)))
    padding = [side // 2 for side in kernel]
    pool = getattr(nn, f"MaxPool{dims}d")(kernel, stride, padding, dilation)
    outputs = pool(torch.zeros(sizes)).numel()
    [flops] = step(lambda: pool, sizes).ops["flops"]
    assert flops == outputs * torch.Size(kernel).numel()


def test_an_lstm_is_one_call_of_cudnn():
    lstm = step(lambda: nn.LSTM(512, 512), SEQUENCES, "V100")
    assert lstm.wall_ms == pytest.approx(2.6, rel=0.2)
    assert set(lstm.ops["operator"]) <= {"aten::_cudnn_rnn", "aten::zeros"}


def test_each_direction_of_each_layer_does_its_products():
    ops = step(lambda: nn.LSTM(512, 256, 2, bidirectional=True), SEQUENCES).ops
    weights = 2 * 2 * 4 * 256 * (512 + 256)
    products = ops[ops["op"].isin(["gemm", "recurrent"])]
    assert products["flops"].sum() == 2 * 50 * 32 * weights


def test_packed_sequences_take_as_many_steps_as_the_longest():
    lstm, lengths = nn.LSTM(64, 128, device="meta"), [40, 30, 20, 10]

    def run(x):
        return lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data

    ops = latpred.predict_step(run, torch.empty(50, 4, 64, device="meta"), gpu="H100").ops
    assert ops.loc[ops["op"] == "recurrent", "seq"].tolist() == [40]
    assert ops.loc[ops["op"] == "gemm", "M"].tolist() == [sum(lengths)]


@pytest.mark.parametrize("dtype", ["tf32", "fp16"])
@pytest.mark.parametrize(("bs", "hidden"), [(10, 256), (32, 1024), (128, 4096)])
def test_an_h100s_recurrent_step_takes_about_its_two_kernels(dtype, bs, hidden):
    asked = {"gpu": "H100", "dtype": dtype, "backend": "torch"}
    product = latpred.predict("gemm", M=bs, N=4 * hidden, K=hidden, cache="warm", **asked)
    values = bs * hidden
    gates = latpred.predict(
        "elementwise", gpu="H100", numel=values, bytes_in=36 * values, bytes_out=8 * values
    )
    steps = latpred.predict("recurrent", bs=bs, seq=1000, hidden=hidden, **asked)
    each_ms = product.gpu_time_ms + gates.gpu_time_ms
    assert steps.gpu_time_ms / 1000 == pytest.approx(each_ms, rel=0.3)


def test_a_depthwise_volume_is_no_faster_than_a_v100_ran_it():
    def make():
        return nn.Conv3d(96, 96, 3, padding=1, groups=96, bias=False)

    assert 5.4 <= step(make, (8, 96, 32, 28, 28), "V100", train=True).gpu_time_ms < 11


def test_a_few_patches_of_a_video_take_as_long_as_several_hundred():
    def make():
        return nn.Conv3d(3, 1152, (2, 16, 16), (2, 16, 16))

    few, many = (step(make, (n, 3, 2, 16, 16), "H20", torch.bfloat16) for n in (64, 484))
    assert few.low_ms < 0.25 < few.high_ms
    assert many.gpu_time_ms == pytest.approx(few.gpu_time_ms, rel=0.25)


def test_a_dilated_transposed_convolution_gains_nothing_from_its_stride():
    def time_ms(dilation):
        shape = {"bs": 16, "c_in": 64, "c_out": 64, "height": 64, "width": 128, "kernel_size": 5}
        how = {"stride": 5, "dilation": dilation, "transposed": True}
        return latpred.predict("conv", gpu="H100", **shape, **how).gpu_time_ms

    assert time_ms(2) > 1.5 * time_ms(1)


@pytest.mark.parametrize("grad", ["none", "input", "weight"])
@pytest.mark.parametrize("groups", [1, 64])
def test_a_square_conv_is_conv2d(grad, groups):
    shape = {"bs": 32, "c_in": 64, "c_out": 64, "height": 56, "width": 40, "kernel_size": 3}
    shape |= {"stride": 2, "padding": 1, "groups": groups, "grad": grad}
    general, square = (latpred.predict(op, gpu="H100", **shape) for op in ("conv", "conv2d"))
    assert general.gpu_time_ms == pytest.approx(square.gpu_time_ms)


@pytest.mark.parametrize("gpu", ["H100", "L4"])
def test_bags_of_random_ids_read_every_row_from_dram(gpu):
    bags = nn.EmbeddingBag(10_000_000, 128, mode="sum", device="meta")
    ids = torch.empty(16384, 100, dtype=torch.long, device="meta")
    at_peak_ms = 16384 * 100 * 512 / resolve_gpu(gpu).mem_bw_gbs / 1e6
    assert at_peak_ms <= latpred.predict_step(bags, ids, gpu=gpu).gpu_time_ms < 2 * at_peak_ms


def test_a_depthwise_upsampler_takes_no_longer_than_a_few_dense_ones():
    depthwise, dense = (
        step(lambda n=n: nn.ConvTranspose2d(64, 64, 16, 8, 4, groups=n), (16, 64, 32, 32))
        for n in (64, 1)
    )
    assert depthwise.gpu_time_ms < 3 * dense.gpu_time_ms


def test_a_depthwise_inputs_gradient_sums_over_each_channels_filters():
    shape = {"bs": 32, "c_in": 32, "groups": 32, "height": 56, "width": 56, "kernel_size": 3}
    one, many = (
        latpred.predict("conv2d", gpu="H100", grad="input", c_out=n, **shape) for n in (32, 1024)
    )
    assert many.gpu_time_ms > 5 * one.gpu_time_ms


def test_a_projection_makes_an_lstms_steps_cheaper():
    plain, projected = (
        step(lambda n=n: nn.LSTM(512, 8192, proj_size=n), (50, 128, 512)) for n in (0, 512)
    )
    assert projected.gpu_time_ms < plain.gpu_time_ms / 6


@pytest.mark.parametrize("gpu", ["H100", "MI300X"])
def test_a_short_recurrent_step_takes_microseconds_in_any_dtype(gpu):
    wide, narrow = (
        latpred.predict("recurrent", gpu=gpu, dtype=dtype, bs=1, seq=1000, hidden=128).gpu_time_ms
        for dtype in ("fp32", "bf16")
    )
    assert narrow <= 1.1 * wide < 10
