"""Sentences on what to distrust about an answer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from latpred.core.backends import AITER, KNOWN
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import ASSUMED
from latpred.ops import FIELDS
from latpred.ops.base import Op
from latpred.ops.collectives import link_class
from latpred.ops.query import Context
from latpred.predicting.model.formula import Answer, Parameters
from latpred.predicting.model.kernel_model import KernelModel, SeenGpu

if TYPE_CHECKING:
    from latpred.predicting.estimator import Estimator

# The codes of the notes that other code looks for.
ALIGNMENT = "alignment"
INTERCONNECT = "interconnect"
PARTLY_CALIBRATED = "partly_calibrated"  # too little of it applies to change `support`
ASSUMED_FIGURE = "assumed_figure"  # of the GPU, which no calibration supplies


class Note(str):
    """A sentence with a code, so that nothing has to match its words."""

    code: str

    def __new__(cls, text: str, code: str = "") -> Note:
        note = super().__new__(cls, text)
        note.code = code
        return note


def has_code(note: str, code: str) -> bool:
    return isinstance(note, Note) and note.code == code


def _has_variant(gpus: Iterable[SeenGpu], variant: str) -> bool:
    return any(variant in gpu.variants for gpu in gpus)


def _rows_behind(model: KernelModel, seen: SeenGpu | None) -> tuple[list[SeenGpu], str]:
    return ([seen], f"on {seen.spec['id']}") if seen else (list(model.gpus.values()), "on any GPU")


def _is_unmodelled(model: KernelModel, c: Context) -> bool:
    """Whether the backend is one of the user's own, of which the model knows nothing."""
    return c.backend is not None and c.backend not in (*KNOWN, *model.backends)


def data_of(op: str, c: Context) -> str:
    """Names the use of the op, since a card may have rows of its other uses."""
    variant = c.op.variants[c.variant]
    return f"{op} data" if variant == Op.variants[0] else f"{op} data for {variant}"


def no_data(model: KernelModel, seen: SeenGpu | None, c: Context) -> Iterator[str]:
    """A note on each thing in the query that no training row has. It is then `unseen`."""
    gpus, where = _rows_behind(model, seen)
    if model.op != c.op.name:
        yield f"There are no {c.dtype} {c.op.name} measurements; this borrows from {model.op}."
    dtypes = sorted({dtype for gpu in gpus for dtype in gpu.dtypes})
    if DTYPES[c.dtype].group not in {DTYPES[dtype].group for dtype in dtypes}:
        yield f"{model.op} has no {c.dtype} data {where}; this borrows from {', '.join(dtypes)}."
    for name in c.ignored_fields:
        yield f"This model is older than the field {name}, and answers as if it had its default."
    if _is_unmodelled(model, c):
        yield (
            f"This is the typical {model.op}, which {c.backend} may be far from. "
            "Run `latpred calibrate` to carry its rows to other shapes."
        )
    if c.other_link:
        yield f"There is no {model.op} data for {c.spec.id} over this kind of link."
    variant = c.op.variants[c.variant]
    if model.op == c.op.name and not _has_variant(model.gpus.values(), variant):
        yield f"There is no data for {variant} on any GPU; this borrows from the op's other uses."
        if variant in c.op.hints:
            yield c.op.hints[variant]


def partial_data(model: KernelModel, seen: SeenGpu | None, c: Context) -> Iterator[str]:
    """As `no_data`, for what widens the interval but still counts as data for the op and dtype."""
    gpus, where = _rows_behind(model, seen)
    variant = c.op.variants[c.variant]
    if _has_variant(model.gpus.values(), variant) and not _has_variant(gpus, variant):
        yield f"There is no data for {variant} {where}; this borrows from the op's other uses."
    if _is_unmodelled(model, c):
        return
    if c.backend and not any(c.backend in gpu.backends for gpu in gpus):
        data = data_of(model.op, c)
        yield f"{c.backend} has no {data} {where}; this borrows from the other backends."
    elif (
        model.backends
        and "+" in model.kernels
        and c.op.dispatch(c.backend, c.variant, c.dtype, c.spec) not in model.backends
    ):
        yield f"Only {model.backends[0]} has {model.op} data; tuned kernels may be much faster."


def other_vendor(model: KernelModel, spec: GpuSpec) -> str:
    note = f"This card's vendor is {spec.vendor!r}, and the rows behind this are another vendor's"
    note += ", so the interval is wide." if model.other_vendor_factor > 1 else "."
    if model.factors_of(spec):
        note += " It is slowed to what this vendor's measured kernels reach."
    return note


