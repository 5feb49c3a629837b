"""What the user has stored in LATPRED_HOME, and what it says about a query."""

from __future__ import annotations

import os
from typing import NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.measurements.store import lookup
from latpred.ops.query import Query, query_work
from latpred.predicting.calibration import storage
from latpred.predicting.calibration.apply import Calibration, Corrections
from latpred.predicting.calibration.fit import EstimatorOf
from latpred.predicting.estimator import Estimator
from latpred.predicting.prediction import Prediction, bound_of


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
        flops, moved = query_work(query)
        hw = hardware(spec, query.dtype, COLD_COPIES) if spec else None
        return Prediction(
            gpu_time_ms=found.time_ms,
            low_ms=found.low_ms,
            high_ms=found.high_ms,
            op=query.op,
            gpu=query.gpu,
            dtype=query.dtype,
            source="measured",
            support="seen",
            in_range=True,
            notes=list(found.notes),
            flops=flops,
            bytes=moved,
            intensity=flops / moved,
            bound=bound_of(flops / moved, hw.dram_bytes_per_us, hw.flops_per_us) if hw else None,
            tile=None,
        )

    def calibration(self, estimator: Estimator, estimator_of: EstimatorOf) -> Calibration | None:
        """What corrects this estimator's answers, if anything does."""
        return self.corrections.calibration(estimator, estimator_of) if self.corrections else None
