"""A trace's kernels in groups that did the same work, ready to be priced on any GPU."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from latpred.core.device_properties import DeviceProperties, listed_like
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements.profiler import kernel_names, symbols
from latpred.measurements.profiler.events import KernelEvent
from latpred.measurements.profiler.trace import Inputs, Trace
from latpred.measurements.readers.found import Options
from latpred.measurements.readers.gpu_names import known_gpu
from latpred.measurements.readers.torch_traces import (
    recorded_calls,
    trace_calls,
    trace_file,
    trace_gpus,
)
from latpred.measurements.tables import files
from latpred.ops import OPS
from latpred.ops.aten.registry import Match, Unusable
from latpred.ops.query import check_shape
from latpred.workloads.replay.lowering import ReplaySchedule, lower

# Before torch fused it, this ran as several elementwise kernels, which a trace shows one by one.
_DECOMPOSED_OPS = ("aten::rms_norm",)
DEVICE_COPY, HOST_COPY = "device copy", "host copy"  # the groups of memcpys and memsets
_FLAG = "--recorded-on"
_HOST_COPIES = ("HtoD", "DtoH", "HtoH", "PtoP")
# A grid with a block for at most this share of the SMs is bound by latency, not by throughput.
_SMALL_GRID_SHARE = 0.5
_NOTED_OVERLAP = 0.05  # of the kernels' time
_LONGEST_MS = 1e9  # eleven days


@dataclasses.dataclass(frozen=True, eq=False)
class Shaped:
    """A call whose ops are known. Like calls are one object, and are compared as such."""

    operator: str
    matches: list[Match]
    kernels: tuple[str, ...]
    gpu: GpuSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Unshaped:
    """One kernel, of which little more than its name is known. Like ones are one object too."""

    operator: str  # empty if none launched it
    kernel: str
    small_grid: bool
    reason: str  # why its shape is unknown
    gpu: GpuSpec


@dataclasses.dataclass
class Recording:
    """Each group has the time of each of its calls, in ms."""

    path: Path
    shaped: dict[Shaped, list[float]]
    unshaped: dict[Unshaped, list[float]]
    gpus: list[GpuSpec]
    kernels: int
    measured_ms: float
    device_copies_ms: list[float]  # memcpys within the GPU, and memsets
    host_copies_ms: float
    lowered: ReplaySchedule
    has_shapes: bool  # false if it was profiled without record_shapes
    notes: list[str]

    @property
    def dtypes(self) -> set[str]:
        """The dtypes that its calls record, or that its kernels' names show."""
        recorded = {match.dtype for group in self.shaped for match in group.matches}
        named = {kernel_names.dtype(group.kernel) for group in self.unshaped}
        return set(filter(None, recorded | named))


def _unknown_gpu(path: Path, device: DeviceProperties) -> Exception:
    name, alike = device.name, [gpu.id for gpu in listed_like(device)]
    cause = f"the catalog lacks its GPU, {name!r}" if name else "it names no GPU"
    hint = f" Cards with its figures: {', '.join(alike)}." if alike else ""
    fix = "Pass --recorded-on (recorded_on= in Python) with a name or a spec file."
    return files.fault(path, None, f"{cause}. {fix}{hint}")


def _gpus(
    path: Path, trace: Trace, stated: GpuSpec | None, notes: list[str]
) -> dict[int | None, GpuSpec]:
    """The spec of each device that ran a kernel."""
    devices = dict.fromkeys(kernel.device for kernel in trace.kernels)
    known = trace_gpus.settled(path, trace, devices, stated, _FLAG, notes)
    gpus = {}
    for device in devices:
        name = trace.device(device).name
        gpu = known.get(device) or known_gpu(name, Options(gpu=stated), notes, _FLAG) or stated
        if not isinstance(gpu, GpuSpec):
            raise _unknown_gpu(path, trace.device(device))
        gpus[device] = gpu
    if len(gpus) > 1:
        notes.append(
            f"The trace has kernels of {len(gpus)} GPUs, and the kernel times add them all up."
        )
    notes += trace_gpus.capability_notes(trace, stated, _FLAG)
    return gpus


def _priceable(operator: str, inputs: Inputs, kernels: tuple[str, ...]) -> list[Match] | str:
    """The call's ops, or why its shape is unknown."""
    try:
        found = recorded_calls.matches(operator, inputs, kernels)
        for at, each in enumerate(found):
            if each.dtype is None:  # of mixed dtypes, where the input's decides the kernel
                found[at] = each = each._replace(dtype=recorded_calls.first_dtype(inputs))
            if not each.has_modelled_dtype:
                return f"dtype {each.dtype}"
            check_shape(OPS[each.op], each.shape, str(each.dtype))
    except (Unusable, QueryError) as error:
        return str(error)
    return found


