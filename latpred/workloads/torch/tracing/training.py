"""The backward passes, optimizers and gradient scalers that a traced program runs."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import _get_current_function_mode_stack

from latpred.ops.aten.optimizers import optimizer_step
from latpred.ops.aten.tensors import Tensor
from latpred.ops.optimizer import FOREACH_PASSES
from latpred.workloads.torch.graph import Node
from latpred.workloads.torch.lowering import from_match
from latpred.workloads.torch.tracing.allocations import Role
from latpred.workloads.torch.tracing.copies import local_part, parts_of
from latpred.workloads.torch.tracing.live_calls import describe
from latpred.workloads.torch.tracing.patches import in_this_thread
from latpred.workloads.torch.tracing.program import ProgramState, unobserved
from latpred.workloads.torch.tracing.recorder import Recorder
from latpred.workloads.torch.tracing.shadows import tensors_in

# The lists from which optimizers and clipping learn that a device has CUDA's kernels.
_DEVICE_LISTS = (
    "_get_foreach_kernels_supported_devices",
    "_get_fused_kernels_supported_devices",
    "_get_capturable_supported_devices",
)
_TIMED_WHOLE: dict[type, str] = {torch.optim.AdamW: "adamw", torch.optim.SGD: "sgd"}
_LAST_PASSES = {"adamw": "aten::_foreach_addcdiv_", "sgd": "aten::_foreach_add_"}
_SCALER_NOTE = (
    "Without CUDA, torch switches a GradScaler off as it is made. It is traced as {} because the "
    "step has {} fp16 tensors."
)


class Training:
    def __init__(self, recorder: Recorder, state: ProgramState) -> None:
        self._recorder, self._state = recorder, state
        self.backward_passes = self.optimizer_steps = 0
        self.trained: dict[int, torch.Tensor] = {}  # the parameters that got a gradient, by id
        self.updated: dict[int, Tensor] = {}  # the part of each that its gradient covers
        self._step_starts: list[int] = []  # of the optimizers that are stepping, among the nodes
        self._function_modes: list[Any] = []
        self._has_cuda = torch.cuda.is_available()  # asked later, it answers as to the program
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self._function_modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        handlers: list[tuple[Any, str, Any]] = [
            (torch.autograd, "_engine_run_backward", self._backward),
            (torch.amp.GradScaler, "scale", self._scale),
            (torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False),
            *((owner, name, _with_meta) for owner, name in _device_lists()),
        ]
        with contextlib.ExitStack() as stack:
            for handler in handlers:
                stack.enter_context(in_this_thread(*handler))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield

    def _backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Checkpoints and hooks run the program's code, which needs the modes that torch left."""
        accumulates = kwargs.get("accumulate_grad", False)
        self.backward_passes += accumulates
        active = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        with contextlib.ExitStack() as stack:
            # `autocast=` is for the forward pass, even of a program with its own backward pass.
            stack.enter_context(torch.autocast("cpu", enabled=False))
            for mode in self._function_modes:
                if mode not in active:
                    stack.enter_context(mode)
            result = run(*args, **kwargs)
        if accumulates and torch._C._current_graph_task_id() == -1:
            self._find_gradients(self._state.parameters)
        return result

    def _find_gradients(self, parameters: list[torch.Tensor]) -> None:
        with unobserved():
            for parameter in parameters:
                if parameter.grad is not None:
                    self.trained[id(parameter)] = parameter
                    sparse = parameter.grad.is_sparse
                    covered = parameter.grad._values() if sparse else local_part(parameter)
                    self.updated[id(parameter)] = describe(covered)
                    self._mark(parameter.grad, Role.GRADIENT)

    def _mark(self, tensors: Any, role: Role) -> None:
        for part in (part for each in tensors_in(tensors) for part in parts_of(each)):
            if part.is_meta:
                allocation = self._recorder.allocations.of(part)
                allocation.role, allocation.unused = role, False

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._state.reach_optimizer(optimizer)
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            self._find_gradients(parameters)
            self.optimizer_steps += 1
            self._step_starts.append(len(self._recorder.streams.nodes))
            self._recorder.places.enter_optimizer()
            self._recorder.sorted_parameters += sum(id(x) in self.trained for x in parameters)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._recorder.places.leave_optimizer()
            nodes, start = self._recorder.streams.nodes, self._step_starts.pop()
            nodes[start:] = _as_whole_steps(optimizer, nodes[start:])
            with unobserved():
                self._mark(list(optimizer.state.values()), Role.STATE)

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """One made before the trace keeps no record of being asked for, but only fp16 needs it."""
        made_without_cuda = self._state.has_reached(scaler) and not self._has_cuda
        if made_without_cuda and not scaler.is_enabled() and scaler._device == "cuda":
            nodes = self._recorder.streams.nodes
            needed = any(write.view.dtype == "fp16" for node in nodes for write in node.writes)
            self._recorder.note(_SCALER_NOTE.format(*(("on", "some") if needed else ("off", "no"))))
            torch.amp.GradScaler.__init__(scaler, "cuda", enabled=needed)
        return scale(scaler, outputs)


def _as_whole_steps(optimizer: torch.optim.Optimizer, nodes: list[Node]) -> list[Node]:
    """The usual foreach steps have timings as a whole, which beat the sum of their passes."""
    algorithm = _TIMED_WHOLE.get(type(optimizer))
    if algorithm is None:
        return nodes
    passes, last_pass = FOREACH_PASSES[algorithm], _LAST_PASSES[algorithm]
    priced = list(nodes)
    start = next((at for at, x in enumerate(nodes) if "::_foreach_" in x.call.operator), len(nodes))
    for end in range(start + passes, len(nodes) + 1, passes):
        first, *others = nodes[end - passes : end]
        usual = (
            first.call.operator == "aten::_foreach_mul_" and others[-1].call.operator == last_pass
        )
        if not usual or any(node.is_ordered for node in others):
            break
        kernel = from_match(optimizer_step(list(first.call.outputs), algorithm, fused=False))
        whole = first.call._replace(operator=f"aten::_foreach_* of {algorithm}", stand_in=(kernel,))
        priced[end - passes : end] = [
            first._replace(call=whole),
            *(node._replace(call=node.call._replace(stand_in=())) for node in others),
        ]
    return priced


def _device_lists() -> list[tuple[Any, str]]:
    """Each optimizer's module has imported them under its own name."""
    prefixes = ("torch.optim.", "torch.utils._foreach_utils")
    owners = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
    return [(owner, name) for owner in owners for name in _DEVICE_LISTS if hasattr(owner, name)]


def _with_meta(devices: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    return [*devices(*args, **kwargs), "meta"]
