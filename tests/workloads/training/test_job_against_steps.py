"""A job from a config alone, against the traced step of the model that `transformers` builds."""

import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import latpred
from latpred.workloads.torch.hugging_face import build

LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 5632,
    "num_hidden_layers": 2,
    "vocab_size": 8192,
}
GPT = {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 2, "vocab_size": 8192}


@pytest.mark.parametrize(("config", "checkpointing"), [(LLAMA, "full"), (GPT, "none")])
def test_transformers_on_one_gpu_agrees_with_its_traced_step(tmp_path, config, checkpointing):
    path, gpu, bs, seq = tmp_path / "config.json", "A100-SXM4-80GB", 8, 1024
    path.write_text(json.dumps(config))
    built = build(
        str(path),
        mode="train",
        bs=bs,
        seq=seq,
        dtype="bf16",
        checkpointing=checkpointing == "full",
        channels_last=False,
    )
    step = latpred.predict_step(
        built.model, kwargs=built.inputs, train=True, optimizer="adamw", gpu=gpu
    )
    job = latpred.predict_training(
        config, gpu, seq=seq, micro_batch=bs, checkpointing=checkpointing, framework="transformers"
    )
    assert job.step_ms == pytest.approx(step.wall_ms, rel=0.1)
    assert job.peak_memory_gb == pytest.approx(step.peak_memory_gb, rel=0.1)
