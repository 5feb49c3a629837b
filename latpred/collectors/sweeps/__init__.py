"""What to time: from a sweep file to its shapes, and from those to a plan.

docs/collecting.md describes the format.
"""

from latpred.collectors.sweeps.files import Grid, bundled, load
from latpred.collectors.sweeps.grids import MAX_SEED, Expansion, expand, reseeded

__all__ = ["MAX_SEED", "Expansion", "Grid", "bundled", "expand", "load", "reseeded"]
