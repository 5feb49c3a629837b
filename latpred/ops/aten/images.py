"""Norms, resizing and padding of images."""

from __future__ import annotations

import math

from latpred.ops.aten.copies import result
from latpred.ops.aten.general import moving, one_integer
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, rule
from latpred.ops.base import MAX_NUMEL

_GROUP_NORM_LAUNCHES, _GROUP_NORM_BACKWARD_LAUNCHES = 3, 5
# In NCHW, a bilinear resize gives each output pixel one thread, which walks through every image and
# channel. Each step waits for DRAM, about as long as a full GPU takes over this many values.
_BILINEAR_STEP_NUMEL = 100_000
_RESIZES = """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa"""
_PADS = " ".join(
    f"{kind}_pad{dims}d{form}"
    for kind in ("reflection", "replication")
    for dims in "123"
    for form in ("", "_backward")
)
_REARRANGEMENTS = f"""{_PADS} im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    max_unpool2d max_unpool3d unfold_backward grid_sampler_2d grid_sampler_2d_backward
    grid_sampler_3d grid_sampler_3d_backward fractional_max_pool2d fractional_max_pool2d_backward
    fractional_max_pool3d fractional_max_pool3d_backward glu glu_backward"""


def _image_shape(x: Tensor) -> dict[str, int]:
    if len(x.sizes) < 2:
        raise Unusable("inputs of an unexpected rank")
    bs, channels, *space = x.sizes
    sides = {"height": math.prod(space[:-1]), "width": math.prod(space[-1:])}
    return {"bs": bs, "channels": channels, **sides}


def _batch_norm(call: AtenCall, *, training: object, backward: bool) -> Match:
    x = call.tensor("x")
    image = _image_shape(x)
    if not isinstance(training, bool):
        raise Unusable("a batch norm whose mode is not recorded (torch 2.1 and later record it)")
    launches = 3 if training and not backward else 2
    # Only a live call shows that it keeps no statistics.
    if call.outputs and not call.has("running_mean") and image["bs"] == 1 < len(x.sizes) - 1:
        return Match("instance_norm", x.dtype, {**image, "backward": backward}, launches=launches)
    shape = {
        **image,
        # Without pixels the channels are innermost, and torch takes the same kernels.
        "channels_last": x.is_channels_last or image["height"] * image["width"] == 1,
        "training": training or backward,
        "backward": backward,
    }
    frozen = "the backward pass of a frozen batch norm" if backward and not training else ""
    return Match("batch_norm", x.dtype, {**shape}, frozen, launches=launches)


@rule(
    "aten::native_batch_norm(x, _, _, running_mean, _, training)",
    "aten::cudnn_batch_norm(x, _, _, running_mean, _, training)",
    "aten::miopen_batch_norm(x, _, _, running_mean, _, training)",
)
def batch_norm(call: AtenCall) -> Match:
    return _batch_norm(call, training=call.args.get("training"), backward=False)


@rule("aten::_native_batch_norm_legit_no_training(x, _, _, running_mean)")
@rule("aten::_batch_norm_with_update(x, _, _, running_mean)")
def batch_norm_in_one_mode(call: AtenCall) -> Match:
    return _batch_norm(call, training="update" in call.name, backward=False)


@rule("aten::native_batch_norm_backward(_, x, _, running_mean, _, _, _, training)")
@rule("aten::batch_norm_backward(_, x, _, running_mean, _, _, _, training)")
@rule("aten::cudnn_batch_norm_backward(x, _, _, running_mean)")
@rule("aten::miopen_batch_norm_backward(x, _, _, running_mean)")
def batch_norm_backward(call: AtenCall) -> Match:
    return _batch_norm(call, training=call.args.get("training") is not False, backward=True)


@rule("aten::native_group_norm(x, _, _, _, _, _, group)")
@rule("aten::native_group_norm_backward(grad, x, _, _, _, _, _, _, group)")
def group_norm(call: AtenCall) -> Match:
    groups, backward = one_integer(call, "group"), call.has("grad")
    shape = _image_shape(call.tensor("x")) | {"groups": groups, "backward": backward}
    launches = _GROUP_NORM_BACKWARD_LAUNCHES if backward else _GROUP_NORM_LAUNCHES
    return Match("group_norm", call.tensor("x").dtype, {**shape}, launches=launches)


@rule(*(f"aten::{name}{form}(x)" for name in _RESIZES.split() for form in ("", "_backward")))
def resize(call: AtenCall) -> Match:
    x, resized = call.tensor("x"), result(call)
    numel = max(x.numel, resized.numel)
    if call.name == "upsample_bilinear2d" and not x.is_channels_last:
        numel = max(numel, min(math.prod(x.sizes[:-2]) * _BILINEAR_STEP_NUMEL, MAX_NUMEL))
    return moving(call, "strided", x, numel=numel, bytes_in=x.bytes, bytes_out=resized.bytes)


@rule(*(f"aten::{name}(x, other)" for name in _REARRANGEMENTS.split()))
def rearrangement(call: AtenCall) -> Match:
    """A thread works out where each value of the result comes from."""
    x, output = call.tensor("x"), result(call)
    read = x.bytes + (call.tensor("other").bytes if call.has("other") else 0)
    numel = max(x.numel, output.numel)
    return moving(call, "strided", x, numel=numel, bytes_in=read, bytes_out=output.bytes)
