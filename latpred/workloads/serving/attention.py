"""The kernels of a layer's attention, from its first projection to its last."""

from __future__ import annotations

import functools

from latpred.architectures.architecture import (
    AnyHeads,
    Heads,
    Indexer,
    LatentHeads,
    RecurrentHeads,
)
from latpred.workloads.serving.deployment import Sequences
from latpred.workloads.serving.rank import Rank

# The engines' attention was timed with the write to the KV cache, and TRT-LLM's with RoPE too.
_ATTENTION_WRITES_KV = (None, "vllm", "sglang", "trtllm")
_ATTENTION_ROTATES = ("trtllm",)
_STATE_DTYPE = "fp32"  # of linear attention


@functools.lru_cache(maxsize=256)
def _shard(heads: AnyHeads, ranks: int) -> AnyHeads:
    return heads.shard(ranks)


def attention(rank: Rank, heads: AnyHeads) -> None:
    own = _shard(heads, rank.layout.attention_tp)
    if isinstance(own, Heads):
        _grouped(rank, own)
    elif isinstance(own, LatentHeads):
        _latent(rank, own)
    else:
        _recurrent(rank, own)
    rank.all_reduce()


def _label(rank: Rank, name: str, group: Sequences) -> str:
    """A mixed batch runs one kernel for its prompts and one for its decodes."""
    return f"prefill_{name}" if group.prefill and rank.batch.decodes else name


def _rotate(rank: Rank, width: int) -> list[str]:
    """Rotary positions. Returns what is left for attention's own kernel to include."""
    if rank.style.positions != "rotary":
        return []
    if rank.engine.backend in _ATTENTION_ROTATES:
        return ["the rotary embedding"]
    rank.launch_copy("rotary_embedding", rank.tokens * width, "A rotation of Q and K")
    return []


def _includes(extras: list[str]) -> str:
    return f"Includes {' and '.join(extras)}." if extras else ""


def _grouped(rank: Rank, heads: Heads) -> None:
    style, hidden = rank.style, rank.model.hidden
    rank.linear("qkv_proj", "qkv", n=heads.qkv_width, k=hidden, bias=style.qkv_bias)
    _head_norms(rank, heads)
    included = _rotate(rank, heads.q_width + heads.k_width)
    causal = rank.model.causal or rank.batch.decodes > 0
    kv_width = heads.k_width + heads.v_width
    if causal and rank.engine.backend in _ATTENTION_WRITES_KV:
        included.append("the write to the KV cache")
    elif causal:
        rank.launch_copy("kv_write", rank.tokens * kv_width, "A copy into the cache")
    if heads.indexer:
        _indexer(
            rank, heads.indexer, heads.top_k, query_width=hidden, dtype=rank.precision.activations
        )
    name = (
        "sparse_attention" if heads.top_k else "sliding_attention" if heads.window else "attention"
    )
    for group in rank.batch.groups:
        if causal:
            kept = min(heads.window or group.kv_len, group.kv_len)
            rank.add_cache(group.bs * kept * kv_width, rank.precision.kv_dtype)
        rank.launch(
            _label(rank, name, group),
            "attention",
            stands_for="Attention over the best keys, in a window as long" if heads.top_k else "",
            remark=_includes(included),
            bs=group.bs,
            seq=group.seq,
            kv_len=group.kv_len,
            n_heads=heads.n_heads,
            kv_heads=heads.kv_heads,
            head_dim=heads.head_dim,
            causal=causal,
            window=heads.window or heads.top_k,
            kv_dtype=rank.precision.kv_dtype if causal else rank.precision.activations,
        )
    out_width = heads.n_heads * heads.v_dim
    if heads.gate_dim:
        numel = rank.tokens * out_width
        rank.launch("attention_gate", "silu_mul", stands_for="A sigmoid gate", numel=numel)
    rank.linear("o_proj", "out", n=hidden, k=out_width, bias=style.out_bias)


def _head_norms(rank: Rank, heads: Heads) -> None:
    if rank.style.head_norms == "whole":
        rank.norm("q_norm", width=heads.q_width)
        rank.norm("k_norm", width=heads.k_width)
        rank.all_reduce("qk_norm_all_reduce", 2 * rank.tokens)
        return
    for part in rank.style.head_norms:
        count = heads.n_heads if part == "q" else heads.kv_heads
        rank.norm(f"{part}_norm", width=heads.head_dim, heads=count)


def _latent(rank: Rank, heads: LatentHeads) -> None:
    hidden, cached_width = rank.model.hidden, heads.kv_rank + heads.rope_dim
    # Every rank projects down to the whole of both ranks, in one GEMM.
    rank.linear("qkv_a_proj", "latent", n=heads.q_rank + cached_width, k=hidden)
    if heads.q_rank:
        rank.norm("q_a_norm", width=heads.q_rank)
    rank.norm("kv_a_norm", width=heads.kv_rank)
    q_width = heads.n_heads * (heads.nope_dim + heads.rope_dim)
    rank.linear("q_b_proj", "latent", n=q_width, k=heads.q_rank or hidden)
    included = [*_rotate(rank, (heads.n_heads + 1) * heads.rope_dim), "the write to the KV cache"]
    if heads.indexer:
        _indexer(rank, heads.indexer, heads.top_k, query_width=heads.q_rank or hidden, dtype="fp8")
    rank.add_weights(heads.n_heads * (heads.nope_dim + heads.v_dim) * heads.kv_rank, "latent")
    for group in rank.batch.groups:
        rank.add_cache(group.bs * group.kv_len * cached_width, rank.precision.kv_dtype)
        _latent_core(rank, heads, group, _includes(included))
    rank.linear("o_proj", "out", n=hidden, k=heads.n_heads * heads.v_dim)


