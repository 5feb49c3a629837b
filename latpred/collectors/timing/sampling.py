"""How many samples to take, and which of them to believe.

A sample is one timed call, and a round is a few samples that are taken back to back.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

WARM_UP_S = 0.025  # of running the kernel before any sample, to bring the clocks up
_ROUND_S = 0.02  # what a round should take; the clock is read once for each
_MIN_ROUNDS = 2
BATCHED_SAMPLES = 5  # of each shape in a batch, which gets one round
_ROUND_SIZES = (3, 25)  # the fewest and the most samples in one
_MAX_SAMPLES = 200
_MAX_SAMPLING_S = 0.5

# Both bound the median's standard error, relative to the median.
_STABLE_ERROR = 0.005
_NOISY_ERROR = 0.02

_THROTTLE_PAUSES_S = (0.05, 0.1, 0.2)  # one after each discarded round; later rounds are kept
_SLOW_CLOCK_SHARE = 0.75  # of the maximum SM clock
_SLOWDOWNS = {"hw_slowdown", "sw_thermal", "hw_thermal", "power_brake"}
# A power limit or a clock that the owner set is how this card always runs; waiting changes nothing.
_STEADY_LIMITS = {"power_cap", "application_clocks"}


class Clock(NamedTuple):
    sm_mhz: int
    max_sm_mhz: int
    reasons: tuple[str, ...]

    @property
    def throttled(self) -> bool:
        slow = self.sm_mhz < _SLOW_CLOCK_SHARE * self.max_sm_mhz
        unexplained = slow and _STEADY_LIMITS.isdisjoint(self.reasons)
        return unexplained or not _SLOWDOWNS.isdisjoint(self.reasons)


class Samples(NamedTuple):
    """One round's times, with the clock while it ran and the kernels of one sample."""

    times_ms: list[float]
    clock: Clock | None = None
    kernels: Sequence[dict[str, Any]] = ()


def round_size(sample_s: float) -> int:
    """How many samples to a round, where each takes `sample_s` with its cache flush."""
    fewest, most = _ROUND_SIZES
    return min(max(round(_ROUND_S / max(sample_s, 1e-9)), fewest), most)


def median_error(times_ms: Sequence[float]) -> float:
    """The median's relative standard error, from the deciles so that an outlier does not count."""
    p10, median, p90 = np.percentile(times_ms, [10, 50, 90])
    deviation = (p90 - p10) / 2.563  # of a normal distribution with those deciles
    return float(1.253 * deviation / len(times_ms) ** 0.5 / median)  # 1.253 is sqrt(pi / 2)


def sample_until_stable(
    take: Callable[[], Samples],
    now: Callable[[], float] = time.monotonic,
    pause: Callable[[float], None] = time.sleep,
) -> dict[str, Any]:
    """Take rounds until the median is stable. Returns what the row's `detail` keeps."""
    kept: list[Samples] = []
    pauses = list(_THROTTLE_PAUSES_S)
    discarded = 0
    spent_s = 0.0
    while True:
        started = now()
        samples = take()
        if samples.clock and samples.clock.throttled and pauses:
            discarded += len(samples.times_ms)
            pause(pauses.pop(0))
            continue
        spent_s += now() - started
        kept.append(samples)
        times_ms = [time_ms for each in kept for time_ms in each.times_ms]
        exhausted = len(times_ms) >= _MAX_SAMPLES or spent_s >= _MAX_SAMPLING_S
        if len(kept) >= _MIN_ROUNDS and (exhausted or median_error(times_ms) <= _STABLE_ERROR):
            return describe(kept, discarded)


def describe(rounds: list[Samples], discarded: int = 0) -> dict[str, Any]:
    """What a row's `detail` keeps of these samples, after `discarded` throttled ones."""
    times_ms = [time_ms for samples in rounds for time_ms in samples.times_ms]
    clocks = [samples.clock for samples in rounds if samples.clock]
    flags = {
        "noisy": median_error(times_ms) > _NOISY_ERROR,
        "throttled": any(clock.throttled for clock in clocks),
    }
    p10, p90 = np.percentile(times_ms, [10, 90])
    detail: dict[str, Any] = {
        "samples_ms": times_ms,
        "median_ms": statistics.median(times_ms),
        "p10_ms": float(p10),
        "p90_ms": float(p90),
        "flags": [name for name, raised in flags.items() if raised],
        "kernels": list(rounds[-1].kernels),
    }
    if clocks:
        detail["sm_clocks_mhz"] = [clock.sm_mhz for clock in clocks]
        detail["max_sm_clock_mhz"] = clocks[0].max_sm_mhz
        detail["throttle_reasons"] = sorted({name for clock in clocks for name in clock.reasons})
        detail["discarded_samples"] = discarded
    return detail
