"""Running a torch module on meta tensors, as CUDA would dispatch it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from latpred.errors import LatpredError
from latpred.workloads.torch.graph import Graph
from latpred.workloads.torch.settings import TraceSettings


def trace(module: Any, args: Any, kwargs: Mapping[str, Any], settings: TraceSettings) -> Graph:
    """Everything else in this package imports torch, which waits until it is needed."""
    try:
        from latpred.workloads.torch.tracing import run
    except ModuleNotFoundError as error:
        raise LatpredError(
            f"Tracing a module needs torch ({error}). Run: pip install 'latpred[step]'"
        ) from error
    return run.trace(module, args, kwargs, settings)
