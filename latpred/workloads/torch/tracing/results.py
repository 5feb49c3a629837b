"""The results of operators whose meta kernels are missing, or lay them out otherwise than CUDA's.

A layout decides whether the next call is a view or a copy, and vectorised or not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from latpred.workloads.torch.tracing import layers
from latpred.workloads.torch.tracing.custom_ops import custom_result

Result = Callable[..., Any]  # (the operator, its arguments) -> its results


def _stats(like: Tensor, *sizes: int) -> Tensor:
    return like.new_empty(sizes, dtype=torch.float32)


def _in_format_of(result: Tensor | None, *tensors: Tensor) -> Tensor | None:
    """Channels-last if any of `tensors` is."""
    formats = {suggest_memory_format(tensor) for tensor in tensors} - {torch.contiguous_format}
    if result is None:
        return None
    return torch.empty_like(
        result, memory_format=formats.pop() if formats else torch.contiguous_format
    )


def _attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    batch = map(max, q.shape[:-3], k.shape[:-3])
    sizes = (*batch, *q.shape[-3:-1], v.shape[-1])
    if q.dim() == 4:  # each token's heads lie together, so merging them is a view
        output = torch.empty_permuted(sizes, (0, 2, 1, 3), dtype=q.dtype, device=q.device)
    else:
        output = q.new_empty(sizes)
    unused = [q.new_empty(0, dtype=torch.int64) for _ in range(5)]
    return output, _stats(q, *sizes[:-1]), *unused[:2], q.shape[-2], k.shape[-2], *unused[2:]


def _attention_backward(
    _: Any,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    wanted: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    # The kernel writes a mask's gradient for every batch and head, and autograd sums it.
    of_mask = q.new_empty(*q.shape[:-1], k.shape[-2]) if wanted[3] else None
    return *map(torch.empty_like, (q, k, v)), of_mask


def _convolution(func: Any, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if x.dtype != weight.dtype:
        raise RuntimeError(f"a convolution's input is {x.dtype} and its weight {weight.dtype}")
    return _in_format_of(func(x, weight, *rest), x, weight)


def _convolution_backward(func: Any, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    of_input, of_weight, of_bias = func(grad, x, weight, *rest)
    return _in_format_of(of_input, x, weight), _in_format_of(of_weight, x, weight), of_bias


def _batch_norm(_: Any, x: Tensor, *rest: Any) -> Any:
    if any(isinstance(each, Tensor) and each.numel() != x.shape[1] for each in rest):
        raise RuntimeError(f"a batch norm's weights do not match its {x.shape[1]} channels")
    return _in_format_of(x, x), _stats(x, x.shape[1]), _stats(x, x.shape[1])


def _batch_norm_backward(_: Any, grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    wanted = zip((x, weight, weight), rest[-1], strict=True)
    return tuple(torch.empty_like(like) if on else None for like, on in wanted)


def _rms_norm(_: Any, x: Tensor, shape: list[int], *rest: Any) -> Any:
    if list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"an RMS norm over {shape} is given {list(x.shape)}")
    return x.new_empty(x.shape), _stats(x, *x.shape[: -len(shape)], *[1] * len(shape))


def _rms_norm_backward(_: Any, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    *_, weight, wanted = rest
    return tuple(
        t.new_empty(t.shape) if on else None for t, on in zip((x, weight), wanted, strict=True)
    )


def _grouped_mm(
    _: Any, a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The meta kernel takes only bf16, and CUDA's any floating dtype."""
    groups = () if a.dim() != b.dim() else a.shape[:1] if a.dim() == 3 else offs.shape
    return a.new_empty(*groups, a.shape[-2], b.shape[-1], dtype=out_dtype)


def _histc(_: Any, x: Tensor, bins: int = 100, *rest: Any) -> Any:
    """The meta kernel takes no integers."""
    return x.new_empty(bins)


RESULTS: dict[str, Result] = {
    "aten::_scaled_dot_product_fused_attention_overrideable": _attention,
    "aten::_scaled_dot_product_fused_attention_overrideable_backward": _attention_backward,
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::native_batch_norm": _batch_norm,
    "aten::native_batch_norm_backward": _batch_norm_backward,
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::_grouped_mm": _grouped_mm,
    "aten::histc": _histc,
    **layers.RESULTS,
}


def result_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the operator returns for these meta tensors."""
    if func.name() in RESULTS:
        return RESULTS[func.name()](func, *args, **kwargs)
    if func.namespace != "aten":
        return custom_result(func, args, kwargs)
    return func(*args, **kwargs)
