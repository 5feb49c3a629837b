"""Single events of a PyTorch profiler (Kineto) trace, in the 2021 schema and today's.

Times are in microseconds, whatever the trace's `displayTimeUnit` says.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["kernel", "memory", "launch", "op", "annotation"]

_KINDS: dict[str, Kind] = {
    "kernel": "kernel",
    "gpu_memcpy": "memory",
    "gpu_memset": "memory",
    "memcpy": "memory",
    "memset": "memory",
    "cuda_runtime": "launch",
    "cuda_driver": "launch",
    "runtime": "launch",
    "cpu_op": "op",
    "operator": "op",
    "user_annotation": "annotation",
}
_NUMBER_OR_TEXT = (int, float, str)
_LATEST_US = 1e18


class KernelEvent(NamedTuple):
    name: str
    start_us: float
    duration_us: float  # 0 where the profiler lost the timing
    grid: tuple[int, ...] | None
    block: tuple[int, ...] | None
    registers: int | None  # for each thread; AMD's profiler leaves it out
    correlation: int | None  # shared with the runtime call that launched it
    external_id: int | None = None  # shared with the innermost operator that was running
    device: int | None = None
    stream: int | None = None


def event_kind(raw: Mapping[str, Any]) -> Kind | None:
    """What a complete event is; None for flows, Python frames and metadata."""
    category = raw.get("cat")
    if raw.get("ph", "X") != "X" or not isinstance(category, str):
        return None
    return _KINDS.get(category.lower())


def arguments(raw: Mapping[str, Any]) -> dict[str, Any]:
    args = raw.get("args")
    return args if isinstance(args, dict) else {}


def whole(value: Any) -> int | None:
    """An id or a size, also where a tool has rewritten it as 12.0 or "12"."""
    if value is None or type(value) is int:
        return value
    number = _finite(value)
    return int(number) if number is not None and number.is_integer() else None


def count(value: Any) -> int | None:
    """A whole number that a device can have of something."""
    number = whole(value)
    return number if number and 0 < number < 2**63 else None


def _finite(value: Any) -> float | None:
    if not isinstance(value, _NUMBER_OR_TEXT):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def external_id(args: Mapping[str, Any]) -> int | None:
    """Zero stands for no operator."""
    return whole(args.get("External id", args.get("external id"))) or None


def microseconds(value: Any) -> float:
    """A time stamp or duration; 0 if it is missing or not a finite number."""
    if type(value) in (float, int) and abs(value) < _LATEST_US:  # nearly always, so it comes first
        return float(value)
    return _finite(value) or 0.0


def _extent(value: Any) -> tuple[int, ...] | None:
    if not (value and isinstance(value, list)):
        return None
    sizes = tuple([whole(size) or 0 for size in value])
    return sizes if min(sizes) > 0 and max(sizes) < 2**63 else None


def device_event(raw: Mapping[str, Any], name: str) -> KernelEvent:
    """A kernel, a memcpy or a memset."""
    args = arguments(raw)
    return KernelEvent(
        name=name,
        start_us=microseconds(raw.get("ts")),
        duration_us=max(microseconds(raw.get("dur")), 0.0),
        grid=_extent(args.get("grid")),
        block=_extent(args.get("block")),
        registers=whole(args.get("registers per thread")),
        correlation=whole(args.get("correlation")),
        external_id=external_id(args),
        device=whole(args.get("device")),
        stream=whole(args.get("stream", raw.get("tid"))),
    )
