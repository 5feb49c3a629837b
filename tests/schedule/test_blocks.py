"""Blocks and `sm_share`, against schedules worked out by hand. A kernel is its own time in ms."""

import random

from latpred.schedule.launches import (
    COMMUNICATION,
    COMPUTE,
    Block,
    Launch,
    Repeat,
    Stream,
    Wait,
    count_kernels,
    counted,
    map_kernels,
)
from latpred.schedule.simulate import simulate

COPIES = Stream("copies")


def watched(schedule, launch_ms=0.0):
    seen = []
    return simulate(schedule, float, launch_ms, watch=seen.append), seen


def wall(schedule, launch_ms=0.0):
    folded_ms = simulate(schedule, float, launch_ms).wall_ms
    assert folded_ms == watched(schedule, launch_ms)[0].wall_ms
    return folded_ms


def spans(schedule, launch_ms=0.0):
    return [(span.start_ms, span.end_ms) for span in watched(schedule, launch_ms)[1]]


def test_every_stream_of_a_block_starts_after_compute_which_then_waits_for_them_all():
    schedule = [Launch(4), Block([Launch(1), Launch(5, COMMUNICATION)]), Launch(2)]
    assert spans(schedule) == [(0, 4), (4, 5), (4, 9), (9, 11)]
    assert wall(schedule) == 11


def test_a_block_waits_for_another_stream_only_if_it_says_so():
    copy, body = Launch(7, COPIES), [Launch(2)]
    assert wall([copy, Block(body)]) == 7
    assert wall([copy, Block(body, after=(COPIES,))]) == 9


def test_a_blocks_events_are_its_own():
    outer = Launch(9, COPIES, event="done")
    assert spans([outer, Block([Launch(1, after=("done",))])])[-1] == (0, 1)
    inner = Block([Launch(3, event="done")])
    assert spans([inner, Launch(1, COPIES, after=("done",))])[-1] == (0, 1)


def test_an_empty_block_holds_up_compute_or_marks_where_it_stands():
    assert spans([Launch(6, COPIES), Block(after=(COPIES,)), Launch(1)])[-1] == (6, 7)
    marked = [Launch(2), Block(event="here"), Launch(5), Launch(1, COPIES, after=("here",))]
    assert spans(marked)[-1] == (2, 3)


def test_one_body_serves_every_stage_of_a_pipeline():
    body = [Launch(3)]
    stages = [Block(body, rank, after=(rank - 1,), event=rank) for rank in range(4)]
    assert wall([Repeat(10, stages)]) == 3 * (10 + 4 - 1)
    assert [x.launch.stream for x in watched(stages)[1]] == [Stream("compute", x) for x in range(4)]


def test_each_rank_has_a_host_of_its_own():
    body = [Repeat(5, [Launch(1, host_cost=1)])]
    assert wall([Block(body, 0), Block(body, 1)], launch_ms=2) == 5 * 2 + 1
    assert wall([Block(body, 0), Block(body, 0)], launch_ms=2) == 10 * 2 + 1


def test_the_host_keeps_its_lead_through_a_block_unless_it_waits_there():
    first, last = Launch(20, host_cost=1), Launch(1, host_cost=1)
    assert wall([first, Block([last]), last], launch_ms=3) == 3 + 20 + 1 + 1
    waiting = Block([last, Wait(after=(COMPUTE,))])
    assert wall([first, waiting, last], launch_ms=3) == 3 + 20 + 1 + 3 + 1


def test_a_body_is_not_played_again_for_each_use():
    asked, body = [], [Launch(2)]
    played = simulate([Block(body)] * 1000, lambda kernel: asked.append(kernel) or kernel)
    assert played.wall_ms == 2000 and len(asked) <= 2


def test_bodies_that_come_and_go_are_not_taken_for_each_other():
    assert simulate((Block([Launch(ms)]) for ms in range(100)), float).wall_ms == 99 * 100 / 2


def test_launches_in_blocks_are_counted_on_their_rank_and_can_be_changed():
    schedule = [Repeat(3, [Block([Launch(2), Repeat(4, [Block([Launch(5, COPIES)])])], rank=1)])]
    found = [(launch.stream, times) for launch, times in counted(schedule)]
    assert found == [(Stream("compute", 1), 3), (Stream("copies", 1), 12)]
    assert count_kernels(map_kernels(schedule, lambda ms: 10 * ms)) == {20: 3, 50: 12}


def test_a_collective_slows_the_kernels_beside_it_by_its_share():
    reduce = Launch(8, COMMUNICATION, after=(COMPUTE,), sm_share=0.25)
    assert wall([Launch(3), reduce, Launch(10)]) == 3 + 10 + 8 * 0.25


def test_a_share_costs_nothing_where_compute_waits_anyway():
    reduce = Launch(8, COMMUNICATION, after=(COMPUTE,), sm_share=0.25)
    assert wall([Launch(3), reduce, Launch(10, after=(COMMUNICATION,))]) == 3 + 8 + 10


def test_a_share_is_taken_from_its_own_rank():
    reduce = Launch(8, Stream("communication", 1), sm_share=0.25)
    assert spans([reduce, Launch(10), Launch(10, Stream("compute", 1))])[1:] == [(0, 10), (2, 12)]


def test_a_share_is_taken_when_its_collective_runs_however_late_the_host_is():
    both = [Launch(8, COMMUNICATION, sm_share=0.25), Launch(10)]
    assert wall([Wait(host_cost=100), Block(both)], launch_ms=1) == 100 + 10 + 8 * 0.25


def random_schedule(rng, depth=0):
    """In whole numbers and quarters, so that every sum is exact."""
    items = []
    for _ in range(rng.randint(1, 4)):
        after = tuple(rng.sample([COMPUTE, COMMUNICATION, COPIES, "a", "b"], rng.randint(0, 2)))
        event, (ms, host_cost, times) = rng.choice([None, "a", "b"]), rng.choices(range(7), k=3)
        kind = rng.choice([Launch, Launch, Launch, Wait, *[Block, Block, Repeat] * (depth < 2)])
        if kind is Launch:
            stream = rng.choice([COMPUTE, COMMUNICATION, COPIES])
            share = 0 if stream == COMPUTE else rng.choice([0, 0.25])
            items.append(Launch(ms, stream, after, host_cost, rng.randint(0, 1), event, share))
        elif kind is Wait:
            items.append(Wait(after, host_cost, event))
        elif kind is Block:
            rank = 0 if depth else rng.randint(0, 1)
            items.append(Block(random_schedule(rng, depth + 1), rank, after, event))
        else:
            items.append(Repeat(times, random_schedule(rng, depth + 1)))
    return items


def test_a_folded_schedule_ends_as_the_same_one_watched():
    for rng in map(random.Random, range(150)):
        schedule, launch_ms = [Repeat(13, random_schedule(rng))], rng.choice([0, 1, 4])
        played, seen = watched(schedule, launch_ms)
        assert simulate(schedule, float, launch_ms) == played, (schedule, launch_ms)
        assert len(seen) == sum(times for _, times in counted(schedule))
