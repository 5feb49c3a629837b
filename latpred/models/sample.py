"""A head's training rows as arrays, subsampled so that no one grid drowns the rest."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from latpred import features
from latpred.catalog import resolve_gpu
from latpred.features import Array
from latpred.hardware import Hardware
from latpred.ops.base import Cost, Op

Positions = npt.NDArray[np.intp]

# These timers start before the host has launched the kernel.
_HOST_TIMERS = ("events", "host")
_KERNEL_FLOOR_MS = 0.003
_HOST_FLOOR_RANGE_MS = (0.01, 0.1)
_TIMES_THE_FLOOR = 2.5


@dataclasses.dataclass
class Sample:
    op: Op
    shape: SimpleNamespace
    hw: Hardware
    log_us: Array
    gpu: npt.NDArray[Any]
    family: npt.NDArray[Any]
    backend_code: Array
    in_model: npt.NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.log_us)

    def __getitem__(self, at: Any) -> Sample:
        return Sample(
            self.op,
            SimpleNamespace(**{name: column[at] for name, column in vars(self.shape).items()}),
            Hardware(*(column[at] for column in self.hw)),
            *(
                c[at]
                for c in (self.log_us, self.gpu, self.family, self.backend_code, self.in_model)
            ),
        )

    def cost(self, constants: dict[str, float]) -> Cost:
        return self.op.cost(np, self.shape, self.hw, SimpleNamespace(**constants))

    @classmethod
    def of(cls, op: Op, rows: pd.DataFrame, backends: list[str]) -> Sample:
        gpus = pd.Categorical(rows["gpu"])
        specs = [resolve_gpu(name) for name in gpus.categories]
        return cls(
            op,
            features.shape_columns(op, rows),
            features.hardware_columns(rows),
            np.log(rows["gpu_time_ms"].to_numpy() * 1e3),
            np.array([spec.id for spec in specs])[gpus.codes],
            np.array([spec.family or spec.id for spec in specs])[gpus.codes],
            pd.Categorical(rows["backend"]).set_categories(backends).codes + 1.0,
            (rows["cache"] == "cold").to_numpy(),
        )


def without_host_time(rows: pd.DataFrame) -> pd.DataFrame:
    """Take the launch overhead out of rows that include it, and drop those that it dominates.

    The overhead is the least time that a source shows for the op on that GPU. A table with only
    long kernels shows none, and takes the median of the other GPUs'.
    """
    hosted = rows[rows["timer"].isin(_HOST_TIMERS) & (rows["cache"] != "cold")]
    if hosted.empty:
        return rows
    least_ms = hosted.groupby(["gpu", "origin"], observed=True, dropna=False)["gpu_time_ms"]
    floor_ms = least_ms.transform("quantile", 0.02).where(least_ms.transform("size") >= 200)
    floor_ms = floor_ms.mask(floor_ms < _HOST_FLOOR_RANGE_MS[0], _KERNEL_FLOOR_MS)
    floor_ms = floor_ms.where(floor_ms <= _HOST_FLOOR_RANGE_MS[1])
    usual_ms = floor_ms.groupby(hosted["origin"], observed=True, dropna=False).transform("median")
    host_ms = (floor_ms.fillna(usual_ms) - _KERNEL_FLOOR_MS).reindex(rows.index).fillna(0)
    clear = rows["gpu_time_ms"] >= _TIMES_THE_FLOOR * host_ms
    return rows.assign(gpu_time_ms=rows["gpu_time_ms"] - host_ms)[clear]


def _share_out(sizes: list[int], total: int) -> list[int]:
    """Equal shares of `total`, with what a small group cannot use going to the larger ones."""
    shares = [0] * len(sizes)
    for done, at in enumerate(np.argsort(sizes, kind="stable")):
        shares[at] = min(sizes[at], total // (len(sizes) - done))
        total -= shares[at]
    return shares


def stratified(groups: list[Positions], total: int, rng: np.random.Generator) -> Positions:
    shares = _share_out([len(group) for group in groups], total)
    chosen = [rng.choice(g, n, replace=False) for g, n in zip(groups, shares, strict=True)]
    return np.sort(np.concatenate(chosen))


def subsample(rows: pd.DataFrame, each_gpu: int, rng: np.random.Generator) -> pd.DataFrame:
    """At most `each_gpu` rows of a GPU, shared evenly among its sources and backends."""
    strata = rows.groupby(["gpu", "origin", "backend"], observed=True, dropna=False).ngroup()
    by_gpu: dict[str, list[Positions]] = {}
    for at in strata.groupby(strata.to_numpy()).indices.values():
        by_gpu.setdefault(rows["gpu"].iloc[at[0]], []).append(at)
    chosen = [stratified(by_gpu[gpu], each_gpu, rng) for gpu in sorted(by_gpu)]
    return rows.iloc[np.concatenate(chosen)]


def balanced(family: Any, gpu: Any, total: int, rng: np.random.Generator) -> Positions:
    """About `total` positions, shared evenly among families and then among their GPUs."""
    families = [np.flatnonzero(family == name) for name in np.unique(family)]
    shares = _share_out([len(at) for at in families], total)
    chosen = [
        stratified([at[gpu[at] == name] for name in np.unique(gpu[at])], share, rng)
        for at, share in zip(families, shares, strict=True)
    ]
    return np.concatenate(chosen)
