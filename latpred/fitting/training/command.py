"""`latpred train`: gather rows, hold some out, fit, and score on what was held out."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latpred.core import paths
from latpred.core.catalog import resolve_gpu
from latpred.core.progress import Report, silent
from latpred.core.version import VERSION
from latpred.errors import DataError, LatpredError
from latpred.fitting import scoring
from latpred.fitting.training import step_factors
from latpred.fitting.training.holdouts import HoldOut
from latpred.fitting.training.kernel_groups import KernelGroup, by_kernel_group
from latpred.fitting.training.kernel_models import fit_model, ops_of, unfitted_kernel_model
from latpred.fitting.training.settings import Settings
from latpred.measurements import features, schema, tables
from latpred.measurements.audit import units
from latpred.measurements.readers.found import Options
from latpred.measurements.readers.plain_tables import plain
from latpred.measurements.sources import corpus
from latpred.measurements.sources.base import Rows
from latpred.measurements.sources.own import ORIGIN as OWN_ORIGIN
from latpred.measurements.store import sharing, store
from latpred.ops import OPS, with_neighbours
from latpred.ops.query import Context
from latpred.predicting.model.kernel_model import SHARED
from latpred.predicting.model.model_folder import Model
from latpred.predicting.selector import best_kernel_model

Tell = Callable[[str], object]  # shows the user a note


def _read_table(path: Path, note: Tell) -> pd.DataFrame:
    table = tables.read_table(path, note)
    try:
        if named := plain.spec_files(table):
            schema.check_measurements(table, row_word="line")  # before a spec is stored for it
        for name in named:
            store.save_gpu(resolve_gpu(name))
        found = plain.from_cells(table, "line", Options())
    except LatpredError as error:
        raise DataError(f"{path}: {error}") from error
    rows = found.rows.reset_index(drop=True)
    for sentence in filter(None, [*found.notes, units.wrong_unit(rows)]):
        note(f"{path}: {sentence}")
    return units.quarantine_wrong_units(rows)


def own_tables(data: Sequence[Path], public: bool, note: Tell) -> list[pd.DataFrame]:
    """The given files, and the store unless files alone were asked for."""
    own = [_read_table(path, note) for path in data]
    return [*own, store.load(usable_only=False)] if public or not data else own


def gather_rows(
    own: Sequence[pd.DataFrame], public: bool, report: Report, ops: Sequence[str] = ()
) -> corpus.Corpus:
    wanted = with_neighbours(ops)
    mine = (Rows(rows, Counter()) for rows in own)
    gathered = corpus.load_all(report, wanted, mine) if public else corpus.gather(mine, ops=wanted)
    if not any(op in gathered.rows for op in ops or OPS):
        left_out = (gathered.set_aside + gathered.skipped).items()
        why = [
            *gathered.notes,
            *(f"{count:,} rows were left out: {reason}." for reason, count in left_out),
        ]
        fix = "Pass --data FILE, collect or import measurements, or set LATPRED_MIRROR."
        raise DataError(
            " ".join([f"There are no {' or '.join(ops) or 'GPU'} rows to train on.", *why, fix])
        )
    return gathered


@dataclasses.dataclass
class Trained:
    model: Model
    scored: pd.DataFrame | None  # the held-out rows, predicted
    notes: list[str]


def _provenance(rows: dict[str, pd.DataFrame], settings: Settings) -> dict[str, Any]:
    origins: Counter[str] = Counter()
    for table in rows.values():
        for name, count in table["origin"].astype(object).fillna("unstated").value_counts().items():
            origins[sharing.origin(name)] += count
    return {
        "latpred": VERSION,
        "settings": dataclasses.asdict(settings),
        "sampling": "seeded; equal shares for each family, GPU, source and backend in turn",
        "rows_by_origin": dict(origins),
    }


def _can_borrow(model: Model, group: KernelGroup, row: pd.DataFrame) -> bool:
    """Whether the kernel model that would answer the row prices it with the group's own formula."""
    op, (gpu, dtype, backend) = group.op, row[["gpu", "dtype", "backend"]].iloc[0]
    variant = int(np.max(op.variant(features.shape_columns(op, row))))
    backend = backend if isinstance(backend, str) else None
    lender = best_kernel_model(
        model, Context(op, resolve_gpu(gpu), dtype, backend, "cold", variant)
    )
    return bool(lender and lender.constants[SHARED].keys() == group.cost_model.constants.keys())


def _add_formulas(model: Model, held: dict[str, pd.DataFrame]) -> list[str]:
    """Add a bare formula for each kind of held-out row that nothing else in the model can price.

    Otherwise the bundled model would answer, which has learned those very rows.
    """
    added = {}
    for op, rows in held.items():
        for group, part in by_kernel_group(OPS[op], rows):
            if group.name not in model.kernel_models and not _can_borrow(model, group, part[:1]):
                added[group.name] = unfitted_kernel_model(group, part)
    model.kernel_models |= added
    return list(added)


def train(
    gathered: corpus.Corpus,
    holdout: HoldOut,
    settings: Settings,
    report: Report = silent,
    ops: Sequence[str] = (),
) -> Trained:
    """Consumes `gathered.rows`, so that millions of rows are not held twice."""
    kept, held = {}, {}
    removed: Counter[str] = Counter()
    for op in list(gathered.rows):
        rows = gathered.rows.pop(op)
        removed.update({name: int(mask.sum()) for name, mask in holdout.masks(op, rows)})
        mask = holdout.mask(op, rows)
        kept[op], held[op] = rows[~mask], rows[mask]
    notes = [
        f"No rows belong to {name}, so nothing was held out for it."
        for name in removed
        if not removed[name]
    ]
    kept = {op: rows for op, rows in kept.items() if len(rows)}
    if not kept:
        raise DataError("The hold-outs remove every row. Hold out less, or add data.")

    model = fit_model(kept, settings, report, only=ops)
    # Those factors correct what our own rows say of other cards, and would not suit anyone else's.
    if any((rows["origin"] == OWN_ORIGIN).any() for rows in kept.values()):
        step_factors.add_to(model, without=[*holdout.gpus, *holdout.families])
    formula_only = _add_formulas(model, {op: held[op] for op in ops_of(ops) or held if op in held})
    model.training |= _provenance(kept, settings) | {
        "held_out": holdout.describe() | {"rows": sum(map(len, held.values()))},
        "set_aside": dict(gathered.set_aside),
        "skipped": dict(gathered.skipped),
    }
    overhead = model.training["rows_with_launch_overhead"]
    if any(overhead.values()):
        notes.append(
            f"Launch overhead was subtracted from {overhead['subtracted']:,} rows whose timer is "
            f"events or host, and {overhead['left_out']:,} that it dominates were left out."
        )
    if formula_only:
        notes.append(
            f"Every row of {', '.join(formula_only)} was held out, so their formulas answer alone."
        )
    scored = [
        scoring.predict_rows(model, rows, as_measured=True)
        for op, rows in held.items()
        if len(rows) and (not ops or op in ops_of(ops))
    ]
    return Trained(model, pd.concat(scored, ignore_index=True) if scored else None, notes)


def default_folder(kind: str) -> Path:
    """A new folder under LATPRED_HOME, numbered after those that are there."""
    folders = (paths.home() / "models" / f"{kind}-{number}" for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
