"""The cheapest and the fastest ways to run a training job."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops.base import MAX_NUMEL, Field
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
from latpred.workloads.training.search import LayoutSearch, Tried
from latpred.workloads.training.ties import too_close

_SECONDS_PER_DAY = HOURS_PER_DAY * planning.SECONDS_PER_HOUR
_USUAL_SEQUENCES = 32  # in a step, where no batch is given
# With no limit on the count, it doubles to so many times the fewest that fit, and on until the
# job takes so many days or less.
_USUAL_GROWTH, _USUAL_DAYS, _MOST_UNASKED_GPUS = 8, 30, 1 << 14


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainingPlan:
    """Every layout that was tried and fits, the cheapest first. Unpriced, an hour costs 1."""

    title: str  # what was asked
    tokens: float | None
    days_limit: float | None
    is_priced: bool
    options: pd.DataFrame = dataclasses.field(repr=False)
    # The whole predictions for `best` and for `fastest`.
    best_job: TrainingPrediction | None = dataclasses.field(repr=False)
    fastest_job: TrainingPrediction = dataclasses.field(repr=False)
    too_close: list[str]  # sentences on the options that cannot be told apart from those two
    notes: list[str]

    @property
    def best(self) -> dict[str, Any] | None:
        """The cheapest option that ends within `days`, if any does."""
        return _first(self.options[self.options["meets_days"]])

    @property
    def fastest(self) -> dict[str, Any]:
        return _first(self.frontier[::-1]) or {}

    @property
    def frontier(self) -> pd.DataFrame:
        """The options that none beats on both cost and speed."""
        return self.options[self.options["on_frontier"]]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each option."""
        values = {name: x for name, x in vars(self).items() if not name.endswith("_job")}
        options = self.options.to_dict("records")
        return values | {"best": self.best, "fastest": self.fastest, "options": options}


def _first(options: pd.DataFrame) -> dict[str, Any] | None:
    return next(iter(options.head(1).to_dict("records")), None)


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
        batch_tokens: In one optimizer step. By default 32 sequences, or two for each GPU that is
            given; but if `grad_accum` is given, whatever that makes.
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
    recipe, hourly, tokens = (
        Recipe.checked(config, arguments),
        _hourly(prices),
        check_tokens(tokens),
    )
    days = None if days is None else planning.check_positive("days", days)
    if days and not tokens:
        raise QueryError("days is a limit on the whole job, so it needs tokens.")
    if max_gpus is not None:
        max_gpus = int(check_value(Field("max_gpus", maximum=MOST_GPUS), max_gpus))
        if given.get("gpus", 1) > max_gpus:
            raise QueryError(f"gpus={given['gpus']} is more than max_gpus={max_gpus}.")
    sequences, notes = _sequences(recipe.seq, batch_tokens, given, max_gpus)
    predictor = as_predictor(predictor)
    searches: dict[LayoutSearch, Budget] = {}
    left_out: list[str] = []
    for gpu, price in hourly.items():
        cluster = cluster_of(gpu, gpus_per_node, network_gbit, predictor)
        try:
            searches[LayoutSearch(recipe.on(gpu), cluster, given, sequences)] = Budget(
                tokens, price
            )
        except QueryError as error:
            left_out.append(str(error))
    wanted_tokens_per_s = (tokens or 0) / ((days or _USUAL_DAYS) * _SECONDS_PER_DAY)
    most_gpus = _try_counts(list(searches), given, max_gpus, wanted_tokens_per_s)
    left_out += [search.why_none() for search in searches if not search.found]
    tried = [(each, budget) for search, budget in searches.items() for each in search.found]
    if not tried:
        raise QueryError(f"There is no way to train {recipe.model.name}. {' '.join(left_out)}")
    if "gpus" not in given and not max_gpus:
        notes.append(f"Up to {most_gpus:,} GPUs were tried: max_gpus sets that.")

    options = pd.DataFrame([_row(*each, days) for each in tried])
    options = options.sort_values(["cost_per_mtok", "gpus"], kind="stable")
    options["on_frontier"] = planning.pareto(1 / options["tokens_per_s"])
    timely = options[options["meets_days"]]
    shown = (*timely.index[:1], options.index[options["on_frontier"]][-1])
    *best_jobs, fastest_job = jobs = [
        as_prediction(t.played, t.held, b) for t, b in (tried[at] for at in shown)
    ]
    if options["batch_tokens"].nunique() > 1 and sequences:
        notes.append("Some layouts round the batch to what divides evenly: see `batch_tokens`.")
    return TrainingPlan(
        title=_title(recipe, sequences, tokens, days),
        tokens=tokens,
        days_limit=days,
        is_priced=None not in hourly.values(),
        options=options.reset_index(drop=True),
        best_job=next(iter(best_jobs), None),
        fastest_job=fastest_job,
        too_close=[
            *too_close("cheapest", timely, timely["cost_per_mtok"]),
            *too_close("fastest", options, 1 / options["tokens_per_s"]),
        ],
        notes=list(dict.fromkeys([*left_out, *(x for job in jobs for x in job.notes), *notes])),
    )


def _hourly(prices: object) -> Mapping[GpuSpec, float | None]:
    if isinstance(prices, Mapping) and None in prices.values():
        if any(price is not None for price in prices.values()):
            raise QueryError("Only some of the GPUs have a price. Give one for each, or for none.")
        return dict.fromkeys(planning.distinct_gpus(prices))
    return planning.check_prices(prices)


def _sequences(
    seq: int, batch_tokens: object, given: Mapping[str, Any], max_gpus: int | None
) -> tuple[int | None, list[str]]:
    """Those of a step, and a note if they are not just what was asked."""
    if batch_tokens is None and "grad_accum" in given:
        return None, []
    if batch_tokens is None:
        each = 2 * given.get("micro_batch", 1)
        sequences = max(_USUAL_SEQUENCES, each * given.get("gpus", max_gpus or 1))
        return sequences, [
            f"A step is taken to have {sequences:,} sequences: batch_tokens sets that."
        ]
    asked = planning.check_positive("batch_tokens", batch_tokens, MAX_NUMEL)
    if asked < seq:
        raise QueryError(f"batch_tokens={asked:,.0f} must hold at least one sequence of seq={seq}.")
    sequences = round(asked / seq)
    return sequences, [f"A step has {sequences:,} whole sequences."] * (sequences * seq != asked)


def _try_counts(
    searches: list[LayoutSearch],
    given: Mapping[str, Any],
    max_gpus: int | None,
    wanted_tokens_per_s: float,
) -> int:
    """Every card up to the same count, which it returns, so that the fastest is a fair one."""
    gpus: int = given.get("gpus") or math.prod(given.get(x, 1) for x in ("tp", "pp", "cp", "ep"))
    last: int = given.get("gpus") or max_gpus or max(gpus, _MOST_UNASKED_GPUS)
    fewest, gpus = 0, min(gpus, last)
    while True:
        found = [each for search in searches for each in search.on(gpus)]
        fewest = fewest or gpus * bool(found)
        is_enough = gpus >= _USUAL_GROWTH * fewest and any(
            each.played.tokens_per_s >= wanted_tokens_per_s for each in found
        )
        if gpus == last or (not max_gpus and fewest and (is_enough or not found)):
            return gpus
        gpus = min(2 * gpus, last)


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
    words += [f"within {days:g} days"] if days else []
    return f"{recipe.model.name}: {'; '.join(words)}"


def describe(option: Mapping[str, Any]) -> str:
    return f"{option['gpus']} x {option['gpu']}, {TrainingLayout.of(option).in_full}"
