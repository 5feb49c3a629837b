import dataclasses
import json
import subprocess
import sys

import pandas as pd
import pytest

import latpred
from latpred import LatpredError, predict_model
from latpred.core.catalog import resolve_gpu
from latpred.measurements.store import store
from latpred.schedule.interval import TORCH_FACTOR
from random_sums import drawn_ends


def test_the_total_is_the_sum_of_what_predict_says():
    step = predict_model("llama8b", gpu="H100", phase="decode", bs=8, seq=2048)
    ops = step.ops.set_index("name")
    one = latpred.predict("gemm", gpu="H100", M=8, N=28672, K=4096)
    assert ops.loc["gate_up_proj", "gpu_time_ms"] == pytest.approx(32 * one.gpu_time_ms)
    # Errors that were taken as independent would shrink these by the root of the calls.
    assert ops.loc["gate_up_proj", "high_ms"] == pytest.approx(32 * one.high_ms)
    assert step.gpu_time_ms == pytest.approx(ops["gpu_time_ms"].sum())
    assert (step.low_ms, step.high_ms) == pytest.approx(drawn_ends(ops, TORCH_FACTOR), rel=0.04)
    assert step.low_ms < float(step) < step.high_ms
    assert step.tokens_per_s == pytest.approx(8e3 / step.gpu_time_ms)
    assert ops["share"].sum() == pytest.approx(1) and ops["share"].idxmax() == "gate_up_proj"
    assert "without scheduler or host overhead" in step.notes[0]


def test_times_lie_between_physics_and_twice_that():
    decode = predict_model("llama8b", gpu="H100", phase="decode", bs=1, seq=128)
    streaming_ms = 15.0e9 / 3352e9 * 1e3
    assert streaming_ms < decode.gpu_time_ms < 2 * streaming_ms
    prefill = predict_model("llama8b", gpu="H100", phase="prefill", bs=2, seq=2048)
    arithmetic_ms = 2 * 6.98e9 * 4096 / 989.4e12 * 1e3
    assert arithmetic_ms < prefill.gpu_time_ms < 2.2 * arithmetic_ms
    assert prefill.tokens_per_s == pytest.approx(4096e3 / prefill.gpu_time_ms)


def test_memory_and_fit():
    step = predict_model("llama70b", gpu="H100", bs=4, seq=8192)
    assert step.weights_gb == pytest.approx(141.1, abs=0.05)
    assert step.kv_cache_gb == pytest.approx(4 * 8192 * 80 * 2 * 1024 * 2 / 1e9)
    assert step.fits is False and any("does not fit" in note for note in step.notes)
    split = predict_model("llama70b", gpu="H100", bs=4, seq=8192, tp=2, dtype="fp8")
    assert split.fits and split.weights_gb == pytest.approx(72.7 / 2, abs=0.05)
    assert split.kv_cache_gb == pytest.approx(step.kv_cache_gb / 4)


@pytest.mark.parametrize(
    ("dtype", "asked", "cache"),
    [
        ("fp8", None, "fp8"),
        ("fp8_block", None, "fp8"),
        ("nvfp4", None, "bf16"),
        ("fp8", "bf16", "bf16"),
    ],
)
def test_a_quantised_dtype_is_for_the_layers_linears(dtype, asked, cache):
    ops = predict_model("qwen3-30b-a3b", gpu="B200", dtype=dtype, kv_dtype=asked).ops
    assert set(ops.loc[ops["dtype"] == dtype, "name"]) == {"qkv_proj", "o_proj", "experts"}
    assert set(ops["dtype"]) == {dtype, "bf16"}
    assert list(ops["kv_dtype"].dropna()) == [cache]


def test_gpt_oss_has_mxfp4_experts_and_fits_one_h100():
    step = predict_model("gpt-oss-120b", gpu="H100")
    assert list(step.ops.loc[step.ops["dtype"] != "bf16", "name"]) == ["experts"]
    # The published checkpoint's files come to 65.3 GB.
    assert step.dtype == "mxfp4" and step.fits and step.weights_gb == pytest.approx(65.2, abs=0.2)


def test_the_link_is_named_and_can_be_changed():
    run = {"gpu": "H100", "phase": "prefill", "seq": 4096, "tp": 4}
    own, slow = (predict_model("llama70b", **run, link_gbs=link) for link in (None, 25))
    assert sum("NVLink 4" in note for note in own.notes) == 1
    reduce_ms = [step.ops.query("op == 'all_reduce'")["gpu_time_ms"].sum() for step in (own, slow)]
    assert reduce_ms[1] > 5 * reduce_ms[0]


