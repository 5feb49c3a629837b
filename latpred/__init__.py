"""How long a GPU kernel takes, without running it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from latpred.errors import LatpredError, MissError
from latpred.gpu_spec import GpuSpec
from latpred.prediction import Prediction

if TYPE_CHECKING:
    from latpred.importing import read
    from latpred.predictor import Predictor, featurize, load, predict, predict_many
    from latpred.workloads import ModelPrediction, predict_model, predict_module

__version__ = "0.1.0"

__all__ = [
    "GpuSpec",
    "LatpredError",
    "MissError",
    "ModelPrediction",
    "Prediction",
    "Predictor",
    "featurize",
    "load",
    "predict",
    "predict_many",
    "predict_model",
    "predict_module",
    "read",
]

# Imported on first use, so that a prediction does not wait for pandas or torch.
_LAZY = {
    "ModelPrediction": "workloads",
    "Predictor": "predictor",
    "featurize": "predictor",
    "load": "predictor",
    "predict": "predictor",
    "predict_many": "predictor",
    "predict_model": "workloads",
    "predict_module": "workloads",
    "read": "importing",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'latpred' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"latpred.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
