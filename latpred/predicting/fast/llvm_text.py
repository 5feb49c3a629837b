"""Pieces of LLVM's text that the generated functions share."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from latpred.predicting.fast.packed import INPUT_GROUP


class LoopVariable(NamedTuple):
    """A value that a loop updates. Its body reads `%name`, and sets `%name.next`."""

    name: str
    kind: str
    first: str


def each(template: str, count: int) -> str:
    """The lines once for each number, which takes the place of `#`."""
    return "\n".join(template.replace("#", str(number)) for number in range(count))


def loop(
    index: str, stop: str, body: str, *carried: LoopVariable, start: int = 0, step: int = 1
) -> str:
    """`for %index in range(start, stop, step)`. After it, each carried value is its last."""
    phis = "\n".join(
        f"%{name} = phi {kind} [{first}, %{index}.enter], [%{name}.next, %{index}.again]"
        for name, kind, first in (LoopVariable(index, "i64", str(start)), *carried)
    )
    return f"""
  br label %{index}.enter
{index}.enter:
  br label %{index}.test
{index}.test:
  {phis}
  %{index}.more = icmp slt i64 %{index}, {stop}
  br i1 %{index}.more, label %{index}.body, label %{index}.done
{index}.body:
  {body}
  br label %{index}.again
{index}.again:
  %{index}.next = add i64 %{index}, {step}
  br label %{index}.test
{index}.done:"""


def load(name: str, kind: str, array: str, index: object) -> str:
    """`%name = array[index]`, which lies at `%name.at`."""
    return (
        f"%{name}.at = getelementptr {kind}, ptr {array}, i64 {index}\n"
        f"%{name} = load {kind}, ptr %{name}.at, align 1"
    )


def store(value: str, kind: str, array: str, index: object, label: str) -> str:
    """`array[index] = value`, at `%label`."""
    return (
        f"%{label} = getelementptr {kind}, ptr {array}, i64 {index}\n"
        f"store {kind} {value}, ptr %{label}, align 1"
    )


def splat(name: str, kind: str, lanes: int, value: str) -> str:
    """`%name`, a vector with `value` in every lane."""
    vector = f"<{lanes} x {kind}>"
    return (
        f"%{name}.lane = insertelement {vector} undef, {kind} {value}, i32 0\n"
        f"%{name} = shufflevector {vector} %{name}.lane, {vector} undef, "
        f"<{lanes} x i32> zeroinitializer"
    )


def exactly(number: float) -> str:
    """A double, as its bits: LLVM takes a decimal only if it is exact."""
    return "0x" + struct.pack(">d", number).hex()


def constants(kind: str, lanes: int, value: object) -> str:
    return f"<{', '.join([f'{kind} {value}'] * lanes)}>"


def read_header(layout: Any) -> str:
    """A variable for each field of the layout whose `packed.header` is at `%forest`."""
    kinds = {"Any": "ptr", "int": "i64", "float": "double"}
    return "\n".join(
        load(name, kinds[hint.__forward_arg__], "%forest", at)
        for at, (name, hint) in enumerate(layout.__annotations__.items())
    )


def search(begin: str) -> str:
    """INPUT_GROUP binary searches with no branch, in rows of `%thresholds`.

    `begin` sets `%input#`, and `%base#`, where its row starts. This sets `%rank#`, the count of
    thresholds that the input exceeds.
    """
    halve = f"""
  {load("threshold#", "double", "%middle", "%found#")}
  %above# = fcmp olt double %threshold#, %input#
  %all# = sext i1 %above# to i64
  %gain# = and i64 %all#, %half
  %found#.next = add i64 %found#, %gain#"""
    step = f"""
  %half.next = lshr i64 %half, 1
  %before = sub i64 %half, 1
  %middle = getelementptr double, ptr %thresholds, i64 %before
  {each(halve, INPUT_GROUP)}"""
    found = (LoopVariable(f"found{at}", "i64", f"%base{at}") for at in range(INPUT_GROUP))
    return f"""
  {each(begin, INPUT_GROUP)}
  %first.half = lshr i64 %row_length, 1
  %halvings = call i64 @llvm.cttz.i64(i64 %row_length, i1 true)
  {loop("halving", "%halvings", step, LoopVariable("half", "i64", "%first.half"), *found)}
  {each("%rank# = sub i64 %found#, %base#", INPUT_GROUP)}"""


SEARCH_DECLARATIONS = "declare i64 @llvm.cttz.i64(i64, i1)"
