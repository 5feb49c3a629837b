"""Norms, pooling and resizing of images."""

from __future__ import annotations

import math

from latpred.ops.aten.copies import result
from latpred.ops.aten.general import INDEX_BYTES, mapping, moving, reducing
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, rule
from latpred.ops.base import MAX_NUMEL

_GROUP_NORM_LAUNCHES, _GROUP_NORM_BACKWARD_LAUNCHES = 3, 5
# In NCHW, a bilinear resize gives each output pixel one thread, which walks through every image and
# channel. Each step waits for DRAM, about as long as a full GPU takes over this many values.
_BILINEAR_STEP_NUMEL = 100_000
_RESIZES = "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d _adaptive_avg_pool2d"


def _batch_norm(call: AtenCall, *, training: object, backward: bool) -> Match:
    x = call.tensor("x")
    if len(x.sizes) < 2:
        raise Unusable("inputs of an unexpected rank")
    if not isinstance(training, bool):
        raise Unusable("a batch norm whose mode is not recorded (torch 2.1 and later record it)")
    bs, channels, *space = x.sizes
    shape = {
        "bs": bs,
        "channels": channels,
        "height": math.prod(space[:-1]),
        "width": math.prod(space[-1:]),
        # Without pixels the channels are innermost, and torch takes the same kernels.
        "channels_last": x.is_channels_last or x.numel == bs * channels,
        "training": training or backward,
        "backward": backward,
    }
    frozen = "the backward pass of a frozen batch norm" if backward and not training else ""
    launches = 3 if training and not backward else 2
    return Match("batch_norm", x.dtype, {**shape}, frozen, launches=launches)


@rule(
    "aten::native_batch_norm(x, _, _, _, _, training)",
    "aten::cudnn_batch_norm(x, _, _, _, _, training)",
    "aten::miopen_batch_norm(x, _, _, _, _, training)",
)
def batch_norm(call: AtenCall) -> Match:
    return _batch_norm(call, training=call.args.get("training"), backward=False)


@rule("aten::_native_batch_norm_legit_no_training(x)", "aten::_batch_norm_with_update(x)")
def batch_norm_in_one_mode(call: AtenCall) -> Match:
    return _batch_norm(call, training="update" in call.name, backward=False)


@rule("aten::native_batch_norm_backward(_, x, _, _, _, _, _, training)")
@rule("aten::batch_norm_backward(_, x, _, _, _, _, _, training)")
@rule("aten::cudnn_batch_norm_backward(x)", "aten::miopen_batch_norm_backward(x)")
def batch_norm_backward(call: AtenCall) -> Match:
    return _batch_norm(call, training=call.args.get("training") is not False, backward=True)


@rule("aten::native_group_norm(x)")
def group_norm(call: AtenCall) -> Match:
    x = call.tensor("x")
    return mapping(call, [x], x, "group_norm")._replace(launches=_GROUP_NORM_LAUNCHES)


@rule("aten::native_group_norm_backward(grad, x)")
def group_norm_backward(call: AtenCall) -> Match:
    x = call.tensor("x")
    found = mapping(call, [call.tensor("grad"), x], x, "group_norm_backward")
    return found._replace(launches=_GROUP_NORM_BACKWARD_LAUNCHES)


def _pooled_numel(call: AtenCall, x: Tensor) -> int:
    if call.outputs:
        return call.outputs[0].numel
    stride = call.integers("stride") or call.integers("window")
    if not stride or min(stride) < 1:
        raise Unusable("inputs of an unexpected rank")
    return max(1, x.numel // (stride[0] * stride[-1]))


@rule("aten::max_pool2d_with_indices(x, window, stride)", "aten::avg_pool2d(x, window, stride)")
def pool(call: AtenCall) -> Match:
    x = call.tensor("x")
    each = x.element_bytes + (INDEX_BYTES if "indices" in call.name else 0)
    written = _pooled_numel(call, x) * each
    return moving(call, "pool", x, numel=x.numel, bytes_in=x.bytes, bytes_out=written)


@rule("aten::max_pool2d_with_indices_backward(grad, x)", "aten::avg_pool2d_backward(grad, x)")
@rule("aten::_adaptive_avg_pool2d_backward(grad, x)")
def pool_backward(call: AtenCall) -> Match:
    grad, x = call.tensor("grad"), call.tensor("x")
    read = grad.bytes + (grad.numel * INDEX_BYTES if "indices" in call.name else 0)
    found = moving(call, "pool_backward", x, numel=x.numel, bytes_in=read, bytes_out=x.bytes)
    return found._replace(launches=2)


@rule(*(f"aten::{name}(x)" for name in _RESIZES.split()))
@rule(*(f"aten::{name}_backward(x)" for name in _RESIZES.split() if "upsample" in name))
def resize(call: AtenCall) -> Match:
    x, resized = call.tensor("x"), result(call)
    if resized.numel == math.prod(x.sizes[:-2]):
        return reducing(call, x, [-2, -1])
    numel = max(x.numel, resized.numel)
    if call.name == "upsample_bilinear2d" and not x.is_channels_last:
        numel = max(numel, min(math.prod(x.sizes[:-2]) * _BILINEAR_STEP_NUMEL, MAX_NUMEL))
    return moving(call, "strided", x, numel=numel, bytes_in=x.bytes, bytes_out=resized.bytes)
