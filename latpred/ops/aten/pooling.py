"""Pools, with a given window or an adaptive one."""

from __future__ import annotations

import math

from latpred.ops import windows
from latpred.ops.aten.general import priced_dtype, reducing
from latpred.ops.aten.registry import AtenCall, Match, Unusable, rule
from latpred.ops.windows import Axis

_WINDOW = "kernel, stride, padding"


def _sizes(call: AtenCall) -> tuple[int, tuple[int, ...]]:
    """The number of planes, and the sizes of one."""
    sizes, dims = call.tensor("x").sizes, 3 if "3d" in call.name else 2
    if len(sizes) - dims not in (1, 2):
        raise Unusable("inputs of an unexpected rank")
    return math.prod(sizes[:-dims]), sizes[-dims:]


def _pool(call: AtenCall, sides: list[Axis]) -> Match:
    x, (planes, _) = call.tensor("x"), _sizes(call)
    channels, backward = x.sizes[-len(sides) - 1], call.has("grad")
    shape = {"bs": planes // channels, "channels": channels, **windows.shape_of(sides)}
    shape |= {"pooling": "max" if "max" in call.name else "mean", "backward": backward}
    # The backward pass first clears its result.
    return Match("pool", priced_dtype(x), shape, launches=1 + backward)


@rule(*(f"aten::max_pool{n}d_with_indices(x, {_WINDOW}, dilation)" for n in "23"))
@rule(*(f"aten::max_pool{n}d_with_indices_backward(grad, x, {_WINDOW}, dilation)" for n in "23"))
@rule(*(f"aten::avg_pool{n}d(x, {_WINDOW})" for n in "23"))
@rule(*(f"aten::avg_pool{n}d_backward(grad, x, {_WINDOW})" for n in "23"))
def pool(call: AtenCall) -> Match:
    _, space = _sizes(call)

    def setting(name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        values = () if call.args.get(name) is None else call.integers(name)
        values = values or default
        if len(values) not in (1, len(space)):
            raise Unusable("inputs of an unexpected rank")
        return (values * len(space))[: len(space)]

    kernel = setting("kernel", call.integers("kernel"))
    settings = (
        kernel,
        setting("stride", kernel),
        setting("padding", (0,)),
        setting("dilation", (1,)),
    )
    if min(*kernel, *settings[1], *settings[3]) < 1:
        raise Unusable("inputs of an unexpected rank")
    sides = [Axis(*each) for each in zip(space, *settings, strict=True)]
    # With ceil_mode, a window may hang over the end of a short axis.
    return _pool(call, [axis._replace(size=max(axis.size, axis.shrinkage)) for axis in sides])


@rule(*(f"aten::_adaptive_avg_pool{n}d(x, size)" for n in "23"))
@rule(*(f"aten::_adaptive_avg_pool{n}d_backward(grad, x)" for n in "23"))
@rule(*(f"aten::adaptive_max_pool{n}d(x, size)" for n in "23"))
@rule(*(f"aten::adaptive_max_pool{n}d_backward(grad, x)" for n in "23"))
def adaptive_pool(call: AtenCall) -> Match:
    """As the fixed window that gives as many outputs."""
    _, space = _sizes(call)
    wanted = call.tensor("grad").sizes[-len(space) :] if call.has("grad") else call.integers("size")
    if len(wanted) != len(space) or min(wanted) < 1:
        raise Unusable("inputs of an unexpected rank")
    if max(wanted) == 1 and "avg" in call.name and not call.has("grad"):
        return reducing(call, call.tensor("x"), range(-len(space), 0))
    sides = []
    for size, outputs in zip(space, wanted, strict=True):
        kernel, stride = math.ceil(size / outputs), max(size // outputs, 1)
        sides.append(Axis((outputs - 1) * stride + kernel, kernel, stride))
    exact = [axis.size for axis in sides] == list(space)
    return _pool(call, sides)._replace(stands_for="" if exact else "a pool whose windows vary")
