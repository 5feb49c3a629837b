"""Fit a learned op's constants and trees, and put them in a kernel model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, Hardware, hardware
from latpred.fitting.learning.formulas import SCALE, BorrowedFormula, LearnedFormula, PowerLaws
from latpred.fitting.training import boosting, constants, gradient
from latpred.fitting.training.settings import ForestSettings
from latpred.ops.base import Constant, Cost
from latpred.predicting.fast import sum_trees
from latpred.predicting.learned.own_op import PROCESSOR, OwnOp
from latpred.predicting.learned.storage import Rows
from latpred.predicting.model import formula as stored_formula
from latpred.predicting.model.forest import Array, Forest
from latpred.predicting.model.graph import FormulaGraph
from latpred.predicting.model.kernel_model import (
    SHARED,
    KernelModel,
    SeenGpu,
    Spread,
    family_key,
    gpu_key,
)

_CONSTANTS_ROWS = 2_000  # which are plenty for some tens of constants
_STIFFNESS, _STEPS = 3e-3, 30
_FOREST = ForestSettings(
    rows=30_000,
    trees=400,
    leaves=31,
    depth=8,
    learning_rate=0.08,
    min_leaf_rows=4,
    huber_log_error=0.15,
    smoothing_rows=3.0,
    random_thresholds=True,
)
_GPU_FOREST = _FOREST._replace(trees=200)


def _sample(rows: int, most: int) -> Any:
    """The positions of at most that many rows, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


@dataclasses.dataclass
class _FitRows:
    """Timed rows as a formula takes them. `constants.refine` fits to these."""

    formula: LearnedFormula
    graph: FormulaGraph  # of its time
    shapes: Array
    hw: Hardware
    log_us: Array

    def at(self, chosen: Any) -> _FitRows:
        hw = Hardware(*(column[chosen] for column in self.hw))
        return _FitRows(self.formula, self.graph, self.shapes[chosen], hw, self.log_us[chosen])

    def some(self, count: int) -> _FitRows:
        return self.at(_sample(len(self.log_us), count))

    @property
    def shape(self) -> SimpleNamespace:
        return self.formula.op.named(self.shapes.T)

    @property
    def limits(self) -> Mapping[str, Constant]:
        return self.formula.constants

    def cost(self, k: Mapping[str, float]) -> Cost:
        return self.formula.cost(np, self.shape, self.hw, SimpleNamespace(**k))

    def log_analytic_us(self, k: Mapping[str, float]) -> Array:
        return np.broadcast_to(np.log(self.cost(k).time_us), len(self.log_us))

    def gradient(self, k: Mapping[str, float]) -> dict[str, Array]:
        found = gradient.log_time_gradient(self.graph, vars(self.shape), self.hw, k)
        return {name: found.get(name, 0.0) + np.zeros(len(self.log_us)) for name in k}

    def tree_inputs(self, k: Mapping[str, float]) -> tuple[list[str], Array, Array]:
        """Their names, their columns, and what the trees are to learn."""
        cost = self.cost(k)
        inputs = stored_formula.tree_inputs(self.formula.op, self.shape, cost, self.hw)
        matrix = np.column_stack([np.broadcast_to(x, len(self.log_us)) for x in inputs.values()])
        return list(inputs), matrix.astype(float), self.log_us - np.log(cost.time_us)


def _rescaled(rows: _FitRows, k: dict[str, float]) -> dict[str, float]:
    return k | {SCALE: k[SCALE] * float(np.exp(np.median(rows.log_us - rows.log_analytic_us(k))))}


def _refined(rows: _FitRows, prior: dict[str, float]) -> dict[str, float]:
    rows = rows.some(_CONSTANTS_ROWS)
    return _rescaled(rows, constants.refine(rows, _rescaled(rows, prior), _STIFFNESS, _STEPS))


def _forest(inputs: Array, residual: Array, settings: ForestSettings) -> str:
    at = _sample(len(residual), settings.rows)
    # LightGBM refuses some characters in a name, and the user's columns may have any.
    names = [f"input_{number}" for number in range(inputs.shape[1])]
    return boosting.fit_forest(inputs[at], residual[at], names, settings, seed=0)


