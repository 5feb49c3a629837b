"""The kernels that users of `transformers` install, in place of its slow fallbacks.

They need a GPU, so a trace substitutes their calls. Each substitute makes the tensors that the
kernel would make, saves what its backward pass would need, and says which of our ops price it.

launch.py           one such call, with its backward pass
flash_attention.py  FlashAttention, for dense masks and for eager attention
scans.py            mamba_ssm, causal_conv1d and flash-linear-attention
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.tracing.installed.flash_attention import FlashAttention
from latpred.workloads.torch.tracing.installed.scans import SUBSTITUTES
from latpred.workloads.torch.tracing.patches import replaced
from latpred.workloads.torch.tracing.recorder import Recorder

# By the namespaces of their calls.
_PACKAGES = {
    "flash_attn": "FlashAttention",
    "fla": "flash-linear-attention",
    "mamba_ssm": "mamba_ssm",
    "causal_conv1d": "causal_conv1d",
}


@contextlib.contextmanager
def installed_kernels(settings: TraceSettings, recorder: Recorder) -> Iterator[None]:
    """Within it this thread's `transformers` models call the substitutes."""
    if not settings.installed_kernels or "transformers.modeling_utils" not in sys.modules:
        yield
        return
    with contextlib.ExitStack() as stack:
        for owner, name, substitute in _substitutes(settings, recorder):
            stack.enter_context(replaced(owner, name, substitute))
        yield
    called = {node.call.operator.partition("::")[0] for node in recorder.streams.nodes}
    if used := [package for namespace, package in _PACKAGES.items() if namespace in called]:
        recorder.note(
            f"It is priced with {' and '.join(used)}, as if installed and in use. "
            "installed_kernels=False (--no-installed-kernels) prices transformers' fallbacks."
        )


def _substitutes(
    settings: TraceSettings, recorder: Recorder
) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    for path, module in list(sys.modules.items()):
        if path.startswith("transformers.models.") and ".modeling_" in path:
            for name in SUBSTITUTES.keys() & vars(module).keys():
                if callable(vars(module)[name]):
                    yield module, name, functools.partial(SUBSTITUTES[name], recorder)
    if not settings.tuned_attention:  # which is one fused kernel already
        yield from FlashAttention(settings, recorder).substitutes()
