"""aiter's tuning tables for AMD cards: the profiler's microseconds for the best kernel of a search.

Its tuners rotate through copies of the operands, so that none is in the cache.
"""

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

ORIGIN = "aiter"

# The files name an architecture and its compute units, which an MI325X and an MI350X have too.
_GPUS = {"gfx942/304": "MI300X", "gfx950/256": "MI355X"}
_ARCHITECTURES = {304: "gfx942", 256: "gfx950"}  # for older MoE tables, which have only the units

_MOE_FIELDS = {"tokens": "token", "hidden": "model_dim", "inter": "inter_dim", "experts": "expert"}
_MOE_FIELDS |= {"top_k": "topk", "gated": "use_g1u1"}
# By how the scales are shared, the activations' type and the weights'.
_MOE_DTYPES = {
    "No bf16 x bf16": "bf16",
    "per_Token fp8 x fp8": "fp8",
    "per_1x128 fp8 x fp8": "fp8_block",
    "per_1x32 fp4 x fp4": "mxfp4_w4a4",
    "per_1x32 bf16 x fp4": "mxfp4",
    "per_1x32 bf16 x int4": "int4",
}
_SHORT_NAMES = {r"(torch|QuantType)\.": "", "bfloat16": "bf16", r"float([48])_\w+": r"fp\1"}


def _on_listed_gpus(table: pd.DataFrame, skipped: Counter[str]) -> pd.DataFrame:
    t = table.assign(gpu=(table["gfx"] + "/" + table["cu_num"].astype(str)).map(_GPUS))
    return leave_out(t, t["gpu"].isna(), "a GPU that is not listed", skipped)


def _finish(t: pd.DataFrame, shapes: pd.DataFrame, skipped: Counter[str]) -> Rows:
    labels = {"origin": ORIGIN, "backend": ORIGIN, "timer": "profiler", "cache": "cold"}
    return finish(shapes.assign(gpu=t["gpu"], gpu_time_ms=t["us"] / 1e3, **labels), skipped)


def read(table: pd.DataFrame) -> Rows:
    """One `a8w8_blockscale_tuned_gemm` table. Its inputs are already fp8."""
    require(table, ["gfx", "cu_num", "M", "N", "K", "us"], "aiter")
    skipped: Counter[str] = Counter()
    t = _on_listed_gpus(table, skipped)
    shapes = t[["M", "N", "K"]].assign(op="gemm", dtype="fp8_block", quantize_input=False)
    return _finish(t, shapes, skipped)


def read_bf16(table: pd.DataFrame) -> Rows:
    """One `bf16_tuned_gemm` table."""
    settings = ["bias", "dtype", "outdtype", "bpreshuffle", "libtype"]
    require(table, ["gfx", "cu_num", "M", "N", "K", "us", *settings], "aiter")
    skipped: Counter[str] = Counter()
    t = _on_listed_gpus(table, skipped)
    t = leave_out(
        t, t["outdtype"] != t["dtype"], "a GEMM whose output is wider than its inputs", skipped
    )
    t = leave_out(t, t["bpreshuffle"], "a GEMM of weights shuffled beforehand", skipped)
    shapes = t[["M", "N", "K", "bias", "dtype"]].assign(op="gemm", kernel=t["libtype"])
    return _finish(t, shapes, skipped)


def read_batched(table: pd.DataFrame) -> Rows:
    """The `bf16_tuned_batched_gemm` table."""
    require(table, ["gfx", "cu_num", "B", "M", "N", "K", "us"], "aiter")
    skipped: Counter[str] = Counter()
    t = _on_listed_gpus(table, skipped)
    shapes = t[["M", "N", "K"]].assign(op="bmm", dtype="bf16", bs=t["B"], layout="nt")
    return _finish(t, shapes, skipped)


def read_moe(table: pd.DataFrame) -> Rows:
    """The `tuned_fmoe` tables as one, since a layer may be in several. Its fastest time is kept.

    A time is that of both expert stages on one rank. Tokens pick their experts at random, which
    is nearest to `skew=0`, though a small batch then reaches fewer experts than a balanced one.
    """
    formats = ["q_type", "q_dtype_a", "q_dtype_w"]
    require(table, ["cu_num", "us", *formats, *_MOE_FIELDS.values()], "aiter MoE")
    skipped: Counter[str] = Counter()
    t = table.reindex(columns=table.columns.union(["gfx", "_tag"])).reset_index(drop=True)
    gfx = t["gfx"].where(t["gfx"].notna(), t["cu_num"].map(_ARCHITECTURES).astype(object))
    t = _on_listed_gpus(t.assign(gfx=gfx.astype(str)), skipped)
    t = leave_out(t, t["_tag"].notna(), "a tagged row, which is not the best of a search", skipped)
    t = leave_out(t, ~(t["us"] > 0), "no time was recorded", skipped)
    stated = t["q_type"] + " " + t["q_dtype_a"] + " x " + t["q_dtype_w"]
    for long, short in _SHORT_NAMES.items():
        stated = stated.str.replace(long, short, regex=True)
    t = t.assign(stated=stated, dtype=stated.map(_MOE_DTYPES))
    for name in t.loc[t["dtype"].isna(), "stated"].unique():
        t = leave_out(t, t["stated"] == name, f"dtype {name}", skipped)
    layer = ["gpu", "dtype", *(name for name in _MOE_FIELDS.values() if name != "token")]
    # Some tables extend a layer's best kernel to sizes that were not run, and repeat its time.
    copied = t.groupby([*layer, "us"])["token"].transform("nunique") > 1
    t = leave_out(t, copied, "one time that is listed for several numbers of tokens", skipped)
    slower = t.sort_values("us").duplicated([*layer, "token"]).sort_index()
    t = leave_out(t, slower, "the slower of two kernels for one MoE layer", skipped)
    shapes = pd.DataFrame({ours: t[theirs] for ours, theirs in _MOE_FIELDS.items()})
    return _finish(t, shapes.assign(op="moe", dtype=t["dtype"], skew=0.0, tp=1, ep=1), skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    moe_tables = []
    for file in ending_in(".csv", files):
        table = pd.read_csv(file.local)
        if "tuned_fmoe" in file.name:
            moe_tables.append(table)
        elif "bf16_tuned_batched_gemm" in file.name:
            yield read_batched(table)
        elif "bf16_tuned_gemm" in file.name:
            yield read_bf16(table)
        else:
            yield read(table)
    if moe_tables:
        yield read_moe(pd.concat(moe_tables))
