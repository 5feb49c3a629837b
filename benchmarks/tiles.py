"""Check `rank` and `learn` against what can be had without a GPU, and print docs/tiles.md's tables.

Usage: python benchmarks/tiles.py [--clblast FILE] [--compile] [--update docs/tiles.md]

--clblast is AutoTuningAssociation/benchmark_hub's sweep of CLBlast's GEMM, as a plain table.
--compile builds real kernels with Triton, which takes some minutes.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from pages import markdown, replace_section

import latpred
from latpred.core import paths
from latpred.core.catalog import resolve_gpu
from latpred.core.hardware import hardware
from latpred.measurements import features, schema
from latpred.ops.triton_block import most_shared_bytes

CONFIG = ["BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages"]
TARGETS = {"A100": 80, "L40S": 89, "H100": 90, "B200": 100, "MI300X": "gfx942"}
COMPILED_CONFIGS = 40
# cuBLAS works on the transposed product, so a name's first side is along our N.
NVJET = re.compile(r"nvjet_sm90_\w+?_(?P<n>\d+)x(?P<m>\d+)_(?P<k>\d+)x(?P<stages>\d+)_")
CUTLASS = re.compile(
    r"tensorop_\w+?_(?P<n>\d+)x(?P<m>\d+)(?:_(?P<k>\d+)x(?P<stages>\d+))?_[nt]{2}_"
)
MOST_SPARE_BLOCKS = 1.6  # a grid may be rounded up; a larger one splits K
CLBLAST_CONFIG = ["MWG", "NWG", "MDIMC", "NDIMC", "MDIMA", "NDIMB", "VWM", "VWN", "SA", "SB"]
OWN_OPS = {
    "gemm": (["M", "N", "K"], ["layout", "bias"]),
    "attention": (
        ["bs", "seq", "n_heads", "head_dim", "kv_len", "kv_heads"],
        ["causal", "backward", "mask", "dropout"],
    ),
    "layer_norm": (["rows", "hidden"], ["backward"]),
}


def own_rows(op):
    rows = pd.read_parquet(paths.packaged("_data") / "kernels.parquet")
    return rows[rows["op"] == op].dropna(axis=1, how="all")


def compiled(target, config, size):
    """The shared memory and the registers of our kernel in fp16, with N and K of that size."""
    import triton
    from triton.backends.compiler import GPUTarget

    from latpred.collectors.benchmarks.triton_kernels.gemm import gemm_kernel

    blocks = {name: config[name] for name in CONFIG[:3]} | {"bias_ptr": None}
    kinds = {name: "*fp16" if name.endswith("_ptr") else "i32" for name in gemm_kernel.arg_names}
    aligned = range(7) if size % 16 == 0 else range(5)
    hints = {(at,): [["tt.divisibility", 16]] for at in aligned if at != 2}
    signature = kinds | dict.fromkeys(blocks, "constexpr")
    source = triton.compiler.ASTSource(gemm_kernel, signature, blocks, hints)
    is_amd = isinstance(target, str)
    gpu = GPUTarget("hip", target, 64) if is_amd else GPUTarget("cuda", target, 32)
    kernel = triton.compile(source, gpu, {name: config[name] for name in CONFIG[3:]})
    if is_amd:
        return kernel.metadata.shared, int(
            re.search(r"vgpr_count:\s+(\d+)", kernel.asm["amdgcn"])[1]
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return kernel.metadata.shared, int(re.search(r"REG:(\d+)", usage)[1])


def against_the_compiler():
    rng, rows = random.Random(1), []
    for gpu, target in TARGETS.items():
        hw, found = hardware(resolve_gpu(gpu), "fp16", 1), []
        while len(found) < COMPILED_CONFIGS:
            sides = [rng.choice([16, 32, 64, 128, 256]) for _ in range(3)]
            config = dict(zip(CONFIG, [*sides, rng.choice([4, 8]), rng.randint(1, 5)], strict=True))
            size = 4097 if config["BLOCK_K"] <= 64 and rng.random() < 0.25 else 4096
            shape = {"M": 4096, "N": size, "K": size}
            [ours] = latpred.rank("gemm", [config], gpu=gpu, dtype="fp16", **shape).itertuples()
            if "accumulators" in ours.why_not:  # these take minutes to compile
                continue
            shared, registers = compiled(target, config, size)
            by_registers = 2048 / config["num_warps"] / (-(-registers // 8) * 8)
            by_shared = hw.shared_bytes / (shared + 1024 * hw.async_copy)
            per_sm = max(1, int(min(by_shared, by_registers, hw.most_warps / config["num_warps"])))
            fits = shared <= most_shared_bytes(hw)
            close = abs(ours.shared_kb * 1024 / shared - 1) < 0.01
            found.append((not fits, ours.fits == fits, close, ours.blocks_per_sm == per_sm))
        too_large, *agreed = np.sum(found, axis=0)
        rows.append([gpu, len(found), too_large, *agreed])
    headers = ["GPU", "Kernels", "Too large", "`fits` agrees", "Shared memory within 1%"]
    return markdown([*headers, "Blocks per SM agree"], rows)


def named_tile(row):
    """Its kind and its configuration, if cuBLAS ran one block or one pass for each tile."""
    if match := NVJET.match(row.kernel):
        kind, warps = "Hopper's, with TMA", 8 if "coop" in row.kernel else 4
        if "splitK" in row.kernel:
            return None
    elif match := CUTLASS.search(row.kernel):
        aligned = "align4" in row.kernel and row.dtype == "tf32"
        kind, warps = f"Ampere's, {'' if aligned else 'un'}aligned", row.threads // 32
        tiles = np.ceil(row.M / int(match["m"])) * np.ceil(row.N / int(match["n"]))
        if row.blocks > MOST_SPARE_BLOCKS * tiles:
            return None
    else:
        return None
    # Without Hopper's instructions, Triton has one buffer fewer than it has stages.
    stages = int(match["stages"] or 2) + kind.startswith("Ampere")
    figures = [match["m"], match["n"], match["k"] or 32, warps, stages]
    return kind, dict(zip(CONFIG, map(int, figures), strict=True))


def against_cublas():
    rows, scored = own_rows("gemm"), []
    baselines_ms = features.baseline_ms(schema.check_measurements(rows))
    for row, baseline_ms in zip(rows.itertuples(), baselines_ms, strict=True):
        if not (found := named_tile(row)):
            continue
        kind, config = found
        shape = {"M": row.M, "N": row.N, "K": row.K, "layout": row.layout}
        if kind.startswith("Hopper"):  # whose instructions need 64 rows, and so take ours as N
            shape |= {"M": row.N, "N": row.M}
            config |= {"BLOCK_M": config["BLOCK_N"], "BLOCK_N": config["BLOCK_M"]}
        [ours] = latpred.rank("gemm", [config], gpu=row.gpu, dtype=row.dtype, **shape).itertuples()
        if ours.fits:
            inside = ours.low_ms <= row.gpu_time_ms <= ours.high_ms
            ratios = ours.gpu_time_ms / row.gpu_time_ms, baseline_ms / row.gpu_time_ms
            scored.append((kind, *ratios, inside, ours.high_ms / ours.low_ms))
    table = pd.DataFrame(scored, columns=["kind", "ours", "baseline", "inside", "width"])
    lines = [
        [
            kind,
            f"{len(part):,}",
            f"{(part['ours'] - 1).abs().mean():.0%}",
            f"{part['ours'].median():.2f}",
            f"{(part['baseline'] - 1).abs().mean():.0%}",
            f"{part['inside'].mean():.0%}",
            f"{part['width'].median():.2f}",
        ]
        for kind, part in table.groupby("kind")
    ]
    headers = ["cuBLAS's kernels", "Rows", "Mean error", "Median predicted / measured", "Baseline"]
    return markdown([*headers, "Inside the interval", "High / low"], lines)


def against_clblast(sweep):
    """Its other parameters have no counterpart in Triton, so each tile gets the best of them."""
    rows = []
    sweep = sweep.assign(num_warps=sweep["MDIMC"] * sweep["NDIMC"] // 32)
    for gpu, part in sweep.groupby("gpu"):
        tiles = part.groupby(["MWG", "NWG", "num_warps"], as_index=False)["gpu_time_ms"].min()
        tiles = tiles.rename(columns={"MWG": "BLOCK_M", "NWG": "BLOCK_N"})
        shape = {name: int(part[name].iloc[0]) for name in "MNK"}
        ranked = latpred.rank(
            "gemm", tiles, gpu=gpu, dtype="fp32", BLOCK_K=32, num_stages=1, **shape
        )
        speeds = ranked["measured_ms"].min() / ranked["measured_ms"]
        shares = (speeds.iloc[0], speeds.iloc[:5].max(), speeds.mean())
        rows.append([gpu, len(ranked), *(f"{share:.0%}" for share in shares)])
    return markdown(["GPU", "Tiles", "First pick", "Best of five", "A pick at random"], rows)


def learned_row(label, table, **arguments):
    started = time.perf_counter()
    error = latpred.learn(table, name="checked", replace=True, **arguments)
    figures = (error.mape, error.median, error.p90, error.baseline_mape)
    shares = [f"{figure:.1f}%" for figure in figures]
    interval = [f"{error.coverage:.0f}%", f"{error.high_over_low:.2f}"]
    return [label, f"{error.rows:,}", *shares, *interval, f"{time.perf_counter() - started:.0f} s"]


def on_another_gpu(label, rows):
    """With the op that was learned last."""
    answers = latpred.predict_many(rows.assign(op="checked"))
    measured_ms = answers["measured_ms"]
    errors = 100 * (answers["gpu_time_ms"] / measured_ms - 1).abs()
    baseline_ms = features.baseline_ms(schema.check_measurements(rows.assign(op="gemm")))
    figures = (errors.mean(), errors.median(), errors.quantile(0.9))
    shares = [f"{x:.1f}%" for x in (*figures, 100 * (baseline_ms / measured_ms - 1).abs().mean())]
    inside = measured_ms.between(answers["low_ms"], answers["high_ms"]).mean()
    width = (answers["high_ms"] / answers["low_ms"]).median()
    return [label, f"{len(rows):,}", *shares, f"{inside:.0%}", f"{width:.2f}", "-"]


def learning(sweep):
    """The settings were chosen on the other half of our shapes, and on the other card's sweep."""
    lines = []
    for op, (sizes, config) in OWN_OPS.items():
        rows = own_rows(op)
        rows = rows[
            pd.util.hash_pandas_object(rows[sizes[:4]].astype("int64"), index=False) % 2 == 1
        ]
        lines.append(learned_row(f"Our {op}, `like`", rows, like=op))
        lines.append(learned_row(f"Our {op}, `sizes`", rows, sizes=sizes, config=config))
    if sweep is not None:
        own, other = (sweep[sweep["gpu"] == gpu] for gpu in ("RTX3090", "RTX2080Ti"))
        lines.append(learned_row("CLBlast, RTX 3090", own, like="gemm", config=CLBLAST_CONFIG))
        lines.append(on_another_gpu("The same op, asked of an RTX 2080 Ti", other))
    headers = ["Table", "Rows", "Mean error", "Median", "90th percentile", "Baseline", "Inside"]
    return markdown([*headers, "High / low", "Learning takes"], lines)


