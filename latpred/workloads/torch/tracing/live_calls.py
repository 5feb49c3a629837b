"""The adapter from calls on live tensors to the rules of `ops.aten`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from latpred.core.dtypes import find_dtype
from latpred.ops.aten.registry import find_rule
from latpred.ops.aten.tensors import Tensor
from latpred.workloads.torch.tracing.shadows import tensors_in

_UNSCALE = "aten::_amp_foreach_non_finite_check_and_unscale_"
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
    return _described(tensor.shape, tensor.dtype, tensor.stride())


@functools.lru_cache(maxsize=8192)
def _described(sizes: torch.Size, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    """Layers repeat, and a long trace is quicker for holding each description once."""
    return Tensor(tuple(sizes), dtype_name(dtype), strides)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Argument(NamedTuple):
    name: str
    default: Any
    is_out: bool
    is_written: bool


@functools.cache
def _arguments(func: Any) -> list[_Argument]:
    """Reading a schema goes through C++ each time."""
    return [
        _Argument(x.name, x.default_value, x.is_out, bool(x.alias_info and x.alias_info.is_write))
        for x in func._schema.arguments
    ]


def _bound(func: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[_Argument, Any]]:
    """Each argument of the schema, with its value."""
    schema = _arguments(func)
    rest = [kwargs.get(argument.name, argument.default) for argument in schema[len(args) :]]
    return list(zip(schema, [*args, *rest], strict=True))


def by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in _bound(func, args, kwargs)}


def inputs_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments in the schema's order. An `out=` tensor is written, not read."""
    return [value for argument, value in _bound(func, args, kwargs) if not argument.is_out]


def mutated_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    if func._schema.name == _UNSCALE:  # no gradient is taken to overflow, so the flag stays clear
        return list(args[0])
    pairs = _bound(func, args, kwargs)
    return tensors_in([value for argument, value in pairs if argument.is_written])


@functools.cache
def is_composite(func: Any) -> bool:
    """Whether it only calls other operators. Autograd takes such a one apart, unless it is off."""
    found = find_rule(func._schema.name)
    if (
        func.namespace != "aten"
        or (found and not found.wrapper)
        or not torch._C._dispatch_has_kernel(func.name())
    ):
        return False
    keys = ("CompositeImplicitAutograd", "CPU", "CompositeExplicitAutograd")
    implicit, *own = (torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), x) for x in keys)
    return implicit and not any(own)


@functools.cache
def draws(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def is_free(func: Any, inputs: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
    """Whether no kernel runs: a view, an allocation, a question, or nothing to compute."""
    if func.namespace != "aten":  # nothing is known of it, so only a lack of data excuses it
        return not any(tensor.numel() for tensor in [*inputs, *written]) or func.namespace == "prim"
    if not any(output.numel() for output in written) or func._schema.name in _ALLOCATIONS:
        return True
    if func._schema.is_mutable:
        return torch.Tag.inplace_view in func.tags
    return {*map(storage_id, written)} <= {*map(storage_id, inputs)}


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


def tf32_switch(operator: str, inputs: list[torch.Tensor]) -> bool | None:
    """True if torch lets fp32 matmuls use TF32 just now, and False if it forbids it to cuDNN."""
    if not inputs or inputs[0].dtype is not torch.float32:
        return None
    cudnn = torch.backends.cudnn
    for kind in ("conv", "rnn"):
        if kind in operator:
            return None if _allows_tf32(getattr(cudnn, kind, cudnn), cudnn) else False
    return _allows_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul) or None


def _allows_tf32(newer: Any, older: Any) -> bool:
    """From torch 2.9 there is a newer switch. Once that is set, reading the older one raises."""
    precision = getattr(newer, "fp32_precision", None)
    return bool(older.allow_tf32 if precision is None else precision == "tf32")
