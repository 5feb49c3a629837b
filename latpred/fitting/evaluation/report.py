"""Write an evaluation as Markdown for people, JSON for programs and Parquet for plots."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.core import paths
from latpred.fitting import scoring
from latpred.fitting.evaluation.splits import SPLITS, split_of
from latpred.measurements.store import store

MARKDOWN = "evaluation.md"

_PREAMBLE = """# Evaluation

Written by `latpred evaluate --seed {seed}`. Each split retrains without its held-out rows. MAPE,
median and p90 are absolute percentage errors on latency. Coverage is the share of measurements
inside the 90% interval, and high/low is the median ratio of that interval's ends. The
baseline is the MAPE of `max(FLOPs / peak, bytes / bandwidth) / 0.8 + 3 us`. A mean weighs each GPU
equally.
"""


def summarise(scored: pd.DataFrame) -> dict[str, Any]:
    lines = pd.DataFrame(scoring.errors_by(scored, ["split", "op", "gpu"]))
    order = {label: at for at, label in enumerate(scored["split"].unique())}
    lines = lines.sort_values("split", key=lambda labels: labels.map(order), kind="stable")
    groups = lines.drop(columns="gpu").groupby(["split", "op"], sort=False)
    means = groups.mean().round(2).assign(rows=groups["rows"].sum()).reset_index()
    return {"means": means.to_dict("records"), "by_gpu": lines.to_dict("records")}


def _markdown(summary: dict[str, Any]) -> str:
    text = [_PREAMBLE.format(seed=summary["seed"]), *(f"{note}\n" for note in summary["notes"])]
    headers = ["op", "GPU", *scoring.FIGURE_HEADERS]
    for split in dict.fromkeys(line["split"] for line in summary["means"]):
        lines = [line for line in summary["by_gpu"] + summary["means"] if line["split"] == split]
        cells = [headers, ["---"] * 2 + ["--:"] * len(scoring.FIGURE_HEADERS)]
        for line in sorted(lines, key=lambda line: line["op"]):
            cells.append([line["op"], line.get("gpu", "**mean**"), *scoring.figure_cells(line)])
        text += [f"## {split}\n", f"Held out: {SPLITS[split_of(split)].held_out}.\n"]
        text += [*(f"| {' | '.join(row)} |" for row in cells), ""]
    return "\n".join(text)


def write(scored: pd.DataFrame, notes: list[str], seed: int, folder: Path) -> dict[str, Any]:
    summary = {"seed": seed, "notes": notes, **summarise(scored)}
    texts = {MARKDOWN: _markdown(summary), "evaluation.json": json.dumps(summary, indent=1) + "\n"}
    for name, text in texts.items():
        with paths.atomic_write(folder / name) as scratch:
            scratch.write_text(text, encoding="utf-8")
    labels = dict.fromkeys(["op", "gpu", "origin"], "string")
    store.write_parquet(scored.astype(labels), folder / "predictions.parquet")
    return summary
