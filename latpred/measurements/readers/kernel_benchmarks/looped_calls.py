"""Rows of a harness that times one call from the host, over and over on the same tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from latpred.core.backends import TUNED
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements.readers.cache_states import OperandSizes
from latpred.measurements.readers.found import Found
from latpred.measurements.runs import Run
from latpred.ops import OPS

# Python's dispatch and a launch take 20 to 100 us, which only a longer kernel hides.
_HIDES_THE_HOST_MS = 0.2
_MOSTLY_HOST = 2.0  # times the roofline
_NOTE = (
    "A call whose time is mostly its launch is kept as a run. A profiler times the kernel alone."
)


def _operands(row: dict[str, Any], shape: dict[str, Any], spec: object) -> OperandSizes | None:
    try:
        return (
            OperandSizes.of(row["op"], shape, row["dtype"], spec)
            if isinstance(spec, GpuSpec)
            else None
        )
    except QueryError:  # the schema reports it, with its line
        return None


def separate_host_time(
    rows: pd.DataFrame, specs: list[object], name: str, found: Found
) -> pd.DataFrame:
    """Move the rows whose time is mostly the host's to `found.runs`, and return the rest.

    Those are marked warm where L2 holds their operands. `specs` has each row's GPU, and `name` is
    the file's format.
    """
    warm, mostly_host = np.zeros((2, len(rows)), bool)
    for at, (row, spec) in enumerate(zip(rows.to_dict("records"), specs, strict=True)):
        shape = {
            field: row[field] for field in OPS[row["op"]].field_names if pd.notna(row.get(field))
        }
        if (operands := _operands(row, shape, spec)) is None or row.get("correct") is False:
            continue
        time_ms = row["gpu_time_ms"]
        warm[at] = operands.cache_matters(time_ms)
        if (
            row["backend"] in TUNED
            and _MOSTLY_HOST * operands.roofline_ms < time_ms < _HIDES_THE_HOST_MS
        ):
            mostly_host[at] = True
            settings = {**shape, "dtype": row["dtype"], "backend": row["backend"]}
            found.runs.append(Run(name, row["op"], getattr(spec, "id", None), settings, [time_ms]))
    if mostly_host.any():
        found.notes.append(_NOTE)
    cache = pd.Categorical.from_codes(np.where(warm, 0, -1), pd.Index(["warm"], object))
    return rows.assign(cache=cache)[~mostly_host]
