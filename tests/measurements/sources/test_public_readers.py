"""The five public sources' readers on made-up tables, and gathering their rows for training."""

import io
import json
import tarfile
import zipfile
from collections import Counter

import pandas as pd
import pytest

from latpred.errors import DataError
from latpred.measurements import schema
from latpred.measurements.audit import physics
from latpred.measurements.sources import (
    aiconfigurator,
    aiter,
    corpus,
    downloads,
    hipkittens,
    llmservingsim,
    neusight,
    pipeweave,
    vidur,
)
from latpred.measurements.sources.base import Rows


def cells(rows, *names):
    return list(rows[list(names)].itertuples(index=False, name=None))


def conditions(rows, *names):
    [shared_by_all] = set(cells(rows, *names))
    return shared_by_all


def aic(base, *changes):
    common = {"framework": "SGLang", "version": "0.6.0", "device": "NVIDIA H100 80GB HBM3"}
    common |= {"kernel_source": "default", "latency": 0.5}
    return pd.DataFrame([common | base | change for change in changes or [{}]])


GEMM = {"op_name": "gemm", "gemm_dtype": "bfloat16", "m": 3, "n": 4096, "k": 2048}
PREFILL = {"op_name": "context_attention", "batch_size": 2, "isl": 96, "step": 0, "num_heads": 12}
PREFILL |= {"num_key_value_heads": 3, "head_dim": 64, "window_size": 0, "attn_dtype": "bfloat16"}
PREFILL |= {"kv_cache_dtype": "fp8"}
DECODE = PREFILL | {"op_name": "generation_attention", "isl": 1, "step": 511}
MOE = {"op_name": "moe", "moe_dtype": "fp8", "num_tokens": 5, "hidden_size": 512, "topk": 2}
MOE |= {"inter_size": 256, "num_experts": 16, "moe_tp_size": 2, "moe_ep_size": 4}
MOE |= {"distribution": "power_law_1.01"}
NCCL = {"op_name": "all_reduce", "nccl_dtype": "half", "num_gpus": 4, "message_size": 1024}


def test_aiconfigurator_gemms_keep_how_many_weights_took_turns():
    table = aic(
        GEMM,
        {},
        {"framework": "VLLM", "gemm_dtype": "fp8_block"},
        {"framework": "TRTLLM"},  # 16 MiB of weights fill 50 MiB of L2 in four copies
        {"framework": "TRTLLM", "n": 64},
        {"gemm_dtype": "int8_wo"},  # which SGLang multiplies in int8
        {"framework": "TRTLLM", "gemm_dtype": "int8_wo"},
    )
    rows, skipped = aiconfigurator.read(table)
    assert cells(rows, "backend", "dtype", "N", "weight_copies") == [
        ("sglang", "bf16", 4096, 6),
        ("vllm", "fp8_block", 4096, 1),
        ("trtllm", "bf16", 4096, 4),
        ("trtllm", "bf16", 64, 5),
        ("sglang", "int8", 4096, 6),
    ]
    same = conditions(rows, "gpu", "M", "K", "bias", "gpu_time_ms", "timer", "cache", "origin")
    assert same == ("H100-SXM", 3, 2048, 0, 0.5, "graph", "rotating", "aiconfigurator")
    assert skipped == {"dtype int8_wo": 1}


def test_aiconfigurator_attention():
    encoder = {"op_name": "encoder_attention"}
    fallback = {"kernel_source": "triton", "window_size": 32}
    rows, skipped = aiconfigurator.read(
        aic(PREFILL, {}, DECODE, encoder, fallback, {"window_size": 8192})
    )
    assert cells(rows, "seq", "kv_len", "causal", "window", "backend") == [
        (96, 96, 1, 0, "sglang"),
        (1, 512, 1, 0, "sglang"),
        (96, 96, 0, 0, "sglang"),
        (96, 96, 1, 32, "triton"),
    ]
    same = conditions(rows, "bs", "n_heads", "kv_heads", "head_dim", "dtype", "kv_dtype", "cache")
    assert same == (2, 12, 3, 64, "bf16", "fp8", "warm")
    assert skipped.total() == 1


def test_aiconfigurator_moe():
    others = [{"distribution": "zipf"}, {"moe_dtype": "w4afp8"}, {"moe_ep_size": 3}]
    rows, skipped = aiconfigurator.read(aic(MOE, {}, {"distribution": "balanced"}, *others))
    assert list(rows["skew"]) == [1.01, 0]
    same = conditions(rows, "tokens", "hidden", "inter", "experts", "top_k", "tp", "ep")
    assert same == (5, 512, 256, 16, 2, 2, 4)
    assert list(skipped.values()) == [1, 1, 1]


