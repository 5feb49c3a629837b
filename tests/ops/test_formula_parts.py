"""The pieces that several formulas share, at their constants' starting values."""

from types import SimpleNamespace

import numpy as np
import pytest

from latpred.core.catalog import resolve_gpu
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.ops import formula_parts


@pytest.mark.parametrize(("dtype", "grows"), [("fp16", True), ("fp32", False)])
def test_an_older_design_draws_more_power_only_for_its_tensor_cores(dtype, grows):
    starts = {name: each.start for name, each in formula_parts.POWER_CONSTANTS.items()}
    hw = hardware(resolve_gpu("T4"), dtype, COLD_COPIES)
    even, growing = (
        formula_parts.throttle(
            np, 1e4, 1e4, hw, SimpleNamespace(**starts | {"generation_watts": x})
        )
        for x in (1.0, 1.3)
    )
    assert even > 1.2
    assert growing > 1.1 * even if grows else growing == even
