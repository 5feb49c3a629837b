"""Compare predicted latencies with real serving runs, and print the tables of docs/workloads.md.

The runs are AIConfigurator's silicon_sample.csv.
Usage: python benchmarks/serving.py [--model DIR] [--fit] [--runs FILE.csv] [--update PAGE.md]
"""

import argparse
import functools
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from pages import replace_section

import latpred
from latpred.architectures.builtin import find_builtin, load_architecture
from latpred.core.catalog import resolve_gpu
from latpred.measurements.sources import downloads
from latpred.schedule.pricing import Pricer
from latpred.workloads.serving.deployment import Batch, Layout, deploy
from latpred.workloads.serving.engine import EngineConfig
from latpred.workloads.serving.step import Step
from latpred.workloads.serving.traffic import Load, PricedStep, Traffic

GPUS = {"h100_sxm": "H100", "h200_sxm": "H200", "b200_sxm": "B200", "b300_sxm": "B300"}
GPUS |= {"gb200": "GB200", "gb300": "GB300"}
DTYPES = {"int4_wo": "int4"}
PARALLEL = ["tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size"]
SMALL_BATCH, LONG_PROMPT = 8, 8192
# These models' runs with long prompts are a blind test, and are dropped unread. The sample lists
# DeepSeek-R1's runs under DeepSeek-V3's name too.
BLIND = ("deepseek-v3", "qwen3.5-397b-a17b", "minimax-m2.5", "gpt-oss-120b")
FORMATS = {"Signed": "+.1%", "Width": ".2f"}
LAUNCH_MS_GRID = [step / 100 for step in range(1, 21)]


def open_wheel():
    fetched = downloads.fetch(only=["aiconfigurator"])
    if fetched.unreachable:
        raise latpred.LatpredError(fetched.unreachable["aiconfigurator"])
    return zipfile.ZipFile(fetched.files[0].local)


def read_runs(wheel):
    """Runs with prefill and decode on the same GPUs, whose layout is clear and within a node."""
    with wheel.open("aiconfigurator_core/systems/silicon_sample.csv") as table:
        runs = pd.read_csv(table).query("mode == 'agg'")
    runs["model"] = runs["model_path"].map(find_builtin)
    runs = runs[~(runs["model"].isin(BLIND) & (runs["isl"] >= LONG_PROMPT))]
    runs[PARALLEL] = runs[PARALLEL].fillna(1).clip(lower=1).astype(int)
    runs["gpus"] = runs["tp_size"] * runs["attention_dp_size"]
    expert_gpus = runs["moe_tp_size"] * runs["moe_ep_size"]
    clear = (expert_gpus == runs["gpus"]) | (expert_gpus == 1)
    clear &= (runs["gpus"] <= 8) & ((runs["moe_tp_size"] == 1) | (runs["moe_ep_size"] == 1))
    same = ["model", "system", "backend", "silicon_ttft_ms", "silicon_tpot_ms"]
    return runs[clear].drop_duplicates(same), int((~clear).sum())


def count_configs(wheel):
    """How many of the wheel's model configs are read, and how many there are."""
    with tempfile.TemporaryDirectory() as folder:
        members = [name for name in wheel.namelist() if "/model_configs/" in name]
        wheel.extractall(folder, members)
        files = [
            path for path in Path(folder).rglob("*_config.json") if "hf_quant" not in path.name
        ]
        return sum(map(is_read, files)), len(files)


def is_read(config):
    try:
        load_architecture(config)
    except latpred.LatpredError:
        return False
    return True


def step_ms(step, pricer):
    """What `predict_model` sums, and the same for the roofline baseline."""
    prices, gpu, baseline_ms = pricer.price(step.schedule), pricer.gpu, 0.0
    for kernel, calls, answer in prices.rows:
        compute_ms = answer.flops / gpu.peak_tflops(kernel.dtype) / 1e9
        baseline_ms += calls * (max(compute_ms, answer.bytes / gpu.mem_bw_gbs / 1e6) / 0.8 + 3e-3)
    return prices.total_ms, baseline_ms


