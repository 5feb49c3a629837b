import json
import re

import pandas as pd
import pytest

import latpred

FINE_TUNE = "llama8b --gpu RTX4090=0.4 --lora-rank 16 --quant nf4 --seq 2048 --tokens 50e6"
PRETRAIN = (
    "llama70b --gpu H100=2.5 --gpu B200=5 --gpus 256 --seq 8192 --batch-tokens 4194304 "
    "--tokens 1e12"
)
SMALL = "phi2 --seq 512 --gpus 2 --tp 1"
LAYOUT = ["gpus", "tp", "pp", "cp", "ep", "virtual_stages", "zero", "sequence_parallel"]
LAYOUT += ["micro_batch", "grad_accum", "checkpointing"]
HEADLINE = re.compile(
    r"^(?P<which>Cheapest|Fastest).*?: (?P<gpus>[\d,]+) x (?P<gpu>[^,]+),.* It takes "
    r"(?P<time>\S+) \(\S+\) (?P<unit>\w+), and costs (?P<cost>\S+) \((?P<low>\S+)-(?P<high>\S+)\)",
    re.MULTILINE,
)
HOURS = {"minutes": 1 / 60, "hours": 1, "days": 24}


@pytest.fixture
def job(cli):
    def run(line, *more):
        code, out, err = cli("job", *line.split(), *more)
        assert code == 0, err
        return out

    return run


def number(text):
    return float(text.replace(",", ""))


@pytest.mark.parametrize(
    ("line", "prices", "fewest"),
    [(FINE_TUNE, {"RTX4090": 0.4}, 1), (PRETRAIN, {"H100-SXM": 2.5, "B200": 5}, 256)],
    ids=["fine-tune", "pretrain"],
)
def test_the_examples_give_a_time_and_a_cost_that_agree(job, tmp_path, line, prices, fewest):
    text = job(line, "--out", tmp_path / "options.csv")
    options = pd.read_csv(tmp_path / "options.csv")
    assert set(options["gpu"]) == set(prices) and options["fits"].all()
    assert options["gpus"].min() == fewest and options["mfu"].between(0, 1).all()
    headlines = list(HEADLINE.finditer(text))
    for found in headlines:
        hours, cost = number(found["time"]) * HOURS[found["unit"]], number(found["cost"])
        assert cost == pytest.approx(hours * number(found["gpus"]) * prices[found["gpu"]], rel=0.02)
        assert number(found["low"]) < cost < number(found["high"])
    cheapest, fastest = headlines[0], headlines[-1]
    assert number(cheapest["cost"]) == pytest.approx(options["cost"].min(), rel=0.01)
    hours = number(fastest["time"]) * HOURS[fastest["unit"]]
    assert hours == pytest.approx(options["hours"].min(), rel=0.01)
    for words in ("MFU", "Peak GB", "fullest GPU", "90% intervals"):
        assert words in text


def test_every_flag_reaches_the_prediction(job):
    settings = {"seq": 1024, "gpus": 16, "tp": 2, "pp": 2, "cp": 2, "ep": 2, "virtual_stages": 2}
    settings |= {"zero": 1, "micro_batch": 3, "grad_accum": 4, "checkpointing": "full"}
    settings |= {"precision": "fp16", "framework": "megatron", "optimizer": "sgd", "tokens": 1e9}
    settings |= {"lora_rank": 8, "lora_targets": "all", "quant": "int8"}
    settings |= {"gpus_per_node": 4, "network_gbit": 50}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    line = "mixtral-8x7b --gpu H100=2 --json --sequence-parallel --no-fused"
    (row,) = json.loads(job(line, *flags))["options"]
    expected = latpred.predict_training(
        "mixtral-8x7b", "H100", price=2, sequence_parallel=True, fused=False, **settings
    )
    for name in (*LAYOUT, "step_ms", "peak_memory_gb", "days", "cost"):
        assert row[name] == pytest.approx(getattr(expected, name)), name


def test_json_is_strict_and_alone_beside_the_files(job, tmp_path):
    pytest.importorskip("matplotlib")
    files = ["--out", tmp_path / "a.csv", "--plot", tmp_path / "a.svg"]
    text = job(f"{SMALL} --gpu H100 --json", *files, "--timeline", tmp_path / "a.json")
    plan = json.loads(text, parse_constant=pytest.fail)
    assert plan["best"] == plan["options"][0] and plan["best"]["cost"] is None
    steps_ms = [row["step_ms"] for row in plan["options"]]
    assert list(pd.read_csv(tmp_path / "a.csv")["step_ms"]) == pytest.approx(steps_ms)
    assert "GPU-hours" in (tmp_path / "a.svg").read_text()
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    end_us = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert end_us / 1e3 == pytest.approx(plan["best"]["step_ms"], rel=0.01)


def test_with_no_price_there_is_a_time_and_no_cost(job):
    text = job(f"{SMALL} --gpu H100 --tokens 1e9")
    assert "It takes" in text and "costs" not in text and not re.search(r"\bnan\b", text)


@pytest.mark.parametrize(
    "flags",
    ["--gpu H100=2 --tokens 1e9", "--gpu H100 --tokens 1e9", "--gpu H100=2"],
    ids=["price and tokens", "no price", "no tokens"],
)
def test_one_winner_is_named_once(job, flags):
    assert "Cheapest and fastest:" in job(f"{SMALL} {flags}")


def test_a_limit_that_nothing_meets_still_shows_the_fastest(job, tmp_path):
    text = job(f"{SMALL} --gpu H100=2 --tokens 1e12 --days 1", "--timeline", tmp_path / "a.json")
    assert "No option ends within" in text and "Fastest:" in text and "Cheapest:" not in text
    assert (tmp_path / "a.json").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu H100=cheap", "price"),
        ("--gpu H100=2 --gpu B200", "price"),
        ("--gpu H100 --tokens nan", "tokens"),
        ("--gpu H100 --days 3", "tokens"),
        ("--gpu H100 --checkpointing yes", "none, selective, full"),
        ("--gpu H100 --quant nf4", "LoRA"),
        ("--gpu V100", "fp16"),
        ("--gpu RTX4090 --gpus 1", "does not fit"),
    ],
)
def test_a_refusal_is_one_message(cli, flags, words):
    code, out, err = cli("job", "llama8b", "--seq", 512, *flags.split())
    assert (code, out) == (1, "") and words in err and "Traceback" not in err
