"""Set a kernel model up for one GPU: its constants, trees, interval and notes.

A GPU that the model has rows of gets its own. Any other borrows: from its sibling, the most
similar measured card of its family, and from what all families have in common.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from latpred.core.backends import AITER, ANY_TORCH, SDPA
from latpred.core.catalog import listed_gpus
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, UNSTATED_COPIES, Value, hardware
from latpred.core.memory import TORCH_RESERVE, usable_bytes
from latpred.ops.base import Field
from latpred.ops.collectives import link_class, names_other_link
from latpred.ops.query import Context, as_values, default_number
from latpred.predicting import fast, notes
from latpred.predicting.model import similar_gpus
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.model.forest import Array, Forest
from latpred.predicting.model.formula import Answer, Formula, Parameters, runnable_graph
from latpred.predicting.model.kernel_model import (
    WHOLE_TIME,
    KernelModel,
    SeenGpu,
    Spread,
    in_model_key,
)
from latpred.predicting.prediction import Prediction, bound_of

if TYPE_CHECKING:
    from latpred.predicting.calibration.apply import Calibration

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
_NEAR_FLOOR_FACTOR = 2.5  # a row shows the floor if it takes no more than this many times as long


@dataclasses.dataclass(frozen=True, eq=False)
class Estimator:
    """Answers the queries of one context, which differ only in their sizes."""

    context: Context
    kernel_model: KernelModel
    parameters: Parameters
    evaluator: Evaluator
    support: Literal["seen", "calibrated", "unseen"]
    notes: tuple[str, ...]  # those that hold for every shape
    interval_origin: str  # the errors that the interval was sized on, for an explanation
    newer_fields: tuple[Field, ...]  # the op's fields that the stored formula predates
    usable_bytes: float  # of the GPU's memory, for a kernel's operands; infinite if unknown
    calibration: Calibration | None = None  # set on a copy that describes corrected answers

    def one(self, shape: Sequence[float]) -> Answer:
        """The model's answer, before any calibration."""
        return Answer(*self.evaluator.one(*shape))

    def many(self, shapes: Array) -> Answer:
        """The same in columns. `shapes` has a row for each query and a column for each field."""
        return Answer(*self.evaluator.many(shapes))

    def notes_of(self, shape: list[float], answer: Answer) -> list[str]:
        return [*self.notes, *notes.of_shape(self, shape, answer)]

    def prediction(self, shape: list[float], answer: Answer) -> Prediction:
        c, hw, intensity = self.context, self.parameters.hw, answer.flops / answer.bytes
        prediction = Prediction(
            gpu_time_ms=answer.time_us / 1e3,
            low_ms=answer.low_us / 1e3,
            high_ms=answer.high_us / 1e3,
            op=c.op.name,
            gpu=c.spec.id,
            dtype=c.dtype,
            source="model",
            support=self.support,
            in_range=answer.in_range,
            notes=self.notes_of(shape, answer),
            flops=answer.flops,
            bytes=answer.bytes,
            intensity=intensity,
            bound=bound_of(
                answer.time_us,
                answer.flops / hw.flops_per_us,
                answer.bytes / hw.dram_bytes_per_us,
                c.op.fit_hints.usual_floor_us,
            ),
            tile=(int(answer.tile_m), int(answer.tile_n)),
        )
        prediction._basis = self, shape  # type: ignore[misc]
        return prediction

    def arguments(self, shape: Sequence[float]) -> dict[str, Any]:
        """Those of `predict` that ask about this shape."""
        c = self.context
        labels = {"gpu": c.spec, "dtype": c.dtype, "backend": c.backend, "cache": c.cache}
        return {"op": c.op.name, **labels, **as_values(c.op, shape, c.dtype)}

    @property
    def has_special_cases(self) -> bool:
        """Whether some shapes need another estimator than their variant's usual one."""
        through_torch = self.parameters.through_torch and self.context.op.through_torch
        return bool(self.newer_fields or self.kernel_model.class_spreads or through_torch)

    def special_cases(self, shape: Sequence[Value]) -> list[Value]:
        """Whether the shape names a link that the card lacks, how far torch's form of the call
        moves its variant, and whether it sets each newer field.

        Each is a number for one shape, or a column for columns of them, and is 0 in the usual case.
        """
        c = self.context
        s = c.op.named(shape)
        other_link = names_other_link(s, c.spec) if self.kernel_model.class_spreads else False
        moved = 0
        if self.parameters.through_torch and c.op.through_torch:
            moved = c.op.variant(c.op.through_torch(np, s)) - c.variant
        sets = (getattr(s, f.name) != default_number(f, s, c.dtype) for f in self.newer_fields)
        return [other_link, moved, *sets]

    def special_context(self, cases: Sequence[int]) -> Context:
        """The context of a shape for which `special_cases` gave these."""
        c, (other_link, moved, *sets) = self.context, cases
        names = tuple(field.name for field in itertools.compress(self.newer_fields, sets))
        variant = c.variant + int(moved)
        return c._replace(variant=variant, other_link=bool(other_link), ignored_fields=names)


