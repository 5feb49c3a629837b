"""Nsight Compute's CSV as a list of launches.

It is long (`--page details`), wide (`--page raw`) or a summary of each kernel (`--print-summary`).
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from latpred.core.text import name_key
from latpred.measurements.readers.found import Found, Options, unused_note
from latpred.measurements.readers.launches import launch_rows
from latpred.measurements.readers.launches.launch import (
    MS_PER_UNIT,
    ProfiledLaunch,
    as_summary,
    check_count,
    device_name,
    extent,
    split_name,
)
from latpred.measurements.tables import numbers
from latpred.measurements.tables.table import Table

LONG = ("ID", "Kernel Name", "Metric Name", "Metric Value")
WIDE = ("ID", "Kernel Name")
SUMMARY = ("Kernel Name", "Invocations")

_NAMES = ("Process ID", "Block Size", "Grid Size", "Device", "CC", "Metric Unit", *LONG)
_STATISTICS = ("Average", "Minimum", "Maximum")
_ROLLUPS = ("sum", "avg", "max", "min")  # over a GPU's one timer, so all the same
# The metrics that give each figure, the best first.
_METRICS = {
    "duration": (
        *(f"gpu__time_duration.{of}" for of in _ROLLUPS),
        "Duration",
        *(f"gpu__time_active.{of}" for of in _ROLLUPS),
    ),
    "dram": ("dram__bytes.sum",),
    "read": ("dram__bytes_read.sum", "dram__bytes_op_read.sum"),
    "written": ("dram__bytes_write.sum", "dram__bytes_op_write.sum"),
    "dram_rate": ("dram__bytes.sum.per_second", "Memory Throughput"),
    "blocks": ("launch__grid_size", "Grid Size"),
    "threads": ("launch__block_size", "Block Size"),
    "registers": ("launch__registers_per_thread", "Registers Per Thread"),
    "gpu": ("device__attribute_display_name",),
}
_FIGURES = {
    name_key(metric): (figure, rank)
    for figure, metrics in _METRICS.items()
    for rank, metric in enumerate(metrics)
}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_COUNTED = ("", "ns", "nsecond", "byte", "registerthread")  # units with no fractions


class _Metric(NamedTuple):
    line: int
    launch: int
    figure: str
    rank: int
    unit: str
    value: Any


def _metric(line: int, launch: int, name: str, unit: str, value: Any) -> Iterator[_Metric]:
    # The GUI's export puts the unit in brackets after the name.
    name, _, bracketed = name.partition("[")
    figure, rank = _FIGURES.get(name_key(name), ("", 0))
    unit = unit or bracketed
    # "Memory Throughput" also comes as a percentage.
    if figure and (figure != "dram_rate" or "/" in unit):
        yield _Metric(line, launch, figure, rank, name_key(unit), value)


def _long(table: Table) -> tuple[list[int], list[_Metric]]:
    """The position of each launch's first row, and the metrics that matter."""
    firsts: list[int] = []
    metrics: list[_Metric] = []
    launch_of: dict[tuple[str, ...], int] = {}
    who = zip(*map(table.text, ("ID", "Process ID", "Kernel Name")), strict=True)
    what = zip(table.text("Metric Name"), table.text("Metric Unit"), strict=True)
    wanted = {name for name in set(table.text("Metric Name")) if name_key(name) in _FIGURES}
    rows = zip(table.cells.index, who, what, table.cells["Metric Value"], strict=True)
    for at, (line, launch, (name, unit), value) in enumerate(rows):
        if launch_of.setdefault(launch, len(firsts)) == len(firsts):
            firsts.append(at)
        if name in wanted:
            metrics += _metric(line, launch_of[launch], name, unit, value)
    return firsts, metrics


def _wide(table: Table) -> tuple[list[int], list[_Metric]]:
    firsts: list[int] = []
    metrics: list[_Metric] = []
    # These two columns hold a launch's three extents, which `extent` reads.
    names = [
        n for n in table.cells if name_key(n.partition("[")[0]) in _FIGURES and n not in _NAMES
    ]
    units = dict.fromkeys(names, "")
    columns = {name: table.cells[name].tolist() for name in names}
    for at, (line, ident) in enumerate(table.text("ID").items()):
        if not ident:
            units = {name: str(columns[name][at] or "") for name in names}
            continue
        for name in names:
            metrics += _metric(line, len(firsts), name, units[name], columns[name][at])
        firsts.append(at)
    return firsts, metrics


def _scale(table: Table, metric: _Metric) -> float:
    """What turns the value into milliseconds, bytes or bytes a second."""
    if metric.figure == "duration":
        if metric.unit not in MS_PER_UNIT:
            cause = (
                f"the unit {metric.unit!r}, and not ns, us, ms or s" if metric.unit else "no unit"
            )
            raise table.fault(metric.line, f"the duration has {cause}. Keep the units ncu writes.")
        return MS_PER_UNIT[metric.unit]
    if metric.figure in ("blocks", "threads", "registers"):
        return 1.0
    match = re.fullmatch("([kmgt]?)(?:bytes?|b)(?:s|second)?", metric.unit)
    return _PREFIXES[match[1]] if match else math.nan


