"""Trace one step of a module: its forward pass and, to train, its loss and backward pass."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from latpred.core.dtypes import DTYPES
from latpred.errors import QueryError
from latpred.workloads.torch.graph import Graph, Node
from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.tracing.assumptions import NO_PADDING, UnknownValue
from latpred.workloads.torch.tracing.autocast import Autocast
from latpred.workloads.torch.tracing.copies import copy_inputs, copy_module
from latpred.workloads.torch.tracing.dispatch import as_on_cuda
from latpred.workloads.torch.tracing.live_calls import describe, dtype_name
from latpred.workloads.torch.tracing.recorder import Recorder
from latpred.workloads.torch.tracing.shadows import CPU, has_data, tensors_in

_ID_DTYPES = (torch.int64, torch.int32)
_SETTING_TYPES = (int, float, str, torch.dtype)
# What transformers' decorators take from **kwargs.
_READ_FROM_KWARGS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")


def trace(module: Any, args: Any, kwargs: Mapping[str, Any], settings: TraceSettings) -> Graph:
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise QueryError(
            f"Give an eager torch.nn.Module, not {type(module).__name__}. "
            "For a config or a built-in name, use predict_model."
        )
    with (
        _explained(module, "training step" if settings.train else "forward pass"),
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.set_grad_enabled(settings.train),
        torch.random.fork_rng(devices=[]),
    ):
        return _trace(module, args, dict(kwargs), settings)


@contextlib.contextmanager
def _explained(module: Any, what: str) -> Iterator[None]:
    name = type(module).__name__
    try:
        yield
    except UnknownValue as error:
        raise QueryError(
            f"{name} depends on the values in its tensors ({error}), which a trace without "
            "weights lacks. Trace its parts, or use predict_model."
        ) from error
    except QueryError as error:
        raise QueryError(f"{name} cannot be traced: {error}.") from error
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0][:300]
        raise QueryError(
            f"The {what} of {name} failed on meta tensors ({type(error).__name__}: {reason})."
            " Check that it takes these inputs."
        ) from error


def _torch_dtype(name: str | None) -> Any:
    return getattr(torch, str(DTYPES[name].torch_name)) if name else None


def _trace(module: Any, args: Any, kwargs: dict[str, Any], settings: TraceSettings) -> Graph:
    name = type(module).__name__
    recorder = Recorder(
        name, reads_masks=settings.tuned_attention, assumes_scalars=settings.assumes_scalars
    )
    allocations = recorder.allocations
    clone = _watched_copy(module, recorder, settings)
    weights = {
        allocations.of(x).value: describe(x) for x in [*clone.parameters(), *clone.buffers()]
    }
    parameters = frozenset(allocations.of(x).value for x in clone.parameters())

    passes: list[list[Node]] = []
    held: list[Any] = []  # the inputs and the output, as a caller would hold them
    kept: frozenset[int] = frozenset()
    for _ in range(1 + settings.accumulates):
        held.clear()  # so that two micro-batches are never alive at once
        held.append(copy_inputs((args, kwargs), functools.partial(_input, recorder, settings)))
        recorder.nodes = []
        with as_on_cuda(settings, recorder) as autocast, recorder:
            held.append(_step(clone, held[0], autocast, settings))
        passes.append(recorder.nodes)
        kept |= allocations.live_values()

    elements: Counter[str] = Counter()
    for tensor in list(clone.parameters()) or tensors_in(held[0]):
        elements[dtype_name(tensor.dtype)] += tensor.numel()
    ids = kwargs.get("input_ids", args[0] if args else None)
    return Graph(
        name=name,
        dtype=max(elements, key=elements.__getitem__, default=""),
        tokens=ids.numel() if isinstance(ids, torch.Tensor) and ids.dtype in _ID_DTYPES else None,
        train=settings.train,
        adds_optimizer=settings.train,
        parameter_count=sum(x.numel() for x in clone.parameters()),
        autocast=settings.autocast,
        nodes=passes[0],
        later_nodes=passes[1] if settings.accumulates else [],
        value_bytes=allocations.value_bytes,
        overwrites=allocations.overwrites,
        kept=kept,
        weights=weights,
        parameters=parameters,
        trained=[describe(x) for x in clone.parameters() if x.grad is not None],
        peak_bytes=allocations.peak_bytes,
        final_bytes=allocations.live_bytes,
        notes=[*_swallowed(module, kwargs), *recorder.notes],
    )


def meta_output(module: Any, kwargs: dict[str, Any]) -> Any:
    """What a meta module returns in eval mode, such as a cache to trace a later step with."""
    recorder = Recorder("", reads_masks=False, assumes_scalars=True)
    with _explained(module, "forward pass"), torch.no_grad():
        clone = _watched_copy(module, recorder, TraceSettings())
        inputs = copy_inputs(kwargs, recorder.shadows.to_meta)
        with as_on_cuda(TraceSettings(tuned_attention=True), recorder), recorder:
            return clone(**inputs)


def _watched_copy(module: Any, recorder: Recorder, settings: TraceSettings) -> Any:
    """A copy on the meta device, in the step's mode, that tells `recorder` what is running."""
    to_meta = functools.partial(recorder.shadows.to_meta, dtype=_torch_dtype(settings.cast))
    clone = copy_module(module, to_meta, {})
    clone.train(settings.train)
    places = recorder.places
    for path, part in clone.named_modules():
        if path:  # layers that differ only in their number share rows
            place = re.sub(r"(?<=\.)\d+\b|^\d+(?=\.)", "*", path)
            part.register_forward_pre_hook(functools.partial(places.enter, place), prepend=True)
            part.register_forward_hook(places.leave, always_call=True)
    return clone


