"""NVIDIA AIConfigurator's `*_perf` tables: means over CUDA-graph replays, with L2 never flushed."""

from __future__ import annotations

import io
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES, find_dtype
from latpred.errors import DataError
from latpred.measurements.sources.base import Rows, SourceFile, finish, leave_out, require

ORIGIN = "aiconfigurator"

_SYSTEMS = {
    "a100_sxm": "A100-SXM4-80GB",
    "l40s": "L40S",
    "h100_sxm": "H100-SXM",
    "h200_sxm": "H200-SXM",
    "b200_sxm": "B200",
    "b300_sxm": "B300",
    "gb200": "GB200",
    "gb300": "GB300",
    "rtx_pro_6000_server": "RTX-PRO-6000-Server",
}
_COLLECTIVES = {name: name for name in ("all_reduce", "all_gather", "reduce_scatter")}
_COLLECTIVES["alltoall"] = "all_to_all"
_TABLE_OPS = {
    "gemm": {"gemm"},
    **{f"{use}_attention": {"attention"} for use in ("context", "generation", "encoder")},
    **{f"{use}_mla": {"mla"} for use in ("context", "generation")},
    "gdn": {"linear_attention"},
    "moe": {"moe"},
    "nccl": set(_COLLECTIVES.values()),
    "custom_allreduce": {"all_reduce"},
}
_MEMBER = re.compile(
    r".*/systems/data/(?P<system>\w+)/\w+/(?P<framework>\w+)/(?P<version>[^/]+)/"
    rf"(?P<table>{'|'.join(_TABLE_OPS)})_perf.parquet"
)
_SUPERSEDED = "another version of the framework has the table"
_SGLANG_CHUNK = 8192  # the window_size under which SGLang's tables list chunked attention
# Only TRT-LLM marks these as ungated. They are (hidden, inter, experts, top_k).
_UNGATED = [(2688, 1856, 128, 6), (1024, 2688, 512, 22), (4096, 2688, 512, 22)]
_UNGATED += [(2048, 5120, 512, 22), (8192, 5120, 512, 22)]
_MOST_COPIES = {"trtllm": 5, "other": 6}  # sets of weights that a GEMM collector rotates through

Columns = dict[str, Any]
Converted = tuple[pd.DataFrame, Columns]


def _typed(table: pd.DataFrame, column: str, skipped: Counter[str]) -> pd.DataFrame:
    for name in table[column].unique():
        if find_dtype(name) is None:
            table = leave_out(table, table[column] == name, f"dtype {name}", skipped)
    return table


def _gemm(t: pd.DataFrame, skipped: Counter[str]) -> Converted:
    require(t, ["gemm_dtype", "m", "n", "k"], "AIConfigurator GEMM")
    # SGLang's int8_wo quantises the activations too, as TRT-LLM's SmoothQuant does.
    int8 = (t["gemm_dtype"] == "sq") | ((t["gemm_dtype"] == "int8_wo") & (t["backend"] == "sglang"))
    t = _typed(t.assign(gemm_dtype=t["gemm_dtype"].mask(int8, "int8")), "gemm_dtype", skipped)
    sizes = {name: DTYPES[str(find_dtype(name))].element_bytes for name in t["gemm_dtype"].unique()}
    l2_bytes = {name: resolve_gpu(name).l2_mb * 2**20 for name in t["device"].unique()}
    weight_bytes = t["n"] * t["k"] * t["gemm_dtype"].map(sizes).astype(float)
    to_fill_l2 = np.ceil(t["device"].map(l2_bytes).astype(float) / weight_bytes)
    single = (t["backend"] == "vllm") & t["gemm_dtype"].isin(["fp8_block", "nvfp4"])
    copies = np.select(
        [single, t["backend"] == "trtllm"],
        [1, np.minimum(to_fill_l2, _MOST_COPIES["trtllm"])],
        _MOST_COPIES["other"],
    )
    shape = {"M": t["m"], "N": t["n"], "K": t["k"], "dtype": t["gemm_dtype"]}
    return t, {"op": "gemm", **shape, "cache": "rotating", "weight_copies": copies}


