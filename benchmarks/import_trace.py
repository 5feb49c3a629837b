"""How long `latpred import` takes on a large trace, and how much memory it needs (Linux, macOS).

    python benchmarks/import_trace.py [--mb 20 200] [--like TRACE.json.gz --gpu G]

Without --like, the trace is the hardest kind: small events, and every kernel the whole of a GEMM.
With it, that trace's events are repeated. The import goes to a scratch store.
"""

import argparse
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IDS = ("External id", "external id", "correlation")


def dense_step():
    events = []
    for call in range(1, 1001):
        where = {"ph": "X", "pid": 1, "tid": 1, "ts": 100 * call}
        ids = {"External id": call, "correlation": call}
        inputs = {"Input Dims": [[call, 512], [512, 512]], "Input type": ["c10::BFloat16"] * 2}
        events += [
            {**where, "cat": "cpu_op", "name": "aten::mm", "dur": 50, "args": ids | inputs},
            {**where, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 5, "args": ids},
            {**where, "cat": "kernel", "name": "gemm", "dur": 9, "args": ids | {"device": 0}},
        ]
    return {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}], "traceEvents": events}


def write_trace(step, path, size_bytes):
    """Repeat the step's events, each time later and under new ids. Returns how many there are."""
    events = [event for event in step["traceEvents"] if event.get("ph") == "X"]
    span_us = max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events) + 1000
    with path.open("w") as file:
        file.write(
            f'{{"deviceProperties": {json.dumps(step["deviceProperties"])}, "traceEvents": ['
        )
        written = 0
        for count, event in enumerate(itertools.cycle(events)):
            repeat, args = count // len(events), event.get("args", {})
            moved = {name: args[name] + repeat * 10**7 for name in IDS if args.get(name)}
            text = json.dumps({**event, "ts": event["ts"] + repeat * span_us, "args": args | moved})
            written += file.write(f"{',' * bool(count)}\n{text}")
            if written >= size_bytes:
                file.write("\n]}\n")
                return count + 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mb", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--like", type=Path)
    parser.add_argument("--gpu", default="H100")
    args = parser.parse_args()
    if args.like:
        opener = gzip.open if args.like.suffix == ".gz" else open
        with opener(args.like, "rb") as file:
            step = json.load(file)
    else:
        step = dense_step()
    for mb in args.mb:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            events = write_trace(step, path, mb * 10**6)
            command = [sys.executable, "-m", "latpred", "import", path, "--json", "--gpu", args.gpu]
            started = time.perf_counter()
            env = {**os.environ, "LATPRED_HOME": scratch}
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as child:
                report = json.loads(child.stdout.read())
                usage = os.wait4(child.pid, 0)[2]
            peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
            print(
                f"{mb} MB, {events:,} events, {report['imported']:,} calls: "
                f"{time.perf_counter() - started:.1f} s "
                f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {peak_mb:,.0f} MB"
            )


if __name__ == "__main__":
    main()
