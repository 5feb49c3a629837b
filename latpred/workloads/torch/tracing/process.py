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
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from latpred.errors import QueryError
from latpred.workloads.torch.tracing.callers import calling_frame, is_library
from latpred.workloads.torch.tracing.dispatch import is_gpu
from latpred.workloads.torch.tracing.patches import in_this_thread, replaced
from latpred.workloads.torch.tracing.program import unobserved
from latpred.workloads.torch.tracing.shadows import CPU, META, tensors_in

_NOT_SAVED = "The program calls torch.save. The trace wrote nothing, and does not count its time."
_OTHER_THREAD = (
    "it runs torch's operators on another thread, which a trace cannot follow. Run them on the "
    "calling thread, with CUDA streams if they should overlap"
)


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


class _OtherThreads(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Whether threads that the program starts do any of the GPU's work, as a logger does not."""

    uses_gpu = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.uses_gpu |= not func.is_view and any(x.is_meta for x in tensors_in((args, kwargs)))
        return func(*args, **(kwargs or {}))

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Entering a mode with `with` would also set flags that all threads share.
        _push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode()

    def start(self, start: Any, thread: Any) -> None:
        """Libraries have threads for their own ends, such as a progress bar or a pool's workers."""
        if not is_library(calling_frame().f_globals.get("__name__")):
            thread.run = functools.partial(self._run, thread.run)
        start(thread)

    def submit(self, submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, functools.partial(self._run, function), *args, **kwargs)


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
    others = _OtherThreads()  # type: ignore[no-untyped-call]
    with (
        mock.patch.object(torch, "Generator", _generator_class()),
        in_this_thread(torch, "set_default_device", _set_default_device),
        # It would overwrite the user's checkpoint with tensors that have no data.
        replaced(torch, "save", lambda *_, **__: note(_NOT_SAVED)),
        in_this_thread(torch, "load", _load),
        in_this_thread(threading.Thread, "start", others.start),
        in_this_thread(ThreadPoolExecutor, "submit", others.submit),
    ):
        yield
    if others.uses_gpu:
        raise QueryError(_OTHER_THREAD)
