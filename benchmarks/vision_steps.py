"""Fit the GeForce cards' few constants to timm's published steps, and score them on other families.

The first run traces the steps, which needs timm, and later ones read them from the cache.
Usage: python benchmarks/vision_steps.py CACHE [--model DIR] [--update-factors] [--update PAGE]
"""

import argparse
import dataclasses
import fnmatch
import gc
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import timm_traces
from pages import markdown, replace_section
from scipy import linalg, optimize, sparse
from timm_traces import Trace

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES
from latpred.ops import OPS
from latpred.ops.formula_parts import baseline_us
from latpred.ops.query import Context, as_numbers, check_shape
from latpred.predicting.estimator import make_estimator
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.model.kernel_model import SHARED, family_key
from latpred.predicting.predictor import Predictor, selector_of
from latpred.schedule import power
from latpred.schedule.interval import TORCH_FACTOR, Interval
from latpred.schedule.pricing import Pricer
from latpred.schedule.timeline import Timeline
from latpred.workloads.torch.launches import LAUNCH_US
from latpred.workloads.torch.step import Choices, TorchStep

ROOT = Path(__file__).resolve().parents[1]
FACTORS = ROOT / "data" / "step_factors.csv"
HELD_OUT_EVERY = 3  # of the families
ALWAYS_HELD_OUT = ("sequencer",)  # the only check of recurrent layers from Ampere on
TYPICAL_LOG_ERROR = 0.05  # larger ones count linearly, so that odd models do not steer the fit
OWN_SHARE = 0.4  # of a prior's width, by which one card may differ from the other
ROUNDS, PROBE = 3, 0.15  # of linearising, and the step in a log factor that finds each slope
FP32_ATTENTION_FROM_TORCH = 2.5  # where no fused kernel takes it


class Mechanism(NamedTuple):
    """One factor for each card's family, on some constants of a kernel model."""

    meaning: str
    kernel_model: str
    constants: str
    sd: float = 0.3  # of the prior on its log
    least: float = 0.25


# Chosen by cross-validation over the families that are not held out. A `least` of its own keeps a
# kernel from reading and writing its tensor less than once.
MECHANISMS = [
    Mechanism(
        "A convolution's loads overlap its arithmetic, with Ampere's asynchronous copies",
        "conv2d.16bit",
        "overlap",
        sd=0.4,
    ),
    Mechanism(
        "cuDNN can do without some changes of layout",
        "conv2d.16bit",
        "convert_passes convert_clocks",
    ),
    Mechanism(
        "It has kernels for an image's three channels",
        "conv2d.16bit",
        "few_channels_gain few_channels_grad_gain",
        sd=0.5,
    ),
    Mechanism(
        "Issue cost of a depthwise convolution in NHWC",
        "conv2d.16bit.depthwise",
        "*_nhwc_value_clocks *_nhwc_tap_clocks",
    ),
    Mechanism(
        "Traffic of an inference batch norm in NHWC",
        "batch_norm.any",
        "inference_nhwc_cudnn_passes",
        least=0.86,
    ),
    Mechanism("Its issue cost", "batch_norm.any", "inference_nhwc_cudnn_value_clocks"),
    Mechanism("Its issue cost for a small plane in NCHW", "batch_norm.any", "plane_clocks"),
    Mechanism(
        "A training batch norm in NHWC keeps less in a smaller shared memory",
        "batch_norm.any",
        "training_nhwc_cudnn_passes backward_nhwc_cudnn_passes",
    ),
    Mechanism(
        "Traffic of a permuting copy, whose cache lines are mostly used again",
        "elementwise.any.indexed",
        "transposed_passes",
        sd=0.4,
        least=0.55,
    ),
    Mechanism("Its issue cost", "elementwise.any.indexed", "transposed_value_clocks", sd=0.4),
    Mechanism(
        "Unaligned batched products, whose kernels were written for Ampere",
        "bmm.16bit",
        "word_*_clocks half_*_clocks unaligned_*_clocks",
        sd=0.4,
    ),
]


