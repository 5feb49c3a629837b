"""Quantised weights and sparse gradients."""

import pytest

torch = pytest.importorskip("torch")

import latpred  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

nn, BF16 = torch.nn, torch.bfloat16
WIDTH = 1024


def test_float8_training_multiplies_in_fp8_three_times_a_layer():
    float8 = pytest.importorskip("torchao.float8")
    model = nn.Sequential(*(linear(WIDTH, WIDTH, bias=False, dtype=BF16) for _ in range(4)))
    model = float8.convert_to_float8_training(model)
    traced = latpred.trace_step(model, meta(4096, WIDTH, dtype=BF16), train=True)
    for compiled in (False, True):
        assert calls(traced.predict("H100", compiled=compiled), "dtype", op="gemm") == {"fp8": 12}


def test_nf4_weights_take_half_a_byte_and_their_scales():
    nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    layer = nn.Module()
    layer.weight = nn.Parameter(nf4.to_nf4(torch.randn(256, 256, dtype=BF16)), requires_grad=False)
    model = Apply(lambda layer, x: nf4.linear_nf4(x, layer.weight), layer)
    result = step(model, meta(64, 256, dtype=BF16))
    assert result.weights_gb * 1e9 / 256**2 == pytest.approx(1 / 2 + 1 / 64, rel=0.01)
    assert calls(result, "M", "N", "K", op="gemm") == {(64, 256, 256): 1}
    assert layer.weight.quantized_data.device.type == "cpu"


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bitsandbytes_4bit_unpacks_for_many_rows_and_not_for_one(device):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(WIDTH, WIDTH, False, BF16, quant_type="nf4", device=device).to(device)
    stored = layer.weight.dtype
    many, one = (step(layer, meta(rows, WIDTH, dtype=BF16)) for rows in (4096, 1))
    assert calls(many, "dtype", "M", op="gemm") == {("bf16", 4096): 1}
    assert calls(many, "bytes_out", operator="bitsandbytes::dequantize_4bit") == {2 * WIDTH**2: 1}
    assert calls(one, "op", "dtype") == {("gemm", "int4"): 1}
    assert many.weights_gb * 1e9 / WIDTH**2 == pytest.approx(1 / 2 + 1 / 64, rel=0.01)
    assert layer.weight.dtype == stored and layer.weight.bnb_quantized == (device == "cpu")


def test_bitsandbytes_8bit_multiplies_in_int8():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, False, threshold=6.0, device="meta")
    result = step(layer, meta(256, WIDTH, dtype=torch.float16, grad=True), train=True)
    assert calls(result, "phase", "dtype", op="gemm") == {
        ("forward", "int8"): 1,
        ("backward", "fp16"): 1,
    }
    assert result.weights_gb * 1e9 == pytest.approx(WIDTH**2 + 4 * WIDTH) and layer.state.CB is None


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_holds_only_the_rows_that_were_looked_up(kind):
    table_gb, ids = 4 * 10**7 * 64 / 1e9, torch.ones(512, 20, dtype=torch.long)
    dense, sparse = (
        step(kind(10**7, 64, sparse=on, device="meta"), ids, train=True, optimizer="sgd_fused")
        for on in (False, True)
    )
    assert dense.peak_memory_gb - sparse.peak_memory_gb == pytest.approx(table_gb, rel=0.01)
    assert calls(sparse, "numel", op="optimizer") == {ids.numel() * 64: 1}


@pytest.mark.parametrize(("name", "states"), [("SGD", 0), ("Adagrad", 1), ("SparseAdam", 2)])
def test_sparse_optimizers_never_pass_over_the_whole_table(name, states):
    table = nn.Embedding(10**7, 64, sparse=True, device="meta")
    optimizer = getattr(torch.optim, name)(table.parameters(), lr=0.1)

    def train(ids):
        table(ids).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    result = latpred.predict_step(train, torch.arange(4096), gpu="H100")
    assert result.optimizer_gb == pytest.approx(states * result.weights_gb, abs=1e-3)
    assert "optimizer" in calls(result, "phase") and result.ops["bytes"].sum() < 1e8
