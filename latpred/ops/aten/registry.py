"""How a call is described to a rule, what the rule answers, and where it is registered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

from latpred.core.dtypes import DTYPES
from latpred.ops import OPS
from latpred.ops.aten.tensors import Tensor as Tensor
from latpred.ops.aten.tensors import Unusable as Unusable
from latpred.ops.query import ShapeValue

_INCONSISTENT = "a tensor whose strides do not match its sizes"


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple) and not isinstance(value, Tensor)


def _is_consistent(tensor: Tensor) -> bool:
    return not tensor.strides or len(tensor.strides) == len(tensor.sizes)


class AtenCall(NamedTuple):
    operator: str  # such as "aten::add_"
    args: Mapping[str, Any]  # by the names in the rule's signature; absent or None if not known
    kernels: Sequence[str]  # the names of those that it launched, if it was profiled
    outputs: Sequence[Tensor] = ()  # known of a live call; a trace does not record them
    tf32: bool | None = None  # whether fp32 may use TF32; None leaves it to torch's defaults

    @property
    def name(self) -> str:
        """Without the namespace, and an in-place form by the plain one's name."""
        return self.operator.rpartition("::")[2].removesuffix("_")

    @property
    def in_place(self) -> bool:
        return self.operator.endswith("_") and not self.operator.endswith("__")

    @property
    def engine(self) -> str | None:
        """The serving engine that the operator belongs to."""
        return {"_C": "vllm", "sgl_kernel": "sglang"}.get(self.operator.partition("::")[0])

    def has(self, name: str) -> bool:
        return isinstance(self.args.get(name), Tensor)

    def tensor(self, name: str, rank: int | None = None) -> Tensor:
        tensor = self.args.get(name)
        if not isinstance(tensor, Tensor):
            raise Unusable("no shapes were recorded: profile with record_shapes=True")
        if not all(0 < size < 2**63 for size in tensor.sizes):
            raise Unusable("an empty or nested tensor")
        if not _is_consistent(tensor):
            raise Unusable(_INCONSISTENT)
        if rank is not None and len(tensor.sizes) != rank:
            raise Unusable("inputs of an unexpected rank")
        return tensor

    def tensors(self, name: str) -> list[Tensor]:
        """The tensors of a list, but for the empty ones."""
        items = self.args.get(name)
        found = [x for x in items if isinstance(x, Tensor)] if is_list(items) else []
        if not (found := [tensor for tensor in found if tensor.numel > 0]):
            raise Unusable("a list of tensors whose shapes were not recorded")
        if not all(map(_is_consistent, found)):
            raise Unusable(_INCONSISTENT)
        return found

    def integers(self, name: str) -> tuple[int, ...]:
        """A list of integers, or a single one."""
        value = self.args.get(name)
        values = tuple(value) if is_list(value) else (value,)
        if not all(isinstance(each, int) for each in values):
            raise Unusable(f"a call whose {name} is not recorded (torch 2.1 and later record it)")
        return values

    def dtype(self, *names: str) -> str | None:
        """The dtype of these tensors; None if they differ."""
        dtypes = {self.tensor(name).dtype for name in names}
        return dtypes.pop() if len(dtypes) == 1 else None


class Match(NamedTuple):
    """One of our ops that a call runs."""

    op: str
    dtype: str | None  # None where the call mixes dtypes
    shape: dict[str, ShapeValue]
    # What the call is, where `op` is only the nearest: it can be priced, but is no measurement.
    stands_for: str = ""
    backend: str | None = None  # where the operator belongs to a serving engine
    # What the call is, where `op` is a general one that prices many kernels by their bytes alone.
    general: str = ""
    sdpa: str | None = None  # the backend of attention that ran, where the operator names it
    launches: int = 1  # the kernels, memsets and copies that it typically takes

    @property
    def has_modelled_dtype(self) -> bool:
        dtype = DTYPES.get(self.dtype or "")
        return dtype is not None and (not dtype.quantised or OPS[self.op].kind == "matmul")


Convert = Callable[[AtenCall], Match | list[Match]]
Converter = TypeVar("Converter", bound=Convert)


class Rule(NamedTuple):
    convert: Convert
    arguments: tuple[str, ...]
    # A wrapper leaves its kernels to the operators that it calls. Under autocast a trace records
    # its dtypes from before the cast, and theirs from after.
    wrapper: bool


_RULES: dict[str, Rule] = {}


def rule(*signatures: str, wrapper: bool = False) -> Callable[[Converter], Converter]:
    """Register a function for operators such as "aten::addmm(addend, a, b)".

    A signature names the leading arguments in the order of torch's schema, with `_` for one that
    the function does not read. It covers the operator's in-place form too. The function returns
    one op, or a list of those that the call runs in turn.
    """

    def register(convert: Converter) -> Converter:
        for signature in signatures:
            operator, _, arguments = signature.removesuffix(")").partition("(")
            if operator in _RULES:
                raise ValueError(f"{operator} already has a rule.")
            _RULES[operator] = Rule(convert, tuple(arguments.split(", ")), wrapper)
        return convert

    return register


def find_rule(operator: str) -> Rule | None:
    return _RULES.get(operator.removesuffix("_"))


def lower(
    operator: str,
    args: Sequence[Any],
    kernels: Sequence[str] = (),
    *,
    outputs: Sequence[Tensor] = (),
    tf32: bool | None = None,
) -> list[Match]:
    """Every op that a call runs on a GPU. Raises `Unusable` if that cannot be told.

    Args:
        operator: Such as "aten::addmm".
        args: In the order of its schema: `Tensor`s, lists of them and plain values, with None
            for what was not recorded.
        kernels: The names of the kernels that it launched, if it was profiled.
        outputs: Its results, if they are known. Otherwise they follow from the arguments.
        tf32: Whether fp32 products may use TF32. None is torch's default: only convolutions do.
    """
    if not (found := find_rule(operator)):
        raise Unusable(f"{operator} is not an op that latpred models")
    named = dict(zip(found.arguments, args, strict=False))
    answer = found.convert(AtenCall(operator, named, kernels, outputs, tf32))
    return [
        each._replace(stands_for="inputs of mixed dtypes")
        if each.dtype is None and not each.stands_for
        else each
        for each in (answer if isinstance(answer, list) else [answer])
    ]


def match(
    operator: str, args: Sequence[Any], kernels: Sequence[str] = (), *, tf32: bool | None = None
) -> Match:
    """The one named op that a call's time measures, as for `lower`. Raises `Unusable` if none."""
    first, *others = lower(operator, args, kernels, tf32=tf32)
    if first.general:
        raise Unusable(first.general)
    if others:
        raise Unusable(f"{operator} runs several ops, whose times are not recorded apart")
    return first
