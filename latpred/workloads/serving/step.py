"""The schedule of one step of a serving engine, and the memory that its GPUs hold."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from latpred.architectures.architecture import Layer
from latpred.core.memory import Live
from latpred.errors import QueryError
from latpred.ops.base import MAX_SIZE
from latpred.schedule import network
from latpred.schedule.folding import repeat_folds
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import (
    COMMUNICATION,
    COMPUTE,
    Launch,
    Schedule,
    Stream,
    map_launches,
)
from latpred.workloads.serving.attention import attention
from latpred.workloads.serving.deployment import Batch, Deployment
from latpred.workloads.serving.feed_forward import activation, feed_forward
from latpred.workloads.serving.rank import Rank


class Stage(NamedTuple):
    """One GPU of a pipeline stage."""

    schedule: Schedule[Kernel]
    held: Live  # between steps: its weights and its cache


class Step:
    """One micro-batch's way through every stage. A pipeline holds one for each of its stages."""

    def __init__(self, deployment: Deployment, batch: Batch) -> None:
        if batch.tokens > MAX_SIZE:
            raise QueryError(f"That is {batch.tokens:,} tokens; a step takes up to {MAX_SIZE:,}.")
        self._deployment, self._batch = deployment, batch
        self.stages = _stages(deployment, batch.share(deployment.layout.pp))

    @property
    def held(self) -> list[Live]:
        """Every stage keeps its layers' cache for the whole batch, not only for a micro-batch."""
        whole = self.stages if len(self.stages) == 1 else _stages(self._deployment, self._batch)
        return [stage.held for stage in whole]

    @property
    def schedule(self) -> Schedule[Kernel]:
        """The launches of all the stages, each of which starts when the one before it has sent."""
        whole = list(self.stages[0].schedule)
        for rank, stage in enumerate(self.stages[1:], start=1):
            whole += map_launches(stage.schedule, functools.partial(_on_later_stage, rank=rank))
        return whole


def _on_later_stage(launch: Launch[Kernel], rank: int) -> Launch[Kernel]:
    own = [each._replace(rank=rank) for each in launch.after if isinstance(each, Stream)]
    sender = COMMUNICATION._replace(rank=rank - 1)
    return launch._replace(stream=launch.stream._replace(rank=rank), after=(*own, sender))


def _stages(deployment: Deployment, batch: Batch) -> list[Stage]:
    kinds = [_layer(Rank(deployment, batch, weights), layer) for layer, weights in deployment.kinds]
    layers = [kind.launches for kind in kinds]
    stages = []
    for number, counts in enumerate(deployment.layer_counts):
        is_last = number == deployment.layout.pp - 1
        first = Rank(deployment, batch) if number else _embedding(Rank(deployment, batch))
        last = _ending(deployment, batch) if is_last else _send(Rank(deployment, batch), number)
        weight_bytes, cache_bytes = first.weight_bytes + last.weight_bytes, last.cache_bytes
        for kind, count in counts.items():
            weight_bytes += count * kinds[kind].weight_bytes
            cache_bytes += count * kinds[kind].cache_bytes
        middle = repeat_folds(deployment.layer_folds[number], layers)
        schedule = [*first.launches, *middle, *last.launches]
        stages.append(Stage(schedule, Live(weight_bytes, cache_bytes)))
    return stages


def _embedding(rank: Rank) -> Rank:
    model = rank.model
    rank.launch_copy("embedding", rank.numel, "A gather of rows")
    rank.add_weights(model.vocab_shard(rank.layout.attention_tp) * model.hidden)
    rank.all_reduce("embedding_all_reduce")
    if rank.style.positions == "learned":
        rank.launch_copy("position_embedding", rank.numel, "A gather of rows")
        rank.launch("position_add", "add", numel=rank.numel)
        rank.add_weights(model.max_positions * model.hidden)
    if rank.style.norms == "post" or rank.style.positions == "alibi":
        rank.norm("embedding_norm")
    return rank


