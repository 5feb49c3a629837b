"""MIOpen's find-db: the time of each solver for a convolution. The fastest is the one that runs."""

from __future__ import annotations

import bz2
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd

from latpred.measurements.sources.base import Rows, SourceFile, ending_in, finish, leave_out

ORIGIN = "miopen"

# The files name an architecture and a number of compute units, in hexadecimal.
_FILE_GPUS = {"gfx942130": "MI300X", "gfx90a68": "MI210"}
_GRADS = {"F": "none", "B": "input", "W": "weight"}
# Only 2-D problems with a square filter, equal padding and strides, and no dilation.
_KEY = (
    r"^(?P<c>\d+)-(?P<h>\d+)-(?P<w>\d+)-(?P<kernel_size>\d+)x(?P=kernel_size)-"
    r"(?P<other_c>\d+)-(?P<other_h>\d+)-(?P<other_w>\d+)-(?P<bs>\d+)-"
    r"(?P<padding>\d+)x(?P=padding)-(?P<stride>\d+)x(?P=stride)-1x1-0-"
    r"(?P<layout>NCHW|NHWC)(?:-(?P=layout))*-(?P<dtype>FP32|FP16|BF16)-(?P<direction>[FBW])"
    r"(?:_g(?P<groups>\d+))?="
)


def _fastest_ms(line: str) -> float:
    solvers = line.partition("=")[2].split(";")
    return min(float(solver.partition(":")[2].partition(",")[0]) for solver in solvers)


def read(lines: list[str], gpu: str) -> Rows:
    skipped: Counter[str] = Counter()
    t = pd.Series(lines).str.extract(_KEY).assign(gpu_time_ms=list(map(_fastest_ms, lines)))
    t = leave_out(t, t["c"].isna(), "a convolution that conv2d cannot describe", skipped)
    t = leave_out(t, t["gpu_time_ms"] <= 0, "no time was recorded", skipped)
    forward = t["direction"] == "F"
    # For a gradient, the key's first tensor is the output's gradient, so the two shapes swap.
    sides = {"c_in": ("c", "other_c"), "c_out": ("other_c", "c")}
    sides |= {"height": ("h", "other_h"), "width": ("w", "other_w")}
    rows = t[["bs", "kernel_size", "stride", "padding", "groups", "gpu_time_ms"]].astype(float)
    rows = rows.assign(
        **{name: t[a].where(forward, t[b]).astype(float) for name, (a, b) in sides.items()}
    )
    rows = rows.assign(
        dtype=t["dtype"], channels_last=t["layout"] == "NHWC", grad=t["direction"].map(_GRADS)
    )
    overhang = rows[["height", "width"]].min(axis=1) + 2 * rows["padding"] < rows["kernel_size"]
    rows = leave_out(rows, overhang, "a convolution that conv2d cannot describe", skipped)
    return finish(rows.assign(op="conv2d", gpu=gpu, backend=ORIGIN, origin=ORIGIN), skipped)


def read_file(path: Path) -> Rows:
    with bz2.open(path, "rt", encoding="ascii") as file:
        return read(file.read().split(), _FILE_GPUS[path.name.partition(".")[0]])


def read_files(files: list[SourceFile], ops: Collection[str]) -> Iterator[Rows]:
    if not ops or "conv2d" in ops:
        yield from (read_file(file.local) for file in ending_in(".fdb.txt.bz2", files))
