"""The kernels that a serving engine launches for one step, and the memory that its GPUs hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from latpred.architectures.architecture import Layer
from latpred.errors import QueryError
from latpred.ops.base import MAX_SIZE
from latpred.schedule.kernel import Kernel
from latpred.workloads.serving.attention import attention
from latpred.workloads.serving.deployment import Batch, Deployment
from latpred.workloads.serving.feed_forward import activation, feed_forward
from latpred.workloads.serving.launches import Launches


class Held(NamedTuple):
    """What stays in one GPU's memory between steps."""

    weight_bytes: float
    cache_bytes: float


def fullest(stages: Iterable[Held]) -> Held:
    return max(stages, key=lambda stage: stage.weight_bytes + stage.cache_bytes)


@dataclass
class Stage:
    """One GPU of a pipeline stage. `kernels` counts its calls, in the order of their first."""

    kernels: Counter[Kernel] = field(default_factory=Counter)
    overlapped: Counter[Kernel] = field(default_factory=Counter)  # those that an engine hides
    weight_bytes: float = 0.0
    cache_bytes: float = 0.0

    def add(self, piece: Launches, times: int = 1) -> None:
        for counts, calls in ((self.kernels, piece.kernels), (self.overlapped, piece.overlapped)):
            for kernel in calls:
                counts[kernel] = counts.get(kernel, 0) + times
        self.weight_bytes += times * piece.weight_bytes
        self.cache_bytes += times * piece.cache_bytes


class Step:
    """One micro-batch's way through every stage. A pipeline holds one for each of its stages."""

    def __init__(self, deployment: Deployment, batch: Batch) -> None:
        if batch.tokens > MAX_SIZE:
            raise QueryError(f"That is {batch.tokens:,} tokens; a step takes up to {MAX_SIZE:,}.")
        self._deployment, self._batch = deployment, batch
        self.stages = _stages(deployment, batch.share(deployment.layout.pp))

    @property
    def held(self) -> list[Held]:
        """Every stage keeps its layers' cache for the whole batch, not only for a micro-batch."""
        whole = self.stages if len(self.stages) == 1 else _stages(self._deployment, self._batch)
        return [Held(stage.weight_bytes, stage.cache_bytes) for stage in whole]

    @property
    def kernels(self) -> Counter[Kernel]:
        """The calls of all the stages, in the order of their first launch."""
        first, *rest = (stage.kernels for stage in self.stages)
        return sum(rest, first)


def _stages(deployment: Deployment, batch: Batch) -> list[Stage]:
    stages = [Stage() for _ in deployment.stages]
    stages[0].add(_embedding(Launches(deployment, batch)))
    walked = [
        _layer(Launches(deployment, batch, weights), layer) for layer, weights in deployment.kinds
    ]
    for stage, layers in zip(stages, deployment.stages, strict=True):
        for kind, count in layers.items():
            stage.add(walked[kind], count)
        if stage is not stages[-1]:
            stage.add(_send(Launches(deployment, batch)))
    stages[-1].add(_head(Launches(deployment, batch)))
    if batch.draft_tokens and deployment.model.drafts:
        _add_drafting(stages[-1], deployment, batch)
    return stages


def _embedding(rank: Launches) -> Launches:
    model = rank.model
    rank.copy("embedding", rank.numel, "A gather of rows")
    rank.hold(model.vocab_shard(rank.layout.attention_tp) * model.hidden)
    rank.all_reduce("embedding_all_reduce")
    if rank.style.positions == "learned":
        rank.copy("position_embedding", rank.numel, "A gather of rows")
        rank.launch("position_add", "add", numel=rank.numel)
        rank.hold(model.max_positions * model.hidden)
    if rank.style.norms == "post" or rank.style.positions == "alibi":
        rank.norm("embedding_norm")
    return rank


def _layer(rank: Launches, layer: Layer) -> Launches:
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


def _before_block(rank: Launches, block: str) -> None:
    if rank.style.norms in ("post", "output"):
        return
    first = len(rank.kernels)
    rank.norm(f"{block}_norm", residual=True)
    # TensorRT-LLM's all-reduce also adds the residual and normalises.
    if rank.deployment.backend == "trtllm" and rank.layout.attention_tp > 1:
        rank.hide_since(first)


def _after_block(rank: Launches, block: str) -> None:
    if rank.style.norms in ("post", "output", "sandwich"):
        rank.norm(f"{block}_output_norm", residual=rank.style.norms != "sandwich")


def _send(rank: Launches) -> Launches:
    """The hidden state and the residual go to the next stage."""
    rank.launch(
        "pipeline_send",
        "all_reduce",
        stands_for="A send, which moves as many bytes each way as a sum over two ranks",
        numel=2 * rank.numel,
        gpus=2,
        link_gbs=rank.deployment.stage_link_gbs,
    )
    return rank


def _head(rank: Launches) -> Launches:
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


def _add_drafting(stage: Stage, deployment: Deployment, batch: Batch) -> None:
    """The MTP layer runs on the step's tokens, and then once for each further draft token."""
    first = _drafting_pass(deployment, batch)
    stage.add(first)
    if batch.decodes and batch.draft_tokens > 1:
        further = _drafting_pass(deployment, replace(batch, draft_tokens=0, prefills=0))
        further.weight_bytes = further.cache_bytes = 0.0
        stage.add(further, batch.draft_tokens - 1)


def _drafting_pass(deployment: Deployment, batch: Batch) -> Launches:
    """A layer like the model's last, between a projection and the model's own lm_head."""
    model = deployment.model
    rank = Launches(deployment, batch, deployment.precision.layers[-1])
    rank.copy("embedding", rank.numel, "A gather of rows")
    rank.norm("embedding_norm")
    rank.norm("hidden_norm")
    rank.linear("input_proj", None, n=model.hidden, k=2 * model.hidden)
    _layer(rank, model.layers[-1])
    rank.kernels += _head(Launches(deployment, replace(batch, draft_tokens=0))).kernels
    rank.kernels, rank.overlapped = _as_drafting(rank.kernels), _as_drafting(rank.overlapped)
    return rank


def _as_drafting(kernels: list[Kernel]) -> list[Kernel]:
    return [each._replace(name=f"draft_{each.name}") for each in kernels]
