"""What every op declares: its fields, its work and its cost formula.

Formulas use arithmetic and the functions of `xp` alone. With numpy as `xp` they run on columns;
with a tracer as `xp` they become the graph that a model stores and predicts from. In every formula
`s` is the shape, `hw` the GPU's figures and `k` the fitted constants.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

from latpred.core.backends import TUNED
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, Hardware, Value
from latpred.core.locks import cached_property

MAX_SIZE = 2**31
MAX_NUMEL = 2**40

# Objects with an attribute for each shape field, and for each fitted constant. In a shape, a dtype
# is the bytes of one element, a choice is its position among the choices, and a flag is 0 or 1.
Shape = Any
Constants = Any

Kind = Literal[
    "matmul", "attention", "convolution", "recurrent", "elementwise", "moe", "collective"
]


class Field(NamedTuple):
    name: str
    # A size is at least 1, and a count may be 0.
    kind: Literal["size", "count", "real", "flag", "dtype", "choice"] = "size"
    default: float | bool | str | None = None
    same_as: str | None = None  # the field whose value is the default
    maximum: float = MAX_SIZE
    choices: tuple[str, ...] = ()  # stored formulas know them by position, so add only at the end

    @property
    def required(self) -> bool:
        return self.default is None and self.same_as is None

    @property
    def is_text(self) -> bool:
        return self.kind in ("dtype", "choice")

    def number(self, value: Any) -> float:
        """A checked value as formulas take it."""
        if self.kind == "dtype":
            return DTYPES[value].element_bytes
        return float(self.choices.index(value) if self.kind == "choice" else value)


BACKWARD = Field("backward", "flag", False)  # the backward pass alone


class Constant(NamedTuple):
    """A positive number that training fits, from where it starts and within what bounds."""

    start: float
    low: float
    high: float
    meaning: str
    sd: float = 1.0  # how far, in log units, it may plausibly stray from its prior

    @classmethod
    def near(cls, start: float, meaning: str) -> Constant:
        """One that physics bounds only loosely."""
        return cls(start, start / 20, start * 20, meaning)


class Work(NamedTuple):
    flops: Value
    bytes: Value  # each operand read once and each result written once


class Cost(NamedTuple):
    time_us: Value
    tile_m: Value
    tile_n: Value
    waves: Value
    # Dimensionless, so that what is learned from them carries over to other GPUs. One of them is
    # `floor_share`, the floor over the time.
    features: dict[str, Value]


class CostModel(ABC):
    """The analytic time of one design of kernel."""

    # Tells its stored models from the others', where an op has several cost models.
    tag: str = ""
    # One of them is `floor_us`, the time of a kernel that does nothing.
    constants: Mapping[str, Constant]

    @abstractmethod
    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        """The analytic time, and the features that describe how it came about."""


class FitHints(NamedTuple):
    """Where one op must be fitted differently from the rest. Most ops need none of these."""

    # Fields that the features describe better, and by which trees would only memorise shapes.
    hidden_from_trees: tuple[str, ...] = ()
    # True where measured shapes lie so far apart that trees must slope, not step, between them.
    sparsely_measured: bool = False
    # True where each class of GPU runs kernels of another design. An unseen GPU then gets trees
    # that learned those differences, in place of trees that learned what all GPUs have in common.
    differs_by_gpu_class: bool = False
    # Groups of dtypes for which every backend calls one library, so that all their rows together
    # say more about an unseen GPU than those of the backend that is asked about.
    groups_with_one_library: tuple[str, ...] = ()
    # True where the backends differ by far more than a family's cards do. The typical time of one
    # card would then mostly follow which backends it was measured on, so its family's is used.
    backends_disagree: bool = False
    # About what the smallest kernel takes, where `floor_us` is only one factor of that time.
    usual_floor_us: float = 0.0
    # False where nothing says how little work the kernel does, so that no time is impossible.
    has_limits: bool = True
    # Given shapes and their backends: which rows are too unlike the other backends' to be typical.
    only_when_named: Callable[[Shape, Value], Value] = lambda s, backend: False
    # Given `xp` and a shape: that shape with one size halved, for each size where trees alone
    # could make the whole much faster than its half. An answer is held above the halves' times.
    halvings: Callable[[Any, Shape], Iterable[Shape]] = lambda xp, s: ()


class Op(CostModel):
    """One kind of kernel, with the cost model of its usual implementation.

    A new op sets `name`, `kind`, `fields`, `family_fields` and `constants`, and defines `work` and
    `cost`. Everything else has a default.
    """

    # Its shape.

    name: str
    # The class of kernel that runs it, which a profile's kernel names can be checked against.
    kind: ClassVar[Kind]
    fields: tuple[Field, ...]

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    def named(self, values: Iterable[Value]) -> SimpleNamespace:
        """A shape for the formulas, from a number or a column for each field."""
        return SimpleNamespace(**dict(zip(self.field_names, values, strict=True)))

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        """Rules between numeric fields: where each is broken, and a message to format."""
        yield from ()

    # Its work.

    @abstractmethod
    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        """The FLOPs and bytes of the plain algorithm."""

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        """What no implementation can avoid, where the data or a trick can save some."""
        return self.work(xp, s, element_bytes)

    def kept_bytes(self, xp: Any, s: Shape, element_bytes: Value) -> Value:
        """Those of weights or of a KV cache, which inside a model are never in L2."""
        return 0.0

    def transfer_us(self, xp: Any, s: Shape, hw: Hardware) -> Value:
        """The time to move the bytes that no cache can serve. No answer is faster than this."""
        moved = self.least_work(xp, s, hw.element_bytes).bytes
        warm = hw.copies < COLD_COPIES
        cached = hw.l2_bytes + xp.where(hw.copies == 1, hw.last_cache_bytes, 0.0)
        cold = xp.where(warm, 0.0, self.kept_bytes(xp, s, hw.element_bytes))
        return xp.maximum(moved - cached, cold) / hw.dram_bytes_per_us

    # Which kernel runs.

    # Uses of the op that run different kernels, such as decode and prefill, so that rows of one say
    # little about another. Models store these names, and "the op" is the use that needs none.
    variants: tuple[str, ...] = ("the op",)
    # For each decode variant, the variants that it becomes as `seq` and `kv_len` grow.
    grows_into: ClassVar[Mapping[int, tuple[int, ...]]] = {}
    # The variants that read a cache for a few queries. Rows of the others say nothing about them.
    decodes: ClassVar[tuple[int, ...]] = ()
    # Where naming `backend="torch"` changes the call: from `xp` and a shape, the shape that runs.
    through_torch: Callable[[Any, Shape], Shape] | None = None
    # What to tell a user who asks about a variant that no GPU has data for.
    hints: ClassVar[Mapping[str, str]] = {}

    def variant(self, s: Shape) -> Value:
        """The position in `variants` of the shape's use."""
        return 0

    def dispatch(self, backend: str | None, variant: int, dtype: str, spec: GpuSpec) -> str | None:
        """The backend whose kernel runs when `backend` is asked for."""
        return backend

    def is_apart(self, backend: object, variant: int) -> bool:
        """Whether that backend's kernel can be far from the typical one, so is modelled apart."""
        return isinstance(backend, str) and backend not in TUNED

    def cost_model(self, backend: str | None, variant: int) -> CostModel:
        """The formula for the kernel that this backend runs for this variant."""
        return self

    # Its alignment.

    # Sizes that the fast kernels may need to be multiples of 16 bytes.
    aligned_fields: ClassVar[tuple[str, ...]] = ()

    def fields_to_align(self, s: Shape) -> tuple[str, ...]:
        """The `aligned_fields` that count for one shape."""
        return self.aligned_fields

    def unaligned(self, xp: Any, s: Shape, multiple: Value) -> Value:
        """Where the shape forces slower kernels than a slightly larger one would get."""
        return False

    # What it learns from.

    # Rows that agree on these fields come from one layer of one model, so a held-out split keeps
    # them all on one side.
    family_fields: ClassVar[tuple[str, ...]]
    # Ops to borrow from, the most alike first: their models where this op has no rows, and their
    # rows where it has few. Only cost models with the same constants can.
    neighbours: tuple[str, ...] = ()
    # True where a dtype changes only the bytes, so that one model can serve them all.
    pools_dtypes: ClassVar[bool] = False
    fit_hints: ClassVar[FitHints] = FitHints()

    @property
    def is_library_kernel(self) -> bool:
        """Whether each vendor tunes a kernel of its own, and does not just stream memory."""
        return self.kind not in ("elementwise", "collective")

    def dtype_group(self, dtype: str, backend: object) -> str:
        """A name for the dtypes that are fitted together with this one."""
        return "any" if self.pools_dtypes else DTYPES[dtype].group


def changed(s: Shape, **fields: Value) -> Shape:
    return SimpleNamespace(**vars(s) | fields)


def first_true(*cases: tuple[int, Value], otherwise: int) -> Value:
    """The variant of the first condition that holds, for one shape or for columns of them."""
    chosen: Value = otherwise
    for variant, holds in reversed(cases):
        chosen = chosen + (variant - chosen) * holds
    return chosen
