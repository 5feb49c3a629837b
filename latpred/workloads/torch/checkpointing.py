"""Switching on activation checkpointing, in whichever way a module offers. It imports torch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from latpred.errors import QueryError

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)


def enable_checkpointing(module: Any) -> bool:
    """Make its layers run again in the backward pass. False if it has no repeated layers."""
    if getattr(module, "supports_gradient_checkpointing", False):
        # transformers renamed it within version 5.
        enable = getattr(module, "activation_checkpointing_enable", None)
        (enable or module.gradient_checkpointing_enable)({"use_reentrant": False})
        return True
    layers = list(_layers(module))
    for layer in layers:
        layer.__class__ = _checkpointed(type(layer))
    return bool(layers)


def can_checkpoint(module: Any) -> bool:
    """Whether it has layers to checkpoint, and does not say that it already does."""
    if not isinstance(module, torch.nn.Module):
        return False
    switches = ("gradient_checkpointing", "grad_checkpointing")  # transformers' and timm's
    if any(getattr(part, name, None) is True for part in module.modules() for name in switches):
        return False
    return next(_layers(module), None) is not None


def checkpointed_copy(module: Any) -> Any:
    """It shares the module's weights."""
    shared = {id(tensor): tensor for tensor in [*module.parameters(), *module.buffers()]}
    try:
        clone = copy.deepcopy(module, shared)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise QueryError(f"{type(module).__name__} cannot be copied ({error}).") from error
    enable_checkpointing(clone)
    return clone


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The blocks of the outermost lists. A single operator would save its input anyway."""
    for child in module.children():
        if isinstance(module, _LISTS) and not isinstance(child, torch.nn.ModuleList):
            yield from [child] if list(child.children()) else []
        else:
            yield from _layers(child)


def _checkpointed(kind: Any) -> type:
    """A subclass leaves the layer's attributes and its place in the model as they were."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(kind.forward, self, **kwargs)
        return checkpoint(run, *args, use_reentrant=False)

    return type(kind.__name__, (kind,), {"forward": forward, "gradient_checkpointing": True})
