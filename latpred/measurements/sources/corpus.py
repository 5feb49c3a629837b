"""The rows that a model may learn from: read, audited and grouped by op."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

import pandas as pd

from latpred.core.catalog import CPU
from latpred.core.progress import Report, silent
from latpred.measurements import features, schema
from latpred.measurements.audit import physics, units
from latpred.measurements.sources import (
    aiconfigurator,
    aiter,
    cudnn_frontend,
    deepbench,
    hipkittens,
    iree,
    llmservingsim,
    miopen,
    neusight,
    own,
    pipeweave,
    vidur,
)
from latpred.measurements.sources.base import Rows

# Each picks its tables from its source's files, and may pass over those that hold none of `ops`.
_READERS = {
    reader.ORIGIN: reader.read_files
    for reader in (
        aiconfigurator,
        aiter,
        cudnn_frontend,
        deepbench,
        hipkittens,
        iree,
        llmservingsim,
        miopen,
        neusight,
        pipeweave,
        vidur,
    )
}
_KEPT = ("gpu_time_ms", *schema.LABELS, "weight_copies", "held_out")


@dataclasses.dataclass
class Corpus:
    rows: dict[str, pd.DataFrame]  # by op
    set_aside: Counter[str]  # rows that were read but cannot be trusted, by reason
    skipped: Counter[str]  # rows of something that latpred does not model, by reason
    notes: list[str]


def gather(tables: Iterable[Rows], notes: Iterable[str] = (), ops: Collection[str] = ()) -> Corpus:
    """Audit checked tables, and regroup what passes by op. `ops` keeps only those."""
    corpus = Corpus({}, Counter(), Counter(), list(notes))
    parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for rows, skipped in tables:
        corpus.skipped.update(skipped)
        rows = rows[rows["op"].isin(ops)] if ops else rows
        on_cpu = rows["gpu"] == CPU
        if on_cpu.any():
            corpus.skipped["timed on a cpu"] += int(on_cpu.sum())
        # Later stages look up a spec for each category, used or not, and a cpu has none.
        rows = rows[~on_cpu].assign(gpu=lambda kept: kept["gpu"].cat.remove_unused_categories())
        flagged = rows["status"] != "ok"
        stated = rows.loc[flagged, "reason"].astype(object).fillna("marked as unusable")
        stated = stated.replace(
            f"^{units.WRONG_UNIT}.*", "their time is in another unit", regex=True
        )
        rows = rows[~flagged]
        impossible = physics.impossible(rows)
        for reasons in (stated, impossible.dropna().astype(object)):
            corpus.set_aside.update(reasons.value_counts().to_dict())
        rows = rows[impossible.isna().to_numpy()]
        for op, at in features.by_op(rows):
            parts[op.name].append(rows[["op", "gpu", "dtype", *op.field_names, *_KEPT]].iloc[at])
    corpus.rows = {name: schema.concat(parts.pop(name)) for name in list(parts)}
    return corpus


def public_tables(
    report: Report, ops: Collection[str] = (), *, download: bool
) -> tuple[Iterator[Rows], list[str]]:
    """The tables of the sources that are at hand, and a sentence on each source that is not."""
    from latpred.measurements.sources import downloads  # only here, as pooch is slow to import

    fetched = downloads.fetch(report, download=download)
    files = [file for file in fetched.files if file.source not in fetched.unreachable]

    def tables() -> Iterator[Rows]:
        done, total = 0.0, float(sum(file.local.stat().st_size for file in files))
        for source in dict.fromkeys(file.source for file in files):
            report("Reading the public sources", done, total)
            its_files = [file for file in files if file.source == source]
            yield from _READERS[source](its_files, ops)
            done += sum(file.local.stat().st_size for file in its_files)
        if files:
            report("Reading the public sources", total, total)

    return tables(), list(fetched.unreachable.values())


def load_public(
    report: Report = silent, ops: Collection[str] = (), *, download: bool = False
) -> Corpus:
    """The public sources alone; by default, only those that are already on this machine."""
    return gather(*public_tables(report, ops, download=download), ops)


def load_all(report: Report, ops: Collection[str], users: Iterable[Rows] = ()) -> Corpus:
    """A user's tables, our own, and the public sources, which are fetched if need be."""
    public, notes = public_tables(report, ops, download=True)
    return gather(itertools.chain(users, [own.read_packaged()], public), notes, ops)
