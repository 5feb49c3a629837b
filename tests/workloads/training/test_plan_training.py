"""A plan against `predict_training`, a brute force over it, and arithmetic."""

import itertools
import json
import math

import pytest

import latpred
from latpred.errors import QueryError

SMALL = {"model_type": "llama", "vocab_size": 32000, "num_hidden_layers": 4}
SMALL |= {"hidden_size": 2048, "intermediate_size": 8192}
SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 4}
LAYOUT = ["gpus", "tp", "pp", "cp", "ep", "virtual_stages", "zero", "sequence_parallel"]
LAYOUT += ["micro_batch", "grad_accum", "checkpointing"]
PRICES = {"H100-SXM": 2.5, "A100-SXM4-80GB": 0.6}
SEQ, SEQUENCES, TOKENS = 1024, 16, 1e9
JOB = {"seq": SEQ, "batch_tokens": SEQUENCES * SEQ, "tokens": TOKENS}
NO_MEMORY = {"id": "next", "sms": 160, "mem_bw_gbs": 6000, "l2_mb": 96}
NO_MEMORY |= {"fp32_tflops": 80, "bf16_tflops": 1500}
MISSED = 1.05  # by which another layout may beat a plan's, and still count as a tie


@pytest.fixture(scope="module")
def plan():
    return latpred.plan_training(SMALL, PRICES, max_gpus=4, **JOB)


def on_h100(config=SMALL, **settings):
    return latpred.plan_training(config, {"H100": 2.5}, **settings)


def divisors(number):
    return [x for x in range(1, number + 1) if number % x == 0]


def every_job(config, gpu, gpus, seq, sequences, **recipe):
    """All that fit and make just this batch, without splitting sequences or experts."""
    for tp, pp, micro_batch, zero, checkpointing in itertools.product(
        divisors(gpus), divisors(gpus), divisors(sequences), range(4), ("none", "full")
    ):
        dp = gpus // (tp * pp)
        if gpus % (tp * pp) or seq % tp or sequences % (dp * micro_batch) or (zero and dp == 1):
            continue
        layout = {"gpus": gpus, "tp": tp, "pp": pp, "zero": zero, "sequence_parallel": tp > 1}
        layout |= {"micro_batch": micro_batch, "grad_accum": sequences // (dp * micro_batch)}
        job = latpred.predict_training(
            config, gpu, seq=seq, checkpointing=checkpointing, **layout, **recipe
        )
        if job.fits:
            yield job


def test_each_row_is_what_predict_training_says(plan):
    for row in plan.options[::4].to_dict("records"):
        layout, gpu = {name: row[name] for name in LAYOUT}, row["gpu"]
        job = latpred.predict_training(
            SMALL, gpu, seq=SEQ, tokens=TOKENS, price=PRICES[gpu], **layout
        )
        names = ["step_ms", "low_ms", "high_ms", "mfu", "days", "cost", "peak_memory_gb"]
        expected = {name: getattr(job, name) for name in names}
        expected |= {f"{kind}_gb": size for kind, size in job.memory.items()}
        expected |= {f"{kind}_ms": time_ms for kind, time_ms in job.time.items()}
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-9)
        assert job.fits and row["fits"]


def test_days_and_cost_follow_from_the_step(plan):
    for row in plan.options.itertuples():
        assert row.dp * row.tp * row.pp * row.cp == row.gpus
        assert row.batch_tokens == row.dp * row.grad_accum * row.micro_batch * SEQ
        assert row.batch_tokens == pytest.approx(JOB["batch_tokens"], rel=0.1)
        steps_ms = (row.low_ms, row.step_ms, row.high_ms)
        hours = [TOKENS / row.batch_tokens * step_ms / 3.6e6 for step_ms in steps_ms]
        assert hours[0] < hours[1] < hours[2]
        assert [row.hours_low, row.hours, row.hours_high] == pytest.approx(hours)
        costs = [each * row.gpus * PRICES[row.gpu] for each in hours]
        assert [row.cost_low, row.cost, row.cost_high] == pytest.approx(costs)
        assert row.days == pytest.approx(hours[1] / 24)
        assert row.cost_per_mtok == pytest.approx(costs[1] / TOKENS * 1e6)


def test_the_best_the_fastest_and_the_frontier(plan):
    options = plan.options
    assert set(options["gpu"]) == set(PRICES) and options["gpus"].max() == 4
    assert not options.duplicated(["gpu", *LAYOUT]).any()
    assert options["cost_per_mtok"].is_monotonic_increasing
    assert plan.best["cost"] == plan.best_job.cost == pytest.approx(options["cost"].min())
    assert plan.fastest["hours"] == plan.fastest_job.hours == pytest.approx(options["hours"].min())
    for row in options.itertuples():
        both = (options["cost"] < row.cost) & (options["hours"] < row.hours)
        assert not (row.on_frontier and both.any())
        front = plan.frontier[["cost", "hours"]] <= [row.cost * 1.000001, row.hours * 1.000001]
        assert front.all(axis=1).any()


