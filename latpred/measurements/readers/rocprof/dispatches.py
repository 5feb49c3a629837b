"""What rocprofv3 records of a process, in whichever of its formats, and the launches in that."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from latpred.core import device_properties
from latpred.core.device_properties import DeviceProperties
from latpred.errors import QueryError
from latpred.measurements.readers import shape_labels
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.launches import launch_rows
from latpred.measurements.readers.launches.launch import ProfiledLaunch, Range, Ranges
from latpred.measurements.tables import files
from latpred.measurements.tables.numbers import number
from latpred.measurements.tables.table import Table

FORMAT = "rocprofv3"

_RENAMED = "a kernel that --kernel-rename has hidden: profile with --marker-trace in its place"
_UNFINISHED = "a range that closed before its kernels had run: add --hip-trace"


class Agent(NamedTuple):
    """ROCm's word for a device."""

    gpu: str = ""
    architecture: str = ""


class Dispatch(NamedTuple):
    """ROCm's word for a kernel's launch."""

    line: int
    kernel: object  # a key of `ProfiledProcess.kernels`
    agent: object
    thread: object
    correlation: float
    start_ns: float
    end_ns: float
    workgroup: Sequence[float]
    work_items: Sequence[float]
    registers: float = math.nan


class HostEvent(NamedTuple):
    """A call of HIP, or a roctx range with its text."""

    correlation: float
    thread: object
    start_ns: float
    end_ns: float
    text: str = ""


@dataclasses.dataclass
class ProfiledProcess:
    agents: dict[object, Agent] = dataclasses.field(default_factory=dict)
    kernels: dict[object, str] = dataclasses.field(default_factory=dict)
    dispatches: list[Dispatch] = dataclasses.field(default_factory=list)
    spans: list[HostEvent] = dataclasses.field(default_factory=list)


def text(value: object) -> str:
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def agent(info: Mapping[str, Any]) -> Agent:
    """A card that the driver cannot name is known by its figures, if only one card has them."""
    banks = info.get("mem_banks")
    banks = [bank for bank in banks if isinstance(bank, dict)] if isinstance(banks, list) else []
    memory_bytes = max((number(bank.get("size_in_bytes")) for bank in banks), default=0)
    product, target, cus = (info.get(name) for name in ("product_name", "name", "cu_count"))
    figures = [int(n) if 0 < n < math.inf else None for n in map(number, (cus, memory_bytes))]
    device = DeviceProperties(text(product), text(target), figures[0], figures[1])
    try:
        spec = device_properties.identify(device)
    except QueryError:
        # The figures fit several cards or a partition, so only --gpu can tell.
        return Agent(f"{device.name} ({device.describe()})".strip(), device.architecture)
    name = spec.id if spec else "" if device.is_nameless else device.name
    return Agent(name, device.architecture)


def _range_of(dispatch: Dispatch, ranges: Ranges, spans: dict[float, HostEvent]) -> Range | None:
    """A dispatch has the correlation id of HIP's call if that is traced, and else its range's."""
    if span := spans.get(dispatch.correlation):
        return ranges.open_at(span.thread, span.start_ns)
    return ranges.open_at(dispatch.thread, dispatch.start_ns)


def kernel_name(symbol: str) -> str:
    return symbol.removesuffix(" [clone .kd]").removesuffix(".kd")


def _launch(dispatch: Dispatch, process: ProfiledProcess, device: str) -> ProfiledLaunch:
    card = process.agents.get(dispatch.agent, Agent())
    launch = ProfiledLaunch(
        line=dispatch.line,
        id="",
        kernel=kernel_name(process.kernels.get(dispatch.kernel, "")),
        gpu_time_ms=(dispatch.end_ns - dispatch.start_ns) / 1e6,
        registers=dispatch.registers,
        gpu=card.gpu,
        capability=card.architecture,
        device=device,
    )
    if not all(1 <= size < math.inf for size in (*dispatch.workgroup, *dispatch.work_items)):
        return launch
    # HSA's grid counts work-items, where CUDA's counts blocks.
    sizes = zip(dispatch.work_items, dispatch.workgroup, strict=True)
    grid = tuple(math.ceil(items / group) for items, group in sizes)
    return launch.with_grid(grid, tuple(map(int, dispatch.workgroup)))


def flag_if_renamed(launch: ProfiledLaunch) -> ProfiledLaunch:
    """--kernel-rename gives all of a range's kernels its name, and so hides what they are."""
    if "=" in launch.kernel.partition("<")[0] and shape_labels.of_ranges(launch.kernel):
        return launch._replace(ranges=launch.kernel, opening=None, doubt=_RENAMED)
    return launch


def launches(processes: list[ProfiledProcess]) -> list[ProfiledLaunch]:
    """Each process's, in order of their start."""
    result: list[ProfiledLaunch] = []
    for at, process in enumerate(processes):
        earlier = 1 + max((launch.opening or 0 for launch in result), default=0)
        ranges = Ranges((s.start_ns, s.end_ns, s.thread, s.text) for s in process.spans if s.text)
        spans = {span.correlation: span for span in process.spans if span.correlation > 0}
        range_ids = {(s.start_ns, s.text): s.correlation for s in process.spans if s.text}
        for dispatch in sorted(process.dispatches, key=lambda dispatch: dispatch.start_ns):
            launch = _launch(dispatch, process, f"{at} {dispatch.agent}")
            if span := _range_of(dispatch, ranges, spans):
                launch = launch._replace(ranges=span.text, opening=earlier + span.number)
                # With only its own start to go by, it must have been launched after the range
                # opened, and have ended within it, or more of the call may have been waiting.
                if dispatch.correlation not in spans:
                    if dispatch.correlation < range_ids[span.start_ns, span.text]:
                        launch = launch._replace(ranges="", opening=None)
                    elif dispatch.end_ns > span.end_ns:
                        launch = launch._replace(doubt=_UNFINISHED)
            result.append(flag_if_renamed(launch._replace(id=str(len(result)))))
    return result


def read(path: Path, processes: list[ProfiledProcess], row_word: str, options: Options) -> Found:
    if not (found := launches(processes)):
        fix = "Profile with --kernel-trace."
        raise files.fault(path, None, f"it is rocprofv3's, and has no kernel dispatches. {fix}")
    return launch_rows.read(Table(path, pd.DataFrame(), row_word), FORMAT, found, options)
