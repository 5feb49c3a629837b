"""A job's memory, against published parameter counts and formulas."""

import itertools

import pytest

from latpred import predict_training
from served_steps import TINY, TINY_MOE

LLAMA_8B, LLAMA_8B_TABLES = 8_030_261_248, 2 * 128_256 * 4096
SEQ, BATCH, HIDDEN, HEADS = 512, 2, 1024, 16
GPT = {
    "model_type": "gpt2",
    "n_embd": HIDDEN,
    "n_head": HEADS,
    "n_positions": SEQ,
    "vocab_size": 1024,
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
}
# "Reducing Activation Recomputation in Large Transformer Models" (Korthikanti et al.) counts a
# layer's bytes in units of s b h, and its scores' as 5 a s / h of those.
SBH, SCORES = SEQ * BATCH * HIDDEN, 5 * HEADS * SEQ / HIDDEN


def held(config="llama8b", **settings):
    job = predict_training(config, "H100", **{"seq": SEQ} | settings)
    return {kind: size_gb * 1e9 for kind, size_gb in job.memory.items()}


def states(memory):
    return memory["weights"] + memory["gradients"] + memory["optimizer"]


def gpt_activations(layers, **settings):
    settings = {"attention": "eager", "micro_batch": BATCH} | settings
    return held(GPT | {"n_layer": layers}, **settings)["activations"]


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("llama8b", LLAMA_8B),
        ("llama2-7b", 6_738_415_616),
        ("qwen3-4b", 4_022_468_096),  # tied, with norms of Q and K
        ("gpt2-large", 774_030_080),  # tied, with biases and learned positions
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("deepseek-v3", 671_026_404_352),
    ],
)
def test_the_weights_are_the_published_parameters(model, parameters):
    assert held(model, framework="transformers")["weights"] == pytest.approx(2 * parameters, abs=1)


@pytest.mark.parametrize(
    ("zero", "expected"),
    [(0, (2, 4, 12)), (1, (2, 4, 12 / 8)), (2, (2, 4 / 8, 12 / 8)), (3, (2 / 8, 4 / 8, 12 / 8))],
)
def test_mixed_precision_takes_18_bytes_a_parameter_which_zero_shards(zero, expected):
    memory = held(gpus=8, zero=zero)
    found = [memory[kind] / LLAMA_8B for kind in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "bytes_each"),
    [
        ({"framework": "fsdp", "zero": 3, "gpus": 8}, 16 / 8),
        ({"framework": "transformers"}, 8),
        ({"gpus": 8, "cp": 4, "zero": 1}, 6 + 12 / 8),  # GPUs that split a sequence share too
        ({"gpus": 16, "tp": 2, "zero": 1}, (6 + 12 / 8) / 2),
        ({"gpus": 2, "pp": 2}, 18 / 2),
    ],
)
def test_bytes_for_each_parameter(settings, bytes_each):
    assert states(held(grad_accum=2, **settings)) / LLAMA_8B == pytest.approx(bytes_each, rel=1e-3)


def test_experts_are_shared_out_and_their_optimizer_only_among_their_own_replicas():
    experts = 32 * 8 * 3 * 4096 * 14336
    others = 46_702_792_704 - experts
    memory = held("mixtral-8x7b", gpus=16, ep=8, zero=1)
    assert memory["weights"] == pytest.approx(2 * (others + experts / 8))
    assert memory["optimizer"] == pytest.approx(12 * (others / 16 + experts / 8 / 2), rel=1e-4)


def test_experts_that_one_gpu_holds_alone_are_never_gathered():
    def gathered_bytes(width):
        config = TINY_MOE | {"intermediate_size": width}
        two, three = (held(config, gpus=8, ep=8, zero=zero)["buffers"] for zero in (2, 3))
        return three - two

    assert gathered_bytes(8192) == pytest.approx(gathered_bytes(512))


def test_a_tied_table_is_on_both_ends_of_a_pipeline():
    tied, untied = (TINY | {"tie_word_embeddings": each} for each in (True, False))
    assert held(untied)["weights"] - held(tied)["weights"] == pytest.approx(2 * 1024 * 256)
    assert held(untied, gpus=2, pp=2)["weights"] == held(tied, gpus=2, pp=2)["weights"]


