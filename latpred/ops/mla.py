"""Multi-head latent attention, as in DeepSeek-V3: all heads share one compressed KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts, masks
from latpred.ops.base import (
    Constant,
    Constants,
    Cost,
    Field,
    FitHints,
    Op,
    Shape,
    Work,
    changed,
    first_true,
)

_TILE_ROWS, _TILE_KEYS = 64.0, 64.0
_VARIANTS = ("decode", "prefill", "chunked prefill", "speculative decoding", "sparse attention")
_DECODE, _PREFILL, _CHUNKED, _DRAFT, _SPARSE = range(len(_VARIANTS))
_TRTLLM_DECODE_FAMILIES = ("9.0", "10.0")


def _as_masked(s: Shape) -> Shape:
    """Choosing `top_k` keys costs what a window of that many does."""
    return changed(s, causal=1.0, window=s.top_k)


def _absorbed(s: Shape) -> Value:
    """Where the queries are projected into the cache's space, and not the keys out of it."""
    return ((s.seq <= masks.MOST_DRAFT_TOKENS) & (s.kv_len > s.seq)) | (s.top_k > 0)


class Mla(Op):
    """The attention and the cache write of one rank's heads, without any projection."""

    name = "mla"
    kind = "attention"
    fields = (
        Field("bs"),
        Field("seq"),
        Field("kv_len", same_as="seq"),
        Field("n_heads", maximum=2**16),
        Field("kv_lora_rank", default=512, maximum=2**16),
        Field("rope_dim", "count", 64, maximum=2**16),
        Field("nope_dim", default=128, maximum=2**16),
        Field("v_dim", default=128, maximum=2**16),
        Field("kv_dtype", "dtype", same_as="dtype"),
        Field("top_k", "count", 0),
    )
    family_fields = ("n_heads",)
    variants = _VARIANTS
    grows_into: ClassVar = {_DECODE: (_PREFILL, _CHUNKED, _DRAFT)}
    decodes = (_DECODE, _DRAFT)
    hints: ClassVar = {"sparse attention": "It is priced by formula, without its indexer."}
    fit_hints = FitHints(
        hidden_from_trees=("seq", "kv_len", "top_k"),
        differs_by_gpu_class=True,
        backends_disagree=True,
    )
    constants = {
        "floor_us": Constant(12.0, 1.0, 80.0, "Time of the smallest call"),
        "prefill_floor_gain": Constant(1.0, 0.3, 4.0, "Prefill's floor over decode's"),
        "mma_efficiency": Constant(0.65, 0.03, 1.1, "Share of the peak in the main loop", sd=0.4),
        "decode_gain": Constant(1.0, 0.1, 10.0, "Cost of the absorbed form's products"),
        "block_clocks": Constant.near(4000.0, "Fixed cost of a block"),
        "split_kv_us": Constant(5.0, 0.25, 1e6, "The most that a lone decode block takes"),
        "prefill_traffic": Constant(1.5, 0.5, 8.0, "Prefill's traffic over the least"),
        "overlap": Constant(2.0, 1.0, 12.0, "Sharpness of max(compute, memory)"),
        **formula_parts.MEMORY_CONSTANTS,
        **formula_parts.POWER_CONSTANTS,
    }

    def variant(self, s: Shape) -> Value:
        return first_true(
            (_SPARSE, s.top_k > 0),
            (_DECODE, s.seq < 2),
            (_PREFILL, s.kv_len <= s.seq),
            (_DRAFT, s.seq <= masks.MOST_DRAFT_TOKENS),
            otherwise=_CHUNKED,
        )

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield (
            s.kv_len < s.seq,
            "kv_len={kv_len} is less than seq={seq}. It includes the new tokens.",
        )

    def dispatch(self, backend: str | None, variant: int, dtype: str, spec: GpuSpec) -> str | None:
        """Elsewhere TensorRT-LLM decodes with its general kernel, which never splits the keys."""
        general = variant in self.decodes and spec.family not in _TRTLLM_DECODE_FAMILIES
        return "fmha" if general and backend == "trtllm" else backend

    def _widths(self, xp: Any, s: Shape) -> Value:
        """The width of a query and an output together."""
        own = s.nope_dim + s.v_dim
        return s.rope_dim + xp.where(_absorbed(s), 2 * s.kv_lora_rank, own)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        masked, widths = _as_masked(s), self._widths(xp, s)
        keys = xp.minimum(s.kv_len, masks.window(xp, masked) * s.seq)
        latent = keys * (s.kv_lora_rank + s.rope_dim) * s.kv_dtype
        # An expanded head as wide as the latent is the latent itself, which all heads share.
        kv_heads = xp.where(s.v_dim < s.kv_lora_rank, s.n_heads, 1.0)
        expanded = s.kv_len * kv_heads * widths * s.kv_dtype
        moved = s.seq * s.n_heads * widths * element_bytes + xp.where(
            _absorbed(s), latent, expanded
        )
        return Work(2 * s.bs * s.n_heads * masks.pairs(xp, masked) * widths, s.bs * moved)

    def kept_bytes(self, xp: Any, s: Shape, element_bytes: Value) -> Value:
        keys = xp.minimum(s.kv_len - s.seq, masks.window(xp, _as_masked(s)))
        return s.bs * keys * (s.kv_lora_rank + s.rope_dim) * s.kv_dtype

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        # With an 8-bit cache the products may be 8-bit too.
        flops, moved = self.work(xp, s, element_bytes)
        return Work(flops * xp.minimum(s.kv_dtype / element_bytes, 1.0), moved)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        flops, moved = self.work(xp, s, hw.element_bytes)
        absorbed = _absorbed(s)
        mean_keys = masks.pairs(xp, _as_masked(s)) / s.seq
        rows = xp.where(absorbed, s.seq * s.n_heads, s.seq)
        blocks = s.bs * xp.where(absorbed, 1.0, s.n_heads) * xp.ceil(rows / _TILE_ROWS)
        key_us = 2 * _TILE_ROWS * self._widths(xp, s) * hw.sms / formula_parts.mma_rate(xp, hw, k)
        key_us = key_us * xp.where(absorbed, k.decode_gain, 1.0)
        block_us = (mean_keys + _TILE_KEYS) * key_us + k.block_clocks / (hw.clock_ghz * 1e3)
        # Decode splits a long block's keys among idle SMs.
        lone_us = xp.where(absorbed, xp.minimum(block_us, k.split_kv_us), block_us)
        compute_us = formula_parts.blend(xp, blocks / hw.sms * block_us, lone_us, 3.0)
        ideal_us = flops / hw.flops_per_us
        compute_us = compute_us * formula_parts.throttle(xp, compute_us, ideal_us, hw, k)
        copies = xp.where(absorbed, formula_parts.weight_copies(xp, hw, k), 1.0)
        cached = moved * formula_parts.l2_share(xp, moved * copies, hw, k)
        memory_us = formula_parts.memory_us(xp, moved, cached, hw, k)
        memory_us = memory_us * xp.where(absorbed, 1.0, k.prefill_traffic)
        floor_us = (
            k.floor_us * xp.where(absorbed, 1.0, k.prefill_floor_gain) * formula_parts.slowness(hw)
        )
        time_us = floor_us + formula_parts.blend(xp, compute_us, memory_us, k.overlap)
        features = {
            "floor_share": floor_us / time_us,
            "compute_over_memory": compute_us / memory_us,
            "ideal_share": ideal_us / time_us,
            "absorbed": xp.where(absorbed, 1.0, 0.0),
            "async_mma": hw.async_mma,
            "mean_keys": mean_keys,
            "tile_waves": blocks / hw.sms,
        }
        return Cost(time_us, _TILE_ROWS, _TILE_KEYS, blocks / hw.sms, features)
