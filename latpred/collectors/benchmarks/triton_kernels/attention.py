"""Flash attention's forward pass, with grouped heads, a bottom-right mask and a sliding window."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_DOT = 16


@triton.jit  # type: ignore[untyped-decorator]
def attention_kernel(  # type: ignore[no-untyped-def]
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    seq,
    keys,
    window,
    group,
    log2_scale,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    # The query heads that share a KV head are interleaved in a tile, which reads its keys once.
    tiles = tl.cdiv(seq * group, BLOCK_M)
    kv_head = (tl.program_id(0) // tiles).to(tl.int64)
    # Late queries see the most keys, so they start first.
    first_row = (tiles - 1 - tl.program_id(0) % tiles) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    positions = rows // group
    dims = tl.arange(0, BLOCK_D)[None, :]
    q_at = ((kv_head * group + rows % group) * seq + positions)[:, None] * HEAD_DIM + dims
    q_ok = (positions[:, None] < seq) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + q_at, mask=q_ok, other=0.0)

    begin = 0
    end = keys
    if CAUSAL:
        begin = tl.maximum(first_row // group + keys - seq - window + 1, 0) // BLOCK_N * BLOCK_N
        end = tl.minimum((first_row + BLOCK_M - 1) // group + keys - seq + 1, keys)

    # A finite start keeps a row free of NaN while all the keys so far are masked.
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(begin, end, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        kv_at = (kv_head * keys + columns)[:, None] * HEAD_DIM + dims
        kv_ok = (columns[:, None] < keys) & (dims < HEAD_DIM)
        k = tl.load(k_ptr + kv_at, mask=kv_ok, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * log2_scale
        if CAUSAL:
            age = (positions + keys - seq)[:, None] - columns[None, :]
            visible = (age >= 0) & (age < window)
        else:
            visible = columns[None, :] < keys
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shrink = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        v = tl.load(v_ptr + kv_at, mask=kv_ok, other=0.0)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None], input_precision="ieee")
        mass = mass * shrink + tl.sum(weights, 1)
        peak = new_peak
    # A real row's mass is at least 1. Padding rows may have none.
    out = total / tl.maximum(mass, 1.0)[:, None]
    tl.store(out_ptr + q_at, out.to(out_ptr.dtype.element_ty), mask=q_ok)


def configs(rows: int, head_dim: int, element_bytes: int) -> list[dict[str, int]]:
    """The tiles worth trying for `rows` queries of one KV head, the smallest last."""
    if element_bytes == 4:
        tiles = [(16, 16, 4, 1)]
    elif rows <= 16:
        tiles = [(16, 64, 4, 3), (16, 32, 4, 2)]
    elif head_dim > 128:
        tiles = [(64, 64, 8, 2), (32, 32, 4, 1)]
    else:
        tiles = [(128, 64, 8, 3), (64, 32, 4, 2)]
    block_d = max(triton.next_power_of_2(head_dim), _SMALLEST_DOT)
    names = ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages")
    return [{"BLOCK_D": block_d, **dict(zip(names, tile, strict=True))} for tile in tiles]


def launch(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int, config: dict[str, int]
) -> Tensor:
    """Attention over contiguous [batch, heads, tokens, head_dim]. A query sees `window` keys."""
    bs, heads, seq, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    group = heads // kv_heads
    out = torch.empty_like(q)
    grid = (bs * kv_heads * triton.cdiv(seq * group, config["BLOCK_M"]),)
    log2_scale = math.log2(math.e) / math.sqrt(head_dim)
    attention_kernel[grid](
        q, k, v, out, seq, keys, window, group, log2_scale, causal, head_dim, **config
    )
    return out