def load_steps(runs, cache):
    """The sample's rows that trace, each with its schedule, and the models that do not."""
    rows = timm_traces.sample(pd.read_csv(runs), cache)
    families = sorted(set(rows["family"]) - {*ALWAYS_HELD_OUT}, key=timm_traces.lot)
    found, failures = {}, {}
    for _, own in rows.groupby(list(Trace._fields)):
        trace = Trace.of(next(own.itertuples()))
        if isinstance(graph := timm_traces.graph_of(trace, cache), str):
            failures[trace.model] = graph
            continue
        step = TorchStep(graph)
        unfused = any(node.call.operator == "aten::_safe_softmax" for node in graph.nodes)
        for row in own.itertuples():
            choices = Choices(True, "sgd" if row.train else None, row.compiled)
            # Other calls than the traced ones may have run, which no constant should make up for.
            older_attention = unfused and row.torch < FP32_ATTENTION_FROM_TORCH
            fast_norm = not row.train and timm_traces.has_fast_norm(row.model, cache)
            found[row.Index] = {
                "schedule": step.schedule(resolve_gpu(row.gpu), choices),
                "doubtful": older_attention or fast_norm,
            }
    rows["held_out"] = rows["family"].isin([*families[::HELD_OUT_EVERY], *ALWAYS_HELD_OUT])
    return rows.join(pd.DataFrame.from_dict(found, orient="index"), how="inner"), failures


class Batch(NamedTuple):
    """A card's distinct kernels that one estimator answers."""

    estimator: object
    columns: np.ndarray
    shapes: np.ndarray


class Card:
    """A card's steps as a matrix: how often each step runs each distinct kernel."""

    def __init__(self, rows, predictor):
        self.rows, self.gpu = rows, resolve_gpu(rows["gpu"].iloc[0])
        self.key = family_key(self.gpu.family)
        pricer, columns, cells, other_ms = Pricer(self.gpu, "torch", predictor), {}, Counter(), []
        for at, schedule in enumerate(rows["schedule"]):
            prices = pricer.price(schedule)
            modelled = [row for row in prices.rows if row.kernel.op in OPS]
            for kernel, calls, _ in modelled:
                query = kernel.op, kernel.dtype, kernel.shape
                cells[at, columns.setdefault(query, len(columns))] += calls
            wall_ms = burst(schedule, self.gpu, prices).wall_ms
            other_ms.append(wall_ms - sum(row.time_ms for row in modelled))
        self.counts = sparse.csr_array((list(cells.values()), np.array(list(cells)).T), dtype=float)
        self.other_ms = np.array(other_ms)  # gaps, waits for the host and unmodelled kernels
        self.batches = list(self._batches(columns, selector_of(predictor)))

    def _batches(self, columns, selector):
        by_context = defaultdict(dict)
        for (name, dtype, shape), column in columns.items():
            op = OPS[name]
            numbers = as_numbers(op, check_shape(op, dict(shape), dtype))
            by_context[Context(op, self.gpu, dtype, "torch", "cold")][column] = numbers
        for context, own in by_context.items():
            at, shapes = np.array(list(own)), np.array(list(own.values()), float)
            for estimator, chosen in selector.select_many(context, shapes):
                yield Batch(estimator, at[chosen], shapes[chosen])

    def constants(self, mechanism, kernel_model):
        """Those that the mechanism scales, which is none where the card has rows."""
        if kernel_model.name != mechanism.kernel_model or self.gpu.id in kernel_model.gpus:
            return []
        names = kernel_model.constants[SHARED]
        found = [fnmatch.filter(names, pattern) for pattern in mechanism.constants.split()]
        if not all(found):
            raise latpred.LatpredError(
                f"{kernel_model.name} lacks one of {mechanism.constants}. Train it again."
            )
        return [name for matches in found for name in matches]

    def factors(self, kernel_model, logs):
        """The card's entry of `KernelModel.factors`, from the log factor of each mechanism."""
        return {
            name: round(float(np.exp(log)), 3)
            for mechanism, log in zip(MECHANISMS, logs, strict=True)
            for name in self.constants(mechanism, kernel_model)
        }

    def _log_ms(self, batch, logs):
        plain = batch.estimator.kernel_model
        scaled = dataclasses.replace(plain, factors={self.key: self.factors(plain, logs)})
        evaluator = make_estimator(scaled, batch.estimator.context).evaluator
        # In numpy, since compiling would take longer than one table does.
        return np.log(Evaluator.many(evaluator, batch.shapes)[0] / 1e3)

    def linearised(self, logs):
        """Each kernel's log time, and its slope in each log factor."""
        log_ms = np.zeros(self.counts.shape[1])
        slopes = np.zeros((len(log_ms), len(logs)))
        for batch in self.batches:
            log_ms[batch.columns] = self._log_ms(batch, logs)
            for at, probe in enumerate(PROBE * np.eye(len(logs))):
                if self.constants(MECHANISMS[at], batch.estimator.kernel_model):
                    above, below = (self._log_ms(batch, logs + x) for x in (probe, -probe))
                    slopes[batch.columns, at] = (above - below) / (2 * PROBE)
        return log_ms, slopes


