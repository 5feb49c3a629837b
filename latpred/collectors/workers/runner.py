"""Keeps every worker busy with the queries of its kind of GPU, and stores what comes back."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from latpred.collectors.benchmarks import REGISTRY
from latpred.collectors.messages import CUDA, DeviceError, Result, Retry, TimingJob, Worker
from latpred.collectors.recorder import RowWriter
from latpred.collectors.workers import cluster, identity, local, process
from latpred.collectors.workers.backlog import Assignment, Backlog, Batching
from latpred.core import privacy
from latpred.core.catalog import CPU
from latpred.core.progress import Report, silent
from latpred.ops.query import Query, query_work

DEFAULT_TIMEOUT_S = 120.0

_POLL_S = 0.2
_GRACE_S = 3.0  # for the shapes that are running when the budget ends

Warn = Callable[[str], None]


class RunResult(NamedTuple):
    rows: dict[Query, dict[str, Any]]  # as stored, failures too
    left: list[Query]
    seconds: float
    interrupted: bool
    lost: list[str]  # a sentence on each device that dropped out, which can be handed on
    lost_hosts: list[str]  # the machine of each


@contextlib.contextmanager
def started(workers: Iterable[Worker], warn: Warn) -> Iterator[dict[str, list[Worker]]]:
    """The workers that come up, by GPU id. All are closed on the way out."""
    with contextlib.ExitStack() as stack:
        # All are launched before any is awaited, so that they import torch side by side.
        launched = [stack.enter_context(contextlib.closing(worker)) for worker in workers]
        groups: dict[str, list[Worker]] = {}
        errors = []
        for worker in launched:
            try:
                worker.wait_ready()
                groups.setdefault(_identify(worker, warn), []).append(worker)
            except DeviceError as error:
                errors.append(error)
        if errors and not groups:
            raise errors[0]
        for failed in errors:
            warn(f"Going on without one device. {failed}")
        yield groups


@contextlib.contextmanager
def started_on(
    kind: str, ordinals: list[int] | None, ray_address: str | None, warn: Warn
) -> Iterator[dict[str, list[Worker]]]:
    """As `started`, on a Ray cluster's devices, or on those of this machine (None for all)."""
    if ray_address is not None:
        with cluster.connected(ray_address, kind) as remote, started(remote, warn) as groups:
            yield groups
        return
    if ordinals is None:
        ordinals = [device.ordinal for device in process.visible_gpus()] if kind == CUDA else [0]
    with started((local.LocalWorker(kind, at) for at in ordinals), warn) as groups:
        yield groups


def _identify(worker: Worker, warn: Warn) -> str:
    """The id of the worker's GPU. An unlisted one is first measured, and stored as a spec."""
    for warning in worker.warnings:
        warn(warning)
    device = worker.device
    if device.kind != CPU and identity.known_spec(device) is None:
        spec = identity.describe(worker)
        warn(
            f"{device.name} with {device.sms} SMs is not a listed GPU. It is stored as "
            f"{spec.id!r}, with measured peaks of {spec.peak_tflops(spec.default_dtype):g} "
            f"TFLOP/s in {spec.default_dtype} and {spec.mem_bw_gbs:g} GB/s."
        )
    return identity.gpu_id(device)


def _measure(worker: Worker, work: Assignment, timeout_s: float) -> Sequence[Result | Retry]:
    jobs = [
        TimingJob(query, REGISTRY[query.op].module, query_work(query).bytes)
        for query in work.queries
    ]
    if work.processes:
        return worker.measure_batch(jobs, timeout_s, work.processes)
    return [worker.measure(job, timeout_s) for job in jobs]


def run(
    groups: Mapping[str, Sequence[Worker]],
    queries: Mapping[Query, str | None],
    *,
    budget_s: float = math.inf,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    batching: Batching | None = None,
    report: Report = silent,
) -> RunResult:
    """Measure `queries`, each with its model's name, in order. Ctrl-C stops it cleanly.

    With `batching`, a worker gets many queries at a time.
    """
    began = time.monotonic()
    devices = [worker.device for workers in groups.values() for worker in workers]
    waiting = {gpu: Backlog([q for q in queries if q.gpu == gpu], batching) for gpu in groups}
    idle = {gpu: list(workers) for gpu, workers in groups.items()}
    running: dict[futures.Future[Sequence[Result | Retry]], tuple[str, Worker, Assignment]] = {}
    writer = RowWriter()
    pool = futures.ThreadPoolExecutor(max(len(devices), 1))
    lost: list[tuple[str, str]] = []
    finished = 0
    interrupted = False
    try:
        while (elapsed_s := time.monotonic() - began) < budget_s + _GRACE_S:
            for gpu, workers in idle.items():
                while workers and waiting[gpu] and elapsed_s < budget_s:
                    worker = workers.pop()
                    work = waiting[gpu].take(worker.device, devices)
                    running[pool.submit(_measure, worker, work, timeout_s)] = (gpu, worker, work)
            if queries:
                report("Measuring", finished, len(queries))
            if not running:
                break
            writer.flush_if_due()
            for future in futures.wait(running, _POLL_S, futures.FIRST_COMPLETED).done:
                gpu, worker, work = running.pop(future)
                try:
                    answers = dict(zip(work.queries, future.result(), strict=True))
                except DeviceError as error:
                    # No shape is to blame, so another worker of this kind gets them.
                    answers = dict.fromkeys(work.queries, Retry.IN_BATCH)
                    lost.append((worker.device.host, f"Lost {worker.device}. {error}"))
                else:
                    idle[gpu].append(worker)
                waiting[gpu].put_back({q: a for q, a in answers.items() if isinstance(a, Retry)})
                for query, answer in answers.items():
                    if isinstance(answer, Result):
                        writer.add(query, answer, queries[query])
                        finished += 1
    except KeyboardInterrupt:
        interrupted = True
    finally:
        # Threads that still wait on a worker end when `started` closes it.
        pool.shutdown(wait=False)
        writer.flush()
    left = [query for query in queries if query not in writer.rows]
    hosts = [host for host, _ in lost]
    sentences = [privacy.anonymous(sentence, hosts) for _, sentence in lost]
    return RunResult(writer.rows, left, time.monotonic() - began, interrupted, sentences, hosts)