def _input(recorder: Recorder, settings: TraceSettings, tensor: torch.Tensor) -> torch.Tensor:
    meta = recorder.shadows.to_meta(tensor, _torch_dtype(settings.cast))
    if not (has_data(tensor) or meta.is_floating_point()) and recorder.shadows.is_small(meta):
        recorder.shadows.set(meta, torch.ones((), device=CPU))
        recorder.note(NO_PADDING)
    return meta


def _step(module: Any, inputs: Any, autocast: Autocast, settings: TraceSettings) -> Any:
    args, kwargs = inputs
    with autocast.region(_torch_dtype(settings.autocast)):
        output = module(*args, **kwargs)
        if not settings.train:
            return output
        loss = (settings.loss or _default_loss)(output)
    del output  # as a training loop should: the logits are often the largest tensor of all
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = list(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise QueryError(f"its loss must be a tensor with one value, not {found}")
    if not loss.requires_grad:
        raise QueryError("its loss depends on no parameter or input that requires a gradient")
    loss.backward()  # type: ignore[no-untyped-call]
    return loss


def _default_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    tensors = tensors_in(output)
    if not tensors:
        raise QueryError("its output holds no tensor to sum, so give `loss`")
    first, *rest = [tensor.sum() for tensor in tensors if tensor.requires_grad] or [
        tensors[0].sum()
    ]
    return sum(rest, first)


def _swallowed(module: Any, kwargs: dict[str, Any]) -> list[str]:
    """A `forward` with **kwargs takes any keyword in silence, one meant for latpred too."""
    named = {*inspect.signature(module.forward).parameters, *_READ_FROM_KWARGS}
    settings = [key for key, value in kwargs.items() if isinstance(value, _SETTING_TYPES)]
    unnamed = [key for key in settings if key not in named]
    if not unnamed:
        return []
    return [
        f"{', '.join(unnamed)} went to the **kwargs of {type(module).__name__}.forward, which may "
        "ignore it. For training, use predict_step(train=True); for tensor parallelism, "
        "predict_model(tp=...)."
    ]
