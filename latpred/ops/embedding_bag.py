"""`embedding_bag`: for each bag of ids, the sum of those rows of a table."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import elementwise, streaming
from latpred.ops.base import MAX_NUMEL, Constants, Cost, Field, Op, Shape, Work
from latpred.ops.elementwise import BLOCK_VALUES, PATTERNS, Indexed
from latpred.ops.streaming import StreamingKernel

_ID_BYTES = 8
_SECTOR_BYTES = 32  # the least that one read takes from DRAM
_THREADS_PER_SM = 2048


class EmbeddingBag(Indexed, Op):
    """`bs` bags of `seq` ids, drawn at random from the `rows` of a table that is `hidden` wide."""

    name = "embedding_bag"
    kind = "elementwise"
    fields = (Field("bs"), Field("seq"), Field("rows", maximum=MAX_NUMEL), Field("hidden"))
    family_fields = ("rows", "hidden")
    pools_dtypes = True
    neighbours = ("elementwise",)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        ids = s.bs * s.seq
        moved = (xp.minimum(ids, s.rows) + s.bs) * s.hidden * element_bytes + ids * _ID_BYTES
        return Work(ids * s.hidden, moved)

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        # Real ids may name the same few rows again and again.
        ids = s.bs * s.seq
        return Work(ids * s.hidden, s.bs * s.hidden * element_bytes + ids * _ID_BYTES)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        ids, row_bytes = s.bs * s.seq, s.hidden * hw.element_bytes
        fetched = xp.ceil(row_bytes / _SECTOR_BYTES) * _SECTOR_BYTES
        # A row comes from DRAM the first time, and again each time if L2 cannot keep the table.
        first = xp.minimum(ids, s.rows)
        again = (ids - first) * streaming.evicted(xp, s.rows * fetched, hw, k)
        # One thread sums each column of a bag, and waits for each id's row in turn.
        rounds = xp.maximum(s.bs * s.hidden / (hw.sms * _THREADS_PER_SM), 1.0)
        kernel = StreamingKernel(
            blocks=ids * s.hidden / BLOCK_VALUES,
            latency_clocks=rounds * s.seq * k.id_latency,
            issue_clocks=k.gather_value_clocks * BLOCK_VALUES,
            warm_bytes=s.bs * row_bytes + ids * _ID_BYTES,
            cold_bytes=(first + again) * fetched,
            floors=k.gather_floors,
        )
        like = SimpleNamespace(
            numel=ids * s.hidden,
            bytes_in=ids * (row_bytes + _ID_BYTES),
            bytes_out=s.bs * row_bytes,
            pattern=float(PATTERNS.index("gather")),
        )
        return elementwise.indexed_cost(xp, kernel, like, hw, k)
