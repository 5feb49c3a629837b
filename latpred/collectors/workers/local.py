"""A worker on this machine: one subprocess, and for batches a few more on the same device."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from latpred.collectors import messages
from latpred.collectors.messages import Device, DeviceError, Result, Retry, TimingJob, failure
from latpred.collectors.workers import turns
from latpred.collectors.workers.process import PEAKS_TIMEOUT_S, NoAnswer, Restartable, WorkerProcess


class LocalWorker(messages.Worker):
    """Construction returns at once; `wait_ready` waits for torch."""

    def __init__(self, kind: str, ordinal: int) -> None:
        self._address = (kind, ordinal)
        self._lock = threading.Lock()
        self._closed = False
        self._first = Restartable(kind, ordinal)
        self._companions: list[Restartable] | None = None  # until the first batch

    def wait_ready(self) -> None:
        greeting = self._first.greeting()
        self.device, self.warnings = Device(*greeting["device"]), greeting["warnings"]
        self._conditions = greeting["conditions"]

    def _company(self) -> dict[str, Any]:
        """What a request says so that our own processes are not taken for someone else's."""
        if not self._companions:
            return {}
        at_start = {key: value for key, value in self._conditions.items() if key == "busy_at_start"}
        return {"companions": len(self._companions), "conditions": at_start}

    def _with_device(self, result: Result) -> Result:
        result.detail.setdefault("device", self.device._asdict())
        return result

    def measure(self, job: TimingJob, timeout_s: float) -> Result:
        process = self._first.running()
        try:
            result = Result(*process.ask(job._asdict() | self._company(), timeout_s)["result"])
        except NoAnswer as error:
            result = failure(error.kind, str(error))
        if messages.breaks_process(result):
            process.kill()
        return self._with_device(result)

    def _team(self, size: int) -> list[WorkerProcess]:
        """Up to `size` running processes. A GPU in exclusive mode lets in only the first."""
        first = self._first.running()
        with self._lock:
            if self._closed:
                raise DeviceError("The worker is closed.")
            if self._companions is None:
                self._companions = [Restartable(*self._address) for _ in range(size - 1)]
        running = {}
        for companion in self._companions:
            with contextlib.suppress(DeviceError):
                running[companion] = companion.running()
            if companion not in running:
                companion.close()
        self._companions = list(running)
        return [first, *running.values()]

    def measure_batch(
        self, jobs: Sequence[TimingJob], timeout_s: float, processes: int
    ) -> list[Result | Retry]:
        answers = turns.measure(self._team(processes), jobs, timeout_s, self._company())
        return [self._with_device(each) if isinstance(each, Result) else each for each in answers]

    def peaks(self) -> dict[str, float]:
        return dict(self._first.running().require({}, PEAKS_TIMEOUT_S)["peaks"])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for each in (self._first, *(self._companions or ())):
                each.close()
