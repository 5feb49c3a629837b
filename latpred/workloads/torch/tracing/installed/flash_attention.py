"""FlashAttention, where a `transformers` model would otherwise fall back to something slow.

That is a dense mask for a window or for packed sequences, and eager attention in a family that
torch's fused attention cannot run, as with soft-capping or sinks. Such a mask is not made: a
placeholder of its shape carries its `Pattern` to the layers.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from latpred.schedule.kernel import TYPICAL, as_op
from latpred.workloads.torch import cards
from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.tracing.attention import switches
from latpred.workloads.torch.tracing.installed.launch import Call, Like, launch
from latpred.workloads.torch.tracing.live_calls import dtype_name, storage_id
from latpred.workloads.torch.tracing.recorder import Recorder

_HALVES = (torch.float16, torch.bfloat16)
_MAX_HEAD_DIM = 256
_BACKWARD_LAUNCHES = 3  # with the kernels that prepare and finish
_IN_FP32 = (
    "FlashAttention takes no fp32, so attention is priced with transformers' dense masks, or "
    "unfused. In bf16 it would need neither."
)


class Pattern(NamedTuple):
    """Which keys a query sees."""

    causal: bool = False
    window: int = 0  # keys, on both sides together; 0 for all
    lengths: tuple[int, ...] = ()  # of the sequences, where they are packed or padded


def _rules(mask_function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the settings of each rule that transformers has joined with `and_masks`."""
    name = getattr(mask_function, "__qualname__", "").partition(".")[0]
    values = dict(inspect.getclosurevars(mask_function).nonlocals) if name else {}
    if name == "and_masks":
        for part in values["mask_functions"]:
            yield from _rules(part)
    elif name == "remap_positions_for_packed_sequence":
        yield from _rules(values["mask_function"])
    else:
        yield name, values


def _family_supports(config: Any, feature: str) -> bool:
    """A mask's function is given the config, and not the model."""
    modeling = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    bases = [
        value
        for name, value in (vars(modeling) if modeling else {}).items()
        if name.endswith("PreTrainedModel") and name != "PreTrainedModel"
    ]
    return any(getattr(base, f"_supports_{feature}", False) for base in bases)


def _compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else dtype


def _backend_is_chosen() -> bool:
    """Whether the user has picked among torch's own kernels, as with `sdpa_kernel`."""
    return not switches().enabled >= {"flash", "efficient", "math"}


