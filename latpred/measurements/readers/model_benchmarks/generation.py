"""Seconds for whole `generate` calls by token count, with the settings in the file's name."""

from __future__ import annotations

import re

from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import run_gpu
from latpred.measurements.runs import Run, is_time
from latpred.measurements.tables.numbers import number
from latpred.measurements.tables.table import Table

FORMAT = "generation"

_BRACKETED = re.compile(r"\[([^\[\]]{1,100})\]")
# [A10]_[layer=1]_[static=yes]: a word alone is the GPU.
_NAME = re.compile(r"(?:\[[^\[\]\n]{1,100}\]_?){1,30}(?=\.json)|(?:\[[^\[\]\n]{1,100}\]_?){2,30}")


def is_this_format(table: Table) -> bool:
    """Whether this is one JSON object of lists, keyed by numbers."""
    cells = table.cells
    keyed = all(re.fullmatch(r"[1-9]\d{0,9}", name, re.ASCII) for name in cells)
    return len(cells) == 1 and keyed and any(isinstance(cell, list) for cell in cells.iloc[0])


def read(table: Table, options: Options) -> Found:
    """A run for each length. The first sample of each includes warm-up, and is set aside."""
    # A pasted page shows the file's name above its contents.
    name = _NAME.search(table.path.name) or _NAME.search(table.title)
    words = _BRACKETED.findall(name.group()) if name else []
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    found = Found()
    gpu = run_gpu(next((word for word in words if "=" not in word), ""), options, found.notes)
    for tokens in sorted(table.cells, key=int):
        samples = table.cells[tokens].iloc[0]
        run = Run(FORMAT, "generate", gpu, {**settings, "tokens": int(tokens)})
        for at, sample in enumerate(samples if isinstance(samples, list) else [samples]):
            time_ms = number(sample) * 1e3
            if at == 0 and is_time(time_ms):
                run.warmup_ms.append(time_ms)
            else:
                run.add(time_ms)
        found.runs.append(run)
    return found
