"""Where a torch step's time goes: by phase, by module and by op."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from latpred.errors import QueryError
from latpred.plotting import canvas
from latpred.workloads.torch.graph import BACKWARD, FORWARD, OPTIMIZER
from latpred.workloads.torch.prediction import StepPrediction

_PHASES = (FORWARD, BACKWARD, OPTIMIZER)
_IDLE, _IDLE_COLOUR = "GPU idle", "#dddddd"
_MOST_BARS = 10
_LONGEST_LABEL = 34


def plot_step(results: StepPrediction | Sequence[StepPrediction]) -> Figure:
    """Draw each of the `results` of predict_step by phase, and the first by module and by op."""
    results = [results] if isinstance(results, StepPrediction) else list(results)
    if not results or not all(isinstance(x, StepPrediction) and x.gpu_time_ms for x in results):
        raise QueryError("There is nothing to draw: give steps that launch at least one kernel.")
    top = 0.7 + 0.4 * len(results)
    figure = canvas.new_figure(results[0].title, width=10.0, height=top + 4.4)
    rows = figure.add_gridspec(2, 1, height_ratios=[top, 3.9])
    upper, lower = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    _draw_totals(upper.subplots(), results)
    for axes, by in zip(lower.subplots(1, 2), ("module", "op"), strict=True):
        _draw_parts(axes, results[0], by)
    ran = {phase for result in results for phase in result.ops["phase"]}
    handles = [Patch(color=canvas.colour(at), label=x) for at, x in enumerate(_PHASES) if x in ran]
    handles.append(Patch(color=_IDLE_COLOUR, label=_IDLE))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _stack(axes: Axes, times: pd.DataFrame, labels: list[str], x_label: str) -> None:
    """A bar for each row, with a part for each column."""
    rows, starts = range(len(times)), times.cumsum(axis=1) - times
    for part in times:
        colour = _IDLE_COLOUR if part == _IDLE else canvas.colour(_PHASES.index(part))
        axes.barh(rows, times[part], 0.62, left=starts[part], color=colour)
    axes.set_yticks(rows, [canvas.plain(label) for label in labels], size=9)
    axes.set_ylim(len(times) - 0.5, -0.5)
    canvas.tidy(axes, x_label, "")
    axes.yaxis.grid(False)


def _draw_totals(axes: Axes, results: list[StepPrediction]) -> None:
    times = pd.DataFrame(x.table()["gpu_time_ms"].reindex(_PHASES, fill_value=0.0) for x in results)
    times[_IDLE] = [result.wall_ms - result.gpu_time_ms for result in results]
    titles = {result.title for result in results}
    labels = [x.gpu if len(titles) == 1 else f"{at + 1}: {x.gpu}" for at, x in enumerate(results)]
    _stack(axes, times, labels, "Wall time in ms")
    for row, result in enumerate(results):
        text = f"{canvas.number(float(f'{result.wall_ms:.3g}'))} ms, {result.peak_memory_gb:.3g} GB"
        text += ", host-bound" * result.host_bound + ", does not fit" * (result.fits is False)
        at = (result.wall_ms, row)
        axes.annotate(text, at, (5, 0), textcoords="offset points", va="center", size=9)
    axes.set_xlim(0, 1.4 * max(result.wall_ms for result in results))


def _draw_parts(axes: Axes, result: StepPrediction, by: str) -> None:
    times = result.table(by, "phase")["gpu_time_ms"].unstack(fill_value=0.0)
    times = times.reindex(columns=_PHASES, fill_value=0.0)
    times = times.loc[times.sum(axis=1).sort_values(ascending=False).index]
    # The end of a module's path says the most.
    labels = [
        x if len(x) <= _LONGEST_LABEL else f"...{x[3 - _LONGEST_LABEL :]}" for x in times.index
    ]
    if len(times) > _MOST_BARS + 1:
        rest = times.iloc[_MOST_BARS:].sum().to_frame().T
        times, labels = (
            pd.concat([times.iloc[:_MOST_BARS], rest]),
            [*labels[:_MOST_BARS], "the rest"],
        )
    axes.set_xlim(0, 1.03 * times.sum(axis=1).max())
    _stack(axes, times, labels, canvas.plain(f"Kernel ms on {result.gpu}, by {by}"))
