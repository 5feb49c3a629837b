"""Size a kernel model's intervals from the errors of the matching kind of hold-out."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.fitting.training.holdouts import held_out_shapes, shape_folds
from latpred.fitting.training.kernel_groups import KernelGroup
from latpred.fitting.training.levels import LevelFit, by_label, input_matrix
from latpred.fitting.training.sample import ALL_BACKENDS, Sample, draw
from latpred.fitting.training.settings import SPARSE_ROWS, Settings
from latpred.measurements import features
from latpred.measurements.features import Array
from latpred.measurements.schema import Mask
from latpred.ops import OPS
from latpred.ops.collectives import link_class
from latpred.predicting.fast import sum_trees
from latpred.predicting.model import similar_gpus
from latpred.predicting.model.forest import Positions
from latpred.predicting.model.formula import KNOTS_US
from latpred.predicting.model.kernel_model import SHARED, KernelModel, Spread, backend_key, gpu_key

_TAIL = 0.05  # of the errors, beyond each end of the interval
_FEWEST_ROWS = 40  # to size an interval from
_FEWEST_ROWS_AT_KNOT = 150  # for a knot to have a width of its own
_CARRY_OVERS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25)  # weights to try on the shared trees
# A handful of families, which the formulas were written for, understate how the next one differs.
_NEXT_FAMILY_WIDENING = 1.15
_HELD_OUT_SHARE, _UNALIGNED_HELD_OUT_SHARE = 0.15, 0.33
_FOLDS = 4
_ENOUGH_OWN_ROWS = 100  # of a GPU, to leave out its neighbours' errors
# Sources that time the same GEMMs on the same GPU differ by 3 to 15%.
_OTHER_SOURCE = Spread.of_factor(1.13)
_LEAST_UNSEEN = Spread.of_factor(1.2)
# Two or three families can agree by chance, or all err to one side.
_FAMILIES_WITH_A_MIDDLE, _FAMILIES_WITH_TAILS = 3, 4
_SPREAD_OF_FEW_FAMILIES = Spread.of_factor(1.5)
# Over PCIe, the host's topology decides more than the card, and each card has rows of one host.
_OTHER_HOST = Spread([-math.log(1.4)] * len(KNOTS_US), [math.log(2.5)] * len(KNOTS_US))
_SCORED_ROWS = 6_000  # for each GPU and backend
_NARROWEST = 0.01  # each way, in log time

# Log predicted times, and their log errors.
LogErrors = tuple[Array, Array]
Asked = tuple[tuple[str, str], ...]  # as in `Settings`


def _quantiles(errors: Array, weights: Array) -> Array:
    order = np.argsort(errors)
    reached = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return np.interp([_TAIL, 1 - _TAIL], reached, errors[order])


def spread_of(parts: list[LogErrors], fewest_rows: int = _FEWEST_ROWS) -> Spread | None:
    """The errors' tails by time, each part weighing the same."""
    if sum(len(errors) for _, errors in parts) < fewest_rows:
        return None
    log_us, errors = (np.concatenate(column) for column in zip(*parts, strict=True))
    weights = np.concatenate([np.ones(len(part)) / max(len(part), 1) for _, part in parts])
    bounds = []
    for knot in np.eye(len(KNOTS_US)):
        near = np.interp(log_us, np.log(KNOTS_US), knot)
        enough = near.sum() >= _FEWEST_ROWS_AT_KNOT
        bounds.append(_quantiles(errors, weights * near if enough else weights))
    low, high = np.round(bounds, 4).T
    return Spread(np.minimum(low, -_NARROWEST).tolist(), np.maximum(high, _NARROWEST).tolist())


def _errors(
    model: KernelModel, sample: Sample, constants: dict[str, float], forests: list[str]
) -> tuple[Array, Array, Array]:
    """The log of the analytic time, the trees' correction to it, and the true one."""
    _, inputs, residual = input_matrix(sample, constants)
    learned = sum(sum_trees(model.forest(key), inputs) for key in forests if key in model.texts)
    return sample.log_us - residual, learned + np.zeros(len(sample)), residual


def unseen_errors(
    model: KernelModel, sample: Sample, constants: dict[str, float]
) -> tuple[Array, Array, Array]:
    """As `_errors`, with the trees for a family that has no rows."""
    return _errors(model, sample, constants, [model.unseen_forest(None)])


def _part(analytic: Array, learned: Array, residual: Array, weight: float = 1.0) -> LogErrors:
    return analytic + weight * learned, residual - weight * learned


def _median(spreads: list[Spread]) -> Spread:
    low, high = np.median([(spread.low, spread.high) for spread in spreads], axis=0).round(4)
    return Spread(low.tolist(), high.tolist())


