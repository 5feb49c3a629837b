"""Why a shape has no time. Libraries raise RuntimeError for nearly everything, so words decide."""

from __future__ import annotations

import re

import torch

# The CPU allocator and cuBLAS raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|alloc(ation)?_failed")
# torch reports these as "CUDA error" too, though they come before any launch.
_REFUSED_LAUNCH = re.compile(r"status_(not_supported|arch_mismatch)|no kernel image")
_DEVICE_FAULT = re.compile(r"(cuda|hip) error|error \[(cuda|hip)\]")  # the second is Triton's
_REFUSAL = re.compile(
    r"not (\w+ )?(support|implemented|compiled)|unsupported|only (\w+ )?support|supported only|"
    r"no available kernel|no viable backend|unable to find an? (valid|engine)|no execution plans|"
    r"no valid (engine|solution)|(multiple of|divisible by) \d|align|requires? (cuda|sm|compute)"
)


class Unsupported(Exception):
    """The library has no kernel for this shape on this device."""


class WrongOutput(Exception):
    """The kernel's result is not the reference's, so its time means nothing."""


def _is_absent(error: BaseException) -> bool:
    """Whether this release of a library lacks a module, a function or an argument."""
    if isinstance(error, AttributeError):
        return bool(re.match(r"module '(torch|triton)\b|'_OpNamespace'", str(error)))
    if isinstance(error, TypeError):
        return "unexpected keyword argument" in str(error)
    return isinstance(error, ImportError | NotImplementedError)


def failure_kind(error: BaseException) -> str:
    """The word that a failed row's `detail` keeps."""
    text = str(error).lower()
    if isinstance(error, WrongOutput):
        return "wrong_output"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(text):
        return "out_of_memory"
    if isinstance(error, Unsupported) or _is_absent(error) or _REFUSED_LAUNCH.search(text):
        return "unsupported"
    if _DEVICE_FAULT.search(text):
        return "device_error"
    return "unsupported" if _REFUSAL.search(text) else "error"


def is_refusal(error: RuntimeError) -> bool:
    """Whether an SDPA backend refused. Each has its own words, but none runs out or faults."""
    return failure_kind(error) in ("unsupported", "error")
