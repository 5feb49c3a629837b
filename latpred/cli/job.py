"""`latpred job`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import options
from latpred.cli.output import (
    JsonFlag,
    format_figure,
    format_interval,
    print_json,
    print_table,
    print_variants,
    save_options,
    save_plot,
    save_timeline,
    say,
)

if TYPE_CHECKING:
    import pandas as pd

    from latpred.workloads.training.plan import TrainingPlan
    from latpred.workloads.training.prediction import TrainingPrediction

_MOST_ROWS = 12  # in the table; --out has them all
_OPEN = "Searched unless given"


def register(app: typer.Typer) -> None:
    app.command()(job)


def _searched(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=_OPEN, show_default=False)


def job(
    context: typer.Context,
    config: options.Config,
    gpu: Annotated[
        list[str],
        typer.Option(
            help="A GPU, perhaps with the price of one for an hour: H100=2.50. Repeat it."
        ),
    ],
    seq: Annotated[int, typer.Option(help="Tokens in each sequence.")],
    tokens: Annotated[float | None, typer.Option(help="To train on in all, such as 1e12.")] = None,
    batch_tokens: Annotated[
        float | None, typer.Option(help="In one optimizer step. Default: by --tokens.")
    ] = None,
    days: Annotated[float | None, typer.Option(help="The limit on the job's time.")] = None,
    max_gpus: Annotated[int | None, typer.Option(help="The most GPUs to try.")] = None,
    precision: Annotated[str, typer.Option(help="bf16, fp16 or fp8.")] = "bf16",
    attention: Annotated[str, typer.Option(help="flash or eager.")] = "flash",
    fused: Annotated[
        bool | None,
        typer.Option(help="Fused norms, activations and loss. Default: all but transformers."),
    ] = None,
    framework: Annotated[
        str | None,
        typer.Option(help="megatron, fsdp, nanotron or transformers. Default: a well-tuned stack."),
    ] = None,
    lora_rank: Annotated[int, typer.Option(help="0 trains every weight.")] = 0,
    lora_targets: Annotated[
        str, typer.Option(help="What LoRA adapts: attention, or all to add the dense MLPs.")
    ] = "attention",
    quant: Annotated[
        str | None, typer.Option(help="nf4 or int8, for the weights that LoRA freezes.")
    ] = None,
    optimizer: Annotated[
        str, typer.Option(help="adamw, adamw_fused, adamw_8bit, adafactor, muon, sgd, ...")
    ] = "adamw",
    gpus_per_node: Annotated[int, typer.Option(help="GPUs that their own link joins.")] = 8,
    network_gbit: Annotated[
        float | None,
        typer.Option(help="Gb/s between nodes, for each GPU. Default: the card's usual server's."),
    ] = None,
    gpus: Annotated[int | None, _searched("How many GPUs in all.")] = None,
    tp: Annotated[int | None, _searched("GPUs that split each layer.")] = None,
    pp: Annotated[int | None, _searched("Pipeline stages.")] = None,
    cp: Annotated[int | None, _searched("GPUs that split each sequence.")] = None,
    ep: Annotated[int | None, _searched("Replicas that share out the experts.")] = None,
    virtual_stages: Annotated[int | None, _searched("Chunks of layers on each stage.")] = None,
    zero: Annotated[int | None, _searched("The ZeRO stage, from 0 to 3 (FSDP).")] = None,
    sequence_parallel: Annotated[bool | None, _searched("Split tokens between GEMMs.")] = None,
    micro_batch: Annotated[int | None, _searched("Sequences in one pass.")] = None,
    grad_accum: Annotated[int | None, _searched("Micro-batches of a replica in a step.")] = None,
    checkpointing: Annotated[str | None, _searched("none, selective or full.")] = None,
    predictor: options.Trained = None,
    out: options.OptionsFile = None,
    plot: options.PlanPicture = None,
    timeline: options.TimelineFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the cheapest and the fastest GPUs and layout for a training job, and its time and cost.

    Example: latpred job llama8b --gpu RTX4090=0.4 --lora-rank 16 --quant nf4 --seq 2048
    --tokens 50e6

    Example: latpred job llama70b --gpu H100=2.5 --gpu B200=5 --gpus 256 --seq 8192
    --batch-tokens 4194304 --tokens 1e12
    """
    from latpred.workloads.training.plan import plan_training

    own = ("config", "gpu", "out", "plot", "timeline", "as_json")
    settings = {name: value for name, value in context.params.items() if name not in own}
    prices = options.parse_prices(gpu)
    plan = plan_training(config, prices, **settings)
    if as_json:
        print_json(plan.to_dict())
    else:
        _print_plan(plan)
        print_variants(prices)
    save_options(out, plan.options)
    if plot:
        from latpred.plotting import plot_training

        save_plot(plot, plot_training(plan))
    save_timeline(timeline, [plan.best_job or plan.fastest_job])


