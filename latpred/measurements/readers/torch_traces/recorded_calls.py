"""Which of our ops a traced call ran: its recorded inputs go through the rules of `ops.aten`."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Sequence
from typing import Any

from latpred.core.dtypes import find_dtype
from latpred.measurements.profiler import events as kineto
from latpred.measurements.profiler import kernel_names, symbols
from latpred.measurements.profiler.trace import Inputs
from latpred.ops.aten.registry import Match, Tensor, Unusable, find_rule, lower

_NOT_A_TENSOR = ("", "Scalar", "ScalarList", "GenericList", "TensorList")
_MAX_VALUE_CHARS = 200
_MAX_RANK = 64  # torch's own limit
# Operators with no rule whose names tell why.
_REASONS = {
    "^triton_": "a kernel fused by torch.compile, whose op is not recorded",
    "vllm::(unified_attention|moe_forward|fused_moe)": "{} does not record its whole shape",
}


def arguments(inputs: Inputs) -> list[Any]:
    """An operator's recorded inputs, as `Tensor`s, lists of them and plain values."""
    columns = map(_as_list, (inputs.sizes, inputs.types, inputs.values, inputs.strides))
    return list(itertools.starmap(_argument, itertools.zip_longest(*columns)))


def first_dtype(inputs: Inputs) -> str | None:
    return next((x.dtype for x in arguments(inputs) if isinstance(x, Tensor)), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _tensor(dims: Any, type_name: Any, strides: Any) -> Tensor:
    sizes, steps = (tuple(kineto.whole(n) or 0 for n in _as_list(x)) for x in (dims, strides))
    if len(sizes) > _MAX_RANK:
        raise Unusable("inputs of an unexpected rank")
    dtype = find_dtype(type_name) or str(type_name or "unrecorded")
    return Tensor(sizes, dtype, steps if len(steps) == len(sizes) else None)


def _argument(dims: Any, type_name: Any, value: Any, strides: Any) -> Any:
    if type_name == "TensorList":  # whose dtypes are not recorded
        each = itertools.zip_longest(_as_list(dims), _as_list(strides))
        return [_tensor(sizes, None, steps) for sizes, steps in each if sizes is not None]
    if isinstance(dims, list) and (dims or (type_name or "") not in _NOT_A_TENSOR):
        return _tensor(dims, type_name, strides)
    text = "" if value is None else str(value)[:_MAX_VALUE_CHARS]
    try:
        return ast.literal_eval(text.title()) if text else None
    except (ValueError, SyntaxError, TypeError):
        return text


def matches(operator: str, inputs: Inputs, kernels: Sequence[str]) -> list[Match]:
    """The ops that these kernels of the call ran. Raises `Unusable`, with the reason, if unknown.

    A rule also lists the copies and the bias that torch runs around a named op. A trace records
    those as calls of their own, or as memcpys, so they are left out here.
    """
    if symbols.communicates(operator):
        raise Unusable("a collective, whose time includes waiting for the other ranks")
    if not find_rule(operator):
        reasons = (why for pattern, why in _REASONS.items() if re.search(pattern, operator))
        raise Unusable(next(reasons, "{} is not an op that latpred models").format(operator))
    used_tf32 = kernel_names.TF32 in map(kernel_names.dtype, kernels)
    found = lower(operator, arguments(inputs), kernels, tf32=used_tf32)
    if named := [each for each in found if not each.general]:
        if kernel_names.only_helpers(named[0].op, kernels):
            raise Unusable(kernel_names.LOST_KERNEL)
        return named
    return [each for each in found if each.shape.get("pattern") != "memcpy"] or found


def to_rows(operator: str, inputs: Inputs, kernels: Sequence[str]) -> list[dict[str, Any]] | str:
    """Each op of the call with its dtype and shape, or why the call measures none of our ops."""
    try:
        found = matches(operator, inputs, kernels)
    except Unusable as error:
        return str(error)
    for each in found:
        if each.general or each.stands_for or not each.has_modelled_dtype:
            return each.general or each.stands_for or f"dtype {each.dtype}"
    return [
        {"op": each.op, "dtype": each.dtype, **each.shape, "backend": each.backend}
        for each in found
    ]