@pytest.mark.parametrize(("targets", "adapters"), [("attention", 13_631_488), ("all", 41_943_040)])
def test_lora_trains_what_peft_counts(targets, adapters):
    settings = {"framework": "transformers", "grad_accum": 2}
    memory = held(lora_rank=16, lora_targets=targets, **settings)
    assert memory["weights"] == pytest.approx(2 * LLAMA_8B + 4 * adapters)
    assert (memory["gradients"], memory["optimizer"]) == pytest.approx((4 * adapters, 8 * adapters))


@pytest.mark.parametrize(("quant", "bits"), [("nf4", 4.127), ("int8", 8)])
def test_quant_stores_the_layers_and_not_the_tables(quant, bits):
    expected = 2 * LLAMA_8B_TABLES + bits / 8 * (LLAMA_8B - LLAMA_8B_TABLES)
    assert held(lora_rank=1, quant=quant)["weights"] == pytest.approx(expected, rel=1e-3)


def test_quant_expands_no_more_than_one_layers_matrix_at_a_time():
    plain, stored = (held(lora_rank=16, quant=quant)["activations"] for quant in (None, "nf4"))
    assert stored - plain <= 2 * (2 * 14336 * 4096)


@pytest.mark.parametrize(
    ("settings", "units"),
    [
        ({}, 34 + SCORES),
        ({"tp": 4}, 10 + 24 / 4 + SCORES / 4),
        ({"tp": 4, "sequence_parallel": True}, (34 + SCORES) / 4),
        ({"tp": 4, "checkpointing": "selective"}, 10 + 24 / 4),
        ({"tp": 4, "sequence_parallel": True, "checkpointing": "selective"}, 34 / 4),
        ({"checkpointing": "full"}, 2),
        ({"attention": "flash"}, 34),
        ({"attention": "flash", "cp": 4}, 34 / 4),
    ],
)
def test_a_layer_saves_what_korthikanti_counts(settings, units):
    gpus = settings.get("tp", 1) * settings.get("cp", 1)
    fewer, more = (gpt_activations(layers, gpus=gpus, **settings) for layers in (4, 5))
    assert more - fewer == pytest.approx(units * SBH)


@pytest.mark.parametrize(
    ("grad_accum", "virtual_stages", "models"),
    [(16, 1, 1), (4, 1, 1), (2, 1, 2 / 4), (16, 2, 1 + 3 / (4 * 2)), (4, 2, 1)],
)
def test_a_first_stage_holds_a_whole_models_activations(grad_accum, virtual_stages, models):
    """Interleaved it holds 1 + (p - 1) / (p v) of them, unless the micro-batches run out."""
    settings = {"gpus": 4, "pp": 4, "grad_accum": grad_accum, "virtual_stages": virtual_stages}
    fewer, more = (gpt_activations(layers, **settings) for layers in (16, 24))
    assert more - fewer == pytest.approx(8 * models * (34 + SCORES) * SBH)


def test_micro_batches_in_turn_take_no_more_memory():
    assert held(TINY, grad_accum=64) == held(TINY, grad_accum=2)


@pytest.mark.parametrize("framework", [None, "fsdp", "nanotron", "transformers"])
@pytest.mark.parametrize(
    "settings", [{}, {"pp": 2, "grad_accum": 4}, {"lora_rank": 16, "grad_accum": 2}], ids=str
)
def test_more_zero_or_checkpointing_never_needs_more_memory(framework, settings):
    settings = settings | {"gpus": 16, "framework": framework}
    for name, values in (("zero", range(4)), ("checkpointing", ("none", "selective", "full"))):
        peaks = [sum(held(**settings, **{name: value}).values()) for value in values]
        assert all(less <= more + 1 for more, less in itertools.pairwise(peaks)), name


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_zero_saves_nothing_on_one_gpu(precision):
    assert held(TINY, precision=precision, zero=1) == held(TINY, precision=precision)


def test_a_job_that_does_not_fit_says_so():
    alone, sharded = (predict_training("llama8b", "H100", seq=SEQ, gpus=n, zero=3) for n in (1, 8))
    assert alone.fits is False and any("does not fit" in note for note in alone.notes)
    assert sharded.fits and sharded.peak_memory_gb < sharded.usable_memory_gb < 80 * 2**30 / 1e9
