"""What to distrust about a replay."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from latpred.core.gpu_spec import GpuSpec
from latpred.workloads.doubts import NOTED_SHARE, share_and_ops
from latpred.workloads.replay.ratios import keeps_attention, runs_as, torch_would_pick
from latpred.workloads.replay.recording import Recording
from latpred.workloads.replay.rules import BY_MODEL, BY_RULE, COMMUNICATION

_HOST_BOUND = (
    "The host sets the wall time. It is taken to be as quick as the trace's, which the profiler "
    "slowed, most of all with with_stack=True."
)


def replay_notes(
    recording: Recording, ops: pd.DataFrame, target: GpuSpec, host_bound: bool
) -> Iterator[str]:
    yield from recording.notes
    yield from _unknown_shapes_note(recording, ops)
    if recording.gpus != [target]:
        yield from _scaling_notes(recording, ops, target)
        for doubt in recording.lowered.doubts:
            yield f"{doubt.cause}, which widens the wall time's interval."
        if host_bound:
            yield _HOST_BOUND


def _unknown_shapes_note(recording: Recording, ops: pd.DataFrame) -> Iterator[str]:
    ruled = ops[ops["method"] == BY_RULE]
    if not recording.has_shapes:
        yield "The trace has no shapes, which widens the interval. Profile with record_shapes=True."
    elif (share := ruled["measured_ms"].sum() / recording.measured_ms) >= NOTED_SHARE:
        reason = ruled.groupby("remark")["measured_ms"].sum().idxmax()
        yield f"{share:.0%} of the trace has no known shape, which widens the interval: {reason}."


def _attention_note(recording: Recording, target: GpuSpec) -> Iterator[str]:
    """Where the trace's own GPU would gain or lose from another torch, the speed-up has that in."""
    for group, times_ms in recording.shaped.items():
        match = group.matches[0]
        if not match.sdpa or sum(times_ms) < NOTED_SHARE * recording.measured_ms:
            continue
        if keeps_attention(group.gpu, target, str(match.dtype)):
            continue
        if (picked := torch_would_pick(match, group.gpu)) != match.sdpa:
            yield (
                f"Attention ran on {match.sdpa}, where torch 2.11 picks {picked}. Other GPUs get "
                "that release's choice, so part of the change comes from upgrading torch."
            )
            return


def _scaling_notes(recording: Recording, ops: pd.DataFrame, target: GpuSpec) -> Iterator[str]:
    """What to distrust about the step from the trace's GPU to another."""
    yield from _dtype_notes(recording, target)
    unseen = ops[(ops["method"] == BY_MODEL) & (ops["support"] == "unseen")]
    share, names = share_and_ops(unseen.assign(op=[op.partition(" + ")[0] for op in unseen["op"]]))
    if any(source.vendor != target.vendor for source in recording.gpus):
        yield "The GPUs run different vendors' libraries, whose kernels can differ by 2x or more."
    if share >= NOTED_SHARE:
        yield f"{share:.0%} of the time has no data on {target.id} ({names})."
    if ops.loc[ops["method"] == COMMUNICATION, "share"].sum() >= NOTED_SHARE:
        yield "Communication is scaled by the GPUs' links. Time spent waiting would not scale so."
    yield from _attention_note(recording, target)


def _dtype_notes(recording: Recording, target: GpuSpec) -> Iterator[str]:
    for dtype in sorted(recording.dtypes):
        if not target.supports(dtype):
            yield f"{target.id} has no {dtype} units, so those run in {runs_as(dtype, target)}."
