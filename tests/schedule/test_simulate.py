"""The simulator, against schedules worked out by hand. A kernel here is its own time in ms."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latpred.schedule.folding import RepeatedPattern, find_folds, repeat_folds
from latpred.schedule.launches import COMMUNICATION, COMPUTE, Launch, Repeat, Stream, Wait
from latpred.schedule.simulate import is_host_bound, simulate

COPIES = Stream("copies")


def wall(schedule, launch_ms=0.0):
    return simulate(schedule, float, launch_ms).wall_ms


def spans(schedule, launch_ms=0.0):
    seen = []
    simulate(schedule, float, launch_ms, watch=seen.append)
    return [(span.start_ms, span.end_ms) for span in seen]


def test_a_stream_runs_its_kernels_in_turn():
    assert spans([Launch(2), Launch(3, gap_ms=1)]) == [(0, 2), (3, 6)]
    assert wall([]) == 0


def test_streams_overlap():
    schedule = [Launch(5), Launch(3, COMMUNICATION), Launch(4, COMMUNICATION), Launch(1)]
    assert spans(schedule) == [(0, 5), (0, 3), (3, 7), (5, 6)]
    assert wall(schedule) == 7


def test_a_launch_waits_for_what_another_stream_has_been_given_so_far():
    schedule = [
        Launch(4),
        Launch(3, COMMUNICATION, after=(COMPUTE,)),
        Launch(2),  # given later, so the collective does not wait for it
        Launch(1, after=(COMMUNICATION,)),
    ]
    assert spans(schedule) == [(0, 4), (4, 7), (4, 6), (7, 8)]


def test_a_launch_waits_for_an_event_and_not_for_the_rest_of_its_stream():
    schedule = [Launch(2, COPIES, event="first"), Launch(9, COPIES), Launch(1, after=("first",))]
    assert spans(schedule)[-1] == (2, 3)


@pytest.mark.parametrize(("reduce_ms", "expected"), [(2, 10 * 3 + 2), (5, 3 + 10 * 5)])
def test_a_gradients_all_reduce_hides_behind_the_next_layer_unless_it_is_longer(
    reduce_ms, expected
):
    layer = [Launch(3), Launch(reduce_ms, COMMUNICATION, after=(COMPUTE,))]
    assert wall([Repeat(10, layer), Launch(1, after=(COMMUNICATION,))]) == expected + 1


def test_a_quick_host_delays_only_the_first_kernel():
    schedule = [Repeat(100, [Launch(3, host_cost=1)])]
    assert wall(schedule, launch_ms=2) == 2 + 300
    assert not is_host_bound(schedule, float, 302)


def test_a_host_that_falls_behind_uses_up_its_lead_first():
    # The host queues at 2, 4, 6, ... The long kernel ends at 12, and the short ones then end at 13,
    # 14, ..., until the tenth, which is queued at 22 and so is the first to wait.
    schedule = [Launch(10, host_cost=1), Repeat(12, [Launch(1, host_cost=1)])]
    assert [end for _, end in spans(schedule, 2)] == [12, *range(13, 22), 23, 25, 27]
    assert wall(schedule, launch_ms=2) == 27
    assert is_host_bound(schedule, float, 27)


def test_a_host_that_reads_a_value_back_loses_its_lead():
    ahead = [Launch(10, host_cost=1), Launch(1, host_cost=3)]
    assert wall(ahead, launch_ms=1) == 12
    assert wall([ahead[0], Wait(after=(COMPUTE,)), ahead[1]], launch_ms=1) == 11 + 3 + 1


def test_each_rank_has_a_host_of_its_own():
    schedule = [Launch(1, Stream("compute", rank), host_cost=5) for rank in range(3)]
    assert spans(schedule, launch_ms=1) == [(5, 6)] * 3


def through(stages_ms, name):
    """One micro-batch's way along (rank, ms) pairs."""
    return [
        Launch(ms, Stream("compute", rank), after=(f"{name}{at - 1}",), event=f"{name}{at}")
        for at, (rank, ms) in enumerate(stages_ms)
    ]


