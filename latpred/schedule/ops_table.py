"""Priced kernels as a DataFrame: the `ops` of a result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from latpred.ops import FIELDS, OPS
from latpred.schedule.interval import Part
from latpred.schedule.kernel import Kernel, describe_shape
from latpred.schedule.pricing import PricedKernel, Prices, as_part

# Those of every table. The ops' fields follow.
_COLUMNS = (
    *("name", "op", "shape", "dtype", "count", "per_call_ms", "gpu_time_ms", "low_ms", "high_ms"),
    *("share", "pricing", "source", "support", "in_range", "bound", "flops", "bytes", "remark"),
    "notes",
)
# Columns of these kinds of field keep their type although some cells are empty.
_COLUMN_TYPES = {
    "size": (pd.arrays.IntegerArray, np.int64),
    "count": (pd.arrays.IntegerArray, np.int64),
    "flag": (pd.arrays.BooleanArray, np.bool_),
}


def ops_table(prices: Prices) -> pd.DataFrame:
    """A row for each kernel. Times, FLOPs and bytes are those of all its calls together."""
    if not prices.rows:
        return pd.DataFrame(columns=_COLUMNS)
    rows = [_row(priced, prices.total_ms) for priced in prices.rows]
    names = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)])
    return pd.DataFrame({name: _column(name, rows) for name in names}, copy=False)


def parts_of_table(ops: pd.DataFrame) -> Iterator[Part]:
    """Some rows of that table, as `Interval.total` takes them."""
    names = ("op", "per_call_ms", "gpu_time_ms", "low_ms", "high_ms")
    parts = zip(*(ops[name].tolist() for name in names), strict=True)
    return map(as_part, ops["pricing"], parts)


def _row(priced: PricedKernel, total_ms: float) -> dict[str, Any]:
    kernel, calls, answer = priced
    summed = ("gpu_time_ms", "low_ms", "high_ms", "flops", "bytes")
    return {
        **{key: getattr(kernel, key) for key in ("name", "op", "dtype", "pricing")},
        **{key: getattr(answer, key) for key in ("source", "support", "in_range", "bound")},
        **{key: calls * getattr(answer, key) for key in summed},
        "shape": describe_shape(kernel),
        "count": calls,
        "per_call_ms": answer.gpu_time_ms,
        "share": priced.time_ms / total_ms,
        # Drop a "priced as" remark where the user's own measurement answered.
        "remark": "" if kernel.price_as and answer.source == "measured" else kernel.remark,
        "notes": tuple(answer.notes),
        # A learned op's fields may be of other kinds than ours of the same name.
        **{key: value for key, value in kernel.shape if key in FIELDS and _is_ours(kernel)},
    }


def _is_ours(kernel: Kernel) -> bool:
    return kernel.pricing != "stand-in" or kernel.op in OPS


def _column(name: str, rows: list[dict[str, Any]]) -> Any:
    kind = name in FIELDS and _COLUMN_TYPES.get(FIELDS[name].kind)
    if not kind:
        return [row.get(name, math.nan) for row in rows]
    array, numbers = kind
    values: Any = np.array([row.get(name, 0) for row in rows], numbers)
    return array(values, mask=np.array([name not in row for row in rows]))
