"""From a plan and a checked shape to a `Prediction`, with what the plan fixes looked up once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from latpred.predicting import notes
from latpred.predicting.estimator import Estimator
from latpred.predicting.model.evaluator import Engine
from latpred.predicting.model.formula import Answer
from latpred.predicting.prediction import Prediction, bound_of

Route = Callable[[Sequence[float]], Prediction]


def branching(
    choose: Callable[[Sequence[float]], Estimator], onward: Callable[[Estimator], Route]
) -> Route:
    """A route through the plan that `choose` gives for each shape, and then by `onward`'s."""
    routes: dict[Estimator, Route] = {}

    def route(shape: Sequence[float]) -> Prediction:
        estimator = choose(shape)
        return (routes.get(estimator) or routes.setdefault(estimator, onward(estimator)))(shape)

    return route


def route_of(estimator: Estimator) -> Route:
    engine, context, support, plan_notes = (
        estimator.engine,
        estimator.context,
        estimator.support,
        estimator.notes,
    )
    op, gpu, dtype = context.op.name, context.spec.id, context.dtype
    # A calibrated engine has only `one`, and a new one has not compiled yet.
    figures = engine.figures if type(engine) is Engine and engine.is_warm else None
    hw, most_plain_bytes = engine.parameters.hw, notes.most_plain_bytes(context)
    bytes_per_us, flops_per_us = hw.dram_bytes_per_us, hw.flops_per_us

    def route(shape: Sequence[float]) -> Prediction:
        answer = figures(*shape) if figures else engine.one(shape)
        time_us, low_us, high_us, beyond, unaligned, flops, moved, _, tile_m, tile_n, _, slow = (
            answer
        )
        in_range = not (beyond or unaligned)
        if in_range and not slow and moved <= most_plain_bytes:
            all_notes = [*plan_notes]
        else:
            all_notes = estimator.notes_of(list(map(float, shape)), Answer(*answer))
        intensity = flops / moved
        # Keywords would add a tenth to the time of the whole call.
        return Prediction(
            time_us / 1e3,
            low_us / 1e3,
            high_us / 1e3,
            op,
            gpu,
            dtype,
            "model",
            support,
            in_range,
            all_notes,
            flops,
            moved,
            intensity,
            bound_of(intensity, bytes_per_us, flops_per_us),
            (int(tile_m), int(tile_n)),
        )

    return route
