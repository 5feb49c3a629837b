"""One forward pass of any torch module."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

import pandas as pd

from latpred.core.backends import backend_name
from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.memory import torch_fit
from latpred.ops import OPS
from latpred.ops.query import check_dtype
from latpred.predicting.notes import ALIGNMENT, has_code
from latpred.schedule.kernel import Kernel
from latpred.schedule.own_data import OwnShares
from latpred.schedule.priced_ops import PredictorLike, price
from latpred.workloads.breakdown import ModelPrediction, total
from latpred.workloads.torch.doubts import NOTED_SHARE, doubts
from latpred.workloads.torch.graph import Graph, TraceSettings
from latpred.workloads.torch.lowering import bytes_of, kernels_of, tf32_choice
from latpred.workloads.torch.tracing import trace


def predict_module(
    module: Any,
    /,
    *inputs: Any,
    gpu: str | GpuSpec,
    dtype: object = None,
    backend: str | None = None,
    predictor: PredictorLike = None,
    **keyword_inputs: Any,
) -> ModelPrediction:
    """The kernel time of `module(*inputs, **keyword_inputs)` in eager inference.

    The pass is traced on meta tensors, so it needs no GPU and no weights.

    Args:
        module: An eager `torch.nn.Module`, real, meta or fake. It is left as it was.
        *inputs: Its positional inputs.
        gpu: A name, a spec file or a `GpuSpec`.
        dtype: Prices the module as if cast to this. A quantised dtype applies to the linears but
            for `lm_head`. By default each op keeps the dtype that it has in the module.
        backend: Whose kernels to price, such as "torch". None is a typical tuned kernel.
        predictor: A trained folder or the result of `load`, in place of the default model.
        **keyword_inputs: The module's keyword inputs.
    """
    spec = resolve_gpu(gpu)
    linear_dtype = None if dtype is None else check_dtype(spec, dtype)
    quantised = linear_dtype if linear_dtype and DTYPES[linear_dtype].quantised else None
    backend = None if backend is None else backend_name(backend)
    settings = TraceSettings(
        cast=spec.default_dtype if quantised else linear_dtype,
        tuned_attention=backend != "torch",
        assumes_scalars=False,
    )
    graph = trace(module, inputs, keyword_inputs, settings)
    tf32 = tf32_choice(spec, asked=linear_dtype == "tf32")
    kernels, quantised_weights = _kernels(graph, quantised, tf32)
    weight_bytes = sum(
        weight.numel * DTYPES[quantised].element_bytes
        if quantised and value in quantised_weights
        else bytes_of(weight)
        for value, weight in graph.weights.items()
    )
    ops = price(kernels, spec, backend, predictor)
    summed = total(
        ops,
        spec,
        tokens=graph.tokens,
        weight_bytes=weight_bytes,
        notes=[],
        model=graph.name,
        dtype=linear_dtype or graph.dtype,
    )
    activation_bytes = graph.peak_bytes - sum(map(bytes_of, graph.weights.values()))
    fit = torch_fit(spec, weight_bytes + max(activation_bytes, 0))
    notes = [
        *fit.notes("its weights and activations"),
        *OwnShares(summed.measured_share, summed.calibrated_share).notes(),
        *doubts(ops, spec.id),
        *graph.notes,
        *_alignment_note(ops),
    ]
    if dtype is None and graph.dtype == "fp32":
        notes.append(
            "The module is in fp32, priced with TF32 off but for convolutions; dtype='bf16' prices "
            "it as cast."
        )
    return dataclasses.replace(summed, fits=fit.fits, notes=notes)


def _alignment_note(ops: pd.DataFrame) -> list[str]:
    """That of the slowest kernel which padding would speed up, as a step's advice has it."""
    slow = ops[ops["share"] >= NOTED_SHARE].sort_values("share", ascending=False)
    named = zip(slow["name"], slow["notes"], strict=True)
    return [f"{name}: {x}" for name, notes in named for x in notes if has_code(x, ALIGNMENT)][:1]


def _kernels(
    graph: Graph, quantised: str | None, tf32: bool | None
) -> tuple[Counter[Kernel], set[int]]:
    """The op list, and the weights that it takes to be in the `quantised` dtype."""
    kernels: Counter[Kernel] = Counter()
    quantised_weights: set[int] = set()
    for node in graph.nodes:
        matrices = {read.value for read in node.reads if len(read.view.sizes) > 1}
        weights = matrices & graph.parameters if "lm_head" not in node.place else set()
        for kernel, _ in kernels_of(node.call, tf32):
            if quantised and weights and _is_linear(kernel):
                quantised_weights |= weights
                kernel = kernel._replace(dtype=quantised)
            kernels[kernel._replace(name=node.place)] += 1
    return kernels, quantised_weights


def _is_linear(kernel: Kernel) -> bool:
    return kernel.op in OPS and "K" in OPS[kernel.op].field_names
