"""Splits by shape and by GPU family. Nothing here splits by row."""

from __future__ import annotations

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupShuffleSplit

from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.measurements import features
from latpred.measurements.schema import Mask
from latpred.ops.base import Op


def held_out_shapes(op: Op, rows: pd.DataFrame, share: float, seed: int) -> Mask:
    """The rows of `share` of the op's shape families, on every GPU; none if there is only one."""
    groups = rows.groupby(list(op.family_fields), dropna=False).ngroup().to_numpy()
    held = np.zeros(len(rows), bool)
    if len(rows) and groups.max() > 0:
        splitter = GroupShuffleSplit(1, test_size=share, random_state=seed)
        held[next(splitter.split(groups, groups=groups))[1]] = True
    return held


def shape_folds(rows: pd.DataFrame, count: int, seed: int) -> list[Mask]:
    """`count` parts that share no shape family. A family's part does not depend on other rows."""
    fold = np.empty(len(rows), int)
    for op, at in features.by_op(rows):
        family = rows[list(op.family_fields)].iloc[at].astype(float).assign(seed=seed)
        fold[at] = pd.util.hash_pandas_object(family, index=False).to_numpy() % count
    return [fold == part for part in range(count)]


def of_family(rows: pd.DataFrame, spec: GpuSpec) -> Mask:
    """The rows of `spec` and of every GPU with its compute capability."""
    names = rows["gpu"].unique()
    kin = [name for name in names if spec.family and resolve_gpu(name).family == spec.family]
    held: Mask = rows["gpu"].isin([spec.id, *kin]).to_numpy()
    return held
