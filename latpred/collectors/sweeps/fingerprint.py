"""What identifies a query from one release to the next, while its op gains fields.

Shards and the names of queued misses are hashes of queries. They hash the fields that release 0.1
had, in its order, and a later field only where it is not at its default.
"""

from __future__ import annotations

import hashlib

from latpred.ops import OPS
from latpred.ops.query import Query, ShapeValue, changed_fields

# The optional fields of release 0.1. This table is part of a stored format, and never changes.
_FIRST_OPTIONAL_FIELDS = {
    "gemm": ("bias",),
    "attention": ("kv_len", "kv_heads", "causal", "window", "kv_dtype"),
    "rms_norm": ("residual",),
    "moe": ("tp", "ep", "skew"),
    "all_reduce": ("link_gbs",),
}


def _first_fields(query: Query) -> dict[str, ShapeValue]:
    optional = _FIRST_OPTIONAL_FIELDS.get(query.op, ())
    named = zip(OPS[query.op].fields, query.values, strict=True)
    return {f.name: value for f, value in named if f.required or f.name in optional}


def lasting_shape(query: Query) -> dict[str, ShapeValue]:
    """The query's shape, as every release that can express it writes it."""
    return _first_fields(query) | dict(sorted(changed_fields(query).items()))


def shard_key(query: Query) -> int:
    """A number that is spread evenly over queries, whatever their GPU and cache state."""
    first = _first_fields(query)
    # 0.1's sweeps meant quantize_input=False, which is not the default, and must stay in place.
    later = [
        (name, value)
        for name, value in lasting_shape(query).items()
        if name not in first and name != "quantize_input"
    ]
    text = repr((query.op, query.dtype, (*first.values(), *later), query.backend))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
