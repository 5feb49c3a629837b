"""Compare predicted torch steps with measured ones, and print the tables of docs/step-accuracy.md.

The steps in benchmarks/measured/ ran on one H100 SXM. No model is trained on them.
Usage: python benchmarks/steps.py [--model DIR] [--files DIR] [--update PAGE] [--speed]
"""

import argparse
import gzip
import json
import re
import resource
import sys
import time
from pathlib import Path

import pandas as pd
import torch
import transformers
from pages import markdown, replace_section
from torch import nn

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES
from latpred.ops import OPS
from latpred.workloads.torch.hugging_face import build

MEASURED = Path(__file__).parent / "measured"
MEASURED_TRANSFORMERS = "5.17"
# The runs gave AdamW fused=False, which selects its loop over the parameters.
OPTIMIZERS = {"adamw": "adamw_loop", "adamw_fused": "adamw_fused"}

# The profiler names the innermost operator and a trace the outermost, so both are put in families.
FAMILIES = {
    "Attention": "attention",
    "Matrix products": r"(?<![a-z])(add|b)?mm\b",
    "Convolutions": "convolution",
    "Norms": "_norm",
    "Softmax": "softmax",
    "Reductions": r"::(sum|mean)\b",
    "Lookups, sorts, pooling": "embedding|index|gather|scatter|sort|topk|pool|histc|cumsum",
    "Arithmetic, casts, copies": "",
}
OPTIMIZER = "Optimizer"

# Inductor's benchmark gives each class its default config and these lengths. It trains under
# autocast with foreach Adam, and these models had no fused attention when the tables were made.
INDUCTOR_ROWS = {
    "BertForMaskedLM": ("huggingface_speedup_inductor.csv", "bert", 512),
    "BertForQuestionAnswering": ("huggingface_speedup_inductor.csv", "bert", 512),
    "LayoutLMForMaskedLM": ("huggingface_speedup_inductor.csv", "layoutlm", 512),
    "ElectraForQuestionAnswering": ("huggingface_speedup_inductor.csv", "electra", 512),
    "MobileBertForQuestionAnswering": ("huggingface_speedup_inductor.csv", "mobilebert", 128),
    "MobileBertForMaskedLM": ("mobilebert_repeats.csv", "mobilebert", 128),
}


def built(run):
    family = getattr(transformers, run["class"]).config_class.model_type
    decodes = run["mode"] == "decode"
    made = build(
        {**run["config"], "model_type": family, "architectures": [run["class"]]},
        mode=run["mode"],
        bs=run["bs"],
        seq=run["seq"] + decodes,
        dtype="bf16" if run["precision"] == "bf16" else "fp32",
        channels_last=run.get("channels_last", False),
    )
    if decodes:  # each measured step began with a cache that was cut back, and so not contiguous
        next(x for x in made.inputs.values() if isinstance(x, transformers.Cache)).crop(-1)
    return made


def predict(run, predictor):
    made = built(run)
    return latpred.predict_step(
        made.model,
        kwargs=made.inputs,
        gpu=run["gpu"],
        train=run["mode"] == "train",
        autocast="bf16" if run["precision"] == "amp" else None,
        tf32=run["precision"] != "fp32",
        optimizer=OPTIMIZERS[run["optimizer"]],
        predictor=predictor,
    )


def baseline_ms(step):
    """max(FLOPs / peak, bytes / bandwidth) / 0.8 + 3 us for each kernel of the same list."""
    gpu, total = resolve_gpu(step.gpu), 0.0
    for row in step.ops.itertuples():
        products = row.op in OPS and OPS[row.op].kind != "elementwise" and row.dtype in DTYPES
        compute_ms = row.flops / gpu.peak_tflops(row.dtype if products else "fp32") / 1e9
        total += max(compute_ms, row.bytes / gpu.mem_bw_gbs / 1e6) / 0.8 + 3e-3 * row.count
    return total


def compare(run, step):
    # An inference step was measured while the job still held the AdamW state of its training.
    idle_state_gb = 0.0 if step.train else 2 * step.weights_gb
    forward_ms = step.ops.loc[step.ops["phase"] == "forward", "gpu_time_ms"].sum()
    return {
        "id": run["id"],
        "ms": run["gpu_time_ms"],
        "error": step.gpu_time_ms / run["gpu_time_ms"] - 1,
        "inside": step.low_ms <= run["gpu_time_ms"] <= step.high_ms,
        "width": step.high_ms / step.low_ms,
        "baseline": baseline_ms(step) / run["gpu_time_ms"] - 1,
        "thrice": 3 * forward_ms / run["gpu_time_ms"] - 1 if step.train else None,
        "wall_ms": run["wall_ms"],
        "wall": step.wall_ms / run["wall_ms"] - 1,
        "peak_gb": run["peak_gb"],
        "peak": (step.peak_memory_gb + idle_state_gb) / run["peak_gb"] - 1,
        "launches": step.launches / run["launches"] - 1,
    }


