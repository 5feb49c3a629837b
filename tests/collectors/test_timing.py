"""Reading the profiler's events, and deciding when to stop sampling."""

import gzip
import itertools
import json
import random

import pytest

from latpred.collectors.timing import sampling, trace
from latpred.collectors.timing.sampling import Clock, Samples
from latpred.measurements.profiler import events as kineto


def real_events(shared, name):
    with gzip.open(shared / "files" / "torch_trace" / f"{name}.json.gz") as file:
        return json.load(file)["traceEvents"]


def operator(events, number):
    ops = (event for event in events if kineto.event_kind(event) == "op")
    return next(op for op in ops if kineto.external_id(op["args"]) == number)


@pytest.mark.parametrize(
    ("name", "answers_us"),
    [
        ("h100_bert_small", {49: 5.824, 30: 3.263, 79: 10.08}),
        ("b200_vllm_eager", {253: 7.904, 4798: 33.504}),
        ("kineto_2021_resnet50", {21717: 33, 22071: 28, 22076: 20}),
        ("mi300x_torch_compile", {7: 597.526, 10: 3683.509}),
    ],
)
def test_real_traces_give_each_ops_known_kernel_time(shared, name, answers_us):
    events = real_events(shared, name)
    for number, expected_us in answers_us.items():
        [kernels], _ = trace.kernels_by_span(events, [operator(events, number)])
        assert sum(kernel.duration_us for kernel in kernels) == pytest.approx(expected_us)


def test_a_real_traces_marked_calls_become_samples(shared):
    events = real_events(shared, "h100_bert_small")
    first = operator(events, 49)
    same = [e for e in events if e.get("name") == first["name"]]
    same = [e for e in same if e["args"]["Input Dims"] == first["args"]["Input Dims"]]
    marks = [event | {"cat": "user_annotation", "name": "call"} for event in same]
    [batch] = trace.read_samples(events + marks, ["call"])
    assert len(batch.times_ms) == 17
    assert sorted(batch.times_ms)[8] == pytest.approx(0.005792)
    assert (batch.kernels[0]["grid"], batch.kernels[0]["registers"]) == ((40, 2, 1), 88)


def test_a_real_annotation_is_counted_once(shared):
    events = real_events(shared, "h100_bert_small")
    [batch] = trace.read_samples(events, ["ProfilerStep#6"])
    on_device = ("kernel", "gpu_memset", "gpu_memcpy")
    total_us = sum(event["dur"] for event in events if event.get("cat") in on_device)
    assert len(batch.kernels) == 61  # of which one is no kernel
    assert batch.times_ms == [pytest.approx(total_us / 1e3)]


def made_up(calls, launches=True, external=False):
    events, numbers = [], itertools.count(1)
    for at, kernels in enumerate(calls):
        span = {"External id": 1000 + at}
        events.append(
            {"cat": "user_annotation", "name": "call", "ts": 100 * at, "dur": 50, "args": span}
        )
        for name, duration_us in kernels.items():
            args = {"correlation": next(numbers)}
            if launches or name == "a":
                events.append({"cat": "cuda_driver", "ts": 100 * at + 1, "dur": 1, "args": args})
            args = args | span if external else args
            events.append(
                {"cat": "kernel", "name": name, "ts": 9e3 + at, "dur": duration_us, "args": args}
            )
    return events


def test_a_call_that_lost_a_kernel_is_dropped_and_not_taken_for_fast():
    whole = {"a": 3, "b": 4}
    events = made_up([whole, {"a": 3}, whole, {"a": 3, "b": 0}, whole])
    assert trace.read_samples(events, ["call"])[0].times_ms == [0.007] * 3


def test_the_external_id_stands_in_for_a_missing_launch():
    events = made_up([{"a": 3, "b": 4}] * 3, launches=False, external=True)
    assert trace.read_samples(events, ["call"])[0].times_ms == [0.007] * 3


@pytest.mark.parametrize(
    "events",
    [
        [],
        made_up([{}, {}, {}]),
        made_up([{"a": 1}, {}, {}]),
        made_up([{"a": 3, "b": 4}] * 3, launches=False),
    ],
)
def test_a_trace_that_cannot_be_trusted_is_refused(events):
    assert trace.read_samples(events, ["call"]) == [None]


