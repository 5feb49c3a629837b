"""A tiled GEMM in F.linear's layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Tiles that run at the same time are taken from this many rows of tiles, to share operands in L2.
_BAND = tl.constexpr(8)


@triton.jit  # type: ignore[untyped-decorator]
def gemm_kernel(  # type: ignore[no-untyped-def]
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    band_tiles = _BAND * tl.cdiv(N, BLOCK_N)
    band_start = tl.program_id(0) // band_tiles * _BAND
    band_height = tl.minimum(tl.cdiv(M, BLOCK_M) - band_start, _BAND)
    in_band = tl.program_id(0) % band_tiles
    # Offsets are 64-bit: an output of 32k tokens by a vocabulary has over 2**31 elements.
    rows = (band_start + in_band % band_height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (in_band // band_height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_ok = rows[:, None] < M
    column_ok = columns[None, :] < N
    depth = tl.arange(0, BLOCK_K)
    x_at = x_ptr + rows[:, None] * K + depth[None, :]
    weight_at = weight_ptr + columns[None, :] * K + depth[:, None]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        x = tl.load(x_at, mask=row_ok & (depth[None, :] < K - start), other=0.0)
        weight = tl.load(weight_at, mask=column_ok & (depth[:, None] < K - start), other=0.0)
        # tl.dot would round fp32 to TF32 unless told not to.
        total = tl.dot(x, weight, total, input_precision="ieee")
        x_at += BLOCK_K
        weight_at += BLOCK_K
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns[None, :], mask=column_ok, other=0.0).to(tl.float32)
    out_at = out_ptr + rows[:, None] * N + columns[None, :]
    tl.store(out_at, total.to(out_ptr.dtype.element_ty), mask=row_ok & column_ok)


def configs(rows: int, element_bytes: int) -> list[dict[str, int]]:
    """The tiles worth trying. The last of each list fits the shared memory of any GPU."""
    if element_bytes == 4:
        tiles = [(16, 64, 32, 4, 2)] if rows <= 16 else [(128, 64, 16, 8, 2), (64, 64, 16, 4, 2)]
    elif rows <= 16:
        tiles = [(16, 32, 256, 4, 4), (16, 64, 64, 4, 4)]
    elif rows <= 256:
        tiles = [(64, 128, 64, 4, 4), (64, 64, 64, 4, 3)]
    else:
        tiles = [(128, 256, 64, 8, 3), (128, 128, 64, 4, 3), (64, 128, 32, 4, 3)]
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
    return [dict(zip(names, tile, strict=True)) for tile in tiles]


def launch(x: Tensor, weight: Tensor, bias: Tensor | None, config: dict[str, int]) -> Tensor:
    """`x @ weight.T + bias`, for contiguous operands."""
    (M, K), N = x.shape, len(weight)
    out = torch.empty((M, N), device=x.device, dtype=x.dtype)
    tiles = triton.cdiv(M, config["BLOCK_M"]) * triton.cdiv(N, config["BLOCK_N"])
    gemm_kernel[(tiles,)](x, weight, bias, out, M, N, K, **config)
    return out
