"""Which GPU a device is: a listed one, one described before, or a new one."""

from __future__ import annotations

from collections.abc import Iterable

from latpred.collectors.messages import Device, Worker
from latpred.core import catalog, device_properties
from latpred.core.device_properties import DeviceProperties
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError


def _has_name(spec: GpuSpec, device: Device) -> bool:
    return device.name.casefold() in map(str.casefold, (spec.id, *spec.device_names))


def _by_figures(device: Device) -> GpuSpec | None:
    """The listed GPU with the device's architecture, SMs and memory, unless its name is unknown."""
    memory_bytes = round(device.mem_gb * 2**30)
    figures = DeviceProperties(device.name, device.compute_capability, device.sms, memory_bytes)
    try:
        spec = device_properties.identify(figures)
    except QueryError:
        return None
    is_listed = any(_has_name(listed, device) for listed in catalog.listed_gpus().values())
    return spec if figures.is_nameless or is_listed else None


def known_spec(device: Device) -> GpuSpec | None:
    """The spec with the driver's exact name and the same SM count.

    A short name is not enough, and nor is the name alone: a MIG slice may bear its board's. The
    figures choose among the boards that share a name, and stand in for a name that says nothing.
    """

    def first(specs: Iterable[GpuSpec]) -> GpuSpec | None:
        return next((x for x in specs if _has_name(x, device) and x.sms == device.sms), None)

    if listed := first(catalog.listed_gpus().values()):
        return _by_figures(device) or listed
    return first(catalog.user_gpus().values()) or _by_figures(device)


def gpu_id(device: Device) -> str:
    """The label of the device's rows."""
    if device.kind == catalog.CPU:
        return catalog.CPU
    if spec := known_spec(device):
        return spec.id
    taken = catalog.find_gpu(device.name) is not None
    return f"{device.name} {device.sms}SM" if taken else device.name


def describe(worker: Worker) -> GpuSpec:
    """Measure an unlisted GPU's peaks, and store them with its properties as its spec."""
    device = worker.device
    properties = {
        "id": gpu_id(device),
        "vendor": "amd" if device.compute_capability.startswith("gfx") else "nvidia",
        "compute_capability": device.compute_capability,
        "sms": device.sms,
        "l2_mb": device.cache_mb,
        "mem_gb": device.mem_gb,
        "device_names": (device.name,),
    }
    spec = GpuSpec.from_dict(properties | worker.peaks())
    catalog.save_gpu(spec)
    return spec