def _as_run(model: KernelModel, c: Context) -> Context:
    """The query with the backend that it is dispatched to, if the model has that backend's rows."""
    if c.backend == AITER and AITER in model.backends:
        return c
    dispatched = c.op.dispatch(c.backend, c.variant, c.dtype, c.spec)
    return c._replace(backend=dispatched) if c.backend and dispatched in model.backends else c


def _mix(a: Mapping[str, float], b: Mapping[str, float], share_of_b: float) -> dict[str, float]:
    """The weighted geometric mean of two sets of constants."""
    return {name: a[name] ** (1 - share_of_b) * b[name] ** share_of_b for name in a}


# What-if cards often take the same trees, which then need packing only once.
_weighted_sum = functools.lru_cache(maxsize=32)(Forest.weighted_sum)
_ONE = Forest.of_one_leaf(1.0)


def _remoteness(model: KernelModel, spec: GpuSpec) -> float:
    """1 for a card as near to a measured one as the held-out families were, and more beyond."""
    if not model.held_out_distance:
        return 1.0
    cards = model.specs.values()
    nearest = min(similar_gpus.distance(spec, card) for card in cards)
    # The clock that a power limit leaves is known only for cards with as much headroom as these.
    less_headroom = min(map(similar_gpus.power_headroom, cards)) / similar_gpus.power_headroom(spec)
    remoteness = max(math.sqrt(nearest / model.held_out_distance), less_headroom, 1.0)
    return min(remoteness, _GREATEST_REMOTENESS)


def _blend_levels(
    model: KernelModel, c: Context, real: GpuSpec, sibling: GpuSpec | None
) -> tuple[dict[str, float], Forest]:
    """The constants and trees of an unseen family, moved towards the sibling's by its likeness.

    A measured card is its own sibling, with a likeness of 1, and so gets its own levels whole.
    """
    constants, family_weight = model.scaled(model.unseen_constants(c.backend), c.spec), 0.0
    weights = {model.unseen_forest(c.backend): model.carry_over / _remoteness(model, real)}
    if sibling:
        likeness = similar_gpus.likeness(real, sibling)
        shared, family, gpu = model.own_forests(sibling.id, c.backend)
        # The shared level knows nothing of another vendor's libraries, and its sibling does.
        least = model.least_family_weight if sibling.vendor in model.vendors else 1.0
        family_weight = least + (1 - least) * likeness
        constants = _mix(constants, model.constants[family], family_weight)
        constants = _mix(constants, model.constants[gpu], likeness)
        least = max(least, model.least_family_trees_weight)
        trees_weight = least + (1 - least) * likeness
        weights[model.unseen_forest(c.backend)] *= 1 - trees_weight
        weights[shared] = weights.get(shared, 0.0) + trees_weight
        weights |= {family: trees_weight, gpu: likeness}
        if c.backend is None and c.cache == "cold":
            weights[in_model_key(sibling.id)] = likeness
    parts = [(model.forest(key), w) for key, w in weights.items() if w and key in model.texts]
    if log_factor := (1 - family_weight) * math.log(model.factors_of(c.spec).get(WHOLE_TIME, 1)):
        parts.append((_ONE, log_factor))
    return constants, _weighted_sum(tuple(parts))


def _floor_unmeasured(gpus: Iterable[SeenGpu], floor_us: float) -> float:
    """From 0 where some rows were short enough to show the floor, to 1 where none came near."""
    shortest_over_floor = min((gpu.shortest_us for gpu in gpus), default=math.inf) / floor_us
    return min(max((shortest_over_floor - _NEAR_FLOOR_FACTOR) / _NEAR_FLOOR_FACTOR, 0.0), 1.0)


