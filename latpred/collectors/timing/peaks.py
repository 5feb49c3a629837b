"""The best rates that a GPU reaches, for a card that has no datasheet here."""

from __future__ import annotations

from latpred.collectors.benchmarks import REGISTRY
from latpred.collectors.timing.harness import Harness
from latpred.core.dtypes import DTYPES
from latpred.ops import OPS
from latpred.ops.query import Query, check_shape

# The smaller sizes end before a power limit bites; the larger fill more SMs.
GEMM_SIZES = (2048, 4096, 8192)
STREAM_BYTES = 2**29  # of each tensor that measures the bandwidth: far more than any L2
_STREAM_MEMORY_SHARE = 1 / 8  # the most of a small card's memory that one may take
_VECTOR_WIDTH = 8192  # K of the matrix-vector product that only reads


def _fastest_s(harness: Harness, op: str, dtype: str, cache: str = "warm", **shape: int) -> float:
    values = check_shape(OPS[op], shape, dtype)
    result = harness.measure(Query(op, harness.target.device.name, dtype, values, "torch", cache))
    return float(min(result.detail["samples_ms"])) / 1e3


def _gemm_tflops(harness: Harness, dtype: str) -> float:
    def seconds(n: int) -> float:
        return _fastest_s(harness, "gemm", dtype, "warm", M=n, N=n, K=n, quantize_input=False)

    return max(2 * n**3 / seconds(n) for n in GEMM_SIZES) / 1e12


def _bandwidth_gbs(harness: Harness) -> float:
    """Reading alone is faster than reading and writing on some cards, and slower on others."""
    tensor_bytes = min(STREAM_BYTES, harness.target.device.mem_gb * 2**30 * _STREAM_MEMORY_SHARE)
    rows = int(tensor_bytes) // 4 // _VECTOR_WIDTH
    numel = rows * _VECTOR_WIDTH
    read = 4 * numel / _fastest_s(harness, "gemm", "fp32", "cold", M=1, N=rows, K=_VECTOR_WIDTH)
    streamed = 12 * numel / _fastest_s(harness, "add", "fp32", numel=numel)
    return max(read, streamed) / 1e9


def measure_peaks(harness: Harness) -> dict[str, float]:
    """GpuSpec's rate fields, each from the fastest sample of a kernel that is bound by it."""
    device = harness.target.device
    amd = device.compute_capability.startswith("gfx")
    capability = DTYPES["bf16"].first_capability if amd else float(device.compute_capability)
    peaks = {}
    for name in REGISTRY["gemm"].dtypes["torch"]:
        dtype = DTYPES[name]
        try:
            # Before that, torch may emulate it. AMD's cards refuse the quantised types they lack.
            if capability >= dtype.first_capability or (amd and dtype.quantised):
                peaks[dtype.rate] = _gemm_tflops(harness, name)
        except RuntimeError:
            # A new card's quantised kernels can lag its others. That must not bar every dtype.
            if not dtype.quantised:
                raise
    peaks["mem_bw_gbs"] = _bandwidth_gbs(harness)
    if (clock := harness.target.clock()) and clock.max_sm_mhz:
        peaks["boost_mhz"] = clock.max_sm_mhz
    # A slice shares its board's power, so the board's limit says nothing about it.
    if (limit_w := harness.target.conditions.get("power_limit_w")) and "MIG" not in device.name:
        peaks["tdp_w"] = limit_w
    return {name: float(f"{value:.4g}") for name, value in peaks.items()}
