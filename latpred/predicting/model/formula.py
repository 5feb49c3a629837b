"""The whole of a prediction as one formula: analytic time, trees, range and interval.

Training traces it and stores the graph in the kernel model, which predicts from that alone. So this
file and the ops' formulas can change without changing the answers of any stored model. Only the
meaning of an input's name is fixed.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from latpred.core.hardware import Hardware, Value
from latpred.ops.base import Constant, Cost, CostModel, Op, Shape
from latpred.ops.limits import datasheet_us, least_us
from latpred.predicting.model.graph import TREES, FormulaGraph, Tracer

# The interval's width is fitted at these times and interpolated in log time between them.
KNOTS_US = (3.0, 15.0, 100.0, 1000.0)

# No tree may scale the analytic time by more than this; past it, the tree is extrapolating.
_MAX_LOG_CORRECTION = math.log(12)
# The interval grows by this share for each factor of e outside the training range, up to a limit.
_WIDENING, _MAX_WIDENING = 0.05, 0.4
_SHORTEST_ANSWER_US = 1.0
_ABOVE_LIMIT = 1.03  # no real kernel comes nearer to the physical limits
_LEAST_AFTER_DOUBLING = 0.95  # of a shape's time, once one of its sizes is doubled

Trees = Callable[[dict[str, Value]], Value]  # log(measured / analytic), from the inputs


class Answer(NamedTuple):
    """A formula's outputs: numbers for one shape, or columns for many. Models store the names."""

    time_us: Value
    low_us: Value
    high_us: Value
    beyond: Value  # log distance outside the training range; 0 inside it
    unaligned: Value  # log factor added to the interval's top, for an alignment without data
    flops: Value
    bytes: Value
    analytic_us: Value
    tile_m: Value
    tile_n: Value
    waves: Value
    slow_path: Value = 0.0  # 1 where the sizes are unaligned

    @property
    def in_range(self) -> Value:
        return (self.beyond == 0) & (self.unaligned == 0)


class Parameters(NamedTuple):
    """All that a formula reads besides the shape and the trees. The same for many queries."""

    hw: Hardware
    trees_hw: Hardware  # the card that the trees are asked about
    k: Mapping[str, Value]  # the fitted constants
    lowest: Mapping[str, Value]  # the training range of each of `extent_names`
    highest: Mapping[str, Value]
    log_low: Sequence[Value]  # the interval's ends at each knot
    log_high: Sequence[Value]
    unaligned_log_low: Sequence[Value]  # the same for unaligned sizes
    unaligned_log_high: Sequence[Value]
    log_unaligned_slack: Value
    floor_unmeasured: Value  # 1 where no training row was short enough to show the floor
    # 1 if `hw` is better than `trees_hw` in no figure, -1 if it is worse in none, and otherwise 0.
    weaker_card: Value
    through_torch: Value  # 1 where the backend that was named is torch

    def read(self, name: str) -> Value:
        """The value of a graph's input, such as `hw.sms`, `k.floor_us` or `log_low.2`."""
        group, _, member = name.partition(".")
        values = getattr(self, group)
        if isinstance(values, Hardware):
            return getattr(values, member)
        return values[int(member) if member.isdigit() else member] if member else values


class Formula(NamedTuple):
    """What a kernel model stores for each op that it answers for."""

    graph: FormulaGraph
    fields: Sequence[str]  # the op's, when this was traced
    extents: Sequence[str]  # the quantities whose training range it checks
    tree_inputs: Sequence[str]  # the names of the operands of its `trees` nodes
    constants: Mapping[str, Constant]

    def to_json(self) -> str:
        return json.dumps(self._asdict() | {"graph": self.graph._asdict()}, separators=(",", ":"))

    @staticmethod
    @functools.cache
    def from_json(text: str) -> Formula:
        stored = json.loads(text)
        constants = {name: Constant(*figures) for name, figures in stored["constants"].items()}
        return Formula(
            **stored | {"graph": FormulaGraph(**stored["graph"]), "constants": constants}
        )


