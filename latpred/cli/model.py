"""`latpred model`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli.output import JsonFlag, format_ms, print_json, print_table, say
from latpred.core.catalog import other_variants

if TYPE_CHECKING:
    from latpred.workloads import ModelPrediction

# `latpred plot` and `latpred plan` take these too.
Config = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face config.json, or a built-in name such as llama8b, llama70b or qwen72b."
    ),
]
Gpus = Annotated[
    list[str], typer.Option("--gpu", help="A GPU's name or spec file. Repeat it to compare.")
]
Phase = Annotated[
    str | None, typer.Option(help="prefill or decode. Default: decode, or prefill for an encoder.")
]
BatchSize = Annotated[int, typer.Option(help="Sequences in the batch.")]
Seq = Annotated[
    int | None,
    typer.Option(help="The prompt's length (prefill) or the context's (decode). Default: 1024."),
]
Tp = Annotated[int, typer.Option(help="Tensor-parallel GPUs.")]
Ep = Annotated[int, typer.Option(help="How many of those GPUs share out the experts.")]
Dp = Annotated[
    int, typer.Option(help="How many groups of those GPUs share out the sequences, for attention.")
]
Pp = Annotated[int, typer.Option(help="Pipeline stages, each of --tp GPUs.")]
PrefillTokens = Annotated[
    int, typer.Option(help="Tokens of one more prompt, mixed into a decode step.")
]
Prefix = Annotated[int, typer.Option(help="Tokens of each prompt that are cached already.")]
DraftTokens = Annotated[
    int, typer.Option(help="Speculative tokens that a decode step checks for each sequence.")
]
Acceptance = Annotated[float, typer.Option(help="The chance that a draft token is accepted.")]
Skew = Annotated[float, typer.Option(help="The power law of expert routing; 0 is balanced.")]
Dtype = Annotated[
    str | None,
    typer.Option(
        help="bf16, fp16 or fp32; or, for the linears alone, fp8, fp8_block, nvfp4, mxfp4, int4 "
        "or int8. Default: the checkpoint's."
    ),
]
KvDtype = Annotated[
    str | None,
    typer.Option(help="The KV cache's. Default: the checkpoint's, or fp8 with --dtype fp8."),
]
Backend = Annotated[
    str | None, typer.Option(help="vllm, sglang, trtllm, ... Default: a typical tuned one.")
]
LinkGbs = Annotated[
    float | None,
    typer.Option(help="GB/s between GPUs, in one direction. Default: the GPU's own link."),
]
MaxBatchTokens = Annotated[
    int, typer.Option(help="The most prompt tokens in a step. The engine keeps memory for them.")
]
Trained = Annotated[
    Path | None, typer.Option("--model", help="A trained folder, in place of the bundled model.")
]

_RUN_FLAGS = ("phase", "bs", "seq", "tp", "dtype", "kv_dtype", "backend", "ep", "skew", "link_gbs")
_DEPLOYMENT_FLAGS = (
    "dp",
    "pp",
    "prefill_tokens",
    "prefix",
    "draft_tokens",
    "acceptance",
    "max_batch_tokens",
)
_FITS = {True: "yes", False: "NO", None: "unknown"}
_MOST_COLUMNS = 4  # GPUs side by side in a narrow terminal


def register(app: typer.Typer) -> None:
    app.command()(model)


def predict_on(flags: dict[str, Any]) -> list[ModelPrediction]:
    """A prediction for each --gpu, from the flags of `model` or of `plot model`."""
    from latpred.schedule.priced_ops import as_predictor
    from latpred.workloads.serving.model import predict_model

    predictor = as_predictor(flags["folder"])
    run = {name: flags[name] for name in _RUN_FLAGS + _DEPLOYMENT_FLAGS if name in flags}
    return [predict_model(flags["config"], gpu, predictor=predictor, **run) for gpu in flags["gpu"]]


def model(
    context: typer.Context,
    config: Config,
    gpu: Gpus,
    phase: Phase = None,
    bs: BatchSize = 1,
    seq: Seq = None,
    tp: Tp = 1,
    dtype: Dtype = None,
    kv_dtype: KvDtype = None,
    backend: Backend = None,
    ep: Ep = 1,
    dp: Dp = 1,
    pp: Pp = 1,
    prefill_tokens: PrefillTokens = 0,
    prefix: Prefix = 0,
    draft_tokens: DraftTokens = 0,
    acceptance: Acceptance = 0.7,
    skew: Skew = 1.2,
    link_gbs: LinkGbs = None,
    max_batch_tokens: MaxBatchTokens = 8192,
    folder: Trained = None,
    ops: Annotated[
        bool, typer.Option("--ops", help="When comparing, list each GPU's ops.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Predict one step of a whole model: how long it takes, whether it fits, what dominates.

    The time is the sum of kernel times, without scheduler or host overhead.

    Example: latpred model llama70b --gpu H100 --gpu H200 --tp 4 --bs 8 --seq 4096 --dtype fp8
    """
    results = predict_on(context.params)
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
    for name, result in zip(gpu, results, strict=True):
        if other_variants(name):
            say(f"- {name} is taken as {result.gpu}; `latpred gpus` lists its other variants.")


def format_count(count: float | None) -> str:
    """A table holds an unknown one as NaN."""
    return "-" if count is None or math.isnan(count) else f"{count:,.0f}"


def _print_notes(results: list[ModelPrediction], detailed: bool) -> None:
    from latpred.workloads.breakdown import op_notes

    hidden = set() if detailed else {note for each in results for note in op_notes(each.ops)}
    # A result that does not fit says so in its first note, which stands apart from the list.
    misfits = dict.fromkeys(result.notes[0] for result in results if result.fits is False)
    if misfits:
        say("\n".join(misfits) + "\n")
    every = (note for result in results for note in result.notes if note not in misfits)
    for note in dict.fromkeys(every):
        where = [result.gpu for result in results if note in result.notes]
        plain = len(where) == len(results) or where[0] in note
        if note not in hidden:
            say(f"- {note}" if plain else f"- {', '.join(where)}: {note}")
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
