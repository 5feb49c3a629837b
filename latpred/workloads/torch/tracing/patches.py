"""Replacing a function of another library, for the tracing thread alone."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    thread, original = threading.get_ident(), getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    with mock.patch.object(owner, name, either):
        yield


def in_this_thread(
    owner: Any, name: str, handler: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """As `replaced`, but `handler` is given the original function before the call's arguments."""
    return replaced(owner, name, functools.partial(handler, getattr(owner, name)))
