"""Decide which head, constants, forests and interval answer for an op on a GPU."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from latpred.core import backends
from latpred.core.catalog import listed_gpus
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, UNSTATED_COPIES, Value, hardware
from latpred.core.locks import cached_property
from latpred.ops.base import Field
from latpred.ops.collectives import link_class, names_other_link
from latpred.ops.query import Context, default_number
from latpred.predicting import notes
from latpred.predicting.model import similar_gpus
from latpred.predicting.model.evaluator import Engine, Program
from latpred.predicting.model.forest import Forest
from latpred.predicting.model.formula import Answer, Parameters
from latpred.predicting.model.kernel_model import (
    KernelModel,
    SeenGpu,
    Spread,
    in_model_key,
    kernels_of,
    tagged,
)
from latpred.predicting.model.model_folder import Model

# However alike the sibling, an unmeasured card goes this far towards the unseen-family interval.
_LEAST_WIDENING = 0.45
# Far from every measured card, the interval widens and the trees weaken by up to this factor.
_GREATEST_REMOTENESS = 1.6
# For want of a hold-out to size it from, an interval spans this factor each way.
_UNSIZED = Spread.of_factor(2.0)
_BORROWED = Spread.of_factor(1.5)
# Sizes that are not multiples of 8 ran 1.5-1.6x slower in EleutherAI's A100 sweep.
_UNALIGNED_SLACK = math.log(1.7)
_OTHER_GPU_UNALIGNED_SLACK = math.log(1.1)  # where the slow path is known from another GPU
_ENOUGH_UNALIGNED_SHAPES = 50
_SEES_FLOOR = 2.5  # rows no longer than this many floors say something about the floor


@dataclasses.dataclass(frozen=True, eq=False)
class Estimator:
    context: Context
    kernel_model: KernelModel
    engine: Engine
    support: Literal["seen", "calibrated", "unseen"]
    notes: tuple[str, ...]

    def notes_of(self, shape: list[float], answer: Answer) -> list[str]:
        return [*self.notes, *notes.of_shape(self.context, self.engine, shape, answer)]

    @cached_property
    def newer_fields(self) -> list[Field]:
        """The op's fields that the head's formula does not have."""
        known = self.engine.program.formula.fields
        return [field for field in self.context.op.fields if field.name not in known]

    @cached_property
    def has_exceptions(self) -> bool:
        """Whether some shapes of its variant need another plan."""
        return bool(self.newer_fields or self.kernel_model.class_spreads)

    def exceptions(self, shape: Sequence[Value]) -> list[Value]:
        """Where the shape names a link that the card lacks, then where it sets each newer field."""
        c = self.context
        s = c.op.named(shape)
        other_link = names_other_link(s, c.spec) if self.kernel_model.class_spreads else False
        sets = (getattr(s, f.name) != default_number(f, s, c.dtype) for f in self.newer_fields)
        return [other_link, *sets]

    def excepted(self, exceptions: Sequence[bool]) -> Context:
        """The context of a shape for which `exceptions` gave these."""
        other_link, *sets = exceptions
        names = tuple(field.name for field in itertools.compress(self.newer_fields, sets))
        return self.context._replace(other_link=bool(other_link), ignored_fields=names)


def _kernel_model_names(c: Context) -> Iterator[str]:
    """The heads that could answer, the best first. At each step the op's neighbours follow it.

    1. That of the backend which the call is dispatched to, and then of the one that was named.
    2. The typical one of the dtype, and then those of the dtypes that it borrows from.
    3. Those of the backends that stand apart.
    4. The same again without the cost model's tag, as older models have them.
    """
    groups = [c.op.dtype_group(c.dtype, None)]
    groups += [] if c.op.pools_dtypes else DTYPES[c.dtype].borrows_from
    # A named slow backend is no guide to its neighbours' speed unless nothing else is left.
    slow = [f"{group}+{backend}" for group in groups for backend in (*backends.APART, "torch")]
    dispatched = c.op.dispatch(c.backend, c.variant, c.dtype, c.spec)
    for backend in dict.fromkeys([dispatched, c.backend]):
        tag = c.op.cost_model(backend, c.variant).tag
        own = kernels_of(c.op, c.dtype, backend, c.variant)
        same_backend = [f"{group}+{backend}" for group in groups if backend in backends.SDPA]
        options = [tagged(kernels, tag) for kernels in (own, *same_backend)]
        if backend == c.backend:
            options += [tagged(kernels, t) for t in (tag, "") for kernels in (own, *groups, *slow)]
        yield from (
            f"{op}.{kernels}" for kernels in options for op in (c.op.name, *c.op.neighbours)
        )


def choose_kernel_model(model: Model, c: Context) -> KernelModel | None:
    """The op's own head, or failing that the nearest op's or dtype's."""
    kernel_models = filter(None, map(model.kernel_model, _kernel_model_names(c)))
    return next(
        (kernel_model for kernel_model in kernel_models if c.op.name in kernel_model.formulas), None
    )