def totals(rows):
    errors = rows[["error", "baseline", "thrice", "wall", "peak", "launches"]].astype(float).abs()
    mean = errors.mean()
    models, kernel = rows["id"].str.split("-").str[0].nunique(), errors["error"]
    summary = (
        f"On these {len(rows)} steps of {models} models, kernel time has a MAPE of "
        f"**{mean['error']:.1%}** (median {kernel.median():.1%}, 90th percentile "
        f"{kernel.quantile(0.9):.1%}; baseline {mean['baseline']:.1%}), and "
        f"{rows['inside'].mean():.0%} lie inside intervals whose ends are a factor of "
        f"{rows['width'].median():.2f} apart. The rule of thumb of 3 x the forward pass is "
        f"{mean['thrice']:.1%} off on the {errors['thrice'].count()} training steps. "
        f"Wall time has a MAPE of **{mean['wall']:.1%}**, peak memory **{mean['peak']:.1%}**, "
        f"and the number of launches {mean['launches']:.1%}."
    )
    headers = ["Step", "Kernel ms", "Error", "Baseline", "Wall ms", "Error", "Peak GB", "Error"]
    lines = [
        [
            *(f"`{x.id}`", f"{x.ms:.1f}", f"{x.error:+.1%}", f"{x.baseline:+.1%}"),
            *(f"{x.wall_ms:.1f}", f"{x.wall:+.1%}", f"{x.peak_gb:.1f}", f"{x.peak:+.1%}"),
        ]
        for x in rows.itertuples()
    ]
    return f"{summary}\n\n{markdown(headers, lines)}"


def family(phase, operator):
    if phase == "optimizer":
        return OPTIMIZER
    return next(name for name, pattern in FAMILIES.items() if re.search(pattern, operator))


def by_family(steps):
    measured = pd.read_parquet(MEASURED / "step_ops.parquet")
    # These two operators launch their kernels through others.
    inner = measured["caller"].isin(["aten::_safe_softmax", "aten::_softmax_backward_data"])
    operators = measured["op"].mask(inner, measured["caller"])
    measured["family"] = list(map(family, measured["phase"], operators))
    predicted = pd.concat(step.ops.assign(id=name) for name, step in steps.items())
    predicted["family"] = list(map(family, predicted["phase"], predicted["operator"]))
    real = measured.groupby(["family", "id"])["total_ms"].sum()
    ours = predicted.groupby(["family", "id"])["gpu_time_ms"].sum()
    real, ours = real.align(ours, fill_value=0.0)
    shares = (real / real.groupby("id").transform("sum")).groupby("family").sum() / len(steps)
    lines = [
        [
            *(name, len(real[name]), f"{share:.0%}"),
            f"{ours[name].sum() / real[name].sum() - 1:+.1%}",
            f"{(ours[name] - real[name]).abs().sum() / real[name].sum():.1%}",
        ]
        for name, share in shares.sort_values(ascending=False).items()
    ]
    headers = ["Kernels", "Steps", "Mean share", "Error of their sum", "Error in each step"]
    return "The same steps by kind of kernel:\n\n" + markdown(headers, lines)


