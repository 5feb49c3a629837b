"""The names that checkpoints give to a layer's weights, and the lists that select among them."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable

from latpred.architectures.checkpoint import Part
from latpred.architectures.values import Config

_ROOT = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_LAYER = re.compile(r"^layers\.\d+\.")
_ROOTS = ("model.", "model.language_model.", "language_model.model.")
_MOST_PATTERNS = 2000  # wildcards and regular expressions in one list
_MOST_EXPRESSIONS = 200
_LONGEST_PATTERN = 400
# More repeats than this, or a repeated group, can take a regular expression hours to match.
_MOST_REPEATS = 4
_REPEAT = re.compile(r"(?<!\\d)(?<!\\)[*+{]")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_MOST_OPTIONS = 12  # each `?` or group may double the work too


def _under(blocks: str, modules: str) -> tuple[str, ...]:
    return tuple(f"{block}.{module}" for block in blocks.split() for module in modules.split())


_ATTENTION = "self_attn mixer attention"
_MLP = "mlp block_sparse_moe feed_forward mixer moe"
_UP = "gate_proj up_proj gate_up_proj fc1 w1"
_SHARED = " ".join(_under(_MLP, "shared_experts shared_expert"))

# An engine fuses Q, K and V, and gate and up, so one name decides for its whole GEMM.
_NAMES: dict[Part, tuple[str, ...]] = {
    "qkv": _under(_ATTENTION, "q_proj qkv_proj query_key_value"),
    "out": _under(_ATTENTION, "o_proj dense"),
    "latent": _under("self_attn", "kv_a_proj_with_mqa kv_b_proj"),
    "indexer": _under("self_attn", "indexer.wq_b indexer.q_proj index_q_proj"),
    "recurrent_in": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz", "mixer.in_proj"),
    "recurrent_out": _under("linear_attn mixer", "out_proj"),
    "up": _under(_MLP, _UP),
    "down": _under(_MLP, "down_proj fc2 w2"),
    "shared_up": _under(_SHARED, "up_proj gate_up_proj"),
    "shared_down": _under(_SHARED, "down_proj"),
    "experts": _under(_MLP, "experts.0.up_proj experts.0.w1 experts.gate_up_proj"),
}
# Gemma 4's `mlp` is its shared expert, and the routed ones lie beside it.
_GEMMA4_NAMES: dict[Part, tuple[str, ...]] = {
    **_NAMES,
    "shared_up": ("mlp.up_proj",),
    "shared_down": ("mlp.down_proj",),
    "experts": ("experts.0.up_proj", "moe.experts.0.up_proj"),
}


def module_names(family: str, layer: int) -> dict[Part, list[str]]:
    """What each part of a layer may be called."""
    names = _GEMMA4_NAMES if family == "gemma4" else _NAMES
    return {part: [f"layers.{layer}.{name}" for name in each] for part, each in names.items()}


class ModuleSelector:
    """A list of modules, as names, ends of names, shell wildcards or `re:` expressions."""

    def __init__(self, config: Config, key: str, entries: Iterable[object]) -> None:
        self._names: set[str] = set()
        wildcards, self._expressions = [], []
        for entry in entries:
            if not isinstance(entry, str) or len(entry) > _LONGEST_PATTERN:
                config.fail(f"{key} must list module names, not {entry!r:.40}.")
            if entry.startswith("re:"):
                self._expressions.append(_compile(config, key, entry.removeprefix("re:")))
            elif "*" in entry:
                wildcards.append(_ROOT.sub("", entry))
            else:
                self._names.add(_ROOT.sub("", entry))
        if len(wildcards) > _MOST_PATTERNS or len(self._expressions) > _MOST_EXPRESSIONS:
            config.fail(
                f"{key} may have up to {_MOST_PATTERNS:,} wildcards and {_MOST_EXPRESSIONS} "
                "regular expressions."
            )
        # A pattern that matches a module also covers those inside it.
        covering = [fnmatch.translate(text + end) for text in wildcards for end in ("", ".*")]
        self._wildcards = re.compile("|".join(covering)) if covering else None
        self._outer = {name for name in self._names if name.startswith("layers.")}
        self._inner = self._names - self._outer

    def has_any(self, names: Iterable[str]) -> bool:
        return any(map(self._has, names))

    def _has(self, name: str) -> bool:
        if self._outer:
            words = name.split(".")
            if any(".".join(words[:end]) in self._outer for end in range(2, len(words) + 1)):
                return True
        if self._inner and not self._inner.isdisjoint(_runs_of_words(_LAYER.sub("", name))):
            return True
        if self._wildcards and self._wildcards.match(name):
            return True
        spellings = [name, *(root + name for root in _ROOTS)] if self._expressions else []
        return any(each.match(text) for each in self._expressions for text in spellings)


@functools.cache
def _runs_of_words(name: str) -> set[str]:
    """`gate` selects `mlp.gate`, but not `mlp.gate_proj`."""
    words = name.split(".")
    count = len(words)
    return {".".join(words[at:end]) for at in range(count) for end in range(at + 1, count + 1)}


def _compile(config: Config, key: str, text: str) -> re.Pattern[str]:
    repeats, options = len(_REPEAT.findall(text)), text.count("?") + text.count("(")
    if _REPEATED_GROUP.search(text) or repeats > _MOST_REPEATS or options > _MOST_OPTIONS:
        config.fail(f"the expression {text!r:.60} in {key} repeats too much to match quickly.")
    try:
        return re.compile(text)
    except re.error as error:
        config.fail(f"the expression {text!r:.60} in {key} is not valid: {error}.")
