"""The shortcuts of a single call give what the plain path gives, and notice a changed home."""

import random

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES
from latpred.errors import QueryError
from latpred.measurements import schema
from latpred.measurements.store import store
from latpred.ops import OPS
from latpred.ops.query import as_numbers, check_shape
from latpred.predicting import fast
from latpred.predicting.fast import shape_reader, shortcuts
from latpred.predicting.model.evaluator import Evaluator
from latpred.predicting.predictor import predict_on_gpu, predict_plainly, selector_of
from random_queries import random_queries

ODD_VALUES = [0, -1, 1, 2**31, 2**41, 10**400, 1.0, 2.5, float("nan"), True, None, "8", "x", [1]]
GEMM = {"op": "gemm", "gpu": "H100", "M": 77, "N": 4096, "K": 4096}


def plain_value(field, rng):
    if field.is_text:
        return rng.choice([*(field.choices or DTYPES)])
    return rng.random() < 0.5 if field.kind == "flag" else rng.choice([1, 2, 4, 64])


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_reader_accepts_plain_shapes_and_agrees_with_the_full_check(op):
    rng = random.Random(0)
    table = random_queries(op.name, 120, seed=0, gpus=["H100"]).drop(columns=["op", "gpu"])
    for shape in table.to_dict("records"):
        field, is_plain = rng.choice(op.fields), rng.random() < 0.5
        shape[field.name] = plain_value(field, rng) if is_plain else rng.choice(ODD_VALUES)
        read = shape_reader.reader(op, tuple(shape), "fp16")(*shape.values())
        try:
            values = check_shape(op, shape, "fp16")
        except QueryError:
            assert read is None
            continue
        if read or is_plain:
            numbers = as_numbers(op, values)
            assert repr(read[0]) == repr(values)
            assert (list(read[1]), read[2]) == (numbers, op.variant(op.named(numbers)))


@pytest.mark.parametrize(
    "query",
    [
        GEMM,
        GEMM | {"N": 4097},
        GEMM | {"M": 2**24},
        GEMM | {"gpu": "T4", "M": 32768, "N": 65536, "K": 65536},
        {"op": "all_reduce", "gpu": "H100", "numel": 4096, "gpus": 2},
    ],
)
def test_a_repeated_call_has_a_tables_notes_in_a_list_of_its_own(query):
    [expected] = latpred.predict_many(pd.DataFrame([query]), notes=True)["notes"]
    latpred.predict(**query).notes.append("mine")
    assert tuple(latpred.predict(**query).notes) == expected


def assert_fast_equals_plain(monkeypatch, table):
    """To the last bit, against a predictor with no shortcut and no machine code."""
    calls = table.to_dict("records")
    predictor = latpred.load()
    predictor.predict_many(table)  # compiles, so that no single call runs in Python
    quick = [predictor.predict(**call) for call in calls]

    monkeypatch.setattr(fast, "CompiledEvaluator", InterpretedSingles)
    selector = selector_of(latpred.load())
    for call, answer in zip(calls, quick, strict=True):
        op, gpu, backend = call.pop("op"), call.pop("gpu"), call.pop("backend", None)
        assert answer == predict_plainly(selector, op, gpu, None, backend, "cold", call)
        assert answer == predict_on_gpu(predictor, resolve_gpu(gpu))(
            op, answer.dtype, backend, call
        )
    return quick


class InterpretedSingles(fast.CompiledEvaluator):
    """A calibration is fitted on a table, whose last digits would differ in numpy."""

    one = Evaluator.one


@pytest.mark.parametrize("op", OPS)
def test_fast_and_plain_give_the_same_answers(op, monkeypatch):
    what_if = latpred.GpuSpec(
        id="next", sms=200, mem_bw_gbs=9000, l2_mb=150, fp32_tflops=120, bf16_tflops=3000
    )
    table = random_queries(op, 30, seed=5, gpus=["H100", "A10", what_if])
    if OPS[op].kind == "collective":
        table["link_gbs"] = [0, 20, 400] * 10
    assert_fast_equals_plain(monkeypatch, table)


@pytest.mark.parametrize("op", ["gemm", "attention"])
def test_fast_and_plain_agree_on_measurements_and_calibrations(op, monkeypatch, cli):
    table = random_queries(op, 80, seed=6, gpus=["A10"]).assign(backend="vllm")
    if op == "gemm":
        table["N"] += np.arange(len(table)) % 4 == 0  # unaligned, for the note on padding
    times_ms = latpred.predict_many(table)["gpu_time_ms"]
    store.append(table.assign(gpu_time_ms=1.5 * times_ms).nsmallest(30, "gpu_time_ms")[::2])
    assert cli("calibrate", "--gpu", "A10", "--force")[0] == 0
    kinds = {(each.source, each.support) for each in assert_fast_equals_plain(monkeypatch, table)}
    assert kinds == {("measured", "seen"), ("model", "calibrated"), ("model", "unseen")}


def test_a_shortcut_takes_any_spelling_and_refuses_what_the_plain_path_does():
    expected = latpred.predict(**GEMM)
    assert latpred.predict(**GEMM | {"M": np.int64(77), "N": "4096", "K": 4096.0}) == expected
    with pytest.raises(QueryError, match="M=0 must be a whole number"):
        latpred.predict(**GEMM | {"M": 0})


def store_gemm():
    store.append(schema.check_measurements(pd.DataFrame([GEMM | {"gpu_time_ms": 0.5}])))


@pytest.fixture
def clock(monkeypatch):
    """The time as the shortcuts see it, which only the test moves."""
    now_s = [100.0]
    monkeypatch.setattr(shortcuts, "perf_counter", lambda: now_s[0])
    shortcuts._check_at_next_call()
    yield now_s
    shortcuts._check_at_next_call()


def test_calls_that_are_few_or_far_apart_see_a_new_measurement_at_once(home, clock):
    for _ in range(50):
        clock[0] += 0.001
        latpred.predict(**GEMM)
    for _ in range(5):
        latpred.predict(**GEMM)
    store_gemm()
    assert latpred.predict(**GEMM).gpu_time_ms == 0.5


def test_a_tight_loop_sees_a_new_measurement_within_half_a_millisecond(home, clock):
    for _ in range(50):
        latpred.predict(**GEMM)
    store_gemm()
    clock[0] += 0.000501
    assert latpred.predict(**GEMM).gpu_time_ms == 0.5


def test_a_tight_loop_follows_the_environment_at_once(home, clock, monkeypatch, tmp_path):
    store_gemm()
    assert {latpred.predict(**GEMM).source for _ in range(50)} == {"measured"}
    monkeypatch.setenv("LATPRED_HOME", str(tmp_path / "another"))
    assert {latpred.predict(**GEMM).source for _ in range(50)} == {"model"}
    monkeypatch.setenv("LATPRED_MODEL", str(tmp_path / "absent"))
    with pytest.raises(latpred.LatpredError, match="absent"):
        latpred.predict(**GEMM)


def test_a_measurement_is_still_found_once_the_keys_are_held_in_memory(home):
    store_gemm()
    assert {latpred.predict(**GEMM | {"M": m}).source for m in range(100, 500)} == {"model"}
    assert latpred.predict(**GEMM, bias=False).gpu_time_ms == 0.5
