"""Which primitives share a kernel, and which values reach memory, after TorchInductor's rules.

A map is inlined into whatever reads it, in the backward pass too, unless a library needs its
result or computing it again would read more than storing it does. What is left is stored, and
loops of one size that share data and wait for the same library calls become one kernel.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from scipy.cluster.hierarchy import DisjointSet

from latpred.workloads.torch.graph import BACKWARD, Graph, Node, first_value
from latpred.workloads.torch.primitives import Decomposer, Kind, Primitive, Reads

_MOST_INLINED_READS = 4  # for a value with several users: Inductor's realize_reads_threshold
_CHEAP_EXCESS = 1.1  # reading this much more, for statistics and weights, still counts as no more
_CACHED_ROW_NUMEL = 16384  # a wider row is out of the cache by the time it is read again


@dataclasses.dataclass(frozen=True)
class Fused:
    """One kernel, or one call to a library."""

    members: list[Primitive]
    bytes_in: int
    bytes_out: int


@dataclasses.dataclass(frozen=True)
class Plan:
    kernels: list[Fused]
    peak_bytes: int
    peak_gradient_bytes: int


def plan(graph: Graph, nodes: Sequence[Node]) -> Plan:
    decomposer = Decomposer(graph)
    primitives = decomposer.decompose(nodes)
    sizes, kept = decomposer.value_bytes, {decomposer.canonical(value) for value in graph.kept}
    stored = _without_dead(_inline(primitives, sizes, kept), kept)
    groups = _group(stored)
    readers = defaultdict(set)
    for at, group in enumerate(groups):
        for value in _values_read(group):
            readers[value].add(at)
    kernels, written = [], []
    for at, group in enumerate(groups):
        own = {value for member in group for value in member.writes}
        is_library = group[0].kind is Kind.LIBRARY
        written.append({v for v in own if is_library or v in kept or readers[v] - {at}})
        bytes_out = sum(sizes[value] for value in written[-1])
        kernels.append(Fused(group, _bytes_in(group, own, sizes), bytes_out))

    # Each value lives from the kernel that writes it to the last that reads it.
    made = {decomposer.canonical(write.value) for node in nodes for write in node.writes}
    origins = {value: first_value(value, graph.overwrites) for value in made | kept}
    lasting = {origins[value] for value in kept} - made  # weights, and state from earlier steps
    changes, gradients = [0] * (len(groups) + 1), [0] * (len(groups) + 1)
    alive: set[int] = set()
    for at, values in enumerate(written):
        for value in (value for value in values if origins.get(value) not in lasting):
            alive.add(value)
            replaced = graph.overwrites.get(value)
            if replaced in alive and max(readers[replaced], default=-1) == at:  # in place
                changes[at] -= sizes[replaced]
                changes[at + 1] += sizes[replaced]
            changes[at] += sizes[value]
            if value not in kept:
                changes[max(readers[value] | {at}) + 1] -= sizes[value]
            elif groups[at][0].node.phase == BACKWARD:
                gradients[at] += sizes[value]
    resident = graph.final_bytes - sum(sizes[x] for x in kept & made if origins[x] not in lasting)
    levels = list(accumulate(changes))
    return Plan(kernels, resident + max(levels), sum(gradients[: levels.index(max(levels)) + 1]))


def _inline(primitives: list[Primitive], sizes: list[int], kept: set[int]) -> list[Primitive]:
    """The primitives whose results are stored, each reading only stored values."""
    users: dict[int, list[Primitive]] = defaultdict(list)
    for primitive in primitives:
        for value in _values_read([primitive]):
            users[value].append(primitive)
    inlined: dict[int, Reads] = {}
    stored = []
    for primitive in primitives:
        reads: Reads = {}
        for (value, offset), size in primitive.reads.items():
            if value not in inlined:
                _merge(reads, {(value, offset): size})
                continue
            part = min(1.0, size / max(1, sizes[value]))
            _merge(reads, {(v, at + offset): n * part for (v, at), n in inlined[value].items()})
        expanded = primitive._replace(reads=reads)
        if primitive.kind is not Kind.MAP:
            stored.append(expanded)
            continue
        (value,) = primitive.writes
        if value in kept or _must_store(expanded, users[value], sizes):
            stored.append(expanded)
        else:
            inlined[value] = reads
    return stored


def _must_store(primitive: Primitive, users: list[Primitive], sizes: list[int]) -> bool:
    if primitive.random or any(user.kind is Kind.LIBRARY for user in users):
        return True
    near = sum(user.node.phase == primitive.node.phase for user in users)
    if near == len(users) == 1:
        return False
    if near > 1 and len(_values_read([primitive])) > _MOST_INLINED_READS:
        return True
    return _total(primitive.reads, sizes) > _CHEAP_EXCESS * sizes[primitive.writes[0]]


def _without_dead(stored: list[Primitive], kept: set[int]) -> list[Primitive]:
    """Library calls all stay: Inductor drops an unused one only where no graph break hides it."""
    needed, alive = set(kept), []
    for primitive in reversed(stored):
        if primitive.kind is Kind.LIBRARY or needed.intersection(primitive.writes):
            alive.append(primitive)
            needed |= _values_read([primitive])
    return alive[::-1]


def _group(stored: list[Primitive]) -> list[list[Primitive]]:
    """Only primitives with as many kernels before them are grouped, so none waits for itself."""
    together = DisjointSet(range(len(stored)))
    producers: dict[int, int] = {}  # of each value, as a place in `stored`
    depths: list[int] = []
    first_to_touch: dict[object, int] = {}
    for at, primitive in enumerate(stored):
        inputs = {producers[value] for value in _values_read([primitive]) if value in producers}
        if len(inputs) == 1 and _finishes(stored[only := min(inputs)], primitive):
            together.merge(at, only)
            producers.update(dict.fromkeys(primitive.writes, only))
            depths.append(depths[only])
            continue
        depth = max(
            (depths[i] + (not _can_follow(stored[i], primitive)) for i in inputs), default=0
        )
        producers.update(dict.fromkeys(primitive.writes, at))
        depths.append(depth)
        if primitive.kind is Kind.LIBRARY:
            continue
        loop = (primitive.node.phase, depth, primitive.numel, primitive.kind is Kind.COLUMN)
        # Sharing a small operand, such as the rotary table, saves too little to fuse for.
        shared = {value for (value, _), size in primitive.reads.items() if size >= primitive.numel}
        for value in {*shared, *primitive.writes}:
            together.merge(at, first_to_touch.setdefault((loop, value), at))
        for producer in inputs:
            if depths[producer] == depth:
                together.merge(at, producer)
    groups = sorted(map(sorted, together.subsets()), key=lambda group: group[-1])
    return [[stored[at] for at in group] for group in groups]


def _finishes(reduction: Primitive, primitive: Primitive) -> bool:
    """Whether it maps a reduction's few results, as a cast does, and so can end that kernel."""
    if reduction.kind not in (Kind.ROW, Kind.COLUMN) or primitive.kind is not Kind.MAP:
        return False
    results = {write.view.numel for write in reduction.node.writes} - {reduction.numel}
    return primitive.numel in results and primitive.node.phase == reduction.node.phase


