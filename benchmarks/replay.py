"""How close `latpred.replay` comes on real traces, and how quickly it reads a large one.

    python benchmarks/replay.py [--traces FOLDER] [--update] [--speed]

The folder holds h100_bert_small.json.gz and the other traces named below. No model trains on them.
--update rewrites the tables in docs/replay.md. --speed measures the command instead (Linux, macOS).
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from import_trace import dense_step, write_trace
from pages import replace_section

import latpred
from latpred.core.catalog import resolve_gpu

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs" / "replay.md"
# Each trace's title and GPU.
TRACES = {
    "h100_bert_small": ("BERT-small", "H100"),
    "h100_vit": ("ViT", "H100"),
    "mi300x_bert_small": ("BERT-small", "MI300X"),
    "mi300x_vit": ("ViT", "MI300X"),
    "mi300x_torch_compile": ("A compiled block", "MI300X"),
    "b200_vllm_eager": ("gpt-oss on vLLM", "B200"),
    "kineto_2021_resnet50": ("ResNet-50 training, 2021", "V100"),
}
PAIRS = [("h100_bert_small", "mi300x_bert_small"), ("h100_vit", "mi300x_vit")]
SHAPE_KEYS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
LARGE_MB = 200


def load(path):
    with gzip.open(path) as file:
        return json.load(file)


def without_shapes(path, folder):
    """The trace as the profiler would have written it without record_shapes."""
    trace = load(path)
    for event in trace["traceEvents"]:
        for key in SHAPE_KEYS:
            event.get("args", {}).pop(key, None)
    bare = Path(folder, path.stem)
    bare.write_text(json.dumps({key: trace[key] for key in ("deviceProperties", "traceEvents")}))
    return bare


def roofline_ms(ops, gpu):
    """The baseline: max(FLOPs / peak, bytes / bandwidth) / 0.8 + 3 us for each call."""
    compute_ms = ops["flops"] / ops["dtype"].map(gpu.peak_tflops) / 1e9
    memory_ms = ops["bytes"] / gpu.mem_bw_gbs / 1e6
    return float((compute_ms.combine(memory_ms, max) / 0.8 + 3e-3 * ops["calls"]).sum())


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def mean_error(errors):
    return f"{statistics.mean(map(abs, errors)):.1%}"


def from_shapes(own):
    rows, errors_on_h100 = [], []
    for name, result in own.items():
        title, gpu = TRACES[name]
        shaped = result.ops[result.ops["op"] != ""]
        shaped_ms = shaped["measured_ms"].sum()
        rest_ms = result.measured_ms - shaped_ms
        estimates = (result.model_only_ms, roofline_ms(shaped, resolve_gpu(gpu)) + rest_ms)
        errors = [estimate / result.measured_ms - 1 for estimate in estimates]
        errors_on_h100 += [errors] * (gpu == "H100")
        known = f"{shaped_ms / result.measured_ms:.0%}"
        sizes = [f"{result.kernels:,}", f"{result.measured_ms:.3f}", known]
        rows.append([title, gpu, *sizes, *(f"{error:+.1%}" for error in errors)])
    means = map(mean_error, zip(*errors_on_h100, strict=True))
    rows.append(["Mean absolute error", "H100", "", "", "", *means])
    headers = ["Trace", "GPU", "Kernels", "Measured ms", "Of known shape"]
    return table([*headers, "`model_only_ms`", "Baseline"], rows)


def across_gpus(own, folder, predictor):
    rows, all_errors = [], []
    for source, target in [*PAIRS, *(pair[::-1] for pair in PAIRS)]:
        (title, here), (_, there) = TRACES[source], TRACES[target]
        result, true_ms = own[source].on(there), own[target].measured_ms
        with tempfile.TemporaryDirectory() as scratch:
            bare = without_shapes(folder / f"{source}.json.gz", scratch)
            unshaped = latpred.replay(bare, there, recorded_on=here, predictor=predictor)
        bandwidths = resolve_gpu(here).mem_bw_gbs / resolve_gpu(there).mem_bw_gbs
        estimates = (result.gpu_time_ms, unshaped.gpu_time_ms, result.measured_ms * bandwidths)
        all_errors.append([estimate / true_ms - 1 for estimate in estimates])
        interval = f"{result.low_ms:.3f} to {result.high_ms:.3f}"
        width = f"{result.high_ms / result.low_ms:.2f}"
        errors = (f"{error:+.1%}" for error in all_errors[-1])
        rows.append([title, f"{here} to {there}", f"{true_ms:.3f}", interval, width, *errors])
    means = map(mean_error, zip(*all_errors, strict=True))
    rows.append(["Mean absolute error", "", "", "", "", *means])
    headers = ["Trace", "Replayed from", "Measured there, ms", "Interval", "High / low"]
    return table([*headers, "`gpu_time_ms`", "Without shapes", "Scaled by bandwidth"], rows)


def wall_times(own):
    """The baseline is the sum of the kernels' times."""
    rows = []
    for name, result in own.items():
        true_ms, steps = result.measured_wall_ms, result.steps
        step_errors = (steps["wall_ms"] / steps["measured_wall_ms"] - 1).abs()
        worst = f"{step_errors.max():.2%}" if len(steps) else ""
        errors = [
            f"{abs(result.wall_ms / true_ms - 1):.2%}",
            f"{result.gpu_time_ms / true_ms - 1:+.0%}",
        ]
        rows.append([*TRACES[name], f"{true_ms:.3f}", *errors, str(len(steps)), worst])
    return table(
        ["Trace", "GPU", "Traced ms", "`wall_ms`", "Baseline", "Steps", "Worst step"], rows
    )


def accuracy(folder):
    predictor = latpred.load(use_measurements=False)
    own = {
        name: latpred.replay(folder / f"{name}.json.gz", gpu, recorded_on=gpu, predictor=predictor)
        for name, (_, gpu) in TRACES.items()
    }
    pairs = across_gpus(own, folder, predictor)
    return {"shapes": from_shapes(own), "pairs": pairs, "wall": wall_times(own)}


def speed(folder):
    rows = []
    steps = {"The ViT's events, repeated": load(folder / "h100_vit.json.gz")}
    for title, step in (steps | {"Small events, a GEMM for each kernel": dense_step()}).items():
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            events = write_trace(step, path, LARGE_MB * 10**6)
            command = [sys.executable, "-m", "latpred", "replay", path, "--gpu", "B200", "--json"]
            started, env = time.perf_counter(), {**os.environ, "LATPRED_HOME": scratch}
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
                kernels = json.loads(child.stdout.read())["kernels"]
                usage = os.wait4(child.pid, 0)[2]
            wall_s, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        costs = [f"{wall_s:.1f} s", f"{cpu_s:.1f} s", f"{peak_mb:,.0f} MB"]
        rows.append([title, f"{events:,}", f"{kernels:,}", *costs])
    headers = [f"{LARGE_MB} MB trace", "Events", "Kernels", "Time", "CPU time", "Peak memory"]
    return {"speed": table(headers, rows)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--traces", type=Path, default=ROOT.parent / "shared/files/torch_trace")
    parser.add_argument("--update", action="store_true")
    parser.add_argument("--speed", action="store_true")
    args = parser.parse_args()
    tables = (speed if args.speed else accuracy)(args.traces)
    print("\n\n".join(tables.values()))
    for name, text in tables.items() if args.update else ():
        replace_section(DOCS, name, text)


if __name__ == "__main__":
    main()
