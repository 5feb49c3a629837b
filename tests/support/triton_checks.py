"""`interpret` or `compile` our Triton kernels without a GPU. Prints how many checks passed."""

import itertools
import sys

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from latpred.collectors.benchmarks.triton_kernels import attention, gemm, norm
from latpred.collectors.timing import harness
from latpred.ops.query import make_query

# The interpreter's bf16 arithmetic is silently wrong.
INTERPRETED = {torch.float32: 1e-4, torch.float16: 1e-2}
POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}


def gemm_pairs(randn, element_bytes):
    # The tallest has more rows of tiles than one band.
    for M, N, K, biased in [(1, 70, 300, False), (67, 130, 65, True), (1100, 9, 17, True)]:
        x, weight, bias = randn(M, K), randn(N, K) / K**0.5, randn(N) if biased else None
        expected = F.linear(x.float(), weight.float(), bias.float() if biased else None)
        for config in gemm.configs(M, element_bytes):
            yield gemm.launch(x, weight, bias, config), expected


def norm_pairs(randn, element_bytes):
    for hidden in (1, 100, 1024):
        x, residual = randn(3, hidden) + 2, randn(3, hidden)
        weight, bias = randn(hidden), randn(hidden)
        config, total = norm.configs(hidden)[-1], x.float() + residual.float()
        expected = F.layer_norm(x.float(), [hidden], weight.float(), bias.float(), 1e-5)
        yield norm.launch(x, weight, bias, None, 1e-5, config), expected
        expected = F.rms_norm(x.float(), [hidden], weight.float(), 1e-5)
        yield norm.launch(x, weight, None, None, 1e-5, config), expected
        expected = F.rms_norm(total, [hidden], weight.float(), 1e-5)
        fused = norm.launch(x, weight, None, residual, 1e-5, config)
        yield from zip(fused, (expected, total), strict=True)


def attention_pairs(randn, element_bytes):
    for seq, keys, group, head_dim, causal, window in [
        (70, 70, 1, 32, True, 70),
        (9, 100, 3, 40, True, 100),
        (1, 130, 4, 64, True, 130),
        (75, 90, 1, 8, True, 5),
        (20, 13, 2, 160, False, 13),
    ]:
        q = randn(2, 2 * group, seq, head_dim)
        k, v = randn(2, 2, keys, head_dim), randn(2, 2, keys, head_dim)
        mask = torch.ones(seq, keys, dtype=torch.bool)
        if causal:
            mask = mask.tril(keys - seq).triu(keys - seq - window + 1)
        operands = (tensor.float() for tensor in (q, k, v))
        expected = F.scaled_dot_product_attention(*operands, mask, enable_gqa=True)
        for config in attention.configs(seq * group, head_dim, element_bytes):
            yield attention.launch(q, k, v, causal, window, config), expected


def benchmark(op, dtype, backend="triton", **shape):
    return harness.build(make_query(op, "H100", dtype, backend, **shape), torch.device("cpu"))


def interpret():
    torch.manual_seed(0)
    families = (gemm_pairs, norm_pairs, attention_pairs)
    for (dtype, tolerance), pairs in itertools.product(INTERPRETED.items(), families):
        for got, expected in pairs(lambda *size, t=dtype: torch.randn(size).to(t), dtype.itemsize):
            torch.testing.assert_close(got.float(), expected, atol=tolerance, rtol=tolerance)
            yield
    for built in (
        benchmark("gemm", "fp16", M=20, N=33, K=40, bias=True),
        benchmark("gemm", "fp16", "triton_tiles", M=20, N=48, K=80),
        benchmark("layer_norm", "fp16", rows=3, hidden=50),
        benchmark("rms_norm", "fp16", rows=3, hidden=50, residual=True),
        benchmark("attention", "fp16", bs=1, seq=9, kv_len=50, window=7, n_heads=2, head_dim=16),
    ):
        assert all("num_warps" in variant.config for variant in harness.checked_variants(built))
        yield


class Compiler:
    """Takes a kernel's place, and compiles it for the arguments of each launch."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps, num_stages=3, **named):
        given = dict(zip(self.kernel.arg_names, args, strict=False)) | named
        signature, constants, hints = {}, {}, {}
        for at, name in enumerate(self.kernel.arg_names):
            value = given[name]
            # As the launcher does, it folds None and 1, and marks multiples of 16.
            one = type(value) is int and value == 1
            if self.kernel.params[at].is_constexpr or value is None or one:
                signature[name], constants[name] = "constexpr", value
            elif isinstance(value, float):
                signature[name] = "fp32"
            else:
                signature[name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
                if torch.is_tensor(value) or value % 16 == 0:
                    hints[at,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, hints)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        for capability, limit in SHARED_MEMORY_BYTES.items():
            built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert built.asm["cubin"] and f".target sm_{capability}" in built.asm["ptx"]
            assert built.metadata.shared <= limit
            assert ".tf32" not in built.asm["ptx"]


def compile_ahead():
    for module, name in ((gemm, "gemm"), (norm, "norm"), (attention, "attention")):
        setattr(module, f"{name}_kernel", Compiler(getattr(module, f"{name}_kernel")))
    heads = {"bs": 1, "n_heads": 4, "head_dim": 64}
    for built in (
        benchmark("gemm", "bf16", M=1, N=64, K=512),
        benchmark("gemm", "fp16", M=64, N=64, K=512, bias=True),
        benchmark("gemm", "fp32", M=3, N=17, K=1),
        benchmark("layer_norm", "bf16", rows=2, hidden=1024),
        benchmark("rms_norm", "fp16", rows=2, hidden=1, residual=True),
        benchmark("attention", "bf16", **heads, seq=128),
        benchmark("attention", "fp16", **heads, seq=1, kv_len=99, kv_heads=1),
        benchmark("attention", "fp32", **heads, seq=1, causal=False),
    ):
        built.variants[0].run()
        yield from SHARED_MEMORY_BYTES


if __name__ == "__main__":
    print(sum(1 for _ in {"interpret": interpret, "compile": compile_ahead}[sys.argv[1]]()))
