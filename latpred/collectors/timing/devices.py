"""The processor or the GPU that a worker runs on."""

from __future__ import annotations

import os
import platform
import re
import sys
from abc import ABC, abstractmethod
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from latpred.collectors.messages import CUDA, Device, DeviceError
from latpred.collectors.timing import nvml
from latpred.collectors.timing.sampling import Clock
from latpred.collectors.timing.timers import EventTimer, HostTimer, ProfilerTimer, Timer
from latpred.core.catalog import CPU
from latpred.core.version import VERSION

_ASSUMED_CPU_CACHE_MB = 32.0
_MAX_CPU_CACHE_MB = 128.0  # a server's last level is shared out among its cores


class Target(ABC):
    """The device that a harness times kernels on."""

    device: Device
    timers: tuple[type[Timer], ...]  # in order of preference
    flush_bytes: int  # reading this much empties the last cache level
    conditions: dict[str, Any]  # stored with every row
    warnings: list[str]

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device.kind)

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def release_memory(self) -> None:  # noqa: B027
        """Hand back what the allocator has cached, for other processes or a larger shape."""

    def clock(self) -> Clock | None:
        return None

    def other_processes(self) -> int:
        """How many share the device with this one, as far as it can tell."""
        return 0


def _versions() -> dict[str, Any]:
    versions = {"latpred": VERSION, "python": platform.python_version()}
    triton = {found.version for found in metadata.distributions(name="triton")}
    return versions | {"torch": str(torch.__version__), "triton": next(iter(triton), None)}


def _system_value(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match.group(1) if match else None


def _cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the host's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _cpu_device(ordinal: int) -> Device:
    name = _system_value("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    cache_kb = _system_value("/sys/devices/system/cpu/cpu0/cache/index3/size", r"(\d+)K")
    cache_mb = int(cache_kb) / 1024 if cache_kb else _ASSUMED_CPU_CACHE_MB
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    mem_gb = memory_bytes / 2**30
    return Device(CPU, ordinal, name, mem_gb, cache_mb, host=platform.node(), host_cores=_cores())


class Cpu(Target):
    def __init__(self, ordinal: int) -> None:
        self.device = _cpu_device(ordinal)
        self.timers = (HostTimer,)
        self.flush_bytes = int(2 * min(self.device.cache_mb, _MAX_CPU_CACHE_MB) * 2**20)
        self.conditions = {"versions": _versions(), "threads": torch.get_num_threads()}
        self.warnings = []

    def free_bytes(self) -> int:
        available_kb = _system_value("/proc/meminfo", r"MemAvailable:\s*(\d+)")
        # Half, because running a host out of memory harms more than this worker.
        return int(int(available_kb) * 1024 if available_kb else self.device.mem_gb * 2**30) // 2

    def synchronize(self) -> None:
        """CPU kernels have finished when they return."""


def _architecture(card: Any) -> str:
    if torch.version.hip:
        return str(card.gcnArchName).partition(":")[0]  # without features such as xnack
    return f"{card.major}.{card.minor}"


def cuda_devices() -> list[Device]:
    """The visible GPUs in CUDA's order. No context is made on any of them."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None and torch.version.hip is None:
            raise DeviceError(
                f"CUDA is missing: PyTorch {torch.__version__} was built without it.\n"
                "On a machine with a GPU, install a CUDA build of torch "
                "(pytorch.org/get-started); here, `--device cpu` works."
            )
        raise DeviceError(
            "No CUDA GPU is visible to PyTorch.\n"
            "Check the driver with nvidia-smi, CUDA_VISIBLE_DEVICES and, in a container, `--gpus`."
        )
    every = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        Device(
            CUDA,
            ordinal,
            card.name or _architecture(card),  # ROCm has no name for some cards
            card.total_memory / 2**30,
            card.L2_cache_size / 2**20,
            card.multi_processor_count,
            _architecture(card),
            str(card.uuid),
            platform.node(),
            _cores(),
        )
        for ordinal, card in enumerate(every)
    ]


def _cudnn_version() -> int | None:
    cudnn: Any = torch.backends.cudnn
    try:
        version: int | None = cudnn.version()
    except RuntimeError:  # a mismatched library, which only one SDPA backend needs
        return None
    return version


class Cuda(Target):
    def __init__(self, ordinal: int) -> None:
        visible = cuda_devices()
        if ordinal >= len(visible):
            raise DeviceError(
                f"There is no GPU {ordinal}. Give --index from 0 to {len(visible) - 1}, or all."
            )
        self.device = visible[ordinal]
        self.timers = (ProfilerTimer, EventTimer)
        # L2 does not evict in strict order of age, so one pass of its own size is not enough.
        self.flush_bytes = int(4 * self.device.cache_mb * 2**20)
        self._monitor = monitor = nvml.Monitor(self.device.uuid)
        load_percent = monitor.load_percent()
        torch.cuda.set_device(ordinal)
        self.synchronize()  # makes the context
        others = monitor.other_processes()

        self.warnings = []
        if monitor.problem:
            self.warnings.append(f"Clocks and throttling are not recorded: {monitor.problem}.")
        if load_percent or others:
            self.warnings.append(
                f"{self.device} is busy (load {load_percent}%, other processes: {others}). "
                "Times may come out long; use an idle GPU if you can."
            )
        libraries = {"cuda": torch.version.cuda or torch.version.hip, "cudnn": _cudnn_version()}
        self.conditions = {
            "versions": _versions() | libraries | {"driver": monitor.driver_version()},
            "power_limit_w": monitor.power_limit_w(),
            "busy_at_start": bool(load_percent or others),
        }

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info()[0]

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def clock(self) -> Clock | None:
        return self._monitor.clock()

    def other_processes(self) -> int:
        return self._monitor.other_processes()
