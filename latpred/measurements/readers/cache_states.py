"""Whether a timed call found its operands in the cache, where its file does not say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.measurements.audit import physics
from latpred.ops import OPS
from latpred.ops.query import Query, check_shape, query_work

UNKNOWN = "a call whose operands may have stayed in L2: pass --cache cold or --cache warm"

# AMD's Infinity Cache sits behind L2, and the catalog lists only L2.
_OUTER_CACHE_MB = {"gfx942": 256, "gfx950": 256}
_OVERFLOW = 2.0  # operands of this many times the cache's size have left it by their next use
_NEGLIGIBLE = 0.2  # of a call's time, as the most that waiting for DRAM could be
_DRAM_LATENCY_MS = 0.002


class OperandSizes(NamedTuple):
    """The size of a call's operands, beside its GPU's cache and bandwidth."""

    size_bytes: float
    input_bytes: float
    cache_bytes: float
    dram_bytes_per_ms: float
    arithmetic_ms: float  # at the datasheet's rate

    @classmethod
    def of(cls, op: str, shape: Mapping[str, Any], dtype: str, spec: GpuSpec) -> OperandSizes:
        query = Query(op, spec.id, dtype, check_shape(OPS[op], shape, dtype))
        (flops, size), sizes = query_work(query), query.shape
        # Only a product's output can be far from half of what it moves.
        outputs = size / 2
        if OPS[op].kind == "matmul":
            m, n, k = (sizes[name] for name in "MNK")
            outputs = size * m * n / (m * n + m * k + n * k)
        cache_mb = _OUTER_CACHE_MB.get(spec.compute_capability, spec.l2_mb)
        arithmetic_ms = flops / spec.peak_tflops(dtype) / 1e9 if spec.supports(dtype) else 0.0
        return cls(size, size - outputs, cache_mb * 2**20, spec.mem_bw_gbs * 1e6, arithmetic_ms)

    @property
    def roofline_ms(self) -> float:
        return max(self.arithmetic_ms, self.size_bytes / self.dram_bytes_per_ms)

    def cache_matters(self, time_ms: float) -> bool:
        """Whether the call's time can depend on whether its operands were in the cache."""
        if self.size_bytes > _OVERFLOW * self.cache_bytes:
            return False
        return self.size_bytes / self.dram_bytes_per_ms + _DRAM_LATENCY_MS > _NEGLIGIBLE * time_ms

    def were_cached(self, time_ms: float) -> bool:
        """Whether the call was over before DRAM could have sent its inputs."""
        too_quick = physics.outran_dram(self.input_bytes, time_ms, self.dram_bytes_per_ms)
        return self.cache_matters(time_ms) and too_quick

    def bytes_written_in(self, time_ms: float) -> float:
        """The bytes that a fill of that length writes."""
        return time_ms * self.dram_bytes_per_ms
