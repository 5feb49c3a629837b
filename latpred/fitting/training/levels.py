"""Fit one head: analytic constants, then forests on what each level before leaves unexplained."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.fitting.training.boosting import fit_forest
from latpred.fitting.training.constants import fit_from_scratch, refine
from latpred.fitting.training.sample import ALL_BACKENDS, KernelGroup, Positions, Sample, draw
from latpred.fitting.training.settings import SPARSE_ROWS, ForestSettings, Settings
from latpred.measurements import features
from latpred.measurements.features import Array
from latpred.predicting.fast import sum_trees
from latpred.predicting.model import formula
from latpred.predicting.model.kernel_model import (
    SHARED,
    TRANSFER,
    KernelModel,
    SeenGpu,
    backend_key,
    family_key,
    gpu_key,
    in_model_key,
)

_SHARED_STIFFNESS, _OWN_STIFFNESS = 2e-3, 1e-3
_OWN_GRID_STIFFNESS = 4e-4  # a whole grid needs the level above less
_SHARED_CONSTANT_ROWS, _OWN_CONSTANT_ROWS = 9_000, 2_000
# With fewer families than this, a backend's quirks cannot be told from those of its GPUs.
_FAMILIES_FOR_OWN_ENTRY = 3
# Trees that learned from this many families know a card better than an unlike sibling's do.
_FAMILIES_TO_OUTWEIGH_A_SIBLING = 4
_FEWEST_IN_MODEL_ROWS = 200  # to move every default answer for a GPU


def groups(labels: Any, at: Positions) -> Iterator[tuple[Any, Positions]]:
    """Each label among the positions `at`, in order, with its own positions."""
    codes, names = pd.factorize(labels[at], sort=True)
    return ((name, at[codes == code]) for code, name in enumerate(names))


def _stated(column: pd.Series) -> list[str]:
    return sorted(column.dropna().unique())


def _describe(kernel_group: KernelGroup, rows: pd.DataFrame) -> KernelModel:
    """A head that knows what its op's own rows cover, and has learned nothing yet."""
    op = kernel_group.op
    rows = rows[rows["op"] == op.name] if len(kernel_group.models) > 1 else rows
    odd = features.unaligned(rows)
    shape = features.shape_columns(op, rows)
    variant = np.broadcast_to(op.variant(shape), len(rows))
    sizes = formula.extents(np, op, shape, features.element_bytes(rows["dtype"]))

    def ranges(at: Any) -> dict[str, tuple[float, float]]:
        return {
            name: (float(size[at].min()), float(size[at].max())) for name, size in sizes.items()
        }

    def unaligned_shapes(at: Positions) -> int:
        return len(rows[list(op.family_fields)].iloc[at[odd[at]]].drop_duplicates())

    gpus = {
        gpu: SeenGpu(
            spec=resolve_gpu(gpu).to_dict(),
            rows=len(at),
            dtypes=_stated(rows["dtype"].iloc[at]),
            backends=_stated(rows["backend"].iloc[at]),
            caches=_stated(rows["cache"].iloc[at]),
            variants=[op.variants[int(code)] for code in np.unique(variant[at])],
            shortest_us=round(1e3 * float(rows["gpu_time_ms"].iloc[at].quantile(0.01)), 2),
            ranges=ranges(at),
            unaligned_shapes=unaligned_shapes(at),
        )
        for gpu, at in sorted(rows.groupby("gpu", observed=True).indices.items())
    }
    return KernelModel(
        op=op.name,
        kernels=kernel_group.kernels,
        inputs=[],
        backends=_stated(rows["backend"]),
        gpus=gpus,
        constants={},
        ranges=ranges(slice(None)),
        unaligned_shapes=unaligned_shapes(np.arange(len(rows))),
        rows=len(rows),
    )


def input_matrix(sample: Sample, constants: dict[str, float]) -> tuple[list[str], Array, Array]:
    """The trees' input names and values, and log(measured / analytic)."""
    cost = sample.cost(constants)
    inputs = formula.tree_inputs(sample.kernel_group.op, sample.shape, cost, sample.hw)
    matrix = np.column_stack(np.broadcast_arrays(*inputs.values()))
    return list(inputs), matrix, sample.log_us - np.log(cost.time_us)