def _latent_core(rank: Rank, heads: LatentHeads, group: Sequences, remark: str) -> None:
    """A prompt expands the cache to keys and values. A decode, or sparse attention, moves the
    queries into the cache's space instead, and the result back out."""
    top_k = heads.top_k if group.kv_len > heads.top_k else 0
    absorbed = not group.prefill or top_k > 0
    if absorbed:
        rank.launch(
            "q_absorb", "bmm", bs=heads.n_heads, M=group.tokens, N=heads.kv_rank, K=heads.nope_dim
        )
    else:
        keys, weights = group.bs * group.kv_len, rank.weights_of("latent")
        width = heads.n_heads * (heads.nope_dim + heads.v_dim)
        rank.multiply("kv_b_proj", "gemm", weights, M=keys, N=width, K=heads.kv_rank, bias=False)
        key_width = heads.n_heads * (heads.nope_dim + heads.rope_dim)
        rank.launch_copy(
            "k_concat", keys * key_width, "A copy that joins each key to its rotary part"
        )
    rank.launch(
        _label(rank, "sparse_attention" if top_k else "attention", group),
        "mla",
        remark=remark,
        bs=group.bs,
        seq=group.seq,
        kv_len=group.kv_len,
        n_heads=heads.n_heads,
        kv_lora_rank=heads.kv_rank,
        rope_dim=heads.rope_dim,
        nope_dim=heads.nope_dim,
        v_dim=heads.v_dim,
        kv_dtype=rank.precision.kv_dtype,
        top_k=top_k,
    )
    if absorbed:
        rank.launch(
            "v_absorb", "bmm", bs=heads.n_heads, M=group.tokens, N=heads.v_dim, K=heads.kv_rank
        )


def _indexer(rank: Rank, indexer: Indexer, top_k: int, query_width: int, dtype: str) -> None:
    """Scores every key, on every rank. Its own keys are cached in `dtype`."""
    n_heads, width = indexer.n_heads, indexer.head_dim
    rank.linear("indexer_q_proj", "indexer", n=n_heads * width, k=query_width)
    rank.linear("indexer_k_proj", "indexer", n=width, k=rank.model.hidden)
    rank.linear("indexer_weights_proj", None, n=n_heads, k=rank.model.hidden)
    rank.norm("indexer_k_norm", width=width)
    numel = rank.tokens * (n_heads + 1) * width
    rank.launch_copy("indexer_rotary_embedding", numel, "A rotation of Q and K")
    rank.launch_copy("indexer_quantise", numel, "Quantising Q, and K into its cache")
    for group in rank.batch.groups:
        rank.add_cache(group.bs * group.kv_len * width, dtype)
        # A decode replays one CUDA graph at every length, so it scores a short context too.
        if group.prefill and group.kv_len <= top_k:
            continue
        rank.launch(
            _label(rank, "indexer_scores", group),
            "attention",
            stands_for="Q K^T alone, which is as much work as heads of half the width",
            bs=group.bs,
            seq=group.seq,
            kv_len=group.kv_len,
            n_heads=n_heads,
            kv_heads=1,
            head_dim=max(width // 2, 1),
            kv_dtype=dtype,
        )
        rank.launch(
            _label(rank, "indexer_top_k", group),
            "softmax",
            dtype="fp32",
            stands_for="A choice of the highest scores",
            rows=group.tokens,
            hidden=group.kv_len,
        )


def _recurrent(rank: Rank, heads: RecurrentHeads) -> None:
    hidden, delta_net = rank.model.hidden, heads.kind == "gated delta net"
    # Beside Q, K and V come an output gate, and one step size or two gates for each head.
    width = heads.conv_width + heads.v_width + (0 if delta_net else heads.n_heads)
    rank.linear("in_proj", "recurrent_in", n=width, k=hidden)
    if delta_net:
        rank.linear("gates_proj", None, n=2 * heads.n_heads, k=hidden)
        rank.launch_copy("in_split", rank.tokens * width, "A copy that parts Q, K, V and the gate")
        rank.launch_copy("gates", rank.tokens * 2 * heads.n_heads, "The decay and the step size")
    rank.add_weights(heads.conv_width * heads.conv_taps)
    for group in rank.batch.groups:
        # Each draft token leaves a state of its own, since any of them may be the last accepted.
        bs, seq = (group.bs, group.seq) if group.prefill else (group.tokens, 1)
        rank.add_cache(bs * heads.v_width * heads.head_dim, _STATE_DTYPE)
        rank.add_cache(bs * heads.conv_width * (heads.conv_taps - 1), rank.precision.activations)
        for name, stage in (("causal_conv", "conv"), ("linear_attention", "scan")):
            rank.launch(
                _label(rank, name, group),
                "linear_attention",
                stands_for="" if delta_net or stage == "conv" else "Mamba2's scan",
                bs=bs,
                seq=seq,
                n_heads=heads.n_heads,
                kv_heads=heads.kv_heads,
                head_dim=heads.head_dim,
                v_dim=heads.v_dim,
                stage=stage,
            )
    rank.norm("gated_norm", width=heads.v_dim, heads=heads.n_heads)
    rank.linear("out_proj", "recurrent_out", n=hidden, k=heads.v_width)
