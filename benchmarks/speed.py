"""Time latpred beside NVIDIA's AIConfigurator, in one run, on distinct off-grid GEMMs.

pip install aiconfigurator-core==0.12.0
python benchmarks/speed.py [--update]
"""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from pages import replace_section

import latpred

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
SINGLE_CALLS = 5_000
BATCH_ROWS = 100_000
STEPS = 200
ROUNDS = 7

Query = Callable[[int, int, int], object]

OURS_COLD = "import latpred; latpred.predict(op='gemm', M=77, N=5000, K=3000, gpu='H100')"
THEIRS_SETUP = """
from aiconfigurator_core.sdk.common import GEMMQuantMode
from aiconfigurator_core.sdk.engine import EngineHandle, build_ops_json
from aiconfigurator_core.sdk.operations import GEMM
from aiconfigurator_core.sdk.perf_database import get_database_view

handle = EngineHandle.for_database(get_database_view("h100_sxm", "sglang", "0.5.14"))

def query(m, n, k):
    ops = build_ops_json([GEMM("gemm", 1, n, k, GEMMQuantMode.bfloat16)])
    return handle.evaluate_ops_json(ops, is_context=True, batch_size=1, s=m, x=m)
"""
MEMORY = """
import sys, time
sys.path.insert(0, {folder!r})
import latpred, speed
frame = speed.table({rows}, 0)
latpred.predict_many(frame[:10_000])
start = time.{clock}()
latpred.predict_many(frame)
seconds = time.{clock}() - start
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(f"| {rows:,} rows | {{seconds:.2f}} s | {{int(peak) / 1024:.0f}} MB |")
"""


def table(rows: int, seed: int) -> pd.DataFrame:
    """Log-uniform sizes inside both tools' range, and off the grid that they were measured on."""
    rng = np.random.default_rng(seed)

    def sizes(low: int, high: int) -> np.ndarray:
        return np.exp(rng.uniform(np.log(low), np.log(high), rows)).astype(int)

    shape = {"M": sizes(1, 8192), "N": sizes(8, 1000) * 16 + 8, "K": sizes(8, 1000) * 16 + 8}
    return pd.DataFrame({"op": "gemm", "gpu": "H100", **shape})


def ours(m: int, n: int, k: int) -> latpred.Prediction:
    return latpred.predict(op="gemm", M=m, N=n, K=k, gpu="H100")


def attention(m: int, n: int, k: int) -> latpred.Prediction:
    return latpred.predict(
        op="attention", bs=1 + n % 61, seq=1, kv_len=m + k, n_heads=32, kv_heads=8, head_dim=128,
        gpu="H100",
    )  # fmt: skip


def dense_step(m: int, n: int, k: int) -> latpred.ModelPrediction:
    return latpred.predict_model("llama8b", "H100", bs=1 + n % 251, seq=m)


def dense_step_with_ops(m: int, n: int, k: int) -> pd.DataFrame:
    return dense_step(m, n, k).ops


def expert_step(m: int, n: int, k: int) -> latpred.ModelPrediction:
    return latpred.predict_model("deepseek-v3", "H200", bs=1 + n % 251, seq=m, tp=8)