def _figures(table: Table, metrics: list[_Metric], count: int) -> list[dict[str, Any]]:
    written = ["Metric Value"] if table.has(LONG) else [n for n in table.cells if "__" in n]
    marks = numbers.decimal_marks({text for name in written for text in table.text(name)})
    figures: list[dict[str, Any]] = [{} for _ in range(count)]
    groups: dict[tuple[str, bool], list[_Metric]] = defaultdict(list)
    for metric in metrics:
        groups[metric.figure, metric.unit in _COUNTED].append(metric)
    for (figure, whole), group in groups.items():
        values = [metric.value for metric in group]
        if figure != "gpu":
            cells = pd.DataFrame({figure: values}, [m.line for m in group], dtype=object)
            column = dataclasses.replace(table, cells=cells, marks=frozenset(marks))
            parsed = column.with_numbers([figure]) if whole else column.with_numbers(real=[figure])
            values = [
                v * _scale(table, m) for v, m in zip(parsed.cells[figure], group, strict=True)
            ]
        for metric, value in zip(group, values, strict=True):
            best = figures[metric.launch].get(figure)
            if pd.notna(value) and (best is None or metric.rank < best[0]):
                figures[metric.launch][figure] = metric.rank, value
    return [{name: value for name, (_, value) in ranked.items()} for ranked in figures]


def _dram_bytes(figures: dict[str, Any]) -> float:
    from_rate = figures.get("dram_rate", math.nan) * figures.get("duration", math.nan) / 1e3
    both_ways = figures.get("read", math.nan) + figures.get("written", math.nan)
    return float(figures.get("dram", from_rate if math.isnan(both_ways) else both_ways))


def _unused_metrics(table: Table) -> list[str]:
    table = table.named(_NAMES)
    wide = (name for name in table.cells if "__" in name)
    names = dict.fromkeys(table.text("Metric Name") if table.has(["Metric Name"]) else wide)
    return [name for name in names if name and name_key(name.partition("[")[0]) not in _FIGURES]


def _summarised(table: Table) -> list[ProfiledLaunch]:
    """Each kernel on each grid, with the average figures of its launches."""
    table = table.named((*_NAMES, *SUMMARY, *_STATISTICS)).with_numbers(["Invocations"])
    if not table.has(["Metric Name", "Average"]):
        raise table.fault(None, "ncu's summary has no Average. Export it without --page raw.")
    # All that does not describe a metric tells one kernel and grid from another.
    of_metric = ("Section Name", "Metric Name", "Metric Unit", *_STATISTICS)
    kernels = zip(*(table.text(name) for name in table.cells if name not in of_metric), strict=True)
    numbered: dict[object, int] = {}
    ids = [numbered.setdefault(kernel, len(numbered)) for kernel in kernels]

    def with_values(statistic: str) -> list[ProfiledLaunch]:
        values = table.cells.get(statistic, table.cells["Average"])
        cells = table.cells.assign(**{"ID": ids, "Metric Value": values})
        return _listed(dataclasses.replace(table, cells=cells))

    means, shortest, longest = map(with_values, _STATISTICS)
    counts = table.cells["Invocations"].groupby(ids).first().tolist()
    for kernel, count in zip(means, counts, strict=True):
        check_count(table, kernel.line, "Invocations", count)
    return as_summary(
        [mean._replace(calls=int(count)) for mean, count in zip(means, counts, strict=True)],
        *([launch.gpu_time_ms for launch in launches] for launches in (shortest, longest)),
    )


def _listed(table: Table) -> list[ProfiledLaunch]:
    table = table.named(_NAMES)
    firsts, metrics = _long(table) if table.has(LONG) else _wide(table)
    if not firsts:
        raise table.fault(None, "the Nsight Compute table has no launches.")
    figures = _figures(table, metrics, len(firsts))
    if not any("duration" in found for found in figures):
        cause = f"its {len(firsts):,} launches have no duration"
        raise table.fault(None, f"{cause}. Add --metrics gpu__time_duration.sum to ncu.")

    first = dataclasses.replace(table, cells=table.cells.iloc[firsts])
    nvtx = [n for n in table.cells if re.search("push/pop|start/stop|nvtx|^range", n.lower())]
    texts = map(first.text, ("ID", "Kernel Name", "Grid Size", "Block Size", "Device", "CC", *nvtx))
    result = []
    for line, found, *cells in zip(first.cells.index, figures, *texts, strict=True):
        ident, kernel, grid_text, block_text, device, capability, *ranges = cells
        if not (kernel and numbers.number(ident) % 1 == 0):
            raise table.fault(line, "it is no launch: it needs a whole ID and a kernel's name.")
        grid, block = extent(grid_text), extent(block_text)
        renamed, kernel = split_name(kernel)
        result.append(
            ProfiledLaunch(
                line=line,
                id=f"{numbers.number(ident):.0f}",
                kernel=kernel,
                gpu_time_ms=found.get("duration", math.nan),
                grid=grid,
                block=block,
                blocks=math.prod(grid) if grid else found.get("blocks", math.nan),
                threads=math.prod(block) if block else found.get("threads", math.nan),
                registers=found.get("registers", math.nan),
                dram_bytes=_dram_bytes(found),
                gpu=str(found.get("gpu", device_name(device))),
                device=device,
                capability=capability,
                ranges=" ".join([*ranges, renamed]).strip(),
            )
        )
    return result


def read(table: Table, options: Options) -> Found:
    """Nsight Compute flushes the caches before each launch, unless it is told not to."""
    name = "ncu_long" if table.has(LONG) else "ncu_wide" if table.has(WIDE) else "ncu_summary"
    launches = _listed(table) if table.has(WIDE) else _summarised(table)
    found = launch_rows.read(table, name, launches, options, flushes=True)
    found.notes += unused_note("metrics", _unused_metrics(table))
    return found
