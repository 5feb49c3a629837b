"""Playing a step's schedule: how long it takes, where the time goes, and how far to trust it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import cached_property
from latpred.ops import OPS
from latpred.schedule.interval import Interval, parts_of
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import Schedule, counted
from latpred.schedule.network import Network
from latpred.schedule.pricing import PredictorLike, Pricer, Prices
from latpred.schedule.simulate import simulate
from latpred.workloads.torch.launches import LAUNCH_US
from latpred.workloads.training.constants import TrainingConstants
from latpred.workloads.training.frameworks import FSDP, NANOTRON, TRANSFORMERS, Framework
from latpred.workloads.training.pipeline import StepSchedule
from latpred.workloads.training.tape import Piece

_HOST_SPREAD = 1.5  # another host's CPU, as a factor each way
_ON_TENSOR_CORES = ("matmul", "attention")


class Cluster:
    """One kind of GPU with its network. It keeps each kernel's time, for a plan's many layouts."""

    def __init__(
        self,
        gpu: GpuSpec,
        network: Network,
        predictor: PredictorLike,
        constants: TrainingConstants = TrainingConstants(),
    ) -> None:
        self.gpu, self.network, self.constants = gpu, network, constants
        self.pricer = Pricer(gpu, "torch", predictor, network)
        self.time_ms: Callable[[Kernel], float] = functools.cache(self._time_ms)
        self.compute_ms: Callable[[Kernel], float] = functools.cache(self._compute_ms)
        self.piece_ms: Callable[[Piece], float] = functools.cache(self._piece_ms)

    def _time_ms(self, kernel: Kernel) -> float:
        time_ms = self.pricer.answer(kernel).gpu_time_ms
        if OPS[kernel.op].kind in _ON_TENSOR_CORES:
            return time_ms * self.constants.sustained_slowdown
        return time_ms

    def _compute_ms(self, kernel: Kernel) -> float:
        """As if the links took no time."""
        return 0.0 if kernel.ranks else self.time_ms(kernel)

    def _piece_ms(self, piece: Piece) -> float:
        return simulate([*piece.forward, *piece.backward], self.time_ms).wall_ms

    def launch_ms(self, framework: Framework) -> float:
        if framework in (FSDP, TRANSFORMERS):
            return LAUNCH_US / 1e3
        if framework == NANOTRON:
            return self.constants.nanotron_launch_us / 1e3
        return self.constants.megatron_launch_us / 1e3


class TimeSpent(NamedTuple):
    """In ms, on the busiest stage. The parts add up to the step."""

    compute: float  # the kernels of both passes, with any that are run again
    communication: float  # what the step would gain from links that took no time
    bubble: float  # waiting for other stages, even with such links
    host: float  # what it would gain from a host that was never late
    optimizer: float


class PlayedStep:
    def __init__(self, step: StepSchedule, cluster: Cluster) -> None:
        self.step, self.cluster = step, cluster
        self.launch_ms = cluster.launch_ms(step.recipe.framework)
        self.step_ms = simulate(step.whole, cluster.time_ms, self.launch_ms).wall_ms

    @cached_property
    def busiest(self) -> int:
        work_ms = [
            sum(count * self.cluster.piece_ms(piece) for piece, count in pieces.items())
            for pieces in self.step.stages.piece_counts
        ]
        return work_ms.index(max(work_ms))

    @cached_property
    def _own(self) -> Schedule[Kernel]:
        return self.step.of_stage(self.busiest)

    @cached_property
    def prices(self) -> Prices:
        """Of the busiest stage's kernels, in short bursts."""
        return self.cluster.pricer.price(self._own)

    @cached_property
    def time(self) -> TimeSpent:
        """Each part is what the step loses when the one before it is taken away too."""
        whole, time_ms, compute_ms = self.step.whole, self.cluster.time_ms, self.cluster.compute_ms
        no_host_ms = simulate(whole, time_ms).wall_ms
        no_links_ms = busy_ms = simulate(self._own, compute_ms).wall_ms
        if self.step.layout.pp > 1:
            no_links_ms = simulate(whole, compute_ms).wall_ms
        update_ms = simulate(self.step.updates[self.busiest].launches, compute_ms).wall_ms
        ends_ms = (busy_ms - update_ms, busy_ms, no_links_ms, no_host_ms, self.step_ms)
        # Sums in another order differ in their last bits.
        compute, busy, no_links, no_host = (min(ends_ms[at:]) for at in range(4))
        return TimeSpent(
            compute, no_host - no_links, no_links - busy, self.step_ms - no_host, busy - compute
        )

    @cached_property
    def known_error(self) -> Interval:
        """From its kernels, its links and its host, which err apart. It lacks the step's own error.

        What is hidden now would show if it outgrew the work that hides it.
        """
        time, rows = self.time, self.prices.rows
        working_ms = time.compute + time.bubble + time.optimizer
        kernels, links = (
            Interval.total(parts_of((x.answer for x in some), (x.calls for x in some)))
            for some in ([x for x in rows if bool(x.kernel.ranks) == is_link] for is_link in (0, 1))
        )
        host_ms = self.launch_ms * sum(x.host_cost * times for x, times in counted(self._own))
        host = Interval.around(host_ms, _HOST_SPREAD)
        down_ms, up_ms = [], []
        for whole, shown_ms in ((kernels, working_ms), (links, time.communication), (host, time.host)):
            if whole.ms:
                down_ms.append(shown_ms * (1 - whole.low_ms / whole.ms))
                beyond_ms = whole.high_ms - (self.step_ms - time.bubble)
                up_ms.append(max(shown_ms * (whole.high_ms / whole.ms - 1), beyond_ms))
        return Interval(
            self.step_ms, self.step_ms - math.hypot(*down_ms), self.step_ms + math.hypot(*up_ms)
        )

    @property
    def interval(self) -> Interval:
        return self.known_error.with_own_error(self.cluster.constants.own_factor)
