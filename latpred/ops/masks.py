"""Which keys each query of an attention call sees."""

from __future__ import annotations

from typing import Any

from latpred.core.hardware import Value
from latpred.ops.base import Shape

BACKWARD_PRODUCTS = 2.5  # the backward pass has five matrix products, and the forward two
MOST_DRAFT_TOKENS = 8  # up to this many queries on a cache are speculative decoding


def window(xp: Any, s: Shape) -> Value:
    """The most keys that one query sees."""
    return xp.where(s.window > 0, xp.minimum(s.window, s.kv_len), s.kv_len)


def pairs(xp: Any, s: Shape) -> Value:
    """Query-key pairs of one head. Causal query i of `seq` sees kv_len - seq + i keys."""
    most = window(xp, s)
    short_queries = xp.maximum(most - (s.kv_len - s.seq + 1), 0.0)
    return s.seq * most - s.causal * short_queries * (short_queries + 1) / 2


def kv_bytes(xp: Any, s: Shape) -> Value:
    keys = xp.minimum(s.kv_len, window(xp, s) + s.seq - 1)
    return 2 * s.bs * s.kv_heads * keys * s.head_dim * s.kv_dtype


def cached_kv_bytes(xp: Any, s: Shape) -> Value:
    """Those of earlier steps. A prompt's own keys, and an encoder's, were just written."""
    has_cache = (s.causal > 0) | (s.seq < 2)
    return xp.where(has_cache, kv_bytes(xp, s) * (1 - s.seq / s.kv_len), 0.0)


def is_banded(s: Shape) -> Value:
    """Whether a window hides keys that the kernel is given. A decode just reads fewer."""
    return (s.window > 0) & (s.window < s.kv_len) & (s.seq > 1)
