"""NeuSight's tables: fp32 eager torch, timed by CUDA events around one call, host time included."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

import pandas as pd

from latpred.measurements.sources.base import (
    Rows,
    SourceFile,
    as_torch_2023,
    ending_in,
    finish,
    leave_out,
    require,
)

ORIGIN = "neusight"

_OPS = {"linear": "gemm", "bmm": "bmm", "ln": "layer_norm", "conv": "conv2d"}
_OPS |= {name: name for name in ("softmax", "add", "mul", "gelu", "relu")}
_CONV_COLUMNS = {"bs": "B", "c_in": "Input_Channel", "c_out": "Output_Channel"}
_CONV_COLUMNS |= {"height": "Input_Size", "width": "Input_Size", "kernel_size": "Kernel_Szie"}
_CONV_COLUMNS |= {"stride": "Stride", "padding": "Padding"}


def read(table: pd.DataFrame, gpu: str | None = None) -> Rows:
    """One table. `gpu` stands in for its `Device` column."""
    t = table.assign(Device=gpu) if gpu else table
    require(t, ["OPName", "Latency", "Device", "B"], "NeuSight")
    skipped: Counter[str] = Counter()
    for name in set(t["OPName"].dropna()) - _OPS.keys():
        t = leave_out(t, t["OPName"] == name, f"op {name}", skipped)
    rows = pd.DataFrame({"op": t["OPName"].map(_OPS), "gpu": t["Device"]})
    if "H" in t:
        rows = rows.assign(rows=t["B"], hidden=t["H"], numel=t["B"] * t["H"])
    if "M" in t:
        require(t, ["N", "K"], "NeuSight")
        # Its N is the reduction and its K the output's width.
        flat_m = t["M"].where(rows["op"] == "bmm", t["B"] * t["M"])
        rows = rows.assign(bs=t["B"], M=flat_m, N=t["K"], K=t["N"], bias=True)
    if "Input_Channel" in t:
        require(t, _CONV_COLUMNS.values(), "NeuSight")
        rows = rows.assign(**{ours: t[theirs] for ours, theirs in _CONV_COLUMNS.items()})
    labels = {"dtype": "fp32", "backend": "torch", "origin": ORIGIN, "timer": "events"}
    return finish(rows.assign(gpu_time_ms=t["Latency"], **labels), skipped)


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    for file in ending_in(".csv", files):
        yield as_torch_2023(read(pd.read_csv(file.local)))
