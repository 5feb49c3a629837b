"""The schedule of a whole step: every stage's passes in the order of 1F1B, and then its update.

A stage runs some forward passes ahead, then one forward and one backward in each tick, and at last
the backward passes that are left. With virtual stages it turns to its next chunk after every `pp`
micro-batches, as in Megatron's interleaved schedule. One GPU alone is a pipeline of one stage.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from latpred.core.locks import cached_property
from latpred.schedule import network
from latpred.schedule.kernel import Kernel
from latpred.schedule.launches import (
    COMMUNICATION,
    After,
    Block,
    Launch,
    Repeat,
    Schedule,
    Stream,
    Wait,
)
from latpred.workloads.training.data_parallel import DATA, Exchanges, Replicas, gradient_bytes
from latpred.workloads.training.layout import TrainingLayout
from latpred.workloads.training.stages import Chunk, Stages
from latpred.workloads.training.tape import Launches, collective, communicate
from latpred.workloads.training.update import Update, update_of

# Receives that do not hold up the compute stream, forward and backward.
_RECEIVES = Stream("pipeline forward"), Stream("pipeline backward")


class Pass(NamedTuple):
    backward: bool
    chunk: int
    micro_batch: int


class Order:
    """Which passes each stage runs in each tick. A pass needs only those of earlier ticks, or in a
    pipeline that is not interleaved a later stage's of the same tick."""

    def __init__(self, layout: TrainingLayout) -> None:
        self._pp, self._virtual = layout.pp, layout.virtual_stages
        self._passes = layout.grad_accum * self._virtual  # of each kind, on each stage
        self._is_interleaved = self._virtual > 1
        # The ticks after which the pattern repeats.
        self.period = layout.chunks if self._is_interleaved else 1
        self.ticks = range(-self._lead(0), self._passes + self._lag(0))
        # Those in which no stage has a step's first micro-batch or its last.
        self.steady = range(self._lag(0) + self.period, self._passes - self._lead(0) - self.period)

    def _lead(self, stage: int) -> int:
        return self._pp * self._virtual - 1 - stage

    def _lag(self, stage: int) -> int:
        return (self._pp - 1 - stage) * self._is_interleaved

    def passes(self, stage: int, tick: int) -> Iterator[Pass]:
        for backward, number in (
            (False, tick + self._lead(stage)),
            (True, tick - self._lag(stage)),
        ):
            if 0 <= number < self._passes:
                group, place = divmod(number, self._pp * self._virtual)
                turn, member = divmod(place, self._pp)
                turn = self._virtual - 1 - turn if backward else turn
                yield Pass(backward, turn * self._pp + stage, group * self._pp + member)


