"""What happens to a query that the model does not answer well enough."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from latpred.core.catalog import find_gpu, save_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import MissError, QueryError, suggest
from latpred.ops.query import Query
from latpred.predicting.prediction import Prediction

OnMiss = Literal["predict", "measure", "raise"]

IMAGINED = "It was not measured: this spec differs from the real {gpu}."
ADVICE = "Use on_miss='measure' or 'predict'."


@dataclasses.dataclass(frozen=True)
class MissPolicy:
    on_miss: OnMiss = "predict"
    tolerance: float | None = (
        None  # how far either end of the interval may lie from the time, over it
    )

    def __post_init__(self) -> None:
        if self.on_miss not in get_args(OnMiss):
            hint = suggest(self.on_miss, get_args(OnMiss))
            raise QueryError(f"Unknown on_miss {self.on_miss!r}. {hint}")
        tolerance: Any = self.tolerance
        if not (
            tolerance is None or (isinstance(tolerance, numbers.Real) and float(tolerance) >= 0)
        ):
            raise QueryError(
                f"tolerance={tolerance!r} must be a fraction of the time, such as 0.1."
            )

    def reasons(self, answers: Mapping[str, Any]) -> dict[str, Any]:
        """Where each reason for a miss holds, from a prediction's fields or a table's columns."""
        time_ms = answers["gpu_time_ms"]
        allowed_ms = time_ms * (math.inf if self.tolerance is None else self.tolerance)
        too_wide = (answers["high_ms"] - time_ms > allowed_ms) | (
            time_ms - answers["low_ms"] > allowed_ms
        )
        return {
            "its shape is out of range": answers["in_range"] == 0,
            "the model has not seen this GPU, op and dtype": answers["support"] == "unseen",
            "its interval is wider than the tolerance": too_wide,
        }

    def apply(
        self,
        describe: Callable[[], str],
        modelled: Prediction | None,
        measure: Callable[[], Prediction | str | None],
        no_model: Callable[[str | None], MissError],
    ) -> Prediction:
        """The model's answer, unless it is a miss and the caller asked to raise or to measure.

        `measure` gives the measured answer or a sentence on why there is none, and `no_model` makes
        of that sentence the error for a query that has no modelled answer either.
        """
        if modelled:
            if self.on_miss == "predict":
                return modelled
            reasons = [why for why, holds in self.reasons(modelled.to_dict()).items() if holds]
            if not reasons:
                return modelled
            if self.on_miss == "raise":
                raise MissError(
                    f"{describe()} ({modelled.low_ms:.4g} to {modelled.high_ms:.4g} ms) is a miss: "
                    f"{' and '.join(reasons)}. {ADVICE}"
                )
        outcome = measure() if self.on_miss == "measure" else None
        if isinstance(outcome, Prediction):
            return outcome
        if modelled is None:
            raise no_model(outcome)
        if outcome:
            modelled.notes.append(outcome)
        return modelled


ALWAYS_PREDICT = MissPolicy()


def cpu_miss(query: Query, why: str | None) -> MissError:
    fix = why or "Pass on_miss='measure' (or --measure) to time it."
    return MissError(f"There is no model of a cpu, and no measurement of {query}. {fix}")


def measure(wanted: Mapping[Query, GpuSpec | None]) -> dict[Query, str]:
    """Time or queue the queries. Returns a sentence for each that was not timed."""
    from latpred.collectors import misses

    for spec in set(wanted.values()):
        if spec is not None and find_gpu(spec.id) is None:
            save_gpu(spec)
    # A what-if copy of a spec has the id of a card that it is not.
    imagined = {
        query: IMAGINED.format(gpu=spec.id)
        for query, spec in wanted.items()
        if spec is not None and find_gpu(spec.id) != spec
    }
    return imagined | misses.measure([query for query in wanted if query not in imagined])
