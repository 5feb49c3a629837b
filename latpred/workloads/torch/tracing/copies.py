"""Meta copies of a program's tensors, so that a trace changes none of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.parameter import Parameter, is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from latpred.workloads.torch.tracing.allocations import Allocations
from latpred.workloads.torch.tracing.shadows import META, Shadows

ToMeta = Callable[[torch.Tensor], torch.Tensor]


def is_wrapper(kind: type[Any]) -> bool:
    """Whether tensors of this class turn each call into calls on the tensors that they hold."""
    own = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own and not issubclass(kind, FakeTensor)


def slots_of(instance: object) -> Iterator[str]:
    for kind in type(instance).__mro__:
        names = vars(kind).get("__slots__", ())
        for name in (names,) if isinstance(names, str) else names:
            if not name.startswith("__") and hasattr(instance, name):
                yield name


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    if isinstance(tensor, FakeTensor):
        return {}
    return vars(tensor) | {name: getattr(tensor, name) for name in slots_of(tensor)}


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's data."""
    if is_lazy(tensor):
        return []
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if not is_wrapper(type(tensor)):
        return [tensor]
    held = [each for each in _attributes(tensor).values() if isinstance(each, torch.Tensor)]
    return [part for each in held for part in parts_of(each)]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This GPU's shard of a DTensor. Any other tensor is whole."""
    return getattr(tensor, "_local_tensor", tensor)


class Copies:
    """One copy of each tensor: tied weights stay tied, and frozen ones frozen."""

    def __init__(self, to_meta: ToMeta, cast: torch.dtype | None = None) -> None:
        self._to_meta, self._cast = to_meta, cast
        # By id. The originals are held too, so that no other object gets their id.
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def get(self, tensor: object) -> torch.Tensor | None:
        pair = self._pairs.get(id(tensor))
        return pair[1] if pair else None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._pairs:
            self.add(tensor, self._new(tensor))
        return self._pairs[id(tensor)][1]

    def add(self, tensor: torch.Tensor, clone: torch.Tensor) -> None:
        self._pairs[id(tensor)], self._pairs[id(clone)] = (tensor, clone), (clone, clone)

    def _new(self, tensor: torch.Tensor) -> torch.Tensor:
        kind: Any = type(tensor)
        dtype = self._cast if self._cast and tensor.is_floating_point() else tensor.dtype
        if is_lazy(tensor):
            return kind(tensor.requires_grad, META, dtype)  # type: ignore[no-any-return]
        attributes = _attributes(tensor)
        if is_wrapper(kind):
            clone = torch.Tensor._make_wrapper_subclass(
                kind, tensor.shape, tensor.stride(), dtype=dtype, device=META
            )
        elif tensor.layout != torch.strided:
            clone = self._sparse(tensor)
        else:
            if isinstance(tensor, FakeTensor):
                kind = Parameter if isinstance(tensor, Parameter) else torch.Tensor
            clone = torch.Tensor._make_subclass(kind, self._to_meta(tensor))
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor):
                value = clone if value is tensor else self.of(value)
            object.__setattr__(clone, name, value)
        clone.requires_grad_(tensor.requires_grad)
        if tensor.requires_grad:
            for hook in (tensor._backward_hooks or {}).values():
                clone.register_hook(hook)
            for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                clone.register_post_accumulate_grad_hook(hook)
        return clone  # type: ignore[no-any-return]

    def _sparse(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every sparse layout is traced as COO."""
        listed = (
            tensor.detach()
            if tensor.is_sparse
            else tensor.detach().to_sparse(layout=torch.sparse_coo)
        )
        indices, values = map(self._to_meta, parts_of(listed))
        return torch.sparse_coo_tensor(
            indices,
            values,
            tensor.shape,
            is_coalesced=listed.is_coalesced(),
            check_invariants=False,
        )


class SharedStorage:
    """A `ToMeta` under which tensors that start at the same address share their copy's memory."""

    def __init__(
        self, allocations: Allocations, shadows: Shadows, cast: torch.dtype | None
    ) -> None:
        self._allocations, self._shadows, self._cast = allocations, shadows, cast
        self._first: dict[tuple[int, int, torch.dtype], torch.Tensor] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        key = tensor.untyped_storage()._cdata, int(tensor.storage_offset()), tensor.dtype
        first = self._first.get(key)
        dense = first is not None and first.is_contiguous() and tensor.is_contiguous()
        if first is not None and dense and tensor.numel() <= first.numel():
            return first.as_strided(tensor.shape, tensor.stride()).detach()
        is_packed = tensor.dtype in (torch.int8, torch.uint8)  # weights, which decide no branch
        self._first[key] = self._shadows.to_meta(
            tensor, self._cast, known=False if is_packed else None
        )
        self._allocations.of(self._first[key]).unused = True
        return self._first[key]


class _CopyAsMeta(TorchFunctionMode):
    def __init__(self, to_meta: ToMeta) -> None:
        self._to_meta = to_meta

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return self._to_meta(args[0])
        return func(*args, **(kwargs or {}))


def copy_inputs(
    inputs: Any, to_meta: ToMeta, lasts: Callable[[Any], bool] = lambda _: False
) -> Any:
    """Objects are copied too, because a forward pass appends to the KV cache that it is given.

    What `lasts` from step to step, such as a module or an optimizer, is passed as it is.
    """
    copies = Copies(to_meta)

    def convert(leaf: Any) -> Any:
        if lasts(leaf):
            return leaf
        if isinstance(leaf, torch.Tensor):
            # MultiheadAttention fuses its projections when query, key and value are one object.
            return copies.of(leaf)
        try:
            with _CopyAsMeta(copies.of):
                return copy.deepcopy(leaf)
        except TypeError:  # a process group, a file or a lock
            return leaf

    return tree_map(convert, inputs)