def _attention(t: pd.DataFrame, skipped: Counter[str]) -> Converted:
    require(t, ["batch_size", "isl", "num_heads", "head_dim", "attn_dtype"], "attention")
    if "window_size" in t:
        chunked = (t["backend"] == "sglang") & (t["window_size"] == _SGLANG_CHUNK)
        t = leave_out(t, chunked, "chunked attention, which is not a sliding window", skipped)
    uneven = (t["backend"] == "sglang") & (t["head_dim"] == 192)
    t = leave_out(t, uneven, "attention whose values are narrower than its keys", skipped)
    decode = t["op_name"] == "generation_attention"
    # Without its step, a decode row would pass for one with a single key.
    require(t, ["step"] if decode.any() else [], "decode attention")
    return t, {
        "op": "attention",
        "dtype": t["attn_dtype"],
        "bs": t["batch_size"],
        "seq": t["isl"].mask(decode, 1),
        "kv_len": t["isl"] + t.get("step", 0),
        "n_heads": t["num_heads"],
        "kv_heads": t.get("num_key_value_heads"),
        "head_dim": t["head_dim"],
        "causal": t["op_name"] != "encoder_attention",
        "window": t.get("window_size"),
        "kv_dtype": t.get("kv_cache_dtype"),
        "cache": "warm",
        # The frameworks' fallback for heads that their fast kernels lack is several times slower.
        "backend": t["backend"].mask(t["kernel_source"].str.contains("triton"), "triton"),
    }


def _mla(t: pd.DataFrame, skipped: Counter[str]) -> Converted:
    require(t, ["batch_size", "isl", "step", "num_heads", "mla_dtype", "kv_cache_dtype"], "MLA")
    decode = t["op_name"] == "mla_generation"
    # Two of SGLang's paths run prefill on the latent as it is, with 3.4 times the FLOPs.
    latent = ~decode & t["kernel_source"].isin(["flash_attention", "triton"])
    return t, {
        "op": "mla",
        "dtype": t["mla_dtype"],
        "bs": t["batch_size"],
        "seq": t["isl"].mask(decode, 1),
        "kv_len": t["isl"] + t["step"],
        "n_heads": t["num_heads"],
        **dict.fromkeys(["nope_dim", "v_dim"], np.where(latent, 512, 128)),
        "kv_dtype": t["kv_cache_dtype"],
        "cache": "warm",
        "backend": t["backend"].mask(t["kernel_source"] == "triton", "triton"),
    }


def _gated_delta_net(t: pd.DataFrame, skipped: Counter[str]) -> Converted:
    names = {"bs": "batch_size", "n_heads": "num_v_heads", "kv_heads": "num_k_heads"}
    names |= {"head_dim": "head_k_dim", "v_dim": "head_v_dim"}
    require(t, [*names.values(), "seq_len", "phase"], "gated delta net")
    conv = t["kernel_source"].str.contains("conv1d")
    on_a100 = t["device"].map(lambda name: resolve_gpu(name).family == "8.0").astype(bool)
    narrow = conv & ((t["backend"] == "trtllm") | on_a100)
    t = leave_out(t, narrow, "a convolution of the key channels alone", skipped)
    lone = (t["phase"] == "context") & (t["seq_len"] == 1)
    t = leave_out(t, lone, "a prompt of one token, which would pass for decode", skipped)
    return t, {
        "op": "linear_attention",
        "dtype": "bf16",
        "seq": t["seq_len"].where(t["phase"] == "context", 1),
        "stage": np.where(conv[t.index], "conv", "scan"),
        "cache": "warm",
        **{ours: t[theirs] for ours, theirs in names.items()},
    }