def _can_follow(producer: Primitive, consumer: Primitive) -> bool:
    """Whether one kernel can compute both."""
    loops = {producer.kind, consumer.kind} <= {Kind.MAP, Kind.ROW}
    return loops and (producer.numel, producer.node.phase) == (consumer.numel, consumer.node.phase)


def _bytes_in(group: list[Primitive], own: set[int], sizes: list[int]) -> int:
    def outside(members: Iterable[Primitive]) -> float:
        reads: Reads = {}
        for member in members:
            _merge(reads, {key: size for key, size in member.reads.items() if key[0] not in own})
        return _total(reads, sizes)

    wide = [x for x in group if x.kind is Kind.ROW and x.row_numel > _CACHED_ROW_NUMEL]
    if wide and any(member.kind is Kind.MAP for member in group):
        return round(outside(wide) + outside(x for x in group if x.kind is Kind.MAP))
    return round(outside(group))


def _values_read(primitives: Iterable[Primitive]) -> set[int]:
    return {value for primitive in primitives for value, _ in primitive.reads}


def _merge(reads: Reads, more: Reads) -> None:
    for key, size in more.items():
        reads[key] = max(size, reads.get(key, 0.0))


def _total(reads: Reads, sizes: list[int]) -> float:
    """Parts of one value add up, but to no more than the whole."""
    by_value: Counter[int] = Counter()
    for (value, _), size in reads.items():
        by_value[value] += round(size)
    return sum(min(size, sizes[value]) for value, size in by_value.items())
