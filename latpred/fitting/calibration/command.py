"""One `latpred calibrate`: measure if asked, fit the user's stored rows, and store what helps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import pandas as pd

from latpred.collectors import misses
from latpred.core.gpu_spec import GpuSpec
from latpred.core.progress import Report
from latpred.errors import DataError
from latpred.fitting.calibration import choose_shapes, fit_corrections
from latpred.fitting.launch_overhead import without_host_time
from latpred.measurements.audit import physics, units
from latpred.measurements.store import batch_files, keys, lookup, store
from latpred.measurements.store.index import Index
from latpred.ops import OPS
from latpred.ops.query import Query
from latpred.predicting.calibration import storage
from latpred.predicting.calibration.apply import Corrections
from latpred.predicting.selector import ModelSelector


def _is_stored(stored: Index, query: Query) -> bool:
    return any(
        timing.backend == query.backend and (timing.cache == "warm") == (query.cache == "warm")
        for timing in stored.timings(keys.of_query(query))
    )


def measure(
    selector: ModelSelector,
    spec: GpuSpec,
    ops: Sequence[str],
    dtype: str,
    count: int,
    report: Report,
) -> list[str]:
    """Time the most informative shapes that are not stored yet. Returns notes on any failures."""
    stored = store.current_index()
    chosen = choose_shapes.shapes_to_measure(selector, spec, ops, dtype, count)
    wanted = [query for query in chosen if not _is_stored(stored, query)]
    reasons = Counter(misses.measure(wanted, report=report).values())
    if wanted and reasons.total() == len(chosen):
        raise DataError(
            f"None of the {len(wanted):,} shapes was timed. {reasons.most_common(1)[0][0]}"
        )
    return [f"{count:,} shapes: {reason}" for reason, count in reasons.most_common()]


def _unit_notes(rows: pd.DataFrame) -> list[str]:
    """A note on each file whose times are in another unit. The store has set its rows aside."""
    notes = []
    for (batch, origin), part in rows.groupby(["batch", "origin"], observed=True, dropna=False):
        if finding := units.wrong_unit(part):
            notes.append(f"{origin if isinstance(origin, str) else batch} is left out. {finding}")
            if batch_files.is_import(batch):
                notes[-1] += f" Run `latpred import --undo {batch}`, and import the mended file."
    return notes


def _without_overhead(rows: pd.DataFrame) -> pd.DataFrame:
    short = lookup.is_mostly_overhead(rows["gpu"], rows["timer"], rows["gpu_time_ms"])
    return without_host_time(rows)[lambda kept: ~short[kept.index]]


def _usable_rows(
    selector: ModelSelector, spec: GpuSpec, ops: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The stored rows to fit, and notes on those left out. With none to fit, it is an error."""
    stored = store.load(usable_only=False, gpu=spec.id)
    stored = stored[stored["op"].isin(ops) | (not ops)]
    rows, notes = stored[stored["status"] == "ok"], _unit_notes(stored)
    filters: tuple[tuple[str, Callable[[pd.DataFrame], pd.DataFrame]], ...] = (
        ("they are marked held_out", lambda r: r[~r["held_out"]]),
        ("physics rules them out", lambda r: r[physics.impossible(r).isna()]),
        ("they are so slow that their unit may be microseconds", lambda r: r[~units.too_slow(r)]),
        ("the model lacks their op", lambda r: r[[selector.knows(op) for op in r["op"]]]),
        ("launch overhead dominates them", _without_overhead),
    )
    for why, keep in filters:
        kept = keep(rows) if len(rows) else rows
        if len(kept) < len(rows):
            notes.append(f"{len(rows) - len(kept):,} rows were left out: {why}.")
        rows = kept
    if len(rows):
        return rows, notes
    if stored.empty:
        cause = (
            f"There are no measurements of {' or '.join(ops) or 'any op'} on {spec.id}. "
            "Add --measure on a machine that has it, or use `latpred import`."
        )
    else:
        cause = f"No measurement of {spec.id} is usable."
        notes = notes or ["`latpred data summary` says why."]
    if storage.path_of(spec.id).exists():
        notes.append("Its earlier calibration still applies: --reset removes it.")
    raise DataError(" ".join([cause, *notes]))


def calibrate(
    selector: ModelSelector, spec: GpuSpec, ops: Sequence[str], *, force: bool = False
) -> tuple[list[fit_corrections.CalibrationResult], list[str]]:
    """Refit `ops`, or with none every op that has rows. Also returns notes on rows left out."""
    # From reading the rows to storing the result, so that no undo or other calibrate comes between.
    with store.exclusively():
        rows, notes = _usable_rows(selector, spec, ops)
        outcomes = fit_corrections.fit(selector, rows, force=force)
        refitted = [op for op in ops or OPS if selector.knows(op)]
        try:
            known = storage.read(storage.path_of(spec.id))
        except storage.DamagedError:
            if ops:
                raise
            known = Corrections()
            notes.append("The earlier calibration was damaged, and is replaced.")
        others = [correction for key, correction in known.items() if key.op not in refitted]
        storage.write(spec, [*others, *fit_corrections.kept(outcomes).values()])
    return outcomes, notes


def reset(spec: GpuSpec, ops: Sequence[str]) -> None:
    """Forget the calibration of `ops`, or with none of every op. The measurements stay."""
    with store.exclusively():
        known = storage.read(storage.path_of(spec.id)).items() if ops else ()
        storage.write(spec, [correction for key, correction in known if key.op not in ops])
