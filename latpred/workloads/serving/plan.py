"""The cheapest deployment that meets limits on latency."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from latpred.architectures.builtin import load_architecture
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops.base import Field
from latpred.ops.query import check_value
from latpred.schedule.network import NODE_GPUS
from latpred.schedule.own_data import OwnShares
from latpred.schedule.pricing import PredictorLike, Pricer, as_predictor
from latpred.workloads.planning import (
    SECONDS_PER_HOUR,
    TOKENS_PRICED,
    check_positive,
    check_prices,
    pareto,
)
from latpred.workloads.serving.deployment import Layout, deploy
from latpred.workloads.serving.engine import (
    USUAL_ACCEPTANCE,
    USUAL_BATCH_TOKENS,
    USUAL_BURST,
    USUAL_SKEW,
    EngineConfig,
)
from latpred.workloads.serving.precision import Precision, needed_dtype
from latpred.workloads.serving.predict import serving_notes
from latpred.workloads.serving.search import Candidates, Search, tokens_per_gpu
from latpred.workloads.serving.traffic import ServingPrediction, Traffic

USUAL_MAX_BS = 1024  # requests: vLLM's default on large GPUs
_MOST_GPUS = 256  # in one replica
_MOST_BS = 1 << 16


class LatencyLimits(NamedTuple):
    ttft_ms: float | None
    tpot_ms: float | None
    safe: bool  # the upper ends of the intervals must meet them

    def meets_ttft(self, result: ServingPrediction) -> bool:
        return (result.ttft_high_ms if self.safe else result.ttft_ms) <= (self.ttft_ms or math.inf)

    def meets(self, result: ServingPrediction) -> bool:
        tpot_ms = result.tpot_high_ms if self.safe else result.tpot_ms
        return self.meets_ttft(result) and tpot_ms <= (self.tpot_ms or math.inf)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DeploymentPlan:
    """Every deployment that was tried and fits, the cheapest first."""

    model: str
    input_tokens: int
    output_tokens: int
    ttft_limit_ms: float | None
    tpot_limit_ms: float | None
    options: pd.DataFrame = dataclasses.field(repr=False)
    notes: list[str]

    @property
    def best(self) -> dict[str, Any] | None:
        """The cheapest option that meets the limits, if any does."""
        rows = self.options[self.options["meets_limits"]].head(1).to_dict("records")
        return rows[0] if rows else None

    @property
    def frontier(self) -> pd.DataFrame:
        """The options that meet the limit on TTFT and that none beats on both cost and TPOT."""
        return self.options[self.options["on_frontier"]]

    @property
    def title(self) -> str:
        """What was asked."""
        limits = {"TTFT": self.ttft_limit_ms, "TPOT": self.tpot_limit_ms}
        words = [f"{self.input_tokens:,} tokens in", f"{self.output_tokens:,} out"]
        words += [f"{name} within {ms:g} ms" for name, ms in limits.items() if ms]
        return f"{self.model}: {', '.join(words)}"

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with a record for each option."""
        return {**vars(self), "best": self.best, "options": self.options.to_dict("records")}


def plan_deployment(
    config: object,
    prices: Mapping[Any, float],
    *,
    input_tokens: int,
    output_tokens: int,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    safe: bool = False,
    max_gpus: int = NODE_GPUS,
    max_bs: int = USUAL_MAX_BS,
    dtype: object = None,
    kv_dtype: object = None,
    backend: str | None = None,
    max_batch_tokens: int = USUAL_BATCH_TOKENS,
    burst: float = USUAL_BURST,
    draft_tokens: int = 0,
    acceptance: float = USUAL_ACCEPTANCE,
    skew: float = USUAL_SKEW,
    link_gbs: float | None = None,
    predictor: PredictorLike = None,
) -> DeploymentPlan:
    """Find the GPU, parallelism and batch with the least cost for each output token.

    Args:
        prices: For each GPU to try (a name, a spec file or a `GpuSpec`), the price of one for an
            hour, in any currency.
        ttft_ms: The limit on the mean time to first token. None sets none.
        tpot_ms: The limit on the mean time per output token. None sets none.
        safe: Hold the upper end of each interval to the limits, in place of the estimate.
        max_gpus: The most GPUs in one replica. Above 8, pipeline stages span nodes.
        max_bs: The most requests that one replica may hold at once.

    The other arguments are `predict_serving`'s.
    """
    engine = EngineConfig.checked(
        dtype, kv_dtype, backend, link_gbs, skew, max_batch_tokens, draft_tokens, acceptance
    )
    model, hourly = load_architecture(config), check_prices(prices)
    traffic = Traffic(input_tokens, output_tokens, burst).checked()
    limits = LatencyLimits(
        ttft_ms=None if ttft_ms is None else check_positive("ttft_ms", ttft_ms),
        tpot_ms=None if tpot_ms is None else check_positive("tpot_ms", tpot_ms),
        safe=bool(check_value(Field("safe", "flag"), safe)),
    )
    max_gpus = int(check_value(Field("max_gpus", maximum=_MOST_GPUS), max_gpus))
    max_bs = int(check_value(Field("max_bs", maximum=_MOST_BS), max_bs))
    predictor = as_predictor(predictor)
    rows: list[dict[str, Any]] = []
    # What rules a GPU out or makes its options doubtful comes before what they assume.
    warnings: list[str] = []
    notes: list[str] = []
    shared: dict[Precision, Candidates] = {}
    for gpu, price in hourly.items():
        if (needed := needed_dtype(model, engine.dtype)) and not gpu.supports(needed):
            warnings.append(f"{gpu.id} is left out: it has no {needed} units.")
            continue
        base = deploy(model, gpu, engine, Layout())
        candidates = shared.setdefault(base.precision, Candidates(base, traffic))
        search = Search(candidates, Pricer(gpu, engine.backend, predictor))
        search.sweep(max_gpus, max_bs)
        search.refine(limits.meets)
        if results := search.results:
            rows += [_row(result, price, limits) for result in results]
            cheapest = max(list(filter(limits.meets, results)) or results, key=tokens_per_gpu)
            warnings += [*cheapest.notes, *_limit_notes(results, limits)]
            warnings += _own_data_notes(cheapest, results)
            notes += serving_notes(cheapest, base, traffic, gpu)
        else:
            warnings.append(_no_room(gpu, max_gpus, base.precision))
    if not rows:
        raise QueryError(
            f"No deployment of {model.name} fits. {' '.join(warnings)} "
            "Try more GPUs (max_gpus, --max-gpus), larger ones, another dtype or smaller steps "
            "(max_batch_tokens, --max-batch-tokens)."
        )
    return DeploymentPlan(
        model=model.name,
        input_tokens=traffic.input_tokens,
        output_tokens=traffic.output_tokens,
        ttft_limit_ms=limits.ttft_ms,
        tpot_limit_ms=limits.tpot_ms,
        options=_ranked(pd.DataFrame(rows)),
        notes=[*dict.fromkeys(warnings + notes), *_link_notes(engine.link_gbs, max_gpus)],
    )


