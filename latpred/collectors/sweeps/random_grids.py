"""The shapes of a grid with `random = N`: seeded draws from each op's collector entry."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from latpred.collectors.benchmarks import REGISTRY, UNREGISTERED
from latpred.collectors.benchmarks.entries.base import SizeRandom
from latpred.errors import DataError

# An op is given up after so many draws in a row that the device or the grid's limits refuse.
PATIENCE = 1000

Point = dict[str, Any]  # an op, a dtype, a backend and fields, by name


def drawable_ops() -> list[str]:
    return [op for op, collector in REGISTRY.items() if collector.draw]


def quotas(ops: Sequence[str], total: int) -> dict[str, int]:
    """`total` shapes dealt out by the ops' shares, with one of each first if there are enough."""
    for op in ops:
        if op not in drawable_ops():
            why = UNREGISTERED.get(op, "its collector has no `draw`")
            raise DataError(f"{op} has no random shapes: {why}.")
    first = int(total >= len(ops))
    sums = [0.0, *itertools.accumulate(REGISTRY[op].share for op in ops)]
    ends = [round((total - first * len(ops)) * share / sums[-1]) for share in sums]
    return {op: first + ends[at + 1] - ends[at] for at, op in enumerate(ops)}


def points(op: str, seed: int, given: Sequence[Sequence[Point]]) -> Iterator[Point]:
    """Shapes of `op` without end. One choice from each list of `given` replaces what was drawn.

    Each op has a stream of its own, so other ops change nothing, and more shapes extend fewer.
    """
    draw = REGISTRY[op].draw
    assert draw is not None
    rng, chooser = SizeRandom(f"{seed} {op}"), SizeRandom(f"{seed} {op} given")
    while True:
        if point := draw(rng):
            for choices in given:
                point |= chooser.choice(choices)
            yield point | {"op": op}


def take(
    stream: Iterator[Point], count: int, add: Callable[[Point], str | None]
) -> tuple[int, str]:
    """Offer points to `add`, which says why not if it refuses one, until it has taken `count`.

    Returns how many are missing, and the last reason.
    """
    refused, why = 0, ""
    while count and refused < PATIENCE:
        if reason := add(next(stream)):
            refused, why = refused + 1, reason
        else:
            refused, count = 0, count - 1
    return count, why
