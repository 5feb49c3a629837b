"""A kernel model's training rows as arrays, subsampled so that no one grid drowns the rest."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.core.hardware import Hardware
from latpred.fitting.training import gradient
from latpred.fitting.training.kernel_groups import KernelGroup
from latpred.measurements import features
from latpred.measurements.features import Array
from latpred.ops import OPS
from latpred.ops.base import Constant, Cost
from latpred.predicting.model.forest import Positions

# Each level is fitted once for all backends together, and again for each backend by its name.
ALL_BACKENDS = ""

_DURATION_STEP = 1.5  # in log time


_traced = functools.lru_cache(maxsize=16)(gradient.trace_time)


@dataclasses.dataclass
class Sample:
    group: KernelGroup
    shape: SimpleNamespace  # a field that a row's op lacks is zero
    hw: Hardware
    log_us: Array
    op: npt.NDArray[Any]
    gpu: npt.NDArray[Any]
    family: npt.NDArray[Any]
    backend: npt.NDArray[Any]  # which fit the row is for: ALL_BACKENDS, or a backend's name
    in_model: npt.NDArray[np.bool_]  # timed with a cold cache, as inside a network
    unaligned: npt.NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.log_us)

    def __getitem__(self, at: Any) -> Sample:
        columns = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return dataclasses.replace(
            self,
            shape=SimpleNamespace(
                **{name: column[at] for name, column in vars(self.shape).items()}
            ),
            hw=Hardware(*(column[at] for column in self.hw)),
            **{name: c[at] for name, c in columns.items() if isinstance(c, np.ndarray)},
        )

    @functools.cached_property
    def _by_op(self) -> list[tuple[str, Positions, SimpleNamespace, Hardware]]:
        parts = []
        for name in self.group.cost_models:
            if len(at := np.flatnonzero(self.op == name)):
                own = self[at]
                # One GPU's figures as scalars spare the formula most of its powers.
                hw = Hardware(*(column if np.ptp(column) else column[0] for column in own.hw))
                parts.append((name, at, own.shape, hw))
        return parts

    def cost(self, constants: Mapping[str, float]) -> Cost:
        """Each row's analytic time and features. The tile and the waves are left at 0."""
        time_us, columns = np.empty(len(self)), defaultdict[str, Array](lambda: np.empty(len(self)))
        for op, at, shape, hw in self._by_op:
            cost = self.group.cost_models[op].cost(np, shape, hw, SimpleNamespace(**constants))
            time_us[at] = cost.time_us
            for name, values in cost.features.items():
                columns[name][at] = values
        return Cost(time_us, 0.0, 0.0, 0.0, columns)

    @property
    def limits(self) -> Mapping[str, Constant]:
        return self.group.cost_model.constants

    def log_analytic_us(self, constants: Mapping[str, float]) -> Array:
        log_us: Array = np.log(self.cost(constants).time_us)
        return log_us

    def gradient(self, constants: Mapping[str, float]) -> dict[str, Array]:
        """The gradient of `log_analytic_us`, by the log of each constant."""
        columns = {name: np.zeros(len(self)) for name in constants}
        for op, at, shape, hw in self._by_op:
            graph = _traced(OPS[op], self.group.cost_models[op])
            for name, column in gradient.log_time_gradient(
                graph, vars(shape), hw, constants
            ).items():
                columns[name][at] = column
        return columns

    @functools.cached_property
    def _strata(self) -> list[Any]:
        levels = (self.family, self.gpu, self.in_model, self.unaligned)
        return [pd.factorize(level, sort=True)[0] for level in levels]

    def some(self, at: Positions, count: int, rng: np.random.Generator) -> Positions:
        """Up to `count` of `at`, shared evenly among families, their GPUs and kinds of row."""
        return balanced(at, self._strata, count, rng)

    def of_every_duration(self, at: Positions, count: int, rng: np.random.Generator) -> Sample:
        """As `some`, and evenly among durations: grids are mostly short kernels, models are not."""
        duration = np.floor(self.log_us / _DURATION_STEP).astype(int)
        return self[balanced(at, [*self._strata, duration], count, rng)]

    @classmethod
    def of(cls, group: KernelGroup, rows: pd.DataFrame, backend: npt.NDArray[Any]) -> Sample:
        gpus = pd.Categorical(rows["gpu"])
        specs = [resolve_gpu(name) for name in gpus.categories]
        columns = {name: np.zeros(len(rows)) for name in group.op.field_names}
        for op, at in features.by_op(rows):
            for name, values in vars(features.shape_columns(op, rows.iloc[at])).items():
                columns.setdefault(name, np.zeros(len(rows)))[at] = values
        return cls(
            group=group,
            shape=SimpleNamespace(**columns),
            hw=features.hardware_columns(rows),
            log_us=np.log(rows["gpu_time_ms"].to_numpy() * 1e3),
            op=rows["op"].to_numpy(object),
            gpu=np.array([spec.id for spec in specs], object)[gpus.codes],
            family=np.array([spec.family or spec.id for spec in specs], object)[gpus.codes],
            backend=backend,
            in_model=(rows["cache"] == "cold").to_numpy(),
            unaligned=features.unaligned(rows),
        )


def _share_out(sizes: list[int], total: int) -> list[int]:
    """Equal shares of `total`, with what a small group cannot use going to the larger ones."""
    shares = [0] * len(sizes)
    for done, at in enumerate(np.argsort(sizes, kind="stable")):
        shares[at] = min(sizes[at], total // (len(sizes) - done))
        total -= shares[at]
    return shares


def balanced(at: Positions, levels: list[Any], total: int, rng: np.random.Generator) -> Positions:
    """Up to `total` of `at`, shared evenly among the first level's values, then the next's."""
    if len(at) <= total:
        return at
    if not levels:
        return np.sort(rng.choice(at, total, replace=False))
    labels = levels[0][at]
    groups = [at[labels == label] for label in np.unique(labels)]
    shares = _share_out([len(group) for group in groups], total)
    parts = zip(groups, shares, strict=True)
    return np.concatenate([balanced(group, levels[1:], share, rng) for group, share in parts])


def draw(group: KernelGroup, rows: pd.DataFrame, each: int, rng: np.random.Generator) -> Sample:
    """Up to `each` rows of each GPU for ALL_BACKENDS, taken evenly from its sources and backends.

    A GPU that was measured on several backends gives as many again for each of them.
    """
    names = sorted(rows["backend"].dropna().unique())
    code = pd.Categorical(rows["backend"]).set_categories(names).codes
    levels = [pd.factorize(rows["origin"].astype(object), sort=True)[0], code]
    shape = features.shape_columns(group.op, rows)
    atypical = np.broadcast_to(
        group.op.fit_hints.only_when_named(shape, rows["backend"].array), len(rows)
    )
    parts: list[tuple[str, Positions]] = []
    for _, at in sorted(rows.groupby("gpu", observed=True).indices.items()):
        own = np.unique(code[at])
        typical = at[~atypical[at]] if len(own) > 1 else at
        parts.append((ALL_BACKENDS, balanced(typical, levels, each, rng)))
        if len(own) > 1:
            parts += [
                (names[c], balanced(at[code[at] == c], levels, each, rng)) for c in own if c >= 0
            ]
    backend = np.concatenate([np.full(len(at), name, object) for name, at in parts])
    return Sample.of(group, rows.iloc[np.concatenate([at for _, at in parts])], backend)
