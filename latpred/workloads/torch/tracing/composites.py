"""Operators that choose their kernels by device, as they choose on CUDA.

Each function takes a `CallContext`, and then the operator's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latpred.workloads.torch.tracing import layers

aten = torch.ops.aten

# Which fused kernel runs depends on the GPU, so one operator stands for them all.
FUSED_ATTENTION = aten._scaled_dot_product_fused_attention_overrideable.default

_MAX_FLASH_HEAD_DIM = 256
_ALIGNMENT_BYTES = 16  # of a head, in the memory-efficient kernel
_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class CallContext(NamedTuple):
    on_meta: Callable[..., Any]  # the operator, as the meta device runs it
    # Whether attention is one tuned kernel whatever its arguments, and not what torch would pick.
    tuned_attention: bool
    note: Callable[[str], None]


def dropout(context: CallContext, x: Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and x.numel():
        return aten.native_dropout(x, p, train)[0]
    return context.on_meta(x, p, train)


def rms_norm(
    context: CallContext, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None
) -> Any:
    if not hasattr(aten, "_fused_rms_norm") or (weight is not None and weight.dtype != x.dtype):
        return context.on_meta(x, shape, weight, eps)
    # Its own derivative, which a device without the fused kernel passes over.
    autograd = torch._C.DispatchKey.Autograd
    return aten._fused_rms_norm.default._op_dk(autograd, x, shape, weight, eps)[0]


def _softmax(fused: Any) -> Callable[..., Any]:
    def softmax(context: CallContext, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        if (x.dtype, dtype) == (torch.float16, torch.float32):  # bf16 is cast first
            return fused(x, dim, True)
        return context.on_meta(x, dim, dtype)

    return softmax


def one_hot(context: CallContext, x: Tensor, classes: int = -1) -> Any:
    """Without the range checks, which CUDA leaves to its kernel."""
    if classes < 0:
        return context.on_meta(x, classes)
    return x.new_zeros(*x.shape, classes).scatter_(-1, x.unsqueeze(-1), 1)


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether flash, cuDNN or the memory-efficient kernel takes these (sdp_utils.cpp)."""
    if any(x.dim() != 4 or x.stride(-1) != 1 or not x.numel() for x in (q, k, v)):
        return False
    if q.dtype not in _FUSED_DTYPES or not q.shape[0] == k.shape[0] == v.shape[0]:
        return False
    if mask is not None and mask.stride(-1) != 1 and mask.shape[-1] > 1:
        return False
    aligned = not any(x.shape[-1] * x.element_size() % _ALIGNMENT_BYTES for x in (q, v))
    if aligned and q.shape[1] == k.shape[1] == v.shape[1]:
        return True
    small_heads = q.shape[-1] == v.shape[-1] <= _MAX_FLASH_HEAD_DIM
    plain_mask = mask is None or (aligned and not mask.requires_grad)
    return q.element_size() == 2 and small_heads and plain_mask


def attention(
    context: CallContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not q.dtype == k.dtype == v.dtype or q.shape[-1] != k.shape[-1]:
        raise RuntimeError("the queries, keys and values of attention differ in dtype or width")
    if not context.tuned_attention:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros(()), q.new_full((), -torch.inf))
        if not _has_fused_kernel(q, k, v, mask):
            context.note(
                "No fused kernel takes some of the attention calls (such as those that are not "
                "4-D, have a strided mask, or group their queries in fp32), so they run unfused."
            )
            unfused = aten._scaled_dot_product_attention_math
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return unfused(q, k, v, mask, dropout_p, is_causal, **options)[0]
    return FUSED_ATTENTION(q, k, v, mask, dropout_p, is_causal, scale=scale)[0]


COMPOSITES: dict[str, Callable[..., Any]] = {
    "dropout": dropout,
    "rms_norm": rms_norm,
    "softmax.int": _softmax(aten._softmax),
    "log_softmax.int": _softmax(aten._log_softmax),
    "one_hot": one_hot,
    "scaled_dot_product_attention": attention,
    **layers.COMPOSITES,
}
