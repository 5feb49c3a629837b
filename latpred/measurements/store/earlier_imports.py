"""Rows that were imported before version 3 of the store, judged again by today's rules.

The readers then gave any kernel, cache state or unit to the default query. Their files are left as
they are, and what a row's own columns show is mended as it is read.
"""

from __future__ import annotations

import json
import re
from pathlib import PurePath

import pandas as pd

from latpred.core import paths
from latpred.core.backends import TUNED, own_backend_name
from latpred.core.catalog import CPU
from latpred.measurements import features
from latpred.measurements.audit import other_kernels, physics, units
from latpred.measurements.profiler import kernel_names
from latpred.measurements.store import batch_files, keys

_LAST_VERSION = 2
_PROFILERS = ("ncu_long", "ncu_wide", "ncu_summary", "nsys")
_AGAIN = "Undo its import, and import the file again."
_OTHER_OP = re.compile(r"backward|bwd|grad|fused|batched|grouped|sparse", re.IGNORECASE)
_MISREAD = "Misread by an earlier release"


def _formats(batch: str) -> dict[str, str]:
    """The format of each of an import's files, by the `origin` of its rows."""
    try:
        record = json.loads((paths.home() / "imports" / f"{batch}.json").read_bytes())
        return {PurePath(file["path"]).name: file["format"] for file in record["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # `latpred data summary` reports a damaged record


def _backends(rows: pd.DataFrame, formats: pd.Series) -> dict[int, str]:
    """For the rows that had none, and timed a kernel that is not the typical one."""
    nameless = rows[rows["backend"].isna() & formats.isin([*_PROFILERS, "nvbench"])]
    plain = rows[formats == "measurements"]
    found = other_kernels.libraries(plain, plain["kernel"])
    own = plain.loc[other_kernels.own_kernels(plain, plain["kernel"]), "kernel"]
    found |= {at: own_backend_name(kernel) for at, kernel in own.items()}
    for at, op, kernel in nameless[["op", "kernel"]].dropna().itertuples():
        if formats[at] == "nvbench":
            found[at] = own_backend_name(kernel)
        elif (name := kernel_names.backend(op, tuple(kernel.split(" + "))).name) not in TUNED:
            found |= {at: name} if name else {}
    return found


def _mixed(rows: pd.DataFrame) -> pd.Index:
    """Rows of one file and query that lie too far apart to be repeats, as a sweep's do."""
    labels = [rows[name] for name in ("batch", "origin", "backend", "cache", "timer")]
    return rows.index[other_kernels.scattered(rows["gpu_time_ms"], [keys.of_rows(rows), *labels])]


def _misread(rows: pd.DataFrame, formats: pd.Series) -> dict[int, str]:
    def of(*wanted: str) -> pd.DataFrame:
        return rows[(rows["status"] == "ok") & formats.isin(wanted)]

    kernels = of(*_PROFILERS, "cutlass_profiler")["kernel"].dropna().astype(object)
    products = kernels.map(kernel_names.other_product).dropna()
    causes = {at: f"it timed {product}" for at, product in products.items()}
    names = of("nvbench")["kernel"].dropna().items()
    causes |= {at: f"{name} is another op" for at, name in names if _OTHER_OP.search(name)}
    # These launch one kernel several times, and each launch was taken for a call.
    repeating = of(*_PROFILERS)["op"].isin(["optimizer", "moe"])
    causes |= dict.fromkeys(repeating.index[repeating], "it may be only a part of its call")
    plain = of("measurements")
    other = plain.index[other_kernels.other_variants(plain, plain["kernel"])]
    causes |= dict.fromkeys(other, "its kernel's name shows another direction or fusion")
    causes |= dict.fromkeys(_mixed(plain), "its query's rows are of several kernels")
    return {at: f"{_MISREAD}: {cause}. {_AGAIN}" for at, cause in causes.items()}


def _warm(rows: pd.DataFrame, formats: pd.Series) -> dict[int, str]:
    """Nsight Systems' calls that were over before DRAM could have sent their operands."""
    loops = rows[(formats == "nsys") & rows["cache"].isna() & (rows["gpu"] != CPU)]
    dram_ms = features.work(loops).bytes / features.hardware_columns(loops).dram_bytes_per_us / 1e3
    return dict.fromkeys(loops.index[loops["gpu_time_ms"] < dram_ms], "warm")


def judged_again(rows: pd.DataFrame, version: int) -> pd.DataFrame:
    """`rows` are checked, and have their `batch`."""
    imports = [n for n in rows["batch"].cat.categories if n.startswith(batch_files.IMPORT_PREFIX)]
    if version > _LAST_VERSION or not imports:
        return rows
    imported = rows["batch"].isin(imports)
    formats = pd.Series(None, rows.index, dtype=object)
    for batch, origins in rows["origin"][imported].groupby(rows["batch"], observed=True):
        by_file = _formats(batch)
        # Only the plain table's rows can have an origin other than their file's name.
        stated = "measurements" if "measurements" in by_file.values() else None
        formats[origins.index] = [by_file.get(origin, stated) for origin in origins]
    rows = physics.with_cells(rows, "backend", _backends(rows, formats))
    rows = physics.with_cells(rows, "cache", _warm(rows, formats))
    return units.quarantined(physics.quarantine(rows, _misread(rows, formats)), among=imported)
