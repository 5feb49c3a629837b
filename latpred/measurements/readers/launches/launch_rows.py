"""From a profiler's launches to rows. A shape comes from a named range or from the user.

A call that has a shape, but may not have measured just that, is kept as a run.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from latpred.core.catalog import CPU
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.measurements import features
from latpred.measurements.profiler import kernel_names
from latpred.measurements.readers import cache_states, shape_labels
from latpred.measurements.readers.cache_states import OperandSizes
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import known_gpu, on_gpus, run_gpu
from latpred.measurements.readers.launches import launch_calls
from latpred.measurements.readers.launches.launch import ProfiledLaunch, range_label
from latpred.measurements.readers.launches.launch_calls import LabelledCall, is_kind
from latpred.measurements.readers.shape_labels import Label
from latpred.measurements.runs import Run, is_time
from latpred.measurements.tables.numbers import number
from latpred.measurements.tables.table import Table
from latpred.ops import OPS
from latpred.ops.query import Query, check_shape

NO_SHAPE = "a launch with no shape: name it in a range, or pass --shape"

_BOOST_MARGIN = 1.25  # of a card's arithmetic and bandwidth, over its datasheet
_SLOWEST_WHOLE = 3.0  # times the analytic time, for launches that are read as one call's parts
_MOST_LOOKED_BACK = 256  # launches, for what a call found in the cache
_LISTED = ["id", "kernel", "gpu_time_ms", "grid", "block", "registers", "dram_bytes"]

Row = dict[str, Any]


class _KeepAsRun(Exception):
    """The call was timed, but it is not known what it measured."""


def _main(call: LabelledCall) -> ProfiledLaunch:
    """The launch that does the op's work."""
    kind = OPS[call.label.op].kind
    mains = [
        launch
        for launch in call.launches
        if kind in kernel_names.LIBRARY_KINDS
        and is_kind(kind, launch)
        and not kernel_names.is_helper(launch.kernel)
    ]
    return max(mains or call.launches, key=lambda launch: launch.gpu_time_ms)


@functools.lru_cache(4096)
def _other_work(label: Label, names: tuple[str, ...]) -> str | None:
    return kernel_names.other_work(label.op, dict(label.fields), names)


@functools.lru_cache(4096)
def _contradiction(label: Label, dtype: str, main: str, names: tuple[str, ...]) -> str | None:
    """What the kernels' names show that the label does not say."""
    kind, ran = OPS[label.op].kind, kernel_names.kind(main)
    if ran and ran != kind and kind not in kernel_names.MIXED_KINDS:
        return f"Wrong kernel for the op: {label.op} is labelled, but its kernel is {ran}."
    named = kernel_names.dtype(main) if kind in kernel_names.LIBRARY_KINDS else None
    if named and DTYPES[named].element_bytes != DTYPES[dtype].element_bytes:
        return f"Wrong kernel for the dtype: {dtype} is labelled, but its name says {named}."
    if other := kernel_names.other_variant(dict(label.fields), names):
        return f"Wrong kernel for the op: its name shows {other}, which is not labelled."
    return None