def _moe(t: pd.DataFrame, skipped: Counter[str]) -> Converted:
    names = {"tokens": "num_tokens", "hidden": "hidden_size", "inter": "inter_size"}
    names |= {"experts": "num_experts", "top_k": "topk", "tp": "moe_tp_size", "ep": "moe_ep_size"}
    require(t, [*names.values(), "moe_dtype", "distribution"], "AIConfigurator MoE")
    t = _typed(t, "moe_dtype", skipped)
    if (quick := t["kernel_source"].str.contains("min_latency")).any():
        layers = t.assign(quick=quick).groupby([*names.values(), "moe_dtype", "distribution"])
        slower = layers["quick"].transform("any") & (
            t["latency"] > layers["latency"].transform("min")
        )
        t = leave_out(t, slower, "the slower of two kernels for one MoE layer", skipped)
    uneven = t["num_experts"] % t["moe_ep_size"] != 0
    t = leave_out(t, uneven, "experts that do not divide among the ranks", skipped)
    power = t["distribution"].str.extract(r"^power_law_([\d.]+)$", expand=False).astype(float)
    t = t.assign(skew=power.mask(t["distribution"] == "balanced", 0.0))
    t = leave_out(t, t["skew"].isna(), "an unknown routing distribution", skipped)
    shape = {ours: t[theirs] for ours, theirs in names.items()}
    layers = pd.MultiIndex.from_frame(t[["hidden_size", "inter_size", "num_experts", "topk"]])
    gated = ~(t["kernel_source"].str.contains("nongated") | layers.isin(_UNGATED))
    return t, {"op": "moe", "dtype": t["moe_dtype"], "skew": t["skew"], "gated": gated, **shape}


def _collective(t: pd.DataFrame, skipped: Counter[str]) -> Converted:
    dtype = "nccl_dtype" if "nccl_dtype" in t else "allreduce_dtype"
    require(t, [dtype, "num_gpus", "message_size"], "AIConfigurator collective")
    t = leave_out(t, t[dtype] == "int8", "a repeat of a collective's bytes in int8", skipped)
    t = _typed(t, dtype, skipped)
    eager = t["kernel_source"].str.endswith("_eager")
    t = leave_out(t, eager, "an eager all-reduce, whose time is mostly the host's", skipped)
    backend = t["backend"].mask(t["kernel_source"] == "NCCL", "nccl")
    shape = {"numel": t["message_size"], "gpus": t["num_gpus"]}
    return t, {"op": t["op_name"].map(_COLLECTIVES), "dtype": t[dtype], "backend": backend, **shape}


_CONVERTERS: dict[str, Callable[[pd.DataFrame, Counter[str]], Converted]] = {
    "gemm": _gemm,
    "context_attention": _attention,
    "generation_attention": _attention,
    "encoder_attention": _attention,
    "moe": _moe,
    "mla_context": _mla,
    "mla_generation": _mla,
    "gdn": _gated_delta_net,
    **dict.fromkeys(_COLLECTIVES, _collective),
}


def _known_faults(table: pd.DataFrame, rows: pd.DataFrame) -> pd.Categorical:
    """The tables whose collector was at fault, so that even their plausible rows are suspect."""
    version = table["version"].astype(str)
    vllm = (table["backend"] == "vllm") & (table["op_name"] == "gemm")
    block = rows["dtype"] == "fp8_block"
    gpu = table["device"].map({name: resolve_gpu(name).id for name in table["device"].unique()})
    family = gpu.map({name: resolve_gpu(name).family for name in gpu.unique()})
    fp8 = rows["dtype"] == "fp8"
    faults = {
        "vLLM 0.24.0 timed fp8_block GEMMs eagerly": vllm & block & (version == "0.24.0"),
        "vLLM's long bf16 GEMMs read fast, probably from uninitialised weights": (
            vllm & (rows["dtype"] == "bfloat16") & (table["latency"] > 1)
        ),
        "vLLM 0.24.0's fp8 GEMMs of one row take over 10 us more than those of two": (
            vllm & fp8 & (version == "0.24.0") & (table.get("m") == 1) & (family == "10.0")
        ),
        "vLLM 0.24.0's fp8 MoE on Hopper is several times slower than its own bf16": (
            (table["backend"] == "vllm")
            & (table["op_name"] == "moe")
            & fp8
            & (version == "0.24.0")
            & (family == "9.0")
        ),
        "TRT-LLM 1.0.0's A100 decode table beats DRAM bandwidth": (
            (gpu == "A100-SXM4-80GB")
            & (version == "1.0.0")
            & (table["op_name"] == "generation_attention")
        ),
        "SGLang 0.5.14's GB200 fp8_block GEMM table has spikes": (
            (gpu == "GB200") & (version == "0.5.14") & (table["op_name"] == "gemm") & block
        ),
    }
    codes = np.select(list(faults.values()), list(range(len(faults))), -1)
    return pd.Categorical.from_codes(codes, list(faults))


