"""Fit training jobs' constants to real runs, and print the tables of docs/training-accuracy.md.

Every figure is for a source that was held out of the fit, unless its column says otherwise.
Usage: python benchmarks/training.py RUNS.csv [--update docs/training-accuracy.md]

With --update it also writes the constants that all the sources give into the package.
"""

import argparse
import functools
import inspect
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
from pages import markdown, replace_section
from scipy.optimize import least_squares

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.schedule import power
from latpred.workloads.torch.launches import LAUNCH_US
from latpred.workloads.training import constants
from latpred.workloads.training.constants import TrainingConstants
from latpred.workloads.training.layout import TrainingLayout, check_fields
from latpred.workloads.training.memory import fullest
from latpred.workloads.training.pipeline import StepSchedule
from latpred.workloads.training.predict import cluster_of
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.stages import Stages
from latpred.workloads.training.ties import LAYOUT_MARGIN
from latpred.workloads.training.timing import PlayedJob, PricedJob

BASELINE_MFU, COVERAGE = 0.45, 0.9
# Where each constant starts, and stays if no run that is left speaks of it.
STARTS = {
    "megatron_launch_us": 2 * LAUNCH_US,
    "nanotron_launch_us": 2 * LAUNCH_US,
    "power_loss": 0.2,
}
PULL = 0.03  # towards those starts: a factor of e costs as much as this error on one source
SMALL_ERROR = 0.05  # below which errors are squared, and above which they count by their size
MOST_FITTED = 100  # runs of each source
# The source's own notes call its runs on several nodes congested, and a default must not inherit
# that. They are scored, and not fitted.
CONGESTED = "nanotron"
DEFAULTS = {
    name: each.default
    for name, each in inspect.signature(latpred.predict_training).parameters.items()
}
cluster = functools.cache(cluster_of)


def lowered(run):
    """All that no constant changes, or the rule that refuses the run."""
    given = DEFAULTS | {name: value for name, value in run.items() if not pd.isna(value)}
    gpu, fields = resolve_gpu(run["gpu"]), {name: given[name] for name in TrainingLayout._fields}
    try:
        recipe = Recipe.checked(json.loads(run["model"]), given).on(gpu, given["gpus_per_node"])
        step = StepSchedule(Stages(recipe, TrainingLayout(**check_fields(fields))))
    except latpred.LatpredError as error:
        return {"refusal": str(error)}
    held = fullest(step)
    found = {"memory_gb": sum(held) / 1e9, "fits": held.fit(gpu, run["gpus"]).fits}
    if run["oom"]:
        return found
    peak_flops_per_ms = run["gpus"] * gpu.peak_tflops(recipe.precision) * 1e9
    return found | {
        "job": PricedJob(step, cluster(gpu, given["gpus_per_node"], given["network_gbit"], None)),
        "baseline_ms": step.stages.flops / peak_flops_per_ms / BASELINE_MFU,
        "tokens": step.layout.step_tokens(recipe.seq),
    }


def read_runs(path):
    runs = pd.read_csv(path)
    runs = runs.join(pd.DataFrame(map(lowered, runs.to_dict("records"))))
    runs["congested"] = (runs["source"] == CONGESTED) & (runs["gpus"] > runs["gpus_per_node"])
    return runs


def for_fitting(runs):
    usable = runs[runs["job"].notna() & ~runs["congested"]]
    return usable.sample(frac=1, random_state=0).groupby("source").head(MOST_FITTED)


def weights_of(runs):
    """Each source counts once."""
    return 1 / runs.groupby("source")["source"].transform("count").to_numpy()


def fit(runs):
    starts, weights = np.log(list(STARTS.values())), weights_of(runs)

    def at(logs):
        return TrainingConstants(**dict(zip(STARTS, np.exp(logs).tolist(), strict=True)))

    def residuals(logs):
        times_ms = [PlayedJob(job, at(logs)).step_ms for job in runs["job"]]
        errors = np.log(times_ms / runs["step_ms"].to_numpy())
        softened = errors / (1 + (errors / SMALL_ERROR) ** 2) ** 0.25
        return np.r_[np.sqrt(weights) * softened, PULL * (logs - starts)]

    return at(least_squares(residuals, starts, diff_step=1e-3, ftol=1e-4, max_nfev=12).x)


def play(runs, fitted):
    """Each run's interval, without the step's own error."""
    return pd.Series([PlayedJob(job, fitted).known_error for job in runs["job"]], runs.index)


def own_factor(runs):
    """The least that puts so many held-out runs inside their intervals."""
    weights = weights_of(runs)
    for factor in np.arange(1.0, 3.0, 0.01):
        ends = np.array([each.with_own_error(factor)[1:] for each in runs["held_out"]])
        inside = (ends[:, 0] <= runs["step_ms"]) & (runs["step_ms"] <= ends[:, 1])
        if np.average(inside, weights=weights) >= COVERAGE:
            break
    return round(float(factor), 2)


def score(runs):
    """The timed runs with their predictions, the constants of each fold, and those of all."""
    timed, sample, folds = runs[runs["job"].notna()].copy(), for_fitting(runs), {}
    for source in sorted(set(timed["source"])):
        folds[source] = fit(sample[sample["source"] != source])
    timed["held_out"] = pd.concat(
        play(own, folds[source]) for source, own in timed.groupby("source")
    )
    sample = timed.loc[sample.index]
    for source in folds:
        folds[source] = folds[source]._replace(
            own_factor=own_factor(sample[sample["source"] != source])
        )
    final = fit(sample)._replace(own_factor=own_factor(sample))
    ends = [
        each.with_own_error(folds[source].own_factor)
        for each, source in zip(timed["held_out"], timed["source"], strict=True)
    ]
    timed[["predicted_ms", "low_ms", "high_ms"]] = np.array(ends)
    timed["shipped_ms"] = [PlayedJob(job, final).step_ms for job in timed["job"]]
    return timed, folds, final


