"""Latency against one dimension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.ops import OPS, find_op
from latpred.ops.query import Query, as_numbers, check_shape, is_typical, make_query
from latpred.plotting import canvas
from latpred.predicting.learned import answering, storage
from latpred.predicting.learned import tables as learned_tables
from latpred.predicting.learned.answering import Asked
from latpred.predicting.learned.storage import LearnedOp
from latpred.predicting.predictor import Predictor
from latpred.schedule.pricing import PredictorLike, as_predictor

MAX_POINTS = 2000
_LOG_SPAN = 8  # an axis over a smaller ratio than this is linear


Point = dict[str, Any]  # a whole shape


class _Curve(NamedTuple):
    op: str
    gpu: str
    dtype: str
    conditions: str  # for the title
    span: tuple[float, float]
    line: pd.DataFrame  # the predictions, each with its `x`
    dots: pd.DataFrame  # the measurements


def plot_sweep(
    op: str,
    *,
    gpu: str | GpuSpec | Sequence[str | GpuSpec],
    dtype: object = None,
    backend: str | None = None,
    cache: str = "cold",
    measurements: pd.DataFrame | None = None,
    predictor: PredictorLike = None,
    **shape: Any,
) -> Figure:
    """Draw an op's time along the one field that is given as several values, such as `M=[1, 8]`.

    `op`, `dtype`, `backend`, `cache` and the `shape` are as for `predict`. `gpu` is a name or a
    spec, or a list of them for a curve each. `predictor` is a Predictor or a trained folder.
    Dots are the rows of `measurements`, by default the stored ones, that differ only in that field.
    """
    swept = [k for k, v in shape.items() if isinstance(v, Iterable) and not isinstance(v, str)]
    if len(swept) != 1:
        raise QueryError("Give several values for exactly one field, such as M=1:4096.")
    field = swept[0]
    values = list(islice(shape.pop(field), MAX_POINTS + 1))
    if not 2 <= len(values) <= MAX_POINTS:
        raise QueryError(f"{field} needs from 2 to {MAX_POINTS:,} values.")
    learned = None if find_op(op) else storage.require(op)
    kinds = {each.name: each.kind for each in storage.definition(op).fields}
    if kinds.get(field) in ("flag", "dtype", "choice"):
        raise QueryError(f"{field} is not a number, so it cannot be an axis.")
    devices = list(gpu) if isinstance(gpu, list | tuple) else [gpu]
    if not devices:
        raise QueryError("Name at least one gpu.")
    predictor = as_predictor(predictor)
    labels = {"dtype": dtype, "backend": backend, "cache": cache}
    points = [{**shape, field: value} for value in values]
    if learned:
        curve_on = partial(_learned_curve, learned, measurements)
    else:
        rows = store.load() if measurements is None else schema.check_measurements(measurements)
        curve_on = partial(_curve, op, rows, predictor)
    curves = [curve_on(device, labels, points, field) for device in devices]
    last = curves[-1]
    for curve in curves:
        if curve.line.empty and curve.dots.empty:
            raise QueryError("There is no model of a cpu, and no measurement of it in this range.")

    fixed = " ".join(f"{name}={value}" for name, value in shape.items())
    figure = canvas.new_figure(f"{last.op} {fixed}".strip() + last.conditions)
    axes = figure.subplots()
    handles = [_draw(axes, curve, field, canvas.colour(at)) for at, curve in enumerate(curves)]
    canvas.tidy(axes, field, "GPU time (ms)" if last.gpu != CPU else "Time (ms)")
    _scale(axes, *last.span)
    keys: list[Any] = []
    if lines := [curve.line for curve in curves if len(curve.line)]:
        keys.append(Patch(color=canvas.GREY, alpha=0.3, linewidth=0, label="90% interval"))
    if not all(line["in_range"].all() for line in lines):
        keys.append(Line2D([], [], color=canvas.GREY, linestyle=":", label="out of range"))
    if count := sum(len(curve.dots) for curve in curves):
        label = f"measured ({count} rows)"
        keys.append(Line2D([], [], color=canvas.GREY, marker="o", linestyle="", label=label))
    axes.legend(handles=handles + keys, frameon=False, loc="upper left")
    return figure


def _curve(
    op: str,
    rows: pd.DataFrame,
    predictor: Predictor,
    device: Any,
    labels: dict[str, Any],
    points: list[Point],
    field: str,
) -> _Curve:
    queries = (make_query(op, device, **labels, **point) for point in points)
    by_x = {query.shape[field]: query for query in queries}
    line = [
        {"x": x, **predictor.predict(**{**query.to_row(), "gpu": device}).to_dict()}
        for x, query in sorted(by_x.items())
        if query.gpu != CPU
    ]
    query, span = by_x[max(by_x)], (min(by_x), max(by_x))
    dots = _matching(rows, query, field, given=set(points[0]) - {field})
    conditions = f", {query.backend}" * bool(query.backend) + ", warm L2" * (query.cache == "warm")
    dots = dots[dots[field].between(*span)]
    return _Curve(query.op, query.gpu, query.dtype, conditions, span, pd.DataFrame(line), dots)


def _learned_curve(
    learned: LearnedOp,
    measurements: pd.DataFrame | None,
    device: Any,
    labels: dict[str, Any],
    points: list[Point],
    field: str,
) -> _Curve:
    """Its dots are its table's rows and its measured misses, unless others are given."""
    op, asked = learned.op, Asked.of(learned, device, labels["dtype"], use_measurements=False)
    own = {"backend": labels["backend"]} if "backend" in op.field_names else {}
    shapes = np.array([as_numbers(op, check_shape(op, own | x, asked.dtype)) for x in points])
    axis = op.field_names.index(field)
    shapes = shapes[np.unique(shapes[:, axis], return_index=True)[1]]
    answering.check_labels(op, labels["backend"], labels["cache"])
    line = pd.DataFrame(answering.answer_many(asked, shapes).columns).assign(x=shapes[:, axis])

    if measurements is None:
        timed = [(key, ms) for key, times_ms in learned.times_ms.items() for ms in times_ms]
        timed += [(key, each.time_ms) for key, each in learned.measured().items()]
    else:
        timed = learned_tables.timings(learned, measurements)
    # Fields that follow the axis, as kv_len follows seq, must do so in a dot too.
    moves = np.ptp(shapes, axis=0) > 0
    span = shapes[0, axis], shapes[-1, axis]
    dots = [
        (x, time_ms)
        for (gpu, dtype, *shape), time_ms in timed
        if (gpu, dtype) == (asked.gpu, asked.dtype) and span[0] <= (x := shape[axis]) <= span[1]
        if shape == np.where(moves, x, shapes[0]).tolist()
    ]
    conditions = f", {labels['backend']}" * bool(labels["backend"])
    drawn = line.dropna(subset="gpu_time_ms"), pd.DataFrame(dots, columns=[field, "gpu_time_ms"])
    return _Curve(op.name, asked.gpu, asked.dtype, conditions, span, *drawn)


