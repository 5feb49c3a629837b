"""The order of a pipeline's passes, read back from its timeline, and its bubble."""

import itertools
import json
from collections import defaultdict

import pytest

from latpred import predict_training
from served_steps import TINY, TINY_MOE

# Its stages are all but equal, and its kernels are long enough to hide the host.
WIDE = TINY | {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 16384}
WIDE |= {"num_hidden_layers": 48, "vocab_size": 128}


def slices_of(job, folder):
    """For each stage and stream, its kernels in the order of their launch, timed in ns."""
    job.write_timeline(folder / "step.json")
    events = json.loads((folder / "step.json").read_text())["traceEvents"]
    stages = sorted({event["pid"] for event in events})
    names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    streams = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            start = round(event["ts"] * 1e3)
            when = {"start": start, "end": start + round(event["dur"] * 1e3)}
            streams[stages.index(event["pid"]), names[event["tid"]]].append(event["args"] | when)
    return streams


def megatron_order(stage, pp, virtual, micro_batches):
    """One stage's passes in "Efficient Large-Scale Language Model Training on GPU Clusters"."""
    groups = [range(at, min(at + pp, micro_batches)) for at in range(0, micro_batches, pp)]
    chunks = range(stage, pp * virtual, pp)
    forwards = [("forward", c, m) for group in groups for c in chunks for m in group]
    backwards = [("backward", c, m) for group in groups for c in chunks[::-1] for m in group]
    ahead = pp - 1 - stage if virtual == 1 else 2 * (pp - 1 - stage) + (virtual - 1) * pp
    pairs = itertools.zip_longest(forwards[ahead:], backwards)
    return forwards[:ahead] + [each for pair in pairs for each in pair if each]


def layer_passes(kernels):
    """A Llama layer begins with a norm and has two residual sums, of which one ends it."""
    marks = [x for x in kernels if x["name"] in ("attention_norm", "residual_add")]
    return [
        (a["phase"], a["start"], b["end"]) for a, b in zip(marks[::3], marks[2::3], strict=True)
    ]


@pytest.mark.parametrize(
    ("pp", "virtual", "micro_batches", "settings"),
    [
        (2, 1, 1, {}),
        (4, 1, 2, {"framework": "megatron"}),
        (4, 1, 11, {"zero": 1}),
        (3, 1, 9, {"framework": "megatron", "zero": 0}),
        (2, 2, 2, {}),
        (2, 2, 12, {"zero": 3}),
        (3, 2, 12, {"zero": 1}),
        (2, 3, 4, {"framework": "fsdp", "zero": 2}),
    ],
)
def test_every_pass_runs_once_and_after_the_one_that_it_needs(
    tmp_path, pp, virtual, micro_batches, settings
):
    chunks = pp * virtual
    layout = {"gpus": 2 * pp, "pp": pp, "virtual_stages": virtual, "grad_accum": micro_batches}
    config = WIDE | {"num_hidden_layers": chunks}
    job = predict_training(config, "H100", seq=2048, **layout, **settings)
    streams, ran = slices_of(job, tmp_path), {}
    for stage in range(pp):
        order = megatron_order(stage, pp, virtual, micro_batches)
        found = layer_passes(streams[stage, "compute"])
        assert [x[0] for x in found] == [x[0] for x in order]
        ran |= {each: times for each, (_, *times) in zip(order, found, strict=True)}
    for micro_batch in range(micro_batches):
        path = [ran["forward", chunk, micro_batch] for chunk in range(chunks)]
        path += [ran["backward", chunk, micro_batch] for chunk in reversed(range(chunks))]
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(path))
    # Clipping needs all the gradients, of every stage.
    kernels = list(itertools.chain(*streams.values()))
    ready = max(x["end"] for x in kernels if x["name"] == "gradient_reduce")
    assert ready <= min(x["start"] for x in kernels if x.get("phase") == "optimizer")


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (TINY, {"gpus": 4, "zero": 3, "grad_accum": 6, "framework": "fsdp"}),
        (TINY, {"gpus": 8, "tp": 2, "cp": 2, "pp": 2, "sequence_parallel": True, "grad_accum": 2}),
        (TINY, {"gpus": 16, "pp": 2, "zero": 1, "grad_accum": 8, "framework": "nanotron"}),
        (TINY | {"tie_word_embeddings": True}, {"gpus": 4, "pp": 2, "zero": 1, "grad_accum": 3}),
        (TINY, {"gpus": 2, "lora_rank": 4, "quant": "int8", "checkpointing": "full"}),
        (TINY_MOE, {"gpus": 16, "ep": 4, "pp": 2, "zero": 1, "framework": "megatron"}),
        (TINY_MOE, {"gpus": 16, "ep": 2, "zero": 3, "network_gbit": 1, "grad_accum": 2}),
    ],
)
def test_a_timeline_lasts_the_step_and_a_stream_runs_one_kernel_at_a_time(
    tmp_path, config, settings
):
    job = predict_training(config, "H100", seq=512, **settings)
    streams = slices_of(job, tmp_path)
    assert max(x[-1]["end"] for x in streams.values()) / 1e6 == pytest.approx(job.step_ms, abs=1e-5)
    for name, kernels in streams.items():
        assert all(a["end"] <= b["start"] for a, b in itertools.pairwise(kernels)), name


@pytest.mark.parametrize(
    ("pp", "virtual", "micro_batches"),
    [(2, 1, 1), (4, 1, 2), (4, 1, 8), (8, 1, 32), (4, 2, 4), (4, 3, 16), (8, 2, 32)],
)
def test_the_bubble_is_the_textbooks(pp, virtual, micro_batches):
    layout = {"gpus": pp, "pp": pp, "virtual_stages": virtual, "grad_accum": micro_batches}
    time = predict_training(WIDE, "H100", seq=2048, **layout).time
    expected = (pp - 1) / (micro_batches * virtual)
    assert time["bubble"] / time["compute"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("layout", [{}, {"gpus": 4, "pp": 4, "virtual_stages": 2}], ids=str)
def test_each_further_micro_batch_adds_the_same_time(layout):
    jobs = [predict_training(WIDE, "H100", seq=2048, grad_accum=m, **layout) for m in (1024, 4096)]
    assert jobs[1].step_ms == pytest.approx(4 * jobs[0].step_ms, rel=5e-3)


@pytest.mark.parametrize(
    ("layers", "settings", "expected"),
    [
        (8, {"pp": 4}, (2, 2, 2, 2)),
        (10, {"pp": 4}, (2, 3, 3, 2)),
        (11, {"pp": 4}, (3, 3, 3, 2)),
        (126, {"pp": 16, "virtual_stages": 8}, (7, *[8] * 14, 7)),  # as Llama 3 405B was trained
    ],
)
def test_the_stages_at_the_ends_get_the_fewest_layers(layers, settings, expected):
    config, pp = TINY | {"num_hidden_layers": layers}, settings["pp"]
    job = predict_training(config, "H100", seq=512, gpus=pp, grad_accum=pp, **settings)
    assert job.layers_per_stage == expected


@pytest.mark.parametrize("zero", range(4))
def test_nanotron_makes_room_for_a_large_head_even_if_a_stage_is_left_empty(zero):
    config = TINY | {"vocab_size": 32768}
    job = predict_training(config, "H100", seq=512, gpus=8, pp=4, zero=zero, framework="nanotron")
    assert sum(job.layers_per_stage) == 4 and job.layers_per_stage[-1] == 0
