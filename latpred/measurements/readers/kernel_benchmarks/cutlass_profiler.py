"""The CSV of `cutlass_profiler`: a row for each kernel that it tried on each problem."""

from __future__ import annotations

import math
import re
from typing import Any

import pandas as pd

from latpred.core.dtypes import DTYPES, find_dtype
from latpred.measurements.readers.found import Found, Options, unused_note
from latpred.measurements.readers.gpu_names import on_gpus
from latpred.measurements.runs import is_time
from latpred.measurements.tables.table import Table

FORMAT = "cutlass_profiler"
HEADER = ("Provider", "OperationKind", "Operation", "Runtime")

_SLOWER = "a slower kernel for the same problem"

# In lower case. For a GEMM `c` describes a tensor, and for a convolution it counts channels.
_TEXTS = (
    *("provider", "operationkind", "operation", "disposition", "status", "op_class"),
    *("gemm_kind", "a", "b", "conv_kind", "activation", "filter", "output", "d", "accum"),
)
_GEMM_SIZES = ("m", "n", "k", "batch_count")
_CONV_SIZES = (
    *("n", "h", "w", "c", "k", "r", "s", "g"),
    *("pad_h", "pad_w", "stride_h", "stride_w", "dilation_h", "dilation_w"),
)
_GRADS = {"fprop": "none", "dgrad": "input", "wgrad": "weight"}
_TYPE_SPELLINGS = {"fe4m3": "e4m3", "fe5m2": "e5m2", "s8": "int8"}
_WIDE_ACCUMULATORS = ("f32", "s32")
# A kernel's name has its accumulator's letter before the instruction's shape, or before "gemm".
_HALF_ACCUMULATOR = re.compile(r"_h(\d+(x\d+)*)?(gemm|fprop|[dw]grad)")
_OTHER_KERNELS = re.compile(r"spgemm|sptensorop|planar_complex|grouped|ue[48]m[03]")

Row = dict[str, Any]


def _dtype(record: Row, first: str, second: str) -> str | None:
    """The dtype of operands such as `f16:column`; None if latpred lacks it."""
    types = (record[name].partition(":")[0] for name in (first, second))
    dtypes = {find_dtype(_TYPE_SPELLINGS.get(name, name)) for name in types}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype == "fp32" and "tensorop" in record["op_class"] + record["operation"]:
        # Other kernels take fp32 to the tensor cores as 16 bits, or as three TF32 products.
        return "tf32" if "tf32" in record["operation"] else None
    return dtype


def _accumulates_narrowly(record: Row) -> bool:
    if record["accum"]:
        return record["accum"] not in _WIDE_ACCUMULATORS
    return bool(_HALF_ACCUMULATOR.search(record["operation"]))


def _other_arithmetic(record: Row, dtype: str, output: str) -> str | None:
    """How the kernel differs from torch's of that dtype, whose time would be another."""
    name, written = record["operation"], output.partition(":")[0]
    if _OTHER_KERNELS.search(name):
        return "a sparse, complex, grouped or block-scaled kernel"
    # Off the tensor cores CUTLASS has no other fp16 kernel, so that one stands where it is alone.
    if _accumulates_narrowly(record) and "simt" not in record["op_class"] + name:
        return "a kernel that accumulates in 16 bits, where latpred's ops do so in 32"
    usual = {"tf32": ("fp32", "tf32")}.get(dtype, (dtype,))
    usual = ("fp16", "bf16") if DTYPES[dtype].quantised else usual
    if written and find_dtype(written) not in usual:
        return f"a kernel that writes {written} from {dtype} operands"
    return None


