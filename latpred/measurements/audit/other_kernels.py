"""Signs that rows with no backend did not time the typical kernel."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from latpred.core.backends import TUNED, backend_name
from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.measurements import features, schema
from latpred.measurements.profiler import kernel_names
from latpred.ops import OPS

SLOW = 1.5  # times the usual time, from which a row may be of other work
FAR_SLOWER = 2.5  # which the median of a library's rows of one op does not reach
_LAUNCH_MS = 0.005  # which a timer of events may add

_OWN_WORDS = re.compile(r"triton|naive|custom|tiled|^(my|our)[_-]|^(mine|ours)$|_kernel$", re.I)
_VARIANT_WORDS = r"backward|bwd|fused_?add"
_SCATTERED = 2.0  # the median of one query's times over their lower quartile


def slowness(rows: pd.DataFrame, where: pd.Series, spec: GpuSpec | None = None) -> pd.Series:
    """Those rows' times over the usual time, which needs no trained model. Empty for the others.

    `spec` is a GPU of theirs that the catalog may lack.
    """
    asked = features.with_specs(rows[where & (rows["gpu"] != CPU)], spec)
    # The baseline knows nothing of tiles, alignment and passes, which the op's formula does.
    usual_ms = np.maximum(features.baseline_ms(asked), features.unfitted_times_ms(asked))
    factors: pd.Series = (asked["gpu_time_ms"] - _LAUNCH_MS) / usual_ms
    return factors.reindex(rows.index)


def typical(rows: pd.DataFrame, factors: pd.Series, labels: pd.Series) -> pd.Series:
    """The median over the rows of one op and label. Dropping single rows would bias the rest."""
    groups = [rows["op"], labels.astype(object).map(str)]
    return factors.groupby(groups, observed=True).transform("median").where(factors.notna())


def is_slow(rows: pd.DataFrame, factors: pd.Series) -> pd.Series:
    """Before training, only the products' formulas are close enough for the tighter limit."""
    is_product = rows["op"].isin([op.name for op in OPS.values() if op.kind == "matmul"])
    return factors > np.where(is_product, SLOW, FAR_SLOWER)


def is_tuned(name: str) -> bool:
    """As in "cuBLAS", "torch.matmul" or "PyTorch 2.4"."""
    return not {backend_name(name), backend_name(re.split(r"\W", name)[0])}.isdisjoint(TUNED)


def _backends(rows: pd.DataFrame, names: pd.Series) -> dict[int, kernel_names.Backend]:
    """By the names of the kernels, for the rows that state no backend."""
    named = pd.concat([rows["op"], names], axis=1)[rows["backend"].isna() & names.notna()]
    return {
        at: kernel_names.backend(op, tuple(name.split(" + ")))
        for at, op, name in named.itertuples()
        if isinstance(name, str) and not is_tuned(name)
    }


def libraries(rows: pd.DataFrame, names: pd.Series) -> dict[int, str]:
    """The backend of each row whose kernel is one library's, such as CUTLASS's."""
    found = _backends(rows, names).items()
    return {at: name for at, (name, is_own) in found if name and not is_own and name not in TUNED}


def own_kernels(rows: pd.DataFrame, names: pd.Series, spec: GpuSpec | None = None) -> pd.Series:
    """People label a library's kernels loosely, so a name must say more than that it is unknown."""
    unknown = [at for at, backend in _backends(rows, names).items() if backend.is_own]
    says_so = rows.index.isin([at for at in unknown if _OWN_WORDS.search(names[at])])
    others = pd.Series(rows.index.isin(unknown) & ~says_so, rows.index)
    return is_slow(rows, typical(rows, slowness(rows, others, spec), names)) | says_so


def other_variants(rows: pd.DataFrame, names: pd.Series) -> pd.Series:
    """Whose kernel's name shows another direction or fusion, as `softmax_backward` may."""
    # The general elementwise op has no direction, and a GEMM's gradients are its other layouts.
    said = rows.reindex(columns=["pattern", "layout"])
    exempt = said["pattern"].notna() | ((rows["op"] == "gemm") & (said["layout"] != "nt"))
    text = names[rows["backend"].isna() & ~exempt].dropna().astype(object).map(str).astype(object)
    other = [
        at
        for at, name in text[text.str.contains(_VARIANT_WORDS, case=False)].items()
        if kernel_names.other_variant(schema.row_query(rows.loc[at].to_dict()).shape, [name])
    ]
    return pd.Series(rows.index.isin(other), rows.index)


def scattered(times_ms: pd.Series, groups: object) -> pd.Series:
    """Where a group's times are a sweep's. A slow first call among repeats leaves their median."""
    grouped = times_ms.groupby(groups, observed=True, dropna=False)
    fast_ms = grouped.transform("quantile", 0.25, interpolation="lower")
    return grouped.transform("median") > _SCATTERED * fast_ms
