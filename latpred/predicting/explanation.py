"""Why a prediction is what it is: each step from its work to its interval."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from latpred.core.hardware import Value
from latpred.errors import LatpredError
from latpred.predicting.estimator import Estimator
from latpred.predicting.model.formula import applied_correction
from latpred.predicting.model.graph import FLOATS
from latpred.predicting.prediction import Prediction

_WORTH_A_LINE = 1e-3  # how far a factor must be from 1


class Explanation(str):
    """Text for a person, with the same figures in `parts` for a program.

    For a modelled time, `analytic_ms` times the three `*_factor`s is `gpu_time_ms`.
    """

    parts: dict[str, Any]

    def __repr__(self) -> str:
        return str(self)


def _trees(estimator: Estimator, shape: Sequence[float]) -> tuple[dict[str, float], float]:
    """What the trees read for this shape, by name, and their sum."""
    evaluator = estimator.evaluator
    inputs = evaluator.parameters | dict(zip(evaluator.arguments, map(float, shape), strict=True))
    asked: list[tuple[list[Value], float]] = []

    def trees(features: list[Value]) -> float:
        asked.append((features, float(evaluator.forest.predict(np.array([features], float))[0])))
        return asked[-1][1]

    evaluator.graph.run(FLOATS, inputs.__getitem__, trees)
    features, summed = asked[0]  # any others are of the shape with a size halved
    return dict(zip(estimator.kernel_model.inputs, features, strict=True)), summed


def _interval_origin(estimator: Estimator, in_range: bool, is_unaligned: bool) -> str:
    origin = estimator.interval_origin
    origin += ", and those on unaligned sizes" * is_unaligned
    origin += "; wider, since the shape is out of range" * (not in_range)
    if estimator.calibration:
        origin += "; then adjusted by the calibration on your measurements"
    return origin


def _modelled_parts(p: Prediction, estimator: Estimator, shape: Sequence[float]) -> dict[str, Any]:
    answer, hw = estimator.one(shape), estimator.parameters.hw
    features, summed = _trees(estimator, shape)
    floor_share = features["floor_share"]
    trees_factor = math.exp(applied_correction(FLOATS, summed, floor_share, estimator.parameters))
    op, has_peaks = estimator.context.op, p.bound is not None
    is_collective = op.kind == "collective"
    tile = None if is_collective else p.tile
    return {
        "floor_ms": floor_share * answer.analytic_us / 1e3,
        "compute_ms": p.flops / hw.flops_per_us / 1e3 if has_peaks else None,
        "memory_ms": p.bytes / hw.dram_bytes_per_us / 1e3 if has_peaks else None,
        "compute_over_memory": features.get("compute_over_memory"),
        "link_ms": float(op.transfer_us(np, op.named(shape), hw)) / 1e3 if is_collective else None,
        "tile": tile,
        "waves": answer.waves if tile else None,
        "analytic_ms": answer.analytic_us / 1e3,
        "trees_factor": trees_factor,
        "limit_factor": answer.time_us / (answer.analytic_us * trees_factor),
        "calibration_factor": p.gpu_time_ms * 1e3 / answer.time_us,
        "kernel_model": estimator.kernel_model.name,
        "interval": _interval_origin(estimator, bool(answer.in_range), bool(answer.slow_path)),
    }


def _modelled_lines(p: Prediction, parts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def step(factor: float, time_ms: float) -> str:
        return f"x {factor:.3f} ({time_ms * (factor - 1):+.3g} ms)"

    yield "floor", f"{parts['floor_ms']:.4g} ms, the formula's fixed cost"
    if parts["compute_ms"] is not None:
        yield "compute", f"{parts['compute_ms']:.4g} ms: {p.flops:.4g} FLOPs at the peak rate"
        yield "memory", f"{parts['memory_ms']:.4g} ms: {p.bytes:.4g} bytes at DRAM's peak rate"
    if parts["link_ms"] is not None:
        yield "link", f"{parts['link_ms']:.4g} ms: the least that it must send, at the link's rate"
    if tile := parts["tile"]:
        yield "tile", f"{tile[0]:,} x {tile[1]:,}, in {parts['waves']:,.2f} waves"
    time_ms = parts["analytic_ms"]
    formula = f"{time_ms:.4g} ms, at the rates that such kernels reach"
    if ratio := parts["compute_over_memory"]:
        longer, shorter = ("compute", "memory") if ratio > 1 else ("memory", "compute")
        formula += f", where {longer} takes {max(ratio, 1 / ratio):,.1f} times as long as {shorter}"
    yield "formula", formula
    learned = f"learned from the measurements behind {parts['kernel_model']}"
    yield "trees", f"{step(parts['trees_factor'], time_ms)}, {learned}"
    time_ms *= parts["trees_factor"]
    if abs(parts["limit_factor"] - 1) > _WORTH_A_LINE:
        why = "to agree with the card's limits, a smaller shape's time, or the real card's"
        yield "limits", f"{step(parts['limit_factor'], time_ms)}, {why}"
    time_ms *= parts["limit_factor"]
    if abs(parts["calibration_factor"] - 1) > _WORTH_A_LINE:
        yield "calibration", f"{step(parts['calibration_factor'], time_ms)}, from your measurements"


def _asked_again(p: Prediction, arguments: dict[str, Any] | None) -> Prediction:
    """For a copy, which does not hold the model that answered."""
    from latpred.predicting.predictor import predict

    again = predict(**arguments) if arguments else None
    if again is None or (again.gpu_time_ms, again.high_ms) != (p.gpu_time_ms, p.high_ms):
        raise LatpredError(
            "This is a copy of a prediction that the default model does not give. Call explain() "
            "on the one that `predict` returned."
        )
    return again


def explain(
    p: Prediction, basis: tuple[Estimator, Sequence[float]] | dict[str, Any] | None
) -> Explanation:
    parts: dict[str, Any] = {"gpu_time_ms": p.gpu_time_ms, "low_ms": p.low_ms, "high_ms": p.high_ms}
    if p.source == "measured":
        parts["interval"] = "the range of those timings"
        lines = [("source", "the median of your measured timings of this query; no model was used")]
    elif isinstance(basis, tuple):
        parts |= _modelled_parts(p, *basis)
        lines = list(_modelled_lines(p, parts))
    else:
        return _asked_again(p, basis).explain()
    if p.bound == "launch":
        lines.append(("bound", "launch: any kernel takes about this long, however little it does"))
    lines.append(("interval", f"{p.low_ms:.4g} to {p.high_ms:.4g} ms, from {parts['interval']}"))
    title = f"{p.gpu_time_ms:.4g} ms  {p.op} in {p.dtype} on {p.gpu}"
    body = [f"  {name:<13} {text}" for name, text in lines]
    explanation = Explanation("\n".join([title, *body, *(f"Note: {note}" for note in p.notes)]))
    explanation.parts = parts
    return explanation