def _gemm(record: Row) -> Row | str:
    if record["gemm_kind"] not in ("", "gemm", "universal"):
        return f"a {record['gemm_kind']} GEMM"
    if not (dtype := _dtype(record, "a", "b")):
        return f"operands of {record['a']} and {record['b']} on {record['op_class']}"
    # Before CUTLASS 3.1, C describes the output too.
    if other := _other_arithmetic(record, dtype, record["d"] or record["gemm_c"]):
        return other
    orders = [record[name].partition(":")[2] for name in "ab"]
    if not set(orders) <= {"row", "column"}:
        return "a GEMM on interleaved operands"
    m, n, layout = record["m"], record["n"], "".join("n" if o == "row" else "t" for o in orders)
    if layout == "tt":  # all column-major, which is torch's plain product transposed
        m, n, layout = n, m, "nn"
    row = {"op": "gemm", "dtype": dtype, "M": m, "N": n, "K": record["k"], "layout": layout}
    if record["batch_count"] > 1 and DTYPES[dtype].quantised:
        return f"a batch of {dtype} GEMMs"
    if record["batch_count"] > 1:
        return row | {"op": "bmm", "bs": record["batch_count"]}
    return row | {"quantize_input": False} if DTYPES[dtype].quantised else row


def _conv2d(record: Row) -> Row | str:
    dtype = _dtype(record, "activation", "filter")
    if not dtype or DTYPES[dtype].quantised or not record["activation"].endswith(":nhwc"):
        return f"a convolution of {record['activation']} on {record['op_class']}"
    if other := _other_arithmetic(record, dtype, record["output"]):
        return other
    pairs = (("r", "s"), ("pad_h", "pad_w"), ("stride_h", "stride_w"))
    dilated = record["dilation_h"] > 1 or record["dilation_w"] > 1
    if dilated or any(record[down] != record[across] for down, across in pairs):
        return "a convolution that is dilated or not square"
    if record["conv_kind"] not in _GRADS:
        return f"a convolution of kind {record['conv_kind']!r}"
    names = {"bs": "n", "c_in": "c", "c_out": "k", "height": "h", "width": "w", "kernel_size": "r"}
    names |= {"stride": "stride_h", "padding": "pad_h", "groups": "g"}
    row = {"op": "conv2d", "dtype": dtype, "channels_last": True}
    return row | {"grad": _GRADS[record["conv_kind"]]} | {k: record[v] for k, v in names.items()}


def _row(record: Row) -> Row | str:
    """The problem's op and shape, or why the record is skipped."""
    if record["status"] not in ("", "success") or record["disposition"] == "failed":
        return "a kernel that did not run"
    if not is_time(record["runtime"]):
        return "no time was recorded"
    convert = {"gemm": _gemm, "conv2d": _conv2d}.get(record["operationkind"])
    if convert is None:
        return f"{record['operationkind']} is not an op that latpred models"
    if record["beta"] != 0 and not math.isnan(record["beta"]):
        return "a product that adds a whole tensor (beta is not 0)"
    return convert(record)


def read(table: Table, options: Options) -> Found:
    """A row for each problem, with the time of its fastest kernel, as a library would choose."""
    sizes = _CONV_SIZES if table.has(["conv_kind"]) else _GEMM_SIZES
    used = (*_TEXTS, *sizes, "c", "beta", "runtime")
    table = table.named(used).with_numbers(sizes, ["beta", "runtime"])
    records = table.cells.reindex(columns=[*{*_GEMM_SIZES, *_CONV_SIZES}, "beta", "runtime"])
    records = records.assign(**{name: table.text(name).str.lower() for name in _TEXTS})
    records["gemm_c"] = table.text("" if "c" in sizes else "c").str.lower()
    found = Found(notes=unused_note("columns", [name for name in table.cells if name not in used]))
    fastest: dict[object, tuple[tuple[bool, float], int, Row]] = {}
    for line, record in zip(records.index, records.to_dict("records"), strict=True):
        row = _row(record)
        if isinstance(row, str):
            found.skipped[row] += 1
            continue
        row["backend"] = options.backend or record["provider"] or "cutlass"
        # A wrong kernel is kept for the audit to quarantine, and displaces no correct one.
        row["correct"] = record["disposition"] != "incorrect"
        problem = repr(row)
        row |= {"gpu": "", "gpu_time_ms": record["runtime"], "kernel": record["operation"]}
        found.skipped[_SLOWER] += problem in fastest
        entry = (_accumulates_narrowly(record), record["runtime"]), line, row
        fastest[problem] = min(fastest.get(problem, entry), entry, key=lambda entry: entry[0])
    rows = pd.DataFrame(
        [row for *_, row in fastest.values()], [at for _, at, _ in fastest.values()]
    )
    found.rows = on_gpus(table.path, rows, options, found).assign(timer="events")
    return found
