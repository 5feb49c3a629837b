"""DeepBench's workbooks: cuDNN 7.6's convolutions and recurrent layers, in milliseconds."""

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
_CELLS = {"Vanilla": "rnn", "LSTM": "lstm", "GRU": "gru"}
_RECURRENT_FIELDS = {"hidden": "hidden units", "bs": "n", "seq": "timesteps"}
_PASSES = {"time forward (msec)": False, "time backward wrt inputs (msec)": True}
# One clock spans hundreds of calls queued back to back, so a time holds no launch.
_LABELS = {"backend": "torch", "origin": ORIGIN, "timer": "graph", "cache": "warm"}


def _convolutions(sheet: pd.DataFrame) -> pd.DataFrame:
    """The table of numbers between the title "Convolution" in the first column and the next."""
    section = sheet[sheet[0].ffill() == "Convolution"]
    if len(section) < 2:
        raise DataError("This is not a whole DeepBench sheet: it lacks the convolutions.")
    t = section.iloc[2:].set_axis([str(name).strip() for name in section.iloc[1]], axis=1)
    needed = [*_FIELDS.values(), *(name for pair in _SQUARE.values() for name in pair), *_GRADS]
    require(t, needed, "DeepBench")
    return t[needed].apply(pd.to_numeric, errors="coerce").dropna(subset=["W"])


def read_recurrent(sheet: pd.DataFrame, gpu: str, dtype: str) -> Iterator[Rows]:
    """Its layers take their input as it is, with no projection. The T4's sheets have no times."""
    for title, cell in _CELLS.items():
        section = sheet[sheet[0].ffill() == f"Recurrent Layers - {title}"]
        if section.empty:
            continue
        t = section.iloc[1:].set_axis([str(x).strip().lower() for x in section.iloc[0]], axis=1)
        needed = [*_RECURRENT_FIELDS.values(), *_PASSES]
        require(t, needed, "DeepBench")
        t = t[needed].apply(pd.to_numeric, errors="coerce")
        sizes = pd.DataFrame({ours: t[theirs] for ours, theirs in _RECURRENT_FIELDS.items()})
        passes = (sizes.assign(backward=x, gpu_time_ms=t[column]) for column, x in _PASSES.items())
        if len(rows := pd.concat(passes, ignore_index=True).dropna(subset=["gpu_time_ms"])):
            same = {"op": "recurrent", "cell": cell, "gpu": gpu, "dtype": dtype}
            yield finish(rows.assign(**same, **_LABELS), Counter())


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
    return finish(rows.assign(op="conv2d", gpu=gpu, dtype=dtype, **_LABELS), skipped)


def read_workbook(path: Path) -> Iterator[Rows]:
    sheets = pd.read_excel(path, list(_SHEET_DTYPES), header=None, engine="openpyxl")
    for name, dtype in _SHEET_DTYPES.items():
        yield read(sheets[name], _FILE_GPUS[path.name], dtype)
        yield from read_recurrent(sheets[name], _FILE_GPUS[path.name], dtype)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    if not ops or {"conv2d", "recurrent"} & {*ops}:
        for file in ending_in(".xlsx", files):
            yield from read_workbook(file.local)