@functools.cache
def runnable_graph(formula_json: str, tree_inputs: tuple[str, ...], one_card: bool) -> FormulaGraph:
    """A stored formula's graph, with `Answer`'s outputs and the trees' inputs in the given order.

    `one_card` says that `trees_hw` equals `hw`. Half of the graph then repeats the other half, and
    tracing it again merges the two.
    """
    formula, tracer = Formula.from_json(formula_json), Tracer()
    if missing := set(tree_inputs) - set(formula.tree_inputs):
        raise ValueError(f"its formula lacks the tree input {', '.join(sorted(missing))}")
    order = [formula.tree_inputs.index(name) for name in tree_inputs]

    def read(name: str) -> Value:
        return tracer.input(name.replace("trees_hw.", "hw.") if one_card else name)

    def trees(operands: list[Value]) -> Value:
        return tracer.apply(TREES, *(operands[at] for at in order))

    return tracer.graph(Answer(**formula.graph.run(tracer, read, trees))._asdict())


def extent_names(op: Op) -> list[str]:
    """The quantities whose training range is recorded."""
    sizes = [field.name for field in op.fields if field.kind in ("size", "dtype")]
    return [*sizes, "flops", "bytes"]


def extents(xp: Any, op: Op, s: Shape, element_bytes: Value) -> dict[str, Value]:
    known = vars(s) | op.work(xp, s, element_bytes)._asdict()
    return {name: known[name] for name in extent_names(op)}


def tree_inputs(op: Op, s: Shape, cost: Cost, hw: Hardware) -> dict[str, Value]:
    """What the trees read."""
    shape = {
        name: getattr(s, name)
        for name in op.field_names
        if name not in op.fit_hints.hidden_from_trees
    }
    return {**cost.features, **shape, "element_bytes": hw.element_bytes}


def _clip(xp: Any, value: Value, lowest: Value, highest: Value) -> Value:
    return xp.minimum(xp.maximum(value, lowest), highest)


def _interpolate(xp: Any, log_time: Value, heights: Sequence[Value]) -> Value:
    value = heights[0]
    for at, (left, right) in enumerate(itertools.pairwise(map(math.log, KNOTS_US))):
        along = _clip(xp, (log_time - left) / (right - left), 0.0, 1.0)
        value = value + along * (heights[at + 1] - heights[at])
    return value


def applied_correction(xp: Any, trees: Value, floor_share: Value, p: Parameters) -> Value:
    """The log of the factor on the analytic time, from the sum of the trees."""
    # Trees that saw no short kernel know nothing of the floor's share of the time.
    correction = trees * (1 - p.floor_unmeasured * floor_share)
    return _clip(xp, correction, -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)


def _corrected(
    xp: Any, op: Op, model: CostModel, s: Shape, p: Parameters, trees: Trees
) -> tuple[Cost, Value]:
    """The analytic cost, and the time that the trees make of it."""
    k = SimpleNamespace(**p.k)
    # On the GPU that was asked about, and on the real card that is most like it.
    cost, real = model.cost(xp, s, p.hw, k), model.cost(xp, s, p.trees_hw, k)
    summed = trees(tree_inputs(op, s, real, p.hw))
    correction = applied_correction(xp, summed, real.features["floor_share"], p)
    # A what-if card that is no better than the real one must not come out faster, nor the reverse.
    # Without this it could: at one peak rate, fewer SMs mean wider ones, which the formula rewards.
    analytic_us = xp.where(p.weaker_card > 0, xp.maximum(cost.time_us, real.time_us), cost.time_us)
    analytic_us = xp.where(p.weaker_card < 0, xp.minimum(cost.time_us, real.time_us), analytic_us)
    return cost, analytic_us * xp.exp(correction)


