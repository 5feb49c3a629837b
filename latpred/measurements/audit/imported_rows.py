"""The audit of an imported file: physics, the profiler's DRAM and grid counters, and the unit.

A quarantined row's reason reads "Rule: details." Every rule is generous on purpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.measurements import features, schema
from latpred.measurements.audit import physics, units
from latpred.measurements.features import Array
from latpred.measurements.profiler import kernel_names
from latpred.measurements.profiler.kernel_names import Tile
from latpred.ops import OPS

WRONG_OUTPUT = "Failed its correctness check"
WRONG_TRAFFIC = "DRAM traffic that cannot belong to the shape"
WRONG_GRID = "A grid that cannot belong to the shape"

_TRAFFIC_MARGIN = 1.5  # ECC, page tables and partly used sectors
_ROUNDING = 0.97  # ncu prints bytes to three digits
_BANDWIDTH_MARGIN = 1.25  # over the datasheet's figure
_SMALLEST_TILE = 8  # assumed where the kernel's name gives none
_SHALLOWEST_SLICE = 8  # of K, under split-K
_MOST_SLICES = 16  # of K, assumed where the grid does not tell
_SWIZZLE_PADDING = 8  # the factor by which CUTLASS may round a grid up
_MOST_ELEMENTS_A_THREAD = 64  # in an elementwise kernel
_WARM_SHARE = 0.25  # of the inputs; a call that took less from DRAM ran in L2
_SUGGESTED_TRAFFIC = (0.97, 1.12)  # measured over what the shape holds

Row = dict[str, Any]


class _ProductSizes(NamedTuple):
    bs: float
    M: float
    N: float
    K: float


def rule_of(reason: object) -> str:
    """The rule that a reason names, to count reasons by."""
    return reason.partition(": ")[0] if isinstance(reason, str) else "Marked as unusable"


def _mb(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.0f} MB" if size_bytes >= 1e7 else f"{size_bytes / 1e6:.2g} MB"


def _tile_counts(shape: _ProductSizes, tile: Tile) -> set[int]:
    """A kernel's name does not say which side of its tile runs along M, so both are counted."""
    return {
        int(shape.bs) * math.ceil(shape.M / along_m) * math.ceil(shape.N / along_n)
        for along_m, along_n in ((tile.first, tile.second), (tile.second, tile.first))
    }


def _grid_fits(shape: _ProductSizes, tile: Tile, blocks: float) -> bool:
    most_slices = max(shape.K / _SHALLOWEST_SLICE, 1) * (1 if tile.exact else _SWIZZLE_PADDING)
    return any(
        tiles <= blocks <= tiles * most_slices and not (tile.exact and blocks % tiles)
        for tiles in _tile_counts(shape, tile)
    )


def _matmul(row: Row) -> _ProductSizes:
    bs = row["bs"] if "bs" in OPS[row["op"]].field_names else 1
    return _ProductSizes(bs, row["M"], row["N"], row["K"])


def _grid_fault(row: Row, kernel: str) -> str | None:
    """Why this kernel cannot have had this grid on this shape."""
    blocks, op = row["blocks"], row["op"]
    had = f"but the grid has {blocks:,.0f} blocks"
    if OPS[op].kind == "matmul" and (tile := kernel_names.tile(kernel)):
        if not _grid_fits(_matmul(row), tile, blocks):
            counts = " or ".join(f"{n:,}" for n in sorted(_tile_counts(_matmul(row), tile)))
            return f"it makes {counts} tiles of {tile.first}x{tile.second}, {had}"
    elif OPS[op].kind == "attention" and (queries := kernel_names.query_rows(kernel)):
        needed = row["bs"] * row["n_heads"] * math.ceil(row["seq"] / queries)
        # For decode, the heads that share a KV head become the queries of one block.
        if row["seq"] > 1 and not needed <= blocks <= 4 * needed:
            return f"it makes {needed:,.0f} blocks of {queries} queries, {had}"
    elif row.get("numel", 0) > 0 and (width := kernel_names.vector_width(kernel)):
        threads = row.get("threads", math.nan)
        if row["numel"] <= (blocks - 1) * threads * width:
            return f"it has too few elements for {threads:.0f} threads of {width} each, {had}"
        if row["numel"] > blocks * threads * _MOST_ELEMENTS_A_THREAD:
            return f"it has too many elements for blocks of {threads:.0f} threads, {had}"
    return None