def _matching(rows: pd.DataFrame, query: Query, field: str, given: set[str]) -> pd.DataFrame:
    """The usable rows that would answer `query`, were it not for `field`."""
    keep = (rows["op"] == query.op) & (rows["gpu"] == query.gpu) & (rows["dtype"] == query.dtype)
    if not keep.any():
        return pd.DataFrame({field: [], "gpu_time_ms": []})
    same_cache = (rows["cache"] == "warm") == (query.cache == "warm")
    keep &= (rows["status"] == "ok") & (rows["cache"].isna() | same_cache)
    backend = rows["backend"]
    apart = [name for name in backend.dropna().unique() if not is_typical(query, name)]
    keep &= backend == query.backend if query.backend else ~backend.isin(apart)
    for other in OPS[query.op].fields:
        if other.same_as == field and other.name not in given:
            keep &= rows[other.name] == rows[field]
        elif other.name != field:
            keep &= rows[other.name] == query.shape[other.name]
    return rows[keep]


def _draw(axes: Axes, curve: _Curve, field: str, colour: str) -> Line2D:
    label, line, dots = f"{curve.gpu}, {curve.dtype}", curve.line, curve.dots
    if len(line):
        # A stored time answers its own query, but it is drawn as a dot, beside the model's line.
        modelled = line[line["source"] == "model"]
        line = modelled if 2 * len(modelled) > len(line) else line
        support = line["support"].iloc[len(line) // 2]
        label += f" ({support})" * (support != "seen")
        x, y = line["x"], line["gpu_time_ms"]
        axes.fill_between(x, line["low_ms"], line["high_ms"], color=colour, alpha=0.2, linewidth=0)
        axes.plot(x, y, color=colour, linestyle=":", linewidth=1.6)
        axes.plot(x, np.where(line["in_range"], y, np.nan), color=colour, linewidth=2)
    axes.scatter(dots[field], dots["gpu_time_ms"], color=colour, edgecolor=canvas.INK, zorder=3)
    return Line2D([], [], color=colour, linewidth=2, label=canvas.plain(label))


def _scale(axes: Axes, low: float, high: float) -> None:
    if low > 0 and high / low >= _LOG_SPAN:
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        canvas.log_ticks(axes.xaxis, base=2)
        canvas.log_ticks(axes.yaxis)
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.set_ylim(0, axes.get_ylim()[1] * 1.3)
