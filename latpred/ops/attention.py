"""Fused attention. The cost formula here is that of serving engines; `sdpa` has torch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from latpred.core.backends import AITER, SDPA, TUNED
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, masks, sdpa
from latpred.ops.base import (
    BACKWARD,
    Constant,
    Constants,
    Cost,
    CostModel,
    Field,
    FitHints,
    Op,
    Shape,
    Work,
    changed,
    first_true,
)

_TILE_KEYS = 64
_NARROWEST_HEAD = 64.0  # the least head_dim that serving engines were measured at
_MIN_SPLIT_KEYS = 256
# Torch runs fp32 as three TF32 products, and TF32's rate is at most 15.2 times fp32's.
_EMULATED_FP32_GAIN = 5.1

_VARIANTS = (
    "decode",
    "non-causal attention",
    "prefill",
    "chunked prefill",
    "speculative decoding",
    "attention with dropout",
    "attention with a mask",
    "the backward pass",
    "the backward pass with a mask",
)
# Serving engines have kernels for the first five variants. Only torch has the others.
_DECODE, _NON_CAUSAL, _PREFILL, _CHUNKED, _DRAFT = range(5)
_DROPOUT, _MASK, _BACKWARD, _MASK_BACKWARD = range(5, len(_VARIANTS))


def _products(s: Shape) -> Value:
    """The matrix products, over those of the forward pass."""
    return 1 + (masks.BACKWARD_PRODUCTS - 1) * s.backward


def _is_decode(s: Shape) -> Value:
    # A prompt of one token still goes to the prefill kernel.
    return (s.seq < 2) & (s.kv_len > 1)


def _as_one_step(xp: Any, s: Shape) -> Shape:
    """A draft of a few tokens, as the decode of its first."""
    draft = (s.seq <= masks.MOST_DRAFT_TOKENS) & (s.kv_len > 2 * s.seq) & (s.causal > 0)
    return changed(s, seq=xp.where(draft, 1.0, s.seq))


def _quantises_cache(s: Shape, hw: Hardware) -> Value:
    return s.kv_dtype < hw.element_bytes


class _Tiles(NamedTuple):
    blocks: Value
    rows: Value  # of one tile
    mean_keys: Value  # that a block computes
    most_keys: Value


def _tiles(xp: Any, s: Shape, k: Constants) -> _Tiles:
    decode = _is_decode(s)
    # The query heads that share a KV head are packed into the rows of one tile.
    packed_rows = s.seq * s.n_heads / s.kv_heads
    widest = xp.where(s.head_dim > 128, 64.0, 128.0)
    rows = xp.where(decode, 16.0, xp.where(packed_rows > 64, widest, 64.0))
    packed = s.bs * s.kv_heads * xp.ceil(packed_rows / rows)
    # Some prefill kernels give each query head tiles of its own instead.
    unpacked = s.bs * s.n_heads * xp.ceil(s.seq / rows)
    blocks = packed * xp.power(unpacked / packed, xp.where(decode, 0.0, k.unpacked_share))
    # A tile on the edge of the mask is computed whole.
    edge_keys = xp.where(decode, 0.0, _TILE_KEYS)
    most_keys = xp.ceil(masks.window(xp, s) / _TILE_KEYS) * _TILE_KEYS
    mean_keys = xp.minimum(masks.pairs(xp, s) / s.seq, most_keys) + edge_keys
    mean_keys = xp.minimum(mean_keys, xp.ceil(s.kv_len / _TILE_KEYS) * _TILE_KEYS)
    return _Tiles(blocks, rows, mean_keys, most_keys)


def _key_us(xp: Any, s: Shape, tiles: _Tiles, hw: Hardware, k: Constants) -> Value:
    """What one key costs one block."""
    clocks_per_us = hw.clock_ghz * 1e3
    paid_rows = xp.where(_is_decode(s), k.decode_rows, tiles.rows)
    mma_us = 4 * paid_rows * s.head_dim * hw.sms / formula_parts.mma_rate(xp, hw, k)
    softmax_us = paid_rows * k.softmax_clocks / (hw.exp_gain * clocks_per_us)
    load_rate = k.sm_bytes_per_clock * xp.power(hw.sm_width, k.load_width_exponent)
    load_us = 2 * s.head_dim * s.kv_dtype / (load_rate * clocks_per_us)
    key_us = formula_parts.blend(xp, _products(s) * mma_us + softmax_us, load_us, sharpness=2.0)
    key_us = key_us * xp.where(_quantises_cache(s, hw), k.quantised_key_cost, 1.0)
    return key_us * xp.where(masks.window(xp, s) < s.kv_len, k.window_key_cost, 1.0)


class _Compute(NamedTuple):
    time_us: Value
    longest_us: Value  # of one block
    split: Value  # of its keys among SMs


def _compute(xp: Any, s: Shape, tiles: _Tiles, hw: Hardware, k: Constants) -> _Compute:
    decode, clocks_per_us = _is_decode(s), hw.clock_ghz * 1e3
    key_us = _key_us(xp, s, tiles, hw, k)
    fixed_us = xp.where(decode, k.decode_block_clocks, k.block_clocks) / clocks_per_us
    fixed_us = fixed_us * xp.power(s.head_dim / 128, k.block_dim_exponent)
    fixed_us = fixed_us / xp.power(hw.sm_width, k.block_width_exponent)
    waves = tiles.blocks / hw.sms
    # Small decode blocks share an SM, and hide each other's fixed costs.
    resident = 1 + xp.where(decode, k.resident_blocks * s.kv_heads / s.n_heads, 0.0)
    even_us = waves * (tiles.mean_keys * key_us + fixed_us / resident)
    # With few blocks the longest one sets the time, unless its keys are split among SMs.
    split = xp.maximum(xp.minimum(1 / waves, tiles.most_keys / _MIN_SPLIT_KEYS), 1.0)
    split = xp.power(split, xp.where(decode, 1.0, k.prefill_split_exponent))
    # A block alone on its SM has no neighbour to hide its latency behind.
    serial_us = tiles.most_keys * formula_parts.blend(
        xp, key_us, k.lone_key_clocks / clocks_per_us, sharpness=2.0
    )
    longest_us = xp.minimum(
        serial_us, serial_us / split + k.split_kv_us * formula_parts.slowness(hw)
    )
    return _Compute(
        formula_parts.blend(xp, even_us, longest_us + fixed_us, sharpness=3.0), longest_us, split
    )


def _cached_bytes(xp: Any, s: Shape, moved: Value, hw: Hardware, k: Constants) -> Value:
    # A prompt's own keys were just written; only what was cached before it can be cold.
    old_bytes = masks.kv_bytes(xp, s) * xp.maximum(1 - s.seq / s.kv_len, 0.0)
    footprint = moved + old_bytes * (formula_parts.weight_copies(xp, hw, k) - 1)
    cached = old_bytes * formula_parts.l2_share(xp, footprint, hw, k)
    return cached + (moved - old_bytes) * formula_parts.l2_share(xp, moved, hw, k)


def _floor_us(xp: Any, s: Shape, hw: Hardware, k: Constants) -> Value:
    floor_us = k.floor_us * xp.power(k.generation_floor, hw.generations_old)
    floor_us = floor_us * xp.where(hw.async_mma > 0, k.async_floor_gain, 1.0)
    # The chips with a split L2 have the shared memory that FlashAttention's larger tiles need.
    floor_us = floor_us * xp.where(hw.split_l2 > 0, k.large_sm_floor_gain, 1.0)
    prefill_gain = k.prefill_floor_gain * xp.where(s.causal > 0, 1.0, k.encoder_floor_gain)
    floor_us = floor_us * xp.where(_is_decode(s), 1.0, prefill_gain)
    floor_us = floor_us + xp.where(_quantises_cache(s, hw), k.quantise_us, 0.0)
    return floor_us * formula_parts.slowness(hw)


def _cache_write_us(xp: Any, s: Shape, moved: Value, hw: Hardware, k: Constants) -> Value:
    """Kernels of their own put the new keys and values in the cache. An encoder keeps none."""
    passes = k.kv_write_passes + xp.where(_quantises_cache(s, hw), k.quantise_passes, 0.0)
    new_bytes = passes * s.causal * 2 * s.bs * s.seq * s.kv_heads * s.head_dim * hw.element_bytes
    return formula_parts.memory_us(
        xp, new_bytes, new_bytes * formula_parts.l2_share(xp, moved, hw, k), hw, k
    )


def _is_vllm_ungrouped_decode(s: Shape, backend: Value) -> Value:
    """Before Hopper, vLLM splits a decode's keys only for grouped heads. Others always do."""
    return (backend == "vllm") & _is_decode(s) & (s.n_heads == s.kv_heads)