@functools.lru_cache(maxsize=4096)
def under_way(
    pp: int, virtual_stages: int, grad_accum: int, stage: int
) -> frozenset[tuple[int, tuple[int, ...]]]:
    """As each backward pass of a stage starts: which of its chunks that is for, and how many other
    micro-batches each of them has saved activations for."""
    order = Order(TrainingLayout(pp=pp, virtual_stages=virtual_stages, grad_accum=grad_accum))
    waiting, moments = [0] * virtual_stages, set()
    # Once the backward passes have gone round, the pattern repeats.
    for tick in range(order.ticks.start, min(order.steady.start + order.period, order.ticks.stop)):
        for backward, chunk, _ in order.passes(stage, tick):
            waiting[chunk // pp] += -1 if backward else 1
            if backward:
                moments.add((chunk // pp, tuple(waiting)))
    return frozenset(moments)


class StepSchedule:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.recipe, self.layout = stages, stages.recipe, stages.layout
        self.replicas, self.order = Replicas(self.recipe, self.layout), Order(self.layout)
        self._overlaps_sends = (
            self.recipe.framework.overlaps_sends or self.layout.virtual_stages > 1
        )
        # Passes that are alike share one body, which is then played once.
        self._body = functools.cache(self._make_body)
        self._placed = functools.cache(self._place)
        self._receive = functools.cache(self._make_receive)
        self.update = functools.cache(self._make_update)

    def _make_update(self, stage: int) -> Update:
        return update_of(self.replicas, self.stages.weights_of(stage))

    @cached_property
    def whole(self) -> Schedule[Kernel]:
        ticks, steady, period = self.order.ticks, self.order.steady, self.order.period
        stages = range(self.layout.pp)
        passes = [x for at in range(self.layout.chunks) for x in self._gather(at, at % len(stages))]
        if rounds := len(steady) // period:
            passes += self._ticks(range(ticks.start, steady.start))
            passes.append(Repeat(rounds, self._ticks(steady[:period])))
            passes += self._ticks(range(steady.start + rounds * period, ticks.stop))
        else:
            passes += self._ticks(ticks)
        # Clipping needs the norm of every stage's gradients.
        reduced = tuple(f"stage {stage} has reduced" for stage in stages)
        for stage in stages:
            passes.append(
                Block(self._reduce(stage), stage, (DATA._replace(rank=stage),), reduced[stage])
            )
        return passes + [Block(self._ending(stage), stage, reduced) for stage in stages]

    def of_stage(self, stage: int) -> Schedule[Kernel]:
        """All that one stage launches, as if it never waited for another."""
        items: Launches = []
        last = self.layout.grad_accum - 1
        # The first micro-batch, those between, and the last, with how many there are of each.
        alike = [(0, 1), (1, last - 1), (last, 1)] if last else [(0, 1)]
        for chunk in range(stage, self.layout.chunks, self.layout.pp):
            items += self._gather(chunk, 0)
            for backward in (False, True):
                for micro_batch, count in alike:
                    exchanges = self._exchanges(Pass(backward, chunk, micro_batch))
                    body = self._body(backward, self.stages.chunks[chunk], exchanges, None)
                    receive = self._receive(backward, chunk)
                    items.append(Repeat(count, [*filter(None, [receive]), Block(body)]))
        return [*items, *self._reduce(stage), *self._ending(stage)]

    def _ticks(self, ticks: Iterable[int]) -> Launches:
        """The last stage goes first, so that each reads its neighbour's event before it recurs."""
        items: Launches = []
        stages = range(self.layout.pp)[::-1]
        # An event names one of the micro-batches that are at a chunk's door together.
        slots = self.layout.pp if self.layout.virtual_stages > 1 else 1
        for tick in ticks:
            for stage in stages:
                for each in self.order.passes(stage, tick):
                    backward, chunk, micro_batch = each
                    items += self._placed(
                        backward, chunk, micro_batch % slots, self._exchanges(each)
                    )
        return items

    def _exchanges(self, each: Pass) -> Exchanges:
        is_first, is_last = each.micro_batch == 0, each.micro_batch == self.layout.grad_accum - 1
        return self.replicas.exchanges(backward=each.backward, is_first=is_first, is_last=is_last)

    def _place(self, backward: bool, chunk: int, slot: int, exchanges: Exchanges) -> Launches:
        """A pass on its stage, after the neighbour's that it needs."""
        stage, pieces = chunk % self.layout.pp, self.stages.chunks[chunk]
        name = "backward" if backward else "forward"
        event, items = f"{name} {chunk} {slot}", list[Launch[Kernel]]()
        after: After = ()
        if receive := self._receive(backward, chunk):
            after = (f"{name} {chunk + 1 if backward else chunk - 1} {slot}",)
            if self._overlaps_sends:
                stream = _RECEIVES[backward]._replace(rank=stage)
                items, after = [receive._replace(stream=stream, after=after)], (stream,)
                receive = None
        if self.replicas.gathers_ahead and not backward:
            after += (f"gathered {chunk}",)
        if exchanges.reduces and self.layout.zero < 2:
            # Only the update waits for these reductions, so they are not in the pass's block.
            return [
                *items,
                Block(self._blocking(receive), stage, after),
                *self.replicas.backward_pass(pieces, exchanges, stage),
                Block((), stage, (), event),
            ]
        return [
            *items,
            Block(self._body(backward, pieces, exchanges, receive), stage, after, event),
        ]

    def _make_body(
        self, backward: bool, pieces: Chunk, exchanges: Exchanges, receive: Launch[Kernel] | None
    ) -> Launches:
        walk = self.replicas.backward_pass if backward else self.replicas.forward_pass
        return [*self._blocking(receive), *walk(pieces, exchanges)]

    @staticmethod
    def _blocking(receive: Launch[Kernel] | None) -> Launches:
        """The host waits for it too, and so loses its lead."""
        return [receive, Wait(after=(COMMUNICATION,))] if receive else []

    def _make_receive(self, backward: bool, chunk: int) -> Launch[Kernel] | None:
        """The hidden state from the chunk before, or its gradient from the one after."""
        layout, sender = self.layout, chunk + 1 if backward else chunk - 1
        if not 0 <= sender < layout.chunks:
            return None
        numel = layout.micro_batch * self.recipe.seq // layout.cp * self.recipe.model.hidden
        numel //= layout.tp if layout.splits_sequence else 1
        ranks = layout.stage_ranks(sender % layout.pp, chunk % layout.pp)
        return communicate(network.send("pipeline_send", self.recipe.dtype, numel), ranks)

    def _gather(self, chunk: int, rank: int) -> Launches:
        if not self.replicas.gathers_ahead:
            return []
        weights = ((x, 1) for piece in self.stages.chunks[chunk] for x in piece.weights)
        return [x._replace(event=f"gathered {chunk}") for x in self.replicas.gather(weights, rank)]

    def _reduce(self, stage: int) -> Launches:
        """What is left of the gradients' exchange after the last pass."""
        layout, items = self.layout, list[Launch[Kernel]]()
        if not self.replicas.overlaps:
            items += self.replicas.reduce(self.stages.weights_of(stage).items())
        table = self.stages.pieces[0].weights[0]
        if self.recipe.model.style.tied and layout.pp > 1 and stage in (0, layout.pp - 1):
            ends = layout.stage_ranks(0, layout.pp - 1)
            whole_bytes = gradient_bytes(self.recipe, table)
            items += collective(
                "tied_reduce", "all_reduce", self.recipe.dtype, whole_bytes, ends, DATA
            )
        return list(items)

    def _ending(self, stage: int) -> Launches:
        items = list(self.update(stage).launches)
        if self.layout.zero and not self.replicas.overlaps:
            items += self.replicas.gather(self.stages.weights_of(stage).items())
        return items
