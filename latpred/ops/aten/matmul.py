"""Matrix products."""

from __future__ import annotations

import math
import re

from latpred.core.dtypes import DTYPES
from latpred.ops.aten.general import copying
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, is_list, rule

# cuBLAS is column-major, so its kernels' names give our layout backwards: TN is our nt.
_KERNEL_LAYOUT = re.compile(r"_(nn|nt|tn)(?:[nt]$|_|$)", re.IGNORECASE)
_USUAL_LAYOUT = {"gemm": "nt", "bmm": "nn"}


def _order(matrix: Tensor) -> str | None:
    """BLAS's letter for how it is stored: n by rows, t by columns; None if it must be copied."""
    (*_, rows, columns), (*_, row_step, column_step) = matrix.sizes, matrix.steps
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return "n"
    if (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1):
        return "t"
    return None


def _layout(call: AtenCall, op: str) -> str:
    a, b = call.tensor("a"), call.tensor("b")
    if a.strides is None or b.strides is None:
        named = next(filter(None, map(_KERNEL_LAYOUT.search, call.kernels)), None)
        return named[1][::-1].lower() if named else _USUAL_LAYOUT[op]
    layout = (_order(a) or "n") + (_order(b) or "n")
    # With both transposed, the product is the transpose of a plain one.
    return "nn" if layout == "tt" else layout


def _dtype(call: AtenCall, *names: str) -> str | None:
    dtype = call.dtype(*names)
    return "tf32" if dtype == "fp32" and call.tf32 else dtype


def _product(call: AtenCall, op: str, rank: int) -> Match:
    (*_, m, k), (*_, depth, n) = call.tensor("a", rank).sizes, call.tensor("b", rank).sizes
    if k != depth:
        raise Unusable("inner sizes that are 0 or differ")
    return Match(op, _dtype(call, "a", "b"), {"M": m, "N": n, "K": k, "layout": _layout(call, op)})


def _operand_copies(call: AtenCall) -> list[Match]:
    """cuBLAS takes only a matrix whose rows or columns are contiguous."""
    strided = [x for x in map(call.tensor, "ab") if _order(x) is None]
    return [copying(call, x, Tensor(x.sizes, x.dtype)) for x in strided]


def _gemm(call: AtenCall) -> Match:
    gemm = _product(call, "gemm", rank=2)
    gemm.shape["bias"] = call.has("bias")
    if gemm.dtype in DTYPES and DTYPES[gemm.dtype].quantised:
        gemm.shape["quantize_input"] = False
    # torch.compile passes a true bias expanded to [M, N], with a stride of zero.
    if call.has("bias") and call.tensor("bias").stored_numel not in (1, gemm.shape["N"]):
        return gemm._replace(stands_for="a GEMM that adds a whole matrix, not a bias")
    return gemm


@rule("aten::mm(a, b)", "aten::addmm(bias, a, b)", "aten::_int_mm(a, b)")
def mm(call: AtenCall) -> list[Match]:
    return [_gemm(call), *_operand_copies(call)]


@rule("aten::_addmm_activation(bias, a, b)")
def addmm_activation(call: AtenCall) -> Match:
    return _gemm(call)._replace(stands_for="a GEMM that applies an activation to its result")


@rule("aten::mv(a, b)", "aten::addmv(_, a, b)")
def mv(call: AtenCall) -> Match:
    (n, k), _ = call.tensor("a", 2).sizes, call.tensor("b", 1)
    return Match("gemm", call.dtype("a", "b"), {"M": 1, "N": n, "K": k}, "a matrix times a vector")


@rule("aten::linear(input, weight, bias)", wrapper=True)
def linear(call: AtenCall) -> Match:
    (*tokens, k), (*outputs, depth) = (call.tensor(x).sizes or (0,) for x in ("input", "weight"))
    if not 0 < k == depth:
        raise Unusable("inner sizes that are 0 or differ")
    sizes = {"M": math.prod(tokens), "N": math.prod(outputs), "K": k}
    dtype = _dtype(call, "input", "weight")
    return Match("gemm", dtype, {**sizes, "layout": "nt", "bias": call.has("bias")})


