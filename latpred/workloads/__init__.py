"""From kernels to whole models."""

from latpred.workloads.breakdown import ModelPrediction
from latpred.workloads.serving.model import predict_model
from latpred.workloads.torch.module import predict_module

__all__ = ["ModelPrediction", "predict_model", "predict_module"]
