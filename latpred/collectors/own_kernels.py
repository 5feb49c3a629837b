"""Time a user's own kernel in this process: the function that runs it cannot go to a worker."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from latpred.collectors.messages import INSTALL_TORCH, DeviceError, Result
from latpred.collectors.workers import identity
from latpred.core.catalog import CPU

if TYPE_CHECKING:
    from latpred.collectors.timing.devices import Target


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise DeviceError(f"PyTorch is missing. {INSTALL_TORCH}")


def _current_ordinal() -> int:
    _require_torch()
    import torch

    if not torch.cuda.is_available():
        raise DeviceError("this process has no CUDA device")
    return torch.cuda.current_device()


def current_gpu() -> str:
    """The id of the current CUDA device."""
    ordinal = _current_ordinal()
    from latpred.collectors.timing import devices

    return identity.gpu_id(devices.cuda_devices()[ordinal])


@functools.cache
def _target(ordinal: int | None) -> Target:
    from latpred.collectors.timing import devices

    return devices.Cpu(0) if ordinal is None else devices.Cuda(ordinal)


def time_here(build: Callable[[], Callable[[], Any]], gpu: str, cache: str) -> Result:
    """Time the function that `build` returns, as the collector times its own, but unchecked."""
    _require_torch()
    if gpu != CPU and (current := current_gpu()) != gpu:
        raise DeviceError(f"the current CUDA device is a {current}, and not a {gpu}")
    from latpred.collectors.benchmarks.base import Variant
    from latpred.collectors.timing.harness import Sampler

    run = build()
    if not callable(run):
        raise DeviceError("measure must return a function that runs the kernel once")
    sampler = Sampler(_target(None if gpu == CPU else _current_ordinal()))
    run()  # it may compile or autotune, which would be all of the warm-up
    prepare = sampler.flush_cache if cache == "cold" else lambda: None
    return sampler.time_fastest([Variant(run, {})], prepare)
