"""Model folders of format version 2, which scale a whole kernel on another vendor's cards."""

from __future__ import annotations

import statistics
import sys
from collections import Counter
from typing import Any

from latpred.core.gpu_spec import GpuSpec
from latpred.predicting.model.kernel_model import WHOLE_TIME, family_key, vendor_key

_FEWEST_VENDOR_ROWS = 100


def upgrade(described: dict[str, Any]) -> None:
    """Bring a kernel model's description to today's layout, with the same answers."""
    rows: Counter[str] = Counter()
    specs = [GpuSpec.from_dict(seen["spec"]) for seen in described["gpus"].values()]
    for spec, seen in zip(specs, described["gpus"].values(), strict=True):
        rows[spec.vendor] += seen["rows"]
    enough = min(_FEWEST_VENDOR_ROWS, max(rows.values()))
    slowdowns = {}
    for vendor, by_family in described.pop("slowdowns", {}).items():
        slowdowns[vendor_key(vendor)] = statistics.geometric_mean(by_family.values())
        measured = {spec.family: 1.0 for spec in specs if spec.vendor == vendor}
        slowdowns |= {family_key(name): x for name, x in (by_family | measured).items()}
    described.update(
        vendors=[vendor for vendor in rows if rows[vendor] >= enough],
        widest_factor=sys.float_info.max,
        factors={key: {WHOLE_TIME: x} for key, x in slowdowns.items()},
    )
