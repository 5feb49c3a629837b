"""One step of a served model, from its config."""

from __future__ import annotations

import functools

from latpred.architectures.architecture import Architecture
from latpred.architectures.builtin import load_architecture
from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.predicting.notes import Note, has_code
from latpred.schedule.priced_ops import PredictorLike, PricedOps
from latpred.workloads.breakdown import ModelPrediction, total
from latpred.workloads.serving.deployment import (
    USUAL_SKEW,
    Batch,
    Deployment,
    Layout,
    check_count,
    check_size,
    deploy,
    layout_notes,
)
from latpred.workloads.serving.drafts import USUAL_ACCEPTANCE, check_drafts, draft_notes
from latpred.workloads.serving.memory import USUAL_BATCH_TOKENS, Budget
from latpred.workloads.serving.precision import choose_precision
from latpred.workloads.serving.step import Step

_DEFAULT_SEQ = 1024  # tokens
_SETTINGS = "settings"  # the code of a note
_PLAIN_TYPES = frozenset({GpuSpec, str, int, float, type(None)})


def predict_model(
    config: object,
    gpu: str | GpuSpec,
    *,
    phase: str | None = None,
    bs: int = 1,
    seq: int | None = None,
    tp: int = 1,
    dtype: object = None,
    backend: str | None = None,
    kv_dtype: object = None,
    ep: int = 1,
    dp: int = 1,
    pp: int = 1,
    prefill_tokens: int = 0,
    prefix: int = 0,
    draft_tokens: int = 0,
    acceptance: float = USUAL_ACCEPTANCE,
    skew: float = USUAL_SKEW,
    link_gbs: float | None = None,
    max_batch_tokens: int = USUAL_BATCH_TOKENS,
    predictor: PredictorLike = None,
) -> ModelPrediction:
    """The kernel time of one step of a served model, with no scheduler or host overhead.

    Args:
        config: A built-in name, a Hugging Face config.json or its folder, a dict, or a
            `transformers` config.
        gpu: A name, a spec file or a `GpuSpec`.
        phase: "prefill" or "decode". By default decode, or prefill for an encoder.
        bs: Sequences in the batch, over all the GPUs.
        seq: New tokens in each prompt for prefill, and tokens in the context for decode. By
            default 1024, or the model's limit if that is lower.
        tp: GPUs that share each layer.
        dtype: By default the checkpoint's formats, or else the GPU's 16-bit dtype. A quantised
            dtype applies to the layers' linears and experts alone.
        backend: Whose kernels to price, such as "vllm". None is a typical tuned kernel.
        kv_dtype: The KV cache's dtype. By default what the checkpoint declares, or fp8 where
            `dtype` is fp8, or else the activations'.
        ep: How many groups of the `tp` GPUs share out the experts; a group splits each of its own.
        dp: How many groups of the `tp` GPUs share out the sequences (data-parallel attention).
        pp: Pipeline stages, each of `tp` GPUs. The batch goes through in `pp` micro-batches.
        prefill_tokens: Tokens of one more prompt that a decode step takes along: a mixed batch.
        prefix: Tokens of each prompt that are in the cache already.
        draft_tokens: Proposed tokens that a decode step checks for each sequence.
        acceptance: The chance that a draft token is accepted, given that those before it were.
        skew: The exponent of the power law of expert routing; 0 is balanced.
        link_gbs: GB/s between GPUs in one direction. By default the GPU's own link.
        max_batch_tokens: The most tokens in any of the engine's steps. It keeps memory for them.
        predictor: A trained folder or the result of `load`, in place of the default model.
    """
    model, spec = load_architecture(config), resolve_gpu(gpu)
    notes = list(model.notes)
    phase = _check_phase(model, phase, notes)
    if seq is None:
        seq = min(_DEFAULT_SEQ, model.max_positions or _DEFAULT_SEQ)
    bs, seq = check_size("bs", bs), check_size("seq", seq)
    drafts = check_drafts(draft_tokens, acceptance)
    prefill_tokens = check_count("prefill_tokens", prefill_tokens)
    batch = _batch(phase, bs, seq, prefill_tokens, check_count("prefix", prefix), drafts.tokens)
    settings = (spec, dtype, kv_dtype, backend, link_gbs, skew, tp, ep, dp, pp)
    # Anything else may not be hashable, or may change.
    remembered = _PLAIN_TYPES.issuperset(map(type, settings))
    deployment, link_notes = (_deployed if remembered else _deployed.__wrapped__)(model, *settings)
    precision = deployment.precision
    step = Step(deployment, batch)
    budget = Budget(deployment, spec, check_size("max_batch_tokens", max_batch_tokens))
    notes += [*precision.notes, *link_notes, *draft_notes(model, drafts)]
    longest = max(seq, batch.prefix + batch.chunk)
    if 0 < model.max_positions < longest:
        notes.append(f"seq={longest} is beyond the config's {model.max_positions} positions.")
    notes += _settings_notes(deployment.layout, batch)
    return total(
        PricedOps(step.kernels, spec, deployment.backend, predictor),
        spec,
        tokens=batch.decodes * drafts.tokens_per_step + batch.prefills * batch.chunk,
        memory=budget.memory(batch, step.held),
        notes=notes,
        model=model.name,
        dtype=precision.main,
        kv_dtype=precision.kv_dtype,
        phase="mixed" if prefill_tokens else phase,
        bs=bs,
        seq=seq,
        tp=deployment.layout.tp,
    )


