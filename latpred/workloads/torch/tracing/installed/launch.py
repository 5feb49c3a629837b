"""A call of a library's kernels, which autograd follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latpred.schedule.kernel import Kernel
from latpred.workloads.torch.tracing.custom_ops import custom_kernels
from latpred.workloads.torch.tracing.recorder import Recorder


class Call(NamedTuple):
    operator: str  # the package, two colons and the function
    forward: Sequence[Kernel]
    backward: Sequence[Kernel] = ()
    saves_output: bool = False  # for the backward pass, which always has the inputs
    saved_bytes: int = 0  # besides those
    scratch_bytes: int = 0  # that the forward pass holds while it runs
    backward_scratch_bytes: int = 0


class Like(NamedTuple):
    """A contiguous result."""

    sizes: Sequence[int]
    dtype: torch.dtype


def launch(
    recorder: Recorder, call: Call, inputs: Sequence[Tensor | None], *results: Like
) -> tuple[Tensor, ...]:
    """Only the first result has a gradient."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    made: tuple[Tensor, ...] = _Launch.apply(recorder, call, results, *tensors)  # type: ignore[no-untyped-call]
    return made


def _empty(*sizes: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device="meta")


def _kernels(operator: str, inputs: Sequence[Tensor], ours: Sequence[Kernel]) -> tuple[Kernel, ...]:
    users = custom_kernels(operator, inputs)
    return tuple(ours) if users is None else users


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, recorder: Recorder, call: Call, results: Sequence[Like], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = [_empty(*like.sizes, dtype=like.dtype) for like in results]
        saved, scratch = _empty(call.saved_bytes), _empty(call.scratch_bytes)
        writes = [*outputs, saved, scratch]
        kernels = _kernels(call.operator, inputs, call.forward)
        recorder.record_launch(call.operator, list(inputs), writes, kernels)
        context.save_for_backward(*inputs, saved, *outputs[: call.saves_output])
        context.mark_non_differentiable(*outputs[1:])
        context.set_materialize_grads(False)
        context.recorder, context.call = recorder, call
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, grad: Tensor | None, *_: Any) -> Any:
        call, saved, needed = context.call, context.saved_tensors, context.needs_input_grad[3:]
        grads = [torch.empty_like(x) if on else None for x, on in zip(saved, needed, strict=False)]
        reads = [x for x in (grad, *saved) if x is not None]
        writes = [*(x for x in grads if x is not None), _empty(call.backward_scratch_bytes)]
        operator = f"{call.operator}_backward"
        kernels = _kernels(operator, saved[: len(needed)], call.backward)
        context.recorder.record_launch(operator, reads, writes, kernels)
        return None, None, None, *grads
