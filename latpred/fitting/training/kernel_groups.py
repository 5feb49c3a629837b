"""Which rows each kernel model learns from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from latpred.core.backends import AITER, ANY_TORCH, OLD_TORCH
from latpred.core.catalog import resolve_gpu
from latpred.fitting.launch_overhead import without_host_time
from latpred.measurements import features, schema
from latpred.ops import OPS
from latpred.ops.base import CostModel, Op
from latpred.predicting.model.kernel_model import kernels_of, tagged

_FEW_ROWS = 1_000  # of one GPU and backend, below which an op's neighbours lend theirs
_MOST_LENT_ROWS = 3_000
# Of one GPU, to replace those of an old library. An op with one size is a curve, which a few trace.
_ENOUGH_CURRENT_ROWS, _ENOUGH_FOR_ONE_SIZE = 100, 20


class KernelGroup(NamedTuple):
    """Calls of one op that run the same kernels. Each group gets a kernel model of its name."""

    op: Op
    kernels: str
    # By op: the group's own cost model, and those of the ops that lend it rows.
    cost_models: dict[str, CostModel]

    @property
    def name(self) -> str:
        return f"{self.op.name}.{self.kernels}"

    @property
    def cost_model(self) -> CostModel:
        return self.cost_models[self.op.name]

    @property
    def has_one_library(self) -> bool:
        return self.kernels in self.op.fit_hints.groups_with_one_library


def by_kernel_group(op: Op, rows: pd.DataFrame) -> Iterator[tuple[KernelGroup, pd.DataFrame]]:
    """One op's rows by group, each with the backend that its call was dispatched to."""
    if op.through_torch and (in_torch := rows["backend"].isin(ANY_TORCH)).any():
        run = vars(op.through_torch(np, asked_shape := features.shape_columns(op, rows)))
        changes = {name: x for name, x in run.items() if x is not getattr(asked_shape, name)}
        rows = rows.assign(**{name: rows[name].mask(in_torch, x) for name, x in changes.items()})
    variant = op.variant(features.shape_columns(op, rows))
    # Rows of one kind are in one group, so each kind is worked out once.
    kinds = rows[["gpu", "dtype", "backend"]].assign(variant=variant)
    kind_of_row = kinds.groupby(list(kinds), observed=True, dropna=False).ngroup().to_numpy()
    groups, backends = [], []
    for gpu, dtype, stated, code in kinds.iloc[np.unique(kind_of_row, return_index=True)[1]].values:
        asked = stated if isinstance(stated, str) else None
        backend = op.dispatch(asked, int(code), dtype, resolve_gpu(gpu))
        model = op.cost_model(backend, int(code))
        # AMD's rows have levels of their own in any kernel model.
        library = None if backend == AITER else backend
        kernels = tagged(kernels_of(op, dtype, library, int(code)), model.tag)
        groups.append(KernelGroup(op, kernels, {op.name: model}))
        backends.append(AITER if asked == AITER else backend)
    rows = rows.assign(backend=pd.Categorical(backends).take(kind_of_row))
    for kernels, group in sorted({each.kernels: each for each in groups}.items()):
        yield group, rows[np.array([each.kernels == kernels for each in groups])[kind_of_row]]


def training_groups(op: Op, rows: pd.DataFrame) -> Iterator[tuple[KernelGroup, pd.DataFrame]]:
    """As `by_kernel_group`. On a GPU with few current rows, an old torch's count as torch's too."""
    groups = {group.name: (group, part) for group, part in by_kernel_group(op, rows)}
    old = [part for _, part in groups.values() if part["backend"].iloc[0] == OLD_TORCH]
    has_one_size = sum(field.kind == "size" for field in op.fields) == 1
    enough = _ENOUGH_FOR_ONE_SIZE if has_one_size else _ENOUGH_CURRENT_ROWS
    for group, part in (
        by_kernel_group(op, schema.concat(old).assign(backend="torch")) if old else ()
    ):
        _, current = groups.get(group.name, (group, part[:0]))
        counts = current["gpu"].value_counts()
        standing_in = part[~part["gpu"].isin(counts.index[counts >= enough])]
        if len(standing_in):
            groups[group.name] = group, schema.concat([current, standing_in])
    return iter(groups.values())


def _runs_like_kernels(a: KernelGroup, b: KernelGroup) -> bool:
    """Whether they have the same dtypes and backend, and cost models with the same constants."""
    same_constants = a.cost_model.constants.keys() == b.cost_model.constants.keys()
    return same_constants and a.kernels.partition(".")[0] == b.kernels.partition(".")[0]


def with_lent_rows(
    group: KernelGroup, own: pd.DataFrame, rows: Mapping[str, pd.DataFrame]
) -> tuple[KernelGroup, pd.DataFrame]:
    """Where a GPU and backend have few rows, add those of ops that run like kernels."""
    counts = own.groupby(["gpu", "backend"], observed=True).size()
    lent, cost_models = [], dict(group.cost_models)
    for gpu, backend in counts.index[counts < _FEW_ROWS]:
        if backend == OLD_TORCH:
            continue
        for name in filter(rows.__contains__, group.op.neighbours):
            theirs = rows[name][(rows[name]["gpu"] == gpu) & (rows[name]["backend"] == backend)]
            for other, part in by_kernel_group(OPS[name], theirs):
                if _runs_like_kernels(group, other) and len(part) <= _MOST_LENT_ROWS:
                    cost_models[name] = other.cost_model
                    lent.append(without_host_time(part))
    return group._replace(cost_models=cost_models), schema.concat([own, *lent]) if lent else own