@pytest.mark.parametrize(
    ("config", "gpu", "gpus", "seq", "sequences", "recipe"),
    [
        pytest.param(SMALL, "H100", 4, 2048, 8, {}, id="a node"),
        pytest.param(SMALL, "L40S", 4, 2048, 8, {}, id="slow links"),
        pytest.param("llama8b", "H100", 3, 4096, 6, {}, id="little memory"),
        pytest.param("llama8b", "RTX3060", 1, 2048, 8, {"lora_rank": 8, "quant": "nf4"}, id="LoRA"),
        pytest.param("gpt2-large", "H100", 1, 128, 15, {}, id="an odd batch"),
    ],
)
def test_a_brute_force_finds_nothing_better(config, gpu, gpus, seq, sequences, recipe):
    plan = latpred.plan_training(
        config, {gpu: 1}, gpus=gpus, seq=seq, batch_tokens=sequences * seq, **recipe
    )
    jobs = every_job(config, gpu, gpus, seq, sequences, **recipe)
    roomy = [job for job in jobs if job.peak_memory_gb < 0.9 * job.usable_memory_gb]
    assert max(job.tokens_per_s for job in roomy) <= MISSED * plan.best["tokens_per_s"]


@pytest.mark.parametrize(
    ("config", "job", "pinned"),
    [
        pytest.param(
            "qwen3-30b-a3b",
            {"gpus": 256, "seq": 8192, "batch_tokens": 1 << 22, "tp": 1, "pp": 1, "cp": 1},
            {"ep": 4},
            id="experts within a node",
        ),
        pytest.param(
            "llama8b",
            {"gpus": 6, "seq": 49152, "batch_tokens": 49152},
            {"cp": 3},
            id="a sequence in three",
        ),
    ],
)
def test_fixing_a_degree_finds_nothing_better(config, job, pinned):
    free, fixed = on_h100(config, **job), on_h100(config, **job, **pinned)
    assert fixed.best["tokens_per_s"] <= MISSED * free.best["tokens_per_s"]


@pytest.mark.parametrize(
    "given",
    [
        {"tp": 2, "sequence_parallel": False},
        {"pp": 2, "virtual_stages": 2},
        {"cp": 2, "zero": 3},
        {"zero": 0, "checkpointing": "selective"},
        {"micro_batch": 2},
        {"grad_accum": 2},
    ],
    ids=" ".join,
)
def test_what_is_given_is_in_every_row(given):
    options = on_h100(gpus=4, **JOB, **given).options
    assert options[["gpus", *given]].drop_duplicates().to_dict("records") == [{"gpus": 4} | given]
    assert set(options["batch_tokens"]) == {JOB["batch_tokens"]}


@pytest.mark.parametrize(
    "recipe",
    [
        {"precision": "fp8", "optimizer": "adamw_8bit", "fused": False},
        {"framework": "megatron", "attention": "eager"},
        {"lora_rank": 8, "lora_targets": "all", "quant": "int8"},
        {"gpus_per_node": 1, "network_gbit": 25},
    ],
    ids=" ".join,
)
def test_the_recipe_and_the_network_reach_the_prediction(recipe):
    best = on_h100(gpus=2, **JOB, **recipe).best
    layout = {name: best[name] for name in LAYOUT}
    job = latpred.predict_training(SMALL, "H100", seq=SEQ, **layout, **recipe)
    assert (best["step_ms"], best["peak_memory_gb"]) == (job.step_ms, job.peak_memory_gb)


def test_with_no_batch_the_micro_batches_make_it():
    options = on_h100(seq=SEQ, gpus=2, micro_batch=3, grad_accum=5).options
    assert list(options["batch_tokens"]) == list(options["dp"] * 3 * 5 * SEQ)


def test_a_limit_on_days_rules_out_the_slow(plan):
    days = math.sqrt(plan.best["days"] * plan.fastest["days"])
    limited = latpred.plan_training(SMALL, PRICES, max_gpus=4, days=days, **JOB)
    timely = plan.options[plan.options["days"] <= days]
    assert limited.best["cost"] == pytest.approx(timely["cost"].min())
    assert limited.best["cost"] > plan.best["cost"]


def test_a_limit_that_nothing_meets_leaves_only_the_fastest():
    late = on_h100(gpus=1, days=1e-6, **JOB)
    assert late.best is None and late.best_job is None and late.fastest["days"] > 1e-6


def test_a_cheap_card_is_tried_in_the_numbers_that_meet_the_limit():
    job = {"seq": SEQ, "batch_tokens": 4096 * SEQ, "tokens": 1e11, "tp": 1, "pp": 1}
    job["days"] = 1.1 * on_h100(gpus=8, **job).best["days"]
    prices = {"H100": 2.5, "A100-SXM4-80GB": 0.1}
    many = latpred.plan_training(SMALL, prices, gpus=64, **job)
    assert many.best["gpu"] == "A100-SXM4-80GB"
    assert latpred.plan_training(SMALL, prices, **job).best["cost"] <= MISSED * many.best["cost"]


