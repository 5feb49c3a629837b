"""What one vendor's measured GEMMs say about its kernels that have no rows.

A kernel model that has only NVIDIA's rows takes an AMD card for faster than it is. But the gap is
not one factor: a long read is bound by DRAM whoever wrote the kernel, while arithmetic and short
kernels depend on the library. So each of those rates gets a factor of its own.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from latpred.core.backends import OLD_TORCH
from latpred.core.catalog import resolve_gpu
from latpred.fitting.launch_overhead import without_host_time
from latpred.fitting.training import unseen_intervals
from latpred.fitting.training.constants import refine
from latpred.fitting.training.kernel_groups import training_groups
from latpred.fitting.training.levels import by_label
from latpred.fitting.training.sample import ALL_BACKENDS, Sample, draw
from latpred.measurements.features import Array
from latpred.ops import OPS
from latpred.ops.base import Constant
from latpred.predicting.model.kernel_model import SHARED, KernelModel, family_key, vendor_key
from latpred.predicting.model.model_folder import Model

_SCALED = (
    "mma_efficiency",
    "sm_bytes_per_clock",
    "store_bytes_per_clock",
    "hbm_efficiency",
    "gddr_efficiency",
    "floor_us",
)
_FEWEST_ROWS = 200  # of a family's GEMMs, to tell the factors apart
_MOST_ROWS = 2_000
_STIFFNESS = 1e-3
# Rows show a constant if it decides this share of the time in a twentieth of them.
_LEAST_SHARE, _SHOWING_ROWS = 0.3, 0.05


class _Foreign(NamedTuple):
    """One family's rows, in a kernel model whose shared level is another vendor's."""

    model: KernelModel
    vendor: str
    family: str
    sample: Sample


@dataclasses.dataclass
class _FewConstants:
    """A sample of which only the scaled constants are to be fitted."""

    sample: Sample
    log_us: Array
    limits: Mapping[str, Constant]

    def log_analytic_us(self, constants: Mapping[str, float]) -> Array:
        return self.sample.log_analytic_us(constants)

    def gradient(self, constants: Mapping[str, float]) -> dict[str, Array]:
        return self.sample.gradient(constants)


def _foreign(model: Model, rows: Mapping[str, pd.DataFrame]) -> Iterator[_Foreign]:
    rng = np.random.default_rng(0)
    for op in sorted({each.op for each in model.kernel_models.values()}):
        vendors = rows[op]["gpu"].map(lambda gpu: resolve_gpu(gpu).vendor)
        if not OPS[op].is_library_kernel or vendors.nunique() < 2:
            continue
        for group, part in training_groups(OPS[op], rows[op][vendors != vendors.mode()[0]]):
            kernel_model = model.kernel_models.get(group.name)
            if kernel_model is None or OLD_TORCH in kernel_model.backends:
                continue
            if (part := without_host_time(part)).empty:
                continue
            sample = draw(group, part, _MOST_ROWS, rng)
            for family, at in by_label(
                sample.family, np.flatnonzero(sample.backend == ALL_BACKENDS)
            ):
                if (vendor := resolve_gpu(sample.gpu[at[0]]).vendor) not in kernel_model.vendors:
                    yield _Foreign(kernel_model, vendor, family, sample[at])


def _fit_factors(rows: _Foreign) -> dict[str, float]:
    shared = rows.model.constants[SHARED]
    _, learned, _ = unseen_intervals.unseen_errors(rows.model, rows.sample, shared)
    target = rows.sample.log_us - rows.model.carry_over * learned
    shares = rows.sample.gradient(shared)
    shown = [x for x in _SCALED if (np.abs(shares[x]) > _LEAST_SHARE).mean() > _SHOWING_ROWS]
    if not shown:
        return {}
    limits = {name: rows.sample.limits[name]._replace(sd=1.0) for name in shown}
    fitted = refine(_FewConstants(rows.sample, target, limits), shared, _STIFFNESS)
    return {name: round(fitted[name] / shared[name], 3) for name in shown}


def _typical(each: Iterable[dict[str, float]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for factors in each:
        for name, factor in factors.items():
            by_name[name].append(factor)
    return {name: round(statistics.geometric_mean(x), 3) for name, x in sorted(by_name.items())}


def _best_tuned(gemms: list[_Foreign]) -> list[_Foreign]:
    """For each family, its 16-bit GEMMs, which a vendor tunes first; else its largest table."""
    ranked = sorted(gemms, key=lambda each: (each.model.kernels == "16bit", len(each.sample)))
    return list({each.family: each for each in ranked}.values())


def carry_to_other_models(model: Model, rows: Mapping[str, pd.DataFrame]) -> None:
    """Give each model of a library's kernels the factors of the vendors that it has not learned."""
    foreign = list(_foreign(model, rows))
    for vendor in sorted({each.vendor for each in foreign}):
        own = [each for each in foreign if each.vendor == vendor]
        fitted = _best_tuned(
            [x for x in own if x.model.op == "gemm" and len(x.sample) >= _FEWEST_ROWS]
        )
        factors = {family_key(each.family): _fit_factors(each) for each in fitted}
        if not factors:
            continue
        factors[vendor_key(vendor)] = _typical(factors.values())
        lacking = [
            each
            for each in model.kernel_models.values()
            if OPS[each.op].is_library_kernel and vendor not in each.vendors
        ]
        for kernel_model in lacking:
            kernel_model.factors |= factors
        tests = [each for each in own if not any(each is other for other in fitted)]
        for kind in {OPS[each.op].kind for each in lacking}:
            like = [(x.model, x.sample) for x in tests if OPS[x.model.op].kind == kind]
            spread = unseen_intervals.spread_with_factors(like)
            for kernel_model in lacking:
                if spread and OPS[kernel_model.op].kind == kind:
                    kernel_model.vendor_spreads[vendor] = spread.at_most(kernel_model.widest_factor)
