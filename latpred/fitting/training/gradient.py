"""A cost model's time and its derivatives by the constants, through reverse-mode differentiation.

One pass back through the traced graph gives them all, where finite differences would run the
formula once for each constant.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from latpred.core.hardware import Hardware, Value
from latpred.ops.base import CostModel, Op
from latpred.predicting.model.graph import INPUT, FormulaGraph, Tracer

# For each operand, its derivative from the result and the operands. Other operations are flat.
_DERIVATIVES: dict[str, tuple[Callable[..., Value] | None, ...]] = {
    "add": (lambda out, a, b: 1.0, lambda out, a, b: 1.0),
    "subtract": (lambda out, a, b: 1.0, lambda out, a, b: -1.0),
    "multiply": (lambda out, a, b: b, lambda out, a, b: a),
    "divide": (lambda out, a, b: 1 / b, lambda out, a, b: -out / b),
    "negative": (lambda out, a: -1.0,),
    "power": (
        lambda out, a, b: b * out / np.maximum(a, 1e-300),
        lambda out, a, b: out * np.log(np.maximum(a, 1e-300)),
    ),
    "where": (None, lambda out, chosen, a, b: chosen, lambda out, chosen, a, b: ~chosen),
    "minimum": (lambda out, a, b: a <= b, lambda out, a, b: a > b),
    "maximum": (lambda out, a, b: a >= b, lambda out, a, b: a < b),
    "sqrt": (lambda out, a: 0.5 / np.maximum(out, 1e-300),),
    "log": (lambda out, a: 1 / a,),
    "exp": (lambda out, a: out,),
}


def trace_time(op: Op, model: CostModel) -> FormulaGraph:
    tracer = Tracer()
    shape = op.named(tracer.input(f"shape.{name}") for name in op.field_names)
    hw = Hardware(*(tracer.input(f"hw.{name}") for name in Hardware._fields))
    k = SimpleNamespace(**{name: tracer.input(f"k.{name}") for name in model.constants})
    return tracer.graph({"time_us": model.cost(tracer, shape, hw, k).time_us})


def log_time_gradient(
    graph: FormulaGraph, shape: Mapping[str, Value], hw: Hardware, k: Mapping[str, float]
) -> dict[str, Value]:
    """d log(time) / d log(constant) for each row, by the name of each constant that has a say."""
    groups = {"shape": shape, "hw": hw._asdict(), "k": k}
    inputs = {f"{group}.{name}": x for group, each in groups.items() for name, x in each.items()}
    last = graph.outputs["time_us"]
    values = graph.values(np, inputs.__getitem__, sum)
    varies: list[bool] = []
    for operation, *operands in graph.nodes:
        constant = operation == INPUT and operands[0].startswith("k.")
        varies.append(constant or (operation in _DERIVATIVES and any(varies[o] for o in operands)))

    adjoints: dict[int, Any] = {last: 1 / values[last]}
    gradient = {}
    for at in range(last, -1, -1):
        if (adjoint := adjoints.pop(at, None)) is None:
            continue
        operation, *operands = graph.nodes[at]
        if operation == INPUT:
            gradient[operands[0].removeprefix("k.")] = adjoint * values[at]
            continue
        for operand, derivative in zip(operands, _DERIVATIVES[operation], strict=True):
            if derivative and varies[operand]:
                step = adjoint * derivative(values[at], *(values[o] for o in operands))
                adjoints[operand] = adjoints[operand] + step if operand in adjoints else step
    return gradient
