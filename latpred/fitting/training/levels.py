"""Fit one kernel model, level by level: shared by all GPUs, for each family, and for each GPU.

The constants come first. Then each level's forest learns what those before it leave unexplained.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.fitting.training.boosting import fit_forest
from latpred.fitting.training.constants import fit_from_scratch, refine
from latpred.fitting.training.kernel_groups import KernelGroup
from latpred.fitting.training.sample import ALL_BACKENDS, Sample, draw
from latpred.fitting.training.settings import SPARSE_ROWS, ForestSettings, Settings
from latpred.measurements import features
from latpred.measurements.features import Array
from latpred.ops.base import Op
from latpred.predicting.fast import sum_trees
from latpred.predicting.model import formula
from latpred.predicting.model.forest import Positions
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

# How firmly a level's constants are held to those of the level above; see `constants.refine`.
_SHARED_STIFFNESS, _OWN_STIFFNESS = 2e-3, 1e-3
_OWN_GRID_STIFFNESS = 4e-4  # a whole grid needs the level above less
_SHARED_CONSTANT_ROWS, _OWN_CONSTANT_ROWS = 9_000, 2_000
# With fewer families than this, a backend's quirks cannot be told from those of its GPUs.
_FAMILIES_FOR_OWN_ENTRY = 3
# Trees that learned from this many families know a card better than an unlike sibling's do.
_FAMILIES_TO_OUTWEIGH_A_SIBLING = 4
# One library chooses its kernels alike on all of a family's cards, and so has the same cliffs.
_SAME_CHOICES_WEIGHT = 0.3
_FEWEST_GPU_ROWS = 20  # fewer would pull a GPU away from its siblings on shapes that it never ran
_FEWEST_IN_MODEL_ROWS = 200  # to move every default answer for a GPU


def by_label(labels: Any, at: Positions) -> Iterator[tuple[Any, Positions]]:
    """Each label among the positions `at`, in order, with its own positions."""
    codes, names = pd.factorize(labels[at], sort=True)
    return ((name, at[codes == code]) for code, name in enumerate(names))


def _stated(column: pd.Series) -> list[str]:
    return sorted(column.dropna().unique())


def _shared_vendors(op: Op, gpus: dict[str, SeenGpu]) -> list[str]:
    """Two vendors' libraries have little in common, so the one with the most rows is learned."""
    rows: Counter[str] = Counter()
    for seen in gpus.values():
        rows[seen.spec["vendor"]] += seen.rows
    return [rows.most_common(1)[0][0]] if op.is_library_kernel else sorted(rows)


def _describe(group: KernelGroup, rows: pd.DataFrame) -> KernelModel:
    """A model that knows what its op's own rows cover, and has learned nothing yet."""
    op = group.op
    rows = rows[rows["op"] == op.name] if len(group.cost_models) > 1 else rows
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
        kernels=group.kernels,
        inputs=[],
        backends=_stated(rows["backend"]),
        gpus=gpus,
        constants={},
        ranges=ranges(slice(None)),
        unaligned_shapes=unaligned_shapes(np.arange(len(rows))),
        rows=len(rows),
        vendors=_shared_vendors(op, gpus),
        one_default_by_family=op.fit_hints.backends_disagree and rows["backend"].nunique() > 1,
    )


def input_matrix(sample: Sample, constants: dict[str, float]) -> tuple[list[str], Array, Array]:
    """The trees' input names and values, and log(measured / analytic)."""
    cost = sample.cost(constants)
    inputs = formula.tree_inputs(sample.group.op, sample.shape, cost, sample.hw)
    matrix = np.column_stack(np.broadcast_arrays(*inputs.values()))
    return list(inputs), matrix, sample.log_us - np.log(cost.time_us)


