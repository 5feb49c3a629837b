"""The kernels behind torch's scaled_dot_product_attention, and its choice among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, masks
from latpred.ops.base import Constant, Constants, Cost, CostModel, Shape, changed

CUDNN_FIRST_FAMILIES = ("9.0", "10.0")
_BEFORE_FLASH = ("6.", "7.")
_STEP = 64  # of the other side, which a block takes at a time
_DECODE_ROWS = 16.0
_SPLIT_BELOW_WAVES = 1.6  # keys are split among blocks only while SMs would stand idle
_MIN_SPLIT_KEYS = 128


def torch_choice(spec: GpuSpec, dtype: str, *, mask: bool = False, cached: bool = False) -> str:
    """The backend that torch 2.11 picks. `cached` is several causal queries that read a cache."""
    if DTYPES[dtype].element_bytes > 2 or spec.family.startswith(_BEFORE_FLASH):
        return "efficient"
    if spec.family in CUDNN_FIRST_FAMILIES and not cached:
        return "cudnn"
    return "efficient" if mask else "flash"


class Design(NamedTuple):
    """What sets one library's kernels apart."""

    padded_dim: Callable[[Any, Value], Value]  # the head width that its kernel is compiled for
    tile: Callable[[Any, Value], Value]  # from that: the queries, or backward the keys, of a block
    asynchronous: bool = False  # uses Hopper's wgmma, and not the older mma.sync
    packs_decode: bool = False  # puts one KV head's query heads in a tile, and splits the keys
    takes_window: bool = True  # and skips the blocks outside it
    starts: Mapping[str, float] = {}  # of the constants in which it differs


def _multiple(step: int) -> Callable[[Any, Value], Value]:
    return lambda xp, dim: xp.ceil(dim / step) * step


def _efficient_dim(xp: Any, dim: Value) -> Value:
    return xp.where(dim > 64, xp.ceil(dim / 128) * 128, 64.0)


def _tile(usual: float, wide: float, beyond_dim: int) -> Callable[[Any, Value], Value]:
    return lambda xp, dim: xp.where(dim > beyond_dim, wide, usual)


_FORWARD_DESIGNS = {
    "flash": Design(_multiple(32), _tile(128, wide=64, beyond_dim=192), packs_decode=True),
    "cudnn": Design(
        _multiple(64),
        _tile(128, wide=128, beyond_dim=256),
        asynchronous=True,
        packs_decode=True,
        starts={"floor_us": 2.5, "mask_clocks": 0.1, "dropout_clocks": 0.15},
    ),
    "efficient": Design(
        _efficient_dim,
        _tile(64, wide=32, beyond_dim=128),
        takes_window=False,
        starts={"floor_us": 3.0, "mma_efficiency": 0.35},
    ),
}
_BACKWARD_DESIGNS = {
    "flash": Design(
        _multiple(32),
        _tile(128, wide=64, beyond_dim=128),
        starts={"floor_us": 6.5, "mma_efficiency": 0.55},
    ),
    "cudnn": Design(
        _multiple(64),
        _tile(128, wide=64, beyond_dim=128),
        asynchronous=True,
        starts={"floor_us": 6.5, "mma_efficiency": 0.65},
    ),
    "efficient": Design(
        _efficient_dim,
        _tile(64, wide=128, beyond_dim=64),
        takes_window=False,
        starts={"floor_us": 5.0, "mma_efficiency": 0.22},
    ),
}

_CONSTANTS = {
    "floor_us": Constant(3.5, 1.0, 60.0, "Time of the smallest call"),
    "mma_efficiency": Constant(0.75, 0.05, 1.1, "Share of the peak in the main loop", sd=0.3),
    "fp32_efficiency": Constant(0.9, 0.1, 2.0, "Rate of three TF32 products, over fp32's peak"),
    "softmax_clocks": Constant.near(0.04, "Softmax, for each score"),
    "mask_clocks": Constant.near(0.04, "An explicit mask, for each score"),
    "dropout_clocks": Constant.near(0.07, "Dropout, for each score"),
    "ragged_dim_gain": Constant(1.0, 0.6, 3.0, "Cost of a head narrower than its kernel"),
    "wide_dim_gain": Constant(1.1, 0.5, 5.0, "Cost of a head over 128 wide"),
    "block_clocks": Constant.near(3000.0, "Fixed cost of a block of 128 x 128 values"),
    "block_latency": Constant.near(3000.0, "Fixed clocks of a lone block"),
    "lone_gain": Constant(1.3, 0.5, 8.0, "Cost of a block with no neighbour to hide latency"),
    "lone_step_clocks": Constant.near(5.0, "Its further latency for each step"),
    "wave_rigidity": Constant(0.7, 0.05, 1.0, "Share of a ragged wave's idle time paid"),
    "traffic": Constant(0.95, 0.5, 8.0, "Traffic over the least"),
    "overlap": Constant(2.5, 1.0, 12.0, "Sharpness of max(compute, memory)"),
    **{k: c for k, c in formula_parts.MEMORY_CONSTANTS.items() if k != "unstated_copies"},
}


