"""Fit every kernel model that a set of rows has data for, side by side."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping

import joblib
import numpy as np
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.core.progress import Report, silent
from latpred.errors import DataError
from latpred.fitting.launch_overhead import without_host_time
from latpred.fitting.training import kernel_groups, other_vendors, seen_intervals, unseen_intervals
from latpred.fitting.training.kernel_groups import KernelGroup
from latpred.fitting.training.levels import LevelFit, input_matrix
from latpred.fitting.training.sample import draw
from latpred.fitting.training.settings import Settings
from latpred.ops import OPS
from latpred.ops.base import CostModel, Op
from latpred.predicting.model.formula import trace
from latpred.predicting.model.kernel_model import SHARED, KernelModel
from latpred.predicting.model.model_folder import Model

# Most users ask about 16-bit GEMMs and attention, so those get most of the time and the size.
_MAIN_MODELS = ("gemm.16bit", "attention.16bit")
_MINOR_ROWS, _MINOR_TREES = 0.3, 0.375
_LEAST_EFFORT = 10_000  # what fitting any kernel model costs, in rows; for the progress bar
_MAX_JOBS = 4  # each job holds a copy of its rows


def worker_count() -> int:
    return int(min(joblib.cpu_count(), _MAX_JOBS))


def _cost_model_like(op: Op, other: CostModel) -> CostModel | None:
    """The op's cost model with the same constants as `other`, through which it can borrow."""
    own = (op.cost_model(None, variant) for variant in range(len(op.variants)))
    return next((model for model in own if model.constants.keys() == other.constants.keys()), None)


def train_kernel_model(group: KernelGroup, rows: pd.DataFrame, settings: Settings) -> KernelModel:
    """A fitted kernel model with its intervals and its formulas."""
    fit = LevelFit(group, rows, settings)
    if settings.intervals and fit.asks_unseen_gpu:
        unseen_intervals.hold_out_families(fit)
    kernel_model = fit.fit_forests()
    del fit
    if settings.intervals and settings.own_levels:
        seen_intervals.size_seen_spreads(kernel_model, group, rows, settings)
    kernel_model.parsed.clear()
    return _with_formulas(kernel_model, group)


def unfitted_kernel_model(group: KernelGroup, rows: pd.DataFrame) -> KernelModel:
    """The formula at its starting constants. `rows` give only the names of the trees' inputs."""
    constants = {name: constant.start for name, constant in group.cost_model.constants.items()}
    inputs, _, _ = input_matrix(draw(group, rows[:1], 1, np.random.default_rng(0)), constants)
    kernel_model = KernelModel(
        op=group.op.name,
        kernels=group.kernels,
        inputs=inputs,
        backends=[],
        gpus={},
        constants={SHARED: constants},
        ranges={},
        unaligned_shapes=0,
        rows=0,
        vendors=[resolve_gpu(rows["gpu"].iloc[0]).vendor],
    )
    return _with_formulas(kernel_model, group)


def _with_formulas(kernel_model: KernelModel, group: KernelGroup) -> KernelModel:
    """With a formula for the op itself, and for each op that may borrow this model."""
    cost_models = {group.op.name: group.cost_model}
    for name, op in OPS.items():
        if group.op.name in op.neighbours and (like := _cost_model_like(op, group.cost_model)):
            cost_models[name] = like
    for name, cost_model in cost_models.items():
        formula_json = trace(OPS[name], cost_model, group.op).to_json()
        kernel_model.formulas[name] = functools.partial(str, formula_json)
    return kernel_model


def ops_of(names: Collection[str]) -> list[str]:
    """The ops among the names of ops and of kernel models, such as `gemm.fp8`."""
    return list(dict.fromkeys(name.partition(".")[0] for name in names))


def fit_model(
    rows: Mapping[str, pd.DataFrame],
    settings: Settings,
    report: Report = silent,
    jobs: int = 0,
    only: Collection[str] = (),
) -> Model:
    """`rows` holds each op's audited rows, and `only` names any ops or kernel models to fit alone.

    `jobs=0` uses the cores that there are.
    """
    work = []
    overhead: Counter[str] = Counter()
    for name in filter(rows.__contains__, ops_of(only) or rows):
        timed, device = rows[name], without_host_time(rows[name])
        shortened = device["gpu_time_ms"] < timed["gpu_time_ms"].loc[device.index]
        overhead.update(subtracted=int(shortened.sum()), left_out=len(timed) - len(device))
        for group, part in kernel_groups.training_groups(OPS[name], device):
            if only and name not in only and group.name not in only:
                continue
            group, part = kernel_groups.with_lent_rows(group, part, rows)
            main = group.name in _MAIN_MODELS
            own = settings if main else settings.scaled(_MINOR_ROWS, _MINOR_TREES)
            effort = min(len(part), own.gpu.rows * part["gpu"].nunique()) * (1 + main)
            work.append((effort + _LEAST_EFFORT, (group, part, own)))
    if not work and not overhead["left_out"]:
        raise DataError(f"No rows belong to {' or '.join(only)}.")
    if not work:
        raise DataError("Launch overhead dominates every row, so none is left to train on.")
    work.sort(key=lambda item: -item[0])
    total = sum(effort for effort, _ in work)
    # Starting workers takes longer than fitting a small table.
    jobs = jobs or (min(worker_count(), len(work)) if total > 100_000 else 1)
    run = joblib.Parallel(jobs, return_as="generator", max_nbytes=None, batch_size=1)
    kernel_models, done = {}, 0
    report("Training", 0, total)
    for kernel_model, (effort, _) in zip(
        run(joblib.delayed(train_kernel_model)(*task) for _, task in work), work, strict=True
    ):
        done += effort
        report("Training", done, total)
        kernel_models[kernel_model.name] = kernel_model
    model = Model(kernel_models, {"rows_with_launch_overhead": dict(overhead)})
    unseen_intervals.lend_unseen_spreads(kernel_models.values())
    asked = {resolve_gpu(gpu).vendor for gpu, _ in settings.asked}
    if not asked or any(asked - {*each.vendors} for each in kernel_models.values()):
        other_vendors.carry_to_other_models(model, rows)
    return model
