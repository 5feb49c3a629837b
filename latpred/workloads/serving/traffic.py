"""From steps to requests: the time to first token (TTFT) and the time per output token (TPOT).

The engine holds `bs` requests, and starts another as each one ends. A prompt goes through in
chunks, beside the other requests' decodes, and so delays them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from latpred.errors import QueryError
from latpred.ops.base import Field
from latpred.ops.query import check_value
from latpred.schedule.interval import BURST_FACTOR, ENGINE_FACTOR, Interval
from latpred.schedule.own_data import OwnShares
from latpred.schedule.pricing import Pricer
from latpred.schedule.simulate import simulate
from latpred.workloads.serving.deployment import Batch, Deployment, ceil_div, check_size
from latpred.workloads.serving.engine import HOST_SPREAD, REQUEST_MS, USUAL_BURST
from latpred.workloads.serving.memory import Footprint
from latpred.workloads.serving.step import Step


class Traffic(NamedTuple):
    input_tokens: int
    output_tokens: int
    burst: float = USUAL_BURST  # the share of requests that arrive `bs` at a time

    def checked(self) -> Traffic:
        return Traffic(
            check_size("input_tokens", self.input_tokens),
            check_size("output_tokens", self.output_tokens),
            float(check_value(Field("burst", "real", maximum=1), self.burst)),
        )

    def footprint(self, deployment: Deployment) -> Footprint:
        """The memory that it takes with every request at its full length."""
        if not deployment.model.causal:
            raise QueryError(f"{deployment.model.name} is an encoder, which makes no tokens.")
        return Footprint(deployment, self.input_tokens + self.output_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingPrediction:
    """One replica of a model under a steady load. Times are means over its requests."""

    model: str
    gpu: str
    gpus: int
    tp: int
    ep: int
    dp: int
    pp: int
    bs: int
    dtype: str
    kv_dtype: str
    ttft_ms: float
    ttft_low_ms: float
    ttft_high_ms: float
    tpot_ms: float
    tpot_low_ms: float
    tpot_high_ms: float
    tokens_per_s: float  # of output, over all the requests and GPUs
    tokens_per_s_low: float
    tokens_per_s_high: float
    weights_gb: float  # on the fullest GPU, in 10^9 bytes
    kv_cache_gb: float  # with every request at its full length
    fits: bool | None  # None where the size of the GPU's memory or of the weights is unknown
    kv_cache_room_gb: float | None = None  # what the engine has left for its cache, on one GPU
    kv_cache_tokens: int | None = None  # that the replica's cache holds, in requests of this length
    unseen_share: float  # of a decode step, in kernels that have no measurements on this GPU
    measured_share: float = 0.0  # of the kernels' time, which the user's stored rows gave
    calibrated_share: float = 0.0  # and which the user's calibration moved
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain values."""
        return {**vars(self), "notes": list(self.notes)}


class _Case(NamedTuple):
    """What is assumed for the estimate, or for one end of one of its errors."""

    kernels_ms: Callable[[Interval], float] = attrgetter("ms")  # of a step's total
    host_factor: float = 1.0
    # In real runs, launches delay a prompt's own first token far more than the others' decodes.
    launches_delay_decodes: bool = False
    burst_factor: float = 1.0


_ESTIMATE = _Case()
_KERNELS_ENDS = _Case(attrgetter("low_ms")), _Case(attrgetter("high_ms"))
_HOST_ENDS = (
    _Case(host_factor=1 / HOST_SPREAD),
    _Case(host_factor=HOST_SPREAD, launches_delay_decodes=True),
)


class Latencies(NamedTuple):
    ttft_ms: float
    tpot_ms: float
    cycle_ms: float  # in which the engine finishes `bs` requests


