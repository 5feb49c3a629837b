"""A user's autotuned Triton matmul. Run as a script, it prints what the pruned autotuner timed."""

import json
import sys
import warnings

import torch
import triton
import triton.language as tl

import latpred

CONFIGS = [
    triton.Config({"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k}, num_stages=stages)
    for m, n in ((16, 16), (32, 64), (64, 32), (64, 64), (128, 64), (128, 128))
    for k, stages in ((32, 3), (64, 4))
]
TOO_LARGE = triton.Config(dict.fromkeys(CONFIGS[0].kwargs, 256), num_warps=8, num_stages=5)


@triton.jit
def matmul_kernel(
    a,
    b,
    c,
    rows,
    N,
    K,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
):
    m = tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)[:, None]
    n = tl.program_id(1) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for start in range(0, K, BLOCK_SIZE_K):
        k = start + tl.arange(0, BLOCK_SIZE_K)
        left = tl.load(a + m * K + k[None, :], (m < rows) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total.to(tl.float16), (m < rows) & (n < N))


def tune(pruner, M, N, K, device, **options):
    """Multiply through the real autotuner, and check the product. Returns its timings."""
    configs = [*CONFIGS, TOO_LARGE] if device == "cuda" or options.pop("too_large") else CONFIGS
    kernel = triton.autotune(configs, ["rows", "N", "K"], pruner, **options)(matmul_kernel)
    a, b = (torch.randn(size, device=device, dtype=torch.float16) for size in ((M, K), (K, N)))
    c = torch.empty((M, N), device=device, dtype=torch.float16)

    def grid(meta):
        return triton.cdiv(M, meta["BLOCK_SIZE_M"]), triton.cdiv(N, meta["BLOCK_SIZE_N"])

    kernel[grid](a, b, c, M, N, K=K)
    torch.testing.assert_close(c.float(), a.float() @ b.float(), atol=0.1 * K**0.5, rtol=0.02)
    return kernel.configs_timings


def interpreted(pruner, too_large):
    def do_bench(call, quantiles):  # the interpreter's times mean nothing
        call()
        return [1.0, 1.0, 1.0]

    timed = tune(pruner, 48, 80, 64, "cpu", do_bench=do_bench, too_large=too_large)
    return [[*CONFIGS, TOO_LARGE].index(config) for config in timed]


if __name__ == "__main__":
    names = {"M": "rows"}
    found = {"pruned": interpreted(latpred.pruner("gemm", gpu="H100", names=names), True)}
    found["has_pandas"] = "pandas" in sys.modules
    ranked = latpred.rank("gemm", CONFIGS, gpu="H100", dtype="fp16", M=48, N=80, K=64, layout="nn")
    found["ranked"] = ranked.index.tolist()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["failed"] = interpreted(
            latpred.pruner("gemm", gpu="no such card", names=names), False
        )
    found["warnings"] = [str(each.message) for each in caught if "latpred" in str(each.message)]
    print(json.dumps(found))
