"""Holding off Python's garbage collector, while a step's many small objects pile up."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**31 - 1  # as a threshold of the collector


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Each would walk all the nodes so far in vain. The program's young cycles are still freed."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else a caller or another thread held them off, and ends that itself
            gc.set_threshold(young, middle, old)