@pytest.mark.parametrize(("stages", "micro_batches"), [(4, 1), (4, 8), (8, 1000), (1, 5)])
def test_a_pipelines_bubble_is_one_micro_batch_for_each_further_stage(stages, micro_batches):
    forward = through([(rank, 1) for rank in range(stages)], "forward")
    backward = through([(rank, 2) for rank in reversed(range(stages))], "backward")
    gpipe = [Repeat(micro_batches, forward), Repeat(micro_batches, backward)]
    assert wall(gpipe) == (micro_batches + stages - 1) * (1 + 2)


def test_the_slowest_stage_sets_a_pipelines_pace():
    assert wall([Repeat(10, through([(0, 1), (1, 4), (2, 2)], "x"))]) == 1 + 10 * 4 + 2


def test_one_forward_one_backward_on_two_stages():
    first, last = Stream("compute", 0), Stream("compute", 1)

    def on_last(n):
        return [Launch(1, last, after=(f"f{n}",)), Launch(2, last, event=f"b{n}")]

    schedule = [
        Launch(1, first, event="f0"),
        Launch(1, first, event="f1"),
        *on_last(0),
        Launch(2, first, after=("b0",)),
        Launch(1, first, event="f2"),
        *on_last(1),
        Launch(2, first, after=("b1",)),
        *on_last(2),
        Launch(2, first, after=("b2",)),
    ]
    ends = [1, 2, 2, 4, 6, 7, 5, 7, 9, 8, 10, 12]
    assert [end for _, end in spans(schedule)] == ends


def test_repeats_are_not_played_one_by_one():
    asked = []
    schedule = [Repeat(10**4, [Repeat(10**5, [Launch(2, host_cost=1)]), Wait(after=(COMPUTE,))])]
    played = simulate(schedule, lambda ms: asked.append(ms) or ms, launch_ms=1)
    assert played.wall_ms == 10**4 * (1 + 2 * 10**5)
    assert len(asked) < 50


STREAMS = st.sampled_from([COMPUTE, COMMUNICATION, Stream("compute", 1)])
EVENTS = st.sampled_from(["a", "b"])
AFTER = st.lists(STREAMS | EVENTS, max_size=2).map(tuple)
MS = st.sampled_from([0, 0.1, 1, 3, 40])
SM_SHARES = st.sampled_from([0, 0.2])
ITEMS = st.builds(Launch, MS, STREAMS, AFTER, MS, MS, st.none() | EVENTS, SM_SHARES) | st.builds(
    Wait, AFTER, MS, st.none() | EVENTS, st.integers(0, 1)
)
SCHEDULES = st.recursive(
    st.lists(ITEMS, max_size=4),
    lambda inner: st.lists(ITEMS | st.builds(Repeat, st.integers(0, 20), inner), max_size=4),
    max_leaves=3,
)


def written_out(schedule):
    return [
        each
        for item in schedule
        for each in (written_out(item.body) * item.times if isinstance(item, Repeat) else [item])
    ]


@settings(max_examples=400)
@given(SCHEDULES, MS)
def test_a_folded_schedule_plays_as_the_same_one_written_out(schedule, launch_ms):
    folded, plain = (
        simulate(x, float, launch_ms).clocks for x in (schedule, written_out(schedule))
    )
    assert dict(folded) == pytest.approx(dict(plain))


@given(SCHEDULES, MS)
def test_slower_kernels_or_a_slower_host_never_shorten_a_schedule(schedule, launch_ms):
    as_it_is = wall(schedule, launch_ms) * (1 - 1e-9)
    assert wall(schedule, launch_ms + 1) >= as_it_is
    assert simulate(schedule, lambda ms: 2 * ms, launch_ms).wall_ms >= as_it_is


def test_layers_fold_by_their_pattern():
    assert find_folds([0] * 3 + [1] * 58) == [RepeatedPattern(3, 0), RepeatedPattern(58, 1)]
    assert find_folds(([0] * 5 + [1]) * 10 + [0, 0]) == [
        RepeatedPattern(10, [RepeatedPattern(5, 0), RepeatedPattern(1, 1)]),
        RepeatedPattern(2, 0),
    ]


@given(st.lists(st.integers(0, 2), max_size=40))
def test_folded_layers_keep_their_order(kinds):
    schedule = repeat_folds(find_folds(kinds), [[Launch(kind)] for kind in range(3)])
    assert [launch.kernel for launch in written_out(schedule)] == kinds
