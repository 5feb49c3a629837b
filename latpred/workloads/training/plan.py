"""The cheapest and the fastest ways to run a training job."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops.base import Field
from latpred.ops.query import check_value
from latpred.schedule.network import NODE_GPUS
from latpred.schedule.pricing import PredictorLike, as_predictor
from latpred.workloads import planning
from latpred.workloads.garbage import without_full_collections
from latpred.workloads.training.layout import MOST_GPUS, TrainingLayout, check_fields
from latpred.workloads.training.predict import (
    Budget,
    as_prediction,
    check_tokens,
    cluster_of,
    figures_of,
)
from latpred.workloads.training.prediction import HOURS_PER_DAY, TrainingPrediction
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.scale import search_counts, step_sequences
from latpred.workloads.training.search import LayoutSearch, Tried
from latpred.workloads.training.ties import nearly_as_cheap, too_close

_SECONDS_PER_DAY = HOURS_PER_DAY * planning.SECONDS_PER_HOUR
_USUAL_DAYS = 30  # that the count of GPUs grows to meet, where nothing limits either


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainingPlan:
    """Every layout that was tried and fits, the cheapest first. Unpriced, an hour costs 1."""

    title: str  # what was asked
    tokens: float | None
    days_limit: float | None
    is_priced: bool
    options: pd.DataFrame = dataclasses.field(repr=False)
    best_row: int | None  # in `options`
    fastest_row: int
    # The whole predictions for `best` and for `fastest`.
    best_job: TrainingPrediction | None = dataclasses.field(repr=False)
    fastest_job: TrainingPrediction = dataclasses.field(repr=False)
    too_close: list[str]  # sentences on the options that cannot be told apart from those two
    notes: list[str]

    @property
    def best(self) -> dict[str, Any] | None:
        """The cheapest option that ends within `days`, if any does."""
        return None if self.best_row is None else _record(self.options, self.best_row)

    @property
    def fastest(self) -> dict[str, Any]:
        return _record(self.options, self.fastest_row)

    @property
    def frontier(self) -> pd.DataFrame:
        """The options that none beats on both cost and speed."""
        return self.options[self.options["on_frontier"]]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each option."""
        values = {name: x for name, x in vars(self).items() if not name.endswith("_job")}
        options = self.options.to_dict("records")
        return values | {"best": self.best, "fastest": self.fastest, "options": options}


def _record(options: pd.DataFrame, row: int) -> dict[str, Any]:
    record: dict[str, Any] = options.loc[[row]].to_dict("records")[0]
    return record


@without_full_collections()
def plan_training(
    config: object,
    prices: Mapping[Any, float | None],
    *,
    seq: int,
    batch_tokens: float | None = None,
    tokens: float | None = None,
    gpus: int | None = None,
    max_gpus: int | None = None,
    days: float | None = None,
    micro_batch: int | None = None,
    grad_accum: int | None = None,
    zero: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    cp: int | None = None,
    ep: int | None = None,
    virtual_stages: int | None = None,
    sequence_parallel: bool | None = None,
    checkpointing: str | None = None,
    precision: str = "bf16",
    attention: str = "flash",
    fused: bool | None = None,
    framework: str | None = None,
    lora_rank: int = 0,
    lora_targets: str = "attention",
    quant: str | None = None,
    optimizer: str = "adamw",
    gpus_per_node: int = NODE_GPUS,
    network_gbit: float | None = None,
    predictor: PredictorLike = None,
) -> TrainingPlan:
    """Search the cards, their count, the layout, the micro-batch and the checkpointing.

    Args:
        prices: For each GPU to try (a name, a spec file or a `GpuSpec`), the price of one for an
            hour. With None for every price, the cheapest is the one of the fewest GPU-hours.
        batch_tokens: In one optimizer step. By default it grows with `tokens`, from 32 sequences to
            4 million tokens for a trillion; but if `grad_accum` is given, it is what that makes.
        gpus: The count. By default it tries powers of two, up to `max_gpus`.
        max_gpus: By default 8 times the fewest that fit, or more until the job ends within `days`,
            or else within 30.
        days: The limit on the job's time. It needs `tokens`.

    The other arguments are `predict_training`'s. Those from `micro_batch` to `checkpointing` are
    searched unless they are given.
    """
    arguments = locals()
    given = check_fields(
        {name: arguments[name] for name in TrainingLayout._fields if arguments[name] is not None}
    )
    recipe = Recipe.checked(config, arguments)
    hourly, tokens = _hourly(prices), check_tokens(tokens)
    days = None if days is None else planning.check_positive("days", days)
    if days and not tokens:
        raise QueryError("days is a limit on the whole job, so it needs tokens.")
    if max_gpus is not None:
        max_gpus = int(check_value(Field("max_gpus", maximum=MOST_GPUS), max_gpus))
        if given.get("gpus", 1) > max_gpus:
            raise QueryError(f"gpus={given['gpus']} is more than max_gpus={max_gpus}.")
    sequences = step_sequences(recipe.seq, batch_tokens, tokens, given)

    predictor = as_predictor(predictor)
    budgets: dict[LayoutSearch, Budget] = {}
    left_out: list[str] = []
    for gpu, price in hourly.items():
        cluster = cluster_of(gpu, gpus_per_node, network_gbit, predictor)
        try:
            if gpu.mem_gb is None and (len(hourly) > 1 or "gpus" not in given):
                raise QueryError(
                    f"{gpu.id} is left out: add mem_gb to its spec, to tell what fits."
                )
            search = LayoutSearch(
                recipe.on(gpu, cluster.network.node_gpus), cluster, given, sequences
            )
            budgets[search] = Budget(tokens, price)
        except QueryError as error:
            left_out.append(str(error))
    wanted_tokens_per_s = (tokens or 0) / ((days or _USUAL_DAYS) * _SECONDS_PER_DAY)
    if budgets:
        search_counts(list(budgets), given, sequences, max_gpus, wanted_tokens_per_s)
    left_out += [search.why_none() for search in budgets if not search.found]
    tried = [(each, budget) for search, budget in budgets.items() for each in search.found]
    if not tried:
        raise QueryError(f"There is no way to train {recipe.model.name}. {' '.join(left_out)}")

    plan = _ranked(tried, _title(recipe, sequences, tokens, days), days)
    plan.notes[:0] = left_out
    if sequences:
        plan.notes.extend(_batch_notes(plan, sequences * recipe.seq, batch_tokens is None))
    if "gpus" not in given and not max_gpus:
        most = plan.options["gpus"].max()
        plan.notes.append(
            f"Up to {most:,} GPUs were tried. max_gpus sets that, and a larger batch_tokens lets "
            "more of them help."
        )
    return plan


