"""Changes that would make a step faster, each priced by pricing the step again with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from latpred.schedule.kernel import Kernel, with_shape
from latpred.workloads.torch.compiled import in_channels_last
from latpred.workloads.torch.launches import HostCall
from latpred.workloads.torch.lowering import Lowered
from latpred.workloads.torch.optimizers import OPTIMIZERS
from latpred.workloads.torch.prediction import Advice
from latpred.workloads.torch.pricing import Choices, Pricer

_LEAST_SAVING = 0.01  # of the kernel time or of the wall time, for a change to be worth a line
_ALIGNED = 8  # a side that is no multiple of this keeps a GEMM off the fast kernels
_PADDED_TO = 64
_LEAST_VOCABULARY = 1000  # a smaller side is not called a vocabulary
_SIDES = ("M", "N", "K", "hidden")

Kernels = tuple[Lowered, ...]


class _Change(NamedTuple):
    code: str
    text: str
    choices: Choices
    calls: list[HostCall]


def advise(pricer: Pricer, choices: Choices, calls: list[HostCall]) -> list[Advice]:
    time_ms, wall_ms = pricer.gpu_time_ms(calls), pricer.timeline(calls, choices).wall_ms
    found = []
    for change in (*_of_the_model(pricer, choices, calls), *_of_the_run(pricer, choices, calls)):
        if (change.choices, change.calls) == (choices, calls):
            continue
        saves_ms = time_ms - pricer.gpu_time_ms(change.calls)
        saves_wall_ms = wall_ms - pricer.timeline(change.calls, change.choices).wall_ms
        if saves_ms > _LEAST_SAVING * time_ms or saves_wall_ms > _LEAST_SAVING * wall_ms:
            saving = {"saves_ms": saves_ms, "saves_wall_ms": saves_wall_ms}
            found.append(Advice(code=change.code, text=change.text, **saving))
    return sorted(found, key=lambda each: (-each.saves_wall_ms, -each.saves_ms))


def _of_the_model(pricer: Pricer, choices: Choices, calls: list[HostCall]) -> Iterator[_Change]:
    matrices = [weight for weight in pricer.graph.weights.values() if len(weight.sizes) == 2]
    sides = {side for weight in matrices for side in weight.sizes if side >= _LEAST_VOCABULARY}
    for side in sorted(side for side in sides if side % _ALIGNED):
        padded = -(-side // _PADDED_TO) * _PADDED_TO
        changed = _with_kernels(calls, functools.partial(_resized, old=side, new=padded))
        text = f"Pad the vocabulary (or whatever is {side:,} wide) to {padded:,}."
        yield _Change("pad_vocabulary", text, choices, changed)
    changed = _with_kernels(calls, in_channels_last)
    text = "Convert the model and its input with .to(memory_format=torch.channels_last)."
    yield _Change("channels_last", text, choices, changed)


def _with_kernels(calls: list[HostCall], change: Callable[[Kernels], Kernels]) -> list[HostCall]:
    changed = {kernels: change(kernels) for kernels in {call.kernels for call in calls}}
    return [call._replace(kernels=changed[call.kernels]) for call in calls]


def _resized(kernels: Kernels, old: int, new: int) -> Kernels:
    def resized(kernel: Kernel) -> Kernel:
        sides = [name for name, size in kernel.shape if name in _SIDES and size == old]
        return with_shape(kernel, **dict.fromkeys(sides, new))

    return tuple(each._replace(kernel=resized(each.kernel)) for each in kernels)


def _of_the_run(pricer: Pricer, choices: Choices, calls: list[HostCall]) -> Iterator[_Change]:
    def change(code: str, text: str, changed: Choices) -> Iterator[_Change]:
        if changed != choices:
            yield _Change(code, text, changed, pricer.calls(changed))

    text = "Let fp32 matmuls use TF32: torch.set_float32_matmul_precision('high')."
    yield from change("tf32", text, choices._replace(tf32=True))
    if choices.optimizer:
        fused = choices._replace(optimizer=f"{OPTIMIZERS[choices.optimizer].algorithm}_fused")
        yield from change("fused_optimizer", "Give the optimizer fused=True.", fused)
    yield from change("compile", "Use torch.compile.", choices._replace(compiled=True))
    if pricer.timeline(calls, choices).host_bound:
        text = "Capture the step in a CUDA graph"
        text += ", once it reads nothing back from the GPU." if any(x.waits for x in calls) else "."
        yield from change("cuda_graphs", text, choices._replace(cuda_graphs=True))
