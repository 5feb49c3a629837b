"""Playing a step's schedule: how long it takes, where the time goes, and how far to trust it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import cached_property
from latpred.schedule import power
from latpred.schedule.interval import Interval, parts_of
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import counted
from latpred.schedule.network import Network
from latpred.schedule.pricing import PredictorLike, Pricer
from latpred.schedule.simulate import simulate
from latpred.schedule.timeline import Timeline
from latpred.workloads.torch.launches import LAUNCH_US
from latpred.workloads.training.constants import TrainingConstants
from latpred.workloads.training.pipeline import StepSchedule
from latpred.workloads.training.tape import Piece

_HOST_SPREAD = 2.0  # another host's CPU, as a factor each way


class _KernelTimes(dict[Kernel, float]):
    def __init__(self, pricer: Pricer) -> None:
        self._pricer = pricer

    def __missing__(self, kernel: Kernel) -> float:
        return self.setdefault(kernel, self._pricer.answer(kernel).gpu_time_ms)


class Cluster:
    """One kind of GPU with its network. It keeps each kernel's time, for a plan's many layouts."""

    def __init__(self, gpu: GpuSpec, network: Network, predictor: PredictorLike) -> None:
        self.gpu, self.network = gpu, network
        self.pricer = Pricer(gpu, "torch", predictor, network)
        self.times_ms = _KernelTimes(self.pricer)
        self.time_ms = self.times_ms.__getitem__
        self.piece_ms: Callable[[Piece], float] = functools.cache(self._piece_ms)

    def _piece_ms(self, piece: Piece) -> float:
        return simulate([*piece.forward, *piece.backward], self.time_ms).wall_ms

    def stage_times_ms(self, step: StepSchedule) -> list[float]:
        """Both passes of one micro-batch on each stage, in a burst."""
        counts = step.stages.piece_counts
        return [sum(n * self.piece_ms(piece) for piece, n in each.items()) for each in counts]


def hoped_tokens_per_s(step: StepSchedule, cluster: Cluster) -> float:
    """A quick bound: the passes and their bubble, with no host, no other replica and no update."""
    layout, times_ms = step.layout, cluster.stage_times_ms(step)
    bubble_ms = sum(times_ms[:-1]) / layout.virtual_stages
    step_ms = max(layout.grad_accum * max(times_ms), layout.grad_accum * times_ms[-1] + bubble_ms)
    return layout.step_tokens(step.recipe.seq) / step_ms * 1e3


class PricedJob:
    """A step's kernels on a cluster, before any fitted constant."""

    def __init__(self, step: StepSchedule, cluster: Cluster) -> None:
        self.step, self.cluster = step, cluster
        work_ms = cluster.stage_times_ms(step)
        self.busiest = work_ms.index(max(work_ms))
        # That stage's launches, with their prices.
        self.launches = step.of_stage(self.busiest)
        self.prices = cluster.pricer.price(self.launches)
        burst_ms = simulate(self.launches, cluster.time_ms).wall_ms
        self.tflops_per_w = power.tflops_per_w(cluster.gpu, self.prices, burst_ms)


class TimeSpent(NamedTuple):
    """In ms, on the busiest stage. The parts add up to the step."""

    compute: float  # the kernels of both passes, with any that are run again
    communication: float  # what the step would gain from links that took no time
    bubble: float  # waiting for other stages, even with such links
    host: float  # what it would gain from a host that was never late
    optimizer: float


class PlayedJob:
    def __init__(self, job: PricedJob, constants: TrainingConstants | None = None) -> None:
        self.job, self._constants = job, constants or TrainingConstants()
        self.slowdown = power.slowdown(job.tflops_per_w, self._constants.power_loss)
        self.time_ms = power.sustained(job.cluster.time_ms, self.slowdown)
        self.step_ms = simulate(job.step.whole, self.time_ms, self.launch_ms).wall_ms

    @property
    def launch_ms(self) -> float:
        fitted = self.job.step.recipe.framework.launch_constant
        return float(getattr(self._constants, fitted) if fitted else LAUNCH_US) / 1e3

    @property
    def tokens_per_s(self) -> float:
        step = self.job.step
        return step.layout.step_tokens(step.recipe.seq) / self.step_ms * 1e3

    @property
    def timeline(self) -> Timeline[Kernel]:
        """It holds the times, and not the model that gave them."""
        cluster = self.job.cluster
        time_ms = power.sustained(dict(cluster.times_ms).__getitem__, self.slowdown)
        return Timeline(cluster.gpu.id, self.job.step.whole, time_ms, self.launch_ms)

    def _without_links_ms(self, kernel: Kernel) -> float:
        return 0.0 if kernel.ranks else self.time_ms(kernel)

    @cached_property
    def time(self) -> TimeSpent:
        """The host, the links and the other stages are taken away in turn."""
        step, compute_ms = self.job.step, self._without_links_ms
        no_host_ms = simulate(step.whole, self.time_ms).wall_ms
        no_links_ms = busy_ms = simulate(self.job.launches, compute_ms).wall_ms
        if step.layout.pp > 1:
            no_links_ms = simulate(step.whole, compute_ms).wall_ms
        update_ms = simulate(step.update(self.job.busiest).launches, compute_ms).wall_ms
        ends_ms = (busy_ms - update_ms, busy_ms, no_links_ms, no_host_ms, self.step_ms)
        # Sums in another order differ in their last bits.
        compute, busy, no_links, no_host = (min(ends_ms[at:]) for at in range(4))
        return TimeSpent(
            compute, no_host - no_links, no_links - busy, self.step_ms - no_host, busy - compute
        )

    @cached_property
    def known_error(self) -> Interval:
        """From its kernels, clock, links and host, which err apart. It lacks the step's own error.

        What is hidden now would show if it outgrew the work that hides it.
        """
        time, rows = self.time, self.job.prices.rows
        kernels, links = (
            Interval.total(parts_of((x.answer for x in some), (x.calls for x in some)))
            for some in ([x for x in rows if bool(x.kernel.ranks) == is_link] for is_link in (0, 1))
        )
        host_cost = sum(launch.host_cost * times for launch, times in counted(self.job.launches))
        # Cards differ in how much they lose at the power limit, by about half of that loss.
        lost_ms = time.compute * (1 - 1 / self.slowdown) / 2
        down_ms, up_ms = [lost_ms], [lost_ms]
        for whole, shown_ms in (
            (kernels, time.compute + time.bubble + time.optimizer),
            (links, time.communication),
            (Interval.around(host_cost * self.launch_ms, _HOST_SPREAD), time.host),
        ):
            if whole.ms:
                down_ms.append(shown_ms * (1 - whole.low_ms / whole.ms))
                # A pipeline's bubble grows with whatever slows its stages.
                beyond_ms = self.step_ms * (whole.high_ms / (self.step_ms - time.bubble) - 1)
                up_ms.append(max(shown_ms * (whole.high_ms / whole.ms - 1), beyond_ms))
        return Interval(
            self.step_ms, self.step_ms - math.hypot(*down_ms), self.step_ms + math.hypot(*up_ms)
        )

    @property
    def interval(self) -> Interval:
        return self.known_error.with_own_error(self._constants.own_factor)
