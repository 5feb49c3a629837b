"""A GPU's analytic time with each measured family's constants in place of its own.

A call to an engine costs more than a formula does. So the head's stored formula is traced once for
each family, into one graph that walks no trees, and one engine runs them all.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from latpred.core.hardware import Value
from latpred.models.engine import Array, Engine, Program
from latpred.models.graph import CONSTANT, INPUT, Graph
from latpred.models.head import Head
from latpred.ops.base import Op
from latpred.ops.limits import least_us
from latpred.predicting.derived import MOST_OUTPUTS, Recording
from latpred.predicting.plan import Plan

_MOST_FAMILIES = MOST_OUTPUTS - 1  # one output carries the floor


def _most_measured(head: Head) -> dict[str, str]:
    """The GPU of each family that has the most rows."""
    by_rows = sorted(head.specs().values(), key=lambda spec: head.gpus[spec.id].rows)
    return {spec.family or spec.id: spec.id for spec in by_rows}


def families_of(plans: Iterable[Plan]) -> list[str]:
    """The families that the plans' heads have measured; of too many, those with the most rows."""
    rows: Counter[str] = Counter()
    for head in {plan.head.name: plan.head for plan in plans}.values():
        rows.update({family: head.gpus[gpu].rows for family, gpu in _most_measured(head).items()})
    return sorted(family for family, _ in rows.most_common(_MOST_FAMILIES))


def _constants_of(plan: Plan, families: Sequence[str]) -> list[Mapping[str, Value]]:
    """A family that the plan's head lacks takes the plan's own constants, for a ratio of 1."""
    head, gpus = plan.head, _most_measured(plan.head)
    return [
        head.constants[head.own_forests(gpus[family], plan.context.backend)[-1]]
        if family in gpus
        else plan.engine.parameters.k
        for family in families
    ]


def _only(graph: Graph, output: str) -> Graph:
    """The graph with one output. The nodes that it does not need become constants."""
    needed = {graph.outputs[output]}
    for at, (operation, *operands) in reversed(list(enumerate(graph.nodes))):
        if at in needed and operation not in (INPUT, CONSTANT):
            needed.update(operands)
    nodes = [node if at in needed else (CONSTANT, 0.0) for at, node in enumerate(graph.nodes)]
    return Graph(nodes, {output: graph.outputs[output]})


@functools.cache
def _program(op: Op, model: Program, count: int) -> Program:
    """The floor and `count` log ratios. Peer 2 reads constants such as `2.floor_us`."""
    xp, analytic = Recording(op.field_names), _only(model.formula.graph, "analytic_us")

    def analytic_us(prefix: str) -> Value:
        def read(name: str) -> Value:
            group, _, member = name.partition(".")
            return xp.constant(prefix + member) if group == "k" else xp.input(name)

        return analytic.run(xp, read, trees=sum)["analytic_us"]

    own_us = analytic_us("")
    ratios = [xp.log(analytic_us(f"{peer}.") / own_us) for peer in range(count)]
    return xp.program([least_us(xp, op, op.named(xp.arguments), xp.hw), *ratios])


class Peers:
    """Gives a shape's physical floor in us, and then each family's log ratio."""

    def __init__(self, plan: Plan, families: Sequence[str]) -> None:
        own = plan.engine.parameters
        constants = dict(own.k)
        for peer, theirs in enumerate(_constants_of(plan, families)):
            constants |= {f"{peer}.{name}": value for name, value in theirs.items()}
        program = _program(plan.context.op, plan.engine.program, len(families))
        parameters = own._replace(k=constants, trees_hw=own.hw)
        # It has `MOST_OUTPUTS`, of which the last are zero. The forest is never walked.
        self.engine = Engine(program, parameters, plan.engine.forest)
        self._outputs = slice(1 + len(families))

    def many(self, shapes: Array) -> Sequence[Array]:
        return list(self.engine.many(shapes)[self._outputs])
