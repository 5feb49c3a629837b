"""Write the tables of docs/accuracy.md and the README from the report of `latpred evaluate`.

Usage: latpred evaluate --out models && python benchmarks/accuracy.py
"""

import json
from pathlib import Path

import pandas as pd
from pages import markdown, replace_section

from latpred.fitting.evaluation import kernel_sets

ROOT = Path(__file__).parents[1]
FIGURES = ["Rows", "Error", "Baseline", "Coverage", "High / low"]

# What each split of a table holds out.
GRIDS = {
    "shapes": "A fifth of the (N, K) pairs or head geometries",
    "new-sizes": "Whole values of N and of K; whole (group, `head_dim`) pairs",
    "beyond": "M >= 8192",
    "shapes-plain": "As `shapes`, with no backend or cache state in any row",
    "beyond-plain": "As `beyond`, likewise",
}
FAMILIES = {
    "family": "The GPU's whole family",
    "family-plain": "The same, with no backend or cache state in any row",
}
UNSEEN_GPUS = {"gpu": "The GPU", "vendor": "Every AMD card", "fp32": "These three GPUs' fp32 rows"}
VENDORS = {"vendors-unseen": "All these tables", "vendors-shapes": "A third of the shape families"}
SOURCES = {"source": "This source of the GPU", "qwen72b": "Qwen-72B's shapes, in Vidur's rows"}


def figures(line):
    errors = f"{line.mape:.1f}%", f"{line.baseline_mape:.1f}%"
    return [f"{line.rows:,}", *errors, f"{line.coverage:.0f}%", f"{line.high_over_low:.2f}"]


def lines_of(table, split):
    if not (table["split"] == split).any():
        raise SystemExit(f"The report lacks the split {split}. Run all of `latpred evaluate`.")
    return list(table[table["split"] == split].itertuples())


def kernel_set_lines(means, split):
    """Each set's title and its line."""
    by_set = {line.op: line for line in lines_of(means, split)}
    return {
        name if name.startswith(("tf32", "bmm")) else name[0].upper() + name[1:]: by_set[name]
        for name in kernel_sets.NAMES
    }


def off_grid(means):
    named, default = (kernel_set_lines(means, f"off-grid-{how}") for how in ("sets", "default"))
    rows = []
    for name, line in named.items():
        _, error, _, *interval = figures(default[name])
        rows.append([name, *figures(line), error, *interval])
    return markdown(["Kernels", *FIGURES, "Default error", "Its coverage", "Its high / low"], rows)


def headline(means):
    named = kernel_set_lines(means, "off-grid-sets")
    rows = [[name, *figures(line)] for name, line in named.items()]
    headers = ["Kernels", "Rows", "latpred", "Baseline", "Inside the interval", "Its high / low"]
    return markdown(headers, rows)


def off_grid_ops(means):
    rows = [[f"`{line.op}`", *figures(line)] for line in lines_of(means, "off-grid")]
    return markdown(["Op", *FIGURES], rows)


def with_worst(means, by_gpu, held_out):
    def worst(line):
        gpus = by_gpu[(by_gpu["split"] == line.split) & (by_gpu["op"] == line.op)]
        gpu = gpus.loc[gpus["mape"].idxmax()]
        return f"{gpu['gpu']}, {gpu['mape']:.1f}%"

    rows = [
        [f"`{split}`", what, f"`{line.op}`", *figures(line), worst(line)]
        for split, what in held_out.items()
        for line in lines_of(means, split)
    ]
    return markdown(["Split", "Held out", "Op", *FIGURES, "Worst"], rows, text_columns=3)


def each_gpu(by_gpu, held_out):
    rows = [
        [f"`{split}`", what, f"`{line.op}`", line.gpu, *figures(line)]
        for split, what in held_out.items()
        for line in lines_of(by_gpu, split)
    ]
    return markdown(["Split", "Held out", "Op", "GPU", *FIGURES], rows, text_columns=4)


def calibration(means):
    before = [line for line in lines_of(means, "family") if line.op == "gemm"]
    after = list(means[means["split"].str.startswith("calibration")].itertuples())
    columns = zip(*(figures(line) for line in before + after), strict=True)
    rows = [[name, *cells] for name, cells in zip(FIGURES, columns, strict=True)]
    counts = [line.split.rpartition("-")[2] for line in after]
    return markdown(["GEMMs revealed", 0, *counts], [row for row in rows if row[0] != "Baseline"])


def main():
    report = json.loads((ROOT / "models" / "evaluation.json").read_text(encoding="utf-8"))
    means, by_gpu = pd.DataFrame(report["means"]), pd.DataFrame(report["by_gpu"])
    others = {"moe": "A fifth of the models", "tables": "A fifth of the shape families"}
    tables = {
        "off-grid": off_grid(means),
        "off-grid ops": off_grid_ops(means),
        "grids": with_worst(means, by_gpu, GRIDS),
        "families": with_worst(means, by_gpu, FAMILIES),
        "unseen GPUs": each_gpu(by_gpu, UNSEEN_GPUS),
        "vendors": each_gpu(by_gpu, VENDORS),
        "sources": each_gpu(by_gpu, SOURCES),
        "other ops": with_worst(means, by_gpu, others),
        "calibration": calibration(means),
    }
    for marker, text in tables.items():
        replace_section(ROOT / "docs" / "accuracy.md", marker, text)
    replace_section(ROOT / "README.md", "accuracy", headline(means))


if __name__ == "__main__":
    main()
