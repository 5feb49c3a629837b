"""The interval of a sum of kernels, against sums that are drawn at random."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latpred.schedule import interval
from latpred.schedule.interval import Interval
from random_sums import drawn_sums


def alike(count, ops, low, high):
    return [(f"op{number % ops}", number, 1.0, low, high) for number in range(count)]


SUMS = {
    "a few": alike(10, 3, 0.85, 1.3),
    "many, skewed": alike(100, 8, 0.8, 1.5),
    "one op": alike(20, 1, 0.9, 1.1),
    "unseen": alike(10, 3, 0.5, 2.0),
    "one very doubtful": [("all_reduce", 0, 1.0, 0.3, 20.0), ("gemm", 0, 1.0, 0.9, 1.1)],
    "repeats": 8 * alike(3, 2, 0.8, 1.4),
}


@pytest.mark.parametrize("shares", [(0.0, 0.0), (0.25, 0.05), (0.7, 0.4)])
@pytest.mark.parametrize("own_factor", [1.0, 1.25])
@pytest.mark.parametrize("name", SUMS)
def test_a_twentieth_of_the_sums_lie_beyond_each_end(monkeypatch, name, own_factor, shares):
    monkeypatch.setattr(interval, "SHARED_IN_OP", shares[0])
    monkeypatch.setattr(interval, "SHARED_ACROSS_OPS", shares[1])
    total, sums = Interval.total(SUMS[name], own_factor), drawn_sums(SUMS[name], own_factor)
    beyond = np.mean(sums < total.low_ms), np.mean(sums > total.high_ms)
    if total.low_ms == total.ms:  # nearly every sum is above the estimate, which stays inside
        assert beyond[0] < 0.05
    elif own_factor == 1:
        assert beyond == pytest.approx((0.05, 0.05), abs=0.02)
    assert 0.86 < 1 - sum(beyond) < 0.96


def test_one_kernel_keeps_its_interval_however_often_and_wherever_it_runs():
    part = ("gemm", "shape", 2.0, 1.5, 4.0)
    assert Interval.total([part], own_factor=1.3) == (2.0, 1.5, 4.0)
    assert Interval.total(3 * [part], own_factor=1.3) == (6.0, 4.5, 12.0)
    assert Interval.total([]) == (0, 0, 0)


def test_errors_that_are_wholly_shared_add_up(monkeypatch):
    monkeypatch.setattr(interval, "SHARED_IN_OP", 1.0)
    monkeypatch.setattr(interval, "SHARED_ACROSS_OPS", 1.0)
    assert Interval.total(SUMS["a few"]) == pytest.approx((10, 8.5, 13))


def test_the_workloads_own_error_remains_where_the_kernels_have_none():
    assert Interval.total(alike(2, 2, 1.0, 1.0), own_factor=1.25) == pytest.approx((2, 1.6, 2.5))


factors = st.floats(1, 100)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(1e-4, 1e4), factors, factors)))
def test_a_total_holds_its_estimate_and_lies_within_the_sums_of_the_ends(kernels):
    parts = [(op, at, ms, ms / down, ms * up) for at, (op, ms, down, up) in enumerate(kernels)]
    ms, low_ms, high_ms = (math.fsum(part[at] for part in parts) for at in (2, 3, 4))
    total = Interval.total(parts)
    assert total.ms == pytest.approx(ms) and total.low_ms <= total.ms <= total.high_ms
    assert total.low_ms >= low_ms * (1 - 1e-9) and total.high_ms <= high_ms * (1 + 1e-9)
