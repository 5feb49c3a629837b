import contextlib
import json
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latpred
from import_samples import EVERY_FORMAT, GENERATION, INDUCTOR, SWITCHBACK, benchmark, labelled, save
from latpred import LatpredError
from latpred.measurements.importing import ledger, summary

CONFIG = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 4096}
CONFIG |= {"vocab_size": 32000}


def contents(reading):
    rows = reading.rows.drop(columns=["line", "origin"]).to_csv()
    return reading.format, rows, reading.runs, reading.skipped


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_each_format_is_detected_however_it_was_saved(tmp_path, name):
    clean = latpred.read(save(tmp_path, EVERY_FORMAT[name]), gpu="A100")
    assert clean.format == name
    page = f"Skip to content\n21 lines\n{EVERY_FORMAT[name]}\nSign in to comment"
    messy = save(tmp_path, page.replace("\n", "\r\n").encode("utf-16"), "other.dat")
    assert contents(latpred.read(messy, gpu="A100")) == contents(clean)


def test_a_table_copied_from_a_data_viewer(tmp_path):
    header, row = (line.split(",") for line in labelled({}).splitlines())
    top = " | ".join(f"{name} stringclasses 4\nvalues" for name in header)
    cells = [f"{int(cell):,}" if cell.isdigit() else cell or "null" for cell in row]
    page = f"{top} |\n|---|---|\n{' | '.join(cells)} |\nNo community queries yet"
    clean = latpred.read(save(tmp_path, labelled({})))
    assert contents(latpred.read(save(tmp_path, page))) == contents(clean)


def test_the_kernel_table_as_parquet(tmp_path):
    path = save(tmp_path, labelled({"held_out": "true"}, {"N": 1024}))
    pd.read_csv(path).to_parquet(tmp_path / "table.parquet")
    assert contents(latpred.read(tmp_path / "table.parquet")) == contents(latpred.read(path))


def test_kernels_benchmarks(tmp_path):
    sizes = {"batch": 1, "seq_len": 512, "heads": 4, "head_dim": 64, "dtype": "float16"}
    tokens = {"num_tokens": 8, "hidden_dim": 16, "dtype": "float32", "device": "cpu"}
    text = benchmark() + benchmark(impl="xformers", wl=sizes, corr={"ref": "sdpa_math_fp32"})
    text += benchmark(impl="hf", wl=tokens, corr={"ref": "swiglu_fp32"})
    text += benchmark(lat_ms=None, err={"type": "OutOfMemoryError"})
    text += benchmark(impl="hf_rotary", corr={})
    reading = latpred.read(save(tmp_path, text))
    norm, attention, act = reading.usable.to_dict("records")
    assert (norm["rows"], norm["gpu_time_ms"], norm["timer"]) == (4096, 0.2, "host")
    assert (attention["causal"], attention["dtype"], attention["gpu"]) == (False, "fp16", "L4")
    assert (act["op"], act["numel"], act["gpu"]) == ("silu_mul", 128, "cpu")
    assert reading.skipped["the benchmark raised OutOfMemoryError"] == 1
    assert reading.skipped.total() == 2


def test_inductor_repeats_are_one_run(tmp_path):
    reading = latpred.read(save(tmp_path, INDUCTOR.replace(",", " ")))
    net, broken = (run.summary() for run in reading.runs)
    assert reading.rows.empty
    assert (net["median_ms"], net["eager_ms"], net["gpu"]) == (10.1, 20.2, None)
    assert (net["min_ms"], net["max_ms"], net["outliers_ms"]) == (9.8, 10.2, [21.0])
    assert (broken["status"], broken["median_ms"]) == ("failed", None)


def test_switchback_pairs_compiled_with_eager(tmp_path):
    runs = latpred.read(save(tmp_path, SWITCHBACK), gpu="A100").runs
    assert [run.summary()["speedup"] for run in runs] == [None, 2, None, 2]
    assert {run.gpu for run in runs} == {"A100-SXM4-40GB"}


def test_generation_sets_the_warm_up_aside(tmp_path):
    first, second = latpred.read(save(tmp_path, GENERATION, "[T4]_[compile=no].json")).runs
    assert (first.gpu, first.settings) == ("T4", {"compile": "no", "tokens": 100})
    assert (first.warmup_ms, first.median_ms) == ([2000], 1000)
    assert second.summary()["ms_per_token"] == pytest.approx(11)


def test_options_fill_only_what_a_table_leaves_empty(tmp_path):
    text = "op,gpu,dtype,numel,gpu_time_ms,model\nadd,L4,fp32,8,1,A\nadd,,,8,1,\n"
    with pytest.raises(LatpredError, match=r"(?s)line 3: gpu is empty.*--gpu"):
        latpred.read(save(tmp_path, text))
    rows = latpred.read(save(tmp_path, text), gpu="A40", dtype="half", model="B").rows
    assert rows[["gpu", "dtype", "model"]].to_numpy().tolist() == [
        ["L4", "fp32", "A"],
        ["A40", "fp16", "B"],
    ]


def test_vidur_needs_a_gpu(tmp_path):
    header = "time_stats.mlp_up_proj.median;n_head;n_kv_head;n_embd;n_expanded_embd;"
    header += "use_gated_mlp;num_tokens;num_tensor_parallel_workers"
    path = save(tmp_path, f"{header}\n0,25;8;8;1024;4096;True;16;2\n")
    with pytest.raises(LatpredError, match="--gpu"):
        latpred.read(path)
    rows = latpred.read(path, gpu="A40").rows
    assert rows[["M", "N", "K", "gpu_time_ms"]].to_numpy().tolist() == [[16, 4096, 1024, 0.25]]


