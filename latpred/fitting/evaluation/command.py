"""`latpred evaluate`: retrain for each fold of the chosen splits, side by side, and score it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import joblib
import numpy as np
import pandas as pd

from latpred.core.progress import Report
from latpred.errors import DataError, QueryError, suggest
from latpred.fitting import scoring
from latpred.fitting.calibration import choose_shapes, fit_corrections
from latpred.fitting.evaluation import kernel_sets
from latpred.fitting.evaluation.splits import SPLITS, Fold, split_of
from latpred.fitting.training.kernel_groups import by_kernel_group, training_groups
from latpred.fitting.training.kernel_models import fit_model, worker_count
from latpred.fitting.training.settings import Settings
from latpred.measurements.sources import own
from latpred.ops import OPS
from latpred.predicting import query_table
from latpred.predicting.model.kernel_model import without_backend
from latpred.predicting.model.model_folder import Model
from latpred.predicting.selector import ModelSelector
from latpred.predicting.user_data import UserData

_BLOCK_GEMMS = "gemm.fp8_block"


def select(names: Sequence[str], ops: Sequence[str] = ()) -> list[str]:
    """The named splits; with no names, all that score any of `ops`."""
    scoring_them = [name for name, split in SPLITS.items() if not ops or set(ops) & set(split.ops)]
    for name in names:
        if name not in SPLITS:
            raise QueryError(f"Unknown split {name!r}. {suggest(name, SPLITS)}")
        if name not in scoring_them:
            raise QueryError(f"The {name} split scores only {', '.join(SPLITS[name].ops)}.")
    if not scoring_them:
        raise QueryError(f"No split scores {' or '.join(ops)}.")
    return [name for name in scoring_them if not names or name in names]


def scored_ops(names: Sequence[str], ops: Sequence[str] = ()) -> list[str]:
    """The ops that the named splits score, or those of them that are among `ops`."""
    scored = dict.fromkeys(op for name in names for op in SPLITS[name].ops)
    return [op for op in scored if not ops or op in ops]


def _calibration_curve(
    model: Model, rows: pd.DataFrame, counts: Sequence[int], seed: int
) -> Iterator[tuple[int, pd.DataFrame]]:
    """For each count, calibrate on that many rows, chosen by shape alone, and score the rest."""
    selector = ModelSelector(model)
    asked = scoring.as_asked(selector, rows)
    candidates = choose_shapes.CandidateShapes.of(selector, asked)
    order = choose_shapes.most_informative(candidates, max(counts), seed)
    # A table may time one shape twice; every copy of a revealed shape goes with it.
    same = np.unique(candidates.coordinates, axis=0, return_inverse=True)[1].ravel()
    for count in counts:
        revealed = order[:count]
        corrections = fit_corrections.kept(fit_corrections.fit(selector, rows.iloc[revealed]))
        hidden = ~np.isin(same, same[revealed])
        answers = query_table.predict_table(
            selector, asked[hidden], user_data=UserData(corrections=corrections)
        )
        yield count, scoring.beside_measurements(answers, rows[hidden])


def score_fold(
    name: str, fold: Fold, settings: Settings, lent: Mapping[str, pd.DataFrame] | None = None
) -> pd.DataFrame:
    """`lent` holds the rows of the op's neighbours."""
    off_grid = SPLITS[name].pools_sets
    named, default = fold.test, fold.test.assign(backend=None)
    tables = [named, default] if off_grid else [named if fold.as_measured else default]
    parts = [part for rows in tables for part in by_kernel_group(OPS[fold.op], rows)]
    # Where the fold has no rows for a backend's own kernel model, the typical one answers.
    left = {group.name for group, _ in training_groups(OPS[fold.op], fold.train)}
    needed = {g.name if g.name in left else without_backend(g.name) for g, _ in parts}
    needed |= {_BLOCK_GEMMS} if fold.lends_gemms else set()
    entries = pd.concat([rows[["gpu", "backend"]].astype(object).fillna("") for _, rows in parts])
    asked = tuple(entries.drop_duplicates().itertuples(index=False, name=None))
    settings = dataclasses.replace(settings, asked=asked, **fold.settings)
    model = fit_model({**(lent or {}), fold.op: fold.train}, settings, jobs=1, only=needed)
    if fold.reveal:
        curve = _calibration_curve(model, fold.test, fold.reveal, settings.seed)
        return pd.concat([scored.assign(split=f"{name}-{count}") for count, scored in curve])
    scored = scoring.predict_rows(model, fold.test, as_measured=fold.as_measured).assign(split=name)
    if not off_grid:
        return scored
    sets = kernel_sets.of_rows(fold.test)
    pooled = {"sets": scored, "default": scoring.predict_rows(model, fold.test, as_measured=False)}
    return pd.concat(
        [scored, *(rows.assign(split=f"{name}-{how}", op=sets) for how, rows in pooled.items())]
    )


def run(
    rows: Mapping[str, pd.DataFrame],
    names: Sequence[str],
    seed: int,
    report: Report,
    ops: Sequence[str] = (),
) -> tuple[pd.DataFrame, list[str]]:
    """Every scored row, and a sentence on each split that the sources at hand cannot make."""

    def lent_to(fold: Fold) -> dict[str, pd.DataFrame]:
        if fold.lends_gemms and "gemm" in rows:
            return {"gemm": rows["gemm"][rows["gemm"]["dtype"] == "fp8_block"]}
        tables = {op: rows[op] for op in OPS[fold.op].neighbours if op in rows}
        ours = {op: table[table["origin"] == own.ORIGIN] for op, table in tables.items()}
        return {op: table[fold.lends(table)] for op, table in ours.items()} if fold.lends else {}

    def tasks() -> Iterator[object]:
        for name in names:
            for op in filter(rows.__contains__, scored_ops([name], ops)):
                for fold in SPLITS[name].folds(op, rows[op], seed):
                    if len(fold.train) and len(fold.test):
                        yield joblib.delayed(score_fold)(
                            name, fold, Settings(seed=seed), lent_to(fold)
                        )

    jobs = worker_count()
    parallel = joblib.Parallel(
        jobs, return_as="generator", pre_dispatch=jobs + 1, batch_size=1, max_nbytes=None
    )
    scored = []
    report("Evaluating", 0, len(names))
    for part in parallel(tasks()):
        scored.append(part)
        report("Evaluating", names.index(split_of(part["split"].iloc[0])) + 0.5, len(names))
    report("Evaluating", len(names), len(names))
    made = {split_of(part["split"].iloc[0]) for part in scored}
    notes = [
        f"The {name} split has no rows: its source is missing."
        for name in names
        if name not in made
    ]
    if not scored:
        raise DataError(" ".join([*notes, "Run `latpred data fetch`."]))
    return pd.concat(scored, ignore_index=True), notes
