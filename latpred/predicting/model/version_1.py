"""Model folders of format version 1, whose kernel models do not carry their formulas.

`formulas-v1.zip` holds those that they were all fitted through. It must never change.
"""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Callable
from typing import Any

from latpred.core import paths

# Each op could borrow from the others of its group, and from no other.
_GROUPS = (
    ("gemm", "bmm"),
    ("layer_norm", "rms_norm", "softmax"),
    ("add", "mul", "gelu", "relu", "silu_mul"),
    ("attention",),
    ("moe",),
    ("all_reduce",),
)
OPS = [op for group in _GROUPS for op in group]


def _formula_json(op: str) -> str:
    return zipfile.Path(paths.packaged("_data") / "formulas-v1.zip", f"{op}.json").read_text()


def formulas(own_op: str) -> dict[str, Callable[[], str]]:
    [group] = (group for group in _GROUPS if own_op in group)
    return {op: functools.partial(_formula_json, op) for op in group}


def upgrade(described: dict[str, Any]) -> None:
    """Bring a kernel model's description to the layout of version 2."""
    described.update(
        kernels=described.pop("lane"),
        formulas=[],
        anchors_by_sms=True,
        other_vendor_factor=1.0,
        reads_usual_floor=False,
        fp16_apart=False,
    )
