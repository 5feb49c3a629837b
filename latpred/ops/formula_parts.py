"""Pieces of the cost formulas that several ops share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from latpred.core.hardware import Hardware, Value
from latpred.ops.base import Constant, Constants

_BASELINE_EFFICIENCY = 0.8
BASELINE_FLOOR_US = 3.0

MEMORY_CONSTANTS = {
    "hbm_efficiency": Constant(0.88, 0.3, 1.0, "Share of HBM's peak rate reached", sd=0.12),
    "gddr_efficiency": Constant(0.92, 0.3, 1.0, "Share of GDDR's peak rate reached", sd=0.12),
    "ecc_efficiency": Constant(0.9, 0.7, 1.0, "What inline ECC leaves of that", sd=0.08),
    "l2_bytes_per_clock": Constant(6.0, 0.3, 128.0, "L2's rate for each SM, on top of DRAM's"),
    "l2_usable": Constant(1.0, 0.2, 2.0, "Share of L2 at which half of reads hit"),
    "split_l2_usable": Constant(0.7, 0.3, 1.0, "What a split L2 leaves of that", sd=0.3),
    "l2_cliff": Constant(8.0, 1.5, 16.0, "How sharply hits fall as L2 fills"),
    "unstated_copies": Constant(3.0, 0.5, 1000.0, "Sets of weights in rows that do not say"),
}
POWER_CONSTANTS = {
    "least_watts": Constant(0.9, 0.05, 40.0, "Watts for each TFLOP/s at the least voltage", sd=0.3),
    "wide_sm_saving": Constant(0.2, 0.02, 0.8, "Their fall with the SM's width", sd=0.5),
    "generation_watts": Constant(1.1, 0.8, 1.6, "Their growth with each older design", sd=0.1),
    "least_voltage_ghz": Constant(1.3, 0.5, 3.0, "The highest clock at that voltage", sd=0.3),
    "voltage_exponent": Constant(1.0, 0.1, 4.0, "Growth of energy with the clock above it", sd=0.5),
    "throttle_onset_us": Constant(100.0, 1.0, 3000.0, "Length at which throttling is half on"),
    "onset_exponent": Constant(0.7, 0.2, 2.0, "How sharply it sets in", sd=0.5),
}
_USUAL_CLOCK_GHZ = 1.8
_HOPPERS_AGE = 1  # in generations
_THROTTLE_SHARPNESS = 12.0  # of the soft maximum that sets in at the power limit
# The most that a card with a capped tensor rate reaches of it; a desktop card outruns its listing.
_CAPPED_EFFICIENCY, _OVERCLOCKED_EFFICIENCY = 0.97, 1.08
# Of one SM in 16 bits. Hopper's mma.sync reaches about 62% of the rate of its wgmma.
_MMA_SYNC_FLOPS_PER_CLOCK = 2400.0

Case = TypeVar("Case", bound=NamedTuple)


def slowness(hw: Hardware) -> Value:
    """How much longer a fixed number of clocks takes on this GPU than at the usual clock rate."""
    return _USUAL_CLOCK_GHZ / hw.clock_ghz


def blend(xp: Any, a: Value, b: Value, sharpness: Value) -> Value:
    """Two overlapping times: their sum at sharpness 1, their maximum as it grows."""
    longer = xp.maximum(a, b)
    ratio = xp.minimum(a, b) / longer
    return longer * xp.power(1 + xp.power(ratio, sharpness), 1 / sharpness)


def mma_rate(xp: Any, hw: Hardware, k: Constants) -> Value:
    """The FLOPs per us of a kernel that stalls part of the time.

    A card with a capped tensor rate, such as a GeForce or an H20, has slack that absorbs stalls.
    """
    most = xp.where(hw.overclocked > 0, _OVERCLOCKED_EFFICIENCY, _CAPPED_EFFICIENCY)
    hidden = xp.minimum(k.mma_efficiency * hw.headroom, most)
    return hw.flops_per_us * xp.maximum(k.mma_efficiency, hidden)


def mma_sync_peak(xp: Any, hw: Hardware) -> Value:
    """The FLOPs per us open to kernels that were written for Ampere or earlier."""
    per_clock = _MMA_SYNC_FLOPS_PER_CLOCK * 2 / hw.element_bytes
    return xp.minimum(hw.flops_per_us, per_clock * hw.sms * hw.clock_ghz * 1e3)


def paid_waves(xp: Any, even_waves: Value, rigidity: Value) -> Value:
    """Stream-K and resident blocks soften every wave boundary but the first."""
    whole = xp.ceil(even_waves)
    return whole - (1 - rigidity) * (whole - xp.maximum(even_waves, 1.0))


def l2_share(xp: Any, footprint_bytes: Value, hw: Hardware, k: Constants) -> Value:
    """The share of reads that hit L2 when `footprint_bytes` are read over and over."""
    usable = k.l2_usable * xp.where(hw.split_l2 > 0, k.split_l2_usable, 1.0)
    fill = xp.minimum(footprint_bytes / (hw.l2_bytes * usable), 1e6)
    return 1 / (1 + xp.power(fill, k.l2_cliff))


def weight_copies(xp: Any, hw: Hardware, k: Constants) -> Value:
    """How many copies of the weights compete for L2. Rows that do not say get a fitted number."""
    return xp.where(hw.copies > 0, hw.copies, k.unstated_copies)


def memory_us(xp: Any, all_bytes: Value, l2_bytes: Value, hw: Hardware, k: Constants) -> Value:
    """The time to move `all_bytes`, of which `l2_bytes` never reach DRAM."""
    gddr_efficiency = k.gddr_efficiency * xp.where(hw.inline_ecc > 0, k.ecc_efficiency, 1.0)
    dram_rate = hw.dram_bytes_per_us * xp.where(hw.hbm > 0, k.hbm_efficiency, gddr_efficiency)
    l2_rate = dram_rate + hw.sms * hw.clock_ghz * 1e3 * k.l2_bytes_per_clock
    return (all_bytes - l2_bytes) / dram_rate + l2_bytes / l2_rate


def throttle(xp: Any, busy_us: Value, ideal_us: Value, hw: Hardware, k: Constants) -> Value:
    """The factor by which the power limit stretches `busy_us`, which at peak rate is `ideal_us`.

    Idle units draw little power, so only a well-filled GPU meets its limit.
    """
    watts = k.least_watts * hw.switching_energy / xp.power(hw.sm_width, k.wide_sm_saving)
    # Besides its process, each design feeds its tensor cores with fewer moves than the one before.
    generations = (hw.generations_old - _HOPPERS_AGE) * hw.tensor_cores
    watts = watts * xp.power(k.generation_watts, generations)
    # At the least voltage, the rate falls in proportion to the power.
    at_least_voltage = ideal_us / busy_us * watts / hw.watts_per_tflops
    # Above it, a small loss of clock saves much more power.
    at_boost = at_least_voltage * xp.power(hw.clock_ghz / k.least_voltage_ghz, k.voltage_exponent)
    stretch = xp.maximum(at_least_voltage, xp.power(at_boost, 1 / (1 + k.voltage_exponent)))
    onset = xp.power(k.throttle_onset_us / busy_us, k.onset_exponent)
    return 1 + (blend(xp, 1.0, stretch, _THROTTLE_SHARPNESS) - 1) / (1 + onset)


def fill(xp: Any, size: Value, step: Value) -> Value:
    """How much of the whole steps that cover `size` is used."""
    return size / (xp.ceil(size / step) * step)


def power_of_two_part(xp: Any, size: Value, limit: int) -> Value:
    """How many times two divides `size`, counting divisors up to `limit`."""
    count: Value = 0.0
    for shift in range(1, limit.bit_length()):
        count = count + xp.where(fill(xp, size, 2.0**shift) < 1, 0.0, 1.0)
    return count


def pick(xp: Any, position: Value, values: Sequence[Value]) -> Value:
    """`values[position]`, without a branch."""
    chosen = values[0]
    for at, value in enumerate(values[1:], 1):
        chosen = xp.where(position >= at, value, chosen)
    return chosen


def constants_by_case(starts: Mapping[str, NamedTuple]) -> dict[str, Constant]:
    """A constant for each figure of each case, where a library has a kernel for each case."""
    return {
        f"{case}_{figure}": Constant.near(start, f"The {figure} of the case {case}")
        for case, figures in starts.items()
        for figure, start in figures._asdict().items()
    }


def of_case(xp: Any, starts: Mapping[str, Case], position: Value, k: Constants) -> Case:
    """The fitted figures of the case at `position` among those of `constants_by_case`."""
    first = next(iter(starts.values()))
    columns = ([getattr(k, f"{case}_{figure}") for case in starts] for figure in first._fields)
    return first._make(pick(xp, position, column) for column in columns)


def baseline_us(roofline_us: Value) -> Value:
    """The figure that stands beside ours, from max(FLOPs / peak, bytes / bandwidth)."""
    return roofline_us / _BASELINE_EFFICIENCY + BASELINE_FLOOR_US
