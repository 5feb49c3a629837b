"""Compare exports with the simulators' measured profiles, and print docs/exporting.md's tables.

Usage: python benchmarks/exports.py [--model DIR] [--vidur PYTHON] [--update PAGE.md]

PYTHON is an interpreter with `vidur==0.0.26`. Without it, Vidur itself is not run, and --update
leaves that table as it is.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pages import markdown, replace_section

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.exporting import export
from latpred.exporting.grids import TableLimits
from latpred.measurements.sources import downloads
from latpred.measurements.sources.vidur import FOLDER_GPUS

# What Vidur adds up for a block, but for attention and the all-reduces, which are other files.
BLOCK = ["input_layernorm", "attn_pre_proj", "attn_rope", "attn_post_proj"]
BLOCK += ["post_attention_layernorm", "mlp_up_proj", "mlp_act", "mlp_down_proj", "add"]
KEYS = ["n_head", "n_kv_head", "n_embd", "n_expanded_embd", "use_gated_mlp", "vocab_size"]
KEYS += ["num_tensor_parallel_workers", "num_tokens"]
BACKENDS = {"Default": None, "`--backend sarathi`": "sarathi"}
VIDUR_LIMITS = TableLimits(max_batch_tokens=4096, max_context=1024, max_bs=16)
SERVINGSIM_LIMITS = TableLimits(max_batch_tokens=2048, max_context=16384, max_bs=256)
# The models that Vidur itself runs, on each GPU, with the tensor parallelism that holds them.
SIMULATED = {"meta-llama/Llama-2-7b-hf": 1, "meta-llama/Llama-2-70b-hf": 4}


def source_files(source):
    fetched = downloads.fetch(only=[source])
    if fetched.unreachable:
        raise latpred.LatpredError(fetched.unreachable[source])
    return fetched.files


def table_of(records):
    return markdown(records[0], [each.values() for each in records], len(records[0]))


def block_ms(table):
    times = table.reindex(columns=[f"time_stats.{name}.median" for name in BLOCK]).sum(axis=1)
    return table[KEYS].assign(block_ms=times).groupby(KEYS)["block_ms"].mean()


def export_for_vidur(scratch, predictor):
    """An export in each backend for each of the measured profiles in Vidur's own repository."""
    profiles = []
    for file in source_files("vidur"):
        if file.repo != "microsoft/vidur" or not file.path.endswith("mlp.csv"):
            continue
        device, owner, name = Path(file.path).parts[-4:-1]
        measured = pd.read_csv(file.local)
        profile = {"gpu": FOLDER_GPUS[device], "model": f"{owner}/{name}", "mlp": file.local}
        for title, backend in BACKENDS.items():
            profile[title] = scratch / f"{device}-{name}-{backend}"
            export(
                "vidur",
                profile["model"],
                profile["gpu"],
                profile[title],
                tp=measured["num_tensor_parallel_workers"].unique().tolist(),
                dtype="fp16",
                backend=backend,
                limits=VIDUR_LIMITS,
                predictor=predictor,
            )
        profiles.append(profile | {"block_ms": block_ms(measured)})
    return profiles


def vidur_blocks(profiles):
    """Joined on all the keys that Vidur picks rows by, so a wrong key is an error here."""
    errors = []
    for profile in profiles:
        ours = {title: block_ms(pd.read_csv(profile[title] / "mlp.csv")) for title in BACKENDS}
        error = (pd.DataFrame(ours).div(profile["block_ms"], axis=0) - 1).dropna()
        if error.empty:
            raise latpred.LatpredError(f"Vidur would find no rows of {profile['model']}.")
        errors.append(error.assign(gpu=profile["gpu"], model=profile["model"].split("/")[1]))
    rows = []
    for gpu, own in pd.concat(errors).groupby("gpu"):
        row = {"GPU": gpu, "Models": own["model"].nunique(), "Blocks": f"{len(own):,}"}
        for title in BACKENDS:
            by_model = own[title].abs().groupby(own["model"]).mean()
            row[f"{title}: error"] = f"{by_model.mean():.1%}"
            row[f"{title}: bias"] = f"{own[title].groupby(own['model']).mean().mean():+.1%}"
            row[f"{title}: worst model"] = f"{by_model.max():.1%} ({by_model.idxmax()})"
        rows.append(row)
    return table_of(rows)


