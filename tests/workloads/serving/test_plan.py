import dataclasses
import json
import math

import pandas as pd
import pytest

from latpred import LatpredError, plan_deployment, predict_model, predict_serving
from latpred.core.catalog import resolve_gpu
from latpred.schedule.interval import ENGINE_FACTOR, TORCH_FACTOR
from latpred.schedule.launches import counted
from latpred.workloads.serving.deployment import Batch
from latpred.workloads.serving.rank import SIDE
from served_steps import TINY_MOE, step

LENGTHS = {"input_tokens": 1024, "output_tokens": 256}
PRICES = {"H100": 3.0, "L40S": 1.0}
SEARCH = {"max_gpus": 2, "max_bs": 128, **LENGTHS}
COMMAND = ["plan", "llama8b", "--gpu", "H100=3", "--gpu", "L40S=1", "--input-tokens", 1024]
COMMAND += ["--output-tokens", 256, "--max-gpus", 2, "--max-bs", 128]


def test_a_lone_request_takes_a_prefill_and_then_decode_steps():
    alone = predict_serving("llama70b", "H200", input_tokens=4096, output_tokens=200, tp=2)
    prefill = predict_model("llama70b", "H200", phase="prefill", seq=4096, tp=2)
    decode = predict_model("llama70b", "H200", seq=4196, tp=2)
    assert float(prefill) < alone.ttft_ms < float(prefill) + 100
    assert alone.tpot_ms == pytest.approx(float(decode), abs=1)
    assert alone.tokens_per_s == pytest.approx(200e3 / (float(prefill) + 199 * alone.tpot_ms))
    assert alone.kv_cache_gb == pytest.approx(4296 * 80 * 2 * 512 * 2 / 1e9)
    assert alone.tpot_low_ms < alone.tpot_ms < alone.tpot_high_ms


def test_a_lone_requests_tpot_has_its_decode_steps_errors_and_the_engines():
    alone = predict_serving("llama8b", "H100", input_tokens=1000, output_tokens=200)
    decode = predict_model("llama8b", "H100", seq=1100)
    for served, step_ms in (
        (alone.tpot_low_ms, decode.low_ms),
        (alone.tpot_high_ms, decode.high_ms),
    ):
        of_kernels = math.log(step_ms / decode.gpu_time_ms) ** 2 - math.log(TORCH_FACTOR) ** 2
        reach = math.sqrt(of_kernels + math.log(ENGINE_FACTOR) ** 2)
        assert abs(math.log(served / alone.tpot_ms)) == pytest.approx(reach, rel=0.01)


def test_doubt_about_bursts_widens_only_ttft_and_never_past_all_of_them():
    even, usual, every = (
        predict_serving("llama8b", "H100", **LENGTHS, bs=64, burst=burst) for burst in (0, 0.1, 1)
    )
    assert even.tpot_high_ms == usual.tpot_high_ms
    even_up, usual_up, every_up = (x.ttft_high_ms / x.ttft_ms for x in (even, usual, every))
    assert every_up < even_up < usual_up and usual.ttft_high_ms < every.ttft_high_ms


def test_prompts_delay_the_other_requests():
    run = {"config": "llama8b", "gpu": "H100"}
    busy = predict_serving(**run, input_tokens=4096, output_tokens=128, bs=16)
    decode = float(predict_model(**run, bs=16, seq=4160))
    mixed = float(predict_model(**run, bs=15, seq=4160, prefill_tokens=4096))
    assert busy.tpot_ms == pytest.approx((15 * mixed + 113 * decode) / 128, abs=1)


@pytest.mark.parametrize("bs", [1, 8, 64, 512])
def test_no_load_makes_tokens_faster_than_its_prompts_can_be_read(bs):
    result = predict_serving("llama8b", "H100", input_tokens=20_000, output_tokens=10, bs=bs)
    arithmetic_s = 2 * 6.98e9 * 20_000 / 989.4e12
    assert result.tokens_per_s / 10 < 1 / arithmetic_s
    assert result.ttft_ms > 1e3 * arithmetic_s and result.fits == (bs <= 8)


def test_a_burst_queues_behind_half_of_its_prompts():
    run = {"config": "llama8b", "gpu": "H100", "input_tokens": 8000, "output_tokens": 500, "bs": 9}
    even, together = (predict_serving(**run, burst=share) for share in (0, 1))
    prefill = float(predict_model("llama8b", "H100", phase="prefill", seq=8000))
    assert together.ttft_ms - even.ttft_ms == pytest.approx(4 * prefill, rel=0.05)


def test_a_short_prompt_waits_for_the_host_whatever_the_gpu():
    run = {"config": "llama8b", "input_tokens": 16, "output_tokens": 10, "backend": "sglang"}
    for gpu in ("H100", "B200"):
        ops = predict_model("llama8b", gpu, phase="prefill", seq=16, backend="sglang").ops
        # 25 ms for the request and 0.11 for each launch. Only the last kernel runs after that.
        expected_ms = 25 + 0.11 * ops["count"].sum() + ops["gpu_time_ms"].iloc[-1]
        assert predict_serving(**run, gpu=gpu).ttft_ms == pytest.approx(expected_ms)


def test_accepted_drafts_shorten_the_time_per_token():
    run = {"config": "llama8b", "gpu": "H100", "draft_tokens": 3, **LENGTHS}
    never, always = (predict_serving(**run, acceptance=chance) for chance in (0, 1))
    assert never.tpot_ms == pytest.approx(4 * always.tpot_ms)


