"""`latpred predict`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import output
from latpred.cli.options import NoMeasurements, Trained, parse_fields
from latpred.cli.output import JsonFlag, format_cell, format_ms, print_json, print_table, say, warn
from latpred.errors import LatpredError, QueryError
from latpred.ops import OPS

if TYPE_CHECKING:
    import pandas as pd

    from latpred.predicting.miss_policy import OnMiss
    from latpred.predicting.prediction import Prediction
    from latpred.predicting.predictor import Predictor

_FIELDS_HELP = "Fields, with the optional ones in brackets:\n\n" + "\n\n".join(
    f"{op.name}: " + " ".join(map(output.format_field, op.fields)) for op in OPS.values()
)
_SHOWN_ROWS = 200


def _show(p: Prediction, asked_gpu: str) -> None:
    say(f"{format_ms(p.gpu_time_ms)} ms  {p.op} in {p.dtype} on {p.gpu}")
    spread = "90% interval" if p.source == "model" else "samples"
    work = {"FLOPs": p.flops, "bytes": p.bytes, "FLOPs/byte": p.intensity}
    facts = {
        spread: f"{format_ms(p.low_ms)} to {format_ms(p.high_ms)} ms",
        "source": f"{p.source}; support {p.support}; {'in' if p.in_range else 'OUT OF'} range",
        "work": ", ".join(f"{x:.4g} {unit}" for unit, x in work.items() if not math.isnan(x)),
        "bound": p.bound,
        "tile": p.tile and "{} x {}".format(*p.tile),
    }
    for name, fact in facts.items():
        if fact:
            say(f"  {name:<13} {fact}")
    for note in filter(None, [output.variant_note(asked_gpu), *p.notes]):
        say(f"Note: {note}")


def _fill(table: pd.DataFrame, name: str, value: str) -> None:
    """An option fills the empty cells of its column, and says so if the file overrules it."""
    if name not in table:
        table[name] = value
        return
    if stated := int(table[name].notna().sum()):
        effect = "nothing" if stated == len(table) else f"only {len(table) - stated:,} of the rows"
        warn(f"Warning: --{name} {value} changed {effect}: it fills only the empty {name} cells.")
    table[name] = table[name].astype(object).fillna(value)


def _predict_file(
    predictor: Predictor,
    file: Path,
    out: Path | None,
    defaults: dict[str, Any],
    policy: tuple[OnMiss, float | None],
    as_json: bool,
) -> None:
    from latpred.measurements import columns, tables
    from latpred.predicting import query_table
    from latpred.predicting.learned import tables as learned_tables
    from latpred.predicting.miss_policy import MissPolicy
    from latpred.predicting.predictor import selector_of

    checked = MissPolicy(*policy)
    if out:
        tables.check_suffix(out)
    table = learned_tables.read_queries(file, output.note)
    unread = learned_tables.without_learned_fields(table)
    for text in [*columns.unused_notes(unread), *columns.stray_field_notes(unread)]:
        output.note(text)
    for name, value in defaults.items():
        _fill(table, name, value)
    try:
        answers = query_table.predict_table(
            selector_of(predictor), table, checked, with_notes=True, row_word="line"
        )
    except LatpredError as error:
        raise type(error)(f"{file}: {error}") from error
    if out:
        tables.write_table(answers.assign(notes=answers["notes"].map(" ".join)), out)
        warn(f"Wrote {len(answers):,} rows to {out}.")
    if as_json:
        print_json(answers.to_dict("records"))
    elif not out:
        _show_table(answers)
    for variant in filter(None, map(output.variant_note, answers["gpu"].unique())):
        (warn if out or as_json else say)(f"Note: {variant}")


def _show_table(answers: Any) -> None:
    import pandas as pd

    from latpred.predicting.learned.storage import definition

    def shape(row: dict[str, Any]) -> str:
        fields = definition(row["op"]).field_names
        return " ".join(
            f"{k}={format_cell(v)}" for k, v in row.items() if k in fields and pd.notna(v)
        )

    rows = [
        [
            row["op"],
            shape(row),
            format_cell(row["gpu"]),
            *(format_ms(row[name]) for name in ("gpu_time_ms", "low_ms", "high_ms")),
            row["source"],
            row["support"],
            "yes" if row["in_range"] else "NO",
        ]
        for row in answers.head(_SHOWN_ROWS).to_dict("records")
    ]
    print_table(["op", "shape", "GPU", "ms", "low", "high", "source", "support", "in range"], rows)
    if len(answers) > _SHOWN_ROWS:
        say(f"{len(answers) - _SHOWN_ROWS:,} more rows. Use --out FILE or --json to get them all.")
    for note in dict.fromkeys(note for notes in answers["notes"][:_SHOWN_ROWS] for note in notes):
        say(f"Note: {note}")


def predict(
    op: Annotated[
        str | None, typer.Argument(help=f"A learned op, or one of: {', '.join(OPS)}.")
    ] = None,
    fields: Annotated[list[str] | None, typer.Argument(help="The shape, as FIELD=VALUE.")] = None,
    gpu: Annotated[
        str | None, typer.Option(help="A name such as H100, a TOML or JSON spec file, or cpu.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Default: bf16, or fp16 without it.")] = None,
    backend: Annotated[str | None, typer.Option(help="vllm, sglang, trtllm, torch, ...")] = None,
    cache: Annotated[str | None, typer.Option(help="cold (the default) or warm.")] = None,
    file: Annotated[
        Path | None, typer.Option(help="A table of queries. The options above fill empty cells.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="With --file: write a .csv, .jsonl or .parquet.")
    ] = None,
    model: Trained = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="On a miss, time it here, or queue it for its GPU.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="Also a miss: an interval past this fraction of the time.")
    ] = None,
    no_measurements: NoMeasurements = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say how the time and its interval came about.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Predict a kernel's time, as in: latpred predict gemm M=1 N=28672 K=8192 --gpu A100"""
    from latpred.predicting.predictor import load

    options = {"gpu": gpu, "dtype": dtype, "backend": backend, "cache": cache}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    on_miss: OnMiss = "measure" if measure else "predict"
    if measure and no_measurements:
        raise QueryError("--measure stores measurements that --no-measurements ignores. Drop one.")
    if tolerance is not None and not measure:
        output.note("--tolerance says what --measure times, and does nothing without it.")
    predictor = load(model, use_measurements=not no_measurements)
    if explain and file:
        raise QueryError("--explain is for one query. Give its op and sizes in place of --file.")
    if file and not op:
        _predict_file(predictor, file, out, given, (on_miss, tolerance), as_json)
        return
    if file or out or not op:
        raise QueryError("Give either an op and its sizes, or --file (and, if you like, --out).")
    shape = parse_fields(fields or [])
    if clash := shape.keys() & {*given, "op", "on_miss", "tolerance", "self"}:
        raise QueryError(f"{clash.pop()} is not a size. Give it once, as an option.")
    if gpu is None and "gpu" not in shape:
        raise QueryError("Name a GPU, as in --gpu H100. `latpred gpus` lists them.")
    prediction = predictor.predict(op, on_miss=on_miss, tolerance=tolerance, **given, **shape)
    if as_json:
        why = {"explanation": prediction.explain().parts} if explain else {}
        print_json(prediction.to_dict() | why)
    elif explain:
        say(prediction.explain())
        if variant := output.variant_note(gpu or shape["gpu"]):
            say(f"Note: {variant}")
    else:
        _show(prediction, gpu or shape["gpu"])


def register(app: typer.Typer) -> None:
    app.command(epilog=_FIELDS_HELP)(predict)
