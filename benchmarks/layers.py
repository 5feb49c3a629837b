"""Score single torch.nn layers on ten cards, and fit the constants that no training row shows.

Usage: python benchmarks/layers.py [--model DIR] [--update-constants] [--update PAGE]
"""

import argparse
import ast
import json
import re
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pages import markdown, replace_section
from scipy import optimize
from vision_steps import baseline_ms

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.ops import layer_constants
from latpred.predicting.model.evaluator import Evaluator
from latpred.schedule.pricing import Pricer

ROOT = Path(__file__).resolve().parents[1]
GROUPS = (layer_constants.CONVOLUTION, layer_constants.DEPTHWISE, layer_constants.INDEXED)
FITTED = {
    name: constant
    for group in GROUPS
    for name, constant in group.items()
    if "rule of thumb" not in constant.meaning
}
FOLDS = 5
TYPICAL_LOG_ERROR = 0.1  # larger ones count linearly
LEAST_FITTED_MS = 0.2  # a shorter time is largely the host's
PROBE = 0.1  # in the log of a constant
PRIOR_PULL = 0.15
# Where the fit starts, whatever was written last: a gain at 1, and the others at what the
# instructions of torch's kernels suggest.
PRIORS = {"looped_value_clocks": 2.0, "looped_tap_clocks": 0.15, "window_clocks": 2.0}
PRIORS |= {"max_tap_clocks": 0.2, "mean_tap_clocks": 0.2, "group_latency": 2.0}


def build(text):
    """A layer from its printed constructor. Only literals are evaluated."""
    call = ast.parse(text, mode="eval").body
    named = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    with torch.device("meta"):
        return getattr(torch.nn, call.func.id)(*map(ast.literal_eval, call.args), **named)


def family_of(layer):
    """Layers of one class and one window, whatever their channels and inputs."""
    names = ("kernel_size", "stride", "dilation")
    return " ".join([type(layer).__name__, *(str(getattr(layer, name, "")) for name in names)])


def trace(layer, sizes):
    """The timings' layers were left in training mode, and run without gradients."""
    return latpred.trace_step(torch.no_grad()(layer.__call__), torch.empty(sizes, device="meta"))


def load(path, predictor):
    """Each timing, with its predicted step and its priced kernels."""
    rows, found = pd.read_csv(path), {}
    for (text, sizes), own in rows.groupby(["layer", "input"]):
        layer = build(text)
        traced = trace(layer, json.loads(sizes))
        for row in own.itertuples():
            step = traced.predict(row.gpu, predictor=predictor)
            prices = Pricer(resolve_gpu(row.gpu), "torch", predictor).price(step.timeline.schedule)
            found[row.Index] = {"kind": type(layer).__name__, "family": family_of(layer)}
            found[row.Index] |= {"step": step, "prices": prices}
    return rows.join(pd.DataFrame.from_dict(found, orient="index"))


class Layers:
    """Each timing's kernel time, as a function of the fitted constants."""

    def __init__(self, rows):
        self.fixed_ms, asked = np.zeros(len(rows)), defaultdict(list)
        for at, prices in enumerate(rows["prices"]):
            for row in prices.rows:
                if basis := getattr(row.answer, "_basis", None):
                    asked[basis[0]].append((at, row.calls, basis[1]))
                else:
                    self.fixed_ms[at] += row.time_ms
        self.batches = []
        for estimator, own in asked.items():
            at, calls, shapes = map(np.array, zip(*own, strict=True))
            built = estimator.evaluator
            # In numpy, since compiling would take longer than one table does.
            plain = Evaluator(built.graph, built.arguments, built.parameters.get, built.forest)
            self.batches.append((plain, at, calls, shapes, {}))

    def kernel_ms(self, logs):
        total_ms = self.fixed_ms.copy()
        for evaluator, at, calls, shapes, known in self.batches:
            values = {f"k.{name}": x for name, x in zip(FITTED, np.exp(logs), strict=True)}
            values = {name: x for name, x in values.items() if name in evaluator.parameters}
            if (key := tuple(values.values())) not in known:
                evaluator.parameters.update(values)
                known[key] = evaluator.many(shapes)[0] / 1e3
            np.add.at(total_ms, at, calls * known[key])
        return total_ms


def fit(layers, rows, chosen):
    """The logs of the constants, from the chosen rows. Each family counts alike."""
    prior = np.log([PRIORS.get(name, 1.0) for name in FITTED])
    chosen = chosen & (rows["wall_ms"] >= LEAST_FITTED_MS).to_numpy()
    weights = 1 / np.sqrt(rows.groupby("family")["family"].transform("size").to_numpy())

    def errors(logs):
        wall_ms = layers.kernel_ms(logs) + rows["host_ms"].to_numpy()
        error = np.log(wall_ms / rows["wall_ms"].to_numpy())
        softened = error / np.sqrt(np.hypot(error, TYPICAL_LOG_ERROR))
        return np.concatenate([(weights * softened)[chosen], PRIOR_PULL * (logs - prior)])

    def slopes(logs):
        probes = PROBE * np.eye(len(logs))
        return np.column_stack([errors(logs + x) - errors(logs - x) for x in probes]) / (2 * PROBE)

    return optimize.least_squares(errors, prior, slopes, max_nfev=8).x


