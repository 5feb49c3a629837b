"""Storing imports, so that each is there whole or not at all, only once, and can be undone.

An import is one batch of the store, and a record with its files and runs. The record is written
first and counts only while the batch exists, so the batch's rename commits both. An import keeps
all that its files hold, and `store.overlap` counts once what imports share. `plan` compares files
with the store, and `commit` adds them.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core import paths
from latpred.errors import DataError, suggest
from latpred.measurements import schema
from latpred.measurements.audit import imported_rows
from latpred.measurements.importing.reading import Reading
from latpred.measurements.readers import formats
from latpred.measurements.readers.found import EVIDENCE
from latpred.measurements.runs import Run
from latpred.measurements.store import batch_files, keys, overlap, store
from latpred.measurements.store.batch_files import IMPORT_PREFIX
from latpred.measurements.store.keys import Keys
from latpred.measurements.store.overlap import Mask
from latpred.ops import FIELDS

RECORD_VERSION = 2

_QUERY = ("op", "gpu", "dtype", *FIELDS, "backend", "timer", "cache")
_LABELS = ("gpu", "backend", "cache", "model", "status")  # what an import's options can change


@dataclasses.dataclass(frozen=True)
class Record:
    """What is saved of an import beside its rows, in LATPRED_HOME/imports."""

    id: str
    time_ns: int
    files: list[dict[str, Any]]  # each with its path, format and counts
    runs: list[Run]
    run_copies: list[int]  # for each run, as `overlap` describes
    # Version 1 left out what the store had already, and did not say what that was.
    is_whole: bool = True
    completes: str | None = None  # the import of version 1 whose file this holds whole


class Addition(NamedTuple):
    """What one file adds to the store. `calls` says how many of its rows each row stands for."""

    reading: Reading
    rows: pd.DataFrame
    runs: list[Run]
    # What the import saves of the file: the new rows and runs, and those that other imports have.
    kept_rows: pd.DataFrame
    kept_runs: list[Run]

    @property
    def counts(self) -> dict[str, int]:
        usable = self.rows["status"] == "ok"
        calls = self.rows["calls"]
        return {
            "imported": int(calls[usable].sum()),
            "quarantined": int(calls[~usable].sum()),
            "runs": len(self.runs),
        }

    @property
    def is_empty(self) -> bool:
        return self.rows.empty and not self.runs

    @property
    def already_stored(self) -> int:
        calls = int(_calls(self.reading.rows).sum())
        return calls + len(self.reading.runs) - sum(self.counts.values())


def _calls(rows: pd.DataFrame) -> pd.Series:
    """A row of a profiler's summary stands for many."""
    return rows.get("calls", pd.Series(1, rows.index))


def _folder() -> Path:
    return paths.home() / "imports"


def _load(path: Path) -> Record:
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        if saved["version"] <= RECORD_VERSION:
            runs = [Run(**run) for run in saved["runs"]]
            whole = saved["version"] > 1
            copies = list(map(int, saved["run_copies"])) if whole else [0] * len(runs)
            files, completes = list(saved["files"]), saved.get("completes")
            return Record(path.stem, int(saved["time_ns"]), files, runs, copies, whole, completes)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error}). Move it out of that folder.") from error
    raise DataError(f"{path} has version {saved['version']}. Upgrade latpred to read it.")


def records() -> list[Record]:
    """The imports that are in the store, the oldest first."""
    names = filter(batch_files.is_import, store.batches())
    found = (_folder() / f"{name}.json" for name in names)
    return sorted((_load(path) for path in found if path.exists()), key=lambda r: r.time_ns)


def _merge_repeats(rows: pd.DataFrame) -> pd.DataFrame:
    """One row for each shape that a profiler saw, with the median of its calls."""
    query = rows[rows.columns.intersection([*_QUERY, "status"])]
    query = query.assign(rule=rows["reason"].astype(object).map(imported_rows.rule_of))
    groups = query.groupby(list(query), dropna=False, observed=True, sort=False).ngroup()
    times = rows["gpu_time_ms"].groupby(groups)
    firsts = ~groups.duplicated()
    figures = {
        "gpu_time_ms": times.median(),
        "calls": _calls(rows).groupby(groups).sum(),
        "p10_ms": times.quantile(0.1),
        "p90_ms": times.quantile(0.9),
    }
    return rows[firsts].assign(**{k: v[groups[firsts]].to_numpy() for k, v in figures.items()})


