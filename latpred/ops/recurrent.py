"""`recurrent`: the steps of one direction of one of cuDNN's recurrent layers.

Each step is a product of the last state and the weights, and then a kernel for the gates. The
input's projection and the weights' gradients are one `gemm` each over all the steps, and are not
included.
"""

from __future__ import annotations

from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts
from latpred.ops.base import BACKWARD, Constant, Constants, Cost, Field, FitHints, Op, Shape, Work

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_AMPERES_AGE = 2  # in generations
_LEAST_TILE_ROWS = 32
_GATE_PASSES = 3  # over a step's gates: the projection's, the product's, and what is kept


def _gates(xp: Any, s: Shape) -> Value:
    return formula_parts.pick(xp, s.cell, list(map(float, GATES.values()))) * s.hidden


class Recurrent(Op):
    """`backward` is the gradient of the states alone."""

    name = "recurrent"
    kind = "recurrent"
    fields = (
        *(Field("bs"), Field("seq"), Field("hidden", maximum=2**20)),
        Field("cell", "choice", "lstm", choices=tuple(GATES)),
        BACKWARD,
    )
    family_fields = ("hidden",)
    pools_dtypes = True
    fit_hints = FitHints(hidden_from_trees=("bs", "seq", "hidden", "cell", "backward"))
    constants = {
        "floor_us": Constant(10.0, 1.0, 200.0, "Fixed cost of a call"),
        "step_us": Constant.near(15.0, "Fixed cost of a step, before Ampere"),
        "depth_clocks": Constant.near(30.0, "Latency of each step along K, before Ampere"),
        # No row shows these two. They give what our H100 rows give for the step's two kernels.
        "pipelined_step_us": Constant.near(4.0, "Fixed cost of a step, from Ampere on"),
        "pipelined_depth_clocks": Constant.near(3.0, "Its latency along K, with deep pipelines"),
        "mma_efficiency": Constant(0.7, 0.1, 1.0, "Share of the peak rate in the main loop"),
        "overlap": Constant(2.0, 1.0, 12.0, "Sharpness of max(compute, memory, latency)"),
        **formula_parts.MEMORY_CONSTANTS,
    }

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        gates, states = _gates(xp, s), s.seq * s.bs
        moved = (gates * s.hidden + states * (gates + s.hidden)) * element_bytes
        return Work(2 * states * gates * s.hidden, moved)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        gates, pipelined = _gates(xp, s), hw.generations_old <= _AMPERES_AGE
        # Every step reads the same weights, so L2 keeps those that fit.
        weights = gates * s.hidden * hw.element_bytes
        moved = weights + _GATE_PASSES * s.bs * gates * hw.element_bytes
        cached = moved * formula_parts.l2_share(xp, moved, hw, k)
        memory_us = formula_parts.memory_us(xp, moved, cached, hw, k)
        rows = xp.ceil(s.bs / _LEAST_TILE_ROWS) * _LEAST_TILE_ROWS
        compute_us = 2 * rows * gates * s.hidden / formula_parts.mma_rate(xp, hw, k)
        depth_clocks = xp.where(pipelined, k.pipelined_depth_clocks, k.depth_clocks)
        latency_us = s.hidden * depth_clocks / (hw.clock_ghz * 1e3)
        busy_us = formula_parts.blend(xp, compute_us, memory_us, k.overlap)
        busy_us = formula_parts.blend(xp, busy_us, latency_us, k.overlap)
        fixed_us = xp.where(pipelined, k.pipelined_step_us, k.step_us)
        time_us = k.floor_us + s.seq * (fixed_us + busy_us)
        waves = xp.ceil(gates / 64) * rows / _LEAST_TILE_ROWS / hw.sms
        features = {
            "floor_share": k.floor_us / time_us,
            "fixed_share": fixed_us / (fixed_us + busy_us),
            "latency_share": latency_us / busy_us,
            "compute_over_memory": compute_us / memory_us,
            "tile_waves": waves,
        }
        return Cost(time_us, float(_LEAST_TILE_ROWS), 64.0, waves, features)
