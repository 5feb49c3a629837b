"""What holds of every job's result, and the jobs that are refused."""

import dataclasses
import inspect
import itertools
import json
import pickle
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latpred import LatpredError, predict_training
from latpred.architectures.builtin import load_architecture
from latpred.architectures.families import STYLES
from latpred.architectures.published import SPELLINGS
from served_steps import TINY, TINY_MOE

FRAMEWORKS = (None, "megatron", "fsdp", "nanotron", "transformers")
FAMILY_KEYS = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*E-", "moe_latent_size": 64},
    "gemma4": {"hidden_size_per_layer_input": 0},
}


def check_adds_up(job):
    assert 0 < job.low_ms < job.step_ms < job.high_ms and 0 < job.mfu < 1
    assert min(job.time.values()) >= 0 and min(job.memory.values()) >= 0
    assert sum(job.time.values()) == pytest.approx(job.step_ms)
    assert sum(job.memory.values()) == pytest.approx(job.peak_memory_gb)


@st.composite
def jobs(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    tp, pp, cp, dp, has_experts = (one_of(1, 2) for _ in range(5))
    lora_rank = one_of(0, 0, 8)
    return {
        "config": TINY_MOE if has_experts > 1 else TINY,
        "gpus": tp * pp * cp * dp,
        **{"tp": tp, "pp": pp, "cp": cp, "ep": min(has_experts, one_of(1, dp))},
        "virtual_stages": one_of(1, pp, 2 * pp - 1),
        "grad_accum": pp * one_of(1, 2, 9),
        "zero": one_of(0, 1, 2, 3),
        "sequence_parallel": one_of(False, True),
        "checkpointing": one_of("none", "selective", "full"),
        "precision": one_of("bf16", "fp16", "fp8"),
        "attention": one_of("flash", "eager") if cp == 1 else "flash",
        "fused": one_of(None, False, True),
        "framework": one_of(*FRAMEWORKS),
        "lora_rank": lora_rank,
        "quant": one_of(None, "nf4", "int8") if lora_rank else None,
        "optimizer": one_of("adamw", "adamw_8bit", "adafactor", "muon", "sgd"),
        "gpus_per_node": one_of(2, 8),
    }


@settings(max_examples=30)
@given(asked=jobs())
def test_the_parts_of_any_job_add_up(asked):
    job = predict_training(gpu="H100", seq=512, **asked)
    check_adds_up(job)
    assert job.dp * job.tp * job.pp * job.cp == job.gpus and sum(job.layers_per_stage) == 4
    assert job.pp > 1 or job.time["bubble"] == pytest.approx(0, abs=1e-9)
    assert job.gpus > 1 or job.time["communication"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_built_in_model_trains_in_every_framework(name):
    for framework in FRAMEWORKS:
        check_adds_up(predict_training(name, "H100", seq=512, gpus=8, zero=3, framework=framework))


def test_every_family_trains_in_every_framework():
    distinct = {}  # many families are the same model under another name
    for family in STYLES:
        config = TINY | {"model_type": family} | FAMILY_KEYS.get(family, {})
        model = load_architecture(config)
        distinct[model.style, model.layers, model.capped_logits, model.has_lm_head] = config
    for config, framework in itertools.product(distinct.values(), FRAMEWORKS):
        check_adds_up(predict_training(config, "H100", seq=128, framework=framework))


@pytest.mark.parametrize(
    "layout",
    [
        {"zero": 0},
        {"zero": 3, "framework": "fsdp"},
        {"tp": 8, "pp": 2, "zero": 1, "framework": "megatron"},
        {"tp": 2, "pp": 2, "virtual_stages": 4, "zero": 0},
        {"tp": 2, "pp": 4, "virtual_stages": 4, "zero": 1},
        {"cp": 16},
    ],
    ids=str,
)
def test_a_slower_network_is_never_faster(layout):
    asked = {"seq": 8192, "gpus": 32, "grad_accum": 8} | layout
    rates = (3200, 400, 200, 50)
    times_ms = [predict_training("llama8b", "H100", network_gbit=x, **asked).step_ms for x in rates]
    # A card that waits draws less power, which may win back a trace of the time.
    assert all(fast <= 1.0001 * slow for fast, slow in itertools.pairwise(times_ms))
    assert times_ms[0] < times_ms[-1]


def test_one_node_does_not_use_the_network():
    slow, fast = (predict_training(TINY, "H100", seq=512, gpus=8, network_gbit=x) for x in (1, 800))
    assert slow.step_ms == fast.step_ms and not any("Gb/s" in note for note in slow.notes)
    split = predict_training(TINY, "H100", seq=512, gpus=8, gpus_per_node=4, network_gbit=1)
    assert split.step_ms > slow.step_ms and any("1 Gb/s" in note for note in split.notes)


def test_what_runs_again_or_unfused_takes_longer():
    def step_ms(**asked):
        return predict_training("llama8b", "H100", seq=4096, **asked).step_ms

    plain_ms = step_ms()
    assert plain_ms < step_ms(checkpointing="selective") < step_ms(checkpointing="full")
    assert (
        step_ms(precision="fp8") < plain_ms < min(step_ms(fused=False), step_ms(attention="eager"))
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_kernels_are_fused_unless_the_framework_is_transformers(framework):
    asked = {"config": TINY, "gpu": "H100", "seq": 512, "framework": framework}
    stated = predict_training(**asked, fused=framework != "transformers")
    assert predict_training(**asked).step_ms == stated.step_ms


def test_a_small_model_waits_for_its_host_and_says_so():
    job = predict_training(TINY, "H100", seq=128)
    assert job.time["host"] > job.time["compute"] and any("CPU" in note for note in job.notes)


def test_hours_and_cost_follow_from_the_step():
    asked = {"seq": 512, "gpus": 8, "tp": 2, "micro_batch": 3, "grad_accum": 5}
    job = predict_training(TINY, "H100", **asked, tokens=1e9, price=2.5)
    assert job.batch_tokens == 4 * 5 * 3 * 512 and float(job) == job.step_ms
    assert job.tokens_per_s == pytest.approx(30720 / (job.step_ms / 1e3))
    hours = [1e9 / 30720 * ms / 3.6e6 for ms in (job.low_ms, job.step_ms, job.high_ms)]
    assert [job.hours_low, job.hours, job.hours_high] == pytest.approx(hours)
    assert [job.cost_low, job.cost, job.cost_high] == pytest.approx([8 * 2.5 * x for x in hours])
    assert job.days == pytest.approx(job.hours / 24)
    no_tokens, no_price = (
        predict_training(TINY, "H100", seq=8, **{x: 2}) for x in ("price", "tokens")
    )
    assert (no_tokens.hours, no_tokens.days, no_tokens.cost, no_price.cost) == (None,) * 4


def test_a_result_pickles_with_its_timeline_and_is_plain_data(tmp_path):
    job = predict_training(TINY, "H100", seq=512, gpus=16, pp=2, zero=1, grad_accum=2, tokens=1e9)
    copy = pickle.loads(pickle.dumps(job))
    assert json.dumps(copy.to_dict(), allow_nan=False) == json.dumps(job.to_dict())
    assert copy.layout == job.layout and "timeline" not in dataclasses.asdict(copy)
    for name, each in (("job.json", job), ("copy.json", copy)):
        each.write_timeline(tmp_path / name)
    assert (tmp_path / "job.json").read_bytes() == (tmp_path / "copy.json").read_bytes()


def test_it_imports_no_torch():
    program = (
        "import sys, latpred\n"
        "latpred.predict_training('mixtral', 'H100', seq=512, gpus=16, pp=2, ep=8).to_dict()\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"gpus": 6, "tp": 2, "pp": 2}, r"gpus=6 must be a multiple of tp \* pp \* cp = .* = 4"),
        ({"gpus": 2, "ep": 2}, "ep=2 needs a model with experts"),
        (
            {"config": TINY_MOE, "gpus": 4, "tp": 2, "ep": 4},
            "ep=4 must divide the data parallelism",
        ),
        ({"config": TINY_MOE, "gpus": 3, "ep": 3}, "ep=3 must divide the model's 8 experts"),
        ({"gpus": 5, "pp": 5}, "pp=5 is more than the model's 4 layers"),
        ({"virtual_stages": 2}, "needs pp above 1"),
        ({"gpus": 2, "pp": 2, "virtual_stages": 4}, r"pp \* virtual_stages = 8 must be at most"),
        ({"gpus": 2, "pp": 2, "virtual_stages": 2}, "grad_accum=1 must be a multiple of pp=2"),
        ({"gpus": 2, "cp": 2, "attention": "eager"}, "cp=2 needs flash attention"),
        ({"gpus": 2, "cp": 2, "seq": 510}, "seq=510 a multiple of twice it"),
        ({"gpus": 2, "tp": 2, "sequence_parallel": True, "seq": 511}, "tp=2 to divide seq"),
        ({"gpus": 3, "tp": 3}, "tp=3 must divide the model's 8 attention heads"),
        ({"config": TINY | {"intermediate_size": 511}, "gpus": 2, "tp": 2}, "MLP width, 511"),
        ({"micro_batch": 2**16, "seq": 2**20}, r"micro_batch \* seq"),
        ({"quant": "nf4"}, "needs LoRA"),
        ({"precision": "fp32"}, "one of: bf16, fp16, fp8"),
        ({"precision": "fp8", "gpu": "A100"}, "no fp8 units. Set precision to bf16 or fp16"),
        ({"gpu": "T4"}, "no bf16 units. Set precision to fp16"),
        ({"config": "llama8c"}, "Unknown model"),
    ],
)
def test_a_refusal_names_its_rule(change, rule):
    with pytest.raises(LatpredError, match=rule):
        predict_training(**{"config": TINY, "gpu": "H100", "seq": 512} | change)


SIZES = ("seq", "gpus", "micro_batch", "grad_accum", "tp", "pp", "cp", "ep", "virtual_stages")
CHOICES = ("checkpointing", "attention", "framework", "lora_targets", "quant", "optimizer")
BAD_VALUES = {
    **dict.fromkeys((*SIZES, "gpus_per_node"), (0, -1, 1.5, None, "many", 10**30)),
    **dict.fromkeys(("zero", "lora_rank"), (-1, 1.5, None, 10**6)),
    **dict.fromkeys(("network_gbit", "tokens", "price"), (0, -1, float("nan"), float("inf"), "x")),
    **dict.fromkeys((*CHOICES, "sequence_parallel", "fused"), ("other", 3, [])),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_refused_by_its_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(LatpredError, match=name):
            predict_training(TINY, "H100", **{"seq": 512, "lora_rank": 4, name: value})


def test_real_runs_are_accepted_and_none_beats_the_cards_peak(shared):
    path = shared / "runs/training.csv"
    if not path.exists():
        pytest.skip("needs the real runs in ../shared/runs/training.csv")
    runs = pd.read_csv(path).dropna(subset="step_ms").sample(frac=1, random_state=0)
    keywords = inspect.signature(predict_training).parameters
    for run in runs.groupby("source").head(2).to_dict("records"):
        asked = {name: x for name, x in run.items() if name in keywords and not pd.isna(x)}
        job = predict_training(json.loads(run["model"]), **asked)
        check_adds_up(job)
        assert job.mfu * job.step_ms / run["step_ms"] < 1, run["source"]
