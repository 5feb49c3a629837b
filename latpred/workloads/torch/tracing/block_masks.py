"""How much of its work flex attention's block mask saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import _vmap_for_bhqkv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from latpred.workloads.torch.flex import Sparsity
from latpred.workloads.torch.tracing.assumptions import UnknownValue
from latpred.workloads.torch.tracing.shadows import CPU, Shadows, has_data, placed

_MOST_ROWS = 128  # of blocks, at which a mask's function is sampled
_MOST_BATCHES = 4  # and heads


class _OnShadows(TorchDispatchMode):
    """Runs a function on the CPU, with the known values of the meta tensors that it holds."""

    def __init__(self, shadows: Shadows) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shadows = shadows

    def value(self, tensor: Tensor) -> Tensor:
        known = tensor if has_data(tensor) else self._shadows.get(tensor)
        if known is None:
            raise UnknownValue("a block mask")
        return known

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.value, (args, kwargs or {}))
        return func(*args, **placed(func, kwargs, CPU))


def sparsity_of(block_mask: tuple[Any, ...], seq: int, kv_len: int, shadows: Shadows) -> Sparsity:
    """From `BlockMask.as_tuple()`. Raises `UnknownValue` if it depends on unknown data."""
    partial, positions, full, *_ = (each for each in block_mask if not isinstance(each, int))
    q_block, kv_block, mask_mod = block_mask[-3:]
    rows, columns = -(-seq // q_block), -(-kv_len // kv_block)
    if rows == columns == 1:
        return Sparsity()
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        on_shadows = _OnShadows(shadows)
        try:
            if (on_shadows.value(positions) == 1).all():  # as is assumed of meta integers
                raise UnknownValue("a block mask")
            at = torch.arange(rows, device=CPU)
            known = [on_shadows.value(x).cpu() for x in (partial, full) if x is not None]
            counts = torch.stack(known).sum(0)[..., :rows]
        except UnknownValue:  # it was made on the meta device, or is too large to have a shadow
            at = _spread(rows, _MOST_ROWS)
            batch, heads = (_spread(size, _MOST_BATCHES) for size in (1, 1, *partial.shape)[-3:-1])
            queries = _edges(at, q_block, seq)
            keys = _edges(torch.arange(columns, device=CPU), kv_block, kv_len)
            seen = _evaluated(mask_mod, on_shadows, batch, heads, queries, keys)
            counts = seen.view(-1, len(at), len(queries) // len(at), columns, len(keys) // columns)
            counts = counts.any(4).any(2).sum(-1)
        diagonal = (((at + 1) * q_block).clamp(max=seq) + kv_block - 1) // kv_block
        causal = counts.shape[-1] == len(at) and bool((counts == diagonal).all())
        return Sparsity(min(1.0, float(counts.double().mean()) / columns), causal)


def _spread(size: int, most: int) -> Tensor:
    return torch.linspace(0, size - 1, min(size, most), device=CPU).round().long()


def _edges(blocks: Tensor, block: int, length: int) -> Tensor:
    """The first, middle and last positions of each block. Bands and documents reach one of them."""
    offsets = torch.tensor([0, block // 2, block - 1], device=CPU)
    return (blocks[:, None] * block + offsets).flatten().clamp(max=length - 1)


def _evaluated(mask_mod: Callable[..., Tensor], on_shadows: _OnShadows, *indices: Tensor) -> Tensor:
    # Torch 2.5 has it elsewhere, and should still trace all else.
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    with torch._C._EnableTorchFunction(), on_shadows, TransformGetItemToIndex():
        return _vmap_for_bhqkv(mask_mod, prefix=())(*indices).contiguous()
