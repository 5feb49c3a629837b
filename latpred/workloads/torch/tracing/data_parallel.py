"""Making FSDP2 and DistributedDataParallel run on meta tensors, with their overlap."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from latpred.errors import QueryError
from latpred.workloads.torch.tracing.patches import in_this_thread
from latpred.workloads.torch.tracing.recorder import Recorder
from latpred.workloads.torch.tracing.shadows import META
from latpred.workloads.torch.tracing.streams import Streams

_FSDP = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")
_FIRST_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FIRST_BUCKET_BYTES = 1 << 20  # DDP's, which is small so that communication starts early


def move_to_meta(instance: Any, streams: Streams) -> None:
    """FSDP's states remember the mesh's device, and the streams that they made on it."""
    if type(instance).__module__ == _FIRST_FSDP and isinstance(instance, torch.nn.Module):
        raise QueryError("latpred traces FSDP2's fully_shard, but not FullyShardedDataParallel")
    if not type(instance).__module__.startswith(_FSDP):
        return
    attributes = getattr(instance, "__dict__", {})
    for name, value in attributes.items():
        if isinstance(value, torch.device):
            attributes[name] = META
        elif value is torch.cpu or value is torch.cuda:
            attributes[name] = streams.device_module()
        elif isinstance(value, torch.cpu.Stream | torch.Stream):
            attributes[name] = streams.new_stream()


class DataParallel:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._reducers: dict[int, _Reducer] = {}

    @contextlib.contextmanager
    def traceable(self) -> Iterator[None]:
        patches: list[tuple[Any, str, Any]] = [(DistributedDataParallel, "forward", self._forward)]
        for package in _FSDP:
            if module := sys.modules.get(f"{package}._fsdp_param_group"):
                checks = ("_validate_no_meta_params", "_validate_cpu_offload_params")
                group = module.FSDPParamGroup
                patches += [(group, x, lambda *_: None) for x in checks if hasattr(group, x)]
        if dist.is_available() and dist.is_initialized():
            kinds = (getattr(torch._C._distributed_c10d, x, None) for x in ("Work", "FakeWork"))
            patches += [(kind, "wait", self._wait) for kind in kinds if kind]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(in_this_thread(*patch))
            yield

    def _wait(self, wait: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.collectives.wait(work) or wait(work, *args, **kwargs)

    def _forward(self, _: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(ddp) not in self._reducers:
            self._reducers[id(ddp)] = _Reducer(ddp, self._recorder)
        self._reducers[id(ddp)].syncs = ddp.require_backward_grad_sync
        return ddp.module(*args, **kwargs)


class _Reducer:
    """DDP's own is in C++, and holds the real parameters. This follows reducer.cpp.

    Gradients are copied into buckets in the order that they are ready. A full bucket is reduced
    while the backward pass goes on, and at the end all are copied back.
    """

    def __init__(self, ddp: Any, recorder: Recorder) -> None:
        self._ddp, self._recorder, self.syncs = ddp, recorder, True
        self._ready: list[torch.Tensor] = []
        self._bucket: list[torch.Tensor] = []
        self._buckets = 0
        self._events: set[int] = set()  # that end the latest reduction
        trained = [each for each in ddp.module.parameters() if each.requires_grad]
        own_memory = [] if ddp.gradient_as_bucket_view else trained
        self._places = {id(each): torch.empty_like(each.detach()) for each in own_memory}
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(self._add)

    def _add(self, parameter: Any) -> None:
        if not self.syncs or parameter.grad.is_sparse:
            return
        if not self._ready:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        self._ready.append(parameter)
        place = self._places.get(id(parameter), parameter.grad)
        self._bucket.append(torch.mul(parameter.grad, 1 / self._gpus, out=place))
        most_bytes = self._ddp.bucket_bytes_cap if self._buckets else _FIRST_BUCKET_BYTES
        if sum(each.nbytes for each in self._bucket) >= most_bytes:
            self._reduce()

    @functools.cached_property
    def _gpus(self) -> int:
        return int(self._ddp.process_group.size())

    def _reduce(self) -> None:
        bucket, self._bucket, self._buckets = self._bucket, [], self._buckets + 1
        self._events = self._recorder.collectives.launch(
            "c10d::allreduce_", "allreduce", self._ddp.process_group, bucket, bucket
        )

    def _finish(self) -> None:
        if self._bucket:
            self._reduce()
        for parameter in self._ready:
            if id(parameter) in self._places:
                parameter.grad.copy_(self._places[id(parameter)])  # type: ignore[union-attr]
        self._recorder.streams.current.awaited |= self._events
        self._ready, self._buckets = [], 0
