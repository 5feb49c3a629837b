"""What one block of Triton's usual matmul takes of an SM, and so how many run there at once.

The rules are those that Triton's compiler follows. `benchmarks/tiles.py` compiles real kernels, and
compares their shared memory and registers with these.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import tiling
from latpred.ops.base import Shape
from latpred.ops.matmul import LAYOUTS
from latpred.ops.tiling import Product

WARPGROUP_WARPS, WARPGROUP_ROWS = 4, 64  # that one of Hopper's instructions spans
_MMA_ROWS, _MMA_COLUMNS = 16, 8  # of one warp's instruction
_LEAST_ASYNC_COPY_BYTES = 4
_DRIVER_SHARED_BYTES = 1024.0  # kept for each block, from Ampere on
_MOST_BLOCK_THREADS = 1024
# AMD's wavefronts are twice as wide as warps, and both of its limits are twice NVIDIA's.
_SM_REGISTERS_PER_LANE, _THREAD_REGISTERS_PER_LANE = 2048, 8
_REGISTER_BYTES, _REGISTER_GRANULE = 4, 8
_BOOKKEEPING_REGISTERS = 24.0  # the least for indices, bounds and the loop
_ADDRESS_REGISTERS = 2.0  # for each load: a 64-bit pointer
_STAGED_SHARE = 0.5  # of the values that pass through registers, the share that is there at once
_FRAGMENT_DEPTH_BYTES = 64.0  # of K, that a warp reads ahead from shared memory
_TENSOR_MEMORY_LANES, _TENSOR_MEMORY_COLUMNS = 128, 512


class Operand(NamedTuple):
    """One step's tile of the left or the right matrix."""

    values: Value
    value_bytes: Value
    alignment: Value  # in bytes, of the pieces of rows that it is made of

    @property
    def bytes(self) -> Value:
        return self.values * self.value_bytes


class Block(NamedTuple):
    operands: tuple[Operand, Operand]
    tensor_cores: Value  # whether it multiplies on them
    warpgroups: Value  # whether they read shared memory themselves, as from Hopper on
    lookahead: Value  # the steps whose loads are in flight while one is multiplied
    padded_area: Value  # of the output that its warps compute; spare warps repeat the others' work
    shared_read_bytes: Value  # in each step
    shared_bytes: Value
    registers: Value  # of each thread
    spilled_registers: Value
    per_sm: Value  # how many run at once; 1 for one that cannot launch
    # Each is true where the block is within that limit.
    shared_fits: Value
    accumulators_fit: Value
    threads_fit: Value


def most_shared_bytes(hw: Hardware) -> Value:
    """What one block may have."""
    return hw.shared_bytes - _DRIVER_SHARED_BYTES * hw.async_copy


def _operands(xp: Any, s: Shape, p: Product, hw: Hardware) -> tuple[Operand, Operand]:
    def operand(side: Value, row: Value, along_k: Value, value_bytes: Value) -> Operand:
        row_bytes, piece_bytes = (
            length * xp.maximum(value_bytes, 1.0)
            for length in (row, xp.where(along_k, s.BLOCK_K, side))
        )
        # A tile that is narrower than a cache line wastes part of each, as a straddling row does.
        alignment = xp.minimum(tiling.row_alignment(xp, row_bytes), piece_bytes)
        return Operand(side * s.BLOCK_K, value_bytes, alignment)

    layout = getattr(s, "layout", LAYOUTS.index("nt"))
    left_bytes = xp.where(hw.quantises_input > 0, hw.element_bytes, hw.activation_bytes)
    return (
        operand(s.BLOCK_M, p.left_row, layout != LAYOUTS.index("tn"), left_bytes),
        operand(s.BLOCK_N, p.right_row, layout == LAYOUTS.index("nt"), hw.element_bytes),
    )


def _warp_sides(xp: Any, s: Shape) -> tuple[Value, Value]:
    """Each warp's part of the tile, which is as near to a square as the tile allows."""
    area = s.BLOCK_M * s.BLOCK_N / s.num_warps
    rows = xp.maximum(xp.minimum(xp.maximum(xp.sqrt(area), area / s.BLOCK_N), s.BLOCK_M), _MMA_ROWS)
    return rows, xp.maximum(area / rows, _MMA_COLUMNS)


