import pytest

from latpred import LatpredError, predict_model, predict_module

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

IDS = torch.zeros(2, 128, dtype=torch.long)
SMALL = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 512, "num_hidden_layers": 2}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def traced(function, *inputs):
    return predict_module(Apply(function), *inputs, gpu="H100")


def build(kind, config):
    with torch.device("meta"):
        return kind(config)


def calls(result, op, *fields):
    return result.ops[result.ops["op"] == op].groupby(list(fields))["count"].sum().to_dict()


def test_llamas_gemms_agree_with_predict_model():
    config = transformers.LlamaConfig(
        num_key_value_heads=8, intermediate_size=14336, vocab_size=128256
    )
    model = build(transformers.LlamaForCausalLM, config)
    ids = torch.zeros(2, 1024, dtype=torch.long)
    eager = predict_module(model, ids, logits_to_keep=1, gpu="H100", dtype="bf16")
    served = predict_model("llama8b", gpu="H100", phase="prefill", bs=2, seq=1024)
    # An engine fuses Q, K and V, and gate and up; the work is the same.
    assert calls(eager, "gemm", "M", "N", "K") == {
        (2048, 4096, 4096): 64,
        (2048, 1024, 4096): 64,
        (2048, 14336, 4096): 64,
        (2048, 4096, 14336): 32,
        (2, 128256, 4096): 1,
    }
    ours, theirs = (
        each.ops.groupby("op")[["flops", "gpu_time_ms"]].sum() for each in (eager, served)
    )
    assert ours.loc["gemm", "flops"] == theirs.loc["gemm", "flops"]
    assert ours.loc["gemm", "gpu_time_ms"] == pytest.approx(theirs.loc["gemm", "gpu_time_ms"], 0.15)
    assert ours.loc["attention"].tolist() == pytest.approx(theirs.loc["attention"].tolist())
    assert eager.weights_gb == pytest.approx(served.weights_gb)
    assert eager.tokens_per_s == pytest.approx(2048e3 / eager.wall_ms)


def test_bert():
    model = build(transformers.BertModel, transformers.BertConfig())
    mask = torch.ones_like(IDS, device="meta")
    result = predict_module(model, input_ids=IDS, attention_mask=mask, gpu="A100")
    assert calls(result, "gemm", "M", "N", "K", "bias") == {
        (256, 768, 768, True): 48,
        (256, 3072, 768, True): 12,
        (256, 768, 3072, True): 12,
        (2, 768, 768, True): 1,
    }
    assert calls(result, "attention", "n_heads", "seq", "causal") == {(12, 128, False): 12}
    assert calls(result, "layer_norm", "rows", "hidden") == {(256, 768): 25}
    assert not result.ops["name"].str.contains("dropout").any()
    assert result.dtype == "fp32" and any("TF32" in note for note in result.notes)


def test_gpt2():
    model = build(transformers.GPT2LMHeadModel, transformers.GPT2Config())
    result = predict_module(model, IDS, gpu="T4", dtype=torch.float16)
    layer = {(2304, 768): 12, (768, 768): 12, (3072, 768): 12, (768, 3072): 12}
    assert calls(result, "gemm", "N", "K") == layer | {(50257, 768): 1}
    assert calls(result, "attention", "head_dim", "causal") == {(64, True): 12}
    assert result.weights_gb == pytest.approx(2 * 0.12444, rel=1e-3)  # lm_head is tied


def test_a_causal_window_is_read_from_the_mask():
    config = transformers.MistralConfig(**SMALL, sliding_window=32)
    result = predict_module(build(transformers.MistralModel, config), IDS, gpu="H100", dtype="bf16")
    assert calls(result, "attention", "causal", "window") == {(True, 32): 2}


