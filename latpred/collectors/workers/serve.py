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
from collections.abc import Callable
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
    from latpred.collectors.timing.batch_harness import BatchHarness
    from latpred.collectors.timing.harness import Harness

_MAX_REASON_CHARACTERS = 300

Outcome = TypeVar("Outcome")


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


def _attempt(harness: Harness, step: Callable[[], Outcome]) -> Outcome | Result:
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
    harness: Harness, step: Callable[[int], None], places: list[int], send: Callable[[Any], None]
) -> None:
    """Do `step` for each of a batch's shapes, saying first which one is to blame if it all ends."""
    for at in places:
        send({"at": at})
        if result := _attempt(harness, functools.partial(step, at)):
            send({"at": None, "results": [(at, _with_conditions(result, harness))]})
            if breaks_process(result):
                return
    send({"at": None})


def _do_stage(batch: BatchHarness, request: dict[str, Any], send: Callable[[Any], None]) -> None:
    """One of the three stages of a batch, which `turns` describes."""
    harness = batch.harness
    if request["stage"] == "check":
        fitting = batch.load([_job(*job) for job in request["jobs"]])
        _each(harness, batch.check, fitting, send)
    elif request["stage"] == "time":
        _each(harness, batch.time, batch.start(), send)
    else:
        results = batch.finish().items()
        send({"results": [(at, _with_conditions(result, harness)) for at, result in results]})
    send({"done": True})


def _serve(
    kind: str, ordinal: str, requests: queue.SimpleQueue[str], send: Callable[[Any], None]
) -> None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        # The caller has checked that it is installed.
        cause = f"PyTorch cannot be imported: {_first_line(error)}."
        raise DeviceError(f"{cause}\n{INSTALL_TORCH}") from error
    from latpred.collectors.timing import devices
    from latpred.collectors.timing.batch_harness import BatchHarness
    from latpred.collectors.timing.harness import Harness
    from latpred.collectors.timing.peaks import measure_peaks

    if ordinal == "list":
        send({"devices": devices.cuda_devices()})
        return
    harness = Harness(devices.Cuda(int(ordinal)) if kind == CUDA else devices.Cpu(int(ordinal)))
    target, batch = harness.target, BatchHarness(harness)
    send({"device": target.device, "warnings": target.warnings, "conditions": target.conditions})
    while True:
        request = json.loads(requests.get())
        harness.companions = request.pop("companions", 0)
        target.conditions |= request.pop("conditions", {})
        if "stage" in request:
            _do_stage(batch, request, send)
        elif "query" in request:
            send({"result": _measure(harness, _job(**request))})
        else:
            send({"peaks": measure_peaks(harness)})


def main(kind: str, ordinal: str) -> None:
    # Libraries print to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def send(message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        # The caller is gone, perhaps by SIGKILL. Free the GPU even in the middle of a kernel.
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        _serve(kind, ordinal, requests, send)
    except DeviceError as error:
        send({"error": str(error)})
    except Exception as error:
        send({"error": f"The worker cannot use {kind}:{ordinal}: {_first_line(error)}."})
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
