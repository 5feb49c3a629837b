"""How often single calls look for new measurements and calibrations.

A look is two system calls, which take as long as the rest of a prediction. So a tight loop of calls
looks only every `TRUSTED_S`. Any other call looks, and so does every table.
"""

from __future__ import annotations

import dataclasses
import os
from time import perf_counter

from latpred.measurements.store.lookup import Stored
from latpred.predicting.calibration.storage import Corrections
from latpred.predicting.selector import ModelSelector

# Shorter than what latpred itself does between changing a home and its next prediction.
TRUSTED_S = 500e-6
# A loop is tight once this many looks in a row have each come within that of being due.
_LOOKS_BEFORE_TRUST = 16


@dataclasses.dataclass(slots=True)
class Look:
    """What a planner's `own_data` was, and when. It is replaced, and never changed."""

    measurements: Stored | None = None
    corrections: Corrections | None = None
    selector: ModelSelector | None = None
    home: object = None
    trusted_until_s: float = 0.0
    in_a_row: int = 0


_last = Look()


def look(selector: ModelSelector, home: object) -> Look:
    """`home` is the fingerprint of LATPRED_HOME."""
    global _last
    last, now_s = _last, perf_counter()
    if now_s < last.trusted_until_s and selector is last.selector and home == last.home:
        return last
    in_a_row = last.in_a_row + 1 if now_s - last.trusted_until_s < TRUSTED_S else 0
    until_s = now_s + (TRUSTED_S if in_a_row >= _LOOKS_BEFORE_TRUST else 0.0)
    _last = new = Look(*selector.own_data(), selector, home, until_s, in_a_row)
    return new


def forget() -> None:
    """Make the next call look."""
    global _last
    _last = Look()


if hasattr(os, "register_at_fork"):
    # What was found holds a connection to SQLite, which a child must not use.
    os.register_at_fork(after_in_child=forget)
