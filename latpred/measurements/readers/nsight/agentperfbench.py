"""AgentPerfBench's `kernels_labeled` table: one Nsight Compute launch a row, with a shape attached.

Its labeller writes bf16 for every kernel, and lists each split-K reduction apart from its GEMM.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict

import numpy as np
import pandas as pd

from latpred.core.catalog import find_gpu
from latpred.core.dtypes import DTYPES, find_dtype
from latpred.measurements.profiler import kernel_names
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import on_gpus
from latpred.measurements.sources.base import leave_out
from latpred.measurements.tables.table import Table
from latpred.ops import OPS

HEADER = ("kernel_family", "gpu_time_duration_ms")

_SHAPE = ("M", "N", "K", "bs", "seq", "n_heads", "head_dim", "kv_heads", "numel")
_COUNTERS = {
    "launch_grid_size": "blocks",
    "launch_block_size": "threads",
    "launch_registers_per_thread": "registers",
}
_TEXTS = ("source", "gpu", "model", "kernel_family", "kernel_name", "dtype", "held_out", "op_type")
_UNQUANTISED = {"unrecorded", *(name for name, dtype in DTYPES.items() if not dtype.quantised)}
_REDUCTION = "reduction"
_FAMILIES = {"gemm": "gemm", "flash_attn": "attention", "splitk_reduce": _REDUCTION}
_ELEMENTWISE = {
    "silu_mul": r"act_and_mul|silu_and_mul|silu_mul",
    "add": r"^(residual|add)\b|functor_add|addfunctor",
    "mul": r"^mul\b|mulfunctor",
    "gelu": r"^gelu\b|gelucudakernel",
    "relu": r"^relu\b",
}


def _op(family: str, op_type: str, kernel: str) -> str:
    """The op's name, or a reason to skip the row."""
    if kernel_names.kind(kernel) == _REDUCTION:
        return _REDUCTION
    if other := kernel_names.other_variant({}, [kernel]):
        return f"a kernel of {other}"
    if family == "gemm" and (other := kernel_names.other_work("gemm", {}, [kernel])):
        return other
    if family != "elementwise":
        return _FAMILIES.get(family) or f"the family {family!r} is not an op that latpred models"
    words = f"{op_type} {kernel}".lower()
    op = next((op for op, pattern in _ELEMENTWISE.items() if re.search(pattern, words)), None)
    if op is None:
        return f"elementwise {op_type or 'other'} is not an op that latpred models"
    if op in ("add", "mul") and re.search(r"unaryfunctor|functoron|\belementwise_kernel<", words):
        return f"{op} with a scalar or a broadcast"
    return op


def _dtype(label: str, kernel: str, gpu: str) -> str:
    """The kernel's name knows better than the label, where the GPU could have run it."""
    named, spec = kernel_names.dtype(kernel), find_gpu(gpu) if gpu else None
    if named == kernel_names.TF32:
        return named
    stated = find_dtype(label) or label or "unrecorded"
    if named and {named, stated} <= _UNQUANTISED and (spec is None or spec.supports(named)):
        return named
    return stated


def _backend(op: str, kernel: str) -> str:
    """The harness profiles torch, which may call a kernel that is none of its own."""
    return (kernel and kernel_names.backend(op, (kernel,)).name) or "torch"


def _add_reductions(rows: pd.DataFrame, found: Found) -> pd.DataFrame:
    """An op's time covers all its kernels, so each reduction joins the launch that it finishes."""
    is_reduction = (rows["op"] == _REDUCTION).to_numpy()
    if not is_reduction.any():
        return rows
    identity = rows[["source", "gpu", "model", "M", "N", "K"]].copy()
    identity[["bs", "seq", "n_heads"]] = rows[["bs", "seq", "n_heads"]].where(
        rows["M"].isna(), axis=0
    )
    groups = identity.groupby(list(identity), dropna=False).ngroup().to_numpy()
    splitting = [name for name, op in OPS.items() if op.kind in kernel_names.LIBRARY_KINDS]
    can_split = rows["op"].isin(splitting).to_numpy()
    mains: dict[int, list[int]] = defaultdict(list)
    reductions: dict[int, list[int]] = defaultdict(list)
    for at in np.flatnonzero(can_split | is_reduction).tolist():
        (reductions if is_reduction[at] else mains)[groups[at]].append(at)

    times = rows["gpu_time_ms"].to_numpy().copy()
    kernels = np.ones(len(rows), int)
    for group, theirs in reductions.items():
        owners = set(mains[group])
        in_order = len(theirs) == len(owners)
        for nth, at in enumerate(theirs):
            owner = mains[group][nth] if in_order else at - 1
            if owner in owners:
                times[owner] += times[at]
                kernels[owner] += 1
                found.skipped["a split-K reduction, whose time was added to its main kernel"] += 1
            else:
                found.skipped["a split-K reduction that matches no single launch"] += 1
    return rows.assign(gpu_time_ms=times, kernels=kernels)[~is_reduction]


def read(table: Table, options: Options) -> Found:
    table = table.named((*HEADER, *_SHAPE, *_COUNTERS, *_TEXTS, "dram_bytes_sum"))
    table = table.with_numbers((*_SHAPE, *_COUNTERS, "dram_bytes_sum"), ("gpu_time_duration_ms",))
    figures = {**_COUNTERS, "dram_bytes_sum": "dram_bytes", "gpu_time_duration_ms": "gpu_time_ms"}
    rows = table.cells.reindex(columns=[*_SHAPE, *figures]).rename(columns=figures).astype(float)
    text = {name: table.text(name) for name in _TEXTS}
    kernel, family = text["kernel_name"], text["kernel_family"].map(str.lower)
    rows["op"] = list(map(functools.cache(_op), family, text["op_type"], kernel))
    rows["dtype"] = list(map(functools.cache(_dtype), text["dtype"], kernel, text["gpu"]))
    rows = rows.assign(
        kernel=kernel, **{n: text[n] for n in ("source", "gpu", "model", "held_out")}
    )

    found = Found()
    untimed = ~(rows["gpu_time_ms"] > 0)
    rows = _add_reductions(leave_out(rows, untimed, "no time was recorded", found.skipped), found)
    modelled = rows["op"].isin(list(OPS))
    found.skipped.update(rows.loc[~modelled, "op"])
    rows = rows[modelled]
    for op in rows["op"].unique():
        needed = [field.name for field in OPS[op].fields if field.required]
        unknown = (rows["op"] == op) & ~(rows[needed] > 0).all(axis=1)
        rows = leave_out(rows, unknown, "its shape is unknown", found.skipped)
    for dtype in rows["dtype"].unique():
        if find_dtype(dtype) is None:
            rows = leave_out(rows, rows["dtype"] == dtype, f"dtype {dtype}", found.skipped)
    rows = on_gpus(table.path, rows.drop(columns="source"), options, found)
    backends = [
        options.backend or _backend(*pair) for pair in zip(rows["op"], rows["kernel"], strict=True)
    ]
    found.rows = rows.assign(backend=backends, timer="ncu", cache="cold")
    return found
