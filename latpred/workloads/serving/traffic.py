"""From steps to requests: the time to first token (TTFT) and the time per output token (TPOT).

The engine holds `bs` requests, and starts another as each one ends. A prompt goes through in
chunks, beside the other requests' decodes, and so delays them.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from latpred.errors import QueryError
from latpred.ops.base import Field
from latpred.ops.query import check_value
from latpred.schedule.own_data import OwnShares
from latpred.workloads.serving.deployment import Batch, Deployment, ceil_div, check_size
from latpred.workloads.serving.drafts import Drafts
from latpred.workloads.serving.engines import HOST_SPREAD, REQUEST_MS, launch_ms_of
from latpred.workloads.serving.memory import USUAL_BATCH_TOKENS, Footprint
from latpred.workloads.serving.prices import Prices, StageTime, Times
from latpred.workloads.serving.step import Step

# Benchmarks send ten times as many requests as they hold at once, and the first tenth together.
USUAL_BURST = 0.1

_HOST_INTERVAL = np.array([1.0, 1 / HOST_SPREAD, HOST_SPREAD])
# In real runs, launches delay a prompt's own first token far more than the others' decodes. So
# they stall those only at the upper end of the interval.
_STALL_INTERVAL = np.array([0.0, 0.0, 1.0])


class Traffic(NamedTuple):
    input_tokens: int
    output_tokens: int
    max_batch_tokens: int = USUAL_BATCH_TOKENS  # of prompts, in one step
    drafts: Drafts = Drafts()
    burst: float = USUAL_BURST  # the share of requests that arrive `bs` at a time

    @property
    def chunks(self) -> int:
        return ceil_div(self.input_tokens, self.max_batch_tokens)

    @property
    def decode_steps(self) -> float:
        return self.output_tokens / self.drafts.tokens_per_step

    def footprint(self, deployment: Deployment) -> Footprint:
        """The memory that it takes with every request at its full length."""
        if not deployment.model.causal:
            raise QueryError(f"{deployment.model.name} is an encoder, which makes no tokens.")
        tokens = self.input_tokens + self.output_tokens
        return Footprint(deployment, tokens, self.drafts.tokens, self.max_batch_tokens)


def check_traffic(
    input_tokens: object,
    output_tokens: object,
    max_batch_tokens: object,
    burst: object,
    drafts: Drafts,
) -> Traffic:
    return Traffic(
        input_tokens=check_size("input_tokens", input_tokens),
        output_tokens=check_size("output_tokens", output_tokens),
        max_batch_tokens=check_size("max_batch_tokens", max_batch_tokens),
        drafts=drafts,
        burst=float(check_value(Field("burst", "real", maximum=1), burst)),
    )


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


class Latencies(NamedTuple):
    ttft: Times
    tpot: Times
    cycle: Times  # the time in which the engine finishes `bs` requests


class Load:
    """The two steps that an engine alternates between, with `bs` requests in it."""

    def __init__(self, footprint: Footprint, traffic: Traffic, bs: int) -> None:
        deployment, self._footprint = footprint.deployment, footprint
        self.deployment, self.traffic, self.bs = deployment, traffic, bs
        layout, chunk = deployment.layout, ceil_div(traffic.input_tokens, traffic.chunks)
        # Prompts that arrive in the same step share it, as far as the budget of each group goes.
        arriving = math.ceil(bs * traffic.chunks / traffic.decode_steps)
        room = layout.dp * layout.pp * (traffic.max_batch_tokens // chunk)
        self.prompts = max(min(arriving, room, bs), 1)
        context = traffic.input_tokens + traffic.output_tokens // 2
        decode = Batch(bs, context=context, draft_tokens=traffic.drafts.tokens)
        # Attention's cost is linear in the prefix, so the middle chunk stands for them all.
        mixed = dataclasses.replace(
            decode,
            decodes=bs - self.prompts,
            prefills=self.prompts,
            chunk=chunk,
            prefix=(traffic.input_tokens - chunk) // 2,
        )
        self.decode, self.mixed = Step(deployment, decode), Step(deployment, mixed)

    def predict(self, prices: Prices) -> ServingPrediction:
        deployment, traffic, layout = self.deployment, self.traffic, self.deployment.layout
        stages, mixed_stages = prices.of(self.decode), prices.of(self.mixed)
        launch_ms = launch_ms_of(deployment.backend)
        ttft, tpot, cycle = self.latencies(stages, mixed_stages, launch_ms)
        tokens_per_s = 1e3 * self.bs * traffic.output_tokens / cycle
        memory = self._footprint.memory(prices.gpu, self.bs)
        return ServingPrediction(
            model=deployment.model.name,
            gpu=prices.gpu.id,
            gpus=layout.gpus,
            **layout._asdict(),
            bs=self.bs,
            dtype=deployment.precision.main,
            kv_dtype=deployment.precision.kv_dtype,
            ttft_ms=float(ttft[0]),
            ttft_low_ms=float(ttft[1]),
            ttft_high_ms=float(ttft[2]),
            tpot_ms=float(tpot[0]),
            tpot_low_ms=float(tpot[1]),
            tpot_high_ms=float(tpot[2]),
            tokens_per_s=float(tokens_per_s[0]),
            tokens_per_s_low=float(tokens_per_s[2]),
            tokens_per_s_high=float(tokens_per_s[1]),
            **memory._replace(notes=tuple(memory.notes))._asdict(),
            **self._own_shares(stages, mixed_stages)._asdict(),
            unseen_share=float(sum(s.unseen_ms for s in stages) / sum(s.times[0] for s in stages)),
        )

    @property
    def _shared_steps(self) -> float:
        """While a request decodes, each of the others is replaced once."""
        others = self.bs - self.prompts
        return min(others / self.prompts * self.traffic.chunks, self.traffic.decode_steps)

    def _own_shares(self, decode: list[StageTime], mixed: list[StageTime]) -> OwnShares:
        """Of the kernels' time in all the steps of a request's life."""
        decode_steps = self.traffic.decode_steps - self._shared_steps
        mixed_steps = self.traffic.chunks + self._shared_steps
        counted = [(decode_steps, s) for s in decode] + [(mixed_steps, s) for s in mixed]
        own_ms = np.sum([steps * stage.own_ms for steps, stage in counted], axis=0)
        total_ms = sum(steps * stage.times[0] for steps, stage in counted)
        return OwnShares(*(own_ms / total_ms).tolist())

    def latencies(
        self, decode_stages: list[StageTime], mixed_stages: list[StageTime], launch_ms: float
    ) -> Latencies:
        traffic, others = self.traffic, self.bs - self.prompts
        decode = _wall(decode_stages, self.bs, launch_ms=np.zeros(3))
        mixed = np.maximum(_wall(mixed_stages, self.prompts, launch_ms * _STALL_INTERVAL), decode)
        launched = np.maximum(_wall(mixed_stages, self.prompts, launch_ms * _HOST_INTERVAL), mixed)
        shared_steps = self._shared_steps
        decoding = shared_steps * mixed + (traffic.decode_steps - shared_steps) * decode
        own = traffic.chunks * mixed
        # Where there are more prompts than steps to take them, the rest of the requests queue.
        queued = (others / self.prompts * own - decoding).clip(0)
        # A new request waits for half of the step that is running, which is likelier a long one.
        busy = shared_steps * mixed / decoding
        running = (busy * mixed + (1 - busy) * decode) / 2 if self.bs > 1 else 0.0
        # In a burst it also waits for half of the other prompts, which all the groups share.
        kernels = np.sum([stage.times for stage in mixed_stages], axis=0)
        layout = self.deployment.layout
        at_once = max(self.prompts, layout.dp * layout.pp)
        ahead = (self.bs - 1) / 2 / at_once * traffic.chunks * kernels
        waiting = running + queued + traffic.burst * ahead
        tpot = decoding / traffic.output_tokens
        return Latencies(
            ttft=_ordered(REQUEST_MS * _HOST_INTERVAL + waiting + traffic.chunks * launched),
            tpot=tpot,
            # Waiting leaves the GPUs no less busy, and a prompt's last chunk makes the first token.
            cycle=np.maximum(own + decoding - tpot, self.bs / self.prompts * own),
        )


def _wall(stages: list[StageTime], sequences: int, launch_ms: Times) -> Times:
    """The time until a step's sequences can start their next."""
    times = [np.maximum(s.times, s.launches * launch_ms) for s in stages]
    # Micro-batches follow each other through a pipeline no faster than its slowest stage.
    in_flight = min(len(stages), sequences)
    through: Times = np.maximum(np.sum(times, axis=0), in_flight * np.max(times, axis=0))
    return through


def _ordered(times: Times) -> Times:
    """A queue is a difference of times, which need not grow with them."""
    return np.array([times[0], times.min(), times.max()])
