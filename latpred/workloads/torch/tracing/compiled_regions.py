"""What a program has wrapped in torch.compile. A trace runs it as it is written."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

_DYNAMO = "torch._dynamo.eval_frame"
_WRAPPERS = ("compile_wrapper", "_fn")  # older releases use the second for `disable` too


def without_the_compiler() -> Any:
    if hasattr(torch.compiler, "set_stance"):  # from torch 2.6
        return torch.compiler.set_stance("force_eager")
    return torch._dynamo.config.patch(disable=True)


def in_compiled_region(around: Callable[..., Any]) -> bool:
    """Whether the running call of `around` was made within a compiled function or module."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in frames:
        if frame.f_code is around.__code__:
            break
    for frame in frames:
        if frame.f_globals.get("__name__") == _DYNAMO and frame.f_code.co_name in _WRAPPERS:
            context = type(frame.f_locals.get("self")).__name__
            return context != "DisableContext"
    return False