def answer(xp: Any, op: Op, model: CostModel, s: Shape, p: Parameters, trees: Trees) -> Answer:
    run = s
    if op.through_torch:
        pairs = zip(vars(op.through_torch(xp, s)).values(), vars(s).values(), strict=True)
        run = op.named(a if a is b else xp.where(p.through_torch > 0, a, b) for a, b in pairs)
    cost, time_us = _corrected(xp, op, model, run, p, trees)
    # Trees may step down anywhere, so hold the time near that of each shape with a size halved.
    for half in op.fit_hints.halvings(xp, run):
        _, half_us = _corrected(xp, op, model, half, p, trees)
        time_us = xp.maximum(time_us, _LEAST_AFTER_DOUBLING * half_us)
    limit_us: Value = 0.0
    if op.fit_hints.has_limits:
        limit_us = xp.maximum(least_us(xp, op, s, p.hw), datasheet_us(xp, op, s, p.hw))
        time_us = xp.maximum(time_us, xp.maximum(_ABOVE_LIMIT * limit_us, _SHORTEST_ANSWER_US))

    sizes = extents(xp, op, s, p.hw.element_bytes)
    excess: Value = 1.0
    for name, size in sizes.items():
        excess = xp.maximum(excess, xp.maximum(size / p.highest[name], p.lowest[name] / size))
    beyond = xp.log(excess)
    widening = xp.minimum(_WIDENING * beyond, _MAX_WIDENING)
    slow_path = op.unaligned(xp, s, p.hw.alignment)
    slack = xp.where(slow_path, p.log_unaligned_slack, 0.0)

    def log_end(usual: Sequence[Value], slow: Sequence[Value]) -> Value:
        heights = [xp.where(slow_path, a, b) for a, b in zip(slow, usual, strict=True)]
        return _interpolate(xp, xp.log(time_us), heights)

    low_us = time_us * xp.exp(log_end(p.log_low, p.unaligned_log_low) - widening)
    return Answer(
        time_us=time_us,
        low_us=xp.maximum(low_us, limit_us * (1 + 1e-9)),
        high_us=time_us * xp.exp(log_end(p.log_high, p.unaligned_log_high) + widening + slack),
        beyond=beyond,
        unaligned=slack,
        flops=sizes["flops"],
        bytes=sizes["bytes"],
        analytic_us=cost.time_us,
        tile_m=cost.tile_m,
        tile_n=cost.tile_n,
        waves=cost.waves,
        slow_path=xp.where(slow_path, 1.0, 0.0),
    )


def trace(op: Op, model: CostModel, lender: Op) -> Formula:
    """`answer` for `op`, with the trees of the op `lender`. Fields that `op` lacks read as zero."""
    tracer = Tracer()

    def inputs(group: str, names: Any) -> dict[Any, Value]:
        return {name: tracer.input(f"{group}.{name}") for name in names}

    knots = range(len(KNOTS_US))
    parameters = Parameters(
        hw=Hardware(**inputs("hw", Hardware._fields)),
        trees_hw=Hardware(**inputs("trees_hw", Hardware._fields)),
        k=inputs("k", model.constants),
        lowest=inputs("lowest", extent_names(op)),
        highest=inputs("highest", extent_names(op)),
        log_low=list(inputs("log_low", knots).values()),
        log_high=list(inputs("log_high", knots).values()),
        unaligned_log_low=list(inputs("unaligned_log_low", knots).values()),
        unaligned_log_high=list(inputs("unaligned_log_high", knots).values()),
        weaker_card=tracer.input("weaker_card"),
        through_torch=tracer.input("through_torch"),
        log_unaligned_slack=tracer.input("log_unaligned_slack"),
        floor_unmeasured=tracer.input("floor_unmeasured"),
    )
    operands: dict[str, Value] = dict.fromkeys(lender.field_names, 0.0)

    def trees(given: dict[str, Value]) -> Value:
        operands.update(given)
        return tracer.apply(TREES, *operands.values())

    shape = SimpleNamespace(**inputs("shape", op.field_names))
    graph = tracer.graph(answer(tracer, op, model, shape, parameters, trees)._asdict())
    return Formula(graph, op.field_names, extent_names(op), list(operands), model.constants)
