"""`optimizer`: one step of torch's AdamW, or of its SGD with momentum, with all of its launches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import streaming
from latpred.ops.base import MAX_NUMEL, Constant, Constants, Cost, Field, Op, Shape, Work
from latpred.ops.streaming import StreamingKernel

# A block takes one chunk of one tensor. A launch's arguments hold only so many of each.
CHUNK_VALUES = 65536
CHUNKS_PER_LAUNCH = 320
TENSORS_PER_LAUNCH = 48
# Tensors of the parameters' size that a step reads or writes, fused and as foreach's kernels.
_ADAMW_FUSED, _ADAMW_FOREACH, _SGD_FUSED, _SGD_FOREACH = 7.0, 20.0, 5.0, 8.0
FOREACH_PASSES = {"adamw": 8, "sgd": 3}  # the foreach operators that one step calls


class OptimizerStep(Op):
    """`numel` parameters in `tensors` tensors. The state has the parameters' dtype."""

    name = "optimizer"
    kind = "elementwise"
    fields = (
        Field("numel", maximum=MAX_NUMEL),
        Field("tensors"),
        Field("algorithm", "choice", "adamw", choices=("adamw", "sgd")),
        Field("fused", "flag", True),
    )
    family_fields = ("numel",)
    pools_dtypes = True
    constants = streaming.CONSTANTS | {
        "hbm_efficiency": Constant(0.87, 0.3, 1.0, "Share of HBM's peak rate reached", sd=0.12),
        "floor_us": Constant(2.0, 0.6, 30.0, "Time of the smallest launch", sd=0.5),
        "chunk_latency": Constant.near(0.12, "Clocks for each value that a lone block moves"),
        "fused_adamw_gain": Constant(1.4, 0.5, 5.0, "Fused AdamW's latency, for its arithmetic"),
    }

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield s.tensors > s.numel, "tensors={tensors} must be at most numel={numel}, their total."

    def _passes(self, xp: Any, s: Shape) -> Value:
        adamw = xp.where(s.fused > 0, _ADAMW_FUSED, _ADAMW_FOREACH)
        return xp.where(s.algorithm > 0, xp.where(s.fused > 0, _SGD_FUSED, _SGD_FOREACH), adamw)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        flops = xp.where(s.algorithm > 0, 4.0, 12.0) * s.numel
        return Work(flops, self._passes(xp, s) * s.numel * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        chunk = xp.minimum(s.numel / s.tensors, CHUNK_VALUES)
        chunks = s.numel / chunk
        rounds = xp.ceil(xp.maximum(chunks / CHUNKS_PER_LAUNCH, s.tensors / TENSORS_PER_LAUNCH))
        sgd, adamw = FOREACH_PASSES["sgd"], FOREACH_PASSES["adamw"]
        kernels = xp.where(s.fused > 0, 1.0, xp.where(s.algorithm > 0, sgd, adamw))
        gain = xp.where((s.fused > 0) & (s.algorithm < 1), k.fused_adamw_gain, 1.0)
        kernel = StreamingKernel(
            blocks=chunks,
            latency_clocks=rounds * chunk * self._passes(xp, s) * k.chunk_latency * gain,
            issue_clocks=1.0,
            warm_bytes=self.work(xp, s, hw.element_bytes).bytes,
            floors=rounds * kernels + 1,
        )
        return streaming.cost(xp, [kernel], hw, k, chunk)
