"""Doing a thing once, when several threads ask for it at the same moment."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Held while a model, a plan or a calibration is set up, and never while a query is answered.
# Each may need the others, so one lock serves them all and there is no order to get wrong.
SETTING_UP = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child must not inherit it from a thread that the child does not have.
    os.register_at_fork(
        before=SETTING_UP.acquire,
        after_in_parent=SETTING_UP.release,
        after_in_child=SETTING_UP.release,
    )


class cached_property(Generic[T]):
    """`functools.cached_property` as it is from Python 3.12.

    In 3.11 it holds a lock, and a child that is forked meanwhile would wait on that for ever.
    Threads that meet may each compute the value, and all get the one that was kept first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        kept: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return kept
