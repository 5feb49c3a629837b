"""A `transformers` model and its inputs on the meta device, from a config alone."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import OfflineModeIsEnabled

from latpred.architectures.builtin import load_architecture
from latpred.core.dtypes import DTYPES, resolve_dtype
from latpred.core.paths import expanded
from latpred.errors import QueryError, suggest
from latpred.workloads.serving.model import predict_model
from latpred.workloads.torch.tracing.run import meta_output

MODES = ("train", "forward", "decode")
_MAX_CONFIG_BYTES = 4 << 20
_MAX_LAYERS = 1024
_ANY_GPU = "B200"
_MAX_TOKENS = 1 << 26
_USUAL_SEQ, _USUAL_SIDE = 1024, 224
# For a config that names no class: the first of these that its family has.
_HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)
# transformers renamed it within version 5. A model takes it under the name that it returns it by.
_CACHE_KEYS = ("cache", "past_key_values")
_LABEL_FOR_EACH_SAMPLE = re.compile("(Sequence|Image|Audio)Classification")
_LABEL_FOR_EACH_TOKEN = re.compile("LM|ConditionalGeneration|TokenClassification")


class Built(NamedTuple):
    model: Any
    inputs: dict[str, Any]
    seq: int
    notes: list[str]
    stored_bytes: float | None  # of the weights, where the checkpoint keeps them quantised


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Within it nothing reaches the Hub, where a config or a layer may name a repository.

    huggingface_hub reads its environment variable only once, and this flag before each request.
    """
    before, hub_constants.HF_HUB_OFFLINE = hub_constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        hub_constants.HF_HUB_OFFLINE = before


@offline()
def build(
    source: str | Mapping[str, Any],
    *,
    mode: str,
    bs: int,
    seq: int | None,
    dtype: str,
    checkpointing: bool = False,
    channels_last: bool = False,
) -> Built:
    """`source` is a config.json, its folder, its values or a `model_type`."""
    if mode not in MODES:
        raise QueryError(f"Unknown mode {mode!r}. {suggest(mode, MODES)}")
    if checkpointing and mode != "train":
        raise QueryError("Checkpointing changes only a training step.")
    if (name := resolve_dtype(dtype)) not in ("fp32", "bf16", "fp16"):
        raise QueryError(f"The weights must be fp32, bf16 or fp16, not {dtype!r}.")
    values = _read(source) if isinstance(source, str) else dict(source)
    notes, stored_bytes = [], None
    if values.get("quantization_config"):
        # Training every weight needs them all unquantised.
        stored_bytes = None if mode == "train" else _stored_bytes(values)
        left_out = "the time is" if stored_bytes else "the time and the memory are"
        notes.append(f"The checkpoint is quantised, but {left_out} for {name} weights.")
    values.pop("quantization_config", None)
    try:
        with torch.device("meta"):
            model = _model(values, getattr(torch, str(DTYPES[name].torch_name)))
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    except QueryError:
        raise
    except OfflineModeIsEnabled as error:
        named = ", ".join(map(repr, _backbones(values))) or "a repository"
        raise QueryError(
            f"The config names {named:.200} on the Hub, and latpred downloads nothing. Put that "
            "model's own config in its place: a backbone's goes under backbone_config."
        ) from error
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"[:300]
        raise QueryError(
            f"transformers cannot build a model from the config ({reason})."
        ) from error
    seq = _usual_size(model) if seq is None else seq
    if min(bs, seq) < 1 or bs * seq > _MAX_TOKENS:
        raise QueryError(f"bs and seq must be positive, and bs x seq at most {_MAX_TOKENS:,}.")
    inputs = _inputs(model, mode, bs, seq)
    if channels_last:
        if "pixel_values" not in inputs:
            raise QueryError("channels-last is a layout of images, which the model does not take.")
        model.to(memory_format=torch.channels_last)
        inputs["pixel_values"] = inputs["pixel_values"].to(memory_format=torch.channels_last)
    return Built(model, inputs, seq, notes, stored_bytes)


def _stored_bytes(values: dict[str, Any]) -> float | None:
    """As a served model sizes its weights, which no GPU changes. None where it cannot."""
    try:
        checkpoint = load_architecture(values).checkpoint
        if not (checkpoint and checkpoint.main.stored_bytes):
            return None
        return predict_model(values, _ANY_GPU, seq=1).weights_gb * 1e9
    except QueryError:
        return None


def _read(source: str) -> dict[str, Any]:
    path = expanded(source)
    # Unlike Path's methods, os.path's take a name that is too long for a file as not being one.
    if not os.path.exists(path) and not source.lower().endswith(".json"):  # noqa: PTH110
        return {"model_type": source}
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            text = file.read(_MAX_CONFIG_BYTES + 1)
        values = json.loads(text) if len(text) <= _MAX_CONFIG_BYTES else None
    except (OSError, ValueError, RecursionError) as error:
        raise QueryError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if not isinstance(values, dict):
        raise QueryError(f"{path} is no Hugging Face config: a JSON object of under 4 MB.")
    return values


def _most_layers(values: Any) -> int:
    """Building a model takes time for each layer, so their number is checked first."""
    if not isinstance(values, dict):
        return 0
    counts = [
        n for key, n in values.items() if key.endswith(("layer", "layers")) and type(n) is int
    ]
    return max([*counts, *map(_most_layers, values.values())], default=0)


def _backbones(values: Any) -> Iterator[str]:
    if isinstance(values, dict):
        for key, value in values.items():
            yield from [value] if key == "backbone" and type(value) is str else _backbones(value)


def _self_contained(values: dict[str, Any]) -> dict[str, Any]:
    """A config and those within it, without what transformers would look for on the Hub."""
    # These can name a kernel to download, and only torch's own can be traced.
    plain = {
        key: _self_contained(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not str(key).endswith(("_implementation", "use_pretrained_backbone"))
    }
    name, options = plain.get("backbone"), plain.get("backbone_kwargs")
    # Given options, transformers asks the Hub for a name before it takes it for one of timm's.
    if isinstance(name, str) and "/" not in name and options and not plain.get("backbone_config"):
        plain["backbone_config"] = {"model_type": "timm_backbone", "backbone": name, **options}
    return plain


def _model(values: dict[str, Any], dtype: torch.dtype) -> Any:
    family = str(values.pop("model_type", None))
    if family not in transformers.CONFIG_MAPPING:
        close = suggest(family, list(transformers.CONFIG_MAPPING.keys()))
        raise QueryError(
            f"transformers has no model_type {family!r:.60}. {close:.200} Give a config.json of a "
            "family that it has, or build the model yourself and call latpred.predict_step."
        )
    if _most_layers(values) > _MAX_LAYERS:
        raise QueryError(f"The config has more than {_MAX_LAYERS:,} layers.")
    config = transformers.AutoConfig.for_model(family, **_self_contained(values))
    return _class_of(config)._from_config(config, dtype=dtype)


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    found = next((x for x in mappings if type(config) in x), transformers.MODEL_MAPPING)[
        type(config)
    ]
    return found[0] if isinstance(found, list | tuple) else found


def _usual_size(model: Any) -> int:
    config = model.config.get_text_config()
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", _USUAL_SIDE)
        return side if isinstance(side, int) else int(side[0])
    limits = (
        getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions")
    )
    return min([_USUAL_SEQ, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])


def _inputs(model: Any, mode: str, bs: int, seq: int) -> dict[str, Any]:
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
