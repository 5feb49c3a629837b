"""A learned op's fields and work. All of it is data, so no code of the user's is needed later."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.ops import OPS, triton_matmul
from latpred.ops.base import Constants, Cost, Field, FitHints, Op, Shape, Work
from latpred.ops.formula_parts import baseline_us
from latpred.ops.query import as_word
from latpred.ops.triton_matmul import TritonMatmul
from latpred.predicting.model.graph import FormulaGraph

# Formulas need some hardware. An op that was timed on a processor has this one, and no other.
_FIGURES = ("sms", "mem_bw_gbs", "l2_mb", "boost_mhz", "tdp_w", *(d.rate for d in DTYPES.values()))
PROCESSOR = GpuSpec.from_dict({"id": "the processor"} | dict.fromkeys(_FIGURES, 1))


@dataclasses.dataclass(eq=False)
class OwnOp(Op):
    """Its attributes are the keys of a stored op, so their names cannot change."""

    name: str
    fields: tuple[Field, ...]  # the sizes, and then the configuration
    config: tuple[str, ...]
    like: str | None
    # `flops` and `bytes`, from `shape.*` and `element_bytes`. One that nobody stated is absent.
    work_graph: FormulaGraph
    dtype: str | None  # of most of the rows; None if the table stated none
    cache: str
    # How the table wrote each word of a field, and None for the number that stands for a blank.
    spellings: Mapping[str, Mapping[str, Any]]
    given: tuple[str, ...]  # the fields that the table had columns for
    # For a Triton matmul, the column that holds each of `triton_matmul.CONFIG_FIELDS`.
    tile_columns: Mapping[str, str]

    kind = "elementwise"
    family_fields = ()
    fit_hints = FitHints(has_limits=False)  # the user's kernel may skip work, as a sparse one does
    constants = {}  # noqa: RUF012 - its fitted formula is a cost model of its own

    @property
    def sizes(self) -> tuple[str, ...]:
        return self.field_names[: len(self.fields) - len(self.config)]

    @property
    def shape_columns(self) -> list[int]:
        """The positions of the sizes that are numbers. A flag or a layout makes no other shape."""
        sizes = self.fields[: len(self.sizes)]
        return [at for at, field in enumerate(sizes) if not field.is_text and field.kind != "flag"]

    @property
    def has_work(self) -> bool:
        return {"flops", "bytes"} <= self.work_graph.outputs.keys()

    @property
    def triton(self) -> TritonMatmul | None:
        return triton_matmul.with_tiles(OPS[self.like]) if self.like and self.tile_columns else None

    def as_written(self, field: str, value: Any) -> Any:
        """A checked value as the table had it, such as "ReLU" for "relu"."""
        return self.spellings.get(field, {}).get(as_word(value), value)

    def as_like(self, s: Shape) -> Shape:
        """The shape under the names of the op that it is like, with Triton's for its tile."""
        like = self.triton or OPS[str(self.like)]
        named = vars(s) | {name: getattr(s, column) for name, column in self.tile_columns.items()}
        defaults = {f.name: f.number(f.default) for f in like.fields if f.default is not None}
        return SimpleNamespace(**defaults | named)

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        if self.like:
            yield from OPS[self.like].violations(self.as_like(s))

    def stated_work(self, xp: Any, s: Shape, element_bytes: Value) -> dict[str, Value]:
        inputs = {f"shape.{name}": value for name, value in vars(s).items()}
        inputs["element_bytes"] = element_bytes
        return self.work_graph.run(xp, inputs.__getitem__, lambda _: 0.0)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        """1 stands for what is unknown."""
        known = self.stated_work(xp, s, element_bytes)
        return Work(*(xp.maximum(known.get(name, 1.0), 1.0) for name in Work._fields))

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        """What is known without any timing: the baseline."""
        return Cost(baseline_us(self.roofline_us(xp, s, hw)), 0.0, 0.0, 0.0, {})

    def roofline_us(self, xp: Any, s: Shape, hw: Hardware) -> Value:
        flops, moved = self.work(xp, s, hw.element_bytes)
        return xp.maximum(flops / hw.flops_per_us, moved / hw.dram_bytes_per_us)

    def describe(self) -> dict[str, Any]:
        described = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields = [field._asdict() for field in self.fields]
        return described | {"fields": fields, "work_graph": self.work_graph._asdict()}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> OwnOp:
        fields = (Field(**f | {"choices": tuple(f["choices"])}) for f in described["fields"])
        as_objects: dict[str, Any] = {
            "fields": tuple(fields),
            "config": tuple(described["config"]),
            "given": tuple(described["given"]),
            "work_graph": FormulaGraph(**described["work_graph"]),
        }
        return cls(**described | as_objects)
