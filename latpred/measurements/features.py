"""From a checked table to the ops' formulas: work, analytic cost and the baseline."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, UNSTATED_COPIES, Hardware, hardware
from latpred.ops import OPS
from latpred.ops.base import CostModel, Field, Op, Work
from latpred.ops.formula_parts import baseline_us
from latpred.ops.query import Query, as_numbers, variant_of

Array = npt.NDArray[np.float64]


def by_op(rows: pd.DataFrame) -> Iterator[tuple[Op, npt.NDArray[np.intp]]]:
    """Each op in the table, with the positions of its rows."""
    for name, positions in rows.groupby("op", observed=True).indices.items():
        yield OPS[name], positions


def _as_numbers(field: Field, column: pd.Series) -> Array:
    numbers: Array
    if field.is_text:
        names = pd.Categorical(column)
        numbers = np.take([field.number(name) for name in names.categories], names.codes)
    else:
        numbers = column.to_numpy()
    return numbers


def element_bytes(dtypes: pd.Series) -> Array:
    return _as_numbers(Field("dtype", "dtype"), dtypes)


def shape_columns(op: Op, rows: pd.DataFrame) -> SimpleNamespace:
    """The op's fields as formulas take them."""
    return op.named(_as_numbers(field, rows[field.name]) for field in op.fields)


def shape_matrix(op: Op, rows: pd.DataFrame) -> Array:
    """As `shape_columns`, side by side."""
    return np.column_stack(list(vars(shape_columns(op, rows)).values()))


def weight_copies(rows: pd.DataFrame) -> Array:
    """How many sets of weights competed for L2 when each row was timed."""
    stated = rows["weight_copies"].fillna(UNSTATED_COPIES).to_numpy()
    return np.select([rows["cache"] == "cold", rows["cache"] == "warm"], [COLD_COPIES, 1.0], stated)


def with_specs(rows: pd.DataFrame, *specs: object) -> pd.DataFrame:
    """Checked rows with each of these that is a spec in place of its id, which may be unlisted."""
    by_id = {spec.id: spec for spec in specs if isinstance(spec, GpuSpec)}
    return rows.assign(gpu=rows["gpu"].cat.rename_categories(by_id))


def hardware_columns(rows: pd.DataFrame) -> Hardware:
    """Each measurement's hardware. No row may be a cpu row."""
    table = np.empty((len(Hardware._fields), len(rows)))
    for (gpu, dtype), at in rows.groupby(["gpu", "dtype"], observed=True).indices.items():
        table[:, at] = np.array(hardware(resolve_gpu(gpu), dtype, COLD_COPIES))[:, None]
    return Hardware(*table)._replace(copies=weight_copies(rows))


def work(rows: pd.DataFrame, *, least: bool = False) -> Work:
    """The FLOPs and bytes of each row of a table with any mix of ops."""
    flops, moved = np.empty(len(rows)), np.empty(len(rows))
    for op, at in by_op(rows):
        part = rows[[*op.field_names, "dtype"]].iloc[at]
        formula = op.least_work if least else op.work
        flops[at], moved[at] = formula(np, shape_columns(op, part), element_bytes(part["dtype"]))
    return Work(flops, moved)


def unaligned(rows: pd.DataFrame) -> npt.NDArray[np.bool_]:
    """Where a row's sizes force slower kernels. No row may be a cpu row."""
    result = np.zeros(len(rows), bool)
    for op, at in by_op(rows):
        if op.aligned_fields:
            part = rows[[*op.field_names, "dtype"]].iloc[at]
            dtypes = pd.Categorical(part["dtype"])
            multiple = np.array([DTYPES[name].alignment for name in dtypes.categories])
            result[at] = op.unaligned(np, shape_columns(op, part), multiple[dtypes.codes])
    return result


def unfitted_time_ms(query: Query, spec: GpuSpec) -> float:
    """The analytic time with its starting constants: rough, but it needs no trained model."""
    op = OPS[query.op]
    variant = variant_of(query)
    model = op.cost_model(op.dispatch(query.backend, variant, query.dtype, spec), variant)
    hw = hardware(spec, query.dtype, COLD_COPIES if query.cache == "cold" else 1)
    cost = model.cost(np, op.named(as_numbers(op, query.values)), hw, _starts(model))
    return float(cost.time_us) / 1e3


def unfitted_times_ms(rows: pd.DataFrame) -> Array:
    """As `unfitted_time_ms`, for the typical kernel of each row."""
    times_ms = np.empty(len(rows))
    for op, at in by_op(rows):
        variants = np.broadcast_to(op.variant(shape_columns(op, rows.iloc[at])), len(at))
        for variant in np.unique(variants):
            alike = rows.iloc[at[variants == variant]]
            model = op.cost_model(None, int(variant))
            cost = model.cost(np, shape_columns(op, alike), hardware_columns(alike), _starts(model))
            times_ms[at[variants == variant]] = cost.time_us / 1e3
    return times_ms


def _starts(model: CostModel) -> SimpleNamespace:
    return SimpleNamespace(**{name: constant.start for name, constant in model.constants.items()})


def baseline_ms(rows: pd.DataFrame) -> Any:
    flops, moved = work(rows)
    hw = hardware_columns(rows)
    roofline_us = np.maximum(flops / hw.flops_per_us, moved / hw.dram_bytes_per_us)
    return baseline_us(roofline_us) / 1e3
