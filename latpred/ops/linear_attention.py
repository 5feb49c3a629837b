"""Linear attention with a matrix of state for each head, as in the gated delta net."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, streaming
from latpred.ops.base import Constant, Constants, Cost, Field, FitHints, Op, Shape, Work
from latpred.ops.streaming import StreamingKernel

_CHUNK = 64  # tokens that the scan handles with matrix products, between updates of the state
_STATE_BYTES = 4
_CONV_TAPS = 4


class _Stage(NamedTuple):
    """Where the fitted constants of one kernel start."""

    floors: float
    passes: float  # traffic over the least
    value_clocks: float  # issue cost of a value of a token


_STAGES = {
    "recurrence": _Stage(floors=2.5, passes=1.1, value_clocks=1.0),
    "scan": _Stage(floors=20.0, passes=5.0, value_clocks=1.0),
    "conv_update": _Stage(floors=2.0, passes=1.2, value_clocks=0.5),
    "conv": _Stage(floors=3.0, passes=1.3, value_clocks=0.3),
}


def _channels(s: Shape) -> Value:
    """The channels of one token's query, key and value."""
    return 2 * s.kv_heads * s.head_dim + s.n_heads * s.v_dim


class LinearAttention(Op):
    """`stage` is the scan, or the causal convolution before it. Projections are left out."""

    name = "linear_attention"
    kind = "attention"
    fields = (
        Field("bs"),
        Field("seq"),
        Field("n_heads", maximum=2**16),
        Field("kv_heads", same_as="n_heads", maximum=2**16),
        Field("head_dim", maximum=2**16),
        Field("v_dim", default=128, maximum=2**16),
        Field("stage", "choice", "scan", choices=("scan", "conv")),
    )
    family_fields = ("n_heads", "kv_heads")
    variants = ("the decode recurrence", "the scan", "the decode convolution", "the convolution")
    grows_into: ClassVar = {0: (1,), 2: (3,)}
    pools_dtypes = True
    fit_hints = FitHints(backends_disagree=True)
    constants = {
        **streaming.CONSTANTS,
        **formula_parts.constants_by_case(_STAGES),
        "chunk_latency": Constant.near(3000.0, "Clocks of each step of the scan, in turn"),
    }

    def variant(self, s: Shape) -> Value:
        return 1 * (s.seq > 1) + 2 * (s.stage > 0)

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield s.n_heads % s.kv_heads != 0, "kv_heads={kv_heads} must divide n_heads={n_heads}."

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        conv, state = s.stage > 0, s.n_heads * s.head_dim * s.v_dim
        outputs = xp.where(conv, _channels(s), s.n_heads * s.v_dim)
        kept = xp.where(conv, (_CONV_TAPS - 1) * _channels(s) * element_bytes, state * _STATE_BYTES)
        moved = (
            s.seq * (_channels(s) + outputs) * element_bytes + xp.where(s.seq > 1, 1.0, 2.0) * kept
        )
        flops = s.seq * xp.where(conv, 2 * _CONV_TAPS * _channels(s), 6 * state)
        return Work(s.bs * flops, s.bs * moved)

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        # The state may be 16-bit.
        flops, moved = self.work(xp, s, element_bytes)
        return Work(flops, moved / 2)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        own = formula_parts.of_case(xp, _STAGES, xp.where(s.seq > 1, 1.0, 0.0) + 2 * s.stage, k)
        scan = (s.seq > 1) & (s.stage < 1)
        tokens = xp.where(scan, xp.ceil(s.seq / _CHUNK) * _CHUNK, s.seq)
        kernel = StreamingKernel(
            blocks=s.bs * s.n_heads,
            latency_clocks=xp.where(scan, tokens / _CHUNK * k.chunk_latency, 1.0),
            issue_clocks=tokens * _channels(s) / s.n_heads * own.value_clocks,
            warm_bytes=own.passes * self.work(xp, s, hw.element_bytes).bytes,
            floors=own.floors,
        )
        return streaming.cost(xp, [kernel], hw, k, s.v_dim, async_mma=hw.async_mma)
