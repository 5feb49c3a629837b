"""The subprocess that runs kernels: `python -m latpred.collectors.workers.serve KIND ORDINAL|list`.

It greets with its device, then answers each line of JSON on standard input with one line, or a
batch's stage with lines up to one with the key "done". An answer with the key "error" is its last.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from latpred.collectors.benchmarks import REGISTRY
from latpred.collectors.messages import (
    CUDA,
    INSTALL_TORCH,
    DeviceError,
    Result,
    TimingJob,
    breaks_process,
    failure,
)
from latpred.ops.query import Query

if TYPE_CHECKING:
    from latpred.collectors.timing.harness import Harness

_MAX_REASON_CHARACTERS = 300

Value = TypeVar("Value")


class _Caller:
    """The process that started this one, at the other end of standard input and output."""

    def __init__(self) -> None:
        # Libraries print to standard output, so the answers get a descriptor of their own.
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._requests: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in sys.stdin:
            self._requests.put(line)
        # The caller is gone, perhaps by SIGKILL. Free the GPU even in the middle of a kernel.
        os._exit(0)

    def receive(self) -> dict[str, Any]:
        return dict(json.loads(self._requests.get()))

    def send(self, message: dict[str, Any]) -> None:
        print(json.dumps(message), file=self._answers, flush=True)

    def wait_for_next_stage(self) -> None:
        self.send({"done": True})
        self.receive()


def _first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:_MAX_REASON_CHARACTERS].rstrip(".")


def _job(query: list[Any], module: str, needed_bytes: float) -> TimingJob:
    """A job from its JSON, which has made lists of the tuples, with its benchmark imported."""
    # Not among the shape's failures: a missing module must not be stored against every shape.
    importlib.import_module(module)
    asked = Query(*query)
    if asked.op not in REGISTRY:
        raise DeviceError(f"{module} must import the module that registers {asked.op}.")
    return TimingJob(asked._replace(values=tuple(asked.values)), module, needed_bytes)


def _attempt(harness: Harness, step: Callable[[], Value]) -> Value | Result:
    """What `step` gives, or why it failed, with the device ready for another shape if it can be."""
    from latpred.collectors.benchmarks.failures import failure_kind

    try:
        return step()
    except Exception as error:
        kind = failure_kind(error)
        words = type(error).__name__ if kind == "error" else kind.replace("_", " ").capitalize()
        result = failure(kind, f"{words}: {_first_line(error)}.")
    # Outside the handler, whose traceback holds the shape's tensors.
    if not breaks_process(result):
        try:
            harness.target.synchronize()  # a library may report a fault as a refusal
            harness.target.release_memory()
        except RuntimeError as error:
            return failure("device_error", f"Device error: {_first_line(error)}.")
    return result


def _with_conditions(result: Result, harness: Harness) -> Result:
    result.detail.update(harness.target.conditions, device=harness.target.device._asdict())
    return result


def _measure(harness: Harness, job: TimingJob) -> Result:
    result = _attempt(harness, lambda: harness.measure(job.query, job.needed_bytes))
    return _with_conditions(result, harness)


def _each(
    harness: Harness, step: Callable[[Query], Value], queries: Mapping[int, Query], caller: _Caller
) -> dict[int, Value]:
    """What `step` gives for each query, by its place in the batch. Failures go to the caller."""
    values = {}
    for at, query in queries.items():
        caller.send({"at": at})  # the shape to blame, should this process crash or hang
        value = _attempt(harness, functools.partial(step, query))
        if isinstance(value, Result):
            caller.send({"at": None, "results": [(at, _with_conditions(value, harness))]})
            if breaks_process(value):
                break
        else:
            values[at] = value
    caller.send({"at": None})
    return values


def _measure_batch(harness: Harness, jobs: list[TimingJob], caller: _Caller) -> None:
    """The three stages that `batches` describes. A job that gets no answer is tried again."""
    import torch

    from latpred.collectors.timing.harness import TimedBatch

    if harness.target.device.kind == CUDA:
        torch.set_num_threads(1)  # for the references: every process computes its own at once
    most_bytes = harness.most_bytes_in_batch()
    queries = {at: job.query for at, job in enumerate(jobs) if job.needed_bytes <= most_bytes}
    can_batch = _each(harness, harness.check_for_batch, queries, caller)
    queries = {at: query for at, query in queries.items() if can_batch.get(at)}
    caller.wait_for_next_stage()

    batch = TimedBatch(harness)
    _each(harness, batch.sample, queries, caller)
    caller.wait_for_next_stage()

    places = {query: at for at, query in queries.items()}
    results = [(places[q], _with_conditions(each, harness)) for q, each in batch.finish().items()]
    caller.send({"results": results, "done": True})


def _serve(kind: str, ordinal: str, caller: _Caller) -> None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        # The caller has checked that it is installed.
        cause = f"PyTorch cannot be imported: {_first_line(error)}."
        raise DeviceError(f"{cause}\n{INSTALL_TORCH}") from error
    from latpred.collectors.timing import devices
    from latpred.collectors.timing.harness import Harness
    from latpred.collectors.timing.peaks import measure_peaks

    if ordinal == "list":
        caller.send({"devices": devices.cuda_devices()})
        return
    harness = Harness(devices.Cuda(int(ordinal)) if kind == CUDA else devices.Cpu(int(ordinal)))
    target = harness.target
    caller.send(
        {"device": target.device, "warnings": target.warnings, "conditions": target.conditions}
    )
    while True:
        request = caller.receive()
        harness.companions = request.get("companions", 0)
        if request.get("busy_at_start") is not None:
            target.conditions["busy_at_start"] = request["busy_at_start"]
        if "job" in request:
            caller.send({"result": _measure(harness, _job(*request["job"]))})
        elif "jobs" in request:
            _measure_batch(harness, [_job(*job) for job in request["jobs"]], caller)
        else:
            caller.send({"peaks": measure_peaks(harness)})


def main(kind: str, ordinal: str) -> None:
    caller = _Caller()
    try:
        _serve(kind, ordinal, caller)
    except DeviceError as error:
        caller.send({"error": str(error)})
    except Exception as error:
        caller.send({"error": f"The worker cannot use {kind}:{ordinal}: {_first_line(error)}."})
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
