"""One pricer, for every workload."""

import pandas as pd
import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.measurements.store import store
from latpred.schedule.interval import Interval
from latpred.schedule.kernel import as_op
from latpred.schedule.launches import COMMUNICATION, Launch, Repeat, Wait
from latpred.schedule.pricing import Pricer

SIZES = {"M": 64, "N": 4096, "K": 4096}
GEMM, ADD = as_op("proj", "gemm", "bf16", SIZES), as_op("sum", "add", "bf16", {"numel": 10**6})


def new_pricer():
    return Pricer(resolve_gpu("H100"), None, None)


def test_a_total_counts_every_call_whether_it_overlaps_or_not():
    layer = [Launch(GEMM), Repeat(2, [Launch(ADD, COMMUNICATION)]), Wait()]
    prices = new_pricer().price([Repeat(5, layer), Repeat(0, [Launch(ADD)]), Launch(GEMM)])
    gemm = latpred.predict("gemm", gpu="H100", **SIZES)
    add = latpred.predict("add", gpu="H100", numel=10**6)
    assert prices.total_ms == pytest.approx(6 * gemm.gpu_time_ms + 10 * add.gpu_time_ms)
    assert [(row.kernel.name, row.calls) for row in prices.rows] == [("proj", 6), ("sum", 10)]


def test_one_kernel_in_two_places_of_a_model_errs_as_one():
    prices = new_pricer().price([Repeat(3, [Launch(GEMM), Launch(GEMM._replace(name="other"))])])
    gemm = latpred.predict("gemm", gpu="H100", **SIZES)
    total = Interval.total(prices.parts, own_factor=1.3)
    assert total == pytest.approx([6 * gemm.gpu_time_ms, 6 * gemm.low_ms, 6 * gemm.high_ms])


def test_one_pricer_sees_one_state_of_the_store():
    pricer, spelt_out = new_pricer(), as_op("proj", "gemm", "bf16", SIZES | {"bias": False})
    before = pricer.answer(GEMM)
    store.append(pd.DataFrame([SIZES | {"op": "gemm", "gpu": "H100", "gpu_time_ms": 0.03}]))
    assert pricer.answer(spelt_out) == before
    assert new_pricer().answer(spelt_out).gpu_time_ms == 0.03


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"shape": (("M", 0),)}, "M=0"), ({"shape": (("Q", 1),)}, "Q"), ({"dtype": "nvfp4"}, "nvfp4")],
)
def test_an_error_names_the_kernel(change, cause):
    with pytest.raises(latpred.LatpredError, match=f"proj: .*{cause}"):
        new_pricer().answer(GEMM._replace(**change))
