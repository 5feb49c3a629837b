"""A window that slides along one, two or three axes: what convolutions and pools share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from latpred.core.hardware import Value
from latpred.ops.base import Field, Shape

_LONGEST = 2**12
_SIDES = ("width", "height", "depth")  # an op with `dims` axes has the first so many


def _along_each_axis(width: Field, prefix: str) -> tuple[Field, ...]:
    others = (width._replace(name=f"{prefix}_{side}", default=None) for side in _SIDES[1:])
    return width, *(field._replace(same_as=width.name) for field in others)


_SETTINGS = (
    _along_each_axis(Field("kernel_size", maximum=2**20), "kernel"),
    _along_each_axis(Field("stride", default=1, maximum=2**20), "stride"),
    _along_each_axis(Field("padding", "count", 0, maximum=2**20), "padding"),
    _along_each_axis(Field("dilation", default=1, maximum=_LONGEST), "dilation"),
)
FIELDS = (
    Field("dims", default=2, maximum=len(_SIDES)),
    Field("width"),
    Field("height"),
    Field("depth", default=1),
    *(field for setting in _SETTINGS for field in setting),
)
# For each axis, the fields of an `Axis` in order.
AXIS_FIELDS = [
    (side, *(setting[at].name for setting in _SETTINGS)) for at, side in enumerate(_SIDES)
]


class Axis(NamedTuple):
    size: Value
    kernel: Value = 1
    stride: Value = 1
    padding: Value = 0
    dilation: Value = 1

    @property
    def shrinkage(self) -> Value:
        """What the axis loses to the window, less what it gains by padding."""
        return self.dilation * (self.kernel - 1) + 1 - 2 * self.padding

    def steps(self, xp: Any) -> Value:
        """The size of the output."""
        return xp.floor((self.size - self.shrinkage) / self.stride) + 1

    def transposed(self) -> Axis:
        """The least axis whose output has this one's size."""
        return self._replace(size=(self.size - 1) * self.stride + self.shrinkage)

    def read_share(self, xp: Any) -> Value:
        """A stride longer than the window skips some of the input."""
        return xp.minimum(self.kernel / self.stride, 1.0)


def axes(s: Shape) -> list[Axis]:
    """Width, height and depth. Past `dims`, an axis has one place and no window."""
    found = []
    for at, names in enumerate(AXIS_FIELDS):
        pairs = zip(names, Axis(1), strict=True)
        found.append(Axis(*(x + (s.dims > at) * (getattr(s, name) - x) for name, x in pairs)))
    return found


def violations(s: Shape, transposed: Value = False) -> Iterator[tuple[Value, str]]:
    for at, (axis, (side, *settings)) in enumerate(zip(axes(s), AXIS_FIELDS, strict=True)):
        size = f"{side}={{{side}}}"
        yield (s.dims <= at) & (getattr(s, side) > 1), f"{size} needs dims={at + 1} or more."
        for name, usual in zip(settings, AXIS_FIELDS[0][1:], strict=True):
            unused = (s.dims <= at) & (getattr(s, name) != getattr(s, usual))
            yield unused, f"{name}={{{name}}} needs dims={at + 1} or more."
        too_long = (transposed < 1) & (axis.size < axis.shrinkage)
        yield too_long, f"The window is longer than {size} with its padding."
        yield (transposed > 0) & (axis.transposed().size < 1), f"The padding crops all of {size}."


def shape_of(sides: list[Axis]) -> dict[str, Value]:
    """The values of `FIELDS`, from axes in torch's order, the width last."""
    pairs = zip(AXIS_FIELDS, reversed(sides), strict=False)
    named = {name: x for names, axis in pairs for name, x in zip(names, axis, strict=True)}
    return {"dims": len(sides), "height": 1, **named}
