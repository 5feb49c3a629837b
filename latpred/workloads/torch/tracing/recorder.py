"""The dispatch mode that runs each operator on meta tensors, and keeps those with kernels."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from latpred.errors import QueryError
from latpred.ops.aten.tensors import Tensor
from latpred.schedule.kernel import Kernel
from latpred.workloads.torch.graph import BACKWARD, FORWARD, Access, Invocation, Node
from latpred.workloads.torch.tracing import assumptions, live_calls
from latpred.workloads.torch.tracing.allocations import Allocations
from latpred.workloads.torch.tracing.composites import FUSED_ATTENTION
from latpred.workloads.torch.tracing.results import result_of
from latpred.workloads.torch.tracing.shadows import CPU, META, Shadows, has_data, placed, tensors_in

MAX_NODES = 200_000  # a step of a 405B model has about 20,000
_MAX_ASSUMED_TESTS = 2_000  # past this, a loop is waiting for one of them to come out true

aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _is_plain_meta(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _phase() -> str:
    return FORWARD if torch._C._current_graph_task_id() == -1 else BACKWARD


class Places:
    """Which module is running, or in the backward pass, whose gradient is being computed."""

    def __init__(self, root: str) -> None:
        self._stack = [root]
        # Autograd numbers its nodes as it makes them: from which number on each place ran.
        self._starts, self._names = [0], [root]
        self._last = root

    def enter(self, place: str, *_: object) -> None:
        self._stack.append(place)
        self._mark()

    def leave(self, *_: object) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._starts.append(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]
        self._names.append(self._stack[-1])

    @property
    def current(self) -> str:
        node = torch._C._current_autograd_node()
        if node is None or len(self._stack) > 1:  # checkpointing runs modules in the backward pass
            return self._stack[-1]
        if "AccumulateGrad" not in node.name():  # which has no number, and follows its producer
            self._last = self._names[bisect.bisect_right(self._starts, node._sequence_nr()) - 1]
        return self._last


class Recorder(TorchDispatchMode):
    def __init__(self, root: str, *, reads_masks: bool, assumes_scalars: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations = Allocations()
        self.shadows = Shadows(self.allocations, float_masks=reads_masks)
        self.places = Places(root)
        self.nodes: list[Node] = []
        self._notes: dict[str, dict[str, None]] = {}  # in order, with the places that assumed each
        self._reads_masks, self._assumes_scalars = reads_masks, assumes_scalars
        self._assumed_tests = 0
        self.stand_in: Callable[[Any, Any, Any], tuple[Kernel, ...] | None] = lambda *_: None

    def note(self, text: str) -> None:
        self._notes.setdefault(text, {})

    def _assume(self, text: str) -> None:
        self._notes.setdefault(text, {})[self.places.current] = None

    @property
    def notes(self) -> list[str]:
        """Each once, however many modules it is about."""
        notes = []
        for text, places in self._notes.items():
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            notes.append(f"{next(iter(places))}{more}: {text}" if places else text)
        return notes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        if not inputs or not all(map(_is_plain_meta, inputs)):
            if self._runs_on_host(func, inputs, args, kwargs):
                return self._on_host(func, args, kwargs)
            args, kwargs = tree_map_only(torch.Tensor, self._adopt, (args, kwargs))
            inputs = tensors_in((args, kwargs))
        result, waits = self._run(func, inputs, args, kwargs)
        mutated = live_calls.mutated_by(func, args, kwargs)
        fresh = [x for x in tensors_in(result) if x.is_meta and not any(x is y for y in mutated)]
        written = [*mutated, *fresh]
        for tensor in fresh:
            self.allocations.of(tensor)
        if not waits and live_calls.is_free(func, inputs, written):
            return result
        if not waits:
            self.shadows.follow(func, args, kwargs, written)
            assumptions.choose_evenly(self.shadows, func, args, kwargs, result)
        operands = live_calls.inputs_of(func, args, kwargs)
        call = Invocation(
            func._schema.name,
            live_calls.plain(operands, self._describer(func, operands)),
            tuple(map(live_calls.describe, written)),
            live_calls.count_flops(func, args, kwargs, result),
            pointwise=torch.Tag.pointwise in func.tags,
            stand_in=self.stand_in(func, args, kwargs),
        )
        reads = tuple(map(self._access, tensors_in(operands)))
        for tensor in mutated:
            self.allocations.overwrite(tensor)
        writes = tuple(map(self._access, written))
        random = torch.Tag.nondeterministic_seeded in func.tags
        self._record(
            Node(_phase(), self.places.current, call, reads, writes, waits=waits, random=random)
        )
        return result

    def record_launch(
        self,
        operator: str,
        reads: list[torch.Tensor],
        writes: list[torch.Tensor],
        stand_in: tuple[Kernel, ...] | None,
    ) -> None:
        """A launch that is no call of torch's dispatcher, such as a Triton kernel's."""
        read = tuple(self._access(self._adopt(x)) for x in reads)
        writes = list(map(self._adopt, writes))
        for tensor in writes:
            self.allocations.overwrite(tensor)
            self.allocations.of(tensor).shadow = None
        written = tuple(map(self._access, writes))
        inputs, outputs = (tuple(x.view for x in each) for each in (read, written))
        call = Invocation(operator, inputs, outputs, stand_in=stand_in)
        self._record(Node(_phase(), self.places.current, call, read, written))

    def _adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Tensors from outside the module, such as globals, arrive with their data."""
        return tensor if _is_plain_meta(tensor) else self.shadows.to_meta(tensor)

    def _runs_on_host(self, func: Any, inputs: list[torch.Tensor], args: Any, kwargs: Any) -> bool:
        """Views of outside tensors, and arithmetic on single numbers that never reach the GPU."""
        if func.is_view:
            return True
        if kwargs.get("device", CPU) != CPU or func._schema.is_mutable:
            return False
        if not inputs:
            return func.overloadpacket is aten.rand and list(args[0]) in ([], [1])
        return all(has_data(tensor) and tensor.numel() == 1 for tensor in inputs)

    def _on_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket is aten.rand:
            self._assume(assumptions.MEDIAN_DRAW)
            return torch.full(args[0], 0.5, device=CPU)
        return func(*args, **kwargs)

    def _run(
        self, func: Any, inputs: list[torch.Tensor], args: Any, kwargs: Any
    ) -> tuple[Any, bool]:
        """The operator's result, and whether the host must wait for the GPU to have it."""
        if func is aten._to_copy.default and kwargs.get("device") == CPU:
            if self.shadows.known(inputs):  # as for tolist()
                return self._from_shadows(func, inputs, args, kwargs), True
            self.note("A copy to the host is priced as one within the GPU; PCIe is slower.")
            return func(*args, **placed(func, kwargs, META)), True
        try:
            return result_of(func, args, placed(func, kwargs, META)), False
        except RuntimeError:
            if not _NEEDS_VALUES & {*func.tags}:
                raise
        # An indexed tensor's own values do not decide the shape.
        deciding = tensors_in(args[1]) if func is aten.index.Tensor else inputs
        if not self.shadows.known(deciding):
            return self._assumed_result(func, args, kwargs), True
        if not self.shadows.known(inputs):
            return self._indexed(args[0], args[1]), True
        result = self._from_shadows(func, inputs, args, kwargs)
        return tree_map_only(torch.Tensor, self.shadows.to_meta, result), True

    def _from_shadows(self, func: Any, inputs: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        for text in sorted(self.shadows.assumed(inputs)):
            self._assume(text)
        return self.shadows.compute(func, args, kwargs)

    def _indexed(self, x: torch.Tensor, indices: list[Any]) -> Any:
        """Unknown data, indexed by masks that are known."""
        positions: list[Any] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                found = self._from_shadows(aten.nonzero.default, [index], (index,), {})
                positions += found.to(META).unbind(1)
            else:
                positions.append(index)
        return aten.index.Tensor(x, positions)

    def _assumed_result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.dynamic_output_shape in func.tags:
            result, text = assumptions.largest_result(func, args, kwargs)
        elif self._assumes_scalars and self._assumed_tests < _MAX_ASSUMED_TESTS:
            self._assumed_tests += 1
            result, text = assumptions.likely_scalar(func, args[0])
        else:
            raise assumptions.UnknownValue(func.name())
        self._assume(text)
        return result

    def _describer(self, func: Any, operands: list[Any]) -> Callable[[torch.Tensor], Tensor]:
        if not self._reads_masks or func is not FUSED_ATTENTION or operands[3] is None:
            return live_calls.describe
        mask, window = operands[3], self.shadows.causal_window(operands[3])
        return lambda x: live_calls.describe(x)._replace(
            causal_window=window if x is mask else None
        )

    def _record(self, node: Node) -> None:
        if len(self.nodes) >= MAX_NODES:
            raise QueryError(f"it launches more than {MAX_NODES:,} kernels")
        self.nodes.append(node)

    def _access(self, tensor: torch.Tensor) -> Access:
        value = self.allocations.of(tensor).value
        return Access(value, live_calls.describe(tensor), int(tensor.storage_offset()))
