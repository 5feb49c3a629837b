"""Which measured or listed GPU another one is most like."""

from __future__ import annotations

import dataclasses
import math
import re
import statistics
from collections.abc import Collection, Iterable

from latpred.core.catalog import first_edition_gpus, listed_gpus
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, Hardware, hardware

# A sibling's own corrections fade by a factor of e over this summed log distance between specs.
_LIKENESS_SCALE = 0.6
_SPEEDS = ("sms", "clock_ghz", "flops_per_us", "dram_bytes_per_us", "link_bytes_per_us", "l2_bytes")
_RATES = ("mem_bw_gbs", *dict.fromkeys(dtype.rate for dtype in DTYPES.values()))


def _distance(a: Iterable[float | None], b: Iterable[float | None]) -> float:
    return sum(abs(math.log(x / y)) for x, y in zip(a, b, strict=True) if x and y)


def distance(a: GpuSpec, b: GpuSpec) -> float:
    """The summed log ratios of the two cards' main figures."""

    def figures(spec: GpuSpec) -> list[float | None]:
        peak = spec.peak_tflops(spec.default_dtype)
        return [spec.sms, peak, spec.mem_bw_gbs, math.sqrt(spec.l2_mb), spec.tdp_w]

    return _distance(figures(a), figures(b))


def likeness(a: GpuSpec, b: GpuSpec) -> float:
    """1 for equal figures, falling towards 0."""
    return math.exp(-distance(a, b) / _LIKENESS_SCALE)


def power_headroom(spec: GpuSpec) -> float:
    """Watts for each TFLOP/s of the peak, over what the chip's process needs."""
    hw = hardware(spec, spec.default_dtype, COLD_COPIES)
    return float(hw.watts_per_tflops / hw.switching_energy)


def distance_between_families(specs: Collection[GpuSpec]) -> float:
    """The median distance from a card to the nearest of another family. There must be one."""
    return statistics.median(
        min(distance(a, b) for b in specs if (b.family or b.id) != (a.family or a.id))
        for a in specs
    )


def nearest_sibling(spec: GpuSpec, measured: Iterable[GpuSpec]) -> GpuSpec | None:
    """The measured GPU of the same family that is most like `spec`."""
    siblings = [s for s in measured if (s.family or s.id) == (spec.family or spec.id)]
    return max(siblings, key=lambda s: (likeness(spec, s), s.id == spec.id), default=None)


def real_card(spec: GpuSpec, dtype: str, measured: Iterable[GpuSpec], *, by_sms: bool) -> GpuSpec:
    """The real card whose learned corrections a user's spec takes; for a real card, itself.

    The choice ignores the rates and, without `by_sms`, the SMs and the clock. So changing those in
    a what-if moves only the analytic time, which responds as physics says; trees might not.
    """
    # Listing a new card must not move the answers for anyone's own spec.
    # So only a copy of it may choose it.
    real = [*measured, *first_edition_gpus(), *filter(None, [listed_gpus().get(spec.id)])]
    if spec in real:
        return spec

    def design(s: GpuSpec) -> list[float | None]:
        power = s.tdp_w and math.sqrt(s.tdp_w)
        return [s.l2_mb, s.mem_gb, s.link_gbs, power, *([s.sms, s.boost_mhz] * by_sms)]

    def unlikeness(s: GpuSpec) -> tuple[bool, bool, float]:
        # A listed card with more memory is named for it, as in RTX4090-48GB.
        is_named = re.fullmatch(rf"{re.escape(s.id)}(-\d+GB)?", spec.id)
        return not is_named, s.family != spec.family, _distance(design(s), design(spec))

    chosen = min((s for s in real if s.supports(dtype)), key=unlikeness)
    if chosen.family == spec.family and (spec.family or chosen.id == spec.id):
        return chosen
    # No real card is of its family. It takes only the ignored figures, and no family's trees.
    unread = _RATES if by_sms else (*_RATES, "sms", "boost_mhz")
    return dataclasses.replace(spec, **{name: getattr(chosen, name) for name in unread})


def weaker(a: Hardware, b: Hardware) -> float:
    """1 if `a` is better than `b` in no figure, -1 if it is worse in none, and otherwise 0."""
    pairs = [(getattr(a, name), getattr(b, name)) for name in _SPEEDS]
    return float(all(x <= y for x, y in pairs)) - float(all(x >= y for x, y in pairs))
