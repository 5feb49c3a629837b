"""What the cost formulas know of a GPU, a dtype and a cache state, as plain numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec

# A float, an array with a value for each row, or a symbol that is being compiled.
Value = Any

# Copies of the weights that take turns in L2. Inside a model, every layer has its own.
COLD_COPIES = 1e6
UNSTATED_COPIES = 0.0

_GDDR_FAMILIES = ("6.1", "7.5", "8.6", "8.9", "12.0")
# Before GDDR7, check bits travel with the data. Data-centre cards come with them on.
_INLINE_ECC_FAMILIES = ("6.1", "7.5", "8.6", "8.9")
_ASYNC_MMA_FAMILIES = ("9.0", "10.0")
# Each generation does the same arithmetic for less power. An unknown family is the newest.
_GENERATIONS_OLD = {"6.0": 4, "6.1": 4, "7.0": 3, "7.5": 3, "8.0": 2, "8.6": 2, "8.9": 1, "9.0": 1}
_GENERATIONS_OLD |= {"10.0": 0, "12.0": 0, "gfx908": 3, "gfx90a": 2, "gfx942": 1}
# The energy of a logic operation in each family's process, over that of TSMC's 4N. Foundries state
# the saving from one process to the next: about 60% from 16 to 7 nm, and 30% from 7 to 5.
_SWITCHING_ENERGY = {"6.0": 3.6, "6.1": 3.6, "7.0": 3.2, "7.5": 3.2, "8.6": 2.2, "8.0": 1.45}
_SWITCHING_ENERGY |= {"8.9": 1.0, "9.0": 1.0, "12.0": 1.0, "gfx908": 1.45, "gfx90a": 1.35}
_SWITCHING_ENERGY |= {"gfx942": 1.05}
_NEWEST_SWITCHING_ENERGY = 0.9
# Of one SM, from the CUDA programming guide and AMD's ISA guides. Other families have Hopper's.
_SHARED_KB = {"6.0": 64, "6.1": 96, "7.0": 96, "7.5": 64, "8.0": 164, "8.6": 100, "8.9": 100}
_SHARED_KB |= {"12.0": 100, "gfx908": 64, "gfx90a": 64, "gfx942": 64, "gfx950": 160}
_MOST_WARPS = {"7.5": 32, "8.6": 48, "8.9": 48, "12.0": 48}
_HOPPER_SHARED_KB, _HOPPER_WARPS, _AMD_WARPS = 228, 64, 32
_BEFORE_AMPERE = ("6.0", "6.1", "7.0", "7.5")
_BLACKWELL_ULTRA = "10.3"  # whose special function units are twice as fast, for attention
_LAST_CACHE_MB = {"gfx942": 256, "gfx950": 256}

# Stand-ins for optional figures. A prediction that rests on one says so.
ASSUMED = {"boost_mhz": 1800.0, "link_gbs": 32.0}
_UNLIMITED_W = 1e6
_A100_FLOPS_PER_CLOCK = 2048.0  # of one SM, in 16 bits
# A GeForce or an H20 has its tensor rate capped, but the rest of its SM is uncut.
_UNCAPPED_WIDTH = {"9.0": 1.7, "10.0": 3.7}
_NARROWEST_SM = 0.48
# A card whose tensor rate, times its dtype's bytes, is at most this many fp32 rates is a GeForce.
_HALF_RATE_TENSOR_GAIN = 4.5
_FP32_COST = 8.0  # an fp32 FLOP takes the power of this many tensor FLOPs


class Hardware(NamedTuple):
    """Stored formulas read these by name. Add a figure rather than change the meaning of one."""

    sms: Value
    clock_ghz: Value
    flops_per_us: Value  # in the query's dtype
    vector_flops_per_us: Value
    dram_bytes_per_us: Value
    link_bytes_per_us: Value
    l2_bytes: Value
    watts_per_tflops: Value
    generations_old: Value
    hbm: Value
    sm_width: Value  # an SM's arithmetic for each clock, over an A100's
    headroom: Value  # the tensor rate that the SM is built for, over the one that it is allowed
    async_mma: Value  # runs the persistent, warp-specialised kernels of Hopper and later
    element_bytes: Value
    copies: Value
    tensor_cores: Value  # whether the dtype runs on them
    activation_bytes: Value  # of the values around a quantised GEMM; otherwise `element_bytes`
    quantises_input: Value  # whether a GEMM must convert its activations
    alignment: Value  # the multiple of values that the fast kernels need
    is_bf16: Value  # for which cuDNN lacks some kernels
    half_accumulate_gain: Value  # of the peak rate, if a kernel accumulates in 16 bits
    switching_energy: Value  # of the chip's process, over an H100's
    inline_ecc: Value  # whether error correction takes a share of DRAM's own bandwidth
    split_l2: Value  # whether L2 is in two halves, each of which keeps its own copy of a line
    shared_bytes: Value  # an SM's shared memory
    most_warps: Value  # that an SM holds at once
    warp_threads: Value
    async_copy: Value  # whether it copies to shared memory without going through registers
    tensor_memory: Value  # whether accumulators have a memory of their own, as on a B200
    exp_gain: Value  # an SM's rate of exponentials, over that of the rest of its family
    overclocked: Value  # whether it runs above its listed boost clock, as desktop cards do
    last_cache_bytes: Value  # of a cache between L2 and DRAM, such as AMD's Infinity Cache


def _is_desktop(spec: GpuSpec) -> bool:
    names = " ".join([spec.id, *spec.device_names])
    return ("GeForce" in names or "RTX" in names) and "Server" not in names


def has_inline_ecc(spec: GpuSpec) -> bool:
    """Whether check bits take a share of the memory and of its bandwidth, as the card is sold."""
    return spec.family in _INLINE_ECC_FAMILIES and not _is_desktop(spec)


def hardware(spec: GpuSpec, dtype: str, copies: float, *, fp16_apart: bool = True) -> Hardware:
    """The numbers for one GPU and dtype, with `copies` of the weights competing for L2.

    An MI100 does fp16 at twice its bf16 rate. Without `fp16_apart`, the bf16 rate gives the SM's
    width and power in fp16 too, as models of format version 1 expect.
    """
    # Narrower formats do more work for the same power, so 16-bit stands for all of them.
    traits = DTYPES[dtype]
    tensor_cores = traits.tensor_cores
    stands_in = tensor_cores and not (fp16_apart and dtype == "fp16")
    tflops_for_power = spec.peak_tflops(spec.default_dtype if stands_in else dtype)
    clock_ghz = (spec.boost_mhz or ASSUMED["boost_mhz"]) / 1e3
    width = tflops_for_power * 1e3 / (spec.sms * clock_ghz) / _A100_FLOPS_PER_CLOCK
    if not tensor_cores or spec.family.startswith("6."):
        # Without tensor cores, a kernel has none of the wide paths that feed them either.
        tflops_for_power, width = tflops_for_power * _FP32_COST, _NARROWEST_SM
        uncapped_width = width
    else:
        uncapped_width = max(width, _UNCAPPED_WIDTH.get(spec.family, _NARROWEST_SM))
    geforce = "GeForce" in " ".join(spec.device_names)
    tensor_gain = spec.peak_tflops(dtype) / spec.fp32_tflops * traits.element_bytes
    half_rate = geforce or tensor_gain <= _HALF_RATE_TENSOR_GAIN
    async_mma = spec.family in _ASYNC_MMA_FAMILIES or spec.family not in _GENERATIONS_OLD
    amd = spec.vendor == "amd"
    shared_kb = spec.smem_per_sm_kb or _SHARED_KB.get(spec.family, _HOPPER_SHARED_KB)
    return Hardware(
        sms=float(spec.sms),
        clock_ghz=clock_ghz,
        flops_per_us=spec.peak_tflops(dtype) * 1e6,
        vector_flops_per_us=spec.fp32_tflops * 1e6,
        dram_bytes_per_us=spec.mem_bw_gbs * 1e3,
        link_bytes_per_us=(spec.link_gbs or ASSUMED["link_gbs"]) * 1e3,
        l2_bytes=spec.l2_mb * 2**20,
        watts_per_tflops=(spec.tdp_w or _UNLIMITED_W) / tflops_for_power,
        generations_old=float(_GENERATIONS_OLD.get(spec.family, 0)),
        hbm=float(spec.family not in _GDDR_FAMILIES),
        sm_width=uncapped_width,
        headroom=uncapped_width / width,
        async_mma=float(async_mma),
        element_bytes=traits.element_bytes,
        copies=float(copies),
        tensor_cores=float(tensor_cores),
        activation_bytes=traits.activation_bytes,
        quantises_input=float(traits.quantised and not traits.weights_only),
        alignment=traits.alignment,
        is_bf16=float(traits.torch_name == "bfloat16"),
        half_accumulate_gain=2.0 if half_rate and traits.accumulates_in_half else 1.0,
        switching_energy=_SWITCHING_ENERGY.get(spec.family, _NEWEST_SWITCHING_ENERGY),
        inline_ecc=float(has_inline_ecc(spec)),
        split_l2=float(spec.family == "8.0" or async_mma),
        shared_bytes=shared_kb * 1024.0,
        most_warps=float(_AMD_WARPS if amd else _MOST_WARPS.get(spec.family, _HOPPER_WARPS)),
        warp_threads=64.0 if amd else 32.0,
        async_copy=float(not amd and spec.family not in _BEFORE_AMPERE),
        tensor_memory=float(spec.family == "10.0"),
        exp_gain=2.0 if spec.compute_capability == _BLACKWELL_ULTRA else 1.0,
        overclocked=float(_is_desktop(spec)),
        last_cache_bytes=_LAST_CACHE_MB.get(spec.family, 0) * 2.0**20,
    )
