"""Rows that an earlier release stored, brought up to date as they are read.

Their files never change. Version 1 of the schema lacked a field of the fp8 GEMM. Up to version 2,
an import let any kernel, cache state or unit answer the default query, so those rows are audited
again as far as their own columns allow.
"""

from __future__ import annotations

import json
import re
from pathlib import PurePath

import pandas as pd

from latpred.core import paths
from latpred.core.backends import TUNED, own_backend_name
from latpred.core.catalog import CPU
from latpred.measurements import features, schema
from latpred.measurements.audit import other_kernels, units
from latpred.measurements.profiler import kernel_names
from latpred.measurements.store import batch_files, keys

_LAST_UNAUDITED_VERSION = 2
_PROFILERS = ("ncu_long", "ncu_wide", "ncu_summary", "nsys")
_AGAIN = "Undo its import, and import the file again."
_OTHER_OP = re.compile(r"backward|bwd|grad|fused|batched|grouped|sparse", re.IGNORECASE)
_MISREAD = "Misread by an earlier release"


def fill_new_fields(rows: pd.DataFrame, version: int) -> pd.DataFrame:
    """Set a field that the version lacked, where its default is not what the row measured."""
    if version > 1:
        return rows
    # Version 1's collector and trace reader timed `torch._scaled_mm` on inputs that were already
    # fp8. A trace's rows are the only ones with torch's kernels named by the profiler.
    text = rows.reindex(columns=["op", "dtype", "origin", "timer", "backend", "kernel"]).astype(
        object
    )
    traced = (text["timer"] == "profiler") & (text["backend"] == "torch") & text["kernel"].notna()
    bare = (
        (text["op"] == "gemm") & (text["dtype"] == "fp8") & (traced | (text["origin"] == "collect"))
    )
    return rows.assign(quantize_input=~bare) if bare.any() else rows


def _file_formats(batch: str) -> dict[str, str]:
    """The format of each of an import's files, by the `origin` of its rows."""
    try:
        record = json.loads((paths.home() / "imports" / f"{batch}.json").read_bytes())
        return {PurePath(file["path"]).name: file["format"] for file in record["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # `latpred data summary` reports a damaged record


def _missing_backends(rows: pd.DataFrame, formats: pd.Series) -> dict[int, str]:
    """A backend for each row that had none, and timed a kernel that is not the typical one."""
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


def _sweep_rows(rows: pd.DataFrame) -> pd.Index:
    """Rows of one file and query that lie too far apart to be repeats, as a sweep's do."""
    labels = [rows[name] for name in ("batch", "origin", "backend", "cache", "timer")]
    return rows.index[
        other_kernels.too_spread_for_repeats(rows["gpu_time_ms"], [keys.of_rows(rows), *labels])
    ]


def _quarantine_reasons(rows: pd.DataFrame, formats: pd.Series) -> dict[int, str]:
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
    causes |= dict.fromkeys(_sweep_rows(plain), "its query's rows are of several kernels")
    return {at: f"{_MISREAD}: {cause}. {_AGAIN}" for at, cause in causes.items()}


def _warm_loops(rows: pd.DataFrame, formats: pd.Series) -> dict[int, str]:
    """Nsight Systems' calls that were over before DRAM could have sent their operands."""
    loops = rows[(formats == "nsys") & rows["cache"].isna() & (rows["gpu"] != CPU)]
    dram_ms = features.work(loops).bytes / features.hardware_columns(loops).dram_bytes_per_us / 1e3
    return dict.fromkeys(loops.index[loops["gpu_time_ms"] < dram_ms], "warm")


def audit_old_imports(rows: pd.DataFrame, version: int) -> pd.DataFrame:
    """Relabel or quarantine what today's readers would. `rows` are checked, with their `batch`."""
    imports = list(filter(batch_files.is_import, rows["batch"].cat.categories))
    if version > _LAST_UNAUDITED_VERSION or not imports:
        return rows
    imported = rows["batch"].isin(imports)
    formats = pd.Series(None, rows.index, dtype=object)
    for batch, origins in rows["origin"][imported].groupby(rows["batch"], observed=True):
        by_file = _file_formats(batch)
        # Only the plain table's rows can have an origin other than their file's name.
        stated = "measurements" if "measurements" in by_file.values() else None
        formats[origins.index] = [by_file.get(origin, stated) for origin in origins]
    rows = schema.with_cells(rows, "backend", _missing_backends(rows, formats))
    rows = schema.with_cells(rows, "cache", _warm_loops(rows, formats))
    return units.quarantine_wrong_units(
        schema.quarantine(rows, _quarantine_reasons(rows, formats)), among=imported
    )
