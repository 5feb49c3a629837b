"""A layer's MLP and experts in training, with the tokens that travel to them."""

from __future__ import annotations

from latpred.architectures.architecture import Experts, Layer
from latpred.errors import QueryError
from latpred.schedule.launches import COMPUTE, Wait
from latpred.workloads.training import pointwise
from latpred.workloads.training.linear import Linear, linear
from latpred.workloads.training.tape import ADD, HALF_BYTES, Launches, Move, Tape

# Small kernels that choose the experts, sort the tokens by them, and find the balancing loss.
_ROUTING_KERNELS = {True: 12, False: 20}  # by whether they are fused
_GATHER = Move(2, 2, "gather")
# Weighing the experts' results and adding up each token's, fused and as `transformers` does.
_COMBINE = {
    True: (Move(2, 1, "gather"),),
    False: (Move(2, 2, "strided"), Move(2, 4, "strided"), Move(4, 1)),
}
_COMBINE_BACKWARD = {
    True: (Move(3, 2, "gather"),),
    False: (Move(4, 4, "strided"), Move(2, 4, "strided"), Move(4, 2, "cast"), Move(4, 0), _GATHER),
}
# gpt-oss gathers and adds a bias for each row, clamps both inputs, and scales and shifts them.
_CLAMP = (
    (Move(0, 4, "gather"), Move(8, 4), *[Move(2, 2, "strided")] * 4, Move(0, 2, "gather"), ADD),
    (*[Move(4, 2, "strided")] * 6, Move(8, 4), Move(4, 0, "scatter"), Move(2, 0, "scatter")),
)


def feed_forward(tape: Tape, layer: Layer) -> None:
    if layer.inter:
        width = tape.split(layer.inter, "MLP width")
        prefix = "shared_" if layer.experts else ""
        _mlp(tape, prefix, tape.model.hidden, width, Linear("", (), 0, bias=tape.style.mlp_bias))
    if layer.experts:
        _experts(tape, layer.experts)
    if layer.inter and layer.experts:
        add = tape.moving("shared_add", tape.numel, ADD)
        tape.record(add, add)


def _mlp(tape: Tape, prefix: str, hidden: int, width: int, like: Linear) -> None:
    """`like` has what its two linear layers share. Experts do their own collectives."""
    gated, is_dense = tape.style.gated, not like.groups
    like = like._replace(kind="mlp" if is_dense else "experts")
    up = like._replace(name=f"{prefix}up_proj", widths=(width,) * (1 + gated), k=hidden)
    down = like._replace(name=f"{prefix}down_proj", widths=(hidden,), k=width)
    if is_dense:
        up, down = up._replace(split="columns"), down._replace(split="rows")
    else:
        up = up._replace(widths=(sum(up.widths),))
    linear(tape, up)
    numel = (like.rows or tape.tokens) * width
    if not is_dense and tape.style.clamps_experts and not tape.recipe.fused:
        forward, backward = (tape.moving("expert_clamp", numel, *x) for x in _CLAMP)
        tape.record(forward, backward, saved_bytes=2 * HALF_BYTES * numel)
    halves = tape.framework.merges_projections or not is_dense
    pointwise.activation(tape, f"{prefix}activation", numel, gated=gated, halves=halves)
    linear(tape, down)


def _experts(tape: Tape, experts: Experts) -> None:
    """Each GPU routes its own tokens. Tensor-parallel ones then gather what they all received."""
    layout, hidden, is_fused = tape.layout, tape.model.hidden, tape.recipe.fused
    if experts.count % layout.ep:
        raise QueryError(f"ep={layout.ep} must divide the model's {experts.count} experts.")
    inter, width = tape.split(experts.inter, "expert width"), experts.latent or hidden
    linear(tape, Linear("router", (experts.count,), hidden, kind="other"))
    routing = tape.moving("routing", tape.rows * experts.count, Move(4, 4))
    routing *= _ROUTING_KERNELS[is_fused]
    tape.record(routing, routing[: len(routing) // 2])
    if experts.latent:
        linear(tape, Linear("latent_down_proj", (width,), hidden, kind="mlp"))

    sent, rows = tape.rows * experts.top_k * width, tape.tokens * experts.top_k
    exchange = tape.collective("expert_exchange", "all_to_all", sent, tape.expert_ranks)
    if layout.splits_sequence:
        gather = tape.collective("expert_gather", "all_gather", rows * width)
        total = tape.collective("expert_sum", "reduce_scatter", rows * width)
    else:
        gather, total = [], tape.collective("expert_sum", "all_reduce", tape.tokens * width)
    # What arrives from each GPU is sorted again, by expert.
    again = tape.moving("expert_sort", rows * width, _GATHER) if exchange or gather else []
    counts: Launches = [Wait(after=(COMPUTE,))] * tape.framework.reads_expert_counts
    there, back = [*exchange, *gather, *again], [*again, *total, *exchange]

    permute = tape.moving("expert_permute", sent, _GATHER)
    tape.record([*permute, *counts, *there], [*back, *permute])
    _mlp(
        tape,
        "expert_",
        width,
        inter,
        Linear("", (), 0, rows=rows, groups=experts.count // layout.ep),
    )
    tape.record(
        [*back, *tape.moving("expert_combine", sent, *_COMBINE[is_fused])],
        [*tape.moving("expert_combine", sent, *_COMBINE_BACKWARD[is_fused]), *there],
        # A fused activation applies the router's weights, so the results need not be saved.
        saved_bytes=0 if is_fused else HALF_BYTES * sent,
        scratch_bytes=2 * HALF_BYTES * rows * width,
    )
    if experts.latent:
        linear(tape, Linear("latent_up_proj", (hidden,), width, kind="mlp"))