@rule("aten::_scaled_mm(a, b, scale_a, _, bias)")
@rule("aten::_scaled_mm_v2(a, b, scale_a, _, _, _, _, _, bias)")
def scaled_mm(call: AtenCall) -> Match:
    gemm, blocks = _gemm(call), "a block-scaled GEMM"
    if gemm.dtype != "fp8":  # packed 4-bit values, whose K is not the tensor's
        raise Unusable(blocks)
    listed = is_list(call.args.get("scale_a"))
    scale = call.tensors("scale_a")[0] if listed else call.tensor("scale_a")
    by_tensor_or_row = scale.numel in (1, gemm.shape["M"])
    return gemm if by_tensor_or_row else gemm._replace(stands_for=blocks)


def _by_packed_weights(call: AtenCall, dtype: str, columns: int, stands_for: str = "") -> Match:
    x = call.tensor("x")
    if not x.sizes or columns < 1:
        raise Unusable("inputs of an unexpected rank")
    shape = {"M": x.numel // x.sizes[-1], "N": columns, "K": x.sizes[-1]}
    return Match("gemm", dtype, {**shape}, stands_for)


@rule("bitsandbytes::gemm_4bit(x, _, shape)", "bitsandbytes::gemv_4bit(x, _, shape)")
def bitsandbytes_4bit(call: AtenCall) -> Match:
    return _by_packed_weights(
        call, "int4", next(iter(call.integers("shape")), 0), "bitsandbytes' 4-bit product"
    )


@rule("aten::_weight_int4pack_mm(x, _, _, scales)")
def int4_mm(call: AtenCall) -> Match:
    return _by_packed_weights(
        call, "int4", call.tensor("scales", 3).sizes[1], "torch's 4-bit product"
    )


@rule("bitsandbytes::int8_linear_matmul(x, weight)")
def bitsandbytes_int8(call: AtenCall) -> Match:
    gemm = _by_packed_weights(call, "int8", call.tensor("weight", 2).sizes[0])
    return gemm._replace(shape=gemm.shape | {"quantize_input": False})


@rule("aten::bmm(a, b)", "aten::baddbmm(addend, a, b)")
def bmm(call: AtenCall) -> list[Match]:
    product = _product(call, "bmm", rank=3)
    product = product._replace(
        shape={"bs": call.tensor("a").sizes[0], **product.shape},
        stands_for="a batched GEMM that adds a tensor" if call.has("addend") else "",
    )
    return [product, *_operand_copies(call)]


@rule("aten::_grouped_mm(a, b, ends)", "aten::_scaled_grouped_mm(a, b, _, _, ends)")
def grouped_mm(call: AtenCall) -> Match:
    """How the rows fall into groups is data, so the call is never a measurement."""
    a, b = call.tensor("a"), call.tensor("b")
    if {len(a.sizes), len(b.sizes)} - {2, 3}:
        raise Unusable("inputs of an unexpected rank")
    (*_, m, k), n = a.sizes, b.sizes[-1]
    if len(a.sizes) == len(b.sizes) == 3:
        shape = {"groups": a.sizes[0], "M": a.sizes[0] * m, "N": n, "K": k}
    elif len(b.sizes) == 3:
        shape = {"groups": b.sizes[0], "M": m, "N": n, "K": k}
    elif len(a.sizes) == 3:
        shape = {"groups": a.sizes[0], "M": n, "N": m, "K": k}
    else:  # the weights' gradient, which does the forward pass's work on the same three tensors
        shape = {"groups": call.tensor("ends").numel, "M": k, "N": m, "K": n}
    even = "a grouped GEMM with evenly spread rows"
    return Match("grouped_gemm", call.dtype("a"), {**shape}, even, launches=2)
