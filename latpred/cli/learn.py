"""`latpred learn` and `latpred ops`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from latpred.cli.options import parse_fields
from latpred.cli.output import JsonFlag, format_field, print_json, print_table, say, warn
from latpred.errors import LatpredError, QueryError


def _column_lists(words: list[str]) -> tuple[list[Path], dict[str, list[str]]]:
    """The files, and the names after each option that takes several, which Typer's cannot."""
    files: list[Path] = []
    lists: dict[str, list[str]] = {"--size": [], "--config": [], "--key": []}
    current = None
    for word in words:
        option, _, attached = word.partition("=")
        if option in lists:
            current, word = lists[option], attached
        elif word.startswith("-"):
            raise QueryError(f"There is no option {option}. `latpred learn --help` lists them.")
        if current is None or Path(word).is_file():
            files.append(Path(word))
        else:
            current += filter(None, map(str.strip, word.split(",")))
    return files, lists


def learn(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE... [--size COLUMN...] [--config COLUMN...] [--key NAME...]",
            help="Tables, perf_reports, Triton's *.autotune.json caches or their folder. "
            "--size names the columns that are sizes, --config those that choose among "
            "implementations, and --key what a cache's key holds, if not the sizes in order.",
        ),
    ],
    name: Annotated[str, typer.Option(help="What predict and rank will call the op.")],
    like: Annotated[str | None, typer.Option(help="An op whose fields and formula it has.")] = None,
    flops: Annotated[str | None, typer.Option(help="Its FLOPs, such as '2 * M * N * K'.")] = None,
    moved: Annotated[
        str | None, typer.Option("--bytes", help="Its bytes, such as '2 * n * element_bytes'.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="That of the rows which name none.")] = None,
    dtype: Annotated[str | None, typer.Option(help="That of all the rows.")] = None,
    unit: Annotated[
        str | None, typer.Option(help="Of a perf_report's values: ms, us, TFLOPS or GB/s.")
    ] = None,
    fixed: Annotated[
        list[str] | None, typer.Option(help="FIELD=VALUE, for one that has no column. Repeatable.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Discard an op of this name that has other rows.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Learn a kernel of your own from its timings.

    Example: latpred learn sweep.csv --name my_mm --like gemm --config BLOCK_M BLOCK_N BLOCK_K
    """
    from latpred.fitting.learning import command

    files, lists = _column_lists(words)
    if not files:
        raise QueryError("Name a file of timings, before --size and --config.")
    error = command.learn(
        files,
        name=name,
        like=like,
        sizes=lists["--size"],
        config=lists["--config"],
        key=lists["--key"],
        flops=flops,
        bytes=moved,
        gpu=gpu,
        dtype=dtype,
        unit=unit,
        fixed=parse_fields(fixed or []),
        replace=replace,
    )
    if as_json:
        print_json(error.to_dict())
    else:
        say(error)


def ops(
    remove: Annotated[
        list[str] | None, typer.Option(help="Delete this learned op and its misses. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the ops that you have learned, or remove one."""
    from latpred.predicting.learned import storage

    if remove:
        removed = storage.remove(remove)
        print_json({"removed": removed}) if as_json else say(f"Removed {', '.join(removed)}.")
        return
    listed: list[dict[str, Any]] = []
    for name in storage.names():
        try:
            learned = storage.require(name)
            about = {"like": learned.op.like, "measured": len(learned.measured())}
        except LatpredError as error:  # which must not hide the others
            warn(f"Warning: {error}")
            continue
        listed.append(
            learned.report | about | {"fields": list(map(format_field, learned.op.fields))}
        )
    if as_json:
        print_json(listed)
    elif not listed:
        say("No op has been learned. `latpred learn` makes one from a table of timings.")
    else:
        rows = [
            [
                *(op["name"], op["like"] or "-", " ".join(op["fields"]), ", ".join(op["by_gpu"])),
                *(f"{op['rows']:,}", f"{op['measured']:,}", f"{op['mape']:.1f}%"),
            ]
            for op in listed
        ]
        print_table(
            ["op", "like", "fields", "GPUs", "rows", "misses timed", "held-out error"], rows
        )


def register(app: typer.Typer) -> None:
    app.command(context_settings={"ignore_unknown_options": True})(learn)
    app.command()(ops)
