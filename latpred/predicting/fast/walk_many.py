"""LLVM code that sums the trees for a block of rows, with a row in each bit of a vector.

For every threshold it first finds the set of rows that exceed it. A split then divides the set that
reaches it with two instructions, whatever the rows are.
"""

from __future__ import annotations

from latpred.predicting.fast import llvm_text
from latpred.predicting.fast.llvm_text import LoopVariable, constants, each, load, loop, store
from latpred.predicting.fast.packed import INPUT_GROUP, MOST_LEAVES, ByRow

BLOCK_ROWS = 512  # the bits of an AVX-512 register; a set of rows is one such vector
_SET_BYTES = BLOCK_ROWS // 8

_WORDS = BLOCK_ROWS // 64
_SET = f"<{_WORDS} x i64>"
_EVERY_ROW = constants("i64", _WORDS, -1)
_BYTES = "<64 x i8>"
_TREES_AT_A_TIME = 8  # whose leaves are added up before a row's sum goes back to memory


def _find_sets() -> str:
    """For one feature: in `%sets`, at each rank, the rows that have that rank or a higher one."""
    begin = f"""
  %row# = add i64 %first_row, #
  {load("input#", "double", "%column", "%row#")}
  %base# = mul i64 %feature, %row_length"""
    # The rows of one search are the bits of one byte.
    indicator = "\n".join(
        f"""
  %set{at} = getelementptr {_SET}, ptr %own_sets, i64 %rank{at}
  {load(f"byte{at}", "i8", f"%set{at}", "%byte")}
  %marked{at} = or i8 %byte{at}, {1 << at}
  store i8 %marked{at}, ptr %byte{at}.at"""
        for at in range(INPUT_GROUP)
    )
    rank_rows = f"%first_row = mul i64 %byte, {INPUT_GROUP}{llvm_text.search(begin)}{indicator}"
    accumulate = f"""
  %rank = sub i64 %top, %down
  {load("exactly", _SET, "%own_sets", "%rank")}
  %higher.next = or {_SET} %higher, %exactly
  store {_SET} %higher.next, ptr %exactly.at, align 1"""
    return f"""
  {load("column", "ptr", "%columns", "%feature")}
  {load("count", "i64", "%counts", "%feature")}
  {load("first", "i64", "%firsts", "%feature")}
  %own_sets = getelementptr {_SET}, ptr %sets, i64 %first
  %top = sub i64 %count, 1
  {loop("clear", "%count", store("zeroinitializer", _SET, "%own_sets", "%clear", "cleared"))}
  {loop("byte", str(_SET_BYTES), rank_rows)}
  {loop("down", "%count", accumulate, LoopVariable("higher", _SET, "zeroinitializer"))}"""


def _divide_rows() -> str:
    """For one tree: in `%reach`, the rows that reach each place."""
    fields = "\n".join(
        f"{load(f'{name}.word', 'i32', '%its', at)}\n%{name} = zext i32 %{name}.word to i64"
        for at, name in enumerate(("test", "left", "right"))
    )
    split = f"""
  %its = getelementptr [3 x i32], ptr %own_splits, i64 %split
  {fields}
  {load("here", _SET, "%at_splits", "%split")}
  {load("exceeding", _SET, "%sets", "%test")}
  %going_right = and {_SET} %here, %exceeding
  %going_left = xor {_SET} %here, %going_right
  {store("%going_left", _SET, "%reach", "%left", "left.at")}
  {store("%going_right", _SET, "%reach", "%right", "right.at")}"""
    return f"""
  {load("size", "i64", "%sizes", "%tree")}
  %first_split = mul i64 %tree, %most_splits
  %own_splits = getelementptr [3 x i32], ptr %splits, i64 %first_split
  store {_SET} {_EVERY_ROW}, ptr %at_splits
  {loop("split", "%size", split)}"""


