"""AIConfigurator's tables of attention: plain, latent and linear."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from latpred.architectures.architecture import LatentHeads
from latpred.exporting.aiconfigurator.rows import (
    GEMM_DTYPES,
    Rows,
    dtype_label,
    kernels_of,
    token_counts,
)
from latpred.exporting.grids import product, sizes
from latpred.exporting.job import Job
from latpred.schedule.kernel import Kernel, as_op
from latpred.schedule.launches import COMMUNICATION
from latpred.workloads.serving.attention import attention
from latpred.workloads.serving.deployment import Batch, Layout
from latpred.workloads.serving.rank import Rank

# A step of prompts holds at most this many of the longest's tokens.
_MOST_PROMPTS = 8
# It knows a latent module's rows by this name, and takes them for any model with such attention.
_MODULE_MODEL = "deepseek-ai/DeepSeek-V3"
# It chooses a gated delta net's rows by their kernel: for each phase and stage.
_DELTA_NET_KERNELS = {
    ("context", "conv"): "causal_conv1d_fn",
    ("context", "scan"): "chunk_gated_delta_rule",
    ("generation", "conv"): "causal_conv1d_update",
    ("generation", "scan"): "fused_sigmoid_gating_delta_rule_update",
}


def _sequences(job: Job) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The rows of each phase and dtype of the cache. `step` counts the tokens in the cache."""
    limits = job.limits
    longest = max(limits.max_context, limits.max_batch_tokens)
    prompts = product(batch_size=sizes(limits.max_bs, 1), isl=sizes(longest, 2), step=[0])
    prompts = prompts[prompts["batch_size"] * prompts["isl"] <= _MOST_PROMPTS * longest]
    steps = [length - 1 for length in sizes(limits.max_context, 2)[1:]]
    decodes = product(batch_size=sizes(limits.max_bs, 2), isl=[1], step=steps)
    # It puts the cache of any fp8 or nvfp4 checkpoint in fp8, whatever the checkpoint says.
    caches = [job.activations, job.deployment.precision.kv_dtype]
    caches += ["fp8"] if job.gpu.supports("fp8") else []
    for phase, table in (("context", prompts), ("generation", decodes)):
        for label, kv_dtype in {dtype_label(dtype): dtype for dtype in caches}.items():
            yield phase, kv_dtype, table.assign(kv_cache_dtype=label)


def _priced(job: Job, kernel: Kernel) -> Iterator[tuple[str, pd.DataFrame]]:
    """One attention kernel's rows in each phase."""
    for phase, kv_dtype, table in _sequences(job):
        bs, seq, kv_len = table["batch_size"], table["isl"], table["step"] + table["isl"]
        times_ms = job.tally.sweep_ms(kernel, bs=bs, seq=seq, kv_len=kv_len, kv_dtype=kv_dtype)
        yield phase, table.assign(latency=times_ms)


def attention_rows(job: Job) -> Rows:
    for kernel in kernels_of(job, "attention"):
        shape = dict(kernel.shape)
        keys = {
            "num_heads": shape["n_heads"],
            "num_key_value_heads": shape["kv_heads"],
            "head_dim": shape["head_dim"],
            "window_size": shape["window"],
            "beam_width": 1,
            "attn_dtype": "bfloat16",
        }
        for phase, rows in _priced(job, kernel):
            yield f"attention/{phase}_attention", rows.assign(op_name=f"{phase}_attention", **keys)


def mla_rows(job: Job) -> Rows:
    for kernel in kernels_of(job, "mla"):
        shape: dict[str, Any] = dict(kernel.shape)
        heads, rank = shape["n_heads"], shape["kv_lora_rank"]
        whole = max(getattr(layer.heads, "n_heads", 0) for layer in job.model.layers)
        keys = {"num_heads": heads, "tp_size": whole // heads, "mla_dtype": "bfloat16"}
        for phase, rows in _priced(job, kernel):
            yield f"mla/{phase}_mla", rows.assign(op_name=f"mla_{phase}", **keys)
        # A decode moves its queries into the cache's space, and the result back out.
        sides = {"pre": (rank, shape["nope_dim"]), "post": (shape["v_dim"], rank)}
        table = product(num_heads=[heads], num_tokens=token_counts(job, per_doubling=2))
        for name, (n, k) in sides.items():
            bmm = as_op(name, "bmm", job.activations, {"bs": heads, "N": n, "K": k})
            times_ms = job.tally.sweep_ms(bmm, M=table["num_tokens"])
            labels = {"op_name": f"mla_gen_{name}", "bmm_dtype": "bfloat16"}
            yield "mla_bmm/mla_bmm", table.assign(latency=times_ms, **labels)


def mla_module_rows(job: Job) -> Rows:
    """For vLLM it wants latent attention as one timing, from the first projection to the last."""
    # The last layer stands for all: a checkpoint leaves its first ones unquantised more often.
    heads, weights = job.model.layers[-1].heads, job.deployment.precision.layers[-1]
    if not isinstance(heads, LatentHeads):
        return
    for tp, (phase, kv_dtype, table) in itertools.product(job.ranks, _sequences(job)):
        precision = replace(job.deployment.precision, kv_dtype=kv_dtype)
        deployment = replace(job.deployment, precision=precision, layout=Layout(tp=tp))
        steps = []
        for bs, isl, step in zip(table["batch_size"], table["isl"], table["step"], strict=True):
            batch = Batch(decodes=bs, context=step + 1) if step else Batch(prefills=bs, chunk=isl)
            rank = Rank(deployment, batch, weights)
            attention(rank, heads)
            steps.append([each.kernel for each in rank.launches if each.stream != COMMUNICATION])
        distinct = list(dict.fromkeys(itertools.chain(*steps)))
        price_ms = dict(zip(distinct, job.tally.times_ms(distinct), strict=True))
        rows = table.assign(
            op_name=f"mla_{phase}_module",
            model=_MODULE_MODEL,
            architecture="DeepseekV3ForCausalLM",
            mla_dtype="bfloat16",
            gemm_type=dtype_label(rank.weights_of("latent").dtype, GEMM_DTYPES),
            num_heads=heads.n_heads // tp,
            tp_size=1,
            latency=[sum(price_ms[kernel] for kernel in kernels) for kernels in steps],
        )
        yield f"mla/mla_{phase}_module", rows


def delta_net_rows(job: Job) -> Rows:
    batches = sizes(job.limits.max_bs, per_doubling=1)
    lengths = {"context": sizes(job.limits.max_context, per_doubling=1), "generation": [1]}
    taps = max(getattr(layer.heads, "conv_taps", 0) for layer in job.model.layers)
    for kernel in kernels_of(job, "linear_attention"):
        shape = dict(kernel.shape)
        for phase, seq in lengths.items():
            table = product(batch_size=batches, seq_len=seq)
            rows = table.assign(
                op_name="gdn",
                kernel_source=_DELTA_NET_KERNELS[phase, str(shape["stage"])],
                phase=phase,
                num_tokens=table["batch_size"] * table["seq_len"],
                d_model=job.model.hidden,
                d_conv=taps,
                num_k_heads=shape["kv_heads"],
                head_k_dim=shape["head_dim"],
                num_v_heads=shape["n_heads"],
                head_v_dim=shape["v_dim"],
                model_name=job.model_name,
                latency=job.tally.sweep_ms(kernel, bs=table["batch_size"], seq=table["seq_len"]),
            )
            yield "linear_attention/gdn", rows
