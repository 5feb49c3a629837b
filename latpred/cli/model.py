"""`latpred model`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import options
from latpred.cli.output import (
    JsonFlag,
    format_count,
    format_ms,
    print_json,
    print_notes,
    print_table,
    print_variants,
    save_timeline,
    say,
)
from latpred.workloads.serving.engine import (
    USUAL_ACCEPTANCE,
    USUAL_BATCH_TOKENS,
    USUAL_SKEW,
)

if TYPE_CHECKING:
    from latpred.workloads.result import ModelPrediction

_OWN_FLAGS = ("config", "gpu", "folder", "ops", "timeline", "out", "as_json")  # not predict_model's
_FITS = {True: "yes", False: "NO", None: "unknown"}
_MOST_COLUMNS = 4  # GPUs side by side in a narrow terminal


def register(app: typer.Typer) -> None:
    app.command()(model)


def predict_on(flags: dict[str, Any]) -> list[ModelPrediction]:
    """A prediction for each --gpu, from the flags of `model` or of `plot model`."""
    from latpred.schedule.pricing import as_predictor
    from latpred.workloads.serving.model import predict_model

    predictor = as_predictor(flags["folder"])
    run = {name: value for name, value in flags.items() if name not in _OWN_FLAGS}
    return [predict_model(flags["config"], gpu, predictor=predictor, **run) for gpu in flags["gpu"]]


def model(
    context: typer.Context,
    config: options.Config,
    gpu: options.Gpus,
    phase: options.Phase = None,
    bs: options.BatchSize = 1,
    seq: options.Seq = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    backend: options.Backend = None,
    ep: options.Ep = 1,
    dp: options.Dp = 1,
    pp: options.Pp = 1,
    prefill_tokens: options.PrefillTokens = 0,
    prefix: options.Prefix = 0,
    draft_tokens: options.DraftTokens = 0,
    acceptance: options.Acceptance = USUAL_ACCEPTANCE,
    skew: options.Skew = USUAL_SKEW,
    link_gbs: options.LinkGbs = None,
    max_batch_tokens: options.MaxBatchTokens = USUAL_BATCH_TOKENS,
    folder: options.Trained = None,
    ops: Annotated[
        bool, typer.Option("--ops", help="When comparing, list each GPU's ops.")
    ] = False,
    timeline: options.TimelineFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict one step of a whole model: how long it takes, whether it fits, what dominates.

    The time is the sum of kernel times, without scheduler or host overhead.

    Example: latpred model llama70b --gpu H100 --gpu H200 --tp 4 --bs 8 --seq 4096 --dtype fp8
    """
    results = predict_on(context.params)
    save_timeline(timeline, results)
    if as_json:
        records = [result.to_dict() for result in results]
        print_json(records if len(records) > 1 else records[0])
        return
    say(results[0].title)
    detailed = ops or len(results) == 1
    for result in results if detailed else ():
        say()
        _print_ops(result, result.gpu if len(results) > 1 else None)
    say()
    _print_totals(results)
    say()
    _print_notes(results, detailed)
    print_variants(gpu)


def _print_notes(results: list[ModelPrediction], detailed: bool) -> None:
    from latpred.predicting.notes import has_code
    from latpred.workloads.serving.model import OF_KERNELS

    # A result that does not fit says so in its first note, which stands apart from the list.
    misfits = dict.fromkeys(result.notes[0] for result in results if result.fits is False)
    if misfits:
        say("\n".join(misfits) + "\n")
    of_kernels = {note for each in results for note in each.notes if has_code(note, OF_KERNELS)}
    hidden = set() if detailed else of_kernels
    print_notes(results, but={*misfits, *hidden})
    if hidden:
        say("- --ops lists each GPU's kernels, and which of them are borrowed or out of range.")


def _print_ops(result: ModelPrediction, title: str | None) -> None:
    ops = result.ops
    rows = [
        (
            row["name"],
            row["op"] + "*" * (row["pricing"] != "modelled"),
            row["shape"] + f" {row['dtype']}" * (row["op"] in ("gemm", "moe")),
            row["count"],
            format_ms(row["gpu_time_ms"]),
            f"{row['share']:.1%}",
        )
        for row in ops.to_dict("records")
    ]
    print_table(["Kernel", "Op", "Shape", "Calls", "Total ms", "Share"], rows, title)
    if (ops["pricing"] != "modelled").any():
        say("* Priced with the nearest op that latpred models.")
    remarked = ops[(ops["pricing"] == "modelled") & (ops["remark"] != "")]
    for remark, names in remarked.groupby("remark", sort=False)["name"]:
        say(f"{', '.join(names.unique())}: {remark}")


def _print_totals(results: list[ModelPrediction]) -> None:
    """A column for each GPU where they fit a narrow terminal; otherwise a row for each."""
    headers = ["GPU", "Step ms", "90% interval", "Tokens/s", "Weights GB", "KV GB", "GPU GB"]
    headers += ["KV room GB", "KV room tokens", "Fits", "Support", "Most time in"]
    rows = []
    for result in results:
        shares = result.ops.groupby("name")["share"].sum()
        rows.append(
            [
                result.gpu,
                format_ms(result.gpu_time_ms),
                f"{format_ms(result.low_ms)}-{format_ms(result.high_ms)}",
                f"{result.tokens_per_s:,.{int((result.tokens_per_s or 0) < 100)}f}",
                f"{result.weights_gb:,.2f}",
                f"{result.kv_cache_gb:,.2f}",
                f"{result.gpu_memory_gb:g}" if result.gpu_memory_gb else "-",
                "-" if result.kv_cache_room_gb is None else f"{result.kv_cache_room_gb:,.2f}",
                format_count(result.kv_cache_tokens),
                _FITS[result.fits],
                result.support,
                f"{shares.idxmax()} {shares.max():.0%}",
            ]
        )
    if len({result.dtype for result in results}) > 1:
        headers.append("dtype")
        rows = [[*row, result.dtype] for row, result in zip(rows, results, strict=True)]
    if len(results) <= _MOST_COLUMNS:
        headers, *rows = map(list, zip(headers, *rows, strict=True))
    print_table(headers, rows)