class _LaunchHistory:
    """A file's launches in the order that they ran, which shows what each found in the cache."""

    def __init__(self, launches: list[ProfiledLaunch], options: Options, *, flushes: bool) -> None:
        self._options, self._flushes = options, flushes
        self._by_device: dict[str, list[ProfiledLaunch]] = defaultdict(list)
        self._position: dict[int, int] = {}  # on its device, by the launch's identity
        self._call_of: dict[int, LabelledCall] = {}
        self._known_gpu = functools.cache(lambda name: known_gpu(name, options, []) or options.gpu)
        self._operands_of = functools.cache(
            lambda label, dtype, spec: OperandSizes.of(label.op, dict(label.fields), dtype, spec)
        )
        for launch in launches:
            self._position[id(launch)] = len(self._by_device[launch.device])
            self._by_device[launch.device].append(launch)

    def _spec(self, call: LabelledCall) -> GpuSpec | None:
        gpu = self._known_gpu(call.launches[0].gpu)
        return gpu if isinstance(gpu, GpuSpec) else None

    def _dtype(self, call: LabelledCall) -> str | None:
        named = kernel_names.dtype(_main(call).kernel)
        stated = call.label.dtype or self._options.dtype
        if named == kernel_names.TF32 and stated == "fp32":  # the tensors' type, which TF32 rounds
            return named
        # A name does not tell fp8 from fp8_block.
        return stated or (named if named != "fp8" else None)

    def _operands(self, call: LabelledCall) -> OperandSizes | None:
        spec, dtype = self._spec(call), self._dtype(call)
        return self._operands_of(call.label, dtype, spec) if spec and dtype else None

    def is_part(self, piece: LabelledCall, whole: LabelledCall) -> bool:
        """Whether the piece is too quick to be the labelled op, and the whole is not too slow."""
        spec, dtype, operands = self._spec(whole), self._dtype(whole), self._operands(whole)
        if not (spec and dtype and operands and spec.supports(dtype)):
            return False
        op = OPS[whole.label.op]
        query = Query(op.name, spec.id, dtype, check_shape(op, dict(whole.label.fields), dtype))
        least_ms = max(
            operands.arithmetic_ms,
            (operands.size_bytes - operands.cache_bytes) / operands.dram_bytes_per_ms,
        )
        most_ms = _SLOWEST_WHOLE * features.unfitted_time_ms(query, spec)
        return piece.gpu_time_ms < least_ms / _BOOST_MARGIN <= whole.gpu_time_ms <= most_ms

    def _left_by_earlier_work(self, call: LabelledCall, operands: OperandSizes) -> str | None:
        """The state of the cache when the call began, going by what ran before it."""
        first = call.launches[0]
        at, device = self._position[id(first)], self._by_device[first.device]
        own, others = set(call.kernels), dict[Label, float]()
        undisturbed, later = True, first
        for launch in reversed(device[max(at - _MOST_LOOKED_BACK, 0) : at]):
            fill_ms = launch.gpu_time_ms if kernel_names.is_fill(launch.kernel) else 0.0
            if operands.bytes_written_in(max(fill_ms, later.memset_ms)) > operands.cache_bytes:
                return "cold"
            theirs, later = self._call_of.get(id(launch)), launch
            if theirs.label == call.label if theirs else (launch.kernel, launch.grid) in own:
                fit = (
                    not others or operands.size_bytes + sum(others.values()) < operands.cache_bytes
                )
                return "warm" if undisturbed and fit else None
            if theirs and (moved := self._operands(theirs)):
                others[theirs.label] = moved.size_bytes
                if sum(others.values()) > operands.cache_bytes:
                    return "cold"
            elif not kernel_names.is_setup(launch.kernel):
                undisturbed = False
        # Nothing that the profile shows has touched the operands of a device's first call.
        return "cold" if at == 0 else None

    def cache_states(self, calls: list[LabelledCall]) -> list[str | None]:
        """What the profile shows of each call's cache, if anything."""
        self._call_of = {id(launch): call for call in calls for launch in call.launches}
        states: list[str | None] = []
        by_label: dict[object, list[int]] = defaultdict(list)
        for at, call in enumerate(calls):
            operands, first = self._operands(call), call.launches[0]
            if not (operands and operands.cache_matters(call.gpu_time_ms)):
                states.append("cold" if self._flushes else None)
            elif operands.were_cached(call.gpu_time_ms):
                states.append("warm")
            elif self._flushes:
                states.append("cold")
            else:
                seen = None if first.summarised else self._left_by_earlier_work(call, operands)
                states.append(seen or cache_states.UNKNOWN)
            by_label[call.label, first.device].append(at)
        # A loop's first call follows the making of its operands, which leaves them in the cache.
        for first_at, second_at, *_ in (ats for ats in by_label.values() if len(ats) > 1):
            if states[second_at] == "warm" and not self._flushes:
                states[first_at] = "warm"
        return states

    def row(self, call: LabelledCall, cache: str | None) -> Row | str:
        """The call as a row, or why it is no timing. Raises `_KeepAsRun` if it is a run."""
        label, launches, names = call.label, call.launches, call.names
        if not all(is_time(launch.gpu_time_ms) for launch in launches):
            return "a launch with no duration, or part of a call that has one"
        doubts = (label.doubt, call.doubt, *(launch.doubt for launch in launches))
        if doubt := next(filter(None, doubts), None):
            raise _KeepAsRun(doubt)
        # A kernel of another kind altogether is a wrong label, which is quarantined below.
        if kernel_names.only_helpers(label.op, names) and not is_kind("elementwise", launches[0]):
            return kernel_names.LOST_KERNEL
        if other := _other_work(label, names):
            raise _KeepAsRun(f"a call of {label.op} that holds {other}")
        if not (dtype := self._dtype(call)):
            return "a launch whose dtype is unknown: add dtype= to its range, or pass --dtype"
        main = _main(call)
        reason = _contradiction(label, dtype, main.kernel, names)
        cache = label.cache or self._options.cache or cache
        if cache == cache_states.UNKNOWN and not reason:
            raise _KeepAsRun(cache)
        named = label.backend or self._options.backend
        whole_op = main.calls == call.repeats and all(
            launch is main or is_kind("reduction", launch) for launch in launches
        )
        return {
            "op": label.op,
            "gpu": main.gpu,
            "dtype": dtype,
            **dict(label.fields),
            "backend": named or kernel_names.backend(label.op, names).name,
            "cache": None if cache == cache_states.UNKNOWN else cache,
            "status": "quarantined" if reason else "ok",
            "reason": reason,
            "gpu_time_ms": call.gpu_time_ms,
            "kernel": kernel_names.joined(list(names)),
            "id": launches[0].id,
            "kernels": sum(launch.calls for launch in launches) // call.repeats,
            **({"calls": call.repeats} if main.summarised else {}),
            "grid": main.grid,
            "block": main.block,
            "registers": main.registers,
            # The counters of an op that is made of several steps fit no simple formula.
            "blocks": main.blocks if whole_op else math.nan,
            "threads": main.threads,
            "dram_bytes": main.dram_bytes if whole_op else math.nan,
        }


