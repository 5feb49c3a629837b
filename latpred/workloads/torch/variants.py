"""The same step under changes that need another trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.step import TorchStep


class Program(NamedTuple):
    """All that a trace is made from."""

    module: Any  # or a function
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    settings: TraceSettings
    micro_batches: int


Retrace = Callable[[Program], Callable[[GpuSpec], TorchStep]]


class Variants:
    def __init__(
        self, program: Program, retrace: Retrace, stored_bytes: float | None = None
    ) -> None:
        self.program, self._retrace, self._stored_bytes = program, retrace, stored_bytes

    def with_stored_bytes(self, stored_bytes: float) -> Variants:
        """The same, with the weights kept in a format that is not traced."""
        return Variants(self.program, self._retrace, stored_bytes)
