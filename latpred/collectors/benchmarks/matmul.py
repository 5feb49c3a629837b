"""`gemm` on torch or Triton, `bmm` on torch.bmm, and `grouped_gemm` on torch._grouped_mm."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from latpred.collectors.benchmarks import base
from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact, spread
from latpred.collectors.benchmarks.entries.base import ALL_TILES, TRITON_BACKENDS
from latpred.core.dtypes import DTYPES
from latpred.ops.query import Query
from latpred.ops.triton_matmul import USUAL_CONFIGS

_CHECKED_ROWS = 24
_CHECKED_COLUMNS = 96
_CHECKED_BATCHES = 3


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    if query.op == "grouped_gemm":
        return _grouped_gemm(query, inputs)
    if DTYPES[query.dtype].quantised:
        return _scaled_gemm(query, inputs)
    benchmark = _bmm(query, inputs) if query.op == "bmm" else _gemm(query, inputs)
    if query.dtype == "tf32":
        return benchmark._replace(context=functools.partial(base.precision, query.dtype))
    return benchmark


def _operands(query: Query, inputs: RandomInputs, *batch: int) -> tuple[Tensor, Tensor]:
    """M x K and K x N. Each letter of the layout says whether one is stored as its transpose."""
    M, N, K, layout = (query.shape[name] for name in ("M", "N", "K", "layout"))

    def matrix(letter: str, rows: int, columns: int, std: float) -> Tensor:
        if letter == "n":
            return inputs.normal(*batch, rows, columns, std=std)
        return inputs.normal(*batch, columns, rows, std=std).mT

    # Outputs of unit size keep the bias visible to the check.
    return matrix(layout[0], M, K, std=1.0), matrix(layout[1], K, N, std=K**-0.5)


def _sampled(query: Query) -> tuple[list[int], list[int]]:
    """The rows and columns of the output to check."""
    return spread(query.shape["M"], _CHECKED_ROWS), spread(query.shape["N"], _CHECKED_COLUMNS)


def _gemm(query: Query, inputs: RandomInputs) -> Benchmark:
    left, right = _operands(query, inputs)
    offsets = inputs.normal(query.shape["N"]) if query.shape["bias"] else None
    rows, columns = _sampled(query)

    if query.backend in TRITON_BACKENDS:
        from latpred.collectors.benchmarks.triton_kernels import gemm

        few = gemm.configs(len(left), left.element_size())
        configs = USUAL_CONFIGS if query.backend == ALL_TILES else few
        variants = base.triton_variants(gemm.launch, configs, left, right.T, offsets)
    else:
        variants = [Variant(_product(query.shape["layout"], left, right, offsets), {})]

    def check(output: Tensor) -> None:
        expected = exact(left[rows]) @ exact(right.T[columns]).T
        if offsets is not None:
            expected += exact(offsets[columns])
        base.compare(output, output[rows][:, columns], expected, dtype=query.dtype)

    return Benchmark(variants, [left], check)


def _product(
    layout: str, left: Tensor, right: Tensor, offsets: Tensor | None
) -> Callable[[], Tensor]:
    if layout == "nt":
        weight = right.T
        return lambda: F.linear(left, weight, offsets)  # which is one of the two below
    if offsets is None:
        return lambda: torch.mm(left, right)
    return lambda: torch.addmm(offsets, left, right)


def _scaled_gemm(query: Query, inputs: RandomInputs) -> Benchmark:
    M, N, K, quantise = (query.shape[name] for name in ("M", "N", "K", "quantize_input"))
    narrow, scale = inputs.fp8_dtype, K**-0.5
    x, weight = inputs.normal(M, K), inputs.normal(N, K)
    offsets = inputs.normal(N) if query.shape["bias"] else None
    rows, columns = _sampled(query)
    x_part, weight_part = x[rows].to(narrow), weight[columns].to(narrow)  # fp8 cannot be indexed
    x, weight = x if quantise else x.to(narrow), weight.to(narrow)
    one, factor = (torch.tensor(value, device=inputs.device) for value in (1.0, scale))

    def run() -> Tensor:
        left = x.to(narrow) if quantise else x
        return torch._scaled_mm(left, weight.t(), one, factor, offsets, out_dtype=inputs.dtype)

    def check(output: Tensor) -> None:
        expected = exact(x_part) @ exact(weight_part).T * scale
        if offsets is not None:
            expected += exact(offsets[columns])
        base.compare(output, output[rows][:, columns], expected)

    variant = Variant(run, {"scaling": "per tensor", "quantises_input": quantise})
    return Benchmark([variant], [x], check)


def _bmm(query: Query, inputs: RandomInputs) -> Benchmark:
    left, right = _operands(query, inputs, query.shape["bs"])
    batches, (rows, columns) = spread(len(left), _CHECKED_BATCHES), _sampled(query)

    def check(output: Tensor) -> None:
        expected = [exact(left[at][rows]) @ exact(right[at][:, columns]) for at in batches]
        part = [output[at][rows][:, columns] for at in batches]
        base.compare(output, torch.stack(part), torch.stack(expected), dtype=query.dtype)

    # The right operand counts as the weights, as it does in the op's cost formula.
    return Benchmark([Variant(lambda: torch.bmm(left, right), {})], [left], check)


def _grouped_gemm(query: Query, inputs: RandomInputs) -> Benchmark:
    """The rows are dealt to the groups as evenly as they go."""
    groups, M, N, K = (query.shape[name] for name in ("groups", "M", "N", "K"))
    x, weights = inputs.normal(M, K), inputs.normal(groups, N, K, std=K**-0.5)
    ends = [M * (group + 1) // groups for group in range(groups)]
    offsets, right = torch.tensor(ends, dtype=torch.int32, device=inputs.device), weights.mT
    # Each checked row brings another group's weights, so it takes fewer of both.
    rows, columns = spread(M, _CHECKED_ROWS // 3), spread(N, _CHECKED_COLUMNS // 3)

    def check(output: Tensor) -> None:
        owners = [bisect.bisect_right(ends, row) for row in rows]
        theirs = exact(base.grid(weights, owners, columns))
        expected = (theirs * exact(x[rows])[:, None]).sum(-1)
        base.compare(output, output[rows][:, columns], expected)

    variant = Variant(lambda: torch._grouped_mm(x, right, offs=offsets), {})
    return Benchmark([variant], [x], check)
