"""Playing a schedule: a kernel starts once the host has queued it, its stream is free, and all that
it comes after has ended. Overlap, a pipeline's bubble and a slow host all follow from that rule.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple

from latpred.schedule.launches import (
    COMPUTE,
    Block,
    Event,
    Item,
    K,
    Launch,
    Repeat,
    Schedule,
    Stream,
    Wait,
    on_rank,
)

_HOST_BOUND_SHARE = 0.1  # of the wall time, that a host must add for a step to be bound by it

# When each stream is next free, and when each event last occurred, in ms.
Clocks = defaultdict[Stream | Event, float]
Advances = Mapping[Stream | Event, float]  # by how much each clock moved in a round of a repeat


class Played(NamedTuple):
    wall_ms: float  # from the host's first work until all is done
    clocks: Clocks  # at the end


class Span(NamedTuple, Generic[K]):
    """When one launch ran."""

    launch: Launch[K]
    queued_ms: float
    start_ms: float
    end_ms: float


class _Delays(NamedTuple):
    """The longest paths through a block: from where its GPU or its host starts, to where one ends.

    Playing takes only sums and maxima, so these four give its ends exactly, however it starts.
    """

    gpu_to_gpu_ms: float
    host_to_gpu_ms: float
    host_to_host_ms: float
    gpu_to_host_ms: float  # minus infinity, unless the host waits for the GPU


def simulate(
    schedule: Iterable[Item[K]],
    time_ms: Callable[[K], float],
    launch_ms: float = 0.0,
    watch: Callable[[Span[K]], object] | None = None,
) -> Played:
    """Play a schedule from time 0.

    Args:
        time_ms: Each kernel's own time.
        launch_ms: The host's time for one unit of `host_cost`. 0 is a host that is never late.
        watch: Called for every launch in turn, which unfolds the repeats.
    """
    clocks: Clocks = defaultdict(float)
    _Player(time_ms, launch_ms, watch).play(schedule, clocks)
    return Played(max(clocks.values(), default=0.0), clocks)


def is_host_bound(schedule: Schedule[K], time_ms: Callable[[K], float], wall_ms: float) -> bool:
    """Whether a host that is never late would take a good part off `wall_ms`."""
    return wall_ms - simulate(schedule, time_ms).wall_ms > _HOST_BOUND_SHARE * wall_ms


@dataclasses.dataclass(frozen=True, slots=True)
class _Player(Generic[K]):
    time_ms: Callable[[K], float]
    launch_ms: float
    watch: Callable[[Span[K]], object] | None
    # By the id of a block's body, which is kept with them so that no other takes its id.
    delays: dict[int, tuple[_Delays, Schedule[K]]] = dataclasses.field(default_factory=dict)

    def play(self, schedule: Iterable[Item[K]], clocks: Clocks) -> None:
        for item in schedule:
            if isinstance(item, Launch):
                kernel, stream, after, host_cost, gap_ms, event, sm_share = item
                host = _host_of(stream.rank)
                queued_ms = clocks[host] = clocks[host] + host_cost * self.launch_ms
                ready_ms = queued_ms if queued_ms > clocks[stream] else clocks[stream]
                for other in after:
                    if clocks[other] > ready_ms:
                        ready_ms = clocks[other]
                end_ms = clocks[stream] = ready_ms + gap_ms + self.time_ms(kernel)
                if event is not None:
                    clocks[event] = end_ms
                if sm_share:
                    compute = _compute_of(stream.rank)
                    taken_ms = sm_share * (end_ms - ready_ms)
                    clocks[compute] = max(clocks[compute], queued_ms) + taken_ms
                if self.watch:
                    self.watch(Span(item, queued_ms, ready_ms + gap_ms, end_ms))
            elif isinstance(item, Block):
                self._block(item, clocks)
            elif isinstance(item, Wait):
                self._wait(item, clocks)
            else:
                self._repeat(item, clocks)

    def _block(self, block: Block[K], clocks: Clocks) -> None:
        body, rank, after, event = block
        host, stream = _host_of(rank), _compute_of(rank)
        host_ms, gpu_ms = clocks[host], clocks[stream]
        for other in after:
            if clocks[other] > gpu_ms:
                gpu_ms = clocks[other]
        if body and (watch := self.watch):

            def watch_on_rank(span: Span[K]) -> object:
                return watch(span._replace(launch=on_rank(span.launch, rank)))

            inner = dataclasses.replace(self, watch=watch_on_rank)
            clocks[host], gpu_ms = inner.play_alone(body, host_ms, gpu_ms)
        elif body:
            (gpu_gpu, host_gpu, host_host, gpu_host), _ = self.delays.get(
                id(body)
            ) or self._find_delays(body)
            clocks[host] = max(host_ms + host_host, gpu_ms + gpu_host)
            gpu_ms = max(gpu_ms + gpu_gpu, host_ms + host_gpu)
        clocks[stream] = gpu_ms
        if event is not None:
            clocks[event] = gpu_ms

    def play_alone(self, body: Schedule[K], host_ms: float, gpu_ms: float) -> tuple[float, float]:
        """When the host has queued a block, and when all of it is done."""
        clocks: Clocks = defaultdict(lambda: gpu_ms, {_host_of(0): host_ms, COMPUTE: gpu_ms})
        self.play(body, clocks)
        return clocks[_host_of(0)], max(clocks.values())

    def _find_delays(self, body: Schedule[K]) -> tuple[_Delays, Schedule[K]]:
        """Play it twice: from an idle GPU, and with a host that is too far ahead to be late."""
        host_host_ms, host_gpu_ms = self.play_alone(body, 0.0, 0.0)
        gpu_host_ms, gpu_gpu_ms = self.play_alone(body, -host_host_ms - 1, 0.0)
        waits = gpu_host_ms >= 0
        delays = _Delays(gpu_gpu_ms, host_gpu_ms, host_host_ms, gpu_host_ms if waits else -math.inf)
        return self.delays.setdefault(id(body), (delays, body))

    def _wait(self, wait: Wait, clocks: Clocks) -> None:
        host = _host_of(wait.rank)
        arrived_ms = clocks[host] + wait.host_cost * self.launch_ms
        clocks[host] = max([arrived_ms, *(clocks[other] for other in wait.after)])
        if wait.event is not None:
            clocks[wait.event] = clocks[host]

    def _repeat(self, repeat: Repeat[K], clocks: Clocks) -> None:
        """Round by round, until the rounds have settled into a rhythm that lasts to the end.

        A beat of that rhythm is usually one round. A pipeline's may be as many as it has stages.
        """
        body, rounds_left = repeat.body, repeat.times
        history: list[Clocks] = []
        seen: dict[tuple[float, ...], int] = {}  # the last round that moved the clocks by so much
        while rounds_left > 2 and not self.watch:
            history.append(clocks.copy())
            self.play(body, clocks)
            rounds_left -= 1
            moves = tuple(round(x, 6) for x in _advances(history[-1], clocks).values())
            beat, seen[moves] = len(history) - seen.get(moves, 0), len(history)
            if 2 * beat > min(len(history), rounds_left):
                continue
            advances = _advances(history[-beat], clocks)
            is_steady = _agree(advances, _advances(history[-2 * beat], history[-beat]))
            if is_steady and self._skip([*body] * beat, clocks, advances, rounds_left // beat):
                rounds_left %= beat
                break
        for _ in range(rounds_left):
            self.play(body, clocks)

    def _skip(self, body: Schedule[K], clocks: Clocks, advances: Advances, rounds: int) -> bool:
        """Move the clocks on by `rounds` more like the last two, if they would all be alike.

        They may not be: a slow host can be about to use up its lead. So the last of them is played
        as a check. That is enough, because a round is made of sums and maxima, and so is convex in
        the clocks: if the last round lies on the extrapolated line, so do all before it.
        """

        def after(count: int) -> Clocks:
            moved = {x: at_ms + count * advances[x] for x, at_ms in clocks.items()}
            return defaultdict(clocks.default_factory, moved)

        last = after(rounds - 1)
        self.play(body, last)
        if not _agree(last, after(rounds)):
            return False
        clocks.update(last)
        return True


@functools.cache
def _host_of(rank: int) -> Stream:
    """A host does one thing after another, as a stream does."""
    return Stream("host", rank)


@functools.cache
def _compute_of(rank: int) -> Stream:
    return COMPUTE._replace(rank=rank)


def _advances(before: Clocks, after: Clocks) -> Advances:
    return {name: at_ms - before[name] for name, at_ms in after.items()}


def _agree(these: Advances, those: Advances) -> bool:
    return these.keys() == those.keys() and all(math.isclose(these[x], those[x]) for x in these)
