"""What a transformer is made of, whichever words its config uses."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from latpred.architectures.checkpoint import Checkpoint
from latpred.errors import QueryError

_VOCAB_PADDING = 64  # engines round a vocabulary up to a multiple of this


def _split_heads(n_heads: int, tp: int) -> int:
    if n_heads % tp:
        raise QueryError(f"tp={tp} must divide the model's {n_heads} attention heads.")
    return n_heads // tp


def _split_kv_heads(kv_heads: int, tp: int) -> int:
    """KV heads are replicated where there are more ranks than heads."""
    if max(kv_heads, tp) % min(kv_heads, tp):
        raise QueryError(
            f"tp={tp} must divide the model's {kv_heads} KV heads, or be a multiple of it."
        )
    return max(kv_heads // tp, 1)


@dataclass(frozen=True)
class Indexer:
    """The small attention that scores every key, so that sparse attention reads only the best."""

    n_heads: int
    head_dim: int


@dataclass(frozen=True)
class Heads:
    """Multi-head or grouped-query attention."""

    n_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    window: int = 0
    values_are_keys: bool = False  # there is no V projection
    gate_dim: int = 0  # values, for each head, of a gate on the output
    top_k: int = 0  # keys that each query reads, where attention is sparse
    indexer: Indexer | None = None

    def shard(self, tp: int) -> Heads:
        """One rank's heads."""
        n_heads = _split_heads(self.n_heads, tp)
        return replace(self, n_heads=n_heads, kv_heads=_split_kv_heads(self.kv_heads, tp))

    @property
    def q_width(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def k_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def v_width(self) -> int:
        return self.kv_heads * self.v_dim

    @property
    def qkv_width(self) -> int:
        """Outputs of the one GEMM that makes Q, K, V and the gate."""
        values = 0 if self.values_are_keys else self.v_width
        return self.q_width + self.k_width + values + self.n_heads * self.gate_dim


@dataclass(frozen=True)
class LatentHeads:
    """Multi-head latent attention (MLA), which caches one low-rank vector for all heads."""

    n_heads: int
    q_rank: int  # 0 where Q is projected directly
    kv_rank: int
    nope_dim: int  # a key's width without its rotary part
    rope_dim: int
    v_dim: int
    top_k: int = 0  # keys that each query reads, where attention is sparse
    indexer: Indexer | None = None  # None in a sparse layer that reuses an earlier one's choice

    def shard(self, tp: int) -> LatentHeads:
        """One rank's heads. Every rank keeps the whole cache."""
        return replace(self, n_heads=_split_heads(self.n_heads, tp))


@dataclass(frozen=True)
class RecurrentHeads:
    """Linear attention: each head keeps a `head_dim` by `v_dim` state in place of a KV cache."""

    kind: Literal["gated delta net", "Mamba2"]
    n_heads: int  # of values
    kv_heads: int  # of keys, which Mamba2 calls groups
    head_dim: int  # a key's width, which Mamba2 calls the state's size
    v_dim: int
    conv_taps: int

    def shard(self, tp: int) -> RecurrentHeads:
        """One rank's heads."""
        n_heads = _split_heads(self.n_heads, tp)
        return replace(self, n_heads=n_heads, kv_heads=_split_kv_heads(self.kv_heads, tp))

    @property
    def v_width(self) -> int:
        return self.n_heads * self.v_dim

    @property
    def conv_width(self) -> int:
        """Channels of Q, K and V, which a short causal convolution mixes over time."""
        return 2 * self.kv_heads * self.head_dim + self.v_width


AnyHeads = Heads | LatentHeads | RecurrentHeads


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    inter: int
    latent: int = 0  # the width that tokens are projected to for the experts; 0 for none


@dataclass(frozen=True)
class Layer:
    heads: AnyHeads | None
    inter: int  # of the dense MLP, which beside experts is the shared one; 0 for none
    experts: Experts | None = None


@dataclass(frozen=True)
class Style:
    """What a family of models fixes in code, and so leaves out of its config. Default: Llama."""

    norm: Literal["rms_norm", "layer_norm"] = "rms_norm"
    # Before each block, on its sum with the residual, on its output, before it and on its output,
    # or once for attention and MLP that run side by side.
    norms: Literal["pre", "post", "output", "sandwich", "parallel"] = "pre"
    head_norms: Literal["", "qk", "qkv", "whole"] = ""  # "whole" spans all the heads of Q, and of K
    positions: Literal["rotary", "learned", "alibi", "none"] = "rotary"
    partial_rotary: bool = False  # they turn only a part of each head
    output_gate: Literal["", "channel", "head"] = ""  # what attention has one gate value for
    activation: str = "silu"
    gated: bool = True
    gates_shared_expert: bool = False
    clamps_experts: bool = False  # their gate and its other input, each with a bias
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False  # lm_head shares the embedding's weights
    encoder: bool = False
    attention_dropout: bool = False  # these two only in training
    residual_dropout: bool = False


@dataclass(frozen=True)
class Architecture:
    name: str
    hidden: int
    vocab: int
    layers: tuple[Layer, ...]
    style: Style
    max_positions: int = 0  # 0 where the config does not say
    causal: bool = True
    has_lm_head: bool = True
    can_decode: bool = True
    capped_logits: bool = False
    drafts: bool = False  # it has a multi-token prediction (MTP) layer that proposes draft tokens
    encoder_parameters: int = 0  # of its vision and audio encoders, which only take memory here
    checkpoint: Checkpoint | None = None  # how its weights are quantised, if they are
    notes: tuple[str, ...] = ()

    def __hash__(self) -> int:
        # Hashing every layer would take longer than pricing a step.
        return hash((self.name, self.hidden, self.vocab, len(self.layers)))

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    def vocab_shard(self, tp: int) -> int:
        """One rank's rows of the embedding. Engines pad a vocabulary that does not divide."""
        return self.vocab // tp if self.vocab % tp == 0 else -(-self.padded_vocab // tp)

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // _VOCAB_PADDING) * _VOCAB_PADDING