class LevelFit:
    """One fit in progress. It keeps its sample, from which the interval's folds refit."""

    def __init__(self, group: KernelGroup, rows: pd.DataFrame, settings: Settings) -> None:
        self.settings = settings
        self.rng = np.random.default_rng(settings.seed)
        self._fitted: set[tuple[str, bytes]] = set()
        self.model = _describe(group, rows)
        self.sample = draw(group, rows, settings.gpu.rows, self.rng)
        if backends := {backend for _, backend in settings.asked}:
            read = pd.Series(self.sample.backend).isin([*backends, ALL_BACKENDS])
            self.sample = self.sample[read.to_numpy()]
        self.model.sampled_rows = len(self.sample)
        asked = {gpu for gpu, _ in settings.asked}
        self.asks_unseen_gpu = not asked or not asked <= self.model.gpus.keys()
        self.wanted = self._wanted()
        shared = [
            gpu for gpu, spec in self.model.specs.items() if spec.vendor in self.model.vendors
        ]
        self.shared_rows = np.flatnonzero(pd.Series(self.sample.gpu).isin(shared))
        self.model.constants = self._shared_constants(self.shared_rows)
        self.inputs = np.empty((0, 0))  # of the trees, for each row
        self.residual = np.empty(len(self.sample))  # the log error that no forest explains yet
        self._fit_own_constants()

    @property
    def common_rows(self) -> Positions:
        """Those that the shared level's entry for all backends learns from."""
        return np.compress(self.sample.backend[self.shared_rows] == ALL_BACKENDS, self.shared_rows)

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

    def _takes_familys(self, level: str, backend: str) -> bool:
        """Whether this is a GPU's entry for all backends, where that is left to its family."""
        return self.model.one_default_by_family and not backend and level.startswith(gpu_key(""))

    def _is_outnumbered(self, level: str, at: Positions) -> bool:
        """Whether a GPU has too few rows to move its family's constants. Its trees still learn."""
        family_rows = (self.sample.family == self.sample.family[at[0]]).sum()
        return level.startswith(gpu_key("")) and len(at) < min(_FEWEST_GPU_ROWS, family_rows / 2)

    def _some(self, at: Positions, count: int) -> Sample:
        return self.sample.of_every_duration(at, count, self.rng)

    def _shared_constants(self, at: Positions) -> dict[str, dict[str, float]]:
        return {
            backend_key(SHARED, backend): fit_from_scratch(
                self._some(part, _SHARED_CONSTANT_ROWS), _SHARED_STIFFNESS
            )
            for backend, part in by_label(self.sample.backend, at)
            if not backend or len(set(self.sample.family[part])) >= _FAMILIES_FOR_OWN_ENTRY
        }

    def _refine(self, level: str, above: str, at: Positions) -> None:
        constants = self.model.constants
        for backend, part in by_label(self.sample.backend, at):
            prior = constants[self.model.key(above, backend)]
            stiffness = _OWN_STIFFNESS if len(part) < SPARSE_ROWS else _OWN_GRID_STIFFNESS
            keeps_prior = self._takes_familys(level, backend) or self._is_outnumbered(level, part)
            constants[backend_key(level, backend)] = (
                refine(self._some(part, _OWN_CONSTANT_ROWS), prior, stiffness)
                if self._is_new("constants", part) and not keeps_prior
                else prior
            )

    def _fit_own_constants(self) -> None:
        sample, model = self.sample, self.model
        for family, members in by_label(sample.family, np.arange(len(sample))):
            self._refine(family_key(family), SHARED, members)
            for gpu, mine in by_label(sample.gpu, members):
                self._refine(gpu_key(gpu), family_key(family), mine)
                for backend, at in by_label(sample.backend, mine):
                    own = model.constants[backend_key(gpu_key(gpu), backend)]
                    model.inputs, inputs, self.residual[at] = input_matrix(sample[at], own)
                    if not self.inputs.size:
                        self.inputs = np.empty((len(sample), inputs.shape[1]))
                    self.inputs[at] = inputs

    def _fit_forest(
        self, model: KernelModel, key: str, inputs: Array, residual: Array, forest: ForestSettings
    ) -> None:
        if not self.settings.tile_features:
            inputs = inputs * [not name.startswith("tile_") for name in model.inputs]
        if len(residual) < SPARSE_ROWS:
            forest = self.settings.sparse
        elif self.sample.group.op.fit_hints.sparsely_measured:
            forest = forest._replace(random_thresholds=True)
        text = fit_forest(inputs, residual, model.inputs, forest, self.settings.seed)
        model.texts[key] = functools.partial(str, text)

    def _fit_on_residual(
        self, model: KernelModel, key: str, at: Positions, forest: ForestSettings
    ) -> None:
        chosen = self.sample.some(at, forest.rows, self.rng)
        self._fit_forest(model, key, self.inputs[chosen], self.residual[chosen], forest)

    def _add_level(self, level: str, at: Positions, forest: ForestSettings) -> None:
        """A forest for each backend, so that one backend's quirks stay out of another's answers."""
        for backend, part in by_label(self.sample.backend, at):
            key = self.model.key(level, backend)
            if key == backend_key(level, backend):
                learned = np.intersect1d(part, self.shared_rows) if level == SHARED else part
                if self._takes_familys(level, backend) or not self._is_new("forest", learned):
                    continue
                self._fit_on_residual(self.model, key, learned, forest)
            self.residual[part] -= sum_trees(self.model.forest(key), self.inputs[part])

    def _add_transfer(self, model: KernelModel, at: Positions, forest: ForestSettings) -> None:
        """Trees for an unseen family, on what the shared constants alone leave."""
        if self.sample.group.has_one_library:
            at, forest = at[self.sample.backend[at] == ALL_BACKENDS], self.settings.library_transfer
        for backend, part in by_label(self.sample.backend, at):
            if constants := model.constants.get(backend_key(SHARED, backend)):
                some = self.sample[self.sample.some(part, forest.rows, self.rng)]
                _, inputs, residual = input_matrix(some, constants)
                # What makes all of one card's kernels slow says nothing about the next card.
                residual -= pd.Series(residual).groupby(some.gpu).transform("median").to_numpy()
                self._fit_forest(model, backend_key(TRANSFER, backend), inputs, residual, forest)

    def without_family(self, family: str) -> KernelModel:
        """What answers for an unseen family, refitted as if `family` had never been measured."""
        others = self.common_rows[self.sample.family[self.common_rows] != family]
        few = self._some(others, _SHARED_CONSTANT_ROWS // 2)
        constants = {SHARED: fit_from_scratch(few, _SHARED_STIFFNESS)}
        model = dataclasses.replace(self.model, gpus={}, constants=constants, texts={}, parsed={})
        forest = self.settings.scaled(rows=0.3, trees=1).shared
        if self.sample.group.op.fit_hints.differs_by_gpu_class:
            self._add_transfer(model, others, forest)
        else:
            self._fit_on_residual(model, SHARED, others, forest)
        return model

    def fit_forests(self) -> KernelModel:
        sample, settings = self.sample, self.settings
        everything = np.arange(len(sample))
        families = len(set(sample.family[self.shared_rows]))
        transfers = sample.group.op.fit_hints.differs_by_gpu_class and families > 1
        if transfers and families >= _FAMILIES_TO_OUTWEIGH_A_SIBLING:
            self.model.least_family_weight = 0.0
        if sample.group.has_one_library:
            self.model.least_family_trees_weight = _SAME_CHOICES_WEIGHT
        if transfers and self.asks_unseen_gpu:
            self._add_transfer(self.model, self.shared_rows, settings.shared)
        if settings.own_levels or not transfers:
            self._add_level(SHARED, everything, settings.shared)
        if not settings.own_levels:
            return self.model
        wanted = np.flatnonzero(self.wanted)
        for family, members in by_label(sample.family, wanted):
            self._add_level(family_key(family), members, settings.family)
        if settings.asked and not self.asks_unseen_gpu:
            wanted = wanted[np.isin(sample.gpu[wanted], [gpu for gpu, _ in settings.asked])]
        for gpu, mine in by_label(sample.gpu, wanted):
            self._add_level(gpu_key(gpu), mine, settings.gpu)
            # Where a GPU was timed both inside a model and on a bench, the former is wanted.
            common = mine[sample.backend[mine] == ALL_BACKENDS]
            in_model = common[sample.in_model[common]]
            if _FEWEST_IN_MODEL_ROWS <= len(in_model) < len(common):
                self._fit_on_residual(self.model, in_model_key(gpu), in_model, settings.in_model)
        return self.model
