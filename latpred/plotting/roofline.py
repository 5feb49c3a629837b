"""Kernels under a GPU's two limits."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements import features, schema
from latpred.ops import OPS
from latpred.plotting import canvas
from latpred.predicting.learned import tables as learned_tables
from latpred.predicting.learned.own_op import OwnOp
from latpred.schedule.pricing import PredictorLike, as_predictor

_MOST_NAMED = 12  # beyond this the legend names ops, not kernels
_LONG_LABEL = 40  # a legend with longer ones would cover the kernels, so it goes below
_MARKERS = "osD^v"


def plot_roofline(
    kernels: pd.DataFrame,
    *,
    gpu: str | GpuSpec,
    predictor: PredictorLike = None,
    row_word: str = "row",
) -> Figure:
    """Draw `kernels`, a table of queries, at their predicted rates. A `name` column labels them.

    `gpu` is a name or a spec. `predictor` is a Predictor or a trained folder; by default, the one
    that `predict` uses. `row_word` is what an error calls a row of the table, such as "line".
    """
    spec = resolve_gpu(gpu)
    if not isinstance(kernels, pd.DataFrame) or kernels.empty:
        raise QueryError("A roofline needs a table of at least one kernel.")
    asked = kernels.drop(columns=["gpu_time_ms", "low_ms", "high_ms"], errors="ignore")
    asked = asked.assign(gpu=[spec] * len(asked))
    described = learned_tables.by_op(
        asked,
        lambda part: _described(part, schema.check_queries(part, row_word), None),
        lambda learned, part: _described(
            part, learned_tables.checked(learned.op, part, row_word), learned.op
        ),
    )
    checked = pd.DataFrame(described)
    flops, moved = checked["flops"].to_numpy(), checked["bytes"].to_numpy()
    answers = as_predictor(predictor).predict_many(asked)
    intensity = flops / moved
    rate, most, least = (
        flops / answers[column].to_numpy(float) / 1e9
        for column in ("gpu_time_ms", "low_ms", "high_ms")
    )

    figure = canvas.new_figure(f"Predicted rates under the roofline of {spec.id}", height=5.2)
    axes = figure.subplots()
    axes.set(xscale="log", yscale="log")
    peaks: dict[float, list[str]] = {}
    for dtype in checked["dtype"].unique():
        peaks.setdefault(spec.peak_tflops(dtype), []).append(dtype)
    _draw_roofs(axes, spec, peaks, intensity)
    few = len(asked) <= _MOST_NAMED
    labels = pd.Series(_labels(asked, checked) if few else list(checked["op"]))
    handles = []
    for index, (label, at) in enumerate(labels.groupby(labels, sort=False).indices.items()):
        colour, marker = canvas.colour(index), _MARKERS[index % len(_MARKERS)]
        if few:
            axes.vlines(intensity[at], least[at], most[at], color=colour, linewidth=1.5)
        size = 45 if few else 12
        axes.scatter(intensity[at], rate[at], size, color=colour, marker=marker, zorder=3)
        handles.append(
            Line2D([], [], color=colour, marker=marker, ls="", label=canvas.plain(label))
        )
    canvas.tidy(axes, "Arithmetic intensity (FLOPs per byte)", "TFLOP/s")
    axes.set_ylim(top=max(*peaks, *most) * 2.5)
    canvas.log_ticks(axes.xaxis)
    canvas.log_ticks(axes.yaxis)
    title = "Bars are 90% intervals" if few else None
    short = max(map(len, labels)) <= _LONG_LABEL
    place: dict[str, Any] = (
        {"loc": "lower right"} if short else {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14)}
    )
    axes.legend(handles=handles, fontsize=8, title=title, title_fontsize=8, frameon=short, **place)
    return figure


def _draw_roofs(
    axes: Axes, spec: GpuSpec, peaks: dict[float, list[str]], intensity: features.Array
) -> None:
    slope = spec.mem_bw_gbs / 1e3
    left = min(intensity.min(), min(peaks) / slope / 10) / 2
    right = max(intensity.max() * 2, max(peaks) / slope * 10)
    for peak, dtypes in peaks.items():
        x = np.array([left, peak / slope, right])
        axes.plot(x, np.minimum(x * slope, peak), color=canvas.INK, linewidth=1.4)
        text = f"{', '.join(dtypes)}: {peak:,.0f}"
        axes.annotate(text, (right, peak), (4, 0), textcoords="offset points", va="center", size=9)
    middle = np.sqrt(left * min(peaks) / slope)
    text = f"DRAM: {spec.mem_bw_gbs:,.0f} GB/s"
    at = (middle, middle * slope)
    axes.annotate(text, at, (-8, 6), textcoords="offset points", ha="right", size=9)
    axes.set_xlim(left, right)


def _described(asked: pd.DataFrame, checked: pd.DataFrame, own: OwnOp | None) -> dict[str, Any]:
    """Each kernel's op, dtype and work, and the fields that were given, as text."""
    if own and not own.has_work:
        raise QueryError(f"{own.name} has no FLOPs and bytes to draw. Learn it with both.")
    if own:
        shape = features.shape_columns(own, checked)
        flops, moved = own.work(np, shape, features.element_bytes(checked["dtype"]))
    else:
        flops, moved = features.work(checked)
    sizes = [""] * len(asked)  # of more than the legend names
    pairs = zip(*(t.head(_MOST_NAMED).to_dict("records") for t in (asked, checked)), strict=True)
    for at, (given, row) in enumerate(pairs):
        names = [name for name in (own or OPS[row["op"]]).field_names if pd.notna(given.get(name))]
        sizes[at] = " ".join(f"{name}={str(row[name]).removesuffix('.0')}" for name in names)
    labels = {name: checked[name].to_numpy(object) for name in ("op", "dtype")}
    return labels | {"flops": flops, "bytes": moved, "sizes": sizes}


def _labels(asked: pd.DataFrame, checked: pd.DataFrame) -> list[str]:
    mixed = checked["dtype"].nunique() > 1
    labels = []
    for given, row in zip(asked.to_dict("records"), checked.to_dict("records"), strict=True):
        described = " ".join([row["op"], row["sizes"], *[row["dtype"]] * mixed])
        labels.append(str(given["name"]) if pd.notna(given.get("name")) else described)
    return labels