def _ranked(tried: list[tuple[Tried, Budget]], title: str, days: float | None) -> TrainingPlan:
    options = pd.DataFrame([_row(*each, days) for each in tried])
    options = options.sort_values(["cost_per_mtok", "gpus"], kind="stable")
    tried, options = [tried[at] for at in options.index], options.reset_index(drop=True)
    options["on_frontier"] = planning.pareto(1 / options["tokens_per_s"])
    timely = options[options["meets_days"]]
    best_row = int(timely.index[0]) if len(timely) else None
    fastest_row = int(options["tokens_per_s"].idxmax())

    jobs = {}
    for row in dict.fromkeys(x for x in (best_row, fastest_row) if x is not None):
        (played, held), budget = tried[row]
        jobs[row] = as_prediction(played, held, budget)
    best_job = None if best_row is None else jobs[best_row]
    ties = too_close("cheapest", timely, timely["cost_per_mtok"])
    if best_row != fastest_row or options["gpu"].nunique() > 1:
        ties += too_close("fastest", options, 1 / options["tokens_per_s"])
    notes = list(dict.fromkeys(note for job in jobs.values() for note in job.notes))
    if days and best_job and (best_job.hours_high or 0) > days * HOURS_PER_DAY:
        notes.insert(0, "The cheapest may not end in time: its interval reaches past the limit.")
    return TrainingPlan(
        title=title,
        tokens=budget.tokens,
        days_limit=days,
        is_priced=budget.price is not None,
        options=options,
        best_row=best_row,
        fastest_row=fastest_row,
        best_job=best_job,
        fastest_job=jobs[fastest_row],
        too_close=[*ties, *nearly_as_cheap(timely)],
        notes=notes,
    )


def _batch_notes(plan: TrainingPlan, batch_tokens: int, is_assumed: bool) -> Iterator[str]:
    if is_assumed:
        yield f"A step is taken to have {batch_tokens:,} tokens. batch_tokens sets that."
    if (plan.options["batch_tokens"] != batch_tokens).any():
        which, row = ("cheapest", plan.best) if plan.best else ("fastest", plan.fastest)
        yield (
            f"To divide evenly, some layouts round the batch. The {which} has "
            f"{row['batch_tokens']:,} tokens a step, and `batch_tokens` in the options has all."
        )


def _hourly(prices: object) -> Mapping[GpuSpec, float | None]:
    if isinstance(prices, Mapping) and None in prices.values():
        if any(price is not None for price in prices.values()):
            raise QueryError("Only some of the GPUs have a price. Give one for each, or for none.")
        return dict.fromkeys(planning.distinct_gpus(prices))
    return planning.check_prices(prices)


def _row(tried: Tried, budget: Budget, days: float | None) -> dict[str, Any]:
    row = figures_of(*tried, budget)
    row = {name: math.nan if x is None and name != "fits" else x for name, x in row.items()}
    gpu_hours = (
        row["gpus"] * planning.TOKENS_PRICED / row["tokens_per_s"] / planning.SECONDS_PER_HOUR
    )
    row |= {"days": row["hours"] / HOURS_PER_DAY, "cost_per_mtok": gpu_hours * (budget.price or 1)}
    row |= {f"{kind}_gb": size / 1e9 for kind, size in tried.held._asdict().items()}
    row |= {f"{kind}_ms": time_ms for kind, time_ms in tried.played.time._asdict().items()}
    return row | {"meets_days": not days or row["days"] <= days}


def _title(recipe: Recipe, sequences: int | None, tokens: float | None, days: float | None) -> str:
    words = [str(recipe)]
    words += [f"{sequences * recipe.seq:,} tokens a step"] if sequences else []
    words += [f"{tokens:,.0f} in all" if sequences else f"{tokens:,.0f} tokens"] if tokens else []
    words += [f"within {days:g} day{'s' * (days != 1)}"] if days else []
    return f"{recipe.model.name}: {'; '.join(words)}"