def _as_measured(c: Context, measured: Mapping[str, GpuSpec]) -> GpuSpec:
    """A listed GPU's figures as in training, so that correcting gpus.csv changes no prediction."""
    in_training = measured.get(c.spec.id)
    listed = c.spec == listed_gpus().get(c.spec.id)
    return in_training if listed and in_training and in_training.supports(c.dtype) else c.spec


class _Interval(NamedTuple):
    spread: Spread
    origin: str
    notes: list[str]  # on why it is that wide
    is_seen: bool


def _interval(model: KernelModel, c: Context, spec: GpuSpec, sibling: GpuSpec | None) -> _Interval:
    # Start from the errors on held-out families, or on the sibling's held-out shapes.
    sibling_rows = model.gpus[sibling.id] if sibling else None
    unseen_spread = spread = _UNSIZED
    own_class = link_class(spec, other_link=c.other_link)
    if held_out := model.class_spreads.get(own_class, model.unseen_spread):
        unseen_spread = spread = held_out.times(_remoteness(model, spec)).at_most(
            model.widest_factor
        )
    if sibling_rows:
        named = sibling_rows.named_spreads.get(c.backend or "")
        spread = unseen_spread if c.other_link else named or sibling_rows.spread or _UNSIZED
    held = f"shapes of {sibling.id}" if sibling else "GPU families"
    origin = f"the errors on {held} that were held out of training"
    sized = spread
    if spread == _UNSIZED:
        origin = "a fixed factor, for want of held-out rows"

    # Then widen it for each thing that the rows behind the answer lack.
    borrowed = []
    if not model.gpus:
        borrowed = [f"This model has no {c.op.name} data; this is the formula, with no fitting."]
    elif sibling != spec:
        basis = f"{sibling.id} and other GPUs" if sibling else "GPUs of other families"
        data = f"{c.dtype} {notes.data_of(c.op.name, c)}"
        data += f" from {c.backend}" if c.backend else ""
        borrowed = [f"{spec.id} has no {data}; this borrows from {basis}."]
    if sibling and sibling != spec:
        unlikeness = 1 - similar_gpus.likeness(spec, sibling)
        if own_class in model.class_spreads and own_class != link_class(sibling):
            unlikeness = 1.0
        spread = spread.widened(unseen_spread, max(unlikeness, _LEAST_WIDENING))
        if sibling.id == spec.id:
            borrowed = [f"This spec differs from the {sibling.id} that was measured; it borrows."]
    if lacking := list(notes.no_data(model, sibling_rows, c)) if model.gpus else []:
        spread = spread.widest(unseen_spread).widest(_BORROWED)
    if partial := list(notes.partial_data(model, sibling_rows, c)):
        spread = spread.widened(unseen_spread, _LEAST_WIDENING)
    if spread == _UNSIZED:
        partial.append("Too little data to size the interval; it spans a factor of 2 each way.")
    if spec.vendor not in (*model.vendors, sibling and sibling.vendor):
        # Families that are held out in turn say nothing of another vendor's libraries.
        fixed = Spread.of_factor(model.other_vendor_factor)
        spread = spread.widest(model.vendor_spreads.get(spec.vendor, fixed))
        partial.append(notes.other_vendor(model, spec))
    if spread != sized:
        origin += ", widened for what the notes say that the rows lack"
    return _Interval(spread, origin, [*borrowed, *lacking, *partial], not (borrowed or lacking))


def _unaligned_interval(
    model: KernelModel, own: SeenGpu | None, usual: Spread
) -> tuple[Spread, float]:
    """The interval for unaligned sizes, and a log factor on its top if no rows have such sizes."""
    if model.unaligned_shapes < _ENOUGH_UNALIGNED_SHAPES:
        return usual, _UNALIGNED_SLACK
    spread = usual.widest(model.unaligned_spread or usual)
    if model.unaligned_spread and not (own and own.unaligned_shapes >= _ENOUGH_UNALIGNED_SHAPES):
        return spread.widest(_BORROWED), _OTHER_GPU_UNALIGNED_SLACK
    return spread, 0.0


