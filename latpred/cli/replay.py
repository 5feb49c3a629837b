"""`latpred replay`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import options
from latpred.cli.output import (
    JsonFlag,
    format_ms,
    print_json,
    print_notes,
    print_table,
    save_timeline,
    say,
)
from latpred.core.catalog import resolve_gpu

if TYPE_CHECKING:
    from latpred.workloads.replay.predict import Replay

_SHOWN_ROWS = 15
_NAME_CHARS = 48  # shown of a kernel's name
_SHARE_HEADERS = {
    "model": "by model",
    "measured": "your rows",
    "rule": "by rule",
    "communication": "communication",
}


def _kernel(names: str) -> str:
    from latpred.measurements.profiler.symbols import short_name

    return " + ".join(map(short_name, names.split(" + ")))[:_NAME_CHARS]


def _show_totals(replays: list[Replay]) -> None:
    first = replays[0]
    kernels = f"{first.kernels:,} kernel{'s' * (first.kernels > 1)}"
    took = f"{kernels} took {format_ms(first.measured_ms)} ms"
    say(f"{first.trace}: {took} on {first.recorded_on}")
    methods = [m for m in _SHARE_HEADERS if m != "measured" or any(r.shares[m] for r in replays)]
    rows = [
        [
            r.gpu,
            *map(format_ms, (r.gpu_time_ms, r.low_ms, r.high_ms)),
            f"{r.measured_ms / r.gpu_time_ms:.2f}x",
            format_ms(r.model_only_ms),
            *(f"{r.shares[method]:.0%}" for method in methods),
            format_ms(r.communication_ms),
            format_ms(r.copies_ms),
        ]
        for r in replays
    ]
    headers = ["GPU", "kernel ms", "low", "high", "speed-up", "model only"]
    headers += [_SHARE_HEADERS[method] for method in methods]
    print_table([*headers, "comm. ms", "+ copies ms"], rows)


def _show_ops(result: Replay) -> None:
    rows = [
        [
            row["operator"] if row["op"] else _kernel(row["kernel"]),
            f"{row['op']} {row['shape']}" if row["op"] else row["rule"],
            f"{row['calls']:,}",
            format_ms(row["measured_ms"]),
            format_ms(row["gpu_time_ms"]),
            f"{row['share']:.1%}",
        ]
        for row in result.ops.head(_SHOWN_ROWS).to_dict("records")
    ]
    say()
    print_table(["call", "scaled as", "calls", "traced ms", f"{result.gpu} ms", "share"], rows)
    if len(rest := result.ops[_SHOWN_ROWS:]):
        say(f"{len(rest):,} more rows take {rest['share'].sum():.1%}; --json lists them.")


def _show_slow(result: Replay) -> None:
    say()
    shaped = result.ops.loc[result.ops["op"] != "", "measured_ms"].sum() / result.measured_ms
    judged = f"on {result.recorded_on}, among the {shaped:.0%} of the time whose shapes are known"
    if result.slow.empty:
        say(f"No call ran much slower than predicted {judged}.")
        return
    rows = [
        [
            f"{row['op']} {row['shape']} {row['dtype']}",
            _kernel(row["kernel"]),
            f"{row['slow_calls']:,} of {row['calls']:,}",
            *map(format_ms, (row["per_call_ms"], row["predicted_ms"])),
            f"{row['slowdown']:.1f}x",
            format_ms(row["excess_ms"]),
            row["support"],
        ]
        for row in result.slow.head(_SHOWN_ROWS).to_dict("records")
    ]
    headers = ["op", "kernel", "calls", "ms each", "predicted", "slower", "excess ms", "support"]
    print_table(headers, rows, f"Much slower than predicted {judged}:")
    if len(result.slow) > _SHOWN_ROWS:
        say(f"{len(result.slow) - _SHOWN_ROWS:,} more rows; --json lists them.")


def _show_wall_times(replays: list[Replay]) -> None:
    """A row for the whole trace, and one for each of its steps if it has several."""

    def cells(times: Mapping[str, Any]) -> list[str]:
        ends = f"{format_ms(times['wall_low_ms'])}-{format_ms(times['wall_high_ms'])}"
        return [format_ms(times["wall_ms"]), ends]

    first = replays[0]
    labels = ["the whole trace"]
    columns = [[vars(result)] for result in replays]
    if len(first.steps) > 1:
        labels += first.steps["step"][:_SHOWN_ROWS].tolist()
        for column, result in zip(columns, replays, strict=True):
            column += result.steps[:_SHOWN_ROWS].to_dict("records")
    rows = [
        [label, format_ms(times[0]["measured_wall_ms"]), *(x for t in times for x in cells(t))]
        for label, *times in zip(labels, *columns, strict=True)
    ]
    headers = [header for result in replays for header in (f"{result.gpu} ms", "interval")]
    say()
    print_table(["wall time", "traced ms", *headers], rows)
    if len(first.steps) > _SHOWN_ROWS:
        say(f"{len(first.steps) - _SHOWN_ROWS:,} more steps; --json lists them.")


def replay(
    trace: Annotated[Path, typer.Argument(help="A PyTorch profiler trace, gzipped or not.")],
    gpu: options.Gpus,
    slow: Annotated[
        bool, typer.Option("--slow", help="List the calls that ran much slower than predicted.")
    ] = False,
    recorded_on: Annotated[
        str | None, typer.Option(help="The trace's GPU, if it names none or an unlisted one.")
    ] = None,
    model: options.Trained = None,
    no_measurements: options.NoMeasurements = False,
    timeline: options.TimelineFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how long a trace's kernels and steps would take on other GPUs."""
    from latpred.predicting.predictor import load
    from latpred.workloads.replay.predict import replay as replay_trace

    first, *others = map(resolve_gpu, gpu)
    predictor = load(model, use_measurements=not no_measurements)
    replays = [replay_trace(trace, first, recorded_on=recorded_on, predictor=predictor)]
    replays += map(replays[0].on, others)
    save_timeline(timeline, replays)
    if as_json:
        for result in replays:
            print_json(result.to_dict())
        return
    _show_totals(replays)
    _show_wall_times(replays)
    if slow:
        _show_slow(replays[0])
    elif not others:
        _show_ops(replays[0])
    print_notes(replays)


def register(app: typer.Typer) -> None:
    app.command()(replay)
