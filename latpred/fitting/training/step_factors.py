"""The factors that whole steps give a card's constants, where it has no rows of a kernel.

`benchmarks/vision_steps.py` fits them to the bundled model.
"""

from __future__ import annotations

import csv

from latpred.core import paths
from latpred.predicting.model.model_folder import Model


def add_to(model: Model) -> None:
    with (paths.packaged("_data") / "step_factors.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            if kernel_model := model.kernel_models.get(row["kernel_model"]):
                factors = kernel_model.factors.get(row["key"], {})
                kernel_model.factors[row["key"]] = factors | {row["constant"]: float(row["factor"])}