class Block(nn.Module):
    """The layer of mi300x_torch_compile.json.gz, as its kernels' shapes give it."""

    def __init__(self, hidden=2048):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(hidden) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(hidden, 4 * hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * hidden, hidden, bias=False)

    def forward(self, x):
        normed = self.norms[0](x)
        heads = (
            f(normed).unflatten(-1, (16, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        x = x + self.o(
            nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )
        normed = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def compiled_trace(files, predictor):
    with gzip.open(files / "torch_trace" / "mi300x_torch_compile.json.gz") as file:
        kernels = [x for x in json.load(file)["traceEvents"] if x.get("cat") == "kernel"]
    with torch.device("meta"):
        block, x = Block().bfloat16(), torch.empty(8, 4096, 2048, dtype=torch.bfloat16)
    ops = latpred.predict_step(block, x, gpu="MI300X", compiled=True, predictor=predictor).ops
    lines = []
    for name, generated in (("Generated", True), ("GEMMs and attention", False)):
        real = [x["dur"] / 1e3 for x in kernels if x["name"].startswith("triton") == generated]
        ours = ops[ops["operator"].str.startswith("fused") == generated]
        error = ours["gpu_time_ms"].sum() / sum(real) - 1
        lines.append([name, len(real), ours["count"].sum(), f"{sum(real):.2f}", f"{error:+.1%}"])
    headers = ["Kernels", "In the trace", "Predicted", "Measured ms", "Error"]
    intro = "A compiled transformer layer on an MI300X, from a trace in AMD's TraceLens:"
    return f"{intro}\n\n{markdown(headers, lines)}"


def inductor_memory(files, predictor):
    lines, errors = [], []
    for name, (table, model_type, seq) in INDUCTOR_ROWS.items():
        row = pd.read_csv(files / "inductor" / table).query("name == @name").iloc[0]
        config = {"model_type": model_type, "architectures": [name]}
        made = build(config, mode="train", bs=int(row["batch_size"]), seq=seq, dtype="fp32")
        made.model.set_attn_implementation("eager")
        traced = latpred.trace_step(made.model, kwargs=made.inputs, train=True, autocast="fp16")
        line = [name]
        for compiled, column in ((False, "eager_peak_mem"), (True, "dynamo_peak_mem")):
            step = traced.predict("H100", optimizer="adamw", compiled=compiled, predictor=predictor)
            errors.append(step.peak_memory_gb / row[column] - 1)
            line += [f"{row[column]:.1f}", f"{errors[-1]:+.1%}"]
        lines.append(line)
    eager, compiled = (pd.Series(errors[at::2]).abs().mean() for at in (0, 1))
    intro = (
        "TorchInductor's benchmark tables name no GPU, so only their peak memory can be checked. "
        f"Its MAPE is {eager:.1%} eager and {compiled:.1%} compiled:"
    )
    return f"{intro}\n\n{markdown(['Model', 'Eager GB', 'Error', 'Compiled GB', 'Error'], lines)}"


def speed(predictor):
    """An 8B Llama's training step, in this process."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    made = build({"model_type": "llama", **sizes}, mode="train", bs=2, seq=4096, dtype="bf16")
    started = time.process_time()
    traced = latpred.trace_step(made.model, kwargs=made.inputs, train=True)
    print(f"Tracing: {time.process_time() - started:.1f} s of CPU")
    for gpu in ("H100", "A100-80GB", "B200"):
        started = time.process_time()
        traced.predict(gpu, predictor=predictor)
        print(f"Pricing on {gpu}, with advice: {time.process_time() - started:.1f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB (Linux)")


def report(files, predictor):
    runs = list(map(json.loads, (MEASURED / "steps.jsonl").read_text().splitlines()))
    steps = {run["id"]: predict(run, predictor) for run in runs}
    parts = [totals(pd.DataFrame(compare(run, steps[run["id"]]) for run in runs)), by_family(steps)]
    if not transformers.__version__.startswith(f"{MEASURED_TRANSFORMERS}."):
        parts.append(
            f"These were traced with transformers {transformers.__version__}, and measured with "
            f"{MEASURED_TRANSFORMERS}. Where its code has changed, as T5's attention has, they are "
            "different steps."
        )
    if files.is_dir():
        parts += [compiled_trace(files, predictor), inductor_memory(files, predictor)]
    return "\n\n".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a trained folder, in place of the bundled model")
    parser.add_argument(
        "--files",
        type=Path,
        default=Path(__file__).resolve().parents[2] / "shared" / "files",
        help="the folder with torch_trace/ and inductor/, for the tables of compiled steps",
    )
    parser.add_argument("--update", type=Path, help="replace the tables in this Markdown page")
    parser.add_argument("--speed", action="store_true", help="time an 8B model's trace instead")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    predictor = latpred.load(args.model, use_measurements=False)
    if args.speed:
        return speed(predictor)
    if args.update and not args.files.is_dir():
        raise latpred.LatpredError(f"{args.files} is missing, and the page needs its tables.")
    text = report(args.files, predictor)
    print(text)
    if args.update:
        replace_section(args.update, "steps.py", text)


if __name__ == "__main__":
    try:
        main()
    except latpred.LatpredError as problem:
        sys.exit(f"Error: {problem}")
