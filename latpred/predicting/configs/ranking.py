"""Put a kernel's configurations in order of their time at one shape."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latpred.core.catalog import is_cpu, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.errors import QueryError
from latpred.ops import find_op, triton_block, triton_matmul
from latpred.ops.base import Op, Shape
from latpred.ops.query import as_values, as_word, check_cache, check_dtype, check_value
from latpred.predicting.configs import given, unmeasured
from latpred.predicting.configs.given import MAX_CONFIGS, Columns
from latpred.predicting.learned import answering, storage
from latpred.predicting.learned.answering import Asked
from latpred.predicting.learned.storage import LearnedOp

if TYPE_CHECKING:
    import pandas as pd

_TIMES = ("gpu_time_ms", "low_ms", "high_ms")


class Ranking(NamedTuple):
    order: Any  # the configurations' positions, the fastest first
    columns: dict[str, Any]  # in the order that they were given
    notes: list[str]
    unread: list[Any]  # the names of what they vary in and the op lacks
    fields: Shape  # as the formula took them


def rankable(name: object) -> tuple[Op, LearnedOp | None]:
    """The op with the fields of its configuration, and what was learned of it if anything."""
    if (library := find_op(name)) is None:
        learned = storage.require(name)
        return learned.op, learned
    if (op := triton_matmul.with_tiles(library)) is None:
        raise QueryError(
            f"latpred has no formula for the configurations of {library.name}, only for those of "
            f"a matrix product. Time some, and pass them to `learn` with like={library.name!r}."
        )
    return op, None


def _price_learned(asked: Asked, s: Shape, count: int) -> tuple[dict[str, Any], list[str]]:
    op = asked.learned.op
    shapes = np.column_stack([np.broadcast_to(x, count) for x in vars(s).values()])
    answers = answering.answer_many(asked, shapes)
    if np.isnan(answers.columns["gpu_time_ms"]).any():
        raise answering.no_model(asked, "Rank it where it was timed.")
    reasons, resources = np.full(count, ""), {}
    if op.triton and asked.spec:
        hw, like = hardware(asked.spec, asked.dtype, COLD_COPIES), op.as_like(op.named(shapes.T))
        block = triton_block.block(np, like, op.triton.product(np, like), hw)
        reasons, resources = unmeasured.why_not(like, block, hw, count), unmeasured.resources(block)
    # What the table saw outranks what the formula expects.
    why_not = [
        reason if ran is None else "" if ran else "it failed in your table"
        for reason, ran in zip(reasons.tolist(), answers.verdicts, strict=True)
    ]
    return answers.columns | {
        "why_not": np.array(why_not, object),
        **resources,
    }, answers.distinct_notes()


def rank_columns(
    name: object,
    columns: Columns,
    count: int,
    gpu: object,
    dtype: object,
    shape: Mapping[str, Any],
) -> Ranking:
    """As `rank`, without pandas, which a kernel's process should not have to import."""
    op, learned = rankable(name)
    if not 0 < count <= MAX_CONFIGS:
        raise QueryError(f"Give from 1 to {MAX_CONFIGS:,} configurations to rank.")
    shape = dict(shape)
    cache = shape.pop("cache", None)
    if learned:
        asked = Asked.of(learned, gpu, dtype, use_measurements=True)
        s = given.checked_shape(op, columns, shape, asked.dtype)
        priced, notes = _price_learned(asked, s, count)
        named = "backend" in op.field_names and "backend" in {*columns, *shape}
        notes += answering.check_labels(learned.op, named or None, cache or learned.op.cache)
    elif is_cpu(gpu):
        raise QueryError("Triton's matmul has no model on a cpu. Name a GPU.")
    else:
        assert isinstance(op, triton_matmul.TritonMatmul)
        spec = resolve_gpu(gpu)
        dtype = check_dtype(spec, dtype)
        if "quantize_input" in op.field_names and "quantize_input" not in columns:
            shape.setdefault("quantize_input", False)  # tl.dot takes both operands as they are
        s = given.checked_shape(op, columns, shape, dtype)
        s.BLOCK_M = np.broadcast_to(s.BLOCK_M, count)  # so that every result is a column
        priced, notes = unmeasured.price(op, spec, dtype, check_cache(cache), s, count)

    fits = priced["why_not"] == ""
    # Infinity is what Triton's autotuner records for one that cannot launch.
    times = {name: np.where(fits, priced.pop(name), np.inf) for name in _TIMES}
    unread = [
        name
        for name, cells in columns.items()
        if given.field_of(op, name) is None and cells.count(cells[0]) < count
    ]
    order = np.argsort(times["gpu_time_ms"], kind="stable")
    return Ranking(order, times | {"fits": fits} | priced, notes, unread, s)


