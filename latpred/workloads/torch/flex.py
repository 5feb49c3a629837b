"""The kernel that torch.compile generates for flex attention.

Nothing times it. It is FlashAttention 2's algorithm in Triton, so it is priced as that, over the
blocks that its mask keeps.
"""

from __future__ import annotations

from typing import NamedTuple

from latpred.ops.aten.tensors import Tensor
from latpred.ops.query import ShapeValue
from latpred.schedule.kernel import Kernel, as_op

_TILE = 128  # the queries of one of the kernel's blocks
_BACKWARD_LAUNCHES = 2  # another kernel first sums the output times its gradient


class Sparsity(NamedTuple):
    kept: float = 1.0  # the share of the scores that lie in blocks which are computed
    causal: bool = False  # whether those are just the blocks on and below the diagonal


def flex_kernel(
    q: Tensor, k: Tensor, v: Tensor, sparsity: Sparsity, *, has_flash: bool, backward: bool
) -> Kernel:
    (bs, n_heads, seq, _), (_, kv_heads, kv_len, _) = q.sizes, k.sizes
    causal = sparsity.causal and seq == kv_len
    if not causal:
        # As many scores in dense blocks along the diagonal, which read about as many keys too.
        parts = max(1, min(int(1 / max(sparsity.kept, 1e-9)), seq // _TILE))
        bs, seq, kv_len = bs * parts, -(-seq // parts), max(1, round(sparsity.kept * kv_len))
    shape: dict[str, ShapeValue] = {"bs": bs, "seq": seq, "kv_len": kv_len, "n_heads": n_heads}
    shape |= {"kv_heads": kv_heads, "head_dim": max(q.sizes[-1], v.sizes[-1])}
    shape |= {"causal": causal or seq == 1, **({"backward": True} if backward else {})}
    stands_for = f"flex attention on {sparsity.kept:.0%} of the blocks"
    return as_op("", "attention", q.dtype, shape, stands_for)._replace(
        backend="flash" if has_flash and q.element_bytes == 2 else "efficient",
        launches=_BACKWARD_LAUNCHES if backward else 1,
    )
