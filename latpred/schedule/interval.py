"""A time, and how far to trust it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from latpred.predicting.prediction import Prediction


class Interval(NamedTuple):
    """An estimate, and the ends of its 90% interval."""

    ms: float
    low_ms: float
    high_ms: float

    @classmethod
    def of(cls, answer: Prediction) -> Interval:
        return cls(answer.gpu_time_ms, answer.low_ms, answer.high_ms)

    @classmethod
    def exactly(cls, time_ms: float) -> Interval:
        return cls(time_ms, time_ms, time_ms)

    @classmethod
    def around(cls, time_ms: float, factor: float) -> Interval:
        return cls(time_ms, time_ms / factor, time_ms * factor)

    @classmethod
    def total(cls, parts: Iterable[Interval]) -> Interval:
        """The ends add up too, as if all the parts' errors went the same way."""
        return cls(*map(sum, zip(cls.exactly(0.0), *parts, strict=True)))

    def times(self, count: float) -> Interval:
        return Interval(count * self.ms, count * self.low_ms, count * self.high_ms)

    def including(self, *times_ms: float) -> Interval:
        """The same estimate, with ends that are far enough apart to hold those times."""
        return Interval(self.ms, min(*self, *times_ms), max(*self, *times_ms))

    def widened(self, factor: float) -> Interval:
        return Interval(self.ms, self.low_ms / factor, self.high_ms * factor)