def stated_dtype(run):
    """None for the checkpoint's own. The sample calls gpt-oss's mxfp4 "nvfp4"."""
    if pd.isna(run.gemm_quant_mode) or run.model == "gpt-oss-120b":
        return None
    mode = run.gemm_quant_mode if pd.isna(run.moe_quant_mode) else run.moe_quant_mode
    return DTYPES.get(mode, mode)


def load_of(run):
    """The run as `predict_serving` sets it up."""
    model = load_architecture(run.model_path)
    engine = EngineConfig.checked(dtype=stated_dtype(run), backend=run.backend)
    layout = Layout(tp=run.gpus, ep=run.moe_ep_size, dp=run.attention_dp_size)
    traffic = Traffic(run.isl, run.osl)
    footprint = traffic.footprint(
        deploy(model, resolve_gpu(GPUS[run.system]), engine, layout.checked())
    )
    return Load(footprint, traffic, int(run.batch_size))


@functools.cache
def pricer_of(system, backend, predictor):
    return Pricer(resolve_gpu(GPUS[system]), backend, predictor)


def compare(run, predictor):
    load, pricer = load_of(run), pricer_of(run.system, run.backend, predictor)
    served = load.predict(pricer)
    prompt = Step(load.deployment, Batch(prefills=1, chunk=run.isl))
    decode_ms, decode_baseline_ms = step_ms(load.decode, pricer)
    prefill_ms, prefill_baseline_ms = step_ms(prompt, pricer)
    return served.to_dict() | {
        "backend": run.backend,
        "version": run.backend_version,
        "isl": run.isl,
        "osl": run.osl,
        "measured_tpot_ms": run.silicon_tpot_ms,
        "measured_ttft_ms": run.silicon_ttft_ms,
        "model_path": run.model_path,
        "tpot_step_ms": decode_ms,
        "ttft_step_ms": prefill_ms,
        "tpot_baseline_ms": decode_baseline_ms,
        "ttft_baseline_ms": prefill_baseline_ms,
    }


def scores(rows, time):
    """`time` is "tpot" or "ttft"."""
    measured = rows[f"measured_{time}_ms"]
    error = rows[f"{time}_ms"] / measured - 1
    return {
        "MAPE": error.abs().mean(),
        "Median": error.abs().median(),
        "90th pct": error.abs().quantile(0.9),
        "Signed": error.mean(),
        "In interval": measured.between(rows[f"{time}_low_ms"], rows[f"{time}_high_ms"]).mean(),
        "Width": (rows[f"{time}_high_ms"] / rows[f"{time}_low_ms"]).median(),
        "One step": (rows[f"{time}_step_ms"] / measured - 1).abs().mean(),
        "Baseline": (rows[f"{time}_baseline_ms"] / measured - 1).abs().mean(),
    }


def table(rows, time):
    models = rows.groupby("model")
    figures = pd.DataFrame({name: scores(part, time) for name, part in models}).T
    lines = [["Model", "Runs", *figures], ["---"] + ["--:"] * (1 + len(figures.columns))]
    figures.loc["**Mean over models**"] = figures.mean()
    for name, row in figures.iterrows():
        cells = [format(value, FORMATS.get(key, ".1%")) for key, value in row.items()]
        lines.append([name, models.size().get(name, len(rows)), *cells])
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def llama_70b(rows):
    runs = rows.query("model == 'llama70b' and dtype == 'fp8' and isl == 1024 and osl <= 1024")
    figures = scores(runs[runs["bs"].isin([4, 8])], "tpot")
    return (
        f"On the {runs['bs'].isin([4, 8]).sum()} fp8 runs of Llama-3.1-70B with batch 4 or 8 and "
        f"1,024 tokens in and out, TPOT is {figures['MAPE']:.1%} off,\n"
        f"and one decode step {figures['One step']:.1%}."
    )


