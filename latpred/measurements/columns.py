"""A user's own columns in a table: which hold tuning parameters, and notes on the unused ones."""

from __future__ import annotations

import re
from collections.abc import Collection

import pandas as pd

from latpred.core.dtypes import find_dtype
from latpred.core.text import name_key
from latpred.errors import QueryError
from latpred.measurements import schema
from latpred.ops import FIELDS, resolve_op

# What `predict_many` and `featurize` add to a table.
_ANSWERS = ("measured_ms", "low_ms", "high_ms", "source", "support", "in_range", "notes")
_FEATURES = ("flops", "bytes", "intensity", "bound", "tile_m", "tile_n", "waves", "analytic_ms")
# The parameters that an autotuner varies, as Triton's and CUTLASS's users spell them.
_TUNING = re.compile(
    r"(block|tile|cta|warp|cluster|group)(size|shape)?[mnk]|[bt][mnk]|tile(size|shape)?|blockdim.?"
    r"|(num|n)?(warps|stages|ctas)|threadsperblock|unroll(factor)?|splitk(slices)?"
    r"|wavespereu|maxnreg|kpack"
)
_CONFIGURATION = re.compile(r"config(uration)?|cfg|blocks?")  # with cells such as 64x64x32
# Only in capitals, as Triton writes them. In lower case, a block may be a layer or a cache's page.
_CONSTANT = re.compile(r"(BLOCK|TILE).*")
# These tell one repeat from another, or restate its result.
_BOOKKEEPING = re.compile(
    r"(trial|run|rep|repeat|repetition|iter|iteration|sample|step|seed|row|layer)"
    r"(s|id|idx|no|index)?|i|id|idx|index|column\d+|unnamed\d*|notes?|comments?|remarks?"
    r"|host(name)?|rank|device(id|index)?|(min|max|p\d\d)(ms|us)?|[mun]s"
    r"|(?!runtime$).*(time|date|flop|tops|gbs|gbps|bandwidth|throughput|speedup|latency|std|mean"
    r"|median).*"
)


def own_names(names: Collection[str]) -> list[str]:
    """Those of a table's columns that are the user's, and not latpred's."""
    ours = {*schema.known_columns(), *_ANSWERS, *(_FEATURES if "analytic_ms" in names else ())}
    return [name for name in names if str(name).removeprefix("input_") not in ours]


def is_tuning(name: object) -> bool:
    return bool(_TUNING.fullmatch(name_key(name)) or _CONSTANT.fullmatch(str(name)))


def is_bookkeeping(name: object) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name_key(name)))


def _lists_parameters(column: pd.Series) -> bool:
    """Whether its first cell is a whole configuration, such as "BLOCK_M: 64, num_warps: 4"."""
    first = column.iloc[0] if len(column) else None
    if not isinstance(first, str):
        return False
    is_tile = _CONFIGURATION.fullmatch(name_key(column.name)) and re.search(r"\d+x\d+", first[:500])
    return bool(is_tile) or any(map(is_tuning, re.findall(r"(\w+)\W? ?[:=]", first[:500])))


def tuning(table: pd.DataFrame) -> list[str]:
    """The columns that hold the configuration of a kernel of the user's own."""
    return [
        name
        for name in own_names(table.columns)
        if is_tuning(name) or _lists_parameters(table[name])
    ]


def stray_field_notes(cells: pd.DataFrame) -> list[str]:
    """A note for each column that is another op's field, such as a GEMM's `bs`, and is filled."""
    notes = []
    for name, rows in cells.groupby(cells["op"].astype(str)) if "op" in cells else ():
        try:
            op = resolve_op(name)
        except QueryError:  # the schema reports it, with its line
            continue
        for column in rows.columns.intersection(list(FIELDS)).difference(op.field_names):
            if count := int(rows[column].notna().sum()):
                where = f"{count:,} row{'s' * (count > 1)}"
                notes.append(f"The column {column} was not used in {where}: {op.name} lacks it.")
    return notes


def unused_note(table: pd.DataFrame, name: str) -> str:
    """The note on a column of the user's own in a table of queries."""
    note = f"The column {name} was not used: no op has such a field."
    if name in tuning(table):
        return f"{note} The times are not those of that configuration: see `rank` and `learn`."
    cells = table[name].dropna().astype(str).unique()
    names_dtypes = len(cells) and all(map(find_dtype, cells))
    return f"{note} To set the dtype, name it dtype." if names_dtypes else note


def unused_notes(table: pd.DataFrame) -> list[str]:
    return [unused_note(table, name) for name in own_names(table.columns)]
