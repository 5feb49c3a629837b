"""Signs that a row with no backend timed something other than a tuned library's kernel.

Such a row answers the default query, so a naive kernel or a backward pass must not pass for one.
"""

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

# Both are multiples of the usual time.
SLOW = 1.5  # a row that is slower may have timed other work
FAR_SLOWER = 2.5  # the median of a library's rows of one op is never this slow
_LAUNCH_MS = 0.005  # the delay that a timer of CUDA events may add

_OWN_WORDS = re.compile(r"triton|naive|custom|tiled|^(my|our)[_-]|^(mine|ours)$|_kernel$", re.I)
_VARIANT_WORDS = r"backward|bwd|fused_?add"
_MOST_SPREAD = 2.0  # the median of one query's times over their lower quartile


def slowness(rows: pd.DataFrame, where: pd.Series, spec: GpuSpec | None = None) -> pd.Series:
    """The time of each row in `where` over its usual time, and NaN for the other rows.

    The usual time needs no trained model. `spec` is a GPU of the rows that the catalog may lack.
    """
    asked = features.with_specs(rows[where & (rows["gpu"] != CPU)], spec)
    # The baseline knows nothing of tiles, alignment and passes, which the op's formula does.
    usual_ms = np.maximum(features.baseline_ms(asked), features.unfitted_times_ms(asked))
    factors: pd.Series = (asked["gpu_time_ms"] - _LAUNCH_MS) / usual_ms
    return factors.reindex(rows.index)


def median_by_label(rows: pd.DataFrame, factors: pd.Series, labels: pd.Series) -> pd.Series:
    """The median over the rows of one op and label. Dropping single rows would bias the rest."""
    groups = [rows["op"], labels.astype(object).map(str)]
    return factors.groupby(groups, observed=True).transform("median").where(factors.notna())


def is_slow(rows: pd.DataFrame, factors: pd.Series) -> pd.Series:
    """Matrix products get the tighter limit, since only their untrained formulas are that close."""
    is_product = rows["op"].isin([op.name for op in OPS.values() if op.kind == "matmul"])
    return factors > np.where(is_product, SLOW, FAR_SLOWER)


def is_tuned(name: str) -> bool:
    """Whether the text names a tuned library, as "cuBLAS" and "torch.matmul" do."""
    return not {backend_name(name), backend_name(re.split(r"\W", name)[0])}.isdisjoint(TUNED)


def _backends(rows: pd.DataFrame, names: pd.Series) -> dict[int, kernel_names.Backend]:
    """The backend that the kernel's name shows, for each row that states none."""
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
    """Which rows timed a kernel of the user's own.

    People label a library's kernels loosely, so an unknown name is not enough. It must have a word
    such as "naive", or most of its rows must be slow.
    """
    unknown = [at for at, backend in _backends(rows, names).items() if backend.is_own]
    says_so = rows.index.isin([at for at in unknown if _OWN_WORDS.search(names[at])])
    others = pd.Series(rows.index.isin(unknown) & ~says_so, rows.index)
    return is_slow(rows, median_by_label(rows, slowness(rows, others, spec), names)) | says_so


def other_variants(rows: pd.DataFrame, names: pd.Series) -> pd.Series:
    """Which rows' kernel names show a direction or a fusion that their fields do not."""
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


def too_spread_for_repeats(times_ms: pd.Series, groups: object) -> pd.Series:
    """Which groups' times vary as a sweep's do. One slow warm-up does not move the median."""
    grouped = times_ms.groupby(groups, observed=True, dropna=False)
    fast_ms = grouped.transform("quantile", 0.25, interpolation="lower")
    return grouped.transform("median") > _MOST_SPREAD * fast_ms
