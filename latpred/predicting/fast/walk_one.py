"""LLVM code that sums the trees for one row of inputs, with a tree in each lane of a vector.

Following a pointer in every lane would need a gather, which is slow on many processors. So the
nodes are read in order, a round of slots at a time, and each lane keeps the one that it is at.
"""

from __future__ import annotations

import math

from latpred.predicting.fast import llvm_text
from latpred.predicting.fast.llvm_text import (
    LoopVariable,
    constants,
    each,
    load,
    loop,
    splat,
    store,
)
from latpred.predicting.fast.packed import (
    INPUT_GROUP,
    MOST_FEATURES,
    ROUND_SLOTS,
    TREE_GROUP,
    ByTree,
)

_LANES = 16  # 32-bit words in an AVX-512 register
_VECTORS = TREE_GROUP // _LANES
_FEATURE_STEP = 2 * _LANES  # one instruction looks a feature up among this many

_WORDS, _FLAGS, _POINTERS = (f"<{_LANES} x {kind}>" for kind in ("i32", "i1", "ptr"))
_PERMUTE = "@llvm.x86.avx512.vpermi2var.d.512"
_GATHER = f"@llvm.masked.gather.v{_LANES}i32.v{_LANES}p0"


def _all(value: int) -> str:
    return constants("i32", _LANES, value)


def _rank_inputs() -> str:
    """Fill `%ranks`, shifted so that they can be compared with whole nodes."""
    begin = f"""
  %feature# = add i64 %first, #
  {load("input#", "double", "%inputs", "%feature#")}
  %base# = mul i64 %feature#, %row_length"""
    keep = f"""
  %shifted# = shl i64 %rank#, %rank_shift
  %narrow# = trunc i64 %shifted# to i32
  {store("%narrow#", "i32", "%ranks", "%feature#", "kept#")}"""
    body = llvm_text.search(begin) + each(keep, INPUT_GROUP)
    return loop("first", "%features", body, step=INPUT_GROUP)


def _look_up(p: str, tables: int) -> str:
    """From `%{p}node` to `%{p}rank`: in `tables` pairs of registers, or with none from memory."""
    lines = [f"%{p}feature = and {_WORDS} %{p}node, %feature_mask"]
    if not tables:
        everywhere = constants("i1", _LANES, "true")
        return f"""{lines[0]}
  %{p}rank.at = getelementptr i32, ptr %ranks, {_WORDS} %{p}feature
  %{p}rank = call {_WORDS} {_GATHER}(
    {_POINTERS} %{p}rank.at, i32 4, {_FLAGS} {everywhere}, {_WORDS} undef)"""
    for at in range(tables):
        pair = f"{_WORDS} %table{2 * at}, {_WORDS} %{p}node, {_WORDS} %table{2 * at + 1}"
        best = f"%{p}rank" if at == tables - 1 else f"%{p}best{at}"
        lines.append(f"{f'%{p}found{at}' if at else best} = call {_WORDS} {_PERMUTE}({pair})")
        if at:
            lines += [
                f"%{p}in{at} = icmp uge {_WORDS} %{p}feature, {_all(_FEATURE_STEP * at)}",
                f"{best} = select {_FLAGS} %{p}in{at}, "
                f"{_WORDS} %{p}found{at}, {_WORDS} %{p}best{at - 1}",
            ]
    return "\n".join(lines)


def _round(p: str, slots: range, nodes: str, at: str, end: str, tables: int) -> str:
    """Each lane whose slot, `at`, is below `end` goes to a child. Sets `%{p}next`.

    Names start with `p`, and `#` is the vector.
    """
    lines = [f"%{p}own = getelementptr {_WORDS}, ptr {nodes}, i64 #"]
    lines += [load(f"{p}slot{slot}", _WORDS, f"%{p}own", slot * _VECTORS) for slot in slots]
    choices, bit = [f"%{p}slot{slot}" for slot in slots], 1
    while len(choices) > 1:
        lines.append(f"%{p}bit{bit} = and {_WORDS} {at}, {_all(bit)}")
        lines.append(f"%{p}odd{bit} = icmp ne {_WORDS} %{p}bit{bit}, zeroinitializer")
        pairs = list(zip(choices[::2], choices[1::2], strict=True))
        choices = [f"{even}.or" for even, _ in pairs]
        lines += [
            f"{even}.or = select {_FLAGS} %{p}odd{bit}, {_WORDS} {odd}, {_WORDS} {even}"
            for even, odd in pairs
        ]
        bit *= 2
    chosen = "\n".join(lines)
    return f"""{chosen}
  %{p}node = bitcast {_WORDS} {choices[0]} to {_WORDS}
  {_look_up(p, tables)}
  %{p}above = icmp ugt {_WORDS} %{p}rank, %{p}node
  %{p}shift = select {_FLAGS} %{p}above, {_WORDS} %right_shift, {_WORDS} %left_shift
  %{p}shifted = lshr {_WORDS} %{p}node, %{p}shift
  %{p}child = and {_WORDS} %{p}shifted, %child_mask
  %{p}here = icmp ult {_WORDS} {at}, {end}
  %{p}next = select {_FLAGS} %{p}here, {_WORDS} %{p}child, {_WORDS} {at}"""


