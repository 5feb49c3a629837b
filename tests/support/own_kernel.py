"""Made-up timings of a user's kernel, by a rule that latpred does not know."""

import itertools

import numpy as np
import pandas as pd

TILES = [(16, 32, 128, 2, 4), (64, 64, 32, 4, 3), (64, 128, 64, 4, 3), (128, 128, 64, 8, 3)]
CONFIG = ["BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages"]
CONFIGS = [dict(zip(CONFIG, tile, strict=True)) for tile in TILES]


def matmul_ms(M, N, K, BLOCK_M, BLOCK_N, **_):
    """Waves of tiles on 132 SMs, each bound by its arithmetic or by its loads."""
    waves = np.ceil(np.ceil(M / BLOCK_M) * np.ceil(N / BLOCK_N) / 132)
    return 0.004 + waves * K * np.maximum(BLOCK_M * BLOCK_N / 2.2e9, (BLOCK_M + BLOCK_N) / 4e7)


def shapes(count, seed):
    sizes = 16 * np.round(2 ** np.random.default_rng(seed).uniform(1, 9, (count, 3))).astype(int)
    return [dict(zip("MNK", each, strict=True)) for each in sizes.tolist()]


def matmul_sweep(count=60, seed=0):
    rows = [shape | config for shape in shapes(count, seed) for config in CONFIGS]
    times_ms = [matmul_ms(**row) for row in rows]
    return pd.DataFrame(rows).assign(gpu="H100", dtype="fp16", gpu_time_ms=times_ms)


def scan_ms(rows, width, mode="Fast"):
    return 0.003 + rows * width * {"Fast": 2e-9, "Exact": 7e-9}[mode]


def scan_sweep(gpu="H100"):
    sizes = itertools.product([64, 256, 1024, 4096, 16384], [128, 512, 2048, 8192])
    rows = [(*size, mode) for size in sizes for mode in ("Fast", "Exact")]
    table = pd.DataFrame(rows, columns=["rows", "width", "mode"])
    return table.assign(gpu=gpu, dtype="fp16", gpu_time_ms=[scan_ms(*row) for row in rows])
