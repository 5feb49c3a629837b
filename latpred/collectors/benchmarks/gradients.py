"""Benchmarks of a backward pass alone, and the references that check them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from latpred.collectors.benchmarks.base import Benchmark, RandomInputs, Variant, exact

# A gradient is computed from the forward pass's rounded results, and then rounded itself.
SLACK = 2.0

Gradients = Sequence[Tensor]


class Backward:
    """Runs `forward(*operands)` once and keeps its graph, so that its backward can be repeated."""

    def __init__(
        self, inputs: RandomInputs, forward: Callable[..., Tensor], operands: Sequence[Tensor]
    ) -> None:
        self._operands = [operand.requires_grad_() for operand in operands]
        with torch.enable_grad():
            self._output = forward(*operands)
        self.incoming = inputs.normal_like(self._output)  # the gradient of the output

    def run(self, incoming: Tensor | None = None) -> Gradients:
        """The gradient of each operand, for the timed gradient of the output or for another."""
        given = self.incoming if incoming is None else incoming
        return torch.autograd.grad(self._output, self._operands, given, retain_graph=True)

    def run_on_part(self, part: Any) -> Gradients:
        """The same kernels, with the output's gradient zeroed outside the index `part`.

        A parameter's gradient sums over everything, which is too much for a reference on the CPU.
        This way it depends on that part alone.
        """
        incoming = torch.zeros_like(self.incoming)
        incoming[part] = self.incoming[part]
        return self.run(incoming)

    def benchmark(self, check: Callable[[Gradients], None]) -> Benchmark:
        """The output's gradient was just written. What the forward pass saved is long cold."""
        return Benchmark([Variant(self.run, {})], [self.incoming], check)


def reference(
    formula: Callable[..., Tensor], operands: Sequence[Tensor], incoming: Tensor
) -> Gradients:
    """The gradients of `formula`, which is written in elementary ops, in float64 on the CPU."""
    copies = [exact(operand).requires_grad_() for operand in operands]
    with torch.enable_grad():
        return torch.autograd.grad(formula(*copies), copies, exact(incoming))
