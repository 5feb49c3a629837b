"""A linear layer's three GEMMs, with tensor parallelism, fp8, quantised weights and LoRA."""

from __future__ import annotations

from typing import Literal, NamedTuple

from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import COMPUTE, Block, Launch, Schedule, Wait
from latpred.workloads.training.recipe import QUANT_BYTES
from latpred.workloads.training.tape import (
    ADD,
    COPY,
    FULL_BYTES,
    HALF_BYTES,
    NARROW,
    WIDEN,
    Launches,
    Move,
    Tape,
    Weight,
    beside,
)

# A GEMM in fp8 takes its operands in one layout, so each is cast together with its transpose.
TO_FP8 = Move(2, 2)
# A GEMM that adds a weight's gradient to an fp32 buffer waits to read that buffer.
_ACCUMULATE = Move(4, 0)

Kernels = list[Launch[Kernel]]


class Linear(NamedTuple):
    name: str
    widths: tuple[int, ...]  # this GPU's outputs, for each projection of the same input
    k: int
    # "columns" splits the outputs among the tensor-parallel GPUs, and "rows" the inputs.
    split: Literal["", "columns", "rows"] = ""
    bias: bool = False
    # An "other" one, such as a router, and lm_head are never quantised, adapted or in fp8.
    kind: Literal["attention", "mlp", "experts", "other", "lm_head"] = "attention"
    rows: int = 0  # if not the tape's own
    groups: int = 0  # experts, which share the rows evenly
    input_is_saved: bool = False  # already, by the operation that made it
    is_tied: bool = False  # its weight is the embedding's


class _Gemms(NamedTuple):
    forward: Launches
    before_gradients: Kernels
    input_gradient: Kernels
    weight_gradient: Kernels  # nothing where the weight is frozen


def linear(tape: Tape, layer: Linear) -> None:
    recipe = tape.recipe
    layer = layer._replace(rows=layer.rows or (tape.tokens if layer.split else tape.rows))
    widths = [sum(layer.widths)] if tape.framework.merges_projections else layer.widths
    is_adapted = bool(recipe.lora_rank) and (
        layer.kind == "attention" or (layer.kind == "mlp" and recipe.lora_targets == "all")
    )
    gemms = _Gemms([], [], [], [])
    saved_bytes = 0.0
    for at, n in enumerate(widths):
        _base(tape, layer, n, gemms)
        if at:
            gemms.input_gradient.extend(tape.moving(layer.name, layer.rows * layer.k, ADD))
        if is_adapted:
            saved_bytes += _adapter(tape, layer, n, gemms)
    # With sequence parallelism it saves its own tokens, and gathers the others again.
    kept_values = (tape.rows if layer.split == "columns" else layer.rows) * layer.k
    if not recipe.lora_rank and _is_in_fp8(tape, layer):
        saved_bytes += kept_values
    elif (is_adapted or not recipe.lora_rank) and not layer.input_is_saved:
        saved_bytes += HALF_BYTES * kept_values
    scratch_bytes = HALF_BYTES * layer.rows * (sum(layer.widths) + layer.k)
    if _quant(tape, layer):
        scratch_bytes += HALF_BYTES * max(widths) * layer.k * max(layer.groups, 1)
    forward, backward = _with_collectives(tape, layer, gemms)
    # It saves its input before it multiplies, so a recomputation can stop there.
    tape.record(saved_bytes=saved_bytes)
    tape.record(forward, backward, scratch_bytes=scratch_bytes)
    if is_adapted:
        tape.recomputed = len(tape.forward)


def _is_in_fp8(tape: Tape, layer: Linear) -> bool:
    return tape.recipe.precision == "fp8" and layer.kind not in ("other", "lm_head")


def _quant(tape: Tape, layer: Linear) -> str | None:
    return tape.recipe.quant if layer.kind in tape.recipe.quantised else None


