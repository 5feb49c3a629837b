"""A transformers model is priced with the kernels that its users install."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import latpred  # noqa: E402

SIZES = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 128}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
MAMBA2 = {"num_heads": 16, "head_dim": 64, "n_groups": 1, "state_size": 128}
DELTA_NET = HEADS | {"layer_types": ["linear_attention", "full_attention"]}


def model_of(family, dtype=torch.bfloat16, attention=None, **values):
    config = transformers.AutoConfig.for_model(family, **SIZES | values)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )


def step(model, seq=2048, gpu="H100", inputs=None, **how):
    ids = torch.ones(1, seq, dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False} | (inputs or {})
    return latpred.predict_step(model, kwargs=inputs, gpu=gpu, train=True, **how)


def attention(result, *fields):
    rows = result.ops.query("op == 'attention' and phase == 'forward'")
    return sorted(zip(*(rows[name].tolist() for name in fields), strict=True))


def names(result, package):
    return any(package in note and "as if installed" in note for note in result.notes)


def test_a_window_that_hides_nothing_costs_what_none_does():
    windowed, plain = (step(model_of("mistral", **HEADS, sliding_window=w)) for w in (2048, None))
    assert windowed.gpu_time_ms == pytest.approx(plain.gpu_time_ms, rel=0.1)
    assert windowed.peak_memory_gb == pytest.approx(plain.peak_memory_gb, rel=0.02)
    assert names(windowed, "FlashAttention") and not names(plain, "FlashAttention")


def test_a_window_is_skipped_unless_told_otherwise():
    model = model_of("mistral", **HEADS, sliding_window=256)
    flash = step(model)
    assert attention(flash, "window", "kv_heads", "count") == [(256, 2, 2)]
    fallback = step(model, installed_kernels=False)
    assert attention(fallback, "mask") == [(True,)] and fallback.gpu_time_ms > flash.gpu_time_ms
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        chosen = step(model)
    eager = step(model_of("mistral", attention="eager", **HEADS, sliding_window=256))
    for result in (chosen, eager):
        assert "attention" not in set(result.ops["op"]) and not names(result, "FlashAttention")


def test_flash_attention_needs_16_bits_and_ampere():
    model = model_of("mistral", torch.float32, **HEADS, sliding_window=256)
    assert any("takes no fp32" in note for note in step(model, seq=512).notes)
    assert names(step(model, seq=512, autocast="fp16"), "FlashAttention")
    assert not names(step(model, seq=512, autocast="fp16", gpu="T4"), "FlashAttention")


def test_packed_sequences_attend_each_to_itself():
    positions = {"position_ids": torch.arange(512).repeat(4)[None]}
    assert attention(step(model_of("llama", **HEADS), inputs=positions), "bs", "seq") == [(4, 512)]


def test_sinks_need_no_eager_attention():
    result = step(model_of("gpt_oss", **HEADS, num_local_experts=4, num_experts_per_tok=2))
    assert attention(result, "window") == [(0,), (128,)]


def test_a_model_that_asks_for_flash_attention_gets_it():
    model = model_of("llama", **HEADS)
    model.config._attn_implementation = "flash_attention_2"
    assert attention(step(model), "seq", "causal", "count") == [(2048, True, 2)]


@pytest.mark.parametrize(
    ("family", "values", "package"),
    [
        ("mamba2", MAMBA2, "mamba_ssm"),
        ("mamba", {}, "mamba_ssm"),
        ("qwen3_5_text", DELTA_NET, "flash-linear-attention"),
    ],
)
def test_a_scan_is_a_few_kernels_and_trains_every_weight(family, values, package):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = model_of(family, **values)
    short, long = step(model, seq=256), step(model, seq=2048)
    assert names(long, package) and long.launches == pytest.approx(short.launches, rel=0.05)
    assert long.optimizer_gb == pytest.approx(2 * long.weights_gb, rel=1e-3)


def test_mamba2_spends_far_less_than_its_fallback_and_still_runs_afterwards():
    model = model_of("mamba2", **MAMBA2)
    fast, slow = step(model), step(model, installed_kernels=False)
    assert slow.gpu_time_ms > 2 * fast.gpu_time_ms and not names(slow, "mamba_ssm")
    real = transformers.Mamba2ForCausalLM(model.config)
    assert real(torch.ones(1, 4, dtype=torch.long)).logits.isfinite().all()


def test_a_stand_in_replaces_an_installed_kernel_as_the_note_advises():
    model, scan = model_of("mamba", num_hidden_layers=1), "mamba_ssm::selective_scan_fn"
    assert step(model).notes[0].startswith(scan)

    def as_gelu(x, *_):
        return {"op": "gelu", "numel": x.numel()}

    result = step(model, stand_ins={scan: as_gelu, f"{scan}_backward": as_gelu})
    assert result.ops.query("op == 'gelu'")["numel"].tolist() == [2048 * 512] * 2
    assert result.bandwidth_share == 0 and "stand_ins" not in " ".join(result.notes)
