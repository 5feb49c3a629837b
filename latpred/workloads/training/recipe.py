"""What is trained and how: all of a job that a plan does not search over."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from latpred.architectures.architecture import Architecture
from latpred.architectures.builtin import load_architecture
from latpred.core.dtypes import resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops.base import Field
from latpred.ops.query import check_value
from latpred.ops.sdpa import torch_choice
from latpred.schedule.network import NODE_GPUS
from latpred.workloads.torch.optimizers import OPTIMIZERS
from latpred.workloads.training.frameworks import FRAMEWORKS, TUNED, Framework

# The bytes of a frozen weight. NF4 has a scale for each 64 values, itself quantised to 8 bits.
# A checkpoint in fp8 is expanded for each GEMM as NF4 is.
QUANT_BYTES = {"nf4": 0.516, "int8": 1.0, "fp8": 1.0}
# Each kind of linear layer, and what a checkpoint may call it.
_KINDS = {"attention": {"qkv", "out"}, "mlp": {"up", "shared_up"}, "experts": {"experts"}}
_PRECISIONS = ("bf16", "fp16", "fp8")
_SEQ, _LORA_RANK = Field("seq", maximum=1 << 24), Field("lora_rank", "count", maximum=1 << 12)


class Recipe(NamedTuple):
    """`predict_training` explains the fields."""

    model: Architecture
    seq: int
    precision: str
    attention: str  # "eager"; or "flash", which `on` replaces with the backend that runs it
    fused: bool
    framework: Framework
    lora_rank: int
    lora_targets: str
    quant: str | None
    optimizer: str
    quantised: frozenset[str]  # the kinds of linear layer that `quant` stores
    node_gpus: int = NODE_GPUS

    @classmethod
    def checked(cls, config: object, given: Mapping[str, Any]) -> Recipe:
        """From the keywords of `predict_training` or of `plan_training`."""

        def choice(name: str, choices: Iterable[str]) -> str:
            return str(check_value(Field(name, "choice", choices=tuple(choices)), given[name]))

        model, stack = load_architecture(config), TUNED
        if given["framework"] is not None:
            stack = FRAMEWORKS[choice("framework", FRAMEWORKS)]
        rank = int(check_value(_LORA_RANK, given["lora_rank"]))
        quant, quantised = _stored_quant(model) if rank else (None, frozenset[str]())
        if given["quant"] is not None:
            quant, quantised = choice("quant", ("nf4", "int8")), frozenset(_KINDS)
            if not rank:
                raise QueryError("quant stores frozen weights, so it needs LoRA: give lora_rank.")
        if (targets := choice("lora_targets", ("attention", "all"))) == "all" and not rank:
            raise QueryError("lora_targets says what LoRA adapts, so it needs lora_rank.")
        if (precision := resolve_dtype(given["precision"])) not in _PRECISIONS:
            raise QueryError(f"precision={precision!r} must be one of: {', '.join(_PRECISIONS)}.")
        optimizer = choice("optimizer", OPTIMIZERS)
        fused = stack.fused if given["fused"] is None else given["fused"]
        return cls(
            model=model,
            seq=int(check_value(_SEQ, given["seq"])),
            precision=precision,
            attention=choice("attention", ("flash", "eager")),
            fused=bool(check_value(Field("fused", "flag"), fused)),
            framework=stack,
            lora_rank=rank,
            lora_targets=targets,
            quant=quant,
            quantised=quantised,
            optimizer=(stack.fuses_optimizer and OPTIMIZERS[optimizer].fused_twin) or optimizer,
        )

    @property
    def dtype(self) -> str:
        """Of the activations. With fp8, only the layers' GEMMs take 8 bits."""
        return "fp16" if self.precision == "fp16" else "bf16"

    def on(self, gpu: GpuSpec, node_gpus: int = NODE_GPUS) -> Recipe:
        """As this card runs it. Cards that run it alike give equal recipes."""
        for dtype in (self.precision, self.dtype):
            if not gpu.supports(dtype):
                has = " or ".join(filter(gpu.supports, _PRECISIONS))
                remedy = f"Set precision to {has}." if has else "It has none to train in."
                raise QueryError(f"{gpu.id} has no {dtype} units. {remedy}")
        if self.quant == "int8" and not gpu.supports("int8"):
            raise QueryError(f"{gpu.id} has no int8 units. Set quant to nf4.")
        backend = "eager" if self.attention == "eager" else torch_choice(gpu, self.dtype)
        if backend == "cudnn" and self.framework.flash_package:
            backend = "flash"
        return self._replace(attention=backend, node_gpus=node_gpus)

    def __str__(self) -> str:
        words = [f"seq={self.seq}", self.precision]
        if self.lora_rank:
            words.append(
                f"LoRA of rank {self.lora_rank}" + (f" over {self.quant}" * bool(self.quant))
            )
        words += ["eager attention"] * (self.attention == "eager")
        return f"{', '.join([*words, self.optimizer])}, on {self.framework.title}"

    def notes(self) -> list[str]:
        model, notes = self.model, list(self.model.notes)
        if 0 < model.max_positions < self.seq:
            notes.append(f"seq={self.seq} is beyond the config's {model.max_positions} positions.")
        if model.checkpoint:
            kept = f"frozen weights take the size of {self.quant}"
            notes.append(
                f"The checkpoint is in {model.checkpoint.main.name!r:.40}; here its "
                f"{kept if self.quant else 'weights take 16 bits'}."
            )
        if self.lora_rank:
            mlp = " and of the dense MLPs" * (self.lora_targets == "all")
            notes.append(f"LoRA adapts every linear layer of attention{mlp}.")
        if model.has_experts:
            notes.append("Tokens are taken to be spread evenly over the experts.")
        if model.drafts:
            notes.append("The multi-token prediction layer is not trained.")
        return notes


def _stored_quant(model: Architecture) -> tuple[str | None, frozenset[str]]:
    """LoRA leaves a quantised checkpoint as it is stored."""
    stored = model.checkpoint
    if not stored or not stored.main.stored_bytes or stored.main.stored_bytes > 1.5:
        return None, frozenset()
    parts = {part for layer in stored.layers for part in layer}
    kinds = frozenset(kind for kind, names in _KINDS.items() if names & parts)
    if stored.main.stored_bytes < 1:
        return "nf4", kinds
    return "int8" if stored.main.dtype == "int8" else "fp8", kinds
