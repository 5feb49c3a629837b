"""`latpred plot`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import options
from latpred.cli.model import predict_on
from latpred.cli.output import note, say
from latpred.errors import DataError, QueryError, suggest
from latpred.ops import OPS
from latpred.ops.base import Field, Op
from latpred.ops.query import check_value
from latpred.workloads.serving.engine import (
    USUAL_SKEW,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Out = Annotated[Path, typer.Option("--out", "-o", help="The picture: .png, .svg or .pdf.")]
OpDtype = Annotated[str | None, typer.Option("--dtype", help="Default: bf16, or fp16 without it.")]

_POINTS = 128  # at most, along a linear axis
_STEPS_PER_DOUBLING = 4  # along a logarithmic one


def register(app: typer.Typer) -> None:
    plot = typer.Typer(no_args_is_help=True)
    for command in (sweep, roofline, model, evaluation):
        plot.command()(command)
    app.add_typer(plot, name="plot", help="Draw predictions. Needs the `plot` extra.")


def _write(figure: Figure, out: Path) -> None:
    from latpred.plotting import save

    save(figure, out)
    say(f"Wrote {out}")


def _definition(op: str) -> Op:
    from latpred.predicting.learned.storage import definition

    return definition(op)


def _fields(op: str, words: Sequence[str]) -> dict[str, str]:
    names = _definition(op).field_names
    fields: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or name in fields:
            raise QueryError(f"Cannot read {word!r}. Give each field once, as in M=1.")
        if name not in names:
            raise QueryError(f"{op} has no field {name!r}. {suggest(name, names)}")
        fields[name] = value
    return fields


def _values(field: Field, text: str) -> Any:
    """A list for `1,2,4`, `LOW:HIGH` or `LOW:HIGH:STEP`; otherwise the text itself."""
    parts = re.split(r":|\.\.", text)
    if len(parts) == 1:
        return text.split(",") if "," in text else text
    if len(parts) > 3 or field.kind in ("flag", "dtype"):
        raise QueryError(f"Cannot read {field.name}={text}. A range is LOW:HIGH or LOW:HIGH:STEP.")
    low, high, *step = (float(check_value(field, part)) for part in parts)
    if low >= high or step == [0]:
        raise QueryError(f"{field.name}={text} must rise: LOW:HIGH, or LOW:HIGH:STEP.")
    if step:
        return (low + at * step[0] for at in range(int((high - low) / step[0] + 1e-9) + 1))
    if field.kind == "real":
        return [low + (high - low) * at / _POINTS for at in range(_POINTS + 1)]
    # Round sizes, as models have them: an odd N or K would run other, slower kernels.
    start, stop = int(low), int(high)
    if stop < 8 * start or stop - start <= _POINTS:
        stride = 2 ** max(0, math.ceil(math.log2((stop - start) / _POINTS)))
        between = list(range(start // stride * stride, stop, stride))
    else:
        steps = range(_STEPS_PER_DOUBLING, 2 * _STEPS_PER_DOUBLING)
        between = [
            (n << at) // _STEPS_PER_DOUBLING for at in range(stop.bit_length()) for n in steps
        ]
    return sorted({start, stop, *(value for value in between if start < value < stop)})


def sweep(
    op: Annotated[str, typer.Argument(help=f"A learned op, or one of: {', '.join(OPS)}.")],
    fields: Annotated[
        list[str],
        typer.Argument(help="NAME=VALUE. One is the axis: LOW:HIGH, LOW:HIGH:STEP or 1,2,4."),
    ],
    gpu: options.Gpus,
    dtype: OpDtype = None,
    backend: options.Backend = None,
    cache: Annotated[str, typer.Option(help="cold, or warm for operands in L2.")] = "cold",
    data: Annotated[
        Path | None, typer.Option(help="A measurement table to draw, in place of the stored rows.")
    ] = None,
    folder: options.Trained = None,
    out: Out = Path("sweep.png"),
) -> None:
    """Latency against one dimension, with its interval and your measurements.

    Example: latpred plot sweep gemm M=1:8192 N=28672 K=8192 --gpu A100 --gpu H100
    """
    from latpred.plotting import plot_sweep
    from latpred.predicting.learned.tables import read_queries

    known = {field.name: field for field in _definition(op).fields}
    shape = {name: _values(known[name], text) for name, text in _fields(op, fields).items()}
    figure = plot_sweep(
        op,
        gpu=gpu,
        dtype=dtype,
        backend=backend,
        cache=cache,
        measurements=read_queries(data, note) if data else None,
        predictor=folder,
        **shape,
    )
    _write(figure, out)


def roofline(
    gpu: Annotated[str, typer.Option(help="A GPU's name or spec file.")],
    kernels: Annotated[
        list[str] | None, typer.Argument(help="Each an op and its fields: gemm M=1 N=4096 K=4096.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="A table of kernels instead; a `name` column labels them.")
    ] = None,
    dtype: OpDtype = None,
    backend: options.Backend = None,
    folder: options.Trained = None,
    out: Out = Path("roofline.png"),
) -> None:
    """Chosen kernels under a GPU's bandwidth and compute limits.

    Example: latpred plot roofline --gpu H100 gemm M=8 N=8192 K=8192 add numel=50000000
    """
    import pandas as pd

    from latpred.plotting import plot_roofline
    from latpred.predicting.learned.tables import read_queries

    if bool(kernels) == bool(file):
        raise QueryError("Give either kernels, such as gemm M=1 N=4096 K=4096, or --file.")
    if file:
        table = read_queries(file, note)
    else:
        rows = _kernel_rows(" ".join(kernels or ()).split())
        table = pd.DataFrame(rows, index=range(1, len(rows) + 1))
    for name, default in (("dtype", dtype), ("backend", backend)):
        if default:
            table[name] = table[name].astype(object).fillna(default) if name in table else default
    word = "line" if file else "kernel"
    _write(plot_roofline(table, gpu=gpu, predictor=folder, row_word=word), out)


def _kernel_rows(words: list[str]) -> list[dict[str, str]]:
    """A word without "=" is an op, and starts the next kernel."""
    groups: list[list[str]] = []
    for word in words:
        if "=" not in word or not groups:
            groups.append([])
        groups[-1].append(word)
    rows = []
    for op, *given in groups:
        labels = [word for word in given if word.startswith(("dtype=", "name="))]
        shape = _fields(op, [word for word in given if word not in labels])
        rows.append({"op": op, **shape, **dict(word.split("=", 1) for word in labels)})
    return rows


def model(
    context: typer.Context,
    config: options.Config,
    gpu: options.Gpus,
    phase: options.Phase = None,
    bs: options.BatchSize = 1,
    seq: options.Seq = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    backend: options.Backend = None,
    ep: options.Ep = 1,
    skew: options.Skew = USUAL_SKEW,
    link_gbs: options.LinkGbs = None,
    folder: options.Trained = None,
    out: Out = Path("model.png"),
) -> None:
    """Where one step of a model spends its time, across GPUs.

    Example: latpred plot model llama70b --gpu A100-80GB --gpu H100 --gpu B200 --tp 4 --bs 32
    """
    from latpred.plotting import plot_models

    results = predict_on(context.params)
    _write(plot_models(results), out)


def evaluation(
    path: Annotated[
        Path,
        typer.Argument(
            help="The --out folder of `evaluate` or `train --holdout`, or a table with "
            "measured_ms and gpu_time_ms."
        ),
    ],
    split: Annotated[list[str] | None, typer.Option(help="Only this split; repeatable.")] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only this op; repeatable.")] = None,
    out: Out = Path("evaluation.png"),
) -> None:
    """Predicted against measured, for each split of an evaluation."""
    from latpred.measurements.tables import read_table
    from latpred.plotting import plot_evaluation

    if path.is_dir():
        path /= "predictions.parquet"
        if not path.exists():
            raise DataError(f"There is no {path}. `latpred evaluate --out DIR` writes one.")
    rows = read_table(path, note)
    for column, wanted in (("split", split), ("op", op)):
        if wanted:
            if column not in rows:
                raise DataError(f"{path} has no {column} column. Leave out --{column}.")
            present = [str(name) for name in rows[column].unique()]
            for name in set(wanted) - set(present):
                raise QueryError(f"{path} has no {column} {name!r}. {suggest(name, present)}")
            rows = rows[rows[column].astype(str).isin(wanted)]
    _write(plot_evaluation(rows), out)
