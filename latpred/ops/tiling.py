"""A matrix product as tiles on SMs: the part that GEMMs and convolutions share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts
from latpred.ops.base import Constant, Constants

_TILES = ((256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 64), (16, 32))
LARGEST_SIDE = 256
_MIN_SPLIT_DEPTH = 256  # of K, for each part of a split
COPY_BYTES = 16  # the fast kernels copy this many at a time
LINE_BYTES = 128

CONSTANTS = {
    "mma_efficiency": Constant(0.95, 0.2, 1.15, "Share of the peak in the main loop", sd=0.12),
    "sm_bytes_per_clock": Constant(40.0, 4.0, 400.0, "Load rate of an A100's SM"),
    "load_width_exponent": Constant(0.6, 0.05, 1.0, "Its growth with the SM's width", sd=0.5),
    "store_bytes_per_clock": Constant(30.0, 2.0, 400.0, "Store rate of an A100's SM"),
    "store_width_exponent": Constant(0.5, 0.05, 1.0, "Its growth with the SM's width", sd=0.5),
    "tile_clocks": Constant(300.0, 5.0, 10000.0, "Prologue and epilogue of a tile"),
    "sync_tile_gain": Constant(2.0, 0.5, 20.0, "Factor on that where tiles cannot overlap"),
    "async_mma_gain": Constant(1.0, 0.7, 1.5, "Factor on the rate from Hopper on", sd=0.2),
    "step_clocks": Constant(2.0, 0.02, 50.0, "Latency for each step along K", sd=0.4),
    "split_k_us": Constant(2.5, 0.3, 20.0, "The reduction after split-K", sd=0.4),
    "wave_rigidity": Constant(0.7, 0.05, 1.0, "How far a partial last wave counts as full"),
    "split_line_cost": Constant(0.3, 0.02, 4.0, "Extra loads of rows that straddle cache lines"),
    "word_load_clocks": Constant(0.13, 0.02, 1.0, "Loading a value 4 bytes at a time", sd=0.5),
    "half_load_clocks": Constant(0.27, 0.04, 2.0, "Loading a value 2 bytes at a time", sd=0.5),
    "word_store_clocks": Constant(0.2, 0.02, 4.0, "Storing a value 4 bytes at a time"),
    "half_store_clocks": Constant(0.35, 0.02, 8.0, "Storing a value 2 bytes at a time"),
    "unaligned_tile_clocks": Constant(1000.0, 100.0, 3e4, "Extra prologue of an unaligned tile"),
    "unaligned_step_clocks": Constant(4.0, 0.2, 100.0, "Its extra latency for each step"),
}


class Product(NamedTuple):
    """`batch` products of [M, K] and [K, N], and the lengths of their rows in memory."""

    batch: Value
    M: Value
    N: Value
    K: Value
    left_row: Value
    right_row: Value
    output_row: Value


class Tiling(NamedTuple):
    time_us: Value
    tile_m: Value
    tile_n: Value
    waves: Value
    split_k: Value
    features: Mapping[str, Value] = {}  # for the trees, besides those of `features`


class _SmCosts(NamedTuple):
    """In us, on one SM."""

    flop: Value
    load: Value  # of one value
    store: Value
    step: Value  # the latency of each step along K
    tile: Value


def row_alignment(xp: Any, row_bytes: Value) -> Value:
    """The greatest power of two that divides a row's bytes, up to a cache line."""
    return xp.power(2.0, formula_parts.power_of_two_part(xp, row_bytes, LINE_BYTES))


def alignments(xp: Any, p: Product, hw: Hardware) -> dict[str, Value]:
    """In bytes: of each matrix's rows, and the least of them."""
    rows = {"left": p.left_row, "right": p.right_row, "output": p.output_row}
    each = {
        f"{name}_alignment": row_alignment(xp, row * hw.activation_bytes)
        for name, row in rows.items()
    }
    left, right, output = each.values()
    return each | {"alignment": xp.minimum(xp.minimum(left, right), output)}


def load_clocks(xp: Any, value_bytes: Value, alignment: Value, hw: Hardware, k: Constants) -> Value:
    """For an SM to load one value by wide copies, from rows with that alignment."""
    straddling = 1 - alignment / LINE_BYTES
    load = value_bytes / (k.sm_bytes_per_clock * xp.power(hw.sm_width, k.load_width_exponent))
    return load * (1 + k.split_line_cost * straddling * straddling)


def narrow_load_clocks(xp: Any, alignment: Value, k: Constants) -> Value:
    """The least for one value, where the rows' alignment rules out wide copies."""
    return xp.where(alignment > 2, k.word_load_clocks, k.half_load_clocks)


