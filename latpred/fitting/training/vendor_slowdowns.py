"""What one vendor's few measured kernels say about its other ones.

A kernel model that has only NVIDIA's rows takes an AMD card for faster than it is, because AMD's
libraries achieve less of the datasheet's rates. Where an op has a kernel model for each vendor,
that gap can be measured. It is then applied in the kernel models that lack the vendor.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.fitting import scoring
from latpred.fitting.launch_overhead import without_host_time
from latpred.fitting.training.kernel_groups import by_kernel_group
from latpred.ops import OPS
from latpred.predicting.model.kernel_model import FEWEST_LIBRARY_ROWS, without_backend
from latpred.predicting.model.model_folder import Model


def _is_library_kernel(op: str) -> bool:
    """Whether each vendor tunes a kernel of its own, and does not just stream memory."""
    return OPS[op].kind not in ("elementwise", "collective")


def _ratios(model: Model, op: str, rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Measured over predicted times, where the op's typical kernel model lacks the vendor."""
    for group, part in by_kernel_group(OPS[op], rows):
        typical = model.kernel_models.get(without_backend(group.name))
        if typical is None or group.name == typical.name:
            continue
        foreign = [g for g in part["gpu"].unique() if resolve_gpu(g).vendor not in typical.vendors]
        if len(part := without_host_time(part[part["gpu"].isin(foreign)])):
            alone = Model({typical.name: typical}, {})
            scored = scoring.predict_rows(alone, part, as_measured=False)
            yield scored.assign(ratio=scored["measured_ms"] / scored["gpu_time_ms"])


def measure(model: Model, rows: Mapping[str, pd.DataFrame]) -> dict[str, dict[str, float]]:
    """By vendor and family, the factor by which its kernels are slower than other vendors' say.

    One badly served op, or one young library, says little about the rest. So this is the median
    ratio of the op that comes out fastest, and no more than that of the vendor's median family.
    """
    medians: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for op in rows:
        if _is_library_kernel(op) and (parts := list(_ratios(model, op, rows[op]))):
            for gpu, ratios in pd.concat(parts).groupby("gpu", observed=True)["ratio"]:
                if len(ratios) >= FEWEST_LIBRARY_ROWS:
                    spec = resolve_gpu(str(gpu))
                    medians[spec.vendor][spec.family].append(float(ratios.median()))
    found = {}
    for vendor, families in sorted(medians.items()):
        usual = statistics.median(map(min, families.values()))
        found[vendor] = {name: round(min(usual, *families[name]), 2) for name in sorted(families)}
    return found


def carry_to_other_models(model: Model, rows: Mapping[str, pd.DataFrame]) -> None:
    """Give each model of a library's kernels the slowdowns of the vendors that it lacks."""
    slowdowns = measure(model, rows)
    for kernel_model in model.kernel_models.values():
        if _is_library_kernel(kernel_model.op):
            kernel_model.slowdowns = {
                v: by for v, by in slowdowns.items() if v not in kernel_model.vendors
            }
