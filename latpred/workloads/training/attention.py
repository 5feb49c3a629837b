"""A layer's attention in training, from its first projection to its last."""

from __future__ import annotations

from typing import NamedTuple

from latpred.architectures.architecture import (
    AnyHeads,
    Heads,
    Indexer,
    LatentHeads,
    RecurrentHeads,
)
from latpred.schedule import network
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import Launch, Repeat
from latpred.workloads.training import pointwise
from latpred.workloads.training.linear import Linear, linear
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
    beside,
    communicate,
)

_RESHAPE = Move(2, 2, "strided")
# Unfused, what comes before the softmax, and after its gradient. `transformers` scales the scores
# and adds a mask. Megatron widens them first, and its masked_fill copies them and then fills.
_HALF_MASK = (COPY, _RESHAPE, WIDEN), (NARROW, COPY)
_SCALE_AND_FILL = (Move(4, 4), Move(4, 4), Move(5, 4, "strided"))
_FP32_MASK = (WIDEN, *_SCALE_AND_FILL), (*_SCALE_AND_FILL, NARROW)
_GATE_KERNELS = {True: 2, False: 18}  # for a scan's decay and step size, by whether they are fused
_MERGE = Move(6, 4, "strided")  # a ring's partial result into the fp32 sum of the others


class _Core(NamedTuple):
    """What lies between the projections, on one GPU."""

    n_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    window: int = 0
    top_k: int = 0  # keys from anywhere, which are priced as a window of so many

    @property
    def reach(self) -> int:
        """The keys that a query reads; 0 for all."""
        return self.window or self.top_k

    @property
    def kv_width(self) -> int:
        return self.kv_heads * (self.head_dim + self.v_dim)

    @property
    def out_width(self) -> int:
        return self.n_heads * self.v_dim


def attention(tape: Tape, heads: AnyHeads) -> None:
    own = heads.shard(tape.layout.tp)
    if isinstance(own, Heads):
        _grouped(tape, own)
    elif isinstance(own, LatentHeads):
        _latent(tape, own)
    else:
        _recurrent(tape, own)


def _grouped(tape: Tape, heads: Heads) -> None:
    style, hidden, tokens = tape.style, tape.model.hidden, tape.tokens
    widths = [heads.q_width + heads.n_heads * heads.gate_dim, heads.k_width]
    widths += [] if heads.values_are_keys else [heads.v_width]
    linear(tape, Linear("qkv_proj", tuple(widths), hidden, "columns", style.qkv_bias))
    if style.head_norms == "whole":
        for name, width in (("q_norm", heads.q_width), ("k_norm", heads.k_width)):
            pointwise.norm(tape, name, rows=tokens, width=width)
    else:
        for part in style.head_norms:
            count = heads.n_heads if part == "q" else heads.kv_heads
            pointwise.norm(tape, f"{part}_norm", rows=tokens * count, width=heads.head_dim)
    pointwise.rotary(tape, heads.q_width, heads.k_width)
    if heads.indexer:
        _indexer(tape, heads.indexer, hidden)
    core = _Core(
        heads.n_heads, heads.kv_heads, heads.head_dim, heads.v_dim, heads.window, heads.top_k
    )
    _core(tape, core)
    if heads.gate_dim:
        pointwise.activation(tape, "attention_gate", tokens * core.out_width, gated=True)
    _output(tape, core, is_gated=bool(heads.gate_dim))


def _output(tape: Tape, core: _Core, *, is_gated: bool = False) -> None:
    """Flash attention saves its own result, which is this projection's input."""
    is_saved = tape.recipe.attention != "eager" and tape.layout.checkpointing != "selective"
    layer = Linear("o_proj", (tape.model.hidden,), core.out_width, "rows", tape.style.out_bias)
    linear(tape, layer._replace(input_is_saved=is_saved and not is_gated))


def _latent(tape: Tape, heads: LatentHeads) -> None:
    """Training expands the low-rank vector to every head's key and value."""
    hidden, n_heads, tokens = tape.model.hidden, heads.n_heads, tape.tokens
    head_dim = heads.nope_dim + heads.rope_dim
    ranks = (heads.q_rank, heads.kv_rank + heads.rope_dim)
    linear(tape, Linear("qkv_a_proj", tuple(filter(None, ranks)), hidden))
    if heads.q_rank:
        pointwise.norm(tape, "q_a_norm", width=heads.q_rank)
    pointwise.norm(tape, "kv_a_norm", width=heads.kv_rank)
    linear(tape, Linear("q_b_proj", (n_heads * head_dim,), heads.q_rank or hidden, "columns"))
    kv_width = n_heads * (heads.nope_dim + heads.v_dim)
    linear(tape, Linear("kv_b_proj", (kv_width,), heads.kv_rank, "columns"))
    pointwise.rotary(tape, n_heads * heads.rope_dim, heads.rope_dim)
    # Q and K are each joined to their rotary part, and V is parted from K.
    joins = tape.moving("qkv_concat", tokens * n_heads * (2 * head_dim + heads.v_dim), _RESHAPE)
    tape.record(joins, joins)
    if heads.indexer:
        _indexer(tape, heads.indexer, heads.q_rank or hidden)
    core = _Core(n_heads, n_heads, head_dim, heads.v_dim, top_k=heads.top_k)
    _core(tape, core)
    _output(tape, core)


