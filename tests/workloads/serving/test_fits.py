"""One verdict on a served model's memory, from every function."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest

from latpred import plan_deployment, predict_model, predict_serving
from latpred.errors import QueryError

FAULTS = Path(__file__).parent / "faults"
GIB = 2**30
SHORT = {"input_tokens": 32, "output_tokens": 8}


def config(name):
    return json.loads((FAULTS / f"{name}.json").read_text())


def verdict(result):
    return result.fits, result.kv_cache_tokens, pytest.approx(result.kv_cache_room_gb)


@pytest.mark.parametrize("gpu", ["L4", "A10G"])
def test_the_room_for_cache_is_near_vllms_log(gpu):
    logged_tokens = 4.60 * GIB / (32 * 2 * 8 * 128 * 2)
    step = predict_model("llama8b", gpu)
    assert step.kv_cache_room_gb * 1e9 / GIB == pytest.approx(4.60, rel=0.15)
    assert step.kv_cache_tokens == pytest.approx(logged_tokens, rel=0.15)
    # `vllm serve` takes steps of 2,048 tokens on such a card.
    as_served = predict_model("llama8b", gpu, max_batch_tokens=2048)
    assert as_served.kv_cache_tokens == pytest.approx(logged_tokens, rel=0.03)


def test_what_is_within_the_card_but_beyond_the_engines_share_does_not_fit():
    step = predict_model("llama8b", "H100", bs=60, seq=8192)
    served = predict_serving("llama8b", "H100", bs=60, input_tokens=8000, output_tokens=192)
    assert step.weights_gb + step.kv_cache_gb < step.gpu_memory_gb == 85.0
    for result in (step, served):
        assert result.fits is False and result.notes[0].startswith("It does not fit")
    most = step.kv_cache_tokens // 8192
    assert predict_model("llama8b", "H100", bs=most, seq=8192).fits
    assert not predict_model("llama8b", "H100", bs=most + 1, seq=8192).fits


def test_a_plan_offers_nothing_that_does_not_start():
    model = config("no-room-to-serve")
    with pytest.raises(QueryError, match=r"No deployment .* fits"):
        plan_deployment(model, {"H100": 2}, max_gpus=1, **SHORT)
    step = predict_model(model, "H100", seq=40)
    assert (step.fits, step.kv_cache_tokens) == (False, 0)
    assert predict_model(model, "H100", tp=2).fits


@pytest.mark.parametrize(("gpu", "bs", "seq"), [("H100", 44, 8192), ("L4", 1, 32_000)])
def test_prompts_go_through_in_steps_and_so_get_the_verdict_of_their_decode(gpu, bs, seq):
    decode = predict_model("llama8b", gpu, bs=bs, seq=seq)
    prefill = predict_model("llama8b", gpu, phase="prefill", bs=bs, seq=seq)
    assert decode.fits and verdict(prefill) == verdict(decode)
    # In one step, the H100's 47 GB of cache would need 37 GB of activations beside them.
    at_once = {"phase": "prefill", "bs": bs, "seq": seq, "max_batch_tokens": bs * seq}
    assert predict_model("llama8b", gpu, **at_once).fits is False


def test_an_encoders_batch_is_one_step():
    assert predict_model("bert-large", "T4", bs=64, seq=512).fits
    assert predict_model("bert-large", "T4", bs=4096, seq=512).fits is False


def test_a_vision_encoder_takes_room_from_the_cache():
    text = config("fp8-on-ampere")
    tower = {"num_hidden_layers": 45, "hidden_size": 3200, "intermediate_size": 12800}
    alone, seeing = (predict_model(c, "H100") for c in (text, text | {"vision_config": tower}))
    # That is InternViT-6B, which has 5.5 billion weights.
    assert alone.kv_cache_room_gb - seeing.kv_cache_room_gb == pytest.approx(11.1, rel=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_every_function_gives_one_verdict(seed):
    draw = random.Random(seed).choice
    model = draw(["llama8b", "qwen3-32b", "gpt-oss-20b", "qwen3-30b-a3b", "qwen3.5-27b"])
    gpu, longest = draw(["L40S", "A100", "H100", "MI300X"]), draw([600, 5000, 30_000])
    shared = {"max_batch_tokens": draw([2048, 8192]), "draft_tokens": draw([0, 2])}
    lengths = {"input_tokens": longest - 100, "output_tokens": 100}
    options = plan_deployment(model, {gpu: 1}, max_gpus=4, **lengths, **shared).options
    assert options["fits"].all()
    for option in options.loc[
        options.groupby(["tp", "ep", "dp", "pp"])["bs"].idxmax()
    ].itertuples():
        same = shared | {name: getattr(option, name) for name in ("tp", "ep", "dp", "pp")}
        for bs in (option.bs, option.bs + 1):
            step = predict_model(model, gpu, bs=bs, seq=longest, **same)
            assert verdict(predict_serving(model, gpu, bs=bs, **lengths, **same)) == verdict(step)
            if bs == option.bs:
                assert verdict(option) == verdict(step)
            elif option.bs < 1024:
                assert step.fits is False


@pytest.mark.parametrize(
    ("name", "gpu", "weights_gb"), [("fp8-on-ampere", "RTX3090", 17.2), ("bnb-nf4", "RTX4090", 9.5)]
)
def test_weights_stay_as_they_are_stored(name, gpu, weights_gb):
    step = predict_model(config(name), gpu)
    assert step.fits and step.weights_gb == pytest.approx(weights_gb, abs=0.05)
    assert plan_deployment(config(name), {gpu: 1}, max_gpus=1, max_bs=2, **SHORT).best


def ao(recipe, **options):
    return {
        "quant_method": "torchao",
        "quant_type": {"default": {"_type": recipe, "_data": options}},
    }


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),  # as in the QLoRA paper
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.127),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, 8),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, 3.125),
        ({"quant_method": "gptq", "bits": 8, "dynamic": {"+:.*": {"bits": 2}}}, 2),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*": {}}}, 16),
        ({"quant_method": "auto-round", "bits": 2, "extra_config": {".*": {"bits": 16}}}, 16),
        ({"quant_method": "hqq", "quant_config": {"weight_quant_params": {"nbits": 2}}}, 2.5),
        ({"quant_method": "quanto", "weights": "float8"}, 8),
        ({"quant_method": "quanto", "weights": "int4"}, 4.25),
        ({"quant_method": "torchao", "quant_type": "int8_weight_only"}, 8),
        (ao("Int4WeightOnlyConfig", group_size=32), 5),
        (ao("Float8DynamicActivationFloat8WeightConfig"), 8),
        ({"quant_method": "eetq", "dynamic": True}, 8),
        ({"quant_method": "exl2", "bits": 4.65}, 4.65),
        ({"bits": 4, "group_size": 64}, 4.5),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, 4.25),
        ({"quant_method": "aqlm", "num_codebooks": 2, "nbits_per_codebook": 8}, 2.001),
        ({"quant_method": "aqlm", "nbits_per_codebook": 16, "in_group_size": 8}, 2.131),
        ({"quant_method": "higgs", "bits": 3}, 3.0625),
        ({"quant_method": "spqr", "bits": 3, "beta1": 16, "beta2": 16}, 3.945),
        ({"quant_method": "bitnet"}, 2),
        ({"quant_method": "bitblas", "weight_bits": 2, "group_size": 128}, 2.125),
        ({"quant_method": "modelopt_fp4"}, 4.5),
        ({"quant_method": "mxfp8"}, 8.25),
        ({"quant_algo": "NVFP4"}, 4.5),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, 16),
    ],
)
@pytest.mark.parametrize("gpu", ["V100", "B200"])
def test_a_formats_size_is_the_same_on_every_card(settings, bits, gpu):
    step = predict_model(config("bnb-nf4") | {"quantization_config": settings}, gpu)
    linears, embeddings = 48 * 5120 * (7168 + 5120 + 3 * 17408), 2 * 64000 * 5120
    assert step.weights_gb * 1e9 == pytest.approx(linears * bits / 8 + embeddings * 2, rel=1e-3)
    assert step.fits is not None


@pytest.mark.parametrize("settings", [{"quant_method": "vptq"}, ao("IntxWeightOnlyConfig")])
def test_a_format_of_unknown_size_gets_a_verdict_only_where_its_size_cannot_matter(settings):
    model = config("bnb-nf4") | {"quantization_config": settings}
    for result in (predict_model(model, "L4"), predict_serving(model, "L4", **SHORT)):
        assert result.fits is result.kv_cache_tokens is None
        assert "Whether it fits is unknown" in result.notes[0]
    # Its weights take 33 GB at the most, and this cache 103 GB.
    assert predict_serving(model, "H100", **SHORT).fits is True
    assert predict_model(model, "H100", bs=64, seq=8192).fits is False
    with pytest.raises(QueryError, match=r"take 16 bits.*nearest dtype"):
        plan_deployment(model, {"L4": 1}, max_gpus=1, **SHORT)


def test_mlx_states_its_format_under_a_key_of_its_own():
    plain, settings = config("no-room-to-serve"), {"bits": 4, "group_size": 64}
    mlx, usual = (plain | {key: settings} for key in ("quantization", "quantization_config"))
    sizes_gb = [predict_model(each, "H100").weights_gb for each in (mlx, usual, plain)]
    assert sizes_gb[0] == sizes_gb[1] < sizes_gb[2] / 3


def test_naming_a_checkpoints_own_format_needs_no_units_for_it():
    model, card = config("fp8-on-ampere"), {"RTX3090": 1}
    named = predict_model(model, "RTX3090", dtype="fp8", kv_dtype="bf16")
    assert named.fits and named.gpu_time_ms == predict_model(model, "RTX3090").gpu_time_ms
    assert plan_deployment(model, card, dtype="fp8", max_gpus=1, max_bs=2, **SHORT).best
    with pytest.raises(QueryError, match="fp8"):
        predict_model("llama8b", "RTX3090", dtype="fp8")


def test_a_dtype_that_replaces_a_checkpoints_format_says_so():
    step = predict_model(config("bnb-nf4"), "H100", dtype="fp16")
    assert step.weights_gb > 30
    assert any("replaces the checkpoint's bitsandbytes nf4" in note for note in step.notes)


W8A16 = {"weights": {"num_bits": 8, "type": "int"}, "input_activations": None}


@pytest.mark.parametrize("gpu", ["RTX3090", "A100", "V100"])
@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8"},
        {"quant_method": "gptq", "bits": 8},
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": W8A16}},
    ],
)
def test_8_bit_weights_that_are_widened_halve_the_reading_and_not_the_arithmetic(settings, gpu):
    half = config("no-room-to-serve")
    narrow = half | {"quantization_config": settings}
    decode, prefill = (
        predict_model(narrow, gpu, phase=phase).gpu_time_ms
        / predict_model(half, gpu, phase=phase).gpu_time_ms
        for phase in ("decode", "prefill")
    )
    assert decode == pytest.approx(0.53, abs=0.07) and prefill == pytest.approx(1, abs=0.15)


def test_an_fp32_checkpoint_is_served_in_16_bits():
    half = config("no-room-to-serve")
    full = half | {"torch_dtype": "float32"}
    assert predict_model(full, "B200").weights_gb == predict_model(half, "B200").weights_gb


def test_the_commands_print_the_room_and_put_a_misfit_first(cli):
    out = cli("model", "llama8b", "--gpu", "A100", "--gpu", "T4")[1]
    assert f"{predict_model('llama8b', 'A100').kv_cache_tokens:,}" in out
    assert out.index("\nIt does not fit") < out.index("\n- ")
    flags = ("plan", "llama8b", "--gpu", "L4=1", "--input-tokens", 32, "--output-tokens", 8)
    flags += ("--max-gpus", 1, "--max-bs", 2)
    tokens = json.loads(cli(*flags, "--json")[1])["best"]["kv_cache_tokens"]
    assert f"{tokens:,}" in cli(*flags)[1]


def test_deployments_that_really_ran_start(shared):
    runs = pd.read_csv(shared / "runs" / "serving.csv")
    settings = ["model", "gpu", "dtype", "kv_dtype", "tp", "max_batch_tokens"]
    for run in runs[settings].drop_duplicates().astype(object).to_dict("records"):
        run = {name: value for name, value in run.items() if not pd.isna(value)}
        assert predict_model(run.pop("model"), seq=2048, **run).fits, run
