"""Calls of torch.distributed, as launches on the communication stream. Nothing is sent."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from latpred.core.dtypes import DTYPES
from latpred.schedule import network
from latpred.schedule.kernel import Kernel, as_op
from latpred.workloads.torch.tracing import live_calls
from latpred.workloads.torch.tracing.shadows import tensors_in
from latpred.workloads.torch.tracing.streams import Stream

if TYPE_CHECKING:
    from latpred.workloads.torch.tracing.recorder import Recorder

NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")
_NODES = (
    f"Some collectives are taken to span nodes of {network.NODE_GPUS} GPUs, with the network of "
    "the card's usual server. A GB200's or a GB300's rack counts as one node."
)


class _Priced(NamedTuple):
    op: str
    stands_for: str = ""
    between_two: bool = False


# By a part of the operator's name without its underscores. The first that matches wins.
_PRICED = {
    "allreduce": _Priced("all_reduce"),
    "allgather": _Priced("all_gather"),
    "reducescatter": _Priced("reduce_scatter"),
    "alltoall": _Priced("all_to_all"),
    "barrier": _Priced("all_reduce", "a barrier"),
    "broadcast": _Priced("all_gather", "a broadcast"),
    "gather": _Priced("all_gather", "a gather to one GPU"),
    "scatter": _Priced("all_gather", "a scatter from one GPU"),
    "reduce": _Priced("reduce_scatter", "a reduction to one GPU"),
    **dict.fromkeys(("send", "recv", "p2p"), _Priced("all_gather", "a send to one GPU", True)),
}


def _group(named: dict[str, Any]) -> Any:
    if "process_group" in named:
        return dist.ProcessGroup.unbox(named["process_group"])
    group = named["group_name"]
    resolve = torch._C._distributed_c10d._resolve_process_group
    return resolve(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def _kernel(priced: _Priced, gpus: int, sides: list[list[torch.Tensor]]) -> Kernel:
    """Its size is that of the whole buffer: the larger of what it reads and what it writes."""
    whole = max(sides, key=lambda side: sum(tensor.nbytes for tensor in side))
    dtype = live_calls.dtype_name(whole[0].dtype)
    if dtype not in DTYPES or DTYPES[dtype].quantised:  # only the bytes matter
        dtype = "fp16"
    numel = max(1, int(sum(tensor.nbytes for tensor in whole) / DTYPES[dtype].element_bytes))
    if priced.between_two:  # each of two GPUs sends half of what they gather
        numel, gpus = 2 * numel, 2
    return as_op("", priced.op, dtype, {"numel": numel, "gpus": gpus}, priced.stands_for)


class Collectives:
    def __init__(self, recorder: Recorder, stream: Stream) -> None:
        self._recorder, self._stream = recorder, stream
        self._works: dict[Any, set[int]] = {}  # the events that each handle stands for

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func._schema.name.partition("::")[2]
        if name == "wait_tensor":
            allocation = self._recorder.allocations.of(args[0])
            self._recorder.streams.current.awaited.update(allocation.arrives)
            allocation.arrives = ()
            return args[0]
        if name == "_wrap_tensor_autograd":  # which puts off the wait until the first use
            return args[0].view_as(args[0])
        word = next((each for each in _PRICED if each in name.replace("_", "")), None)
        if word is None:
            return func(*args, **kwargs)
        named = live_calls.by_name(func, args, kwargs)
        if func.namespace == "c10d":
            return self._in_place(func, word, named)
        reads = tensors_in([value for key, value in named.items() if key != "out"])
        if name in ("all_reduce", "broadcast"):  # these work in place on a copy
            with self._recorder:
                result = args[0].clone(memory_format=torch.contiguous_format)
            reads = [result]
        else:
            result = func(*args, **kwargs)
        self.launch(func._schema.name, word, _group(named), reads, tensors_in(result))
        return result

    def _in_place(self, func: Any, word: str, named: dict[str, Any]) -> Any:
        """c10d's own operators take their outputs first, and return a handle to wait for."""
        first, second, *_ = named.values()
        writes, reads = tensors_in(first), tensors_in(second) or tensors_in(first)
        events = self.launch(func._schema.name, word, _group(named), reads, writes)
        if word == "barrier":
            self._recorder.streams.block_host(events)
        elif not named.get("async_op", True):
            self._recorder.streams.current.awaited |= events
        work = torch._C._distributed_c10d.FakeWork()
        self._works[work] = events
        return [None, work.boxed(), (first, work.boxed())][len(func._schema.returns)]

    def wait(self, work: Any) -> bool:
        """Whether the handle is one of ours, for which the current stream then waits."""
        self._recorder.streams.current.awaited |= self._works.get(work, set())
        return work in self._works

    def launch(
        self, operator: str, word: str, group: Any, reads: list[Any], writes: list[Any]
    ) -> set[int]:
        """NCCL's stream first waits for the current one. Returns the events that end the launch."""
        recorder, streams = self._recorder, self._recorder.streams
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) < 2:
            return set()
        sent = recorder.shadows.get(reads[0])
        self._stream.wait_stream(streams.current)
        kernel = _kernel(_PRICED[word], len(ranks), [reads, writes])
        if network.spanned(ranks) > 1:
            ends = (ranks[0], ranks[-1])
            kernel = kernel._replace(ranks=ends if _PRICED[word].between_two else tuple(ranks))
            recorder.note(_NODES)
        recorder.record_launch(operator, reads, writes, (kernel,), self._stream)
        events = streams.events_of(self._stream)
        for tensor in writes:
            recorder.allocations.of(tensor).arrives = tuple(events)
            self._as_if_all_sent(sent, tensor)
        return events

    def _as_if_all_sent(self, sent: torch.Tensor | None, received: torch.Tensor) -> None:
        """Sizes and counts that ranks exchange decide later shapes."""
        shadows = self._recorder.shadows
        alone = received.nbytes == received.untyped_storage().nbytes()
        if sent is not None and sent.numel() and alone and not received.is_floating_point():
            repeated = sent.flatten().repeat(-(-received.numel() // sent.numel()))
            values = repeated[: received.numel()].view(received.shape)
            shadows.set(received, values, ["Every rank is taken to send what this one does."])


def _all_gather_copy_in(
    inputs: list[torch.Tensor], output: torch.Tensor, sizes: list[int], numel: int, rank: int
) -> Any:
    own = output.narrow(0, numel * rank, numel)
    torch._foreach_copy_(own.split(sizes), inputs)  # type: ignore[no-untyped-call]
    return own, output


def _chunk_cat(tensors: list[torch.Tensor], dim: int, chunks: int, out: torch.Tensor) -> None:
    torch._chunk_cat(tensors, dim, chunks, out=out)


# FSDP's copies into and out of its flat buffers.
DECOMPOSED: dict[str, Callable[..., Any]] = {
    "fsdp::all_gather_copy_in": _all_gather_copy_in,
    "fsdp::split_with_sizes_copy": torch.split_with_sizes_copy,
    "fsdp::chunk_cat": _chunk_cat,
}
