"""The trace sees the kernels that CUDA would launch, and not those of the meta device."""

import threading

import pytest

torch = pytest.importorskip("torch")

from latpred import LatpredError  # noqa: E402
from latpred.workloads.torch.tracing.autocast import POLICIES  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

nn, F = torch.nn, torch.nn.functional
BF16 = torch.bfloat16


def test_autocast_covers_the_operators_that_cudas_does():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    theirs = {name.removeprefix("aten::") for name in registered}
    # It only raises for the first, and the others run inside operators that are covered.
    assert theirs - set(POLICIES) == {
        "binary_cross_entropy",
        "_convolution.deprecated",
        "_scaled_dot_product_flash_attention",
        "cudnn_convolution",
        "cudnn_convolution_transpose",
        "_thnn_fused_gru_cell",
        "_thnn_fused_lstm_cell",
    }
    assert set(POLICIES) <= theirs


def test_a_weight_is_cast_once_and_an_activation_each_time():
    twice = Apply(lambda layer, x: layer(x) + layer(x), linear(64, 32, bias=False))
    result = step(twice, meta(8, 64), autocast="bf16")
    assert calls(result, "numel", pattern="cast") == {64 * 32: 1, 8 * 64: 2}
    assert calls(result, "dtype", op="gemm") == {"bf16": 2}


def test_autocast_keeps_norms_and_softmax_in_fp32_and_reaches_inside_torchs_modules():
    layer = nn.TransformerEncoderLayer(64, 4, 128, device="meta")
    result = step(
        Apply(lambda f, x: f(x).half().softmax(-1), layer), meta(2, 16, 64), autocast=torch.float16
    )
    dtypes = calls(result, "op", "dtype")
    assert (dtypes["gemm", "fp16"], dtypes["attention", "fp16"]) == (4, 1)
    assert (dtypes["layer_norm", "fp32"], dtypes["softmax", "fp32"]) == (2, 1)


@pytest.mark.parametrize("device", ["cuda", None])
def test_a_modules_own_autocast_regions_count(device):
    def forward(layer, x):
        with torch.autocast(device or x.device.type, enabled=False):
            exact = layer(x)
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == BF16
        return layer(exact)

    result = step(Apply(forward, linear(64, 64)), meta(8, 64), autocast="bf16")
    assert calls(result, "dtype", op="gemm") == {"fp32": 1, "bf16": 1}


def test_dropout_and_rms_norm_are_fused_in_both_directions():
    model = nn.Sequential(nn.RMSNorm(64, device="meta"), nn.Dropout(0.1))
    result = step(model, meta(8, 64, grad=True), train=True, optimizer=None)
    assert [x for x in result.ops["operator"] if "dropout" in x or "norm" in x][:4] == [
        "aten::_fused_rms_norm",
        "aten::native_dropout",
        "aten::native_dropout_backward",
        "aten::_fused_rms_norm_backward",
    ]
    assert "dropout" not in " ".join(step(model, meta(8, 64)).ops["operator"])


def test_attention_is_one_kernel_each_way_with_its_flags():
    q = meta(2, 16, 8, 64, dtype=BF16, grad=True)
    mask = torch.ones(2, 1, 16, 16, dtype=torch.bool).tril()

    def attend(x, mask):
        heads = x.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, mask, dropout_p=0.1)
        return mixed.transpose(1, 2).view(2, 16, 512)  # a view only in CUDA's layout

    result = step(attend, q, mask, train=True)
    assert calls(result, "phase", "mask", "dropout", "causal", op="attention") == {
        ("forward", True, True, False): 1,
        ("backward", True, True, False): 1,
    }


@pytest.mark.parametrize(
    ("q", "k"), [((8, 16, 64), (8, 16, 64)), ((2, 8, 16, 64), (2, 2, 16, 64))], ids=["3-D", "GQA"]
)
def test_attention_that_no_fused_kernel_takes_runs_unfused(q, k):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=q.dim() == 4)

    result = step(attend, meta(*q), meta(*k))
    assert calls(result, "op")["bmm"] == 2 and "attention" not in calls(result, "op")
    assert any("run unfused" in note for note in result.notes)


def test_channels_last_carries_through_a_network_and_its_gradients():
    with torch.device("meta"):
        parts = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2), nn.Conv2d(16, 16, 1)]
    model = nn.Sequential(*parts).to(memory_format=torch.channels_last)
    result = step(model, meta(4, 8, 20, 20), train=True)
    assert calls(result, "grad", "dtype", op="conv2d", channels_last=True) == {
        ("none", "tf32"): 2,
        ("input", "tf32"): 1,
        ("weight", "tf32"): 2,
    }
    assert calls(result, "channels_last", op="batch_norm") == {True: 2}
    assert calls(result, "name", pattern="transposed") == {"0": 2}  # the input, for each pass
    assert set(calls(step(model, meta(4, 8, 20, 20), gpu="V100"), "dtype")) == {"fp32"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_runs_the_forward_pass_again_and_saves_memory(reentrant):
    def forward(*parts, again):
        *layers, x = parts
        for layer in layers:
            x = (
                torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=reentrant)
                if again
                else layer(x)
            )
        return x

    layers = [nn.Sequential(linear(256, 2048), nn.GELU(), linear(2048, 256)) for _ in range(6)]
    plain, saving = (
        step(
            Apply(lambda *x, again=again: forward(*x, again=again), *layers),
            meta(65536, 256, grad=True),
            train=True,
            autocast="bf16",
        )
        for again in (False, True)
    )
    assert calls(plain, "phase", op="gelu") == {"forward": 6, "backward": 6}
    assert calls(saving, "phase", op="gelu") == {"forward": 6, "backward": 12}
    assert set(calls(saving, "dtype", op="gemm")) == {"bf16"}
    assert saving.peak_memory_gb < 0.5 * plain.peak_memory_gb


def test_code_that_names_cuda_traces_without_it():
    def forward(x):
        flags = torch.tensor([1, 1], device="cuda")
        assert flags.sum() == 2
        return x.cuda() + torch.zeros(8, 8, device="cuda:0") + torch.ones(8, 8).to("cuda")

    assert calls(step(forward, meta(8, 8)), "op")["add"] == 2


def test_a_trace_leaves_torch_as_it_was_in_this_thread_and_in_others():
    def elsewhere():
        with torch.autocast("cpu", BF16):
            seen.append((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        seen.append(torch.is_autocast_enabled("cuda"))

    def forward(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        raise ValueError("stop here")

    seen, start = [], torch.autocast.__init__
    with pytest.raises(LatpredError, match="stop here"):
        step(forward, meta(8), autocast="fp16")
    assert seen == [BF16, False]
    assert torch.autocast.__init__ is start and not torch.is_autocast_enabled("cpu")
    assert F.dropout(torch.ones(4, requires_grad=True)).grad_fn.name() == "MulBackward0"


def test_the_callers_modes_do_not_reach_the_step():
    layer, x = linear(64, 64), meta(8, 64)
    with torch.inference_mode(), torch.autocast("cpu", BF16), torch.device("meta"):
        products = calls(step(layer, x, train=True), "phase", "dtype", op="gemm")
    assert products == {("forward", "fp32"): 1, ("backward", "fp32"): 1}
