"""TorchInductor's model benchmark: `abs_latency` is compiled, and times `speedup` is eager."""

from __future__ import annotations

from latpred.core.catalog import CPU
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import run_gpu
from latpred.measurements.runs import Run
from latpred.measurements.tables.numbers import number
from latpred.measurements.tables.table import Table

FORMAT = "inductor"
HEADER = ("name", "speedup", "abs_latency")


def read(table: Table, options: Options) -> Found:
    """A run for each model and batch size. A failed one has zeros, or a word for its speedup."""
    table = table.named((*HEADER, "batch_size", "dev", "gpu"))
    table = table.with_numbers(["batch_size"], ["speedup", "abs_latency"], strict=False)
    found = Found()
    gpus = {name: run_gpu(name, options, found.notes) for name in set(table.text("gpu"))}
    runs: dict[object, Run] = {}
    texts = zip(*map(table.text, ("name", "dev", "gpu")), strict=True)
    for line, row, (name, device, gpu) in zip(
        table.cells.index, table.cells.to_dict("records"), texts, strict=True
    ):
        compiled_ms, speedup = number(row["abs_latency"]), number(row["speedup"])
        batch = number(row.get("batch_size"))
        if not name:
            raise table.fault(line, "the row names no model.")
        if speedup > 0 and not compiled_ms >= 0:
            shown = row["abs_latency"]
            raise table.fault(line, f"the run has a speedup, but its abs_latency is {shown!r}.")
        settings = {"batch_size": int(batch)} if batch % 1 == 0 else {}
        new = Run(FORMAT, name, CPU if device.lower() == CPU else gpus[gpu], settings)
        run = runs.setdefault((name, new.gpu, *settings.values()), new)
        run.add(compiled_ms, compiled_ms * speedup)
    found.runs = list(runs.values())
    return found
