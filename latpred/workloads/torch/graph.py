"""What a trace of a torch module holds. It names no GPU, and reading it needs no torch."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from latpred.ops.aten.tensors import Tensor
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import COMPUTE

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"


def first_value(value: int, overwrites: dict[int, int]) -> int:
    """What its allocation held before any write in place."""
    while value in overwrites:
        value = overwrites[value]
    return value


class Access(NamedTuple):
    """A call's use of a value: the contents of one allocation, between two writes to it."""

    value: int
    view: Tensor
    offset: int  # of the view in the allocation, in elements


class Invocation(NamedTuple):
    """A call of an operator, as the rules of `ops.aten` take it. Equal calls cost the same."""

    operator: str
    args: tuple[Any, ...]
    outputs: tuple[Tensor, ...]
    flops: float = 0.0  # as torch counts them, for an operator with no rule
    pointwise: bool = False  # as torch tags it, for the same
    stand_in: tuple[Kernel, ...] | None = None  # its kernels, where no rule gives them
    tf32: bool | None = None  # torch's switch for it, where that was not at its default


class Node(NamedTuple):
    """A call that launches at least one kernel."""

    phase: str
    place: str  # the module that made it, or whose gradient it computes
    call: Invocation
    reads: tuple[Access, ...] = ()
    writes: tuple[Access, ...] = ()
    waits: bool = False  # the host needs its result, and so waits for the GPU
    random: bool = False
    quantised: str | None = None  # the dtype to price its linears in, in place of the traced one
    compiled: bool = False  # the program has wrapped it in torch.compile
    stream: str = COMPUTE.name
    after: tuple[int, ...] = ()  # the events of other streams that it waits for
    event: int | None = None  # that its end stands for
    then_awaits: tuple[int, ...] = ()  # the events that the host waits for after it
    parameters: int = 0  # that an optimizer sorted into lists before it

    @property
    def is_ordered(self) -> bool:
        """Whether another stream or the host depends on when it runs."""
        marked = self.after or self.then_awaits or self.event is not None
        return bool(self.waits or marked or self.stream != COMPUTE.name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Graph:
    name: str
    dtype: str  # that of most of the weights, or failing weights of the inputs
    tokens: int | None
    train: bool
    adds_optimizer: bool  # whether the step is still to be given an optimizer
    parameter_count: int
    autocast: str | None
    nodes: list[Node]
    # Those of a later micro-batch, which adds to gradients that exist. Empty if there is none.
    later_nodes: list[Node]
    value_bytes: list[int]  # the size of each value's allocation
    overwrites: dict[int, int]  # for a value written in place, the one that it replaced
    kept: frozenset[int]  # the values that outlive the step: weights, gradients and outputs
    weights: dict[int, Tensor]  # parameters and buffers, by value
    parameters: frozenset[int]
    trained: list[Tensor]  # the parameters that get a gradient
    # What an optimizer updates of each: all of it, or the rows of a sparse gradient.
    updated: list[Tensor]
    peak_bytes: int  # the most that eager tensors hold at once, without an added optimizer's
    final_bytes: int  # what they hold when the optimizer starts
    peak_gradient_bytes: int = 0  # the parameters' gradients within `peak_bytes`
    final_gradient_bytes: int = 0  # and within `final_bytes`
    own_state_bytes: int = 0  # the state of the program's own optimizers, within both
    notes: list[str]
    # What the weights take where they are kept in another format than they were traced in.
    stored_bytes: float | None = None
