import json
import pickle

import pandas as pd
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import latpred  # noqa: E402
from latpred import LatpredError  # noqa: E402
from latpred.schedule.interval import TORCH_FACTOR  # noqa: E402
from random_sums import drawn_ends  # noqa: E402
from small_modules import MEASURED, Apply, calls, linear, meta, step  # noqa: E402

nn = torch.nn
RUNS = {x["id"]: x for x in map(json.loads, (MEASURED / "steps.jsonl").read_text().splitlines())}
BERT = "bert-base-amp-train-8-128"


@pytest.fixture(scope="module")
def bert():
    with torch.device("meta"):
        model = transformers.BertForMaskedLM(transformers.BertConfig())
    ids = torch.ones(8, 128, dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids}
    return latpred.trace_step(model, kwargs=inputs, train=True, autocast="bf16")


def mlp(width=1024):
    return nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width))


def test_berts_calls_are_those_that_an_h100_ran(bert):
    result = bert.predict("H100", optimizer="adamw_loop")
    ran = pd.read_parquet(MEASURED / "step_ops.parquet").query("id == @BERT")
    products = {}
    for row in ran[ran["op"].str.endswith("mm")].itertuples():
        (m, k), (_, n) = [sizes for sizes in json.loads(row.dims) if len(sizes) == 2]
        products[row.phase, m, n, k] = products.get((row.phase, m, n, k), 0) + row.calls
    assert calls(result, "phase", "M", "N", "K", op="gemm") == products
    theirs, ours = ran.groupby("op")["calls"].sum(), calls(result, "operator")
    for name in ("native_dropout", "native_layer_norm_backward", "gelu_backward", "sum", "lerp_"):
        assert ours[f"aten::{name}"] == theirs[f"aten::{name}"]
    assert ours["aten::_to_copy"] == ran.loc[ran["caller"] == "aten::_to_copy", "calls"].sum()
    assert result.launches == pytest.approx(RUNS[BERT]["launches"], rel=0.03)


def test_berts_totals_are_near_the_measured_ones(bert):
    result, run = bert.predict("H100", optimizer="adamw_loop"), RUNS[BERT]
    assert result.low_ms < run["gpu_time_ms"] < result.high_ms
    assert result.gpu_time_ms == pytest.approx(run["gpu_time_ms"], rel=0.2)
    assert result.wall_ms == pytest.approx(run["wall_ms"], rel=0.15) and result.host_bound
    assert result.peak_memory_gb == pytest.approx(run["peak_gb"], rel=0.05) and result.fits
    assert result.tokens_per_s == pytest.approx(8 * 128e3 / run["wall_ms"], rel=0.15)


def test_a_step_and_each_group_of_its_table_have_the_interval_of_a_sum(bert):
    result = bert.predict("H100")
    ends = drawn_ends(result.ops, TORCH_FACTOR)
    assert (result.low_ms, result.high_ms) == pytest.approx(ends, rel=0.04)
    for phase, row in result.table().iterrows():
        ends = drawn_ends(result.ops[result.ops["phase"] == phase], TORCH_FACTOR)
        assert (row["low_ms"], row["high_ms"]) == pytest.approx(ends, rel=0.04)


def test_the_host_can_be_changed_or_taken_out(bert):
    usual, slow, graphed = (
        bert.predict("H100", **how) for how in ({}, {"launch_us": 44}, {"cuda_graphs": True})
    )
    assert slow.host_ms == pytest.approx(2 * usual.host_ms) and slow.wall_ms > 1.8 * usual.wall_ms
    assert graphed.gpu_time_ms == usual.gpu_time_ms and not graphed.host_bound
    assert graphed.gpu_time_ms < graphed.wall_ms < 1.3 * graphed.gpu_time_ms


