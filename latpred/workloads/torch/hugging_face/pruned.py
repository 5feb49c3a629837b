"""A Llama whose layers differ in size or lack a block, as after an architecture search."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from latpred.architectures.architecture import Heads, Layer


class _NoAttention(torch.nn.Module):
    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        return hidden_states, None


def prune(model: Any, layers: Sequence[Layer]) -> None:
    """Give each layer of a `LlamaForCausalLM` its own sizes."""
    attentions = 0  # the cache has an entry for each
    for block, layer in zip(model.model.layers, layers, strict=True):
        config = copy.copy(model.config)
        config.intermediate_size = layer.inter
        if isinstance(layer.heads, Heads):
            config.num_attention_heads = layer.heads.n_heads
            config.num_key_value_heads = layer.heads.kv_heads
            config.head_dim = layer.heads.head_dim
            block.self_attn = type(block.self_attn)(config, attentions).to(model.dtype)
            attentions += 1
        else:
            block.self_attn, block.input_layernorm = _NoAttention(), torch.nn.Identity()
        if layer.inter:
            block.mlp = type(block.mlp)(config).to(model.dtype)
        else:
            block.mlp = block.post_attention_layernorm = torch.nn.Identity()
