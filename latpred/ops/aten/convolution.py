"""Convolutions, with the copies and the bias that torch runs around cuDNN's kernels."""

from __future__ import annotations

from typing import NamedTuple

from latpred.ops import windows
from latpred.ops.aten.general import copying, mapping, reducing
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, is_list, rule
from latpred.ops.conv_kernels import CHANNEL_STEP
from latpred.ops.query import ShapeValue
from latpred.ops.windows import Axis

# A transposed convolution is the input's gradient of a plain one, and the other way round.
_TRANSPOSED_GRAD = {"none": "input", "input": "none", "weight": "weight"}
_LAYOUT_CONVERSIONS = 2  # launches with which cuDNN turns channels-first tensors for tensor cores


class _Geometry(NamedTuple):
    """A plain convolution. Each tuple has an entry for each spatial dimension."""

    bs: int
    c_in: int
    c_out: int
    groups: int
    space: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def output_space(self) -> tuple[int, ...]:
        return tuple((axis.size - axis.shrinkage) // axis.stride + 1 for axis in self.sides)

    def transposed(self) -> _Geometry:
        """The largest plain convolution whose output has this one's input size."""
        space = tuple(axis.transposed().size + axis.stride - 1 for axis in self.sides)
        return self._replace(c_in=self.c_out, c_out=self.c_in, space=space)

    @property
    def is_square(self) -> bool:
        alike = all(len(set(x)) == 1 for x in (self.kernel, self.stride, self.padding))
        return len(self.space) == 2 and alike and set(self.dilation) == {1}

    @property
    def sides(self) -> list[Axis]:
        settings = self.space, self.kernel, self.stride, self.padding, self.dilation
        return [Axis(*each) for each in zip(*settings, strict=True)]


def _is_transposed(call: AtenCall) -> bool:
    return bool(call.args.get("transposed")) or "transpose" in call.name


def _geometry(call: AtenCall) -> _Geometry:
    x, weight = call.tensor("x"), call.tensor("weight")
    dims = len(x.sizes) - 2
    if not 1 <= dims <= 3 or len(weight.sizes) != len(x.sizes):
        raise Unusable("inputs of an unexpected rank")
    stride, padding, dilation = (
        (call.integers(name) * dims)[:dims] for name in ("stride", "padding", "dilation")
    )
    (bs, c_in, *space), (first, second, *kernel) = x.sizes, weight.sizes
    transposed = _is_transposed(call)
    groups = call.integers("groups")[0] if transposed else c_in // second
    if {len(stride), len(padding), len(dilation)} != {dims} or min(groups, *stride) < 1:
        raise Unusable("inputs of an unexpected rank")
    c_out = second * groups if transposed else first
    found = _Geometry(
        bs, c_in, c_out, groups, tuple(space), tuple(kernel), stride, padding, dilation
    )
    found = found.transposed() if transposed else found
    if min(*found.space, *found.output_space) < 1:
        raise Unusable("an empty or nested tensor")
    return found


def _is_channels_last(call: AtenCall) -> bool:
    return call.tensor("x").is_channels_last or call.tensor("weight").is_channels_last


def _convolution(call: AtenCall, grad: str) -> Match:
    plain, transposed, channels_last = (
        _geometry(call),
        _is_transposed(call),
        _is_channels_last(call),
    )
    shape: dict[str, ShapeValue] = {"bs": plain.bs, "c_in": plain.c_in, "c_out": plain.c_out}
    # A depthwise layer's kernels are torch's own, but cuDNN's if it is transposed.
    if plain.is_square and not (transposed and 1 < plain.groups == plain.c_in):
        op, grad = "conv2d", _TRANSPOSED_GRAD[grad] if transposed else grad
        shape |= {"height": plain.space[0], "width": plain.space[1]}
        shape |= {"kernel_size": plain.kernel[0], "stride": plain.stride[0]}
        shape |= {"padding": plain.padding[0]}
    else:
        op, (_, c_in, *space) = "conv", call.tensor("x").sizes
        shape |= {"c_in": c_in, "c_out": plain.c_in if transposed else plain.c_out}
        shape |= windows.shape_of(plain._replace(space=tuple(space)).sides)
        shape |= {"transposed": transposed}
    shape |= {"groups": plain.groups, "channels_last": channels_last, "grad": grad}
    dtype = call.dtype("x", "weight")
    if dtype == "fp32" and call.tf32 is not False:
        dtype = "tf32"
    is_fp32_stem = (
        dtype == "tf32" and plain.c_in < CHANNEL_STEP and grad == "none" and not transposed
    )
    converts = not (channels_last or is_fp32_stem or dtype == "fp32") and plain.groups < plain.c_in
    return Match(op, dtype, shape, launches=1 + (grad == "weight") + _LAYOUT_CONVERSIONS * converts)


def _laid_out(like: Tensor, channels_last: bool) -> Tensor:
    contiguous = Tensor(like.sizes, like.dtype)
    if not channels_last:
        return contiguous
    bs, channels, *space = like.sizes
    batch_step, *steps, _ = Tensor((bs, *space, channels), like.dtype).steps
    return contiguous._replace(strides=(batch_step, 1, *steps))


def _relayouts(call: AtenCall, *names: str) -> list[Match]:
    """The copies of the operands that are not in the layout that the convolution runs in."""
    pairs = ((x, _laid_out(x, _is_channels_last(call))) for x in map(call.tensor, names))
    return [copying(call, x, wanted) for x, wanted in pairs if x.axes != wanted.axes]


@rule(
    "aten::convolution(x, weight, bias, stride, padding, dilation, transposed, _, groups)",
    wrapper=True,
)
@rule(
    "aten::cudnn_convolution(x, weight, padding, stride, dilation)",
    "aten::cudnn_convolution_transpose(x, weight, padding, _, stride, dilation, groups)",
    "aten::miopen_convolution(x, weight, bias, padding, stride, dilation)",
    "aten::miopen_depthwise_convolution(x, weight, bias, padding, stride, dilation)",
    "aten::_conv_depthwise2d(x, weight, _, _, stride, padding, dilation)",
    "aten::conv_depthwise3d(x, weight, _, _, stride, padding, dilation)",
)
def convolution(call: AtenCall) -> list[Match]:
    ops = [_convolution(call, "none"), *_relayouts(call, "x", "weight")]
    if not call.has("bias"):
        return ops
    # cuDNN leaves the bias to a second kernel.
    geometry, bias = _geometry(call), call.tensor("bias")
    space = geometry.space if _is_transposed(call) else geometry.output_space
    output = Tensor((geometry.bs, bias.numel, *space), bias.dtype)
    return [*ops, mapping(call, [output, bias], output, "strided")]


@rule(
    "aten::convolution_backward(grad, x, weight, _, stride, padding, dilation, transposed, _, "
    "groups, wanted)"
)
def convolution_backward(call: AtenCall) -> list[Match]:
    wanted = call.args.get("wanted")
    if not is_list(wanted) or len(wanted) != 3 or not any(wanted):
        raise Unusable("a convolution whose gradients are not recorded")
    ops = [
        _convolution(call, name)
        for name, on in zip(("input", "weight"), wanted, strict=False)
        if on
    ]
    ops += _relayouts(call, "grad", "x", "weight")
    if wanted[2]:
        grad = call.tensor("grad")
        rank = len(grad.sizes)
        ops.append(reducing(call, grad, [-rank, *range(2 - rank, 0)]))
    return ops