def test_one_trace_serves_many_gpus_and_can_be_stored(bert):
    again = pickle.loads(pickle.dumps(bert))
    times = [again.predict(gpu).gpu_time_ms for gpu in ("L4", "A100", "H100")]
    assert times == sorted(times, reverse=True) and times[-1] == bert.predict("H100").gpu_time_ms
    with pytest.raises(LatpredError, match="bf16"):
        bert.predict("T4")


def test_tables_add_up_and_gradients_belong_to_their_module(bert):
    result = bert.predict("H100")
    assert set(result.table().index) == {"forward", "backward", "optimizer"}
    for by in (["module"], ["phase", "op"], ["operator"]):
        assert result.table(*by)["gpu_time_ms"].sum() == pytest.approx(result.gpu_time_ms)
    products = calls(result, "phase", name="bert.encoder.layer.*.output.dense", op="gemm")
    assert products == {"forward": 12, "backward": 24}
    assert json.loads(json.dumps(result.to_dict()))["advice"][0]["code"] == "cuda_graphs"
    with pytest.raises(LatpredError, match="phase"):
        result.table("fase")


def test_reading_a_value_back_makes_the_host_wait():
    def forward(layer, x, read):
        x = layer(x)
        if read:
            x.sum().item()
        for _ in range(50):
            x[0].relu()

    free, waiting = (
        step(Apply(forward, linear(4096, 4096)), meta(4096, 4096), read) for read in (0, 1)
    )
    assert waiting.wall_ms - free.wall_ms == pytest.approx(50 * 0.022, rel=0.25)


WEIGHT_GB = 4 * 16384**2 / 1e9


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [(None, 2), ("sgd", 3), ("adamw_fused", 4), ("adamw", 5), ("adamw_loop", 6)],
)
def test_peak_memory_counts_gradients_state_and_scratch(optimizer, copies):
    result = step(linear(16384, 16384, bias=False), meta(1, 16384), train=True, optimizer=optimizer)
    assert result.peak_memory_gb == pytest.approx(copies * WEIGHT_GB, abs=0.08)
    assert ("optimizer" in calls(result, "phase")) == bool(optimizer)


def test_inference_frees_what_training_keeps():
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(20))), meta(2**28, grad=True)
    each_gb = 2**30 / 1e9
    assert step(model, x).peak_memory_gb == pytest.approx(3 * each_gb, abs=0.08)
    trained = step(model, x, train=True, gpu="T4")
    assert trained.peak_memory_gb == pytest.approx(22 * each_gb, abs=0.08)
    assert trained.fits is False and any("does not fit" in note for note in trained.notes)


def test_train_sets_the_mode_and_the_module_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    before, seed = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    assert "aten::native_dropout" in calls(step(model, torch.ones(4, 8), train=True), "operator")
    assert not model.training and all(each.grad is None for each in model.parameters())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(seed, torch.get_rng_state())
    result = step(model.train(), torch.ones(4, 8))
    assert calls(result, "training", op="batch_norm") == {False: 1} and model.training
    assert set(calls(result, "phase")) == {"forward"} and result.optimizer is None


def test_a_frozen_layer_has_no_gradient_and_no_state():
    model = mlp()
    model[2].requires_grad_(False)
    result = step(model, meta(8, 1024), train=True)
    assert calls(result, "name", "layout", phase="backward", op="gemm") == {
        ("2", "nn"): 1,
        ("0", "tn"): 1,
    }
    assert result.optimizer_gb == pytest.approx(2 * 4 * 1025 * 4096 / 1e9)


def test_micro_batches_add_to_the_gradients_and_step_once():
    one, four = (step(mlp(), meta(8, 1024), train=True, micro_batches=n) for n in (1, 4))
    assert calls(four, "op")["gemm"] == 4 * calls(one, "op")["gemm"]
    assert calls(four, "operator")["aten::add_"] == 3 * 4 and calls(four, "op")["optimizer"] == 1
    compiled = step(mlp(), meta(8, 1024), train=True, micro_batches=4, compiled=True)
    assert calls(compiled, "op")["gemm"] == calls(four, "op")["gemm"]


