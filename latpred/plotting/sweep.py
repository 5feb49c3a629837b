"""Latency against one dimension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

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
from latpred.ops import FIELDS, OPS
from latpred.ops.query import Query, is_typical, make_query
from latpred.plotting import canvas
from latpred.schedule.pricing import PredictorLike, as_predictor

MAX_POINTS = 2000
_LOG_SPAN = 8  # an axis over a smaller ratio than this is linear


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
    if field in FIELDS and FIELDS[field].kind in ("flag", "dtype"):
        raise QueryError(f"{field} is not a number, so it cannot be an axis.")
    devices = list(gpu) if isinstance(gpu, list | tuple) else [gpu]
    if not devices:
        raise QueryError("Name at least one gpu.")
    predictor = as_predictor(predictor)
    rows = store.load() if measurements is None else schema.check_measurements(measurements)

    curves = []
    for device in devices:
        by_x = {}
        for value in values:
            query = make_query(op, device, dtype, backend, cache, **shape, **{field: value})
            by_x[query.shape[field]] = query
        line = [
            {"x": x, **predictor.predict(**{**query.to_row(), "gpu": device}).to_dict()}
            for x, query in sorted(by_x.items())
            if query.gpu != CPU
        ]
        dots = _matching(rows, query, field, given=set(shape))
        dots = dots[dots[field].between(min(by_x), max(by_x))]
        if not line and dots.empty:
            raise QueryError("There is no model of a cpu, and no measurement of it in this range.")
        curves.append((query, pd.DataFrame(line), dots))

    fixed = " ".join(f"{name}={value}" for name, value in shape.items())
    conditions = f", {query.backend}" * bool(backend) + ", warm L2" * (query.cache == "warm")
    figure = canvas.new_figure(f"{query.op} {fixed}".strip() + conditions)
    axes = figure.subplots()
    handles = [_draw(axes, *curve, field, canvas.colour(at)) for at, curve in enumerate(curves)]
    canvas.tidy(axes, field, "GPU time (ms)" if query.gpu != CPU else "Time (ms)")
    _scale(axes, min(by_x), max(by_x))
    keys: list[Any] = []
    if lines := [line for _, line, _ in curves if len(line)]:
        keys.append(Patch(color=canvas.GREY, alpha=0.3, linewidth=0, label="90% interval"))
    if not all(line["in_range"].all() for line in lines):
        keys.append(Line2D([], [], color=canvas.GREY, linestyle=":", label="out of range"))
    if count := sum(len(dots) for _, _, dots in curves):
        label = f"measured ({count} rows)"
        keys.append(Line2D([], [], color=canvas.GREY, marker="o", linestyle="", label=label))
    axes.legend(handles=handles + keys, frameon=False, loc="upper left")
    return figure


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


def _draw(
    axes: Axes, query: Query, line: pd.DataFrame, dots: pd.DataFrame, field: str, colour: str
) -> Line2D:
    label = f"{query.gpu}, {query.dtype}"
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