def store_clocks(xp: Any, narrow: Value, alignment: Value, hw: Hardware, k: Constants) -> Value:
    """For an SM to store one value of the output."""
    store_rate = k.store_bytes_per_clock * xp.power(hw.sm_width, k.store_width_exponent)
    store = hw.activation_bytes / store_rate
    narrow_store = store + xp.where(alignment > 2, k.word_store_clocks, k.half_store_clocks)
    return xp.where(narrow, narrow_store, store)


def flop_us(xp: Any, older_kernel: Value, hw: Hardware, k: Constants) -> Value:
    """For one FLOP on one SM. An older kernel lacks the instructions of Hopper and later."""
    rate = formula_parts.mma_rate(xp, hw, k) * xp.where(hw.async_mma > 0, k.async_mma_gain, 1.0)
    older_rate = xp.minimum(rate, formula_parts.mma_sync_peak(xp, hw))
    return hw.sms / xp.where(older_kernel, older_rate, rate)


def _sm_costs(xp: Any, p: Product, hw: Hardware, k: Constants) -> _SmCosts:
    left, right, _, least = alignments(xp, p, hw).values()
    # Unaligned rows rule out TMA and wide copies, and leave the kernels of older generations.
    # A single row gets a GEMV, which has no such needs.
    slow = (least < COPY_BYTES) & (hw.tensor_cores > 0) & (p.M > 1)
    load = load_clocks(xp, hw.element_bytes, (left + right) / 2, hw, k)
    slow_load = xp.maximum(narrow_load_clocks(xp, least, k), load)
    tile_clocks = k.tile_clocks * xp.where(hw.async_mma > 0, 1.0, k.sync_tile_gain)
    clocks_per_us = hw.clock_ghz * 1e3
    return _SmCosts(
        flop=flop_us(xp, slow, hw, k),
        load=xp.where(slow, slow_load, load) / clocks_per_us,
        store=store_clocks(xp, slow, least, hw, k) / clocks_per_us,
        step=(k.step_clocks + xp.where(slow, k.unaligned_step_clocks, 0.0)) / clocks_per_us,
        tile=(tile_clocks + xp.where(slow, k.unaligned_tile_clocks, 0.0)) / clocks_per_us,
    )


def best_tiling(xp: Any, p: Product, most_splits: Value, hw: Hardware, k: Constants) -> Tiling:
    """The fastest of the candidate tiles, with or without split-K, as a library would choose."""
    sm = _sm_costs(xp, p, hw, k)
    reduction_us = k.split_k_us * formula_parts.slowness(hw)
    deepest_split = xp.minimum(xp.ceil(p.K / _MIN_SPLIT_DEPTH), most_splits)

    def tiled(tile_m: int, tile_n: int) -> Tiling:
        tiles = p.batch * xp.ceil(p.M / tile_m) * xp.ceil(p.N / tile_n)
        mma_us = 2 * tile_m * tile_n * sm.flop
        load_us = (tile_m + tile_n) * sm.load + sm.step
        step_us = xp.sqrt(mma_us * mma_us + load_us * load_us)
        fixed_us = sm.tile + tile_m * tile_n * sm.store
        waves = formula_parts.paid_waves(xp, tiles / hw.sms, k.wave_rigidity)
        split = xp.maximum(xp.minimum(xp.floor(hw.sms / tiles), deepest_split), 1.0)
        whole_us = waves * (p.K * step_us + fixed_us)
        split_us = waves * (p.K / split * step_us + fixed_us) + reduction_us
        split = xp.where(split_us < whole_us, split, 1.0)
        return Tiling(xp.minimum(whole_us, split_us), tile_m, tile_n, tiles / hw.sms * split, split)

    best, *others = (tiled(*tile) for tile in _TILES)
    for other in others:
        wins = other.time_us < best.time_us
        pairs = zip(other[:-1], best[:-1], strict=True)  # neither has features
        best = Tiling(*(xp.where(wins, new, old) for new, old in pairs))
    return best


def features(xp: Any, p: Product, tiling: Tiling, hw: Hardware) -> dict[str, Value]:
    """How the product falls into tiles. None may reveal which source measured a row."""
    square_waves = p.batch * xp.ceil(p.M / 128) * xp.ceil(p.N / 128) / hw.sms
    wide_waves = p.batch * xp.ceil(p.M / 128) * xp.ceil(p.N / 256) / hw.sms
    return {
        "tile_waves": tiling.waves,
        "tile_area": tiling.tile_m * tiling.tile_n,
        "tile_split_k": tiling.split_k,
        "tile_square_waves": square_waves,
        "tile_square_wave_fill": formula_parts.fill(xp, square_waves, 1.0),
        "tile_wide_wave_fill": formula_parts.fill(xp, wide_waves, 1.0),
        "tile_m_fill_64": formula_parts.fill(xp, p.M, 64.0),
        "tile_m_fill_128": formula_parts.fill(xp, p.M, 128.0),
        "tile_n_fill_128": formula_parts.fill(xp, p.N, 128.0),
        **alignments(xp, p, hw),
        **tiling.features,
    }
