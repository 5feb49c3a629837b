"""A batch on several processes that share one device, from the caller's side.

Most of what a new shape costs is on the host: the library plans it, and the check computes its
reference. So each process gets a part of the batch, and takes it through three stages.

check  Build each shape, run it once and check its output. All processes at once.
time   Build it again and sample it, under one profiler. One process at a time; the others wait.
read   Turn the profiler's trace into results. All processes at once.

A process names each shape before it touches it, and waits for the device before it names the next.
That pins a crash, a hang or a ruined context on one shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any

from latpred.collectors.messages import (
    DeviceError,
    Result,
    Retry,
    TimingJob,
    breaks_process,
    failure,
)
from latpred.collectors.workers.process import NoAnswer, WorkerProcess

PROFILER_TIMEOUT_S = 120.0  # for starting the profiler or reading it, which is no shape's time


class _Part:
    """One process's share of a batch."""

    def __init__(self, process: WorkerProcess, jobs: Sequence[TimingJob], timeout_s: float) -> None:
        self._process = process
        self._timeout_s = timeout_s
        self._ended = False
        self._answers: dict[int, Result | Retry] = {}
        # Unless one shape is to blame, the same batch would fail in the same way for ever.
        self._unsettled = Retry.ALONE
        self.jobs = jobs

    def answer(self, at: int) -> Result | Retry:
        return self._answers.get(at, self._unsettled)

    def do(self, request: Mapping[str, Any]) -> None:
        """Take the process through one stage, unless an earlier one has ended it."""
        unsent: dict[str, Any] | None = dict(request)
        at = None
        while not self._ended:
            try:
                line = self._process.ask(
                    unsent, PROFILER_TIMEOUT_S if at is None else self._timeout_s
                )
            except NoAnswer as error:
                self._ended = True
                if at is not None:
                    self._settle(at, failure(error.kind, str(error)))
                return
            except DeviceError:
                # As from a profiler that cannot start. If the device is gone, that shows alone too.
                self._ended = True
                self._process.kill()
                return
            unsent, at = None, line.get("at")
            for place, fields in line.get("results", ()):
                self._settle(place, Result(*fields))
            if "done" in line:
                return

    def _settle(self, at: int, result: Result) -> None:
        # The other processes hold memory too, so this shape may yet fit.
        crowded = result.detail.get("failure") == "out_of_memory"
        self._answers[at] = Retry.ALONE if crowded else result
        if breaks_process(result):
            self._ended = True
            self._unsettled = Retry.IN_BATCH
            self._process.kill()


def measure(
    processes: Sequence[WorkerProcess],
    jobs: Sequence[TimingJob],
    timeout_s: float,
    sharing: Mapping[str, Any],
) -> list[Result | Retry]:
    """An answer for each job. `timeout_s` is for one stage of a job. Processes get `sharing`."""
    count = min(len(processes), len(jobs))
    parts = [_Part(processes[at], jobs[at::count], timeout_s) for at in range(count)]
    with futures.ThreadPoolExecutor(count) as pool:
        list(
            pool.map(lambda part: part.do({**sharing, "stage": "check", "jobs": part.jobs}), parts)
        )
        for part in parts:
            part.do({"stage": "time"})
        list(pool.map(lambda part: part.do({"stage": "read"}), parts))
    return [parts[at % count].answer(at // count) for at in range(len(jobs))]
