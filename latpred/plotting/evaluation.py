"""Predicted against measured."""

from __future__ import annotations

import math
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from latpred.errors import DataError
from latpred.plotting import canvas

_MOST_PANELS = 30
_MOST_DOTS = 4000  # in one panel
_COLUMNS = 3  # of panels
_GUIDE = 1.25  # the dashed lines are this factor off the diagonal
_TIMES = ("measured_ms", "gpu_time_ms")


def plot_evaluation(rows: pd.DataFrame) -> Figure:
    """Draw `gpu_time_ms` against `measured_ms`, in a panel for each `split`.

    `rows` is an evaluation's predictions.parquet, or what predict_many returns for measurements.
    The figures in a panel are over all its rows, though at most 4,000 are drawn.
    """
    rows = _checked(rows)
    panels = list(rows.groupby("split", sort=False))
    if len(panels) > _MOST_PANELS:
        raise DataError(f"There are {len(panels)} splits; choose up to {_MOST_PANELS} (--split).")
    # Colour tells ops apart, or GPUs where no panel has two ops.
    by = "op" if any(part["op"].nunique() > 1 for _, part in panels) else "gpu"
    styles = {name: _style(at) for at, name in enumerate(rows[by].value_counts().index)}
    across = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    down = math.ceil(len(panels) / across)
    side = 5.0 if len(panels) == 1 else 3.3
    legend_columns = int(side * across / 1.7)
    legend_height = 0.22 * math.ceil((len(styles) + 1) / legend_columns)
    figure = canvas.new_figure(
        "Predicted against measured", side * across + 0.3, (side + 0.3) * down + 0.3 + legend_height
    )
    for index, (split, part) in enumerate(panels):
        axes = figure.add_subplot(down, across, index + 1)
        _draw(axes, part, by, styles)
        axes.set_title(textwrap.fill(canvas.plain(split), 40), loc="left", fontsize=10)
    handles = [
        Line2D([], [], color=colour, marker=marker, ls="", label=canvas.plain(name, 24))
        for name, (colour, marker) in styles.items()
    ]
    handles.append(Line2D([], [], color=canvas.GREY, ls="--", label=f"a factor of {_GUIDE}"))
    figure.legend(
        handles=handles, loc="outside lower center", ncols=legend_columns, frameon=False, fontsize=8
    )
    return figure


def _style(index: int) -> tuple[str, str]:
    return canvas.colour(index), "os^D"[index // 8 % 4]


def _checked(rows: pd.DataFrame) -> pd.DataFrame:
    if missing := [name for name in _TIMES if name not in rows]:
        raise DataError(
            f"The table has no {' or '.join(missing)}. Give the output of `latpred evaluate`, or "
            "of `latpred predict --file` on a table of measurements."
        )
    if rows.empty:
        raise DataError("The table has no rows to draw.")
    if "source" in rows and (rows["source"] == "measured").all():
        raise DataError(
            "Every time was looked up among your measurements, so none is a prediction. "
            "Run `latpred predict --file` with --no-measurements."
        )
    numeric = [name for name in (*_TIMES, "low_ms", "high_ms", "baseline_ms") if name in rows]
    rows = rows.assign(**{name: pd.to_numeric(rows[name], errors="coerce") for name in numeric})
    times = rows[list(_TIMES)].to_numpy(float, na_value=np.nan)
    if (bad := ~((times > 0) & np.isfinite(times)).all(axis=1)).any():
        raise DataError(
            f"{bad.sum():,} rows, the first at {rows.index[bad][0]}, lack a positive measured_ms "
            "or gpu_time_ms. Remove them."
        )
    labels = {name: rows.get(name, "") for name in ("split", "op", "gpu")}
    rows = rows.assign(**labels).astype(dict.fromkeys(labels, object))
    return rows.fillna(dict.fromkeys(labels, ""))


def _draw(axes: Axes, rows: pd.DataFrame, by: str, styles: dict[str, tuple[str, str]]) -> None:
    times = rows[list(_TIMES)].to_numpy(float)
    ends = np.array([times.min() / 1.5, times.max() * 1.5])
    axes.plot(ends, ends, color=canvas.INK, linewidth=0.7)
    for factor in (_GUIDE, 1 / _GUIDE):
        axes.plot(ends, ends * factor, color=canvas.GREY, linewidth=0.7, linestyle="--")
    # In random order, so that no GPU's dots cover another's.
    drawn = rows.sample(min(len(rows), _MOST_DOTS), random_state=0)
    size, alpha = (3, 0.5) if len(drawn) > 300 else (20, 0.9)
    for marker, dots in drawn.groupby(drawn[by].map(lambda name: styles[name][1])):
        colours = [styles[name][0] for name in dots[by]]
        x, y = (dots[name] for name in _TIMES)
        axes.scatter(x, y, size, colours, marker=marker, alpha=alpha, linewidths=0, zorder=3)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
    canvas.tidy(axes, "Measured (ms)", "Predicted (ms)")
    axes.tick_params(labelsize=8)
    canvas.log_ticks(axes.xaxis)
    canvas.log_ticks(axes.yaxis)
    axes.text(0.03, 0.98, _figures(rows), transform=axes.transAxes, va="top", size=8)


def _figures(rows: pd.DataFrame) -> str:
    measured = rows["measured_ms"]
    error = (rows["gpu_time_ms"] / measured - 1).abs()
    lines = [f"MAPE {error.mean():.1%}, median {error.median():.1%}"]
    if "baseline_ms" in rows:
        lines.append(f"baseline MAPE {(rows['baseline_ms'] / measured - 1).abs().mean():.1%}")
    if "low_ms" in rows and "high_ms" in rows:
        inside = measured.between(rows["low_ms"], rows["high_ms"]).mean()
        width = (rows["high_ms"] / rows["low_ms"]).median()
        lines.append(f"{inside:.0%} in interval, {width:.2f}x wide")
    lines.append(f"{len(rows):,} rows")
    if "source" in rows and (looked_up := (rows["source"] == "measured").sum()):
        lines.append(f"{looked_up:,} looked up, not predicted")
    return "\n".join(lines)
