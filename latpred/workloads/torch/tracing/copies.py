"""Copies of a module and its inputs that hold meta tensors, so that a trace changes neither."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

ToMeta = Callable[[torch.Tensor], torch.Tensor]


def copy_module(module: Any, to_meta: ToMeta, copies: dict[int, Any]) -> Any:
    """The module with tensors and containers of its own. No weight is read."""
    if id(module) in copies:
        return copies[id(module)]
    if "_orig_mod" in module._modules:  # what torch.compile wraps
        return copy_module(module._orig_mod, to_meta, copies)
    clone = copies[id(module)] = object.__new__(type(module))

    def convert(value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            return copy_module(value, to_meta, copies)
        if isinstance(value, torch.Tensor):
            return _copy_tensor(value, to_meta, copies)
        if getattr(value, "__self__", None) is module and hasattr(value, "__func__"):
            return value.__func__.__get__(clone)
        return value

    for name, value in vars(module).items():
        if isinstance(value, dict):
            value = copy.copy(value)
            for key in value:
                value[key] = convert(value[key])
        elif type(value) in (list, set):
            value = type(value)(map(convert, value))
        vars(clone)[name] = convert(value)
    vars(clone).update(_compiled_call_impl=None)
    return clone


def _copy_tensor(tensor: torch.Tensor, to_meta: ToMeta, copies: dict[int, Any]) -> Any:
    """Tied weights stay tied, and frozen ones frozen."""
    if id(tensor) not in copies:
        meta = to_meta(tensor)
        if isinstance(tensor, torch.nn.Parameter):
            meta = torch.nn.Parameter(meta, requires_grad=False)
        copies[id(tensor)] = meta.requires_grad_(tensor.requires_grad)
    return copies[id(tensor)]


class _CopyAsMeta(TorchFunctionMode):
    def __init__(self, to_meta: ToMeta) -> None:
        self._to_meta = to_meta

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return self._to_meta(args[0])
        return func(*args, **(kwargs or {}))


def copy_inputs(inputs: Any, to_meta: ToMeta) -> Any:
    """Objects are copied too, because a forward pass appends to the KV cache that it is given."""
    copies: dict[int, Any] = {}

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # MultiheadAttention fuses its projections when query, key and value are one object.
            return _copy_tensor(leaf, to_meta, copies)
        with _CopyAsMeta(to_meta):
            return copy.deepcopy(leaf)

    return tree_map(convert, inputs)
