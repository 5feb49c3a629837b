"""DeepBench's workbooks: cuDNN 7.6's convolutions and both their gradients, in milliseconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from latpred.errors import DataError
from latpred.measurements.sources.base import (
    Rows,
    SourceFile,
    ending_in,
    finish,
    leave_out,
    require,
)

ORIGIN = "deepbench"

# The V100's workbook names a DGX-1, whose cards are SXM2.
_FILE_GPUS = {"DeepBench_NV_V100.xlsx": "V100-SXM2", "DeepBench_NV_T4.xlsx": "T4"}
_SHEET_DTYPES = {"Results FP32": "fp32", "Results - FP16 ip, Mixed math": "fp16"}
_FIELDS = {"bs": "N", "c_in": "C", "c_out": "K", "height": "H", "width": "W"}
# conv2d has one size for both directions.
_SQUARE = {
    "kernel_size": ("S (Filter width)", "R (Filter height)"),
    "padding": ("pad_w", "pad_h"),
    "stride": ("Horizontal stride", "Vertical stride"),
}
_GRADS = {"Forward (msec)": "none", "wrt Inputs (msec)": "input", "wrt Parameters (msec)": "weight"}
_CHANNEL_MULTIPLE = 8  # to which the fp16 benchmark pads the channels, though the sheet does not


def _convolutions(sheet: pd.DataFrame) -> pd.DataFrame:
    """The table of numbers between the title "Convolution" in the first column and the next."""
    section = sheet[sheet[0].ffill() == "Convolution"]
    if len(section) < 2:
        raise DataError("This is not a whole DeepBench sheet: it lacks the convolutions.")
    t = section.iloc[2:].set_axis([str(name).strip() for name in section.iloc[1]], axis=1)
    needed = [*_FIELDS.values(), *(name for pair in _SQUARE.values() for name in pair), *_GRADS]
    require(t, needed, "DeepBench")
    return t[needed].apply(pd.to_numeric, errors="coerce").dropna(subset=["W"])


def read(sheet: pd.DataFrame, gpu: str, dtype: str) -> Rows:
    """The cells of one sheet, with no header."""
    skipped: Counter[str] = Counter()
    table = _convolutions(sheet)
    t = pd.concat(
        [table.assign(grad=grad, gpu_time_ms=table[column]) for column, grad in _GRADS.items()],
        ignore_index=True,
    )
    oblong = np.any([t[across] != t[down] for across, down in _SQUARE.values()], axis=0)
    t = leave_out(t, oblong, "a convolution that conv2d cannot describe", skipped)
    columns = _FIELDS | {name: across for name, (across, _) in _SQUARE.items()}
    rows = t[["grad", "gpu_time_ms"]].assign(
        **{ours: t[theirs] for ours, theirs in columns.items()}
    )
    if dtype == "fp16":
        padded = np.ceil(rows[["c_in", "c_out"]] / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE
        rows = rows.assign(**padded, channels_last=True)
    # One clock spans hundreds of calls queued back to back, so a time holds no launch.
    labels = {"backend": "torch", "origin": ORIGIN, "timer": "graph", "cache": "warm"}
    return finish(rows.assign(op="conv2d", gpu=gpu, dtype=dtype, **labels), skipped)


def read_workbook(path: Path) -> Iterator[Rows]:
    sheets = pd.read_excel(path, list(_SHEET_DTYPES), header=None, engine="openpyxl")
    for name, dtype in _SHEET_DTYPES.items():
        yield read(sheets[name], _FILE_GPUS[path.name], dtype)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    if not ops or "conv2d" in ops:
        for file in ending_in(".xlsx", files):
            yield from read_workbook(file.local)
