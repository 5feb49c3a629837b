"""The entries of the memory-bound ops: norms, softmax, activations and the general ops."""

from __future__ import annotations

import functools
from collections.abc import Callable

from latpred.collectors.benchmarks.entries import base
from latpred.collectors.benchmarks.entries.base import (
    MAX_TENSOR_VALUES,
    Collector,
    Drawn,
    SizeRandom,
)
from latpred.core.dtypes import DTYPES
from latpred.ops.query import Query

_TRITON_MAX_HIDDEN = 65536  # one program holds a whole row
_MASK_BYTES = 1  # of each value of dropout's mask


def _backward_limit(query: Query) -> str | None:
    if query.shape.get("backward") and query.backend != "torch":
        return f"the backward pass is collected on torch, not on {query.backend}"
    return None


def _norm_limit(query: Query) -> str | None:
    if query.backend == "triton" and query.shape["hidden"] > _TRITON_MAX_HIDDEN:
        return f"the Triton kernel holds rows of at most {_TRITON_MAX_HIDDEN:,}"
    return _backward_limit(query)


def cast_dtype(dtype: str) -> str:
    """What a collected cast converts `dtype` to."""
    return "bf16" if dtype == "fp32" else "fp32"


def _elementwise_calls(dtype: str) -> dict[str, tuple[str, int, int]]:
    """The calls that can stand for `elementwise`: each one's pattern, and bytes in and out a value.

    The other patterns depend on sizes that the op's fields leave out, such as a row's length.
    """
    size, cast_size = (int(DTYPES[name].element_bytes) for name in (dtype, cast_dtype(dtype)))
    return {
        "fill": ("contiguous", 0, size),
        "scale": ("contiguous", size, size),
        "add": ("contiguous", 2 * size, size),
        "masked_scale": ("contiguous", size + _MASK_BYTES, size),
        "copy": ("memcpy", size, size),
        "cast": ("cast", size, cast_size),
        "dropout": ("dropout", size, size + _MASK_BYTES),
    }


def elementwise_call(query: Query) -> str | None:
    """The name of the call that has the query's pattern and moves exactly its bytes."""
    shape = query.shape
    asked = (shape["pattern"], shape["bytes_in"], shape["bytes_out"])
    for name, (pattern, read, written) in _elementwise_calls(query.dtype).items():
        if asked == (pattern, read * shape["numel"], written * shape["numel"]):
            return name
    return None


def _elementwise_limit(query: Query) -> str | None:
    pattern = query.shape["pattern"]
    if all(pattern != known for known, _, _ in _elementwise_calls(query.dtype).values()):
        return f"a {pattern} kernel's time depends on sizes that elementwise does not give"
    return None if elementwise_call(query) else f"no {pattern} call moves exactly those bytes"


def _draw_rows(rng: SizeRandom, vocabulary_share: float = 0.0) -> Drawn:
    rows = rng.count(2**20)
    if rng.chance(vocabulary_share):
        hidden = rng.choice(base.VOCABULARIES)
    else:
        hidden = rng.choice([32, 64, 128, 197, 256]) if rng.chance(0.15) else rng.width(32768)
    if rows * hidden > MAX_TENSOR_VALUES:
        return None
    return {"dtype": rng.one_of(bf16=60, fp16=5, fp32=35), "rows": rows, "hidden": hidden}


def _draw_values(rng: SizeRandom) -> dict[str, int | str]:
    numel = rng.log_uniform(256, MAX_TENSOR_VALUES, rng.choice([1, 64, 1024, 1024]))
    return {"dtype": rng.one_of(bf16=55, fp16=5, fp32=40), "numel": numel}


def _in_either_pass(draw: Callable[[SizeRandom], Drawn]) -> Callable[[SizeRandom], Drawn]:
    def draw_pass(rng: SizeRandom) -> Drawn:
        shape = draw(rng)
        return shape and shape | {"backward": rng.chance(0.45)}

    return draw_pass


def _draw_reduction(rng: SizeRandom) -> Drawn:
    shape = _draw_rows(rng)
    return shape and shape | {"over": rng.choice(["hidden", "rows"])}


def _draw_elementwise(rng: SizeRandom) -> Drawn:
    shape = _draw_values(rng)
    pattern, read, written = rng.choice(list(_elementwise_calls(str(shape["dtype"])).values()))
    numel = int(shape["numel"])
    return shape | {"pattern": pattern, "bytes_in": read * numel, "bytes_out": written * numel}


def _draw_optimizer(rng: SizeRandom) -> Drawn:
    tensors, numel = rng.log_uniform(2, 300), rng.log_uniform(1e5, 2e8, 1024)
    return {"dtype": rng.one_of(fp32=7, bf16=3), "numel": numel // tensors * tensors} | {
        "tensors": tensors,
        "algorithm": rng.one_of(adamw=7, sgd=3),
        "fused": rng.chance(0.5),
    }


_NORM = Collector(
    f"{base.BENCHMARKS}.rowwise",
    base.COMPILED | base.TRITON,
    _norm_limit,
    honours=("backward", "residual"),
    draw=_in_either_pass(_draw_rows),
)
_SOFTMAX = Collector(
    f"{base.BENCHMARKS}.rowwise",
    base.COMPILED,
    _backward_limit,
    honours=("backward",),
    draw=_in_either_pass(functools.partial(_draw_rows, vocabulary_share=0.3)),
)
_BINARY = Collector(
    f"{base.BENCHMARKS}.elementwise", base.COMPILED, honours=(), draw=_draw_values, share=2
)
_ACTIVATION = _BINARY._replace(
    limit=_backward_limit, honours=("backward",), draw=_in_either_pass(_draw_values)
)
_GENERAL = f"{base.BENCHMARKS}.general"

COLLECTORS = {
    "layer_norm": _NORM._replace(share=10),
    "rms_norm": _NORM._replace(share=7),
    "softmax": _SOFTMAX._replace(share=8),
    "log_softmax": _SOFTMAX._replace(share=5),
    **dict.fromkeys(("add", "mul", "silu_mul"), _BINARY),
    **dict.fromkeys(("gelu", "relu", "silu"), _ACTIVATION),
    "elementwise": Collector(
        _GENERAL,
        base.EAGER,
        _elementwise_limit,
        honours=("pattern",),
        draw=_draw_elementwise,
        share=10,
    ),
    "reduction": Collector(_GENERAL, base.EAGER, honours=("over",), draw=_draw_reduction, share=7),
    "optimizer": Collector(
        f"{base.BENCHMARKS}.optimizer",
        {"torch": ("fp32", "bf16")},  # Adam's second moment underflows in fp16
        honours=("tensors", "algorithm", "fused"),
        draw=_draw_optimizer,
    ),
}
