"""A user's own output from the public sources' profilers, handed to those sources' readers."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.measurements import schema
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import choose_gpus
from latpred.measurements.readers.kernel_benchmarks import looped_calls
from latpred.measurements.sources import aiconfigurator, llmservingsim, neusight, pipeweave, vidur
from latpred.measurements.sources.base import Rows
from latpred.measurements.tables import files, json_text
from latpred.measurements.tables.table import Table

AICONFIGURATOR = ("framework", "op_name", "latency")
VIDUR = ("n_embd", "num_tokens", "num_tensor_parallel_workers")
LLMSERVINGSIM = (("layer", "time_us"), ("prefill_chunk", "time_us"))
NEUSIGHT = ("OPName", "Latency")
PIPEWEAVE = ("M", "N", "K", "avg_duration")

_AIC_WHOLE = (
    *("m", "n", "k", "batch_size", "isl", "num_heads", "num_key_value_heads", "head_dim", "step"),
    *("window_size", "num_tokens", "hidden_size", "inter_size", "num_experts", "topk"),
    *("moe_tp_size", "moe_ep_size", "num_gpus", "message_size"),
)
_AIC_TEXTS = (
    *("framework", "version", "device", "op_name", "kernel_source", "gemm_dtype", "attn_dtype"),
    *("kv_cache_dtype", "moe_dtype", "distribution", "nccl_dtype", "allreduce_dtype"),
)


def _typed(
    table: Table, whole: Collection[str], real: Collection[str], texts: Collection[str] = ()
) -> Table:
    table = table.named((*whole, *real, *texts)).with_numbers(whole, real)
    as_text = {name: table.text(name) for name in texts if name in table.cells}
    return dataclasses.replace(table, cells=table.cells.assign(**as_text))


def _by_gpu(
    table: Table, names: pd.Series, options: Options, read: Callable[[pd.DataFrame, Any], Rows]
) -> Found:
    """Run a reader on each GPU's rows."""
    found = Found(checked=True)
    parts = []
    # The readers align columns on the index, which repeats where JSON has no line breaks.
    cells = table.cells if table.cells.index.is_unique else table.cells.reset_index(drop=True)
    for name, gpu in choose_gpus(table.path, names.unique(), options, found.notes).items():
        if not isinstance(gpu, GpuSpec):
            raise table.fault(None, "this format holds GPU timings. Pass a GPU's name to --gpu.")
        rows, skipped = read(cells[(names == name).to_numpy()], gpu)
        parts.append(rows)
        found.skipped.update(skipped)
    rows = schema.concat(parts)
    # One line can hold several kernels, and the readers do not say which line each came from.
    found.rows = rows.set_axis([0] * len(rows))
    return found


def read_aiconfigurator(table: Table, options: Options) -> Found:
    table = _typed(table, _AIC_WHOLE, ["latency"], _AIC_TEXTS)
    return _by_gpu(table, table.text("device"), options, aiconfigurator.read)


def read_neusight(table: Table, options: Options) -> Found:
    table = _typed(table, "BMNKH", ["Latency"], ["OPName", "Device"])
    left = Found()

    def read(cells: pd.DataFrame, spec: Any) -> Rows:
        rows, skipped = neusight.read(cells, spec)
        return Rows(
            looped_calls.separate_host_time(rows, [spec] * len(rows), "neusight", left), skipped
        )

    found = _by_gpu(table, table.text("Device"), options, read)
    return dataclasses.replace(found, runs=left.runs, notes=found.notes + left.notes)


def read_pipeweave(table: Table, options: Options) -> Found:
    table = _typed(table, "MNK", ["avg_duration"], ["hardware"])
    # Its tables of 16-bit GEMMs have the same columns as those of fp8, and differ in their names.
    if not options.dtype and re.search(r"gemm_(train|test)|(bf|fp)16", table.path.name.lower()):
        raise table.fault(None, "its name is not that of PipeWeave's fp8 tables. Pass --dtype.")
    read = functools.partial(pipeweave.read, dtype=options.dtype or pipeweave.DTYPE)
    return _by_gpu(table, table.text("hardware"), options, read)


def read_vidur(table: Table, options: Options) -> Found:
    medians = [name.lower() for name in table.cells if name.lower().endswith(".median")]
    sizes = (*VIDUR, "n_head", "n_kv_head", "n_expanded_embd")
    table = _typed(table, sizes, medians, ["use_gated_mlp"])
    # Its profiler writes compute/<gpu>/<organisation>/<model>/mlp.csv.
    folders = table.path.resolve().parts[:-1]
    model = "/".join(folders[-2:]) if folders[-4:-3] == ("compute",) else None
    return _by_gpu(table, table.text(""), options, lambda cells, gpu: vidur.read(cells, gpu, model))


def _config(path: Path) -> dict[str, Any]:
    files.check_size(path)
    start = json_text.START.search(files.head(path))
    records = json_text.records(path, start.end())[0] if start else []
    if len(records) != 1:
        raise files.fault(path, None, "it is not a model's config.json.")
    return records[0]


def read_llmservingsim(table: Table, options: Options) -> Found:
    """The files hold no shapes. Those follow from the folder's path, or from the options."""
    counts = ("tokens", "sequences", "prefill_chunk", "kv_prefill", "n_decode", "kv_decode")
    table = _typed(table, counts, ["time_us"], ["layer"])
    path = table.path.resolve()
    layout = re.search(r"([^/]+)/([^/]+/[^/]+)/([^/]+)/tp(\d{1,5})/[^/]+$", path.as_posix())
    gpu, model, dtype, tp = layout.groups() if layout else ("", None, None, None)
    beside = (folder / "configs" / "model" / f"{model}.json" for folder in path.parents)
    config = options.config or next(filter(Path.is_file, beside), None)
    dtype, ranks = options.dtype or dtype, options.tp or int(tp or 0)
    if not (config and dtype and ranks):
        given = {"--config": config, "--dtype": dtype, "--tp": ranks}
        missing = ", ".join(flag for flag, value in given.items() if not value)
        raise table.fault(None, f"LLMServingSim's tables hold no shapes. Pass {missing}.")
    sizes = _config(config)

    def read(cells: pd.DataFrame, gpu: str) -> Rows:
        return llmservingsim.read(cells, sizes, gpu=gpu, dtype=dtype, tp=ranks, model=model)

    return _by_gpu(table, pd.Series(gpu, table.cells.index, dtype=object), options, read)
