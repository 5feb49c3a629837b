"""What the user has stored in LATPRED_HOME, and what it says about a query."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.measurements.store import lookup
from latpred.ops import OPS
from latpred.ops.base import Op, Work
from latpred.ops.query import Query, query_work
from latpred.predicting.calibration import storage
from latpred.predicting.calibration.apply import Calibration, Corrections
from latpred.predicting.calibration.fit import EstimatorOf
from latpred.predicting.estimator import Estimator
from latpred.predicting.prediction import Prediction, bound_of


def measured_prediction(
    found: lookup.Measured, op: Op, spec: GpuSpec | None, dtype: str, work: Work
) -> Prediction:
    """A cpu has no `spec`, and unknown work is NaN."""
    intensity, bound = work.flops / work.bytes, None
    if spec and not math.isnan(intensity):
        hw = hardware(spec, dtype, COLD_COPIES)
        peaks_us = work.flops / hw.flops_per_us, work.bytes / hw.dram_bytes_per_us
        bound = bound_of(found.time_ms * 1e3, *peaks_us, op.fit_hints.usual_floor_us)
    return Prediction(
        gpu_time_ms=found.time_ms,
        low_ms=found.low_ms,
        high_ms=found.high_ms,
        op=op.name,
        gpu=spec.id if spec else CPU,
        dtype=dtype,
        source="measured",
        support="seen",
        in_range=True,
        notes=list(found.notes),
        flops=work.flops,
        bytes=work.bytes,
        intensity=intensity,
        bound=bound,
        tile=None,
    )


class UserData(NamedTuple):
    """Each part stays the same object until its folder changes, and is None without a folder."""

    measurements: lookup.Stored | None = None
    corrections: Corrections | None = None

    @classmethod
    def current(cls) -> UserData:
        home = os.environ.get("LATPRED_HOME")
        return cls(lookup.measurements.get(home), storage.corrections.get(home))

    def measured(self, query: Query, spec: GpuSpec | None) -> Prediction | None:
        """The answer from stored measurements of exactly this query. A cpu has no `spec`."""
        found = lookup.find(self.measurements, query, spec)
        if found is None:
            return None
        return measured_prediction(found, OPS[query.op], spec, query.dtype, query_work(query))

    def calibration(self, estimator: Estimator, estimator_of: EstimatorOf) -> Calibration | None:
        """What corrects this estimator's answers, if anything does."""
        return self.corrections.calibration(estimator, estimator_of) if self.corrections else None
