"""The latencies of one deployment under a steady load."""

from __future__ import annotations

import dataclasses

from latpred.architectures.builtin import load_architecture
from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.schedule.own_data import OwnShares
from latpred.schedule.pricing import PredictorLike, Pricer
from latpred.workloads.serving.deployment import (
    Deployment,
    Layout,
    check_size,
    deploy,
    draft_notes,
    layout_notes,
)
from latpred.workloads.serving.engine import (
    USUAL_ACCEPTANCE,
    USUAL_BATCH_TOKENS,
    USUAL_BURST,
    USUAL_SKEW,
    EngineConfig,
)
from latpred.workloads.serving.traffic import Load, ServingPrediction, Traffic

_NOTED_SHARE = 0.2  # of a step, above which its unseen kernels get a note


def predict_serving(
    config: object,
    gpu: str | GpuSpec,
    *,
    input_tokens: int,
    output_tokens: int,
    bs: int = 1,
    tp: int = 1,
    ep: int = 1,
    dp: int = 1,
    pp: int = 1,
    dtype: object = None,
    kv_dtype: object = None,
    backend: str | None = None,
    max_batch_tokens: int = USUAL_BATCH_TOKENS,
    burst: float = USUAL_BURST,
    draft_tokens: int = 0,
    acceptance: float = USUAL_ACCEPTANCE,
    skew: float = USUAL_SKEW,
    link_gbs: float | None = None,
    predictor: PredictorLike = None,
) -> ServingPrediction:
    """The time to first token and per output token of an engine that always holds `bs` requests.

    Unlike `predict_model`, this counts the engine's own overhead, and the delay that prompts cause
    to the other requests' decodes.

    Args:
        input_tokens: The length of each prompt.
        output_tokens: The length of each answer.
        bs: Requests in progress at once.
        max_batch_tokens: The most prompt tokens in one step. A longer prompt goes in chunks.
        burst: The share of requests that arrive `bs` at a time, and so queue behind each other.
            0 is an even stream.

    The other arguments are `predict_model`'s.
    """
    engine = EngineConfig.checked(
        dtype, kv_dtype, backend, link_gbs, skew, max_batch_tokens, draft_tokens, acceptance
    )
    layout = Layout(tp, ep, dp, pp).checked()
    model, spec = load_architecture(config), resolve_gpu(gpu)
    traffic = Traffic(input_tokens, output_tokens, burst).checked()
    deployment = deploy(model, spec, engine, layout)
    load = Load(traffic.footprint(deployment), traffic, check_size("bs", bs))
    result = load.predict(Pricer(spec, engine.backend, predictor))
    notes = (
        *result.notes,
        *OwnShares(result.measured_share, result.calibrated_share).notes(),
        *serving_notes(result, deployment, traffic, spec),
        *layout_notes(deployment, spec),
    )
    return dataclasses.replace(result, notes=notes)


def serving_notes(
    result: ServingPrediction, deployment: Deployment, traffic: Traffic, gpu: GpuSpec
) -> list[str]:
    model = deployment.model
    notes = [*model.notes, *deployment.precision.notes, *draft_notes(deployment)]
    if 0 < model.max_positions < (longest := traffic.input_tokens + traffic.output_tokens):
        notes.append(f"{longest} tokens are beyond the config's {model.max_positions} positions.")
    if result.unseen_share >= _NOTED_SHARE:
        notes.append(
            f"{result.unseen_share:.0%} of a decode step is in kernels that have no measurements "
            f"on {gpu.id}; `latpred model` lists them."
        )
    return notes
