"""Nsight Systems' SQLite export, as a list of launches with the NVTX range of each."""

from __future__ import annotations

import math
from collections import defaultdict
from pathlib import Path

import pandas as pd

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.launches import databases, launch_rows
from latpred.measurements.readers.launches.databases import Database
from latpred.measurements.readers.launches.launch import ProfiledLaunch, Range, Ranges
from latpred.measurements.tables import files
from latpred.measurements.tables.table import Table

FORMAT = "nsys"

_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_KERNEL_COLUMNS = (
    "start end deviceId correlationId globalPid demangledName shortName registersPerThread "
    "gridX gridY gridZ blockX blockY blockZ"
)
# A global id packs a thread's number into its lowest 24 bits, and its process's into the next 24.
_ID_RANGE = 1 << 24


def _process(global_id: int | None) -> int | None:
    return None if global_id is None else global_id // _ID_RANGE % _ID_RANGE


def _ranges_by_launch(export: Database, strings: dict[int, str]) -> dict[object, Range]:
    """A kernel belongs to the range in which it was launched. It runs later, often after its end.

    The key is the process and the correlation id, which each process counts for itself.
    """
    events = export.rows("NVTX_EVENTS", "start end globalTid text textId")
    ranges = Ranges(
        (start, end, thread, text or strings.get(text_id, ""))
        for start, end, thread, text, text_id in events
        if end is not None  # a mark has none
    )
    calls = export.rows("CUPTI_ACTIVITY_KIND_RUNTIME", "start globalTid correlationId")
    found: dict[object, Range] = {}
    for start, thread, correlation in calls if ranges else []:
        if span := ranges.open_at(thread, start):
            found[_process(thread), correlation] = found[None, correlation] = span
    return found


def _launches(export: Database) -> list[ProfiledLaunch]:
    strings: dict[int, str] = dict(export.rows("StringIds", "id value"))
    spans = _ranges_by_launch(export, strings)
    gpus = {
        ident: (name or "", "" if major is None else f"{major}.{minor}")
        for ident, name, major, minor in export.rows(
            "TARGET_INFO_GPU", "id name computeMajor computeMinor"
        )
    }
    # CUDA_VISIBLE_DEVICES gives each process its own numbering.
    renumbered = export.rows("TARGET_INFO_CUDA_DEVICE", "pid cudaId gpuId")
    gpu_ids = {(process, device): gpu for process, device, gpu in renumbered}
    kernels = [(row, True) for row in export.rows(_KERNELS, _KERNEL_COLUMNS)]
    memsets = [(row, False) for row in export.rows("CUPTI_ACTIVITY_KIND_MEMSET", _KERNEL_COLUMNS)]
    launches: list[ProfiledLaunch] = []
    memset_ms: dict[object, float] = defaultdict(float)
    for row, is_kernel in sorted(kernels + memsets, key=lambda event: event[0][0]):
        start, end, device, correlation, global_pid, name, short_name, registers, *extents = row
        process, time_ms = _process(global_pid), (end - start) / 1e6
        gpu_id = gpu_ids.get((process, device), device)
        if not is_kernel:
            memset_ms[gpu_id] = max(memset_ms[gpu_id], time_ms)
            continue
        span = spans.get((process, correlation))
        gpu, capability = gpus.get(gpu_id, ("", ""))
        grid, block = (tuple(sizes) if all(sizes) else None for sizes in (extents[:3], extents[3:]))
        launch = ProfiledLaunch(
            line=len(launches) + 1,
            id=str(len(launches)),
            kernel=strings.get(name) or strings.get(short_name, ""),
            gpu_time_ms=time_ms,
            registers=registers or math.nan,
            gpu=gpu,
            capability=capability,
            device=str(gpu_id),
            ranges=span.text if span else "",
            opening=span.number if span else None,
            memset_ms=memset_ms.pop(gpu_id, 0.0),
        )
        launches.append(launch.with_grid(grid, block))
    return launches


def read(path: Path, options: Options) -> Found:
    with databases.opened(path) as export:
        launches = _launches(export)
    graphs = ["CUDA graphs were traced whole: add --cuda-graph-trace=node to see their kernels."]
    notes = graphs if _GRAPHS in export.tables else []
    if not launches:
        cause = "it is an SQLite database with no CUDA kernels of Nsight Systems, nor rocprofv3's."
        fix = "Profile with --trace=cuda,nvtx, or export another database's table as CSV."
        raise files.fault(path, None, " ".join([cause, *(notes or [fix])]))
    found = launch_rows.read(Table(path, pd.DataFrame(), "kernel"), FORMAT, launches, options)
    found.notes += notes
    return found
