"""`conv2d`, forward and for either gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from latpred.core.backends import ANY_TORCH
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, streaming, tiling
from latpred.ops.base import Constant, Constants, Cost, CostModel, Field, Op, Shape, Work
from latpred.ops.streaming import StreamingKernel
from latpred.ops.tiling import Product

GRADS = ("none", "input", "weight")
_FORWARD, _INPUT, _WEIGHT = range(len(GRADS))
_WINOGRAD_SAVING = 4.0  # F(4x4, 3x3) needs this many times fewer multiplications
_CHANNEL_STEP = 8  # tensor cores take channels in multiples of this
_TAP_DEPTH = 32  # of the channels that an implicit GEMM takes from one filter position at a time
_LARGEST_DIRECT_FILTER = 4  # up to this side, an image's few channels do without tensor cores
_DIRECT_TILE = 32  # output channels that such a kernel takes at a time
_WORTH_CONVERTING_FLOPS = 1e9  # from here on, cuDNN leaves NCHW if its planes are unaligned
_MAX_SPLIT_K = 256  # a weight's gradient is few tiles, and very deep


class _Sizes(NamedTuple):
    """In values."""

    positions: Value  # of the output, over the whole batch
    inputs: Value
    outputs: Value
    weights: Value


def _sizes(xp: Any, s: Shape) -> _Sizes:
    def side(size: Value) -> Value:
        return xp.floor((size + 2 * s.padding - s.kernel_size) / s.stride) + 1

    positions = s.bs * side(s.height) * side(s.width)
    weights = s.c_out * s.c_in / s.groups * s.kernel_size * s.kernel_size
    return _Sizes(positions, s.bs * s.c_in * s.height * s.width, positions * s.c_out, weights)


def _is_pointwise(s: Shape) -> Value:
    """Such a convolution is a plain GEMM in either layout."""
    return s.kernel_size * s.stride * s.groups < 2


def _keeps_layout(xp: Any, s: Shape, hw: Hardware) -> Value:
    """Whether a GEMM takes the tensors as they are. In NCHW its rows are then an image's planes."""
    sizes = _sizes(xp, s)
    is_small = (2 * sizes.positions * sizes.weights < _WORTH_CONVERTING_FLOPS) & (s.grad < _WEIGHT)
    aligned = (s.height * s.width % 2 == 0) | (s.channels_last > 0) | (hw.tensor_cores < 1)
    return _is_pointwise(s) & (aligned | is_small)


def _implicit_gemm(xp: Any, s: Shape, hw: Hardware) -> Product:
    """The product that the convolution amounts to, with the padding that its kernels add."""
    sizes, taps = _sizes(xp, s), s.kernel_size * s.kernel_size
    # On tensor cores, narrow groups share a tile.
    fitting = xp.maximum(xp.floor(_TAP_DEPTH * s.groups / xp.maximum(s.c_in, s.c_out)), 1.0)
    sharing = xp.where(hw.tensor_cores > 0, xp.minimum(fitting, s.groups), 1.0)
    # In bf16, no forward kernel packs the few channels of several filter positions together.
    packs = (hw.is_bf16 < 1) | (s.grad > _FORWARD)

    def padded(channels: Value) -> Value:
        own = channels / s.groups * sharing
        step = xp.where(_is_pointwise(s), _CHANNEL_STEP, _TAP_DEPTH)
        step = xp.where(packs & (own < _CHANNEL_STEP), _CHANNEL_STEP / 2, step)
        return xp.ceil(own / step) * step

    c_in, c_out = padded(s.c_in), padded(s.c_out)
    M = formula_parts.pick(xp, s.grad, [sizes.positions, sizes.inputs / s.c_in, c_out])
    N = formula_parts.pick(xp, s.grad, [c_out, c_in, c_in * taps])
    reached = xp.maximum(taps / (s.stride * s.stride), 1.0)
    K = formula_parts.pick(xp, s.grad, [c_in * taps, c_out * reached, sizes.positions])
    planar = _keeps_layout(xp, s, hw) & (s.channels_last < 1)
    rows = [xp.where(planar, s.height * s.width, xp.ceil(c / 8) * 8) for c in (s.c_in, s.c_out)]
    batch = xp.ceil(s.groups / sharing)
    return Product(batch, M, N, K, left_row=rows[0], right_row=rows[0], output_row=rows[1])


