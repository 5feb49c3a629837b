"""Size the intervals of GPU families without rows, from those that are held out in turn."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

import numpy as np

from latpred.core.catalog import resolve_gpu
from latpred.fitting.training.levels import LevelFit, by_label
from latpred.fitting.training.sample import Sample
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
from latpred.measurements.features import Array
from latpred.ops import OPS
from latpred.ops.collectives import link_class
from latpred.predicting.model import similar_gpus
from latpred.predicting.model.kernel_model import SHARED, KernelModel, Spread

_CARRY_OVERS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25)  # weights to try on the shared trees
# A handful of families, which the formulas were written for, understate how the next one differs.
_NEXT_FAMILY_WIDENING = 1.15
_LEAST_UNSEEN = Spread.of_factor(1.2)
_FAMILIES_WITH_A_MIDDLE, _FAMILIES_WITH_TAILS = 3, 4


def unseen_errors(
    model: KernelModel, sample: Sample, constants: dict[str, float]
) -> tuple[Array, Array, Array]:
    """As `corrections`, with the trees for a family that has no rows."""
    return corrections(model, sample, constants, [model.unseen_forest(None)])


def _median(spreads: list[Spread]) -> Spread:
    low, high = np.median([(spread.low, spread.high) for spread in spreads], axis=0).round(4)
    return Spread(low.tolist(), high.tolist())


def _typical_spread(parts: list[LogErrors]) -> Spread | None:
    """That of the middle part, so that one card's broken library does not widen every answer.

    Each part is mirrored first, because the next one is as likely to err to the other side.
    """
    mirrored = ([(log_us, errors), (log_us, -errors)] for log_us, errors in parts)
    each = [spread for both in mirrored if (spread := spread_of(both, 2 * FEWEST_ROWS))]
    return _median(each) if len(each) >= _FAMILIES_WITH_A_MIDDLE else spread_of(parts)


def _unseen_spread(families: list[LogErrors]) -> Spread | None:
    """The spread of held-out families' errors, never narrower than a measured card's minimum."""
    few = len(families) < _FAMILIES_WITH_TAILS
    least = SPREAD_OF_FEW_FAMILIES if few else _LEAST_UNSEEN
    spread = _typical_spread(families)
    return spread and spread.times(_NEXT_FAMILY_WIDENING).widest(least)


def spread_with_factors(samples: Iterable[tuple[KernelModel, Sample]]) -> Spread | None:
    """The errors on families of another vendor, each answered as if it had no rows."""
    parts = []
    for model, sample in samples:
        constants = model.scaled(model.constants[SHARED], resolve_gpu(sample.gpu[0]))
        parts.append(log_errors(*unseen_errors(model, sample, constants), model.carry_over))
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
        scored = fit.sample[fit.sample.some(members, SCORED_ROWS, fit.rng)]
        trial = fit.without_family(family)
        folds.append(unseen_errors(trial, scored, trial.constants[SHARED]))
        cards = map(resolve_gpu, set(scored.gpu))
        is_collective = fit.sample.group.op.kind == "collective"
        classes.append(set(map(link_class, cards)) if is_collective else set())

    def error(weight: float) -> float:
        return float(np.mean([np.abs(log_errors(*fold, weight)[1]).mean() for fold in folds]))

    fit.model.carry_over = weight = min(_CARRY_OVERS, key=error)
    parts = [log_errors(*fold, weight) for fold in folds]
    fit.model.unseen_spread = _unseen_spread(parts)
    for name in sorted(set.union(*classes)):
        own = [part for part, among in zip(parts, classes, strict=True) if name in among]
        if len(own) > 1 and (spread := _unseen_spread(own)):
            fit.model.class_spreads[name] = spread
    if any(classes):
        fit.model.class_spreads["bus"] = OTHER_HOST
    specs = [resolve_gpu(gpu) for gpu in sorted(set(fit.sample.gpu[fit.common_rows]))]
    fit.model.held_out_distance = round(similar_gpus.distance_between_families(specs), 3)
