"""`attention` for inference, on the SDPA backend that torch would choose or on Triton.

Its operands are contiguous. `sdpa` builds every other attention, laid out as a model has it.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from latpred.collectors.benchmarks import base, sdpa
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Unsupported, Variant
from latpred.collectors.benchmarks.entries.attention import TRAINING_FIELDS
from latpred.collectors.benchmarks.failures import is_refusal
from latpred.collectors.benchmarks.sdpa import FUSED
from latpred.ops.query import Query


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    shape = query.shape
    if query.backend in FUSED or any(shape[name] for name in TRAINING_FIELDS):
        return sdpa.build(query, inputs)
    bs, seq, head_dim, causal = (shape[name] for name in ("bs", "seq", "head_dim", "causal"))
    window = min(shape["window"] or shape["kv_len"], shape["kv_len"])
    # A server keeps no key that has left every query's window.
    keys = min(shape["kv_len"], window + seq - 1)
    q = inputs.normal(bs, shape["n_heads"], seq, head_dim)
    k, v = (inputs.normal(bs, shape["kv_heads"], keys, head_dim) for _ in "kv")
    # Keys written by this very step are activations; a cache from earlier steps is cold.
    activations = [q, k, v] if shape["kv_len"] <= seq else [q]
    operands = sdpa.Operands(q, k, v, mask=None, causal=causal, dropout=False, window=window)
    check = functools.partial(sdpa.check_output, operands)

    if query.backend == "triton":
        from latpred.collectors.benchmarks.triton_kernels import attention

        configs = attention.configs(seq * q.shape[1] // k.shape[1], head_dim, q.element_size())
        variants = base.triton_variants(attention.launch, configs, q, k, v, causal, window)
        return Benchmark(variants, activations, check)
    backend, variant = _pin(q, k, v, _mask_arguments(q, keys, causal, window))
    return Benchmark([variant], activations, check, lambda: sdpa_kernel(backend))


def _mask_arguments(q: Tensor, keys: int, causal: bool, window: int) -> dict[str, Any]:
    seq = q.shape[2]
    # `is_causal` aligns top-left, which would show a decoding query one key instead of all.
    if not causal or seq == 1:
        return {}
    if seq == keys <= window:
        return {"is_causal": True}
    if q.device.type == "cpu":
        return {"attn_mask": sdpa.visible(torch.arange(seq), seq, keys, window)}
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
    attend = F.scaled_dot_product_attention
    for backend in backends:
        yield backend, "native", functools.partial(attend, q, k, v, **arguments)
        if group > 1:
            # For a backend without grouped heads: each KV head is a batch, broadcast by stride 0.
            keys, values = (kv.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for kv in (k, v))
            grouped = q.view(-1, group, *q.shape[2:])
            yield backend, "broadcast", functools.partial(attend, grouped, keys, values, **mask)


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
