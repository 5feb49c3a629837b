"""Which rows each head learns from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from latpred.core.backends import OLD_LIBRARY_ORIGINS
from latpred.core.catalog import resolve_gpu
from latpred.fitting.training.sample import KernelGroup, without_host_time
from latpred.measurements import features, schema
from latpred.ops import OPS
from latpred.ops.base import Op
from latpred.predicting.model.kernel_model import kernels_of, tagged

_FEW_ROWS = 1_000  # of one GPU and backend, below which an op's neighbours lend theirs
_MOST_LENT_ROWS = 3_000
_ENOUGH_CURRENT_ROWS = 100  # of one GPU, to replace those of an old library


def by_kernel_group(op: Op, rows: pd.DataFrame) -> Iterator[tuple[KernelGroup, pd.DataFrame]]:
    """One op's rows by head, each with the backend that its call was dispatched to."""
    variant = op.variant(features.shape_columns(op, rows))
    kinds = rows[["gpu", "dtype", "backend"]].assign(variant=variant)
    kind_of_row = kinds.groupby(list(kinds), observed=True, dropna=False).ngroup().to_numpy()
    groups, backends = [], []
    for gpu, dtype, stated, code in kinds.iloc[np.unique(kind_of_row, return_index=True)[1]].values:
        asked = stated if isinstance(stated, str) else None
        backend = op.dispatch(asked, int(code), dtype, resolve_gpu(gpu))
        model = op.cost_model(backend, int(code))
        kernels = tagged(kernels_of(op, dtype, backend, int(code)), model.tag)
        groups.append(KernelGroup(op, kernels, {op.name: model}))
        backends.append(backend)
    rows = rows.assign(backend=pd.Categorical(backends).take(kind_of_row))
    for kernels, kernel_group in sorted(
        {kernel_group.kernels: kernel_group for kernel_group in groups}.items()
    ):
        yield kernel_group, rows[np.array([s.kernels == kernels for s in groups])[kind_of_row]]


def _is_current(rows: pd.DataFrame) -> pd.Series:
    return ~rows["origin"].isin(OLD_LIBRARY_ORIGINS)


def with_lent_rows(
    kernel_group: KernelGroup, own: pd.DataFrame, rows: Mapping[str, pd.DataFrame]
) -> tuple[KernelGroup, pd.DataFrame]:
    """Where a GPU and backend have few current rows, add those of ops that run like kernels."""
    counts = own[_is_current(own)].groupby(["gpu", "backend"], observed=True).size()
    group, lent, models = kernel_group.kernels.partition(".")[0], [], dict(kernel_group.models)
    for gpu, backend in counts.index[counts < _FEW_ROWS]:
        for name in filter(rows.__contains__, kernel_group.op.neighbours):
            theirs = rows[name][(rows[name]["gpu"] == gpu) & (rows[name]["backend"] == backend)]
            for other, part in by_kernel_group(OPS[name], theirs[_is_current(theirs)]):
                alike = other.model.constants.keys() == kernel_group.model.constants.keys()
                if (
                    alike
                    and other.kernels.partition(".")[0] == group
                    and len(part) <= _MOST_LENT_ROWS
                ):
                    models[name] = other.model
                    lent.append(without_host_time(part))
    return kernel_group._replace(models=models), schema.concat([own, *lent]) if lent else own


def split_outdated(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to learn from, and an old library's of a GPU that a current one was measured on."""
    current = _is_current(rows)
    counts = current.groupby(rows["gpu"], observed=True).transform("sum")
    kept = current | (counts < _ENOUGH_CURRENT_ROWS)
    return rows[kept], rows[~kept]
