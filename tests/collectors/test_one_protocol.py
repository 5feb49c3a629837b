"""What a library or a card takes, and that a lone shape and a batch time the same thing."""

import platform

import pytest

from collect_fakes import H100, KERNEL_US, MEMSET_US, fake_cuda
from latpred.collectors.messages import Device, DeviceError, TimingJob
from latpred.collectors.workers import identity, runner, serve
from latpred.core import privacy
from latpred.ops.query import make_query

torch = pytest.importorskip("torch")
pytest.importorskip("pynvml")

from latpred.collectors.benchmarks import failures, sdpa  # noqa: E402
from latpred.collectors.timing import devices, harness, sampling  # noqa: E402


@pytest.fixture
def on_card(monkeypatch):
    def start(card):
        fake_cuda([card], patch=monkeypatch.setattr)
        monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
        monkeypatch.setattr(sampling, "_MAX_SAMPLING_S", 0.0)
        return harness.Harness(devices.Cuda(0))

    yield start
    torch.set_grad_enabled(True)


def test_a_lone_shape_and_a_batch_count_memsets_and_rewrite_activations_alike(on_card, monkeypatch):
    single, scratch, real = on_card(H100), torch.empty(4), torch.nn.functional.relu
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x: (scratch.zero_(), real(x))[1])
    rewritten = []
    monkeypatch.setattr(
        single, "flush_cache", lambda tensors=(): rewritten.append([len(x) for x in tensors])
    )
    query = make_query("relu", "H100", "fp32", "torch", numel=2**19)  # eight times the fake's L2
    alone = single.measure(query)
    rewritten_alone = rewritten[-1]

    assert single.check_for_batch(query)
    batch = harness.TimedBatch(single)
    batch.sample(query)
    batched = batch.finish()[query]
    assert alone.gpu_time_ms == batched.gpu_time_ms == (KERNEL_US + MEMSET_US) / 1e3
    assert (alone.timer, alone.kernel) == (batched.timer, batched.kernel)
    assert rewritten_alone == rewritten[-1] == [2**19]


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("gfx942:sramecc+:xnack-", torch.float8_e4m3fnuz), ("gfx950", torch.float8_e4m3fn)],
)
def test_an_amd_card_gets_the_fp8_that_it_multiplies(on_card, monkeypatch, architecture, dtype):
    seen = set()

    def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype):
        seen.update([a.dtype, b.dtype])
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    single = on_card(H100 | {"name": "", "architecture": architecture})
    result = single.measure(make_query("gemm", "MI300X", "fp8", "torch", M=16, N=32, K=32))
    assert result.detail["checked"] and seen == {dtype}
    assert single.target.device.name == architecture[:6]


def test_cudnn_gets_its_dropout_in_sixteenths(monkeypatch):
    def attention(q, k, v, dropout_p, **options):
        if not (16 * dropout_p).is_integer() or not dropout_p:
            raise RuntimeError("No available kernel. Aborting execution.")

    monkeypatch.setattr(sdpa.F, "scaled_dot_product_attention", attention)
    shape = {"bs": 1, "seq": 8, "n_heads": 2, "head_dim": 8, "dropout": True}
    query = make_query("attention", "H100", "bf16", "cudnn", **shape)
    [variant] = harness.build(query, torch.device("cpu")).variants
    assert variant.config == {"sdpa_backend": "cudnn_attention"}


def test_a_release_without_grouped_mm_refuses_the_shape(on_card, monkeypatch):
    monkeypatch.delattr(torch, "_grouped_mm")
    query = make_query("grouped_gemm", "H100", "bf16", "torch", groups=2, M=16, N=16, K=16)
    result = serve._measure(on_card(H100), TimingJob(query, "", 0))
    assert result.detail["failure"] == "unsupported" and "_grouped_mm" in result.reason


def test_a_refusal_after_which_the_device_is_dead_is_a_device_error(on_card, monkeypatch):
    def ruined():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    single = on_card(H100)
    monkeypatch.delattr(torch.nn.functional, "relu")
    monkeypatch.setattr(single.target, "synchronize", ruined)
    result = serve._measure(single, TimingJob(make_query("relu", "H100", numel=8), "", 0))
    assert result.detail["failure"] == "device_error"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling"), "unsupported"),
        (RuntimeError("CUDA error: no kernel image is available for execution"), "unsupported"),
        (RuntimeError("torch._grouped_mm is only supported on CUDA devices with"), "unsupported"),
        (RuntimeError("\"addmm_cuda\" not implemented for 'Float8_e4m3fn'"), "unsupported"),
        (RuntimeError("Expected trailing dimension of mat1 to be divisible by 16"), "unsupported"),
        (ModuleNotFoundError("No module named 'triton'"), "unsupported"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "out_of_memory"),
        (RuntimeError("CUDA error: misaligned address"), "device_error"),
        (AttributeError("'NoneType' object has no attribute 'shape'"), "error"),
    ],
)
def test_the_kinds_of_failure(error, kind):
    assert failures.failure_kind(error) == kind


@pytest.mark.parametrize(
    ("name", "gib", "sms", "capability", "gpu"),
    [
        ("AMD Radeon Graphics", 191.98, 304, "gfx942", "MI300X"),
        ("gfx942", 255.98, 304, "gfx942", "MI325X"),
        ("NVIDIA GeForce RTX 4060 Ti", 15.6, 34, "8.9", "RTX4060Ti-16GB"),
        ("NVIDIA GeForce RTX 3080", 11.7, 70, "8.6", "RTX3080-12GB"),
        ("AMD Radeon Graphics", 64, 104, "gfx90a", "AMD Radeon Graphics"),
    ],
)
def test_a_device_is_known_by_its_figures(name, gib, sms, capability, gpu):
    assert identity.gpu_id(Device("cuda", 0, name, gib, 32, sms, capability)) == gpu


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ada/env/lib/libcudnn.so.9: cannot open", "libcudnn.so.9: cannot open"),
        ("No such file: '/home/Ada Lovelace/x.json'.", "No such file: '<path>'."),
        (r"in C:\Users\ada\run.py.", "in run.py."),
        ("rig7.lab.org (rig7, ip=10.1.2.3)", "<host> (<host>, ip=<address>)"),
        ("GPU-12345678-9abc-def0-1234-56789abcdef0 fell off", "<uuid> fell off"),
        ("900 GB/s and/or 1 / 2 in torch 2.14.1", "900 GB/s and/or 1 / 2 in torch 2.14.1"),
    ],
)
def test_text_that_is_handed_on_names_no_machine(text, expected):
    assert privacy.anonymous(text, ["rig7.lab.org"]) == expected


def test_a_lost_device_is_reported_without_its_host():
    class Gone:
        device = Device("cuda", 3, "card", 80, 50, host="rig7")

        def measure(self, job, timeout_s):
            raise DeviceError(f"Ask {platform.node()}.")

    outcome = runner.run({"H100-SXM": [Gone()]}, {make_query("relu", "H100", numel=8): None})
    assert outcome.lost == ["Lost cuda:3 (card) on <host>. Ask <host>."]
    assert outcome.lost_hosts == ["rig7"]
