"""The kernels of a layer's MLP and experts, with the traffic between ranks that they need."""

from __future__ import annotations

import math

from latpred.architectures.architecture import Experts, Layer
from latpred.architectures.checkpoint import Part
from latpred.errors import QueryError
from latpred.schedule.launches import COMMUNICATION, COMPUTE
from latpred.workloads.serving.deployment import ceil_div
from latpred.workloads.serving.rank import SIDE, Rank

_SMALL_SHARE = 0.25  # of the weights of a token's routed experts


def feed_forward(rank: Rank, layer: Layer) -> None:
    if layer.inter and layer.experts:
        # The dense MLP is then a shared expert. A small one runs beside the routed ones, so
        # `simulate` hides its time, although `predict_model`'s sum of kernels keeps it.
        beside = rank.has_room_to_overlap and _is_small(layer.inter, layer.experts)
        with rank.on(SIDE if beside else COMPUTE, after=(COMPUTE, COMMUNICATION)):
            _mlp(rank, layer.inter, shared=True)
        _experts(rank, layer.experts)
        with rank.on(COMPUTE, after=(SIDE, COMMUNICATION)):
            _join_shared(rank)
    elif layer.experts:
        _experts(rank, layer.experts)
    else:
        _mlp(rank, layer.inter, shared=False)
    rank.all_reduce()


def _is_small(shared_inter: int, experts: Experts) -> bool:
    """Engines put a shared expert on a second stream. A large one competes for the same memory."""
    return shared_inter <= _SMALL_SHARE * experts.top_k * experts.inter


def activation(rank: Rank, name: str, numel: int, gated: bool) -> None:
    function = rank.style.activation
    op = "silu_mul" if gated else "relu" if "relu" in function else "gelu"
    exact = function in ("silu", "swish") if gated else function == op or "gelu" in function
    stands_for = "" if exact else f"{'Gated ' if gated else ''}{function[:40]}"
    rank.launch(name, op, stands_for=stands_for, numel=numel)


def _mlp(rank: Rank, inter: int, shared: bool) -> None:
    style, hidden = rank.style, rank.model.hidden
    width = rank.split(inter, rank.layout.attention_tp, "MLP width")
    prefix = "shared_" if shared else ""
    rank.linear(
        prefix + ("gate_up_proj" if style.gated else "up_proj"),
        "shared_up" if shared else "up",
        n=2 * width if style.gated else width,
        k=hidden,
        bias=style.mlp_bias,
    )
    activation(rank, f"{prefix}activation", rank.tokens * width, style.gated)
    part: Part = "shared_down" if shared else "down"
    rank.linear(f"{prefix}down_proj", part, n=hidden, k=width, bias=style.mlp_bias)


def _join_shared(rank: Rank) -> None:
    if rank.style.gates_shared_expert:
        rank.launch_copy("shared_gate_proj", rank.numel, "A dot product for each token")
        rank.add_weights(rank.model.hidden)
        rank.launch("shared_gate", "silu_mul", stands_for="A sigmoid gate", numel=rank.numel)
    if rank.style.norms == "sandwich":
        # Gemma 4 normalises each branch by itself, so each is reduced by itself.
        rank.all_reduce()
        for name in ("router_norm", "moe_norm", "shared_output_norm", "moe_output_norm"):
            rank.norm(name)
    rank.launch("shared_add", "add", numel=rank.numel)


def _experts(rank: Rank, experts: Experts) -> None:
    layout, hidden = rank.layout, rank.model.hidden
    if experts.count % layout.ep:
        raise QueryError(f"ep={layout.ep} must divide the model's {experts.count} experts.")
    inter = rank.split(experts.inter, layout.tp // layout.ep, "expert width")
    width = experts.latent or hidden
    rank.linear("router", None, n=experts.count, k=hidden)
    if experts.latent:
        rank.linear("latent_down_proj", "shared_up", n=width, k=hidden)
    _exchange(rank, "expert_dispatch", "all_gather", experts, width)
    rank.multiply(
        "experts",
        "moe",
        rank.weights_of("experts"),
        remark="Includes the routing and the activation.",
        tokens=rank.all_tokens,
        hidden=width,
        inter=experts.inter,
        experts=experts.count,
        top_k=experts.top_k,
        tp=layout.tp // layout.ep,
        ep=layout.ep,
        skew=rank.engine.skew,
        gated=rank.style.gated,
    )
    matrices = 3 if rank.style.gated else 2
    rank.add_weights(matrices * width * inter * experts.count / layout.ep, "experts")
    _exchange(rank, "expert_combine", "reduce_scatter", experts, width)
    if experts.latent:
        rank.linear("latent_up_proj", "shared_down", n=hidden, k=width)


def _exchange(rank: Rank, name: str, to_all: str, experts: Experts, width: int) -> None:
    """With data-parallel attention, tokens travel to their experts' ranks and back.

    Where each expert lies on one rank, a token goes once to each rank that it needs. Where ranks
    split the experts, all need every token, which is the collective `to_all`.
    """
    layout = rank.layout
    if layout.dp == 1:
        return
    if layout.ep < layout.tp:
        rank.collective(name, to_all, numel=rank.all_tokens * width, gpus=layout.tp)
        return
    ranks_reached = layout.ep * (1 - (1 - 1 / layout.ep) ** experts.top_k)
    sent = math.ceil(ceil_div(rank.tokens, layout.attention_tp) * ranks_reached)
    rank.collective(name, "all_to_all", numel=sent * width, gpus=layout.tp)
