"""What the cost formulas know of a GPU, a dtype and a cache state, as plain numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

from latpred.dtypes import DTYPES
from latpred.gpu_spec import GpuSpec

# A float, an array with a value for each row, or a symbol that is being compiled.
Value = Any

# Copies of the weights that take turns in L2. Inside a model, every layer has its own.
COLD_COPIES = 1e6
UNSTATED_COPIES = 0.0

_HBM_FAMILIES = ("6.0", "7.0", "8.0", "9.0", "10.0")
_ASYNC_MMA_FAMILIES = ("9.0", "10.0")
_PROCESS_NM = {"6.0": 16, "6.1": 16, "7.0": 12, "7.5": 12, "8.0": 7, "8.6": 8, "gfx908": 7}
_PROCESS_NM |= {"gfx90a": 6}
_NEWEST_PROCESS_NM = 4

# Stand-ins for optional figures. A prediction that rests on one says so.
ASSUMED = {"boost_mhz": 1800.0, "link_gbs": 32.0}
_UNLIMITED_W = 1e6
# A card of no known family is taken for a data-centre part from these figures up.
_HBM_GBS = 1900.0
_ASYNC_MMA_TFLOPS_PER_SM = 5.0


class Hardware(NamedTuple):
    sms: Value
    clock_ghz: Value
    flops_per_us: Value  # in the query's dtype
    vector_flops_per_us: Value
    dram_bytes_per_us: Value
    link_bytes_per_us: Value
    l2_bytes: Value
    watts_per_tflops: Value
    process_nm: Value
    hbm: Value
    async_mma: Value  # has the warp-group or tensor-memory instructions of Hopper and later
    element_bytes: Value
    copies: Value


def hardware(spec: GpuSpec, dtype: str, copies: float) -> Hardware:
    """The numbers for one GPU and dtype, with `copies` of the weights competing for L2."""
    half_tflops = spec.peak_tflops(spec.default_dtype)
    # Narrower formats do more work for the same power, so 16-bit stands for all of them.
    power_tflops = spec.fp32_tflops if dtype == "fp32" else half_tflops
    if spec.family in (*_PROCESS_NM, *_HBM_FAMILIES, "8.9", "12.0"):
        hbm = spec.family in _HBM_FAMILIES or spec.family.startswith("gfx9")
        async_mma = spec.family in _ASYNC_MMA_FAMILIES
    else:
        hbm = spec.mem_bw_gbs >= _HBM_GBS
        async_mma = half_tflops / spec.sms >= _ASYNC_MMA_TFLOPS_PER_SM
    return Hardware(
        sms=float(spec.sms),
        clock_ghz=(spec.boost_mhz or ASSUMED["boost_mhz"]) / 1e3,
        flops_per_us=spec.peak_tflops(dtype) * 1e6,
        vector_flops_per_us=spec.fp32_tflops * 1e6,
        dram_bytes_per_us=spec.mem_bw_gbs * 1e3,
        link_bytes_per_us=(spec.link_gbs or ASSUMED["link_gbs"]) * 1e3,
        l2_bytes=spec.l2_mb * 2**20,
        watts_per_tflops=(spec.tdp_w or _UNLIMITED_W) / power_tflops,
        process_nm=float(_PROCESS_NM.get(spec.family, _NEWEST_PROCESS_NM)),
        hbm=float(hbm),
        async_mma=float(async_mma),
        element_bytes=DTYPES[dtype].element_bytes,
        copies=float(copies),
    )