def _print_plan(plan: TrainingPlan) -> None:
    say(plan.title)
    say()
    best, fastest = plan.best, plan.fastest
    if plan.best_row == plan.fastest_row:
        say(f"Cheapest and fastest: {_headline(fastest, plan.is_priced)}")
    else:
        say(
            f"Cheapest: {_headline(best, plan.is_priced)}"
            if best
            else "No option ends within the days given."
        )
        say(f"Fastest: {_headline(fastest, plan.is_priced)}")
    for sentence in plan.too_close:
        say(sentence)
    say()
    _print_options(plan)
    say()
    _print_parts(plan.best_job or plan.fastest_job, "cheapest" if best else "fastest")
    say()
    for note in plan.notes:
        say(f"- {note}")
    say("- Brackets hold 90% intervals. Times leave out loading, evaluation, saving and restarts.")


def _headline(option: dict[str, Any], is_priced: bool) -> str:
    from latpred.workloads.training.layout import describe

    if math.isnan(option["hours"]):
        speed, cost = (format_figure(option[x]) for x in ("tokens_per_s", "cost_per_mtok"))
        price = f", at {cost} for a million" if is_priced else ""
        return f"{describe(option)}. It trains on {speed} tokens a second{price}."
    cost = "" if math.isnan(option["cost"]) else f", and costs {_cost(option)}"
    return f"{describe(option)}. It takes {_duration(option)}{cost}."


def _duration(option: dict[str, Any]) -> str:
    from latpred.workloads.training.prediction import time_unit

    unit, each = time_unit(option["hours"])
    ends = (option[name] / each for name in ("hours", "hours_low", "hours_high"))
    return f"{format_interval(*ends)} {unit}"


def _cost(option: dict[str, Any]) -> str:
    return format_interval(*(float(f"{option[x]:.3g}") for x in ("cost", "cost_low", "cost_high")))


def _shown(plan: TrainingPlan) -> pd.DataFrame:
    """The best of each GPU and count, which holds the frontier, and then the next best."""
    rows = plan.options
    leaders = rows.drop_duplicates(["gpu", "gpus"]).index
    first = [plan.best_row or 0, plan.fastest_row, *rows.drop_duplicates("gpu").index]
    runners_up = rows.groupby("gpu").head(3).index
    return rows.loc[sorted(list(dict.fromkeys([*first, *leaders, *runners_up]))[:_MOST_ROWS])]


def _print_options(plan: TrainingPlan) -> None:
    from latpred.workloads.training.layout import TrainingLayout

    cells = []
    for row in _shown(plan).to_dict("records"):
        step_s = (row[name] / 1e3 for name in ("step_ms", "low_ms", "high_ms"))
        cell = {
            "GPUs": f"{row['gpus']} x {row['gpu']}",
            "Layout": TrainingLayout.of(row),
            "Micro-batches": f"{row['grad_accum']} of {row['micro_batch']}",
            "Checkpoint": row["checkpointing"],
            "Step s": None if plan.tokens else format_interval(*step_s),
            "Tokens/s": None if plan.tokens else format_figure(row["tokens_per_s"]),
            "Time": plan.tokens and _duration(row),
            "Cost": None if math.isnan(row["cost"]) else _cost(row),
            "MFU": f"{row['mfu']:.0%}",
            "Peak GB": f"{row['peak_memory_gb']:,.1f}",
            "In time": plan.days_limit and ("yes" if row["meets_days"] else "no"),
        }
        cells.append({name: text for name, text in cell.items() if text is not None})
    title = f"{len(cells)} of {len(plan.options):,} options, the cheapest first"
    print_table(list(cells[0]), [list(cell.values()) for cell in cells], title)


def _print_parts(result: TrainingPrediction, which: str) -> None:
    shares = (f"{kind} {time_ms / result.step_ms:.0%}" for kind, time_ms in result.time.items())
    say(f"A step of the {which}: {', '.join(shares)}.")
    sizes = ", ".join(f"{kind} {size_gb:,.1f}" for kind, size_gb in result.memory.items())
    room = f", of {result.usable_memory_gb:,.1f}" if result.usable_memory_gb else ""
    say(f"Its fullest GPU holds {result.peak_memory_gb:,.1f} GB{room}: {sizes}.")
