"""`latpred.read`: a file's rows and runs, checked and audited, but not yet stored."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from latpred.core import paths
from latpred.core.backends import backend_name
from latpred.core.catalog import CPU, is_cpu, resolve_gpu
from latpred.core.dtypes import resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError, LatpredError, QueryError
from latpred.measurements import features, schema
from latpred.measurements.audit import imported_rows, units
from latpred.measurements.readers import formats
from latpred.measurements.readers.found import EVIDENCE, Found, Options, backend_notes
from latpred.measurements.readers.kernel_benchmarks import perf_report
from latpred.measurements.runs import Run
from latpred.measurements.store import lookup
from latpred.measurements.tables import files
from latpred.ops.base import Field
from latpred.ops.query import check_cache, check_value


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a file holds, after the audit."""

    path: Path
    format: str
    # One row of the measurement table for each call, with its `line`, `status` and `reason`.
    rows: pd.DataFrame
    runs: list[Run]
    skipped: Counter[str]  # by reason
    notes: list[str]
    # A profiler's kernels as its file lists them: in a summary, each stands for `calls` launches.
    kernels: pd.DataFrame | None = None

    @functools.cached_property
    def launches(self) -> pd.DataFrame | None:
        """Every launch that a profiler saw; `skipped` says why one is in no row."""
        if self.kernels is None or "calls" not in self.kernels:
            return self.kernels
        calls = self.kernels["calls"]
        if calls.sum() > files.MAX_ROWS:
            raise DataError(f"{self.path} stands for too many launches to list. Use `kernels`.")
        each = self.kernels.drop(columns="calls").loc[calls.index.repeat(calls)]
        ids = each["id"].astype(int) + each.groupby(level=0).cumcount()
        return each.assign(id=ids.astype(str)).reset_index(drop=True)

    @property
    def usable(self) -> pd.DataFrame:
        return self.rows[self.rows["status"] == "ok"]

    @property
    def quarantined(self) -> pd.DataFrame:
        return self.rows[self.rows["status"] != "ok"]

    @property
    def unattributed_share(self) -> float | None:
        """The share of the kernels' time that belongs to no row."""
        if self.kernels is None:
            return None
        times = self.kernels["gpu_time_ms"].astype(float) * self.kernels.get("calls", 1)
        total = times.sum()
        return float(times[self.kernels["skipped"].notna()].sum() / total) if total else None


def _checked(found: Found, row_word: str) -> pd.DataFrame:
    """The rows after the schema's check, which would drop the columns that the audit needs."""
    if found.rows.empty:
        return schema.concat([])
    if found.checked:
        return found.rows
    evidence = found.rows[found.rows.columns.intersection(EVIDENCE)]
    rows = schema.check_measurements(found.rows.drop(columns=evidence.columns), row_word)
    return rows.assign(**{name: evidence[name].to_numpy() for name in evidence})


def _fill(rows: pd.DataFrame, name: str, value: str | None) -> None:
    if value and rows[name].isna().any():
        rows[name] = rows[name].astype(object).fillna(value).astype("category")


def _option_notes(format_name: str, found: Found, options: Options) -> Iterator[str]:
    """On backends that a reader named, and on options that had no effect."""
    if not found.checked and "backend" in found.rows:
        names = found.rows["backend"].dropna().unique()
        yield from backend_notes(name for name in names if name != options.backend)
    # These label only the rows that have none.
    flags = {"dtype": options.dtype, "backend": options.backend, "cache": options.cache}
    for name, value in flags.items():
        if value and found.rows.empty:
            yield f"--{name} labels kernel rows. The file gave none, so it was not used."
        elif value and name in found.rows:
            own = found.rows[name].dropna().astype(object)
            if count := int((own != value).sum()):
                yield f"--{name} {value} was not used for {count:,} of the rows, which name one."
    if options.unit and format_name != perf_report.FORMAT:
        yield "--unit is for Triton's perf_report, and was not used."


def _overhead_notes(rows: pd.DataFrame) -> list[str]:
    short = lookup.is_mostly_overhead(rows["gpu"], rows["timer"], rows["gpu_time_ms"])
    if not (count := short[rows["status"] == "ok"].sum()):
        return []
    return [
        f"{count:,} of the rows took under {lookup.SHORTEST_HOST_MS * 1e3:.0f} us on the host's "
        "clock, much of it launch overhead, and answer no query. Time such kernels with a profiler."
    ]


