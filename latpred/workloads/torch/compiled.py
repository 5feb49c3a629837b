"""The calls of a step under `torch.compile`: its generated kernels, and the libraries'."""

from __future__ import annotations

from latpred.core.dtypes import DTYPES
from latpred.ops.aten.general import priced_dtype
from latpred.schedule.kernel import Kernel, as_op, with_shape
from latpred.workloads.torch.fusion import Fused, Plan
from latpred.workloads.torch.launches import HostCall, host_cost
from latpred.workloads.torch.lowering import Lowered, kernels_of
from latpred.workloads.torch.primitives import Kind

# The host's cost of a generated wrapper's call, relative to an eager operator's. A rule of thumb.
_CALL_COST = 0.5
_ALIGNMENT_BYTES = 16  # that cuBLAS's fast kernels need of a matrix's rows
_LEAST_PADDED_SIDE = 128  # of a GEMM that is bound by arithmetic, and so worth its padded copies
_KERNELS_PER_CONVOLUTION = 100  # a graph with fewer convolutions than this keeps its layout
_NAMED_OPERATORS = 6  # in a generated kernel's name


def compiled_calls(plan: Plan, tf32: bool | None) -> list[HostCall]:
    calls = [_call(fused, tf32) for fused in plan.kernels]
    convolutions = [dict(k.shape) for call in calls for k, _ in call.kernels if k.op == "conv2d"]
    # Inductor's decide_layout_opt: grouped convolutions, but for depthwise ones, are slower so.
    grouped = any(1 < int(shape["groups"]) < int(shape["c_in"]) for shape in convolutions)
    if grouped or len(convolutions) * _KERNELS_PER_CONVOLUTION < len(calls):
        return calls
    return [call._replace(kernels=in_channels_last(call.kernels)) for call in calls]


def in_channels_last(kernels: tuple[Lowered, ...]) -> tuple[Lowered, ...]:
    return tuple(
        each._replace(kernel=with_shape(each.kernel, channels_last=True))
        if "channels_last" in dict(each.kernel.shape)
        else each
        for each in kernels
    )


def _call(fused: Fused, tf32: bool | None) -> HostCall:
    node = max(fused.members, key=lambda member: member.kind is not Kind.MAP).node
    if fused.members[0].kind is Kind.LIBRARY:
        operator, kernels = node.call.operator, _library_kernels(kernels_of(node.call, tf32))
    else:
        names = dict.fromkeys(
            x.node.call.operator.rpartition(":")[2].strip("_") for x in fused.members
        )
        operator = f"fused({', '.join(list(names)[:_NAMED_OPERATORS])})"
        kernels = (_generated(fused),)
    cost = host_cost(kernels, first=_CALL_COST)
    return HostCall(node.phase, node.place, operator, kernels, cost, node.waits)


def _streaming(dtype: str, numel: int, bytes_in: int, bytes_out: int) -> Kernel:
    shape = {"numel": numel, "bytes_in": bytes_in, "bytes_out": bytes_out}
    return as_op("", "elementwise", dtype, {**shape, "pattern": "contiguous"}, "")


def _generated(fused: Fused) -> Lowered:
    """Triton knows every stride and dtype when it compiles, so any such loop is vectorised."""
    first = fused.members[0]
    dtype = priced_dtype(first.node.writes[0].view)
    kernel = _streaming(dtype, first.numel, fused.bytes_in, max(1, fused.bytes_out))
    # A reduction across blocks leaves partial results for a second, tiny kernel.
    return Lowered(kernel, launches=2 if first.kind is Kind.COLUMN else 1)


def _library_kernels(kernels: tuple[Lowered, ...]) -> tuple[Lowered, ...]:
    """The copies and the bias around a library's kernel go into the generated ones next to it."""
    main = [each for each in kernels if each.kernel.op != "elementwise"] or list(kernels)
    return tuple(part for each in main for part in _padded(each))


def _padded(lowered: Lowered) -> list[Lowered]:
    """Inductor's pad_mm copies the operands of a large, unaligned GEMM into aligned ones."""
    gemm, shape = lowered.kernel, dict(lowered.kernel.shape)
    if gemm.op != "gemm" or not DTYPES[gemm.dtype].tensor_cores:
        return [lowered]
    width = int(max(1, DTYPES[gemm.dtype].element_bytes))
    multiple = _ALIGNMENT_BYTES // width
    sides = {name: int(shape[name]) for name in "MNK"}
    contiguous = {"N", "M" if shape.get("layout") == "tn" else "K"}  # only these need aligning
    padded = {name: -(-sides[name] // multiple) * multiple for name in contiguous}
    odd = {name for name in contiguous if padded[name] != sides[name]}
    if not odd or min(sides.values()) < _LEAST_PADDED_SIDE:
        return [lowered]
    operands = [sides[a] * sides[b] for a, b in ("MK", "KN") if odd & {a, b}]
    dtype = "fp32" if width == 4 else "fp16"
    copies = [Lowered(_streaming(dtype, n, n * width, n * width)) for n in operands]
    return [lowered._replace(kernel=with_shape(gemm, **padded)), *copies]