def table_of(records):
    table = pd.DataFrame(records).fillna("")
    return markdown(table.columns, table.to_numpy())


def error(runs, column):
    return (runs[column] / runs["step_ms"] - 1).abs()


def time_figures(runs):
    inside = runs["step_ms"].between(runs["low_ms"], runs["high_ms"])
    errors = error(runs, "predicted_ms")
    return {
        "Runs": len(runs),
        "Error": errors.mean(),
        "Median": errors.median(),
        "90th percentile": errors.quantile(0.9),
        "Inside": inside.mean(),
        "High over low": (runs["high_ms"] / runs["low_ms"]).median(),
        "45% MFU": error(runs, "baseline_ms").mean(),
        "Not held out": error(runs, "shipped_ms").mean(),
    }


def time_table(timed):
    figures = pd.DataFrame({name: time_figures(own) for name, own in timed.groupby("source")}).T
    rows = dict(figures.iterrows())
    rows["**Mean over sources**"] = figures.mean().to_dict() | {"Runs": len(timed)}
    parts = {
        f"{CONGESTED}, on one node": (timed["source"] == CONGESTED) & ~timed["congested"],
        "On several nodes, the other sources": (timed["gpus"] > timed["gpus_per_node"])
        & ~timed["congested"],
    }
    rows |= {name: time_figures(timed[own]) for name, own in parts.items()}
    formats = {"Runs": ",.0f", "Inside": ".0%", "High over low": ".2f"}
    return table_of(
        {"Source": name} | {key: format(x, formats.get(key, ".1%")) for key, x in dict(row).items()}
        for name, row in rows.items()
    )


def memory_table(runs):
    rows = []
    for source, own in runs[runs["fits"].notna()].groupby("source"):
        errors, fits = (own["memory_gb"] / own["peak_gb"] - 1).dropna(), own["fits"].astype(bool)
        row = {"Source": source, "Runs": f"{len(own):,}", "Out of memory": own["oom"].sum()}
        row["`fits` agrees"] = f"{(fits != own['oom']).mean():.0%}"
        row["Said to fit, and did not"] = (fits & own["oom"]).sum()
        if len(errors):
            row |= {"Peaks": f"{len(errors):,}", "Their kind": own["peak_kind"].dropna().iloc[0]}
            row |= {"Error": f"{errors.abs().mean():.1%}", "Signed": f"{errors.mean():+.1%}"}
        rows.append(row)
    return table_of(rows)


def jobs_of(timed):
    """Layouts of one job: a source's group, at one count and one batch."""
    keys = ["group", "model", "gpu", "gpus", "seq", "tokens", "precision", "lora_rank"]
    return [own for _, own in timed.groupby(keys) if len(own) > 1]


def choice_table(timed):
    rows = []
    for source, own in timed.groupby("source"):
        if not (jobs := jobs_of(own)):
            continue
        losses = [x["step_ms"][x["predicted_ms"].idxmin()] / x["step_ms"].min() - 1 for x in jobs]
        random_losses = [x["step_ms"].mean() / x["step_ms"].min() - 1 for x in jobs]
        pairs = pd.DataFrame(
            (slow.predicted_ms / fast.predicted_ms - 1 > LAYOUT_MARGIN, slow.step_ms > fast.step_ms)
            for x in jobs
            for fast, slow in itertools.combinations(x.sort_values("predicted_ms").itertuples(), 2)
        )
        right = pairs.groupby(0)[1].mean().map("{:.0%}".format)
        rows.append(
            {
                "Source": source,
                "Jobs": len(jobs),
                "The pick, over the best": f"{np.mean(losses):.1%}",
                "Worst": f"{max(losses):.0%}",
                "A random pick": f"{np.mean(random_losses):.0%}",
                f"Pairs in order: over {LAYOUT_MARGIN:.0%} apart": right.get(True),
                "Closer": right.get(False),
            }
        )
    return table_of(rows)


def constants_table(folds, final):
    return table_of(
        {"Held out": name} | {f"`{key}`": f"{x:.3g}" for key, x in fitted._asdict().items()}
        for name, fitted in (folds | {"Nothing: as shipped": final}).items()
    )


def write_constants(final):
    for module, names in (
        (constants, [x for x in final._fields if x != "power_loss"]),
        (power, ["power_loss"]),
    ):
        path = Path(module.__file__)
        text = path.read_text(encoding="utf-8")
        for name in names:
            pattern = rf"(?im)^( *{name}(?:: float)? = )[\d.]+"
            text = re.sub(pattern, rf"\g<1>{float(f'{getattr(final, name):.3g}')}", text)
        path.write_text(text, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--update", type=Path)
    args = parser.parse_args()
    runs = read_runs(args.runs)
    timed, folds, final = score(runs)
    refusals = runs["refusal"].dropna() if "refusal" in runs else []
    refused = f"\n\nRefused: {len(refusals)} of {len(runs):,} runs. {' '.join(set(refusals))}"
    sections = {
        "time": time_table(timed) + refused * bool(len(refusals)),
        "memory": memory_table(runs),
        "choice": choice_table(timed),
        "constants": constants_table(folds, final),
    }
    for name, text in sections.items():
        print(text, end="\n\n")
        if args.update:
            replace_section(args.update, f"training.py {name}", text)
    if args.update:
        write_constants(final)


if __name__ == "__main__":
    main()