def _unit_notes(rows: pd.DataFrame) -> list[str]:
    finding = (rows["status"] != "ok").any() and units.wrong_unit(rows.reset_index(drop=True))
    return [finding] if finding else []


def read(
    path: str | os.PathLike[str],
    *,
    gpu: str | GpuSpec | None = None,
    shape: str | None = None,
    op: str | None = None,
    ids: str | int | Sequence[int] | None = None,
    kernel: str | None = None,
    dtype: str | None = None,
    backend: str | None = None,
    model: str | None = None,
    config: str | os.PathLike[str] | None = None,
    tp: int | None = None,
    cache: str | None = None,
    unit: str | None = None,
) -> Reading:
    """Detect a file's format, read it and audit it. Nothing is stored.

    Args:
        path: A trace, an Nsight Compute export or a table. Text may be gzipped.
        gpu: A name, a spec file, a `GpuSpec` or "cpu", for a file that names no GPU or one that
            the catalog lacks.
        shape: Such as "gemm M=1 N=4096 K=4096", for launches or a benchmark that have none.
        op: The op, if `shape` leaves it out.
        ids: The launches that `shape` describes, such as "8,12-15" or [8, 12].
        kernel: Picks those launches by a part of their kernel's name.
        dtype: For rows that have none.
        backend: For rows that have none, such as "vllm".
        model: The name by which a hold-out finds the rows, for those that have none.
        config: The model's config.json, for the shapes of an LLMServingSim table.
        tp: The tensor-parallel size of that table.
        cache: "cold" if the operands came from DRAM and "warm" if from L2, where the file does
            not show it.
        unit: Of the values in Triton's perf_report: "ms", "us", "TFLOPS", "GB/s" and the like.
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"Expected the path of a file, not {type(path).__name__}.")
    texts = {"shape": shape, "op": op, "kernel": kernel, "model": model, "unit": unit}
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise QueryError(f"{name} must be text, not {type(text).__name__}.")
    shape = " ".join(filter(None, [op, shape])) or None
    if (ids or kernel) and not shape:
        raise QueryError("--id and --kernel pick the launches that --shape describes. Add --shape.")
    if not isinstance(config, str | os.PathLike | None):
        raise QueryError(f"config must be the path of a config.json, not {type(config).__name__}.")
    if isinstance(ids, list | tuple | range):
        ids = ",".join(map(str, ids))
    path = paths.expanded(path)
    device = None if gpu is None else CPU if is_cpu(gpu) else resolve_gpu(gpu)
    options = Options(
        gpu=device,
        shape=shape,
        ids=None if ids is None else str(ids),
        kernel=kernel,
        dtype=resolve_dtype(dtype) if dtype else None,
        backend=backend_name(backend) if backend else None,
        config=Path(config) if config else None,
        tp=None if tp is None else int(check_value(Field("tp"), tp)),
        cache=check_cache(cache) if cache else None,
        unit=unit,
    )
    try:
        name, row_word, reader = formats.detect(path)
        if shape and name not in formats.SHAPELESS:
            raise DataError(f"--shape is for files that hold no shapes, and this is {name}.")
        found = reader(options)
        found.notes += _option_notes(name, found, options)
        rows = _checked(found, row_word).copy(deep=False)
    except LatpredError as error:
        if str(error).startswith(str(path)):
            raise
        raise DataError(f"{path}: {error}") from error
    _fill(rows, "origin", path.name.encode(errors="replace").decode())
    _fill(rows, "backend", options.backend)
    _fill(rows, "cache", options.cache)
    if model and not rows["model"].isna().any():
        found.notes.append(f"--model {model} was not used: no kernel row of the file lacks one.")
    _fill(rows, "model", model)
    specs = [device] if isinstance(device, GpuSpec) else []
    rows = imported_rows.audit(rows, specs)
    found.notes += _unit_notes(features.with_specs(rows, *specs))
    found.notes += _overhead_notes(rows)
    rows = rows.assign(line=pd.array(rows.index.where(rows.index > 0), "Int64"))
    notes = list(dict.fromkeys(found.notes))
    if (config or tp) and name != "llmservingsim":
        notes.append("--config and --tp are for LLMServingSim's tables, and were not used.")
    rows = rows.reset_index(drop=True)
    return Reading(path, name, rows, found.runs, +found.skipped, notes, found.launches)
