"""Which modules have which format, as transformers, compressed-tensors and ModelOpt write it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from latpred.architectures import formats
from latpred.architectures.checkpoint import Checkpoint, Format, Part
from latpred.architectures.modules import ModuleSelector, module_names
from latpred.architectures.values import Config

_LEFT_OUT = (
    *("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude"),
    *("llm_int8_skip_modules", "skip_modules", "linear_weights_not_to_quantize"),
)

# A format, and the modules that have it; None for every linear that is not left out.
_Rule = tuple[Format, ModuleSelector | None]


def read_checkpoint(stated: Sequence[Config], family: str, layers: int) -> Checkpoint | None:
    """The formats that the first non-empty settings state. Any of them may give the cache's."""
    stated = [
        each.part("quantization") if "quantization" in each.values else each for each in stated
    ]
    stated = [each for each in stated if each.values]
    if not stated:
        return None
    settings = stated[0]
    rules = _rules(settings)
    entries = [name for each in stated for name in each.per_layer(*_LEFT_OUT, count=0) or []]
    # GPTQModel's `dynamic` leaves out the modules whose expression starts with "-:".
    dynamic = map(str, _by_module(settings, "dynamic").values)
    entries += [f"re:{key[2:]}" for key in dynamic if key.startswith("-:")]
    left_out = ModuleSelector(
        settings, "the list of modules left out", dict.fromkeys(map(str, entries))
    )
    kv_dtype = next(filter(None, map(_kv_dtype, stated)), None)
    if all(kind == formats.UNQUANTISED for kind, _ in rules):
        return Checkpoint(Format("16-bit", None), ({},) * layers, kv_dtype=kv_dtype)

    def format_of(names: list[str]) -> Format | None:
        if left_out.has_any(names):
            return None
        kind = next(
            (kind for kind, selector in rules if not selector or selector.has_any(names)), None
        )
        return None if kind == formats.UNQUANTISED else kind

    def parts_of(layer: int) -> dict[Part, Format]:
        found = {part: format_of(names) for part, names in module_names(family, layer).items()}
        return {part: kind for part, kind in found.items() if kind}

    selective = entries or any(selector for _, selector in rules)
    parts = tuple(map(parts_of, range(layers))) if selective else (parts_of(0),) * layers
    names_head = any(selector and selector.has_any(["lm_head"]) for _, selector in rules)
    if _by_module(settings, "dynamic").values:  # these only change modules that are quantised
        names_head = False
    checkpoint = Checkpoint(
        main=_main_format(parts, rules),
        layers=parts,
        lm_head=format_of(["lm_head"]) if names_head or settings.get("lm_head") is True else None,
        kv_dtype=kv_dtype,
    )
    in_sidecar = settings.name.endswith("hf_quant_config.json")
    return replace(checkpoint, stated_by="hf_quant_config.json") if in_sidecar else checkpoint


def _main_format(layers: Iterable[dict[Part, Format]], rules: list[_Rule]) -> Format:
    """The format of the experts, or else of the MLPs, which hold most of the weights."""
    found = (layer[part] for part in ("experts", "up") for layer in layers if part in layer)
    return next(found, next(kind for kind, _ in rules if kind != formats.UNQUANTISED))


def _rules(settings: Config) -> list[_Rule]:
    # Early versions of transformers named no method for bitsandbytes.
    is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    unnamed = "bitsandbytes" if is_bnb else formats.UNNAMED
    method = str(settings.get("quant_algo", "quant_method", default=unnamed)).lower()[:40]
    by_module = settings.part("quantized_layers")
    if by_module.values:
        return _module_rules(by_module)
    groups = settings.part("config_groups")
    if groups.values and not formats.names_a_dtype(method):
        rules = [_group_rule(groups.part(key)) for key in groups.values]
        return sorted(rules, key=lambda rule: rule[1] is None)
    # These quantise the cache alone.
    no_algorithm = "quant_algo" in settings.values and method in ("modelopt", formats.UNNAMED)
    if method == "compressed-tensors" or no_algorithm:
        return []
    return [*_exceptions(settings, method), (formats.method_format(settings, method), None)]


def _by_module(settings: Config, key: str) -> Config:
    """Empty where a method means something else by that key, such as `dynamic: true`."""
    return settings.part(key) if isinstance(settings.get(key), dict) else Config({}, settings.name)


def _exceptions(settings: Config, method: str) -> list[_Rule]:
    """The modules to which GPTQModel, AutoRound or Quark gives settings of their own."""
    modules = defaultdict(list)
    for key in ("dynamic", "extra_config", "layer_quant_config"):
        listed = _by_module(settings, key)
        for name in listed.values:
            if str(name).startswith("-:"):
                continue
            own = listed.part(name)
            if key == "layer_quant_config":
                kind = formats.quark_format(own)
            else:
                merged = Config(own.values, own.name, settings.values)
                kind = formats.method_format(merged, method)
            is_expression = key == "dynamic" or (key == "extra_config" and ".*" in str(name))
            modules[kind].append(f"re:{str(name).removeprefix('+:')}" if is_expression else name)
    select = functools.partial(ModuleSelector, settings, "the settings for single modules")
    return [(kind, select(names)) for kind, names in modules.items()]


def _module_rules(by_module: Config) -> list[_Rule]:
    """ModelOpt's mixed precision, which names each module."""
    modules = defaultdict(list)
    for name in by_module.values:
        own = by_module.part(name)
        modules[formats.method_format(own, str(own.get("quant_algo")).lower()[:40])].append(name)
    select = functools.partial(ModuleSelector, by_module, "quantized_layers")
    return [(kind, select(names)) for kind, names in modules.items()]


def _group_rule(group: Config) -> _Rule:
    """One of compressed-tensors' `config_groups`."""
    targets = group.per_layer("targets", count=0) or ["Linear"]
    selector = None if "Linear" in targets else ModuleSelector(group, "targets", targets)
    return formats.group_format(group), selector


def _kv_dtype(settings: Config) -> str | None:
    scheme = settings.get("kv_cache_quant_algo", "kv_cache_scheme")
    if not scheme:
        return None
    if isinstance(scheme, str):
        name = scheme.lower()
    else:
        stated = Config(scheme, settings.name)
        kind = "fp" if stated.get("type", default="float") == "float" else "int"
        name = f"{kind}{stated.size('num_bits')}"
    # An int8 cache is as large as an fp8 one, and is read as fast.
    widths = {"fp8": "fp8", "int8": "fp8", "fp4": "nvfp4", "nvfp4": "nvfp4", "none": None}
    if name not in widths:
        settings.fail(f"latpred has no KV cache of type {name!r:.40} (kv_cache_scheme).")
    return widths[name]