def _add_leaves() -> str:
    """From the lanes' last places to `%sum.next`."""
    add = f"""
  {load("place#", "i32", "%places", "#")}
  %wide# = zext i32 %place# to i64
  {load("value#", "i64", "%leaf_row#", "%wide#")}"""
    lines = [each(store("%at#", _WORDS, "%places", "#", "left#"), _VECTORS)]
    lines.append("%behind = sub i64 0, %slots")
    lines.append("%leaf_row0 = getelementptr i64, ptr %group_values, i64 %behind")
    for tree in range(TREE_GROUP):
        total = "%sum.next" if tree == TREE_GROUP - 1 else f"%sum{tree + 1}"
        lines += [
            add.replace("#", str(tree)),
            f"{total} = add i64 %sum{tree or ''}, %value{tree}",
            f"%leaf_row{tree + 1} = getelementptr i64, ptr %leaf_row{tree}, i64 %leaves",
        ]
    return "\n".join(lines)


def _group(tables: int) -> str:
    at, lines = _all(1), []
    for first in (1, 2, 4):
        name, slots = f"top{first}.#.", range(first, 2 * first)
        lines.append(
            each(_round(name, slots, "%group_nodes", at, _all(2 * first), tables), _VECTORS)
        )
        at = f"%{name}next"
    one_round = _round("at#.", range(ROUND_SLOTS), "%round_nodes", "%at#", "%end.next", tables)
    later = f"""
  %round_nodes = getelementptr [{ROUND_SLOTS * TREE_GROUP} x i32], ptr %group_nodes, i64 %round
  %end.next = add {_WORDS} %end, {_all(ROUND_SLOTS)}
  {each(one_round, _VECTORS)}"""
    places = (LoopVariable(f"at{v}", _WORDS, at.replace("#", str(v))) for v in range(_VECTORS))
    end = LoopVariable("end", _WORDS, _all(ROUND_SLOTS))
    top = "\n".join(lines)
    return f"""
  {load("count", "i64", "%rounds", "%group")}
  %slots = mul i64 %count, {ROUND_SLOTS}
  {top}
  {loop("round", "%count", later, end, *places, start=1)}
  {_add_leaves()}
  %group_nodes.next = getelementptr [{TREE_GROUP} x i32], ptr %group_nodes, i64 %slots
  %group_values.next = getelementptr [{TREE_GROUP} x i64], ptr %group_values, i64 %leaves"""


def _in_lanes(name: str, value: str) -> str:
    return f"%{name}.word = trunc i64 {value} to i32\n" + splat(
        name, "i32", _LANES, f"%{name}.word"
    )


def source(width: int, avx512: bool) -> str:
    """`double @walk(inputs, forest)`, for a `ByTree`'s header.

    `width` is the number of its inputs.
    """
    tables = max(math.ceil(width / _FEATURE_STEP), 1) if avx512 else 0
    carried = (
        LoopVariable("sum", "i64", "0"),
        LoopVariable("group_nodes", "ptr", "%nodes"),
        LoopVariable("group_values", "ptr", "%values"),
    )
    return f"""{llvm_text.SEARCH_DECLARATIONS}
{f"declare {_WORDS} {_PERMUTE}({_WORDS}, {_WORDS}, {_WORDS})" if avx512 else ""}
declare {_WORDS} {_GATHER}({_POINTERS}, i32, {_FLAGS}, {_WORDS})
define double @walk(ptr %inputs, ptr %forest) {{
  %ranks = alloca [{MOST_FEATURES} x i32], align 64
  %places = alloca [{TREE_GROUP} x i32], align 64
  {llvm_text.read_header(ByTree)}
  %right_bit = add i64 %feature_bits, %child_bits
  %rank_shift = add i64 %right_bit, %child_bits
  {_rank_inputs()}
  {each(load("table#", _WORDS, "%ranks", "#"), 2 * tables)}
  {_in_lanes("left_shift", "%feature_bits")}
  {_in_lanes("right_shift", "%right_bit")}
  %feature_limit = shl i64 1, %feature_bits
  %feature_ones = sub i64 %feature_limit, 1
  {_in_lanes("feature_mask", "%feature_ones")}
  %child_limit = shl i64 1, %child_bits
  %child_ones = sub i64 %child_limit, 1
  {_in_lanes("child_mask", "%child_ones")}
  {loop("group", "%groups", _group(tables), *carried)}
  %units = sitofp i64 %sum to double
  %total = fmul double %units, %unit
  ret double %total
}}"""