class _Grid(NamedTuple):
    """Blocks that each hold a tile of one side of the scores, and step along the other."""

    blocks: Value
    tile: Value
    mean_steps: Value
    most_steps: Value


class _Sdpa(CostModel):
    products: float  # over the forward pass's

    def __init__(self, design: Design, extra: dict[str, Constant]) -> None:
        self.design = design
        self.constants = {
            name: constant._replace(start=design.starts.get(name, constant.start))
            for name, constant in (_CONSTANTS | extra).items()
        }

    def _step_clocks(self, xp: Any, s: Shape, tile: Value, hw: Hardware, k: Constants) -> Value:
        """What one step of one block takes of a full SM."""
        dim = self.design.padded_dim(xp, s.head_dim)
        peak = hw.flops_per_us if self.design.asynchronous else formula_parts.mma_sync_peak(xp, hw)
        rate = formula_parts.mma_rate(xp, hw._replace(flops_per_us=peak), k)
        rate = xp.where(hw.element_bytes > 2, hw.vector_flops_per_us * k.fp32_efficiency, rate)
        mma = self.products * 4 * dim * hw.sms * hw.clock_ghz * 1e3 / rate
        mma = mma * xp.where(dim > s.head_dim, k.ragged_dim_gain, 1.0)
        mma = mma * xp.where(dim > 128, k.wide_dim_gain, 1.0)
        softmax = k.softmax_clocks / hw.exp_gain
        return tile * (mma + softmax + s.mask * k.mask_clocks + s.dropout * k.dropout_clocks)

    def _as_masked(self, xp: Any, s: Shape) -> Shape:
        """A window that comes as a mask saves nothing: every pair is computed."""
        as_mask = masks.is_banded(s)
        if self.design.takes_window:
            as_mask = as_mask & (s.mask > 0)
        return changed(
            s,
            window=xp.where(as_mask, 0.0, s.window),
            causal=xp.where(as_mask, 0.0, s.causal),
            mask=xp.where(as_mask, 1.0, s.mask),
        )

    def _total(
        self,
        xp: Any,
        s: Shape,
        grid: _Grid,
        memory_us: Value,
        other_us: Value,
        hw: Hardware,
        k: Constants,
    ) -> Cost:
        """`other_us` is that of the kernels around the main one."""
        dim = self.design.padded_dim(xp, s.head_dim)
        step = self._step_clocks(xp, s, grid.tile, hw, k)
        waves = grid.blocks / hw.sms
        fixed = k.block_clocks * xp.sqrt(grid.tile * dim) / 128
        even = formula_parts.paid_waves(xp, waves, k.wave_rigidity) * (
            grid.mean_steps * step + fixed
        )
        lone = grid.most_steps * (step * k.lone_gain + k.lone_step_clocks) + k.block_latency
        compute_us = formula_parts.blend(xp, even, lone, sharpness=4.0) / (hw.clock_ghz * 1e3)
        floor_us = k.floor_us * formula_parts.slowness(hw)
        time_us = floor_us + other_us + formula_parts.blend(xp, compute_us, memory_us, k.overlap)
        features = {
            "floor_share": floor_us / time_us,
            "other_share": other_us / time_us,
            "compute_over_memory": compute_us / memory_us,
            "lone_over_even": lone / even,
            "group": s.n_heads / s.kv_heads,
            "queries": s.seq,
            "mean_keys": masks.pairs(xp, s) / s.seq,
            "tile_waves": waves,
            "tile_wave_fill": formula_parts.fill(xp, waves, 1.0),
            "tile_dim_fill": s.head_dim / dim,
            "tile_seq_fill": formula_parts.fill(xp, s.seq, 128.0),
            "tile_key_fill": formula_parts.fill(xp, s.kv_len, 128.0),
        }
        return Cost(time_us, grid.tile, 128.0, waves, features)


def _query_bytes(s: Shape, hw: Hardware) -> Value:
    return s.bs * s.n_heads * s.seq * s.head_dim * hw.element_bytes


