"""cuDNN's recurrent layers, and the fused kernels of torch's own cells."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from latpred.ops.aten.copies import result
from latpred.ops.aten.general import moving, one_integer, reducing
from latpred.ops.aten.registry import AtenCall, Match, Tensor, Unusable, rule
from latpred.ops.recurrent import GATES

CELLS = ("rnn", "rnn", "lstm", "gru")  # by cuDNN's mode; the first two differ in their activation
_SETTINGS = "mode, hidden, projected, layers, batch_first, _, _, bidirectional, batch_sizes"


class _Layer(NamedTuple):
    """One direction of one layer."""

    steps: Match
    rows: int  # over all steps
    inputs: int
    gates: int
    state: int  # the width of the state, which a projection may make less than `hidden`

    def product(self, M: int, N: int, K: int, layout: str) -> Match:
        return Match("gemm", self.steps.dtype, {"M": M, "N": N, "K": K, "layout": layout})


def _layers(call: AtenCall, *, backward: bool) -> Iterator[_Layer]:
    x = call.tensor("x")
    mode, hidden, projected, layers = (
        one_integer(call, name) for name in ("mode", "hidden", "projected", "layers")
    )
    if (
        not 0 <= mode < len(CELLS)
        or min(hidden, layers, projected + 1) < 1
        or len(x.sizes) not in (2, 3)
    ):
        raise Unusable("inputs of an unexpected rank")
    rows, cell, state = x.numel // x.sizes[-1], CELLS[mode], projected or hidden
    is_packed = len(x.sizes) == 2
    steps = (
        len(call.integers("batch_sizes"))
        if is_packed
        else x.sizes[call.args.get("batch_first") is True]
    )
    # Like a convolution, it takes TF32 unless that is turned off for cuDNN.
    dtype = "tf32" if x.dtype == "fp32" and call.tf32 is not False else x.dtype
    # A projection makes the state narrow. The plain layer with as many weights stands for it.
    like = round(math.sqrt(hidden * projected * (1 + 1 / GATES[cell]))) or hidden
    shape = {"bs": round(rows / max(steps, 1)), "seq": max(steps, 1), "hidden": like}
    found = Match(
        "recurrent",
        dtype,
        {**shape, "cell": cell, "backward": backward},
        "an LSTM with a projection" if projected else "",
        launches=shape["seq"] * (3 if projected else 2),
    )
    directions = 2 if call.args.get("bidirectional") else 1
    for width in [x.sizes[-1]] + [directions * state] * (layers - 1):
        yield from [_Layer(found, rows, width, GATES[cell] * hidden, state)] * directions


@rule(f"aten::_cudnn_rnn(x, _, _, _, _, _, {_SETTINGS})")
def recurrent(call: AtenCall) -> list[Match]:
    return [
        op
        for each in _layers(call, backward=False)
        for op in (each.product(each.rows, each.gates, each.inputs, "nt"), each.steps)
    ]


@rule(f"aten::_cudnn_rnn_backward(x, _, _, _, _, _, _, _, _, _, {_SETTINGS}, _, _, wanted)")
def recurrent_backward(call: AtenCall) -> list[Match]:
    ops, wanted = [], call.integers("wanted")
    for each in _layers(call, backward=True):
        ops += [each.steps, each.product(each.rows, each.inputs, each.gates, "nn")]
        if any(wanted[-1:]):
            ops += [each.product(each.gates, N, each.rows, "tn") for N in (each.inputs, each.state)]
            ops.append(
                reducing(call, Tensor((each.rows, each.gates), call.tensor("x").dtype), [-2])
            )
    return ops


@rule("aten::_thnn_fused_lstm_cell(a, b, c)", "aten::_thnn_fused_gru_cell(a, b, c)")
@rule("aten::_thnn_fused_lstm_cell_backward_impl(a, b, c, d, e)")
@rule("aten::_thnn_fused_gru_cell_backward(a, b)")
def cell(call: AtenCall) -> Match:
    inputs = [call.tensor(name) for name in call.args if call.has(name)]
    first = result(call)
    read, written = (sum(x.bytes for x in tensors) for tensors in (inputs, call.outputs))
    return moving(call, "strided", first, numel=first.numel, bytes_in=read, bytes_out=written)
