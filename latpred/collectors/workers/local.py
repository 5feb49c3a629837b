"""A worker on this machine: one subprocess, and for batches a few more on the same device."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from latpred.collectors.messages import (
    Device,
    DeviceError,
    Result,
    Retry,
    TimingJob,
    Worker,
    breaks_process,
    failure,
)
from latpred.collectors.workers import batches
from latpred.collectors.workers.process import PEAKS_TIMEOUT_S, NoAnswer, WorkerProcess

_FIRST = 0  # the process that times lone shapes. The others are its companions.


class LocalWorker(Worker):
    """Construction returns at once; `wait_ready` waits for torch."""

    def __init__(self, kind: str, ordinal: int) -> None:
        self._address = (kind, ordinal)
        self._lock = threading.Lock()  # so that no process starts once `close` has returned
        self._closed = False
        self._processes = {_FIRST: WorkerProcess(kind, ordinal)}
        self._has_started_companions = False

    def wait_ready(self) -> None:
        greeting = self._processes[_FIRST].greeting()
        self.device, self.warnings = Device(*greeting["device"]), greeting["warnings"]
        self._busy_at_start = greeting["conditions"].get("busy_at_start")

    def measure(self, job: TimingJob, timeout_s: float) -> Result:
        process = self._running(_FIRST)
        try:
            result = Result(*process.ask({"job": job} | self._sharing(), timeout_s)["result"])
        except NoAnswer as error:
            result = failure(error.kind, str(error))
        if breaks_process(result):
            process.kill()
        return self._with_device(result)

    def measure_batch(
        self, jobs: Sequence[TimingJob], timeout_s: float, processes: int
    ) -> list[Result | Retry]:
        running = [self._running(_FIRST), *self._companions(processes - 1)]
        answers = batches.measure(running, jobs, timeout_s, self._sharing())
        return [self._with_device(each) if isinstance(each, Result) else each for each in answers]

    def peaks(self) -> dict[str, float]:
        return dict(self._running(_FIRST).require({}, PEAKS_TIMEOUT_S)["peaks"])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise DeviceError("The worker is closed.")
            yield

    def _running(self, number: int) -> WorkerProcess:
        """That process once it is ready, started again if it has ended."""
        with self._while_open():
            if self._processes[number].child.poll() is not None:
                self._processes[number].kill()  # closes its pipe
                self._processes[number] = WorkerProcess(*self._address)
        self._processes[number].greeting()
        return self._processes[number]

    def _companions(self, count: int) -> list[WorkerProcess]:
        """Up to `count` further processes. A GPU in exclusive mode lets in only the first."""
        with self._while_open():
            if not self._has_started_companions:
                self._has_started_companions = True
                for number in range(1, count + 1):
                    self._processes[number] = WorkerProcess(*self._address)
        running = []
        for number in sorted(self._processes.keys() - {_FIRST}):
            try:
                running.append(self._running(number))
            except DeviceError:
                with self._lock:
                    self._processes.pop(number).kill()
        return running

    def _sharing(self) -> dict[str, Any]:
        """What a request says so that our own processes are not taken for someone else's."""
        if len(self._processes) == 1:
            return {}
        return {"companions": len(self._processes) - 1, "busy_at_start": self._busy_at_start}

    def _with_device(self, result: Result) -> Result:
        result.detail.setdefault("device", self.device._asdict())
        return result
