"""One `latpred collect`: from the options to workers, and from a sweep or the queue to plans."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from latpred.collectors import misses, recorder, sweeps
from latpred.collectors.benchmarks import why_not, with_backend
from latpred.collectors.messages import CUDA, Worker
from latpred.collectors.sweeps import planning
from latpred.collectors.workers import cluster, local, process, runner
from latpred.core.catalog import CPU, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError

_MAX_LOCAL_WORKERS = 64


def parse_index(text: str) -> list[int] | None:
    """The ordinals that --index names; None for all."""
    if text.strip().lower() == "all":
        return None
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > _MAX_LOCAL_WORKERS or not all(re.fullmatch("[0-9]{1,4}", p) for p in parts):
        raise QueryError(f"--index {text!r} must be a device's number, a list such as 0,2, or all.")
    return list(dict.fromkeys(map(int, parts)))


def parse_whole(text: str, option: str, least: int, most: int) -> int:
    if not re.fullmatch("[0-9]{1,20}", text.strip()) or not least <= int(text) <= most:
        raise QueryError(f"{option} {text!r} must be a whole number from {least} to {most:,}.")
    return int(text)


@contextlib.contextmanager
def workers(
    kind: str, ordinals: list[int] | None, ray_address: str | None, warn: runner.Warn
) -> Iterator[dict[str, list[Worker]]]:
    """Running workers by GPU id: a Ray cluster's, or this machine's."""
    if ray_address is not None:
        with cluster.connected(ray_address, kind) as remote, runner.started(remote, warn) as groups:
            yield groups
        return
    if ordinals is None:
        ordinals = [device.ordinal for device in process.visible_gpus()] if kind == CUDA else [0]
    with runner.started((local.LocalWorker(kind, at) for at in ordinals), warn) as groups:
        yield groups


def spec_of(gpu: str) -> GpuSpec | None:
    return None if gpu == CPU else resolve_gpu(gpu)


def _queued(spec: GpuSpec | None, present: set[str]) -> sweeps.Expansion:
    expansion = sweeps.Expansion({}, Counter())
    gpu = spec.id if spec else CPU
    for query in misses.queued().values():
        if query.gpu == gpu:
            if why := why_not(query, spec):
                expansion.skipped[why] += 1
            else:
                expansion.queries[with_backend(query)] = None
        elif query.gpu not in present and gpu == min(present):
            expansion.skipped[f"queued for {query.gpu}, which is not in use here"] += 1
    return expansion


def plans(
    grids: list[sweeps.Grid] | None,
    devices: Mapping[GpuSpec | None, int],
    cache: str,
    selection: planning.SweepOptions,
) -> list[planning.SweepPlan]:
    """A plan for each kind of device, given its number of workers. No `grids` means the queue."""
    stored = recorder.stored()
    present = {spec.id if spec else CPU for spec in devices}
    made = []
    for spec, count in devices.items():
        expansion = sweeps.expand(grids, spec, cache) if grids else _queued(spec, present)
        made.append(planning.plan(expansion, spec, count, stored, selection))
    return made


def settle_queue() -> None:
    """Take what has been measured off the queue. What failed stays, for --retry-failed."""
    if waiting := misses.queued():
        stored = recorder.stored()
        for path, query in waiting.items():
            if stored.get(with_backend(query)):
                path.unlink(missing_ok=True)
