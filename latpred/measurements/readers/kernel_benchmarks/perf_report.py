"""Triton's `perf_report`. A value is whatever the benchmark returned, so it needs a unit."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from latpred.core.backends import backend_name
from latpred.core.gpu_spec import GpuSpec
from latpred.core.text import name_key
from latpred.errors import QueryError
from latpred.measurements import features
from latpred.measurements.audit import other_kernels
from latpred.measurements.readers import shape_labels
from latpred.measurements.readers.cache_states import OperandSizes
from latpred.measurements.readers.found import Found, Options, unused_note
from latpred.measurements.readers.gpu_names import on_gpus, run_gpu
from latpred.measurements.readers.kernel_benchmarks import named_benchmarks, perf_tables
from latpred.measurements.readers.kernel_benchmarks.perf_tables import (
    BYTES_PER_MS,
    FLOPS_PER_MS,
    PerfTable,
)
from latpred.measurements.readers.launches.launch import MS_PER_UNIT
from latpred.measurements.runs import Run, is_time
from latpred.ops import OPS
from latpred.ops.query import Query, check_shape, query_work

FORMAT = "perf_report"

_SOME_UNITS = "ms, us, TFLOPS or GB/s"
_UNKNOWN_CACHE = (
    "Shapes that fit in L2 are kept as runs. For rows, pass --cache cold if do_bench timed them, "
    "or --cache warm if do_bench_cudagraph did."
)
_SPREAD = re.compile(r".*-(min|max)")

Row = dict[str, Any]


class _Problem(NamedTuple):
    op: str
    shape: dict[str, Any]
    dtype: str


def _problems(name: str, points: list[Row], options: Options) -> list[_Problem]:
    """What ran at each point. Raises QueryError if that is not plain."""
    has_gemm_axes = set(map(name_key, points[0])) == {"m", "n", "k"}
    if has_gemm_axes and not (options.shape or shape_labels.of_benchmark(name, None)):
        name += " gemm"
    label = named_benchmarks.label_of(name, options)
    shapes = named_benchmarks.shapes_of(label, points, options)
    if len(set(map(repr, points))) < len(points):
        raise QueryError("Its axes repeat, so something that it does not show varies.")
    return [_Problem(label.op, *shape) for shape in shapes]


def _query(problem: _Problem) -> Query:
    op, shape, dtype = problem
    return Query(op, "", dtype, check_shape(OPS[op], shape, dtype))


def _time_ms(value: float, unit: str | None, problem: _Problem | None) -> float | str:
    """The value as a time, or why it gives none.

    A rate is converted only for ops whose work every benchmark counts in the same way.
    """
    if not is_time(value):
        return "no value was recorded"
    if unit is None:
        return f"a value with no unit: pass --unit with {_SOME_UNITS}"
    if unit in MS_PER_UNIT:
        return value * MS_PER_UNIT[unit]
    if problem is None:
        return "a rate, which gives no time without its op and shape"
    op, work = OPS[problem.op], query_work(_query(problem))
    if unit in FLOPS_PER_MS and op.kind == "matmul":
        return float(work.flops) / (value * FLOPS_PER_MS[unit])
    if unit in BYTES_PER_MS and op.kind == "elementwise":
        return float(work.bytes) / (value * BYTES_PER_MS[unit])
    return f"a rate that benchmarks of {op.name} count in several ways: return the time"


def _row(problem: _Problem, time_ms: float, options: Options) -> Row | None:
    """None if the time depends on the cache, whose state the table does not record."""
    cache = options.cache or (
        options.shape and shape_labels.parse(options.shape, whole=False).cache
    )
    if not cache and isinstance(options.gpu, GpuSpec):
        operands = OperandSizes.of(*problem, options.gpu)
        if operands.were_cached(time_ms):
            cache = "warm"
        elif operands.cache_matters(time_ms):
            return None
    timing = {"gpu": "", "gpu_time_ms": time_ms, "cache": cache or None}
    return {"op": problem.op, "dtype": problem.dtype, **problem.shape, **timing}


def _is_unfused(
    problems: list[_Problem | None], times_ms: list[float | str], options: Options
) -> bool:
    """A line named after torch is often the op written out in it, and then slow at every size."""
    if not isinstance(spec := options.gpu, GpuSpec):
        return False
    factors = [
        time_ms / features.unfitted_time_ms(_query(problem), spec)
        for problem, time_ms in zip(problems, times_ms, strict=True)
        if problem and not isinstance(time_ms, str) and spec.supports(problem.dtype)
        if OPS[problem.op].kind != "matmul"
    ]
    return min(factors, default=0) > other_kernels.FAR_SLOWER


def _rows(report: PerfTable, options: Options, found: Found) -> Iterator[tuple[int, Row]]:
    """The table's rows, each with its line. A time that is no row becomes a run."""
    table = report.table.named(report.table.cells)
    axes, lines = perf_tables.columns(table)
    spreads = [line.column for line in lines if _SPREAD.fullmatch(line.name)]
    lines = [line for line in lines if line.column not in spreads]
    found.notes += [*table.notes, *unused_note("columns", spreads)]
    values = [line.column for line in lines]
    table = table.with_numbers(axes, values, strict=False).with_numbers(real=values)
    points = [
        {axis: named_benchmarks.axis_value(value) for axis, value in point.items()}
        for point in table.cells[axes].to_dict("records")
    ]
    problems: list[_Problem | None] = [None] * len(points)
    try:
        problems[:] = _problems(report.name, points, options)
        found.notes += unused_note("axes", named_benchmarks.tuning_axes(points))
    except QueryError as error:
        found.notes.append(f"{report.name or 'The table'} gives no rows. {error}")
    stated = perf_tables.unit_in(options.unit or "")
    for line in lines:
        if stated and line.unit not in (None, stated):
            found.notes.append(f"{line.column} has a unit of its own, so --unit was not used.")
        backend = (len(lines) == 1 and options.backend) or backend_name(line.name) or FORMAT
        column = table.cells[line.column]
        unit = line.unit or stated
        times_ms = [_time_ms(x, unit, each) for x, each in zip(column, problems, strict=True)]
        if backend == "torch" and not options.backend and _is_unfused(problems, times_ms, options):
            backend = "unfused"
        for at, time_ms, point, problem in zip(
            column.index, times_ms, points, problems, strict=True
        ):
            if isinstance(time_ms, str):
                found.skipped[time_ms] += 1
            elif row := problem and _row(problem, time_ms, options):
                yield at, row | {"backend": backend}
            else:
                found.notes += [_UNKNOWN_CACHE] if problem else []
                name, gpu = f"{report.name} {line.name}".strip(), run_gpu("", options, found.notes)
                found.runs.append(Run(FORMAT, name, gpu, point, [time_ms]))


def read(reports: list[PerfTable], options: Options) -> Found:
    """Each line of a plot is a backend."""
    if options.unit and not perf_tables.unit_in(options.unit):
        raise QueryError(f"--unit {options.unit!r} must be one such as {_SOME_UNITS}.")
    found = Found()
    rows = [row for report in reports for row in _rows(report, options, found)]
    frame = pd.DataFrame([row for _, row in rows], [line for line, _ in rows])
    found.rows = on_gpus(reports[0].table.path, frame, options, found).assign(timer="events")
    return found
