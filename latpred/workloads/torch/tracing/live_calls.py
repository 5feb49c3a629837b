"""The adapter from calls on live tensors to the rules of `ops.aten`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from latpred.core.dtypes import find_dtype
from latpred.ops.aten.registry import find_rule
from latpred.ops.aten.tensors import Tensor
from latpred.workloads.torch.tracing.shadows import tensors_in

_ALLOCATIONS = frozenset(
    f"aten::{name}"
    for name in (
        *("empty", "empty_like", "empty_permuted", "empty_strided"),
        *("new_empty", "new_empty_strided"),
    )
)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """Our name for it; torch's where we have none."""
    return find_dtype(dtype) or str(dtype).removeprefix("torch.")


def describe(tensor: torch.Tensor) -> Tensor:
    return Tensor(tuple(tensor.shape), dtype_name(tensor.dtype), tensor.stride())


def _storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _bound(func: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each argument of the schema, with its value."""
    schema = func._schema.arguments
    rest = [kwargs.get(argument.name, argument.default_value) for argument in schema[len(args) :]]
    return list(zip(schema, [*args, *rest], strict=True))


def inputs_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments in the schema's order. An `out=` tensor is written, not read."""
    return [value for argument, value in _bound(func, args, kwargs) if not argument.is_out]


def mutated_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    pairs = _bound(func, args, kwargs)
    return tensors_in([value for arg, value in pairs if arg.alias_info and arg.alias_info.is_write])


def is_free(func: Any, inputs: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
    """Whether no kernel runs: a view, an allocation, a question, or nothing to compute."""
    if func.namespace != "aten":  # nothing is known of it, so only a lack of data excuses it
        return not any(tensor.numel() for tensor in [*inputs, *written]) or func.namespace == "prim"
    if not any(output.numel() for output in written) or func._schema.name in _ALLOCATIONS:
        return True
    if func._schema.is_mutable:
        return torch.Tag.inplace_view in func.tags
    return {*map(_storage_id, written)} <= {*map(_storage_id, inputs)}


def count_flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    """As torch counts them, where it does. Its formulas know only an operator's plain overload."""
    formula = flop_registry.get(func.overloadpacket)
    if formula is None or func._overloadname != "default" or find_rule(func._schema.name):
        return 0.0
    return float(formula(*args, **kwargs, out_val=result))


def plain(value: Any, describe_tensor: Callable[[torch.Tensor], Tensor]) -> Any:
    """An argument as the rules take it, and hashable."""
    if isinstance(value, torch.Tensor):
        return describe_tensor(value)
    if isinstance(value, list | tuple):
        return tuple(plain(item, describe_tensor) for item in value)
    return value if isinstance(value, int | float | None) else str(value)
