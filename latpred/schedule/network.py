"""Collectives that span nodes. No kernel row times one, so the figures are rules of thumb."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.ops.collectives import Collective
from latpred.predicting.prediction import Prediction
from latpred.schedule.interval import Interval
from latpred.schedule.kernel import Kernel

NODE_GPUS = 8  # more than this probably span nodes
NETWORK_GBS = 50.0  # between nodes, in one direction: a 400 Gb/s adapter for each GPU
_RACK_GPUS = {"GB200": 72, "GB300": 72}  # that their own link joins
_PAYLOAD_SHARE = 0.8  # of the adapter's rate
_SPREAD = 2.0


def among(kernel: Kernel, ranks: Sequence[int]) -> Kernel:
    """A collective of these ranks of a job, which fill its nodes in order."""
    nodes, op, shape = len({x // NODE_GPUS for x in ranks}), OPS[kernel.op], dict(kernel.shape)
    if nodes < 2:
        return kernel
    assert isinstance(op, Collective)
    gpus, whole_bytes = int(shape["gpus"]), int(shape["numel"]) * DTYPES[kernel.dtype].element_bytes
    in_a_node = max(gpus / nodes, 1)
    if op.name == "all_to_all":
        return kernel._replace(network_bytes=whole_bytes * (gpus - in_a_node) / gpus)
    # NCCL runs a ring through each adapter that the group has in a node.
    return kernel._replace(network_bytes=op.sends * whole_bytes * (gpus - 1) / gpus / in_a_node)


def over_network(kernel: Kernel, gpu: GpuSpec, in_one_node: Prediction) -> Prediction:
    """The slower of the two links sets the time."""
    if int(dict(kernel.shape)["gpus"]) <= _RACK_GPUS.get(gpu.id, 0):
        return in_one_node
    network = Interval.around(kernel.network_bytes / (_PAYLOAD_SHARE * NETWORK_GBS) / 1e6, _SPREAD)
    time_ms, low_ms, high_ms = map(max, Interval.of(in_one_node), network)
    return dataclasses.replace(
        in_one_node,
        gpu_time_ms=time_ms,
        low_ms=low_ms,
        high_ms=high_ms,
        source="model",
        support="unseen",
        notes=[],  # they speak of one node
    )
