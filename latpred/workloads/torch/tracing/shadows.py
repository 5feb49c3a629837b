"""Meta tensors that remember small values.

Models branch on masks and positions: transformers picks causal attention only after seeing that
the mask is all ones. So each tensor that follows from masks, integers and constants alone has
a shadow on the CPU with its value. Nothing that depends on a weight has one, except by assumption.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from latpred.workloads.torch.tracing.allocations import Allocations

MAX_MASK_NUMEL = 1 << 26  # the largest mask or table of indices with a shadow: 8,192 tokens' worth
MAX_DATA_NUMEL = 1 << 20  # the largest of any other dtype
_MAX_TABLE_NUMEL = 1 << 16

CPU, META = torch.device("cpu"), torch.device("meta")
_MASKED_BELOW = -1e3  # an additive mask's way to say "never"
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})
_INDEX_DTYPES = (torch.bool, torch.int32, torch.int64)
# Products could take minutes on the CPU, and `empty` has no value.
_NEVER_COMPUTED = re.compile(r"mm(_|$)|conv|attention|empty")
_SORTS = re.compile(r"::(sort|topk|kthvalue|median|mode)$")  # seconds, at the size of a mask


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Every operator's arguments come through here, and torch's own flattening is slow."""
    found = []
    for item in tree if type(tree) in (tuple, list) else [tree]:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif type(item) in (tuple, list, dict):
            found += tensors_in([*item.values()] if type(item) is dict else item) if item else ()
        elif type(item) not in _PLAIN_TYPES:
            found += [leaf for leaf in tree_leaves(item) if isinstance(leaf, torch.Tensor)]
    return found


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


@functools.cache
def _takes_device(func: Any) -> bool:
    return any(arg.name == "device" and arg.kwarg_only for arg in func._schema.arguments)


@functools.cache
def _is_computable(func: Any) -> bool:
    never = _NEVER_COMPUTED.search(func._schema.name)
    return (
        func.namespace == "aten"
        and not never
        and torch.Tag.nondeterministic_seeded not in func.tags
    )


def placed(func: Any, kwargs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    if _takes_device(func):
        return {
            **kwargs,
            "device": device,
            **({"pin_memory": False} if "pin_memory" in kwargs else {}),
        }
    return kwargs


def _is_mask(tensor: torch.Tensor) -> bool:
    """Whether a floating tensor is square and holds only a mask's values."""
    square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2]
    if not square or isinstance(tensor, torch.nn.Parameter) or tensor.element_size() == 1:
        return False
    return bool(((tensor == 0) | (tensor == 1) | (tensor < _MASKED_BELOW)).all())


class Shadows:
    def __init__(self, allocations: Allocations, *, float_masks: bool) -> None:
        """With `float_masks`, floating tensors are followed up to a mask's size too."""
        self._allocations, self._float_masks = allocations, float_masks

    def get(self, meta: torch.Tensor) -> torch.Tensor | None:
        storage = self._allocations.of(meta).shadow
        if storage is None:
            return None
        view = torch.empty(0, dtype=meta.dtype, device=CPU)
        return view.set_(storage, meta.storage_offset(), meta.shape, meta.stride())  # type: ignore[no-any-return,call-overload,unused-ignore]

    def set(self, meta: torch.Tensor, value: torch.Tensor, assumed: Iterable[str] = ()) -> None:
        """Remember the value of a tensor that has its allocation to itself."""
        allocation, size = self._allocations.of(meta), meta.untyped_storage().nbytes()
        allocation.shadow = torch.empty(size, dtype=torch.uint8, device=CPU).untyped_storage()
        allocation.assumed = frozenset(assumed)
        shadow = self.get(meta)
        assert shadow is not None
        # An expanded dimension holds one element.
        once = tuple(slice(None if stride else 1) for stride in meta.stride())
        shadow[once].copy_(value.detach().expand(meta.shape)[once])

    def clear_table(self, meta: torch.Tensor) -> None:
        """A new table of indices is often filled a part at a time, so it starts out known."""
        if meta.dtype == torch.int64 and 0 < meta.numel() <= _MAX_TABLE_NUMEL:
            self.set(meta, torch.zeros((), device=CPU))

    def known(self, tensors: Iterable[torch.Tensor]) -> bool:
        return all(self._allocations.of(x).shadow is not None or not x.numel() for x in tensors)

    def assumed(self, tensors: Iterable[torch.Tensor]) -> frozenset[str]:
        return frozenset().union(*(self._allocations.of(tensor).assumed for tensor in tensors))

    def is_small(self, meta: torch.Tensor) -> bool:
        mask_like = self._float_masks and meta.is_floating_point()
        wide_limit = meta.dtype in _INDEX_DTYPES or mask_like
        held = meta.untyped_storage().nbytes() // meta.element_size()
        return held <= (MAX_MASK_NUMEL if wide_limit else MAX_DATA_NUMEL)

    def to_meta(
        self, tensor: torch.Tensor, dtype: torch.dtype | None = None, *, known: bool | None = None
    ) -> torch.Tensor:
        """A new meta tensor like `tensor`, in `dtype` if it is a floating one.

        Its values are `known` by default unless they look like weights or activations.
        """
        floating = tensor.is_floating_point()
        dtype = dtype if dtype and floating else tensor.dtype
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=META)
        if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP has freed its memory
            meta.untyped_storage().resize_(0)
            known = False
        self._allocations.of(meta)
        if known is False or not has_data(tensor) or not self.is_small(meta):
            return meta
        if (
            known
            or not (floating or tensor.is_complex())
            or tensor.numel() == 1
            or (floating and _is_mask(tensor))
        ):
            self.set(meta, tensor)
        return meta

    def compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result on the shadows, which must all be known."""

        def value(meta: torch.Tensor) -> torch.Tensor | None:
            return self.get(meta) if meta.numel() else torch.empty_like(meta, device=CPU)

        args, kwargs = tree_map_only(torch.Tensor, value, (args, kwargs))
        return func(*args, **placed(func, kwargs, CPU))

    def follow(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        inputs: list[torch.Tensor],
        written: list[torch.Tensor],
    ) -> None:
        """Bring the shadows up to date with a call that wrote these meta tensors."""
        mutates, values = func._schema.is_mutable, None
        slow = _SORTS.search(func._schema.name) and args[0].numel() > MAX_DATA_NUMEL
        if (
            not slow
            and _is_computable(func)
            and self.known(inputs)
            and all(map(self.is_small, written))
        ):
            try:
                values = tensors_in(self.compute(func, args, kwargs))
            except (RuntimeError, IndexError):
                values = None  # the CPU lacks the kernel, or an assumed index is out of range
        assumed = frozenset() if values is None else self.assumed(inputs)
        for at, meta in enumerate(written):
            if values is None:
                self._allocations.of(meta).shadow = None
            elif mutates:
                self._allocations.of(meta).assumed = assumed
            elif values[at].shape == meta.shape:
                self.set(meta, values[at], assumed)

    def causal_window(self, meta: torch.Tensor) -> int | None:
        """The window of a causal mask, 0 if it has none; None for any other or an unknown mask."""
        mask = self.get(meta)
        if mask is None or mask.dim() < 2 or mask.shape[-1] < mask.shape[-2]:
            return None
        seq, kv_len = mask.shape[-2:]
        allowed = mask if mask.dtype == torch.bool else mask > _MASKED_BELOW
        allowed = allowed.reshape(-1, seq, kv_len).any(0)
        window, past = int(allowed[-1].sum()), kv_len - seq
        band = torch.ones_like(allowed).tril(past).triu(past - window + 1)
        return window % kv_len if window and torch.equal(allowed, band) else None