def burst(schedule, gpu, prices):
    """The fit leaves out the power limit, which these light steps hardly reach."""
    return Timeline(gpu.id, schedule, prices.time_ms, LAUNCH_US / 1e3)


def refit(cards, chosen, lines, around):
    """The best log factors, by card, if each kernel's log time were linear in them."""
    sd = np.array([mechanism.sd for mechanism in MECHANISMS])
    mean = np.full((len(cards), len(cards)), 1 / len(cards))
    # The prior holds the cards' mean near 0, and each card nearer to that mean.
    across = np.vstack([mean[:1], (np.eye(len(cards)) - mean) / OWN_SHARE])
    prior = np.kron(across, np.diag(1 / sd)) * np.sqrt(TYPICAL_LOG_ERROR)

    def errors_and_slopes(flat):
        errors, blocks = [], []
        moves = flat.reshape(around.shape) - around
        for card, own, (log_ms, slopes), move in zip(cards, chosen, lines, moves, strict=True):
            kernel_ms = np.exp(log_ms + slopes @ move)
            step_ms = card.counts @ kernel_ms + card.other_ms
            errors.extend(np.log(step_ms / card.rows["wall_ms"].to_numpy())[own])
            blocks.append((card.counts @ (kernel_ms[:, None] * slopes) / step_ms[:, None])[own])
        return np.array(errors), linalg.block_diag(*blocks)

    def loss(flat):
        errors, slopes = errors_and_slopes(flat)
        sizes, pulls = np.hypot(errors, TYPICAL_LOG_ERROR), prior @ flat
        return sizes.sum() + pulls @ pulls / 2, errors / sizes @ slopes + pulls @ prior

    bounds = [(np.log(mechanism.least), None) for mechanism in MECHANISMS] * len(cards)
    found = optimize.minimize(loss, around.ravel(), jac=True, bounds=bounds, tol=1e-6)
    return found.x.reshape(around.shape)


def fit(cards, chosen):
    """A row of log factors for each card, from the steps that `chosen` marks for each."""
    logs = np.zeros((len(cards), len(MECHANISMS)))
    for _ in range(ROUNDS):
        lines = [card.linearised(own) for card, own in zip(cards, logs, strict=True)]
        logs = refit(cards, chosen, lines, logs)
    return logs


def with_factors(model, entries):
    """A predictor whose factors are `entries[key][kernel model]`, under those keys."""
    kernel_models = {
        name: dataclasses.replace(
            each, factors=each.factors | {key: own.get(name, {}) for key, own in entries.items()}
        )
        for name, each in model.kernel_models.items()
    }
    return Predictor(
        dataclasses.replace(model, kernel_models=kernel_models), use_measurements=False
    )


def entries_of(model, cards, logs):
    return {
        card.key: {name: card.factors(each, own) for name, each in model.kernel_models.items()}
        for card, own in zip(cards, logs, strict=True)
    }


def baseline_ms(prices, gpu):
    total_us = 0.0
    for kernel, calls, answer in prices.rows:
        product = kernel.op in OPS and OPS[kernel.op].kind != "elementwise"
        tflops = gpu.peak_tflops(kernel.dtype if product and kernel.dtype in DTYPES else "fp32")
        longer_us = max(answer.flops / tflops / 1e6, answer.bytes / gpu.mem_bw_gbs / 1e3)
        total_us += calls * baseline_us(longer_us)
    return total_us / 1e3


def score(rows, predictor):
    """Each step's errors, by the same pricing and playing as `predict_step`."""
    pricers = {gpu: Pricer(resolve_gpu(gpu), "torch", predictor) for gpu in set(rows["gpu"])}
    scores = []
    for row in rows.itertuples():
        gpu, prices = pricers[row.gpu].gpu, pricers[row.gpu].price(row.schedule)
        played = burst(row.schedule, gpu, prices)
        predicted_ms = (power.at_limit(played, gpu, prices) if row.train else played).wall_ms
        kernels = Interval.total(prices.parts, TORCH_FACTOR)
        low_ms, high_ms = (predicted_ms + x - kernels.ms for x in (kernels.low_ms, kernels.high_ms))
        scores.append(
            {
                "error": abs(predicted_ms / row.wall_ms - 1),
                "inside": low_ms <= row.wall_ms <= high_ms,
                "width": high_ms / low_ms,
                "baseline": abs(baseline_ms(prices, gpu) / row.wall_ms - 1),
            }
        )
    return pd.DataFrame(scores, rows.index)