def _sibling(model: KernelModel, c: Context, real: GpuSpec) -> GpuSpec | None:
    """For a decode, only a card with rows of one counts, unless no card has any."""
    gpus = model.gpus
    if c.backend not in (None, AITER) and not {*SDPA}.isdisjoint(model.backends):
        # aiter's backward pass shares the formula of torch's, but not its speed.
        gpus = {gpu: seen for gpu, seen in gpus.items() if seen.backends != [AITER]}
    decodes = {c.op.variants[code] for code in c.op.decodes} if c.variant in c.op.decodes else set()
    cards = [gpu for gpu, seen in gpus.items() if decodes & {*seen.variants}] or gpus
    return similar_gpus.nearest_sibling(real, (model.specs[gpu] for gpu in cards))


def _most_measured(model: KernelModel, sibling: GpuSpec) -> GpuSpec:
    """The card of the sibling's family that has the most rows."""
    family = [card for card in model.specs.values() if card.family == sibling.family != ""]
    return max(family, key=lambda card: model.gpus[card.id].rows, default=sibling)


def make_estimator(model: KernelModel, asked: Context) -> Estimator:
    """Three cards play a part, which for a measured GPU are all the same.

    `spec` is the one that was asked about, `real` is the listed card that is built most like it,
    and `sibling` is the measured card of that one's family, if there is any.
    """
    c = _as_run(model, asked)
    formula_json = model.formulas[c.op.name]()
    formula = Formula.from_json(formula_json)
    measured = model.specs
    spec = _as_measured(c, measured)
    # The analytic time is the spec's own. The trees are asked about a real card that is like it.
    real = similar_gpus.real_card(spec, c.dtype, measured.values(), by_sms=model.anchors_by_sms)
    sibling = _sibling(model, c, real)
    if sibling and model.one_default_by_family and c.backend is None:
        # The same trees, asked about the same card, leave a family in the order of its formula.
        trees_card = _most_measured(model, sibling)
        constants, forest = _blend_levels(model, c, trees_card, trees_card)
    else:
        trees_card = real
        constants, forest = _blend_levels(model, c, real, sibling)
    spread, origin, warnings, is_seen = _interval(model, c, spec, sibling)

    # A measured GPU's narrow interval holds only within the range of its own rows.
    own = model.gpus[spec.id] if sibling == spec else None
    ranges = {name: (own or model).ranges.get(name, (1, math.inf)) for name in formula.extents}
    # How many sets of weights compete for L2. Where no row said, that number was fitted.
    behind = (gpu for gpu in measured.values() if gpu.vendor in model.vendors or gpu == sibling)
    states_cache = any(model.gpus[gpu.id].caches for gpu in ([spec] if own else behind))
    copies = 1.0 if c.cache == "warm" else COLD_COPIES if states_cache else UNSTATED_COPIES
    unaligned_spread, slack = _unaligned_interval(model, own, spread)
    hw, real_hw, trees_hw = (
        hardware(card, c.dtype, c.copies or copies, fp16_apart=model.fp16_apart)
        for card in (spec, real, trees_card)
    )
    # Only a name tells a desktop card from a server's, and a user's name for one must not matter.
    hw = hw._replace(inline_ecc=real_hw.inline_ecc, overclocked=real_hw.overclocked)
    nearest = [model.gpus[sibling.id]] if sibling else model.gpus.values()
    usual_floor_us = c.op.fit_hints.usual_floor_us if model.reads_usual_floor else 0.0
    # A formula that was stored without torch's form of the call keeps the answers that it had.
    through_torch = asked.backend in ANY_TORCH and "through_torch" in formula.graph.input_names()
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
        through_torch=float(through_torch),
        floor_unmeasured=_floor_unmeasured(nearest, max(constants["floor_us"], usual_floor_us)),
    )
    if asked.backend not in (c.backend, *ANY_TORCH):
        warnings.append(f"{asked.backend} has no kernel of its own for this; {c.backend} runs it.")
    graph = runnable_graph(formula_json, tuple(model.inputs), one_card=trees_hw == hw)
    fields = [f"shape.{name}" for name in c.op.field_names]
    memory_bytes = usable_bytes(c.spec, TORCH_RESERVE)
    return Estimator(
        context=asked,
        kernel_model=model,
        parameters=parameters,
        evaluator=fast.CompiledEvaluator(graph, fields, parameters.read, forest),
        support="seen" if is_seen else "unseen",
        notes=(*warnings, *notes.assumptions(model, sibling, c)),
        interval_origin=origin,
        newer_fields=tuple(field for field in c.op.fields if field.name not in formula.fields),
        usable_bytes=math.inf if memory_bytes is None else memory_bytes,
    )
