"""Which of a profiler's launches make one call of an op."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from latpred.errors import QueryError
from latpred.measurements.profiler import kernel_names
from latpred.measurements.readers.found import Options
from latpred.measurements.readers.launches.launch import ProfiledLaunch, are_different_shapes
from latpred.measurements.readers.shape_labels import Label
from latpred.measurements.runs import is_time
from latpred.measurements.tables.table import Table
from latpred.ops import OPS

_CALL_OR_LOOP = (
    "a kernel that recurs, which may be one call or a loop: give each call its own range"
)
_UNCOUNTED = "an op that launches a kernel several times, in a file that does not number its ranges"
# torch's multi_tensor_apply starts a launch after 320 blocks of 65,536 elements, or after 30 to 110
# tensors by how many lists it walks. Each parameter group ends with a launch that is not full.
_TENSORS_PER_LAUNCH, _NUMEL_PER_LAUNCH, _PARAMETER_GROUPS = 30, 320 * 65_536, 2
_EXPERT_PRODUCTS = 3  # gate, up and down


class LabelledCall(NamedTuple):
    """The launches of one call of a labelled op, or in a summary those of `repeats` calls."""

    label: Label
    launches: list[ProfiledLaunch]
    repeats: int = 1
    doubt: str = ""  # why it is kept as a run, and not as a row

    @property
    def gpu_time_ms(self) -> float:
        return sum(launch.gpu_time_ms * launch.calls for launch in self.launches) / self.repeats

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(launch.kernel for launch in self.launches)

    @property
    def kernels(self) -> tuple[object, ...]:
        return tuple((launch.kernel, launch.grid) for launch in self.launches)


def is_kind(kind: str, launch: ProfiledLaunch) -> bool:
    return kernel_names.kind(launch.kernel) == kind


def _runs_in_parts(label: Label) -> bool:
    """Whether the shape counts separate problems, which a library may launch a few at a time."""
    shape = dict(label.fields)
    return "tensors" in shape or "experts" in shape or shape.get("groups", 1) > 1


def _pieces(launches: list[ProfiledLaunch]) -> Iterator[list[ProfiledLaunch]]:
    """Split a range's launches into pieces, each of which may be one call of a loop.

    A piece ends where its first kernel recurs, unless that is preparing one more operand.
    """
    piece: list[ProfiledLaunch] = []
    for launch in launches:
        recurs = piece and launch.kernel == piece[0].kernel
        if recurs and not kernel_names.prepares(piece[-1].kernel):
            yield piece
            piece = []
        piece.append(launch)
    yield piece


def _most_launches(label: Label, kernel: str) -> float:
    """How often one call can launch a kernel, if it launches no other."""
    shape = dict(label.fields)
    if "multi_tensor_apply" in kernel and "tensors" in shape:
        full = shape["tensors"] / _TENSORS_PER_LAUNCH + shape.get("numel", 0) / _NUMEL_PER_LAUNCH
        return float(full + _PARAMETER_GROUPS)
    if "experts" in shape:
        return _EXPERT_PRODUCTS
    return 1 if "group" in kernel.lower() else float(shape.get("tensors") or shape["groups"])


def _is_loop(label: Label, launches: list[ProfiledLaunch]) -> bool:
    """Whether its sequence of kernels comes round again, or its one kernel too often."""
    names = [launch.kernel for launch in launches]
    if len(set(names)) == 1:
        per_opening = sum(launch.calls for launch in launches) / (launches[0].openings or 1)
        return per_opening > _most_launches(label, names[0])
    if launches[0].summarised:
        return math.gcd(*(launch.calls // (launch.openings or 1) for launch in launches)) > 1
    repeats = math.gcd(*Counter(names).values())
    return any(
        names == names[: len(names) // n] * n for n in range(2, repeats + 1) if repeats % n == 0
    )


def in_range(
    label: Label,
    launches: list[ProfiledLaunch],
    is_part: Callable[[LabelledCall, LabelledCall], bool],
) -> list[LabelledCall]:
    """The calls among the launches of one range.

    A range holds one call, unless its first kernel recurs. Then it may hold a loop, or an op that
    launches a kernel several times, and a call that could be either gets a `doubt`. `is_part` says
    whether a piece is too quick to be a call by itself.
    """
    first = launches[0]
    if first.summarised:
        whole = LabelledCall(label, launches, first.openings or 1)
        even = len({launch.calls for launch in launches}) == 1
        pieces = [LabelledCall(label, launches, first.calls)] if even else []
        if len({launch.kernel for launch in launches}) < len(launches):
            return [whole._replace(repeats=first.calls, doubt=_CALL_OR_LOOP)]
        recurs = any(launch.calls != whole.repeats for launch in launches)
        numbered = all(launch.openings == whole.repeats for launch in launches)
    else:
        whole = LabelledCall(label, launches)
        pieces = [LabelledCall(label, piece) for piece in _pieces(launches)]
        recurs, numbered = len(pieces) > 1, first.opening is not None
    if not recurs:
        return [whole]
    if _runs_in_parts(label):
        doubt = _UNCOUNTED if not numbered else _CALL_OR_LOOP if _is_loop(label, launches) else ""
        return [whole._replace(doubt=doubt)]
    if not pieces:
        return [whole._replace(doubt="a range whose kernels ran different numbers of times")]
    if numbered and is_part(pieces[0], whole):
        return [whole]
    ((usual, alike),) = Counter(piece.kernels for piece in pieces).most_common(1)
    # A library runs such an op's main kernel once in a call. A user's own code need not.
    unsure = numbered and kernel_names.backend(label.op, whole.names).is_own
    if unsure or 2 * alike <= len(pieces):
        return [whole._replace(doubt=_CALL_OR_LOOP)]
    odd = "a call whose kernels differ from the others' in its range"
    return [piece if piece.kernels == usual else piece._replace(doubt=odd) for piece in pieces]


def _with_reductions(launches: list[ProfiledLaunch]) -> list[list[ProfiledLaunch]]:
    """Each launch as a call, with any split-K reduction that follows it."""
    calls: list[list[ProfiledLaunch]] = []
    for launch in launches:
        if not is_kind("reduction", launch):
            calls.append([launch])
        elif calls and not launch.summarised:
            calls[-1].append(launch)
    return calls


def _with_ids(
    table: Table, calls: list[list[ProfiledLaunch]], text: str
) -> list[list[ProfiledLaunch]]:
    parts = [re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", part.strip()) for part in text.split(",")]
    if not all(parts):
        raise QueryError(f"--id {text!r} must be IDs or ranges, as in 8,12-15.")
    spans = [(int(part[1]), int(part[2] or part[1])) for part in parts if part]

    def within(launch: ProfiledLaunch, low: int, high: int) -> bool:
        return low < int(launch.id) + launch.calls and int(launch.id) <= high

    for span in spans:
        if not any(within(launch, *span) for call in calls for launch in call):
            raise table.fault(None, f"no launch without a shape has the ID {span[0]}. Check --id.")
    return [call for call in calls if any(within(call[0], *span) for span in spans)]


def picked_by_options(
    table: Table, launches: list[ProfiledLaunch], label: Label, options: Options
) -> list[LabelledCall]:
    """The calls that --shape describes. They must all be one kernel on one grid."""
    calls, kind = _with_reductions(launches), OPS[label.op].kind
    if options.ids:
        calls = _with_ids(table, calls, options.ids)
    if options.kernel:
        calls = [call for call in calls if options.kernel.lower() in call[0].kernel.lower()]
    calls = [call for call in calls if not kernel_names.is_setup(call[0].kernel)]
    if kind in kernel_names.LIBRARY_KINDS:
        calls = [call for call in calls if is_kind(kind, call[0])] or calls
    if not calls:
        raise table.fault(None, "no launch is left for --shape. Check --id and --kernel.")
    kinds: dict[object, str] = {}
    for first, *_ in calls:
        kinds.setdefault((first.kernel, first.grid or str(first.blocks)), first.id)
    if len(kinds) > 1:
        some = ", ".join(itertools.islice(kinds.values(), 5))
        if len(kinds) > 5:
            some += ", ..."
        raise table.fault(
            None,
            f"--shape gives one shape, but the launches use {len(kinds)} different kernels or "
            f"grids (IDs {some}). Choose with --id or --kernel. "
            "Without --shape, the import lists them.",
        )
    timed = sorted((c[0] for c in calls if is_time(c[0].gpu_time_ms)), key=lambda c: c.gpu_time_ms)
    for short, long in itertools.pairwise(timed):
        if (
            are_different_shapes(short.gpu_time_ms, long.gpu_time_ms)
            and long.dram_bytes > 2 * short.dram_bytes
        ):
            raise table.fault(
                None,
                f"--shape gives one shape, but launch {long.id} takes far more time and DRAM "
                f"traffic than launch {short.id}. Choose with --id.",
            )
    doubt = ""
    if _runs_in_parts(label) and sum(call[0].calls for call in calls) > 1:
        doubt = _CALL_OR_LOOP
    # A long K changes neither a GEMM's kernel nor its grid. One slow launch is only a warm-up.
    elif len(timed) > 3 and are_different_shapes(
        timed[1].gpu_time_ms, timed[-1 - len(timed) // 4].gpu_time_ms
    ):
        doubt = "launches that differ widely in time: choose with --id"
    return [LabelledCall(label, call, call[0].calls, doubt) for call in calls]
