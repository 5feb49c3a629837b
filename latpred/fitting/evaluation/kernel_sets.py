"""The sets of kernels that the figures off the grid are given for."""

from __future__ import annotations

import numpy as np
import pandas as pd

from latpred.core.dtypes import DTYPES
from latpred.measurements import features

_OPS_BY_SET = {
    "tf32, fp32 and fp8 GEMM": ("gemm",),
    "bmm and grouped GEMM": ("bmm", "grouped_gemm"),
    "attention": ("attention",),
    "convolution": ("conv2d",),
    "norms and softmax": ("layer_norm", "rms_norm", "batch_norm", "softmax", "log_softmax"),
    "activations, add and mul": ("add", "mul", "gelu", "relu", "silu"),
    "the general ops": ("elementwise", "reduction", "optimizer"),
}
_SET_OF_OP = {op: name for name, ops in _OPS_BY_SET.items() for op in ops}
OPS = tuple(_SET_OF_OP)
_ALIGNED, _UNALIGNED = "16-bit GEMM, aligned", "16-bit GEMM, unaligned"
NAMES = (_ALIGNED, _UNALIGNED, *_OPS_BY_SET)


def of_rows(rows: pd.DataFrame) -> pd.Series:
    half = rows["dtype"].isin([name for name, dtype in DTYPES.items() if dtype.group == "16bit"])
    gemm = np.where(features.unaligned(rows), _UNALIGNED, _ALIGNED)
    return rows["op"].astype(object).map(_SET_OF_OP).mask(half & (rows["op"] == "gemm"), gemm)
