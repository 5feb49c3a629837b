"""The GPUs of a trace that the recorded figures settle, for importing and replaying alike."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from latpred.core import catalog, device_properties
from latpred.core.device_properties import DeviceProperties
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.measurements.profiler.trace import Trace
from latpred.measurements.readers.gpu_names import gpu_id
from latpred.measurements.tables import files


def settled(
    path: Path,
    trace: Trace,
    devices: Iterable[int | None],
    stated: GpuSpec | str | None,
    flag: str,
    notes: list[str],
) -> dict[int | None, GpuSpec | str]:
    """The GPU of each of these devices, but for those that are left to their names.

    `stated` is the GPU that the user gave with `flag`.
    """
    found: dict[int | None, GpuSpec | str] = {}
    for device in devices:
        try:
            gpu = _gpu(trace.device(device), stated, flag, notes)
        except QueryError as error:
            if not stated:
                fix = f"Pass {flag} with a name or a spec file."
                raise files.fault(path, None, f"{error}. {fix}") from error
            gpu = stated
        if gpu:
            found[device] = gpu
    notes[:] = dict.fromkeys(notes)
    return found


def _gpu(
    device: DeviceProperties, stated: GpuSpec | str | None, flag: str, notes: list[str]
) -> GpuSpec | str | None:
    gpu = device_properties.identify(device)
    if gpu is None or gpu == stated:
        return gpu
    if device.is_nameless and stated:
        if not (isinstance(stated, GpuSpec) and device.allow(stated)):
            notes.append(f"Check {flag}: the trace's figures are those of {gpu.id}.")
        return stated
    if stated:
        notes.append(f"The trace ran on {gpu.id}, so {flag} {gpu_id(stated)} was not used for it.")
    elif device.is_nameless or gpu != catalog.identify(device.name):
        notes.append(f"The trace's GPU was read as {gpu.id}, from {device.describe()}.")
    return gpu


def capability_notes(trace: Trace, gpu: object, flag: str) -> list[str]:
    """A warning if the GPU that the user names with `flag` is not of the trace's architecture."""
    if not (isinstance(gpu, GpuSpec) and gpu.vendor == "nvidia" and gpu.compute_capability):
        return []
    ran_on = sorted({d.architecture.partition(".")[0] for d in trace.devices.values()} - {""})
    if not ran_on or gpu.compute_capability.partition(".")[0] in ran_on:
        return []
    return [
        f"Check {flag}: the trace ran on compute capability {ran_on[0]}.x, and "
        f"{gpu.id} has {gpu.compute_capability}."
    ]
