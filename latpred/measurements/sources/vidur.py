"""Vidur's `mlp.csv`: fp16 profiler times of the kernels inside one transformer block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from latpred.measurements.sources.base import (
    Rows,
    SourceFile,
    as_torch_2023,
    ending_in,
    finish,
    require,
)

ORIGIN = "vidur"

# The files name no device. These are the public folders' cards, as their throughput shows.
FOLDER_GPUS = {"h100": "H100-SXM", "a100": "A100-PCIE-80GB", "a40": "A40", "t4": "T4"}
FOLDER_GPUS |= {"rtx4090": "RTX4090"}

_GEOMETRY = ("n_head", "n_kv_head", "n_embd", "n_expanded_embd", "use_gated_mlp", "num_tokens")


def _kernels(t: pd.DataFrame) -> dict[str, dict[str, Any]]:
    ranks, tokens, hidden = t["num_tensor_parallel_workers"], t["num_tokens"], t["n_embd"]
    inner = t["n_expanded_embd"] / ranks
    gated = t["use_gated_mlp"].astype(str).str.lower().isin(["true", "1"])
    qkv = (t["n_head"] + 2 * t["n_kv_head"]) * (hidden / t["n_head"]) / ranks
    gemm = {"op": "gemm", "M": tokens, "backend": "torch"}
    # Sarathi's own RMS norm and SiLU kernels are unvectorised, unlike any in use today.
    norm = {"op": "rms_norm", "rows": tokens, "hidden": hidden, "backend": "sarathi"}
    kernels = {
        "attn_pre_proj": {**gemm, "N": qkv, "K": hidden},
        "attn_post_proj": {**gemm, "N": hidden, "K": hidden / ranks},
        "mlp_up_proj": {**gemm, "N": (1 + gated) * inner, "K": hidden},
        "mlp_down_proj": {**gemm, "N": hidden, "K": inner},
        "mlp_act": {
            "op": np.where(gated, "silu_mul", "gelu"),
            "numel": tokens * inner,
            "backend": np.where(gated, "sarathi", "torch"),
        },
    }
    if "time_stats.post_attention_layernorm.median" not in t:
        # A parallel block (phi-2) has one norm, torch's, and times two adds as one.
        return kernels | {"input_layernorm": {**norm, "op": "layer_norm", "backend": "torch"}}
    add = {"op": "add", "numel": tokens * hidden, "backend": "torch"}
    return kernels | {"input_layernorm": norm, "post_attention_layernorm": norm, "add": add}


def read(table: pd.DataFrame, gpu: str, model: str | None = None) -> Rows:
    """One `mlp.csv`, measured on `gpu`."""
    require(table, [*_GEOMETRY, "num_tensor_parallel_workers"], "Vidur")
    timed = {name.split(".")[1]: name for name in table if str(name).endswith(".median")}
    kernels = _kernels(table)
    require(table, ["time_stats.mlp_up_proj.median"], "Vidur")
    skipped = Counter({f"op {name}": len(table) for name in timed if name not in kernels})
    parts = [
        pd.DataFrame({**kernels[name], "gpu_time_ms": table[column], "kernel": name}, table.index)
        for name, column in timed.items()
        if name in kernels
    ]
    labels = {"gpu": gpu, "model": model, "origin": ORIGIN, "timer": "profiler", "cache": "cold"}
    return finish(pd.concat(parts).assign(dtype="fp16", **labels), skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in ending_in(".csv", files):
        gpu, *model = file.folders[-3:]
        yield as_torch_2023(read(pd.read_csv(file.local), FOLDER_GPUS[gpu], "/".join(model)))