class Timer:
    """Each figure is for one call or one row, in seconds of `clock`."""

    def __init__(self, cpu_time: bool, scratch: Path) -> None:
        self.clock = time.process_time if cpu_time else time.perf_counter
        self._child_clock = children_cpu_s if cpu_time else time.perf_counter
        # An installed package has its bytecode compiled, and a checkout may not.
        self._child_env = os.environ | {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
        self._child_env.pop("PYTHONDONTWRITEBYTECODE", None)

    def calls(self, query: Query, seed: int, count: int = SINGLE_CALLS) -> float:
        shapes = table(count, seed)[["M", "N", "K"]].drop_duplicates().to_numpy().tolist()
        start = self.clock()
        for shape in shapes:
            query(*shape)
        return (self.clock() - start) / len(shapes)

    def rows(self, seed: int) -> float:
        frame = table(BATCH_ROWS, seed)
        start = self.clock()
        latpred.predict_many(frame)
        return (self.clock() - start) / BATCH_ROWS

    def process(self, code: str) -> float:
        start = self._child_clock()
        self.output(code)
        return self._child_clock() - start

    def output(self, code: str) -> str:
        return subprocess.check_output([sys.executable, "-c", code], env=self._child_env, text=True)


def children_cpu_s() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def calibrate() -> None:
    """Calibrate the H100's GEMMs. The rows are props: only speed is read."""
    rows = table(64, 0)
    rows["gpu_time_ms"] = 1.5 * latpred.predict_many(rows)["gpu_time_ms"]
    path = Path(os.environ["LATPRED_HOME"]) / "props.csv"
    path.parent.mkdir()
    rows.to_csv(path, index=False)
    for command in (["import", str(path)], ["calibrate", "--gpu", "H100"]):
        subprocess.run([sys.executable, "-m", "latpred", *command], check=True, capture_output=True)
    assert ours(77, 5000, 3000).support == "calibrated"


def one_round(timer: Timer, theirs: Query, seed: int, scratch: Path) -> dict[str, float]:
    """Everything takes a turn in each round, so that a busy spell on the machine slows all."""
    os.environ["LATPRED_HOME"] = str(scratch / "empty")
    times = {
        "theirs": timer.calls(theirs, seed),
        "single": timer.calls(ours, seed),
        "row": timer.rows(seed),
        "attention": timer.calls(attention, seed),
        "dense": timer.calls(dense_step, seed, STEPS),
        "dense with ops": timer.calls(dense_step_with_ops, seed + ROUNDS + 1, STEPS // 4),
        "experts": timer.calls(expert_step, seed, STEPS),
        "their start": timer.process(THEIRS_SETUP + "query(77, 5000, 3000)"),
        "start": timer.process(OURS_COLD),
    }
    os.environ["LATPRED_HOME"] = str(scratch / "calibrated")
    ours(77, 5000, 3000)  # reads the calibration again
    return times | {"calibrated": timer.calls(ours, seed), "calibrated row": timer.rows(seed)}


def shown(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds > 0.1 else ("ms", 1e3) if seconds > 999e-6 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def tables(rounds: list[dict[str, float]]) -> list[str]:
    def median(name: str) -> str:
        return shown(statistics.median(times[name] for times in rounds))

    def ratio(name: str, other: str) -> float:
        return statistics.median(times[name] / times[other] for times in rounds)

    lines = ["| | latpred | AIConfigurator | Ratio |", "|---|--:|--:|--:|"]
    for title, own, other in (
        ("One uncached `predict` call, with its interval", "single", "theirs"),
        (f"`predict_many`, for each of {BATCH_ROWS:,} rows", "row", "theirs"),
        ("A new process up to its first answer", "start", "their start"),
    ):
        lines.append(f"| {title} | {median(own)} | {median(other)} | {ratio(own, other):.2f}x |")
    lines += ["", "| | Time | In single GEMM calls |", "|---|--:|--:|"]
    for title, own in (
        ("One decode attention", "attention"),
        ("One GEMM, calibrated on 64 measurements", "calibrated"),
        ("Each row of a table of those", "calibrated row"),
        ("`predict_model` at new sizes: Llama 3.1 8B, decode", "dense"),
        ("The same, and reading its `ops` table", "dense with ops"),
        ("`predict_model` at new sizes: DeepSeek-V3, decode, tp=8", "experts"),
    ):
        lines.append(f"| {title} | {median(own)} | {ratio(own, 'single'):.1f} |")
    return lines


def measure(timer: Timer, scratch: Path) -> str:
    peer: dict = {}
    exec(THEIRS_SETUP, peer)
    os.environ["LATPRED_HOME"] = str(scratch / "calibrated")
    calibrate()
    # The first round compiles and reads what the others need, and does not count.
    _, *rounds = (one_round(timer, peer["query"], seed, scratch) for seed in range(ROUNDS + 1))
    lines = [*tables(rounds), "", "| `predict_many` | Time | Peak memory of the process |"]
    lines.append("|---|--:|--:|")
    for rows in (BATCH_ROWS, 10 * BATCH_ROWS):
        code = MEMORY.format(folder=sys.path[0], rows=rows, clock=timer.clock.__name__)
        lines.append(timer.output(code).strip())
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help=f"write the tables to {PAGE.name}")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["LATPRED_HOME"] = str(scratch / "empty")
        text = measure(Timer(options.cpu_time, scratch), scratch)
    text += f"\n\nTimes are {'CPU' if options.cpu_time else 'wall-clock'} times."
    print(text)
    if options.update:
        replace_section(PAGE, "speed", text)


if __name__ == "__main__":
    main()