class PricedStep:
    def __init__(self, step: Step, pricer: Pricer) -> None:
        self._stages = [(stage.schedule, pricer.price(stage.schedule)) for stage in step.stages]
        self.rows = [row for _, prices in self._stages for row in prices.rows]
        self._total = Interval.total(part for _, prices in self._stages for part in prices.parts)
        self._played_ms: dict[float, list[float]] = {}

    def stage_times_ms(self, case: _Case, launch_ms: float = 0.0) -> list[float]:
        # To slow every kernel is to slow the whole step, with a host that is quicker by as much.
        scale = case.kernels_ms(self._total) / self._total.ms
        launch_ms /= scale
        if launch_ms not in self._played_ms:
            self._played_ms[launch_ms] = [
                simulate(schedule, prices.time_ms, launch_ms).wall_ms
                for schedule, prices in self._stages
            ]
        return [scale * time_ms for time_ms in self._played_ms[launch_ms]]


def period_ms(stage_times_ms: list[float], sequences: int) -> float:
    """The time until a step's sequences can start their next, once a pipeline is steady.

    A micro-batch must pass every stage, and the slowest stage must pass every micro-batch.
    """
    in_flight = min(len(stage_times_ms), sequences)
    return max(sum(stage_times_ms), in_flight * max(stage_times_ms))


