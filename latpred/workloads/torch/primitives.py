"""A traced graph as a compiler sees it: maps and reductions, between calls to libraries."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latpred.ops import OPS
from latpred.schedule.kernel import Kernel
from latpred.workloads.torch.graph import OPTIMIZER, Access, Graph, Node
from latpred.workloads.torch.lowering import bytes_of, kernels_of

_STATISTIC_BYTES = 8  # for each row or channel of a norm: two fp32 numbers
# Inductor has no loop for these that beats torch's own kernel.
_LIBRARY_DESIGNS = ("scatter", "pool", "embedding_bag")
_SORTS = ("aten::sort", "aten::topk")
_CHANNEL_NORMS = ("group_norm", "instance_norm")


class Kind(enum.Enum):
    MAP = enum.auto()  # each result from a few values: arithmetic, casts, copies, lookups
    ROW = enum.auto()  # a reduction that one block finishes, and so can go on to use
    COLUMN = enum.auto()  # a reduction across blocks, whose result only a later kernel can use
    LIBRARY = enum.auto()  # a product, attention, or anything else that stays a kernel of its own


# The bytes that are read, by value and by where in it they start.
Reads = dict[tuple[int, int], float]


class Primitive(NamedTuple):
    kind: Kind
    node: Node
    numel: int  # the points that it loops over
    reads: Reads
    writes: tuple[int, ...]
    random: bool = False  # so it cannot be computed a second time
    row_numel: int = 0


class Decomposer:
    def __init__(self, graph: Graph) -> None:
        self.value_bytes = list(graph.value_bytes)
        self._overwrites = graph.overwrites
        self._same_as: dict[int, int] = {}

    def decompose(self, nodes: Sequence[Node]) -> list[Primitive]:
        """A call that repeats an earlier one on the same values is dropped, as in Inductor."""
        seen: dict[object, Node] = {}
        primitives: list[Primitive] = []
        for node in nodes:
            node = node._replace(reads=tuple(map(self._renamed, node.reads)))
            first = seen.setdefault((node.phase, node.call, node.reads), node)
            in_place = any(
                write.value in self._overwrites for write in (*node.writes, *first.writes)
            )
            if first is node or node.random or stays_eager(node) or in_place or not node.reads:
                primitives += self._split(node)
                continue
            for write, earlier in zip(node.writes, first.writes, strict=True):
                self._same_as[write.value] = earlier.value
        return primitives

    def canonical(self, value: int) -> int:
        return self._same_as.get(value, value)

    def _renamed(self, access: Access) -> Access:
        return access._replace(value=self.canonical(access.value))

    def _new_value(self, size: int) -> int:
        self.value_bytes.append(size)
        return len(self.value_bytes) - 1

    def _split(self, node: Node) -> Iterator[Primitive]:
        kernels = kernels_of(node.call, None)
        reads = {(read.value, read.offset): float(bytes_of(read.view)) for read in node.reads}
        writes = tuple(write.value for write in node.writes)
        numel = max((each.view.numel for each in (*node.reads, *node.writes)), default=1)
        sorts = node.call.operator in _SORTS
        if stays_eager(node) or sorts or not writes or any(map(_is_library, kernels)):
            yield Primitive(Kind.LIBRARY, node, numel, reads, writes)
            return
        main, shape = kernels[0], dict(kernels[0].shape)
        if main.op == "reduction" and len(kernels) == 1:
            in_one_block = shape["over"] == "hidden" and main.launches == 1
            kind = Kind.ROW if in_one_block else Kind.COLUMN
            numel = min(numel, int(shape["rows"]) * int(shape["hidden"]))
            reads = _at_most(reads, numel * node.reads[0].view.element_bytes)
            yield Primitive(kind, node, numel, reads, writes, row_numel=int(shape["hidden"]))
        elif "rows" in shape or shape.get("training") or _design(main) in _CHANNEL_NORMS:
            yield from self._norm(node, numel, reads, main)
        elif node.random and len(writes) == 2:  # dropout, whose backward pass needs only the mask
            numel, (output, mask) = node.writes[0].view.numel, writes
            # It reads nothing, but is drawn in the kernel that has the input at hand.
            yield Primitive(Kind.MAP, node, numel, reads, (mask,), random=True)
            yield Primitive(Kind.MAP, node, numel, reads | {(mask, 0): numel}, (output,))
        else:
            if all(kernel.op == "elementwise" for kernel in kernels):  # a lookup reads only a part
                reads = _at_most(reads, sum(float(dict(k.shape)["bytes_in"]) for k in kernels))
            numel = node.writes[0].view.numel
            for value in writes:
                yield Primitive(Kind.MAP, node, numel, reads, (value,), node.random)

    def _norm(self, node: Node, numel: int, reads: Reads, kernel: Kernel) -> Iterator[Primitive]:
        """First the statistics, then the values. Going backward, the weights' gradients too."""
        shape = dict(kernel.shape)
        by_rows, row_numel = "rows" in shape, int(shape.get("hidden", 0))
        groups = int(shape.get("rows") or shape.get("channels") or 1)
        statistics = self._new_value(groups * _STATISTIC_BYTES)
        whole = tuple(write.value for write in node.writes[:1] if write.view.numel == numel)
        small = tuple(write.value for write in node.writes if write.value not in whole)
        if by_rows and shape.get("backward") and small:
            yield Primitive(Kind.COLUMN, node, numel, reads, small)
            small = ()
        kind = Kind.ROW if by_rows else Kind.COLUMN
        yield Primitive(kind, node, numel, reads, (statistics, *small), row_numel=row_numel)
        if whole:
            with_statistics = reads | {(statistics, 0): self.value_bytes[statistics]}
            yield Primitive(Kind.MAP, node, numel, with_statistics, whole)


def stays_eager(node: Node) -> bool:
    """Whether the compiler leaves the call as it is."""
    outside = not node.compiled or node.phase == OPTIMIZER
    return outside or node.is_ordered or node.call.stand_in is not None


def _is_library(kernel: Kernel) -> bool:
    if kernel.pricing not in ("modelled", "nearest op") or OPS[kernel.op].kind != "elementwise":
        return True
    return _design(kernel) in _LIBRARY_DESIGNS


def _design(kernel: Kernel) -> str:
    """Its op, or the pattern of a general one."""
    return str(dict(kernel.shape).get("pattern", kernel.op)).removesuffix("_backward")


def _at_most(reads: Reads, most_bytes: float) -> Reads:
    return {key: min(size, most_bytes) for key, size in reads.items() if most_bytes}
