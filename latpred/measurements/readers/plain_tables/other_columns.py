"""Rows of the plain table whose other columns show that they are not simply the op that they name.

The store keeps none of those columns, so such a row would answer a question that it did not
measure. It is kept as a run, with the columns among its settings.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.core.text import name_key
from latpred.measurements import columns, features, schema
from latpred.measurements.audit import other_kernels, units
from latpred.measurements.readers.found import Found, backend_notes
from latpred.measurements.runs import Run
from latpred.measurements.store import keys
from latpred.ops import FIELDS, OPS
from latpred.ops.formula_parts import BASELINE_FLOOR_US

# Names are matched in lower case, without punctuation.
_IMPLEMENTATION = re.compile(r"impl(ementation)?|provider|lib(rary)?|framework|engine|backendname")
_DEFAULT_LIBRARY = r"([nr]ccl|cudnn|miopen)\b.*"
_KERNEL = re.compile(r"kernel(name|type)?|variant")
_DIRECTION = re.compile(r"direction|pass|mode|phase")
_BACKWARD_VALUE = r"bwd|backward|(?<!no.)(?<!no)grad|bprop"
_BOTH_PASSES_VALUE = r"(?:fwd|forward).*(?:bwd|backward)|both"
_OTHER_WORK = re.compile(r"(is)?(backward|bwd|residual|sparse|sparsity|epilogue)")
_BATCH = re.compile(r"bs?|(num|n)?batch(es|size|count)?|(num|n)?groups")
_LOOP = re.compile(r"(num|n)?(iters|iterations|reps|repeats|calls|launches|loops)")
_AGREEING = 1.25  # the upper quartile over the fastest, among timings of one kernel
_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_WARM = {  # the cells that say so, by their column's name
    r"(is|l2|cache)?(warm|hot)(l2|cache)?": _TRUE,
    r"(l2|cache)?(flush|clear|cold)(ed)?(l2|cache)?": _FALSE,
    r"(l2|cache|l2cache)(state|mode)?": ("warm", "hot"),
}
_NO_OTHER_WORK = (*_FALSE, "none", "dense", "default", "identity", "linear")

Doubt = tuple[pd.Series, str]  # which rows are kept as runs, and why


def unstored(cells: pd.DataFrame) -> list[str]:
    """The user's own columns."""
    return [name for name in cells if name not in (*schema.known_columns(), "source")]