def _window_as_mask(xp: Any, s: Shape) -> Shape:
    """SDPA has no argument for a window, and takes one only as a mask."""
    return changed(s, mask=xp.where(masks.is_banded(s), 1.0, s.mask))


def _halvings(xp: Any, s: Shape) -> Iterator[Shape]:
    narrowest = xp.minimum(s.head_dim, _NARROWEST_HEAD)
    for share in (1 / 2, 1 / 4):
        yield changed(s, head_dim=xp.maximum(share * s.head_dim, narrowest))
    yield changed(s, bs=xp.ceil(s.bs / 2))
    # Heads that stop sharing keys may get another kernel, so the KV heads are halved with them.
    kv_heads = xp.where(s.n_heads < 4 * s.kv_heads, xp.ceil(s.kv_heads / 2), s.kv_heads)
    n_heads = xp.where(s.n_heads < 4 * s.kv_heads, s.n_heads / s.kv_heads * kv_heads, s.n_heads / 2)
    yield changed(s, n_heads=n_heads, kv_heads=kv_heads)
    # A single key would turn a decode into a prompt.
    kv_len = xp.where(s.kv_len > 2, xp.ceil(s.kv_len / 2), s.kv_len)
    yield changed(s, kv_len=kv_len, seq=xp.minimum(s.seq, kv_len))