def _layer(rank: Rank, layer: Layer) -> Rank:
    if layer.heads:
        _before_block(rank, "attention")
        attention(rank, layer.heads)
        _after_block(rank, "attention")
    if layer.inter or layer.experts:
        if rank.style.norms == "parallel":
            rank.launch("residual_add", "add", numel=rank.numel)
        else:
            _before_block(rank, "mlp")
        feed_forward(rank, layer)
        _after_block(rank, "mlp")
    return rank


def _before_block(rank: Rank, block: str) -> None:
    if rank.style.norms in ("post", "output"):
        return
    # TensorRT-LLM's all-reduce also adds the residual and normalises, so the norm runs beside it.
    fused = rank.engine.backend == "trtllm" and rank.layout.attention_tp > 1
    if fused and rank.has_room_to_overlap:
        with rank.on(COMPUTE, after=()):
            rank.norm(f"{block}_norm", residual=True)
    else:
        rank.norm(f"{block}_norm", residual=True)


def _after_block(rank: Rank, block: str) -> None:
    if rank.style.norms in ("post", "output", "sandwich"):
        rank.norm(f"{block}_output_norm", residual=rank.style.norms != "sandwich")


def _send(rank: Rank, stage: int) -> Rank:
    """The hidden state and the residual go to the next stage."""
    tp, dtype = rank.layout.tp, rank.precision.activations
    kernel = network.send("pipeline_send", dtype, 2 * rank.numel, rank.engine.link_gbs)
    rank.communicate(kernel, range(stage * tp, (stage + 2) * tp, tp))
    return rank


def _head(rank: Rank) -> Rank:
    model, style, ranks = rank.model, rank.style, rank.layout.attention_tp
    if style.norms != "post":
        rank.norm("final_norm", residual=True)
    if not model.has_lm_head:
        return rank
    if style.encoder:
        rank.linear("head_transform", None, n=model.hidden, k=model.hidden, bias=True)
        activation(rank, "head_activation", rank.numel, gated=False)
        rank.norm("head_norm")
    rows = rank.batch.logit_rows if model.causal or rank.batch.decodes else rank.tokens
    vocab, weights = model.vocab_shard(ranks), rank.precision.lm_head
    rank.multiply("lm_head", "gemm", weights, M=rows, N=vocab, K=model.hidden, bias=style.encoder)
    if not style.tied or rank.layout.pp > 1:
        rank.weight_bytes += vocab * model.hidden * weights.element_bytes
    # A gather is the second half of a ring all-reduce, and sends half as much.
    rank.all_reduce("logits_all_gather", -(-rows * vocab * ranks // 2))
    if model.capped_logits:
        rank.launch("logit_softcap", "gelu", stands_for="A tanh", numel=rows * vocab * ranks)
    return rank


def _ending(deployment: Deployment, batch: Batch) -> Rank:
    """The head, and then the MTP layer: on the step's tokens, and for each further draft token."""
    rank = _head(Rank(deployment, batch))
    if batch.draft_tokens and deployment.model.drafts:
        first = _drafting_pass(deployment, batch)
        rank.launches += first.launches
        rank.weight_bytes += first.weight_bytes
        rank.cache_bytes += first.cache_bytes
        if batch.decodes and batch.draft_tokens > 1:
            further = _drafting_pass(deployment, replace(batch, draft_tokens=0, prefills=0))
            rank.launches += further.launches * (batch.draft_tokens - 1)
    return rank


def _drafting_pass(deployment: Deployment, batch: Batch) -> Rank:
    """A layer like the model's last, between a projection and the model's own lm_head."""
    model = deployment.model
    rank = Rank(deployment, batch, deployment.precision.layers[-1])
    rank.launch_copy("embedding", rank.numel, "A gather of rows")
    rank.norm("embedding_norm")
    rank.norm("hidden_norm")
    rank.linear("input_proj", None, n=model.hidden, k=2 * model.hidden)
    _layer(rank, model.layers[-1])
    rank.launches += _head(Rank(deployment, replace(batch, draft_tokens=0))).launches
    rank.launches = [
        launch._replace(kernel=launch.kernel._replace(name=f"draft_{launch.kernel.name}"))
        for launch in rank.launches
    ]
    return rank
