"""Workers on a Ray cluster: an actor for each device, which runs the usual worker subprocess."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from latpred.collectors.messages import (
    CUDA,
    Device,
    DeviceError,
    Result,
    Retry,
    TimingJob,
    Worker,
    failure,
)
from latpred.collectors.workers import batches, local, process

_CONNECT_TIMEOUT_S = 5.0
_SCHEDULE_TIMEOUT_S = 60.0  # for a device that another job holds
_SLACK_S = 60.0  # between an actor's own limits and giving up on its node
_POLL_S = 0.1
_MAX_CPU_ACTORS = 4  # for each node, where they share one memory bus
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _Actor:
    """The half of a worker that runs on the cluster."""

    def ping(self) -> None:
        """Answers once Ray has found it a device."""

    def start(self, kind: str, ordinal: int) -> tuple[Device, list[str]]:
        # Ray shows an actor its own GPU alone.
        self._worker = local.LocalWorker(kind, 0 if kind == CUDA else ordinal)
        self._worker.wait_ready()
        return self._worker.device._replace(ordinal=ordinal), self._worker.warnings

    def measure(self, job: TimingJob, timeout_s: float) -> Result:
        return self._worker.measure(job, timeout_s)

    def measure_batch(
        self, jobs: Sequence[TimingJob], timeout_s: float, processes: int
    ) -> list[Result | Retry]:
        return self._worker.measure_batch(jobs, timeout_s, processes)

    def peaks(self) -> dict[str, float]:
        return self._worker.peaks()


class _ActorLost(DeviceError):
    """The actor or its node is gone, as opposed to the subprocess that it looks after."""


class RayWorker(Worker):
    """A worker on one device of one node. It replaces its actor if that is lost."""

    def __init__(self, ray: Any, node_id: str, kind: str, ordinal: int) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._ray = ray
        self._address = (kind, ordinal)
        self._factory = ray.remote(_Actor).options(
            num_gpus=int(kind == CUDA),
            num_cpus=int(kind != CUDA),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        self._lock = threading.Lock()  # Ray must not be called once `close` has returned
        self._closed = False
        self._launch()

    def _launch(self) -> None:
        with self._open():
            self._actor = self._factory.remote()
            self._scheduled = self._actor.ping.remote()
            self._started = self._actor.start.remote(*self._address)
        self._schedule_by = time.monotonic() + _SCHEDULE_TIMEOUT_S

    @contextlib.contextmanager
    def _open(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise DeviceError("The worker is closed.")
            yield

    def _get(self, reference: Any, timeout_s: float) -> Any:
        errors = self._ray.exceptions
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                with self._open():
                    return self._ray.get(reference, timeout=_POLL_S)
            except errors.GetTimeoutError:
                if time.monotonic() > deadline:
                    raise _ActorLost("Its Ray actor did not answer. Is the device free?") from None
                time.sleep(0.01)  # lets `close` take the lock
            except errors.RayTaskError as error:
                raise DeviceError(str(error.cause)) from None
            except errors.RayError as error:
                missing = "No module named" in str(error)
                cause = "cannot import latpred on its node" if missing else "is gone"
                raise _ActorLost(f"Its Ray actor {cause} ({type(error).__name__}).") from None

    def _call(self, method: str, timeout_s: float, *args: Any) -> Any:
        with self._open():
            reference = getattr(self._actor, method).remote(*args)
        return self._get(reference, timeout_s + process.START_TIMEOUT_S + _SLACK_S)

    def wait_ready(self) -> None:
        self._get(self._scheduled, self._schedule_by - time.monotonic())
        self.device, self.warnings = self._get(self._started, process.START_TIMEOUT_S + _SLACK_S)

    def _replace_actor(self) -> None:
        before = self.device
        with self._open():
            self._ray.kill(self._actor)
        self._launch()
        self.wait_ready()
        after, self.device = self.device, before
        if (after.name, after.sms) != (before.name, before.sms):
            raise DeviceError(f"Its Ray actor came back on another kind of GPU, {after.name}.")

    def measure(self, job: TimingJob, timeout_s: float) -> Result:
        # One lost actor may be preemption. Two on one shape, on a node that lives, is the shape.
        for _ in range(2):
            try:
                result: Result = self._call("measure", timeout_s, job, timeout_s)
                return result
            except _ActorLost:
                self._replace_actor()
        return failure("crash", "Two Ray actors in a row were lost while measuring it.")

    def measure_batch(
        self, jobs: Sequence[TimingJob], timeout_s: float, processes: int
    ) -> list[Result | Retry]:
        # Each process may meet one shape that hangs, and they time one after another.
        patience_s = (processes + 1) * timeout_s + batches.PROFILER_TIMEOUT_S
        try:
            return list(self._call("measure_batch", patience_s, jobs, timeout_s, processes))
        except _ActorLost:
            # Nothing says which shape was running. Alone, one that does it again gets the blame.
            self._replace_actor()
            return [Retry.ALONE] * len(jobs)

    def peaks(self) -> dict[str, float]:
        return dict(self._call("peaks", process.PEAKS_TIMEOUT_S))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._ray.kill(self._actor)


def _check_address(address: str) -> str | None:
    """The address's host, once something answers there. Ray itself would retry for minutes."""
    if address == "auto":
        return None
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        # Given "local" or nothing, Ray would start a cluster of its own, open to the network.
        raise DeviceError(f"--ray {address!r} must be a running cluster's HOST:PORT, or auto.")
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise DeviceError(
            f"No Ray cluster answers at {address} ({error}). Check it with `ray status`."
        ) from error
    return host


@contextlib.contextmanager
def connected(address: str, kind: str) -> Iterator[list[RayWorker]]:
    """A worker for each GPU of the cluster, or for the CPU a few for each node."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    host = _check_address(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if host in _LOOPBACK:
        # Or Ray swaps in the address that routes to a public DNS server. Read as it is imported.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError as error:
        raise DeviceError("--ray needs Ray. Install it with: pip install 'latpred[ray]'") from error
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"Cannot join the Ray cluster at {address}: {cause}") from error
    try:
        yield _workers(ray, kind)
    finally:
        ray.shutdown()


def _workers(ray: Any, kind: str) -> list[RayWorker]:
    workers = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        gpus, cpus = (int(node["Resources"].get(name, 0)) for name in ("GPU", "CPU"))
        count = gpus if kind == CUDA else min(cpus, _MAX_CPU_ACTORS)
        workers += [RayWorker(ray, node["NodeID"], kind, ordinal) for ordinal in range(count)]
    if not workers:
        wanted = "GPU" if kind == CUDA else "CPU"
        raise DeviceError(f"The Ray cluster has no {wanted}. Add a node that has one.")
    return workers
