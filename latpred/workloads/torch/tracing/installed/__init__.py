"""The kernels that users of `transformers` install, in place of its slow fallbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.tracing.recorder import Recorder


@contextlib.contextmanager
def installed_kernels(settings: TraceSettings, recorder: Recorder) -> Iterator[None]:
    yield
