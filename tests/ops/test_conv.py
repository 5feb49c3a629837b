"""The kernels that the formula for `conv2d` chooses, at its constants' starting values."""

from types import SimpleNamespace

import numpy as np
import pytest

from latpred.core.catalog import resolve_gpu
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.ops import OPS
from latpred.ops.query import as_numbers, check_shape

CONV = OPS["conv2d"]
LAYER = {"bs": 256, "c_in": 256, "c_out": 256, "height": 28, "width": 28, "kernel_size": 3}
STEM = {"c_in": 3, "c_out": 64, "height": 224, "width": 224, "stride": 2}


def cost(gpu="H100", dtype="fp16", constants=None, **shape):
    starts = {name: each.start for name, each in CONV.constants.items()} | (constants or {})
    numbers = as_numbers(CONV, check_shape(CONV, LAYER | shape, dtype))
    hw = hardware(resolve_gpu(gpu), dtype, COLD_COPIES)
    return CONV.cost(np, CONV.named(numbers), hw, SimpleNamespace(**starts))


def test_narrow_groups_share_a_tile():
    assert cost(groups=32).time_us == pytest.approx(cost(groups=8).time_us, rel=0.02)


def test_a_stem_with_a_small_filter_needs_neither_tensor_cores_nor_another_layout():
    # The two cards differ little but in their tensor rate.
    assert cost("L40", **STEM).time_us == pytest.approx(cost("L40S", **STEM).time_us, rel=0.03)
    assert cost(**STEM).features["convert_share"] == 0


def test_bf16_pads_a_larger_stem_further():
    bf16, fp16 = (cost(dtype=dtype, **STEM, kernel_size=7) for dtype in ("bf16", "fp16"))
    assert (bf16.features["product_k"], fp16.features["product_k"]) == (32 * 49, 4 * 49)


@pytest.mark.parametrize(
    ("change", "converts"),
    [
        ({}, True),
        ({"bs": 2}, False),
        ({"bs": 2, "grad": "weight"}, True),
        ({"channels_last": True}, False),
        ({"height": 8}, False),
    ],
)
def test_a_large_pointwise_convolution_of_odd_planes_changes_layout(change, converts):
    shape = {"kernel_size": 1, "height": 7, "width": 7} | change
    assert (cost(**shape).features["convert_share"] > 0) == converts


def test_a_capped_tensor_rate_hides_the_cost_of_gathering():
    def slowdown(gpu):
        slow, plain = (cost(gpu, constants={"filter_gain": x}).time_us for x in (1.5, 1.0))
        return slow / plain

    assert slowdown("RTX3090") == pytest.approx(1)
    assert slowdown("A100") > 1.2
