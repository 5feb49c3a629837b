"""Vidur's profiles, in ms. It fits forests to them, which do not interpolate: hence dense grids."""

from __future__ import annotations

import functools
import shlex
from collections import Counter

import pandas as pd

from latpred.architectures.architecture import Heads
from latpred.errors import QueryError
from latpred.exporting import blocks
from latpred.exporting.blocks import Part
from latpred.exporting.grids import product, sizes
from latpred.exporting.job import Job, Profile
from latpred.schedule.kernel import Kernel, as_op, with_shape
from latpred.schedule.network import Network

_PARTS = {
    "input_layernorm": Part("attention_norm attention_output_norm"),
    "attn_pre_proj": Part("qkv_proj q_norm k_norm v_norm"),
    "attn_rope": Part("rotary_embedding"),
    "attn_post_proj": Part("attention_gate o_proj"),
    "post_attention_layernorm": Part("mlp_norm mlp_output_norm"),
    "mlp_up_proj": Part("gate_up_proj up_proj"),
    "mlp_act": Part("activation"),
    "mlp_down_proj": Part("down_proj"),
    "add": Part("residual_add"),
}
_KV_WRITE = {"attn_kv_cache_save": Part("kv_write")}
# Vidur simulates the blocks alone.
_OUTSIDE_BLOCKS = (
    "embedding position_embedding position_add embedding_norm final_norm lm_head logit_softcap"
)
_BLOCK_SIZE = 16  # tokens in a page of the KV cache: a key of the attention table
_TOKEN_STEP = 8  # Vidur rounds a batch's tokens up to this
_KV_STEP = 64  # and a context's to this
_KEY_BYTES = 2  # it turns a message's size into tokens with this width, whatever the dtype
# It picks rows by vocabulary, and its own configs of Llama 2 and Code Llama round theirs up.
_OTHER_VOCAB = {32_000: 32_768}
_FLAG = "--random_forrest_execution_time_predictor_config"
_SARATHI = "sarathi"  # the engine that Vidur's own profiler times


def _column(part: str) -> str:
    return f"time_stats.{part}.median"


def profile(job: Job) -> Profile:
    if job.model.has_experts:
        raise QueryError(
            f"Vidur has no experts, and {job.model.name} does. Try llmservingsim or aiconfigurator."
        )
    heads = blocks.one_kind_of_heads(job, "Vidur")
    placed = [part.kernels for part in (_PARTS | _KV_WRITE).values()]
    blocks.check_placed(job, "Vidur", _OUTSIDE_BLOCKS, *placed)
    tables = {
        "mlp.csv": pd.concat(_mlp(job, heads, tp) for tp in job.ranks),
        "attention.csv": pd.concat(_attention(job, heads, tp) for tp in job.ranks),
        "send_recv.csv": _send_recv(job),
    }
    if job.ranks != [1]:
        tables["all_reduce.csv"] = _all_reduce(job)
    flags = [
        f"{_FLAG}_{name.removesuffix('.csv').replace('mlp', 'compute')}_input_file "
        + shlex.quote(str(job.out / name))
        for name in tables
    ]
    usage = " \\\n  ".join(["python -m vidur.main ...", *flags, f"{_FLAG}_no_cache"])
    return Profile(tables, usage, notes=_notes(job, heads))


def _notes(job: Job, heads: Heads) -> list[str]:
    notes = [
        "Keep no_cache: Vidur's cache of predictions ignores what the files hold.",
        "Vidur takes the memory's size from its own device (a40, a100 or h100), and the model "
        "from its own list. It leaves out the embedding and lm_head.",
    ]
    precision = job.deployment.precision
    usual = {precision.main, precision.kv_dtype} <= {"fp16", "bf16"}
    if not usual or heads.q_width != job.model.hidden:
        notes.append(
            "Vidur counts memory for 16-bit values and heads of n_embd / n_head, which is not so "
            "here: only the times follow this model."
        )
    return notes


def _token_counts(job: Job) -> list[int]:
    return [1, 2, 4, *sizes(job.limits.max_batch_tokens, per_doubling=32, step=_TOKEN_STEP)]


def _block_kernels(job: Job, tp: int, tokens: int) -> Counter[Kernel]:
    kernels = job.kernels(tp, blocks.prompt(tokens))
    return (
        _as_profiled(job, kernels, tokens) if job.deployment.engine.backend == _SARATHI else kernels
    )


