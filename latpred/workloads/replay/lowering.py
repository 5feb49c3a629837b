"""From a trace to a schedule that plays as the trace ran, and can take other kernel times.

A trace says when things happened, and a schedule must say why. Each kernel's start is put down to
whatever came last before it: the host's launch, the kernel before it on its stream, or a kernel on
another stream. What is left over is kept as a gap. The host keeps its own time between calls, but
not the time that it spent waiting for the GPU.
"""

from __future__ import annotations

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from latpred.measurements.profiler import symbols
from latpred.measurements.profiler.events import KernelEvent
from latpred.measurements.profiler.trace import ApiCall, ProfilerStep, Trace
from latpred.schedule.launches import Event, Launch, Stream, Wait

LAUNCH_MS = 1.0  # the host's costs of these schedules are in ms already

_BLOCKS_HOST = re.compile(r"Synchronize|Free$|Memcpy(?!.*Async)")
_UNPINNED_COPY = re.compile(r"(DtoH|HtoD)(?!.*Pinned)")  # for which even an Async call waits
# The driver queues about 1,024 launches, events included. Beyond that, each call waits for room.
_FULL_QUEUE = 512
# Rules of thumb, from traces of a V100, an H100, a B200 and an MI300X.
_BACK_TO_BACK_US = 3.0  # the longest gap between two kernels that were both queued in time
_PROMPT_START_US = 30.0  # the longest from the end of a launch to its start on an idle GPU
_CLOCK_SLACK_US = 5.0  # by which the GPU's clock and the host's may differ


class RecordedKernel(NamedTuple):
    """One kernel, memcpy or memset of the trace."""

    name: str
    group: Hashable  # of those that scale alike
    measured_ms: float  # less any part in which the one before it on its stream still ran

    @property
    def label(self) -> str:
        return symbols.short_name(self.name) or "kernel"

    @property
    def details(self) -> dict[str, Any]:
        return {"kernel": self.name, "traced_us": round(self.measured_ms * 1e3, 3)}


class StepEvents(NamedTuple):
    """A step has ended when the host has left it, and its last launch on each stream has ended."""

    name: str
    start: Event
    ends: tuple[Event, ...]


class ReplaySchedule(NamedTuple):
    schedule: list[Launch[RecordedKernel] | Wait]
    steps: list[StepEvents]
    # As the trace has them.
    wall_ms: float
    steps_ms: list[float]


def step_times_ms(steps: list[StepEvents], at_ms: Mapping[Any, float]) -> list[float]:
    """A host that runs ahead starts a step early, so each counts from the end of the one before."""
    times_ms, end_ms = [], -math.inf
    for step in steps:
        start_ms = max(at_ms[step.start], end_ms)
        end_ms = max(start_ms, *(at_ms[event] for event in step.ends))
        times_ms.append(end_ms - start_ms)
    return times_ms


def lower(trace: Trace, group_of: Mapping[int, Hashable]) -> ReplaySchedule:
    """`group_of` has each kernel and copy that has a duration, by its `id`."""
    events = [event for event in (*trace.kernels, *trace.copies) if event.duration_us]
    ran = sorted(_on_streams(trace, events), key=lambda each: (each.called_us, each.start_us))
    called_us = [each.called_us for each in ran]
    steps = [step for step in trace.steps if _has_between(called_us, step.start_us, step.end_us)]
    marks = [_Mark(step, at_us) for step in steps for at_us in (step.start_us, step.end_us)]
    first_us = min(called_us[0], *(mark.at_us for mark in marks), math.inf)
    last_us = max(called_us[-1], *(mark.at_us for mark in marks), -math.inf)
    # A wait stands where it ends, so that it holds up no launch that another thread made meanwhile.
    waits = [call for call in _blocking_calls(trace, ran) if first_us < call.end_us <= last_us]
    in_order: list[tuple[float, _Mark | ApiCall | _Ran]] = [
        *((mark.at_us, mark) for mark in sorted(marks, key=lambda mark: mark.step.start_us)),
        *((call.end_us, call) for call in waits),
        *zip(called_us, ran, strict=True),
    ]
    in_order.sort(key=lambda pair: pair[0])

    builder, told_to_wait = _Builder(first_us), set(_after_stream_waits(trace))
    for _, item in in_order:
        if isinstance(item, _Ran):
            builder.launch(item, group_of[id(item.event)], item.event.correlation in told_to_wait)
        elif isinstance(item, ApiCall):
            builder.wait(item)
        else:
            builder.mark(item)
    wall_us = max(last_us, *(each.end_us for each in ran)) - first_us
    steps_ms = step_times_ms(builder.steps, builder.traced_ms)
    return ReplaySchedule(builder.schedule, builder.steps, wall_us / 1e3, steps_ms)