def held_out_ms(layers, rows):
    """Each row's kernel time, from constants that were fitted without its family."""
    folds = rows["family"].map(lambda name: zlib.crc32(name.encode()) % FOLDS).to_numpy()
    kernel_ms = np.zeros(len(rows))
    for fold in range(FOLDS):
        held = folds == fold
        kernel_ms[held] = layers.kernel_ms(fit(layers, rows, ~held))[held]
    return kernel_ms


def errors_table(rows):
    def line(name, own):
        ratios = own["predicted_ms"] / own["wall_ms"]
        errors = (ratios - 1).abs()
        return [
            *(name, len(own), f"{errors.mean():.1%}", f"{errors.median():.1%}"),
            *(f"{errors.quantile(0.9):.1%}", f"{(np.log2(ratios).abs() > 1).mean():.0%}"),
            f"{own['wall_ms'].between(own['low_ms'], own['high_ms']).mean():.0%}",
            f"{(own['high_ms'] / own['low_ms']).median():.1f}x",
            f"{(own['baseline_ms'] / own['wall_ms'] - 1).abs().mean():.1%}",
        ]

    long = rows["wall_ms"] >= 1
    lines = [line(f"`{kind}`", own) for kind, own in rows.groupby(rows["kind"].map(kind_name))]
    lines += [
        line("H100s, 1 ms or more", rows[long & rows["gpu"].str.contains("H100")]),
        line("Under 0.2 ms", rows[rows["wall_ms"] < LEAST_FITTED_MS]),
        line("**All**", rows),
    ]
    headers = ["Layers", "Rows", "MAPE", "Median", "p90", "Twice off", "Inside", "Width"]
    return markdown([*headers, "Baseline"], lines)


def kind_name(kind):
    return re.sub(r"^(Max|Avg)Pool\dd", r"\1Pool", kind)


def write_constants(logs):
    path = Path(layer_constants.__file__)
    text = path.read_text(encoding="utf-8")
    for name, value in zip(FITTED, np.exp(logs), strict=True):
        text = re.sub(
            rf'("{name}": Constant.near\(\s*)[\d.]+', rf"\g<1>{float(f'{value:.3g}')}", text
        )
    path.write_text(text, encoding="utf-8")


def score(rows):
    """The rows with held-out predictions, and the constants that all of them give."""
    steps = rows["step"]
    rows["host_ms"] = [step.wall_ms - step.gpu_time_ms for step in steps]
    layers = Layers(rows)
    kernel_ms = held_out_ms(layers, rows)
    rows["predicted_ms"] = kernel_ms + rows["host_ms"]
    for end in ("low_ms", "high_ms"):
        shares = np.array([getattr(step, end) / step.gpu_time_ms for step in steps])
        rows[end] = kernel_ms * shares + rows["host_ms"]
    gpus = map(resolve_gpu, rows["gpu"])
    rows["baseline_ms"] = list(map(baseline_ms, rows["prices"], gpus))
    return rows, fit(layers, rows, np.ones(len(rows), bool))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a trained folder, in place of the bundled model")
    parser.add_argument(
        "--runs",
        type=Path,
        default=ROOT.parent / "shared" / "runs" / "layers.csv",
        help="KernelBench's timings: layer, input, gpu, wall_ms",
    )
    parser.add_argument("--update-constants", action="store_true", help="write them to the source")
    parser.add_argument("--update", type=Path, help="replace the table in this Markdown page")
    args = parser.parse_args()
    if not args.runs.is_file():
        raise latpred.LatpredError(f"{args.runs} is missing. Name the timings with --runs.")
    rows, logs = score(load(args.runs, latpred.load(args.model, use_measurements=False)))
    text = (
        f"These are the errors in wall time on {len(rows)} timings of {rows['family'].nunique()} "
        f"families, in {FOLDS} folds:\n\n{errors_table(rows)}"
    )
    print(text)
    print(*(f"{name} {x:.3g}" for name, x in zip(FITTED, np.exp(logs), strict=True)), sep="\n")
    if args.update_constants:
        write_constants(logs)
    if args.update:
        replace_section(args.update, "layers.py", text)


if __name__ == "__main__":
    try:
        main()
    except latpred.LatpredError as problem:
        sys.exit(f"Error: {problem}")
