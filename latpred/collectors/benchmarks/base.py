"""What a benchmark module hands to the harness, and the inputs that it builds it from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latpred.collectors.benchmarks.entries.base import FLOATS
from latpred.collectors.benchmarks.failures import Unsupported as Unsupported
from latpred.collectors.benchmarks.failures import WrongOutput as WrongOutput
from latpred.core.dtypes import DTYPES

TORCH_DTYPES = {name: getattr(torch, d.torch_name) for name, d in DTYPES.items() if d.torch_name}

# A few roundings of each format. fp32's is tight enough to expose TF32.
_TOLERANCES = {"fp32": 2e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_DTYPE_NAMES = {TORCH_DTYPES[name]: name for name in FLOATS}

# These cards multiply only their own encoding of fp8. CDNA 4 and RDNA 4 take the usual one.
_FNUZ_ARCHITECTURES = ("gfx940", "gfx941", "gfx942")

# The share of values that every benchmark drops. cuDNN's attention takes only sixteenths.
DROPOUT = 2 / 16
SIGMAS = 7  # how many standard deviations a statistic of dropout may stray


class Variant(NamedTuple):
    """One way to compute the op."""

    run: Callable[[], Any]
    config: dict[str, Any]  # stored with the row: tile sizes, or the pinned backend


class Benchmark(NamedTuple):
    variants: Sequence[Variant]  # the fastest one is timed
    # Inputs without gaps that the kernel before would have just written. All others are cold.
    activations: Sequence[Tensor]
    check: Callable[[Any], None]  # raises WrongOutput
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


class RandomInputs:
    """Seeded random tensors. Constant ones draw less power, and so run at higher clocks."""

    def __init__(self, device: torch.device, dtype: str, architecture: str = "") -> None:
        self.device = device
        fnuz = architecture in _FNUZ_ARCHITECTURES
        self.fp8_dtype = torch.float8_e4m3fnuz if fnuz else TORCH_DTYPES["fp8"]
        self.dtype = torch.bfloat16 if DTYPES[dtype].quantised else TORCH_DTYPES[dtype]
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *size: int, std: float = 1.0) -> Tensor:
        values = torch.empty(size, device=self.device, dtype=self.dtype)
        return values.normal_(std=std, generator=self._generator)

    def normal_like(self, tensor: Tensor) -> Tensor:
        """With the tensor's sizes, dtype and memory layout."""
        values = torch.empty_like(tensor)
        flat(values).normal_(generator=self._generator)
        return values

    def image(self, *size: int, channels_last: bool) -> Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        empty = torch.empty(size, device=self.device, dtype=self.dtype, memory_format=layout)
        flat(empty).normal_(generator=self._generator)
        return empty

    def near_one(self, size: int) -> Tensor:
        """fp32 values from 0.5 to 1.5, which can be scales and variances."""
        return torch.empty(size, device=self.device).uniform_(0.5, 1.5, generator=self._generator)


def flat(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps, in whatever order it has its axes."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    """TF32 is on for that dtype alone. torch would use it for every fp32 convolution."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = dtype == "tf32"
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def spread(size: int, count: int) -> list[int]:
    """Up to `count` positions from the first to the last, where ragged tiles are."""
    return sorted({round(step * (size - 1) / (count - 1)) for step in range(count)})


def grid(tensor: Tensor, *places: Sequence[int]) -> Tensor:
    """The values at every combination of those places along the tensor's axes."""
    along = [torch.tensor(at).view(-1, *[1] * after) for after, at in enumerate(places[::-1])]
    return tensor[tuple(along[::-1])]


def exact(values: Tensor) -> Tensor:
    """A copy for the reference, which shares neither device nor precision with the kernel."""
    return values.detach().cpu().float().double()


def require_finite(output: Tensor) -> None:
    if not all(bound.isfinite() for bound in torch.aminmax(output)):
        raise WrongOutput("it holds NaN or infinity")


def require_dropout_rate(kept: Tensor) -> None:
    """`kept` says of each sampled value whether dropout kept it."""
    count, dropped = kept.numel(), int((~kept).sum())
    # Plus a few, because among few values the count's tail is far longer than a normal one.
    allowed = SIGMAS * (count * DROPOUT * (1 - DROPOUT)) ** 0.5 + 3
    if abs(dropped - DROPOUT * count) > allowed:
        raise WrongOutput(f"dropout dropped {dropped:,} of {count:,} sampled values")


def compare(
    output: Tensor,
    part: Tensor,
    expected: Tensor,
    *,
    dtype: str | None = None,
    slack: float = 1.0,
    typical: float = 0.0,
) -> None:
    """All of `output` must be finite, and its sampled `part` close to `expected`.

    The tolerance is `slack` times that of `dtype`, which by default is the output's. It is relative
    to each value plus their root mean square, or plus `typical` where a few may be small by chance.
    """
    require_finite(output)
    if part.shape != expected.shape:
        raise WrongOutput(f"a sample of it has shape {tuple(part.shape)}")
    limits = torch.finfo(output.dtype)
    scale = expected.abs() + expected.square().mean().sqrt().clamp(min=typical)
    tolerance = _TOLERANCES[dtype or _DTYPE_NAMES[output.dtype]]
    allowed = slack * (tolerance * scale + limits.smallest_normal * limits.eps)
    _require_within((exact(part) - expected).abs() / allowed)


def compare_whole(part: Tensor, expected: Tensor, *, slack: float, typical: float) -> None:
    """As `compare`, by the root mean square error, for values of very unequal sizes."""
    error, scale = (each.square().mean().sqrt() for each in (exact(part) - expected, expected))
    tolerance = _TOLERANCES[_DTYPE_NAMES[part.dtype]]
    _require_within(error / (slack * tolerance * scale.clamp(min=typical)))


def _require_within(tolerances: Tensor) -> None:
    if not (excess := float(tolerances.max())) <= 1:
        raise WrongOutput(f"it is off the reference by {excess:.3g} times the tolerance")


def torch_variant(backend: str | None, function: Callable[..., Any], *args: Tensor) -> Variant:
    """`function(*args)`, eager or compiled for exactly these shapes."""
    if backend == "inductor":
        # Past a few shapes of one function, Dynamo would quietly fall back to eager.
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return Variant(lambda: function(*args), {})


def triton_variants(
    launch: Callable[..., Any], configs: list[dict[str, int]], *args: Any
) -> list[Variant]:
    """`launch(*args, config)` for each of the tile configurations."""
    return [Variant(functools.partial(launch, *args, config), config) for config in configs]
