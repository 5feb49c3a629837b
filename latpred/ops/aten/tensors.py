"""What a rule knows of a tensor: its sizes, dtype and strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from latpred.core.dtypes import DTYPES

# The bytes of the dtypes that no op of ours takes, as torch and as its profiler spell them.
_OTHER_WIDTHS = {
    name: width
    for width, names in {
        1: "bool, int8, uint8, signed char, unsigned char, float8_e8m0fnu",
        2: "int16, uint16, short int, short unsigned int",
        4: "int32, uint32, int, unsigned int, complex32",
        8: "int64, uint64, long, long int, long unsigned int, float64, double, complex64, "
        "c10::complex<float>",
        16: "complex128, c10::complex<double>",
    }.items()
    for name in names.split(", ")
}


class Unusable(Exception):
    """The call is like none of our ops, or too little is known of it. The message says which."""


class Tensor(NamedTuple):
    sizes: tuple[int, ...]
    dtype: str  # our name for it; torch's where we have none
    strides: tuple[int, ...] | None = None  # None where a trace did not record them
    # Of a mask whose values were read and found causal: its window, or 0 if it has none.
    causal_window: int | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def stored_numel(self) -> int:
        """The elements that it really holds: an expanded dimension holds one."""
        strides = self.strides or [1] * len(self.sizes)
        return math.prod(
            n for n, stride in zip(self.sizes, strides, strict=True) if stride or not n
        )

    @property
    def element_bytes(self) -> int:
        if self.dtype in _OTHER_WIDTHS:
            return _OTHER_WIDTHS[self.dtype]
        if self.dtype not in DTYPES:
            raise Unusable(f"dtype {self.dtype}")
        return math.ceil(DTYPES[self.dtype].element_bytes)

    @property
    def bytes(self) -> int:
        """What reading all of it moves."""
        return self.stored_numel * self.element_bytes

    @property
    def steps(self) -> tuple[int, ...]:
        """Its strides; a contiguous tensor's where they are unknown."""
        return self.strides or tuple(math.prod(self.sizes[i + 1 :]) for i in range(len(self.sizes)))

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each dimension that is longer than one."""
        return [axis for axis in zip(self.sizes, self.steps, strict=True) if axis[0] > 1]

    @property
    def is_dense(self) -> bool:
        """Whether it fills one block of memory, in any order."""
        return sum((size - 1) * stride for size, stride in self.axes) == self.numel - 1

    @property
    def is_contiguous(self) -> bool:
        return self.axes == self._replace(strides=None).axes

    @property
    def innermost(self) -> int | None:
        """The dimension along which it is closest in memory, counted from the end (-1)."""
        dims = [d for d in range(-len(self.sizes), 0) if self.sizes[d] > 1 and self.steps[d]]
        return min(dims, key=lambda dim: self.steps[dim], default=None)

    @property
    def is_channels_last(self) -> bool:
        rank = len(self.sizes)
        return rank > 3 and not self.is_contiguous and self.innermost == 1 - rank

    def packed(self, dtype: str | None = None) -> Tensor:
        """A new dense tensor with its dimensions in the same order, as `empty_like` makes."""
        dims = range(len(self.sizes))
        order = sorted(dims, key=lambda dim: (self.steps[dim], -dim))
        if not all(stride for _, stride in self.axes):
            order = list(reversed(dims))
        strides = [math.prod(self.sizes[d] for d in order[: order.index(dim)]) for dim in dims]
        return Tensor(self.sizes, dtype or self.dtype, tuple(strides))


def broadcast(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """The sizes that these broadcast to."""
    columns = itertools.zip_longest(*(tensor.sizes[::-1] for tensor in tensors), fillvalue=1)
    return tuple(map(max, columns))[::-1]
