"""From a traced call to its kernels."""

from __future__ import annotations

import dataclasses
import functools

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.ops.aten import elementwise
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, find_rule, is_list, lower
from latpred.ops.query import Query, check_shape, query_work
from latpred.schedule.kernel import Kernel, as_op
from latpred.workloads.torch.graph import Graph, Invocation, Node
from latpred.workloads.torch.most_flops import most_flops

_UNKNOWN_WIDTH_BYTES = 1  # of the dtypes that have no entry: torch's 8-bit and packed ones
_FROM_BYTES = "Not modelled: a bandwidth estimate."
_FROM_FLOPS = "Not modelled: an estimate from its bytes, and its FLOPs in torch's registry."

Kernels = tuple[Kernel, ...]


def tf32_choice(gpu: GpuSpec, *, asked: bool) -> bool | None:
    """What to tell the rules: True if asked for, None as traced, False without TF32."""
    return (asked or None) if gpu.supports("tf32") else False


def from_match(found: Match) -> Kernel:
    assert found.dtype is not None
    kernel = as_op("", found.op, found.dtype, found.shape, found.stands_for)
    return kernel._replace(launches=found.launches, backend=found.sdpa or "")


@functools.lru_cache(maxsize=8192)
def kernels_of(call: Invocation, tf32: bool | None) -> Kernels:
    """Its kernels, whatever the call. `tf32` is as `ops.aten.registry.lower` takes it."""
    if call.stand_in is not None:
        return call.stand_in
    try:
        matches = _matches(call, tf32)
    except Unusable:
        return (estimate(call),)
    result_dtype = call.outputs[0].dtype if call.outputs else None
    matches = [found._replace(dtype=found.dtype or result_dtype) for found in matches]
    if all(found.has_modelled_dtype for found in matches):
        return tuple(map(from_match, matches))
    return (estimate(call)._replace(flops=sum(map(_flops, matches))),)


def kernels_of_node(node: Node, tf32: bool | None) -> Kernels:
    kernels = kernels_of(node.call, tf32)
    if node.quantised is None:
        return kernels
    return tuple(k._replace(dtype=node.quantised) if _is_linear(k) else k for k in kernels)


def with_quantised_linears(graph: Graph, dtype: str) -> Graph:
    """The same pass, with the weights of its linears, but for `lm_head`, in that dtype."""
    nodes, quantised = [], set()
    for node in graph.nodes:
        matrices = {read.value for read in node.reads if len(read.view.sizes) > 1}
        weights = matrices & graph.parameters if "lm_head" not in node.place else set()
        if weights and any(map(_is_linear, kernels_of(node.call, None))):
            quantised |= weights
            node = node._replace(quantised=dtype)
        nodes.append(node)
    stored_bytes = sum(
        weight.numel * DTYPES[dtype].element_bytes if value in quantised else bytes_of(weight)
        for value, weight in graph.weights.items()
    )
    return dataclasses.replace(graph, nodes=nodes, stored_bytes=stored_bytes)


def _is_linear(kernel: Kernel) -> bool:
    return kernel.op in OPS and "K" in OPS[kernel.op].field_names


def _matches(call: Invocation, tf32: bool | None) -> list[Match]:
    if call.pointwise and not find_rule(call.operator):
        named = {str(at): value for at, value in enumerate(call.args)}
        return [elementwise.pointwise(AtenCall(call.operator, named, (), call.outputs))]
    tf32 = call.tf32 if tf32 is None else tf32
    return lower(call.operator, call.args, outputs=call.outputs, tf32=tf32)


def _flops(found: Match) -> float:
    """The FLOPs of a product or a convolution in a dtype that no op of ours takes."""
    op = OPS[found.op]
    if op.kind == "elementwise":
        return 0.0
    query = Query(op.name, "", "fp32", check_shape(op, found.shape, "fp32"))
    return float(query_work(query).flops)


def tensors_of(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_of(item)] if is_list(value) else []


def bytes_of(tensor: Tensor) -> int:
    try:
        return tensor.bytes
    except Unusable:
        return tensor.stored_numel * _UNKNOWN_WIDTH_BYTES


def estimate(call: Invocation) -> Kernel:
    """A kernel for the roofline, from the call's bytes and any count of its FLOPs."""
    inputs, name = tensors_of(call.args), call.operator.removesuffix("_")
    first = (*call.outputs, *inputs, Tensor((), "fp32"))[0]
    moved = elementwise.moved_bytes(
        name.rpartition("::")[2],
        [bytes_of(tensor) for tensor in inputs],
        sum(map(bytes_of, call.outputs)),
        in_place=name != call.operator,
    )
    multiplied = [x for x in inputs if x.dtype in DTYPES and len(x.sizes) > 1]
    return Kernel(
        name="",
        op=name,
        dtype=max(multiplied, key=lambda x: x.numel).dtype if multiplied else first.dtype,
        shape=(("output", "x".join(map(str, first.sizes)) or "1"),),
        pricing="flops" if call.flops else "bandwidth",
        remark=_FROM_FLOPS if call.flops else _FROM_BYTES,
        flops=call.flops,
        bytes=float(moved),
        most_flops=0.0 if call.flops else most_flops(call.operator, inputs, call.outputs),
    )
