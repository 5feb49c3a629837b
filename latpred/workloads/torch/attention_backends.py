"""Which backend torch gives a call of scaled_dot_product_attention, on each class of card.

The rules are those of ATen's sdp_utils.cpp in torch 2.11, with the cuDNN of its wheels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from latpred.ops.aten.tensors import Tensor
from latpred.workloads.torch.cards import Card, Switches

MATH = "math"  # the unfused path
FLASH_FIRST = ("flash", "efficient", MATH, "cudnn")
CUDNN_FIRST = ("cudnn", "flash", "efficient", MATH)
PADDED_TO = 8  # elements: a head for flash, and a mask's rows for the efficient kernel

_HALVES = ("fp16", "bf16")
_ALIGNMENT_BYTES = 16
_WIDEST_HEAD, _WIDEST_ROCM_HEAD = 256, 512
_WIDEST_CUDNN_HEAD = 128  # but on Hopper
_DEEPSEEK_WIDTHS = (192, 128)  # of keys and of values, which Blackwell's cuDNN takes too
# With less shared memory, flash has no backward kernel between these two, nor dropout beyond.
_SMALL_SM_GAP = (192, 224)


class Route(NamedTuple):
    """What a trace has to know of the choice. Fused kernels that agree in it share a trace."""

    fused: bool = False
    pads_heads: bool = False
    pads_mask: bool = False
    refusal: str = ""  # why no backend takes the call


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: bool
    causal: bool
    enable_gqa: bool
    needs_grad: bool
    mask_needs_grad: bool
    switches: Switches

    def backend(self, card: Card) -> str | None:
        """The first that is enabled and takes the call."""
        return next((name for name in self._order(card) if not self._obstacle(name, card)), None)

    def route(self, card: Card) -> Route:
        backend = self.backend(card)
        if backend is None:
            reasons = [f"{name} {self._obstacle(name, card)}" for name in self._order(card)]
            return Route(refusal="; ".join(reasons) or "every backend is switched off")
        row_strides = self.mask.steps[:-1] if self.mask else ()
        return Route(
            fused=backend != MATH,
            pads_heads=backend == "flash" and self.q.sizes[-1] % PADDED_TO != 0,
            pads_mask=backend == "efficient" and any(step % PADDED_TO for step in row_strides),
        )

    def flash_takes_it(self, card: Card) -> bool:
        return "flash" in self.switches.enabled and not self._obstacle("flash", card)

    def _order(self, card: Card) -> list[str]:
        usual = CUDNN_FIRST if card.prefers_cudnn else FLASH_FIRST
        return [name for name in self.switches.priority or usual if name in self.switches.enabled]

    def _obstacle(self, backend: str, card: Card) -> str | None:
        if backend == MATH:
            return None
        return _any_kernel(self, card) or _OBSTACLES[backend](self, card)


def _any_kernel(call: AttentionCall, card: Card) -> str | None:
    """Each of these functions says what keeps a backend from a call, if anything does."""
    q, k, v = tensors = call.q, call.k, call.v
    if not card.fuses_attention:
        return "has no kernel for this card"
    if any(len(x.sizes) != 4 or not x.numel for x in tensors):
        return "takes only 4-D tensors that are not empty"
    if not q.sizes[0] == k.sizes[0] == v.sizes[0]:
        return "does not broadcast the batch"
    if any(x.steps[-1] != 1 for x in (*tensors, call.mask) if x and x.sizes[-1:] > (1,)):
        return "needs a stride of 1 in the last dimension"
    if _is_grouped(call) and not call.enable_gqa:
        return "does not broadcast the heads without enable_gqa"
    return None


def _is_grouped(call: AttentionCall) -> bool:
    return not call.q.sizes[1] == call.k.sizes[1] == call.v.sizes[1]


def _flash(call: AttentionCall, card: Card) -> str | None:
    head_dim, widest = call.q.sizes[-1], _WIDEST_ROCM_HEAD if card.rocm else _WIDEST_HEAD
    if not card.has_flash:
        return "needs compute capability 8.0"
    if call.q.dtype not in _HALVES:
        return "takes only fp16 and bf16"
    if call.mask:
        return "takes no mask"
    if head_dim != call.v.sizes[-1] or head_dim > widest:
        return f"needs heads of one width, of at most {widest}"
    if call.k.sizes[1] != call.v.sizes[1]:
        return "needs as many heads of keys as of values"
    if call.causal and call.q.sizes[2] != call.k.sizes[2]:
        return "is causal only with as many queries as keys"
    low, high = _SMALL_SM_GAP
    if card.small_sm and call.needs_grad and head_dim > low and (head_dim <= high or call.dropout):
        return f"cannot train heads of {head_dim} on this card"
    return None


def _efficient(call: AttentionCall, card: Card) -> str | None:
    dtype, widths = call.q.dtype, (call.q.sizes[-1], call.v.sizes[-1])
    if dtype not in (*_HALVES, "fp32") or (dtype == "bf16" and not card.has_flash):
        return f"takes no {dtype} on this card"
    if _is_grouped(call):
        return "takes no grouped queries"
    on_tensor_cores = card.has_flash or (card.tensor_cores and dtype == "fp16")
    multiple = _ALIGNMENT_BYTES // call.q.element_bytes if on_tensor_cores else 1
    if any(width % multiple for width in widths):
        return f"needs heads whose width is a multiple of {multiple}"
    if card.rocm and (widths[0] != widths[1] or widths[0] > _WIDEST_ROCM_HEAD):
        return f"needs heads of one width, of at most {_WIDEST_ROCM_HEAD}"
    if card.rocm and call.mask and call.mask.dtype not in ("bool", dtype):
        return "needs a mask that is boolean or of the queries' dtype"
    return None


def _cudnn(call: AttentionCall, card: Card) -> str | None:
    widths = call.q.sizes[-1], call.v.sizes[-1]
    is_wide = card.hopper or (card.prefers_cudnn and widths == _DEEPSEEK_WIDTHS)
    widest = _WIDEST_HEAD if is_wide else _WIDEST_CUDNN_HEAD
    if card.rocm or not card.has_flash:
        return "needs an NVIDIA card of compute capability 8.0"
    if call.q.dtype not in _HALVES:
        return "takes only fp16 and bf16"
    if call.switches.deterministic:
        return "is not deterministic"
    if call.mask and (call.mask_needs_grad or len(call.mask.sizes) not in (2, 4)):
        return "takes only a 2-D or 4-D mask without a gradient"
    if any(width % PADDED_TO or width > widest for width in widths):
        return f"needs heads whose width is a multiple of {PADDED_TO}, and at most {widest}"
    if call.k.sizes[2] == 1 or (call.q.sizes[2] == 1 and call.dropout):
        return "takes no single key, nor a single query with dropout"
    return None


_OBSTACLES: dict[str, Callable[[AttentionCall, Card], str | None]] = {
    "flash": _flash,
    "efficient": _efficient,
    "cudnn": _cudnn,
}