def _most_common(labels: Any) -> str:
    values, counts = np.unique(labels, return_counts=True)
    return str(values[counts.argmax()])


class Fitter:
    """Fits any part of one op's timed rows."""

    def __init__(self, op: OwnOp, rows: Rows, specs: Mapping[str, GpuSpec]) -> None:
        self.op, self.rows = op, rows
        self.specs = {**specs, CPU: PROCESSOR}
        copies = COLD_COPIES if op.cache == "cold" else 1.0
        table = np.empty((len(Hardware._fields), len(rows.time_ms)))
        for (gpu, dtype), at in rows.by_device().items():
            table[:, at] = np.array(hardware(self.specs[gpu], dtype, copies))[:, None]
        self.hw = hw = Hardware(*table)
        gpu = _most_common(rows.gpu)
        spec, dtype = self.specs[gpu], _most_common(rows.dtype[rows.gpu == gpu])
        self.formula: LearnedFormula
        if op.like and gpu != CPU:
            self.formula = BorrowedFormula(op, rows.shapes, hw, spec, dtype)
        else:
            self.formula = PowerLaws(op, rows.shapes, hw, hardware(spec, dtype, copies))
        graph = gradient.trace_time(op, self.formula)
        self._timed = _FitRows(self.formula, graph, rows.shapes, hw, np.log(rows.time_ms * 1e3))
        self._json = stored_formula.trace(op, self.formula, op).to_json()

    def _ranges(self, rows: _FitRows) -> dict[str, tuple[float, float]]:
        extents = stored_formula.extents(np, self.op, rows.shape, rows.hw.element_bytes)
        return {name: (float(np.min(x)), float(np.max(x))) for name, x in extents.items()}

    def _seen(self, gpu: str, at: Any) -> SeenGpu:
        return SeenGpu(
            spec=self.specs[gpu].to_dict(),
            rows=len(at),
            dtypes=sorted(set(self.rows.dtype[at].tolist())),
            backends=[],
            caches=[self.op.cache],
            variants=list(self.op.variants),
            shortest_us=0.0,  # so that the trees count in full, as they did when they were fitted
            ranges=self._ranges(self._timed.at(at)),
            spread=Spread.of_factor(1.0),
        )

    def fit(self, chosen: Any) -> KernelModel:
        """A model of the rows at those positions, with no width to its intervals yet."""
        rows = self._timed.at(chosen)
        some = rows.some(_CONSTANTS_ROWS)
        shared = _refined(some, self.formula.prior(some.shape, some.hw, some.log_us))
        by_gpu = {
            gpu: chosen[self.rows.gpu[chosen] == gpu]
            for gpu in np.unique(self.rows.gpu[chosen]).tolist()
        }
        several = len(by_gpu) > 1
        levels, parts = {SHARED: shared}, {}
        for gpu, at in by_gpu.items():
            spec, own = self.specs[gpu], self._timed.at(at)
            k = levels[gpu_key(spec.id)] = _refined(own, shared) if several else shared
            levels.setdefault(family_key(spec.family or spec.id), k)
            names, *parts[spec.id] = own.tree_inputs(k)

        inputs, residual = (np.concatenate(each) for each in zip(*parts.values(), strict=True))
        texts = {SHARED: _forest(inputs, residual, _FOREST)}
        if several:
            shared_forest = Forest.parse(texts[SHARED])
            for gpu, (inputs, residual) in parts.items():
                left = residual - sum_trees(shared_forest, inputs)
                texts[gpu_key(gpu)] = _forest(inputs, left, _GPU_FOREST)
        return KernelModel(
            op=self.op.name,
            kernels="table",
            inputs=names,
            backends=[],
            gpus={self.specs[gpu].id: self._seen(gpu, at) for gpu, at in by_gpu.items()},
            constants=levels,
            ranges=self._ranges(rows),
            unaligned_shapes=0,
            rows=len(chosen),
            vendors=sorted({self.specs[gpu].vendor for gpu in by_gpu}),
            texts={key: functools.partial(str, text) for key, text in texts.items()},
            formulas={self.op.name: functools.partial(str, self._json)},
        )
