"""Inputs for a `transformers` model, of the kind that its `forward` asks for."""

from __future__ import annotations

import re
from typing import Any

import torch

from latpred.errors import QueryError
from latpred.workloads.torch.tracing.run import meta_output

_USUAL_SEQ, _USUAL_SIDE = 1024, 224
# transformers renamed it within version 5. A model takes it under the name that it returns it by.
_CACHE_KEYS = ("cache", "past_key_values")
_LABEL_FOR_EACH_SAMPLE = re.compile("(Sequence|Image|Audio)Classification")
_LABEL_FOR_EACH_TOKEN = re.compile("LM|ConditionalGeneration|TokenClassification")


def usual_size(model: Any) -> int:
    config = model.config.get_text_config()
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", _USUAL_SIDE)
        return side if isinstance(side, int) else int(side[0])
    limits = (
        getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions")
    )
    return min([_USUAL_SEQ, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])


def inputs_for(model: Any, mode: str, bs: int, seq: int) -> dict[str, Any]:
    config, main, name = model.config, model.main_input_name, type(model).__name__

    def ids(*sizes: int) -> torch.Tensor:
        return torch.ones((), dtype=torch.long).expand(sizes).clone()

    def data(*sizes: int) -> torch.Tensor:
        return torch.empty(sizes, dtype=model.dtype, device="meta")

    if mode == "decode":
        if main != "input_ids" or config.is_encoder_decoder or not model.can_generate() or seq < 2:
            raise QueryError(
                "A decode step needs a decoder-only language model, and seq of 2 or more."
            )
        output = meta_output(model, {"input_ids": ids(bs, seq - 1), "use_cache": True})
        for key in _CACHE_KEYS:
            if (cache := getattr(output, key, None)) is not None:
                return {"input_ids": ids(bs, 1), key: cache, "use_cache": True}
        raise QueryError(f"{name} returns no cache to decode from.")
    inputs: dict[str, Any]
    if main == "input_ids":
        inputs = {main: ids(bs, seq)}
    elif main == "pixel_values":
        inputs = {main: data(bs, getattr(config, "num_channels", 3), seq, seq)}
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        inputs = {main: data(bs, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise QueryError(f"{name} takes {main}. Make it yourself, and call latpred.predict_step.")
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids(bs, seq)
    if model.can_generate():
        inputs["use_cache"] = False
    if mode == "train" and _LABEL_FOR_EACH_SAMPLE.search(name):
        inputs["labels"] = ids(bs)
    elif mode == "train" and _LABEL_FOR_EACH_TOKEN.search(name):
        inputs["labels"] = ids(bs, seq)
    return inputs