def _configs_of(learned: LearnedOp) -> list[dict[str, Any]]:
    op = learned.op
    _, first = np.unique(learned.rows.shapes[:, len(op.sizes) :], axis=0, return_index=True)
    rows = (as_values(op, row, op.dtype or "bf16") for row in learned.rows.shapes[first].tolist())
    return [{name: op.as_written(name, row[name]) for name in op.config} for row in rows]


def _usual_configs(name: object, shape: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that agree with whatever part of the configuration the shape gives."""
    op, learned = rankable(name)
    configs = _configs_of(learned) if learned else triton_matmul.USUAL_CONFIGS
    fields = {field.name: field for field in op.fields if field.name in configs[0]}
    for field, value in given.by_field(op, shape).items():
        if field in fields and value is not None:
            wanted = as_word(check_value(fields[field], value))
            configs = [config for config in configs if as_word(config[field]) == wanted]
            if not configs:
                raise QueryError(f"No usual configuration has {field}={value}. Pass your own.")
    return configs


def _stated_dtype(columns: Columns) -> object:
    stated = set(columns.get("dtype", ())) - {None}
    if len(stated) > 1:
        raise QueryError("The configurations have several dtypes. Rank those of one.")
    return next(iter(stated), None)


def rank(
    op: str,
    configs: pd.DataFrame | Iterable[Any] | None = None,
    *,
    gpu: str | GpuSpec | os.PathLike[str],
    dtype: object = None,
    **shape: Any,
) -> pd.DataFrame:
    """The configurations, fastest first, with `gpu_time_ms`, `low_ms`, `high_ms` and `fits`.

    Those that do not fit come last, with an infinite time and the reason in `why_not`. The index is
    each one's own, or its position in the list. `attrs["notes"]` says what to distrust.

    Args:
        op: "gemm", "bmm" or "grouped_gemm" for Triton's usual matmul, or a name given to `learn`.
        configs: A DataFrame, or a list of dicts or of `triton.Config`s. A matmul's have `BLOCK_M`,
            `BLOCK_N`, `BLOCK_K` (or `BLOCK_SIZE_M`, ...), `num_warps` and `num_stages`. By default,
            30 usual ones, or those in a learned op's table.
        gpu: As in `predict`.
        dtype: As in `predict`. Triton multiplies fp32 tensors in "tf32" unless it is told not to.
        **shape: The op's fields, and any part of the configuration that all of them share.
    """
    import pandas as pd

    from latpred.measurements import columns as own_columns
    from latpred.predicting.query_table import with_answers

    if isinstance(configs, pd.DataFrame):
        if configs.columns.has_duplicates:
            raise QueryError("The configurations have two columns of one name. Keep one.")
        frame, count = configs, len(configs)
        cells = configs.to_numpy(object, na_value=None).T.tolist()
        columns = dict(zip(configs.columns, cells, strict=True))
    elif isinstance(configs, str | Mapping) or not isinstance(configs, Iterable | None):
        raise QueryError("configs must be a DataFrame, or a list of dicts or of triton.Configs.")
    else:
        records = given.records_of(_usual_configs(op, shape) if configs is None else configs)
        frame, count, columns = None, len(records), given.columns_of(records)
    dtype = _stated_dtype(columns) if dtype is None else dtype
    ranking = rank_columns(op, columns, count, gpu, dtype, shape)

    order = ranking.order
    added = {name: np.broadcast_to(x, count)[order] for name, x in ranking.columns.items()}
    cells = {name: given.as_array(each)[order] for name, each in columns.items() if frame is None}
    if not columns.keys().isdisjoint(added):
        ordered = pd.DataFrame(cells, order) if frame is None else frame.take(order)
        ranked = with_answers(ordered, added)
    # With no clash, join at once: each step in pandas costs as much as the formula.
    elif frame is None:
        ranked = pd.DataFrame(cells | added, order, copy=False)
    else:
        ordered = frame.take(order)
        ranked = pd.concat([ordered, pd.DataFrame(added, ordered.index, copy=False)], axis=1)
    if "fits" in columns:  # it was ranked before, and its columns go back to their usual order
        ranked = ranked[[*ranked.columns.difference(list(added), sort=False), *added]]
    ranked.attrs = {"notes": ranking.notes}
    earlier = added.keys() if "fits" in columns or "why_not" in columns else ()
    for name in own_columns.own_names(columns):
        if name not in ranking.unread or str(name).removeprefix("input_") in earlier:
            continue
        ranking.notes.append(f"{name} was not used: the times are the same for all of its values.")
        if own_columns.is_tuning(name):
            warnings.warn(ranking.notes[-1], stacklevel=2)
    return ranked
