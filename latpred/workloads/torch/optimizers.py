"""The optimizers' kernels and memory, which follow from the parameters alone."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal, NamedTuple

from latpred.errors import QueryError, suggest
from latpred.ops.aten.optimizers import optimizer_step
from latpred.ops.aten.tensors import Tensor
from latpred.workloads.torch.graph import OPTIMIZER, Invocation, Node
from latpred.workloads.torch.launches import Launches, launches_of
from latpred.workloads.torch.lowering import from_match, kernels_of

# The host's costs, relative to an eager operator's. An optimizer runs outside any module and with
# autograd off, so its operators are cheaper. It also sorts each parameter and its state into lists.
_OPERATOR_COST = 0.6
_PARAMETER_COST = 0.5

# What AdamW's loop calls on each parameter, with the tensors that each call reads.
_LOOP = (
    *(("mul_", 1), ("lerp_", 2), ("mul_", 1), ("addcmul_", 2)),
    *(("sqrt", 1), ("div", 1), ("add_", 1), ("addcdiv_", 3)),
)


class Optimizer(NamedTuple):
    algorithm: str
    implementation: Literal["fused", "foreach", "loop"]
    states: int  # tensors that it keeps for each parameter


OPTIMIZERS = {
    "adamw_fused": Optimizer("adamw", "fused", states=2),
    "adamw": Optimizer("adamw", "foreach", states=2),
    "adamw_loop": Optimizer("adamw", "loop", states=2),
    "sgd_fused": Optimizer("sgd", "fused", states=1),
    "sgd": Optimizer("sgd", "foreach", states=1),
}


def check_optimizer(name: object) -> None:
    if name is not None and (not isinstance(name, str) or name not in OPTIMIZERS):
        raise QueryError(f"Unknown optimizer {name!r}. {suggest(name, OPTIMIZERS)}")


def optimizer_launches(name: str, parameters: list[Tensor]) -> Launches:
    optimizer = OPTIMIZERS[name]
    if optimizer.implementation == "loop":
        return [launch for parameter in parameters for launch in _loop_launches(parameter)]
    by_dtype = defaultdict(list)
    for parameter in parameters:
        by_dtype[parameter.dtype].append(parameter)
    node, launches = Node(OPTIMIZER, OPTIMIZER, Invocation(name, (), ())), []
    for group in by_dtype.values():
        fused = optimizer.implementation == "fused"
        kernel = from_match(optimizer_step(group, optimizer.algorithm, fused=fused))
        launches += launches_of(node, (kernel,), _PARAMETER_COST * len(group))
    return launches


def _loop_launches(parameter: Tensor) -> Launches:
    launches, cost = [], _OPERATOR_COST + _PARAMETER_COST / len(_LOOP)
    for name, reads in _LOOP:
        call = Invocation(f"aten::{name}", (parameter,) * reads, (parameter,))
        launches += launches_of(Node(OPTIMIZER, OPTIMIZER, call), kernels_of(call, None), cost)
    return launches


def state_bytes(name: str, parameters: list[Tensor]) -> int:
    return OPTIMIZERS[name].states * sum(parameter.bytes for parameter in parameters)


def scratch_bytes(name: str, parameters: list[Tensor]) -> int:
    """What a step allocates for a moment: unfused AdamW keeps its denominators."""
    optimizer, sizes = OPTIMIZERS[name], [parameter.bytes for parameter in parameters]
    if optimizer.algorithm != "adamw" or optimizer.implementation == "fused":
        return 0
    return sum(sizes) if optimizer.implementation == "foreach" else 2 * max(sizes, default=0)
