"""How far from its measurements a correction applies.

Distances are Euclidean in `features.coordinates`. From the nearest measurement, the correction
applies whole out to the reach, and then fades linearly to nothing.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from latpred.core.hardware import Value
from latpred.models.engine import Array

# Rows that lie close together have not shown that their error holds anywhere else. So the reach is
# their median distance from their centre, within these bounds.
_SHORTEST_REACH, _LONGEST_REACH = 0.3, 0.9
_FADING_DISTANCE = 0.45  # beyond the reach, at which none of the correction is left
# From the first correlation to the nearest measurement down to the second, the interval reverts.
_NEAR, _FAR = 0.7, 0.2


def reach_of(measured: Array) -> float:
    """`measured` has the coordinates of each measurement."""
    radius = np.median(np.linalg.norm(measured - np.median(measured, axis=0), axis=1))
    return float(np.clip(radius, _SHORTEST_REACH, _LONGEST_REACH))


def share_of_correction(xp: Any, distance: Value, reach: float) -> Value:
    """How much of the correction applies this far from the nearest measurement, from 0 to 1."""
    return xp.minimum(xp.maximum(1 - (distance - reach) / _FADING_DISTANCE, 0.0), 1.0)


def matern(xp: Any, distance: Value) -> Value:
    """The correlation by the Matern 3/2 kernel."""
    scaled = math.sqrt(3) * distance
    return (1 + scaled) * xp.exp(-scaled)


def share_of_interval(xp: Any, distance: Value) -> Value:
    """How far the calibration's own interval holds there, from 0 to 1."""
    return xp.minimum(xp.maximum((matern(xp, distance) - _FAR) / (_NEAR - _FAR), 0.0), 1.0)