def _filter_gain(xp: Any, s: Shape, hw: Hardware, k: Constants) -> Value:
    """An implicit GEMM's time over that of a plain one."""
    gain = formula_parts.pick(xp, s.grad, [1.0, k.input_grad_gain, k.weight_grad_gain])
    gain = gain * xp.where(hw.tensor_cores > 0, k.filter_gain, k.planar_gain)
    few_gain = xp.where(hw.is_bf16 > 0, k.few_channels_bf16_gain, k.few_channels_gain)
    few_gain = xp.where(s.grad > _FORWARD, k.few_channels_grad_gain, few_gain)
    gain = gain * xp.where(s.c_in < _CHANNEL_STEP, few_gain, 1.0)
    gain = gain * xp.where(s.groups > 1, k.grouped_gain, 1.0)
    # It lies in feeding the tensor cores, which a card with a capped rate has time to spare for.
    gain = xp.maximum(gain / hw.headroom, xp.minimum(gain, 1.0))
    return xp.where(_is_pointwise(s), 1.0, gain)


class _DepthwisePath(NamedTuple):
    """Where the fitted constants of one kernel start."""

    floors: float
    value_clocks: float  # issue cost of an output
    tap_clocks: float  # and of each filter position for it


# By direction, then: torch's own NCHW kernel, cuDNN's for fp16, and cuDNN's NHWC one.
_DEPTHWISE_PATHS = {
    "forward": _DepthwisePath(floors=1.7, value_clocks=1.2, tap_clocks=0.15),
    "forward_fp16": _DepthwisePath(floors=1.7, value_clocks=0.5, tap_clocks=0.04),
    "forward_nhwc": _DepthwisePath(floors=3.0, value_clocks=0.3, tap_clocks=0.04),
    "input": _DepthwisePath(floors=1.9, value_clocks=2.5, tap_clocks=0.16),
    "input_fp16": _DepthwisePath(floors=1.5, value_clocks=0.6, tap_clocks=0.04),
    "input_nhwc": _DepthwisePath(floors=1.6, value_clocks=0.3, tap_clocks=0.07),
    "weight": _DepthwisePath(floors=2.3, value_clocks=0.2, tap_clocks=0.4),
    "weight_fp16": _DepthwisePath(floors=4.0, value_clocks=1.0, tap_clocks=0.2),
    "weight_nhwc": _DepthwisePath(floors=6.0, value_clocks=0.5, tap_clocks=0.035),
}


class Depthwise(CostModel):
    """One filter for each channel: too little arithmetic for tensor cores."""

    tag = "depthwise"
    constants = {
        **streaming.CONSTANTS,
        **formula_parts.constants_by_case(_DEPTHWISE_PATHS),
        "tap_latency": Constant.near(120.0, "Clocks of a lone thread for each filter position"),
    }

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        sizes, taps = _sizes(xp, s), s.kernel_size * s.kernel_size
        fp16 = (hw.element_bytes < 4) & (hw.is_bf16 < 1) & (s.kernel_size < 6) & (s.stride < 2)
        library = xp.where(s.channels_last > 0, 2.0, xp.where(fp16, 1.0, 0.0))
        path = formula_parts.of_case(xp, _DEPTHWISE_PATHS, 3 * s.grad + library, k)
        kernel = StreamingKernel(
            blocks=s.c_in,
            latency_clocks=taps * k.tap_latency,
            issue_clocks=xp.where(s.grad == _INPUT, sizes.inputs, sizes.outputs)
            / s.c_in
            * (path.value_clocks + taps * path.tap_clocks),
            warm_bytes=(sizes.inputs + sizes.outputs) * hw.element_bytes,
            floors=path.floors,
        )
        return streaming.cost(xp, [kernel], hw, k, s.height * s.width, library=library)


