"""Time latpred beside NVIDIA's AIConfigurator, in one run, on distinct off-grid GEMMs.

pip install aiconfigurator-core==0.12.0
python benchmarks/speed.py
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import latpred

SINGLE_CALLS = 5_000
BATCH_ROWS = 100_000
ROUNDS = 7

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
import resource, sys, time
sys.path.insert(0, {folder!r})
import latpred, speed
frame = speed.table({rows}, 0)
latpred.predict_many(frame[:10])
start = time.perf_counter()
latpred.predict_many(frame)
seconds = time.perf_counter() - start
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(f"{rows:,} rows: {{seconds:.2f}} s, peak memory {{int(peak) / 1024:.0f}} MB")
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


def each_us(query: Callable[[int, int, int], object], seed: int) -> float:
    shapes = table(SINGLE_CALLS, seed)[["M", "N", "K"]].drop_duplicates().to_numpy().tolist()
    start = time.perf_counter()
    for shape in shapes:
        query(*shape)
    return (time.perf_counter() - start) / len(shapes) * 1e6


def batch_us(seed: int) -> float:
    frame = table(BATCH_ROWS, seed)
    start = time.perf_counter()
    latpred.predict_many(frame)
    return (time.perf_counter() - start) / BATCH_ROWS * 1e6


def cold_s(code: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    return time.perf_counter() - start


def calibrated_us() -> tuple[float, float]:
    """One call and one batch row under a calibration. Its rows are props: only speed is read."""
    rows = table(64, 0)
    rows["gpu_time_ms"] = 1.5 * latpred.predict_many(rows)["gpu_time_ms"]
    path = Path(os.environ["LATPRED_HOME"]) / "props.csv"
    rows.to_csv(path, index=False)
    for command in (["import", str(path)], ["calibrate", "--gpu", "H100"]):
        subprocess.run([sys.executable, "-m", "latpred", *command], check=True, capture_output=True)
    assert ours(77, 5000, 3000).support == "calibrated"
    return each_us(ours, 1), batch_us(1)


def main() -> None:
    peer: dict = {}
    exec(THEIRS_SETUP, peer)
    for query in (ours, peer["query"]):
        query(77, 5000, 3000)
    batch_us(0)
    # The two take turns, so that a busy spell on the machine slows both.
    rounds = [
        (
            each_us(peer["query"], seed),
            each_us(ours, seed),
            batch_us(seed),
            cold_s(THEIRS_SETUP + "query(77, 5000, 3000)"),
            cold_s(OURS_COLD),
        )
        for seed in range(1, ROUNDS + 1)
    ]
    theirs, single, batch, theirs_cold, cold = map(statistics.median, zip(*rounds, strict=True))
    print("| | latpred | AIConfigurator | Ratio |\n|---|--:|--:|--:|")
    for name, own, other, unit in (
        ("One uncached `predict` call, with its interval", single, theirs, "us"),
        (f"`predict_many`, for each of {BATCH_ROWS:,} rows", batch, theirs, "us"),
        ("A new process up to its first answer", cold, theirs_cold, "s"),
    ):
        print(f"| {name} | {own:.3g} {unit} | {other:.3g} {unit} | {own / other:.2f}x |")
    sys.stdout.flush()
    for rows in (BATCH_ROWS, 10 * BATCH_ROWS):
        code = MEMORY.format(folder=sys.path[0], rows=rows)
        subprocess.run([sys.executable, "-c", code], check=True)
    print("Calibrated: {:.0f} us for one call, {:.0f} us for each row".format(*calibrated_us()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["LATPRED_HOME"] = empty
        main()
