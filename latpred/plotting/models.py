"""Where a model's time goes, on each of several GPUs."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from latpred.errors import QueryError
from latpred.plotting import canvas
from latpred.workloads.result import ModelPrediction

_MOST_PARTS = 7  # kernels with a colour of their own
_LEAST_SHARE = 0.025  # of some bar's time, for a kernel to be one of them
_REST = "the rest"
_FIELDS = ("model", "phase", "bs", "seq", "tp", "dtype", "kv_dtype")


def plot_models(results: ModelPrediction | Sequence[ModelPrediction]) -> Figure:
    """Draw a bar and its interval for each of the `results` of predict_model or predict_module."""
    results = [results] if isinstance(results, ModelPrediction) else list(results)
    if not results or not all(result.gpu_time_ms for result in results):
        raise QueryError("There is nothing to draw: give results that launch at least one kernel.")
    times = _parts(results)
    differing = [name for name in _FIELDS if len({getattr(each, name) for each in results}) > 1]
    common = _words(results[0], [name for name in _FIELDS if name not in differing])
    title = " ".join(common) if differing else results[0].title
    figure = canvas.new_figure(title, height=1.9 + 0.55 * len(results))
    axes = figure.subplots()
    rows = range(len(results))
    starts = times.cumsum(axis=1) - times
    handles = []
    for index, part in enumerate(times):
        colour = "#bbbbbb" if part == _REST else canvas.colour(index)
        axes.barh(rows, times[part], 0.56, left=starts[part], color=colour, edgecolor="white")
        handles.append(Patch(color=colour, label=canvas.plain(part, 30)))
    for row, result in enumerate(results):
        ends = [result.low_ms, result.high_ms]
        axes.plot(ends, [row + 0.38] * 2, color=canvas.INK, linewidth=1, marker="|", markersize=5)
        text = f"{canvas.number(float(f'{result.gpu_time_ms:.3g}'))} ms"
        text += f", {result.tokens_per_s:,.0f} tokens/s" if result.tokens_per_s else ""
        text += "\ndoes not fit" * (result.fits is False)
        at = (result.gpu_time_ms, row)
        axes.annotate(text, at, (5, 0), textcoords="offset points", va="center", size=9)
    axes.set_yticks(rows, [_label(result, differing) for result in results])
    widest = max(max(result.high_ms * 1.02, result.gpu_time_ms * 1.42) for result in results)
    axes.set(xlim=(0, widest), ylim=(len(results) - 0.4, -0.5))
    scope = "Sum of kernel times in ms, without scheduler or host overhead; lines: 90% intervals"
    canvas.tidy(axes, scope, "")
    axes.xaxis.label.set_fontsize(9)
    axes.yaxis.grid(False)
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _parts(results: list[ModelPrediction]) -> pd.DataFrame:
    """A row for each result, and a column for each of the largest parts, in launch order."""
    rows = []
    for result in results:
        # A traced module's names are paths, of which the last word is enough.
        names = result.ops["name"].str.removesuffix(".*").str.split(".").str[-1]
        rows.append(result.ops.groupby(names, sort=False)["gpu_time_ms"].sum())
    times = pd.DataFrame(rows).fillna(0.0)
    shares = times.div(times.sum(axis=1), axis=0).max().nlargest(_MOST_PARTS)
    named = times.columns.isin(shares.index[shares >= _LEAST_SHARE])
    parts = times.loc[:, named]
    return parts if named.all() else parts.assign(**{_REST: times.loc[:, ~named].sum(axis=1)})


def _words(result: ModelPrediction, fields: list[str]) -> list[str]:
    words = []
    for name in fields:
        value = getattr(result, name)
        if value is not None and (name != "kv_dtype" or value != result.dtype):
            words.append(str(value) if name in ("model", "phase", "dtype") else f"{name}={value}")
    return words


def _label(result: ModelPrediction, differing: list[str]) -> str:
    """The GPU, and whatever else tells this bar from the others."""
    words = _words(result, differing) + result.further_settings
    words += [f"({result.support})"] * (result.support != "seen")
    return "\n".join(canvas.plain(line, 40) for line in (result.gpu, " ".join(words)) if line)
