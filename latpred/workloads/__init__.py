"""From kernels to whole models."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latpred.workloads.breakdown import ModelPrediction
    from latpred.workloads.model import predict_model
    from latpred.workloads.module import predict_module

__all__ = ["ModelPrediction", "predict_model", "predict_module"]

# Imported on first use: training needs the hold-outs of this package, but not the predictor.
_LAZY = {"ModelPrediction": "breakdown", "predict_model": "model", "predict_module": "module"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