def speed():
    import triton

    sides = [
        (m, n, k) for m in (32, 64, 128, 256) for n in (16, 32, 64, 128, 256) for k in (32, 64)
    ]
    configs = [
        triton.Config(dict(zip(CONFIG, side, strict=False)), num_stages=stages)
        for side in sides
        for stages in range(1, 6)
    ]
    dicts = [config.all_kwargs() for config in configs]
    table = pd.DataFrame(dicts)
    rng, shapes = random.Random(0), []
    for _ in range(40):
        shape = {name: 16 * rng.randint(4, 512) for name in "MNK"}
        ranked = latpred.rank("gemm", gpu="H100", **shape)
        # Only the speed of answering is of interest, so the op may learn from the formula.
        shapes.append(ranked[[*CONFIG, "gpu_time_ms"]].assign(gpu="H100", **shape))
    latpred.learn(pd.concat(shapes), name="timed", like="gemm", replace=True)

    def median_ms(call):
        times_ms = []
        for size in range(1024, 1024 + 16 * 200, 16):
            started = time.perf_counter()
            call({"M": size, "N": 4096, "K": 4096})
            times_ms.append((time.perf_counter() - started) * 1e3)
        return f"{statistics.median(times_ms):.1f} ms"

    rows = []
    for label, op in (("Triton's matmul", "gemm"), ("A learned op", "timed")):
        prune = latpred.pruner(op, gpu="H100")["early_config_prune"]
        calls = [
            lambda shape, prune=prune: prune(configs, shape),
            lambda shape, op=op: latpred.rank(op, dicts, gpu="H100", **shape),
            lambda shape, op=op: latpred.rank(op, table, gpu="H100", **shape),
        ]
        rows.append([label, *map(median_ms, calls)])
    return markdown(
        [f"{len(configs)} configurations", "`pruner`", "`rank`, a list", "`rank`, a DataFrame"],
        rows,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clblast", type=Path)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--update", type=Path)
    options = parser.parse_args()
    sweep = pd.read_parquet(options.clblast) if options.clblast else None
    sections = {"cublas": against_cublas, "learning": lambda: learning(sweep), "speed": speed}
    if sweep is not None:
        sections["clblast"] = lambda: against_clblast(sweep)
    if options.compile:
        sections["compiler"] = against_the_compiler
    with tempfile.TemporaryDirectory() as home:
        os.environ["LATPRED_HOME"] = home
        for marker, make in sections.items():
            print(table := make(), end="\n\n", flush=True)
            if options.update:
                replace_section(options.update, marker, table)


if __name__ == "__main__":
    main()
