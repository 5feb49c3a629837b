"""Changes that would make a step faster, each priced by pricing the step again with it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.schedule.kernel import Kernel, with_shape
from latpred.schedule.launches import Schedule, map_kernels
from latpred.schedule.pricing import Pricer
from latpred.workloads.torch.compiled import in_channels_last
from latpred.workloads.torch.optimizers import OPTIMIZERS
from latpred.workloads.torch.prediction import Advice
from latpred.workloads.torch.step import Choices, TorchStep

_LEAST_SAVING = 0.01  # of the kernel time or of the wall time, for a change to be worth a line
_ALIGNED = 8  # a side that is no multiple of this keeps a GEMM off the fast kernels
_PADDED_TO = 64
_LEAST_VOCABULARY = 1000  # a smaller side is not called a vocabulary
_SIDES = ("M", "N", "K", "hidden")
_BYTE_FIELDS = ("bytes_in", "bytes_out")


class _Change(NamedTuple):
    code: str
    text: str
    schedule: Schedule[Kernel]


def advise(
    step: TorchStep,
    choices: Choices,
    pricer: Pricer,
    as_it_is: Schedule[Kernel],
    *,
    time_ms: float,
    wall_ms: float,
    host_bound: bool,
) -> list[Advice]:
    """`as_it_is` is the step's schedule with `choices`, and the keywords are what came of it."""
    changes = list(_of_the_model(step, as_it_is))
    half = half_dtype(pricer.gpu)
    if half and step.graph.dtype == "fp32" and not step.graph.autocast:
        text = f"Run it in {half}, not fp32. Under {half} autocast it gains a little less."
        changes.append(_Change(half, text, map_kernels(as_it_is, functools.partial(_in, half))))
    for code, text, changed in _of_the_run(step, choices, host_bound):
        if changed != choices:
            changes.append(_Change(code, text, step.schedule(pricer.gpu, changed)))
    found = []
    for code, text, schedule in changes:
        if schedule == as_it_is:
            continue
        prices = pricer.price(schedule)
        played = step.timeline(pricer.gpu, choices, schedule, prices)
        saves_ms, saves_wall_ms = time_ms - prices.total_ms, wall_ms - played.wall_ms
        if saves_ms > _LEAST_SAVING * time_ms or saves_wall_ms > _LEAST_SAVING * wall_ms:
            found.append(
                Advice(code=code, text=text, saves_ms=saves_ms, saves_wall_ms=saves_wall_ms)
            )
    return sorted(found, key=lambda each: (-each.saves_wall_ms, -each.saves_ms))


def half_dtype(gpu: GpuSpec) -> str | None:
    """The 16-bit dtype to advise."""
    return next((dtype for dtype in ("bf16", "fp16") if gpu.supports(dtype)), None)


def _in(half: str, kernel: Kernel) -> Kernel:
    if kernel.dtype not in ("fp32", "tf32"):
        return kernel
    halved = {name: -(-int(size) // 2) for name, size in kernel.shape if name in _BYTE_FIELDS}
    return with_shape(kernel, **halved)._replace(dtype=half, bytes=kernel.bytes / 2)


def _of_the_model(step: TorchStep, schedule: Schedule[Kernel]) -> Iterator[_Change]:
    matrices = [weight for weight in step.graph.weights.values() if len(weight.sizes) == 2]
    sides = {side for weight in matrices for side in weight.sizes if side >= _LEAST_VOCABULARY}
    for side in sorted(side for side in sides if side % _ALIGNED):
        padded = -(-side // _PADDED_TO) * _PADDED_TO
        changed = map_kernels(schedule, functools.partial(_resized, old=side, new=padded))
        text = f"Pad the vocabulary (or whatever is {side:,} wide) to {padded:,}."
        yield _Change("pad_vocabulary", text, changed)
    text = "Convert the model and its input with .to(memory_format=torch.channels_last)."
    yield _Change("channels_last", text, map_kernels(schedule, in_channels_last))


def _resized(kernel: Kernel, old: int, new: int) -> Kernel:
    sides = [name for name, size in kernel.shape if name in _SIDES and size == old]
    return with_shape(kernel, **dict.fromkeys(sides, new)) if sides else kernel


def _of_the_run(
    step: TorchStep, choices: Choices, host_bound: bool
) -> Iterator[tuple[str, str, Choices]]:
    text = "Let fp32 matmuls use TF32: torch.set_float32_matmul_precision('high')."
    yield "tf32", text, choices._replace(tf32=True)
    if choices.optimizer and (fused := OPTIMIZERS[choices.optimizer].fused_twin):
        yield "fused_optimizer", "Give the optimizer fused=True.", choices._replace(optimizer=fused)
    yield "compile", "Use torch.compile.", choices._replace(compiled=True)
    if host_bound:
        reads_back = any(node.waits for node in step.graph.nodes)
        text = "Capture the step in a CUDA graph"
        text += ", once it reads nothing back from the GPU." if reads_back else "."
        yield "cuda_graphs", text, choices._replace(cuda_graphs=True)