def _as_run(kernel_model: KernelModel, c: Context) -> Context:
    """The query with the backend that it is dispatched to, if the head has that backend's rows."""
    dispatched = c.op.dispatch(c.backend, c.variant, c.dtype, c.spec)
    return (
        c._replace(backend=dispatched) if c.backend and dispatched in kernel_model.backends else c
    )


def _mix(a: Mapping[str, float], b: Mapping[str, float], share_of_b: float) -> dict[str, float]:
    return {name: a[name] ** (1 - share_of_b) * b[name] ** share_of_b for name in a}


# What-if cards often take the same trees, which then need packing only once.
_weighted_sum = functools.lru_cache(maxsize=32)(Forest.weighted_sum)
_ONE = Forest.of_one_leaf(1.0)


def _remoteness(kernel_model: KernelModel, spec: GpuSpec) -> float:
    """1 for a card as near to a measured one as the held-out families were, and more beyond."""
    if not kernel_model.held_out_distance:
        return 1.0
    cards = kernel_model.specs().values()
    nearest = min(similar_gpus.distance(spec, card) for card in cards)
    # The clock that a power limit leaves is known only down to the most starved measured card.
    starvation = min(map(similar_gpus.power_headroom, cards)) / similar_gpus.power_headroom(spec)
    remoteness = max(math.sqrt(nearest / kernel_model.held_out_distance), starvation, 1.0)
    return min(remoteness, _GREATEST_REMOTENESS)


def _blend_levels(
    kernel_model: KernelModel,
    c: Context,
    sibling: GpuSpec | None,
    likeness: float,
    remoteness: float = 1.0,
) -> tuple[dict[str, float], Forest]:
    """The constants and trees of an unseen family, moved towards a measured sibling's."""
    constants = kernel_model.unseen_constants(c.backend)
    weights = {kernel_model.unseen_forest(c.backend): kernel_model.carry_over / remoteness}
    if sibling:
        shared, family, gpu = kernel_model.own_forests(sibling.id, c.backend)
        family_weight = (
            kernel_model.least_family_weight + (1 - kernel_model.least_family_weight) * likeness
        )
        constants = _mix(constants, kernel_model.constants[family], family_weight)
        constants = _mix(constants, kernel_model.constants[gpu], likeness)
        weights[kernel_model.unseen_forest(c.backend)] *= 1 - family_weight
        weights[shared] = weights.get(shared, 0.0) + family_weight
        weights |= {family: family_weight, gpu: likeness}
        if c.backend is None and c.cache == "cold":
            weights[in_model_key(sibling.id)] = likeness
    parts = [
        (kernel_model.forest(key), w)
        for key, w in weights.items()
        if w and key in kernel_model.texts
    ]
    if log_slowdown := kernel_model.log_slowdown(c.spec):
        parts.append((_ONE, log_slowdown))
    return constants, _weighted_sum(tuple(parts))


def _floor_unmeasured(gpus: Iterable[SeenGpu], floor_us: float) -> float:
    floors = min(gpu.shortest_us for gpu in gpus) / floor_us
    return min(max((floors - _SEES_FLOOR) / _SEES_FLOOR, 0.0), 1.0)


def _as_measured(c: Context, measured: Mapping[str, GpuSpec]) -> GpuSpec:
    """A listed GPU is known by its id. A correction to its figures does not change its times."""
    then = measured.get(c.spec.id)
    listed = c.spec == listed_gpus().get(c.spec.id)
    return then if listed and then and then.supports(c.dtype) else c.spec


def _interval(
    kernel_model: KernelModel, c: Context, spec: GpuSpec, sibling: GpuSpec | None
) -> tuple[Spread, list[str], bool]:
    """The interval, the notes on why it is that wide, and whether the answer counts as seen."""
    seen = kernel_model.gpus[sibling.id] if sibling else None
    unseen_spread = spread = _UNSIZED
    own_class = link_class(spec, other_link=c.other_link)
    if held_out := kernel_model.class_spreads.get(own_class, kernel_model.unseen_spread):
        unseen_spread = spread = held_out.times(_remoteness(kernel_model, spec))
    if seen:
        spread = seen.named_spreads.get(c.backend or "") or seen.spread or _UNSIZED
    borrowed = []
    if sibling != spec:
        basis = f"{sibling.id} and other GPUs" if sibling else "GPUs of other families"
        data = f"{c.dtype} {c.op.name} data" + (f" from {c.backend}" if c.backend else "")
        borrowed = [f"{spec.id} has no {data}; this borrows from {basis}."]
    if sibling and sibling != spec:
        unlikeness = 1 - similar_gpus.likeness(spec, sibling)
        if own_class in kernel_model.class_spreads and own_class != link_class(sibling):
            unlikeness = 1.0
        spread = spread.widened(unseen_spread, max(unlikeness, _LEAST_WIDENING))
        if sibling.id == spec.id:
            borrowed = [f"This spec differs from the {sibling.id} that was measured; it borrows."]
    if lacking := list(notes.no_data(kernel_model, seen, c)):
        spread = spread.widest(unseen_spread).widest(_BORROWED)
    if partial := list(notes.partial_data(kernel_model, seen, c)):
        spread = spread.widened(unseen_spread, _LEAST_WIDENING)
    if spread == _UNSIZED:
        partial.append("Too little data to size the interval; it spans a factor of 2 each way.")
    if not kernel_model.knows_libraries_of(spec):
        # Families that are held out in turn say nothing of another vendor's libraries.
        spread = spread.widest(Spread.of_factor(kernel_model.other_vendor_factor))
        partial.append(notes.other_vendor(kernel_model, spec))
    return spread, [*borrowed, *lacking, *partial], not (borrowed or lacking)