def _typical_spread(parts: list[LogErrors]) -> Spread | None:
    """That of the middle part, so that one card's broken library does not widen every answer.

    Each part is mirrored first, because the next one is as likely to err to the other side.
    """
    mirrored = ([(log_us, errors), (log_us, -errors)] for log_us, errors in parts)
    each = [spread for both in mirrored if (spread := spread_of(both, 2 * _FEWEST_ROWS))]
    return _median(each) if len(each) >= _FAMILIES_WITH_A_MIDDLE else spread_of(parts)


def _unseen_spread(families: list[LogErrors]) -> Spread | None:
    """The spread of held-out families' errors, never narrower than a measured card's minimum."""
    few = len(families) < _FAMILIES_WITH_TAILS
    least = _SPREAD_OF_FEW_FAMILIES if few else _LEAST_UNSEEN
    spread = _typical_spread(families)
    return spread and spread.times(_NEXT_FAMILY_WIDENING).widest(least)


def spread_with_factors(samples: Iterable[tuple[KernelModel, Sample]]) -> Spread | None:
    """The errors on families of another vendor, each answered as if it had no rows."""
    parts = []
    for model, sample in samples:
        constants = model.scaled(model.constants[SHARED], resolve_gpu(sample.gpu[0]))
        parts.append(_part(*unseen_errors(model, sample, constants), model.carry_over))
    return _unseen_spread(parts) if parts else None


def lend_unseen_spreads(models: Collection[KernelModel]) -> None:
    """Size the interval on other families of each kernel model that has rows of only one.

    That is its own error on new shapes, with the usual error of like ops on a new family.
    """
    lenders = [
        model
        for model in models
        if len({spec.family for spec in model.specs.values()}) >= _FAMILIES_WITH_TAILS
    ]
    for model in models:
        own = [seen.spread for seen in model.gpus.values() if seen.spread]
        like = [other for other in lenders if OPS[other.op].kind == OPS[model.op].kind]
        dtypes = re.split("[+.]", model.kernels)[0]
        like = [other for other in like if other.kernels == dtypes] or like
        theirs = [other.unseen_spread for other in like if other.unseen_spread]
        if own and theirs and not model.unseen_spread:
            model.unseen_spread = _median(own).with_independent(_median(theirs))


def hold_out_families(fit: LevelFit) -> None:
    """Find how far the shared trees carry to an unseen family, and the errors that remain."""
    families = list(by_label(fit.sample.family, fit.common_rows))
    if len(families) < 2:
        return
    folds, classes = [], []
    for family, members in families:
        scored = fit.sample[fit.sample.some(members, _SCORED_ROWS, fit.rng)]
        trial = fit.without_family(family)
        folds.append(unseen_errors(trial, scored, trial.constants[SHARED]))
        cards = map(resolve_gpu, set(scored.gpu))
        is_collective = fit.sample.group.op.kind == "collective"
        classes.append(set(map(link_class, cards)) if is_collective else set())

    def error(weight: float) -> float:
        return float(np.mean([np.abs(_part(*fold, weight)[1]).mean() for fold in folds]))

    fit.model.carry_over = weight = min(_CARRY_OVERS, key=error)
    parts = [_part(*fold, weight) for fold in folds]
    fit.model.unseen_spread = _unseen_spread(parts)
    for name in sorted(set.union(*classes)):
        own = [part for part, among in zip(parts, classes, strict=True) if name in among]
        if len(own) > 1 and (spread := _unseen_spread(own)):
            fit.model.class_spreads[name] = spread
    if any(classes):
        fit.model.class_spreads["bus"] = _OTHER_HOST
    specs = [resolve_gpu(gpu) for gpu in sorted(set(fit.sample.gpu[fit.common_rows]))]
    fit.model.held_out_distance = round(similar_gpus.distance_between_families(specs), 3)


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
    return _part(*_errors(trial, sample, constants, trial.own_forests(gpu, backend)))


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
            knows_unaligned = trial.gpus[gpu].unaligned_shapes >= _FEWEST_ROWS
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
        return own.widest(_OTHER_HOST)
    if spec.vendor not in model.vendors:  # tuned or warm rows, with no others to compare them to
        return own.widest(_SPREAD_OF_FEW_FAMILIES)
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
            _score(trial, draw(group, rows[held & scored], _SCORED_ROWS, fit.rng), asked, errors)
            fitted = [x for x in benches if backend_key(gpu_key(x[0]), x[1]) in trial.constants]
            if fitted and not across:
                in_model = draw(group, rows[rows["cache"] == "cold"], _SCORED_ROWS, fit.rng)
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
