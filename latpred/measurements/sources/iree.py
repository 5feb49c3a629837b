"""iree-kernel-benchmark's baselines: AMD's GEMM libraries and CK's attention, in microseconds."""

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

ORIGIN = "iree"

# The files name no card. One clock spans many calls queued back to back on one buffer, so a time
# holds no launch, as in a graph's replay. `host` would have an overhead subtracted from it.
_LABELS = {"gpu": "MI300X", "origin": ORIGIN, "timer": "graph", "cache": "warm"}
_SUSPECT_KEYS = 64  # these rows' times hardly grow with the batch, and one belies its own rate
# Zeros draw less power, so the clock stays up: its long GEMMs take 0.73 of rocBLAS's time.
_UNFILLED = "iree's large hipBLASLt GEMMs read fast, probably from uninitialised buffers"
_POWER_BOUND_FLOPS = 5e10


def _succeeded(table: pd.DataFrame, skipped: Counter[str]) -> pd.DataFrame:
    t = table.assign(gpu_time_ms=table["mean_microseconds"] / 1e3)
    return leave_out(t, ~t["ok"], "a benchmark that failed", skipped)


def read_gemms(table: pd.DataFrame) -> Rows:
    """hipBLASLt's or rocBLAS's table."""
    require(table, ["name", *"MNKAB", "dtype", "mean_microseconds", "ok"], "iree GEMM")
    skipped: Counter[str] = Counter()
    t = _succeeded(table, skipped)
    # BLAS is column-major: its A x B is the row-major B x A, so the operands and sides swap.
    t = t.assign(M=t["N"], N=t["M"], layout=(t["B"] + t["A"]).str.lower())
    t = leave_out(t, t["layout"] == "tt", "a gemm of layout tt", skipped)
    rows = t[["M", "N", "K", "layout", "dtype", "gpu_time_ms"]]
    unfilled = (t["name"] == "hipblaslt") & (2.0 * t["M"] * t["N"] * t["K"] > _POWER_BOUND_FLOPS)
    rows = rows.assign(
        status=unfilled.map({True: "quarantined", False: "ok"}),
        reason=unfilled.map({True: _UNFILLED}),
    )
    return finish(rows.assign(op="gemm", backend="torch", kernel=t["name"], **_LABELS), skipped)


def read_attention(table: pd.DataFrame) -> Rows:
    """Composable Kernel's table, whose kernels are those that aiter ships."""
    require(table, ["B", "M", "K1", "K2", "dtype", "mean_microseconds", "ok"], "iree attention")
    skipped: Counter[str] = Counter()
    t = _succeeded(table, skipped)
    for name in set(t["dtype"]) - {"f16"}:
        t = leave_out(t, t["dtype"] == name, f"dtype {name}", skipped)
    t = leave_out(
        t,
        t["K2"] == _SUSPECT_KEYS,
        "CK's attention over 64 keys, whose times are not credible",
        skipped,
    )
    # B is the batch times the heads, which the kernel treats alike.
    shape = {"bs": 1, "n_heads": t["B"], "seq": t["M"], "kv_len": t["K2"], "head_dim": t["K1"]}
    rows = t[["dtype", "gpu_time_ms"]].assign(op="attention", causal=False, **shape)
    return finish(rows.assign(backend="aiter", kernel="ck", **_LABELS), skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in ending_in(".csv", files):
        read = read_attention if "attention" in file.name else read_gemms
        yield read(pd.read_csv(file.local))