def assumptions(model: KernelModel, sibling: GpuSpec | None, c: Context) -> Iterator[str]:
    """Notes on what is assumed about the cache, or about a figure that the GPU's spec lacks."""
    if c.cache == "cold" and {tuple(gpu.caches) for gpu in model.gpus.values()} == {("warm",)}:
        yield "The training rows all had a warm L2; the cost of a cold one is analytic."
    elif c.cache == "cold" and sibling and sibling.vendor not in model.vendors:
        rows = model.gpus[sibling.id]
        if rows.caches == ["warm"] or (rows.backends == [AITER] and c.backend != AITER):
            yield (
                f"The {sibling.id}'s rows had warm caches, or are the best kernels of a search. "
                "Inside a model, a short kernel can take longer."
            )
    if c.spec.tdp_w is None:
        yield Note(f"{c.spec.id} has no tdp_w, so no power limit is modelled.", ASSUMED_FIGURE)
    if c.spec.boost_mhz is None:
        text = f"{c.spec.id} has no boost_mhz; {ASSUMED['boost_mhz']:.0f} is assumed."
        yield Note(text, ASSUMED_FIGURE)


def _outside(p: Parameters, sizes: dict[str, float]) -> str:
    name = next(name for name in p.lowest if not p.lowest[name] <= sizes[name] <= p.highest[name])
    if name in FIELDS and FIELDS[name].kind == "dtype":
        return f"The training rows have no {name} of this width; only its bytes are allowed for."
    return (
        f"{name}={sizes[name]:,.0f} is outside the training range ({p.lowest[name]:,.0f} to "
        f"{p.highest[name]:,.0f}); this extrapolates with the analytic model."
    )


def _interconnect(c: Context, link_gbs: float) -> str:
    if link_gbs:
        return f"This assumes your {link_gbs:g} GB/s each way between GPUs, and one node's latency."
    link = f"{c.spec.link or 'a link'} at {c.spec.link_gbs or ASSUMED['link_gbs']:g} GB/s each way"
    note = f"This assumes one node with {link}. Pass link_gbs for another interconnect."
    if link_class(c.spec) == "bus":
        note += (
            " Where the GPUs have no direct path to each other, it can take several times longer."
        )
    return note


def _alignment(estimator: Estimator, shape: list[float], answer: Answer) -> str:
    c = estimator.context
    multiple, s = int(estimator.parameters.hw.alignment), c.op.named(shape)
    # A model that predates the layouts has priced the default one.
    fields = c.op.aligned_fields if c.ignored_fields else c.op.fields_to_align(s)
    odd = {name: size for name in fields if (size := getattr(s, name)) % multiple}
    padded = {name: size + -size % multiple for name, size in odd.items()}
    padded_shape = list((vars(s) | padded).values())
    padded_answer = estimator.one(padded_shape)
    if estimator.calibration:
        _, padded_answer = estimator.calibration.apply(padded_shape, padded_answer)
    padded_ms = padded_answer.time_us / 1e3
    sizes = " and ".join(f"{name}={size:.0f}" for name, size in padded.items())
    note = (
        f"{' and '.join(odd)} {'are' if len(odd) > 1 else 'is'} not a multiple of {multiple}, and "
        f"that alignment forces slower kernels. Padded to {sizes}, it takes {padded_ms:.4g} ms."
    )
    if answer.unaligned:
        note += " There is no data for it on this GPU: expect the top of the interval."
    return note


def most_bytes_without_a_note(estimator: Estimator) -> float:
    """An aligned shape in range that moves no more than this gets none from `of_shape`."""
    return -math.inf if estimator.context.op.kind == "collective" else estimator.usable_bytes


def of_shape(estimator: Estimator, shape: list[float], answer: Answer) -> Iterator[str]:
    """The notes that depend on the sizes."""
    c = estimator.context
    if answer.beyond > 0:
        yield _outside(estimator.parameters, vars(c.op.named(shape)) | answer._asdict())
    if answer.slow_path or answer.unaligned:
        yield Note(_alignment(estimator, shape, answer), ALIGNMENT)
    if answer.bytes > estimator.usable_bytes:
        yield (
            f"It does not fit: its operands take {answer.bytes / 1e9:,.0f} GB, and {c.spec.id} has "
            f"{c.spec.mem_gb:g} less the driver's and CUDA's share."
        )
    if c.op.kind == "collective":
        yield Note(_interconnect(c, c.op.named(shape).link_gbs), INTERCONNECT)
