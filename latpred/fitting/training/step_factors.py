"""The factors that whole steps give a card's constants, where it has no rows of a kernel.

`benchmarks/vision_steps.py` fits them to the bundled model.
"""

from __future__ import annotations

import csv
from collections.abc import Collection

from latpred.core import paths
from latpred.core.gpu_spec import GpuSpec
from latpred.predicting.model.kernel_model import family_key
from latpred.predicting.model.model_folder import Model


def add_to(model: Model, without: Collection[GpuSpec] = ()) -> None:
    """`without` are held-out cards, whose families' steps must not count either."""
    held_out = {family_key(spec.family) for spec in without}
    with (paths.packaged("_data") / "step_factors.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            kernel_model = model.kernel_models.get(row["kernel_model"])
            if kernel_model and row["key"] not in held_out:
                factors = kernel_model.factors.get(row["key"], {})
                kernel_model.factors[row["key"]] = factors | {row["constant"]: float(row["factor"])}
