"""cudnn-frontend's benchmarks of attention: profiler times in ms, with L2 flushed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

import pandas as pd

from latpred.measurements.sources.base import (
    Rows,
    SourceFile,
    ending_in,
    finish,
    leave_out,
    require,
)

ORIGIN = "cudnn-frontend"

_GPUS = {"NVIDIA H200": "H200-SXM", "NVIDIA GB200": "GB200"}
_CAUSAL = {"top_left": True, "no_mask": False}
_FIELDS = {"bs": "batch_size", "seq": "q_seqlen", "kv_len": "kv_seqlen", "n_heads": "num_q_heads"}
_FIELDS |= {"kv_heads": "num_kv_heads", "head_dim": "head_dim_qk", "window": "sliding_window_size"}
_SETTINGS = ("backend", "data_type", "attn_mask", "head_dim_vo", "deterministic_bwd", "success")


def _one_row_a_pass(table: pd.DataFrame) -> pd.DataFrame:
    """Older tables hold the times of both passes in one row."""
    if "time_ms" in table:
        return table
    require(table, ["fwd_time_ms", "bwd_time_ms"], "cudnn-frontend")
    passes = [table.assign(profile_pass=p, time_ms=table[f"{p}_time_ms"]) for p in ("fwd", "bwd")]
    return pd.concat(passes, ignore_index=True)


def read(table: pd.DataFrame) -> Rows:
    """One table of `sdpa_benchmark_training`. cuDNN is called directly, not through torch."""
    needed = [*_FIELDS.values(), *_SETTINGS, "profile_pass", "gpu_name", "model_name"]
    require(table, needed, "cudnn-frontend")
    skipped: Counter[str] = Counter()
    t = _one_row_a_pass(table)
    unwanted = {
        "a benchmark that failed": ~t["success"],
        "a baseline that cuDNN is compared with": t["backend"] != "cudnn",
        **{f"dtype {n}": t["data_type"] == n for n in t["data_type"].unique() if n != "bfloat16"},
        "attention whose values are narrower than its keys": t["head_dim_qk"] != t["head_dim_vo"],
        "attention with a deterministic backward pass": t["deterministic_bwd"],
        "a mask that attention cannot describe": ~t["attn_mask"].isin(_CAUSAL),
        "a GPU that is not listed": ~t["gpu_name"].isin(_GPUS),
    }
    for reason, mask in unwanted.items():
        t = leave_out(t, mask[t.index], reason, skipped)
    rows = pd.DataFrame({ours: t[theirs] for ours, theirs in _FIELDS.items()}).assign(
        op="attention",
        gpu=t["gpu_name"].map(_GPUS),
        dtype="bf16",
        causal=t["attn_mask"].map(_CAUSAL),
        backward=t["profile_pass"] == "bwd",
        gpu_time_ms=t["time_ms"],
        model=t["model_name"],
    )
    labels = {"backend": "cudnn", "origin": ORIGIN, "timer": "profiler", "cache": "cold"}
    return finish(rows.assign(**labels), skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in ending_in(".csv", files):
        yield read(pd.read_csv(file.local))
