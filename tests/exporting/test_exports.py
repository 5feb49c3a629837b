"""The exports, against the simulators' formats and against predictions asked for one by one."""

import gzip
import json
import os
import re
import shutil
import subprocess
from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latpred
from latpred.errors import DataError, QueryError
from latpred.exporting import SIMULATORS, export, folder
from latpred.exporting.grids import TableLimits, sizes

SMALL = TableLimits(max_batch_tokens=64, max_context=256, max_bs=16)
SMALL_FLAGS = ("--max-batch-tokens", 64, "--max-context", 256, "--max-bs", 16)
SPEC = {"id": "../my card", "sms": 100, "mem_bw_gbs": 2000, "l2_mb": 48, "fp32_tflops": 50}
SPEC |= {"bf16_tflops": 400, "fp16_tflops": 400}


def ms(op, **shape):
    return latpred.predict(op, gpu="H100", dtype="bf16", **shape).gpu_time_ms


def near(value):
    return pytest.approx(value, rel=1e-4)


def table(out, name):
    [path] = out.glob(f"**/{name}")
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


def row(rows, **keys):
    [found] = rows[(rows[list(keys)] == pd.Series(keys)).all(axis=1)].to_dict("records")
    return found


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Llama-8B on an H100, for each simulator."""
    root = tmp_path_factory.mktemp("exports")
    predictor = latpred.load(use_measurements=False)
    for name in SIMULATORS:
        export(name, "llama8b", "H100", root / name, tp=[2, 1], limits=SMALL, predictor=predictor)
    return root


def test_vidur_gets_whole_model_keys_and_one_ranks_times_in_ms(exports):
    out = exports / "vidur"
    keys = {"n_head": 32, "n_kv_head": 8, "n_embd": 4096, "n_expanded_embd": 14336}
    keys |= {"vocab_size": 128256, "use_gated_mlp": True, "num_tensor_parallel_workers": 2}
    block = row(table(out, "mlp.csv"), num_tokens=24, **keys)
    assert block["time_stats.attn_pre_proj.median"] == near(ms("gemm", M=24, N=3072, K=4096))
    assert block["time_stats.mlp_down_proj.median"] == near(ms("gemm", M=24, N=4096, K=7168))

    attention = table(out, "attention.csv").query("num_tensor_parallel_workers == 2")
    heads = {"n_heads": 16, "kv_heads": 4, "head_dim": 128}
    decode = row(attention, batch_size=4, prefill_chunk_size=0, kv_cache_size=128, n_q_head=32)
    chunk = row(attention, batch_size=1, prefill_chunk_size=32, kv_cache_size=64, block_size=16)
    assert decode["time_stats.attn_decode.median"] == near(
        ms("attention", bs=4, seq=1, kv_len=129, **heads)
    )
    assert chunk["time_stats.attn_prefill.median"] == near(
        ms("attention", bs=1, seq=32, kv_len=96, **heads)
    )

    message = row(table(out, "all_reduce.csv"), size=8 * 4096 * 2, num_workers=2)
    assert message["time_stats.all_reduce.median"] == near(ms("all_reduce", numel=8 * 4096, gpus=2))
    sends = table(out, "send_recv.csv").groupby("devices_per_node")["time_stats.send_recv.median"]
    assert sends.max()[1] > sends.max()[2]


def test_vidurs_sum_over_a_block_is_our_own_step_without_its_ends(exports):
    block = row(table(exports / "vidur", "mlp.csv"), num_tokens=64, num_tensor_parallel_workers=1)
    ops = latpred.predict_model("llama8b", gpu="H100", phase="prefill", bs=1, seq=64).ops
    inside = ops[~ops["name"].isin(["embedding", "attention", "final_norm", "lm_head"])]
    summed_ms = sum(value for name, value in block.items() if name.startswith("time_stats"))
    assert 32 * summed_ms == near(inside["gpu_time_ms"].sum())


def test_vidur_finds_llama_2_under_its_own_vocabulary_and_in_sarathis_kernels(tmp_path):
    export("vidur", "llama2-7b", "H100", tmp_path / "out", limits=SMALL, backend="sarathi")
    block = row(table(tmp_path, "mlp.csv"), vocab_size=32768, num_tokens=64)
    norm_ms = ms("rms_norm", rows=64, hidden=4096, backend="sarathi")
    assert block["time_stats.input_layernorm.median"] == near(norm_ms)
    assert block["time_stats.add.median"] == near(ms("add", numel=64 * 4096, backend="torch"))


def test_llmservingsims_walk_of_the_tables_is_our_own_step_in_microseconds(exports):
    out = exports / "llmservingsim/profiler/perf/h100-sxm_predicted/meta-llama/Llama-3.1-8B/bf16"
    assert "predicted" in (out / "meta.yaml").read_text()
    dense = table(out, "tp2/dense.csv").query("tokens == 8").set_index("layer")["time_us"]
    block = "layernorm qkv_proj rotary_emb o_proj layernorm gate_up_proj act_fn down_proj"
    step = {"prefill_chunk": 0, "kv_prefill": 0, "n_decode": 8, "kv_decode": 128}
    attention_us = row(table(out, "tp2/attention.csv"), **step)["time_us"]
    head_us = row(table(out, "tp2/per_sequence.csv"), layer="lm_head", sequences=8)["time_us"]
    step_us = 32 * (dense[block.split()].sum() + attention_us)
    step_us += dense["embedding"] + dense["final_layernorm"] + head_us
    ops = latpred.predict_model("llama8b", gpu="H100", bs=8, seq=129, tp=2).ops
    assert step_us / 1e3 == near(ops.loc[~ops["op"].str.startswith("all_"), "gpu_time_ms"].sum())


def test_llmservingsim_has_every_corner_of_mixed_batches_and_a_cluster(exports):
    out = exports / "llmservingsim"
    times = table(out, "tp1/attention.csv").set_index(
        ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode"]
    )["time_us"]
    assert times.index.is_unique and (times > 0).all()
    assert times[32, 64, 4, 128] == near(times[32, 64, 0, 0] + times[0, 0, 4, 128])
    chunks, _, batches, _ = times.index.levels
    assert len(times.droplevel([1, 3]).index.unique()) == len(chunks) * len(batches) - 1
    cluster = json.loads((out / "configs/cluster/h100-sxm_predicted_tp2.json").read_text())
    assert cluster["link_bw"] == pytest.approx(419.1, abs=0.1)  # 450 GB/s, in GiB/s
    assert cluster["nodes"][0]["instances"][0]["npu_mem"]["mem_size"] == pytest.approx(
        79.2, abs=0.1
    )


def test_llmservingsims_experts_are_whole_and_in_tp1(tmp_path):
    export("llmservingsim", "qwen3-30b", "H100", tmp_path / "out", tp=[2], limits=SMALL)
    moe = table(tmp_path, "Qwen/Qwen3-30B-A3B-Instruct-2507/bf16/tp1/moe.csv")
    experts_ms = ms("moe", tokens=16, hidden=2048, inter=768, experts=32, top_k=8, skew=0)
    expected_ms = experts_ms + ms("gemm", M=16, N=128, K=2048)
    assert row(moe, tokens=16, activated_experts=32)["time_us"] == near(expected_ms * 1e3)
    assert (moe["activated_experts"] <= 8 * moe["tokens"]).all()
    layers = set(table(tmp_path, "tp2/dense.csv")["layer"])
    assert "qk_norm" in layers and "down_proj" not in layers


def test_aiconfigurator_gets_one_ranks_shapes_and_the_gpus_figures(exports):
    out = exports / "aiconfigurator"
    gemm = row(table(out, "gemm/vllm/0.24.0/gemm_perf.parquet"), m=8, n=4096, k=7168)
    assert (gemm["gemm_dtype"], gemm["latency"]) == ("bfloat16", ms("gemm", M=8, N=4096, K=7168))
    decodes = table(out, "generation_attention_perf.parquet")
    decode = row(decodes, batch_size=4, step=127, num_heads=16, kv_cache_dtype="bfloat16")
    heads = {"n_heads": 16, "kv_heads": 4, "head_dim": 128}
    assert decode["latency"] == near(ms("attention", bs=4, seq=1, kv_len=128, **heads))
    system = (out / "h100-sxm_predicted.yaml").read_text()
    for line in ("sm_version: 90", "intra_node_bw: 450000000000"):
        assert f"  {line}\n" in system
    assert int(re.search(r"mem_capacity: (\d+)", system)[1]) == pytest.approx(85.0e9, rel=1e-3)


def test_an_export_says_first_which_sizes_do_not_fit(tmp_path):
    result = export("vidur", "llama70b", "H100", tmp_path / "out", tp=[1, 4], limits=SMALL)
    assert result.notes[0].startswith("It does not fit: with tp=1 and")


def test_aiconfigurator_gets_widened_weights_under_its_own_label(tmp_path):
    export("aiconfigurator", "Qwen/Qwen3-32B-FP8", "A100-80GB", tmp_path / "out", limits=SMALL)
    rows = pd.read_parquet(next(tmp_path.rglob("gemm_perf.parquet")))
    times_ms = rows.query("m == 1 and n == 51200 and k == 5120").set_index("gemm_dtype")["latency"]
    assert times_ms["int8_wo"] / times_ms["bfloat16"] == pytest.approx(0.5, abs=0.08)


def test_aiconfigurator_gets_every_split_of_the_experts(tmp_path):
    export("aiconfigurator", "qwen3-30b", "H100", tmp_path / "out", tp=[4], limits=SMALL)
    moe = table(tmp_path, "moe_perf.parquet")
    assert set(zip(moe["moe_tp_size"], moe["moe_ep_size"], strict=True)) == {(4, 1), (2, 2), (1, 4)}
    found = row(moe, num_tokens=16, moe_ep_size=2, distribution="power_law_1.2")
    shape = {"hidden": 2048, "inter": 768, "experts": 128, "top_k": 8, "tp": 2, "ep": 2}
    assert found["latency"] == near(ms("moe", tokens=16, **shape))


def test_aiconfigurator_gets_mxfp4_w4a4_under_a_label_that_it_knows(tmp_path):
    options = {"dtype": "mxfp4_w4a4", "limits": SMALL}
    export("aiconfigurator", "qwen3-30b", "B200", tmp_path / "out", **options)
    assert set(table(tmp_path, "gemm_perf.parquet")["gemm_dtype"]) == {"bfloat16", "nvfp4"}
    assert set(table(tmp_path, "moe_perf.parquet")["moe_dtype"]) == {"nvfp4"}


def test_aiconfigurator_gets_vllms_latent_attention_as_one_timing(tmp_path):
    export("aiconfigurator", "deepseek-v3", "H100", tmp_path / "out", tp=[8], limits=SMALL)
    decodes = table(tmp_path, "mla_generation_module_perf.parquet")
    found = row(decodes, batch_size=4, step=127, num_heads=16, kv_cache_dtype="bfloat16")
    step = latpred.predict_model("deepseek-v3", gpu="H100", bs=4, seq=128, tp=8, kv_dtype="bf16")
    block_ms = step.ops.set_index("name").loc["qkv_a_proj":"o_proj", "gpu_time_ms"].sum()
    assert (found["gemm_type"], 61 * found["latency"]) == ("fp8_block", near(block_ms))


@pytest.mark.skipif(not shutil.which("aiconfigurator"), reason="needs aiconfigurator on the PATH")
def test_aiconfigurator_runs_on_the_export_of_a_spec(tmp_path):
    gpu, out = latpred.GpuSpec(**SPEC, mem_gb=48), tmp_path / "out"
    limits = TableLimits(max_batch_tokens=512, max_context=1024, max_bs=16)
    export("aiconfigurator", "llama8b", gpu, out, tp=[2], limits=limits, hardware_name="mygpu")
    # Its time per token includes the other requests' prompts, so those are short.
    command = "aiconfigurator cli estimate --model-path meta-llama/Meta-Llama-3.1-8B --system mygpu"
    command += " --backend vllm --backend-version 0.24.0 --isl 64 --osl 512 --batch-size 4"
    ran = subprocess.run(
        [*command.split(), "--tp-size", "2", "--systems-paths", out],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert ran.returncode == 0, ran.stderr
    tpot_ms = float(re.search(r"TPOT:\s+([\d.]+)", ran.stdout + ran.stderr)[1])
    step = latpred.predict_model("llama8b", gpu=gpu, bs=4, seq=320, tp=2)
    assert tpot_ms == pytest.approx(step.gpu_time_ms, rel=0.2)


def test_no_table_is_read_back_even_moved_renamed_and_cut(exports, tmp_path):
    paths = {
        (path.relative_to(exports).parts[0], path.name): path
        for path in exports.rglob("*")
        if path.suffix in (".csv", ".parquet")
    }
    assert len(paths) == 12
    for path in paths.values():
        moved = tmp_path / "measured"
        if path.suffix == ".csv":
            moved.write_bytes(gzip.compress(b"\n".join(path.read_bytes().splitlines()[:3])))
        else:
            shutil.copy(path, moved)
        with pytest.raises(DataError, match="predictions, and cannot pass as measurements"):
            latpred.read(moved, gpu="H100")


def test_the_commands_store_nothing_of_an_export(exports, cli, tmp_path, home):
    path = shutil.copy(exports / "vidur/mlp.csv", tmp_path)
    for command in (
        ("import", path, "--gpu", "H100"),
        ("train", "--data", path, "--out", tmp_path / "model"),
    ):
        code, out, err = cli(*command)
        assert code and "`latpred export` wrote it" in out + err
    assert not list(home.rglob("*.parquet")) and not (tmp_path / "model").exists()


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_a_spec_file_works_and_is_called_unseen(simulator, cli, tmp_path):
    spec, out = tmp_path / "card.json", tmp_path / "empty"
    spec.write_text(json.dumps(SPEC))
    out.mkdir()
    code, said, _ = cli("export", simulator, "llama8b", "--gpu", spec, "-o", out, *SMALL_FLAGS)
    assert code == 0 and "predicted rows" in said
    assert ("has no mem_gb" in said) == (simulator != "vidur")
    record = json.loads((out / "latpred.json").read_text())
    assert {each["unseen_share"] for each in record["kernels"]} == {1}
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == {*record["files"], "latpred.json"}
    assert {path.name for path in tmp_path.iterdir()} <= {"card.json", "empty", "home"}


@pytest.mark.parametrize(
    ("simulator", "model", "options", "cause"),
    [
        ("vidor", "llama8b", {}, "Did you mean vidur"),
        ("vidur", "mixtral", {}, "no experts"),
        ("vidur", "llama8b", {"tp": [3]}, "tp=3"),
        ("vidur", "llama8b", {"tp": [0, 1]}, "tp"),
        ("vidur", "llama8b", {"backend": "vlm"}, "vllm"),
        ("vidur", "llama8b", {"hardware_name": "x"}, "name no hardware"),
        ("vidur", "llama8b", {"limits": TableLimits(max_bs=10**6)}, "--max-bs"),
        ("llmservingsim", "deepseek-v3", {}, "latent"),
        ("llmservingsim", "llama8b", {"model_name": "../up"}, "cannot name a folder"),
        ("aiconfigurator", "deepseek-v3.2", {}, "sparse attention"),
        ("aiconfigurator", "llama8b", {"hardware_name": "a/b"}, "cannot name a folder"),
    ],
)
def test_what_cannot_be_exported_is_named_and_writes_nothing(
    simulator, model, options, cause, tmp_path
):
    with pytest.raises(QueryError, match=cause):
        export(simulator, model, "H100", tmp_path / "new/out", **{"limits": SMALL} | options)
    assert not (tmp_path / "new").exists()


def test_a_users_files_are_never_replaced(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "mlp.csv").write_text("mine")
    for taken in (out, out / "mlp.csv"):
        with pytest.raises(DataError, match="--out"):
            export("vidur", "llama8b", "H100", taken)
    # As when the file arrives while the tables are being predicted.
    with pytest.raises(DataError, match="Cannot write"):
        folder.write(out, {"mlp.csv": pd.DataFrame({"a": [1]})}, {})
    assert (out / "mlp.csv").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [out]


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(pd.DataFrame, "to_parquet", interrupt)
    rows = pd.DataFrame({"a": [1]})
    with pytest.raises(KeyboardInterrupt):
        folder.write(tmp_path / "out", {"first.csv": rows, "second.parquet": rows}, {})
    assert not list(tmp_path.iterdir())


@given(st.integers(16, 2**22), st.sampled_from([1, 2, 8, 32]), st.sampled_from([1, 8, 64]))
def test_a_grid_reaches_its_limit_with_no_wide_gap(most, per_doubling, step):
    points = sizes(most, per_doubling, step)
    assert points[-1] == most and all(point % step == 0 for point in points[:-1])
    assert all(0 < b - a <= max(step, a / per_doubling) for a, b in pairwise(points))
