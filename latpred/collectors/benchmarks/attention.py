"""`attention` for inference, on the SDPA backend that torch would choose or on Triton."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from latpred.collectors.benchmarks import base
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Unsupported, Variant, exact
from latpred.collectors.benchmarks.entries.attention import TRAINING_FIELDS
from latpred.collectors.benchmarks.failures import is_refusal
from latpred.collectors.benchmarks.sdpa import FUSED
from latpred.collectors.benchmarks.sdpa import build as build_sdpa
from latpred.ops.query import Query

_CHECKED_QUERIES = 8


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    if query.backend in FUSED or any(shape[name] for name in TRAINING_FIELDS):
        return build_sdpa(query, inputs)
    bs, seq, head_dim, causal = (shape[name] for name in ("bs", "seq", "head_dim", "causal"))
    window = min(shape["window"] or shape["kv_len"], shape["kv_len"])
    # A server keeps no key that has left every query's window.
    keys = min(shape["kv_len"], window + seq - 1)
    q = inputs.normal(bs, shape["n_heads"], seq, head_dim)
    k, v = (inputs.normal(bs, shape["kv_heads"], keys, head_dim) for _ in "kv")
    # Keys written by this very step are activations; a cache from earlier steps is cold.
    activations = [q, k, v] if shape["kv_len"] <= seq else [q]
    check = functools.partial(_check, q, k, v, causal, window)

    if query.backend == "triton":
        from latpred.collectors.benchmarks.triton_kernels import attention

        configs = attention.configs(seq * q.shape[1] // k.shape[1], head_dim, q.element_size())
        variants = base.triton_variants(attention.launch, configs, q, k, v, causal, window)
        return Benchmark(variants, activations, check)
    backend, variant = _pin(q, k, v, _mask_arguments(q, keys, causal, window))
    return Benchmark([variant], activations, check, lambda: sdpa_kernel(backend))


def _visible(positions: Tensor, seq: int, keys: int, window: int) -> Tensor:
    """Which keys the queries at `positions` see under a mask aligned bottom-right."""
    age = (positions + keys - seq)[:, None] - torch.arange(keys)
    return (age >= 0) & (age < window)


def _check(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int, output: Tensor) -> None:
    bs, heads, seq, head_dim = q.shape
    output = output.reshape(q.shape)
    at = base.spread(seq, _CHECKED_QUERIES)
    for batch, head in {(0, 0), (bs // 2, heads // 3), (bs - 1, heads - 1)}:
        kv_head = head * k.shape[1] // heads
        scores = exact(q[batch, head][at]) @ exact(k[batch, kv_head]).T / head_dim**0.5
        if causal:
            scores[~_visible(torch.tensor(at), seq, k.shape[2], window)] = -torch.inf
        expected = scores.softmax(-1) @ exact(v[batch, kv_head])
        # Each query is judged alone: early ones average few keys, and so are far larger.
        for got, wanted in zip(output[batch, head][at], expected, strict=True):
            base.compare(got, got, wanted)
    base.require_finite(output)


def _mask_arguments(q: Tensor, keys: int, causal: bool, window: int) -> dict[str, Any]:
    seq = q.shape[2]
    # `is_causal` aligns top-left, which would show a decoding query one key instead of all.
    if not causal or seq == 1:
        return {}
    if seq == keys <= window:
        return {"is_causal": True}
    if q.device.type == "cpu":
        return {"attn_mask": _visible(torch.arange(seq), seq, keys, window)}
    from torch.nn.attention.bias import causal_lower_right

    return {"attn_mask": causal_lower_right(seq, keys)}


def _attempts(
    q: Tensor, k: Tensor, v: Tensor, mask: dict[str, Any]
) -> Iterator[tuple[SDPBackend, str, Callable[[], Tensor]]]:
    """Each backend and layout to try, starting with the one that torch would choose."""
    group = q.shape[1] // k.shape[1]
    arguments = {**mask, "enable_gqa": group > 1}
    if "attn_mask" in mask:
        # Only these two apply a bottom-right mask without building it.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    else:
        chosen = torch._fused_sdp_choice(q, k, v, **arguments)
        backends = sorted(FUSED.values(), key=lambda backend: backend.value != chosen)
    sdpa = F.scaled_dot_product_attention
    for backend in backends:
        yield backend, "native", functools.partial(sdpa, q, k, v, **arguments)
        if group > 1:
            # For a backend without grouped heads: each KV head is a batch, broadcast by stride 0.
            keys, values = (kv.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for kv in (k, v))
            grouped = q.view(-1, group, *q.shape[2:])
            yield backend, "broadcast", functools.partial(sdpa, grouped, keys, values, **mask)


def _pin(q: Tensor, k: Tensor, v: Tensor, mask: dict[str, Any]) -> tuple[SDPBackend, Variant]:
    with warnings.catch_warnings(action="ignore"):
        for backend, layout, run in _attempts(q, k, v, mask):
            try:
                with sdpa_kernel(backend):
                    run()
            except RuntimeError as error:
                if not is_refusal(error):
                    raise
                continue
            return backend, Variant(run, {"sdpa_backend": backend.name.lower(), "heads": layout})
    raise Unsupported("no fused SDPA backend takes this shape and dtype on this device")
