"""The loss at a card's power limit. No test depends on its fitted size."""

import dataclasses
import pickle

import pytest

from latpred.core.catalog import resolve_gpu
from latpred.schedule import power
from latpred.schedule.kernel import as_op
from latpred.schedule.launches import Launch, Repeat
from latpred.schedule.pricing import Pricer

H100, WATTS = resolve_gpu("H100-SXM"), 700
SIDE = 4096
GEMM = as_op("gemm", "gemm", "bf16", {"M": SIDE, "N": SIDE, "K": SIDE})
ATTENTION = as_op("attention", "attention", "bf16", {"bs": 1, "seq": 64, "n_heads": 2})
NORM = as_op("norm", "rms_norm", "bf16", {"rows": SIDE, "hidden": SIDE})
REDUCE = as_op("reduce", "all_reduce", "bf16", {"numel": SIDE, "gpus": 2})


def load(kernels, wall_ms, gpu=H100):
    prices = Pricer(H100, None, None).price([Repeat(10, list(map(Launch, kernels)))])
    return power.tflops_per_w(gpu, prices, wall_ms)


@pytest.mark.parametrize(("tflops_per_w", "factor"), [(0, 1), (0.5, 1.1), (1, 1.4)])
def test_the_loss_grows_with_the_square_of_the_load(tflops_per_w, factor):
    assert power.slowdown(tflops_per_w, loss=0.4) == pytest.approx(factor)


def test_the_rule_is_not_carried_beyond_the_loads_that_were_seen():
    assert 1 < power.slowdown(10) == power.slowdown(1000) < 2


def test_the_load_is_the_products_flops_for_each_second_and_watt():
    expected = 10 * 2 * SIDE**3 / 1e12 / 0.004 / WATTS
    assert load([GEMM], wall_ms=4) == pytest.approx(expected)
    assert load([GEMM, NORM, REDUCE], wall_ms=4) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dtype", "share"), [("fp16", 1), ("fp8", 0.5), ("int8", 0.5), ("int4", 1)]
)
def test_products_in_8_bits_count_half_but_not_those_that_only_store_few(dtype, share):
    assert load([GEMM._replace(dtype=dtype)], 4) == pytest.approx(share * load([GEMM], 4))


def test_there_is_no_load_without_time_or_known_watts():
    assert load([GEMM], wall_ms=0) == 0
    assert load([GEMM], 4, dataclasses.replace(H100, tdp_w=None)) == 0


def test_only_products_slow_down_and_their_times_pickle():
    burst_ms = dict.fromkeys([GEMM, ATTENTION, NORM, REDUCE], 2.0)
    time_ms = pickle.loads(pickle.dumps(power.sustained(burst_ms.__getitem__, 1.5)))
    assert list(map(time_ms, burst_ms)) == [3, 3, 2, 2]
