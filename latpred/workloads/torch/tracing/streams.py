"""CUDA's streams and events, for a trace: they put its nodes in order, and run nothing."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from latpred.schedule.launches import COMPUTE
from latpred.workloads.torch.graph import Node
from latpred.workloads.torch.tracing.patches import replaced


class Streams:
    """The nodes that are recorded so far, and the stream that takes the next."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.current = self.default = Stream(self, COMPUTE.name)
        self._events, self._numbers = itertools.count(), itertools.count(1)

    def launch(self, node: Node, stream: Stream | None = None) -> None:
        stream = stream or self.current
        if stream.awaited or stream is not self.default:
            node = node._replace(stream=stream.name, after=tuple(sorted(stream.awaited)))
            stream.awaited = set()
        stream.last = self.nodes, len(self.nodes)
        self.nodes.append(node)

    def events_of(self, stream: Stream) -> set[int]:
        """Those that have all occurred once the stream has done what it was given so far."""
        if stream.last is None:
            return set(stream.awaited)
        nodes, at = stream.last
        if (event := nodes[at].event) is None:
            event = next(self._events)
            nodes[at] = nodes[at]._replace(event=event)
        return {event, *stream.awaited}

    def block_host(self, events: set[int] | None = None) -> None:
        """Until those events have occurred, or else until the current stream is idle."""
        if self.nodes:
            events = self.events_of(self.current) if events is None else events
            last = self.nodes[-1]
            self.nodes[-1] = last._replace(then_awaits=(*last.then_awaits, *sorted(events)))

    def new_stream(self, *_: Any, **__: Any) -> Stream:
        return Stream(self, f"stream {next(self._numbers)}")

    @contextlib.contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        before = self.current
        self.current = stream if isinstance(stream, Stream) else before
        try:
            yield
        finally:
            self.current = before

    def device_module(self) -> Any:
        """The part of `torch.cuda` that a step calls."""
        return types.SimpleNamespace(
            Stream=self.new_stream,
            Event=lambda *_, **__: Event(self),
            stream=self.using,
            current_stream=lambda *_, **__: self.current,
            default_stream=lambda *_, **__: self.default,
            synchronize=lambda *_, **__: self.block_host(),
            current_device=lambda: 0,
            empty_cache=lambda: None,
        )

    @contextlib.contextmanager
    def in_place_of_cudas(self) -> Iterator[None]:
        ours = self.device_module()
        with contextlib.ExitStack() as stack:
            # torch finds a device's streams by the name of its type.
            stack.enter_context(mock.patch.object(torch, "meta", ours, create=True))
            for name, function in vars(ours).items():
                theirs = getattr(torch.cuda, name)
                # A class stays one, for isinstance and annotations.
                owner, name = (
                    (theirs, "__new__") if isinstance(theirs, type) else (torch.cuda, name)
                )
                stack.enter_context(replaced(owner, name, function))
            if hasattr(torch, "accelerator"):  # from torch 2.6
                stack.enter_context(replaced(torch.accelerator, "synchronize", ours.synchronize))
            for owner, names in (
                (torch.cuda.nvtx, ("range_push", "range_pop", "mark")),
                (torch.cuda, ("set_device", "reset_peak_memory_stats")),
                (torch.cuda.device, ("__init__", "__enter__", "__exit__")),
            ):
                for name in names:
                    stack.enter_context(replaced(owner, name, lambda *_, **__: None))
            yield


class Stream:
    def __init__(self, streams: Streams, name: str) -> None:
        self._streams, self.name = streams, name
        self.last: tuple[list[Node], int] | None = None  # where its latest node is
        self.awaited: set[int] = set()  # the events that its next node comes after
        self._entered: list[Stream] = []

    def wait_event(self, event: Event | None) -> None:
        self.awaited |= event.stands_for if event else set()

    def wait_stream(self, other: Stream) -> None:
        if other is not self:
            self.awaited |= self._streams.events_of(other)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._streams)
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._streams.block_host(self._streams.events_of(self))

    def __enter__(self) -> Stream:
        self._entered.append(self._streams.current)
        self._streams.current = self
        return self

    def __exit__(self, *_: object) -> None:
        self._streams.current = self._entered.pop()


class Event:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self.stands_for: set[int] = set()

    def record(self, stream: Stream | None = None) -> None:
        self.stands_for = self._streams.events_of(stream or self._streams.current)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._streams.current).wait_event(self)

    def synchronize(self) -> None:
        self._streams.block_host(self.stands_for)

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Event) -> float:
        """A trace has no clock, but a program may divide by this."""
        return 1.0
