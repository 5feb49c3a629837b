"""Totals that rest on the user's rows or calibration say so. The times here are made up."""

import json

import pandas as pd
import pytest

import latpred
from latpred.exporting import SIMULATORS, export
from latpred.exporting.grids import TableLimits
from latpred.measurements.store import store

SMALL = TableLimits(max_batch_tokens=16, max_context=64, max_bs=16)
LENGTHS = {"input_tokens": 64, "output_tokens": 16}


def keep(model, name, factor, *, gpu="H100", backend=None, **settings):
    """Store that kernel of a decode step at a multiple of its predicted time, which is returned."""
    ops = latpred.predict_model(model, gpu, backend=backend, **settings).ops
    [kernel] = ops[ops["name"] == name].to_dict("records")
    fields = latpred.ops.OPS[kernel["op"]].field_names
    row = {key: kernel[key] for key in ("op", "dtype", *fields) if not pd.isna(kernel.get(key))}
    time_ms = factor * kernel["per_call_ms"]
    store.append(pd.DataFrame([row | {"gpu": gpu, "backend": backend, "gpu_time_ms": time_ms}]))
    return time_ms


def says(notes, words):
    return any("rests on your " + words in note for note in notes)


def test_nothing_is_said_without_any():
    step = latpred.predict_model("llama8b", "H100")
    assert step.measured_share == step.calibrated_share == 0 and not says(step.notes, "")


def test_the_smallest_share_of_stored_rows_is_named(cli):
    time_ms = keep("llama8b", "embedding", 1.2)
    step = latpred.predict_model("llama8b", "H100")
    assert step.measured_share == pytest.approx(time_ms / step.gpu_time_ms)
    assert step.notes[0].startswith("Under 0.1% of the time rests on your stored")
    served = latpred.predict_serving("llama8b", "H100", **LENGTHS)
    assert 0 < served.measured_share < step.measured_share and says(served.notes, "stored")
    # Only the plan's dearest option has a batch of one.
    plan = latpred.plan_deployment("llama8b", {"H100": 2}, max_gpus=1, max_bs=8, **LENGTHS)
    assert plan.options.set_index("bs")["measured_share"][1] == served.measured_share
    assert says(plan.notes, "stored")
    assert says([cli("model", "llama8b", "--gpu", "H100", "--gpu", "L4")[1]], "stored")


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_an_export_names_its_share_of_stored_rows(cli, tmp_path, simulator):
    keep("llama8b", "o_proj", 1.5)
    flags = ("--max-batch-tokens", 16, "--max-context", 64, "--max-bs", 16)
    out = cli("export", simulator, "llama8b", "--gpu", "H100", "-o", tmp_path / "out", *flags)[1]
    record = json.loads((tmp_path / "out" / "latpred.json").read_text())
    assert 0 < record["measured_share"] < 0.1
    assert [each["op"] for each in record["kernels"] if each["measured_share"]] == ["gemm"]
    assert says(record["notes"], "stored") and says([out], "stored")


def test_a_calibration_is_named_everywhere(cli, tmp_path):
    sides = (2048, 4096, 8192, 14336)
    rows = pd.DataFrame(
        {"op": "gemm", "gpu": "RTX4080", "dtype": "bf16", "M": m, "N": n, "K": k}
        for m in (2, 24)
        for n in sides
        for k in sides
    )
    store.append(rows.assign(gpu_time_ms=1.4 * latpred.predict_many(rows)["gpu_time_ms"]))
    assert cli("calibrate", "--gpu", "RTX4080")[0] == 0
    model, gpu = "qwen3-4b", "RTX4080"
    plan = latpred.plan_deployment(model, {gpu: 1}, max_gpus=1, max_bs=4, **LENGTHS)
    assert plan.best["calibrated_share"] > 0.5 and says(plan.notes, "calibration")
    for result in (
        latpred.predict_model(model, gpu, bs=4),
        latpred.predict_serving(model, gpu, bs=4, **LENGTHS),
        export("vidur", model, gpu, tmp_path / "out", limits=SMALL),
    ):
        assert result.calibrated_share > 0.1 and says(result.notes, "calibration")


def test_an_export_gives_the_stored_time_of_experts_that_have_a_stand_in(tmp_path):
    settings = {"backend": "trtllm", "dtype": "fp8_block"}
    time_ms = keep("qwen3-30b-a3b", "experts", 1.7, bs=8, **settings)
    ops = latpred.predict_model("qwen3-30b-a3b", "H100", bs=8, **settings).ops.set_index("name")
    assert ops["per_call_ms"]["experts"] == pytest.approx(time_ms)
    export("aiconfigurator", "qwen3-30b-a3b", "H100", tmp_path / "out", limits=SMALL, **settings)
    [path] = tmp_path.glob("**/moe_perf.parquet")
    rows = pd.read_parquet(path).query("num_tokens == 8 and distribution == 'power_law_1.2'")
    assert rows["latency"].tolist() == [pytest.approx(time_ms)]


def test_an_export_gives_the_stored_time_of_a_linear_that_has_a_stand_in(tmp_path):
    settings = {"backend": "trtllm", "dtype": "fp8"}
    time_ms = keep("llama8b", "down_proj", 1.7, bs=8, **settings)
    export("vidur", "llama8b", "H100", tmp_path / "out", limits=SMALL, **settings)
    rows = pd.read_csv(tmp_path / "out" / "mlp.csv").set_index("num_tokens")
    assert rows["time_stats.mlp_down_proj.median"][8] == pytest.approx(time_ms, rel=1e-4)