def _most_bytes(row: Row, kernel: str, moved: float) -> float:
    """The traffic if L2 kept nothing, so that every block read its own operands from DRAM."""
    op = row["op"]
    if OPS[op].kind == "attention":
        passes = math.ceil(row["seq"] / _SMALLEST_TILE) * row["n_heads"] / row["kv_heads"]
        return float(moved * passes)
    if OPS[op].kind != "matmul":
        # A row too long for a block's registers is read once for each of three passes.
        return moved * (1 if row.get("numel", 0) > 0 else 2)
    bs, m, n, k = _matmul(row)
    tile = kernel_names.tile(kernel)
    # Without a tile to go by, a few rows may be done one at a time.
    side = min(tile.first, tile.second) if tile else _SMALLEST_TILE
    weight_passes = math.ceil(m / side) if tile else max(math.ceil(m / side), min(m, side))
    elements = n * k * weight_passes + m * k * math.ceil(n / side)
    slices = max(row["blocks"] / min(_tile_counts(_matmul(row), tile)), 1) if tile else math.nan
    # Each slice writes fp32 partial sums, and the reduction reads them.
    partial_sums = 8 * m * n * (_MOST_SLICES if math.isnan(slices) else slices)
    return float(bs * (elements * row["element_bytes"] + partial_sums))


def _traffic_fault(row: Row, kernel: str) -> str | None:
    """Why the bytes that the profiler counted cannot belong to this shape and time."""
    dram, moved, l2 = row["dram_bytes"], row["moved"], row["l2_bytes"]
    # L2 may have held the inputs already, and may still hold the output.
    least = (moved - l2 - min(row["output_bytes"], l2)) * _ROUNDING
    # It may also write back what earlier kernels left there.
    most = _most_bytes(row, kernel, moved) * _TRAFFIC_MARGIN + l2
    if not least <= dram <= most:
        return f"{WRONG_TRAFFIC}: it holds {_mb(moved)}, but the kernel moved {_mb(dram)}"
    if dram - l2 > row["gpu_time_ms"] * row["dram_bytes_per_ms"] * _BANDWIDTH_MARGIN:
        moving = f"the kernel moved {_mb(dram)} in {row['gpu_time_ms']:.3g} ms"
        return f"{_sentence(physics.FASTER_THAN_MEMORY)}: {moving}, so the GPU or a unit is wrong"
    return None


def _sentence(words: str) -> str:
    return words[0].upper() + words[1:]


class _ShapeSuggester:
    """Finds the GEMM, among the file's own, that a launch's counters fit."""

    def __init__(self, rows: pd.DataFrame) -> None:
        gemms = rows[rows["op"] == "gemm"].reindex(columns=["moved", "M", "N", "K", "dtype"])
        gemms = gemms.drop_duplicates().sort_values("moved")
        self._moved: Array = gemms["moved"].to_numpy(float)
        self._shapes = list(gemms.itertuples(index=False))

    def __call__(self, row: Row, kernel: str) -> str:
        dram, tile = row.get("dram_bytes", math.nan), kernel_names.tile(kernel)
        if row["op"] != "gemm" or not dram > 0:
            return ""
        low, high = np.searchsorted(self._moved, [dram / r for r in _SUGGESTED_TRAFFIC[::-1]])
        for moved, m, n, k, dtype in sorted(self._shapes[low:high], key=lambda s: abs(s[0] - dram)):
            shape = _ProductSizes(1, m, n, k)
            fits = not (tile and row["blocks"] > 0) or _grid_fits(shape, tile, row["blocks"])
            if fits and dtype == row["dtype"] and shape != _matmul(row):
                sizes = f"M={m:.0f}, N={n:.0f}, K={k:.0f}"
                return f"; its counters fit {sizes} ({_mb(moved)}), which is also in this file"
        return ""


