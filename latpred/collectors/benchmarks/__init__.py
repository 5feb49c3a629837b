"""The call that stands for each op, and the check of its output.

Each module here builds the benchmarks of a few ops, and is imported only by a worker subprocess.
This file and `entries/` need no torch: they say which module runs each op, and what none can run.
"""

from __future__ import annotations

from latpred.collectors.benchmarks.entries import BUILT_IN
from latpred.collectors.benchmarks.entries.attention import SDPA_BACKENDS
from latpred.collectors.benchmarks.entries.base import FLOATS as FLOATS
from latpred.collectors.benchmarks.entries.base import TRITON_BACKENDS
from latpred.collectors.benchmarks.entries.base import Collector as Collector
from latpred.core.catalog import CPU
from latpred.core.gpu_spec import GpuSpec
from latpred.ops import OPS
from latpred.ops.query import Query, changed_fields, is_typical

COMPILED_BACKENDS = ("inductor", *TRITON_BACKENDS)  # those that compile a kernel for the shape
BACKENDS = ("torch", "inductor", "triton", *SDPA_BACKENDS)  # one for each implementation

REGISTRY: dict[str, Collector] = dict(BUILT_IN)

UNREGISTERED = {
    "moe": "torch has no fused MoE kernel, and a loop over experts is not what servers run",
    "mla": "torch has no kernel for attention over a latent cache",
    "linear_attention": "torch has no kernel for linear attention's scan",
} | {
    name: f"{name} needs several GPUs in step, and each worker has one"
    for name, op in OPS.items()
    if op.kind == "collective"
}


def register(op: str, collector: Collector) -> None:
    """Let sweeps and misses measure the op of that name with `collector`."""
    if op in REGISTRY:
        raise ValueError(f"A collector of {op} is registered already.")
    REGISTRY[op] = collector


def with_backend(query: Query) -> Query:
    """The query, with the collector that stands for the typical implementation if it names none."""
    if query.backend is not None:
        return query
    return query._replace(backend="torch" if is_typical(query, "torch") else "inductor")


def _device_limit(query: Query, collector: Collector, spec: GpuSpec | None) -> str | None:
    if query.gpu == CPU and query.backend in TRITON_BACKENDS:
        return "Triton kernels need a GPU"
    if query.gpu == CPU and query.dtype == "tf32":
        return "tf32 needs a GPU"
    first = collector.first_capability.get(str(query.backend), 0.0)
    if spec and spec.vendor == "nvidia" and float(spec.compute_capability or first) < first:
        return f"{query.backend} needs compute capability {first}"
    return None


def _ignored_field(query: Query, collector: Collector) -> str | None:
    if collector.honours is not None:
        for name, value in changed_fields(query).items():
            if name not in collector.honours:
                return f"no collector of {query.op} takes {name}={value}"
    return None


def why_not(query: Query, spec: GpuSpec | None = None) -> str | None:
    """Why the query cannot be collected (on that GPU, if given), as a clause; None if it can."""
    if spec and not spec.supports(query.dtype):
        return f"{spec.id} has no {query.dtype} units"
    query = with_backend(query)
    collector = REGISTRY.get(query.op)
    if collector is None:
        return UNREGISTERED.get(query.op, f"{query.op} has no benchmark")
    dtypes = collector.dtypes.get(str(query.backend))
    if dtypes is None:
        return f"{query.op} is collected on {', '.join(collector.dtypes)}, not on {query.backend}"
    if query.dtype not in dtypes:
        return f"{query.backend} has no {query.dtype} kernel for {query.op}"
    return (
        _device_limit(query, collector, spec)
        or _ignored_field(query, collector)
        or collector.limit(query)
    )
