"""What undoing an import means for the calibrations that were fitted to its rows.

Call both functions, and remove the rows, under one `store.exclusively()`.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np
import pandas as pd

from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.ops.query import Query
from latpred.predicting.calibration import storage
from latpred.predicting.calibration.apply import CorrectionKey
from latpred.predicting.calibration.fit import Point


def _times_us(rows: pd.DataFrame) -> dict[Query, list[float]]:
    times_us = defaultdict(list)
    for query, time_ms in zip(schema.row_queries(rows), rows["gpu_time_ms"], strict=True):
        times_us[query].append(time_ms * 1e3)
    return times_us


def _loses_rows(point: Point, going_us: list[float], staying_us: list[float]) -> bool:
    """Not if another import has the same rows, or the point's time came from those that stay."""
    if not Counter(going_us) - Counter(staying_us):
        return False
    backing_us = [*staying_us, statistics.median(staying_us)] if staying_us else []
    return not np.isclose(backing_us, point.time_us, rtol=1e-9).any()


def fitted_to(batch: str) -> list[CorrectionKey]:
    """The stored corrections with a measurement that would leave the store with this batch."""
    known = storage.read_all()
    others = [name for name in store.batches() if name != batch]
    lost = []
    for gpu in dict.fromkeys(key.gpu for key in known):
        if not (going := _times_us(store.load(only=[batch], gpu=gpu))):
            continue
        staying = _times_us(store.load(only=others, gpu=gpu))
        for key, correction in known.items():
            points = ((point, point.query) for point in correction.points if key.gpu == gpu)
            if any(_loses_rows(point, going[query], staying[query]) for point, query in points):
                lost.append(key)
    return lost


def forget(keys: Collection[CorrectionKey]) -> None:
    """Remove these corrections, and keep the others of their GPUs."""
    storage.migrate_older_files()
    for gpu in {key.gpu for key in keys}:
        known = storage.read(storage.path_of(gpu))
        spec = next(iter(known.values())).points[0].context.spec
        storage.write(spec, [known[key] for key in known if key not in keys])
