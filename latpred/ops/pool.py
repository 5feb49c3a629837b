"""`pool`: the maximum or the mean of each window, for which torch gives each output a thread."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops import elementwise, windows
from latpred.ops.base import BACKWARD, Constants, Cost, Field, FitHints, Op, Shape, Work
from latpred.ops.elementwise import BLOCK_VALUES, PATTERNS, Indexed
from latpred.ops.streaming import StreamingKernel

_INDEX_BYTES = 8  # a maximum always writes where it was, even if nothing reads that
# The windows that hold each input of the pool that was measured backward: 3 x 3, with stride 2.
_MEASURED_OVERLAP = 9 / 4
_SEARCH_SHARE = 0.3  # of that pass's issue cost, what grows with their number; a rule of thumb


class _Counts(NamedTuple):
    inputs: Value
    outputs: Value
    taps: Value  # the places in a window


def _counts(xp: Any, s: Shape) -> _Counts:
    sides, planes = windows.axes(s), s.bs * s.channels
    return _Counts(
        inputs=planes * math.prod(axis.size for axis in sides),
        outputs=planes * math.prod(axis.steps(xp) for axis in sides),
        taps=math.prod(axis.kernel for axis in sides),
    )


def _output_bytes(s: Shape, element_bytes: Value) -> Value:
    return element_bytes + (s.pooling < 1) * _INDEX_BYTES


class Pool(Indexed, Op):
    """Unlike in torch, `stride` is 1 unless it is given."""

    name = "pool"
    kind = "elementwise"
    fields = (
        *(Field("bs"), Field("channels"), *windows.FIELDS),
        Field("pooling", "choice", "max", choices=("max", "mean")),
        BACKWARD,
    )
    family_fields = ("kernel_size", "stride", "dims")
    pools_dtypes = True
    neighbours = ("elementwise",)
    fit_hints = FitHints(hidden_from_trees=("bs", "channels", "width", "height", "depth"))

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        return windows.violations(s)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        n = _counts(xp, s)
        moved = n.inputs * element_bytes + n.outputs * _output_bytes(s, element_bytes)
        return Work(n.outputs * n.taps, moved)

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        n = _counts(xp, s)
        read = xp.minimum(n.inputs, n.outputs * n.taps)
        # A running maximum or sum needs few operations, however long its window.
        return Work(n.outputs, (read + n.outputs) * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        n, backward = _counts(xp, s), s.backward > 0
        input_bytes = n.inputs * hw.element_bytes
        output_bytes = n.outputs * _output_bytes(s, hw.element_bytes)
        window_clocks = k.window_clocks + xp.where(s.dims > 2, k.volume_window_clocks, 0.0)
        tap_clocks = xp.where(s.pooling < 1, k.max_tap_clocks, k.mean_tap_clocks)
        # Going backward, each input has a thread, which searches the windows that hold it.
        overlap = n.outputs * n.taps / n.inputs
        search = 1 + _SEARCH_SHARE * (overlap / _MEASURED_OVERLAP - 1)
        all_clocks = xp.where(
            backward,
            n.inputs * k.pool_backward_value_clocks * search,
            n.outputs * (window_clocks + n.taps * tap_clocks),
        )
        blocks = n.inputs / BLOCK_VALUES
        passes = xp.where(backward, k.pool_backward_passes, k.window_passes)
        kernel = StreamingKernel(
            blocks=blocks,
            latency_clocks=xp.where(backward, overlap, n.taps) * k.tap_latency,
            issue_clocks=all_clocks / blocks,
            warm_bytes=passes * (input_bytes + output_bytes),
            floors=xp.where(backward, k.pool_backward_floors, k.strided_floors),
        )
        like = SimpleNamespace(
            numel=n.inputs,
            bytes_in=xp.where(backward, output_bytes, input_bytes),
            bytes_out=xp.where(backward, input_bytes, output_bytes),
            pattern=PATTERNS.index("pool") + s.backward,
        )
        return elementwise.indexed_cost(xp, kernel, like, hw, k)
