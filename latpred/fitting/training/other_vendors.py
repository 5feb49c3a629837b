"""What one vendor's measured GEMMs say about its kernels that have no rows.

A kernel model that has only NVIDIA's rows takes an AMD card for faster than it is. But the gap is
not one factor: a long read is bound by DRAM whoever wrote the kernel, while arithmetic and short
kernels depend on the library. So each of the three gets a factor of its own.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.fitting.launch_overhead import without_host_time
from latpred.fitting.training import intervals
from latpred.fitting.training.constants import refine
from latpred.fitting.training.kernel_groups import by_kernel_group
from latpred.fitting.training.levels import by_label
from latpred.fitting.training.sample import ALL_BACKENDS, Sample, draw
from latpred.measurements.features import Array
from latpred.ops import OPS
from latpred.ops.base import Constant
from latpred.predicting.model.kernel_model import SHARED, KernelModel, family_key, vendor_key
from latpred.predicting.model.model_folder import Model

_SCALED = ("mma_efficiency", "hbm_efficiency", "gddr_efficiency", "floor_us")
_FEWEST_ROWS = 200  # of a family's GEMMs, to tell the factors apart
_MOST_ROWS = 2_000
_STIFFNESS = 1e-3
_UNMOVED = 0.01  # a factor this near to 1 belongs to a constant that the rows do not depend on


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

    @property
    def limits(self) -> Mapping[str, Constant]:
        return {name: self.sample.limits[name]._replace(sd=1.0) for name in _SCALED}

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
        for group, part in by_kernel_group(OPS[op], rows[op][vendors != vendors.mode()[0]]):
            kernel_model = model.kernel_models.get(group.name)
            if kernel_model is None or (part := without_host_time(part)).empty:
                continue
            sample = draw(group, part, _MOST_ROWS, rng)
            for family, at in by_label(
                sample.family, np.flatnonzero(sample.backend == ALL_BACKENDS)
            ):
                if (vendor := resolve_gpu(sample.gpu[at[0]]).vendor) not in kernel_model.vendors:
                    yield _Foreign(kernel_model, vendor, family, sample[at])


def _fit_factors(rows: _Foreign) -> dict[str, float]:
    shared = rows.model.constants[SHARED]
    _, learned, _ = intervals.unseen_errors(rows.model, rows.sample, shared)
    target = rows.sample.log_us - rows.model.carry_over * learned
    fitted = refine(_FewConstants(rows.sample, target), shared, _STIFFNESS)
    factors = {name: fitted[name] / shared[name] for name in _SCALED}
    return {name: x for name, x in factors.items() if abs(x - 1) > _UNMOVED}


def _typical(each: Iterable[dict[str, float]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for factors in each:
        for name, factor in factors.items():
            by_name[name].append(factor)
    return {name: round(statistics.geometric_mean(x), 3) for name, x in sorted(by_name.items())}


def carry_to_other_models(model: Model, rows: Mapping[str, pd.DataFrame]) -> None:
    """Give each model of a library's kernels the factors of the vendors that it has not learned."""
    foreign = sorted(_foreign(model, rows), key=lambda each: (each.model.name, each.family))
    for vendor in sorted({each.vendor for each in foreign}):
        own = [each for each in foreign if each.vendor == vendor]
        fits = defaultdict(list)
        for each in own:
            if each.model.op == "gemm" and len(each.sample) >= _FEWEST_ROWS:
                fits[family_key(each.family)].append(_fit_factors(each))
        if not fits:
            continue
        factors = {key: _typical(each) for key, each in fits.items()}
        factors[vendor_key(vendor)] = _typical(factors.values())
        lacking = [
            each
            for each in model.kernel_models.values()
            if OPS[each.op].is_library_kernel and vendor not in each.vendors
        ]
        for kernel_model in lacking:
            kernel_model.factors |= factors
        others = [each for each in own if each.model.op != "gemm"]
        if spread := intervals.spread_with_factors((each.model, each.sample) for each in others):
            for kernel_model in lacking:
                kernel_model.vendor_spreads[vendor] = spread
