"""Layer norm and RMS norm. One program holds a whole row, so memory is read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WARP_THREADS = 32
_MAX_WARPS = 32


@triton.jit  # type: ignore[untyped-decorator]
def norm_kernel(  # type: ignore[no-untyped-def]
    x_ptr,
    weight_ptr,
    bias_ptr,
    residual_ptr,
    out_ptr,
    total_ptr,
    hidden,
    epsilon,
    BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < hidden
    at = tl.program_id(0).to(tl.int64) * hidden + columns
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(total_ptr + at, x.to(total_ptr.dtype.element_ty), mask=inside)
    if bias_ptr is not None:
        x = tl.where(inside, x - tl.sum(x) / hidden, 0.0)
    out = x * tl.rsqrt(tl.sum(x * x) / hidden + epsilon)
    out *= tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + at, out.to(out_ptr.dtype.element_ty), mask=inside)


def configs(hidden: int) -> list[dict[str, int]]:
    """Blocks in which each thread holds 8 or 32 elements, as far as the warps allow."""
    block = triton.next_power_of_2(hidden)
    warps = {min(max(block // (each * _WARP_THREADS), 1), _MAX_WARPS) for each in (8, 32)}
    return [{"BLOCK": block, "num_warps": count} for count in sorted(warps)]


def launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    epsilon: float,
    config: dict[str, int],
) -> Tensor | tuple[Tensor, Tensor]:
    """Layer norm with a `bias`, RMS norm without. With a `residual`, the sum is returned too."""
    rows, hidden = x.shape
    out = torch.empty_like(x)
    total = None if residual is None else torch.empty_like(x)
    norm_kernel[(rows,)](x, weight, bias, residual, out, total, hidden, epsilon, **config)
    return out if total is None else (out, total)