def _overlap_ms(kernels: list[KernelEvent]) -> float:
    """By how much the kernels' sum exceeds the time for which their GPUs were busy."""
    overlap_us = 0.0
    busy_until_us: dict[int | None, float] = defaultdict(lambda: -math.inf)
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_us):
        end_us, busy_us = kernel.start_us + kernel.duration_us, busy_until_us[kernel.device]
        overlap_us += max(min(end_us, busy_us) - kernel.start_us, 0.0)
        busy_until_us[kernel.device] = max(busy_us, end_us)
    return overlap_us / 1e3


def _timing_notes(trace: Trace, measured_ms: float) -> list[str]:
    notes = []
    if untimed := sum(not kernel.duration_us for kernel in trace.kernels):
        notes.append(f"{untimed:,} kernels have no duration in the trace, and count as none.")
    if (share := _overlap_ms(trace.kernels) / measured_ms) >= _NOTED_OVERLAP:
        notes.append(
            f"{share:.0%} of the kernel time overlapped another kernel. Wall time counts it once."
        )
    return notes


def _groups(
    trace: Trace, gpus: dict[int | None, GpuSpec]
) -> tuple[dict[Shaped, list[float]], dict[Unshaped, list[float]], dict[int, Hashable]]:
    """The times of each group's calls, and each kernel's group, by the kernel's `id`."""
    group_of_kernel: dict[int, Hashable] = {}
    shaped: dict[Shaped, list[float]] = defaultdict(list)
    unshaped: dict[Unshaped, list[float]] = defaultdict(list)
    alike: dict[object, Shaped] = {}
    unshaped_group = functools.cache(Unshaped)

    @functools.cache
    def group_of(
        name: str, inputs: Inputs, kernels: tuple[str, ...], device: int | None
    ) -> Shaped | str:
        found, gpu = _priceable(name, inputs, kernels), gpus[device]
        if isinstance(found, str):
            return found
        return alike.setdefault(
            (name, repr(found), kernels, gpu), Shaped(name, found, kernels, gpu)
        )

    for operator, kernels, reason in trace_calls.calls(trace, _DECOMPOSED_OPS):
        if operator:
            names = tuple(kernel.name for kernel in kernels)
            group = group_of(operator.name, operator.inputs, names, kernels[0].device)
            if isinstance(group, Shaped) and not reason:
                shaped[group].append(sum(kernel.duration_us for kernel in kernels) / 1e3)
                group_of_kernel |= dict.fromkeys(map(id, kernels), group)
                continue
            reason = group if isinstance(group, str) else reason
        for kernel in (kernel for kernel in kernels if kernel.duration_us):
            gpu = gpus[kernel.device]
            small = math.prod(kernel.grid or [gpu.sms]) <= _SMALL_GRID_SHARE * gpu.sms
            key = unshaped_group(operator.name if operator else "", kernel.name, small, reason, gpu)
            group_of_kernel[id(kernel)] = key
            unshaped[key].append(kernel.duration_us / 1e3)
    return shaped, unshaped, group_of_kernel


@trace_file.without_cycle_collection()
def record(path: Path, recorded_on: GpuSpec | None) -> Recording:
    """Read a trace. `recorded_on` stands in for an unnamed or unlisted GPU."""
    trace = trace_file.load(path)
    measured_ms = sum(kernel.duration_us for kernel in trace.kernels) / 1e3
    if not 0 < measured_ms < _LONGEST_MS:
        raise files.fault(path, None, "its kernels have no durations that can be true.")
    notes: list[str] = []
    gpus = _gpus(path, trace, recorded_on, notes)
    shaped, unshaped, group_of = _groups(trace, gpus)
    copies_ms: dict[str, list[float]] = {DEVICE_COPY: [], HOST_COPY: []}
    for copy in (copy for copy in trace.copies if copy.duration_us):
        group = HOST_COPY if any(way in copy.name for way in _HOST_COPIES) else DEVICE_COPY
        group_of[id(copy)] = group
        copies_ms[group].append(copy.duration_us / 1e3)
    return Recording(
        path=path,
        shaped=shaped,
        unshaped=unshaped,
        gpus=list(dict.fromkeys(gpus.values())),
        kernels=len(trace.kernels),
        measured_ms=measured_ms,
        device_copies_ms=copies_ms[DEVICE_COPY],
        host_copies_ms=sum(copies_ms[HOST_COPY]),
        lowered=lower(trace, group_of),
        has_shapes=any(op.inputs.sizes for thread in trace.threads.values() for op in thread),
        notes=[*dict.fromkeys(notes), *_timing_notes(trace, measured_ms)],
    )


def is_communication(group: Unshaped) -> bool:
    kind = kernel_names.kind(group.kernel)
    return kind == "collective" or (kind is None and symbols.communicates(group.operator))
