"""Which GPU a file's rows ran on, from the name that it gives and from --gpu."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.core.catalog import CPU, identify, is_cpu, other_variants, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import LatpredError
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.tables.files import fault


def gpu_id(gpu: GpuSpec | str) -> str:
    return gpu if isinstance(gpu, str) else gpu.id


def run_gpu(name: str, options: Options, notes: list[str]) -> str | None:
    """The GPU to record with a run. It needs no catalog entry, so an unknown name is kept."""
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
            cause = f"the catalog lacks its GPU, {unknown[0]!r}.{_did_you_mean(unknown[0])}"
        raise fault(path, None, f"{cause} Kernel rows need one: pass --gpu NAME or a spec file.")
    if unknown and options.gpu:
        notes.append(f"{unknown[0]} was read as {gpu_id(options.gpu)}, as --gpu says.")
    return {name: gpu or options.gpu for name, gpu in chosen.items()}


def _did_you_mean(name: str) -> str:
    """The catalog's suggestion for an unknown name, without the rest of its message."""
    try:
        resolve_gpu(name.replace(".", " "))
    except LatpredError as error:
        _, asks, near = str(error).partition(" Did you mean")
        return f"{asks}{near.partition('?')[0]}?" if asks else ""
    return ""


def on_gpus(
    path: Path,
    rows: pd.DataFrame,
    options: Options,
    found: Found,
    gpus: dict[str, Any] | None = None,
) -> pd.DataFrame:
    """Replace the file's name for each row's GPU with its spec. `gpus` may give that mapping.

    A profiler also records dtypes that the GPU only emulates. Such rows are left out.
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
