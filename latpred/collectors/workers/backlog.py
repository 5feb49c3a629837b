"""The queries that wait for one kind of device, handed out one at a time or in batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from latpred.collectors.benchmarks import COMPILED_BACKENDS
from latpred.collectors.messages import CUDA, Device, Retry
from latpred.ops.query import Query

MAX_PROCESSES = 32  # on one device

# A stop or a crash loses the batch that is running, so a batch should take only seconds.
_SHAPES_TO_A_PROCESS = 64
_MAX_BATCH_KERNEL_S = 1.0

# The default number of processes on a GPU, and what each of them needs.
_MOST_DEFAULT_PROCESSES = 8
_PROCESS_MEM_GB = 9
_PROCESS_CORES = 2


class Batching(NamedTuple):
    """The settings of batched mode."""

    seconds: Mapping[Query, float]  # roughly what each query's kernels take, all samples together
    processes: int | None = None  # on each device; None for as many as suit it


class Assignment(NamedTuple):
    queries: list[Query]
    processes: int = 0  # that share a batch; 0 for one query that is measured alone


def default_processes(device: Device, devices: Sequence[Device]) -> int:
    """As many as the GPU's memory allows, and the cores that it shares with others of `devices`."""
    if device.kind != CUDA:
        return 1
    cores = device.host_cores // sum(other.host == device.host for other in devices)
    fitting = min(int(device.mem_gb // _PROCESS_MEM_GB), cores // _PROCESS_CORES)
    return min(max(fitting, 1), _MOST_DEFAULT_PROCESSES)


class Backlog:
    def __init__(self, queries: Iterable[Query], batching: Batching | None) -> None:
        self._queries = deque(queries)
        self._batching = batching
        # A batch builds each shape twice, and for these that means compiling it.
        self._alone = {query for query in self._queries if query.backend in COMPILED_BACKENDS}

    def __len__(self) -> int:
        return len(self._queries)

    def take(self, device: Device, devices: Sequence[Device]) -> Assignment:
        """The next work for `device`, which is one of the run's `devices`."""
        if self._batching is None or self._queries[0] in self._alone:
            return Assignment([self._queries.popleft()])
        processes = self._batching.processes or default_processes(device, devices)
        batch: list[Query] = []
        passed_over = []
        kernel_s = 0.0
        while self and len(batch) < processes * _SHAPES_TO_A_PROCESS:
            query = self._queries.popleft()
            if query in self._alone:
                passed_over.append(query)
                continue
            batch.append(query)
            if (kernel_s := kernel_s + self._batching.seconds[query]) >= _MAX_BATCH_KERNEL_S:
                break
        self._queries.extendleft(reversed(passed_over))
        return Assignment(batch, processes)

    def put_back(self, retries: Mapping[Query, Retry]) -> None:
        """These go first again."""
        self._queries.extendleft(reversed(list(retries)))
        self._alone.update(query for query, retry in retries.items() if retry is Retry.ALONE)
