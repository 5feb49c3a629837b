"""The project's own measurements, which ship with the package: torch's kernels at random shapes."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from latpred.core import paths
from latpred.measurements import features
from latpred.measurements.sources.base import Rows, finish
from latpred.ops import FIELDS

ORIGIN = "latpred"

_INDEX_BYTES = 8


def _as_elementwise(t: pd.DataFrame) -> dict[str, tuple[Any, Any, Any, Any]]:
    """For each call that has no op of its own: its pattern, values, bytes in and bytes out."""
    size = features.element_bytes(t["dtype"])
    backward = t["backward"].fillna(False).to_numpy(bool)
    image = t["bs"] * t["channels"] * t["height"] * t["width"]
    numel = t["numel"].fillna(t["rows"] * t["hidden"]).fillna(image).astype(float)
    whole = numel * size
    # A 3 x 3 pool of stride 2 keeps an index beside each of its outputs.
    pooled = (t["bs"] * t["channels"] * ((t["height"] + 1) // 2) * ((t["width"] + 1) // 2)).astype(
        float
    )
    pooled_bytes = pooled * (size + _INDEX_BYTES)
    table_bytes = (t["vocab"] * t["hidden"]).astype(float) * size

    def by_pass(forward: tuple[Any, ...], gradient: tuple[Any, ...]) -> Any:
        return tuple(np.where(backward, b, a) for a, b in zip(forward, gradient, strict=True))

    return {
        **dict.fromkeys(["tanh", "scale"], ("contiguous", numel, whole * (1 + backward), whole)),
        "fill": ("contiguous", numel, 0, whole),
        "copy": ("memcpy", numel, whole, whole),
        "cast": ("cast", numel, whole, numel * np.where(size == 4, 2, 4)),
        **dict.fromkeys(
            ["add_broadcast", "mul_broadcast", "split_heads"], ("strided", numel, whole, whole)
        ),
        "transpose": (
            "transposed",
            numel,
            whole,
            whole,
        ),
        "cat": ("concat", 2 * numel, 2 * whole, 2 * whole),
        "dropout": by_pass(
            ("dropout", numel, whole, whole + numel), ("contiguous", numel, whole + numel, whole)
        ),
        "embedding": by_pass(
            ("gather", numel, whole, whole),
            ("scatter", np.maximum(numel, table_bytes / size), whole, table_bytes),
        ),
        "max_pool2d": by_pass(
            ("pool", numel, whole, pooled_bytes), ("pool_backward", numel, pooled_bytes, whole)
        ),
        "group_norm": by_pass(
            ("group_norm", numel, whole, whole), ("group_norm_backward", numel, 2 * whole, whole)
        ),
    }


def read(table: pd.DataFrame) -> Rows:
    """A table as `data/kernels.parquet`. Calls without an op of their own go to the general ops."""
    call = table["op"].astype(object)
    rows = table[["gpu", "dtype", "backend", "gpu_time_ms", "kernel"]].assign(op=call)
    rows = rows.join(table[table.columns.intersection(list(FIELDS))].astype(object))
    for name, values in _as_elementwise(table).items():
        general = dict(zip(("pattern", "numel", "bytes_in", "bytes_out"), values, strict=True))
        general_rows = pd.DataFrame(general | {"op": "elementwise"}, table.index)
        rows.loc[call == name, list(general_rows)] = general_rows[call == name]
    # A view with a side of one is contiguous after all.
    rows.loc[table["kernel"].str.startswith("Memcpy") & rows["pattern"].notna(), "pattern"] = (
        "memcpy"
    )
    rows["over"] = call.map({"sum_rows": "rows", "sum_hidden": "hidden"})
    rows["algorithm"] = call.where(call.isin(["adamw", "sgd"]))
    rows.loc[rows["over"].notna(), "op"] = "reduction"
    rows.loc[rows["algorithm"].notna(), "op"] = "optimizer"
    return finish(rows.assign(origin=ORIGIN, timer="profiler", cache="cold"), Counter())


def read_packaged() -> Rows:
    return read(pd.read_parquet(paths.packaged("_data") / "kernels.parquet"))