class Conv2d(Op):
    """A square filter without bias. The time includes the library's changes of layout."""

    name = "conv2d"
    kind = "convolution"
    fields = (
        Field("bs"),
        Field("c_in", maximum=2**20),
        Field("c_out", maximum=2**20),
        Field("height"),
        Field("width"),
        Field("kernel_size", maximum=2**12),
        Field("stride", default=1, maximum=2**12),
        Field("padding", "count", 0, maximum=2**12),
        Field("groups", default=1),
        Field("channels_last", "flag", False),
        Field("grad", "choice", "none", choices=GRADS),
    )
    family_fields = ("c_in", "c_out", "kernel_size", "stride", "groups")
    variants = (
        "the op",
        "the input's gradient",
        "the weight's gradient",
        "depthwise convolution",
        "the input's gradient of a depthwise convolution",
        "the weight's gradient of a depthwise convolution",
    )
    constants = {
        "floor_us": Constant(2.3, 1.0, 60.0, "Time of the smallest 1 x 1 convolution"),
        "filter_floor_us": Constant.near(2.0, "Further floor of any other"),
        "overlap": Constant(2.0, 1.0, 12.0, "Sharpness of max(compute, memory)"),
        "filter_gain": Constant(1.1, 0.2, 5.0, "Cost of gathering a filter's positions"),
        "input_grad_gain": Constant(1.0, 0.3, 5.0, "Cost of the input's gradient"),
        "weight_grad_gain": Constant(1.3, 0.3, 5.0, "Cost of the weight's gradient"),
        "few_channels_gain": Constant(4.0, 0.2, 30.0, "Cost with under 8 input channels"),
        "few_channels_bf16_gain": Constant(1.3, 0.2, 10.0, "The same in bf16, once padded"),
        "few_channels_grad_gain": Constant(3.5, 0.2, 30.0, "The same for either gradient"),
        "few_channels_convert": Constant(0.6, 0.02, 5.0, "Their padding, over a change of layout"),
        "direct_efficiency": Constant(0.22, 0.02, 1.0, "Their small filters' share of fp32's peak"),
        "grouped_gain": Constant(0.8, 0.1, 10.0, "Cost of groups"),
        "planar_gain": Constant(0.9, 0.2, 10.0, "Cost of a filter without tensor cores"),
        "convert_us": Constant.near(6.0, "Floor of the changes from NCHW and back"),
        "convert_passes": Constant.near(2.4, "Their traffic, over the tensors' bytes"),
        "convert_clocks": Constant.near(0.3, "Their issue cost for each value"),
        **tiling.CONSTANTS,
        "sm_bytes_per_clock": Constant(50.0, 4.0, 400.0, "Load rate of an A100's SM"),
        "split_k_us": Constant(4.0, 0.3, 20.0, "The reduction after split-K"),
        **formula_parts.MEMORY_CONSTANTS,
        "l2_cliff": streaming.CONSTANTS["l2_cliff"],
        **formula_parts.POWER_CONSTANTS,
    }

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield (
            (s.c_in % s.groups != 0) | (s.c_out % s.groups != 0),
            "groups={groups} must divide c_in={c_in} and c_out={c_out}.",
        )
        yield (
            (s.height + 2 * s.padding < s.kernel_size) | (s.width + 2 * s.padding < s.kernel_size),
            "kernel_size={kernel_size} is larger than the padded {height} x {width} image.",
        )

    def variant(self, s: Shape) -> Value:
        depthwise = (s.groups > 1) & (s.groups == s.c_in)
        return 1 * (s.grad > _FORWARD) + 1 * (s.grad > _INPUT) + len(GRADS) * depthwise

    def dispatch(self, backend: str | None, variant: int, dtype: str, spec: GpuSpec) -> str | None:
        return "miopen" if spec.vendor == "amd" and backend in (None, *ANY_TORCH) else backend

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        return Depthwise() if variant >= len(GRADS) else self

    def dtype_group(self, dtype: str, backend: object) -> str:
        """The kernels on tensor cores are one design, whatever their dtype."""
        return "16bit" if DTYPES[dtype].tensor_cores else DTYPES[dtype].group

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        sizes = _sizes(xp, s)
        moved = (sizes.inputs + sizes.outputs + sizes.weights) * element_bytes
        return Work(2 * sizes.positions * sizes.weights, moved)

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        flops, _ = self.work(xp, s, element_bytes)
        sizes = _sizes(xp, s)
        # A stride longer than the filter skips some of the input.
        read = xp.minimum(s.kernel_size / s.stride, 1.0)
        moved = (sizes.inputs * read * read + sizes.outputs + sizes.weights) * element_bytes
        # A transform saves more the larger the filter is.
        saving = xp.where(s.kernel_size > 1, _WINOGRAD_SAVING * s.kernel_size / 3, 1.0)
        return Work(flops / saving, moved)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        p, sizes = _implicit_gemm(xp, s, hw), _sizes(xp, s)
        flops, moved = self.work(xp, s, hw.element_bytes)
        tiled = tiling.best_tiling(xp, p, xp.where(s.grad == _WEIGHT, _MAX_SPLIT_K, 1.0), hw, k)
        few_channels = s.c_in < _CHANNEL_STEP
        stem = few_channels & (s.grad == _FORWARD)
        direct = stem & (s.kernel_size <= _LARGEST_DIRECT_FILTER) & (hw.tensor_cores > 0)
        direct_rate = hw.vector_flops_per_us * k.direct_efficiency
        direct_us = flops / formula_parts.fill(xp, s.c_out, _DIRECT_TILE) / direct_rate
        busy_us = xp.where(direct, direct_us, tiled.time_us * _filter_gain(xp, s, hw, k))
        ideal_us = flops / hw.flops_per_us
        compute_us = busy_us * formula_parts.throttle(
            xp, busy_us, xp.minimum(ideal_us, busy_us), hw, k
        )
        hits = formula_parts.l2_share(xp, moved, hw, k) * (
            1 - sizes.weights * hw.element_bytes / moved
        )
        pass_us = formula_parts.memory_us(xp, moved, moved * hits, hw, k)
        touched = self.least_work(xp, s, hw.element_bytes).bytes
        memory_us = pass_us * xp.where(s.grad == _INPUT, 1.0, touched / moved)

        # Tensor cores want NHWC with padded channels, and the other kernels NCHW.
        wants_copy = (s.channels_last != hw.tensor_cores) | few_channels
        issue_us = moved / hw.element_bytes * k.convert_clocks / (hw.sms * hw.clock_ghz * 1e3)
        copy_us = formula_parts.blend(xp, k.convert_passes * pass_us, issue_us, 2.0)
        convert_us = xp.where(wants_copy, k.convert_us * formula_parts.slowness(hw) + copy_us, 0.0)
        convert_us = xp.where(_keeps_layout(xp, s, hw) | direct, 0.0, convert_us)
        convert_us = convert_us * xp.where(stem, k.few_channels_convert, 1.0)
        floor_us = (
            k.floor_us + xp.where(s.kernel_size > 1, k.filter_floor_us, 0.0)
        ) * formula_parts.slowness(hw)
        time_us = floor_us + convert_us + formula_parts.blend(xp, compute_us, memory_us, k.overlap)
        features = {
            "floor_share": floor_us / time_us,
            "convert_share": convert_us / time_us,
            "compute_over_memory": compute_us / memory_us,
            "ideal_share": ideal_us / time_us,
            "bytes_over_l2": moved / hw.l2_bytes,
            "weight_share": sizes.weights * hw.element_bytes / moved,
            "is_bf16": hw.is_bf16,
            "positions": sizes.positions,
            "group_channels": s.c_in / s.groups,
            "product_n": p.N,
            "product_k": p.K,
            **tiling.features(xp, p, tiled, hw),
        }
        return Cost(time_us, tiled.tile_m, tiled.tile_n, tiled.waves, features)
