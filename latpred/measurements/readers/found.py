"""What a reader of a user's file is told, and what it gives back."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from latpred.core.backends import TUNED, backend_name
from latpred.core.gpu_spec import GpuSpec
from latpred.measurements.runs import Run

_MOST_BACKENDS = 6  # that a note names

# Columns that a reader may add to its rows, for the audit and for the stored `detail`.
EVIDENCE = (
    "id",  # of the launch or the operator, as the profiler numbers them
    "kernels",  # how many were summed
    "calls",  # how many the row is the average of, in a summary
    "grid",
    "block",
    "registers",
    "blocks",  # in the main kernel's grid, where the shape is a label that it can contradict
    "threads",  # in one block
    "dram_bytes",  # read and written
    "correct",  # false if the output failed the harness's check
)
_MOST_NAMED = 12  # of the columns or metrics that a note lists


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user adds to a file. `latpred.read` describes each."""

    gpu: GpuSpec | str | None = None  # a spec, or "cpu"
    shape: str | None = None
    ids: str | None = None
    kernel: str | None = None
    dtype: str | None = None
    backend: str | None = None
    config: Path | None = None
    tp: int | None = None
    cache: str | None = None
    unit: str | None = None


@dataclasses.dataclass
class Found:
    """What a reader found in a file."""

    rows: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)  # indexed by line
    runs: list[Run] = dataclasses.field(default_factory=list)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)  # by reason
    notes: list[str] = dataclasses.field(default_factory=list)
    # A profiler's kernels. In a summary, each stands for `calls` launches.
    launches: pd.DataFrame | None = None
    checked: bool = False  # whether `rows` has passed the schema already


def unused_note(what: str, names: list[str]) -> list[str]:
    """A note that names a file's unused columns or metrics, if it has any."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return [f"These {what} were not used: {', '.join(names[:_MOST_NAMED])}{more}."] if names else []


def backend_notes(names: Iterable[str]) -> list[str]:
    """A reader may name a backend after a kernel, and the user must know it to ask for it."""
    apart = [name for name in dict.fromkeys(map(backend_name, names)) if name not in TUNED]
    more = ", ..." if len(apart) > _MOST_BACKENDS else ""
    shown = ", ".join(apart[:_MOST_BACKENDS]) + more
    return [f"Rows of {shown} answer only when that backend is named."] if apart else []
