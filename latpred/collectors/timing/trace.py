"""From a profiler trace to the kernels of each timed call."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from latpred.collectors.timing.sampling import Samples
from latpred.measurements.profiler import events as kineto
from latpred.measurements.profiler.events import KernelEvent

Event = Mapping[str, Any]


def _device_work(events: Sequence[Event]) -> list[KernelEvent]:
    """The trace's kernels, and its memsets and copies as kernels without a grid."""
    work = (event for event in events if kineto.event_kind(event) in ("kernel", "memory"))
    return [kineto.device_event(event, str(event.get("name", ""))) for event in work]


def kernels_by_span(
    events: Sequence[Event], spans: Sequence[Event]
) -> tuple[list[list[KernelEvent]], list[range]]:
    """The kernels launched in each span of host time, and the orphans.

    Spans must be in order, and not overlap. A kernel belongs to the span in which it was launched,
    because it runs later, and on another clock. An orphan is a kernel whose launch is not in the
    trace. It is given as the spans that it may belong to.
    """
    launched_us: dict[int | None, float] = {}
    op_started_us: dict[int | None, float] = {}
    for event in events:
        kind, args = kineto.event_kind(event), kineto.arguments(event)
        if kind == "launch":
            launched_us[kineto.whole(args.get("correlation"))] = float(event["ts"])
        elif kind == "op" or event.get("cat") == "user_annotation":
            op_started_us[kineto.external_id(args)] = float(event["ts"])
    launched_us.pop(None, None)
    op_started_us.pop(None, None)

    starts_us = [span["ts"] for span in spans]
    found: list[list[KernelEvent]] = [[] for _ in spans]
    orphans = []
    numbers = sorted(filter(None, launched_us))

    def possible_spans(correlation: int | None) -> range:
        """Launches are numbered in order, so it lies between the two with the nearest numbers."""
        if correlation is None:
            return range(len(spans))
        at = bisect.bisect(numbers, correlation)
        after_us = launched_us[numbers[at - 1]] if at else -math.inf
        before_us = launched_us[numbers[at]] if at < len(numbers) else math.inf
        first = max(bisect.bisect(starts_us, after_us) - 1, 0)
        return range(first, bisect.bisect(starts_us, before_us))

    for kernel in sorted(_device_work(events), key=lambda k: k.start_us):
        host_us = launched_us.get(kernel.correlation, op_started_us.get(kernel.external_id))
        if host_us is None:
            orphans.append(possible_spans(kernel.correlation))
            continue
        at = bisect.bisect_right(starts_us, host_us) - 1
        if at >= 0 and host_us <= starts_us[at] + spans[at]["dur"]:
            found[at].append(kernel)
    return found, orphans


def read_samples(events: Sequence[Event], labels: Sequence[str]) -> list[Samples | None]:
    """For each label, the summed device time of each call that `record_function(label)` marks.

    A label's samples are None where the trace has lost too much of them to be trusted.
    """
    calls: dict[str, list[list[KernelEvent]]] = {label: [] for label in labels}
    # A label also appears on the device's timeline, as a gpu_user_annotation.
    spans = [e for e in events if e.get("cat") == "user_annotation" and e.get("name") in calls]
    spans.sort(key=lambda span: span["ts"])
    launched, orphans = kernels_by_span(events, spans)
    for span, kernels in zip(spans, launched, strict=True):
        calls[span["name"]].append(kernels)
    # A label whose kernels are orphans would look fast.
    doubts = Counter(name for places in orphans for name in {spans[at]["name"] for at in places})
    return [_summed(own) if 2 * doubts[name] < len(own) else None for name, own in calls.items()]


def _summed(calls: list[list[KernelEvent]]) -> Samples | None:
    """The time of each call that ran the usual kernels; None if fewer than half did."""
    # The profiler can lose records. A call that lacks one of its kernels would look fast.
    names = [tuple(k.name for k in call if k.duration_us > 0) for call in calls]
    counts = Counter(filter(None, names))
    usual = max(counts, key=lambda sequence: (counts[sequence], len(sequence)), default=())
    if 2 * counts[usual] < max(len(calls), 1):
        return None
    whole = [call for call, sequence in zip(calls, names, strict=True) if sequence == usual]
    kernels = [
        {"name": k.name, "grid": k.grid, "block": k.block, "registers": k.registers}
        | {"time_ms": k.duration_us / 1e3}
        for k in whole[-1]
    ]
    return Samples([sum(k.duration_us for k in call) / 1e3 for call in whole], kernels=kernels)
