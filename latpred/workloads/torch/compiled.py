"""The launches of a step under `torch.compile`: its generated kernels, and the libraries'."""

from __future__ import annotations

from latpred.core.dtypes import DTYPES
from latpred.ops import OPS
from latpred.ops.aten.general import priced_dtype
from latpred.schedule.kernel import Kernel, as_op, with_shape
from latpred.workloads.torch.fusion import Fused, Plan
from latpred.workloads.torch.graph import OPTIMIZER, Node
from latpred.workloads.torch.launches import Launches, eager_launches, launches_of
from latpred.workloads.torch.lowering import Kernels, kernels_of_node
from latpred.workloads.torch.primitives import Kind

# The host's cost of a generated wrapper's call, relative to an eager operator's. A rule of thumb.
_CALL_COST = 0.5
_ALIGNMENT_BYTES = 16  # that cuBLAS's fast kernels need of a matrix's rows
_LEAST_PADDED_SIDE = 128  # of a GEMM that is bound by arithmetic, and so worth its padded copies
_KERNELS_PER_CONVOLUTION = 100  # a graph with fewer convolutions than this keeps its layout
_NAMED_OPERATORS = 6  # in a generated kernel's name


def compiled_launches(plan: Plan, tf32: bool | None) -> Launches:
    calls = [_call(fused, tf32) for fused in plan.kernels]
    convolutions = [dict(k.shape) for _, kernels in calls for k in kernels if _is_convolution(k)]
    # Inductor's decide_layout_opt: grouped convolutions, but for depthwise ones, are slower so.
    grouped = any(1 < int(shape["groups"]) < int(shape["c_in"]) for shape in convolutions)
    if not grouped and len(convolutions) * _KERNELS_PER_CONVOLUTION >= len(calls):
        calls = [(node, tuple(map(in_channels_last, kernels))) for node, kernels in calls]
    return [each for node, kernels in calls for each in _launches(node, kernels, tf32)]


def _is_convolution(kernel: Kernel) -> bool:
    return kernel.op in OPS and OPS[kernel.op].kind == "convolution"


def _launches(node: Node, kernels: Kernels, tf32: bool | None) -> Launches:
    if node.phase == OPTIMIZER or not node.compiled:
        return eager_launches(node, tf32)
    return launches_of(
        node, kernels if node.call.stand_in is None else node.call.stand_in, _CALL_COST
    )


def in_channels_last(kernel: Kernel) -> Kernel:
    has_layout = "channels_last" in dict(kernel.shape)
    return with_shape(kernel, channels_last=True) if has_layout else kernel


def _call(fused: Fused, tf32: bool | None) -> tuple[Node, Kernels]:
    """The node that stands for it in a breakdown, and its kernels."""
    node = max(fused.members, key=lambda member: member.kind is not Kind.MAP).node
    if fused.members[0].kind is Kind.LIBRARY:
        return node, _library_kernels(kernels_of_node(node, tf32))
    names = dict.fromkeys(x.node.call.operator.rpartition(":")[2].strip("_") for x in fused.members)
    operator = f"fused({', '.join(list(names)[:_NAMED_OPERATORS])})"
    return node._replace(call=node.call._replace(operator=operator)), (_generated(fused),)


def _streaming(dtype: str, numel: int, bytes_in: int, bytes_out: int) -> Kernel:
    shape = {"numel": numel, "bytes_in": bytes_in, "bytes_out": bytes_out}
    return as_op("", "elementwise", dtype, {**shape, "pattern": "contiguous"})


def _generated(fused: Fused) -> Kernel:
    """Triton knows every stride and dtype when it compiles, so any such loop is vectorised."""
    first = fused.members[0]
    dtype = priced_dtype(first.node.writes[0].view)
    kernel = _streaming(dtype, first.numel, fused.bytes_in, max(1, fused.bytes_out))
    # A reduction across blocks leaves partial results for a second, tiny kernel.
    return kernel._replace(launches=2 if first.kind is Kind.COLUMN else 1)


def _library_kernels(kernels: Kernels) -> Kernels:
    """The copies and the bias around a library's kernel go into the generated ones next to it."""
    main = [each for each in kernels if each.op != "elementwise"] or list(kernels)
    return tuple(part for each in main for part in _padded(each))


def _padded(gemm: Kernel) -> list[Kernel]:
    """Inductor's pad_mm copies the operands of a large, unaligned GEMM into aligned ones."""
    shape = dict(gemm.shape)
    if gemm.op != "gemm" or not DTYPES[gemm.dtype].tensor_cores:
        return [gemm]
    width = int(max(1, DTYPES[gemm.dtype].element_bytes))
    multiple = _ALIGNMENT_BYTES // width
    sides = {name: int(shape[name]) for name in "MNK"}
    contiguous = {"N", "M" if shape.get("layout") == "tn" else "K"}  # only these need aligning
    padded = {name: -(-sides[name] // multiple) * multiple for name in contiguous}
    odd = {name for name in contiguous if padded[name] != sides[name]}
    if not odd or min(sides.values()) < _LEAST_PADDED_SIDE:
        return [gemm]
    operands = [sides[a] * sides[b] for a, b in ("MK", "KN") if odd & {a, b}]
    dtype = "fp32" if width == 4 else "fp16"
    copies = [_streaming(dtype, n, n * width, n * width) for n in operands]
    return [with_shape(gemm, **padded), *copies]
