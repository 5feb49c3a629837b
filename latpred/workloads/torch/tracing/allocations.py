"""The allocations that are alive, as CUDA's allocator would count them."""

from __future__ import annotations

import dataclasses
import enum
import weakref
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import torch

_BLOCK_BYTES = 512  # the allocator rounds every request up to this


class Role(enum.Enum):
    GRADIENT = enum.auto()  # of a parameter
    STATE = enum.auto()  # an optimizer's
    UPDATE = enum.auto()  # computed from gradients, as their norm is


@dataclasses.dataclass(eq=False)
class HostGroup:
    """Tensors that the program put on the CPU, and computed from one another.

    On a machine without a GPU, "cpu" is also what a program calls its device. That shows when one
    of them meets a tensor of the GPU's, which CUDA would refuse, and then all were on the GPU.
    """

    means_gpu: bool = False
    crosses: bool = False  # whether the GPU sends or is sent any of them
    largest_bytes: int = 0
    merged_into: HostGroup | None = None

    @property
    def whole(self) -> HostGroup:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def absorb(self, other: HostGroup) -> None:
        ours, theirs = self.whole, other.whole
        if ours is not theirs:
            ours.crosses |= theirs.crosses
            ours.largest_bytes = max(ours.largest_bytes, theirs.largest_bytes)
            theirs.merged_into = ours


@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    bytes: int
    value: int  # the number of its present contents in the graph
    shadow: torch.UntypedStorage | None = None  # those contents, on the CPU, where they are known
    assumed: frozenset[str] = frozenset()  # what was assumed to know them
    unused: bool = False  # the program can reach it but has not, so it may be no part of the step
    role: Role | None = None
    host: HostGroup | None = None
    pinned: bool = False
    arrives: tuple[int, ...] = ()  # the events that end a collective which is writing it

    @property
    def on_host(self) -> bool:
        return self.host is not None and not self.host.whole.means_gpu


class Usage(NamedTuple):
    peak_bytes: int
    final_bytes: int
    at_peak: Counter[Role | None]  # bytes
    at_end: Counter[Role | None]


def _rounded(storage: torch.UntypedStorage) -> int:
    return -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES


def _by_role(changes: list[tuple[Allocation, int]]) -> Counter[Role | None]:
    held: Counter[Role | None] = Counter()
    for allocation, size in changes:
        held[allocation.role] += size
    return held


class Allocations:
    def __init__(self) -> None:
        self.value_bytes: list[int] = []
        self.overwrites: dict[int, int] = {}
        self._alive: dict[int, Allocation] = {}
        # Which allocations count is known only at the end, so their changes of size are kept.
        self._changes: list[tuple[Allocation, int]] = []

    def of(self, tensor: torch.Tensor) -> Allocation:
        """The tensor's allocation, which starts to count when it is first asked for."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._alive:
            size = _rounded(storage)
            self._alive[key] = Allocation(size, self._new_value(size))
            self._changes.append((self._alive[key], size))
            weakref.finalize(storage, self._free, key).atexit = False
        return self._alive[key]

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._alive

    def overwrite(self, tensor: torch.Tensor) -> None:
        self.follow_resize(tensor.untyped_storage())  # as `out=` may
        allocation = self.of(tensor)
        old, allocation.value = allocation.value, self._new_value(allocation.bytes)
        self.overwrites[allocation.value] = old

    def follow_resize(self, storage: torch.UntypedStorage) -> None:
        allocation, size = self._alive.get(storage._cdata), _rounded(storage)
        if allocation and allocation.bytes != size:
            self._changes.append((allocation, size - allocation.bytes))
            allocation.bytes, allocation.value = size, self._new_value(size)
            allocation.shadow = None

    def live_values(self) -> frozenset[int]:
        alive = list(self._alive.values())
        return frozenset(each.value for each in alive if each.bytes and not each.on_host)

    def reset_peak(self) -> None:
        self._changes = [(each, each.bytes) for each in list(self._alive.values())]

    def usage(self) -> Usage:
        changes = [(x, size) for x, size in list(self._changes) if not (x.unused or x.on_host)]
        levels = list(accumulate((size for _, size in changes), initial=0))
        peak_bytes = max(levels)
        at_peak = _by_role(changes[: levels.index(peak_bytes)])
        return Usage(peak_bytes, levels[-1], at_peak, _by_role(changes))

    def _new_value(self, size: int) -> int:
        self.value_bytes.append(size)
        return len(self.value_bytes) - 1

    def _free(self, key: int) -> None:
        allocation = self._alive.pop(key)
        allocation.shadow = None
        self._changes.append((allocation, -allocation.bytes))
