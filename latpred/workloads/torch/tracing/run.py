"""Trace one step: a function or a module's forward pass and, to train, the backward pass."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch._dynamo  # a dispatch mode would import it while torch's functions are replaced
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import Module

from latpred.core.dtypes import DTYPES
from latpred.errors import QueryError
from latpred.workloads.garbage import without_full_collections
from latpred.workloads.torch.graph import Graph, Node, first_value
from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.tracing import losses, process, quantised
from latpred.workloads.torch.tracing.allocations import Role
from latpred.workloads.torch.tracing.autocast import Autocast
from latpred.workloads.torch.tracing.callers import Line
from latpred.workloads.torch.tracing.copies import local_part
from latpred.workloads.torch.tracing.data_parallel import DataParallel
from latpred.workloads.torch.tracing.dispatch import as_on_cuda
from latpred.workloads.torch.tracing.failures import explained, failed_check
from latpred.workloads.torch.tracing.live_calls import describe, dtype_name
from latpred.workloads.torch.tracing.program import ProgramState, stored_parts
from latpred.workloads.torch.tracing.recorder import Recorder
from latpred.workloads.torch.tracing.shadows import tensors_in
from latpred.workloads.torch.tracing.tensor_methods import tensors_as_on_cuda
from latpred.workloads.torch.tracing.training import Training

_ID_DTYPES = (torch.int64, torch.int32)
_SETTING_TYPES = (int, float, str, torch.dtype)
# What transformers' decorators take from **kwargs.
_READ_FROM_KWARGS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")
_MOST_CHECKS = 16  # of the data that may stop a program, each of which costs another attempt
_IDLE_GRADIENTS = (
    "The function runs with gradients on, so it keeps activations for a backward pass that it "
    "never runs. For inference, put it under torch.no_grad()."
)

_ONE_AT_A_TIME = threading.RLock()  # as a trace exchanges what the program's objects hold


def trace(program: Any, args: Any, kwargs: Mapping[str, Any], settings: TraceSettings) -> Graph:
    if not callable(program) or isinstance(_unwrapped(program), type | torch.jit.ScriptModule):
        kind = f"the class {program.__name__}" if isinstance(program, type) else None
        raise QueryError(
            f"Give an eager torch.nn.Module or a function, not {kind or type(program).__name__}. "
            "For a config or a built-in name, use predict_model."
        )
    as_written, true_tests = not isinstance(program, Module), frozenset[Line]()
    while True:
        run = _Run(program, settings, as_written=as_written)
        run.recorder.true_tests = true_tests
        try:
            return run.trace(args, dict(kwargs))
        except QueryError as error:
            test = failed_check(error, run.recorder.last_test)
            if test and test not in true_tests and len(true_tests) < _MOST_CHECKS:
                true_tests |= {test}
            elif run.training.backward_passes and not (as_written or settings.train):
                as_written = True  # a module that calls backward itself needs its gradients
            else:
                raise


def _unwrapped(program: Any) -> Any:
    """What torch.compile wraps, if it is a module."""
    return getattr(program, "_orig_mod", program)


def meta_output(module: Any, kwargs: dict[str, Any]) -> Any:
    """What a meta module returns in eval mode, such as a cache to trace a later step with."""
    run = _Run(module, TraceSettings(tuned_attention=True), as_written=False)
    with run.prepared():
        inputs = run.state.inputs(kwargs)
        with run.recording():
            return module(**inputs)


def _finished(output: Any) -> Any:
    """A generator, as one that streams tokens, does its work only as it is read."""
    if isinstance(output, types.CoroutineType):
        output.close()
    if isinstance(output, types.CoroutineType | types.AsyncGeneratorType):
        raise QueryError("it is asynchronous. Give a function that runs it, as with asyncio.run")
    return list(output) if isinstance(output, types.GeneratorType) else output


def _torch_dtype(name: str | None) -> Any:
    return getattr(torch, str(DTYPES[name].torch_name)) if name else None


def _name_of(program: Any) -> str:
    if isinstance(program, functools.partial):
        return _name_of(program.func)
    if isinstance(program, types.MethodType):
        return f"{type(program.__self__).__name__}.{program.__name__}"
    return str(getattr(program, "__name__", type(program).__name__)).strip("<>")


class _Run:
    def __init__(self, program: Any, settings: TraceSettings, *, as_written: bool) -> None:
        """A program that is traced `as_written` sets its modules' modes and autograd's itself."""
        self.program, self.settings, self.as_written = program, settings, as_written
        self.name = _name_of(_unwrapped(program))
        self.recorder = Recorder(
            self.name,
            reads_masks=settings.tuned_attention,
            assumes_scalars=settings.assumes_scalars,
        )
        self.state = ProgramState(self.recorder, _torch_dtype(settings.cast))
        self.training = Training(self.recorder, self.state)
        self._data_parallel = DataParallel(self.recorder)
        self._held: list[Any] = []  # the inputs and the output, as a caller would hold them
        self._has_own_backward = False

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        train = self.settings.train
        what = "training step" if train else "step" if self.as_written else "forward pass"
        with (
            _ONE_AT_A_TIME,
            without_full_collections(),
            explained(self.name, what, self.recorder),
            unset_fake_temporarily(),
            torch.inference_mode(False),
            torch.set_grad_enabled(train or self.as_written),
            process.forked(),
            self.state.swapped(self.program, self.settings.loss),
        ):
            if not self.as_written:
                with contextlib.suppress(NotImplementedError):  # torch.export fixes the mode
                    self.program.train(train)
            yield

    @contextlib.contextmanager
    def recording(self) -> Iterator[Autocast]:
        with (
            process.watched(self.recorder.note),
            tensors_as_on_cuda(self.recorder, self.state),
            as_on_cuda(self.settings, self.recorder) as autocast,
            self._data_parallel.traceable(),
            self.training.watched(),
            self.recorder,
        ):
            yield autocast

    def trace(self, args: Any, kwargs: dict[str, Any]) -> Graph:
        settings, allocations = self.settings, self.recorder.allocations
        if settings.train and settings.loss is None:
            kwargs = losses.with_labels(_unwrapped(self.program), args, kwargs, self.recorder.note)
        with self.prepared():
            was_lazy = self.state.has_lazy_weights
            passes = [self._pass(args, kwargs)]
            updates = self._has_own_backward and self._changes_parameters()
            # The first step alone makes the optimizer's state, lazy weights and cached tables.
            materialised = was_lazy and not self.state.has_lazy_weights
            if self.training.optimizer_steps or materialised or self.state.has_cached_constants():
                for parameter in [] if updates else self.state.parameters:
                    parameter.grad = None
                self._held.clear()
                allocations.reset_peak()
                passes = [self._pass(args, kwargs)]
            kept = allocations.live_values()
            if settings.accumulates:
                if updates:
                    raise QueryError("it updates its weights itself, so micro_batches must be 1")
                passes.append(self._pass(args, kwargs))
            graph = self._graph(passes, kept | allocations.live_values(), updates=updates)
        return graph

    def _changes_parameters(self) -> bool:
        allocations = self.recorder.allocations
        parts = stored_parts(list(self.training.trained.values()))
        changed = any(allocations.of(part).value in allocations.overwrites for part in parts)
        return changed or bool(self.training.optimizer_steps)

    def _pass(self, args: Any, kwargs: dict[str, Any]) -> list[Node]:
        self._held.clear()  # so that two micro-batches are never alive at once
        self._held.append(self.state.inputs((args, kwargs)))
        with self.recording() as autocast:
            self._held.append(self._step(self._held[0], autocast))
        return self.recorder.finish_pass()

    def _step(self, inputs: Any, autocast: Autocast) -> Any:
        args, kwargs = inputs
        settings, before = self.settings, self.training.backward_passes
        with autocast.region(_torch_dtype(settings.autocast)):
            output = _finished(self.program(*args, **kwargs))
            self._has_own_backward = self.training.backward_passes > before
            if self._has_own_backward:
                if settings.loss:
                    raise QueryError("it runs its own backward pass, so it takes no `loss`")
                return output
            if not settings.train:
                if self.as_written and any(each.grad_fn for each in tensors_in(output)):
                    self.recorder.note(_IDLE_GRADIENTS)
                return output
            if settings.loss:
                loss = settings.loss(output)
            else:
                loss = losses.default_loss(output, self.recorder.note)
        del output  # as a training loop should: the logits are often the largest tensor of all
        losses.checked_loss(loss).backward()  # type: ignore[no-untyped-call]
        return loss

    def _graph(self, passes: list[list[Node]], kept: frozenset[int], *, updates: bool) -> Graph:
        allocations, weights = self.recorder.allocations, self.state.used_weights()
        listed = {id(each) for each in self.state.parameters}
        parameters = [each for each in weights if id(each) in listed]
        inputs = self._held[0]

        def value_of(part: torch.Tensor) -> int:
            return first_value(allocations.of(part).value, allocations.overwrites)

        elements: Counter[str] = Counter()
        for tensor in parameters or tensors_in(inputs):
            dtype, numel = quantised.logical(local_part(tensor))
            elements[dtype_name(dtype)] += numel
        usage = allocations.usage()
        return Graph(
            name=self.name,
            dtype=max(elements, key=elements.__getitem__, default=""),
            tokens=_count_tokens(*inputs),
            train=self.settings.train or self._has_own_backward,
            adds_optimizer=self.settings.train and not updates,
            parameter_count=elements.total() if parameters else 0,
            autocast=self.settings.autocast,
            nodes=passes[0],
            later_nodes=passes[1] if self.settings.accumulates else [],
            value_bytes=allocations.value_bytes,
            overwrites=allocations.overwrites,
            kept=kept,
            weights={value_of(part): describe(part) for part in stored_parts(weights)},
            parameters=frozenset(map(value_of, stored_parts(parameters))),
            trained=[describe(local_part(each)) for each in self.training.trained.values()],
            updated=list(self.training.updated.values()),
            peak_bytes=usage.peak_bytes,
            final_bytes=usage.final_bytes,
            peak_gradient_bytes=usage.at_peak[Role.GRADIENT],
            final_gradient_bytes=usage.at_end[Role.GRADIENT],
            own_state_bytes=usage.at_peak[Role.STATE],
            notes=[*_swallowed(_unwrapped(self.program), inputs[1]), *self.recorder.notes],
        )


def _count_tokens(args: Any, kwargs: dict[str, Any]) -> int | None:
    """The ids are named so, in the keywords or in a batch, or else are the first tensor."""
    batches = [
        each for each in (kwargs, *args) if isinstance(each, Mapping) and "input_ids" in each
    ]
    tensors = (each for each in args if isinstance(each, torch.Tensor))
    ids = batches[0]["input_ids"] if batches else next(tensors, None)
    return ids.numel() if isinstance(ids, torch.Tensor) and ids.dtype in _ID_DTYPES else None


def _swallowed(module: Any, kwargs: dict[str, Any]) -> list[str]:
    """A `forward` with **kwargs takes any keyword in silence, one meant for latpred too."""
    if not isinstance(module, Module):
        return []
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
