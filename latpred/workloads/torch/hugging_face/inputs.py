"""Inputs for a `transformers` model, of the kinds that its `forward` asks for."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch

from latpred.errors import QueryError
from latpred.workloads.torch.tracing.copies import copy_inputs
from latpred.workloads.torch.tracing.run import meta_output

_USUAL_SEQ, _USUAL_SIDE = 1024, 224
_USUAL_SAMPLES, _USUAL_FRAMES = 160_000, 1000  # ten seconds of speech
_USUAL_CLIP_FRAMES = 8
_IMAGES, _AUDIO = ("pixel_values", "pixel_values_videos"), ("input_values", "input_features")
# transformers renamed it within version 5. A model takes it under the name that it returns it by.
_CACHE_KEYS = ("cache", "past_key_values", "cache_params")
_LABEL_FOR_EACH_SAMPLE = re.compile("(Sequence|Image|Audio|Video)Classification$")
_LABEL_FOR_EACH_TOKEN = re.compile("LM|ConditionalGeneration|TokenClassification")
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions")
_POSITION_TABLE = re.compile(r"(wpe|position_embeddings?|embed_positions)$")
_MEL_BINS = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")


def _setting(config: Any, names: tuple[str, ...], *parts: str) -> Any:
    """The first of these that the config has, or that one of those within it has."""
    configs = [config, *(getattr(config, part, None) for part in parts)]
    found = (getattr(each, name, None) for each in configs for name in names)
    return next((value for value in found if value), None)


def _ids(*sizes: int) -> torch.Tensor:
    return torch.ones(sizes, dtype=torch.long)


def _main_input(model: Any) -> str:
    """A few classes keep the default name, for an input that they do not take."""
    takes, main = inspect.signature(model.forward).parameters, model.main_input_name
    names = [main] if isinstance(main, str) else main
    return str(next((x for x in (*names, "input_ids", *_IMAGES, *_AUDIO) if x in takes), names[0]))


def _usual_tokens(config: Any) -> int:
    limits = (getattr(config.get_text_config(), key, None) for key in _POSITION_LIMITS)
    most = min([_USUAL_SEQ, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])
    # RoBERTa and its kin number their positions from after the padding's.
    return most - 2 if most > 2 and (most - 2).bit_count() == 1 else most


def learned_positions(model: Any) -> int | None:
    """The most tokens that a model with a table of positions takes. A trace checks no index."""
    limit = _setting(model.config.get_text_config(), _POSITION_LIMITS)
    tables = (x for name, x in model.named_modules() if _POSITION_TABLE.search(name))
    rows = {x.num_embeddings for x in tables if isinstance(x, torch.nn.Embedding)}
    # OPT and its kin keep two more rows.
    return limit if isinstance(limit, int) and rows & {limit, limit + 2} else None


def _usual_side(config: Any) -> int:
    side = _setting(config, ("image_size", "crop_size"), "vision_config") or _USUAL_SIDE
    return side if isinstance(side, int) else int(side[0])


def _mel_bins(config: Any, name: str) -> int | None:
    """None where the input is a waveform. The spectrogram transformer's only has that name."""
    is_spectrogram = name == "input_features" or hasattr(config, "frequency_stride")
    return _setting(config, _MEL_BINS, "encoder_config") if is_spectrogram else None


def usual_size(model: Any) -> int:
    """Tokens, an image's side, or audio samples or frames."""
    config, main = model.config, _main_input(model)
    if main in _IMAGES:
        return _usual_side(config)
    if main in _AUDIO and not config.is_encoder_decoder:
        if _mel_bins(config, main):
            return int(getattr(config, "max_length", None) or _USUAL_FRAMES)
        return _USUAL_SAMPLES
    return _usual_tokens(config)


def inputs_for(model: Any, mode: str, bs: int, seq: int) -> dict[str, Any]:
    config, main = model.config, _main_input(model)
    if mode == "decode":
        return _decode_inputs(model, bs, seq)
    takes = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {main: _data(model, main, bs, seq)}
    tokens = _usual_tokens(config) if main in _IMAGES else seq
    # A model that captions images, or contrasts them with text, needs both.
    captions = main in _IMAGES and model.can_generate() and not config.is_encoder_decoder
    for name, size in (("input_ids", tokens), ("pixel_values", _usual_side(config))):
        needed = name in takes and takes[name].default is inspect.Parameter.empty
        needed |= captions and name == "input_ids" and name in takes
        if name != main and (needed or {name, "return_loss"} <= takes.keys()):
            inputs[name] = _data(model, name, bs, size)
    if "spatial_shapes" in takes and "pixel_values" in inputs:
        inputs |= _as_patches(config, inputs["pixel_values"])
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = _ids(bs, tokens)
    if model.can_generate() or "use_cache" in takes:
        inputs["use_cache"] = False
    return inputs | (_targets(model, bs, tokens) if mode == "train" else {})