def _as_profiled(job: Job, kernels: Counter[Kernel], tokens: int) -> Counter[Kernel]:
    """Sarathi's norms leave the residual to an add, of which Vidur counts one in a block."""
    plain: Counter[Kernel] = Counter()
    for kernel, count in kernels.items():
        if dict(kernel.shape).get("residual"):
            kernel = with_shape(kernel, residual=False)
        own = kernel.op in ("rms_norm", "silu_mul")
        plain[kernel if own else kernel._replace(price_as="torch")] += count
    if not any(kernel.name == "residual_add" for kernel in plain):
        add = as_op("residual_add", "add", job.activations, {"numel": tokens * job.model.hidden})
        plain[add._replace(price_as="torch")] = len(job.model.layers)
    return plain


def _mlp(job: Job, heads: Heads, tp: int) -> pd.DataFrame:
    model, tokens = job.model, _token_counts(job)
    times = blocks.part_times_ms(job, _PARTS, tokens, functools.partial(_block_kernels, job, tp))
    table = times.rename(columns=_column).assign(
        n_head=heads.n_heads,
        n_kv_head=heads.kv_heads,
        n_embd=model.hidden,
        n_expanded_embd=model.layers[0].inter,
        use_gated_mlp=model.style.gated,
        num_tokens=tokens,
        num_tensor_parallel_workers=tp,
    )
    vocabs = dict.fromkeys([model.vocab, _OTHER_VOCAB.get(model.vocab, model.vocab)])
    return pd.concat(table.assign(vocab_size=vocab) for vocab in vocabs)


def _attention(job: Job, heads: Heads, tp: int) -> pd.DataFrame:
    limits = job.limits
    cached = [0, *sizes(limits.max_context, per_doubling=8, step=_KV_STEP)]
    chunks = sizes(limits.max_batch_tokens, per_doubling=8)
    batches = sizes(limits.max_bs, per_doubling=8)
    prefills = product(batch_size=[1], prefill_chunk_size=chunks, kv_cache_size=cached)
    decodes = product(batch_size=batches, prefill_chunk_size=[0], kv_cache_size=cached)
    table = pd.concat([prefills, decodes], ignore_index=True)
    is_prefill = table["prefill_chunk_size"] > 0
    bs, seq = table["batch_size"], table["prefill_chunk_size"].clip(lower=1)
    times_ms = pd.Series(
        blocks.attention_ms(job, tp, bs=bs, seq=seq, cached=table["kv_cache_size"])
    )
    writes = blocks.part_times_ms(
        job, _KV_WRITE, sorted({*chunks, *batches}), functools.partial(_block_kernels, job, tp)
    )
    times = {
        "attn_prefill": times_ms.where(is_prefill),
        "attn_decode": times_ms.mask(is_prefill),
        "attn_kv_cache_save": (bs * seq).map(writes["attn_kv_cache_save"]),
    }
    return table.assign(
        is_prefill=is_prefill,
        n_embd=job.model.hidden,
        n_q_head=heads.n_heads,
        n_kv_head=heads.kv_heads,
        block_size=_BLOCK_SIZE,
        num_tensor_parallel_workers=tp,
        **{_column(part): column for part, column in times.items()},
    )


def _messages(job: Job, collective: str, devices_per_node: list[int]) -> pd.DataFrame:
    sizes_bytes = [tokens * job.model.hidden * _KEY_BYTES for tokens in _token_counts(job)]
    return product(collective=[collective], devices_per_node=devices_per_node, size=sizes_bytes)


def _all_reduce(job: Job) -> pd.DataFrame:
    table = _messages(job, "all_reduce", [tp for tp in job.ranks if tp > 1])
    kernel = job.collective(
        "all_reduce", "nccl" if job.deployment.engine.backend == _SARATHI else ""
    )
    gpus = table["devices_per_node"]
    times_ms = job.tally.sweep_ms(kernel, numel=table["size"] // _KEY_BYTES, gpus=gpus)
    return table.assign(num_workers=gpus, **{_column("all_reduce"): times_ms})


def _send_recv(job: Job) -> pd.DataFrame:
    """A send moves as many bytes as a two-way sum. With one device a node, it crosses nodes."""
    table = _messages(job, "send_recv", [1, 2])
    links_gbs = {1: Network.of(job.gpu).gbs, 2: job.deployment.engine.link_gbs}
    times_ms = job.tally.sweep_ms(
        job.collective("all_reduce", "nccl"),
        numel=table["size"] // _KEY_BYTES,
        gpus=2,
        link_gbs=table["devices_per_node"].map(links_gbs),
    )
    return table.assign(num_workers=2, **{_column("send_recv"): times_ms})
