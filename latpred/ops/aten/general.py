"""The two general ops, which price a kernel by the bytes that it moves and how it walks them.

These are `elementwise` and `reduction`. Each function here describes one such kernel to a rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from latpred.core.dtypes import DTYPES
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable

MASK_BYTES = 1  # of a boolean
INDEX_BYTES = 8  # of an int64
_LONGEST_ROW = 32768  # that one block sums
_SPLIT_ROW_NUMEL = 8192  # of the part that each block takes of a longer one


def priced_dtype(tensor: Tensor) -> str:
    """Its dtype, or the floating one nearest in width: these kernels only move bytes."""
    if tensor.dtype in DTYPES and not DTYPES[tensor.dtype].quantised:
        return tensor.dtype
    return "fp32" if tensor.element_bytes >= 4 else "fp16"


def no_named_op(call: AtenCall) -> str:
    """Why a call that a general op prices cannot be stored as a measurement."""
    return f"{call.operator} is not an op that latpred models"


def one_integer(call: AtenCall, name: str) -> int:
    values = call.integers(name)
    if len(values) != 1:
        raise Unusable("inputs of an unexpected rank")
    return values[0]


def moving(
    call: AtenCall, pattern: str, like: Tensor, *, numel: int, bytes_in: int, bytes_out: int
) -> Match:
    """An `elementwise` kernel over `numel` values, in the dtype of `like`."""
    shape = {"numel": numel, "bytes_in": bytes_in, "bytes_out": bytes_out}
    return Match(
        "elementwise", priced_dtype(like), {**shape, "pattern": pattern}, general=no_named_op(call)
    )


def mapping(call: AtenCall, inputs: Sequence[Tensor], output: Tensor, pattern: str = "") -> Match:
    """A kernel that computes each value of `output` from the same place in `inputs`."""
    values = [tensor for tensor in inputs if tensor.dtype != "bool"]
    return moving(
        call,
        pattern or access_pattern(inputs, output),
        like=min(values or [output], key=lambda tensor: tensor.element_bytes),
        numel=output.numel,
        bytes_in=sum(tensor.bytes for tensor in inputs),
        bytes_out=output.numel * output.element_bytes,
    )


def access_pattern(inputs: Sequence[Tensor], output: Tensor) -> str:
    """Which loop torch's TensorIterator runs.

    It vectorises only where every operand has one dense layout and needs no conversion. Otherwise
    each thread works out its own offsets, which costs more than the bytes do.
    """
    if output.is_dense and all(tensor.axes == output.axes for tensor in inputs):
        dtypes = {tensor.dtype for tensor in [*inputs, output]} - {"bool"}
        return "cast" if len(dtypes) > 1 else "contiguous"
    whole = [tensor for tensor in inputs if tensor.stored_numel == output.numel]
    return "transposed" if any(x.innermost != output.innermost for x in whole) else "strided"


def copying(call: AtenCall, source: Tensor, target: Tensor) -> Match:
    pattern = access_pattern([source], target)
    if pattern == "contiguous":
        pattern = "memcpy" if source.dtype == target.dtype else "cast"
    return mapping(call, [source], target, pattern)._replace(dtype=priced_dtype(source))


def filling(call: AtenCall, target: Tensor) -> Match:
    return mapping(call, [], target)


def reducing(call: AtenCall, x: Tensor, dims: Sequence[int]) -> Match:
    """A `reduction` of `x` over `dims`, which are counted from the end (-1)."""
    reduced = math.prod(x.sizes[dim] for dim in set(dims))
    kept = x.numel // reduced
    along_rows = x.innermost is None or x.innermost in dims
    rows, hidden = (kept, reduced) if along_rows else (reduced, kept)
    # Where the rows are few and long, torch gives each to several blocks.
    parts = math.ceil(hidden / _SPLIT_ROW_NUMEL) if along_rows and hidden > _LONGEST_ROW else 1
    shape = {"rows": rows * parts, "hidden": math.ceil(hidden / parts)}
    return Match(
        "reduction",
        priced_dtype(x),
        {**shape, "over": "hidden" if along_rows else "rows"},
        general=no_named_op(call),
        # Blocks that share an output first clear a semaphore.
        launches=1 if along_rows and parts == 1 else 2,
    )
