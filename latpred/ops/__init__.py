"""Each op's fields and formulas, and the registry of ops.

`base` says what an op declares, and `query` checks a question against it. The pieces that several
ops' formulas share are in `formula_parts`, `tiling`, `streaming`, `fused`, `masks` and `windows`.
`aten/` is the one map from torch's operators to these ops. `triton_matmul` and `triton_block` price
a product in a configuration that the caller chooses.
"""

from __future__ import annotations

from collections.abc import Iterable

from latpred.errors import QueryError, suggest
from latpred.ops.attention import Attention
from latpred.ops.base import Field, Op
from latpred.ops.batch_norm import BatchNorm, InstanceNorm
from latpred.ops.collectives import COLLECTIVES
from latpred.ops.conv import Conv, Conv2d
from latpred.ops.elementwise import ELEMENTWISE_OPS
from latpred.ops.embedding_bag import EmbeddingBag
from latpred.ops.group_norm import GroupNorm
from latpred.ops.linear_attention import LinearAttention
from latpred.ops.matmul import Bmm, Gemm, GroupedGemm
from latpred.ops.mla import Mla
from latpred.ops.moe import Moe
from latpred.ops.norms import LayerNorm, RmsNorm
from latpred.ops.optimizer import OptimizerStep
from latpred.ops.pool import Pool
from latpred.ops.recurrent import Recurrent
from latpred.ops.reduction import Reduction
from latpred.ops.softmax import Softmax

OPS: dict[str, Op] = {}
# A name means the same kind of value in every op that has it.
FIELDS: dict[str, Field] = {}

_BY_SPELLING: dict[str, Op] = {}


def spelling_of(name: object) -> str:
    """Names that differ only in case, underscores or hyphens are the same op's."""
    return str(name).strip().lower().replace("_", "").replace("-", "")


def register(op: Op) -> Op:
    """Make `op` known to queries, tables, training and calibration."""
    spelling = spelling_of(op.name)
    if spelling in _BY_SPELLING:
        raise ValueError(f"An op named {op.name} is registered already.")
    if "floor_us" not in op.constants:
        raise ValueError(f"{op.name} needs the constant floor_us, the time of its smallest kernel.")
    OPS[op.name] = _BY_SPELLING[spelling] = op
    for field in op.fields:
        FIELDS.setdefault(field.name, field)
    return op


def with_neighbours(names: Iterable[str]) -> list[str]:
    """The ops, and those whose rows they may learn from too."""
    return list(dict.fromkeys(op for name in names for op in (name, *OPS[name].neighbours)))


def find_op(name: object) -> Op | None:
    return _BY_SPELLING.get(spelling_of(name))


def resolve_op(name: object) -> Op:
    """As `find_op`, but an unknown name is an error. A learned op is not among these."""
    op = find_op(name)
    if op is None:
        raise QueryError(f"Unknown op {name!r}. {suggest(name, OPS)}")
    return op


for _op in (
    *(Gemm(), Bmm(), GroupedGemm(), Attention(), Mla(), LinearAttention(), Conv2d()),
    *(LayerNorm(), RmsNorm(), BatchNorm()),
    Softmax("softmax", is_log=False, neighbours=("log_softmax", "layer_norm", "rms_norm")),
    Softmax("log_softmax", is_log=True, neighbours=("softmax",)),
    *ELEMENTWISE_OPS,
    *(Reduction(), OptimizerStep(), Moe()),
    *COLLECTIVES,
    *(Conv(), Pool(), InstanceNorm(), GroupNorm(), EmbeddingBag(), Recurrent()),
):
    register(_op)
