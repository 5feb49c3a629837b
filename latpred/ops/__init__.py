"""The registry of ops."""

from __future__ import annotations

from latpred.errors import QueryError, suggest
from latpred.ops.all_reduce import AllReduce
from latpred.ops.attention import Attention
from latpred.ops.base import Field, Op
from latpred.ops.matmul import Bmm, Gemm
from latpred.ops.moe import Moe
from latpred.ops.vector import VECTOR_OPS

OPS: dict[str, Op] = {
    op.name: op for op in (Gemm(), Bmm(), Attention(), *VECTOR_OPS, Moe(), AllReduce())
}

# A name means the same kind of value in every op that has it.
FIELDS: dict[str, Field] = {field.name: field for op in OPS.values() for field in op.fields}

_BY_SPELLING = {name.replace("_", ""): op for name, op in OPS.items()}


def resolve_op(name: object) -> Op:
    """The op of that name, in any case, with or without its underscore."""
    op = _BY_SPELLING.get(str(name).strip().lower().replace("_", "").replace("-", ""))
    if op is None:
        raise QueryError(f"Unknown op {name!r}. {suggest(name, OPS)}")
    return op
