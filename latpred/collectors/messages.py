"""What a worker and its caller tell each other. All of it travels as JSON."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from latpred.errors import LatpredError
from latpred.ops.query import Query

CUDA = "cuda"

INSTALL_TORCH = "Install it with: pip install 'latpred[collect]'"


class DeviceError(LatpredError):
    """A device that cannot be measured on, or not any longer."""


class Device(NamedTuple):
    """A device as its driver describes it."""

    kind: str  # "cpu" or "cuda"
    ordinal: int
    name: str
    mem_gb: float
    cache_mb: float  # the last level
    sms: int = 0
    compute_capability: str = ""
    uuid: str = ""
    host: str = ""
    host_cores: int = 1

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal} ({self.name}) on {self.host}"


class TimingJob(NamedTuple):
    """A query with what only the caller's registries can say of it."""

    query: Query
    module: str  # of its benchmark
    needed_bytes: float


class Result(NamedTuple):
    """One query's timing, or with a `reason`, why there is none."""

    gpu_time_ms: float | None
    detail: dict[str, Any]
    timer: str | None = None
    kernel: str | None = None
    reason: str | None = None


def failure(kind: str, reason: str) -> Result:
    return Result(None, {"failure": kind}, reason=reason)


def breaks_process(result: Result) -> bool:
    """Whether the process that gave this may be broken, and must be replaced.

    One that raised an exception is whole if its device still answers, which the worker has checked.
    """
    return result.detail.get("failure") in ("device_error", "wrong_output", "crash", "timeout")


class Retry(enum.Enum):
    """What to do with a query that a batch did not settle, through no known fault of the query."""

    IN_BATCH = enum.auto()  # another query ended the batch
    ALONE = enum.auto()  # it needs more memory than its share, or the batch's trace was no use


class Worker(Protocol):
    """Measures on one device, here or elsewhere. It raises DeviceError once it cannot go on."""

    device: Device
    warnings: list[str]

    def wait_ready(self) -> None:
        """Wait until it has started, and set `device` and `warnings`."""

    def measure(self, job: TimingJob, timeout_s: float) -> Result: ...

    def measure_batch(
        self, jobs: Sequence[TimingJob], timeout_s: float, processes: int
    ) -> list[Result | Retry]:
        """An answer for each job, from that many processes. `timeout_s` is for each job."""

    def peaks(self) -> dict[str, float]:
        """Measured rates, under the names of GpuSpec's fields."""

    def close(self) -> None:
        """Stop at once, even while another thread is in `measure`."""