class _Ran(NamedTuple):
    """A kernel or a copy, in its place on its stream."""

    event: KernelEvent
    stream: Stream
    called_us: float  # when the host asked for it
    start_us: float
    end_us: float
    waited_for_host: bool


class _Mark(NamedTuple):
    """The start or the end of a step, on the host."""

    step: ProfilerStep
    at_us: float


def _has_between(sorted_us: list[float], start_us: float, end_us: float) -> bool:
    return bisect.bisect_left(sorted_us, start_us) < bisect.bisect_left(sorted_us, end_us)


def _on_streams(trace: Trace, events: Iterable[KernelEvent]) -> Iterator[_Ran]:
    def start_us_of(event: KernelEvent) -> float:
        """One that lost its time stamp is put at its launch."""
        call = trace.api_calls.get(event.correlation)
        return event.start_us or (call.at_us if call else 0.0)

    streams: dict[tuple[int | None, int | None], list[KernelEvent]] = defaultdict(list)
    for event in events:
        streams[event.device, event.stream].append(event)
    several_gpus = len({device for device, _ in streams}) > 1
    for (device, number), queue in streams.items():
        stream = Stream(f"GPU {device}, " * several_gpus + f"stream {number}")
        called_us = free_us = -math.inf
        for event in sorted(queue, key=start_us_of):
            start_us, call = start_us_of(event), trace.api_calls.get(event.correlation)
            end_us = max(start_us + event.duration_us, free_us)
            was_idle = start_us - free_us > _BACK_TO_BACK_US
            if call:
                called_us = max(called_us, min(call.at_us, start_us))
            elif was_idle:  # the trace lacks its launch, which is the likeliest cause of the gap
                called_us = start_us
            waited_for_host = was_idle and (not call or _was_late(call, event, start_us, free_us))
            # A kernel may start before the last has ended, and then adds only the rest of its time.
            yield _Ran(event, stream, called_us, max(start_us, free_us), end_us, waited_for_host)
            free_us = end_us


def _was_late(call: ApiCall, event: KernelEvent, start_us: float, free_us: float) -> bool:
    """Whether a stream that was free from `free_us` started as soon as this call let it."""
    blocks = _BLOCKS_HOST.search(call.name) or _UNPINNED_COPY.search(event.name)
    if blocks and call.at_us < free_us:  # the host waited for the stream, not the other way round
        return False
    return start_us - call.end_us <= _PROMPT_START_US


def _blocking_calls(trace: Trace, ran: list[_Ran]) -> Iterator[ApiCall]:
    """The calls in which a thread that launches kernels may wait for the GPU."""
    called_us, ends_us = [each.called_us for each in ran], sorted(each.end_us for each in ran)
    launches = (trace.api_calls.get(each.event.correlation) for each in ran)
    threads = {id(call.thread) for call in launches if call}
    unpinned = {copy.correlation for copy in trace.copies if _UNPINNED_COPY.search(copy.name)}
    for correlation, call in trace.api_calls.items():
        if id(call.thread) not in threads:
            continue
        queued = bisect.bisect(called_us, call.at_us) - bisect.bisect(ends_us, call.at_us)
        found_room = queued >= _FULL_QUEUE and _has_between(ends_us, call.at_us, call.end_us)
        if found_room or correlation in unpinned or _BLOCKS_HOST.search(call.name):
            yield call