def test_aiconfigurator_moe_knows_ungated_layers_and_keeps_the_faster_kernel():
    ungated = {"hidden_size": 2688, "inter_size": 1856, "num_experts": 128, "topk": 6}
    quick = {"kernel_source": "moe_torch_flow_min_latency", "latency": 0.1}
    rows, skipped = aiconfigurator.read(aic(MOE, {}, quick, ungated))
    assert cells(rows, "hidden", "gated", "gpu_time_ms") == [(512, 1, 0.1), (2688, 0, 0.5)]
    assert skipped.total() == 1


def test_aiconfigurator_mla_tells_the_two_kinds_of_prefill_apart():
    prefill = {"op_name": "mla_context", "batch_size": 2, "isl": 96, "step": 0, "num_heads": 16}
    prefill |= {"mla_dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    latent = {"kernel_source": "flash_attention"}
    decode = latent | {"op_name": "mla_generation", "isl": 1, "step": 511}
    rows, _ = aiconfigurator.read(aic(prefill, {}, latent, decode))
    assert cells(rows, "seq", "kv_len", "v_dim") == [(96, 96, 128), (96, 96, 512), (1, 512, 128)]


def test_aiconfigurator_gated_delta_net():
    scan = {"op_name": "gdn", "phase": "context", "batch_size": 2, "seq_len": 96}
    scan |= {"num_k_heads": 4, "num_v_heads": 8, "head_k_dim": 64, "head_v_dim": 128}
    conv = {"kernel_source": "causal_conv1d_update", "phase": "generation"}
    rows, skipped = aiconfigurator.read(aic(scan, {}, conv, conv | {"framework": "TRTLLM"}))
    assert cells(rows, "seq", "stage") == [(96, "scan"), (1, "conv")]
    assert conditions(rows, "n_heads", "kv_heads", "head_dim", "v_dim") == (8, 4, 64, 128)
    assert skipped == {"a convolution of the key channels alone": 1}


def test_aiconfigurator_all_reduce_counts_elements_and_leaves_out_eager_rows():
    others = [{"kernel_source": "vLLM_custom_eager"}, {"op_name": "broadcast"}, {"latency": 0}]
    rows, skipped = aiconfigurator.read(aic(NCCL, {"kernel_source": "NCCL"}, *others))
    assert cells(rows, "numel", "gpus", "dtype", "backend") == [(1024, 4, "fp16", "nccl")]
    assert list(skipped.values()) == [1, 1, 1]


@pytest.mark.parametrize(
    ("bad", "innocent", "words"),
    [
        (
            GEMM | {"framework": "VLLM", "version": "0.24.0", "gemm_dtype": "fp8_block"},
            {"version": "0.25.0"},
            "eagerly",
        ),
        (GEMM | {"framework": "VLLM", "latency": 1.5}, {"latency": 0.9}, "uninitialised"),
        (
            DECODE | {"framework": "TRTLLM", "version": "1.0.0", "device": "A100-SXM4-80GB"},
            {"op_name": "context_attention"},
            "DRAM bandwidth",
        ),
        (
            GEMM | {"version": "0.5.14", "device": "NVIDIA GB200", "gemm_dtype": "fp8_block"},
            {"device": "NVIDIA B200"},
            "spikes",
        ),
    ],
)
def test_aiconfigurators_bad_tables_are_quarantined(bad, innocent, words):
    rows, _ = aiconfigurator.read(aic(bad, {}, innocent))
    assert list(rows["status"]) == ["quarantined", "ok"]
    assert words in rows["reason"][0]


def test_the_wheel_gives_each_frameworks_newest_full_table(tmp_path):
    tables = {
        "h100_sxm/gemm/sglang/0.9.0": (4, 1.0),
        "h100_sxm/gemm/sglang/0.10.0": (4, 2.0),
        "h100_sxm/gemm/sglang/0.11.0": (1, 3.0),
        "l40s/gemm/sglang/0.9.0": (1, 4.0),
        "b60/gemm/vllm/0.9.0": (1, 5.0),
    }
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        for folder, (count, time_ms) in tables.items():
            content = io.BytesIO()
            aic(GEMM, *[{"latency": time_ms}] * count).to_parquet(content)
            wheel.writestr(f"core/systems/data/{folder}/gemm_perf.parquet", content.getvalue())
    gathered = corpus.gather(aiconfigurator.read_wheel(tmp_path / "a.whl"))
    read = Counter(cells(gathered.rows["gemm"], "gpu", "gpu_time_ms"))
    assert read == {("H100-SXM", 2.0): 4, ("L40S", 4.0): 1}
    assert gathered.skipped.total() == 5


VIDUR_KERNELS = ["attn_pre_proj", "attn_post_proj", "mlp_up_proj", "mlp_down_proj", "mlp_act"]
VIDUR_KERNELS += ["input_layernorm", "add", "emb", "post_attention_layernorm"]


def vidur_table(kernels=VIDUR_KERNELS, gated=True):
    row = {"n_head": 16, "n_kv_head": 4, "n_embd": 1024, "n_expanded_embd": 3000}
    row |= {"use_gated_mlp": gated, "num_tokens": 7, "num_tensor_parallel_workers": 2}
    for time_ms, name in enumerate(kernels, 1):
        row |= {f"time_stats.{name}.median": time_ms, f"time_stats.{name}.mean": 99}
    return pd.DataFrame([row])


def test_vidurs_shapes():
    rows, skipped = vidur.read(vidur_table(), "A40", "org/Net")
    # Heads are 64 wide, and each of two ranks has 8 for queries, 2 for keys and 2 for values.
    assert cells(rows[:4], "M", "N", "K", "gpu_time_ms") == [
        (7, 12 * 64, 1024, 1),
        (7, 1024, 512, 2),
        (7, 3000, 1024, 3),
        (7, 1024, 1500, 4),
    ]
    assert cells(rows[4:], "op", "backend", "gpu_time_ms") == [
        ("silu_mul", "sarathi", 5),
        ("rms_norm", "sarathi", 6),
        ("add", "torch", 7),
        ("rms_norm", "sarathi", 9),
    ]
    assert list(rows["numel"].dropna()) == [7 * 1500, 7 * 1024]
    assert cells(rows[5:6], "rows", "hidden", "residual") == [(7, 1024, 0)]
    same = conditions(rows, "gpu", "dtype", "model", "timer", "cache")
    assert same == ("A40", "fp16", "org/Net", "profiler", "cold")
    assert skipped == {"op emb": 1}


def test_vidurs_ungated_parallel_block():
    rows, skipped = vidur.read(vidur_table(VIDUR_KERNELS[:-1], gated=False), "A40")
    assert rows["N"][2] == 1500
    assert cells(rows[4:], "op", "backend") == [("gelu", "torch"), ("layer_norm", "torch")]
    assert skipped == {"op add": 1, "op emb": 1}


CONFIG = {"hidden_size": 640, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128}
CONFIG |= {"intermediate_size": 2000, "vocab_size": 1000}
LAYERS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", "act_fn", "final_layernorm"]
DENSE = pd.DataFrame({"layer": [*LAYERS, "layernorm"], "tokens": 3, "time_us": range(10, 80, 10)})


def served(table, config=CONFIG):
    return llmservingsim.read(table, config, gpu="RTX4090", dtype="bf16", tp=2)


def test_llmservingsims_layers():
    rows, skipped = served(DENSE)
    rows = rows.set_index(rows["kernel"].astype(str)).loc[LAYERS]
    # Each of two ranks has 4 query heads, and its own copy of the one KV head.
    weights = [(6 * 128, 640), (640, 4 * 128), (2000, 640), (640, 1000)]
    assert cells(rows[:4], "M", "N", "K") == [(3, n, k) for n, k in weights]
    assert cells(rows[4:5], "op", "numel") == [("silu_mul", 3000)]
    assert cells(rows[5:], "op", "rows", "hidden", "residual") == [("rms_norm", 3, 640, 1)]
    assert list(rows["gpu_time_ms"]) == [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    assert conditions(rows, "backend", "timer", "cache") == ("vllm", "profiler", "cold")
    assert skipped == {"op layernorm": 1}
    head, _ = served(pd.DataFrame([{"layer": "lm_head", "sequences": 5, "time_us": 9}]))
    assert cells(head, "M", "N", "K") == [(5, 1024 / 2, 640)]


def test_llmservingsims_attention():
    names = ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode", "time_us"]
    table = pd.DataFrame([[8, 9, 2, 9, 1], [16, 100, 0, 0, 20], [0, 0, 6, 255, 30]], columns=names)
    rows, skipped = served(table)
    expected = [(1, 16, 116, 0.02), (6, 1, 256, 0.03)]
    assert cells(rows, "bs", "seq", "kv_len", "gpu_time_ms") == expected
    assert conditions(rows, "n_heads", "kv_heads", "head_dim") == (4, 1, 128)
    assert skipped == {"prefill and decode in one call": 1}


PRODUCTS = pd.DataFrame({"OPName": ["linear", "bmm"], "B": 2, "M": 5, "N": 70, "K": 300})
PRODUCTS = PRODUCTS.assign(Latency=0.4, Device="Tesla T4")
FP8 = pd.DataFrame([{"M": 5, "N": 256, "K": 128, "hardware": "NVIDIA H20", "avg_duration": 12.5}])


def test_neusights_n_is_our_k():
    rows, _ = neusight.read(PRODUCTS)
    assert cells(rows[:1], "op", "M", "N", "K", "bias") == [("gemm", 10, 300, 70, 1)]
    assert cells(rows[1:], "op", "bs", "M", "N", "K") == [("bmm", 2, 5, 300, 70)]
    assert conditions(rows, "gpu", "dtype", "timer", "gpu_time_ms") == ("T4", "fp32", "events", 0.4)


def test_neusights_vector_ops():
    table = pd.DataFrame({"OPName": ["ln", "add", "addu"], "B": 6, "H": 50, "Latency": 0.1})
    rows, skipped = neusight.read(table, "L4")
    assert cells(rows[:1], "op", "rows", "hidden") == [("layer_norm", 6, 50)]
    assert cells(rows[1:], "op", "numel") == [("add", 300)]
    assert skipped == {"op addu": 1}


def test_pipeweaves_times_are_in_microseconds():
    rows, _ = pipeweave.read(FP8)
    expected = [("H20", "fp8_block", 5, 256, 128, 0.0125)]
    assert cells(rows, "gpu", "dtype", "M", "N", "K", "gpu_time_ms") == expected


TUNED = pd.DataFrame(
    {"gfx": ["gfx942", "gfx950", "gfx942"], "cu_num": [304, 256, 80], "us": [12.5, 8.0, 30.0]}
).assign(M=5, N=256, K=128)


def test_aiters_card_follows_from_its_compute_units():
    rows, skipped = aiter.read(TUNED)
    assert cells(rows, "gpu", "dtype", "quantize_input", "gpu_time_ms") == [
        ("MI300X", "fp8_block", False, 0.0125),
        ("MI355X", "fp8_block", False, 0.008),
    ]
    assert skipped == {"a GPU that is not listed": 1}


@pytest.mark.parametrize(
    ("read", "table"),
    [
        (aiconfigurator.read, aic(GEMM)),
        (aiconfigurator.read, aic(DECODE)),
        (aiconfigurator.read, aic(MOE)),
        (aiconfigurator.read, aic(NCCL)),
        (lambda table: vidur.read(table, "A40"), vidur_table(["mlp_up_proj"])),
        (served, DENSE),
        (neusight.read, PRODUCTS),
        (pipeweave.read, FP8),
        (aiter.read, TUNED),
    ],
    ids=[
        "gemm",
        "decode",
        "moe",
        "nccl",
        "vidur",
        "llmservingsim",
        "neusight",
        "pipeweave",
        "aiter",
    ],
)
def test_a_table_that_lacks_a_needed_column_is_refused(read, table):
    optional = [
        "num_key_value_heads",
        "window_size",
        "kv_cache_dtype",
        "time_stats.mlp_up_proj.mean",
    ]
    for name in table.columns.difference(optional):
        with pytest.raises(DataError):
            read(table.drop(columns=name))


def test_an_incomplete_config_is_refused():
    with pytest.raises(DataError, match="hidden_size"):
        served(DENSE, {})


def test_gathering_groups_by_op_and_accounts_for_every_row():
    gemm = {"op": "gemm", "gpu": "A100", "M": 1, "N": 65536, "K": 8192, "gpu_time_ms": 0.8}
    changes = [{"gpu_time_ms": 0.1}, {"gpu": "cpu"}, {"status": "failed", "reason": "it hung"}]
    changes += [{"status": "quarantined"}, {"held_out": True}, {"op": "add", "numel": 8}]
    own = schema.check_measurements(pd.DataFrame([gemm | change for change in changes]))
    tables = [Rows(own, Counter({"op conv": 2})), Rows(schema.concat([]), Counter())]
    gathered = corpus.gather([*tables, pipeweave.read(FP8)], ["a note"])
    assert cells(gathered.rows["gemm"], "gpu", "held_out") == [
        ("A100-SXM4-40GB", True),
        ("H20", False),
    ]
    assert {op: len(rows) for op, rows in gathered.rows.items()} == {"gemm": 2, "add": 1}
    reasons = {"it hung": 1, "marked as unusable": 1, physics.FASTER_THAN_MEMORY: 1}
    assert gathered.set_aside == reasons
    assert gathered.skipped == {"op conv": 2, "timed on a cpu": 1}
    assert gathered.notes == ["a note"]


def test_public_files_take_their_gpu_and_model_from_their_paths(tmp_path, monkeypatch):
    files = {
        ("vidur", "LICENSE"): "MIT",
        ("vidur", "data/profiling/compute/a100/org/Net/mlp.csv"): vidur_table().to_csv(),
        ("llmservingsim", "configs/model/org/Tiny.json"): json.dumps(CONFIG),
        ("llmservingsim", "profiler/perf/RTXPRO6000/org/Tiny/fp16/tp2/dense.csv"): DENSE.to_csv(),
        ("pipeweave", "dataset/half_fetched.csv"): FP8.to_csv(),
    }
    fetched = downloads.Fetched([], {"pipeweave": "pipeweave lacks a file."})
    for at, ((source, path), text) in enumerate(files.items()):
        (tmp_path / str(at)).write_text(text)
        fetched.files.append(downloads.SourceFile(source, "a/b", path, tmp_path / str(at)))
    monkeypatch.setattr(downloads, "fetch", lambda report, download: fetched)
    public = corpus.load_public()
    assert Counter(cells(public.rows["gemm"], "origin", "gpu", "model", "dtype")) == {
        ("vidur", "A100-PCIE-80GB", "org/Net", "fp16"): 4,
        ("llmservingsim", "RTX-PRO-6000-Server", "org/Tiny", "fp16"): 4,
    }
    assert public.notes == ["pipeweave lacks a file."]


@pytest.mark.parametrize(
    ("source", "table", "users_own"),
    [
        (vidur, vidur_table(), lambda table: vidur.read(table, "A40")),
        (neusight, PRODUCTS, neusight.read),
    ],
)
def test_only_the_public_tables_are_of_torch_2023(source, table, users_own, tmp_path):
    table.to_csv(tmp_path / "mlp.csv")
    file = downloads.SourceFile(source.ORIGIN, "a/b", "a40/org/Net/mlp.csv", tmp_path / "mlp.csv")
    [public] = source.read_files([file], ())
    own = list(users_own(table).frame["backend"])
    assert "torch" in own and "torch2023" not in own
    assert list(public.frame["backend"]) == [{"torch": "torch2023"}.get(x, x) for x in own]


def test_the_smallest_real_table_of_each_repository_passes_the_audit(shared, tmp_path, monkeypatch):
    pinned = [file for file in downloads.manifest() if not file.is_wheel]
    largest_first = sorted(pinned, key=lambda file: -file.bytes)
    tables = {file.repo: file for file in largest_first if file.path.endswith(".csv")}
    wanted = [*(file for file in pinned if file.path.endswith(".json")), *tables.values()]
    locations = {file.location for file in wanted}
    for archive in (shared / "sources").glob("mirror*.tar.xz"):
        with tarfile.open(archive, "r|xz") as mirror:
            for member in mirror:
                if (name := member.name.removeprefix("./")) in locations:
                    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                    (tmp_path / name).write_bytes(mirror.extractfile(member).read())
    monkeypatch.setattr(downloads, "manifest", lambda: wanted)
    monkeypatch.setenv("LATPRED_MIRROR", str(tmp_path))
    public = corpus.load_public()
    origins = {origin for rows in public.rows.values() for origin in rows["origin"].unique()}
    assert origins == {"aiter", "vidur", "llmservingsim", "neusight", "pipeweave"} | {
        "iree",
        "hipkittens",
        "cudnn-frontend",
    }
    # The twelve small files of HipKittens are all read, with the ten rows of a known slow path.
    assert public.set_aside == {hipkittens._SLOW_PATH: 10} and not public.notes
