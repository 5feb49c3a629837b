"""How a job is spread over GPUs and cut into micro-batches, and the rules that this must keep.

Ranks are numbered as in Megatron: tensor parallelism first, so that it stays in a node, then
context, data and pipeline parallelism. Experts are shared out among the nearest of a stage's
tensor-parallel groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from latpred.errors import QueryError
from latpred.ops.base import MAX_SIZE, Field
from latpred.ops.query import check_value
from latpred.workloads.training.recipe import Recipe

MOST_GPUS = 1 << 20
MOST_MICRO_BATCHES = 1 << 16
_MOST_CHUNKS = 512  # of a pipeline, whose cost to play grows with their square

_FIELDS = {
    field.name: field
    for field in (
        *(Field(name, maximum=MOST_GPUS) for name in ("gpus", "tp", "pp", "cp", "ep")),
        Field("virtual_stages", maximum=_MOST_CHUNKS),
        Field("zero", "count", maximum=3),
        Field("sequence_parallel", "flag"),
        Field("micro_batch", maximum=MOST_MICRO_BATCHES),
        Field("grad_accum", maximum=MOST_MICRO_BATCHES),
        Field("checkpointing", "choice", choices=("none", "selective", "full")),
    )
}
_MOST_CP = 1024  # each further GPU of a ring is another kernel in every layer


def check_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Any of a layout's fields, each checked by itself."""
    return {name: check_value(_FIELDS[name], value) for name, value in values.items()}


class TrainingLayout(NamedTuple):
    """`predict_training` explains the fields."""

    gpus: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    zero: int = 0
    sequence_parallel: bool = False
    micro_batch: int = 1
    grad_accum: int = 1
    checkpointing: str = "none"

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> TrainingLayout:
        """From a result's fields, or a plan's row."""
        return cls(*(values[name] for name in cls._fields))

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp * self.cp)

    @property
    def chunks(self) -> int:
        """The runs of layers that a micro-batch passes through. Stages take them in turn."""
        return self.pp * self.virtual_stages

    @property
    def splits_sequence(self) -> bool:
        """Whether each GPU of a tensor-parallel group has its own tokens, between the GEMMs."""
        return self.sequence_parallel and self.tp > 1

    def replica_ranks(self, *, of_experts: bool) -> range:
        """Those that hold the same weights. GPUs that split a sequence do."""
        return range(0, self.gpus // self.pp, self.tp * (self.ep if of_experts else 1))

    def stage_ranks(self, one: int, other: int) -> tuple[int, int]:
        return one * self.gpus // self.pp, other * self.gpus // self.pp

    def step_tokens(self, seq: int) -> int:
        return self.dp * self.grad_accum * self.micro_batch * seq

    def __str__(self) -> str:
        """Its parallelism, without the degrees that are 1."""
        degrees = {"dp": self.dp} | {name: getattr(self, name) for name in ("tp", "pp", "cp", "ep")}
        degrees["virtual"] = self.virtual_stages
        words = [f"{name}={size}" for name, size in degrees.items() if size > 1]
        words += ["sp"] * self.splits_sequence + [f"zero={self.zero}"] * bool(self.zero)
        return " ".join(words) or "one GPU"

    @property
    def in_full(self) -> str:
        words = [str(self)] * (self.gpus > 1)
        words += [
            f"{self.grad_accum} micro-batch{'es' * (self.grad_accum > 1)} of {self.micro_batch}"
        ]
        words += [f"{self.checkpointing} checkpointing"] * (self.checkpointing != "none")
        return ", ".join(words)

    def check(self, recipe: Recipe) -> None:
        """A width that `tp` does not divide is found later, as the layers are recorded."""
        if rule := next(self._broken_rules(recipe), None):
            raise QueryError(rule)

    def _broken_rules(self, recipe: Recipe) -> Iterator[str]:
        gpus, tp, pp, cp, ep, virtual_stages = self[:6]
        model, seq, layers = recipe.model, recipe.seq, len(recipe.model.layers)
        if gpus % (tp * pp * cp):
            yield (
                f"gpus={gpus} must be a multiple of tp * pp * cp = {tp} * {pp} * {cp} = "
                f"{tp * pp * cp}, the GPUs of one replica."
            )
        if ep > 1 and not model.has_experts:
            yield f"ep={ep} needs a model with experts, and {model.name} has none."
        if self.dp % ep:
            yield f"ep={ep} must divide the data parallelism, gpus / (tp * pp * cp) = {self.dp}."
        if pp > layers:
            yield f"pp={pp} is more than the model's {layers} layers."
        if virtual_stages > 1 and pp == 1:
            yield f"virtual_stages={virtual_stages} interleaves a pipeline, so it needs pp above 1."
        if self.chunks > min(layers + 2, _MOST_CHUNKS):
            yield (
                f"pp * virtual_stages = {self.chunks} must be at most the model's {layers} layers "
                f"with its embedding and its head, and at most {_MOST_CHUNKS}."
            )
        if virtual_stages > 1 and self.grad_accum % pp:
            yield (
                f"grad_accum={self.grad_accum} must be a multiple of pp={pp}: with virtual_stages, "
                "micro-batches go round in groups of pp."
            )
        if cp > 1 and recipe.attention == "eager":
            yield f"cp={cp} needs flash attention, which can add up its result from parts."
        if cp > 1 and (seq % (2 * cp) or cp > _MOST_CP):
            yield (
                f"cp={cp} must be at most {_MOST_CP:,}, and seq={seq} a multiple of twice it: "
                "each GPU takes an early and a late part."
            )
        if self.splits_sequence and seq // cp % tp:
            yield f"sequence_parallel needs tp={tp} to divide seq / cp = {seq // cp}."
        if self.micro_batch * seq > MAX_SIZE >> 6:
            yield f"micro_batch * seq is {self.micro_batch * seq:,}, and may be {MAX_SIZE >> 6:,}."


def describe(option: Mapping[str, Any]) -> str:
    """A row of a plan."""
    return f"{option['gpus']:,} x {option['gpu']}, {TrainingLayout.of(option).in_full}"
