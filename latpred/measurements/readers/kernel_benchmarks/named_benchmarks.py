"""The op and the shapes of a benchmark, from its name and its axes: for NVBench and Triton."""

from __future__ import annotations

import math
import re
from typing import Any

from latpred.core.dtypes import find_dtype
from latpred.core.text import name_key
from latpred.errors import QueryError
from latpred.measurements import columns
from latpred.measurements.readers import shape_labels
from latpred.measurements.readers.found import Options
from latpred.measurements.readers.shape_labels import Label
from latpred.measurements.tables.numbers import number
from latpred.ops import OPS
from latpred.ops.query import check_shape

# What benchmarks call our fields, besides their own names.
_SPELLINGS = {
    "bs": "batch batchsize batchcount b",
    "seq": "seqlen nctx",
    "n_heads": "heads numheads h",
    "head_dim": "dhead",
    "rows": "m",
    "hidden": "n cols hiddensize",
    "numel": "elements numelements nelements size n",
}
# These are too common as names to trust, unless the user has named the op.
_LOOSE = ("numel", "rows", "hidden")
_TYPE_DECORATION = re.compile(r"^(?:\w+::)?_*(?:nv_)?|_t$")  # as in __nv_bfloat16 and half_t
_LAUNCH_AXIS = re.compile(r"(num_?)?threads|block_?size|tile", re.I)

Axes = dict[str, Any]

AXIS_NAMES = {
    *(name_key(name) for op in OPS.values() for name in op.field_names),
    *(word for words in _SPELLINGS.values() for word in words.split()),
}


def as_text(value: Any) -> str:
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


def axis_value(value: Any) -> int | float | str:
    figure = number(value)
    if not math.isfinite(figure):
        return as_text(value)
    return int(figure) if figure.is_integer() else figure


def label_of(name: str, options: Options) -> Label:
    """The op that --op or the name gives. Raises QueryError if neither says just what ran."""
    stated = shape_labels.parse(options.shape, whole=False) if options.shape else None
    label = shape_labels.of_benchmark(name, stated)
    if label is None:
        raise QueryError("Its name holds no op. Pass --op for rows.")
    if label.unexplained and not stated:
        words = " ".join(label.unexplained)
        raise QueryError(
            f"Its name also says {words!r}. If that is no matter, pass --op {label.op}."
        )
    if others := [word for word in label.unexplained if shape_labels.changes_the_op(word)]:
        raise QueryError(f"Its name says {others[0]!r}, which {label.op} does not have.")
    return label


def _varying_axes(points: list[Axes]) -> set[str]:
    names = {name for point in points for name in point}
    return {name for name in names if len({point.get(name) for point in points}) > 1}


def tuning_axes(points: list[Axes]) -> list[str]:
    """The axes that hold a tuning parameter, such as `Stages`, with one value throughout."""
    varying = _varying_axes(points)
    fixed = (name for name in next(iter(points), ()) if name not in varying)
    return [name for name in fixed if columns.is_tuning(name) or _LAUNCH_AXIS.match(name)]


def shapes_of(label: Label, points: list[Axes], options: Options) -> list[tuple[Axes, str]]:
    """The op's fields and its dtype at each point. Raises QueryError if an axis is neither."""
    tuning, varying = tuning_axes(points), _varying_axes(points)
    problems = ({k: v for k, v in point.items() if k not in tuning} for point in points)
    return [_shape(label, axes, varying, options) for axes in problems]


def _shape(label: Label, axes: Axes, varying: set[str], options: Options) -> tuple[Axes, str]:
    op = OPS[label.op]
    spellings = {
        word: name
        for name in op.field_names
        for word in _SPELLINGS.get(name, "").split()
        if options.shape or name not in _LOOSE
    }
    spellings |= {name_key(name): name for name in op.field_names}
    own: dict[str, Any] = {}
    dtypes = set()
    for axis, value in axes.items():
        field = spellings.get(name_key(axis.partition("{")[0]))
        if field and field not in own:
            own[field] = value
        elif dtype := find_dtype(_TYPE_DECORATION.sub("", str(value))):
            dtypes.add(dtype)
        else:
            op_would_help = name_key(axis) in AXIS_NAMES and not options.shape
            fix = " Pass --op with its op." if op_would_help else ""
            varies = " varies, and" if axis in varying else ""
            raise QueryError(f"Its axis {axis}{varies} is no field of {op.name}.{fix}")
    if len(dtypes) > 1:
        raise QueryError("Its axes name several dtypes.")
    shape = dict(label.fields) | own
    stated = next(iter(dtypes), label.dtype or options.dtype)
    try:
        check_shape(op, shape, stated or "fp32")
    except QueryError as error:
        raise QueryError(f"{error} --shape adds what no axis gives.") from error
    if stated is None:
        raise QueryError("Nothing names a dtype that latpred models: pass --dtype.")
    if "causal" in op.field_names and "causal" not in shape and number(shape["seq"]) > 1:
        raise QueryError("Nothing says whether it is causal: add causal= to --shape.")
    return shape, stated
