"""The program's own code on the stack, above a call that the trace has intercepted."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from types import CodeType, FrameType

# Whose frames lie between a program's call and the trace's handler.
_PLUMBING = ("latpred.", "torch._", "torch.overrides", "torch.utils._")
_COMPILE_WRAPPER, _DYNAMO = "compile_wrapper", "torch._dynamo.eval_frame"

_LIBRARIES = frozenset({*sys.stdlib_module_names, "latpred", "torch", "transformers"})

Line = tuple[CodeType, int]


@functools.cache
def is_library(module_name: str | None) -> bool:
    """Whether a Python module is installed, and so is not where a user keeps a model."""
    package = (module_name or "").partition(".")[0]
    if package in _LIBRARIES:
        return True
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    beside = file.parent.parent.glob("*.dist-info") if file.stem == "__init__" else ()
    return "-packages" in str(file) or any(beside)


def calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame


def calling_line() -> Line:
    frame = calling_frame()
    return frame.f_code, frame.f_lineno


def is_under_compile() -> bool:
    """Whether the running call is made within a function or module that torch.compile wraps."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == _COMPILE_WRAPPER and _is_inductors(frame):
            return True
        frame = frame.f_back
    return False


def _is_inductors(wrapper: FrameType) -> bool:
    """Only Inductor has a config. torch.cond and its like compile too, for an eager backend."""
    context = wrapper.f_locals.get("self") if wrapper.f_globals["__name__"] == _DYNAMO else None
    return getattr(context, "compiler_config", None) is not None