class FlashAttention:
    def __init__(self, settings: TraceSettings, recorder: Recorder) -> None:
        self._target, self._recorder = settings.target, recorder
        # By storage. Each placeholder is held, so that no other tensor gets its address.
        self._placeholders: dict[int, tuple[Tensor, Pattern]] = {}

    def substitutes(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        """What to replace: where a model looks up its mask's function, and its attention's."""
        from transformers.masking_utils import AttentionMaskInterface
        from transformers.modeling_utils import AttentionInterface

        if not hasattr(AttentionInterface, "get_interface"):
            return  # the first releases of version 5 call eager attention directly
        own_mask, own_attention = (
            AttentionMaskInterface.__getitem__,
            AttentionInterface.get_interface,
        )

        def mask(interface: Any, name: str) -> Any:
            own = own_mask(interface, name)  # type: ignore[no-untyped-call]
            return functools.partial(self._mask, own, name) if name in ("sdpa", "eager") else own

        def attention(interface: Any, name: str, default: Any) -> Any:
            if "flash" in str(name):
                return self._as_asked
            own = own_attention(interface, name, default)
            return functools.partial(self._attention, own) if self._placeholders else own

        yield AttentionMaskInterface, "__getitem__", mask
        yield AttentionInterface, "get_interface", attention

    def _mask(self, own: Callable[..., Any], implementation: str, *args: Any, **asked: Any) -> Any:
        config, eager = asked.get("config"), implementation == "eager"
        # Where a family has torch's fused attention, eager is the user's choice.
        replaceable = _family_supports(config, "flash_attn") and not (
            args or (eager and _family_supports(config, "sdpa"))
        )
        pattern = self._pattern(asked.get("mask_function")) if replaceable else None
        if pattern is None:
            return own(*args, **asked)
        kv_len, dtype = asked["kv_length"], asked.get("dtype", torch.float32)
        has_window = 0 < pattern.window <= (kv_len if pattern.causal else 2 * kv_len + 1)
        if not (eager or has_window or pattern.lengths):
            return own(**asked)
        if not eager and _backend_is_chosen():
            return own(**asked)
        if _compute_dtype(dtype) not in _HALVES:
            self._recorder.note(_IN_FP32)
            return own(**asked)
        if self._target and not self._target.ask(cards.has_flash):
            return own(**asked)
        queries = asked["q_length"] if "q_length" in asked else len(asked["cache_position"])
        if not pattern.lengths and queries == kv_len:
            pattern = pattern._replace(lengths=self._unpadded(asked.get("attention_mask")))
        placeholder = torch.empty((), dtype=dtype if eager else torch.bool, device="meta")
        placeholder = placeholder.expand(asked["batch_size"], 1, queries, kv_len)
        self._placeholders[storage_id(placeholder)] = placeholder, pattern
        return placeholder

    def _pattern(self, mask_function: Any) -> Pattern | None:
        """None for one that FlashAttention cannot apply, such as an image's among causal text."""
        pattern = Pattern()
        for name, values in _rules(mask_function):
            if name == "causal_mask_function":
                pattern = pattern._replace(causal=True)
            elif name == "sliding_window_overlay":
                pattern = pattern._replace(window=values["sliding_window"])
            elif name == "sliding_window_bidirectional_overlay":
                pattern = pattern._replace(window=2 * values["sliding_window"] + 1)
            elif name == "packed_sequence_mask_function":
                numbers = self._values(values["packed_sequence_mask"])
                if numbers is None:
                    return None
                lengths = (len(list(run)) for row in numbers for _, run in itertools.groupby(row))
                pattern = pattern._replace(lengths=tuple(lengths))
            elif name != "bidirectional_mask_function":
                return None
        return pattern

    def _values(self, tensor: Tensor) -> Any:
        """As lists, where the trace knows them. Looking launches nothing."""
        with _disable_current_modes():
            known = self._recorder.shadows.get(tensor) if tensor.is_meta else tensor
            return None if known is None else known.tolist()

    def _unpadded(self, padding: Tensor | None) -> tuple[int, ...]:
        rows = self._values(padding) if padding is not None and padding.dim() == 2 else None
        return () if not rows or all(map(all, rows)) else tuple(filter(None, map(sum, rows)))

    def _attention(
        self,
        own: Callable[..., Any],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *args: Any,
        **named: Any,
    ) -> Any:
        mask = attention_mask
        if known := self._placeholders.get(storage_id(mask)) if isinstance(mask, Tensor) else None:
            wants_more = named.get("output_attentions") or named.get("position_bias") is not None
            if not wants_more and max(query.shape[-1], value.shape[-1]) <= _MAX_HEAD_DIM:
                return self._launch(query, key, value, known[1], named), None
            mask = mask.contiguous()
        return own(module, query, key, value, mask, *args, **named)

    def _as_asked(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **named: Any,
    ) -> Any:
        """For a model whose `attn_implementation` names FlashAttention."""
        causal = named.get("is_causal")
        causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
        window = named.get("sliding_window")
        window = (window if causal else 2 * window - 1) if isinstance(window, int) else 0
        lengths = self._unpadded(attention_mask) if query.shape[2] == key.shape[2] else ()
        if (ends := named.get("cu_seq_lens_q")) is not None and (ends := self._values(ends)):
            lengths = tuple(end - start for start, end in itertools.pairwise(ends))
        return self._launch(query, key, value, Pattern(causal, window, lengths), named), None

    def _launch(
        self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, named: dict[str, Any]
    ) -> Tensor:
        """These are [batch, heads, tokens, width], and the result has its tokens first."""
        dtype = _compute_dtype(v.dtype)
        q, k, v = (x.to(dtype) for x in (q, k, v))
        shape = _shape(q, k, v, pattern) | ({"dropout": True} if named.get("dropout") else {})
        forward, backward = (
            as_op("", "attention", dtype_name(dtype), shape | way)._replace(
                price_as=TYPICAL, launches=launches
            )
            for way, launches in (({}, 1), ({"backward": True}, _BACKWARD_LAUNCHES))
        )
        call = Call(
            "flash_attn::flash_attention",
            [forward],
            [backward],
            saves_output=True,
            saved_bytes=4 * q.numel() // q.shape[-1],  # each query's log-sum-exp
            backward_scratch_bytes=4 * q.numel(),  # the queries' gradient adds up in fp32
        )
        result = Like((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), dtype)
        return launch(self._recorder, call, (q, k, v, named.get("s_aux")), result)[0]


def _shape(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> dict[str, Any]:
    """The fields of `attention` with as many pairs of a query and a key."""
    (bs, n_heads, seq, head_dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    if pattern.lengths:
        tokens = sum(pattern.lengths)
        bs = max(round(tokens**2 / sum(length**2 for length in pattern.lengths)), 1)
        seq = kv_len = max(round(tokens / bs), 1)
    window = pattern.window if pattern.window < kv_len else 0
    return {
        "bs": bs,
        "seq": seq,
        "kv_len": kv_len,
        "n_heads": n_heads,
        "kv_heads": kv_heads,
        "head_dim": max(head_dim, v.shape[3]),
        # The op's windows look back only. One on both sides has as many keys.
        "causal": seq == 1 or (seq <= kv_len and bool(pattern.causal or window)),
        "window": window if seq <= kv_len else 0,
    }
