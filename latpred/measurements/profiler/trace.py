"""A whole trace: its operators, nested as they called each other, and the kernels they launched."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from latpred.core.device_properties import DeviceProperties
from latpred.measurements.profiler import events
from latpred.measurements.profiler.events import KernelEvent

# Time stamps are floats near 1e15 or whole microseconds, so the ends of a child can stick out.
_SLACK_US = 0.5
_MOST_CALLERS = 64  # that are searched, outwards from an operator


@dataclasses.dataclass(slots=True, eq=False)
class Inputs:
    """An operator's arguments as recorded. Equal ones are one object, and are compared as such."""

    sizes: Any
    types: Any
    values: Any  # of the scalars, from torch 2.1 on
    strides: Any

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> Inputs:
        """From an event's arguments, in today's schema or that of 2021."""
        sizes = args.get("Input Dims") or args.get("Input dims")
        return cls(sizes, *map(args.get, ("Input type", "Concrete Inputs", "Input Strides")))


@dataclasses.dataclass(slots=True, eq=False)
class Operator:
    name: str
    id: int | None
    line: int
    start_us: float
    end_us: float
    inputs: Inputs
    parent: Operator | None = None

    def callers(self) -> Iterator[Operator]:
        """Itself, the operator that called it, and so on outwards."""
        operator: Operator | None = self
        for _ in range(_MOST_CALLERS):
            if operator is None:
                return
            yield operator
            operator = operator.parent


class ApiCall(NamedTuple):
    """A call of CUDA's or HIP's API."""

    name: str
    thread: list[Operator]
    at_us: float
    end_us: float

    def running_operator(self) -> Operator | None:
        before = bisect.bisect_right(self.thread, self.at_us, key=lambda op: op.start_us)
        started = self.thread[before - 1].callers() if before else ()
        return next((op for op in started if self.at_us <= op.end_us), None)


class ProfilerStep(NamedTuple):
    """The host's time between two calls of the profiler's `step`."""

    name: str
    start_us: float
    end_us: float


@functools.lru_cache(4096)
def _storable(name: str) -> str:
    """One copy of each name, without the lone surrogates that JSON can spell."""
    return name.encode(errors="replace").decode()


def _name(raw: Mapping[str, Any]) -> str:
    return _storable(str(raw.get("name") or ""))


class Trace:
    """Give it each event with `add`, then call `finish`."""

    def __init__(self) -> None:
        self.kernels: list[KernelEvent] = []
        self.copies: list[KernelEvent] = []  # memcpys and memsets, which are no kernels
        self.devices: dict[int | None, DeviceProperties] = {}
        self.threads: dict[str, list[Operator]] = {}  # each in order of start, once finished
        self.api_calls: dict[int | None, ApiCall] = {}  # by correlation
        self.launching_processes: set[str] = set()
        self.steps: list[ProfilerStep] = []
        self._by_id: dict[int | None, Operator] = {}
        self._inputs: dict[str, Inputs] = {}

    def add(self, raw: Mapping[str, Any], line: int) -> None:
        kind = events.event_kind(raw)
        if kind is None:
            return
        if kind in ("kernel", "memory"):
            event = events.device_event(raw, _name(raw))
            (self.kernels if kind == "kernel" else self.copies).append(event)
            return
        name, args, start_us = _name(raw), events.arguments(raw), events.microseconds(raw.get("ts"))
        end_us = start_us + events.microseconds(raw.get("dur"))
        if name.startswith("ProfilerStep#"):  # an annotation, or in old traces an operator
            self.steps.append(ProfilerStep(name, start_us, end_us))
        if kind == "annotation":
            return
        thread = self.threads.setdefault(f"{raw.get('pid')}/{raw.get('tid')}", [])
        if kind == "launch":
            self.launching_processes.add(str(raw.get("pid")))
            call = ApiCall(name, thread, start_us, end_us)
            self.api_calls[events.whole(args.get("correlation"))] = call
            return
        ident = events.external_id(args)
        operator = Operator(name, ident, line, start_us, end_us, self._shared_inputs(args))
        thread.append(operator)
        self._by_id[ident] = operator

    def _shared_inputs(self, args: Mapping[str, Any]) -> Inputs:
        """A model repeats a few shapes, so one copy of each keeps a long trace small."""
        inputs = Inputs.of(args)
        key = repr((inputs.sizes, inputs.types, inputs.values, inputs.strides))
        return self._inputs.setdefault(key, inputs)

    def add_device(self, raw: Mapping[str, Any]) -> None:
        major, minor = (events.whole(raw.get(key)) for key in ("computeMajor", "computeMinor"))
        capability = "" if major is None else f"{major}.{minor or 0}"
        sms, memory_bytes = (events.count(raw.get(key)) for key in ("numSms", "totalGlobalMem"))
        device = DeviceProperties(_name(raw), capability, sms, memory_bytes)
        self.devices[events.whole(raw.get("id"))] = device

    def finish(self) -> None:
        self._by_id.pop(None, None)
        self.api_calls.pop(None, None)
        for operators in self.threads.values():
            _nest(operators)

    def device(self, device: int | None) -> DeviceProperties:
        """Cards that are all alike also stand for a device that the trace does not list."""
        if known := self.devices.get(device):
            return known
        kinds = {(d.name, d.architecture, d.sms): d for d in self.devices.values()}
        return kinds.popitem()[1] if len(kinds) == 1 else DeviceProperties()

    def launcher(self, kernel: KernelEvent) -> Operator | None:
        """The innermost operator that was running when the kernel was launched.

        The kernel's External id names it, except for launches through the driver, which lack one,
        and in releases that wrote the correlation there. The launch's time and thread settle those.
        """
        named = self._by_id.get(kernel.external_id)
        if not (launch := self.api_calls.get(kernel.correlation)):
            return named
        if named and named.start_us - _SLACK_US <= launch.at_us <= named.end_us + _SLACK_US:
            return named
        unnamed = kernel.external_id == kernel.correlation
        return launch.running_operator() or (None if unnamed else named)

    def launchers_of_lost_kernels(self) -> Iterator[Operator]:
        """The operators that launched a kernel which the profiler did not record."""
        recorded = {event.correlation for event in (*self.kernels, *self.copies)}
        for correlation, launch in self.api_calls.items():
            lost = "LaunchKernel" in launch.name and correlation not in recorded
            if lost and (operator := launch.running_operator()):
                yield operator


def _nest(operators: list[Operator]) -> None:
    """Sort one thread's operators, and link each to the one that called it."""
    operators.sort(key=lambda op: (op.start_us, -op.end_us))
    open_now: list[Operator] = []
    for operator in operators:
        while open_now and not _encloses(open_now[-1], operator):
            open_now.pop()
        operator.parent = open_now[-1] if open_now else None
        open_now.append(operator)


def _encloses(outer: Operator, inner: Operator) -> bool:
    twins = (outer.name, outer.start_us, outer.end_us) == (inner.name, inner.start_us, inner.end_us)
    return inner.start_us < outer.end_us and inner.end_us <= outer.end_us + _SLACK_US and not twins
