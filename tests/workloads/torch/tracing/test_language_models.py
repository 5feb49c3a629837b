"""Generating with a model of transformers', and training one without labels."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import latpred  # noqa: E402
from small_modules import calls, linear, meta, step  # noqa: E402

IDS = torch.full((4, 8), 7)


@pytest.fixture(scope="module")
def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 4096}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    "how",
    [{"eos_token_id": [0, 1, 2, 3]}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}],
    ids=["greedy", "sampling", "beams"],
)
def test_generation_runs_to_max_new_tokens(llama, how):
    options = {"max_new_tokens": 3, "pad_token_id": 0, **how}
    result = latpred.predict_step(llama.generate, IDS, options, gpu="H100")
    assert calls(result, "M", op="gemm", N=4096) == {4 * how.get("num_beams", 1): 3}


def test_a_cache_that_a_function_fills_is_left_empty(llama):
    cache = transformers.DynamicCache()
    latpred.predict_step(lambda ids: llama(ids, past_key_values=cache), IDS, gpu="H100")
    assert cache.get_seq_length() == 0 and not cache.layers


def test_a_language_model_without_labels_still_has_its_loss(llama):
    given, without = (
        latpred.predict_step(llama, IDS, labels, gpu="H100", train=True)
        for labels in ({"labels": IDS}, {})
    )
    assert (without.gpu_time_ms, without.peak_memory_gb) == (
        given.gpu_time_ms,
        given.peak_memory_gb,
    )
    assert any("No labels" in note for note in without.notes)
    assert not any("labels" in note for note in given.notes)


def test_a_sum_in_place_of_a_loss_is_noted():
    notes = step(linear(8, 8), meta(4, 8), train=True).notes
    assert any("its sum is the loss" in note for note in notes)
