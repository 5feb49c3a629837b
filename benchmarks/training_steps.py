"""Compare `predict_training` on one GPU with `predict_step` on the traced `transformers` model.

Both are predictions, so this shows that they agree, and not that either is right.
Usage: python benchmarks/training_steps.py [--update docs/training-accuracy.md]
"""

import argparse
import itertools
from pathlib import Path

import pandas as pd
from pages import markdown, replace_section

import latpred
from latpred.workloads.torch.hugging_face import build

MODELS = (
    *("llama8b", "qwen3-4b", "phi2", "gpt2-large", "opt-6.7b"),
    *("mixtral-8x7b", "qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v3", "qwen3.5-27b"),
)
GPUS = ("A100-SXM4-80GB", "H100-SXM", "B200", "RTX4090")
# Sequences, their length, micro-batches and checkpointing.
BATCHES = ((1, 256, 1, False), (8, 512, 2, False), (4, 1024, 1, True))


def compare(model, bs, seq, micro_batches, checkpointing):
    built = build(
        model,
        mode="train",
        bs=bs,
        seq=seq,
        dtype="bf16",
        checkpointing=checkpointing,
        channels_last=False,
    )
    traced = latpred.trace_step(
        built.model, kwargs=built.inputs, train=True, micro_batches=micro_batches, gpus=GPUS
    )
    for gpu, optimizer in itertools.product(GPUS, ("adamw", "adamw_fused")):
        step = traced.predict(gpu, optimizer=optimizer)
        job = latpred.predict_training(
            model,
            gpu,
            seq=seq,
            micro_batch=bs,
            grad_accum=micro_batches,
            checkpointing="full" if checkpointing else "none",
            framework="transformers",
            optimizer=optimizer,
        )
        yield {
            "model": model,
            "case": f"{bs}x{seq}, {gpu}, {optimizer}",
            "time": job.step_ms / step.wall_ms - 1,
            "memory": job.peak_memory_gb / step.peak_memory_gb - 1,
        }


def table(cases):
    rows = []
    for model, own in [*cases.groupby("model", sort=False), ("All", cases)]:
        rows.append([model, len(own)])
        for gaps in (own["time"], own["memory"]):
            rows[-1] += [f"{gaps.abs().mean():.1%}", f"{max(gaps, key=abs):+.1%}"]
    headers = ["Model", "Cases", "Time: mean gap", "Largest", "Memory: mean gap", "Largest"]
    return markdown(headers, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cases", action="store_true", help="Also print each case.")
    parser.add_argument("--update", type=Path)
    args = parser.parse_args()
    cases = pd.DataFrame(
        case for model in args.models for batch in BATCHES for case in compare(model, *batch)
    )
    if args.cases:
        print(cases.round(3).to_string())
    print(text := table(cases))
    if args.update:
        replace_section(args.update, "training_steps.py", text)


if __name__ == "__main__":
    main()
