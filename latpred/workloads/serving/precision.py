"""The dtype of each weight and of the cache, from the checkpoint, the GPU and the user's choice."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from latpred.architectures.architecture import Architecture
from latpred.architectures.checkpoint import Checkpoint, Format, Part
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops.query import check_dtype
from latpred.schedule.kernel import UPCAST_LIKE

_PARTS: tuple[Part, ...] = get_args(Part)
# Published 4-bit checkpoints leave these in 16 bits, since they lose too much in 4.
_KEPT_FROM_4_BITS: tuple[Part, ...] = ("latent", "indexer", "recurrent_in", "recurrent_out")
# Engines say fp8 whatever its scales are, and mxfp4 whatever its inputs are.
_LOOSE_NAMES = (("fp8", "fp8_block"), ("mxfp4", "mxfp4_w4a4"))


class Weights(NamedTuple):
    dtype: str  # of the kernel that multiplies by them
    element_bytes: float  # in memory
    upcast: bool = False  # they have 8 bits, and the kernel makes them 16 as it reads them


LayerWeights = tuple[tuple[Part, Weights], ...]


@dataclass(frozen=True)
class Precision:
    main: str  # the dtype of the bulk of the weights
    activations: str  # and of whatever is not quantised
    kv_dtype: str
    layers: tuple[LayerWeights, ...]  # for each layer, the parts that are quantised
    lm_head: Weights
    unsized: str = ""  # a format among them whose size is unknown, and is counted as 16-bit
    notes: tuple[str, ...] = field(default=(), compare=False)


@functools.cache
def plain(dtype: str) -> Weights:
    return Weights(dtype, DTYPES[dtype].element_bytes)


def choose_precision(
    model: Architecture, gpu: GpuSpec, asked: str | None = None, kv_dtype: str | None = None
) -> Precision:
    """The checkpoint's own formats, unless another dtype is `asked` for."""
    checkpoint = model.checkpoint
    if needed_dtype(model, asked):
        check_dtype(gpu, asked)
        checkpoint = None
    activations = asked if asked and not DTYPES[asked].quantised else gpu.default_dtype
    if kv_dtype is not None:
        cache = kv_dtype
    elif checkpoint and checkpoint.kv_dtype:
        cache = checkpoint.kv_dtype
    elif asked and DTYPES[asked].rate == DTYPES["fp8"].rate:
        cache = "fp8"
    else:
        cache = activations
    if checkpoint:
        return _as_stored(checkpoint, gpu, activations, cache, asked)
    main = asked or activations
    layer = _every_part(plain(main)) if DTYPES[main].quantised else ()
    layers, notes = (layer,) * len(model.layers), _replacement_notes(model.checkpoint, main)
    return Precision(main, activations, cache, layers, plain(activations), notes=notes)


def needed_dtype(model: Architecture, asked: str | None) -> str | None:
    """The dtype that a GPU must have units for. None where the checkpoint stays as it is stored."""
    stored = model.checkpoint and model.checkpoint.main.dtype
    return None if stored == asked or (asked, stored) in _LOOSE_NAMES else asked


def _replacement_notes(replaced: Checkpoint | None, dtype: str) -> tuple[str, ...]:
    """vLLM's --dtype sets only the activations' type, so its users may not expect this."""
    if not (replaced and any(replaced.layers)):
        return ()
    return (
        f"dtype={dtype} replaces the checkpoint's {replaced.main.name} weights, in time and in "
        "memory. Leave it out to price them as they are stored.",
    )


def _every_part(weights: Weights) -> LayerWeights:
    kept = _KEPT_FROM_4_BITS if weights.element_bytes < 1 else ()
    return tuple((part, weights) for part in _PARTS if part not in kept)


def _as_stored(
    checkpoint: Checkpoint, gpu: GpuSpec, activations: str, cache: str, asked: str | None
) -> Precision:
    formats = [kind for layer in checkpoint.layers for kind in layer.values()]
    formats += [checkpoint.lm_head] if checkpoint.lm_head else []
    running = {kind: _running(kind, gpu, activations) for kind in dict.fromkeys(formats)}
    main = running.get(checkpoint.main, plain(activations))
    if checkpoint.lists_layers:
        layers = tuple(
            tuple((part, running[kind]) for part, kind in layer.items())
            for layer in checkpoint.layers
        )
    else:
        layers = (_every_part(main),) * len(checkpoint.layers)
    notes = [_format_note(kind, weights, checkpoint, gpu) for kind, weights in running.items()]
    if asked and asked != main.dtype:
        notes.append(f"dtype={asked} is taken to mean the checkpoint's {checkpoint.main.name}.")
    if running and not checkpoint.lists_layers:
        notes.append("A name does not say which layers stay 16-bit; the model's config.json does.")
    if cache == checkpoint.kv_dtype:
        notes.append(f"The KV cache is in {cache}, as the checkpoint declares.")
    head = running[checkpoint.lm_head] if checkpoint.lm_head else plain(activations)
    unsized = next((kind.name for kind in running if not kind.stored_bytes), "")
    return Precision(main.dtype, activations, cache, layers, head, unsized, tuple(notes))


def _running(stored: Format, gpu: GpuSpec, activations: str) -> Weights:
    """How an engine runs weights of that format on this GPU. They stay as they are stored."""
    element_bytes = stored.stored_bytes or DTYPES[activations].element_bytes
    has_units = bool(stored.dtype and gpu.supports(stored.dtype))
    if stored.dtype and has_units and not stored.weights_only:
        return Weights(stored.dtype, element_bytes)
    # Otherwise a kernel widens them as it reads them.
    narrow = stored.dtype and DTYPES[stored.dtype].without_units
    if narrow and gpu.supports(narrow):
        return Weights(narrow, element_bytes)
    if stored.dtype and all(map(gpu.supports, UPCAST_LIKE)):
        return Weights(stored.dtype if has_units else activations, element_bytes, upcast=True)
    return Weights(activations, element_bytes)


def _format_note(stored: Format, weights: Weights, checkpoint: Checkpoint, gpu: GpuSpec) -> str:
    if weights.dtype == stored.dtype and not weights.upcast:
        priced = "" if stored.name == weights.dtype else f", priced as {weights.dtype}"
        return f"Quantised linears are in {stored.name}{priced}, as {checkpoint.stated_by} says."
    reason = f"{gpu.id} has no units for it" if stored.dtype else "latpred has no kernels for it"
    if weights.upcast:
        reason = "their inputs stay 16-bit" if stored.weights_only else reason
        return (
            f"The {stored.name} weights are timed as read like int8 and multiplied in "
            f"{gpu.default_dtype}: {reason}."
        )
    if DTYPES[weights.dtype].quantised:
        return f"The {stored.name} weights are priced as weight-only {weights.dtype}: {reason}."
    return f"The {stored.name} weights are timed as {weights.dtype}: {reason}."
