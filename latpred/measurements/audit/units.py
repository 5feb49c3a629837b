"""Times that are so far from what the GPU should need that their unit must be wrong."""

from __future__ import annotations

import math

import pandas as pd

from latpred.core.backends import KNOWN
from latpred.core.catalog import CPU
from latpred.measurements import features, schema
from latpred.measurements.audit import physics

WRONG_UNIT = "A time in another unit, or of another shape"

# Units are 1,000 apart. Of AIConfigurator's rows, 1 in 20,000 is this many times slower than the
# baseline, and hardly any is five times faster.
_WRONG_FACTOR = 200
# Where most of a file is in another unit, so is any row of it that is this far off the same way.
_SUSPECT_FACTOR = 20
# Each unit by its power of 1,000, with the way from it to milliseconds.
_UNITS = {
    -1: ("seconds", "Multiply the times by 1,000"),
    1: ("microseconds (us)", "Divide the times by 1,000"),
    2: ("nanoseconds (ns)", "Divide the times by 1,000,000"),
}


def slowness(rows: pd.DataFrame) -> pd.Series:
    """Each checked row's time over the baseline's. It is empty for a cpu or a failed row."""
    timed = rows[(rows["gpu"] != CPU) & (rows["gpu_time_ms"] > 0)]
    return (timed["gpu_time_ms"] / features.baseline_ms(timed)).reindex(rows.index)


def too_slow(rows: pd.DataFrame) -> pd.Series:
    """Which checked rows must be in a smaller unit than milliseconds, each judged alone."""
    slow = slowness(rows) > _WRONG_FACTOR
    own = rows[slow & rows["backend"].notna() & ~rows["backend"].isin(KNOWN)]
    # A first draft of a user's own kernel can be that slow. The time is believed if a profiler
    # took it, which records the unit, or if it would be impossibly fast as microseconds.
    drafts = own["kernel"].notna() & own["timer"].notna()
    drafts |= own["gpu_time_ms"] / 1000 < physics.limits_ms(own).max(axis=1)
    return slow & ~drafts.reindex(rows.index, fill_value=False)


def _finding(factor: float) -> str:
    unit, remedy = _UNITS[min(_UNITS, key=lambda power: abs(power - math.log(factor, 1000)))]
    off = f"{factor:,.0f} times longer" if factor > 1 else f"{1 / factor:,.0f} times shorter"
    return f"{off} than the GPU should need, which looks like {unit}. {remedy}."


def wrong_unit(rows: pd.DataFrame) -> str | None:
    """Two sentences on the unit that most of these checked rows seem to be in, if it is not ms."""
    factors = slowness(rows).dropna()
    if not (too_slow(rows).sum() > len(factors) / 2 or factors.median() < 1 / _WRONG_FACTOR):
        return None
    return f"The times are about {_finding(factors.median())}"


def quarantine_wrong_units(rows: pd.DataFrame, among: pd.Series | None = None) -> pd.DataFrame:
    """Quarantine the rows, or those `among` them, whose times are not in milliseconds.

    The rows are checked, and their index is unique.
    """
    factors = slowness(rows) if among is None else slowness(rows[among]).reindex(rows.index)
    if not ((factors > _WRONG_FACTOR) | (factors < 1 / _WRONG_FACTOR)).any():
        return rows
    judged, factors = rows[factors.notna()], factors.dropna()
    files = [judged[name] for name in ("batch", "origin") if name in judged]

    def in_most_of_its_file(wrong: pd.Series) -> pd.Series:
        return wrong.groupby(files, observed=True, dropna=False).transform("mean") > 0.5

    slow, fast = too_slow(judged), factors < 1 / _WRONG_FACTOR
    wrong = (
        # What our own collector timed is in milliseconds, and comes back from an export as it was.
        (slow & (judged["origin"] != "collect"))
        | (in_most_of_its_file(slow) & (factors > _SUSPECT_FACTOR))
        | (in_most_of_its_file(fast) & (factors < 1 / _SUSPECT_FACTOR))
    )
    found = factors[wrong & (judged["status"] == "ok")].items()
    return schema.quarantine(rows, {at: f"{WRONG_UNIT}: it is {_finding(f)}" for at, f in found})
