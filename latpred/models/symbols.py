"""Numbers that write down, as LLVM instructions, whatever arithmetic is done to them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

INTRINSICS = {"ceil": 1, "floor": 1, "sqrt": 1, "log": 1, "exp": 1, "pow": 2}


def _operator(instruction: str, *, swap: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        left, right = (other, self) if swap else (self, other)
        return self.tape.emit(f"{instruction} {operand(left)}, {operand(right)}")

    return apply


class Symbol:
    """A double, or the truth value of a comparison."""

    def __init__(self, tape: Tape, name: str) -> None:
        self.tape = tape
        self.name = name

    __add__ = __radd__ = _operator("fadd double")
    __mul__ = __rmul__ = _operator("fmul double")
    __sub__, __rsub__ = _operator("fsub double"), _operator("fsub double", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv double"), _operator("fdiv double", swap=True)
    __lt__, __gt__ = _operator("fcmp olt double"), _operator("fcmp ogt double")
    __le__, __ge__ = _operator("fcmp ole double"), _operator("fcmp oge double")
    __eq__: Any = _operator("fcmp oeq double")
    __ne__: Any = _operator("fcmp une double")
    __and__, __or__ = _operator("and i1"), _operator("or i1")

    def __neg__(self) -> Symbol:
        return self.tape.emit(f"fneg double {self.name}")

    def __mod__(self, other: Any) -> Any:
        return self - self.tape.floor(self / other) * other

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its inputs; use xp.where")


def operand(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.name
    # LLVM takes a decimal only if it is exact, so constants go as their bits.
    return "0x" + struct.pack(">d", value).hex()


class Tape:
    """The `xp` of a formula that is being compiled. It has the numpy functions that they use."""

    def __init__(self) -> None:
        self._symbols: dict[str, Symbol] = {}
        self.lines: list[str] = []

    def emit(self, instruction: str) -> Symbol:
        """Record an instruction, or reuse its result if it has been recorded before."""
        if instruction not in self._symbols:
            name = f"%v{len(self._symbols)}"
            self._symbols[instruction] = Symbol(self, name)
            self.lines.append(f"{name} = {instruction}")
        return self._symbols[instruction]

    def _address(self, pointer: str, index: int) -> str:
        return self.emit(f"getelementptr double, ptr {pointer}, i64 {index}").name

    def load(self, pointer: str, index: int) -> Symbol:
        return self.emit(f"load double, ptr {self._address(pointer, index)}")

    def store(self, pointer: str, index: int, value: Any) -> None:
        self.lines.append(f"store double {operand(value)}, ptr {self._address(pointer, index)}")

    def _call(self, name: str, *values: Any) -> Symbol:
        arguments = ", ".join(f"double {operand(value)}" for value in values)
        return self.emit(f"call double @llvm.{name}.f64({arguments})")

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if not isinstance(condition, Symbol):
            return a if condition else b
        return self.emit(f"select i1 {condition.name}, double {operand(a)}, double {operand(b)}")

    def maximum(self, a: Any, b: Any) -> Any:
        return self.where(a > b, a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self.where(a < b, a, b)

    def ceil(self, x: Any) -> Symbol:
        return self._call("ceil", x)

    def floor(self, x: Any) -> Symbol:
        return self._call("floor", x)

    def sqrt(self, x: Any) -> Symbol:
        return self._call("sqrt", x)

    def log(self, x: Any) -> Symbol:
        return self._call("log", x)

    def exp(self, x: Any) -> Symbol:
        return self._call("exp", x)

    def power(self, x: Any, y: Any) -> Symbol:
        return self._call("pow", x, y)