def _unread(cells: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The cells that the checked rows lack: the user's own columns, and other ops' fields."""
    stray = {
        name: cells[name].where(rows[name].isna()) if name in rows else cells[name]
        for name in cells.columns.intersection(list(FIELDS))
    }
    if "kernel" in cells:
        stray["kernel"] = cells["kernel"]
    return cells[unstored(cells)].assign(**stray).dropna(axis=1, how="all")


def _has_field(rows: pd.DataFrame, *names: str) -> pd.Series:
    return rows["op"].isin([op.name for op in OPS.values() if {*names} & {*op.field_names}])


def _may_be_many_calls(rows: pd.DataFrame, calls: pd.Series, spec: GpuSpec | None) -> pd.Series:
    """Which rows are well over their usual time, and long enough for that many calls."""
    slowness = other_kernels.slowness(rows, calls > 1, spec)
    # A batch shares its launch, which is most of a small call's time.
    work_share = 1 - BASELINE_FLOOR_US / 1e3 * slowness / rows["gpu_time_ms"]
    usual, least = (
        other_kernels.median_by_label(rows, x, calls) for x in (slowness, work_share * calls / 2)
    )
    return other_kernels.is_slow(rows, usual) & (usual > least)


def _by_meaning(rows: pd.DataFrame, unread: pd.DataFrame, spec: GpuSpec | None) -> Iterator[Doubt]:
    """What a column's name and a row's value say of that row alone."""
    said = rows.reindex(columns=["backward", "grad", "layout"]).astype(object)
    backward = (said["backward"] == 1) | said["grad"].isin(["input", "weight"])
    backward |= (rows["op"] == "gemm") & (said["layout"] != "nt")
    nameless, stateless = rows["backend"].isna(), rows["cache"].isna()
    for name in unread:
        word, stated = name_key(name), unread[name].notna()
        text = unread[name].map(str).astype(object).str.lower().where(stated, "")
        if _IMPLEMENTATION.fullmatch(word):
            other = stated & nameless & ~text.map(other_kernels.is_tuned).astype(bool)
            # An attention has several libraries' kernels, each of which is a backend.
            other &= ~text.str.fullmatch(_DEFAULT_LIBRARY) | _has_field(rows, "kv_len")
            yield other, f"{name} names their kernel. Call it backend"
        elif _KERNEL.fullmatch(word):
            why = f"{name} names another direction or fusion. Give backward, grad or residual"
            yield other_kernels.other_variants(rows, unread[name]), why
            own = other_kernels.own_kernels(rows, unread[name], spec)
            yield own, f"{name} names no library's kernel. Pass --backend"
        elif _DIRECTION.fullmatch(word):
            other = text.str.contains(_BACKWARD_VALUE) & ~backward
            # A training run has forward kernels too.
            slowness = other_kernels.slowness(rows, text.str.contains("train"), spec)
            mostly_slow = other_kernels.is_slow(
                rows, other_kernels.median_by_label(rows, slowness, text)
            )
            other |= mostly_slow & (slowness > other_kernels.SLOW)
            why = f"{name} says that they are no forward pass. Give one pass, with backward or grad"
            yield other | text.str.contains(_BOTH_PASSES_VALUE), why
        elif _OTHER_WORK.fullmatch(word):
            other = stated & ~text.isin(_NO_OTHER_WORK) & ~backward
            yield other, f"{name} is set, and their op has no such field"
        elif _BATCH.fullmatch(word) or _LOOP.fullmatch(word):
            calls = pd.to_numeric(text, errors="coerce").astype(float)
            if _BATCH.fullmatch(word):
                calls = calls.mask(_has_field(rows, "bs", "groups"))
            why = f"{name} may count their calls. Time one call, or name the batched op"
            yield _may_be_many_calls(rows, calls, spec), f"{why}; else delete the column"
        elif warm := next((v for pattern, v in _WARM.items() if re.fullmatch(pattern, word)), ()):
            yield text.isin(warm) & stateless, f"{name} says that L2 was warm. Give cache=warm"


def _groups(table: pd.DataFrame) -> pd.Series:
    return table.groupby(list(table), dropna=False, observed=True, sort=False).ngroup()


def _settings(unread: pd.DataFrame) -> list[str]:
    """The columns that may say what ran."""
    return [name for name in unread if not columns.is_bookkeeping(name)]


def _by_time(rows: pd.DataFrame, unread: pd.DataFrame, spec: GpuSpec | None) -> Iterator[Doubt]:
    """Rows that are far slower than a library's, where a column that we cannot read may say why."""
    names = [name for name in _settings(unread) if not _KERNEL.fullmatch(name_key(name))]
    slowness = other_kernels.slowness(
        rows, unread[names].notna().any(axis=1) & rows["backend"].isna(), spec
    )
    usual = slowness.groupby(rows["op"], observed=True).transform("median")
    why = (
        f"they are far slower than a library's kernel, and {', '.join(names)} may say why. Name "
        "their kernel with --backend, or pass --backend torch if it is torch's"
    )
    yield (usual > other_kernels.FAR_SLOWER) & (slowness > other_kernels.SLOW), why


def _by_comparison(rows: pd.DataFrame, unread: pd.DataFrame, tuning: list[str]) -> Iterator[Doubt]:
    """Rows of one query that differ in those columns, and so may not be repeats of one kernel."""
    if rows.empty:
        return
    others = [name for name in _settings(unread) if name not in tuning]
    labels = rows[["backend", "cache", "timer", "origin"]]
    query = _groups(labels.assign(key=keys.of_rows(rows)))
    times_ms = rows["gpu_time_ms"]
    if tuning:
        # Any other column may be a further parameter, so it too tells configurations apart.
        config = _groups(unread[tuning + others].astype(str)).where(
            unread[tuning].notna().any(axis=1)
        )
        config_ms = times_ms.groupby([query, config]).transform("median").dropna()
        fastest = config[config_ms.groupby(query).idxmin()]
        best = query.map(pd.Series(fastest.to_numpy(), query[fastest.index].to_numpy()))
        slower = config.notna() & (config != best)
        yield slower, "another configuration of their shape is faster, and stands for the kernel"
        query = query.where(config.isna())
    repeated = query.duplicated(keep=False) & query.notna()
    query, times_ms, unread = query[repeated], times_ms[repeated], unread[repeated]
    for name in others:
        value = unread[name].map(str)
        medians_ms = times_ms.groupby([query, value]).transform("median").groupby(query)
        spread = medians_ms.transform("quantile", 0.75, interpolation="higher")
        spread /= medians_ms.transform("min")
        why = f"rows of one query differ in {name} and in time. If they are repeats, delete {name}"
        yield spread > _AGREEING, why
    why = "rows of one query lie too far apart to be repeats. Keep those of one kernel"
    numbered = unread.drop(columns="kernel", errors="ignore").notna().any(axis=1)
    yield other_kernels.too_spread_for_repeats(times_ms, query) & numbered, why


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int) else str(value)