def test_the_plan_is_the_cheapest_that_meets_the_limits():
    plan = plan_deployment("llama8b", PRICES, tpot_ms=12, ttft_ms=500, **SEARCH)
    best = plan.best
    run = {name: best[name] for name in ("gpu", "tp", "pp", "bs")}
    again = predict_serving("llama8b", **run, **LENGTHS)
    assert again.tpot_ms == pytest.approx(best["tpot_ms"]) and again.tpot_ms <= 12 and again.fits
    hourly_tokens = 3600 * again.tokens_per_s
    assert best["cost_per_mtok"] == pytest.approx(3.0 * best["gpus"] / hourly_tokens * 1e6)
    assert best["cost_per_mtok_low"] < best["cost_per_mtok"] < best["cost_per_mtok_high"]
    for tp in (1, 2):
        for bs in range(1, 129, 5):
            other = predict_serving("llama8b", "H100", tp=tp, bs=bs, **LENGTHS)
            if other.tpot_ms <= 12:
                assert other.tokens_per_s / tp < 1.05 * again.tokens_per_s / best["gpus"]


def test_nothing_beats_a_point_of_the_frontier():
    plan = plan_deployment("llama8b", PRICES, ttft_ms=150, **SEARCH)
    timely = plan.options.query("ttft_ms <= 150")
    assert 3 < len(plan.frontier) < len(timely) < len(plan.options)
    for row in timely.itertuples():
        beaten = (timely["tpot_ms"] < row.tpot_ms) & (timely["cost_per_mtok"] < row.cost_per_mtok)
        assert row.on_frontier == (not beaten.any())


def test_prices_and_safety_change_the_choice():
    dear = plan_deployment("llama8b", PRICES | {"H100": 100}, **SEARCH)
    assert dear.best["gpu"] == "L40S"
    usual, safe = (
        plan_deployment("llama8b", PRICES, tpot_ms=15, safe=safe, **SEARCH).best
        for safe in (False, True)
    )
    assert safe["tpot_high_ms"] <= 15 < usual["tpot_high_ms"]
    assert safe["cost_per_mtok"] > usual["cost_per_mtok"]


def test_a_gpu_with_nothing_to_offer_says_why():
    prices = {"H100": 3, "L4": 0.5, "A100": 1}
    plan = plan_deployment("llama70b", prices, tpot_ms=1, dtype="fp8", **SEARCH)
    notes = " ".join(plan.notes)
    assert plan.best is None and "H100-SXM does not meet the limits" in notes
    assert "L4 does not hold the model" in notes and "no fp8 units" in notes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prices": {}}, "prices must map"),
        ({"prices": {"H100": 0}}, "price must be above 0"),
        ({"prices": {"H100": float("nan")}}, "price=nan"),
        ({"prices": {"H100": 1, "H100-SXM": 2}}, "two prices"),
        ({"tpot_ms": -1}, "tpot_ms=-1"),
        ({"output_tokens": 0}, "output_tokens=0"),
        ({"max_gpus": 10**6}, "max_gpus"),
        ({"config": "llama405b"}, "No deployment of llama405b fits"),
        ({"config": "bert-large"}, "encoder"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(LatpredError, match=message):
        plan_deployment(**{"config": "llama8b", "prices": PRICES} | SEARCH | change)


def test_the_command_prints_writes_and_draws(cli, tmp_path):
    pytest.importorskip("matplotlib")
    table, picture = tmp_path / "plan.csv", tmp_path / "plan.svg"
    code, out, _ = cli(*COMMAND, "--tpot-ms", 12, "--out", table, "--plot", picture)
    best = json.loads(cli(*COMMAND, "--tpot-ms", 12, "--json")[1])["best"]
    cheapest = f"Cheapest: {best['gpus']} x H100-SXM, tp={best['tp']}, batch {best['bs']}"
    assert code == 0 and cheapest in out and cheapest in picture.read_text()
    written = pd.read_csv(table).query("meets_limits").iloc[0]
    assert written["cost_per_mtok"] == pytest.approx(best["cost_per_mtok"])


def test_the_command_needs_prices(cli):
    code, _, err = cli(*COMMAND, "--gpu", "B200")
    assert code == 1 and "--gpu B200=2.50" in err


def test_a_spec_without_memory_is_planned_with_a_note():
    card = dataclasses.replace(resolve_gpu("H100"), id="next", mem_gb=None)
    plan = plan_deployment("llama8b", {card: 2}, **SEARCH)
    assert plan.best["fits"] is None and "has no mem_gb" in " ".join(plan.notes)


def test_an_engine_hides_a_small_shared_expert_in_a_small_batch():
    config = TINY_MOE | {"shared_expert_intermediate_size": 128}
    small, large = (step(config, Batch(bs, context=100)).stages[0] for bs in (8, 1000))
    hidden = {"shared_gate_up_proj", "shared_activation", "shared_down_proj"}
    aside = [
        {launch.kernel.name for launch, _ in counted(stage.schedule) if launch.stream == SIDE}
        for stage in (small, large)
    ]
    assert aside == [hidden, set()]
    summed = predict_model(config, "H100", seq=101).ops
    served = predict_serving(config, "H100", input_tokens=100, output_tokens=2)
    assert served.tpot_ms == pytest.approx(
        summed["gpu_time_ms"][~summed["name"].isin(hidden)].sum()
    )


def test_every_option_fits_and_experts_get_their_own_layouts():
    options = plan_deployment("mixtral", {"H100": 3}, **SEARCH).options
    layouts = set(options[["tp", "ep", "dp", "pp"]].itertuples(index=False, name=None))
    assert layouts == {(2, 1, 1, 1), (2, 2, 1, 1), (2, 2, 2, 1), (1, 1, 1, 2)}
    assert (options["weights_gb"] + options["kv_cache_gb"] <= 0.9 * 85.9).all()
