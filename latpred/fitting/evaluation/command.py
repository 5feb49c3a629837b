"""The named splits, and running their folds side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import joblib
import pandas as pd

from latpred.core.progress import Report
from latpred.errors import DataError, QueryError, suggest
from latpred.fitting import scoring
from latpred.fitting.evaluation import kernel_sets, splits
from latpred.fitting.evaluation.replay import replay
from latpred.fitting.evaluation.splits import Fold, unseen_family, unseen_shapes
from latpred.fitting.training.kernel_groups import by_kernel_group
from latpred.fitting.training.kernel_models import fit_model, worker_count
from latpred.fitting.training.settings import Settings
from latpred.measurements.sources import own
from latpred.ops import OPS
from latpred.predicting.model.kernel_model import without_backend


class Split(NamedTuple):
    held_out: str
    ops: Sequence[str]
    folds: splits.Folds
    pools_sets: bool = False  # also scores `kernel_sets`, with the backend and without


_BOTH = ("gemm", "attention")
_NO_TREES = {
    name: stage._replace(trees=1, min_leaf_rows=10**9)
    for name, stage in Settings().stages().items()
}
_SHAPES = "a fifth of the (N, K) pairs or head geometries, on every GPU"
_FAMILY = "the GPU and all of its compute capability"
_BEYOND = "every GEMM with M >= 8192"
_PLAIN = "; trained on the plain columns of SGLang's tables alone"

_GEMM = ("gemm",)

SPLITS = {
    "off-grid": Split(
        "a fifth of our own random shapes, by shape family. They are asked about with their "
        "backend, and under `default` without it; `sets` and `default` pool like kernels",
        kernel_sets.OPS,
        splits.off_grid,
        pools_sets=True,
    ),
    "new-sizes": Split(
        "a tenth of the values of N and of K, or a fifth of the (group, head_dim) pairs",
        _BOTH,
        splits.new_sizes,
    ),
    "source": Split(
        "one project's rows of a GPU that another measured too; the default call on them",
        _BOTH,
        splits.one_source,
    ),
    "tables": Split(
        "a fifth of the shape families of the op's public tables, on every GPU",
        ("conv2d", "mla", "linear_attention", "all_gather", "reduce_scatter", "all_to_all"),
        splits.other_tables,
    ),
    "shapes": Split(_SHAPES, _BOTH, unseen_shapes()),
    "shapes-plain": Split(_SHAPES + _PLAIN, _BOTH, unseen_shapes(plain=True)),
    "family": Split(_FAMILY, _BOTH, unseen_family()),
    "family-plain": Split(_FAMILY + _PLAIN, _BOTH, unseen_family(plain=True)),
    "beyond": Split(_BEYOND, _GEMM, splits.beyond_the_range()),
    "beyond-plain": Split(_BEYOND + _PLAIN, _GEMM, splits.beyond_the_range(plain=True)),
    "calibration": Split(
        f"{_FAMILY}; calibrated on as many of its GEMMs as the name says, and scored on the rest",
        _GEMM,
        splits.calibration,
    ),
    "moe": Split("a fifth of the MoE models, scored at skew 1.2", ("moe",), unseen_shapes()),
    "qwen72b": Split(
        "Qwen-72B's shapes; the default call on Vidur's rows of it", _GEMM, splits.qwen72b
    ),
    "gpu": Split(
        "one GPU; the default call on its in-model rows",
        (*_BOTH, "rms_norm", "silu_mul"),
        splits.one_gpu,
    ),
    "vendor": Split(
        "every AMD card; the default call on its rows, of NeuSight's those whose baseline is over "
        "0.5 ms",
        ("gemm", "bmm", "conv2d"),
        splits.other_vendor,
    ),
    "fp32": Split(
        "H100, L4 and A100-PCIE-80GB; NeuSight's rows whose baseline is over 0.5 ms",
        ("bmm", "gemm"),
        splits.fp32,
    ),
}
for _name, _make, _held in (("shapes", unseen_shapes, _SHAPES), ("family", unseen_family, _FAMILY)):
    SPLITS[f"{_name}-no-tiles"] = Split(
        f"{_held}{_PLAIN}, with the tile features hidden from the trees",
        _BOTH,
        _make(plain=True, tile_features=False),
    )
    SPLITS[f"{_name}-no-trees"] = Split(
        f"{_held}{_PLAIN}, with the fitted analytic time and no trees",
        _BOTH,
        _make(plain=True, **_NO_TREES),
    )


def split_of(label: str) -> str:
    """The split that scored rows belong to. Each point of a curve has a label of its own."""
    return label if label in SPLITS else label.rpartition("-")[0]


def select(names: Sequence[str], ops: Sequence[str] = ()) -> list[str]:
    """The named splits; with no names, all that score any of `ops`."""
    fitting = [name for name, split in SPLITS.items() if not ops or set(ops) & set(split.ops)]
    for name in names:
        if name not in SPLITS:
            raise QueryError(f"Unknown split {name!r}. {suggest(name, SPLITS)}")
        if name not in fitting:
            raise QueryError(f"The {name} split scores only {', '.join(SPLITS[name].ops)}.")
    if not fitting:
        raise QueryError(f"No split scores {' or '.join(ops)}.")
    return [name for name in fitting if not names or name in names]


def scored_ops(names: Sequence[str], ops: Sequence[str] = ()) -> list[str]:
    """The ops that the named splits score, or those of them that are among `ops`."""
    scored = dict.fromkeys(op for name in names for op in SPLITS[name].ops)
    return [op for op in scored if not ops or op in ops]


def score_fold(
    name: str, fold: Fold, settings: Settings, lent: Mapping[str, pd.DataFrame] | None = None
) -> pd.DataFrame:
    """`lent` holds the rows of the op's neighbours."""
    off_grid = SPLITS[name].pools_sets
    named, default = fold.test, fold.test.assign(backend=None)
    tables = [named, default] if off_grid else [named if fold.as_measured else default]
    parts = [part for rows in tables for part in by_kernel_group(OPS[fold.op], rows)]
    # Where the fold leaves a backend's own head no rows, the typical one answers.
    left = {kernel_group.name for kernel_group, _ in by_kernel_group(OPS[fold.op], fold.train)}
    kernel_models = {s.name if s.name in left else without_backend(s.name) for s, _ in parts}
    entries = pd.concat([rows[["gpu", "backend"]].astype(object).fillna("") for _, rows in parts])
    asked = tuple(entries.drop_duplicates().itertuples(index=False, name=None))
    settings = dataclasses.replace(settings, asked=asked, **fold.settings)
    model = fit_model({**(lent or {}), fold.op: fold.train}, settings, jobs=1, only=kernel_models)
    if fold.reveal:
        curve = replay(model, fold.test, fold.reveal, settings.seed)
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
