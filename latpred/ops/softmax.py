"""`softmax` and `log_softmax`. Torch chooses among its kernels by the length of a row.

A short row stays in one warp's registers, padded to a power of two. A longer one gets a block, and
stays in its registers or its shared memory. The longest are read again for each of three passes.
"""

from __future__ import annotations

from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, streaming
from latpred.ops.base import BACKWARD, Constant, Constants, Cost, CostModel, Op, Shape, Work
from latpred.ops.norms import ROW_FIELDS, rowwise_work
from latpred.ops.streaming import StreamingKernel

_LONGEST_IN_WARP, _LONGEST_IN_WARP_BACKWARD = 2048, 1024
_BLOCK_THREADS = 1024
_MOST_REGISTERS = 9  # values that each thread of a block may hold
_SHARED_BYTES = 48 * 1024
_LOAD_BYTES = 16


def _latency(clocks: float, meaning: str) -> Constant:
    """A latency stays near its starting value, as rows with host overhead say little of it."""
    return Constant(clocks, clocks / 1.5, clocks * 1.5, meaning)


_CONSTANTS = streaming.CONSTANTS | {
    "warp_latency": _latency(4.5, "Clocks for each padded value of a lone warp's row"),
    "warp_row_clocks": Constant.near(14.0, "Issue cost of a row in a warp"),
    "warp_value_clocks": Constant.near(0.38, "Issue cost of a padded value in a warp"),
    "block_latency": _latency(2000.0, "Clocks of a lone block's reductions"),
    "block_row_clocks": Constant.near(2000.0, "Issue cost of a row in a block"),
    "shared_latency": _latency(0.35, "Clocks for each value of a row in shared memory"),
    "global_latency": _latency(0.44, "Clocks for each value of a row that is read again"),
    "block_value_clocks": Constant.near(0.44, "Issue cost of a value in a block"),
    "log_cost": Constant(0.65, 0.2, 3.0, "A value's cost in log_softmax, over softmax's"),
    "rereads": Constant(1.8, 0.2, 3.0, "Further passes over a row that has left L2"),
}


def _padded(xp: Any, hidden: Value) -> Value:
    # The small margin keeps an exact power of two from rounding up.
    return xp.power(2.0, xp.ceil(xp.log(hidden) / xp.log(2.0) - 1e-9))


def _in_shared_memory(s: Shape, hw: Hardware) -> Value:
    row_bytes = s.hidden * hw.element_bytes
    return (row_bytes < _SHARED_BYTES) & (row_bytes % _LOAD_BYTES == 0)


def _kernel(
    xp: Any, s: Shape, in_warp: Value, gain: Value, resident: int, hw: Hardware, k: Constants
) -> StreamingKernel:
    """The warp's kernel or the block's, with only the bytes that it reads a second time."""
    padded, shared = _padded(xp, s.hidden), _in_shared_memory(s, hw)
    value_latency = xp.where(shared, k.shared_latency, k.global_latency)
    row_bytes = s.hidden * hw.element_bytes
    gone = streaming.evicted(xp, xp.minimum(s.rows, hw.sms * resident) * row_bytes, hw, k)
    return StreamingKernel(
        blocks=s.rows,
        latency_clocks=xp.where(
            in_warp,
            padded * k.warp_latency * gain,
            k.block_latency + s.hidden * value_latency * gain,
        ),
        issue_clocks=xp.where(
            in_warp,
            k.warp_row_clocks + padded * k.warp_value_clocks * gain,
            k.block_row_clocks + s.hidden * k.block_value_clocks * gain,
        ),
        warm_bytes=2 * s.rows * row_bytes,
        cold_bytes=xp.where(in_warp | shared, 0.0, k.rereads * gone * s.rows * row_bytes),
    )


