"""What a reader of a user's file is told, and what it gives back."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.core.backends import TUNED, backend_name
from latpred.core.catalog import CPU, identify, is_cpu, other_variants, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import LatpredError
from latpred.measurements.runs import Run
from latpred.measurements.tables.files import fault
from latpred.ops import OPS

_MOST_BACKENDS = 6  # that a note names

# Columns that a reader may add to its rows, for the audit and for the stored `detail`.
EVIDENCE = (
    "id",  # of the launch or the operator, as the profiler numbers them
    "kernels",  # how many were summed
    "calls",  # how many the row is the average of, in a summary
    "grid",
    "block",
    "registers",
    "blocks",  # in the main kernel's grid, where the shape is a label that it can contradict
    "threads",  # in one block
    "dram_bytes",  # read and written
    "correct",  # false if the output failed the harness's check
)
_MOST_NAMED = 12  # of the columns or metrics that a note lists


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user adds to a file. `latpred.read` describes each."""

    gpu: GpuSpec | str | None = None  # a spec, or "cpu"
    shape: str | None = None
    ids: str | None = None
    kernel: str | None = None
    dtype: str | None = None
    backend: str | None = None
    config: Path | None = None
    tp: int | None = None
    cache: str | None = None
    unit: str | None = None


@dataclasses.dataclass
class Found:
    """`rows` is indexed by line and may be unchecked.

    `launches` lists a profiler's kernels. In a summary, each stands for `calls` alike.
    """

    rows: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    runs: list[Run] = dataclasses.field(default_factory=list)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    notes: list[str] = dataclasses.field(default_factory=list)
    launches: pd.DataFrame | None = None
    checked: bool = False


def unused_note(what: str, names: list[str]) -> list[str]:
    """A note that names a file's unused columns or metrics, if it has any."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return [f"These {what} were not used: {', '.join(names[:_MOST_NAMED])}{more}."] if names else []


def has_layout(op: str, layout: str) -> bool:
    return any(field.name == "layout" and layout in field.choices for field in OPS[op].fields)


def gpu_id(gpu: GpuSpec | str) -> str:
    return gpu if isinstance(gpu, str) else gpu.id


def run_gpu(name: str, options: Options, notes: list[str]) -> str | None:
    """A run needs no catalog entry, so an unknown name stays as it is written."""
    gpu = known_gpu(name, options, notes) or options.gpu
    if not (gpu or name):
        notes.append("The file names no GPU. Pass --gpu to record one with its runs.")
    return gpu_id(gpu) if gpu else name or None


def known_gpu(
    name: str, options: Options, notes: list[str], flag: str = "--gpu"
) -> GpuSpec | str | None:
    """The GPU that a file's name for it means. `flag` is the option that gave `options.gpu`."""
    spec = identify(name) if name else None
    if spec is None:
        return CPU if is_cpu(name) else None
    given = gpu_id(options.gpu) if options.gpu else spec.id
    if given in other_variants(name) and options.gpu:
        return options.gpu
    if given != spec.id:
        notes.append(f"The file names {name}, so {flag} {given} was not used for it.")
    elif other_variants(name) and not options.gpu:
        notes.append(f"{name} was read as {spec.id}. Pass {flag} for another variant.")
    return spec


def choose_gpus(
    path: Path, names: Iterable[str], options: Options, notes: list[str]
) -> dict[str, Any]:
    """The GPU of each name in a file, where "" is no name.

    `--gpu` stands in for a missing or unknown name, and picks among the variants of a short one.
    """
    chosen = {name: known_gpu(name, options, notes) for name in dict.fromkeys(names)}
    unknown = [name for name, gpu in chosen.items() if gpu is None and name]
    if len(unknown) > 1:
        cause = f"the catalog lacks the GPUs {unknown[0]!r} and {unknown[1]!r}"
        raise fault(path, None, f"{cause}, and --gpu can stand for only one. Split the file.")
    if None in chosen.values() and not options.gpu:
        cause = "it names no GPU."
        if unknown:
            cause = f"the catalog lacks its GPU, {unknown[0]!r}.{_near(unknown[0])}"
        raise fault(path, None, f"{cause} Kernel rows need one: pass --gpu NAME or a spec file.")
    if unknown and options.gpu:
        notes.append(f"{unknown[0]} was read as {gpu_id(options.gpu)}, as --gpu says.")
    return {name: gpu or options.gpu for name, gpu in chosen.items()}


def _near(name: str) -> str:
    try:
        resolve_gpu(name.replace(".", " "))
    except LatpredError as error:
        _, asks, near = str(error).partition(" Did you mean")
        return asks + near.partition("?")[0] + "?" * bool(asks)
    return ""


def on_gpus(
    path: Path,
    rows: pd.DataFrame,
    options: Options,
    found: Found,
    gpus: dict[str, Any] | None = None,
) -> pd.DataFrame:
    """Rows whose `gpu` is the file's word for it, with that resolved, unless `gpus` does so.

    A profiler also records types that the GPU only emulates; such rows are left out.
    """
    if rows.empty:
        return rows
    gpus = gpus or choose_gpus(path, rows["gpu"].unique(), options, found.notes)
    for (name, dtype), count in rows.groupby(["gpu", "dtype"]).size().items():
        if isinstance(gpus[name], GpuSpec) and not gpus[name].supports(dtype):
            found.skipped[f"{gpus[name].id} has no {dtype} units"] += int(count)
            rows = rows[(rows["gpu"] != name) | (rows["dtype"] != dtype)]
    return rows.assign(gpu=as_column(rows["gpu"], gpus))


def as_column(names: pd.Series, gpus: dict[str, Any]) -> pd.Categorical:
    """Each name's GPU, as categories so that a spec is hashed once and not for every row."""
    distinct = list(dict.fromkeys(gpus.values()))
    codes = names.map({name: distinct.index(gpu) for name, gpu in gpus.items()})
    return pd.Categorical.from_codes(codes.to_numpy(int), pd.Index(distinct, dtype=object))


def backend_notes(names: Iterable[str]) -> list[str]:
    """A reader may name a backend after a kernel, and the user must know it to ask for it."""
    apart = [name for name in dict.fromkeys(map(backend_name, names)) if name not in TUNED]
    shown = ", ".join(apart[:_MOST_BACKENDS]) + ", ..." * (len(apart) > _MOST_BACKENDS)
    return [f"Rows of {shown} answer only when that backend is named."] if apart else []
