"""A model's embedding, layers and head, as one GPU runs them for one micro-batch."""

from __future__ import annotations

import functools
import math

from latpred.architectures.architecture import Layer
from latpred.errors import QueryError
from latpred.workloads.training import pointwise
from latpred.workloads.training.attention import attention
from latpred.workloads.training.feed_forward import feed_forward
from latpred.workloads.training.layout import TrainingLayout
from latpred.workloads.training.linear import Linear, linear
from latpred.workloads.training.recipe import Recipe
from latpred.workloads.training.tape import ADD, COPY, HALF_BYTES, Move, Piece, Tape

_VOCAB_PADDING = 128  # Megatron rounds each GPU's part up to a multiple of this


def pieces_of(recipe: Recipe, layout: TrainingLayout) -> tuple[Piece, ...]:
    """The embedding, each layer, and the head. Layers that are alike are one object."""
    # A plan's many layouts differ mostly in what a layer does not see.
    own = layout._replace(pp=1, virtual_stages=1, zero=0, grad_accum=1)
    # Its groups' places in their nodes repeat after so many GPUs.
    groups = (layout.tp * layout.cp, layout.tp * layout.ep, recipe.node_gpus)
    own = own._replace(gpus=min(layout.gpus, math.lcm(*groups)))
    layers = _layers(recipe, own)
    # The ends are never run again, and a head on another stage has a table of its own.
    ends = own._replace(
        gpus=min(layout.gpus, math.lcm(layout.tp, recipe.node_gpus)),
        ep=1,
        checkpointing="none",
        pp=min(layout.pp, 2),
    )
    pieces = (_embedding(recipe, ends), *layers, _head(recipe, ends))
    if not any(piece.trained_values for piece in pieces):
        raise QueryError(f"{recipe.model.name} has no linear layer for LoRA to adapt.")
    return pieces


@functools.lru_cache(maxsize=512)
def _layers(recipe: Recipe, layout: TrainingLayout) -> tuple[Piece, ...]:
    layers = recipe.model.layers
    kinds = {layer: _layer(Tape(recipe, layout), layer) for layer in dict.fromkeys(layers)}
    return tuple(kinds[layer] for layer in layers)


def _vocab_shard(tape: Tape) -> int:
    multiple = _VOCAB_PADDING if tape.framework.pads_vocabulary else 1
    return -(-tape.model.vocab // (multiple * tape.layout.tp)) * multiple


@functools.lru_cache(maxsize=512)
def _embedding(recipe: Recipe, layout: TrainingLayout) -> Piece:
    tape, model = Tape(recipe, layout), recipe.model
    vocab, numel, is_trained = (
        _vocab_shard(tape),
        tape.tokens * model.hidden,
        not tape.recipe.lora_rank,
    )
    tape.add_weight(vocab, model.hidden, is_table=True)
    if model.encoder_parameters:
        tape.weights.append(
            tape.weights[0]._replace(sizes=(model.encoder_parameters,), trained=False)
        )
    total = "reduce_scatter" if layout.splits_sequence else "all_reduce"
    forward = tape.moving("embedding", numel, Move(2, 2, "gather"))
    forward += tape.collective("embedding", total, numel)
    # Its gradient is a whole table, of which the tokens touch a few rows.
    backward = tape.collective("embedding", "all_gather", numel) if layout.splits_sequence else []
    touched = Move(2 * tape.tokens / vocab, 2, "scatter")
    backward += tape.moving("embedding", vocab * model.hidden, touched)
    if tape.framework.accumulates_in_gemm:  # which this is not
        backward += tape.moving("embedding", vocab * model.hidden, Move(6, 4))
    if tape.style.positions == "learned":
        tape.add_weight(max(model.max_positions, 1), model.hidden, is_table=True)
        forward += tape.moving("position_embedding", tape.numel, COPY, ADD)
        backward += tape.moving("position_embedding", tape.numel, COPY)
    tape.record(forward, backward if is_trained else ())
    if tape.style.norms == "post" or tape.style.positions == "alibi":
        pointwise.norm(tape, "embedding_norm")
    return Piece(tape)


def _layer(tape: Tape, layer: Layer) -> Piece:
    if layer.heads:
        _before_block(tape, "attention")
        attention(tape, layer.heads)
        _after_block(tape, "attention")
    if layer.inter or layer.experts:
        if tape.style.norms != "parallel":
            _before_block(tape, "mlp")
        feed_forward(tape, layer)
        _after_block(tape, "mlp")
    if tape.layout.checkpointing == "full":
        stops = tape.recomputed if tape.framework.stops_recomputing_early else None
        tape.backward[:0] = tape.forward[:stops]
        tape.saved_bytes = HALF_BYTES * tape.numel
    tape.peak_bytes += 2 * HALF_BYTES * tape.numel  # its output, and the stream's gradient
    return Piece(tape)


def _before_block(tape: Tape, block: str) -> None:
    if tape.style.norms not in ("post", "output"):
        pointwise.norm(tape, f"{block}_norm")


def _after_block(tape: Tape, block: str) -> None:
    if tape.style.norms in ("post", "output", "sandwich"):
        pointwise.norm(tape, f"{block}_output_norm")
    pointwise.residual(tape)


@functools.lru_cache(maxsize=512)
def _head(recipe: Recipe, layout: TrainingLayout) -> Piece:
    """An encoder whose config names no head is trained through a small one, which is left out."""
    tape, model, style = Tape(recipe, layout), recipe.model, recipe.model.style
    if style.norms != "post":
        pointwise.norm(tape, "final_norm")
    if not model.has_lm_head:
        return Piece(tape)
    if style.encoder:
        linear(
            tape, Linear("head_transform", (model.hidden,), model.hidden, bias=True, kind="other")
        )
        pointwise.activation(tape, "head_activation", tape.numel, gated=False)
        pointwise.norm(tape, "head_norm")
    vocab = _vocab_shard(tape)
    head = Linear("lm_head", (vocab,), model.hidden, "columns", kind="lm_head")
    linear(tape, head._replace(is_tied=style.tied and layout.pp == 1))
    if model.capped_logits:
        numel = tape.tokens * vocab
        cap = tape.moving("logit_softcap", numel, *[COPY] * (0 if tape.recipe.fused else 3))
        tape.record(cap, cap, saved_bytes=HALF_BYTES * numel * bool(cap))
    pointwise.cross_entropy(tape, vocab)
    return Piece(tape)
