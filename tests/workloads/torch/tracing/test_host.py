"""Tensors on the host, copies over PCIe, streams, and code that asks where it runs."""

import contextlib

import pytest

torch = pytest.importorskip("torch")

import latpred  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

nn = torch.nn
ROWS, WIDTH = 65536, 1024
TENSOR_GB = 4 * ROWS * WIDTH / 1e9


def copies(result):
    return result.ops[result.ops["op"] == "host_copy"]


@pytest.mark.parametrize("pinned", [False, True])
def test_save_on_cpu_trades_memory_for_copies(pinned):
    def forward(x, offloads):
        saving = torch.autograd.graph.save_on_cpu(pin_memory=pinned)
        with saving if offloads else contextlib.nullcontext():
            for _ in range(10):
                x = x.tanh()
        return x

    kept, moved = (
        step(forward, meta(ROWS, WIDTH, grad=True), offloads, train=True, gpu="RTX4090")
        for offloads in (False, True)
    )
    assert kept.peak_memory_gb == pytest.approx(12 * TENSOR_GB, abs=0.08)
    assert moved.peak_memory_gb == pytest.approx(4 * TENSOR_GB, abs=0.08)
    assert copies(moved).groupby("phase")["count"].sum().to_dict() == {
        "forward": 10,
        "backward": 10,
    }
    rate_gbs = 20 * TENSOR_GB / copies(moved)["gpu_time_ms"].sum() * 1e3
    assert (20 < rate_gbs < 32) if pinned else (5 < rate_gbs < 16)  # PCIe 4.0 carries 32


def test_a_copy_on_a_stream_of_its_own_overlaps_the_products():
    def forward(layer, x, overlaps):
        stream = torch.cuda.Stream() if overlaps else torch.cuda.current_stream()
        with torch.cuda.stream(stream):
            torch.empty(x.shape, pin_memory=True).copy_(x, non_blocking=True)
        y = layer(x)
        torch.cuda.synchronize()
        return y

    model = Apply(forward, linear(WIDTH, WIDTH))
    serial, overlapped = (step(model, meta(ROWS, WIDTH), on) for on in (False, True))
    assert serial.wall_ms == pytest.approx(serial.gpu_time_ms, rel=0.02)
    assert overlapped.wall_ms == pytest.approx(overlapped.ops["gpu_time_ms"].max(), rel=0.02)


def test_a_tensor_is_copied_only_where_the_program_moves_it():
    moved = step(lambda x: x + torch.randn(x.shape).to(x.device), meta(ROWS, WIDTH))
    assert calls(moved, "op") == {"host_copy": 1, "add": 1}
    assert any("on the CPU" in note for note in moved.notes)
    # CUDA would refuse these two, so there the CPU stands for the GPU.
    unplaced = step(lambda x: x + torch.randn(x.shape), meta(ROWS, WIDTH))
    assert calls(unplaced, "operator") == {"aten::randn": 1, "aten::add": 1}
    named = step(Apply(lambda f, x: f(x.to("cpu").relu()), linear(64, 64)), torch.ones(8, 64))
    assert calls(named, "op") == {"relu": 1, "gemm": 1}
    assert calls(step(lambda: torch.ones(64, 64) @ torch.ones(64, 64)), "op")["gemm"] == 1


def test_a_script_whose_device_is_the_cpu_is_priced_on_the_gpu():
    layer = nn.Linear(64, 64)
    result = latpred.predict_step(lambda x: layer.to("cpu")(x.to("cpu")), meta(8, 64), gpu="H100")
    assert calls(result, "op") == {"gemm": 1}


def test_a_data_loader_hands_over_batches_that_are_copied():
    rows = torch.utils.data.TensorDataset(torch.ones(1000, 64))
    loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
    result = step(lambda: next(iter(loader))[0].cuda().relu())
    assert calls(result, "op", "bytes") == {("host_copy", 2048): 1, ("relu", 4096): 1}


def test_a_program_is_told_that_it_is_on_cuda():
    def forward(x):
        assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
        on_host = x.cpu()
        assert not on_host.is_cuda and on_host.device.type == "cpu"
        return on_host.numpy().shape

    assert calls(step(forward, meta(8, 8)), "op") == {"host_copy": 1}


def test_packed_sequences_keep_their_lengths_on_the_host():
    def forward(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        padded, again = nn.utils.rnn.pad_packed_sequence(packed._replace(data=packed.data.relu()))
        assert again.tolist() == [3, 7, 5] and padded.shape == (7, 3, 16)
        return padded

    result = step(forward, meta(10, 3, 16, grad=True), torch.tensor([3, 7, 5]), train=True)
    assert calls(result, "numel", op="relu", phase="forward") == {15 * 16: 1}
