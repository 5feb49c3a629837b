"""The allocations that are alive, as CUDA's allocator would count them."""

from __future__ import annotations

import dataclasses
import weakref

import torch

_BLOCK_BYTES = 512  # the allocator rounds every request up to this


@dataclasses.dataclass(eq=False)
class Allocation:
    bytes: int
    value: int  # the number of its present contents in the graph
    shadow: torch.UntypedStorage | None = None  # those contents, on the CPU, where they are known
    assumed: frozenset[str] = frozenset()  # what was assumed to know them


class Allocations:
    def __init__(self) -> None:
        self.live_bytes = self.peak_bytes = 0
        self.value_bytes: list[int] = []
        self.overwrites: dict[int, int] = {}
        self._alive: dict[int, Allocation] = {}

    def of(self, tensor: torch.Tensor) -> Allocation:
        """The tensor's allocation, which starts to count when it is first asked for."""
        storage = tensor.untyped_storage()
        key = int(storage._cdata)
        if key not in self._alive:
            size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
            self._alive[key] = Allocation(size, self._new_value(size))
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, key).atexit = False
        return self._alive[key]

    def overwrite(self, tensor: torch.Tensor) -> None:
        allocation = self.of(tensor)
        old, allocation.value = allocation.value, self._new_value(allocation.bytes)
        self.overwrites[allocation.value] = old

    def live_values(self) -> frozenset[int]:
        return frozenset(allocation.value for allocation in list(self._alive.values()))

    def _new_value(self, size: int) -> int:
        self.value_bytes.append(size)
        return len(self.value_bytes) - 1

    def _free(self, key: int) -> None:
        self.live_bytes -= self._alive.pop(key).bytes
