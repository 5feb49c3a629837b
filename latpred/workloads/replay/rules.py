"""Carrying a kernel of unknown shape to another GPU.

Its name tells what kind of work it does. It is taken for a reference op of that kind, at the size
that would take as long on the trace's GPU, and gets the model's ratio for that. So a tiny kernel
scales as the cost of any kernel does, and a long one as bandwidth or arithmetic does.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import ASSUMED
from latpred.measurements.profiler import kernel_names, symbols
from latpred.ops import OPS
from latpred.ops.sdpa import torch_choice
from latpred.schedule.interval import Interval
from latpred.schedule.kernel import Kernel
from latpred.schedule.pricing import Pricer
from latpred.workloads.replay.ratios import across_vendors, dtype_on, keeps_attention
from latpred.workloads.replay.recording import Unshaped, is_communication

Array = npt.NDArray[np.float64]

# How a kernel gets its time on the target.
METHODS = BY_MODEL, BY_STORE, BY_RULE, COMMUNICATION = "model", "measured", "rule", "communication"

_GUESS_FACTOR = 1.3  # widens each end of the interval, for not knowing the kernel
_COLLECTIVE_LATENCY_MS = 0.01  # of each collective, which no faster link removes
_NARROW_TILE = 32  # a GEMM with a tile no wider than this has few rows
_DECODES = re.compile(r"decode|split_?kv|paged_?attention|mmha", re.IGNORECASE)
# How the kernels of torch's attention are named, and the operators that launch them.
_SDPA_NAMES = {
    "flash": re.compile(r"pytorch_flash|aten::_\w*flash_attention"),
    "cudnn": re.compile(r"cudnn_generated\w*_sdpa|aten::_\w*cudnn_attention"),
    "efficient": re.compile(r"fmha_cutlass[FB]|aten::_\w*efficient_attention"),
}
_EFFICIENT_FP32 = re.compile(r"fmha_cutlass[FB]_f32")
_BACKWARD = re.compile(r"bwd|bprop|backward|fmha_cutlassB")
_HEADS = {"n_heads": 16, "head_dim": 128}
_MIDDLE_LAYER = {"c_in": 128, "c_out": 128, "height": 28, "width": 28, "kernel_size": 3}


class _Reference(NamedTuple):
    """An op at a ladder of sizes, from the shortest kernel to a long one."""

    words: str
    op: str
    shape: Callable[[int], dict[str, Any]]
    sizes: Sequence[int]
    sdpa: str | None = None  # the backend of torch's attention that ran on the trace's GPU
    flags: tuple[str, ...] = ()  # the op's fields that are set at every size


def _powers(lowest: int, highest: int) -> list[int]:
    return [2**power for power in range(lowest, highest + 1)]


ELEMENTWISE = _Reference("as an elementwise kernel", "add", lambda n: {"numel": n}, _powers(10, 30))
SQUARE = _Reference("as a square GEMM", "gemm", lambda n: dict.fromkeys("MNK", n), _powers(6, 13))
SKINNY = _Reference(
    "as a GEMM of few rows", "gemm", lambda n: {"M": 16, "N": n, "K": n}, _powers(7, 14)
)
PREFILL = _Reference(
    "as attention over a prompt",
    "attention",
    lambda n: {"bs": 2, "seq": n} | _HEADS,
    _powers(5, 14),
)
DECODE = _Reference(
    "as attention over a cache",
    "attention",
    lambda n: {"bs": 16, "seq": 1, "kv_len": n} | _HEADS,
    _powers(4, 15),
)
CONVOLUTION = _Reference(
    "as a 3 x 3 convolution", "conv2d", lambda n: {"bs": n} | _MIDDLE_LAYER, _powers(0, 11)
)
LATENCY = ELEMENTWISE._replace(words="as the shortest kernel", sizes=ELEMENTWISE.sizes[:1])


def _attention(group: Unshaped) -> tuple[_Reference, _Reference]:
    names = f"{group.operator} {group.kernel}"
    sdpa = next((backend for backend, named in _SDPA_NAMES.items() if named.search(names)), None)
    prefill, decode = PREFILL._replace(sdpa=sdpa), DECODE._replace(sdpa=sdpa)
    if sdpa == "efficient" and torch_choice(group.gpu, _dtype(group, prefill)) != sdpa:
        prefill = prefill._replace(flags=("mask",))  # or torch would have taken a faster kernel
    if sdpa and _BACKWARD.search(names):
        return prefill._replace(flags=(*prefill.flags, "backward")), prefill
    return (decode, prefill) if _DECODES.search(group.kernel) else (prefill, decode)


def _references(group: Unshaped) -> tuple[_Reference, _Reference]:
    """What the kernel is likeliest to be, and what else it may well be."""
    name = group.kernel
    kind = None if kernel_names.is_helper(name) else kernel_names.kind(name)
    if kind == "attention":
        return _attention(group)
    if kind == "convolution" or (kind == "matmul" and "convolution" in group.operator):
        return CONVOLUTION, ELEMENTWISE
    if kind == "matmul":
        few_rows = (kernel_names.narrowest_side(name) or math.inf) <= _NARROW_TILE
        return (SKINNY, SQUARE) if few_rows else (SQUARE, SKINNY)
    return (LATENCY, ELEMENTWISE) if group.small_grid else (ELEMENTWISE, LATENCY)


class Rules:
    """The rules from any GPU to one target."""

    def __init__(self, pricer_for: Callable[[GpuSpec], Pricer], target: GpuSpec) -> None:
        self._pricer_for, self._target = pricer_for, target
        self._ladders: dict[object, Array] = {}

    def _ladder(self, reference: _Reference, source: GpuSpec, gpu: GpuSpec, dtype: str) -> Array:
        """The logarithms of each size's time, and of the ends of its interval."""
        chosen_again = reference.sdpa and not keeps_attention(source, gpu, dtype)
        backend = "torch" if chosen_again else reference.sdpa
        key = (reference.words, reference.flags, backend, gpu, dtype)
        if key not in self._ladders:
            flags = dict.fromkeys(reference.flags, True)
            shapes = (tuple((reference.shape(n) | flags).items()) for n in reference.sizes)
            kernels = (Kernel("", reference.op, dtype, x, backend=backend or "") for x in shapes)
            answers = map(self._pricer_for(gpu).answer, kernels)
            self._ladders[key] = np.log(list(map(Interval.of, answers))).T
        return self._ladders[key]

    def _by(self, reference: _Reference, times_ms: Array, source: GpuSpec, dtype: str) -> Interval:
        """The sum of those times on the target."""
        (here, here_low, here_high), (there, low, high) = (
            self._ladder(reference, source, gpu, dtype_on(reference.op, dtype, source, gpu))
            for gpu in (source, self._target)
        )
        ratio = there - here
        lowest = ratio - np.hypot(there - low, here_high - here)
        highest = ratio + np.hypot(high - there, here - here_low)
        ladder = np.maximum.accumulate(here)
        logs = [np.interp(np.log(times_ms), ladder, each) for each in (ratio, lowest, highest)]
        return Interval._make((times_ms * np.exp(logs)).sum(axis=1).tolist())

    def carry(self, group: Unshaped, times_ms: Sequence[float]) -> tuple[str, Interval]:
        """The rule for some calls of one kernel, and their time on the target in all."""
        source, measured = group.gpu, np.array(times_ms)
        likeliest, other = _references(group)
        rule = COMMUNICATION if is_communication(group) else likeliest.words
        if source == self._target:
            return rule, Interval.exactly(float(measured.sum()))
        if rule == COMMUNICATION:
            return rule, self._communication(group, measured).widened(_GUESS_FACTOR)
        time, otherwise = (
            self._by(reference, measured, source, _dtype(group, reference))
            for reference in (likeliest, other)
        )
        time = time.including(otherwise.ms)
        if source.vendor != self._target.vendor:
            time = across_vendors(time)
        return rule, time.widened(_GUESS_FACTOR)

    def _communication(self, group: Unshaped, measured: Array) -> Interval:
        """All but its latency scales with the link, unless it only waited or used the network."""
        total_ms = float(measured.sum())
        here, there = (gpu.link_gbs or ASSUMED["link_gbs"] for gpu in (group.gpu, self._target))
        transfer_ms = float(np.maximum(measured - _COLLECTIVE_LATENCY_MS, 0).sum())
        scaled_ms = total_ms + transfer_ms * (here / there - 1)
        time_ms = total_ms if symbols.crosses_nodes(group.kernel) else scaled_ms
        return Interval.exactly(time_ms).including(scaled_ms, total_ms)

    def copies(self, source: GpuSpec, times_ms: Sequence[float]) -> Interval:
        """Memcpys within the GPU and memsets, which move bytes as an elementwise kernel does."""
        if source == self._target or not times_ms:
            return Interval.exactly(sum(times_ms))
        return self._by(ELEMENTWISE, np.array(times_ms), source, "fp32")


def _dtype(group: Unshaped, reference: _Reference) -> str:
    """The dtype in the kernel's name, where it is one that the reference takes."""
    if reference.op == ELEMENTWISE.op:
        return "fp32"  # which every card has, and only the bytes count
    named = "fp32" if _EFFICIENT_FP32.search(group.kernel) else kernel_names.dtype(group.kernel)
    if named is None or (DTYPES[named].quantised and OPS[reference.op].kind != "matmul"):
        return group.gpu.default_dtype
    return named
