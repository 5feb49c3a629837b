"""`latpred calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from latpred.cli.output import JsonFlag, print_json, print_table, progress, say, warn

if TYPE_CHECKING:
    from latpred.fitting.calibration.fit_corrections import CalibrationResult

_DEFAULT_SHAPES = 64


def _cells(outcome: CalibrationResult) -> list[object]:
    errors = ["-" if e is None else f"{e:.1f}%" for e in (outcome.before_mape, outcome.after_mape)]
    failing = "too few shapes" if outcome.before_mape is None else "no gain"
    if outcome.correction is None:
        verdict = f"{failing}; the model answers as before"
    else:
        verdict = f"{failing}, but forced" if outcome.correction.forced else "calibrated"
    return [*outcome.key[1:], f"{outcome.rows:,}", *errors, verdict]


def _described(outcome: CalibrationResult) -> dict[str, object]:
    return {
        "op": outcome.key.op,
        "kernels": outcome.key.kernels,
        "rows": outcome.rows,
        "before_mape": outcome.before_mape,
        "after_mape": outcome.after_mape,
        "kept": outcome.correction is not None,
        "forced": outcome.correction is not None and outcome.correction.forced,
    }


def calibrate(
    gpu: Annotated[str, typer.Option(help="A name such as L4, or a spec file.")],
    measure: Annotated[
        bool, typer.Option("--measure", help="First time a fair sample of shapes here.")
    ] = False,
    shapes: Annotated[
        int | None,
        typer.Option(min=4, max=768, help="How many --measure times for each op. Default: 64."),
    ] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only this op. Default: all.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="What --measure times in. Default: the GPU's own.")
    ] = None,
    model: Annotated[Path | None, typer.Option(help="The trained folder to check against.")] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Forget the calibration; keep the measurements.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Keep a correction that is not shown to help.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Correct the predictions for one GPU from your measurements of it."""
    from latpred.core import catalog
    from latpred.errors import QueryError
    from latpred.fitting.calibration import command
    from latpred.ops import resolve_op
    from latpred.ops.query import check_dtype
    from latpred.predicting import predictor

    if catalog.is_cpu(gpu):
        raise QueryError("There is no model of a cpu to calibrate. Name a GPU.")
    if not measure and (shapes or dtype):
        raise QueryError("--shapes and --dtype choose what to time. Add --measure.")
    if reset and (measure or force):
        other = "--measure" if measure else "--force"
        raise QueryError(f"--reset and {other} contradict each other. Give one.")
    spec = catalog.resolve_gpu(gpu)
    ops = list(dict.fromkeys(resolve_op(name).name for name in op or []))
    if reset:
        command.reset(spec, ops)
        if as_json:
            print_json({"gpu": spec.id, "corrections": [], "notes": []})
        else:
            say(f"{spec.id} has no calibration{' of ' * bool(ops)}{', '.join(ops)} now.")
        return
    if (known := catalog.identify(spec.id)) not in (None, spec):
        raise QueryError(f"This spec differs from the {spec.id} that is known. Give it its own id.")

    base = predictor.selector_of(predictor.load(model, use_measurements=False))
    notes = []
    if measure:
        name, count = check_dtype(spec, dtype), shapes or _DEFAULT_SHAPES
        if known is None:
            catalog.save_gpu(spec)
        with progress() as report:
            notes = command.measure(base, spec, ops, name, count, report)
    outcomes, left_out = command.calibrate(base, spec, ops, force=force)
    notes += left_out
    if as_json:
        corrections = list(map(_described, outcomes))
        print_json({"gpu": spec.id, "corrections": corrections, "notes": notes})
        return
    for note in notes:
        warn(f"Note: {note}")
    title = f"{spec.id}: mean error on shapes that each fit left out"
    print_table(["op", "kernels", "rows", "before", "after", ""], map(_cells, outcomes), title)


def register(app: typer.Typer) -> None:
    app.command()(calibrate)
