"""The dispatch mode that runs each operator on meta tensors, and keeps those with kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from latpred.errors import QueryError
from latpred.ops.aten.tensors import Tensor
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import COMMUNICATION
from latpred.workloads.torch.graph import OPTIMIZER, Access, Invocation, Node
from latpred.workloads.torch.tracing import (
    assumptions,
    collectives,
    live_calls,
    quantised,
    sparse,
)
from latpred.workloads.torch.tracing.allocations import Allocation, Allocations, Role
from latpred.workloads.torch.tracing.attention import FUSED_ATTENTION
from latpred.workloads.torch.tracing.callers import Line, calling_line
from latpred.workloads.torch.tracing.copies import is_wrapper
from latpred.workloads.torch.tracing.host import Host, Sides, on_gpu
from latpred.workloads.torch.tracing.meta_calls import MetaCalls
from latpred.workloads.torch.tracing.places import Places
from latpred.workloads.torch.tracing.shadows import CPU, META, Shadows, placed, tensors_in
from latpred.workloads.torch.tracing.streams import Stream, Streams

MAX_NODES = 200_000  # a step of a 405B model has about 20,000
_MAX_ASSUMED_TESTS = 2_000  # past this, a loop is waiting for one of them to come out true
_COMPILED = "What the program wraps in torch.compile is priced as compiled."

aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
# Operators that are priced as the operators that they call on CUDA.
_DECOMPOSED = collectives.DECOMPOSED | quantised.DECOMPOSED | sparse.DECOMPOSED


def _is_meta(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and not isinstance(tensor, FakeTensor)


class Recorder(TorchDispatchMode):
    def __init__(self, root: str, *, reads_masks: bool, assumes_scalars: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations = Allocations()
        self.shadows = Shadows(self.allocations, float_masks=reads_masks)
        self.host = Host(self.allocations, self.shadows)
        self.places, self.streams = Places(root), Streams()
        self.collectives = collectives.Collectives(self, Stream(self.streams, COMMUNICATION.name))
        self.stand_in: Callable[[Any, Any, Any], tuple[Kernel, ...] | None] = lambda *_: None
        self.sorted_parameters = 0  # by an optimizer, since the last node
        self._meta_calls = MetaCalls(self.shadows, self._assume)
        self._with_host: dict[int, Sides] = {}  # by the node's position
        self._notes: dict[str, dict[str, None]] = {}  # in order, with the places that assumed each
        self._reads_masks, self._assumes_scalars = reads_masks, assumes_scalars
        self._assumed_tests = 0
        self.true_tests: frozenset[Line] = frozenset()  # those without which the program fails
        self.last_test: Line | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The compiler is off for the whole trace, so no call needs to switch it off."""
        return False

    def note(self, text: str) -> None:
        self._notes.setdefault(text, {})

    def _assume(self, text: str) -> None:
        self._notes.setdefault(text, {})[self.places.current] = None

    @property
    def has_assumed(self) -> bool:
        return any(self._notes.values())

    @property
    def notes(self) -> list[str]:
        """Each once, however many modules it is about."""
        notes = []
        for text, places in self._notes.items():
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            notes.append(f"{next(iter(places))}{more}: {text}" if places else text)
        return notes

    def finish_pass(self) -> list[Node]:
        """What the GPU has run since the last call."""
        nodes, with_host = self.streams.nodes, self._with_host
        self.streams.nodes, self._with_host = [], {}
        computes = any(x.is_host_work and not x.only_moves for x in with_host.values())
        none_sent = all(x.target for x in with_host.values())
        self.host.settle(gpu_is_idle=len(with_host) == len(nodes) and computes and none_sent)
        settled = [on_gpu(x, with_host[at]) if at in with_host else x for at, x in enumerate(nodes)]
        if any(settled[at] is None and sides.is_heavy for at, sides in with_host.items()):
            self.note("The step also computes on the CPU, and that time is not counted.")
        return [node for node in settled if node is not None]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and its own calls come back here
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_MODE):  # DTensor is working out a result's shape
            return func(*args, **kwargs)
        # The backward pass arrives with the function modes on, which are for the program's calls.
        modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]  # type: ignore[no-untyped-call]
        try:
            with torch._C.DisableTorchFunctionSubclass():
                return self._dispatch(func, args, kwargs)
        finally:
            for mode in reversed(modes):
                _push_mode(mode)  # type: ignore[no-untyped-call]

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if live_calls.is_composite(func):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        inputs, name = tensors_in((args, kwargs)), func._schema.name
        if not inputs or not all(map(_is_meta, inputs)):
            if (result := self._on_host(func, inputs, args, kwargs)) is not NotImplemented:
                return result
            args, kwargs = tree_map_only(torch.Tensor, self._adopt, (args, kwargs))
            inputs = tensors_in((args, kwargs))
        if func.namespace in collectives.NAMESPACES:
            return self.collectives.run(func, args, kwargs)
        if any(tensor.is_sparse for tensor in inputs):
            return sparse.run(self, func, args, kwargs)
        if name in _DECOMPOSED:
            with self:
                if (result := _DECOMPOSED[name](*args, **kwargs)) is not NotImplemented:
                    return result
        if name == "aten::_pack_padded_sequence":
            return self._packed(*args)
        if name in sparse.MAKERS:
            return func(*args, **placed(func, kwargs, META))
        if func.is_view:
            return self._meta_calls.result(func, args, kwargs)
        return self._call(func, inputs, args, kwargs)

    def _call(self, func: Any, inputs: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        used = list(map(self.allocations.of, inputs))
        sides = self.host.sides(func, args, kwargs, inputs, used)
        result, waits = self._run(func, inputs, args, kwargs)
        mutated = live_calls.mutated_by(func, args, kwargs)
        fresh = [x for x in tensors_in(result) if x.is_meta and not any(x is y for y in mutated)]
        made = [each for each in map(self.allocations.of, fresh) if each not in used]
        if sides and sides.target:
            self.host.place(made, sides.target, pinned=sides.pinned)
        written = [*mutated, *fresh]
        if not waits and live_calls.is_free(func, inputs, written):
            for tensor in mutated:
                self.allocations.follow_resize(tensor.untyped_storage())
            if made and not mutated:
                self.shadows.clear_table(fresh[0])
            return result
        if not waits:
            self.shadows.follow(func, args, kwargs, inputs, written)
            assumptions.complete(self.shadows, func, args, kwargs, result)
        stand_in = self.stand_in(func, args, kwargs)
        if stand_in == ():  # its launches are recorded already, or it has none
            return result
        operands = live_calls.inputs_of(func, args, kwargs)
        call = Invocation(
            func._schema.name,
            live_calls.plain(operands, self._describer(func, operands)),
            tuple(map(live_calls.describe, written)),
            live_calls.count_flops(func, args, kwargs, result),
            pointwise=torch.Tag.pointwise in func.tags,
            stand_in=stand_in,
            tf32=live_calls.tf32_switch(func._schema.name, inputs),
        )
        reads = tuple(map(self._access, tensors_in(operands)))
        for tensor in mutated:
            self.allocations.overwrite(tensor)
        phase, writes = self.places.phase(inputs, used), tuple(map(self._access, written))
        for allocation in made if phase == OPTIMIZER else ():
            allocation.role = Role.UPDATE
        node = Node(phase, self._place(phase), call, reads, writes, waits, live_calls.draws(func))
        if sides:
            self._with_host[len(self.streams.nodes)] = sides
        self._record(node, used, on_host=sides is not None and sides.is_host_work)
        return result

    def _packed(self, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
        """Its second result stays on the host, where recurrent layers read it."""
        if not self.shadows.known([lengths]):
            raise assumptions.UnknownValue("the lengths of packed sequences")
        real = self._from_shadows(aten.clone.default, [lengths], (lengths,), {})
        data, sizes = aten._pack_padded_sequence(padded, real, batch_first)
        with self:
            return data.clone(), self.host.own(sizes)

    def record_launch(
        self,
        operator: str,
        reads: list[torch.Tensor],
        writes: list[torch.Tensor],
        stand_in: tuple[Kernel, ...] | None,
        stream: Stream | None = None,
    ) -> None:
        """A launch that is no call of torch's dispatcher, such as a Triton kernel's."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            reads, writes = list(map(self._adopt, reads)), list(map(self._adopt, writes))
            used = list(map(self.allocations.of, [*reads, *writes]))
            for allocation in used:
                if allocation.host:
                    allocation.host.whole.means_gpu = True
            read = tuple(map(self._access, reads))
            for tensor in writes:
                self.allocations.overwrite(tensor)
                self.allocations.of(tensor).shadow = None
            written, phase = tuple(map(self._access, writes)), self.places.phase(reads, used)
        if stand_in == ():
            return
        inputs, outputs = (tuple(x.view for x in each) for each in (read, written))
        call = Invocation(operator, inputs, outputs, stand_in=stand_in)
        self._record(Node(phase, self._place(phase), call, read, written), used, stream=stream)

    def _place(self, phase: str) -> str:
        return OPTIMIZER if phase == OPTIMIZER else self.places.current

    def _adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Constants, and tensors that the program got from elsewhere, arrive with their data."""
        return tensor if _is_meta(tensor) else self.host.adopt(tensor)

    def _on_host(self, func: Any, inputs: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        """The real result of a call that need not involve the GPU, or else NotImplemented."""
        if func is aten.lift_fresh.default:
            return self.host.own(func(*args))
        if func.is_view:
            return func(*args, **kwargs)
        if kwargs.get("device", CPU) != CPU or func.namespace in collectives.NAMESPACES:
            return NotImplemented
        if inputs:
            if not self.host.can_compute(inputs, live_calls.mutated_by(func, args, kwargs)):
                return NotImplemented
            return self.host.own(func(*args, **kwargs))
        if func is aten.empty.memory_format and self.host.is_table(args[0], kwargs):
            return self.host.own(func(*args, **kwargs).zero_())
        if func.overloadpacket is aten.rand and list(args[0]) in ([], [1]):
            self._assume(assumptions.MEDIAN_DRAW)
            return self.host.own(torch.full(args[0], 0.5, device=CPU))
        if func.overloadpacket is aten.randint and list(args[-1]) in ([], [1]):
            self._assume(assumptions.MEDIAN_INTEGER)
            middle = sum(args[:-1]) // 2
            return self.host.own(
                torch.full(args[-1], middle, dtype=kwargs.get("dtype"), device=CPU)
            )
        return NotImplemented

    def _run(
        self, func: Any, inputs: list[torch.Tensor], args: Any, kwargs: Any
    ) -> tuple[Any, bool]:
        """The operator's result, and whether the host must wait for the GPU to have it."""
        to_host = func is aten._to_copy.default and kwargs.get("device") == CPU
        if to_host and self.shadows.known(inputs) and not args[0].requires_grad:  # as for tolist()
            return self.host.own(self._from_shadows(func, inputs, args, kwargs)), True
        try:
            return self._meta_calls.result(func, args, placed(func, kwargs, META)), False
        except RuntimeError as error:
            if not _NEEDS_VALUES & {*func.tags}:
                return self._meta_calls.result_despite(error, func, args, kwargs), False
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
            try:
                result, text = assumptions.largest_result(func, args, kwargs)
            except assumptions.UnknownValue as error:
                if not any(x.is_floating_point() for x in tensors_in(args)):
                    raise  # integers could be sizes
                return self._meta_calls.result_despite(error, func, args, kwargs)
        elif self._assumes_scalars and self._assumed_tests < _MAX_ASSUMED_TESTS:
            self._assumed_tests += 1
            result, text = assumptions.likely_scalar(func, args[0])
            if result is False:
                self.last_test = calling_line()
                if self.last_test in self.true_tests:
                    result, text = True, assumptions.CHECKS_PASS
        else:
            raise assumptions.UnknownValue(func.name())
        self._assume(text)
        return result

    def assumed_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor for one whose values the program reads, and the trace lacks."""
        value = self._assumed_result(aten._local_scalar_dense.default, (tensor,), {})
        return torch.full((), value, dtype=tensor.dtype, device=CPU).expand(tensor.shape)

    def _describer(self, func: Any, operands: list[Any]) -> Callable[[torch.Tensor], Tensor]:
        if not self._reads_masks or func is not FUSED_ATTENTION or operands[3] is None:
            return live_calls.describe
        mask, window = operands[3], self.shadows.causal_window(operands[3])
        return lambda x: live_calls.describe(x)._replace(
            causal_window=window if x is mask else None
        )

    def _record(
        self,
        node: Node,
        used: list[Allocation],
        *,
        stream: Stream | None = None,
        on_host: bool = False,
    ) -> None:
        if len(self.streams.nodes) >= MAX_NODES:
            raise QueryError(f"it launches more than {MAX_NODES:,} kernels, the most in a trace")
        for allocation in used:
            allocation.unused = False
        if self.places.is_compiled():
            node = node._replace(compiled=True)
            self.note(_COMPILED)
        if on_host:  # it takes no place in a stream, as it is most likely dropped
            self.streams.nodes.append(node)
            return
        stream = stream or self.streams.current
        for allocation in used:
            if allocation.arrives:
                stream.awaited.update(allocation.arrives)
                allocation.arrives = ()
        if self.sorted_parameters:
            node, self.sorted_parameters = node._replace(parameters=self.sorted_parameters), 0
        self.streams.launch(node, stream)

    def _access(self, tensor: torch.Tensor) -> Access:
        value = self.allocations.of(tensor).value
        return Access(value, live_calls.describe(tensor), int(tensor.storage_offset()))