def report(rows, left_out, configs):
    small, short = rows["bs"] <= SMALL_BATCH, rows["isl"] < LONG_PROMPT
    main = f"batch {SMALL_BATCH} or less and prompts under {LONG_PROMPT:,} tokens"
    return "\n\n".join(
        [
            f"**Time per output token**, with {main}:",
            table(rows[small & short], "tpot"),
            llama_70b(rows),
            f"With batch {SMALL_BATCH} or less and prompts of {LONG_PROMPT:,} tokens or more:",
            table(rows[small & ~short], "tpot"),
            "With larger batches:",
            table(rows[~small], "tpot"),
            f"**Time to first token**, with {main}:",
            table(rows[small & short], "ttft"),
            "With larger batches:",
            table(rows[~small], "ttft"),
            f"Left out: {left_out} runs on more than 8 GPUs, or whose layout the sample leaves "
            f"unclear.\nOf the wheel's {configs[1]} model configs, latpred reads {configs[0]}.",
        ]
    )


def priced_load(run, predictor):
    """A function from the host's time for a launch to the run's predicted time to first token."""
    load, pricer = load_of(run), pricer_of(run.system, run.backend, predictor)
    decode, mixed = PricedStep(load.decode, pricer), PricedStep(load.mixed, pricer)
    return lambda launch_ms: load.latencies(decode, mixed, launch_ms).ttft_ms


def fit_launch_times(runs, predictor):
    """Print each engine's best time for a launch, and each model's error when left out."""
    runs = runs.query(f"batch_size <= {SMALL_BATCH} and isl < {LONG_PROMPT}")
    loads = [priced_load(run, predictor) for run in runs.itertuples()]
    predicted = pd.DataFrame([list(map(load, LAUNCH_MS_GRID)) for load in loads], index=runs.index)
    ratios = predicted.div(runs["silicon_ttft_ms"], axis=0)
    losses = (ratios - 1).abs().groupby([runs["backend"], runs["model"]]).mean()
    held_out = pd.Series(np.nan, runs.index)
    for engine, by_model in losses.groupby("backend"):
        print(engine, LAUNCH_MS_GRID[by_model.mean().idxmin()])
        for key in by_model.index:
            own = (runs["backend"] == engine) & (runs["model"] == key[1])
            held_out[own] = (ratios.loc[own, by_model.drop(key).mean().idxmin()] - 1).abs()
    by_model = held_out.groupby(runs["model"]).mean()
    print(f"TTFT's MAPE with each model left out of the fit: {by_model.mean():.1%}")
    print(by_model.round(3).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a trained folder, in place of the bundled model")
    parser.add_argument("--runs", type=Path, help="write each run's prediction to this CSV")
    parser.add_argument("--update", type=Path, help="replace the tables in this Markdown page")
    parser.add_argument("--fit", action="store_true", help="only fit the engines' launch times")
    args = parser.parse_args()
    predictor = latpred.load(args.model, use_measurements=False)
    with open_wheel() as wheel:
        runs, left_out = read_runs(wheel)
        if args.fit:
            fit_launch_times(runs, predictor)
            return
        configs = count_configs(wheel)
    rows = pd.DataFrame(compare(run, predictor) for run in runs.itertuples())
    text = report(rows, left_out, configs)
    print(text)
    if args.runs:
        # These are the columns that `latpred plot evaluation` draws.
        drawn = {"measured_ms": rows["measured_tpot_ms"], "gpu_time_ms": rows["tpot_ms"]}
        rows.assign(model=rows["model_path"], **drawn).to_csv(args.runs, index=False)
    if args.update:
        replace_section(args.update, "serving.py", text)


if __name__ == "__main__":
    try:
        main()
    except latpred.LatpredError as problem:
        sys.exit(f"Error: {problem}")
