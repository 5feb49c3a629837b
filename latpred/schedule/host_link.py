"""Copies between the host and a GPU. No source times them, so the figures are rules of thumb."""

from __future__ import annotations

from latpred.core.gpu_spec import GpuSpec
from latpred.predicting.prediction import Bound
from latpred.schedule.interval import Interval
from latpred.schedule.kernel import Kernel

# One direction of 16 lanes, by PCIe generation.
_PCIE_3_GBS, _PCIE_4_GBS, _PCIE_5_GBS = 16.0, 32.0, 64.0
_PINNED_SHARE = 0.8  # of that rate, which packets' headers leave
# The driver stages pageable memory through a pinned buffer, at the pace of one core's memcpy.
_PAGEABLE_GBS = 12.0
_FLOOR_MS = 2e-3
_SPREAD = 1.6


def host_link_gbs(gpu: GpuSpec) -> float:
    """A card that reaches its peers over PCIe states the rate. Others have their generation's."""
    if gpu.link_gbs and (gpu.link or "").startswith("PCIe"):
        return gpu.link_gbs
    if gpu.supports("fp8"):
        return _PCIE_5_GBS
    return _PCIE_4_GBS if gpu.supports("bf16") else _PCIE_3_GBS


def host_copy(kernel: Kernel, gpu: GpuSpec) -> tuple[Interval, Bound]:
    """The time of a kernel whose `pricing` is "link"."""
    rate_gbs = _PINNED_SHARE * host_link_gbs(gpu)
    if not dict(kernel.shape)["pinned"]:
        rate_gbs = min(rate_gbs, _PAGEABLE_GBS)
    moving_ms = kernel.bytes / rate_gbs / 1e6
    bound: Bound = "memory" if moving_ms > _FLOOR_MS else "launch"
    return Interval.around(_FLOOR_MS + moving_ms, _SPREAD), bound
