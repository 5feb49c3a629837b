"""The entry of `attention`."""

from __future__ import annotations

from latpred.collectors.benchmarks.entries import base
from latpred.collectors.benchmarks.entries.base import (
    MAX_FLOPS,
    MAX_VALUES,
    Collector,
    Drawn,
    SizeRandom,
)
from latpred.core.catalog import CPU
from latpred.core.dtypes import DTYPES
from latpred.ops.query import Query

_HALVES = tuple(name for name in base.FLOATS if DTYPES[name].element_bytes == 2)
# SDPA's backends that a query can name, with the dtypes of each.
SDPA_BACKENDS = {"flash": _HALVES, "cudnn": _HALVES, "efficient": base.FLOATS}
TRAINING_FIELDS = ("backward", "mask", "dropout")

_MAX_HEAD_DIM = 256  # of flash and of our Triton kernel, where a tile holds whole heads


def _window_limit(query: Query) -> str | None:
    shape = query.shape
    if not 0 < shape["window"] < shape["kv_len"]:
        return None
    if any(shape[name] for name in TRAINING_FIELDS):
        return "no collector has a sliding window with a mask, dropout or the backward pass"
    if shape["seq"] > 1 and not shape["causal"]:
        return "no collector has a sliding window without a causal mask"
    if shape["seq"] > 1 and query.backend != "triton" and query.gpu != CPU:
        return "SDPA has no sliding-window prefill kernel, though the backend triton has"
    return None


def _backend_limit(query: Query) -> str | None:
    shape, backend = query.shape, query.backend
    if backend in SDPA_BACKENDS and query.gpu == CPU:
        return f"the backend {backend} needs a GPU"
    if backend in ("triton", "flash") and shape["head_dim"] > _MAX_HEAD_DIM:
        return f"the {backend.capitalize()} kernel holds heads of at most {_MAX_HEAD_DIM}"
    if backend == "triton" and any(shape[name] for name in TRAINING_FIELDS):
        return "the Triton kernel has no mask, dropout or backward pass"
    if backend == "flash" and shape["mask"]:
        return "flash takes no mask tensor"
    if backend == "cudnn" and shape["causal"] and 1 < shape["seq"] < shape["kv_len"]:
        return "torch gives cudnn no causal mask that is aligned at the lower right"
    if query.gpu == CPU and shape["dropout"]:
        return "the CPU has no fused attention with dropout"
    return None


def _limit(query: Query) -> str | None:
    shape = query.shape
    if shape["kv_dtype"] != query.dtype:
        return "no collector reads a KV cache of another dtype than the queries"
    if shape["mask"] and shape["causal"] and shape["seq"] > 1:
        return "SDPA takes a mask tensor or is causal, not both; give causal=false"
    return _backend_limit(query) or _window_limit(query)


def _draw_heads(rng: SizeRandom, backend: str) -> tuple[int, int, int]:
    """The numbers of query and KV heads, and their size."""
    heads = rng.choice([2, 4, 6, 8, 12, 12, 14, 16, 16, 20, 24, 28, 32, 32, 40, 48, 64, 128])
    group = rng.choice([size for size in (2, 3, 4, 5, 6, 7, 8, 16) if heads % size == 0])
    if backend == "efficient" or rng.chance(0.45):
        group = 1
    unusual = rng.choice([32, 40, 48, 72, 80, 96, 112, 160, 192, 256, 256])
    return heads, heads // group, unusual if rng.chance(0.3) else rng.choice([64, 128])


def _draw_lengths(rng: SizeRandom, use: str) -> tuple[int, int, bool]:
    """`seq`, `kv_len` and `causal`."""
    length = rng.log_uniform(32, 32768, rng.choice([1, 64, 128]))
    if use in ("decode", "chunk"):
        seq = 1 if use == "decode" else rng.choice([2, 3, 4, 5, 8, 16, rng.log_uniform(16, 2048)])
        return seq, length + seq, True
    causal = rng.chance(0.55)
    cross = not causal and rng.chance(0.2)
    return length, rng.log_uniform(32, 4096) if cross else length, causal


def _draw(rng: SizeRandom) -> Drawn:
    backend = rng.one_of(flash=24, cudnn=14, efficient=9, torch=2)
    use = rng.one_of(prefill=45, backward=37, decode=12, chunk=8 * (backend == "flash"))
    dtype = rng.one_of(bf16=60, fp16=5, fp32=35 * (backend == "efficient"))
    bs, backward = rng.count(256), use == "backward"
    heads, kv_heads, dim = _draw_heads(rng, backend)
    seq, keys, causal = _draw_lengths(rng, use)
    mask = backend != "flash" and not causal and rng.chance(0.4)

    # A few queries cost as much as a tile of 16.
    flops = 4 * bs * heads * dim * max(seq, 16) * keys / (2 if causal and seq == keys else 1)
    most_flops = min(MAX_FLOPS[dtype], 5e11 if backend == "efficient" else 1.5e12)
    values = 2 * bs * dim * (seq * heads + keys * kv_heads) * (3 if backward else 1)
    if flops * (2.5 if backward else 1) > most_flops:
        return None
    if values + mask * bs * seq * keys > 2 * MAX_VALUES:
        return None
    dropout = use in ("prefill", "backward") and rng.chance(0.15)
    return (
        {"dtype": dtype, "backend": backend, "bs": bs, "seq": seq, "kv_len": keys}
        | {"n_heads": heads, "kv_heads": kv_heads, "head_dim": dim, "causal": causal}
        | {"backward": backward, "mask": mask, "dropout": dropout}
    )


COLLECTORS = {
    "attention": Collector(
        f"{base.BENCHMARKS}.attention",
        base.EAGER | base.TRITON | SDPA_BACKENDS,
        _limit,
        honours=("kv_len", "kv_heads", "causal", "window", "kv_dtype", *TRAINING_FIELDS),
        draw=_draw,
        share=47,
        first_capability={"flash": 8.0, "cudnn": 8.0},
    )
}
