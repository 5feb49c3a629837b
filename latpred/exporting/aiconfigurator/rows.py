"""What AIConfigurator's tables have in common."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from latpred.core.dtypes import DTYPES
from latpred.exporting import blocks
from latpred.exporting.grids import sizes
from latpred.exporting.job import Job
from latpred.schedule.kernel import Kernel

# Where its name differs, or it lacks the dtype and has one that runs on the same units.
GEMM_DTYPES = {"int4": "int4_wo", "mxfp4": "int4_wo", "mxfp4_w4a4": "nvfp4", "int8": "sq"}

# Rows of one table: its path as family/table, and the rows.
Rows = Iterator[tuple[str, pd.DataFrame]]


def dtype_label(dtype: str, spellings: dict[str, str] | None = None) -> str:
    return (spellings or {}).get(dtype, dtype) if DTYPES[dtype].quantised else "bfloat16"


def kernels_of(job: Job, op: str) -> list[Kernel]:
    """The model's distinct kernels of one op, at every tensor-parallel size."""
    steps = (job.kernels(tp, blocks.prompt(1)) for tp in job.ranks)
    found = (kernel for step in steps for kernel in step if kernel.op == op)
    return list(dict.fromkeys(kernel._replace(name=op, remark="") for kernel in found))


def token_counts(job: Job, per_doubling: int) -> list[int]:
    return sizes(max(job.limits.max_batch_tokens, job.limits.max_bs), per_doubling)