def test_an_engine_runs_static_fp8_scales():
    run = {"gpu": "B200", "tp": 8, "bs": 4, "dtype": "fp8"}
    plain, trtllm = (
        predict_model("llama70b", **run, backend=name).ops.set_index("name")["per_call_ms"]
        for name in (None, "trtllm")
    )
    own = latpred.predict("all_reduce", gpu="B200", numel=4 * 8192, gpus=8)
    assert plain["all_reduce"] == own.gpu_time_ms
    assert trtllm["o_proj"] == plain["o_proj"] and trtllm["attention"] != plain["attention"]


def test_fp8_weights_decode_faster_than_bf16_ones():
    run = {"gpu": "B200", "tp": 8, "backend": "vllm"}
    fp8, bf16 = (predict_model("llama70b", **run, dtype=dtype) for dtype in ("fp8", "bf16"))
    assert fp8.gpu_time_ms < bf16.gpu_time_ms


def test_an_unbuilt_gpu_gets_an_answer_with_a_wider_interval():
    h100 = resolve_gpu("H100")
    card = dataclasses.replace(h100, id="next", compute_capability="", mem_bw_gbs=6700, mem_gb=None)
    known, unknown = (predict_model("llama8b", gpu=gpu) for gpu in (h100, card))
    assert (unknown.support, unknown.fits) == ("unseen", None)
    assert unknown.gpu_time_ms < known.gpu_time_ms
    assert unknown.high_ms / unknown.low_ms > known.high_ms / known.low_ms


def test_stored_measurements_are_used():
    row = {"op": "gemm", "gpu": "H100", "dtype": "bf16", "M": 1, "N": 6144, "K": 4096}
    store.append(pd.DataFrame([row | {"gpu_time_ms": 0.03}]))
    qkv = predict_model("llama8b", gpu="H100").ops.set_index("name").loc["qkv_proj"]
    assert (qkv["source"], qkv["gpu_time_ms"]) == ("measured", pytest.approx(32 * 0.03))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"phase": "train"}, "'prefill' or 'decode'"),
        ({"bs": 0}, "bs=0"),
        ({"seq": 1.5}, "seq=1.5"),
        ({"tp": 3}, "tp=3 must divide"),
        ({"ep": 2, "tp": 2}, "needs a model with experts"),
        ({"dtype": "fp8"}, "no fp8 units"),
        ({"kv_dtype": "int3"}, "Unknown dtype"),
        ({"backend": "vlm"}, "Did you mean vllm"),
        ({"link_gbs": -1}, "link_gbs"),
        ({"phase": "prefill", "bs": 2**20, "seq": 2**20}, "tokens"),
        ({"config": "bert-large", "phase": "decode"}, "encoder"),
        ({"config": "x" * 5000}, "Unknown model"),
        ({"config": 7}, "a name"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(LatpredError, match=message):
        predict_model(**{"config": "llama8b", "gpu": "A100"} | change)


def test_every_real_config_is_priced(shared):
    files = sorted((shared / "files" / "hf_config").glob("*.json"))
    assert len(files) == 12
    for file in files:
        for phase in ("prefill", "decode"):
            step = predict_model(file, gpu="H100", phase=phase, seq=512, tp=2)
            assert 0 < step.low_ms < step.gpu_time_ms < step.high_ms < 1000


def test_it_does_not_import_torch():
    code = "import latpred, sys; latpred.predict_model('qwen72b', gpu='H100'); "
    code += "latpred.predict_module; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def test_the_command_shows_ops_and_compares(cli):
    code, out, _ = cli("model", "qwen72b", "--gpu", "A100", "--tp", 8, "--link-gbs", 32)
    assert code == 0
    for text in (
        "N=7392 K=8192",
        "A100-SXM4-40GB",
        "32 GB/s",
        "without scheduler or host overhead",
    ):
        assert text in out
    code, out, _ = cli("model", "llama70b", "--gpu", "H100", "--gpu", "B200")
    assert ["Fits", "NO", "yes"] in [line.split() for line in out.splitlines()]


def test_the_command_prints_json(cli):
    args = ["model", "llama8b", "--gpu", "L40S", "--phase", "prefill", "--seq", 300, "--json"]
    record = json.loads(cli(*args)[1])
    step = predict_model("llama8b", gpu="L40S", phase="prefill", seq=300)
    assert record["gpu_time_ms"] == step.gpu_time_ms and record["fits"] is True
    assert next(op for op in record["ops"] if op["name"] == "qkv_proj")["M"] == 300
    assert [each["gpu"] for each in json.loads(cli(*args, "--gpu", "T4")[1])] == ["L40S", "T4"]