def _to_store(reading: Reading) -> pd.DataFrame:
    """The rows as they are saved, with a profiler's counters as JSON in `detail`."""
    rows = reading.rows
    merged = reading.kernels is not None and len(rows)
    rows = _merge_repeats(rows) if merged else rows.assign(calls=1)
    if reading.format == formats.PLAIN:
        return rows
    kept = rows.columns.intersection([*EVIDENCE, "p10_ms", "p90_ms"])
    kept = kept if merged else kept.drop("calls")
    # A line number would make every detail distinct, so only rows that need looking up have one.
    about = rows[kept].assign(line=rows["line"].where(rows["status"] != "ok"))
    details = about.to_json(orient="records", lines=True).splitlines() if len(rows) else []
    tidy = {text: _without_nulls(text) for text in set(details)}
    return rows.assign(detail=[tidy[text] for text in details])


def _without_nulls(text: str) -> str | None:
    known = {name: value for name, value in json.loads(text).items() if value is not None}
    return json.dumps(known) if known else None


def _run_key(run: Run) -> str:
    return json.dumps(dataclasses.asdict(run), sort_keys=True)


def _run_identities(runs: Iterable[Run]) -> Keys:
    return np.array([hash(_run_key(run)) for run in runs], np.int64)


def runs_of(imports: Sequence[Record]) -> list[Run]:
    """Their runs, with one that several of them have there once."""
    runs = [run for record in imports for run in record.runs]
    copies = np.array([count for record in imports for count in record.run_copies], np.int64)
    return list(itertools.compress(runs, overlap.count_once(_run_identities(runs), copies)))


def _imports_of(reading: Reading, known: Sequence[Record]) -> list[Record]:
    path = str(reading.path.resolve())
    return [record for record in known if any(file["path"] == path for file in record.files)]


def _refuse_relabelling(addition: Addition, known: Sequence[Record]) -> None:
    """The same timings under other labels would count twice, and one copy escape a hold-out."""
    earlier = _imports_of(addition.reading, known)
    if not earlier or addition.is_empty:
        return
    stored = store.load(usable_only=False, only=[record.id for record in earlier])
    same_rows = np.isin(keys.identities(addition.rows, _LABELS), keys.identities(stored, _LABELS))
    samples = {_key_without_gpu(run) for record in earlier for run in record.runs}
    if same_rows.all() and set(map(_key_without_gpu, addition.runs)) <= samples:
        raise DataError(
            f"{addition.reading.path} is already stored with another GPU, backend, cache or model. "
            f"To label it anew, first run `latpred import --undo {earlier[0].id}`."
        )


def _key_without_gpu(run: Run) -> str:
    return _run_key(dataclasses.replace(run, gpu=None))


class Import(NamedTuple):
    """What a command would store."""

    id: str | None  # None if earlier imports of the same files have it all
    additions: list[Addition]
    row_copies: Keys  # of the additions' kept rows, one after another
    run_copies: Keys


class _Comparison:
    """Compares one file after another with what is stored, for rows or for runs."""

    def __init__(self, stored: Keys) -> None:
        self._stored = stored
        self._kept = np.empty(0, np.int64)

    def take(self, identities: Keys) -> tuple[Mask, Mask]:
        """Which of a file's rows or runs are new to the store, and which to this import."""
        kept = overlap.is_new(identities, self._kept)
        self._kept = np.append(self._kept, identities[kept])
        return kept & overlap.is_new(identities, self._stored), kept

    def copies(self) -> Keys:
        return overlap.copies_column(self._kept, self._stored)


def _is_repeated(addition: Addition, known: Sequence[Record]) -> bool:
    """Whether earlier imports of that very file have all that it holds."""
    earlier = _imports_of(addition.reading, known)
    if not (addition.is_empty and earlier):
        return addition.kept_rows.empty and not addition.kept_runs
    rows = store.load(usable_only=False, only=[record.id for record in earlier])
    return not (
        overlap.is_new(keys.identities(addition.kept_rows), keys.identities(rows)).any()
        or overlap.is_new(*map(_run_identities, (addition.kept_runs, runs_of(earlier)))).any()
    )