def _with_work_and_limits(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with what the rules need to know of their work and their GPU."""
    hw = features.hardware_columns(rows)
    moved = features.work(rows, least=True).bytes
    wide = rows.reindex(columns=rows.columns.union(["M", "N", "bs", "blocks", "dram_bytes"]))
    products = wide["bs"].fillna(1) * wide["M"] * wide["N"] * np.maximum(hw.element_bytes, 2)
    limits = physics.limits_ms(rows)
    return wide.assign(
        moved=moved,
        output_bytes=np.where(products.isna(), moved / 2, products),
        element_bytes=np.maximum(hw.element_bytes, 1),
        stored_bytes=hw.element_bytes,
        l2_bytes=hw.l2_bytes,
        dram_bytes_per_ms=hw.dram_bytes_per_us * 1e3,
        least_ms=limits.to_numpy().max(axis=1, initial=0),
        limit=limits.columns[limits.to_numpy().argmax(axis=1)],
    )


def _outran_its_weights(table: pd.DataFrame) -> pd.Series:
    """Which profiled calls were too quick for their weights or KV cache to have come from DRAM.

    Those ran in a loop. Inside a model, only the activations can be in L2.
    """
    sizes = table.reindex(columns=["K", "seq", "kv_len"])
    weights = (table["N"] * sizes["K"] * table["stored_bytes"]).where(table["op"] == "gemm")
    kv_cache = table["moved"].where((sizes["seq"] == 1) & sizes["kv_len"].notna())
    from_dram = weights.fillna(kv_cache)
    too_quick = physics.outran_dram(from_dram, table["gpu_time_ms"], table["dram_bytes_per_ms"])
    return (table["timer"] == "profiler") & too_quick


def _fault(row: Row, kernel: str) -> str | None:
    if row["gpu_time_ms"] < row["least_ms"]:
        needs = f"it needs at least {row['least_ms']:.3g} ms, but took {row['gpu_time_ms']:.3g} ms"
        return f"{_sentence(row['limit'])}: {needs}"
    counted = row["dram_bytes"] >= 0 and OPS[row["op"]].kind not in kernel_names.MIXED_KINDS
    if counted and (fault := _traffic_fault(row, kernel)):
        return fault
    if row["blocks"] > 0 and (fault := _grid_fault(row, kernel)):
        return f"{WRONG_GRID}: {fault}"
    return None


def audit(rows: pd.DataFrame, specs: Sequence[GpuSpec] = ()) -> pd.DataFrame:
    """Quarantine the checked rows that cannot be true, and mark as warm those that ran in L2.

    `specs` are GPUs of the rows that the catalog may lack.
    """
    lines, rows = rows.index, rows.reset_index(drop=True)
    wrong_output = rows["correct"].eq(False) if "correct" in rows else False
    unjudged = rows[(rows["status"] == "ok") & (rows["gpu"] != CPU)]
    table = _with_work_and_limits(features.with_specs(unjudged, *specs))
    counted = table["dram_bytes"].notna() | table["blocks"].notna()
    suspects = table[(table["gpu_time_ms"] < table["least_ms"]) | counted]
    suggest = _ShapeSuggester(table)

    reasons: dict[int, str] = {}
    for at, row in zip(suspects.index, suspects.to_dict("records"), strict=True):
        kernel = row["kernel"] if isinstance(row["kernel"], str) else ""
        if fault := _fault(row, kernel):
            reasons[at] = f"{fault}{suggest(row, kernel)}."
    for at in rows.index[wrong_output & (rows["status"] == "ok")]:
        reasons[at] = f"{WRONG_OUTPUT}: its output differed from the reference's."
    warm = table.index[table["dram_bytes"] < _WARM_SHARE * (table["moved"] - table["output_bytes"])]
    warm = warm.union(table.index[_outran_its_weights(table)])
    rows = schema.quarantine(rows, reasons)
    rows = schema.with_cells(rows, "cache", {at: "warm" for at in warm if at not in reasons})
    judged = units.quarantine_wrong_units(features.with_specs(rows, *specs))
    return judged.assign(gpu=rows["gpu"]).set_axis(lines)
