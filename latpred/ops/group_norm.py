"""`group_norm`. In torch one block finds each group's moments, and a second kernel applies them."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import elementwise
from latpred.ops.base import BACKWARD, Constants, Cost, Field, Op, Shape, Work
from latpred.ops.elementwise import BLOCK_VALUES, PATTERNS, Indexed
from latpred.ops.streaming import StreamingKernel


class GroupNorm(Indexed, Op):
    name = "group_norm"
    kind = "elementwise"
    fields = (*map(Field, ("bs", "channels", "height", "width", "groups")), BACKWARD)
    family_fields = ("channels", "height", "width")
    pools_dtypes = True
    neighbours = ("elementwise",)

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield s.channels % s.groups != 0, "groups={groups} must divide channels={channels}."

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        numel = s.bs * s.channels * s.height * s.width
        return Work(7 * (1 + s.backward) * numel, (2 + s.backward) * numel * element_bytes)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        plane, backward = s.height * s.width, s.backward > 0
        numel, moved = s.bs * s.channels * plane, self.work(xp, s, hw.element_bytes).bytes
        value_clocks = xp.where(
            backward, k.group_norm_backward_value_clocks, k.group_norm_value_clocks
        )
        # Going backward, a block sums one channel's plane, and not a whole group.
        block_values = xp.where(backward, plane, plane * s.channels / s.groups)
        kernel = StreamingKernel(
            blocks=numel / BLOCK_VALUES,
            latency_clocks=block_values * k.group_latency,
            issue_clocks=xp.maximum(value_clocks, k.group_clocks / block_values) * BLOCK_VALUES,
            warm_bytes=xp.where(backward, k.group_norm_backward_passes, k.group_norm_passes)
            * moved,
            floors=xp.where(backward, k.group_norm_backward_floors, k.group_norm_floors),
        )
        written = numel * hw.element_bytes
        pattern = PATTERNS.index("group_norm") + s.backward
        like = SimpleNamespace(
            numel=numel, bytes_in=moved - written, bytes_out=written, pattern=pattern
        )
        return elementwise.indexed_cost(xp, kernel, like, hw, k)
