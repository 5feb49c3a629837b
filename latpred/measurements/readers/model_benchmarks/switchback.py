"""bitsandbytes' SwitchBack study: milliseconds for a forward and a backward pass together."""

from __future__ import annotations

import math

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import run_gpu
from latpred.measurements.runs import Run
from latpred.measurements.tables.table import Table

FORMAT = "switchback"
HEADERS = (("repeat", "batch_size", "dim"), ("repeat", "batch_size", "dim_in"))

_SETTINGS = ("batch_size", "dim", "dim_in", "dim_out", "wm")
_NOT_TIMINGS = ("repeat", "gpu", *_SETTINGS)
_COMPILED = "_compiled"


def read(table: Table, options: Options) -> Found:
    """A run for each timing of each line. Lines with the same settings are repeats."""
    table = table.named(_NOT_TIMINGS)
    timings = [name for name in table.cells if name not in _NOT_TIMINGS]
    table = table.with_numbers(_SETTINGS).with_numbers(real=timings, strict=False)
    found = Found()
    for name in [name for name in timings if table.cells[name].dtype == object]:
        if any(isinstance(cell, float) for cell in table.cells[name]):
            table.with_numbers(real=[name])  # names the line of the cell that is no number
        timings.remove(name)
        found.notes.append(f"The field {name!r} holds no timings.")
    gpus = {name: run_gpu(name, options, found.notes) for name in set(table.text("gpu"))}
    runs: dict[object, Run] = {}
    records = zip(table.cells.index, table.cells.to_dict("records"), table.text("gpu"), strict=True)
    for line, record, gpu in records:
        sizes = {name: record[name] for name in sorted(_SETTINGS) if record.get(name, 0) > 0}
        if "batch_size" not in sizes or any(size % 1 != 0 for size in sizes.values()):
            raise table.fault(line, "batch_size and the dimensions must be whole numbers above 0.")
        settings = {name: int(size) for name, size in sizes.items()}
        for name in timings:
            if not math.isnan(record[name]):
                new = Run(FORMAT, name, gpus[gpu], settings)
                run = runs.setdefault((name, gpu, *settings.items()), new)
                eager = name.removesuffix(_COMPILED)
                run.add(record[name], record[eager] if eager != name and eager in timings else 0)
            else:
                found.skipped["no time was recorded"] += 1
    found.runs = list(runs.values())
    return found