def errors_table(rows):
    def line(name, own):
        errors = own["error"]
        return [
            *(name, len(own), f"{errors.mean():.1%}", f"{errors.median():.1%}"),
            *(f"{errors.quantile(0.9):.1%}", f"{own['inside'].mean():.0%}"),
            *(f"{own['width'].median():.1f}x", f"{own['before'].mean():.1%}"),
            f"{own['baseline'].mean():.1%}",
        ]

    lines = []
    modes = rows.groupby(["compiled", "gpu", "train", "channels_last", "torch"])
    for (compiled, gpu, train, channels_last, torch), own in modes:
        mode = "compiled inference" if compiled else "training" if train else "inference"
        lines.append(line(f"{gpu}, {mode}, {'NHWC' if channels_last else 'NCHW'}, {torch}", own))
    eager = rows[~rows["compiled"]]
    lines += [
        line("**All eager steps**", eager),
        line("Those that ran as traced", eager[~eager["doubtful"]]),
        line("Those that may not have", eager[eager["doubtful"]]),
    ]
    headers = ["Card, mode, layout and torch", "Steps", "MAPE", "Median", "p90", "Inside", "Width"]
    return markdown([*headers, "Without factors", "Baseline"], lines)


def factors_table(cards, logs):
    headers = ["Mechanism", "Kernel model", *(f"{x.gpu.family} ({x.gpu.id})" for x in cards)]
    lines = [
        [each.meaning, f"`{each.kernel_model}`", *(f"{x:.2f}" for x in np.exp(own))]
        for each, own in zip(MECHANISMS, logs.T, strict=True)
    ]
    return markdown(headers, lines, text_columns=2)


def write_factors(entries):
    lines = [
        (name, key, constant, factor)
        for key, own in entries.items()
        for name, factors in own.items()
        for constant, factor in factors.items()
    ]
    table = pd.DataFrame(sorted(lines), columns=["kernel_model", "key", "constant", "factor"])
    table.to_csv(FACTORS, index=False, lineterminator="\n")


def report(rows, failures, model):
    """The page's text, and the factors that all the families give."""
    keys = [family_key(resolve_gpu(gpu).family) for gpu in set(rows["gpu"])]
    plain = with_factors(model, {key: {} for key in keys})
    fittable = rows[~rows["compiled"] & ~rows["doubtful"]]
    cards = [Card(own, plain) for _, own in fittable.groupby("gpu")]
    trial = fit(cards, [~card.rows["held_out"].to_numpy() for card in cards])
    test = rows[rows["held_out"]]
    scored = test.join(score(test, with_factors(model, entries_of(model, cards, trial))))
    scored["before"] = score(test, plain)["error"]
    logs = fit(cards, [np.ones(len(card.rows), bool) for card in cards])
    untraced = f", and {len(failures)} more models failed to trace" if failures else ""
    summary = (
        f"The sample has {len(rows)} steps of {rows['model'].nunique()} models in "
        f"{rows['family'].nunique()} families{untraced}. "
        f"These are the errors in wall time on {test['family'].nunique()} held-out families, with "
        f"factors from {(~fittable['held_out']).sum()} steps of the others:"
    )
    kept = f"The factors that the model keeps are from {len(fittable)} steps of all the families:"
    text = "\n\n".join([summary, errors_table(scored), kept, factors_table(cards, logs)])
    return text, entries_of(model, cards, logs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path, help="a folder of your own, for the pickled traces")
    parser.add_argument("--model", help="a trained folder, in place of the bundled model")
    parser.add_argument(
        "--runs",
        type=Path,
        default=ROOT.parent / "shared" / "runs" / "timm.csv",
        help="timm's results: model, gpu, train, channels_last, compiled, torch, bs, side, wall_ms",
    )
    parser.add_argument("--update-factors", action="store_true", help=f"write {FACTORS.name}")
    parser.add_argument("--update", type=Path, help="replace the tables in this Markdown page")
    args = parser.parse_args()
    if not args.runs.is_file():
        raise latpred.LatpredError(f"{args.runs} is missing. Name timm's results with --runs.")
    model = selector_of(latpred.load(args.model, use_measurements=False)).model
    args.cache.mkdir(parents=True, exist_ok=True)
    gc.set_threshold(1_000_000)  # the traces are millions of small tuples, and none is garbage
    rows, failures = load_steps(args.runs, args.cache)
    for name, reason in failures.items():
        print(f"{name} does not trace: {reason}", file=sys.stderr)
    text, entries = report(rows, failures, model)
    print(text)
    if args.update_factors:
        write_factors(entries)
    if args.update:
        replace_section(args.update, "vision_steps.py", text)


if __name__ == "__main__":
    try:
        main()
    except latpred.LatpredError as problem:
        sys.exit(f"Error: {problem}")
