"""A trace's kernels, each given once to the call that it is a part of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from latpred.measurements.profiler import kernel_names
from latpred.measurements.profiler.events import KernelEvent
from latpred.measurements.profiler.trace import Operator, Trace
from latpred.ops.aten.registry import find_rule

NO_OPERATOR = "a kernel that no operator launched (a CUDA graph, or a call from outside torch)"

# A copy under one of these prepares an operand, and is no part of the op that asked for it.
_PREPARING = ("aten::clone", "aten::contiguous", "aten::to", "aten::_to_copy")
# Under a convolution, these add its bias or find the bias's gradient.
_BIAS_STEPS = ("aten::add_", "aten::sum")


class RecordedCall(NamedTuple):
    operator: Operator | None
    kernels: list[KernelEvent]
    # Why its kernels' sum is not the time of the whole call. Empty if it is.
    incomplete: str


def _owner(launcher: Operator, opened: Collection[str]) -> Operator:
    """The outermost operator with a rule that the launcher is a step of; failing one, itself."""
    owner: Operator | None = None
    for outer in launcher.callers():
        if owner and owner.name == "aten::copy_" and outer.name in _PREPARING:
            break
        if owner and owner.name in _BIAS_STEPS and "convolution" in outer.name:
            break
        rule = find_rule(outer.name)
        if not rule or rule.wrapper or (outer.name in opened and outer is not launcher):
            continue
        # Autocast records an op twice: outside with the dtypes before its casts, inside with
        # those after. An out-of-place op likewise copies, and then calls its in-place form.
        if not owner or owner.name.removesuffix("_") != outer.name.removesuffix("_"):
            owner = outer
    return owner or launcher


def calls(trace: Trace, opened: Collection[str] = ()) -> Iterator[RecordedCall]:
    """Each call that launched a kernel. The `opened` operators are taken as their steps."""
    kernels: dict[Operator | None, list[KernelEvent]] = defaultdict(list)
    for kernel in trace.kernels:
        launcher = trace.launcher(kernel)
        kernels[launcher and _owner(launcher, opened)].append(kernel)
    cut_short = {_owner(launcher, opened) for launcher in trace.launchers_of_lost_kernels()}
    for operator, own in kernels.items():
        incomplete = ""
        if operator is None:
            incomplete = NO_OPERATOR
        elif operator in cut_short:
            incomplete = kernel_names.LOST_KERNEL
        elif not all(kernel.duration_us for kernel in own):
            incomplete = "another kernel of the same call has no duration"
        yield RecordedCall(operator, own, incomplete)
