"""A schedule: what the host asks of its GPU, in the order that it asks.

The rules are CUDA's. A stream runs its kernels one after another, and different streams run side by
side unless a launch says what it comes `after`. One layer of a model on two streams:

    Repeat(80, [
        Launch(down_proj, COMPUTE, after=(COMMUNICATION,)),
        Launch(all_reduce, COMMUNICATION, after=(COMPUTE,)),
    ])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from latpred.schedule.kernel import Kernel

# What is launched: a `Kernel`, or in a replay one that a trace recorded.
K = TypeVar("K")


class Stream(NamedTuple):
    name: str
    rank: int = 0  # a process with a host thread of its own, such as one stage of a pipeline


COMPUTE, COMMUNICATION = Stream("compute"), Stream("communication")

# A name for the moment at which a launch or a wait ends.
Event = str | int
# A stream stands for all that was launched on it so far, and an event for its latest occurrence.
# One that has not occurred holds nothing up, as in the first round of a repeat.
After = tuple[Stream | Event, ...]


class Launch(NamedTuple, Generic[K]):
    kernel: K
    stream: Stream = COMPUTE
    after: After = ()
    host_cost: float = 0.0  # the host's work to queue it, in units of `simulate`'s `launch_ms`
    gap_ms: float = 0.0  # idle time before the kernel starts
    event: Event | None = None
    sm_share: float = 0.0  # that it takes from the compute stream, which it delays by that share


class Wait(NamedTuple):
    """The host does some work, then blocks until all of `after` has ended, as to read a value."""

    after: After = ()
    host_cost: float = 0.0
    event: Event | None = None
    rank: int = 0


class Repeat(NamedTuple, Generic[K]):
    """Layers and micro-batches stay folded, so that eighty cost little more to price than one."""

    times: int
    body: Schedule[K]


class Block(NamedTuple, Generic[K]):
    """A piece of one rank's work that is used many times, such as a layer or a pipeline's pass.

    It starts when the rank's compute stream and all of `after` have ended, and that stream then
    waits for all of it. Its `body` is written for rank 0, with streams and events of its own. An
    empty one only makes the compute stream wait, or marks where it stands with an event.
    """

    body: Schedule[K] = ()
    rank: int = 0
    after: After = ()
    event: Event | None = None


Item = Launch[K] | Wait | Repeat[K] | Block[K]
Schedule = Sequence[Item[K]]


def on_rank(launch: Launch[K], rank: int) -> Launch[K]:
    return launch._replace(stream=launch.stream._replace(rank=rank)) if rank else launch


def counted(schedule: Schedule[K], times: int = 1) -> list[tuple[Launch[K], int]]:
    """Each launch as it is written, with how often it runs."""
    found = []
    for item in schedule:
        if isinstance(item, Launch):
            found.append((item, times))
        elif isinstance(item, Repeat) and item.times:
            found += counted(item.body, times * item.times)
        elif isinstance(item, Block):
            found += [(on_rank(x, item.rank), n) for x, n in counted(item.body, times)]
    return found


def count_kernels(schedule: Schedule[Kernel]) -> dict[Kernel, int]:
    """How often each distinct kernel runs, in the order of their first launch."""
    counts: dict[Kernel, int] = {}
    for launch, times in counted(schedule):
        counts[launch.kernel] = counts.get(launch.kernel, 0) + times
    return counts


def map_launches(schedule: Schedule[K], change: Callable[[Launch[K]], Launch[K]]) -> Schedule[K]:
    changed: list[Item[K]] = []
    for item in schedule:
        if isinstance(item, Repeat | Block):
            changed.append(item._replace(body=map_launches(item.body, change)))
        else:
            changed.append(change(item) if isinstance(item, Launch) else item)
    return changed


def map_kernels(schedule: Schedule[K], change: Callable[[K], K]) -> Schedule[K]:
    return map_launches(schedule, lambda launch: launch._replace(kernel=change(launch.kernel)))