def _unaligned_interval(
    kernel_model: KernelModel, own: SeenGpu | None, usual: Spread
) -> tuple[Spread, float]:
    """The interval for unaligned sizes, and a log factor on its top where rows of them lack."""
    if kernel_model.unaligned_shapes < _ENOUGH_UNALIGNED_SHAPES:
        return usual, _UNALIGNED_SLACK
    spread = usual.widest(kernel_model.unaligned_spread or usual)
    if kernel_model.unaligned_spread and not (
        own and own.unaligned_shapes >= _ENOUGH_UNALIGNED_SHAPES
    ):
        return spread.widest(_BORROWED), _OTHER_GPU_UNALIGNED_SLACK
    return spread, 0.0


def make_estimator(kernel_model: KernelModel, asked: Context) -> Estimator:
    c = _as_run(kernel_model, asked)
    program = Program(
        kernel_model.formulas[c.op.name](), c.op.field_names, tuple(kernel_model.inputs)
    )
    measured = kernel_model.specs()
    spec = _as_measured(c, measured)
    anchor = similar_gpus.anchor(
        spec, c.dtype, measured.values(), by_sms=kernel_model.anchors_by_sms
    )
    sibling = similar_gpus.nearest_sibling(anchor, measured.values())
    likeness = similar_gpus.likeness(anchor, sibling) if sibling else 0.0
    constants, forest = _blend_levels(
        kernel_model, c, sibling, likeness, _remoteness(kernel_model, anchor)
    )
    spread, warnings, is_seen = _interval(kernel_model, c, spec, sibling)

    # A measured GPU's narrow interval holds only as far as its own rows reach.
    own = kernel_model.gpus[spec.id] if sibling == spec else None
    ranges = {
        n: (own or kernel_model).ranges.get(n, (1, math.inf)) for n in program.formula.extents
    }
    states_cache = any(gpu.caches for gpu in ([own] if own else kernel_model.gpus.values()))
    copies = 1.0 if c.cache == "warm" else COLD_COPIES if states_cache else UNSTATED_COPIES
    unaligned_spread, slack = _unaligned_interval(kernel_model, own, spread)
    hw, trees_hw = (
        hardware(card, c.dtype, c.copies or copies, fp16_apart=kernel_model.fp16_apart)
        for card in (spec, anchor)
    )
    # Only a name tells whether a card has ECC on, and a user's name for one must not matter.
    hw = hw._replace(inline_ecc=trees_hw.inline_ecc)
    nearest = [kernel_model.gpus[sibling.id]] if sibling else kernel_model.gpus.values()
    floor_us = max(
        constants["floor_us"],
        c.op.fit_hints.usual_floor_us if kernel_model.reads_usual_floor else 0.0,
    )
    parameters = Parameters(
        hw=hw,
        trees_hw=trees_hw,
        k=constants,
        lowest={name: lowest for name, (lowest, _) in ranges.items()},
        highest={name: highest for name, (_, highest) in ranges.items()},
        log_low=spread.low,
        log_high=spread.high,
        unaligned_log_low=unaligned_spread.low,
        unaligned_log_high=unaligned_spread.high,
        log_unaligned_slack=slack if DTYPES[c.dtype].tensor_cores else 0.0,
        weaker_card=similar_gpus.weaker(hw, trees_hw),
        floor_unmeasured=_floor_unmeasured(nearest, floor_us),
    )
    if asked.backend not in (c.backend, "torch"):
        warnings.append(f"{asked.backend} has no kernel of its own for this; {c.backend} runs it.")
    all_notes = (*warnings, *notes.assumptions(kernel_model, c))
    engine = Engine(program, parameters, forest)
    return Estimator(asked, kernel_model, engine, "seen" if is_seen else "unseen", all_notes)