class LevelFit:
    """One fit in progress. It keeps its sample, from which the interval's folds refit."""

    def __init__(self, kernel_group: KernelGroup, rows: pd.DataFrame, settings: Settings) -> None:
        self.settings = settings
        self.rng = np.random.default_rng(settings.seed)
        self._fitted: set[tuple[str, bytes]] = set()
        self.kernel_model = _describe(kernel_group, rows)
        self.sample = draw(kernel_group, rows, settings.gpu.rows, self.rng)
        if backends := {backend for _, backend in settings.asked}:
            read = pd.Series(self.sample.backend).isin([*backends, ALL_BACKENDS])
            self.sample = self.sample[read.to_numpy()]
        self.kernel_model.sampled_rows = len(self.sample)
        asked = {gpu for gpu, _ in settings.asked}
        self.asks_unseen_gpu = not asked or not asked <= self.kernel_model.gpus.keys()
        self.wanted = self._wanted()
        self.kernel_model.constants = self._shared_constants(np.arange(len(self.sample)))
        self.inputs = np.empty((0, 0))
        self.residual = np.empty(len(self.sample))
        self._fit_own_constants()

    def _wanted(self) -> npt.NDArray[np.bool_]:
        """The rows of the family and GPU entries that `settings.asked` reads."""
        sample = self.sample
        wanted = np.full(len(sample), not self.settings.asked)
        for gpu, backend in self.settings.asked:
            family = sample.family == (resolve_gpu(gpu).family or gpu)
            named = family & (sample.backend == backend)
            wanted |= named
            # A GPU without an entry for the backend is answered by the one for all of them.
            if not (named & (sample.gpu == gpu)).any():
                wanted |= family & (sample.backend == ALL_BACKENDS)
        return wanted

    def _is_new(self, what: str, at: Positions) -> bool:
        """False for a few rows that the level above had too. A second fit would learn noise."""
        known = (what, at.tobytes()) in self._fitted
        if len(at) < SPARSE_ROWS:
            self._fitted.add((what, at.tobytes()))
        return not known

    def _some(self, at: Positions, count: int) -> Sample:
        return self.sample.of_every_duration(at, count, self.rng)

    def _shared_constants(self, at: Positions) -> dict[str, dict[str, float]]:
        return {
            backend_key(SHARED, backend): fit_from_scratch(
                self._some(part, _SHARED_CONSTANT_ROWS), _SHARED_STIFFNESS
            )
            for backend, part in groups(self.sample.backend, at)
            if not backend or len(set(self.sample.family[part])) >= _FAMILIES_FOR_OWN_ENTRY
        }

    def _refine(self, level: str, above: str, at: Positions) -> None:
        constants = self.kernel_model.constants
        for backend, part in groups(self.sample.backend, at):
            prior = constants[self.kernel_model.key(above, backend)]
            stiffness = _OWN_STIFFNESS if len(part) < SPARSE_ROWS else _OWN_GRID_STIFFNESS
            constants[backend_key(level, backend)] = (
                refine(self._some(part, _OWN_CONSTANT_ROWS), prior, stiffness)
                if self._is_new("constants", part)
                else prior
            )

    def _fit_own_constants(self) -> None:
        sample, kernel_model = self.sample, self.kernel_model
        for family, members in groups(sample.family, np.arange(len(sample))):
            self._refine(family_key(family), SHARED, members)
            for gpu, mine in groups(sample.gpu, members):
                self._refine(gpu_key(gpu), family_key(family), mine)
                for backend, at in groups(sample.backend, mine):
                    own = kernel_model.constants[backend_key(gpu_key(gpu), backend)]
                    kernel_model.inputs, inputs, self.residual[at] = input_matrix(sample[at], own)
                    if not self.inputs.size:
                        self.inputs = np.empty((len(sample), inputs.shape[1]))
                    self.inputs[at] = inputs

    def _fit_forest(
        self,
        kernel_model: KernelModel,
        key: str,
        inputs: Array,
        residual: Array,
        stage: ForestSettings,
    ) -> None:
        if not self.settings.tile_features:
            inputs = inputs * [not name.startswith("tile_") for name in kernel_model.inputs]
        if len(residual) < SPARSE_ROWS:
            stage = self.settings.sparse
        elif self.sample.kernel_group.op.fit_hints.sparsely_measured:
            stage = stage._replace(random_thresholds=True)
        text = fit_forest(inputs, residual, kernel_model.inputs, stage, self.settings.seed)
        kernel_model.texts[key] = functools.partial(str, text)

    def _fit_on_residual(
        self, kernel_model: KernelModel, key: str, at: Positions, stage: ForestSettings
    ) -> None:
        chosen = self.sample.some(at, stage.rows, self.rng)
        self._fit_forest(kernel_model, key, self.inputs[chosen], self.residual[chosen], stage)

    def _add_level(self, level: str, at: Positions, stage: ForestSettings) -> None:
        """A forest for each backend, so that one backend's quirks stay out of another's answers."""
        for backend, part in groups(self.sample.backend, at):
            key = self.kernel_model.key(level, backend)
            if key == backend_key(level, backend):
                if not self._is_new("forest", part):
                    continue
                self._fit_on_residual(self.kernel_model, key, part, stage)
            self.residual[part] -= sum_trees(self.kernel_model.forest(key), self.inputs[part])

    def _add_transfer(
        self, kernel_model: KernelModel, at: Positions, stage: ForestSettings
    ) -> None:
        kernel_group = self.sample.kernel_group
        if kernel_group.kernels in kernel_group.op.fit_hints.groups_with_one_library:
            at, stage = at[self.sample.backend[at] == ALL_BACKENDS], self.settings.library_transfer
        for backend, part in groups(self.sample.backend, at):
            if constants := kernel_model.constants.get(backend_key(SHARED, backend)):
                some = self.sample[self.sample.some(part, stage.rows, self.rng)]
                _, inputs, residual = input_matrix(some, constants)
                # What makes all of one card's kernels slow says nothing about the next card.
                residual -= pd.Series(residual).groupby(some.gpu).transform("median").to_numpy()
                self._fit_forest(
                    kernel_model, backend_key(TRANSFER, backend), inputs, residual, stage
                )

    def without_family(self, family: str) -> KernelModel:
        """What answers for an unseen family, refitted as if `family` had never been measured."""
        others = np.flatnonzero(
            (self.sample.family != family) & (self.sample.backend == ALL_BACKENDS)
        )
        few = self._some(others, _SHARED_CONSTANT_ROWS // 2)
        constants = {SHARED: fit_from_scratch(few, _SHARED_STIFFNESS)}
        kernel_model = dataclasses.replace(
            self.kernel_model, gpus={}, constants=constants, texts={}, parsed={}
        )
        stage = self.settings.scaled(rows=0.3, trees=1).shared
        if self.sample.kernel_group.op.fit_hints.differs_by_gpu_class:
            self._add_transfer(kernel_model, others, stage)
        else:
            self._fit_on_residual(kernel_model, SHARED, others, stage)
        return kernel_model

    def fit_forests(self) -> KernelModel:
        sample, settings = self.sample, self.settings
        everything = np.arange(len(sample))
        transfers = (
            sample.kernel_group.op.fit_hints.differs_by_gpu_class and len(set(sample.family)) > 1
        )
        if transfers and len(set(sample.family)) >= _FAMILIES_TO_OUTWEIGH_A_SIBLING:
            self.kernel_model.least_family_weight = 0.0
        if transfers and self.asks_unseen_gpu:
            self._add_transfer(self.kernel_model, everything, settings.shared)
        if settings.own_levels or not transfers:
            self._add_level(SHARED, everything, settings.shared)
        if not settings.own_levels:
            return self.kernel_model
        wanted = np.flatnonzero(self.wanted)
        for family, members in groups(sample.family, wanted):
            self._add_level(family_key(family), members, settings.family)
        if settings.asked and not self.asks_unseen_gpu:
            wanted = wanted[np.isin(sample.gpu[wanted], [gpu for gpu, _ in settings.asked])]
        for gpu, mine in groups(sample.gpu, wanted):
            self._add_level(gpu_key(gpu), mine, settings.gpu)
            # Where a GPU was timed both inside a model and on a bench, the former is wanted.
            common = mine[sample.backend[mine] == ALL_BACKENDS]
            in_model = common[sample.in_model[common]]
            if _FEWEST_IN_MODEL_ROWS <= len(in_model) < len(common):
                self._fit_on_residual(
                    self.kernel_model, in_model_key(gpu), in_model, settings.in_model
                )
        return self.kernel_model