def _after_stream_waits(trace: Trace) -> Iterator[int | None]:
    """The correlation of each thread's next launch after it told a stream to wait for another."""
    launches = {event.correlation for event in (*trace.kernels, *trace.copies)}
    threads_that_told = set()
    for correlation, call in sorted(trace.api_calls.items(), key=lambda item: item[1].at_us):
        if "StreamWaitEvent" in call.name:
            threads_that_told.add(id(call.thread))
        elif correlation in launches and id(call.thread) in threads_that_told:
            threads_that_told.remove(id(call.thread))
            yield correlation


class _End(NamedTuple):
    at_us: float
    event: int


class _Builder:
    """Takes what the host did, in order, and follows the trace's own clocks."""

    def __init__(self, first_us: float) -> None:
        self.schedule: list[Launch[RecordedKernel] | Wait] = []
        self.steps: list[StepEvents] = []
        self.traced_ms: dict[Event, float] = {}  # when the steps' events occurred in the trace
        self._first_us = self._host_us = first_us
        self._ends: dict[Stream, list[_End]] = {}  # of the launches so far

    def launch(self, ran: _Ran, group: Hashable, told_to_wait: bool) -> None:
        own = self._ends.setdefault(ran.stream, [])
        free_us = own[-1].at_us if own else -math.inf
        # A launch's way to an idle GPU is no gap: on a slower GPU it would hide behind a kernel.
        late_us = ran.start_us - _BACK_TO_BACK_US / 2
        host_cost = self._host_works_until(late_us if ran.waited_for_host else ran.called_us)
        ready_us = max(self._host_us, free_us)
        awaited = []
        if told_to_wait:
            awaited = self._last_to_end(ran.start_us, but_on=ran.stream)
        elif ran.start_us - ready_us > _BACK_TO_BACK_US:  # something that the trace does not name
            last = max(self._last_to_end(ran.start_us, but_on=ran.stream), default=None)
            awaited = [last] if last and last.at_us > ready_us else []
        gap_us = max(ran.start_us - max([ready_us, *(end.at_us for end in awaited)]), 0.0)
        kernel = RecordedKernel(ran.event.name, group, (ran.end_us - ran.start_us) / 1e3)
        after, event = tuple(end.event for end in awaited), len(self.schedule)
        self.schedule.append(Launch(kernel, ran.stream, after, host_cost, gap_us / 1e3, event))
        own.append(_End(ran.end_us, event))

    def wait(self, call: ApiCall) -> None:
        """A trace does not say which stream it was for, so it is for all that had ended by then."""
        host_cost = self._host_works_until(call.at_us)
        awaited = self._last_to_end(call.end_us + _CLOCK_SLACK_US)
        self.schedule.append(Wait(tuple(end.event for end in awaited), host_cost))
        self._host_us = max([self._host_us, *(end.at_us for end in awaited)])

    def mark(self, mark: _Mark) -> None:
        step = mark.step
        start, end = f"start at {step.start_us}", f"end at {step.end_us}"
        if mark.at_us == step.start_us:
            self.schedule.append(Wait(host_cost=self._host_works_until(mark.at_us), event=start))
            self._note(start, mark.at_us)
            return
        self.schedule.append(Wait(host_cost=self._host_works_until(mark.at_us), event=end))
        self._note(end, mark.at_us)
        last_launches = [ends[-1] for ends in self._ends.values()]
        for at_us, event in last_launches:
            self._note(event, at_us)
        self.steps.append(StepEvents(step.name, start, (end, *(x.event for x in last_launches))))

    def _note(self, event: Event, at_us: float) -> None:
        self.traced_ms[event] = (at_us - self._first_us) / 1e3

    def _host_works_until(self, at_us: float) -> float:
        """Its cost, in ms."""
        cost_us = max(at_us - self._host_us, 0.0)
        self._host_us += cost_us
        return cost_us / 1e3

    def _last_to_end(self, by_us: float, but_on: Stream | None = None) -> list[_End]:
        """On each stream, the last launch that had ended by then."""
        found = []
        for stream, ends in self._ends.items():
            if stream != but_on and (count := bisect.bisect(ends, (by_us, math.inf))):
                found.append(ends[count - 1])
        return found
