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
    element_bytes = features.element_bytes(t["dtype"])
    backward = t["backward"].fillna(False).to_numpy(bool)
    image = t["bs"] * t["channels"] * t["height"] * t["width"]
    numel = t["numel"].fillna(t["rows"] * t["hidden"]).fillna(image).astype(float)
    size_bytes = numel * element_bytes
    # A 3 x 3 pool of stride 2 keeps an index beside each of its outputs.
    pooled_area = ((t["height"] + 1) // 2) * ((t["width"] + 1) // 2)
    pooled = (t["bs"] * t["channels"] * pooled_area).astype(float)
    pooled_bytes = pooled * (element_bytes + _INDEX_BYTES)
    table_bytes = (t["vocab"] * t["hidden"]).astype(float) * element_bytes

    def by_pass(forward: tuple[Any, ...], gradient: tuple[Any, ...]) -> Any:
        return tuple(np.where(backward, b, a) for a, b in zip(forward, gradient, strict=True))

    return {
        **dict.fromkeys(
            ["tanh", "scale"], ("contiguous", numel, size_bytes * (1 + backward), size_bytes)
        ),
        "fill": ("contiguous", numel, 0, size_bytes),
        "copy": ("memcpy", numel, size_bytes, size_bytes),
        "cast": ("cast", numel, size_bytes, numel * np.where(element_bytes == 4, 2, 4)),
        **dict.fromkeys(
            ["add_broadcast", "mul_broadcast", "split_heads"],
            ("strided", numel, size_bytes, size_bytes),
        ),
        "transpose": ("transposed", numel, size_bytes, size_bytes),
        "cat": ("concat", 2 * numel, 2 * size_bytes, 2 * size_bytes),
        "dropout": by_pass(
            ("dropout", numel, size_bytes, size_bytes + numel),
            ("contiguous", numel, size_bytes + numel, size_bytes),
        ),
        "embedding": by_pass(
            ("gather", numel, size_bytes, size_bytes),
            ("scatter", np.maximum(numel, table_bytes / element_bytes), size_bytes, table_bytes),
        ),
        "max_pool2d": by_pass(
            ("pool", numel, size_bytes, pooled_bytes),
            ("pool_backward", numel, pooled_bytes, size_bytes),
        ),
        "group_norm": by_pass(
            ("group_norm", numel, size_bytes, size_bytes),
            ("group_norm_backward", numel, 2 * size_bytes, size_bytes),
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
    copied = table["kernel"].str.startswith("Memcpy") & rows["pattern"].notna()
    rows.loc[copied, "pattern"] = "memcpy"
    rows["over"] = call.map({"sum_rows": "rows", "sum_hidden": "hidden"})
    rows["algorithm"] = call.where(call.isin(["adamw", "sgd"]))
    rows.loc[rows["over"].notna(), "op"] = "reduction"
    rows.loc[rows["algorithm"].notna(), "op"] = "optimizer"
    return finish(rows.assign(origin=ORIGIN, timer="profiler", cache="cold"), Counter())


def read_packaged() -> Rows:
    return read(pd.read_parquet(paths.packaged("_data") / "kernels.parquet"))
