"""`latpred export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from latpred.cli import options
from latpred.cli.output import JsonFlag, print_json, print_table, print_variants, say
from latpred.errors import QueryError

if TYPE_CHECKING:
    from latpred.exporting import Export


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    simulator: Annotated[str, typer.Argument(help="vidur, llmservingsim or aiconfigurator.")],
    config: options.Config,
    gpu: Annotated[list[str], typer.Option(help="One GPU's name or spec file.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new or empty folder.")],
    tp: Annotated[
        list[int] | None, typer.Option(help="A tensor-parallel size. Repeat it. Default: 1.")
    ] = None,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    backend: options.Backend = None,
    link_gbs: options.LinkGbs = None,
    max_batch_tokens: Annotated[int, typer.Option(help="The most new tokens in a step.")] = 16_384,
    max_context: Annotated[int, typer.Option(help="The longest context.")] = 32_768,
    max_bs: Annotated[int, typer.Option(help="The most sequences in a step.")] = 512,
    hardware_name: Annotated[
        str | None, typer.Option(help="The GPU's name in the simulator. Default: GPU_predicted.")
    ] = None,
    model_name: Annotated[
        str | None, typer.Option(help="The model's owner/name in LLMServingSim.")
    ] = None,
    predictor: options.Trained = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a serving simulator's profile of a model, for a GPU that it has never run on.

    Example: latpred export vidur llama8b --gpu B200 --tp 1 --tp 2 --out b200-profile
    """
    from latpred import exporting
    from latpred.exporting.grids import TableLimits

    if len(gpu) > 1:
        raise QueryError("An export is of one GPU. Run it again, with another --out, for each.")
    result = exporting.export(
        simulator.lower(),
        config,
        gpu[0],
        out,
        tp=tp or [1],
        dtype=dtype,
        kv_dtype=kv_dtype,
        backend=backend,
        link_gbs=link_gbs,
        limits=TableLimits(
            max_batch_tokens=max_batch_tokens, max_context=max_context, max_bs=max_bs
        ),
        hardware_name=hardware_name,
        model_name=model_name,
        predictor=predictor,
    )
    if as_json:
        print_json(result.to_dict())
        return
    _print_export(result, out)
    print_variants(gpu)
    say()
    say(result.usage)


def _print_export(result: Export, out: Path) -> None:
    from latpred.schedule.own_data import percent

    rows = [count for count in result.files.values() if count]
    say(
        f"Wrote {sum(rows):,} predicted rows in {len(rows)} tables to {out}: {result.model} on "
        f"{result.gpu['id']}, {result.dtype}, tp={','.join(map(str, result.tp))}"
    )
    say()
    cells = [
        (
            each["op"],
            f"{each['predictions']:,}",
            f"{each['low_ratio'] - 1:+.0%} to {each['high_ratio'] - 1:+.0%}",
            f"{each['unseen_share']:.0%}",
            f"{each['out_of_range_share']:.0%}",
            percent(each["measured_share"] + each["calibrated_share"]),
        )
        for each in result.kernels
    ]
    headers = ["Op", "Predictions", "Mean 90% interval", "Unseen", "Out of range", "Your data"]
    print_table(headers, cells)
    say()
    for note in result.notes:
        say(f"- {note}")
