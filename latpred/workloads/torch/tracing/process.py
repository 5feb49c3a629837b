"""What a program does to its process: random numbers, torch's defaults, checkpoints and threads."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch

from latpred.workloads.torch.tracing.callers import calling_frame, is_library
from latpred.workloads.torch.tracing.dispatch import is_gpu
from latpred.workloads.torch.tracing.patches import in_this_thread, replaced
from latpred.workloads.torch.tracing.program import unobserved
from latpred.workloads.torch.tracing.shadows import CPU, META

_NOT_SAVED = "The program calls torch.save. The trace wrote nothing, and does not count its time."
_OTHER_THREAD = "The program gives work to another thread, which is not traced or counted."


@contextlib.contextmanager
def forked() -> Iterator[None]:
    """So the user's random numbers and defaults stay theirs, and each trace takes one path."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(_restore_default_device, _default_device())
        yield


def _default_device() -> torch.device | None:
    """As it was set: `torch.get_default_device` would make a tensor there."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def _restore_default_device(device: torch.device | None) -> None:
    if _default_device() != device:
        torch.set_default_device(device)


def _set_default_device(set_default: Callable[[Any], None], device: Any) -> None:
    set_default(META if is_gpu(device) or type(device) is int else device)


def _load(
    load: Callable[..., Any], file: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """A checkpoint is read to the host, wherever it was saved from or is meant to go."""
    with unobserved():
        return load(file, CPU, *args, **kwargs)


def _hand_over(note: Callable[[str], None], start: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Libraries have threads for their own ends, such as a progress bar."""
    if not is_library(calling_frame().f_globals.get("__name__")):
        note(_OTHER_THREAD)
    return start(*args, **kwargs)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


def _generator_class() -> type:
    """In place of `torch.Generator`, which only makes them for devices that are there."""
    thread = threading.get_ident()

    def new(_: type, device: Any = CPU) -> torch.Generator:
        return torch._C.Generator(CPU if threading.get_ident() == thread else device)

    return _AnyGenerator("Generator", (), {"__new__": new})


@contextlib.contextmanager
def watched(note: Callable[[str], None]) -> Iterator[None]:
    hand_over = functools.partial(_hand_over, note)
    with (
        mock.patch.object(torch, "Generator", _generator_class()),
        in_this_thread(torch, "set_default_device", _set_default_device),
        # It would overwrite the user's checkpoint with tensors that have no data.
        replaced(torch, "save", lambda *_, **__: note(_NOT_SAVED)),
        in_this_thread(torch, "load", _load),
        in_this_thread(threading.Thread, "start", hand_over),
        in_this_thread(ThreadPoolExecutor, "submit", hand_over),
    ):
        yield
