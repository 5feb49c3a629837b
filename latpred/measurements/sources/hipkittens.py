"""HipKittens' baseline for attention: aiter's `flash_attn_func` on an MI355X, by events, in ms."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pandas as pd

from latpred.measurements.sources.base import Rows, SourceFile, ending_in, finish, require

ORIGIN = "hipkittens"

_BACKWARD_FLOPS = 2.5  # times the forward pass's, as its scripts count them
_SLOW_PATH = "aiter's backward attention with grouped heads takes a path several times slower"


def read(results: Mapping[str, Mapping[str, Any]], name: str) -> Rows:
    """One file's results, by length. Its `name` tells the rest of the shape."""
    t = pd.DataFrame(list(results.values()))
    require(t, ["N", "avg_time_ref", "tflops_ref"], "HipKittens")
    grouped, backward = "_gqa_" in name, "_bkwd_" in name
    rows = pd.DataFrame({"seq": t["N"], "kv_len": t["N"], "gpu_time_ms": t["avg_time_ref"]}).assign(
        op="attention",
        dtype="bf16",
        n_heads=64 if grouped else 16,
        kv_heads=8 if grouped else 16,
        head_dim=64 if "_d64_" in name else 128,
        causal="non_causal" not in name,
        backward=backward,
    )
    # The batch is 16, or 15 at some of the longest lengths, which only the stated rate shows.
    flops = 4 * rows["n_heads"] * rows["seq"] ** 2 * rows["head_dim"] / (1 + rows["causal"])
    flops = flops * (_BACKWARD_FLOPS if backward else 1)
    rows["bs"] = (t["tflops_ref"] * t["avg_time_ref"] * 1e9 / flops).round()
    if grouped and backward:
        rows = rows.assign(status="quarantined", reason=_SLOW_PATH)
    labels = {"gpu": "MI355X", "backend": "aiter", "origin": ORIGIN, "timer": "events"}
    return finish(rows.assign(cache="warm", **labels), Counter())


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in ending_in(".json", files):
        yield read(json.loads(file.local.read_bytes()), file.name)
