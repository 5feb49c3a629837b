"""Recurrent layers, which CUDA runs in a few calls where the meta device would take them apart."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.ops.aten.recurrent import CELLS
from latpred.ops.recurrent import GATES

if TYPE_CHECKING:
    from latpred.workloads.torch.tracing.composites import CallContext

aten = torch.ops.aten
_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in cuDNN's order
_CUDNN_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _layer(mode: int, context: CallContext, x: Tensor, *rest: Any) -> Any:
    """A packed sequence has its `batch_sizes` first, and a padded one `batch_first` last."""
    if x.dtype not in _CUDNN_DTYPES or not torch.backends.cudnn.enabled:
        return context.on_meta(x, *rest)
    is_packed = x.dim() == 2
    given: tuple[Any, ...] = (rest[0].tolist(), *rest[1:], False) if is_packed else ([], *rest)
    sizes, states, weights, _, layers, dropout, train, bidirectional, batch_first = given
    state, memory = states if CELLS[mode] == "lstm" else (states, None)
    hidden = (state if memory is None else memory).shape[-1]
    projected = 0 if hidden == state.shape[-1] else state.shape[-1]
    each = len(weights) // len(state)  # the tensors of one direction of one layer
    output, state, memory, *_ = aten._cudnn_rnn(
        *(x, weights, each, None, state, memory, mode, hidden, projected, layers, batch_first),
        *(dropout, train, bidirectional, sizes, None),
    )
    return (output, state, memory) if CELLS[mode] == "lstm" else (output, state)


def _layer_results(_: Any, x: Tensor, *rest: Any) -> Any:
    state, memory, mode, hidden, _, _, batch_first, _, train, bidirectional = rest[3:13]
    width = state.shape[-1] * (1 + bidirectional)
    # cuDNN's steps come first, so with `batch_first` the output is a transposed view.
    order = (1, 0, 2) if batch_first else tuple(range(x.dim()))
    output = torch.empty_permuted((*x.shape[:-1], width), order, dtype=x.dtype, device=x.device)
    # The backward pass needs every step's gates and state.
    kept = len(state) * x.shape[:-1].numel() * (GATES[CELLS[mode]] + 1) * hidden if train else 0
    last = (x.new_empty(0) if each is None else torch.empty_like(each) for each in (state, memory))
    return output, *last, x.new_empty(kept * x.element_size(), dtype=torch.uint8), x.new_empty(0)


def _layer_gradients(_: Any, x: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    *wanted, of_weights = rest[-1]
    pairs = zip((x, *rest[2:4]), wanted, strict=True)
    found = (torch.empty_like(like) if on else None for like, on in pairs)
    return *found, [torch.empty_like(weight) for weight in weights if of_weights]


def _lstm_cell(
    _: CallContext, x: Tensor, states: Any, of_x: Tensor, of_h: Tensor, *bias: Any
) -> Any:
    gates = F.linear(x, of_x), F.linear(states[0], of_h)
    return aten._thnn_fused_lstm_cell(*gates, states[1], *bias)[:2]


def _gru_cell(_: CallContext, x: Tensor, h: Tensor, of_x: Tensor, of_h: Tensor, *bias: Any) -> Any:
    return aten._thnn_fused_gru_cell(F.linear(x, of_x), F.linear(h, of_h), h, *bias)[0]


def _gru_cell_results(_: Any, of_x: Tensor, of_h: Tensor, h: Tensor, *bias: Any) -> Any:
    return torch.empty_like(h), h.new_empty(len(h), 5 * h.shape[1])


def _gru_cell_gradients(_: Any, grad: Tensor, kept: Tensor, has_bias: bool) -> Any:
    bs, gates = len(grad), GATES["gru"] * grad.shape[1]
    biases = (grad.new_empty(gates) if has_bias else None for _ in "xh")
    return grad.new_empty(bs, gates), grad.new_empty(bs, gates), torch.empty_like(grad), *biases


COMPOSITES: dict[str, Callable[..., Any]] = {
    f"{name}.{form}": functools.partial(_layer, mode)
    for mode, name in enumerate(_MODES)
    for form in ("input", "data")
} | {"lstm_cell": _lstm_cell, "gru_cell": _gru_cell}
RESULTS: dict[str, Callable[..., Any]] = {
    "aten::_cudnn_rnn": _layer_results,
    "aten::_cudnn_rnn_backward": _layer_gradients,
    "aten::_thnn_fused_gru_cell": _gru_cell_results,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_gradients,
}