def _steps(xp: Any, s: Shape, other: Value, length: Value, tile: Value) -> tuple[Value, Value]:
    """The mean and the most steps along `length` of a block that holds a `tile` of `other`."""
    most = xp.ceil(length / _STEP) * _STEP
    # A tile on the edge of a causal mask is computed whole.
    return xp.minimum(masks.pairs(xp, s) / other + (tile + _STEP) / 2, most), most


class SdpaForward(_Sdpa):
    products = 1.0

    def __init__(self, backend: str) -> None:
        extra = {
            "split_kv_us": Constant.near(3.0, "The reduction after splitting keys"),
            "decode_gain": Constant(2.5, 0.2, 8.0, "Cost of a packed decode's tile of 16 rows"),
        }
        super().__init__(_FORWARD_DESIGNS[backend], extra)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        s = self._as_masked(xp, s)
        tile = self.design.tile(xp, self.design.padded_dim(xp, s.head_dim))
        heads, split, other_us = s.bs * s.n_heads, 1.0, 0.0
        keys = xp.minimum(s.kv_len, masks.window(xp, s) + xp.minimum(s.seq - 1, tile))
        mean, most = _steps(xp, s, s.seq, keys, tile)
        if self.design.packs_decode:
            decode = s.seq < 2
            heads = xp.where(decode, s.bs * s.kv_heads, heads)
            small_waves = heads * xp.ceil(s.seq / 64) / hw.sms
            splits = (small_waves < _SPLIT_BELOW_WAVES) & (s.dropout < 1)
            splits = splits & decode if self.design.asynchronous else splits
            split = xp.minimum(xp.floor(2 / small_waves), xp.ceil(most / _MIN_SPLIT_KEYS))
            split = xp.where(splits, xp.maximum(split, 1.0), 1.0)
            tile = xp.where(split > 1, 64.0, tile)
            if self.design.asynchronous:
                tile = xp.where(decode, _DECODE_ROWS * k.decode_gain, tile)
            other_us = xp.where(split > 1, k.split_kv_us * formula_parts.slowness(hw), 0.0)
        grid = _Grid(heads * xp.ceil(s.seq / tile) * split, tile, mean / split, most / split)

        moved = masks.kv_bytes(xp, s) + 2 * _query_bytes(s, hw)
        cold = xp.where(hw.copies > 1, masks.cached_kv_bytes(xp, s), 0.0)
        cached = (moved - cold) * formula_parts.l2_share(xp, moved, hw, k)
        memory_us = k.traffic * formula_parts.memory_us(xp, moved, cached, hw, k)
        return self._total(xp, s, grid, memory_us, other_us, hw, k)


class SdpaBackward(_Sdpa):
    """A block holds a tile of keys. Other kernels prepare and convert the gradients."""

    tag = "backward"
    products = masks.BACKWARD_PRODUCTS

    def __init__(self, backend: str) -> None:
        extra = {
            "block_clocks": Constant.near(7000.0, "Fixed cost of a block of 128 x 128 values"),
            "query_passes": Constant.near(7.0, "The other kernels' passes over the queries"),
            "group_passes": Constant.near(3.0, "Passes to sum the gradients of shared KV heads"),
            "group_us": Constant.near(5.0, "Floor of those sums"),
        }
        super().__init__(_BACKWARD_DESIGNS[backend], extra)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        s = self._as_masked(xp, s)
        tile = self.design.tile(xp, self.design.padded_dim(xp, s.head_dim))
        # A window limits the queries that see one key, too.
        queries = xp.minimum(s.seq, xp.where(s.window > 0, s.window + tile, s.seq))
        mean, most = _steps(xp, s, s.kv_len, queries, tile)
        grid = _Grid(s.bs * s.n_heads * xp.ceil(s.kv_len / tile), tile, mean, most)

        def stream_us(moved: Value) -> Value:
            return formula_parts.memory_us(
                xp, moved, moved * formula_parts.l2_share(xp, moved, hw, k), hw, k
            )

        queries = _query_bytes(s, hw)
        sums_us = k.group_us + stream_us(k.group_passes * queries * s.kv_len / s.seq)
        other_us = stream_us(k.query_passes * queries)
        other_us = other_us + xp.where(s.n_heads > s.kv_heads, sums_us, 0.0)
        memory_us = k.traffic * stream_us(4 * queries + 2 * masks.kv_bytes(xp, s))
        return self._total(xp, s, grid, memory_us, other_us, hw, k)