def plan(readings: Sequence[Reading]) -> Import:
    """Compare the files with the store. Nothing is written."""
    known, tables = records(), list(map(_to_store, readings))
    asked = np.concatenate([keys.of_rows(table) for table in tables])
    row_comparison = _Comparison(store.current_index().identities(asked))
    run_comparison = _Comparison(_run_identities(runs_of(known)))
    additions = []
    for reading, table in zip(readings, tables, strict=True):
        masks = row_comparison.take(keys.identities(table))
        rows, kept_rows = (table if mask.all() else table[mask] for mask in masks)
        masks = run_comparison.take(_run_identities(reading.runs))
        runs, kept_runs = (list(itertools.compress(reading.runs, mask)) for mask in masks)
        additions.append(Addition(reading, rows, runs, kept_rows, kept_runs))
        if not additions[-1].already_stored:
            _refuse_relabelling(additions[-1], known)
    repeated = all(_is_repeated(addition, known) for addition in additions)
    name = None if repeated else IMPORT_PREFIX + os.urandom(6).hex()
    return Import(name, additions, row_comparison.copies(), run_comparison.copies())


def commit(planned: Import, completes: str | None = None) -> None:
    """Store what `plan` found. Call both under one `store.exclusively`."""
    additions = [a for a in planned.additions if len(a.kept_rows) or a.kept_runs]
    record = {
        "version": RECORD_VERSION,
        "time_ns": time.time_ns(),
        "files": [
            {"path": str(a.reading.path.resolve()), "format": a.reading.format, **a.counts}
            for a in additions
        ],
        "runs": [dataclasses.asdict(run) for addition in additions for run in addition.kept_runs],
        "run_copies": planned.run_copies.tolist(),
        "completes": completes,
    }
    tables = [addition.kept_rows for addition in additions]
    rows = schema.concat([t[t.columns.intersection(schema.known_columns())] for t in tables])
    with paths.atomic_write(_folder() / f"{planned.id}.json") as scratch:
        scratch.write_text(json.dumps(record), encoding="utf-8")
    store.append(rows, planned.id, planned.row_copies)


def find(wanted: Sequence[str]) -> list[Record]:
    """The imports that these ids or files name; the latest if there are none."""
    known = records()
    if not known:
        raise DataError("There is no import to undo.")
    files = {os.path.realpath(word) for word in wanted}
    latest = max(known, key=lambda record: (not record.completes, record.time_ns))
    chosen = {} if wanted else {latest.id: latest}
    for word in wanted:
        by_id = [
            record for record in known if word in (record.id, record.id.removeprefix(IMPORT_PREFIX))
        ]
        by_file = [r for r in known if any(f["path"] == os.path.realpath(word) for f in r.files)]
        if not (by_id or by_file):
            raise DataError(f"No import matches {word!r}. {suggest(word, [r.id for r in known])}")
        for record in by_file:
            if others := [f["path"] for f in record.files if f["path"] not in files]:
                raise DataError(
                    f"{word} was imported together with {others[0]}. "
                    f"`latpred import --undo {record.id}` removes them all."
                )
        chosen |= {record.id: record for record in by_id + by_file}
    return list((chosen | {r.id: r for r in known if r.completes in chosen}).values())


def count_shared(record: Record, staying: Sequence[Record], coming: Sequence[Reading] = ()) -> int:
    """How many of its rows and runs are also in the imports `staying` or the files `coming`."""
    gone = {each.id for each in records()} - {each.id for each in staying}
    own = keys.identities(store.load(usable_only=False, only=[record.id]))
    others = store.load(usable_only=False, only=[b for b in store.batches() if b not in gone])
    tables = [others, *map(_to_store, coming)]
    other_runs = [*runs_of(staying), *(run for reading in coming for run in reading.runs)]
    rows = ~overlap.is_new(own, np.concatenate([keys.identities(table) for table in tables]))
    runs = ~overlap.is_new(*map(_run_identities, (record.runs, other_runs)))
    return int(rows.sum() + runs.sum())


def undo(record: Record) -> None:
    try:
        store.remove(record.id)
        (_folder() / f"{record.id}.json").unlink()
    except OSError as error:
        raise DataError(f"Cannot undo {record.id}: {error.strerror or error}.") from error
