"""Where in a step a call is made: in which module, and in which phase."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

import torch

from latpred.workloads.torch.graph import BACKWARD, FORWARD, OPTIMIZER
from latpred.workloads.torch.tracing.allocations import Allocation, Role
from latpred.workloads.torch.tracing.callers import is_under_compile

_OUTSIDE_BACKWARD = -1  # autograd's id of no pass


class Places:
    """Which module is running, or in the backward pass, whose gradient is being computed."""

    def __init__(self, root: str) -> None:
        self._stack = [root]
        # Autograd numbers its nodes as it makes them: from which number on each place ran.
        self._starts, self._names = [0], [root]
        self._last = root
        # And from which number on the program was compiled, or was no longer.
        self._switches: list[int] = []
        # For each optimizer that is stepping, the backward pass from which it was called, if any.
        self._optimizers: list[int] = []

    def enter(self, place: str) -> None:
        self._stack.append(place)
        self._mark()

    def leave(self) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._starts.append(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]
        self._names.append(self._stack[-1])

    def enter_optimizer(self) -> None:
        self._optimizers.append(torch._C._current_graph_task_id())

    def leave_optimizer(self) -> None:
        self._optimizers.pop()

    @property
    def current(self) -> str:
        node = torch._C._current_autograd_node()
        if node is None or len(self._stack) > 1:  # checkpointing runs modules in the backward pass
            return self._stack[-1]
        if "AccumulateGrad" not in node.name():  # which has no number, and follows its producer
            self._last = self._names[bisect.bisect_right(self._starts, node._sequence_nr()) - 1]
        return self._last

    def is_compiled(self) -> bool:
        """A gradient is computed by compiled code where its forward call was."""
        if (node := torch._C._current_autograd_node()) is not None:
            numbered = "AccumulateGrad" not in node.name()
            return numbered and bisect.bisect_right(self._switches, node._sequence_nr()) % 2 == 1
        compiled = is_under_compile()
        if compiled != len(self._switches) % 2:  # this call's own node has its number already
            self._switches.append(torch.autograd._get_sequence_nr() - 1)
        return compiled

    def phase(self, inputs: Iterable[torch.Tensor], used: Iterable[Allocation]) -> str:
        """Whatever works on the finished gradients, as clipping does, goes with the optimizer."""
        task, records = torch._C._current_graph_task_id(), torch.is_grad_enabled()
        if self._optimizers and self._optimizers[-1] == task and not records:  # not in a closure
            return OPTIMIZER
        if task != _OUTSIDE_BACKWARD:
            return BACKWARD
        if len(self._stack) > 1 or (records and any(tensor.requires_grad for tensor in inputs)):
            return FORWARD
        updates = any(each.role in (Role.GRADIENT, Role.UPDATE) for each in used)
        return OPTIMIZER if updates else FORWARD
