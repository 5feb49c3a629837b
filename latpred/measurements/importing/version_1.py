"""The migration of imports whose record has version 1.

Such an import left out the rows that the store had already, so undoing an earlier import would
take those from it too. Before that, its files are read again and stored whole.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from latpred.errors import LatpredError
from latpred.measurements.importing import ledger
from latpred.measurements.importing.reading import Reading, read
from latpred.measurements.store import store

_MOST_GUESSES = 3  # of each option


class Rereading(NamedTuple):
    readings: list[tuple[str, Reading]]  # an import's id, and its file as it was then
    unread: list[str]  # the paths of the files that are gone, or do not read as they did


def _likely_options(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Guesses at the import's options, which the record lacks, from the labels of its rows."""
    labels = {}
    for name in ("gpu", "dtype", "backend", "model"):
        counts = rows[name].value_counts()
        labels[name] = counts.index[counts > 0][:_MOST_GUESSES].tolist()
    # Where a file states a GPU or a dtype, it overrules the option.
    guesses = [labels["gpu"] or [None], labels["dtype"] or [None]]
    guesses += [[None, *labels["backend"]], [None, *labels["model"]]]
    return (dict(zip(labels, guess, strict=True)) for guess in itertools.product(*guesses))


def _reading(record: ledger.Record, path: str) -> Reading | None:
    if not Path(path).is_file():
        return None
    for options in _likely_options(store.load(usable_only=False, only=[record.id])):
        with contextlib.suppress(LatpredError):
            reading = read(path, **options)
            if ledger.plan([reading]).additions[0].is_empty:
                return reading
    return None


def read_again(later: Sequence[ledger.Record]) -> Rereading:
    """Read the files of the imports that have version 1."""
    files = [(each, file["path"]) for each in later if not each.is_whole for file in each.files]
    found = [(record.id, path, _reading(record, path)) for record, path in files]
    return Rereading(
        readings=[(name, reading) for name, _, reading in found if reading],
        unread=[path for _, path, reading in found if not reading],
    )


def complete(again: Rereading) -> None:
    """Store each file again, whole, as an import that is undone together with its first."""
    for name, reading in again.readings:
        if (planned := ledger.plan([reading])).id:
            ledger.commit(planned, completes=name)