def _row(result: ServingPrediction, price: float, limits: LatencyLimits) -> dict[str, Any]:
    price_per_hour = price * result.gpus
    per_second = price_per_hour / SECONDS_PER_HOUR * TOKENS_PRICED
    return {
        **{name: value for name, value in vars(result).items() if name not in ("model", "notes")},
        "price_per_hour": price_per_hour,
        "cost_per_mtok": per_second / result.tokens_per_s,
        "cost_per_mtok_low": per_second / result.tokens_per_s_high,
        "cost_per_mtok_high": per_second / result.tokens_per_s_low,
        "meets_ttft": limits.meets_ttft(result),
        "meets_limits": limits.meets(result),
    }


def _ranked(options: pd.DataFrame) -> pd.DataFrame:
    options = options.sort_values(["cost_per_mtok", "tpot_ms", "gpus"], ignore_index=True)
    on_frontier = pareto(options.loc[options["meets_ttft"], "tpot_ms"])
    return options.assign(on_frontier=on_frontier.reindex(options.index, fill_value=False))


def layout_of(option: Mapping[str, Any]) -> Layout:
    return Layout(**{name: option[name] for name in Layout._fields})


def describe(option: Mapping[str, Any]) -> str:
    return f"{option['gpus']} x {option['gpu']}, {layout_of(option)}, batch {option['bs']}"


def _no_room(gpu: GpuSpec, max_gpus: int, precision: Precision) -> str:
    verdict = f"{gpu.id} does not hold the model and a request, with up to {max_gpus}"
    if precision.unsized:
        return (
            f"{verdict}, if its {precision.unsized} weights take 16 bits. latpred cannot tell "
            "their size: name the nearest dtype."
        )
    return f"{verdict}."


def _limit_notes(results: list[ServingPrediction], limits: LatencyLimits) -> list[str]:
    if any(map(limits.meets, results)):
        return []
    ttft_ms = min(each.ttft_high_ms if limits.safe else each.ttft_ms for each in results)
    tpot_ms = min(each.tpot_high_ms if limits.safe else each.tpot_ms for each in results)
    return [
        f"{results[0].gpu} does not meet the limits: its least TTFT is {ttft_ms:,.0f} ms, and its "
        f"least TPOT {tpot_ms:,.1f} ms."
    ]


def _own_data_notes(cheapest: ServingPrediction, results: list[ServingPrediction]) -> list[str]:
    """The shares of a GPU's cheapest option. Where one is 0, the largest among its others."""
    shares = OwnShares(cheapest.measured_share, cheapest.calibrated_share)
    others = OwnShares._make(
        0.0 if own else max(getattr(each, name) for each in results)
        for name, own in shares._asdict().items()
    )
    return [
        *shares.notes(f"the time of {cheapest.gpu}'s cheapest option"),
        *others.notes(f"the time of another of {cheapest.gpu}'s options"),
    ]


def _link_notes(link_gbs: float, max_gpus: int) -> list[str]:
    if max_gpus == 1:
        return []
    if link_gbs:
        return [f"GPUs are joined at the given {link_gbs:g} GB/s in each direction."]
    nodes = ", and nodes by their usual network" if max_gpus > NODE_GPUS else ""
    return [f"GPUs are joined by their own links{nodes}; link_gbs (--link-gbs) sets another rate."]