class Load:
    """The two steps that an engine alternates between, with `bs` requests in it."""

    def __init__(self, footprint: Footprint, traffic: Traffic, bs: int) -> None:
        deployment, self._footprint = footprint.deployment, footprint
        self.deployment, self.traffic, self.bs = deployment, traffic, bs
        layout, engine = deployment.layout, deployment.engine
        self._chunks = ceil_div(traffic.input_tokens, engine.max_batch_tokens)  # of each prompt
        self._decode_steps = traffic.output_tokens / engine.tokens_per_step  # of each request
        chunk = ceil_div(traffic.input_tokens, self._chunks)
        # Prompts that arrive in the same step share it, as far as the budget of each group goes.
        arriving = math.ceil(bs * self._chunks / self._decode_steps)
        room = layout.dp * layout.pp * (engine.max_batch_tokens // chunk)
        self._prompts = max(min(arriving, room, bs), 1)
        # While a request decodes, each of the others is replaced once, by steps that it shares.
        self._turns = (bs - self._prompts) / self._prompts
        self._shared_steps = min(self._turns * self._chunks, self._decode_steps)
        context = traffic.input_tokens + traffic.output_tokens // 2
        decode = Batch(bs, context=context, draft_tokens=engine.draft_tokens)
        # Attention's cost is linear in the prefix, so the middle chunk stands for them all.
        mixed = dataclasses.replace(
            decode,
            decodes=bs - self._prompts,
            prefills=self._prompts,
            chunk=chunk,
            prefix=(traffic.input_tokens - chunk) // 2,
        )
        self.decode, self.mixed = Step(deployment, decode), Step(deployment, mixed)

    def predict(self, pricer: Pricer) -> ServingPrediction:
        deployment, layout = self.deployment, self.deployment.layout
        decode, mixed = PricedStep(self.decode, pricer), PricedStep(self.mixed, pricer)
        ttft, tpot, cycle = (x.with_own_error(ENGINE_FACTOR) for x in self.intervals(decode, mixed))
        ttft = ttft.with_error(*self.arrivals(decode, mixed, BURST_FACTOR).log_reaches)
        output_tokens = self.bs * self.traffic.output_tokens
        memory = self._footprint.memory(pricer.gpu, self.bs)
        unseen_ms = sum(row.time_ms for row in decode.rows if row.answer.support == "unseen")
        return ServingPrediction(
            model=deployment.model.name,
            gpu=pricer.gpu.id,
            gpus=layout.gpus,
            **layout._asdict(),
            bs=self.bs,
            dtype=deployment.precision.main,
            kv_dtype=deployment.precision.kv_dtype,
            ttft_ms=ttft.ms,
            ttft_low_ms=ttft.low_ms,
            ttft_high_ms=ttft.high_ms,
            tpot_ms=tpot.ms,
            tpot_low_ms=tpot.low_ms,
            tpot_high_ms=tpot.high_ms,
            tokens_per_s=1e3 * output_tokens / cycle.ms,
            tokens_per_s_low=1e3 * output_tokens / cycle.high_ms,
            tokens_per_s_high=1e3 * output_tokens / cycle.low_ms,
            **memory._replace(notes=tuple(memory.notes))._asdict(),
            **self._own_shares(decode, mixed)._asdict(),
            unseen_share=unseen_ms / sum(row.time_ms for row in decode.rows),
        )

    def _own_shares(self, decode: PricedStep, mixed: PricedStep) -> OwnShares:
        """The user's shares of the kernels' time in all the steps of a request's life."""
        decode_steps = self._decode_steps - self._shared_steps
        mixed_steps = self._chunks + self._shared_steps
        return OwnShares.of(
            (row.answer, steps * row.time_ms)
            for steps, step in ((decode_steps, decode), (mixed_steps, mixed))
            for row in step.rows
        )

    def intervals(self, decode: PricedStep, mixed: PricedStep) -> list[Interval]:
        """Each of the `Latencies`, with the kernels' errors and the host's, which are independent.

        The two steps run much the same kernels, and so err together.
        """
        launch_ms = self.deployment.engine.launch_ms
        cases = (_ESTIMATE, *_KERNELS_ENDS, *_HOST_ENDS)
        intervals = []
        for time_ms, *ends_ms in zip(
            *(self.latencies(decode, mixed, launch_ms, case) for case in cases), strict=True
        ):
            # A queue is a difference of times, which need not grow with them, so ends may cross.
            estimate = Interval.exactly(time_ms)
            kernels, host = estimate.including(*ends_ms[:2]), estimate.including(*ends_ms[2:])
            intervals.append(kernels.with_error(*host.log_reaches))
        return intervals

    def arrivals(self, decode: PricedStep, mixed: PricedStep, factor: float) -> Interval:
        """The time to first token, if the share of requests in bursts is off by that factor."""
        launch_ms = self.deployment.engine.launch_ms
        cases = (_Case(burst_factor=each) for each in (1.0, 1 / factor, factor))
        return Interval._make(self.latencies(decode, mixed, launch_ms, x).ttft_ms for x in cases)

    def latencies(
        self, decode: PricedStep, mixed: PricedStep, launch_ms: float, case: _Case = _ESTIMATE
    ) -> Latencies:
        def mixed_period_ms(stage_times_ms: list[float]) -> float:
            return max(period_ms(stage_times_ms, self._prompts), decode_ms)

        # A decode step is one CUDA graph. A mixed one is launched kernel by kernel.
        decode_ms = period_ms(decode.stage_times_ms(case), self.bs)
        without_host = mixed.stage_times_ms(case)
        with_host = mixed.stage_times_ms(case, launch_ms * case.host_factor)
        mixed_ms = mixed_period_ms(
            mixed.stage_times_ms(case, launch_ms) if case.launches_delay_decodes else without_host
        )
        own_prompt_ms = self._chunks * mixed_period_ms(with_host)

        shared_ms = self._shared_steps * mixed_ms
        decoding_ms = shared_ms + (self._decode_steps - self._shared_steps) * decode_ms
        tpot_ms = decoding_ms / self.traffic.output_tokens
        prompt_ms = self._chunks * mixed_ms

        # A new request waits for half of the step that is running, which is likelier a long one.
        busy = shared_ms / decoding_ms
        running_ms = (busy * mixed_ms + (1 - busy) * decode_ms) / 2 if self.bs > 1 else 0.0
        # Where there are more prompts than steps to take them, the rest of the requests queue.
        queued_ms = max(self._turns * prompt_ms - decoding_ms, 0.0)
        # In a burst it also waits for half of the other prompts, which all the groups share.
        layout = self.deployment.layout
        at_once = max(self._prompts, layout.dp * layout.pp)
        burst_ms = (self.bs - 1) / 2 / at_once * self._chunks * sum(without_host)
        waiting_ms = (
            running_ms + queued_ms + min(self.traffic.burst * case.burst_factor, 1.0) * burst_ms
        )
        return Latencies(
            ttft_ms=REQUEST_MS * case.host_factor + waiting_ms + own_prompt_ms,
            tpot_ms=tpot_ms,
            # Waiting leaves the GPUs no less busy, and a prompt's last chunk makes the first token.
            cycle_ms=max(prompt_ms + decoding_ms - tpot_ms, (1 + self._turns) * prompt_ms),
        )
