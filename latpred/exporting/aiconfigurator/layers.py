"""AIConfigurator's tables of GEMMs, experts and collectives."""

from __future__ import annotations

from typing import Any

import pandas as pd

from latpred.exporting.aiconfigurator.rows import (
    GEMM_DTYPES,
    Rows,
    dtype_label,
    kernels_of,
    token_counts,
)
from latpred.exporting.grids import product, sizes
from latpred.exporting.job import Job
from latpred.schedule.kernel import as_op, with_shape
from latpred.schedule.network import NODE_GPUS

_MOE_DTYPES = {"int4": "int4_wo", "mxfp4": "w4a16_mxfp4", "mxfp4_w4a4": "nvfp4"}
_ROUTINGS = {"balanced": 0.0, "power_law_1.01": 1.01, "power_law_1.2": 1.2}
_COLLECTIVES = {name: name for name in ("all_reduce", "all_gather", "reduce_scatter")}
_COLLECTIVES["alltoall"] = "all_to_all"
# It fuses some projections otherwise than latpred does, and interpolates those from this grid.
_WEIGHT_SIDES = sizes(2**16, per_doubling=1, step=32)
_MESSAGE_NUMELS = sizes(2**30, per_doubling=2, step=128)


def gemm_rows(job: Job) -> Rows:
    own = kernels_of(job, "gemm")
    weights = {(dict(kernel.shape)["N"], dict(kernel.shape)["K"]) for kernel in own}
    exact = pd.DataFrame(sorted(weights), columns=["n", "k"])
    exact = exact.merge(product(m=token_counts(job, per_doubling=8)), how="cross")
    coarse = product(n=_WEIGHT_SIDES, k=_WEIGHT_SIDES, m=token_counts(job, per_doubling=1))
    table = pd.concat([exact, coarse], ignore_index=True).drop_duplicates()
    # It gives every linear the checkpoint's format, even those that the checkpoint leaves out.
    dtypes = [job.activations, *(kernel.dtype for kernel in own), job.deployment.precision.main]
    kernels = {dtype_label(x, GEMM_DTYPES): as_op("gemm", "gemm", x, {}) for x in dtypes}
    if any(kernel.upcast for kernel in own):
        kernels["int8_wo"] = as_op("gemm", "gemm", job.activations, {})._replace(upcast=True)
    for label, kernel in kernels.items():
        times_ms = job.tally.sweep_ms(kernel, M=table["m"], N=table["n"], K=table["k"])
        yield "gemm/gemm", table.assign(op_name="gemm", gemm_dtype=label, latency=times_ms)
    if "fp8" in dtypes:
        yield from _quantising(job)


def _quantising(job: Job) -> Rows:
    """What it takes off an fp8 GEMM whose input is in fp8 already, or whose scales are static."""
    table = product(m=token_counts(job, per_doubling=1), k=_WEIGHT_SIDES).assign(quant_dtype="fp8")
    # The cast moves three bytes for each value, where a 16-bit copy moves four.
    copy = as_op("cast", "relu", job.activations, {}, "A cast to fp8")
    times_ms = job.tally.sweep_ms(copy, numel=table["m"] * table["k"] * 3 // 4)
    yield "quantize/scale_matrix", table.assign(op_name="scale_matrix", latency=times_ms)
    # latpred prices static scales as it does dynamic ones.
    yield "quantize/computescale", table.assign(op_name="compute_scale", latency=0.0)


def moe_rows(job: Job) -> Rows:
    """Every way to divide each size between splitting the experts and sharing them out."""
    # It has no label for experts whose 8-bit weights are upcast, and a row must be its label's.
    own = (with_shape(each, tp=1)._replace(upcast=False) for each in kernels_of(job, "moe"))
    for kernel in dict.fromkeys(own):
        shape: dict[str, Any] = dict(kernel.shape)
        layouts = [
            (gpus // ep, ep)
            for gpus in job.ranks
            for ep in range(1, gpus + 1)
            if gpus % ep == 0 and shape["experts"] % ep == 0
        ]
        table = pd.DataFrame(layouts, columns=["moe_tp_size", "moe_ep_size"]).merge(
            product(distribution=_ROUTINGS, num_tokens=token_counts(job, per_doubling=4)),
            how="cross",
        )
        times_ms = job.tally.sweep_ms(
            kernel,
            tokens=table["num_tokens"],
            tp=table["moe_tp_size"],
            ep=table["moe_ep_size"],
            skew=table["distribution"].map(_ROUTINGS),
        )
        rows = table.assign(
            op_name="moe",
            moe_dtype=dtype_label(kernel.dtype, _MOE_DTYPES),
            hidden_size=shape["hidden"],
            inter_size=shape["inter"],
            topk=shape["top_k"],
            num_experts=shape["experts"],
            latency=times_ms,
        )
        yield "moe/moe", rows


def collectives_rows(job: Job) -> Rows:
    """At every usual size, since data-parallel attention spans more GPUs than its `tp`."""
    gpus = sorted({*sizes(NODE_GPUS, per_doubling=1), *job.ranks} - {1})
    table = product(num_gpus=gpus, message_size=_MESSAGE_NUMELS)
    varied = {"numel": table["message_size"], "gpus": table["num_gpus"]}
    own = table.assign(op_name="all_reduce", allreduce_dtype="bfloat16", backend="graph")
    times_ms = job.tally.sweep_ms(job.collective("all_reduce"), **varied)
    yield "comm/custom_allreduce", own.assign(latency=times_ms)
    for name, op in _COLLECTIVES.items():
        times_ms = job.tally.sweep_ms(job.collective(op, "nccl"), **varied)
        yield "comm/nccl", table.assign(op_name=name, nccl_dtype="half", latency=times_ms)