def _indexer(tape: Tape, indexer: Indexer, query_width: int) -> None:
    """It scores every key, so that attention reads only the best. Its own loss trains it."""
    n_heads, width = indexer.n_heads, indexer.head_dim
    linear(tape, Linear("indexer_q_proj", (n_heads * width,), query_width))
    linear(tape, Linear("indexer_k_proj", (width, n_heads), tape.model.hidden))
    # Q K^T alone is as much work as heads of half the width.
    scores = _Core(n_heads, 1, max(width // 2, 1), max(width // 2, 1))
    name, seq, kv_len = "indexer_scores", tape.seq, (tape.recipe.seq + tape.seq) // 2
    forward, backward = (_flash(tape, scores, seq, kv_len, name, backward=x) for x in (False, True))
    tape.record([forward], [backward])


def _core(tape: Tape, core: _Core) -> None:
    seq = tape.recipe.seq
    window = min(core.reach or seq, seq)
    keys = window - window * (window - 1) / (2 * seq) if tape.model.causal else window
    tape.flops += 6 * tape.tokens * keys * core.n_heads * (core.head_dim + core.v_dim)
    input_bytes = HALF_BYTES * tape.tokens * (core.n_heads * core.head_dim + core.kv_width)
    if tape.recipe.attention == "eager":
        forward, backward, own_bytes, scratch_bytes = _eager(tape, core)
    else:
        forward, backward = (_flash_pass(tape, core, backward=x) for x in (False, True))
        own_bytes = HALF_BYTES * tape.tokens * core.out_width
        scratch_bytes = input_bytes + 3 * own_bytes  # the gradients, with Q's also in fp32
    if tape.layout.checkpointing == "selective":
        backward, own_bytes, scratch_bytes = forward + backward, 0, own_bytes + scratch_bytes
    if tape.framework.merges_projections:  # whose gradient is one tensor
        backward += tape.moving("qkv_concat", input_bytes / HALF_BYTES, Move(2, 2, "concat"))
    tape.record(forward, backward, saved_bytes=input_bytes + own_bytes, scratch_bytes=scratch_bytes)


def _flash(
    tape: Tape,
    core: _Core,
    seq: int,
    kv_len: int,
    name: str = "attention",
    *,
    backward: bool,
    whole: bool = False,
) -> Launch[Kernel]:
    """`whole` is a block of scores that no mask cuts."""
    causal = tape.model.causal and not whole
    launched = tape.op(
        name,
        "attention",
        bs=tape.layout.micro_batch,
        seq=seq,
        kv_len=kv_len,
        n_heads=core.n_heads,
        kv_heads=core.kv_heads,
        head_dim=core.head_dim,
        causal=causal,
        window=core.reach if causal and core.reach < kv_len else 0,
        dropout=tape.style.attention_dropout,
        backward=backward,
    )
    backend = "" if tape.recipe.attention == "eager" else tape.recipe.attention
    return launched._replace(kernel=launched.kernel._replace(backend=backend))


def _flash_pass(tape: Tape, core: _Core, *, backward: bool) -> Launches:
    """With context parallelism, keys and values go round a ring while each GPU works on the last.

    A GPU has an early and a late part of each sequence, so under a causal mask every later turn is
    half a block of scores.
    """
    cp, seq = tape.layout.cp, tape.seq
    own = _flash(tape, core, seq, seq, backward=backward)
    if cp == 1:
        return [own]
    turns, queries, keys = cp - 1, seq, seq // 2 if tape.model.causal else seq
    if core.window:  # the first queries of each of its two parts reach back to another GPU's keys
        turns = min(turns, -(-2 * core.window // seq))
        queries, keys = min(queries, core.window), min(keys, core.window)
    elif core.top_k:  # its own turn was priced with all the scores
        keys = 1
    other = _flash(tape, core, queries, keys, backward=backward, whole=True)
    # Backward, their gradients travel with them.
    values = tape.tokens * core.kv_width * (1 + backward)
    kernel = network.send("context_send", tape.recipe.dtype, values)
    ranks = tape.context_ranks
    send = communicate(kernel, (ranks[0], ranks[-1]))
    if backward:
        merge = tape.moving("context_merge", tape.tokens * (core.out_width + core.kv_width), ADD)
    else:
        merge = tape.moving("context_merge", tape.tokens * core.out_width, _MERGE)
    turn = [send, *beside([other]), *merge]
    return [send, *beside([own]), *merge, Repeat(turns - 1, turn), other, *merge]


def _eager(tape: Tape, core: _Core) -> tuple[Launches, Launches, float, float]:
    """Both passes over the whole matrix of scores; the bytes that they save, and hold briefly."""
    seq, matrices = tape.seq, tape.layout.micro_batch * core.n_heads
    scores, name = matrices * seq * seq, "attention"

    def product(layout: str, n: int, k: int) -> Launch[Kernel]:
        return tape.op(name, "bmm", bs=matrices, M=seq, N=n, K=k, layout=layout)

    if is_fused := tape.recipe.fused:
        # Megatron's kernel scales and masks too, and reads only what a causal mask leaves.
        read_bytes = 1 if tape.model.causal else 2
        forward = tape.moving(name, scores, Move(read_bytes, 2))
        backward = tape.moving(name, scores, Move(2 * read_bytes, 2))
        saved_bytes, scratch_bytes = HALF_BYTES, 2 * HALF_BYTES
    else:
        softmax, gradient = (
            tape.op(name, "softmax", dtype="fp32", rows=matrices * seq, hidden=seq, backward=each)
            for each in (False, True)
        )
        before, after = _FP32_MASK if tape.framework.masks_in_fp32 else _HALF_MASK
        forward = [*tape.moving(name, scores, *before), softmax, *tape.moving(name, scores, NARROW)]
        backward = [*tape.moving(name, scores, WIDEN), gradient, *tape.moving(name, scores, *after)]
        saved_bytes, scratch_bytes = FULL_BYTES + HALF_BYTES, 2 * FULL_BYTES
    if tape.style.attention_dropout:
        forward += tape.moving(name, scores, pointwise.DROPOUT)
        backward[:0] = tape.moving(name, scores, pointwise.DROPOUT_BACKWARD)
        saved_bytes += 1 + HALF_BYTES * is_fused
    # The result goes back from heads to tokens, and shared keys and values are repeated.
    copies = 1 + 2 * (core.kv_heads < core.n_heads)
    reshapes = tape.moving(name, tape.tokens * core.out_width, *[_RESHAPE] * copies)
    qk, v = core.head_dim, core.v_dim
    return (
        [product("nt", seq, qk), *forward, product("nn", v, seq), *reshapes],
        [
            *(*reshapes, product("nt", seq, v), product("tn", v, seq)),
            *(*backward, product("nn", qk, seq), product("tn", qk, seq)),
        ],
        saved_bytes * scores,
        scratch_bytes * scores,
    )


def _recurrent(tape: Tape, heads: RecurrentHeads) -> None:
    """Nothing times a scan's backward pass. Like a product's, it is taken as twice the forward."""
    hidden, tokens = tape.model.hidden, tape.tokens
    gates = (heads.n_heads,) * (2 if heads.kind == "gated delta net" else 1)
    linear(tape, Linear("in_proj", (heads.conv_width, heads.v_width, *gates), hidden, "columns"))
    small = tape.moving("gates", tokens * sum(gates), *[COPY] * _GATE_KERNELS[tape.recipe.fused])
    tape.record(small, small)
    tape.add_weight(heads.conv_width, heads.conv_taps)
    tape.flops += 3 * 4 * tokens * heads.v_width * heads.head_dim
    # With context parallelism, GPUs trade their tokens for whole sequences of some heads.
    ranks = tape.context_ranks
    trade = tape.collective("context_trade", "all_to_all", tokens * heads.conv_width, ranks)
    for name, stage in (("causal_conv", "conv"), ("linear_attention", "scan")):
        kernel = tape.op(
            name,
            "linear_attention",
            bs=tape.layout.micro_batch,
            seq=tape.seq,
            n_heads=heads.n_heads,
            kv_heads=heads.kv_heads,
            head_dim=heads.head_dim,
            v_dim=heads.v_dim,
            stage=stage,
        )
        saved_bytes = HALF_BYTES * tokens * heads.conv_width
        tape.record([*trade, kernel], [kernel, kernel, *trade], saved_bytes=saved_bytes)
    pointwise.norm(tape, "gated_norm", rows=tokens * heads.n_heads, width=heads.v_dim)
    pointwise.activation(tape, "attention_gate", tokens * heads.v_width, gated=True)
    linear(tape, Linear("out_proj", (hidden,), heads.v_width, "rows"))
