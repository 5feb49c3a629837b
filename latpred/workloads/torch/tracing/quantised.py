"""bitsandbytes' layers, as they are once `.cuda()` has quantised them, and its CUDA operators."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latpred.workloads.torch.tracing.shadows import META

_SCALES_PER_BLOCK = 256  # where the scales are quantised in turn
# bitsandbytes multiplies by packed weights for up to 8 to 128 rows, by card and shape.
_MOST_FUSED_ROWS = 32


def _empty(numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=META)


def quantise_as_on_cuda(module: torch.nn.Module) -> None:
    """Its parameters must be the trace's copies. Those that are quantised already stay so."""
    if not (bnb := sys.modules.get("bitsandbytes")):
        return
    weight: Any
    for weight in module._parameters.values():
        if isinstance(weight, bnb.nn.Params4bit) and not weight.bnb_quantized:
            _pack_4bit(weight, bnb.functional.QuantState)
        is_8bit = isinstance(weight, bnb.nn.Int8Params) and not weight.has_fp16_weights
        if is_8bit and weight.dtype != torch.int8:
            weight.CB = weight.data = torch.empty_like(weight, dtype=torch.int8)
            weight.SCB = _empty(len(weight))
        if is_8bit:  # the layer takes them from the weight when it first runs
            weight.row_scales = _empty(len(weight)) if weight.SCB is None else weight.SCB
    # The layer does this when it first runs.
    if isinstance(module, bnb.nn.Linear4bit) and module.bias is not None and module.compute_dtype:
        module.bias.data = module.bias.data.to(module.compute_dtype)


def _pack_4bit(weight: Any, state_class: Any) -> None:
    blocks, nested = math.ceil(weight.numel() / weight.blocksize), {}
    if weight.compress_statistics:
        scales = _empty(math.ceil(blocks / _SCALES_PER_BLOCK))
        inner = state_class(
            scales, code=_empty(256), blocksize=_SCALES_PER_BLOCK, dtype=scales.dtype
        )
        nested = {"offset": _empty(1)[0], "state2": inner}
    weight.quant_state = state_class(
        _empty(blocks, torch.uint8 if nested else torch.float32),
        shape=weight.shape,
        code=_empty(16),
        blocksize=weight.blocksize,
        quant_type=weight.quant_type,
        dtype=weight.dtype,
        **nested,
    )
    packed = math.ceil(weight.numel() / 2 / weight.quant_storage.itemsize)
    weight.data, weight.bnb_quantized = _empty(packed, weight.quant_storage).view(-1, 1), True


def scales_of(weight: Tensor) -> list[Any]:
    state = vars(weight).get("quant_state")
    inner = getattr(state, "state2", None)
    return [
        vars(weight).get("row_scales"),
        *(getattr(each, "absmax", None) for each in (state, inner)),
    ]


def logical(weight: Tensor) -> tuple[torch.dtype, int]:
    """The dtype and the number of the values that a weight stands for."""
    if state := vars(weight).get("quant_state"):
        compute_dtype = getattr(vars(weight).get("module"), "compute_dtype", None)
        return compute_dtype or state.dtype, math.prod(state.shape)
    return weight.dtype, weight.numel()


def _gemm_4bit(
    x: Tensor,
    packed: Tensor,
    shape: list[int],
    scales: Tensor,
    blocksize: int,
    kind: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Any:
    if math.prod(x.shape[:-1]) <= _MOST_FUSED_ROWS and not x.shape[-1] % blocksize:
        return NotImplemented
    ops = torch.ops.bitsandbytes
    if absmax_8bit is not None:
        nested = absmax_8bit, scales, absmax_code, _SCALES_PER_BLOCK, torch.float32
        scales = ops.dequantize_blockwise.default(*nested) + absmax_offset
    weight = ops.dequantize_4bit.default(packed, scales, blocksize, kind, shape, x.dtype)
    rows = x.reshape(-1, x.shape[-1])
    product = rows.mm(weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return product.view(*x.shape[:-1], shape[0])


def _int8_scaled_mm(
    a: Tensor, b: Tensor, of_rows: Tensor, of_columns: Tensor, bias: Any = None, dtype: Any = None
) -> Any:
    ops = torch.ops.bitsandbytes
    sums = ops.int8_linear_matmul.default(a, b)
    return ops.int8_mm_dequant.default(sums, of_rows, of_columns, dtype or torch.float16, bias)


def _int8_mixed_mm(x: Tensor, *operands: Any, **named: Any) -> Any:
    """No column is taken to hold an outlier: few do."""
    a, b, of_rows, of_columns, *optional = operands
    bias = optional[1] if len(optional) > 1 else named.get("bias")
    return _int8_scaled_mm(a, b, of_rows, of_columns, bias, x.dtype), x.new_empty(0)


def _int8_quantise(x: Tensor, threshold: float = 0.0) -> Any:
    if not threshold:
        return NotImplemented
    (x.abs() >= threshold).any().cpu()  # the search for outliers, which the host waits for
    values, scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant.default(x)
    return values, scales, x.new_empty(0, dtype=torch.int64)


def _int8_quantise_both_ways(x: Tensor, threshold: float = 0.0) -> Any:
    by_rows, of_rows, outliers = torch.ops.bitsandbytes.int8_vectorwise_quant.default(x, threshold)
    of_columns = x.abs().view(-1, x.shape[-1]).amax(0).float()
    by_columns = (x.mul(127.0) / of_columns).round().to(torch.int8)
    return by_rows, by_columns, of_rows, of_columns, outliers


DECOMPOSED: dict[str, Callable[..., Any]] = {
    "bitsandbytes::gemm_4bit": _gemm_4bit,
    "bitsandbytes::int8_scaled_mm": _int8_scaled_mm,
    "bitsandbytes::int8_mixed_scaled_mm": _int8_mixed_mm,
    "bitsandbytes::int8_vectorwise_quant": _int8_quantise,
    "bitsandbytes::int8_double_quant": _int8_quantise_both_ways,
}