def labelled(events, labels):
    """The made-up events, with one of `labels` for each call in turn."""
    names = iter(labels)
    return [e | {"name": next(names)} if e["cat"] == "user_annotation" else e for e in events]


def test_each_shape_gets_its_own_samples_in_whatever_order_the_trace_lists_them():
    calls = [{"a": 3}, {"a": 5}, {"set": 1, "b": 7}, {"set": 2, "b": 7}, {"refused": 9}, {"c": 4}]
    events = labelled(made_up(calls), "xxyy-z")
    random.Random(0).shuffle(events)
    for event in events:  # b runs after the kernel that shares its call
        event["ts"] += 0.5 * (event.get("name") == "b")
    first, second, third = trace.read_samples(events, "xyz")
    assert (first.times_ms, second.times_ms) == ([0.003, 0.005], [0.008, 0.009])
    assert [kernel["name"] for kernel in third.kernels] == ["c"]


def test_a_lost_kernel_costs_its_sample_or_its_shape_and_no_other():
    whole = {"a": 3, "b": 4}
    events = made_up([whole, {"a": 3}, whole, {}, {}, whole, whole, whole, whole])
    first, second, third = trace.read_samples(labelled(events, "xxxyyyzzz"), "xyz")
    assert (first.times_ms, second, third.times_ms) == ([0.007] * 2, None, [0.007] * 3)


def test_a_shape_whose_kernel_has_no_launch_cannot_hide_in_a_large_batch():
    events = made_up([{"a": 3, "b": 4}] * 3 + [{"a": 3}] * 6, launches=False)
    assert trace.read_samples(labelled(events, "xxxyyyzzz"), "xyz")[0] is None


def test_a_kernel_without_a_launch_costs_only_the_shapes_that_it_may_belong_to():
    events = made_up([{"a": 3}] * 3 + [{"a": 3, "b": 4}] * 3 + [{"a": 3}] * 3, launches=False)
    first, second, third = trace.read_samples(labelled(events, "xxxyyyzzz"), "xyz")
    assert (first.times_ms, second, third.times_ms) == ([0.003] * 3, None, [0.003] * 3)


def run(batches, seconds_each=0.0):
    pauses, ticks = [], itertools.count()
    take, now = iter(batches).__next__, lambda: next(ticks) * seconds_each
    detail = sampling.sample_until_stable(take, now, pauses.append)
    return detail["median_ms"], detail, pauses


def test_steady_samples_stop_early_whatever_one_outlier_says():
    time_ms, detail, _ = run([Samples([1.0] * 9 + [50.0]), Samples([1.0] * 10), None])
    assert (time_ms, len(detail["samples_ms"]), detail["flags"]) == (1.0, 20, [])
    assert (detail["p10_ms"], detail["p90_ms"]) == (1.0, 1.0)


def test_scattered_samples_are_repeated_to_a_limit_and_flagged():
    draw = random.Random(0).uniform
    batches = [Samples([draw(1, 9) for _ in range(10)]) for _ in range(99)]
    _, detail, _ = run(batches)
    assert (len(detail["samples_ms"]), detail["flags"]) == (200, ["noisy"])
    assert len(run(batches, seconds_each=0.2)[1]["samples_ms"]) == 30


def test_a_passing_slowdown_is_waited_out():
    slow, fast = Samples([2.0] * 5, Clock(900, 1980, ())), Samples([1.0] * 5, Clock(1980, 1980, ()))
    time_ms, detail, pauses = run([slow, slow, fast, fast])
    assert (time_ms, detail["flags"], detail["discarded_samples"]) == (1.0, [], 10)
    assert pauses[0] < pauses[1]


def test_a_power_limit_is_recorded_as_the_cards_normal_state():
    _, detail, pauses = run([Samples([1.0] * 5, Clock(900, 1590, ("power_cap",)))] * 2)
    assert (pauses, detail["flags"], detail["throttle_reasons"]) == ([], [], ["power_cap"])
