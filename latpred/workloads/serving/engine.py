"""A serving engine: how it is configured, and the time that it spends on the host."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from latpred.core.backends import backend_name
from latpred.core.dtypes import resolve_dtype
from latpred.ops import FIELDS
from latpred.ops.base import Field
from latpred.ops.query import check_value

# For each kernel of a step with a prompt in it, which unlike a decode is not one CUDA graph.
# vLLM replays the pieces between attentions as graphs, and so needs far less.
# `benchmarks/serving.py --fit` fits these to real runs' times to first token.
LAUNCH_MS = {"vllm": 0.01, "sglang": 0.11, "trtllm": 0.11}
# To receive, tokenise and schedule a request, and to send its first token. The quickest of those
# runs take about this long.
REQUEST_MS = 25.0
# The host's CPU and the engine's version are unknown: the intervals span this factor each way.
HOST_SPREAD = 2.5

USUAL_SKEW = 1.2
USUAL_ACCEPTANCE = 0.7  # an assumption: it depends on the drafter and on the text
USUAL_BATCH_TOKENS = 8192  # the default of vLLM, SGLang and TensorRT-LLM on large GPUs
# Benchmarks send ten times as many requests as they hold at once, and the first tenth together.
USUAL_BURST = 0.1

_BATCH_TOKENS = Field("max_batch_tokens")
_DRAFT_TOKENS = Field("draft_tokens", "count", maximum=64)
_ACCEPTANCE = Field("acceptance", "real", maximum=1)


class EngineConfig(NamedTuple):
    """The keywords that every function about serving takes. `predict_model` explains them."""

    dtype: str | None = None
    kv_dtype: str | None = None
    backend: str | None = None
    link_gbs: float = 0.0  # 0 for the GPU's own link
    skew: float = USUAL_SKEW
    max_batch_tokens: int = USUAL_BATCH_TOKENS
    draft_tokens: int = 0
    acceptance: float = USUAL_ACCEPTANCE

    @classmethod
    def checked(
        cls,
        dtype: object = None,
        kv_dtype: object = None,
        backend: str | None = None,
        link_gbs: object = None,
        skew: object = USUAL_SKEW,
        max_batch_tokens: object = USUAL_BATCH_TOKENS,
        draft_tokens: object = 0,
        acceptance: object = USUAL_ACCEPTANCE,
    ) -> EngineConfig:
        """From users' values, in any of their spellings."""
        return cls(
            dtype=None if dtype is None else resolve_dtype(dtype),
            kv_dtype=None if kv_dtype is None else resolve_dtype(kv_dtype),
            backend=None if backend is None else backend_name(backend),
            link_gbs=0.0 if link_gbs is None else float(check_value(FIELDS["link_gbs"], link_gbs)),
            skew=float(check_value(FIELDS["skew"], skew)),
            max_batch_tokens=int(check_value(_BATCH_TOKENS, max_batch_tokens)),
            draft_tokens=int(check_value(_DRAFT_TOKENS, draft_tokens)),
            acceptance=float(check_value(_ACCEPTANCE, acceptance)),
        )

    @property
    def tokens_per_step(self) -> float:
        """For one sequence: the model's own token, and the drafts before the first rejected one."""
        return sum(self.acceptance**run for run in range(self.draft_tokens + 1))

    @property
    def launch_ms(self) -> float:
        """The engine's time for a launch; for any other backend, the mean of the engines'."""
        return LAUNCH_MS.get(self.backend or "") or statistics.fmean(LAUNCH_MS.values())
