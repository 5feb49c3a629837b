"""LLMServingSim's profiles: vLLM's kernel times, in microseconds, inside a one-layer model."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from latpred.errors import DataError
from latpred.measurements.sources.base import (
    Rows,
    SourceFile,
    ending_in,
    finish,
    leave_out,
    require,
)

ORIGIN = "llmservingsim"

_VOCABULARY_PADDING = 64


class _Rank(NamedTuple):
    """One tensor-parallel rank's share of the model."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocabulary: int


def _rank(config: Mapping[str, Any], tp: int) -> _Rank:
    try:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        padded = math.ceil(config["vocab_size"] / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        return _Rank(
            hidden,
            heads // tp,
            max(1, (config.get("num_key_value_heads") or heads) // tp),
            config.get("head_dim") or hidden // heads,
            config["intermediate_size"] // tp,
            padded // tp,
        )
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise DataError(f"The model's config lacks a size that is needed: {error}.") from error


def _layers(table: pd.DataFrame, rank: _Rank, skipped: Counter[str]) -> pd.DataFrame:
    count = "tokens" if "tokens" in table else "sequences"
    require(table, ["layer", count], "LLMServingSim")
    weights = {
        "qkv_proj": ((rank.heads + 2 * rank.kv_heads) * rank.head_dim, rank.hidden),
        "o_proj": (rank.hidden, rank.heads * rank.head_dim),
        "gate_up_proj": (2 * rank.inner, rank.hidden),
        "down_proj": (rank.hidden, rank.inner),
        "lm_head": (rank.vocabulary, rank.hidden),
    }
    parts = [pd.DataFrame(columns=["op"])]
    for layer, rows in table.groupby("layer", dropna=False):
        shape: dict[str, Any]
        if layer in weights:
            shape = {"op": "gemm", "M": rows[count], "N": weights[layer][0], "K": weights[layer][1]}
        elif layer == "act_fn":
            shape = {"op": "silu_mul", "numel": rows[count] * rank.inner}
        elif layer == "final_layernorm":
            shape = {"op": "rms_norm", "rows": rows[count], "hidden": rank.hidden, "residual": 1}
        else:
            # `layernorm` is among these: it averages a plain call with a fused one.
            skipped[f"op {layer}"] += len(rows)
            continue
        parts.append(pd.DataFrame({**shape, "kernel": layer}, rows.index))
    return pd.concat(parts)


def _attention(table: pd.DataFrame, rank: _Rank, skipped: Counter[str]) -> pd.DataFrame:
    require(table, ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode"], "LLMServingSim")
    mixed = (table["prefill_chunk"] > 0) & (table["n_decode"] > 0)
    t = leave_out(table, mixed, "prefill and decode in one call", skipped)
    decode = t["prefill_chunk"] == 0
    shape = {
        "bs": t["n_decode"].where(decode, 1),
        "seq": t["prefill_chunk"].mask(decode, 1),
        "kv_len": (t["kv_decode"] + 1).where(decode, t["kv_prefill"] + t["prefill_chunk"]),
    }
    heads = {"n_heads": rank.heads, "kv_heads": rank.kv_heads, "head_dim": rank.head_dim}
    return pd.DataFrame({"op": "attention", **shape, **heads}, t.index)


def read(
    table: pd.DataFrame,
    config: Mapping[str, Any],
    *,
    gpu: str,
    dtype: str,
    tp: int,
    model: str | None = None,
) -> Rows:
    """A `dense.csv`, `per_sequence.csv` or `attention.csv`, with its model's config.json."""
    require(table, ["time_us"], "LLMServingSim")
    skipped: Counter[str] = Counter()
    rows = (_layers if "layer" in table else _attention)(table, _rank(config, tp), skipped)
    rows["gpu_time_ms"] = table["time_us"].reindex(rows.index) / 1e3
    labels = {"gpu": gpu, "dtype": dtype, "model": model, "origin": ORIGIN, "backend": "vllm"}
    return finish(rows.assign(timer="profiler", cache="cold", **labels), skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    configs = {(file.repo, file.path): file.local for file in ending_in(".json", files)}
    for file in ending_in(".csv", files):
        gpu, owner, name, dtype, tp = file.folders[-5:]
        config = configs[file.repo, f"configs/model/{owner}/{name}.json"]
        yield read(
            pd.read_csv(file.local),
            json.loads(config.read_bytes()),
            gpu=gpu,
            dtype=dtype,
            tp=int(tp.removeprefix("tp")),
            model=f"{owner}/{name}",
        )
