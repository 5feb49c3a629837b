"""`scaled_dot_product_attention`, and the fused operators that it chooses among."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from latpred.core.backends import SDPA
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, find_rule, rule

ANY_FUSED = "aten::_scaled_dot_product_fused_attention_overrideable"
_RAGGED = "attention with ragged sequences, which are not recorded"
_FORWARD_LAUNCHES, _BACKWARD_LAUNCHES = 2, 4  # with the kernels that prepare and finish


@rule("aten::scaled_dot_product_attention(q, k, v, mask, dropout, causal)", wrapper=True)
@rule(
    "aten::_scaled_dot_product_efficient_attention(q, k, v, mask, _, dropout, causal)",
    "aten::_scaled_dot_product_cudnn_attention(q, k, v, mask, _, dropout, causal)",
    "aten::_scaled_dot_product_fused_attention_overrideable(q, k, v, mask, dropout, causal)",
    "aten::_cudnn_attention_forward(q, k, v, mask, _, _, _, _, _, dropout, causal)",
    "aten::_scaled_dot_product_efficient_attention_backward(grad, q, k, v, mask, _, _, _, _, "
    "dropout, _, causal)",
    "aten::_scaled_dot_product_cudnn_attention_backward(grad, q, k, v, _, _, _, _, mask, _, _, _, "
    "_, dropout, causal)",
    "aten::_scaled_dot_product_fused_attention_overrideable_backward(grad, q, k, v, mask, _, _, _, "
    "_, _, _, _, dropout, causal)",
    "aten::_cudnn_attention_backward(grad, q, k, v, _, _, _, _, mask, _, _, _, _, dropout, causal)",
)
def attention(call: AtenCall) -> Match:
    return _attention(call, top_left=True)


def _attention(call: AtenCall, *, top_left: bool, heads_first: bool = True) -> Match:
    """`top_left` says which corner a causal mask starts from; our op's starts bottom-right."""
    q, k, v = (call.tensor(name).sizes for name in "qkv")
    if min(map(len, (q, k, v))) < 2:
        raise Unusable("inputs of an unexpected rank")
    heads, tokens = (-3, -2) if heads_first else (-2, -3)
    (n_heads, seq), (kv_heads, kv_len) = (((1, *x)[heads], (1, *x)[tokens]) for x in (q, k))
    causal, window, masked, stands_for = call.args.get("causal"), 0, call.has("mask"), ""
    if masked:
        mask = call.tensor("mask")
        band = mask.causal_window if mask.sizes[-2:] == (seq, kv_len) else None
        causal, window = band is not None, band or 0
        # A kernel that is given its window as a mask skips none of the blocks outside it.
        masked = band is None or (0 < window < kv_len and seq > 1)
    elif not isinstance(causal, bool) and seq > 1:
        raise Unusable("attention whose causality is not recorded (torch 2.1 and later record it)")
    elif causal and (kv_len < seq or (top_left and kv_len > seq)):
        # The keys past the last query are never read.
        causal, kv_len = kv_len > seq, min(kv_len, seq)
        stands_for = "causal attention that is aligned top-left"
    if len(q) != 4:
        stands_for = stands_for or "attention on tensors that are not 4-D"
    if k != v or (k[0], k[-1]) != (q[0], q[-1]) or n_heads % kv_heads:
        differing = "attention whose queries, keys and values differ in width or batch"
        stands_for = stands_for or differing
    shape = {
        "bs": max(math.prod(q[:-3]), math.prod(k[:-3])),
        "seq": seq,
        "kv_len": kv_len,
        "n_heads": n_heads,
        "kv_heads": min(kv_heads, n_heads),
        "head_dim": max(q[-1], v[-1]),
        # One query sees every key under either flag, so decode takes the op's default.
        "causal": bool(causal) or seq == 1,
        "window": window,
    }
    flags = {"backward": call.has("grad"), "mask": masked, "dropout": call.args.get("dropout")}
    return Match(
        "attention",
        call.dtype("q", "k", "v"),
        {**shape, **{name: True for name, value in flags.items() if value}},
        stands_for,
        sdpa=next((name for name in SDPA if name in call.name), None),
        launches=_BACKWARD_LAUNCHES if call.has("grad") else _FORWARD_LAUNCHES,
    )


@rule(
    "aten::_scaled_dot_product_flash_attention(q, k, v, dropout, causal)",
    "aten::_scaled_dot_product_flash_attention_backward(grad, q, k, v, _, _, _, _, _, _, dropout, "
    "causal)",
)
def flash_attention(call: AtenCall) -> Match:
    return _attention(call, top_left=False)


@rule(
    "aten::_flash_attention_forward(q, k, v, q_offsets, k_offsets, _, _, dropout, causal, _, _, "
    "window_left, window_right, used_keys, alibi_slopes, block_table)",
    "aten::_flash_attention_backward(grad, q, k, v, _, _, q_offsets, k_offsets, _, _, dropout, "
    "causal, _, _, _, window_left, window_right)",
)
def flash_attention_tokens_first(call: AtenCall) -> Match:
    left, right = call.args.get("window_left"), call.args.get("window_right")
    if left not in (None, -1) or right not in (None, -1, 0):
        raise Unusable("attention with a two-sided window")
    if any(map(call.has, ("q_offsets", "k_offsets", "used_keys", "alibi_slopes", "block_table"))):
        raise Unusable(_RAGGED)
    return _attention(call, top_left=False, heads_first=False)


@rule(
    "torch_attn::_varlen_attn(q, k, v, offsets, _, _, _, causal, _, window)",
    "torch_attn::_varlen_attn_backward(grad, q, k, v, _, _, offsets, _, _, _, causal, _, _, "
    "window)",
    wrapper=True,
)
def packed_attention(call: AtenCall) -> Match:
    """Flash on sequences that lie end to end. Their lengths are data, so they count as equal."""
    bs = max(1, call.tensor("offsets").numel - 1)
    tensors = {name: call.tensor(name, 3) for name in "qkv"}
    batched = {
        name: Tensor((bs, -(-x.sizes[0] // bs), *x.sizes[1:]), x.dtype)
        for name, x in tensors.items()
    }
    left, right, *_ = *(call.integers("window") if call.args.get("window") else ()), -1, -1
    args = {**call.args, **batched, "causal": bool(call.args.get("causal") or right == 0)}
    found = _attention(call._replace(args=args), top_left=False, heads_first=False)
    window = 0 if left < 0 or right < 0 else left + right + 1
    return found._replace(
        shape={**found.shape, "window": window},
        stands_for="attention on packed sequences, as if of one length",
        sdpa="flash",
    )


def as_backends_call(
    operator: str, args: Sequence[Any], backend: str
) -> tuple[str, tuple[Any, ...]]:
    """A call of `ANY_FUSED` or its backward pass, as one of that backend's own operator."""
    own = operator.replace(ANY_FUSED, f"aten::_scaled_dot_product_{backend}_attention")
    given, wanted = find_rule(operator), find_rule(own)
    assert given and wanted
    named = dict(zip(given.arguments, args, strict=False)) | {"_": None}
    return own, tuple(named[name] for name in wanted.arguments)
