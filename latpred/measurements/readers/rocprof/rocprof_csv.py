"""rocprofv3's CSV: `kernel_trace` and `kernel_stats`, with the files that it writes beside them."""

from __future__ import annotations

import re

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.launches import launch_rows
from latpred.measurements.readers.launches.launch import ProfiledLaunch, as_summary, check_count
from latpred.measurements.readers.rocprof import dispatches
from latpred.measurements.readers.rocprof.dispatches import (
    Agent,
    Dispatch,
    HostEvent,
    ProfiledProcess,
)
from latpred.measurements.tables import files
from latpred.measurements.tables.table import Table, load_table

_TIMES = ("Start_Timestamp", "End_Timestamp")
_AGENTS = ("Node_Id", "Agent_Type", "Product_Name")
_SPANS = ("Domain", "Function", *_TIMES)

TRACE = ("Kernel_Name", *_TIMES)
STATS = ("Name", "Calls", "TotalDurationNs")
COMPANIONS = (_AGENTS, _SPANS)

_IDS = ("Thread_Id", "Correlation_Id")
_SIZES = tuple(f"{of}_Size_{axis}" for of in ("Workgroup", "Grid") for axis in "XYZ")
_OWN_NAME = re.compile(r"(kernel_(trace|stats)|counter_collection)(?=\.csv)")
# The statistics of HIP's calls, of copies and of whole domains have the same columns as kernels'.
_NO_KERNEL = re.compile(r"(_*hip|roctx|nccl)[A-Z]\w*|hsa_\w+|[A-Z]+(_[A-Z]+)+")


def _beside(table: Table, name: str, header: tuple[str, ...]) -> Table | None:
    path = table.path.with_name(_OWN_NAME.sub(name, table.path.name))
    if path == table.path or not path.is_file():
        return None
    files.check_size(path)
    if (companion := load_table(path, [header])) is None or not companion.has(header):
        raise files.fault(path, None, f"it lacks the columns of rocprofv3's {name}.")
    return companion


def _agents(table: Table) -> dict[str, Agent]:
    """The GPUs, by each way in which --agent-index can write them."""
    if (info := _beside(table, "agent_info", _AGENTS)) is None:
        return {}
    names = (*_AGENTS, "Logical_Node_Id", "Name", "Cu_Count")
    rows = zip(*map(info.named(names).text, names), strict=True)
    meanings: dict[str, set[Agent]] = {}
    for at, (node, _, product, logical, name, cus) in enumerate(r for r in rows if r[1] == "GPU"):
        gpu = dispatches.agent({"product_name": product, "name": name, "cu_count": cus})
        for spelling in ("", f"GPU {at}", node, logical, f"Agent {node}", f"Agent {logical}"):
            meanings.setdefault(spelling, set()).add(gpu)
    return {spelling: gpus.pop() for spelling, gpus in meanings.items() if len(gpus) == 1}


def _numbers(table: Table, names: tuple[str, ...]) -> list[list[float]]:
    cells = table.named(names).with_numbers(names).cells
    rows: list[list[float]] = cells.reindex(columns=names).to_numpy(float).tolist()
    return rows


def _spans(table: Table | None) -> list[HostEvent]:
    if table is None:
        return []
    texts = table.named(["Function"]).text("Function")
    rows = zip(_numbers(table, (*_IDS, *_TIMES)), texts, strict=True)
    return [
        HostEvent(ident, thread, start, end, text) for (thread, ident, start, end), text in rows
    ]


def read_trace(table: Table, options: Options) -> Found:
    table = table.named((*TRACE, "Agent_Id", "Dispatch_Id"))
    kernels, agents, known = table.text("Kernel_Name"), table.text("Agent_Id"), _agents(table)
    process = ProfiledProcess(kernels={name: name for name in kernels})
    process.agents = {name: known.get(name) or known.get("", Agent()) for name in set(agents)}
    if process_ranges := _spans(_beside(table, "marker_api_trace", _SPANS)):
        process.spans = process_ranges + _spans(_beside(table, "hip_api_trace", _SPANS))
    figures = _numbers(table, (*_IDS, *_TIMES, "VGPR_Count", *_SIZES))
    # A file of counters has a line for each counter of a dispatch.
    again = table.text("Dispatch_Id").duplicated() & table.has(["Counter_Name", "Dispatch_Id"])
    for line, kernel, agent, repeated, row in zip(
        table.cells.index, kernels, agents, again, figures, strict=True
    ):
        thread, correlation, start, end, registers, *sizes = row
        if not kernel:
            raise table.fault(line, "it names no kernel.")
        if not repeated:
            when = correlation, start, end
            process.dispatches.append(
                Dispatch(line, kernel, agent, thread, *when, sizes[:3], sizes[3:], registers)
            )
    return dispatches.read(table.path, [process], table.row_word, options)


def read_stats(table: Table, options: Options) -> Found:
    names = table.named(STATS).text("Name")
    other_domain = re.search(r"(api|copy|domain|allocation|memory)_stats\.", table.path.name)
    if other_domain or all(map(_NO_KERNEL.fullmatch, names)):
        return Found(notes=["These are not kernels' statistics, which are in kernel_stats.csv."])
    card = _agents(table).get("", Agent())
    figures = _numbers(table, ("Calls", "TotalDurationNs", "MinNs", "MaxNs"))
    means = []
    for (line, name), (calls, total_ns, _, _) in zip(names.items(), figures, strict=True):
        if not name:
            raise table.fault(line, "it names no kernel.")
        count = check_count(table, line, "Calls", calls)
        kernel = dispatches.kernel_name(name)
        mean = ProfiledLaunch(line, "", kernel, total_ns / count / 1e6, calls=count)
        means.append(
            dispatches.flag_if_renamed(mean._replace(gpu=card.gpu, capability=card.architecture))
        )
    shortest, longest = ([row[at] / 1e6 for row in figures] for at in (2, 3))
    return launch_rows.read(table, dispatches.FORMAT, as_summary(means, shortest, longest), options)


def read_companion(table: Table, options: Options) -> Found:
    """So that a whole folder of rocprofv3's files can be imported at once."""
    return Found(notes=["It holds no kernels, and is read with the kernel_trace.csv beside it."])
