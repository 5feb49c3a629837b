"""`gemm`, `bmm` and `grouped_gemm`."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, NamedTuple

from latpred.core.backends import AITER
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, tiling
from latpred.ops.base import Constant, Constants, Cost, Field, FitHints, Op, Shape, Work
from latpred.ops.tiling import Product, Tiling

# Whether the left and the right operand are stored transposed: "nt" is x @ W.T.
LAYOUTS = ("nt", "nn", "tn")
_NT, _NN, _TN = range(len(LAYOUTS))
_MAX_SPLIT_K, _MAX_UNALIGNED_SPLIT_K = 16, 64
_FLOOR_CLOCK_EXPONENT = 0.6  # the rest of the floor waits on memory

_CONSTANTS = {
    "floor_us": Constant(2.0, 1.0, 30.0, "Time of the smallest kernel"),
    "generation_floor": Constant(1.05, 0.8, 1.6, "Floor of each older generation", sd=0.2),
    "overlap": Constant(3.0, 1.0, 12.0, "Sharpness of max(compute, memory)"),
    "ramp_us": Constant(1.0, 0.02, 20.0, "Time that a stream takes to reach its rate"),
    "quantise_cost": Constant(1.0, 0.05, 10.0, "Quantising, in passes over the input"),
    "reread_share": Constant(0.1, 0.002, 1.0, "Share of repeated reads that reach DRAM"),
    "output_copies": Constant(2.0, 0.3, 12.0, "Outputs that compete for L2"),
    "last_cache_rate": Constant(1.2, 0.3, 4.0, "A cache behind L2, over DRAM's peak", sd=0.3),
    "bias_splits": Constant(5.0, 1.0, 16.0, "Most splits of K with a 32-bit bias"),
    "nn_gain": Constant(1.0, 0.5, 3.0, "Factor on the time in the layout nn", sd=0.5),
    "tn_gain": Constant(1.0, 0.5, 4.0, "Factor on the time in the layout tn", sd=0.5),
    **tiling.CONSTANTS,
    **formula_parts.MEMORY_CONSTANTS,
    "l2_usable": Constant(1.0, 0.2, 2.0, "Share of L2 at which half of reads hit", sd=0.2),
    **formula_parts.POWER_CONSTANTS,
}


def activation_bytes(xp: Any, element_bytes: Value) -> Value:
    """Quantised GEMMs take and return 16-bit activations."""
    return xp.maximum(element_bytes, 2.0)


def _laid_out(xp: Any, batch: Value, s: Shape) -> Product:
    """The product, with the length of each operand's rows in the shape's layout."""
    left_row, right_row = xp.where(s.layout == _TN, s.M, s.K), xp.where(s.layout == _NT, s.K, s.N)
    return Product(batch, s.M, s.N, s.K, left_row, right_row, output_row=s.N)


class _Traffic(NamedTuple):
    time_us: Value
    dram_us: Value  # of the bytes that miss L2, at the peak rate
    l2_saving_us: Value


def _traffic(
    xp: Any, p: Product, moved: Value, reread: Value, hw: Hardware, k: Constants
) -> _Traffic:
    """The right operand counts as the weights, which are the only ones that can be cold."""
    weights = p.batch * p.N * p.K * hw.element_bytes
    outputs = p.batch * p.M * p.N * hw.activation_bytes
    copies = formula_parts.weight_copies(xp, hw, k)
    # Layers that take turns write outputs of their own, which compete for L2 too.
    working_set = moved + outputs * (xp.minimum(copies, k.output_copies) - 1)

    def cached_bytes(hw: Hardware) -> Value:
        all_copies = working_set + weights * (copies - 1)
        of_weights = weights * formula_parts.l2_share(xp, all_copies, hw, k)
        return of_weights + (moved - weights) * formula_parts.l2_share(xp, working_set, hw, k)

    cached = cached_bytes(hw)
    # A cache behind L2 serves what L2 misses, by the same rule.
    behind = hw._replace(l2_bytes=hw.l2_bytes + hw.last_cache_bytes)
    near = xp.where(hw.last_cache_bytes > 0, cached_bytes(behind) - cached, 0.0)
    traffic = moved + reread
    time_us = formula_parts.memory_us(xp, traffic - near, cached, hw, k)
    time_us = time_us + near / (k.last_cache_rate * hw.dram_bytes_per_us)
    saving_us = formula_parts.memory_us(xp, traffic, 0.0, hw, k) - time_us
    # DRAM takes a while to reach its rate, which only a short read notices in full.
    dram_us = xp.maximum(moved - cached - near, 0.0) / hw.dram_bytes_per_us
    return _Traffic(time_us + k.ramp_us * dram_us / (dram_us + 1), dram_us, saving_us)


class TiledMatmul(Op):
    """A library's product. `triton_matmul` keeps its `cost`, and replaces the choice of a tile."""

    kind = "matmul"
    family_fields = ("N", "K")
    aligned_fields = ("M", "N", "K")
    constants = _CONSTANTS

    @abstractmethod
    def product(self, xp: Any, s: Shape) -> Product: ...

    def most_splits(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Value:
        usual = xp.where(self.unaligned(xp, s, hw.alignment), _MAX_UNALIGNED_SPLIT_K, _MAX_SPLIT_K)
        wide_bias = getattr(s, "bias", 0.0) * hw.element_bytes > 2  # a bias of 32 bits
        return xp.where(wide_bias, k.bias_splits, usual)

    def input_bytes(self, xp: Any, s: Shape, element_bytes: Value) -> Value:
        """The bytes of each value of the left operand, as the op receives it."""
        return activation_bytes(xp, element_bytes)

    def unaligned(self, xp: Any, s: Shape, multiple: Value) -> Value:
        p = self.product(xp, s)
        return ((p.left_row % multiple != 0) | (p.N % multiple != 0)) & (p.M > 1)

    def fields_to_align(self, s: Shape) -> tuple[str, ...]:
        return ("M", "N") if getattr(s, "layout", _NT) == _TN else ("N", "K")

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        p = self.product(xp, s)
        inputs = p.M * p.K * self.input_bytes(xp, s, element_bytes)
        outputs = (p.M + getattr(s, "bias", 0.0)) * p.N * activation_bytes(xp, element_bytes)
        moved = inputs + p.N * p.K * element_bytes + outputs
        return Work(p.batch * 2 * p.M * p.N * p.K, p.batch * moved)

    def kept_bytes(self, xp: Any, s: Shape, element_bytes: Value) -> Value:
        p = self.product(xp, s)
        return p.batch * p.N * p.K * element_bytes

    def tiled(
        self, xp: Any, s: Shape, p: Product, hw: Hardware, k: Constants
    ) -> tuple[Tiling, Value]:
        """The tile that runs and its time on the SMs; and the bytes that it rereads from DRAM."""
        tiled = tiling.best_tiling(xp, p, self.most_splits(xp, s, hw, k), hw, k)
        # Each further row or column of tiles reads an operand again, from DRAM if it has left L2.
        weights = p.batch * p.N * p.K * hw.element_bytes
        outputs = p.batch * p.M * p.N * hw.activation_bytes
        smaller = xp.minimum(weights, self.work(xp, s, hw.element_bytes).bytes - weights - outputs)
        passes = xp.maximum(xp.maximum(p.M, p.N) / tiling.LARGEST_SIDE - 1, 0.0)
        evicted = 1 - formula_parts.l2_share(xp, smaller / p.batch, hw, k)
        return tiled, k.reread_share * smaller * passes * evicted

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        """An empty kernel's time, plus quantising, plus a soft maximum of compute and memory."""
        p = self.product(xp, s)
        flops, moved = self.work(xp, s, hw.element_bytes)
        tiled, reread = self.tiled(xp, s, p, hw, k)
        ideal_us = flops / hw.flops_per_us
        busy_us = tiled.time_us * formula_parts.pick(
            xp, getattr(s, "layout", _NT), [1.0, k.nn_gain, k.tn_gain]
        )
        compute_us = busy_us * formula_parts.throttle(xp, busy_us, ideal_us, hw, k)
        memory = _traffic(xp, p, moved, reread, hw, k)

        converted = p.batch * p.M * p.K * hw.quantises_input * getattr(s, "quantize_input", 1.0)
        quantise_us = k.quantise_cost * converted * (2 + hw.element_bytes) / hw.dram_bytes_per_us
        floor_us = k.floor_us * xp.power(k.generation_floor, hw.generations_old)
        floor_us = floor_us * xp.power(formula_parts.slowness(hw), _FLOOR_CLOCK_EXPONENT)
        time_us = (
            floor_us + quantise_us + formula_parts.blend(xp, compute_us, memory.time_us, k.overlap)
        )
        features = {
            "floor_share": floor_us / time_us,
            "compute_over_memory": compute_us / memory.time_us,
            "ideal_share": ideal_us / time_us,
            "dram_share": memory.dram_us / time_us,
            "weight_share": p.batch * p.N * p.K * hw.element_bytes / moved,
            "input_over_output": p.K / p.N,
            "l2_saving": memory.l2_saving_us / time_us,
            "outputs_over_l2": p.batch * p.M * p.N * hw.activation_bytes / hw.l2_bytes,
            "bytes_over_l2": moved / hw.l2_bytes,
            "async_mma": hw.async_mma,
            **tiling.features(xp, p, tiled, hw),
        }
        return Cost(time_us, tiled.tile_m, tiled.tile_n, tiled.waves, features)


class Gemm(TiledMatmul):
    """An [M, N] output with K as the inner side. Like torch, FLOPs leave out the bias."""

    name = "gemm"
    fields = (
        Field("M"),
        Field("N"),
        Field("K"),
        Field("bias", "flag", False),
        Field("layout", "choice", "nt", choices=LAYOUTS),
        Field("quantize_input", "flag", True),
    )
    variants = ("the op", "the layout nn", "the layout tn")
    neighbours = ("bmm",)
    fit_hints = FitHints(
        differs_by_gpu_class=True, groups_with_one_library=("16bit", "tf32", "fp32")
    )

    def dispatch(self, backend: str | None, variant: int, dtype: str, spec: GpuSpec) -> str | None:
        """On AMD cards, serving engines take their block-scaled kernels from aiter."""
        served = backend in (None, "vllm", "sglang")
        return AITER if served and spec.vendor == "amd" and dtype == "fp8_block" else backend

    def variant(self, s: Shape) -> Value:
        return 1 * (s.layout > _NT) + 1 * (s.layout > _NN)  # the layout's place, as an int

    def product(self, xp: Any, s: Shape) -> Product:
        return _laid_out(xp, 1.0, s)

    def input_bytes(self, xp: Any, s: Shape, element_bytes: Value) -> Value:
        return xp.where(s.quantize_input > 0, activation_bytes(xp, element_bytes), element_bytes)


class Bmm(TiledMatmul):
    """`bs` products of [M, K] and [K, N]."""

    name = "bmm"
    fields = (
        Field("bs"),
        Field("M"),
        Field("N"),
        Field("K"),
        Field("layout", "choice", "nn", choices=LAYOUTS),
    )
    neighbours = ("gemm",)

    def product(self, xp: Any, s: Shape) -> Product:
        return _laid_out(xp, s.bs, s)

    def most_splits(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Value:
        return xp.where(s.bs > 1, 1.0, super().most_splits(xp, s, hw, k))


class GroupedGemm(TiledMatmul):
    """M rows in all, shared evenly among `groups` weights of [N, K]."""

    name = "grouped_gemm"
    fields = (Field("groups"), Field("M"), Field("N"), Field("K"))
    # Another kernel lays out the groups' problems first.
    constants = _CONSTANTS | {
        "floor_us": Constant(6.0, 1.0, 30.0, "Time of the smallest call"),
    }

    def product(self, xp: Any, s: Shape) -> Product:
        used = xp.minimum(s.groups, s.M)
        return Product(used, s.M / used, s.N, s.K, left_row=s.K, right_row=s.K, output_row=s.N)

    def most_splits(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Value:
        return 1.0
