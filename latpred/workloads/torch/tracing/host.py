"""Which tensors are in the host's memory, and the copies between it and the GPU's."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from latpred.schedule.kernel import Kernel
from latpred.workloads.torch.graph import Node
from latpred.workloads.torch.lowering import bytes_of
from latpred.workloads.torch.tracing.allocations import Allocation, Allocations, HostGroup
from latpred.workloads.torch.tracing.shadows import CPU, Shadows, has_data, tensors_in

aten = torch.ops.aten

_SMALL_BYTES = 1 << 15  # up to this size a tensor on the CPU is bookkeeping, not the step's work
_HEAVY_BYTES = 1 << 20  # from this size on, the CPU's work on it takes longer than a few launches
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


class Sides(NamedTuple):
    """Where a call reads and writes. None is the GPU."""

    source: HostGroup | None
    target: HostGroup | None
    only_moves: bool = False  # so that between equal devices it would not be called at all
    pinned: bool = False
    blocks: bool = False

    @property
    def is_host_work(self) -> bool:
        return self.source is not None and self.target is not None

    @property
    def is_heavy(self) -> bool:
        large = self.target is not None and self.target.whole.largest_bytes > _HEAVY_BYTES
        return large and _is_host(self.target) and not self.only_moves


def _is_host(group: HostGroup | None) -> bool:
    return group is not None and not group.whole.means_gpu


class Host:
    """The program's weights and inputs count as on the GPU, whatever their device."""

    def __init__(self, allocations: Allocations, shadows: Shadows) -> None:
        self._allocations, self._shadows = allocations, shadows
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._adopted: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]
        self._adopted = weakref.WeakKeyDictionary()
        self._groups: list[HostGroup] = []

    def own(self, result: Any) -> Any:
        """Real tensors that the step made, which it may therefore change."""
        self._made.update(tensor.untyped_storage() for tensor in tensors_in(result))
        return result

    def can_compute(self, inputs: list[torch.Tensor], mutated: list[torch.Tensor]) -> bool:
        """Whether a call is on small real tensors, and would change none of the user's."""
        real = all(has_data(x) and not self.is_stale(x) for x in inputs)
        small = all(tensor.nbytes <= _SMALL_BYTES for tensor in inputs)
        return real and small and all(x.untyped_storage() in self._made for x in mutated)

    def is_table(self, sizes: list[int], options: dict[str, Any]) -> bool:
        """Whether a new tensor may be one of lengths, which torch's C++ fills by its address."""
        plain = options.get("dtype") in (torch.int64, torch.int32) and not options.get("pin_memory")
        return plain and math.prod(sizes) * options["dtype"].itemsize <= _SMALL_BYTES

    def is_stale(self, tensor: torch.Tensor) -> bool:
        """Whether a real tensor has a meta copy, which alone shows what was written since."""
        return has_data(tensor) and tensor.untyped_storage() in self._adopted

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """A meta tensor for a real or a fake one. Views of one tensor get views of one copy."""
        storage = tensor.untyped_storage()
        if storage not in self._adopted:
            numel = storage.nbytes() // tensor.element_size()
            whole = tensor if tensor.numel() == numel else tensor.as_strided((numel,), (1,), 0)
            self._adopted[storage] = self._shadows.to_meta(
                whole, known=storage in self._made or None
            )
            if has_data(tensor) and tensor.device == CPU:
                self.place([self._allocations.of(self._adopted[storage])], self.new_group())
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return meta.set_(self._adopted[storage].untyped_storage(), *layout)

    def new_group(self) -> HostGroup:
        self._groups.append(HostGroup())
        return self._groups[-1]

    def place(self, made: list[Allocation], group: HostGroup, *, pinned: bool = False) -> None:
        for allocation in made:
            allocation.host, allocation.pinned = group, pinned
            group.whole.largest_bytes = max(group.whole.largest_bytes, allocation.bytes)

    def sides(
        self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], used: list[Allocation]
    ) -> Sides | None:
        """None for a call that is the GPU's alone. `used` are the allocations of its `inputs`."""
        device = kwargs.get("device")
        to_host = device == CPU or kwargs.get("pin_memory") or (device is None and not inputs)
        groups = [each.host if each.on_host else None for each in used]
        if not (to_host or any(groups)):
            return None
        if func is aten._to_copy.default and device is not None:
            target = (groups[0] or self.new_group()) if to_host else None
            waits = not kwargs.get("non_blocking")
            # torch pins the result of a copy to the host that does not block.
            pinned = used[0].pinned or (target is not None and not waits)
            same = kwargs.get("dtype") in (None, args[0].dtype)
            return self._crossing(Sides(groups[0], target, same, pinned, waits))
        if func is aten.copy_.default and not all(groups) and args[1].dim():
            pinned = used[0].pinned or used[1].pinned
            waits = not (args[2:] and args[2]) or (groups[0] is not None and not pinned)
            return self._crossing(Sides(groups[1], groups[0], pinned=pinned, blocks=waits))
        if device is not None and not to_host:  # as in zeros_like(x, device="cuda")
            return None
        if all(groups) or to_host:
            first, *others = [*filter(None, groups)] or [self.new_group()]
            for other in others:
                first.absorb(other)
            if func.overloadpacket in flop_registry:  # nobody leaves products to the CPU
                first.whole.means_gpu = True
            return Sides(first, first, pinned=bool(kwargs.get("pin_memory")))
        self._meet(func, args, inputs, groups)
        return None

    def _crossing(self, sides: Sides) -> Sides:
        if not sides.is_host_work:
            for group in filter(None, (sides.source, sides.target)):
                group.whole.crosses = True
        return sides

    def _meet(
        self, func: Any, args: Any, inputs: list[torch.Tensor], groups: list[HostGroup | None]
    ) -> None:
        """CUDA's operators take single numbers and indices from the host, and nothing else."""
        indices = tensors_in(args[1]) if func._schema.name in _INDEXING else []
        for tensor, group in zip(inputs, groups, strict=True):
            is_written = func._schema.is_mutable and tensor is inputs[0]
            if group and any(tensor is index for index in indices):
                group.whole.crosses = True
            elif group and (tensor.dim() or is_written):
                group.whole.means_gpu = True

    def settle(self, *, gpu_is_idle: bool) -> None:
        """Work was meant for the GPU if that has no other, or if it is large and goes nowhere."""
        for group in self._groups:
            if gpu_is_idle or (not group.crosses and group.largest_bytes > _SMALL_BYTES):
                group.means_gpu = True


def on_gpu(node: Node, sides: Sides) -> Node | None:
    """What the GPU does for a node that involved the host, once the groups are settled."""
    from_host, to_host = _is_host(sides.source), _is_host(sides.target)
    if from_host == to_host:
        return None if from_host or sides.only_moves else node
    moved = node.reads[-1].view if to_host else node.writes[0].view
    shape = ("direction", "to_host" if to_host else "to_gpu"), ("pinned", sides.pinned)
    remark = "Over PCIe, at a rate that is a rule of thumb."
    kernel = Kernel("", "host_copy", moved.dtype, shape, "link", remark, bytes=bytes_of(moved))
    return node._replace(
        call=node.call._replace(stand_in=(kernel,)),
        reads=node.reads[-1:] if to_host else (),
        writes=() if to_host else node.writes,
        waits=sides.blocks,
    )
