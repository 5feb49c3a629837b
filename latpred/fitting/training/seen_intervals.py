"""Size the intervals of measured GPUs, from shapes and sources that are held out."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.fitting.training.holdouts import held_out_shapes, shape_folds
from latpred.fitting.training.kernel_groups import KernelGroup
from latpred.fitting.training.levels import LevelFit, by_label
from latpred.fitting.training.sample import ALL_BACKENDS, Sample, draw
from latpred.fitting.training.settings import SPARSE_ROWS, Settings
from latpred.fitting.training.spreads import (
    FEWEST_ROWS,
    OTHER_HOST,
    SCORED_ROWS,
    SPREAD_OF_FEW_FAMILIES,
    LogErrors,
    corrections,
    log_errors,
    spread_of,
)
from latpred.measurements import features
from latpred.measurements.schema import Mask
from latpred.ops.collectives import link_class
from latpred.predicting.model.forest import Positions
from latpred.predicting.model.kernel_model import KernelModel, Spread, backend_key, gpu_key

_HELD_OUT_SHARE, _UNALIGNED_HELD_OUT_SHARE = 0.15, 0.33
_FOLDS = 4
_ENOUGH_OWN_ROWS = 100  # of a GPU, to leave out its neighbours' errors
# Sources that time the same GEMMs on the same GPU differ by 3 to 15%.
_OTHER_SOURCE = Spread.of_factor(1.13)

Asked = tuple[tuple[str, str], ...]  # as in `Settings`


def _held_out(group: KernelGroup, rows: pd.DataFrame, seed: int) -> list[Mask]:
    """Several folds for sparse or borrowed rows, and otherwise one hold-out."""
    if len(rows) < SPARSE_ROWS or len(group.cost_models) > 1:
        return shape_folds(rows, _FOLDS, seed)
    held = held_out_shapes(group.op, rows, _HELD_OUT_SHARE, seed)
    odd = features.unaligned(rows)
    # Unaligned shapes have an interval of their own, and are few.
    held[odd] = held_out_shapes(group.op, rows[odd], _UNALIGNED_HELD_OUT_SHARE, seed)
    return [held]


@dataclasses.dataclass
class _HeldOutErrors:
    """The errors on held-out shapes, sorted by the interval that each will size."""

    # By GPU and backend.
    by_entry: dict[tuple[str, str], list[LogErrors]] = dataclasses.field(default_factory=dict)
    unaligned: list[LogErrors] = dataclasses.field(default_factory=list)

    def of(self, gpu: str, backend: str) -> list[LogErrors]:
        return _joined(self.by_entry.get((gpu, backend), []))


def _joined(parts: list[LogErrors]) -> list[LogErrors]:
    """As one part, so that every row weighs the same."""
    log_us, errors = ([part[column] for part in parts] for column in range(2))
    return [(np.concatenate(log_us), np.concatenate(errors))] if parts else []


def _own_errors(trial: KernelModel, sample: Sample, gpu: str, backend: str) -> LogErrors:
    constants = trial.constants[trial.key(gpu_key(gpu), backend)]
    return log_errors(*corrections(trial, sample, constants, trial.own_forests(gpu, backend)))


def _score(trial: KernelModel, scored: Sample, asked: Asked, errors: _HeldOutErrors) -> None:
    def part(gpu: str, backend: str, at: Positions) -> LogErrors:
        return _own_errors(trial, scored[at], gpu, backend)

    for gpu, mine in by_label(scored.gpu, np.arange(len(scored))):
        entries = dict(by_label(scored.backend, mine)) if gpu in trial.gpus else {}
        for backend, at in entries.items():
            if asked and (gpu, backend) not in asked:
                continue
            odd = scored.unaligned[at]
            # A few such rows on a GPU are probably lm_head shapes that the engine padded.
            knows_unaligned = trial.gpus[gpu].unaligned_shapes >= FEWEST_ROWS
            if odd.any() and knows_unaligned and (backend or len(entries) == 1):
                errors.unaligned.append(part(gpu, backend, at[odd]))
            if not odd.all():
                errors.by_entry.setdefault((gpu, backend), []).append(part(gpu, backend, at[~odd]))


def _bench_entries(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """For each GPU with rows from inside a model, the backends that only a bench measured on it."""
    cold = (rows["cache"] == "cold").groupby([rows["gpu"], rows["backend"]], observed=True).any()
    both = {gpu for gpu, _ in cold.index[cold]}
    return [(gpu, backend) for gpu, backend in sorted(cold.index[~cold]) if gpu in both]


def _across_sources(
    trial: KernelModel, in_model: Sample, benches: list[tuple[str, str]]
) -> dict[str, LogErrors]:
    """For each GPU, the errors on one source's rows of what was learned from another's.

    The nearest backend counts, since how far the backends lie apart is in the interval already.
    """
    parts = {}
    aligned = np.flatnonzero((in_model.backend == ALL_BACKENDS) & ~in_model.unaligned)
    for gpu, at in by_label(in_model.gpu, aligned):
        each = [_own_errors(trial, in_model[at], *entry) for entry in benches if entry[0] == gpu]
        if each:
            parts[gpu] = min(each, key=lambda part: np.abs(part[1]).mean())
    return parts


def _trial_entries(model: KernelModel, asked: Asked, sources: list[tuple[str, str]]) -> Asked:
    """Each GPU and backend whose errors size the intervals of what is `asked`."""
    families = {resolve_gpu(gpu).family for gpu, _ in asked if gpu not in model.gpus}
    siblings = [gpu for gpu, spec in model.specs.items() if spec.family in families]
    entries = {(gpu, backend) for _, backend in asked for gpu in siblings}
    for gpu, backend in [*asked, *entries]:
        alone = gpu in model.gpus and len(model.gpus[gpu].backends) < 2
        entries.add((gpu, ALL_BACKENDS if alone else backend))
    if any(backend == ALL_BACKENDS for _, backend in asked):
        entries.update(source for source in sources if (source[0], ALL_BACKENDS) in entries)
    return tuple(sorted(entry for entry in entries if entry[0] in model.gpus))


def _scored(group: KernelGroup, rows: pd.DataFrame) -> Mask:
    """The op's own rows and, on a GPU where those are too few, its nearest neighbours'."""
    scored = pd.Series(False, rows.index)
    for op in group.cost_models:
        too_few = scored.groupby(rows["gpu"], observed=True).transform("sum") < _ENOUGH_OWN_ROWS
        scored |= too_few & (rows["op"] == op)
    mask: Mask = scored.to_numpy()
    return mask


def _default_spread(model: KernelModel, gpu: str, own: Spread, across: Spread | None) -> Spread:
    """One source agrees with itself better than with whatever the user will run."""
    spec = model.specs[gpu]
    if model.class_spreads and link_class(spec) == "bus":
        return own.widest(OTHER_HOST)
    if spec.vendor not in model.vendors:  # tuned or warm rows, with no others to compare them to
        return own.widest(SPREAD_OF_FEW_FAMILIES)
    if not model.backends:  # rows that name no library are a user's own, and are what will run
        return own
    return own.with_independent(_OTHER_SOURCE).widest(across or own)


def _spread_of_few_rows(model: KernelModel, errors: _HeldOutErrors) -> Spread | None:
    """For a GPU with too few rows to test on: halfway from the others' to an unseen family's."""
    unseen = model.unseen_spread and model.unseen_spread.at_most(model.widest_factor)
    others = spread_of([part for gpu in model.gpus for part in errors.of(gpu, ALL_BACKENDS)])
    return others.widened(unseen, 0.5) if others and unseen else unseen


def size_seen_spreads(
    model: KernelModel, group: KernelGroup, rows: pd.DataFrame, settings: Settings
) -> None:
    """Size each seen GPU's intervals from trial fits that leave some shapes out."""
    errors, benches = _HeldOutErrors(), _bench_entries(rows)
    across: dict[str, LogErrors] = {}
    asked = settings.asked and _trial_entries(model, settings.asked, benches)
    trial_settings = dataclasses.replace(settings.scaled(rows=0.5, trees=0.75), asked=asked)
    own, scored = (rows["op"] == model.op).to_numpy(), _scored(group, rows)
    for held in _held_out(group, rows, settings.seed + 1):
        if (held & scored).any() and own[~held].any():
            fit = LevelFit(group, rows[~held], trial_settings)
            trial = fit.fit_forests()
            _score(trial, draw(group, rows[held & scored], SCORED_ROWS, fit.rng), asked, errors)
            fitted = [x for x in benches if backend_key(gpu_key(x[0]), x[1]) in trial.constants]
            if fitted and not across:
                in_model = draw(group, rows[rows["cache"] == "cold"], SCORED_ROWS, fit.rng)
                across = _across_sources(trial, in_model, fitted)
    model.unaligned_spread = spread_of(_joined(errors.unaligned))
    of_few_rows = _spread_of_few_rows(model, errors)
    for gpu, seen in model.gpus.items():
        spread = spread_of(errors.of(gpu, ALL_BACKENDS)) or of_few_rows
        for backend in seen.backends:
            if named := spread_of(errors.of(gpu, backend)) or spread:
                seen.named_spreads[backend] = named
        other_source = spread_of([across[gpu]]) if gpu in across else None
        seen.spread = spread and _default_spread(model, gpu, spread, other_source)