def _by_range(
    launches: list[ProfiledLaunch],
) -> Iterator[tuple[Label | str | None, list[ProfiledLaunch]]]:
    """The launches of each opening of a range, with its label.

    Where the file does not number openings, consecutive launches with one label go together.
    """
    places: dict[object, int] = {}

    def place(launch: ProfiledLaunch) -> int:
        # Calls on several streams or GPUs overlap, and a summary is in any order.
        label = range_label(launch) if launch.summarised else None
        return places.setdefault((launch.opening, launch.device, label), len(places))

    gathered = sorted(launches, key=place)
    for (label, _), stretch in itertools.groupby(gathered, lambda k: (range_label(k), place(k))):
        yield label, list(stretch)


def _check_capability(table: Table, launches: list[ProfiledLaunch], rows: pd.DataFrame) -> None:
    ran_on = {launch.id: launch.capability for launch in launches}
    for line, ident, gpu in rows[["id", "gpu"]].itertuples():
        stated, own = ran_on[ident], gpu.compute_capability if gpu != CPU else ""
        stated = str(number(stated)) if number(stated) > 0 else stated
        if own and stated != own and (number(stated) > 0 or stated.startswith("gfx")):
            cause = f"it ran on compute capability {stated}, but {gpu.id} has {own}"
            raise table.fault(line, f"{cause}. Pass the right --gpu.")


def read(
    table: Table,
    name: str,
    launches: list[ProfiledLaunch],
    options: Options,
    *,
    flushes: bool = False,
) -> Found:
    """A row or a run for each call that has a shape, in a file of the format `name`.

    Every launch is listed, with or without one. A profiler that `flushes` empties the cache first.
    """
    history = _LaunchHistory(launches, options, flushes=flushes)
    skipped: dict[int, str | None] = {}  # by the launch's identity; None where it is in a row
    calls: list[LabelledCall] = []
    unlabelled: list[ProfiledLaunch] = []
    for label, stretch in _by_range(launches):
        if isinstance(label, Label):
            skipped |= dict.fromkeys(map(id, stretch), "a fill or random draw inside a range")
            if timed := [launch for launch in stretch if not kernel_names.is_setup(launch.kernel)]:
                calls += launch_calls.in_range(label, timed, history.is_part)
        else:
            skipped |= dict.fromkeys(map(id, stretch), label or NO_SHAPE)
            unlabelled += stretch
    if options.shape:
        calls += launch_calls.picked_by_options(
            table, unlabelled, shape_labels.parse(options.shape), options
        )

    found = Found()
    rows, lines, runs = [], [], dict[object, Run]()
    for call, cache in zip(calls, history.cache_states(calls), strict=True):
        try:
            row = history.row(call, cache)
        except _KeepAsRun as doubt:
            row, main = str(doubt), _main(call)
            if (key := (call.label, main.gpu, main.kernel)) not in runs:
                settings = {**dict(call.label.fields), "kernel": main.kernel}
                gpu = run_gpu(main.gpu, options, found.notes)
                runs[key] = Run(name, call.label.name, gpu, settings)
            runs[key].add(call.gpu_time_ms)
        skipped |= dict.fromkeys(map(id, call.launches), row if isinstance(row, str) else None)
        if not isinstance(row, str):
            rows.append(row)
            lines.append(call.launches[0].line)
    found.runs = list(runs.values())
    reasons = [skipped[id(launch)] for launch in launches]
    for launch, reason in zip(launches, reasons, strict=True):
        if reason:
            found.skipped[reason] += launch.calls
    found.rows = on_gpus(table.path, pd.DataFrame(rows, lines), options, found)
    found.rows = found.rows.assign(timer="ncu" if flushes else "profiler")
    if rows:
        _check_capability(table, launches, found.rows)
    listed = [*_LISTED, "calls"] if launches[0].summarised else _LISTED
    frame = pd.DataFrame(launches)[listed].replace({"gpu_time_ms": [math.inf, -math.inf]}, math.nan)
    found.launches = frame.assign(skipped=pd.Series(reasons, dtype=object))
    return found
