"""What a traced program works on: its modules, weights and optimizers, all on the meta device."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from latpred.workloads.torch.tracing import data_parallel, quantised
from latpred.workloads.torch.tracing.assumptions import NO_PADDING
from latpred.workloads.torch.tracing.copies import Copies, SharedStorage, copy_inputs, parts_of
from latpred.workloads.torch.tracing.patches import in_this_thread
from latpred.workloads.torch.tracing.recorder import Recorder
from latpred.workloads.torch.tracing.shadows import CPU, has_data, tensors_in
from latpred.workloads.torch.tracing.swapping import Swap, lasts

_ID_DTYPES = (torch.int64, torch.int32, torch.bool)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Within it, calls are no part of the step."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class ProgramState:
    def __init__(self, recorder: Recorder, cast: torch.dtype | None) -> None:
        self._recorder, self._cast = recorder, cast
        self._copies = Copies(SharedStorage(recorder.allocations, recorder.shadows, cast), cast)
        self._swap = Swap(self._copies.of)
        self._places: dict[int, str] = {}  # of the modules, by id
        # The weights of each module that is no part of another, and each parameter outside them.
        self._groups: list[list[torch.Tensor]] = []
        self._grouped: set[int] = set()
        self._modules: list[Module] = []

    @contextlib.contextmanager
    def swapped(self, program: Any, *others: Any) -> Iterator[None]:
        """Within it `program`, and what else is reached, holds meta tensors."""
        try:
            self.reach((program, *others), main=program if isinstance(program, Module) else None)
            with (
                in_this_thread(Module, "__call__", self._call_module),
                in_this_thread(Module, "_apply", self._change_module),
                in_this_thread(Module, "train", self._change_module),
            ):
                yield
        finally:
            self._swap.restore()

    def reach(self, root: Any, main: Module | None = None) -> None:
        with unobserved():
            found = self._swap.reach(root)
            modules = [each for each in found if isinstance(each, Module)]
            for each in found:
                if isinstance(each, torch.optim.Optimizer):
                    self._keep_steps_on_host(each)
                data_parallel.move_to_meta(each, self._recorder.streams)
            self._modules += modules
            for module in modules:
                quantised.quantise_as_on_cuda(module)
            inner = {id(child) for module in modules for child in module._modules.values()}
            outer = [module for module in modules if id(module) not in inner or module is main]
            for module in outer:
                self._name_parts(module, is_main=module is main, is_alone=len(outer) == 1)
                self._add_group([*module.parameters(), *module.buffers()])
            for tensor in found:
                if isinstance(tensor, torch.Tensor):
                    self._add_loose(tensor)
            if main is not None:
                self._use(self._groups[outer.index(main)])

    def reach_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """For one that is found only as it steps. It may also be the step's own."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if not self._swap.has(optimizer) and not self._are_ours(parameters):
            self.reach(optimizer)

    def _keep_steps_on_host(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            if not (group.get("fused") or group.get("capturable")):
                for state in filter(None, map(optimizer.state.get, group["params"])):
                    if isinstance(state.get("step"), torch.Tensor):
                        state["step"] = self._recorder.host.own(torch.ones((), device=CPU))

    def _name_parts(self, module: Module, *, is_main: bool, is_alone: bool) -> None:
        name = type(getattr(module, "_orig_mod", module)).__name__
        for path, part in module.named_modules():
            path = re.sub(r"\._orig_mod\b|^_orig_mod\.?", "", path)  # what torch.compile wraps
            # Layers that differ only in their number share rows.
            path = re.sub(r"(?<=\.)\d+\b|^\d+(?=\.)", "*", path)
            path = path if is_main or (is_alone and path) else f"{name}.{path}".rstrip(".")
            self._places.setdefault(id(part), path)

    def _add_group(self, weights: list[torch.Tensor]) -> None:
        weights = [each for each in weights if id(each) not in self._grouped]
        self._grouped.update(map(id, weights))
        self._groups.append(weights)
        for part in stored_parts(weights):
            self._recorder.allocations.of(part).unused = True

    def _add_loose(self, tensor: torch.Tensor) -> None:
        """A tensor that the program can reach counts once it is used."""
        if id(tensor) in self._grouped:
            return
        if tensor.requires_grad or isinstance(tensor, Parameter):
            self._add_group([tensor])
        shadows = self._recorder.shadows
        for part in parts_of(tensor):
            self._recorder.allocations.of(part).unused = True
            if part.dtype in _ID_DTYPES and not shadows.known([part]) and shadows.is_small(part):
                shadows.set(part, torch.ones((), device=CPU), [NO_PADDING])

    def _use(self, weights: list[torch.Tensor]) -> None:
        for part in stored_parts(weights):
            self._recorder.allocations.of(part).unused = False

    def has_reached(self, instance: object) -> bool:
        return self._swap.has(instance)

    def _reach_module(self, module: Module) -> None:
        """For one that is found only as it is used. It may also be the step's own."""
        if self._swap.has(module):
            return
        if not self._are_ours([*module.parameters(), *module.buffers()]):
            self.reach(module)

    def _change_module(
        self, change: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`.cuda()` and `.half()` replace its weights, which must not be the user's by then."""
        self._reach_module(module)
        return change(module, *args, **kwargs)

    def _call_module(
        self, call: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._reach_module(module)
        if not (place := self._places.get(id(module))):
            return call(module, *args, **kwargs)
        self._recorder.places.enter(place)
        try:
            return call(module, *args, **kwargs)
        finally:
            self._recorder.places.leave()

    def _are_ours(self, weights: list[torch.Tensor]) -> bool:
        """Whether they are tensors of the trace, as in a module that the step has made."""
        with unobserved():
            return all(map(self._recorder.allocations.has, stored_parts(weights)))

    def copy_of(self, value: Any) -> Any:
        """The copy that stands for a tensor which could not be exchanged where it is held."""
        if (clone := self._copies.get(value)) is not None:
            return clone
        if _is_plain_leaf(value) and not self._recorder.allocations.has(value):
            self.reach(value)
            return self._copies.of(value)
        return value

    def inputs(self, given: Any) -> Any:
        """Copies for one pass."""
        self.reach([leaf for leaf in torch.utils._pytree.tree_leaves(given) if lasts(leaf)])

        def is_shared(leaf: Any) -> bool:
            return lasts(leaf) or self._copies.get(leaf) is not None

        inputs = copy_inputs(given, self._input, is_shared)
        return tree_map(self.copy_of, inputs)

    def _input(self, tensor: torch.Tensor) -> torch.Tensor:
        shadows = self._recorder.shadows
        meta = shadows.to_meta(tensor, self._cast)
        if not (has_data(tensor) or meta.is_floating_point()) and shadows.is_small(meta):
            shadows.set(meta, torch.ones((), device=CPU))
            self._recorder.note(NO_PADDING)
        return meta

    @property
    def parameters(self) -> list[torch.Tensor]:
        """All that the program can reach."""
        return [each for group in self._groups for each in group if _is_parameter(each)]

    @property
    def has_lazy_weights(self) -> bool:
        return any(is_lazy(each) for group in self._groups for each in group)

    def has_cached_constants(self) -> bool:
        """Whether a module has kept a table that it made, such as one of positions."""
        places = (each for module in self._modules for each in (vars(module), module._buffers))
        held = [x for place in places for x in place.values() if type(x) is torch.Tensor]
        new = [x for x in held if x.is_meta and x.numel() > 1 and self._copies.get(x) is None]
        return any(self._recorder.shadows.known(parts_of(tensor)) for tensor in new)

    def used_weights(self) -> list[torch.Tensor]:
        """Parameters and buffers. A module of which any part runs is on the GPU as a whole."""
        allocations = self._recorder.allocations
        used: list[torch.Tensor] = []
        for group in self._groups:
            if not all(allocations.of(part).unused for part in stored_parts(group)):
                self._use(group)
                used += filter(self._is_held, group)
        return used

    def _is_held(self, weight: torch.Tensor) -> bool:
        """FSDP's gathered weights have memory only while they are in use."""
        parts = parts_of(weight)
        return any(part.untyped_storage().nbytes() or not part.numel() for part in parts)


def _is_plain_leaf(value: Any) -> bool:
    """Whether it is a parameter, or another tensor to which autograd would give a gradient."""
    if type(value) is not Parameter and not (type(value) is torch.Tensor and value.requires_grad):
        return False
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return bool(value.is_leaf and not wrapped and value.layout == torch.strided)


def _is_parameter(weight: torch.Tensor) -> bool:
    return not is_lazy(weight) and (weight.requires_grad or isinstance(weight, Parameter))


def stored_parts(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """The plain tensors that hold these weights, with the scales of quantised ones."""
    scales = tensors_in([quantised.scales_of(weight) for weight in weights])
    return [part for each in (*weights, *scales) for part in parts_of(each)]
