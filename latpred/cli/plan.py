"""`latpred plan`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from latpred.cli import options
from latpred.cli.output import (
    JsonFlag,
    format_count,
    format_figure,
    format_interval,
    print_json,
    print_table,
    print_variants,
    save_options,
    save_plot,
    say,
)
from latpred.errors import QueryError
from latpred.workloads.serving.engine import (
    USUAL_ACCEPTANCE,
    USUAL_BATCH_TOKENS,
    USUAL_BURST,
    USUAL_SKEW,
)

if TYPE_CHECKING:
    import pandas as pd

    from latpred.workloads.serving.plan import DeploymentPlan

_MOST_FRONTIER_ROWS = 16  # in the table; --out has them all
_HEADERS = (
    "GPU",
    "Layout",
    "Batch",
    "TTFT ms",
    "TPOT ms",
    "Tokens/s",
    "Cost/Mtok",
    "KV room",
    "Unseen",
    "Meets",
)


def register(app: typer.Typer) -> None:
    app.command()(plan)


def plan(
    context: typer.Context,
    config: options.Config,
    gpu: Annotated[
        list[str],
        typer.Option(help="A GPU and the price of one for an hour: H100=2.50. Repeat it."),
    ],
    input_tokens: Annotated[int, typer.Option(help="The length of each prompt.")],
    output_tokens: Annotated[int, typer.Option(help="The length of each answer.")],
    ttft_ms: Annotated[
        float | None, typer.Option(help="The limit on the mean time to first token.")
    ] = None,
    tpot_ms: Annotated[
        float | None, typer.Option(help="The limit on the mean time per output token.")
    ] = None,
    safe: Annotated[
        bool, typer.Option("--safe", help="Hold the intervals' upper ends to the limits.")
    ] = False,
    max_gpus: Annotated[int, typer.Option(help="The most GPUs in one replica.")] = 8,
    max_bs: Annotated[int, typer.Option(help="The most requests in one replica at once.")] = 1024,
    max_batch_tokens: options.MaxBatchTokens = USUAL_BATCH_TOKENS,
    burst: Annotated[
        float, typer.Option(help="The share of requests that arrive a whole batch at a time.")
    ] = USUAL_BURST,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    backend: options.Backend = None,
    draft_tokens: options.DraftTokens = 0,
    acceptance: options.Acceptance = USUAL_ACCEPTANCE,
    skew: options.Skew = USUAL_SKEW,
    link_gbs: options.LinkGbs = None,
    predictor: options.Trained = None,
    out: options.OptionsFile = None,
    plot: options.PlanPicture = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the cheapest GPU, parallelism and batch that serve a model within limits on latency.

    Example: latpred plan llama70b --gpu H100=2.5 --gpu B200=5 --input-tokens 2048
    --output-tokens 512 --ttft-ms 1000 --tpot-ms 30
    """
    from latpred.workloads.serving.plan import plan_deployment

    own = ("context", "config", "gpu", "out", "plot", "as_json")
    settings = {name: value for name, value in context.params.items() if name not in own}
    prices = options.parse_prices(gpu)
    if None in prices.values():
        name = next(name for name, price in prices.items() if price is None)
        raise QueryError(f"--gpu {name} needs the price of one for an hour: --gpu {name}=2.50.")
    result = plan_deployment(config, prices, **settings)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_plan(result)
        print_variants(prices)
    save_options(out, result.options)
    if plot:
        from latpred.plotting import plot_plan

        save_plot(plot, plot_plan(result))


def _print_plan(result: DeploymentPlan) -> None:
    from latpred.workloads.serving.plan import describe

    say(result.title)
    say()
    if best := result.best:
        say(
            f"Cheapest: {describe(best)}, at {format_figure(best['cost_per_mtok'])} for a million "
            "output tokens."
        )
        say()
        within = result.options[result.options["meets_limits"]]
        _print_options(within.drop_duplicates("gpu"), "Each GPU's cheapest within the limits")
    else:
        say("No deployment meets the limits.")
    if len(frontier := result.frontier):
        stride = -(-len(frontier) // _MOST_FRONTIER_ROWS)
        kept = {*frontier.index[::stride], frontier.index[-1]}
        kept |= set(frontier.index[frontier["meets_limits"]][:1])
        shown = f" ({len(kept)} of {len(frontier)} points)" if stride > 1 else ""
        say()
        _print_options(frontier.loc[sorted(kept)], f"The frontier of cost against TPOT{shown}")
    say()
    for note in result.notes:
        say(f"- {note}")
    say(
        "- Times are means for an engine that is kept full. KV room is in tokens. Unseen is the "
        "share of a decode step that has no measurements on that GPU."
    )


def _print_options(rows: pd.DataFrame, title: str) -> None:
    from latpred.workloads.serving.plan import layout_of

    cells = [
        (
            f"{row['gpus']} x {row['gpu']}",
            layout_of(row),
            row["bs"],
            format_interval(row["ttft_ms"], row["ttft_low_ms"], row["ttft_high_ms"]),
            format_interval(row["tpot_ms"], row["tpot_low_ms"], row["tpot_high_ms"]),
            format_figure(row["tokens_per_s"]),
            format_interval(
                row["cost_per_mtok"], row["cost_per_mtok_low"], row["cost_per_mtok_high"]
            ),
            format_count(row["kv_cache_tokens"]),
            f"{row['unseen_share']:.0%}",
            "yes" if row["meets_limits"] else "no",
        )
        for row in rows.to_dict("records")
    ]
    print_table(_HEADERS, cells, title)
