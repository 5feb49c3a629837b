"""Answering a query from the user's own measurements. Every prediction comes through here."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from latpred.core import paths
from latpred.core.catalog import CPU, identify
from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import SETTING_UP
from latpred.ops.base import Op
from latpred.ops.query import Query, ShapeValue, is_typical

if TYPE_CHECKING:
    from latpred.measurements.store.index import Index, Timing

T = TypeVar("T")

# A folder's time stamp is coarse, so a write just after a read may leave it unchanged.
_SETTLING_NS = 50_000_000
# After this many searches of the index, its keys are worth holding in memory, unless too many.
_SEARCHES_BEFORE_HOLDING, _MOST_HELD_KEYS = 256, 200_000
# A launch from Python and the wait for its end take about 10 us, which is a fifth of this.
SHORTEST_HOST_MS = 0.05


class Measured(NamedTuple):
    """The median of a query's stored timings, and their range."""

    time_ms: float
    low_ms: float
    high_ms: float
    notes: tuple[str, ...]


class Watched(Generic[T]):
    """The result of `read`, cached until a folder under LATPRED_HOME changes."""

    def __init__(self, folder: str, read: Callable[[], T]) -> None:
        self._folder = folder
        self._read = read
        self._where: tuple[str | None, str] | None = None
        self._cached: tuple[object, T] | None = None

    def forget(self) -> None:
        self._cached = None

    def get(self, home_setting: str | None) -> T | None:
        """None if the folder is absent. `home_setting` is the value of LATPRED_HOME."""
        where = self._where
        if where is None or where[0] != home_setting:
            where = self._where = home_setting, str(paths.home() / self._folder)
        # Where the folder was absent, it is quicker to ask than to catch an error.
        if self._cached is None and not os.access(where[1], os.F_OK):
            return None
        try:
            changed_ns = os.stat(where[1]).st_mtime_ns  # noqa: PTH116 - pathlib doubles the cost
        except OSError:
            self.forget()
            return None
        cached = self._cached
        if cached is None or cached[0] != (where, changed_ns):
            with SETTING_UP:
                cached = self._cached
                if cached is None or cached[0] != (where, changed_ns):
                    unsettled_ns = changed_ns + _SETTLING_NS - time.time_ns()
                    time.sleep(min(max(unsettled_ns, 0), _SETTLING_NS) / 1e9)
                    cached = self._cached = (where, changed_ns), self._read()
        return cached[1]


class Stored:
    """The usable rows of the store."""

    def __init__(self) -> None:
        # Imported here, so that a home with no store pays for none of it.
        from latpred.measurements.store import index, keys

        self.index = index.current(_update)
        self._key_of = keys.of_query
        contents = [content for content in self.index.contents() if content.usable]
        self.kinds = {(content.op, content.gpu, content.dtype) for content in contents}
        self.backends = sorted({content.backend for content in contents if content.backend})
        self._key_function = keys.function_of
        self._searches = 0
        self._held: frozenset[int] | None = None

    def may_have(self, op: Op, gpu: str, dtype: str, values: tuple[ShapeValue, ...]) -> bool:
        """A quick filter: False only where there are no rows of that op, GPU, dtype and shape."""
        if (op.name, gpu, dtype) not in self.kinds:
            return False
        if self._held is not None:
            return self._key_function(op, gpu, dtype)(values) in self._held
        self._searches += 1
        if self._searches == _SEARCHES_BEFORE_HOLDING:
            keys = self.index.usable_keys(_MOST_HELD_KEYS + 1)
            self._held = frozenset(keys) if len(keys) <= _MOST_HELD_KEYS else None
        return True

    def timings(self, query: Query) -> list[Timing]:
        """The rows of its op, GPU, dtype and shape."""
        if (query.op, query.gpu, query.dtype) not in self.kinds:
            return []
        return self.index.timings(self._key_of(query))


def _update(stale: Index) -> None:
    from latpred.measurements.store import store

    store.update_index(stale)


measurements = Watched("measurements", Stored)

if hasattr(os, "register_at_fork"):
    # A connection to SQLite must not be used on both sides of a fork.
    os.register_at_fork(after_in_child=measurements.forget)

_TIMER_NOTES = {
    "host": "It was timed on the host, so it includes launch overhead.",
    "events": "It was timed with CUDA events, which can include launch delay.",
    "ncu": "It was timed by Nsight Compute, which by default flushes caches and locks clocks.",
}


def is_mostly_overhead(gpu: Any, timer: Any, time_ms: Any) -> Any:
    """Whether a row, or each of a table's, says more of its launch than of its kernel."""
    return (gpu != CPU) & (timer == "host") & (time_ms < SHORTEST_HOST_MS)


def is_unmodified_spec(spec: GpuSpec | None) -> bool:
    """A what-if copy of a spec keeps its id, but it is not the card that was measured."""
    return spec is None or identify(spec.id) == spec


def find(stored: Stored | None, query: Query, spec: GpuSpec | None) -> Measured | None:
    """The median of the stored timings of exactly this query, under matching conditions."""
    found = summarise(query, stored.timings(query)) if stored else None
    return found if found and is_unmodified_spec(spec) else None


def summarise(query: Query, timings: list[Timing]) -> Measured | None:
    """The median and the range of those timings that match the query's backend and cache state."""
    timings = [
        timing
        for timing in timings
        if (timing.cache == "warm") == (query.cache == "warm")
        and not is_mostly_overhead(query.gpu, timing.timer, timing.time_ms)
        and (
            timing.backend == query.backend if query.backend else is_typical(query, timing.backend)
        )
    ]
    if not timings:
        return None
    import statistics

    # Kernel time is the definition; the other timers only stand in for it.
    timings = [timing for timing in timings if timing.timer not in _TIMER_NOTES] or timings
    times = sorted(timing.time_ms for timing in timings)
    lows, highs = [t.low_ms for t in timings], [t.high_ms for t in timings]
    tail = len(times) // 20  # the range leaves out 5% at each end
    notes = sorted({_TIMER_NOTES[t.timer] for t in timings if t.timer in _TIMER_NOTES})
    if query.gpu == CPU:
        notes = ["It was timed on a processor, and says nothing about any GPU."]
    named = {timing.backend for timing in timings} - {None}
    if len(named) > 1:
        notes.append(f"It is the median over {', '.join(sorted(map(str, named)))}.")
    return Measured(
        statistics.median(times), sorted(lows)[tail], sorted(highs)[-1 - tail], (*notes,)
    )


def current() -> Stored | None:
    return measurements.get(os.environ.get("LATPRED_HOME"))
