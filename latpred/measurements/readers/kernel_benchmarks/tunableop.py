"""The results file of PyTorch's TunableOp: the fastest solution for each GEMM, with no header.

A key such as `tn_6144_32_4096` describes BLAS's column-major call, which is torch's transposed:
its sizes run N, M, K, and its letters are the second operand's and then the first's.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.core.dtypes import DTYPES, find_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import on_gpus
from latpred.measurements.runs import is_time
from latpred.measurements.tables import delimited, files
from latpred.measurements.tables.table import Table
from latpred.ops import OPS

FORMAT = "tunableop"

_COLUMNS = ("operator", "key", "solution", "time")
_FIRST_ENTRY = re.compile(
    r"""^[\s"|]*(?:Validator|\w*TunableOp_\w+)[" ]*([,;\t| ])[\s"]*(?:[A-Z_]{4}|[nt]{2}_\d)""",
    re.MULTILINE,
)
_ENTRY = re.compile(r"Validator|\w*TunableOp_\S+")
# A scaled GEMM lists the types of both operands and of the output.
_OPERATOR = re.compile(
    r"(?P<kind>\w+)TunableOp_(?P<dtype>Float8_[^_]+|[^_]+)(?P<others>_\S+)?_[NT]{2}",
)
_KEY = re.compile(
    r"(?P<second>[nt])(?P<first>[nt])_(?P<N>\d+)_(?P<M>\d+)_(?P<K>\d+)(?:_B_(?P<bs>\d+))?"
    r"(?:_ld_\d+_\d+_\d+)?(?:_rw_[01])?(?:_bias_(?P<bias>\w+))?",
    re.ASCII,
)
_OPS = {"Gemm": "gemm", "GemmAndBias": "gemm", "ScaledGemm": "gemm", "GemmStridedBatched": "bmm"}


def separator(head: str) -> str | None:
    """What separates the cells, if this is the head of such a file."""
    entry = _FIRST_ENTRY.search(head) if "TunableOp_" in head or "PT_VERSION" in head else None
    return entry[1] if entry else None


def _table(path: Path, between: str) -> Table:
    """The validators and the results. BLAS's parameters may follow the time, and repeat the key."""
    entries: dict[int, list[str | None]] = {}
    other_lines = []
    files.check_lines(path)
    with files.open_text(path) as text:
        for number, line in enumerate(text, 1):
            cells = delimited.split(line.strip(" \n\ufeff"), between)
            if cells and _ENTRY.fullmatch(cells[0]):
                if any(cells[len(_COLUMNS) :]) and not cells[4].startswith("BLAS_PARAMS"):
                    raise files.fault(path, number, "it has more cells than a result's four.")
                entries[number] = [cell or None for cell in [*cells, "", "", ""][: len(_COLUMNS)]]
            elif "TunableOp_" in line:
                raise files.fault(path, number, f"its cells are not parted by {between!r}.")
            elif any(cells):
                other_lines.append(number)
    notes = [f"The text on line {number} is not part of the results." for number in other_lines[:1]]
    cells = pd.DataFrame(list(entries.values()), list(entries), _COLUMNS, dtype=object)
    return Table(path, cells, separator=between, notes=tuple(notes))


def _row(operator: re.Match[str], key: re.Match[str]) -> dict[str, Any] | str:
    """The result's op and shape, or why it is skipped."""
    op, dtype = _OPS.get(operator["kind"]), find_dtype(operator["dtype"])
    if op is None:
        return f"{operator['kind']}TunableOp is not an op that latpred models"
    if dtype is None:
        return f"dtype {operator['dtype']}"
    if DTYPES[dtype].quantised and re.search(
        r"_(float|Float8_[^_]+_Float8_[^_]+)$", operator["others"] or ""
    ):
        return "a scaled GEMM whose output is not 16 bits wide"
    layout = key["first"] + key["second"]
    if not any(field.name == "layout" and layout in field.choices for field in OPS[op].fields):
        return f"a {op} of layout {layout}"
    row = {"op": op, "dtype": dtype, "layout": layout, **{n: int(key[n]) for n in "MNK"}}
    if op == "bmm":
        return row | {"bs": int(key["bs"] or 1)}
    row["bias"] = operator["kind"] == "GemmAndBias" or key["bias"] not in (None, "None")
    return row | {"quantize_input": False} if DTYPES[dtype].quantised else row


def _check_architecture(table: Table, validators: pd.DataFrame, gpu: object) -> None:
    for line, name in validators.loc[validators["key"] == "GCN_ARCH_NAME", "solution"].items():
        ran_on = str(name).partition(":")[0]
        if isinstance(gpu, GpuSpec) and gpu.compute_capability not in ("", ran_on):
            cause = f"it was tuned on {ran_on}, but {gpu.id} is {gpu.compute_capability}"
            raise table.fault(line, f"{cause}. Pass the right --gpu.")


def read(path: Path, between: str, options: Options) -> Found:
    table = _table(path, between)
    is_validator = table.cells["operator"] == "Validator"
    _check_architecture(table, table.cells[is_validator], options.gpu)
    # A GEMM that no solution could run has a time of inf.
    table.cells["time"] = table.cells["time"].mask(table.text("time").str.lower() == "inf")
    results = table.with_numbers(real=["time"]).cells[~is_validator]
    if results.empty:
        raise table.fault(None, "it has validators and no results: nothing was tuned.")
    found = Found(notes=list(table.notes))
    rows = {}
    for line, name, key_text, solution, time_ms in results.itertuples():
        operator, key = _OPERATOR.fullmatch(name), _KEY.fullmatch(key_text or "")
        if not (operator and key):
            example = "GemmTunableOp_Half_TN, tn_6144_32_4096"
            raise table.fault(line, f"it must start with an operator and a key, as in {example}.")
        row = _row(operator, key) if is_time(time_ms) else "no time was recorded"
        if isinstance(row, str):
            found.skipped[row] += 1
        else:
            rows[line] = row | {"gpu": "", "gpu_time_ms": time_ms, "kernel": solution}
    frame = on_gpus(path, pd.DataFrame(list(rows.values()), list(rows)), options, found)
    found.rows = frame.assign(backend=options.backend or "torch", timer="events")
    return found