def test_a_batch_that_was_left_open_does_not_make_the_limit_impossible():
    job = {"seq": SEQ, "tokens": 1e12, "tp": 1, "pp": 1}
    days = 1.5 * on_h100(gpus=256, **job).best["days"]
    assert on_h100(days=days, **job).best is not None


def test_the_count_that_the_micro_batches_and_the_batch_imply_is_tried():
    plan = on_h100(seq=SEQ, batch_tokens=24 * SEQ, micro_batch=2, grad_accum=4, tp=1, pp=1)
    assert plan.best["gpus"] == 24 // (2 * 4)


def test_the_most_gpus_that_whole_replicas_can_use_are_tried():
    plan = on_h100(seq=SEQ, batch_tokens=48 * SEQ, tp=2, pp=1, max_gpus=7)
    assert plan.options["gpus"].max() == 6


def test_a_batch_that_every_layout_rounds_is_noted():
    plan = on_h100(seq=SEQ, batch_tokens=32 * SEQ, gpus=3, tp=1, pp=1, micro_batch=1)
    assert set(plan.options["batch_tokens"]) == {33 * SEQ}
    assert any("batch" in note and "round" in note for note in plan.notes)


def test_cards_tie_when_their_costs_do(plan):
    cheapest = plan.options[plan.options["gpus"] == 1].groupby("gpu")["hours"].min()

    def ties(factor):
        prices = (1 / cheapest * [1, factor]).to_dict()
        sentences = latpred.plan_training(SMALL, prices, gpus=1, **JOB).too_close
        return any("cheapest" in x and all(gpu in x for gpu in PRICES) for x in sentences)

    assert ties(1.01) and not ties(20)


def test_with_no_prices_the_cheapest_takes_the_fewest_gpu_hours():
    plan = latpred.plan_training(SMALL, dict.fromkeys(PRICES), max_gpus=2, **JOB)
    gpu_hours = plan.options["gpus"] * plan.options["hours"]
    assert not plan.is_priced and plan.options["cost"].isna().all()
    assert gpu_hours.idxmin() == 0


def test_a_card_that_cannot_run_the_job_is_left_out_and_named():
    prices = {"V100": 0.1, "RTX3060": 0.1, "H100": 2.5}
    plan = latpred.plan_training("llama8b", prices, gpus=1, lora_rank=8, **JOB)
    assert set(plan.options["gpu"]) == {"H100-SXM"}
    assert any("V100" in note and "bf16" in note for note in plan.notes)
    assert any("RTX3060" in note and "does not fit" in note for note in plan.notes)


@pytest.mark.parametrize("given", [{}, {"grad_accum": 1}], ids=["a batch", "no batch"])
def test_a_card_of_unknown_memory_says_so(tmp_path, given):
    (tmp_path / "card.json").write_text(json.dumps(NO_MEMORY))
    plan = latpred.plan_training(
        "llama8b", {str(tmp_path / "card.json"): 1}, seq=4096, gpus=1, **given
    )
    assert plan.best["fits"] is None and any("mem_gb" in note for note in plan.notes)


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, 1e30, "many"])
@pytest.mark.parametrize(
    "name", ["seq", "batch_tokens", "tokens", "gpus", "max_gpus", "days", "tp", "network_gbit"]
)
def test_a_bad_number_is_refused_by_name(name, bad):
    with pytest.raises(QueryError, match=name):
        on_h100(**JOB | {name: bad})


@pytest.mark.parametrize(
    ("prices", "settings", "words"),
    [
        ({}, {}, "prices"),
        ({"H100": 0}, {}, "price"),
        ({"H100": 2, "B200": None}, {}, "Only some"),
        ({"H100": 2, "H100-SXM": 3}, {}, "once"),
        ({"H100": 2}, {"days": 3}, "needs tokens"),
        ({"H100": 2}, {"gpus": 8, "max_gpus": 4}, "max_gpus"),
        ({"H100": 2}, {"batch_tokens": SEQ - 1}, "one sequence"),
        ({"H100": 2}, {"gpus": 3, "tp": 3}, "heads"),
        ({"H100": 2}, {"gpus": 2, "ep": 2}, "experts"),
        ({"RTX4090": 1}, {"gpus": 1}, "does not fit"),
    ],
)
def test_an_impossible_job_says_why(prices, settings, words):
    with pytest.raises(QueryError, match=words):
        latpred.plan_training("llama8b", prices, seq=SEQ, **settings)


def test_the_plot_has_every_option_at_its_time_and_cost(plan):
    pytest.importorskip("matplotlib")
    from latpred.plotting import plot_training

    frontier, steps = plot_training(plan).axes
    assert frontier.get_xlabel().startswith("Hours")
    points = [xy for line in frontier.lines for xy in line.get_xydata()]
    for row in plan.options.itertuples():
        assert any(math.isclose(x, row.hours) and math.isclose(y, row.cost) for x, y in points)
    shares = sum(bar.get_width() for bar in steps.patches)
    assert shares == pytest.approx(100 * len(steps.get_yticks()))
