"""The sizes at which a profile is predicted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from latpred.errors import QueryError
from latpred.workloads.serving.deployment import check_size


class TableLimits(NamedTuple):
    """How far the tables reach."""

    max_batch_tokens: int = 16_384  # new tokens in a step
    max_context: int = 32_768  # cached tokens of a sequence
    max_bs: int = 512  # sequences in a step

    def checked(self) -> TableLimits:
        for name, size, most in zip(self._fields, self, _MOST, strict=True):
            if not _LEAST <= check_size(name, size) <= most:
                flag = name.replace("_", "-")
                raise QueryError(f"--{flag} must be from {_LEAST} to {most:,}, not {size:,}.")
        return self


_LEAST = 16  # a simulator needs several points on each axis to fit or interpolate
_MOST = TableLimits(max_batch_tokens=2**18, max_context=2**22, max_bs=2**13)


def sizes(most: int, per_doubling: int, step: int = 1) -> list[int]:
    """Multiples of `step`, and `most` itself. Each doubling has up to `per_doubling` even gaps."""
    points, size = [], step
    while size < most:
        points.append(size)
        power_of_two = 1 << (size.bit_length() - 1)
        size += max(step, power_of_two // per_doubling)
    return [*points, most]


def product(**axes: Iterable[Any]) -> pd.DataFrame:
    """A row for every combination, with the last axis changing fastest."""
    index = pd.MultiIndex.from_product([list(axis) for axis in axes.values()], names=list(axes))
    return index.to_frame(index=False)