def test_torchs_own_transformer_with_a_float_mask():
    model = nn.Transformer(64, 4, 1, 1, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(8)
    result = predict_module(
        model, torch.ones(2, 20, 64), torch.ones(2, 8, 64), tgt_mask=mask, gpu="L4"
    )
    expected = {(20, 20, False): 1, (8, 8, True): 1, (8, 20, False): 1}
    assert calls(result, "attention", "seq", "kv_len", "causal") == expected


def test_a_decode_step_leaves_its_cache_alone():
    model = build(transformers.LlamaModel, transformers.LlamaConfig(**SMALL))
    cache = transformers.DynamicCache(config=model.config)
    for layer in range(2):
        cache.update(torch.ones(2, 2, 99, 32), torch.ones(2, 2, 99, 32), layer)
    result = predict_module(model, IDS[:, :1], None, None, cache, gpu="H100", dtype="bf16")
    assert calls(result, "attention", "seq", "kv_len", "kv_heads") == {(1, 100, 2): 2}
    assert cache.get_seq_length() == 99 and not cache.layers[0].keys.is_meta


def test_a_quantised_dtype_spares_lm_head():
    model = build(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SMALL))
    result = predict_module(model, IDS, gpu="H100", dtype="fp8")
    assert calls(result, "gemm", "dtype") == {"fp8": 14, "bf16": 1}
    served = predict_model(model.config, gpu="H100", dtype="fp8")
    assert result.weights_gb == pytest.approx(served.weights_gb, rel=1e-4)


def test_views_cost_nothing_and_a_copy_does():
    def views(x):
        return x.view(64, 32).t()[1:].unsqueeze(0).expand(3, -1, -1).detach().split(2, dim=1)

    result = traced(views, meta(2048))
    assert result.ops.empty and result.gpu_time_ms == 0
    copied = traced(lambda x: x.t().reshape(-1), meta(64, 32))
    assert copied.ops[["pattern", "bytes"]].to_numpy().tolist() == [["transposed", 2 * 2 * 2048]]


def test_an_unmodelled_op_gets_a_bandwidth_estimate_and_its_share():
    result = traced(lambda x: x.renorm(2, 0, 1.0).relu(), meta(2**14, 2**14))
    rough = result.ops.iloc[0]
    assert (rough["op"], rough["pricing"], rough["bytes"]) == ("aten::renorm", "bandwidth", 2**30)
    assert 1 < rough["gpu_time_ms"] / (2**30 / 3352e6) < 1.5
    assert result.bandwidth_share == pytest.approx(rough["gpu_time_ms"] / result.gpu_time_ms)
    assert any("aten::renorm" in note for note in result.notes)


def test_estimates_count_what_is_read_and_what_is_computed():
    lookup = predict_module(nn.Embedding(10**6, 64, device="meta"), IDS, gpu="H100").ops.iloc[0]
    assert lookup["bytes"] == 2 * 256 * 64 * 4 + 256 * 8
    layer = nn.Conv2d(512, 512, 3, padding=1, device="meta")
    conv = predict_module(layer, meta(8, 512, 64, 64), gpu="H100", dtype="bf16").ops.iloc[0]
    assert (conv["flops"], conv["bound"]) == (2 * 8 * 64 * 64 * 512 * 512 * 9, "compute")


def test_unfused_attention_and_norms():
    def attend(q, k):
        return nn.functional.rms_norm((q @ k.mT).softmax(-1) @ k, [32])

    result = traced(attend, meta(2, 4, 10, 32), meta(2, 4, 24, 32))
    assert list(result.ops["op"] + " " + result.ops["shape"]) == [
        "bmm bs=8 M=10 N=24 K=32 layout=nt",
        "softmax rows=80 hidden=24",
        "bmm bs=8 M=10 N=32 K=24",
        "rms_norm rows=80 hidden=32",
    ]


def test_the_module_is_left_as_it_was():
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    before = {name: value.clone() for name, value in module.state_dict().items()}
    x, seed = torch.ones(4, 8), torch.get_rng_state()
    assert calls(predict_module(module, x, gpu="H100", dtype="bf16"), "gemm", "dtype") == {
        "bf16": 1
    }
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert module.training and not module[0]._forward_hooks
    assert torch.equal(seed, torch.get_rng_state())


def test_fake_tensors_and_tensors_from_outside_the_module():
    with torch._subclasses.FakeTensorMode():
        module, x = nn.Linear(2**17, 2**17), torch.empty(3, 2**17)
        assert predict_module(module, x, gpu="H100").weights_gb == pytest.approx(68.72, abs=0.01)
    outside = torch.ones(16, 64)
    result = traced(lambda x: x @ outside.t(), torch.ones(5, 64))
    assert calls(result, "gemm", "M", "N", "K") == {(5, 16, 64): 1}


