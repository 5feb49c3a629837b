"""Queries that a prediction does not answer well enough: measured here, or queued for elsewhere.

The queue is a folder with one small JSON file for each query, named by its content, so that any
number of processes can add to it and it can be copied to the machine that has the GPU.
"""

from __future__ import annotations

import functools
import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from latpred.collectors import recorder
from latpred.collectors.benchmarks import why_not, with_backend
from latpred.collectors.messages import CUDA, Device, DeviceError
from latpred.collectors.sweeps import Expansion, fingerprint
from latpred.collectors.workers import identity, local, process, runner
from latpred.core import paths, privacy
from latpred.core.backends import backend_name
from latpred.core.catalog import CPU
from latpred.core.dtypes import resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.core.progress import Report, silent
from latpred.errors import DataError
from latpred.ops import resolve_op
from latpred.ops.query import Query, check_cache, check_shape

QUEUE_VERSION = 1
_MAX_FILE_BYTES = 1 << 16

Address = tuple[str, int]  # a device's kind and ordinal


def folder() -> Path:
    return paths.home() / "misses"


def _entry(query: Query) -> tuple[Path, str]:
    """The query's file and its text, which stay the same when its op gains a field."""
    named = {"version": QUEUE_VERSION, "op": query.op, "gpu": query.gpu, "dtype": query.dtype}
    labels = {"backend": query.backend, "cache": query.cache}
    text = json.dumps(named | fingerprint.lasting_shape(query) | labels)
    return folder() / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json", text


def enqueue(queries: Iterable[Query]) -> None:
    for path, text in map(_entry, queries):
        if not path.exists():
            with paths.atomic_write(path) as scratch:
                scratch.write_text(text, encoding="utf-8")


def _read(path: Path) -> Query:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError("it is too large")
    row = dict(json.loads(path.read_text(encoding="utf-8")))
    if row.pop("version") != QUEUE_VERSION:
        raise ValueError("it is from a newer latpred; upgrade to keep it")
    # The GPU is not looked up: the machine that has it may not have described it yet.
    op, gpu, dtype = resolve_op(row.pop("op")), str(row.pop("gpu")), resolve_dtype(row.pop("dtype"))
    backend, cache = row.pop("backend"), check_cache(row.pop("cache"))
    values = check_shape(op, row, dtype)
    return Query(op.name, gpu, dtype, values, backend and backend_name(backend), cache)


def queued() -> dict[Path, Query]:
    """The queries that wait for a GPU, by the file whose removal takes each off the queue."""
    found = {}
    for path in sorted(folder().glob("*.json")):
        try:
            found[path] = _read(path)
        except FileNotFoundError:
            continue  # another process has just measured it
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise DataError(f"Cannot read the queued query {path} ({error}). Delete it.") from error
    return found


def queued_for(spec: GpuSpec | None, gpus_in_use: set[str]) -> Expansion:
    """The queue as a sweep for one GPU, or for None the CPU."""
    expansion = Expansion({}, Counter())
    gpu = spec.id if spec else CPU
    for query in queued().values():
        if query.gpu == gpu:
            if why := why_not(query, spec):
                expansion.skipped[why] += 1
            else:
                expansion.queries[with_backend(query)] = None
        # One device's plan counts these, so that they are reported once.
        elif query.gpu not in gpus_in_use and gpu == min(gpus_in_use):
            expansion.skipped[f"queued for {query.gpu}, which is not in use here"] += 1
    return expansion


def remove_measured() -> None:
    """Take what has been measured off the queue. What failed stays, for --retry-failed."""
    if waiting := queued():
        stored = recorder.stored()
        for path, query in waiting.items():
            if stored.get(with_backend(query)):
                path.unlink(missing_ok=True)


@functools.cache
def _local_gpus() -> tuple[Device, ...]:
    """Asked once for each process, because it costs an import of torch."""
    try:
        return tuple(process.visible_gpus())
    except DeviceError:
        return ()


def _addresses(gpus: set[str]) -> dict[str, Address]:
    """A local device for each of `gpus` that has one."""
    devices = _local_gpus() if gpus - {CPU} else ()
    here = {identity.gpu_id(device): (CUDA, device.ordinal) for device in reversed(devices)}
    return {gpu: address for gpu, address in (here | {CPU: (CPU, 0)}).items() if gpu in gpus}


def _collect(
    queries: list[Query], addresses: Iterable[Address], report: Report
) -> runner.RunResult:
    warn = functools.partial(warnings.warn, category=RuntimeWarning, stacklevel=2)
    with runner.started((local.LocalWorker(*at) for at in addresses), warn) as groups:
        outcome = runner.run(groups, dict.fromkeys(map(with_backend, queries)), report=report)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome


def measure(
    queries: Sequence[Query], *, queue: bool = True, report: Report = silent
) -> dict[Query, str]:
    """Time and store each distinct query whose device is here, and queue the others if `queue`.

    Returns a sentence for each query that was not measured.
    """
    refused = {query: why for query in queries if (why := why_not(query))}
    notes = {query: f"It cannot be measured: {why}." for query, why in refused.items()}
    possible = [query for query in dict.fromkeys(queries) if query not in refused]
    addresses = _addresses({query.gpu for query in possible})
    waiting = {q: f"this machine has no usable {q.gpu}" for q in possible if q.gpu not in addresses}

    if here := [query for query in possible if query not in waiting]:
        try:
            outcome = _collect(here, addresses.values(), report)
            rows, trouble = outcome.rows, " ".join(outcome.lost) or "its device did not start"
        except DeviceError as error:
            rows, trouble = {}, privacy.anonymous(str(error))
        for query in here:
            row = rows.get(with_backend(query))
            if row is None:
                waiting[query] = " ".join(trouble.split()).rstrip(".")
            elif row["status"] != "ok":
                notes[query] = f"Measuring it failed. {row['reason']}"
            else:
                _entry(query)[0].unlink(missing_ok=True)

    if queue:
        enqueue(waiting)
    for query, why in waiting.items():
        device = "--device cpu" if query.gpu == CPU else "--gpu"
        later = f" It is queued for `latpred collect {device} --misses` on a machine with one."
        notes[query] = f"Not measured: {why}.{later if queue else ''}"
    return notes