def _as_runs(format_name: str, rows: pd.DataFrame, unread: pd.DataFrame) -> list[Run]:
    about = unread[_settings(unread)]
    settings = about.join(rows[["backend", "cache", "model"]]).astype(object).to_dict("index")
    runs: dict[object, Run] = {}
    for line, row in rows.to_dict("index").items():
        query = schema.row_query(row)
        known = {name: _plain(cell) for name, cell in settings[line].items() if not pd.isna(cell)}
        run = Run(format_name, query.brief, query.gpu, known)
        runs.setdefault((query, *known.items()), run).add(row["gpu_time_ms"])
    return list(runs.values())


def split_rows_and_runs(
    format_name: str, cells: pd.DataFrame, rows: pd.DataFrame, spec: GpuSpec | None
) -> Found:
    """Keep as runs the rows that their other columns cast doubt on.

    `rows` is the table `cells` after the schema's check. `spec` is a GPU that the catalog may lack.
    """
    lines, cells, rows = rows.index, cells.reset_index(drop=True), rows.reset_index(drop=True)
    libraries: dict[int, str] = {}
    for name in (name for name in cells if _KERNEL.fullmatch(name_key(name))):
        libraries |= other_kernels.libraries(rows, cells[name])
    rows = schema.with_cells(rows, "backend", libraries)
    found = Found(rows.set_axis(lines), checked=True)
    found.notes += backend_notes(libraries.values())
    if (unread := _unread(cells, rows)).empty:
        return found
    # Times in another unit are left for the audit, which names their cause.
    usable = units.quarantine_wrong_units(features.with_specs(rows, spec))["status"] == "ok"
    unread, rows = unread[usable], rows[usable]
    tuning = [name for name in columns.tuning(cells) if name in unread]
    if rows.empty:
        return found
    # A launch's block is a parameter of a kernel, and attention's is a page of its cache.
    if not _has_field(rows, "kv_len").any():
        tuning += [n for n in unread if name_key(n) == "blocksize" and n not in tuning]
    doubtful = pd.Series(False, rows.index)
    counts: Counter[str] = Counter()

    def set_aside(doubts: Iterable[Doubt]) -> None:
        for where, why in doubts:
            new = where.reindex(rows.index, fill_value=False) & ~doubtful
            counts[why] += int(new.sum())
            doubtful[new] = True

    nameless = unread[tuning].notna().any(axis=1) & rows["backend"].isna()
    why = f"{', '.join(tuning)} configure a kernel of your own. Name it with --backend"
    set_aside([(nameless, why), *_by_meaning(rows, unread, spec)])
    set_aside(_by_comparison(rows[~doubtful], unread[~doubtful], tuning))
    set_aside(_by_time(rows[~doubtful], unread[~doubtful], spec))
    found.notes += [f"{n:,} of the rows are kept as runs: {why}." for why, n in (+counts).items()]
    found.runs = _as_runs(format_name, rows[doubtful], unread[doubtful])
    found.rows = found.rows[~doubtful.reindex(usable.index, fill_value=False).to_numpy()]
    return found
