"""Layers that cuDNN runs in one call, where the meta device would take them apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latpred.workloads.torch.tracing.composites import CallContext


def recurrent(context: CallContext, *args: Any) -> Any:
    context.note("Recurrent layers are priced as unfused cells. cuDNN's own kernels are faster.")
    return context.on_meta(*args)


COMPOSITES: dict[str, Callable[..., Any]] = dict.fromkeys(
    ("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input"), recurrent
)
RESULTS: dict[str, Callable[..., Any]] = {}