def vidur_runs(profiles, python, scratch):
    chosen = [profile for profile in profiles if profile["model"] in SIMULATED]
    runs = [
        {"model": each["model"], "tp": SIMULATED[each["model"]], "folder": each[title], "mlp": mlp}
        for each in chosen
        for title in BACKENDS
        for mlp in (each["mlp"], each[title] / "mlp.csv")
    ]
    asked, answered = scratch / "runs.json", scratch / "results.json"
    asked.write_text(json.dumps(runs, default=str))
    runner = Path(__file__).with_name("run_vidur.py")
    subprocess.run([python, runner, asked, answered], check=True, stdout=subprocess.DEVNULL)
    results, rows = iter(json.loads(answered.read_text())), []
    for each in chosen:
        model = each["model"]
        row = {"GPU": each["gpu"], "Model": f"{model.split('/')[1]}, tp={SIMULATED[model]}"}
        for title in BACKENDS:
            measured, ours = next(results), next(results)
            for name, key in (("TTFT", "ttft_ms"), ("TPOT", "tpot_ms")):
                row[f"{title}: {name}"] = f"{ours[key] / measured[key] - 1:+.1%}"
        rows.append(row)
    return table_of(rows)


def layer_sums(path):
    """One call of every layer in the table, at each count of tokens or sequences."""
    table = pd.read_csv(path)
    return table.groupby(table.columns[1])["time_us"].sum()


def mean_error(ours, measured):
    errors = (ours / measured - 1).dropna()
    return f"{np.abs(errors).mean():.1%} ({len(errors):,})"


def servingsim_tables(scratch, predictor):
    rows = []
    for file in source_files("llmservingsim"):
        if file.repo != "casys-kaist/LLMServingSim" or not file.path.endswith("dense.csv"):
            continue
        hardware, owner, name, _, ranks = Path(file.path).parts[-6:-1]
        out, model = scratch / f"{hardware}-{name}-{ranks}", f"{owner}/{name}"
        export(
            "llmservingsim",
            model,
            hardware,
            out,
            tp=[int(ranks.removeprefix("tp"))],
            backend="vllm",
            limits=SERVINGSIM_LIMITS,
            hardware_name=hardware,
            predictor=predictor,
        )
        ours, theirs = (out / file.path).parent, file.local.parent
        row = {"GPU": resolve_gpu(hardware).id, "Model": f"{name}, {ranks.replace('tp', 'tp=')}"}
        for table in ("dense.csv", "per_sequence.csv"):
            row[f"`{table}`"] = mean_error(layer_sums(ours / table), layer_sums(theirs / table))
        predicted, measured = (
            pd.read_csv(folder / "attention.csv", index_col=[0, 1, 2, 3])["time_us"]
            for folder in (ours, theirs)
        )
        step = measured.index.to_frame()
        mixed = (step["prefill_chunk"] > 0) & (step["n_decode"] > 0)
        row["Attention, one phase"] = mean_error(predicted, measured[~mixed])
        row["Attention, mixed"] = mean_error(predicted, measured[mixed])
        rows.append(row)
    return table_of(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a trained folder, in place of the bundled model")
    parser.add_argument("--vidur", help="a Python interpreter that has vidur 0.0.26")
    parser.add_argument("--update", type=Path, help="replace the tables in this Markdown page")
    args = parser.parse_args()
    predictor = latpred.load(args.model, use_measurements=False)

    def report(name, text):
        print(text, end="\n\n", flush=True)
        if args.update:
            replace_section(args.update, f"exports.py {name}", text)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        report("llmservingsim", servingsim_tables(scratch, predictor))
        profiles = export_for_vidur(scratch, predictor)
        report("blocks", vidur_blocks(profiles))
        if args.vidur:
            report("runs", vidur_runs(profiles, args.vidur, scratch))


if __name__ == "__main__":
    try:
        main()
    except latpred.LatpredError as problem:
        sys.exit(f"Error: {problem}")
