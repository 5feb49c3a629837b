"""`latpred rank`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import output
from latpred.cli.options import parse_fields
from latpred.cli.output import JsonFlag, format_cell, format_ms, print_json, print_table, say, warn
from latpred.errors import LatpredError, QueryError

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 50
_RESOURCES = {"shared_kb": "shared KB", "registers": "registers", "blocks_per_sm": "per SM"}


def _read_configs(op_name: str, path: Path) -> pd.DataFrame:
    """Any table with one of the configuration's columns, or an autotuner's cache."""
    from latpred.measurements.readers.kernel_benchmarks import autotune_cache
    from latpred.measurements.tables import files, read_table
    from latpred.ops import triton_matmul
    from latpred.predicting.configs.given import field_of
    from latpred.predicting.configs.ranking import rankable

    op, learned = rankable(op_name)
    files.check_size(path)
    if autotune_cache.is_this_format(path):
        # Its times are those of its own shape.
        return autotune_cache.trials(path).drop(columns="gpu_time_ms")
    names = learned.op.config if learned else [f.name for f in triton_matmul.CONFIG_FIELDS]
    headers = [(name,) for name in (*names, *triton_matmul.SPELLINGS)]
    header = read_table(path, output.note, headers=headers).columns
    return read_table(path, headers=headers, own_columns=[n for n in header if field_of(op, n)])


def _show(ranked: pd.DataFrame, own: list[Any]) -> None:
    times = [name for name in ("gpu_time_ms", "low_ms", "high_ms", "measured_ms") if name in ranked]
    resources = [name for name in _RESOURCES if name in ranked]
    rows = [
        [
            *(format_cell(row[name]) for name in own),
            *(format_ms(row[name]) for name in times),
            *(f"{row[name]:,.0f}" for name in resources),
            row["why_not"] or row["source"] + ", out of range" * (not row.get("in_range", True)),
        ]
        for row in ranked.head(_SHOWN_ROWS).to_dict("records")
    ]
    labels = ["ms", "low", "high", "in the file"][: len(times)]
    print_table([*own, *labels, *(_RESOURCES[name] for name in resources), "source"], rows)
    if len(ranked) > _SHOWN_ROWS:
        say(f"{len(ranked) - _SHOWN_ROWS:,} more rows. Use --out FILE or --json to get them all.")


def rank(
    op: Annotated[str, typer.Argument(help="gemm, bmm, grouped_gemm, or a learned op.")],
    gpus: Annotated[list[str], typer.Option("--gpu", help="A name such as H100, or a spec file.")],
    fields: Annotated[list[str] | None, typer.Argument(help="The shape, as FIELD=VALUE.")] = None,
    configs: Annotated[
        Path | None,
        typer.Option(help="A table with one in each row. Default: 30 usual ones, or the op's own."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Default: bf16, or a learned op's.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write a .csv, .jsonl or .parquet.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Order a kernel's configurations, as in: latpred rank gemm M=4096 N=4096 K=4096 --gpu H100"""
    from latpred.measurements import tables
    from latpred.predicting.configs import ranking

    if len(gpus) > 1:
        raise QueryError("Each GPU has an order of its own. Give one --gpu at a time.")
    [gpu] = gpus
    shape = parse_fields(fields or [])
    if clash := shape.keys() & {"op", "configs", "gpu", "dtype"}:
        raise QueryError(f"{clash.pop()} is not a size. Give it as an option.")
    if out:
        tables.check_suffix(out)
    table = _read_configs(op, configs) if configs else None
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # they are notes too
            ranked = ranking.rank(op, table, gpu=gpu, dtype=dtype, **shape)
    except LatpredError as error:
        raise type(error)(f"{configs}: {error}" if configs else error) from error
    if out:
        tables.write_table(ranked, out)
        warn(f"Wrote {len(ranked):,} rows to {out}.")
    if as_json:
        print_json(ranked.to_dict("records"))
    elif not out:
        given = ranked.columns[: ranked.columns.get_loc("gpu_time_ms")]
        _show(ranked, [name for name in given if name != "measured_ms"])
    for note in filter(None, [output.variant_note(gpu), *ranked.attrs["notes"]]):
        (warn if out or as_json else say)(f"Note: {note}")


def register(app: typer.Typer) -> None:
    app.command()(rank)