class SoftmaxBackward(CostModel):
    tag = "backward"
    constants = _CONSTANTS | {
        "warp_latency": _latency(1.5, "Clocks for each padded value of a lone warp's row"),
        "warp_value_clocks": Constant.near(0.15, "Issue cost of a padded value in a warp"),
        "block_row_clocks": Constant.near(400.0, "Issue cost of a row in a block"),
        "shared_latency": _latency(0.2, "Clocks for each value of a row in shared memory"),
        "global_latency": _latency(0.35, "Clocks for each value of a row that is read again"),
        "block_value_clocks": Constant.near(0.2, "Issue cost of a value in a block"),
        "log_cost": Constant(1.8, 0.2, 5.0, "A value's cost in log_softmax, over softmax's"),
        "log_warp_gain": Constant(2.5, 0.5, 10.0, "Its further latency in a lone warp"),
        "rereads": Constant(1.0, 0.2, 3.0, "Further passes over a row that has left L2"),
        "saved_cold_share": Constant(0.8, 0.1, 1.0, "Share of the saved output read from DRAM"),
    }

    def __init__(self, *, is_log: bool) -> None:
        self.is_log = is_log

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        in_warp = s.hidden <= _LONGEST_IN_WARP_BACKWARD
        main = _kernel(xp, s, in_warp, k.log_cost if self.is_log else 1.0, 4, hw, k)
        tensor_bytes = s.rows * s.hidden * hw.element_bytes
        cold = k.saved_cold_share * tensor_bytes
        if self.is_log:
            main = main._replace(
                latency_clocks=main.latency_clocks * xp.where(in_warp, k.log_warp_gain, 1.0),
                warm_bytes=3 * tensor_bytes - cold,
                cold_bytes=main.cold_bytes + cold,
            )
            return streaming.cost(xp, [main], hw, k, s.hidden, is_log=1.0)
        # Torch first multiplies the gradient by the output, in a kernel of its own.
        product = StreamingKernel(
            1.0, 1.0, 1.0, warm_bytes=3 * tensor_bytes - cold, cold_bytes=cold
        )
        kernels = [main._replace(warm_bytes=3 * tensor_bytes), product]
        return streaming.cost(xp, kernels, hw, k, s.hidden, is_log=0.0)


class Softmax(Op):
    kind = "elementwise"
    fields = (*ROW_FIELDS, BACKWARD)
    family_fields = ("hidden",)
    variants = ("the op", "the backward pass")
    pools_dtypes = True
    constants = _CONSTANTS | {
        "register_clocks": Constant.near(800.0, "Issue cost of each value that a thread holds"),
        "register_growth": Constant(0.15, 0.01, 1.0, "Its growth as registers limit the blocks"),
        "register_latency": _latency(700.0, "Clocks for each such value in a lone block"),
    }

    def __init__(self, name: str, *, is_log: bool, neighbours: tuple[str, ...]) -> None:
        self.name = name
        self.is_log = is_log
        self.neighbours = neighbours

    def variant(self, s: Shape) -> Value:
        return 1 * (s.backward > 0)

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        return SoftmaxBackward(is_log=self.is_log) if variant else self

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        return rowwise_work(s, flops=5, parameters=0, element_bytes=element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        in_warp = s.hidden <= _LONGEST_IN_WARP
        gain = k.log_cost if self.is_log else 1.0
        kernel = _kernel(xp, s, in_warp, gain, 2, hw, k)
        held = xp.ceil(s.hidden / _BLOCK_THREADS)
        in_registers = (s.hidden > _LONGEST_IN_WARP) & (held <= _MOST_REGISTERS)
        crowding = 1 + k.register_growth * xp.maximum(held - _MOST_REGISTERS * 2 / 3, 0.0)
        issue = held * k.register_clocks * crowding * xp.sqrt(gain)
        kernel = kernel._replace(
            latency_clocks=xp.where(in_registers, held * k.register_latency, kernel.latency_clocks),
            issue_clocks=xp.where(in_registers, issue, kernel.issue_clocks),
        )
        fill = formula_parts.fill(
            xp, s.hidden, xp.where(in_warp, _padded(xp, s.hidden), _BLOCK_THREADS)
        )
        features = {"is_log": float(self.is_log), "tile_fill": fill}
        return streaming.cost(xp, [kernel], hw, k, s.hidden, **features)
