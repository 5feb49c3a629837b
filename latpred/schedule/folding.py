"""Finding the repeats in a model's layers, so that its schedule is short and still in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from latpred.schedule.launches import K, Repeat, Schedule

_LONGEST_PATTERN = 32


class RepeatedPattern(NamedTuple):
    """A pattern that repeats in a list of numbers, such as the kinds of a model's layers."""

    times: int
    pattern: int | list[RepeatedPattern]


def find_folds(kinds: Sequence[int]) -> list[RepeatedPattern]:
    """[0, 0, 1, 0, 0, 1, 2] is twice (two 0s and a 1), and then a 2."""
    folds, start = [], 0
    while start < len(kinds):
        rest = kinds[start:]
        repeats = {
            size: _repeats(rest, size)
            for size in range(1, min(len(rest) // 2, _LONGEST_PATTERN) + 1)
        }
        # The shortest of the patterns that cover the most.
        size = max(repeats, key=lambda size: size * repeats[size] * (repeats[size] > 1), default=1)
        times = repeats.get(size, 1)
        folds.append(RepeatedPattern(times, rest[0] if size == 1 else find_folds(rest[:size])))
        start += size * times
    return folds


def _repeats(kinds: Sequence[int], size: int) -> int:
    """How many times in a row the list has its first `size` numbers."""
    times = 1
    while kinds[times * size : (times + 1) * size] == kinds[:size]:
        times += 1
    return times


def repeat_folds(folds: Sequence[RepeatedPattern], pieces: Sequence[Schedule[K]]) -> Schedule[K]:
    """The whole schedule. Each number in `folds` is an index into `pieces`."""
    return [
        Repeat(
            times, pieces[pattern] if isinstance(pattern, int) else repeat_folds(pattern, pieces)
        )
        for times, pattern in folds
    ]
