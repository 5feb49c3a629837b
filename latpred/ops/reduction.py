"""`reduction`: a sum, or any like it, along one side of a matrix."""

from __future__ import annotations

from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import streaming
from latpred.ops.base import Constant, Constants, Cost, Field, Op, Shape, Work
from latpred.ops.norms import ROW_FIELDS
from latpred.ops.streaming import StreamingKernel

_LONGEST_FOR_A_WARP = 8192  # a longer row gets a whole block of sixteen warps
_WARPS, _WARP_THREADS = 16, 32
_LONGEST_COLUMN_WALK = 256  # blocks share the rows of a taller matrix


class Reduction(Op):
    """`over="hidden"` leaves a value for each row, and `over="rows"` one for each column."""

    name = "reduction"
    kind = "elementwise"
    fields = (*ROW_FIELDS, Field("over", "choice", "hidden", choices=("hidden", "rows")))
    family_fields = ("hidden",)
    pools_dtypes = True
    constants = streaming.CONSTANTS | {
        "floor_us": Constant(2.0, 0.6, 30.0, "Time of the smallest kernel", sd=0.5),
        "row_latency": Constant.near(2.0, "Clocks for each value of a lone warp's row"),
        "row_clocks": Constant.near(55.0, "Issue cost of a row"),
        "value_clocks": Constant.near(0.08, "Issue cost of a value"),
        "column_floors": Constant(1.4, 0.5, 5.0, "Floor of a sum down the columns"),
        "column_latency": Constant.near(60.0, "Clocks for each row, going down a column"),
        "column_clocks": Constant.near(0.13, "Issue cost of a value, going down a column"),
        "merge_latency": Constant.near(100.0, "Clocks to merge, for the root of the rows"),
    }

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        outputs = xp.where(s.over > 0, s.hidden, s.rows)
        return Work(s.rows * s.hidden, (s.rows * s.hidden + outputs) * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        down = s.over > 0
        warps = xp.where(s.hidden < _LONGEST_FOR_A_WARP, xp.maximum(_WARPS / s.rows, 1.0), _WARPS)
        walk = xp.minimum(s.rows, _LONGEST_COLUMN_WALK) * k.column_latency
        # Rows that are shorter than a warp share one.
        row_clocks = k.row_clocks * xp.minimum(s.hidden / _WARP_THREADS, 1.0)
        kernel = StreamingKernel(
            blocks=s.rows,
            latency_clocks=xp.where(
                down, walk + xp.sqrt(s.rows) * k.merge_latency, s.hidden / warps * k.row_latency
            ),
            issue_clocks=xp.where(
                down, s.hidden * k.column_clocks, row_clocks + s.hidden * k.value_clocks
            ),
            warm_bytes=self.work(xp, s, hw.element_bytes).bytes,
            floors=xp.where(down, k.column_floors, 1.0),
        )
        return streaming.cost(xp, [kernel], hw, k, s.hidden)