class Attention(Op):
    """FLOPs count the products over unmasked pairs only, and leave out the softmax."""

    name = "attention"
    kind = "attention"
    fields = (
        Field("bs"),
        Field("seq"),
        Field("kv_len", same_as="seq"),
        Field("n_heads", maximum=2**16),
        Field("kv_heads", same_as="n_heads", maximum=2**16),
        Field("head_dim", maximum=2**16),
        Field("causal", "flag", True),
        Field("window", "count", 0),
        Field("kv_dtype", "dtype", same_as="dtype"),
        BACKWARD,
        Field("mask", "flag", False),
        Field("dropout", "flag", False),
    )
    family_fields = ("n_heads", "kv_heads", "head_dim")
    variants = _VARIANTS
    grows_into: ClassVar = {_DECODE: (_PREFILL, _NON_CAUSAL, _CHUNKED, _DRAFT)}
    decodes = (_DECODE, _DRAFT)
    through_torch = staticmethod(_window_as_mask)
    hints: ClassVar = {
        _VARIANTS[_DRAFT]: "It is priced as a kernel that reads the cache once for the whole draft."
    }
    aligned_fields = ("head_dim",)
    fit_hints = FitHints(
        hidden_from_trees=("seq", "n_heads", "kv_heads", "backward"),
        differs_by_gpu_class=True,
        usual_floor_us=7.0,
        only_when_named=_is_vllm_ungrouped_decode,
        halvings=_halvings,
    )
    constants = {
        "floor_us": Constant(7.0, 1.0, 60.0, "Time of the smallest kernel"),
        "generation_floor": Constant(1.05, 0.8, 1.6, "Floor of each older generation", sd=0.1),
        "async_floor_gain": Constant(
            1.0, 0.3, 4.0, "Floor of persistent kernels, over the others'"
        ),
        "large_sm_floor_gain": Constant(1.0, 0.3, 4.0, "Floor of the libraries for large SMs"),
        "prefill_floor_gain": Constant(1.0, 0.3, 3.0, "Prefill's floor over decode's"),
        "encoder_floor_gain": Constant(
            0.8, 0.3, 3.0, "Floor with no cache to write, over prefill's"
        ),
        "quantise_us": Constant(2.0, 0.05, 30.0, "The kernels that quantise the new keys"),
        "quantise_passes": Constant(1.0, 0.02, 20.0, "Their passes over the new keys"),
        "quantised_key_cost": Constant(1.0, 0.4, 3.0, "Cost of a key of such a cache", sd=0.5),
        "window_key_cost": Constant(1.1, 0.5, 4.0, "Cost of a key in a sliding window", sd=0.5),
        "mma_efficiency": Constant(
            0.85, 0.05, 1.1, "Share of the peak rate in the main loop", sd=0.3
        ),
        "softmax_clocks": Constant(0.02, 0.001, 2.0, "Softmax, for each score"),
        "sm_bytes_per_clock": Constant(30.0, 2.0, 400.0, "Load rate of an A100's SM"),
        "load_width_exponent": Constant(0.5, 0.05, 1.0, "Its growth with the SM's width", sd=0.5),
        "block_clocks": Constant(1500.0, 20.0, 50000.0, "Fixed cost of a block"),
        "decode_block_clocks": Constant(1000.0, 20.0, 50000.0, "Fixed cost of a decode block"),
        "resident_blocks": Constant(1.0, 0.02, 30.0, "Further ones on an SM, with ungrouped heads"),
        "block_dim_exponent": Constant(0.5, 0.05, 1.5, "Its growth with head_dim", sd=0.5),
        "block_width_exponent": Constant(0.3, 0.02, 1.0, "Its fall with the SM's width", sd=0.5),
        "unpacked_share": Constant(0.3, 0.01, 1.0, "How far prefill leaves heads unpacked"),
        "lone_key_clocks": Constant(8.0, 0.2, 100.0, "Latency of a key in a lone block"),
        "prefill_split_exponent": Constant(0.3, 0.01, 1.0, "How far prefill splits its keys"),
        "decode_rows": Constant(16.0, 2.0, 128.0, "Tile rows that decode pays for"),
        "split_kv_us": Constant(2.0, 0.1, 30.0, "The reduction after splitting keys"),
        "overlap": Constant(2.0, 1.0, 12.0, "Sharpness of max(compute, memory)"),
        "prefill_overlap": Constant(2.0, 1.0, 12.0, "The same in prefill"),
        "prefill_traffic": Constant(1.1, 0.5, 6.0, "Prefill's traffic over the least"),
        "kv_write_passes": Constant(1.0, 0.05, 10.0, "Passes over the new keys, to cache them"),
        **formula_parts.MEMORY_CONSTANTS,
        **formula_parts.POWER_CONSTANTS,
    }

    def variant(self, s: Shape) -> Value:
        return first_true(
            (_MASK_BACKWARD, (s.backward > 0) & (s.mask > 0)),
            (_BACKWARD, s.backward > 0),
            (_MASK, s.mask > 0),
            (_DROPOUT, s.dropout > 0),
            (_DECODE, s.seq < 2),
            (_NON_CAUSAL, s.causal < 1),
            (_PREFILL, s.kv_len <= s.seq),
            (_DRAFT, s.seq <= masks.MOST_DRAFT_TOKENS),
            otherwise=_CHUNKED,
        )

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield (
            s.n_heads % s.kv_heads != 0,
            "kv_heads={kv_heads} must divide n_heads={n_heads}: "
            "each KV head serves a whole number of query heads.",
        )
        yield (
            (s.causal > 0) & (s.kv_len < s.seq),
            "kv_len={kv_len} is less than seq={seq}. kv_len includes the new tokens; "
            "for cross-attention pass causal=False.",
        )

    def dispatch(self, backend: str | None, variant: int, dtype: str, spec: GpuSpec) -> str | None:
        """Torch's SDPA also runs whatever serving engines have no kernel for."""
        served = variant < _DROPOUT and DTYPES[dtype].element_bytes <= 2
        to_torch = backend == "torch" or (backend in (None, *TUNED, AITER) and not served)
        if not to_torch or DTYPES[dtype].quantised:
            return backend
        mask, cached = variant in (_MASK, _MASK_BACKWARD), variant in (_CHUNKED, _DRAFT)
        return sdpa.torch_choice(spec, dtype, mask=mask, cached=cached)

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        if backend not in SDPA:
            return self
        return sdpa.SdpaBackward(backend) if variant >= _BACKWARD else sdpa.SdpaForward(backend)

    def dtype_group(self, dtype: str, backend: object) -> str:
        """The efficient backend's fp32 kernel is its 16-bit one with other instructions."""
        return "16bit" if backend == "efficient" else DTYPES[dtype].group

    def unaligned(self, xp: Any, s: Shape, multiple: Value) -> Value:
        return s.head_dim % multiple != 0

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        per_token = s.bs * s.n_heads * s.head_dim
        flops = 4 * per_token * masks.pairs(xp, s) * _products(s)
        moved = (2 * per_token * s.seq * element_bytes + masks.kv_bytes(xp, s)) * (1 + s.backward)
        return Work(flops, moved + s.mask * s.bs * s.seq * s.kv_len * element_bytes)

    def kept_bytes(self, xp: Any, s: Shape, element_bytes: Value) -> Value:
        return masks.cached_kv_bytes(xp, _as_one_step(xp, s))

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        # One mask may serve the whole batch.
        flops, moved = self.work(xp, changed(s, mask=0.0), element_bytes)
        return Work(flops / xp.where(element_bytes > 2, _EMULATED_FP32_GAIN, 1.0), moved)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        """A draft's tokens share the tile of one decode step, and add only their own work."""
        step = _as_one_step(xp, s)
        cost = self._step_cost(xp, step, hw, k)
        whole, first = (self.work(xp, shape, hw.element_bytes) for shape in (s, step))
        more_us = xp.maximum(
            (whole.flops - first.flops) / hw.flops_per_us,
            (whole.bytes - first.bytes) / hw.dram_bytes_per_us,
        )
        return cost._replace(time_us=cost.time_us + more_us)

    def _step_cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        flops, moved = self.work(xp, s, hw.element_bytes)
        tiles = _tiles(xp, s, k)
        compute = _compute(xp, s, tiles, hw, k)
        ideal_us = flops / hw.flops_per_us
        compute_us = compute.time_us * formula_parts.throttle(xp, compute.time_us, ideal_us, hw, k)
        cached = _cached_bytes(xp, s, moved, hw, k)
        traffic = xp.where(_is_decode(s), 1.0, k.prefill_traffic)
        memory_us = formula_parts.memory_us(xp, moved, cached, hw, k) * traffic
        uncached_us = formula_parts.memory_us(xp, moved, 0.0, hw, k) * traffic
        floor_us = _floor_us(xp, s, hw, k)
        write_us = _cache_write_us(xp, s, moved, hw, k)
        overlap = xp.where(_is_decode(s), k.overlap, k.prefill_overlap)
        time_us = floor_us + write_us + formula_parts.blend(xp, compute_us, memory_us, overlap)

        group, waves = s.n_heads / s.kv_heads, tiles.blocks / hw.sms
        features = {
            "floor_share": floor_us / time_us,
            "compute_over_memory": compute_us / memory_us,
            "ideal_share": ideal_us / time_us,
            "dram_share": (moved - cached) / hw.dram_bytes_per_us / time_us,
            "kv_share": masks.kv_bytes(xp, s) / moved,
            "bytes_over_l2": moved / hw.l2_bytes,
            "l2_saving": (uncached_us - memory_us) / time_us,
            "decode": xp.where(_is_decode(s), 1.0, 0.0),
            "async_mma": hw.async_mma,
            "group": group,
            "queries": s.seq,
            "mean_keys": masks.pairs(xp, s) / s.seq,
            "window_share": masks.window(xp, s) / s.kv_len,
            "query_heads": s.bs * s.n_heads,
            "tile_waves": waves,
            "tile_wave_fill": formula_parts.fill(xp, waves, 1.0),
            "tile_row_fill": formula_parts.fill(xp, s.seq * group, tiles.rows),
            "tile_head_waves": s.bs * s.n_heads * xp.ceil(s.seq / 128) / hw.sms,
            "tile_split_kv": compute.split,
            "tile_longest_share": compute.longest_us / time_us,
            "group_alignment": formula_parts.power_of_two_part(xp, group, 16),
        }
        return Cost(time_us, tiles.rows, _TILE_KEYS, waves, features)
