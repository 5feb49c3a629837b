"""A step's kernels, regrouped for simulators that time one block and repeat it for each layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.architectures.architecture import Heads
from latpred.errors import QueryError
from latpred.exporting.job import Job
from latpred.measurements.features import Array
from latpred.ops import OPS
from latpred.schedule.kernel import Kernel
from latpred.workloads.serving.deployment import Batch


class Part(NamedTuple):
    """One of a simulator's timings."""

    kernels: str  # the names of those that it covers, with spaces between them
    per_layer: int = 1  # times that the simulator counts it in each layer; 0 for once in a step


def one_kind_of_heads(job: Job, simulator: str) -> Heads:
    """The heads of a model that is one block repeated. Its layers may differ in their window."""
    kinds = set()
    for layer in job.model.layers:
        if not isinstance(layer.heads, Heads) or layer.heads.top_k:
            raise QueryError(
                f"{job.model.name} has latent, linear or sparse attention, which an export for "
                f"{simulator} cannot hold. Try aiconfigurator, or `latpred plan`."
            )
        heads = layer.heads
        kinds.add((heads.n_heads, heads.kv_heads, layer.inter, layer.experts))
    if len(kinds) > 1:
        raise QueryError(f"{simulator} repeats one block, and {job.model.name}'s layers differ.")
    return heads


def prompt(tokens: int) -> Batch:
    return Batch(prefills=1, chunk=tokens)


def check_placed(job: Job, simulator: str, *names: str) -> None:
    """Refuse a model with a kernel that none of `names` covers, since its time would be lost.

    Attention has its own table, and the simulators place the collectives themselves.
    """
    placed = set(" ".join(names).split())
    lost = [
        kernel.name
        for kernel in job.kernels(job.ranks[-1], prompt(1))
        if kernel.name not in placed and OPS[kernel.op].kind != "collective"
        if kernel.op != "attention"
    ]
    if lost:
        listed = ", ".join(dict.fromkeys(lost))
        raise QueryError(f"{simulator}'s tables have no place for {job.model.name}'s {listed}.")


def part_times_ms(
    job: Job,
    parts: Mapping[str, Part],
    counts: Sequence[int],
    kernels_at: Callable[[int], Counter[Kernel]],
) -> pd.DataFrame:
    """A row for each count of tokens, and a column for each part: 0 where the model lacks it."""
    part_of = {name: title for title, part in parts.items() for name in part.kernels.split()}
    calls = [
        (row, part_of[kernel.name], kernel, launches)
        for row, count in enumerate(counts)
        for kernel, launches in kernels_at(count).items()
        if kernel.name in part_of
    ]
    times_ms = {title: np.zeros(len(counts)) for title in parts}
    prices_ms = job.tally.times_ms([kernel for _, _, kernel, _ in calls]) if calls else ()
    for (row, title, _, launches), price_ms in zip(calls, prices_ms, strict=True):
        repeats = parts[title].per_layer * len(job.model.layers) or 1
        times_ms[title][row] += launches * price_ms / repeats
    return pd.DataFrame(times_ms, index=list(counts))


def attention_ms(job: Job, tp: int, *, bs: Any, seq: Any, cached: Any) -> Array:
    """The mean layer's attention for `bs` sequences of `seq` new and `cached` old tokens."""
    times_ms = [
        launches * job.tally.sweep_ms(kernel, bs=bs, seq=seq, kv_len=cached + seq)
        for kernel, launches in job.kernels(tp, prompt(1)).items()
        if kernel.op == "attention"
    ]
    mean_ms: Array = np.sum(times_ms, axis=0) / len(job.model.layers)
    return mean_ms
