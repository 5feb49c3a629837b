"""The loss of a training step whose program names none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from latpred.errors import QueryError
from latpred.workloads.torch.tracing.shadows import tensors_in

# How transformers ends the names of the models that predict a token at each position.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_OWN_LABELS = "No labels were given, so the language model is trained on its input ids."
_SUMMED = (
    "The output has no loss, so its sum is the loss. A real one, such as a cross-entropy, can take "
    "much more memory: give labels, or `loss`."
)


def with_labels(
    program: Any, args: Any, kwargs: dict[str, Any], note: Callable[[str], None]
) -> dict[str, Any]:
    """The keyword inputs, with labels for a language model that has none."""
    model = program.get_base_model() if hasattr(program, "get_base_model") else program  # peft's
    if not any(kind.__name__.endswith(_LANGUAGE_MODELS) for kind in type(model).__mro__):
        return kwargs
    names = list(inspect.signature(model.forward).parameters)
    given = dict(zip(names, args, strict=False)) | kwargs
    ids = given.get("decoder_input_ids", given.get("input_ids"))
    if "labels" not in names[len(args) :] or given.get("labels") is not None or ids is None:
        return kwargs
    if given.get("logits_to_keep"):
        return kwargs
    note(_OWN_LABELS)
    return kwargs | {"labels": ids}


def default_loss(output: Any, note: Callable[[str], None]) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    tensors = tensors_in(output)
    if not tensors:
        raise QueryError("its output holds no tensor to sum, so give `loss`")
    summed = [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]
    if summed[0].numel() > 1:  # or else it is a loss already
        note(_SUMMED)
    first, *rest = [(x.abs() if x.is_complex() else x).sum() for x in summed]
    return sum(rest, first)


def checked_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = list(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise QueryError(f"its loss must be a tensor with one value, not {found}")
    if not loss.requires_grad:
        raise QueryError("its loss depends on no parameter or input that requires a gradient")
    return loss
