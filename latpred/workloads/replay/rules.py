"""Carrying a kernel of unknown shape to another GPU.

Its name tells what kind of work it does. It is taken for a yardstick of that kind, at the size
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
from latpred.predicting.predictor import Predictor
from latpred.workloads.replay.ratios import OTHER_VENDOR_FACTOR, dtype_on, keeps_attention
from latpred.workloads.replay.recording import Unshaped, is_communication

Array = npt.NDArray[np.float64]

COMMUNICATION = "communication"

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


class _Yardstick(NamedTuple):
    """An op at a ladder of sizes, from the shortest kernel to a long one."""

    words: str
    op: str
    shape: Callable[[int], dict[str, Any]]
    sizes: Sequence[int]
    sdpa: str | None = None  # the backend of torch's attention that ran on the trace's GPU
    flags: tuple[str, ...] = ()  # the op's fields that are set at every size


def _powers(lowest: int, highest: int) -> list[int]:
    return [2**power for power in range(lowest, highest + 1)]


STREAM = _Yardstick("as an elementwise kernel", "add", lambda n: {"numel": n}, _powers(10, 30))
SQUARE = _Yardstick("as a square GEMM", "gemm", lambda n: dict.fromkeys("MNK", n), _powers(6, 13))
SKINNY = _Yardstick(
    "as a GEMM of few rows", "gemm", lambda n: {"M": 16, "N": n, "K": n}, _powers(7, 14)
)
PREFILL = _Yardstick(
    "as attention over a prompt",
    "attention",
    lambda n: {"bs": 2, "seq": n} | _HEADS,
    _powers(5, 14),
)
DECODE = _Yardstick(
    "as attention over a cache",
    "attention",
    lambda n: {"bs": 16, "seq": 1, "kv_len": n} | _HEADS,
    _powers(4, 15),
)
CONVOLUTION = _Yardstick(
    "as a 3 x 3 convolution", "conv2d", lambda n: {"bs": n} | _MIDDLE_LAYER, _powers(0, 11)
)
LATENCY = STREAM._replace(words="as the shortest kernel", sizes=STREAM.sizes[:1])


class Ruled(NamedTuple):
    """Some calls of one kernel on the target, in all."""

    rule: str
    time_ms: float
    low_ms: float
    high_ms: float


def _attention(group: Unshaped) -> tuple[_Yardstick, _Yardstick]:
    names = f"{group.operator} {group.kernel}"
    sdpa = next((backend for backend, named in _SDPA_NAMES.items() if named.search(names)), None)
    prefill, decode = PREFILL._replace(sdpa=sdpa), DECODE._replace(sdpa=sdpa)
    if sdpa == "efficient" and torch_choice(group.gpu, _dtype(group, prefill)) != sdpa:
        prefill = prefill._replace(flags=("mask",))  # or torch would have taken a faster kernel
    if sdpa and _BACKWARD.search(names):
        return prefill._replace(flags=(*prefill.flags, "backward")), prefill
    return (decode, prefill) if _DECODES.search(group.kernel) else (prefill, decode)


def _yardsticks(group: Unshaped) -> tuple[_Yardstick, _Yardstick]:
    """What the kernel is likeliest to be, and what else it may well be."""
    name = group.kernel
    kind = None if kernel_names.is_helper(name) else kernel_names.kind(name)
    if kind == "attention":
        return _attention(group)
    if kind == "convolution" or (kind == "matmul" and "convolution" in group.operator):
        return CONVOLUTION, STREAM
    if kind == "matmul":
        few_rows = (kernel_names.narrowest_side(name) or math.inf) <= _NARROW_TILE
        return (SKINNY, SQUARE) if few_rows else (SQUARE, SKINNY)
    return (LATENCY, STREAM) if group.small_grid else (STREAM, LATENCY)


class Rules:
    """The rules from any GPU to one target."""

    def __init__(self, predictor: Predictor, target: GpuSpec) -> None:
        self._predictor, self._target = predictor, target
        self._ladders: dict[object, Array] = {}

    def _ladder(self, yardstick: _Yardstick, source: GpuSpec, gpu: GpuSpec, dtype: str) -> Array:
        """The logarithms of each size's time, and of the ends of its interval."""
        chosen_again = yardstick.sdpa and not keeps_attention(source, gpu, dtype)
        backend = "torch" if chosen_again else yardstick.sdpa
        key = (yardstick.words, yardstick.flags, backend, gpu, dtype)
        if key not in self._ladders:
            fixed: dict[str, Any] = {"gpu": gpu, "dtype": dtype, "backend": backend}
            fixed |= dict.fromkeys(yardstick.flags, True)
            answers = (
                self._predictor.predict(yardstick.op, **fixed, **yardstick.shape(n))
                for n in yardstick.sizes
            )
            self._ladders[key] = np.log([(a.gpu_time_ms, a.low_ms, a.high_ms) for a in answers]).T
        return self._ladders[key]

    def _by(self, yardstick: _Yardstick, times_ms: Array, source: GpuSpec, dtype: str) -> Array:
        """The times on the target, and the ends of their intervals."""
        (here, here_low, here_high), (there, low, high) = (
            self._ladder(yardstick, source, gpu, dtype_on(yardstick.op, dtype, source, gpu))
            for gpu in (source, self._target)
        )
        ratio = there - here
        lowest = ratio - np.hypot(there - low, here_high - here)
        highest = ratio + np.hypot(high - there, here - here_low)
        rungs = np.maximum.accumulate(here)
        logs = [np.interp(np.log(times_ms), rungs, each) for each in (ratio, lowest, highest)]
        return times_ms * np.exp(logs)

    def carry(self, group: Unshaped, times_ms: Sequence[float]) -> Ruled:
        source, measured = group.gpu, np.array(times_ms)
        if is_communication(group):
            return self._communication(group, measured)
        likeliest, other = _yardsticks(group)
        if source == self._target:
            return Ruled(likeliest.words, *[float(measured.sum())] * 3)
        (time_ms, low_ms, high_ms), (other_ms, _, _) = (
            self._by(yardstick, measured, source, _dtype(group, yardstick)).sum(axis=1)
            for yardstick in (likeliest, other)
        )
        # The other reading's time lies inside the interval too.
        low_ms, high_ms = min(low_ms, other_ms), max(high_ms, other_ms)
        if source.vendor != self._target.vendor:
            low_ms = min(low_ms, time_ms / OTHER_VENDOR_FACTOR)
            high_ms = max(high_ms, time_ms * OTHER_VENDOR_FACTOR)
        return Ruled(likeliest.words, time_ms, low_ms / _GUESS_FACTOR, high_ms * _GUESS_FACTOR)

    def _communication(self, group: Unshaped, measured: Array) -> Ruled:
        """All but its latency scales with the link, unless it only waited or used the network."""
        source, total_ms = group.gpu, float(measured.sum())
        if source == self._target:
            return Ruled(COMMUNICATION, total_ms, total_ms, total_ms)
        here, there = (gpu.link_gbs or ASSUMED["link_gbs"] for gpu in (source, self._target))
        transfer_ms = float(np.maximum(measured - _COLLECTIVE_LATENCY_MS, 0).sum())
        scaled_ms = total_ms + transfer_ms * (here / there - 1)
        time_ms = total_ms if symbols.crosses_nodes(group.kernel) else scaled_ms
        low_ms, high_ms = sorted([scaled_ms, total_ms])
        return Ruled(COMMUNICATION, time_ms, low_ms / _GUESS_FACTOR, high_ms * _GUESS_FACTOR)

    def copies_ms(self, source: GpuSpec, times_ms: Sequence[float]) -> float:
        """Memcpys within the GPU and memsets, which move bytes as an elementwise kernel does."""
        if source == self._target or not times_ms:
            return sum(times_ms)
        return float(self._by(STREAM, np.array(times_ms), source, "fp32")[0].sum())


def _dtype(group: Unshaped, yardstick: _Yardstick) -> str:
    """The dtype in the kernel's name, where it is one that the yardstick takes."""
    if yardstick.op == STREAM.op:
        return "fp32"  # which every card has, and only the bytes count
    named = "fp32" if _EFFICIENT_FP32.search(group.kernel) else kernel_names.dtype(group.kernel)
    if named is None or (DTYPES[named].quantised and OPS[yardstick.op].kind != "matmul"):
        return group.gpu.default_dtype
    return named
