"""`layer_norm` and `rms_norm`. In torch, one block of 128 threads handles each row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import fused, streaming
from latpred.ops.base import (
    BACKWARD,
    MAX_NUMEL,
    Constant,
    Constants,
    Cost,
    CostModel,
    Field,
    Op,
    Shape,
    Work,
)
from latpred.ops.streaming import StreamingKernel

ROW_FIELDS = (Field("rows", maximum=MAX_NUMEL), Field("hidden"))

_VECTOR = 4  # values in one load; other widths get scalar kernels
_STEP = 128 * _VECTOR  # values that a block takes at a time
_RESIDENT_BLOCKS = 16
_COLUMNS_PER_BLOCK = 32  # in the kernel that sums the parameters' gradients
_MANY_ROWS = 65536  # beyond this, that kernel shares a narrow tensor's rows among blocks too


def _rereads(xp: Any, s: Shape, row_bytes: Value, hw: Hardware, k: Constants) -> Value:
    """The bytes of a second pass over each row that have left L2 since the first."""
    in_flight = xp.minimum(s.rows, hw.sms * _RESIDENT_BLOCKS) * row_bytes
    return k.reread_share * s.rows * row_bytes * streaming.evicted(xp, in_flight, hw, k)


class TorchNorm(CostModel):
    constants = streaming.CONSTANTS | {
        "row_latency": Constant.near(900.0, "Clocks of a lone row's reduction"),
        "step_latency": Constant.near(950.0, "Clocks of each step along a lone row"),
        # Most cards have only wide rows, which would give these whatever their values leave over.
        "row_clocks": Constant(150.0, 100.0, 180.0, "Issue cost of a row"),
        "mean_row_gain": Constant(1.8, 1.0, 2.0, "A row's cost with a mean to find"),
        "value_clocks": Constant.near(0.2, "Issue cost of a value"),
        "mean_value_gain": Constant(1.6, 1.0, 4.0, "A value's cost with a mean and a bias"),
        "scalar_row_clocks": Constant.near(1400.0, "Issue cost of a row in the scalar kernels"),
        "scalar_value_clocks": Constant.near(1.0, "Issue cost of a value in them"),
        "scalar_floors": Constant(3.0, 1.0, 8.0, "Their floor over that of one kernel"),
        "scalar_latency_gain": Constant(1.8, 0.5, 8.0, "Their latency over the vector kernel's"),
        "reread_share": Constant(1.0, 0.05, 2.0, "Share of an evicted row that is read again"),
    }

    def __init__(self, *, has_mean: bool, tag: str = "") -> None:
        self.has_mean = has_mean
        self.tag = tag

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        row_gain, value_gain = (k.mean_row_gain, k.mean_value_gain) if self.has_mean else (1.0, 1.0)
        scalar = s.hidden % _VECTOR != 0
        row_bytes = s.hidden * hw.element_bytes
        latency = k.row_latency * row_gain + xp.ceil(s.hidden / _STEP) * k.step_latency * value_gain
        vector_issue = k.row_clocks * row_gain + s.hidden * k.value_clocks * value_gain
        scalar_issue = k.scalar_row_clocks + s.hidden * k.scalar_value_clocks
        kernel = StreamingKernel(
            blocks=s.rows,
            latency_clocks=latency * xp.where(scalar, k.scalar_latency_gain, 1.0),
            issue_clocks=xp.where(scalar, scalar_issue, vector_issue),
            warm_bytes=xp.where(scalar, 3.0, 2.0) * s.rows * row_bytes,
            cold_bytes=_rereads(xp, s, row_bytes, hw, k),
            floors=xp.where(scalar, k.scalar_floors, 1.0),
        )
        return streaming.cost(xp, [kernel], hw, k, s.hidden, has_mean=float(self.has_mean))


class TorchNormBackward(CostModel):
    """One kernel for the input's gradient, and one that sums the parameters' down the rows."""

    tag = "backward"
    constants = streaming.CONSTANTS | {
        "step_latency": Constant.near(1100.0, "Clocks of each step along a lone row"),
        "row_clocks": Constant.near(170.0, "Issue cost of a row"),
        "value_clocks": Constant.near(0.3, "Issue cost of a value"),
        "scalar_latency_gain": Constant(1.5, 0.5, 8.0, "Latency of the scalar kernel"),
        "column_latency": Constant.near(5.0, "Clocks for each row, going down a column"),
        "column_clocks": Constant.near(4.0, "Issue cost of a row of a block of columns"),
        "mean_gain": Constant(1.25, 1.0, 3.0, "Cost with a mean and a bias"),
        "shared_rows_floors": Constant(8.0, 1.0, 40.0, "Floor when blocks share the rows"),
        "reread_share": Constant(1.0, 0.05, 2.0, "Share of an evicted row that is read again"),
    }

    def __init__(self, *, has_mean: bool) -> None:
        self.has_mean = has_mean

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        gain = k.mean_gain if self.has_mean else 1.0
        tensor_bytes = s.rows * s.hidden * hw.element_bytes
        scalar_gain = xp.where(s.hidden % _VECTOR != 0, k.scalar_latency_gain, 1.0)
        inputs = StreamingKernel(
            blocks=s.rows,
            latency_clocks=xp.ceil(s.hidden / _STEP) * k.step_latency * scalar_gain,
            issue_clocks=k.row_clocks + s.hidden * k.value_clocks,
            warm_bytes=2 * tensor_bytes,
            cold_bytes=tensor_bytes + _rereads(xp, s, 2 * s.hidden * hw.element_bytes, hw, k),
        )
        columns = xp.ceil(s.hidden / _COLUMNS_PER_BLOCK)
        shared = (s.rows > _MANY_ROWS) & (columns < hw.sms / 2)
        parameters = StreamingKernel(
            blocks=columns,
            latency_clocks=xp.where(shared, 1.0, s.rows * k.column_latency * gain),
            issue_clocks=s.rows * k.column_clocks * gain,
            warm_bytes=2 * tensor_bytes,
            floors=xp.where(shared, k.shared_rows_floors * gain, 1.0),
        )
        features = {"has_mean": float(self.has_mean), "tile_column_waves": columns / hw.sms}
        return streaming.cost(xp, [inputs, parameters], hw, k, s.hidden, **features)


def rowwise_work(s: Shape, flops: int, parameters: int, element_bytes: Value) -> Work:
    """`flops` for each value going forward, and `parameters` vectors of weights and biases."""
    moved = ((2 + s.backward) * s.rows + (1 + s.backward) * parameters) * s.hidden
    return Work(flops * (1 + s.backward) * s.rows * s.hidden, moved * element_bytes)


class LayerNorm(TorchNorm, Op):
    name = "layer_norm"
    kind = "elementwise"
    fields = (*ROW_FIELDS, BACKWARD)
    family_fields = ("hidden",)
    variants = ("the op", "the backward pass")
    neighbours = ("rms_norm", "softmax")
    pools_dtypes = True

    def __init__(self) -> None:
        super().__init__(has_mean=True)

    def variant(self, s: Shape) -> Value:
        return 1 * (s.backward > 0)

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        return TorchNormBackward(has_mean=True) if variant else self

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        return rowwise_work(s, flops=7, parameters=2, element_bytes=element_bytes)


class RmsNorm(Op):
    """With `residual`, it first adds a second input, and writes the sum back too."""

    name = "rms_norm"
    kind = "elementwise"
    fields = (*ROW_FIELDS, Field("residual", "flag", False), BACKWARD)
    family_fields = ("hidden",)
    variants = ("the norm without a residual", "the norm with a fused add", "the backward pass")
    _PLAIN, _FUSED_ADD, _BACKWARD = range(len(variants))
    neighbours = ("layer_norm", "softmax")
    pools_dtypes = True
    constants = fused.CONSTANTS

    def variant(self, s: Shape) -> Value:
        return self._FUSED_ADD * (s.residual > 0) + self._BACKWARD * (s.backward > 0)

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield (
            (s.residual > 0) & (s.backward > 0),
            "residual has no backward pass of its own. Ask for the norm's, and an add.",
        )

    def is_apart(self, backend: object, variant: int) -> bool:
        """Eager torch runs the add as a kernel of its own, where every tuned stack fuses it."""
        unfused = backend == "torch" and variant == self._FUSED_ADD
        return unfused or super().is_apart(backend, variant)

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        if variant == self._BACKWARD:
            return TorchNormBackward(has_mean=False)
        eager = backend == "torch" and variant == self._PLAIN
        return TorchNorm(has_mean=False, tag="eager") if eager else self

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        flops, moved = rowwise_work(s, flops=4, parameters=1, element_bytes=element_bytes)
        added = s.residual * s.rows * s.hidden
        return Work(flops + added, moved + 2 * added * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        return fused.cost(xp, self.work(xp, s, hw.element_bytes).bytes, s.rows, s.hidden, hw, k)