def _data(model: Any, name: str, bs: int, size: int) -> torch.Tensor:
    config = model.config
    if name == "input_ids":
        return _ids(bs, size)
    if name in _IMAGES:
        channels = _setting(config, ("num_channels",), "vision_config") or 3
        frames = _setting(config, ("num_frames", "frames_per_clip"), "vision_config")
        clip = [frames or _USUAL_CLIP_FRAMES] if frames or name != "pixel_values" else []
        side = getattr(config, "image_size", None)
        width = side[1] * size // side[0] if isinstance(side, list | tuple) else size
        sizes = [*clip, channels, size, width]
    elif name in _AUDIO:
        sizes = _audio_sizes(config, _mel_bins(config, name), size)
    else:
        raise QueryError(
            f"{type(model).__name__} takes {name}. Make it yourself, and call latpred.predict_step."
        )
    return torch.empty(bs, *sizes, dtype=model.dtype, device="meta")


def _as_patches(config: Any, images: torch.Tensor) -> dict[str, Any]:
    """A model for any resolution takes its images already cut up."""
    patch, (bs, channels, *sides) = _setting(config, ("patch_size",), "vision_config"), images.shape
    rows, columns = (max(side // patch, 1) for side in sides)
    return {
        "pixel_values": images.new_empty(bs, rows * columns, channels * patch**2),
        "pixel_attention_mask": _ids(bs, rows * columns),
        "spatial_shapes": torch.tensor([[rows, columns]] * bs),
    }


def _audio_sizes(config: Any, bins: int | None, size: int) -> list[int]:
    """An encoder's input. Where a decoder follows, `size` is the decoder's."""
    if bins and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return [bins, 2 * config.max_source_positions]  # Whisper's window is fixed
    if bins:
        return [_USUAL_FRAMES if config.is_encoder_decoder else size, bins]
    codec_channels = [config.audio_channels] if hasattr(config, "audio_channels") else []
    return [*codec_channels, _USUAL_SAMPLES if config.is_encoder_decoder else size]


def _targets(model: Any, bs: int, tokens: int) -> dict[str, Any]:
    """What makes the model compute its own loss."""
    name, takes = type(model).__name__, inspect.signature(model.forward).parameters
    if "return_loss" in takes:
        return {"return_loss": True}
    if "start_positions" in takes:
        return {"start_positions": _ids(bs), "end_positions": _ids(bs)}
    if "labels" in takes and _LABEL_FOR_EACH_SAMPLE.search(name):
        return {"labels": _ids(bs)}
    translates = model.can_generate() and model.config.is_encoder_decoder
    if "labels" in takes and (translates or _LABEL_FOR_EACH_TOKEN.search(name)):
        return {"labels": _ids(bs, tokens)}
    return {}


def cache_bytes(inputs: dict[str, Any]) -> int:
    sizes: dict[int, int] = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        sizes[id(tensor)] = tensor.nbytes
        return tensor

    copy_inputs([inputs.get(key) for key in _CACHE_KEYS], count)
    return sum(sizes.values())


def _without_the_prompt(tensor: torch.Tensor) -> torch.Tensor:
    """A window's keys are a view of the whole prompt's, until the first step replaces them."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _decode_inputs(model: Any, bs: int, seq: int) -> dict[str, Any]:
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    if _main_input(model) != "input_ids" or not is_decoder or seq < 2:
        raise QueryError("A decode step needs a decoder-only language model, and seq of 2 or more.")
    output = meta_output(model, {"input_ids": _ids(bs, seq - 1), "use_cache": True})
    for key in _CACHE_KEYS:
        if (cache := getattr(output, key, None)) is not None:
            cache = copy_inputs(cache, _without_the_prompt)
            return {"input_ids": _ids(bs, 1), key: cache, "use_cache": True}
    raise QueryError(f"{type(model).__name__} returns no cache to decode from.")