def test_control_flow_follows_integer_inputs_but_not_weights():
    def branch(x, flags):
        return x.relu() if flags.sum() > 1 else x

    for flags, count in ((torch.tensor([1, 1]), 1), (torch.tensor([1, 0]), 0)):
        assert (traced(branch, meta(64), flags).ops["op"] == "relu").sum() == count

    def overwritten(x):
        flags = torch.ones(64)
        first = flags[:2]
        flags.copy_(x)
        return branch(x, first)

    with pytest.raises(LatpredError, match="depends on the values"):
        traced(overwritten, meta(64))


def test_bad_input():
    with pytest.raises(LatpredError, match="use predict_model"):
        predict_module("llama8b", gpu="H100")
    with pytest.raises(LatpredError, match="Check that it takes these inputs"):
        predict_module(nn.Linear(8, 8), torch.ones(3, 9), gpu="H100")


def test_scaled_mm_is_an_fp8_gemm():
    a, b = (meta(512, 1024, dtype=torch.float8_e4m3fn) for _ in range(2))
    scale = meta(1, dtype=torch.float32)
    result = traced(
        lambda a, b, s: torch._scaled_mm(a, b.t(), s, s, out_dtype=torch.bfloat16), a, b, scale
    )
    assert calls(result, "gemm", "dtype", "M", "N", "K") == {("fp8", 512, 512, 1024): 1}


def test_a_linear_in_an_unmodelled_dtype_keeps_its_flops():
    x = meta(256, 256, dtype=torch.float64)
    assert traced(nn.functional.linear, x, x).ops["flops"].sum() == 2 * 256**3


SIDE = 8192


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: torch.mm(a, b, out_dtype=torch.float32),
        lambda a, b: torch._addmm_activation(a[0], a, b),
    ],
    ids=["out_dtype", "_addmm_activation"],
)
def test_other_spellings_of_a_bf16_gemm(product):
    result = traced(product, meta(SIDE, SIDE), meta(SIDE, SIDE))
    assert calls(result, "gemm", "dtype", "M", "N", "K") == {("bf16", SIDE, SIDE, SIDE): 1}
    assert result.gpu_time_ms == pytest.approx(1.6, rel=0.15)


def test_functional_scaled_mm_is_the_private_one():
    def public(a, b, s):
        whole = nn.functional.ScalingType.TensorWise
        return nn.functional.scaled_mm(a, b.t(), s, whole, s, whole)

    def private(a, b, s):
        return torch._scaled_mm(a, b.t(), s, s, out_dtype=torch.bfloat16)

    a, scale = meta(SIDE, SIDE, dtype=torch.float8_e4m3fn), meta(1, dtype=torch.float32)
    ours, theirs = (traced(function, a, a, scale) for function in (public, private))
    assert calls(ours, "gemm", "quantize_input", "flops") == {(False, 2 * SIDE**3): 1}
    assert ours.gpu_time_ms == theirs.gpu_time_ms


def test_an_integer_product_is_priced_and_not_computed():
    a = torch.ones(SIDE, SIDE, dtype=torch.int8)
    assert calls(traced(torch._int_mm, a, a), "gemm", "dtype", "M") == {("int8", SIDE): 1}


def test_an_out_argument_is_written_and_not_read():
    x = meta(2**20)
    for function in (torch.add, torch.sub, torch.nextafter):
        result = traced(lambda x, y, o, f=function: f(x, y, out=o), x, x.clone(), x.clone())
        assert result.ops["bytes"].tolist() == [3 * 2 * 2**20]


def test_a_keyword_that_the_model_swallows_is_noted():
    model = build(transformers.BertModel, transformers.BertConfig(num_hidden_layers=1))
    notes = predict_module(model, IDS, gpu="H100", train=True, tp=8).notes
    assert any(note.startswith("train, tp went to the **kwargs") for note in notes)
    assert not any("**kwargs" in note for note in predict_module(model, IDS, gpu="H100").notes)