@functools.lru_cache(maxsize=64, typed=True)
def _deployed(
    model: Architecture,
    gpu: GpuSpec,
    dtype: object,
    kv_dtype: object,
    backend: str | None,
    link_gbs: float | None,
    skew: float,
    *layout: int,
) -> tuple[Deployment, tuple[str, ...]]:
    """What does not depend on a step's sizes, with its notes."""
    precision = choose_precision(model, gpu, dtype, kv_dtype)
    deployment = deploy(model, precision, Layout(*layout), backend, link_gbs, skew)
    return deployment, tuple(layout_notes(deployment, gpu))


def _settings_notes(layout: Layout, batch: Batch) -> list[str]:
    """What was asked that the result has no field for."""
    settings = {name: getattr(layout, name) for name in ("ep", "dp", "pp")}
    words = [f"{name}={size}" for name, size in settings.items() if size > 1]
    counts = {
        "prefill_tokens": batch.chunk if batch.decodes else 0,
        "prefix": batch.prefix,
        "draft_tokens": batch.draft_tokens,
    }
    words += [f"{name}={count}" for name, count in counts.items() if count]
    return [Note(f"With {' '.join(words)}.", _SETTINGS)] if words else []


def further_settings(result: ModelPrediction) -> list[str]:
    """Such words as `pp=2`, for what a result's title leaves out."""
    notes = [note for note in result.notes if has_code(note, _SETTINGS)]
    return notes[0].removesuffix(".").split()[1:] if notes else []


def _batch(
    phase: str, bs: int, seq: int, prefill_tokens: int, prefix: int, draft_tokens: int
) -> Batch:
    if phase == "prefill":
        if prefill_tokens or draft_tokens:
            name = "prefill_tokens" if prefill_tokens else "draft_tokens"
            raise QueryError(f"{name} is for a decode step. Leave it out, or use phase='decode'.")
        return Batch(prefills=bs, chunk=seq, prefix=prefix)
    if prefix and not prefill_tokens:
        raise QueryError("prefix is a prompt's. Give prefill_tokens too, or use phase='prefill'.")
    return Batch(
        decodes=bs,
        context=seq,
        draft_tokens=draft_tokens,
        prefills=1 if prefill_tokens else 0,
        chunk=prefill_tokens,
        prefix=prefix,
    )


def _check_phase(model: Architecture, phase: object, notes: list[str]) -> str:
    if phase is None:
        return "decode" if model.causal else "prefill"
    name = str(phase).strip().lower()
    if name not in ("prefill", "decode"):
        raise QueryError(
            f"phase={phase!r} must be 'prefill' or 'decode'. prefill_tokens mixes the two."
        )
    if name == "decode" and not model.causal:
        if not model.can_decode:
            raise QueryError(f"{model.name} is an encoder, with no decode step. Use 'prefill'.")
        notes.append("The config is an encoder's: decode is priced as if it set is_decoder.")
    return name
