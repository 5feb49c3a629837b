"""A kernel of a schedule: what to ask the predictor, and where it stands in its program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from latpred.ops import OPS
from latpred.ops.query import ShapeValue

TYPICAL = "typical"  # as `Kernel.price_as` or `backend`: what backend=None asks for
# No source times the kernels that upcast 8-bit weights to 16. They read like int8 and multiply in
# 16 bits like int4, and so take the longer of those two times.
UPCAST_LIKE = ("int8", "int4")

# The last three have no model: an operator of which only the bytes are known, one whose FLOPs are
# known too, and a copy to or from the host.
Pricing = Literal["modelled", "nearest op", "stand-in", "bandwidth", "flops", "link"]


class Kernel(NamedTuple):
    """Hashable, so that the repeats in a model's layers can be counted."""

    name: str  # its place in the model
    op: str  # one of ours or a learned one; where nothing models it, torch's name for it
    dtype: str
    shape: tuple[tuple[str, ShapeValue], ...]
    pricing: Pricing = "modelled"
    remark: str = ""
    flops: float = 0.0  # these two only where nothing models it
    bytes: float = 0.0
    # Use this backend's time, where the requested one's tables time a different kernel.
    price_as: str = ""
    upcast: bool = False  # see UPCAST_LIKE
    backend: str = ""  # where it is not the whole schedule's
    launches: int = 1  # CUDA kernels that its one price covers
    phase: str = ""  # these two only in a torch step
    operator: str = ""
    cache: str = "cold"
    # Fields that an autotuner adds to `shape`, in each of its configurations. The fastest counts.
    configs: tuple[tuple[tuple[str, ShapeValue], ...], ...] = ()
    # Where `pricing` is "bandwidth": the arithmetic that it could be doing, for its interval.
    most_flops: float = 0.0
    ranks: range | tuple[int, ...] = ()  # of the job's GPUs, in a collective that may span nodes

    @property
    def label(self) -> str:
        """Its name in a timeline."""
        return self.operator or self.name

    @property
    def details(self) -> dict[str, Any]:
        """What a timeline shows when it is selected."""
        names = ("name", "phase", "op", "dtype", "pricing", "remark")
        shown = {name: getattr(self, name) for name in names} | {"shape": describe_shape(self)}
        return {name: value for name, value in shown.items() if value}


def as_op(
    name: str,
    op: str,
    dtype: str,
    shape: Mapping[str, ShapeValue],
    stands_for: str = "",
    remark: str = "",
) -> Kernel:
    """A kernel that is priced as `op`.

    `stands_for` says what it is, if `op` is only near it, and makes the remark if there is none.
    """
    if stands_for and not remark:
        remark = f"{stands_for[0].upper()}{stands_for[1:]}, priced as {op}."
    pricing: Pricing = "nearest op" if stands_for else "modelled"
    return Kernel(name, op, dtype, tuple(shape.items()), pricing, remark)


def with_shape(kernel: Kernel, **fields: ShapeValue) -> Kernel:
    return kernel._replace(shape=tuple((dict(kernel.shape) | fields).items()))


def describe_shape(kernel: Kernel) -> str:
    """As `latpred predict` takes it, without the fields that have their default."""
    known = {"dtype": kernel.dtype, **dict(kernel.shape)}
    fields = {field.name: field for field in OPS[kernel.op].fields} if kernel.op in OPS else {}
    words = []
    for name, value in kernel.shape:
        field = fields.get(name)
        if not field or value != known.get(field.same_as or "", field.default):
            words.append(f"{name}={value}")
    return " ".join(words)
