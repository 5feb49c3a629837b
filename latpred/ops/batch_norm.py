"""`batch_norm` and `instance_norm`, on cuDNN's kernels or, in bf16, on torch's own."""

from __future__ import annotations

from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, streaming
from latpred.ops.base import (
    BACKWARD,
    Constant,
    Constants,
    Cost,
    Field,
    FitHints,
    Op,
    Shape,
    Work,
    changed,
)
from latpred.ops.streaming import StreamingKernel

_SINGLE_READ_BYTES = 200 * 1024  # cuDNN keeps a channel of up to this size in shared memory


class _Path(NamedTuple):
    """Where the fitted constants of one set of kernels start."""

    floors: float
    value_clocks: float  # issue cost
    passes: float  # over the tensor
    # For each value of a channel, where one block walks the whole of it; next to none elsewhere.
    channel_latency: float = 1e-4


# By pass, then layout, then library.
_PATHS = {
    "inference_cudnn": _Path(floors=1.6, value_clocks=0.4, passes=2.0),
    "inference_native": _Path(floors=4.0, value_clocks=0.55, passes=2.0),
    "inference_nhwc_cudnn": _Path(floors=1.8, value_clocks=0.7, passes=2.3),
    "inference_nhwc_native": _Path(floors=4.0, value_clocks=0.45, passes=2.0),
    "training_cudnn": _Path(floors=2.5, value_clocks=0.6, passes=3.0, channel_latency=1.2),
    "training_native": _Path(floors=5.0, value_clocks=1.1, passes=3.0, channel_latency=1.9),
    "training_nhwc_cudnn": _Path(floors=6.0, value_clocks=0.8, passes=3.6),
    "training_nhwc_native": _Path(floors=10.0, value_clocks=1.3, passes=3.0),
    "backward_cudnn": _Path(floors=2.5, value_clocks=0.9, passes=5.5, channel_latency=2.4),
    "backward_native": _Path(floors=2.0, value_clocks=1.4, passes=5.0, channel_latency=3.2),
    "backward_nhwc_cudnn": _Path(floors=5.5, value_clocks=1.0, passes=5.5),
    "backward_nhwc_native": _Path(floors=8.5, value_clocks=0.8, passes=6.0),
}


class BatchNorm(Op):
    """`training` computes the batch's statistics. `backward` is that of a training pass."""

    name = "batch_norm"
    kind = "elementwise"
    fields: tuple[Field, ...] = (
        Field("bs"),
        Field("channels"),
        Field("height"),
        Field("width"),
        Field("channels_last", "flag", False),
        Field("training", "flag", False),
        BACKWARD,
    )
    family_fields = ("channels", "height", "width")
    pools_dtypes = True
    constants = {
        **streaming.CONSTANTS,
        **formula_parts.constants_by_case(_PATHS),
        "plane_clocks": Constant.near(130.0, "Least issue cost of one image's channel, in NCHW"),
        "single_read_gain": Constant(0.3, 0.05, 1.0, "Latency of a channel in shared memory"),
        "single_read_passes": Constant(0.7, 0.3, 1.0, "Its traffic"),
    }

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        numel = s.bs * s.channels * s.height * s.width
        return Work((4 + 4 * s.backward) * numel, (2 + s.backward) * numel * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        stage = xp.where(s.backward > 0, 2.0, s.training)
        path = formula_parts.of_case(xp, _PATHS, 4 * stage + 2 * s.channels_last + hw.is_bf16, k)
        plane = s.height * s.width
        channel = s.bs * plane
        channel_bytes = channel * hw.element_bytes
        by_channel = (s.channels_last < 1) & (stage > 0) & (hw.is_bf16 < 1)
        single_read = by_channel & (channel_bytes * (1 + s.backward) <= _SINGLE_READ_BYTES)
        # In NCHW a block takes one image's channel, or in training the whole of a channel.
        blocks = xp.where(s.channels_last > 0, 0.0, xp.where(stage < 1, s.bs, 1.0))
        least_issue = blocks * k.plane_clocks
        latency = channel * path.channel_latency * xp.where(single_read, k.single_read_gain, 1.0)
        passes = path.passes * xp.where(single_read, k.single_read_passes, 1.0)
        kernel = StreamingKernel(
            blocks=s.channels,
            latency_clocks=latency,
            issue_clocks=xp.maximum(channel * path.value_clocks, least_issue),
            warm_bytes=passes * s.channels * channel_bytes,
            floors=path.floors,
        )
        return streaming.cost(xp, [kernel], hw, k, channel, is_bf16=hw.is_bf16, plane=plane)


class InstanceNorm(BatchNorm):
    """Torch runs it as a training batch norm of one image, with a channel for each plane."""

    name = "instance_norm"
    fields = (*BatchNorm.fields[:4], BACKWARD)
    neighbours = ("batch_norm",)
    fit_hints = FitHints(hidden_from_trees=("bs", "channels"))

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        run = {"bs": 1.0, "channels": s.bs * s.channels, "channels_last": 0.0, "training": 1.0}
        cost = super().cost(xp, changed(s, **run), hw, k)
        return cost._replace(features=cost.features | run)
