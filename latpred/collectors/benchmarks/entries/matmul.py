"""The entries of `gemm`, `bmm` and `grouped_gemm`."""

from __future__ import annotations

from latpred.collectors.benchmarks.entries import base
from latpred.collectors.benchmarks.entries.base import (
    MAX_FLOPS,
    MAX_VALUES,
    Collector,
    Drawn,
    SizeRandom,
)
from latpred.core.dtypes import DTYPES
from latpred.ops.query import Query
from latpred.ops.triton_matmul import KNOWN_MULTIPLE

_FP8_ALIGNMENT = 16  # of N and K, in elements
_GROUPED_ALIGNMENT_BYTES = 16  # of each row of an operand


def _gemm_limit(query: Query) -> str | None:
    shape = query.shape
    if query.dtype == "fp8":
        if shape["N"] % _FP8_ALIGNMENT or shape["K"] % _FP8_ALIGNMENT:
            return f"torch._scaled_mm needs N and K in multiples of {_FP8_ALIGNMENT}"
        if shape["layout"] != "nt":
            return "torch._scaled_mm takes only the layout nt"
    if query.backend in base.TRITON_BACKENDS and shape["layout"] != "nt":
        return "the Triton kernel takes only the layout nt"
    # Triton compiles every configuration again for other sizes, which would outlast the timeout.
    if query.backend == base.ALL_TILES and any(shape[side] % KNOWN_MULTIPLE for side in "NK"):
        return f"{base.ALL_TILES} needs N and K in multiples of {KNOWN_MULTIPLE}"
    return None


def _grouped_limit(query: Query) -> str | None:
    multiple = int(_GROUPED_ALIGNMENT_BYTES / DTYPES[query.dtype].element_bytes)
    if query.shape["N"] % multiple or query.shape["K"] % multiple:
        return f"torch._grouped_mm needs N and K in multiples of {multiple} in {query.dtype}"
    return None


def _draw_gemm(rng: SizeRandom) -> Drawn:
    """One of the three products of a linear layer."""
    dtype = rng.one_of(bf16=70, fp16=5, tf32=9, fp32=7, fp8=9)
    quantised = DTYPES[dtype].quantised
    layout = "nt" if quantised else rng.one_of(nt=56, nn=22, tn=22)
    tokens, inputs = rng.count(65536), rng.width(32768)
    outputs = rng.choice(base.VOCABULARIES) if rng.chance(0.06) else rng.width(65536)
    if layout != "nt" and tokens < 64:
        tokens *= 128  # nobody trains on so few
    M, N, K = {
        "nt": (tokens, outputs, inputs),
        "nn": (tokens, inputs, outputs),
        "tn": (outputs, inputs, tokens),
    }[layout]
    most_values = MAX_VALUES * (1 if DTYPES[dtype].element_bytes == 4 else 3.6)
    if MAX_FLOPS[dtype] < 2 * M * N * K or most_values < M * K + N * K + M * N:
        return None
    shape = {"dtype": dtype, "M": M, "N": N, "K": K, "layout": layout}
    if quantised:
        # Its weight is drawn in 16 bits first.
        return shape | {"quantize_input": rng.chance(0.5)} if N * K < 2 * MAX_VALUES else None
    return shape | {"bias": layout == "nt" and rng.chance(0.25)}


def _draw_bmm(rng: SizeRandom) -> Drawn:
    """Mostly the products of attention that is written out, and of its backward pass."""
    dtype, bs = rng.one_of(bf16=65, fp16=5, tf32=15, fp32=15), max(2, rng.count(4096))
    seq, dim = rng.count(4096), rng.choice([32, 48, 64, 64, 80, 96, 128, 128, 256, 512])
    keys = seq if rng.chance(0.6) else rng.count(8192)
    layer = (seq, rng.width(4096), rng.width(4096))
    M, N, K = rng.choice([(seq, keys, dim), (seq, dim, keys), (dim, keys, seq), layer])
    flops, values = 2 * bs * M * N * K, bs * (M * K + N * K + M * N)
    if min(N, K) < 8 or flops > MAX_FLOPS[dtype] / 2 or values > MAX_VALUES:
        return None
    layout = rng.one_of(nn=4, nt=4, tn=2)
    return {"dtype": dtype, "bs": bs, "M": M, "N": N, "K": K, "layout": layout}


def _draw_grouped_gemm(rng: SizeRandom) -> Drawn:
    groups, M = rng.choice([4, 8, 16, 32, 64, 128, 256]), rng.count(131072)
    N, K = rng.log_uniform(256, 16384, 128), rng.log_uniform(256, 8192, 128)
    flops, values = 2 * M * N * K, groups * N * K + M * (N + K)
    if M < 8 or flops > 0.6 * MAX_FLOPS["bf16"] or values > 2.7 * MAX_VALUES:
        return None
    return {"dtype": "bf16", "groups": groups, "M": M, "N": N, "K": K}


_MODULE = f"{base.BENCHMARKS}.matmul"

COLLECTORS = {
    "gemm": Collector(
        _MODULE,
        {"torch": (*base.FLOATS, "tf32", "fp8")} | base.TRITON | {base.ALL_TILES: ("bf16", "fp16")},
        _gemm_limit,
        honours=("bias", "layout", "quantize_input"),
        draw=_draw_gemm,
        share=150,
    ),
    "bmm": Collector(
        _MODULE, {"torch": (*base.FLOATS, "tf32")}, honours=("layout",), draw=_draw_bmm, share=20
    ),
    "grouped_gemm": Collector(
        _MODULE, base.EAGER, _grouped_limit, honours=(), draw=_draw_grouped_gemm, share=5
    ),
}
