"""Fit one head: analytic constants, then forests on what each level before leaves unexplained."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import pandas as pd

from latpred import features
from latpred.catalog import resolve_gpu
from latpred.features import Array
from latpred.models import formula
from latpred.models.engine import walk
from latpred.models.fit_constants import fit_constants
from latpred.models.fit_forest import fit_forest
from latpred.models.head import SHARED, Head, SeenGpu, family_key, gpu_key, in_model_key
from latpred.models.sample import Positions, Sample, balanced, subsample
from latpred.models.settings import Settings, Stage
from latpred.ops.base import Op

_SHARED_STIFFNESS, _OWN_STIFFNESS = 3e-4, 1e-3
_SHARED_CONSTANT_ROWS, _OWN_CONSTANT_ROWS = 12_000, 4_000
# Each row is also shown, this often, with its backend hidden. That teaches `backend=None`.
_UNNAMED_SHARE = 0.35


def _stated(column: pd.Series) -> list[str]:
    return sorted(column.dropna().unique())


def _describe(op: Op, lane: str, rows: pd.DataFrame) -> Head:
    """A head that knows what its rows cover, and has learned nothing yet."""
    shape = features.shape_columns(op, rows)
    variant = np.broadcast_to(op.variant(shape), len(rows))
    labels = rows[["dtype", "backend", "cache"]]
    gpus = {
        gpu: SeenGpu(
            resolve_gpu(gpu).to_dict(),
            len(at),
            *(_stated(labels[name].iloc[at]) for name in labels),
            [op.variants[code] for code in np.unique(variant[at])],
        )
        for gpu, at in sorted(rows.groupby("gpu", observed=True).indices.items())
    }
    sizes = formula.extents(np, op, shape, features.element_bytes(rows["dtype"]))
    ranges = {
        name: (float(size.min()), float(size.max()))
        for name, size in zip(formula.extent_names(op), sizes, strict=True)
    }
    unaligned = int(np.sum(op.unaligned(shape)))
    return Head(op.name, lane, [], _stated(rows["backend"]), gpus, {}, ranges, unaligned, len(rows))


def input_matrix(sample: Sample, constants: dict[str, float]) -> tuple[list[str], Array, Array]:
    """The trees' input names and values, and log(measured / analytic)."""
    cost = sample.cost(constants)
    inputs = formula.tree_inputs(sample.op, sample.shape, cost, sample.hw, sample.backend_code)
    matrix = np.column_stack(np.broadcast_arrays(*inputs.values()))
    return list(inputs), matrix, sample.log_us - np.log(cost.time_us)


class HeadFit:
    """One fit in progress. It keeps its sample, from which the interval's folds refit."""

    def __init__(self, op: Op, lane: str, rows: pd.DataFrame, settings: Settings) -> None:
        self.settings = settings
        self.rng = np.random.default_rng(settings.seed)
        self.head = _describe(op, lane, rows)
        sample = Sample.of(op, subsample(rows, settings.gpu.rows, self.rng), self.head.backends)
        self.head.sampled_rows = len(sample)
        self.head.hides_backends = len(np.unique(sample.backend_code)) > 1
        if self.head.hides_backends:
            named = np.flatnonzero(sample.backend_code > 0)
            again = named[self.rng.random(len(named)) < _UNNAMED_SHARE]
            sample = sample[np.concatenate([np.arange(len(sample)), again])]
            sample.backend_code[self.head.sampled_rows :] = 0
        self.sample = sample
        self._fit_constants()

    def _some(self, at: Positions, count: int) -> Positions:
        return at[balanced(self.sample.family[at], self.sample.gpu[at], count, self.rng)]

    def _fit_constants(self) -> None:
        sample, constants = self.sample, self.head.constants
        start = {name: constant.start for name, constant in sample.op.constants.items()}
        everywhere = self._some(np.arange(len(sample)), _SHARED_CONSTANT_ROWS)
        constants[SHARED] = fit_constants(sample[everywhere], start, _SHARED_STIFFNESS)
        self.inputs = np.empty((0, 0))
        self.residual = np.empty(len(sample))
        for family in np.unique(sample.family):
            members = np.flatnonzero(sample.family == family)
            constants[family_key(family)] = prior = self._own_constants(members, constants[SHARED])
            for gpu in np.unique(sample.gpu[members]):
                at = np.flatnonzero(sample.gpu == gpu)
                constants[gpu_key(gpu)] = own = self._own_constants(at, prior)
                self.head.inputs, inputs, self.residual[at] = input_matrix(sample[at], own)
                if not self.inputs.size:
                    self.inputs = np.empty((len(sample), inputs.shape[1]))
                self.inputs[at] = inputs
        if not self.settings.tile_features:
            self.inputs[:, [name.startswith("tile_") for name in self.head.inputs]] = 0

    def _own_constants(self, at: Positions, prior: dict[str, float]) -> dict[str, float]:
        return fit_constants(self.sample[self._some(at, _OWN_CONSTANT_ROWS)], prior, _OWN_STIFFNESS)

    def _fit_forest(self, head: Head, key: str, at: Positions, stage: Stage) -> bool:
        chosen = self._some(at, stage.rows) if key != gpu_key(self.sample.gpu[at[0]]) else at
        text = fit_forest(
            self.inputs[chosen], self.residual[chosen], head.inputs, stage, self.settings.seed
        )
        if text:
            head.texts[key] = functools.partial(str, text)
        return bool(text)

    def _add_forest(self, key: str, at: Positions, stage: Stage) -> None:
        if self._fit_forest(self.head, key, at, stage):
            self.residual[at] -= walk(self.head.forest(key), self.inputs[at])

    def without_family(self, family: str) -> Head:
        """The shared level alone, refitted as if `family` had never been measured."""
        others = np.flatnonzero(self.sample.family != family)
        few = self.sample[self._some(others, _SHARED_CONSTANT_ROWS // 2)]
        start = {name: constant.start for name, constant in few.op.constants.items()}
        constants = {SHARED: fit_constants(few, start, _SHARED_STIFFNESS)}
        head = dataclasses.replace(self.head, gpus={}, constants=constants, texts={}, parsed={})
        self._fit_forest(head, SHARED, others, self.settings.scaled(0.3, 1).shared)
        return head

    def fit_forests(self) -> Head:
        sample, settings = self.sample, self.settings
        self._add_forest(SHARED, np.arange(len(sample)), settings.shared)
        if not settings.own_levels:
            return self.head
        for family in np.unique(sample.family):
            members = np.flatnonzero(sample.family == family)
            self._add_forest(family_key(family), members, settings.family)
        for gpu in np.unique(sample.gpu):
            mine = sample.gpu == gpu
            self._add_forest(gpu_key(gpu), np.flatnonzero(mine), settings.gpu)
            # Where a GPU was timed both inside a model and on a bench, the default is the former.
            in_model = mine & sample.in_model
            if (mine & ~in_model).any() and (
                unnamed := in_model & (sample.backend_code == 0)
            ).any():
                self._add_forest(in_model_key(gpu), np.flatnonzero(unnamed), settings.in_model)
        return self.head