def test_the_loss_is_the_callers_or_the_outputs_or_its_sum():
    def loss(output):
        return nn.functional.cross_entropy(output, torch.zeros(8, dtype=torch.long))

    assert calls(step(mlp(), meta(8, 1024), train=True, loss=loss), "op")["log_softmax"] == 2
    named = Apply(lambda f, g, x: {"loss": f(x).mean(), "other": g(x)}, linear(8, 8), linear(8, 8))
    assert calls(step(named, meta(4, 8), train=True), "tensors") == {2: 1}
    both = Apply(lambda f, g, x: (f(x), g(x), None), linear(8, 8), linear(8, 8))
    assert calls(step(both, meta(4, 8), train=True), "tensors") == {4: 1}


def savings(result):
    return {each.code: each.saves_ms for each in result.advice}


def test_advice_is_worth_what_following_it_saves():
    def head(vocabulary=50257, optimizer="adamw", **how):
        model = nn.Sequential(linear(768, 768), linear(768, vocabulary, bias=False))
        return step(model, meta(4096, 768), train=True, optimizer=optimizer, **how)

    plain, mixed = head(), head(autocast="bf16")
    assert savings(plain)["tf32"] == pytest.approx(plain.gpu_time_ms - head(tf32=True).gpu_time_ms)
    fused, padded = head(autocast="bf16", optimizer="adamw_fused"), head(50304, autocast="bf16")
    assert savings(mixed)["fused_optimizer"] == pytest.approx(mixed.gpu_time_ms - fused.gpu_time_ms)
    assert savings(mixed)["pad_vocabulary"] == pytest.approx(
        mixed.gpu_time_ms - padded.gpu_time_ms, rel=0.1
    )
    assert "tf32" not in savings(mixed) and "pad_vocabulary" not in savings(padded)


def test_channels_last_is_advised_until_it_is_used():
    model = nn.Conv2d(256, 256, 3, padding=1, bias=False, device="meta", dtype=torch.bfloat16)
    x = meta(64, 256, 56, 56, dtype=torch.bfloat16)
    first = step(model, x)
    last = step(*(each.to(memory_format=torch.channels_last) for each in (model, x)))
    assert savings(first)["channels_last"] == pytest.approx(first.gpu_time_ms - last.gpu_time_ms)
    assert "channels_last" not in savings(last)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": "adam"}, "adamw"),
        ({"autocast": "fp8"}, "bf16, fp16 or None"),
        ({"autocast": True}, "Unknown dtype"),
        ({"train": "yes"}, "True or False"),
        ({"launch_us": float("nan")}, "microseconds"),
        ({"micro_batches": 2}, "train=True"),
        ({"micro_batches": 0, "train": True}, "from 1 to"),
        ({"loss": "mse", "train": True}, "a function"),
        ({"loss": lambda y: y, "train": True}, r"one value, not \[4, 8\]"),
        ({"loss": lambda y: y.detach().sum(), "train": True}, "requires a gradient"),
        ({"kwargs": [1]}, "a dict"),
        ({"gpu": "H1000"}, "H100"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(LatpredError, match=words):
        step(linear(8, 8), meta(4, 8), **options)


def test_a_step_with_no_kernels():
    result = step(nn.Identity(), meta(8), compiled=True)
    assert (result.gpu_time_ms, result.wall_ms, result.launches, result.advice) == (0, 0, 0, [])


def test_only_a_training_step_runs_at_the_power_limit():
    def busy(train):
        layer = linear(8192, 8192, bias=False, dtype=torch.bfloat16)
        return step(layer, meta(32768, 8192, dtype=torch.bfloat16), train=train)

    inference, training = busy(False), busy(True)
    assert inference.wall_ms == pytest.approx(inference.gpu_time_ms, rel=0.02)
    assert 1.1 < training.wall_ms / training.gpu_time_ms < 1.5