def test_llmservingsim_takes_its_shapes_from_the_folders_or_the_options(tmp_path):
    table = "layer,tokens,time_us\ndown_proj,4,50\n"
    for folder in ("perf/RTX4090/org/net/bf16/tp2", "configs/model/org"):
        (tmp_path / folder).mkdir(parents=True)
    config = save(tmp_path, json.dumps(CONFIG), "configs/model/org/net.json")
    placed = latpred.read(save(tmp_path, table, "perf/RTX4090/org/net/bf16/tp2/dense.csv")).rows
    assert placed[["gpu", "K", "model"]].to_numpy().tolist() == [["RTX4090", 2048, "org/net"]]
    with pytest.raises(LatpredError, match="--config, --dtype, --tp"):
        latpred.read(save(tmp_path, table), gpu="L4")
    loose = latpred.read(save(tmp_path, table), gpu="L4", config=config, dtype="fp16", tp=1).rows
    assert loose["K"].tolist() == [4096]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("op,gpu,numel,gpu_time_ms,source\nadd,T4,8,1,model\n", "line 2.*prediction"),
        ("op,gpu,numel,gpu_time_ms,low_ms,high_ms\nadd,T4,8,1,1,1\n", "predictions"),
        ("op,gpu,numel,gpu_time_ms\nadd,T4,8,1\nadd,T4,-8,1\n", "line 3: numel"),
        ("op,gpu,numel\nadd,T4,8\n", "no gpu_time_ms"),
        ("op,numel,gpu_time_ms\nadd,8,1\n", "--gpu"),
        (json.dumps(CONFIG), "line 1: no format.*hidden_size"),
        ("name,age\nA,3\n", "line 1: it is in no format"),
        (INDUCTOR[:-16], "line 7.*cut off"),
        (GENERATION[:40], "line 6.*cut off"),
    ],
)
def test_foreign_and_damaged_files(tmp_path, text, words):
    with pytest.raises(LatpredError, match=f"file.txt.*{words}"):
        latpred.read(save(tmp_path, text))


def survives(folder, text):
    """Whatever is read can also be reported; anything else is refused with a LatpredError."""
    with contextlib.suppress(LatpredError):
        reading = latpred.read(save(folder, text), gpu="A100")
        assert (reading.usable["gpu_time_ms"] > 0).all()
        name, (addition,), *_ = ledger.plan([reading])
        json.dumps(summary.of_file(addition, name, True), default=str)
        json.dumps([run.summary() for run in reading.runs], allow_nan=False)


ODD = ["", "0", "-1", "1.5", "1e999", "9" * 30, "NaN", "null", "true", "[]", "[[1]]", "{}", '"x"']


@settings(max_examples=300)
@given(st.sampled_from(sorted(EVERY_FORMAT)), st.data())
def test_no_odd_value_crashes_a_reader(tmp_path_factory, name, data):
    text = EVERY_FORMAT[name]
    token = data.draw(st.sampled_from(list(re.finditer(r'"[^"]*"|\[[^\[\]]*\]|[\w.]+', text))))
    odd = data.draw(st.sampled_from(ODD))
    survives(tmp_path_factory.getbasetemp(), text[: token.start()] + odd + text[token.end() :])


@settings(max_examples=200)
@given(st.sampled_from(sorted(EVERY_FORMAT)), st.binary(max_size=4), st.data())
def test_no_cut_or_stray_byte_crashes_a_reader(tmp_path_factory, name, noise, data):
    raw = EVERY_FORMAT[name].encode()
    start = data.draw(st.integers(0, len(raw)))
    end = data.draw(st.sampled_from([start, start + 1, start + 20, len(raw)]))
    survives(tmp_path_factory.getbasetemp(), raw[:start] + noise + raw[end:])


@pytest.mark.parametrize(
    ("name", "original", "rows", "runs"),
    [
        ("kernels_labeled", "a100_sweep.csv", 100, 0),
        ("kernels_benchmark", "layer_norm.jsonl", 4, 0),
        ("switchback", "attn_info_ln.jsonl", 0, 180),
        ("inductor", "mobilebert_repeats.csv", 0, 1),
        ("generation", "[A10]_[layer=1]_[static=yes]_[compile=no]_[len=full].json", 0, 15),
    ],
)
def test_real_files_and_their_pasted_copies(shared, name, original, rows, runs):
    reading = latpred.read(shared / "files" / name / original)
    assert (reading.format, len(reading.rows), len(reading.runs)) == (name, rows, runs)
    assert contents(latpred.read(shared / f"files/pasted/{name}.txt")) == contents(reading)


def test_real_runs(shared):
    (run,) = latpred.read(shared / "files/inductor/mobilebert_repeats.csv").runs
    assert run.median_ms == pytest.approx(43.57, abs=0.005)
    assert run.summary()["outliers_ms"] == [pytest.approx(79.66, abs=0.005)]
    shortest = latpred.read(shared / "files/pasted/generation.txt").runs[0]
    assert shortest.median_ms == pytest.approx(1118, abs=0.5)