def read(table: pd.DataFrame, gpu: str | None = None) -> Rows:
    """One table. `gpu` stands in for its `device` column."""
    table = table.assign(device=gpu) if gpu else table
    needed = ["framework", "version", "device", "op_name", "kernel_source", "latency"]
    require(table, needed, "AIConfigurator")
    skipped: Counter[str] = Counter()
    for name in set(table["op_name"].unique()) - _CONVERTERS.keys():
        table = leave_out(table, table["op_name"] == name, f"op {name}", skipped)
    converters = {_CONVERTERS[name] for name in table["op_name"].unique()}
    if len(converters) != 1:
        raise DataError(f"An AIConfigurator table must hold one of: {', '.join(_CONVERTERS)}.")
    table = table.assign(backend=table["framework"].str.lower())
    table, columns = converters.pop()(table, skipped)
    common = {"gpu": table["device"], "backend": table["backend"], "origin": ORIGIN}
    timing = {"gpu_time_ms": table["latency"], "timer": "graph", "kernel": table["kernel_source"]}
    rows = pd.DataFrame(common | timing | columns, table.index)
    rows["reason"] = _known_faults(table, rows)
    rows["status"] = pd.Categorical.from_codes(rows["reason"].notna() * 1, ["ok", "quarantined"])
    return finish(rows, skipped)


def _usable_dtypes(rows: Rows) -> set[str]:
    return set(rows.frame.loc[rows.frame["status"] == "ok", "dtype"])


def _rows_of_other_dtypes(file: pq.ParquetFile, covered: set[str]) -> pd.DataFrame:
    """What an older GEMM or MoE table adds: the dtypes that the newer ones lack or got wrong."""
    for column in {"gemm_dtype", "moe_dtype"} & set(file.schema.names):
        stated = file.read([column])[column].unique().to_pylist()
        if wanted := [name for name in stated if find_dtype(name) not in (None, *covered)]:
            table = file.read().to_pandas()
            return table[table[column].isin(wanted)]
    return pd.DataFrame()


def _without_slow_host(rows: Rows) -> Rows:
    """Past two GPUs, the L40S's host falls to a tenth of PCIe's rate. That is not the card's."""
    frame, skipped = rows
    if "gpus" in frame:
        slow = (frame["gpu"] == "L40S") & (frame["gpus"] > 2)
        frame = leave_out(frame, slow, "a collective that one host's PCIe topology limits", skipped)
    return Rows(frame, skipped)


def read_wheel(path: Path, ops: Collection[str] = ()) -> Iterator[Rows]:
    """Each framework's newest full tables (of `ops`, if given), for every NVIDIA GPU."""
    with zipfile.ZipFile(path) as wheel:
        versions = defaultdict(list)
        for match in filter(None, map(_MEMBER.fullmatch, sorted(wheel.namelist()))):
            if match["system"] in _SYSTEMS and (not ops or _TABLE_OPS[match["table"]] & set(ops)):
                versions[match["system"], match["table"], match["framework"]].append(match)
        for (system, _, _), matches in versions.items():
            matches.sort(key=lambda m: [int(part) for part in re.findall(r"\d+", m["version"])])
            files = [pq.ParquetFile(io.BytesIO(wheel.read(match.string))) for match in matches]
            counts = [file.metadata.num_rows for file in files]
            # Some newer versions hold only a few added models.
            newest = max(at for at, count in enumerate(counts) if 2 * count >= max(counts))
            rows = _without_slow_host(read(files[newest].read().to_pandas(), _SYSTEMS[system]))
            rows.skipped[_SUPERSEDED] += sum(counts) - counts[newest]
            covered = _usable_dtypes(rows)
            for file in reversed(files[:newest]):
                if len(older := _rows_of_other_dtypes(file, covered)):
                    rows.skipped[_SUPERSEDED] -= len(older)
                    yield (more := read(older, _SYSTEMS[system]))
                    covered |= _usable_dtypes(more)
            yield rows._replace(skipped=+rows.skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in files:
        yield from read_wheel(file.local, ops)