def _gemm(
    tape: Tape, layer: Linear, layout: str, n: int, dtype: str, bias: bool = False
) -> Kernels:
    """The forward product ("nt"), or the gradient of its input ("nn") or of its weight ("tn")."""
    rows, k, name, groups = layer.rows, layer.k, layer.name, layer.groups
    m, n, k = {"nt": (rows, n, k), "nn": (rows, k, n), "tn": (n, k, rows)}[layout]
    if groups:
        if layout == "tn":
            m, k = groups * m, -(-k // groups)
        grouped = tape.op(name, "grouped_gemm", dtype=dtype, groups=groups, M=m, N=n, K=k)
        return [grouped._replace(host_cost=_grouped_host_cost(tape, groups))]
    if dtype in ("fp8", "int8"):
        return [tape.op(name, "gemm", dtype=dtype, M=m, N=n, K=k, bias=bias, quantize_input=False)]
    return [tape.op(name, "gemm", dtype=dtype, M=m, N=n, K=k, bias=bias, layout=layout)]


def _grouped_host_cost(tape: Tape, groups: int) -> float:
    """A GEMM for each expert is launched from C++, in about a tenth of an operator's time."""
    return 1 + 0.1 * groups * tape.framework.reads_expert_counts


def _base(tape: Tape, layer: Linear, n: int, gemms: _Gemms) -> None:
    recipe, name, rows, k = tape.recipe, layer.name, layer.rows, layer.k
    quant = _quant(tape, layer)
    in_fp8, trained = _is_in_fp8(tape, layer), not recipe.lora_rank
    weight = Weight(
        (layer.groups, n, k) if layer.groups else (n, k),
        trained,
        QUANT_BYTES[quant] if quant else HALF_BYTES,
        of_experts=bool(layer.groups),
        in_fp8=in_fp8 and not quant and tape.framework.caches_fp8_weights,
        is_table=layer.kind == "lm_head",
    )
    tape.weights += [] if layer.is_tied else [weight]
    tape.flops += 2 * rows * n * k * (3 if trained else 2)
    dtype = "fp8" if in_fp8 else recipe.dtype
    # bitsandbytes makes a 16-bit copy of the weight for each GEMM.
    expand = tape.moving(name, weight.numel, Move(weight.element_bytes, 2)) if quant else []
    if in_fp8:
        cast_weight = [] if weight.in_fp8 else tape.moving(name, weight.numel, TO_FP8)
        expand += cast_weight if quant else []
        # What will be gathered is cast before it travels.
        inputs, outputs = (tape.rows if layer.split == x else rows for x in ("columns", "rows"))
        gemms.forward.extend(tape.moving(name, inputs * k, TO_FP8) + ([] if quant else cast_weight))
        gemms.before_gradients.extend(tape.moving(name, outputs * n, TO_FP8))
    if quant == "int8" and not layer.groups:
        gemms.forward.extend(_int8_forward(tape, layer, n))
    else:
        gemms.forward.extend(expand + _gemm(tape, layer, "nt", n, dtype, layer.bias))
    gemms.input_gradient.extend(expand + _gemm(tape, layer, "nn", n, dtype))
    if trained:
        gemms.weight_gradient.extend(_gemm(tape, layer, "tn", n, dtype))
        if tape.framework.accumulates_in_gemm:
            [traffic] = tape.moving(name, weight.numel, _ACCUMULATE)
            gemms.weight_gradient.append(traffic._replace(host_cost=0.0, gap_ms=0.0))
    if layer.bias:
        tape.add_weight(n)
        if trained:
            gemms.weight_gradient.append(
                tape.op(name, "reduction", rows=rows, hidden=n, over="rows")
            )


def _int8_forward(tape: Tape, layer: Linear, n: int) -> Launches:
    """LLM.int8 finds the input's outliers on the host, multiplies in 8 bits and scales back."""
    name, rows = layer.name, layer.rows
    return [
        *tape.moving(name, rows * layer.k, COPY, Move(2, 1), Move(1, 0), Move(2, 1)),
        Wait(after=(COMPUTE,)),
        *_gemm(tape, layer, "nt", n, "int8"),
        *tape.moving(name, rows * n, Move(4, 2), ADD),
    ]


def _adapter(tape: Tape, layer: Linear, n: int, gemms: _Gemms) -> float:
    """LoRA's two thin matrices beside a frozen one. Returns the bytes that only they save."""
    recipe, name, rows = tape.recipe, f"{layer.name}_lora", layer.rows
    rank, dtype, is_fp32 = recipe.lora_rank, recipe.dtype, tape.framework.fp32_adapters
    down, up = layer._replace(name=name), layer._replace(name=name, k=rank)
    element_bytes = FULL_BYTES if is_fp32 else HALF_BYTES
    tape.weights += [Weight(sizes, True, element_bytes) for sizes in ((rank, layer.k), (n, rank))]
    tape.flops += 6 * rows * rank * (layer.k + n)
    # PEFT casts the input to its adapter's dtype, and autocast casts it back.
    casts = tape.moving(name, rows * layer.k, WIDEN, NARROW) if is_fp32 else []
    # Fused, the scale and the sum are the second GEMM's own, which then also reads its output.
    scale, add = ((), Move(2, 0)) if recipe.fused else ((COPY,), ADD)
    gemms.forward.extend(
        [
            *casts,
            *_gemm(tape, down, "nt", rank, dtype),
            *_gemm(tape, up, "nt", n, dtype),
            *tape.moving(name, rows * n, *scale, add),
        ]
    )
    gemms.input_gradient.extend(
        [
            *tape.moving(name, rows * n, *scale),
            *_gemm(tape, up, "nn", n, dtype),
            *_gemm(tape, down, "nn", rank, dtype),
            *casts,
            *tape.moving(name, rows * layer.k, add),
        ]
    )
    gemms.weight_gradient.extend(
        _gemm(tape, up, "tn", n, dtype) + _gemm(tape, down, "tn", rank, dtype)
    )
    return HALF_BYTES * rows * (rank + layer.k * is_fp32)


def _with_collectives(tape: Tape, layer: Linear, gemms: _Gemms) -> tuple[Launches, Launches]:
    """Both passes. The weight's gradient needs no collective's result, and so runs beside one."""
    forward, before, input_gradient, weight_gradient = gemms
    if not layer.split or tape.layout.tp == 1:
        return forward, [*before, *input_gradient, *weight_gradient]
    name = layer.name
    numel = tape.tokens * (layer.k if layer.split == "columns" else sum(layer.widths))
    if not tape.layout.splits_sequence:
        total = tape.collective(name, "all_reduce", numel)
        if layer.split == "rows":
            return [*forward, *total], [*before, *input_gradient, *weight_gradient]
        return forward, [*before, *input_gradient, *total, *beside(weight_gradient)]
    gathered = numel / 2 if _is_in_fp8(tape, layer) else numel  # it is cast first
    if layer.split == "rows":
        return (
            _around(tape, forward, name, "reduce_scatter", numel),
            [
                *_around(tape, before + input_gradient, name, "all_gather", gathered),
                *weight_gradient,
            ],
        )
    again = tape.collective(name, "all_gather", gathered) if weight_gradient else []
    return _around(tape, forward, name, "all_gather", gathered), [
        *before,
        *again,
        *beside(input_gradient),
        *tape.collective(name, "reduce_scatter", numel),
        *beside(weight_gradient),
    ]


def _around(tape: Tape, product: Schedule[Kernel], name: str, op: str, numel: float) -> Launches:
    """A product with the gather that it needs, or with the sum of its result.

    To overlap them the tokens go in two halves, and one half travels while the other is multiplied.
    """
    if not tape.framework.overlaps_tensor_parallel:
        whole = tape.collective(name, op, numel)
        return [*whole, *product] if op == "all_gather" else [*product, *whole]
    [half] = tape.collective(name, op, numel / 2)
    meanwhile = [each._replace(after=()) if isinstance(each, Launch) else each for each in product]
    if op == "all_gather":
        return [
            half._replace(event="half"),
            half._replace(after=()),
            Block(after=("half",)),
            *meanwhile,
        ]
    return [half, *meanwhile, half]