def _number_leaves() -> str:
    """For one tree: in `%own_numbers`, a byte for each row with the number of its leaf.

    The rows of the odd leaves have the lowest bit set. Then leaves merge in pairs for the next bit.
    """
    pair = f"""
  %pair_sets = getelementptr [2 x {_SET}], ptr %reach, i64 %pair
  {load("even", _SET, "%pair_sets", 0)}
  {load("odd", _SET, "%pair_sets", 1)}
  %odds.next = or {_SET} %odds, %odd
  %merged = or {_SET} %even, %odd
  {store("%merged", _SET, "%reach", "%pair", "merged.at")}"""
    spread = f"""
  {load("word#", "i64", "%plane", "#")}
  %flags# = bitcast i64 %word# to <64 x i1>
  %raised# = or {_BYTES} %number#, %weight
  %number#.next = select <64 x i1> %flags#, {_BYTES} %raised#, {_BYTES} %number#"""
    bit = f"""
  %unpaired = add i64 %last, 1
  {store("zeroinitializer", _SET, "%reach", "%unpaired", "unpaired.at")}
  %last.next = lshr i64 %last, 1
  %pairs = add i64 %last.next, 1
  {loop("pair", "%pairs", pair, LoopVariable("odds", _SET, "zeroinitializer"))}
  store volatile {_SET} %odds, ptr %plane
  {each(spread, _WORDS)}
  %weight.next = add {_BYTES} %weight, %weight"""
    numbers = (LoopVariable(f"number{at}", _BYTES, "zeroinitializer") for at in range(_WORDS))
    weight = LoopVariable("weight", _BYTES, constants("i8", 64, 1))
    return f"""
  %zeros = call i64 @llvm.ctlz.i64(i64 %size, i1 false)
  %bits = sub i64 64, %zeros
  {loop("bit", "%bits", bit, LoopVariable("last", "i64", "%size"), weight, *numbers)}
  {each(store("%number#", _BYTES, "%own_numbers", "#", "number#.at"), _WORDS)}"""


def _add_leaves() -> str:
    """For a few trees: add their leaves' values to each row's total."""
    row_of_values = """
  %tree.# = add i64 %first_tree, #
  %first_leaf# = mul i64 %tree.#, %leaves
  %values# = getelementptr i64, ptr %values, i64 %first_leaf#"""
    lines = [load("total0", "i64", "%totals", "%row")]
    lines.append("%row_numbers = getelementptr i8, ptr %numbers, i64 %row")
    for at in range(_TREES_AT_A_TIME):
        lines += [
            load(f"leaf{at}", "i8", "%row_numbers", at * BLOCK_ROWS),
            f"%wide{at} = zext i8 %leaf{at} to i64",
            load(f"value{at}", "i64", f"%values{at}", f"%wide{at}"),
            f"%total{at + 1} = add i64 %total{at}, %value{at}",
        ]
    lines.append(f"store i64 %total{_TREES_AT_A_TIME}, ptr %total0.at")
    return each(row_of_values, _TREES_AT_A_TIME) + loop("row", str(BLOCK_ROWS), "\n".join(lines))


def scratch_bytes(forest: ByRow) -> int:
    """The room that `@walk` works in. A thread's stack may be too small for it."""
    sets = 2 * MOST_LEAVES + int(forest.counts.sum())
    return sets * _SET_BYTES + (_TREES_AT_A_TIME + 8) * BLOCK_ROWS


def source() -> str:
    """`@walk(blocks, columns, forest, scratch, sums)`, for a `ByRow`'s header.

    `columns` holds each feature's address, and is advanced.
    """
    tree = f"""
  %tree = add i64 %first_tree, %member
  %own_numbers = getelementptr [{BLOCK_ROWS} x i8], ptr %numbers, i64 %member
  {_divide_rows()}{_number_leaves()}"""
    trees = loop("member", str(_TREES_AT_A_TIME), tree) + _add_leaves()
    advance = f"""
  %further = getelementptr double, ptr %column, i64 {BLOCK_ROWS}
  store ptr %further, ptr %column.at"""
    finish = f"""
  {load("whole", "i64", "%totals", "%done")}
  %units = sitofp i64 %whole to double
  %sum = fmul double %units, %unit
  {store("%sum", "double", "%block_sums", "%done", "sum.at")}"""
    block = f"""
  {loop("feature", "%features", _find_sets() + advance)}
  {loop("reset", str(BLOCK_ROWS), store("0", "i64", "%totals", "%reset", "reset.at"))}
  {loop("first_tree", "%trees", trees, step=_TREES_AT_A_TIME)}
  %block_sums = getelementptr [{BLOCK_ROWS} x double], ptr %sums, i64 %block
  {loop("done", str(BLOCK_ROWS), finish)}"""
    return f"""{llvm_text.SEARCH_DECLARATIONS}
declare i64 @llvm.ctlz.i64(i64, i1)
define void @walk(i64 %blocks, ptr %columns, ptr %forest, ptr %reach, ptr %sums) {{
  %plane = alloca {_SET}, align 64
  %numbers = getelementptr [{2 * MOST_LEAVES} x {_SET}], ptr %reach, i64 1
  %totals = getelementptr [{_TREES_AT_A_TIME * BLOCK_ROWS} x i8], ptr %numbers, i64 1
  %sets = getelementptr [{BLOCK_ROWS} x i64], ptr %totals, i64 1
  {llvm_text.read_header(ByRow)}
  %most_splits = sub i64 %leaves, 1
  %at_splits = getelementptr {_SET}, ptr %reach, i64 %leaves
  {loop("block", "%blocks", block)}
  ret void
}}"""
