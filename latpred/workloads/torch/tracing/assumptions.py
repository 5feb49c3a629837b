"""What a trace takes for the values that it lacks, where a shape or a branch depends on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from latpred.workloads.torch.tracing.shadows import CPU, MAX_DATA_NUMEL, Shadows, tensors_in

NO_PADDING = "Integer inputs without data are taken to be all ones: no padding."
EVEN_CHOICES = (
    "Shapes depend on which entries are the largest, such as a router's choice of experts. The "
    "choices are taken to be spread evenly."
)
ALL_SELECTED = "A mask that depends on the data is taken to select every entry, which is the most."
ALL_DISTINCT = "Values that depend on the data are taken to be all different, which is the most."
TESTS_FAIL = "A test of the data, such as a check for NaN, is taken to come out false."
CHECKS_PASS = "A check of the data, without which the program would stop, is taken to pass."
ANY_NUMBER = "A number that is read back from the data is taken to be 1."
MEDIAN_DRAW = "A random number that the host draws, as for LayerDrop, is taken to be 0.5."
MEDIAN_INTEGER = "A random integer that the host draws is taken to be the middle of its range."
EVEN_DRAWS = "Random integers are taken to be spread evenly."
ALL_FINITE = "Values that are tested with isfinite are taken to be finite."
NO_STOP = "No chosen token is taken to be a stop token, so generation runs to its greatest length."
KNOWN_DECIDES = (
    "Where a test of the data is joined to a known one, the known one is taken to decide."
)
ON_CPU = "The shapes that {} returns depend on the data, and are those for random values."

_CHOOSERS = tuple(
    f"aten::{name}" for name in ("topk", "argmax", "argmin", "max", "min", "multinomial", "sort")
)
_INTEGER_DRAWS = ("aten::randint", "aten::randperm")
_JOINS = ("aten::bitwise_and", "aten::bitwise_or", "aten::logical_and", "aten::logical_or")


class UnknownValue(Exception):
    """An op needs the contents of a tensor, and no assumption would be safe."""


def _staying_unknown(operation: Callable[[float, Any], Any]) -> Callable[[float, Any], Any]:
    def method(number: float, other: Any) -> Any:
        result = operation(number, other)
        return result if result is NotImplemented else UnknownInteger(result)

    return method


class UnknownInteger(float):
    """An integer of the data. It may be added up and printed, but may not become a size."""

    def __index__(self) -> int:
        raise UnknownValue("an integer that is read back")

    __int__ = __index__
    __add__ = __radd__ = _staying_unknown(float.__add__)
    __mul__ = __rmul__ = _staying_unknown(float.__mul__)
    __sub__, __rsub__ = _staying_unknown(float.__sub__), _staying_unknown(float.__rsub__)
    __truediv__ = _staying_unknown(float.__truediv__)
    __floordiv__ = _staying_unknown(float.__floordiv__)

    def __format__(self, spec: str) -> str:
        return format(round(self) if spec.endswith("d") else self.real, spec)


def complete(shadows: Shadows, func: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Give a result that could not be computed the value that it is taken to have, if any."""
    name = func._schema.name
    if name in _CHOOSERS:
        _choose_evenly(shadows, func, args, kwargs, tensors_in(result)[-1])
    elif name == "aten::isin" and isinstance(args[0], torch.Tensor) and shadows.is_small(result):
        _never_stop(shadows, args[0], result)
    elif name in _INTEGER_DRAWS and 0 < result.numel() <= MAX_DATA_NUMEL:
        named = dict(zip((arg.name for arg in func._schema.arguments), args, strict=False))
        low, high = named.get("low", 0), named.get("high", result.numel())
        turns = low + torch.arange(result.numel(), device=CPU) % (high - low)
        shadows.set(result, turns.view(result.shape), [EVEN_DRAWS])
    elif name in _JOINS and not shadows.known([result]):
        _join(shadows, name.endswith("or"), tensors_in(args), result)