def block(xp: Any, s: Shape, p: Product, hw: Hardware) -> Block:
    left, right = operands = _operands(xp, s, p, hw)
    threads, area = s.num_warps * hw.warp_threads, s.BLOCK_M * s.BLOCK_N
    is_amd = hw.warp_threads > 32
    # Triton no longer uses the tensor cores of cards before Ampere.
    tensor_cores = (hw.tensor_cores > 0) & ((hw.async_copy > 0) | is_amd)
    warpgroups = tensor_cores & (hw.async_mma * hw.async_copy > 0)
    warpgroups = warpgroups & (s.BLOCK_M >= WARPGROUP_ROWS) & (s.num_warps >= WARPGROUP_WARPS)
    in_tensor_memory = warpgroups & (hw.tensor_memory > 0) & (s.num_warps <= 2 * WARPGROUP_WARPS)

    # Each thread needs a whole copy's worth of an operand, or its loads are not pipelined.
    piped = [
        xp.where(
            (xp.minimum(each.alignment, each.bytes / threads) >= _LEAST_ASYNC_COPY_BYTES)
            & (s.num_stages > 1)
            & ((hw.async_copy > 0) | is_amd),
            1.0,
            0.0,
        )
        for each in operands
    ]
    # Other tensor cores multiply from registers, which frees the oldest buffer a step sooner.
    extra_buffers = xp.maximum(s.num_stages - xp.where(warpgroups, 1.0, 2.0), 0.0)
    shared_bytes = left.bytes * (1 + piped[0] * extra_buffers)
    shared_bytes = shared_bytes + right.bytes * (1 + piped[1] * extra_buffers)
    # On AMD's cards, operands that are not pipelined take turns in one buffer.
    take_turns = is_amd & (piped[0] + piped[1] == 0)
    shared_bytes = xp.where(take_turns, xp.maximum(left.bytes, right.bytes), shared_bytes)

    warp_rows, warp_columns = _warp_sides(xp, s)
    warp_bytes = warp_rows * left.value_bytes + warp_columns * right.value_bytes  # for each of K
    # Every 64 rows read the whole right tile. Warpgroups with no rows of their own split its width.
    slabs = xp.ceil(s.BLOCK_M / WARPGROUP_ROWS)
    splits = xp.maximum(s.num_warps / WARPGROUP_WARPS / slabs, 1.0)
    by_warpgroups = left.bytes * splits + right.bytes * slabs
    tensor_slabs = xp.ceil(s.BLOCK_M / _TENSOR_MEMORY_LANES)
    by_warpgroups = xp.where(
        in_tensor_memory, left.bytes + right.bytes * tensor_slabs, by_warpgroups
    )
    # Without tensor cores, each thread reads a row and a column, half of which a neighbour shares.
    by_threads = threads * xp.sqrt(area / threads) * right.value_bytes * s.BLOCK_K
    by_warps = xp.where(tensor_cores, s.num_warps * warp_bytes * s.BLOCK_K, by_threads)

    accumulators = xp.where(in_tensor_memory, 0.0, area / threads)
    needed = _BOOKKEEPING_REGISTERS + accumulators
    for each, is_piped in zip(operands, piped, strict=True):
        loads = each.bytes / threads / xp.minimum(each.alignment, tiling.COPY_BYTES)
        staged = each.bytes / threads / _REGISTER_BYTES * (1 - is_piped * hw.async_copy)
        needed = needed + _ADDRESS_REGISTERS * loads + _STAGED_SHARE * staged
    depth = xp.minimum(s.BLOCK_K, _FRAGMENT_DEPTH_BYTES / left.value_bytes)
    fragments = warp_bytes * depth / hw.warp_threads / _REGISTER_BYTES
    needed = needed + xp.where(warpgroups, 0.0, fragments)
    lane_registers = _SM_REGISTERS_PER_LANE / s.num_warps
    most = xp.minimum(_THREAD_REGISTERS_PER_LANE * hw.warp_threads, lane_registers)
    registers = xp.minimum(xp.ceil(needed / _REGISTER_GRANULE) * _REGISTER_GRANULE, most)

    columns = xp.where(in_tensor_memory, s.BLOCK_N * tensor_slabs, 1.0)
    by_shared = hw.shared_bytes / (shared_bytes + _DRIVER_SHARED_BYTES * hw.async_copy)
    per_sm = xp.minimum(by_shared, lane_registers / registers)
    per_sm = xp.minimum(per_sm, hw.most_warps / s.num_warps)
    per_sm = xp.minimum(per_sm, _TENSOR_MEMORY_COLUMNS / columns)
    return Block(
        operands=operands,
        tensor_cores=tensor_cores,
        warpgroups=warpgroups,
        lookahead=(s.num_stages - 1) * piped[0] * piped[1],
        padded_area=xp.maximum(area, s.num_warps * warp_rows * warp_columns),
        shared_read_bytes=xp.where(warpgroups, by_warpgroups, by_warps),
        shared_bytes=shared_bytes,
        registers=registers,
        # The compiler can do without the fragments that it reads ahead.
        spilled_registers=xp.maximum(needed - xp.where(warpgroups, 0.0, fragments) - most, 0.0),
        per_sm=xp.maximum(xp.floor(per_sm), 1.0),
        shared_fits=shared_bytes <= most_shared_bytes(hw),
        accumulators_fit=(accumulators + _BOOKKEEPING_REGISTERS <= most)
        & (columns <= _TENSOR_MEMORY_COLUMNS),
        threads_fit=threads <= _MOST_BLOCK_THREADS,
    )
