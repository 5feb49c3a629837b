"""A GPU's analytic time with each measured family's constants in place of its own.

A call to an engine costs more than a formula does. So the head's stored formula is traced once for
each family, into one graph that walks no trees, and one engine runs them all.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace

from latpred.core.hardware import Hardware, Value
from latpred.models.engine import Array, Engine, Program
from latpred.models.formula import Answer
from latpred.models.graph import CONSTANT, INPUT, Graph, Tracer
from latpred.models.head import Head
from latpred.ops.base import Op
from latpred.ops.limits import least_us
from latpred.predicting.plan import Plan

# An engine has as many outputs as an `Answer` has fields. The first carries the floor.
_MOST_FAMILIES = len(Answer._fields) - 1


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
def _side_by_side(op: Op, program: Program, count: int, unit: float) -> Program:
    """The program of the floor and of `count` log ratios. Peer 2 reads `k.2.floor_us` and so on."""
    tracer, analytic = Tracer(), _only(program.formula.graph, "analytic_us")

    def analytic_us(group: str) -> Value:
        def read(name: str) -> Value:
            return tracer.input(group + name[1:] if name.startswith("k.") else name)

        return analytic.run(tracer, read, trees=sum)["analytic_us"]

    shape = SimpleNamespace(**{name: tracer.input(f"shape.{name}") for name in op.field_names})
    hw = Hardware(*(tracer.input(f"hw.{name}") for name in Hardware._fields))
    own_us = analytic_us("k")
    ratios = [tracer.log(analytic_us(f"k.{peer}") / own_us) / unit for peer in range(count)]
    spare = [0.0] * (_MOST_FAMILIES - count)
    outputs = Answer(least_us(tracer, op, shape, hw), *ratios, *spare)
    formula = program.formula._replace(graph=tracer.graph(outputs._asdict()), tree_inputs=[])
    return Program(formula.to_json(), program.fields, tree_inputs=())


class Peers:
    """Gives a shape's physical floor in us, and each family's log ratio in units of `unit`."""

    def __init__(self, plan: Plan, families: Sequence[str], unit: float) -> None:
        engine, constants = plan.engine, dict(plan.engine.parameters.k)
        for peer, theirs in enumerate(_constants_of(plan, families)):
            constants |= {f"{peer}.{name}": value for name, value in theirs.items()}
        program = _side_by_side(plan.context.op, engine.program, len(families), unit)
        parameters = engine.parameters._replace(k=constants, trees_hw=engine.parameters.hw)
        self._engine = Engine(program, parameters, engine.forest)
        self._ratios = slice(1, 1 + len(families))

    def one(self, shape: Sequence[float]) -> tuple[float, Sequence[float]]:
        outputs = self._engine.one(shape)
        return outputs[0], outputs[self._ratios]

    def many(self, shapes: Array) -> tuple[Array, Sequence[Array]]:
        outputs = self._engine.many(shapes)
        return outputs[0], outputs[self._ratios]