def _never_stop(shadows: Shadows, tokens: torch.Tensor, result: torch.Tensor) -> None:
    if not shadows.known([tokens]) or EVEN_CHOICES in shadows.assumed([tokens]):
        shadows.set(result, torch.zeros((), device=CPU), [NO_STOP])


def _join(shadows: Shadows, is_or: bool, tests: list[torch.Tensor], result: torch.Tensor) -> None:
    """A search goes on while it can improve, which is data, and has room, which is known."""
    known = [test for test in tests if shadows.known([test])]
    if result.dtype != torch.bool or not known or not shadows.is_small(result):
        return
    value, assumed = shadows.get(known[0]), shadows.assumed(known)
    if value is not None and bool((value == is_or).all()):
        shadows.set(result, value, assumed)
    elif value is not None and not result.dim():
        shadows.set(result, value, [*assumed, KNOWN_DECIDES])


def _choose_evenly(shadows: Shadows, func: Any, args: Any, kwargs: Any, indices: Any) -> None:
    """Give the indices that top-k or argmax picks from unknown data a round-robin shadow."""
    picks = len(func._schema.returns) > 1 or func._schema.name not in ("aten::max", "aten::min")
    if shadows.known([indices]) or not picks:
        return
    if indices.dtype != torch.int64 or not 0 < indices.numel() <= MAX_DATA_NUMEL:
        return
    named = dict(zip((arg.name for arg in func._schema.arguments), args, strict=False)) | kwargs
    dim = named.get("dim", -1)
    if args[0].dim():
        choices = args[0].shape[dim] if isinstance(dim, int) else args[0].numel()
        # A few picks come from the middle, as a vocabulary has its stop tokens at either end.
        first = max(choices - indices.numel(), 0) // 2
        turns = first + torch.arange(indices.numel(), device=CPU) % choices
        shadows.set(indices, turns.view(indices.shape), [EVEN_CHOICES])


def largest_result(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str]:
    """The result of an operator whose shape depends on unknown data, and what that assumes."""
    name, x = func._schema.name.removeprefix("aten::"), args[0]
    indices = {"dtype": torch.int64}
    if name == "nonzero":
        return x.new_empty(x.numel(), x.dim(), **indices), ALL_SELECTED
    if name == "masked_select":
        return x.new_empty(max(x.numel(), args[1].numel())), ALL_SELECTED
    if name == "index":
        return func(x, [i for index in args[1] for i in _as_positions(index)]), ALL_SELECTED
    if name in ("_unique2", "unique_consecutive"):
        inverse, counts = x.new_empty(x.shape, **indices), x.new_empty(x.numel(), **indices)
        return (x.new_empty(x.numel()), inverse, counts), ALL_DISTINCT
    if name == "bincount" and (bins := args[2] if len(args) > 2 else kwargs.get("minlength")):
        return x.new_empty(bins, **indices), "A count of values is taken to have its least length."
    if name == "bincount":
        return x.new_empty(x.numel(), **indices), ALL_DISTINCT
    if name == "repeat_interleave":
        return torch.empty_like(x), "Counts of repeats that depend on the data are taken to be 1."
    if name == "unique_dim":
        count = x.new_empty(x.shape[args[1]], **indices)
        return (torch.empty_like(x), count, torch.empty_like(count)), ALL_DISTINCT
    raise UnknownValue(func.name())


def _as_positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    if index is None or index.dtype != torch.bool:
        return [index]
    return [index.new_empty(index.numel(), dtype=torch.int64)] * index.dim()


def likely_scalar(func: Any, x: torch.Tensor) -> tuple[bool | float, str]:
    """What the host reads from unknown data, and what that assumes. An integer could be a size."""
    if x.dtype == torch.bool or func._schema.name != "aten::_local_scalar_dense":
        return False, TESTS_FAIL
    if x.is_floating_point():
        return 1.0, ANY_NUMBER
    raise UnknownValue(func.name())
